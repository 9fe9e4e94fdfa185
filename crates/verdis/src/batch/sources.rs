//! Gives a batch's scripts their sources, so that they can run inside Verdis's own script.

use std::sync::Mutex;

use super::{Batch, Report};
use crate::connection::lock;
use crate::receipt::Scripts;
use crate::resp::Arguments;
use crate::verdict::{Nature, Verdict};

impl Batch {
    /// Lets the client learn the sources in this batch, and looks up those that it names by their SHA-1.
    pub(crate) fn resolve_scripts(&mut self, scripts: &Mutex<Scripts>) {
        if !self.has_scripts {
            return;
        }
        let mut scripts = lock(scripts);
        self.pasted = None;
        for index in 0..self.len() {
            if let Some(command) = scripts.resolve(self.command(index)) {
                if self.pasted.is_none() {
                    let script = scripts.of(&Arguments::new(&command));
                    self.pasted = script.filter(|script| scripts.can_paste(script)).cloned();
                }
                self.ops[index].note.get_or_insert_default().with_source = Some(command.into());
            }
        }
    }

    /// The command as a script runs it: a user's script is an `EVAL` with its source.
    #[inline]
    pub(crate) fn command_in_script(&self, index: usize) -> Arguments<'_> {
        let resolved = self.note(index).and_then(|note| note.with_source.as_deref());
        resolved.map_or_else(|| self.command(index), Arguments::new)
    }

    pub(crate) fn lacks_source(&self, index: usize) -> bool {
        self.ops[index].class.nature == Nature::Script
            && self.note(index).is_none_or(|note| note.with_source.is_none())
    }
}

impl Report {
    /// Lets later batches paste the scripts that have run.
    pub(super) fn note_scripts(&self, scripts: &Mutex<Scripts>) {
        let mut scripts = lock(scripts);
        for (index, op) in self.iter().enumerate() {
            if op.verdict() == Verdict::Confirmed {
                scripts.note_success(&self.batch.command_in_script(index));
            }
        }
    }
}
