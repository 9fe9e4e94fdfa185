//! The entries in a sink's hands, and what has become of each.

pub(super) mod group;

use std::collections::HashSet;
use std::fmt;

use super::dead_letter::entry_failed;
use super::job_state::Stretch;
use super::progress::Progress;
use super::select::Choice;
use super::sink::culprit::Culprit;
use super::{Checkpoint, Entry, SinkError};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Pending,
    Delivered,
    Duplicate,
    Filtered,
    Unreadable,
    /// It lacks a key field, or cannot be read. It fails once all entries before it are finished.
    Keyless,
    /// It failed, and the job goes on after it.
    Passed,
    /// It failed, and the job stops before it.
    Stuck,
}

/// The entries that a [`Sink`](super::Sink) gets in one call, and where it reports what became of each.
///
/// The checkpoint moves up to the first entry that the sink said nothing about. That entry and those
/// after it come again in the next page.
pub struct Page<'a> {
    pub(super) progress: &'a mut Progress,
    stretch: Stretch<'a>,
    statuses: Vec<Status>,
    /// `statuses[..finished]` need nothing more, and `statuses[..counted]` are in the run's counts.
    finished: usize,
    counted: usize,
}

impl<'a> Page<'a> {
    /// Takes the stretch's first entries, of which at most `room` are for the sink.
    pub(super) fn new(
        progress: &'a mut Progress,
        stretch: Stretch<'a>,
        mut room: usize,
    ) -> Result<Self, SinkError> {
        let mut statuses = Vec::with_capacity(stretch.entries.len().min(room));
        let mut keys = HashSet::new();
        let bounds = [progress.state.after, progress.state.last];
        for entry in stretch.entries {
            // A stream that was empty or missing at the start can turn out to be a dead letter.
            if progress.replay.selection.is_pattern() && entry.is_dead_letter_in(entry.stream()) {
                progress.summary.note_left_out(entry.stream());
                statuses.push(Status::Filtered);
                continue;
            }
            let (choice, lateness) = progress.replay.filter.choose(entry, bounds);
            progress.summary.greatest_lateness = progress.summary.greatest_lateness.max(lateness);
            progress.summary.absent_fields.take_in(entry, &progress.replay);
            let status = match choice {
                Choice::Filtered => Status::Filtered,
                Choice::Unreadable => Status::Unreadable,
                Choice::Wanted | Choice::Failed if entry.naming().is_repeat => Status::Duplicate,
                Choice::Wanted | Choice::Failed if room == 0 => break,
                Choice::Failed => Status::Keyless,
                Choice::Wanted if progress.replay.check_fields(entry).is_err() => Status::Keyless,
                Choice::Wanted if progress.deduplicates() => {
                    let key = entry.idempotency_key();
                    match progress.has_seen(&key)? {
                        true => Status::Duplicate,
                        false if keys.insert(key) => Status::Pending,
                        // Its event is earlier in this page too. If that entry fails, this one is no
                        // duplicate, so it must wait for the next page.
                        false if progress.replay.dead_letter.is_some() => break,
                        false => Status::Duplicate,
                    }
                }
                Choice::Wanted => Status::Pending,
            };
            room -= usize::from(matches!(status, Status::Pending | Status::Keyless));
            statuses.push(status);
            if status == Status::Keyless
                && progress.replay.dead_letter.is_none()
                && !progress.turn.as_ref().is_some_and(|turn| turn.may_pass(statuses.len() - 1))
            {
                break;
            }
        }
        Ok(Self { progress, stretch, statuses, finished: 0, counted: 0 })
    }

