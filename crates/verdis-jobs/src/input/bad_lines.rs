//! The lines of a file that cannot be sent.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::{InputError, LineMask, LineSet, Reach};

/// Only this many are kept with their messages.
const MAX_LISTED: usize = 100;

#[derive(Debug, Default)]
pub struct BadLines {
    /// The first ones, in the file's order.
    pub listed: Vec<InputError>,
    /// How many there are among the lines that are to be sent.
    pub count: u64,
    /// All bad lines, and those that belong to one block or value with them.
    pub(crate) skipped: LineMask,
    selection: Option<LineSet>,
}

impl BadLines {
    /// Bad lines outside `selection` are skipped without a word.
    pub(crate) fn new(selection: Option<LineSet>) -> Self {
        Self { selection, ..Self::default() }
    }

    /// Takes an error of a reader. One that concerns the whole file is given back.
    pub(crate) fn add_error(&mut self, error: InputError) -> Result<(), InputError> {
        match error.reach {
            Reach::Line => self.add(error.line, error.message),
            Reach::Rest => self.add_rest(error.line, error.line, error.message),
            Reach::File => return Err(error),
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, line: u64, message: impl Display) {
        self.skipped.insert(line);
        self.list(line..=line, line, message);
    }

    /// A bad line that keeps all lines from `first` on from being sent.
    pub(crate) fn add_rest(&mut self, first: u64, line: u64, message: impl Display) {
        self.skipped.insert_rest(first);
        let message = format_args!("{message} (no later line can be sent either)");
        self.list(first..=u64::MAX, line, message);
    }

    /// Lists `line`, if any of the `affected` lines is to be sent. It skips none of them.
    pub(crate) fn list(&mut self, affected: RangeInclusive<u64>, line: u64, message: impl Display) {
        if self
            .selection
            .as_ref()
            .is_some_and(|set| !set.overlaps(*affected.start(), *affected.end()))
        {
            return;
        }
        self.count += 1;
        let place = self.listed.partition_point(|listed| listed.line <= line);
        if place < MAX_LISTED {
            self.listed.insert(place, InputError::of_line(line, message));
            self.listed.truncate(MAX_LISTED);
        }
    }

    /// Takes over the bad lines that were found apart from these.
    pub(crate) fn take_over(&mut self, other: Self) {
        other.skipped.lines().for_each(|line| self.skipped.insert(line));
        self.count += other.count;
        self.listed.extend(other.listed);
        self.listed.sort_by_key(|error| error.line);
        self.listed.truncate(MAX_LISTED);
    }

    /// The lines that were to be sent and are left out, as `--lines` takes them.
    pub fn skipped_lines(&self) -> LineSet {
        let mut set = LineSet::default();
        for line in self.skipped.lines() {
            set.push(line, line);
            if self.skipped.is_in_rest(line) {
                set.push(line + 1, u64::MAX);
            }
        }
        set.within(self.selection.as_ref())
    }

    #[inline]
    pub(crate) fn is_selected(&self, line: u64) -> bool {
        self.selection.as_ref().is_none_or(|set| set.contains(line))
    }
}
