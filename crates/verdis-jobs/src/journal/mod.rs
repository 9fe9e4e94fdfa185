//! What a job keeps in the state file: its rows, its progress, and what it is known by.

mod chunks;
mod merge;
mod progress;
mod spec;

pub(crate) use chunks::Journal;
#[cfg(test)]
pub(crate) use merge::letters;
pub(crate) use merge::{in_flight, merge, reopen_turned_away};
pub(crate) use progress::{JobProgress, Recorded};
pub(crate) use spec::{
    RunSpec, cursor_prefix, database_of_cursors, needs_same_bytes, old_record_name,
    old_record_prefix, retries_name, stored_spec,
};