    /// The entries to deliver, in order, each with its index. There may be none.
    pub fn entries(&self) -> impl Iterator<Item = (usize, &'a Entry)> + use<'a> {
        let pending =
            self.statuses.iter().enumerate().filter(|(_, status)| **status == Status::Pending);
        let (indexes, entries): (Vec<_>, _) =
            (pending.map(|(index, _)| index).collect(), self.stretch.entries);
        indexes.into_iter().map(move |index| (index, &entries[index]))
    }

    /// Whether events are named by key fields. A sink that keeps its checkpoint must then also keep
    /// the [keys](Entry::idempotency_key) that it has delivered, and skip those that come again.
    #[must_use]
    pub fn has_key_fields(&self) -> bool {
        !self.progress.replay.rule.fields.is_empty()
    }

    /// The entry has had its effect.
    #[inline]
    pub fn delivered(&mut self, index: usize) {
        self.settle(index, Status::Delivered);
        if self.progress.suspects.is_some() {
            self.progress.give_up_suspects();
        }
    }

    /// The entry repeats an event that was delivered before.
    pub fn duplicate(&mut self, index: usize) {
        self.settle(index, Status::Duplicate);
    }

    /// The entry failed. Returns whether to go on, which is so if a dead letter took it.
    #[must_use = "after false, deliver nothing more"]
    pub fn failed(&mut self, index: usize, error: &SinkError) -> bool {
        let Some(entry) = self.stretch.entries.get(index) else { return false };
        if let Some(turn) = &mut self.progress.turn {
            let goes_on = turn.failed(index, error);
            self.settle(index, if goes_on { Status::Passed } else { Status::Stuck });
            return goes_on;
        }
        // A sink that keeps its checkpoint cannot be taken back to an earlier one.
        let can_hold_back =
            self.progress.replay.dead_letter.is_some() && !self.progress.sink_keeps_checkpoint;
        let refusal = match error.culprit {
            Culprit::Sink => Some(error.to_error()),
            Culprit::Outage => Some(entry_failed(entry, error)),
            Culprit::Unclear { limit } if can_hold_back => {
                self.count_finished();
                self.progress.add_suspect(entry, error, limit).err()
            }
            Culprit::Unclear { .. } | Culprit::Entry => {
                self.progress.send_to_dead_letter(entry, error).err()
            }
        };
        let goes_on = refusal.is_none();
        let summary = &mut self.progress.summary;
        summary.first_failure.get_or_insert_with(|| entry_failed(entry, error));
        if error.has_applied_in_part {
            summary.note_partly_failed(entry.id());
        }
        self.settle(
            index,
            if goes_on || error.has_applied_in_part { Status::Passed } else { Status::Stuck },
        );
        self.progress.is_outage |= !goes_on && self.progress.failure.is_none() && error.may_pass();
        self.progress.failure = self.progress.failure.take().or(refusal);
        goes_on
    }

    /// Whether the replay has been told to stop, or an [ordered](crate::consume::Consume::order_by)
    /// consumer may have lost its stream to another. A slow sink should then return without the rest.
    #[must_use]
    pub fn is_stopping(&self) -> bool {
        self.progress.replay.is_stopping()
            || self.order().is_some_and(|order| order.has_lost_lease())
    }

    /// The checkpoint after the entries reported so far, for a sink that keeps its own.
    /// It must be stored atomically with their effects.
    pub fn checkpoint(&mut self) -> Checkpoint {
        self.advance();
        self.checkpoint_after(self.finished)
    }

    /// The checkpoint as it will be once every entry before `index` has been delivered.
    pub(super) fn checkpoint_before(&mut self, index: usize) -> Checkpoint {
        self.advance();
        let is_passable = |status: &&Status| !matches!(status, Status::Keyless | Status::Stuck);
        self.checkpoint_after(self.statuses.iter().take(index).take_while(is_passable).count())
    }

    /// Whether it only moves the checkpoint, as the first and last page of a run do.
    pub(super) fn is_empty(&self) -> bool {
        self.stretch.entries.is_empty()
    }

    pub(super) fn end_before(&mut self, index: usize) {
        self.statuses.truncate(index);
    }

    /// Ends the page before the first entry that is bound for the dead letter without reaching the sink.
    /// [`checkpoint_before`](Self::checkpoint_before) must not pass one that the dead letter lacks.
    pub(super) fn end_before_dead_letters(&mut self) {
        self.advance();
        if self.progress.replay.dead_letter.is_some() {
            let is_refused =
                |status: &Status| matches!(status, Status::Keyless | Status::Unreadable);
            let len = self.statuses[self.finished..].iter().position(is_refused);
            self.statuses.truncate(len.map_or(usize::MAX, |len| self.finished + len));
        }
    }

    /// For sinks whose effects need no flush: saves the checkpoint if it is time to.
    pub(super) fn save_if_due(&mut self) -> Result<(), SinkError> {
        self.publish_finished();
        if self.progress.is_save_due() {
            self.count_finished();
            self.progress.save()?;
            self.progress.report_progress();
        }
        Ok(())
    }

    /// Ends the page. Returns how many of the stretch's entries are finished, and how many it took.
    pub(super) fn close(mut self) -> (usize, usize) {
        self.count_finished();
        // Under concurrency, entries after a stuck one can have been delivered. They will come again.
        let beyond =
            self.statuses[self.finished..].iter().filter(|status| **status == Status::Delivered);
        self.progress.summary.delivered += beyond.count() as u64;
        (self.finished, self.statuses.len())
    }

    #[inline]
    fn settle(&mut self, index: usize, status: Status) {
        if let Some(open @ (Status::Pending | Status::Keyless)) = self.statuses.get_mut(index) {
            *open = status;
        }
    }

    /// Moves `finished` on as far as it can. An entry that lacks a key field or an event time fails here,
    /// when its turn comes.
    fn advance(&mut self) {
        while let Some(&status) = self.statuses.get(self.finished) {
            let entry = &self.stretch.entries[self.finished];
            match status {
                Status::Pending | Status::Stuck => return,
                Status::Keyless => {
                    let error = self.progress.replay.defect(entry);
                    if !self.failed(self.finished, &error) {
                        return;
                    }
                }
                Status::Unreadable => {
                    let error = SinkError::new("its event time is missing or unreadable");
                    if self.progress.replay.dead_letter.is_some()
                        && !self.failed(self.finished, &error)
                    {
                        self.statuses[self.finished] = Status::Stuck;
                        return;
                    }
                }
                Status::Delivered | Status::Duplicate | Status::Filtered | Status::Passed => {}
            }
            self.finished += 1;
        }
    }

    fn count_finished(&mut self) {
        self.advance();
        let deduplicates = self.progress.deduplicates();
        let Progress { summary, keys, .. } = &mut *self.progress;
        for (entry, status) in self.stretch.entries[self.counted..self.finished]
            .iter()
            .zip(&self.statuses[self.counted..])
        {
            match status {
                Status::Delivered => {
                    (summary.delivered, summary.last_id) =
                        (summary.delivered + 1, Some(entry.id()));
                    if deduplicates {
                        keys.insert(entry.idempotency_key());
                    }
                }
                Status::Duplicate => summary.duplicates += 1,
                Status::Filtered => summary.filtered += 1,
                Status::Unreadable => {
                    (summary.filtered, summary.unreadable) =
                        (summary.filtered + 1, summary.unreadable + 1);
                    summary.first_unreadable.get_or_insert(entry.id());
                }
                Status::Passed => summary.failed += 1,
                Status::Pending | Status::Keyless | Status::Stuck => {}
            }
        }
        self.progress.state.pass(self.stretch, self.counted, self.finished);
        self.counted = self.finished;
    }

    fn checkpoint_after(&self, count: usize) -> Checkpoint {
        let mut state = self.progress.state.clone();
        state.pass(self.stretch, self.counted, count);
        Checkpoint(Box::new(state))
    }
}

impl fmt::Debug for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Page").field("len", &self.statuses.len()).finish_non_exhaustive()
    }
}
