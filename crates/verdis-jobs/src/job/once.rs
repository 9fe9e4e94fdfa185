//! A job under cursors: compares the journal with the cursors, sends what is left, and compares again.

use verdis::internal::CursorStore;

use super::cursor::Counter;
use super::open::RunJob;
use super::parts::Parts;
use super::send::{Cursors, JobSender, Pass};
use crate::Error;
use crate::outcome::{Event, Halt, Notice, OnEvent};
use verdis::internal::Stop;

/// After this many passes in a row that change nothing, the job stops.
const IDLE_PASSES: u32 = 3;

impl RunJob<'_> {
    /// Sends what is left. Returns why it stopped early, if it did.
    pub(super) async fn send_once(
        &self,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        // The user's choice is about the lines that were in doubt when they made it.
        let mut choice = self.options.unknown;
        let (mut halt, mut before, mut idle_passes, mut has_sent) = (None, None, 0, false);
        loop {
            let (store, cursors) = self.reconcile(choice, on_event).await?;
            let settled = self.totals()?.settled();
            // Another process that moves the cursors is progress too.
            let now = (settled, cursors.iter().map(|cursor| cursor.position).sum::<u64>());
            idle_passes = if before.replace(now) == Some(now) { idle_passes + 1 } else { 0 };
            if settled == self.run.lines {
                if !has_sent {
                    on_event(Event::Notice(Notice::AlreadyFinished));
                }
                return Ok(None);
            } else if choice.take().is_none() && self.awaits_choice()? {
                return Ok(Some(Halt::AwaitsChoice));
            } else if matches!(halt, Some(Halt::Requested | Halt::MaxErrors))
                || idle_passes == IDLE_PASSES
            {
                return Ok(halt);
            }
            self.record_start(on_event).await?;
            let mut pass = Cursors {
                store,
                counter: Counter::new(cursors.len()),
                parts: Parts::new(&cursors),
            };
            let under_cursors = Pass { cursors: Some(&mut pass), ..Pass::default() };
            let sent = JobSender::new(self, under_cursors, stop, on_event)?.run().await?;
            (halt, has_sent) = (sent.halt, true);
            // After other trouble, the server would most likely not answer.
            if !sent.is_surprised
                && (!matches!(halt, None | Some(Halt::MaxErrors)) || holds(&pass).await?)
            {
                return Ok(halt);
            }
        }
    }

    /// Refuses a job whose cursors have moved here between a single server and a Cluster, where they
    /// count other things.
    pub(super) async fn refuse_if_moved(&self, is_cluster: bool) -> Result<(), Error> {
        let (name, file) = (&self.options.name, &self.run.source.name);
        let mut moved = None;
        for cursors in [self.cursor_name(), self.spec.old_cursor_name(name)] {
            moved =
                moved.or(CursorStore::named(&self.run.client, &cursors).moved_position().await?);
        }
        let Some(applied) = moved else { return Ok(()) };
        let way_on = match self.line_after(applied)? {
            _ if !is_cluster => "finish it on that Cluster, and move the keys again".to_owned(),
            Some(line) => format!(
                "the lines before {file}:{line} have applied; send the rest as a new job, with --lines {line}-"
            ),
            None => "the whole file has applied, so there is nothing to send".to_owned(),
        };
        let origin = if is_cluster { "a single server" } else { "a Cluster" };
        Err(Error::refused(format_args!(
            "the job {name} ran on {origin}, and its keys have moved here; {way_on}"
        )))
    }

    /// The number of the line that follows the file's first `operations`.
    fn line_after(&self, operations: u64) -> Result<Option<u64>, Error> {
        let mut counter = Counter::new(1);
        for step in self.steps(None)? {
            let chunk = step?.chunk;
            if let Some(unit) =
                counter.units(&chunk, &[]).iter().find(|unit| unit.counts.end > operations)
            {
                return Ok(Some(chunk.lines[unit.lines.start].number));
            }
        }
        Ok(None)
    }

    pub(super) fn cursor_name(&self) -> String {
        self.spec.cursor_name(&self.options.name)
    }
}

/// Whether every cursor is at least where the lines of this pass have put it.
async fn holds(pass: &Cursors) -> Result<bool, Error> {
    let expected: std::collections::HashMap<_, _> = pass.parts.expected().collect();
    let slots = Vec::from_iter(expected.keys().copied());
    let positions = pass.store.positions(&slots).await?;
    Ok(positions.iter().all(|(slot, position)| position.as_ref() >= expected.get(slot)))
}
