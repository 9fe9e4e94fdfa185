//! What a job's cursors mean: where lines stand under them, and how they compare with the journal.

mod claim;
mod compare;
mod cursor;
mod notes;
mod pass;

pub(crate) use claim::{Claim, UNSETTLED, removes_keys};
pub(crate) use compare::Comparison;
pub(crate) use cursor::{Cursor, CursorUnit, UnitCounter};
pub(crate) use pass::CursorPass;
