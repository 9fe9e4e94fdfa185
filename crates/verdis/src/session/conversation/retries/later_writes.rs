//! Which of its caller's later writes undo what an abandoned pipeline did. The same commands must then run
//! when they come again, since their first run no longer shows in the data.

use bytes::Bytes;

use super::lock::has_token;
use super::pipeline::{Entry, digest};
use super::repeat::{Repeat, has_option, sets_lifetime};
use crate::resp::{Arguments, Frames, uppercase};
use crate::session::Rules;
use crate::session::item::writes_data;
use crate::verdict::{Class, Nature};

/// A key that an entry has written.
#[derive(Clone, Copy, Debug)]
pub(super) struct FollowedKey {
    pub(super) key: u64,
    pub(super) entry: usize,
    /// If set, any write but the command with this digest undoes the entry. If not, the entry only added
    /// to the key, and it takes a write that replaces the whole value.
    unless: Option<u64>,
}

/// One key of a write that is about to run.
pub(super) struct LaterWrite {
    pub(super) key: u64,
    command: u64,
    replaces: bool,
}

impl FollowedKey {
    /// `units` has the database and the commands of each entry.
    pub(super) fn all_of(entries: &[Entry], units: &[(i64, Bytes)], rules: &Rules) -> Vec<Self> {
        let mut followed = Vec::new();
        for (entry, (Entry { unit, .. }, (database, wire))) in entries.iter().zip(units).enumerate()
        {
            let commands: Vec<_> =
                Frames::new(wire).map(|frame| Arguments::new(frame.raw())).collect();
            // A worker changes and deletes a job's keys, and the job must still not be queued twice.
            let is_job = (commands.len() > 1 || unit.repeat == Repeat::RunsScript)
                && commands.iter().any(is_unique);
            // An element that was taken is owed to the caller, whatever has happened since.
            if is_job || unit.repeat == Repeat::Takes {
                continue;
            }
            for command in commands.iter().filter(|command| writes_data(command, rules)) {
                let only_adds =
                    only_adds(command) || (unit.repeat != Repeat::Locks && is_unique(command));
                let unless = (!only_adds).then(|| digest(command.encoded()));
                let keys = keys_of(command, rules).into_iter().map(|key| digest((*database, key)));
                followed.extend(keys.map(|key| Self { key, entry, unless }));
            }
        }
        followed
    }

    pub(super) fn is_undone_by(&self, write: &LaterWrite) -> bool {
        self.key == write.key && self.unless.map_or(write.replaces, |own| own != write.command)
    }
}

impl LaterWrite {
    pub(super) fn all_of(command: &Arguments<'_>, database: i64, rules: &Rules) -> Vec<Self> {
        let replaces = match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
            // While a lock is held, attempts to take it change nothing.
            _ if Repeat::of_command(command, rules) == Repeat::Locks => return Vec::new(),
            _ if !writes_data(command, rules) => return Vec::new(),
            b"SET" => !has_option(command, b"GET"),
            name => matches!(name, b"DEL" | b"UNLINK" | b"MSET" | b"SETEX" | b"PSETEX"),
        };
        let keys = keys_of(command, rules).into_iter().map(|key| digest((database, key)));
        let command = digest(command.encoded());
        keys.map(|key| Self { key, command, replaces }).collect()
    }
}

/// Whether a value of it, such as a job's id, makes it unlikely to come twice by chance.
pub(super) fn is_unique(command: &Arguments<'_>) -> bool {
    command.clone().skip(2).any(has_token)
}

/// Whether its effect stays when others add to the same key.
fn only_adds(command: &Arguments<'_>) -> bool {
    let mut buffer = [0; 48];
    let name = uppercase(command.get(0).unwrap_or_default(), &mut buffer);
    let has = |part: &[u8]| memchr::memmem::find(name, part).is_some();
    has(b"INCR")
        || has(b"DECR")
        || has(b"PUSH")
        || matches!(name, b"XADD" | b"APPEND" | b"LTRIM" | b"XTRIM")
        || sets_lifetime(command)
        || Class::of(command.clone()).nature == Nature::Script
}

/// Without a table, most commands have their one key first.
pub(super) fn keys_of<'a>(command: &Arguments<'a>, rules: &Rules) -> Vec<&'a [u8]> {
    let Some(table) = rules.table() else { return command.get(1).into_iter().collect() };
    let mut keys = Vec::new();
    table.each_known_key(command, |key| keys.push(key));
    keys
}
