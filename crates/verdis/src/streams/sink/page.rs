//! The entries that a sink gets in one call, and what has become of each.

mod group;

use std::collections::HashSet;

use super::tally::GroupPage;
use super::{
    Checkpoint, JobProgress, JobState, PageSlice, ProgressObserver, RunState, Sink, entry_failed,
};
use crate::streams::brief_debug;
use crate::streams::entry::{Choice, Entry, FailureKind, SinkError};

/// What has become of one entry of a page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    /// The sink has not come to it.
    Pending,
    Delivered,
    Duplicate,
    Filtered,
    Unreadable,
    /// It lacks a key field, or cannot be read. It fails once all entries before it are finished.
    Defective,
    /// It failed, and the job goes on after it.
    Passed,
    /// It failed, and the job stops before it.
    Stuck,
}

/// What a page commits together with its effects.
pub(crate) enum Commit<'a> {
    /// A replay's checkpoint.
    Checkpoint(&'a mut JobProgress, &'a mut (dyn ProgressObserver + 'static)),
    /// A consumer group's tally.
    Tally(&'a mut GroupPage),
    /// A consumer's dry run only counts.
    Nothing,
}

impl Commit<'_> {
    /// Whether the page itself passes an entry that fails. A consumer tries it again instead.
    fn has_dead_letter(&self) -> bool {
        match self {
            Self::Checkpoint(job, _) => job.dead_letter.is_some(),
            Self::Tally(_) => false,
            Self::Nothing => true,
        }
    }

    /// Whether the rest of the page may apply although the entry at `index` fails.
    fn rest_may_apply(&self, index: usize) -> bool {
        self.has_dead_letter() || matches!(self, Self::Tally(group) if group.rest_may_apply(index))
    }

    fn has_stored_key(&mut self, key: &str) -> Result<bool, SinkError> {
        match self {
            Self::Checkpoint(JobProgress { store: Some(store), name, .. }, _) => {
                store.has_seen(name, key)
            }
            _ => Ok(false),
        }
    }
}

/// The entries that a [`Sink`](crate::replay::Sink) gets in one call, and where it reports what became of each.
///
/// The checkpoint moves up to the first entry that the sink said nothing about. That entry and those
/// after it come again in the next page.
pub struct Page<'a> {
    pub(super) run: &'a mut RunState,
    commit: Commit<'a>,
    slice: PageSlice<'a>,
    statuses: Vec<Status>,
    /// `statuses[..finished]` need nothing more, and `statuses[..counted]` are in the run's counts.
    finished: usize,
    counted: usize,
}

impl<'a> Page<'a> {
    /// Takes the slice's first entries, of which at most `room` are for the sink.
    pub(crate) fn new(
        run: &'a mut RunState,
        mut commit: Commit<'a>,
        slice: PageSlice<'a>,
        mut room: usize,
    ) -> Result<Self, SinkError> {
        let mut statuses = Vec::with_capacity(slice.entries.len().min(room));
        let mut keys = HashSet::new();
        let (bounds, skips_dead_letters) = match &commit {
            Commit::Checkpoint(job, _) => {
                ([job.state.after, job.state.last], job.skips_dead_letters)
            }
            _ => ([None; 2], false),
        };
        for entry in slice.entries {
            // A stream that was empty or missing at the start can turn out to be a dead letter.
            if skips_dead_letters && entry.is_dead_letter_in(entry.stream()) {
                run.totals.note_left_out(entry.stream());
                statuses.push(Status::Filtered);
                continue;
            }
            let (choice, lateness) = run.options.filter.choose(entry, bounds);
            run.totals.greatest_lateness = run.totals.greatest_lateness.max(lateness);
            run.totals.note_fields(entry, &run.options);
            let status = match choice {
                Choice::Filtered => Status::Filtered,
                Choice::Unreadable => Status::Unreadable,
                Choice::Wanted | Choice::Failed if entry.naming().is_repeat => Status::Duplicate,
                Choice::Wanted | Choice::Failed if room == 0 => break,
                Choice::Failed => Status::Defective,
                Choice::Wanted if run.options.check_fields(entry).is_err() => Status::Defective,
                Choice::Wanted if run.deduplicates() => {
                    let key = entry.idempotency_key();
                    match run.has_seen(&key) || commit.has_stored_key(&key)? {
                        true => Status::Duplicate,
                        false if keys.insert(key) => Status::Pending,
                        // Its event is earlier in this page too. If that entry fails, this one is no
                        // duplicate, so it must wait for the next page.
                        false if commit.has_dead_letter() => break,
                        false => Status::Duplicate,
                    }
                }
                Choice::Wanted => Status::Pending,
            };
            room -= usize::from(matches!(status, Status::Pending | Status::Defective));
            statuses.push(status);
            if status == Status::Defective && !commit.rest_may_apply(statuses.len() - 1) {
                break;
            }
        }
        Ok(Self { run, commit, slice, statuses, finished: 0, counted: 0 })
    }

    /// The entries to deliver, in order, each with its index. There may be none.
    pub fn entries(&self) -> impl Iterator<Item = (usize, &'a Entry)> + use<'a> {
        let pending =
            self.statuses.iter().enumerate().filter(|(_, status)| **status == Status::Pending);
        let indexes: Vec<_> = pending.map(|(index, _)| index).collect();
        let entries = self.slice.entries;
        indexes.into_iter().map(move |index| (index, &entries[index]))
    }

    /// Whether events are named by key fields. A sink that keeps its checkpoint must then also keep
    /// the [keys](Entry::idempotency_key) that it has delivered, and skip those that come again.
    #[must_use]
    pub fn has_key_fields(&self) -> bool {
        !self.run.options.rule.fields.is_empty()
    }

    /// The entry has had its effect.
    #[inline]
    pub fn delivered(&mut self, index: usize) {
        self.settle(index, Status::Delivered);
        if let Commit::Checkpoint(job, _) = &mut self.commit
            && job.suspects.is_some()
        {
            job.give_up_suspects();
        }
    }

    /// The entry repeats an event that was delivered before.
    pub fn duplicate(&mut self, index: usize) {
        self.settle(index, Status::Duplicate);
    }

    /// The entry failed. Returns whether to go on, which is so if a dead letter took it.
    #[must_use = "after false, deliver nothing more"]
    pub fn failed(&mut self, index: usize, error: &SinkError) -> bool {
        let Some(entry) = self.slice.entries.get(index) else { return false };
        if let Commit::Tally(group) = &mut self.commit {
            let goes_on = group.failed(index, error);
            self.settle(index, if goes_on { Status::Passed } else { Status::Stuck });
            return goes_on;
        }
        // A sink that keeps its checkpoint cannot be taken back to an earlier one.
        let can_hold_back = self.commit.has_dead_letter() && !self.run.is_exactly_once;
        if can_hold_back && matches!(error.kind, FailureKind::Unclear { .. }) {
            self.count_finished();
        }
        let mut goes_on = true;
        if let Commit::Checkpoint(job, _) = &mut self.commit {
            let refusal = match error.kind {
                FailureKind::Sink => Some(error.to_error()),
                FailureKind::Outage => Some(entry_failed(entry, error)),
                FailureKind::Unclear { limit } if can_hold_back => {
                    job.add_suspect(entry, error, limit, self.run).err()
                }
                FailureKind::Unclear { .. } | FailureKind::Entry => {
                    job.send_to_dead_letter(entry, error).err()
                }
            };
            goes_on = refusal.is_none();
            if !goes_on && job.failure.is_none() {
                job.is_outage |= error.may_pass();
                job.failure = refusal;
            }
        }
        self.run.totals.first_failure.get_or_insert_with(|| entry_failed(entry, error));
        if error.has_applied_in_part {
            self.run.totals.note_partly_failed(entry.id());
        }
        let is_passed = goes_on || error.has_applied_in_part;
        self.settle(index, if is_passed { Status::Passed } else { Status::Stuck });
        goes_on
    }

    /// Whether the replay has been told to stop, or an [ordered](crate::consume::Consume::order_by)
    /// consumer may have lost its stream to another. A slow sink should then return without the rest.
    #[must_use]
    pub fn is_stopping(&self) -> bool {
        self.run.options.is_stopping() || self.order().is_some_and(|order| order.has_lost_lease())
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
        let is_passable = |status: &&Status| !matches!(status, Status::Defective | Status::Stuck);
        self.checkpoint_after(self.statuses.iter().take(index).take_while(is_passable).count())
    }

    /// Whether it only moves the checkpoint, as the first and last page of a run do.
    pub(super) fn is_empty(&self) -> bool {
        self.slice.entries.is_empty()
    }

    pub(super) fn end_before(&mut self, index: usize) {
        self.statuses.truncate(index);
    }

    /// Ends the page before the first entry that is bound for the dead letter without reaching the sink.
    /// [`checkpoint_before`](Self::checkpoint_before) must not pass one that the dead letter lacks.
    pub(super) fn end_before_dead_letters(&mut self) {
        self.advance();
        if self.commit.has_dead_letter() {
            let is_refused =
                |status: &Status| matches!(status, Status::Defective | Status::Unreadable);
            let len = self.statuses[self.finished..].iter().position(is_refused);
            self.statuses.truncate(len.map_or(usize::MAX, |len| self.finished + len));
        }
    }

    /// For sinks whose effects need no flush: records the entries finished so far, while later ones run.
    pub(crate) fn save_if_due(&mut self) -> Result<(), SinkError> {
        self.acknowledge_early();
        if matches!(&self.commit, Commit::Checkpoint(job, _) if job.is_save_due(self.run)) {
            self.count_finished();
            if let Commit::Checkpoint(job, observer) = &mut self.commit {
                job.save(self.run)?;
                observer.report(self.run, job);
            }
        }
        Ok(())
    }

    /// The job of a replay's page.
    pub(super) fn job(&mut self) -> Result<&mut JobProgress, SinkError> {
        match &mut self.commit {
            Commit::Checkpoint(job, _) => Ok(job),
            _ => Err(SinkError::new("the page is no replay's")),
        }
    }

    /// For a dry run: reports what `sink` would make of each entry.
    pub(crate) fn preview(&mut self, sink: &impl Sink) {
        for (index, entry) in self.entries() {
            match sink.preview(entry) {
                Ok(()) => self.delivered(index),
                Err(error) => _ = self.failed(index, &error),
            }
        }
    }

    /// Ends the page. Returns how many of the slice's entries are finished, and how many it took.
    pub(crate) fn close(mut self) -> (usize, usize) {
        self.count_finished();
        // Under concurrency, entries after a stuck one can have been delivered. They will come again.
        let beyond =
            self.statuses[self.finished..].iter().filter(|status| **status == Status::Delivered);
        self.run.totals.delivered += beyond.count() as u64;
        (self.finished, self.statuses.len())
    }

    #[inline]
    fn settle(&mut self, index: usize, status: Status) {
        if let Some(open @ (Status::Pending | Status::Defective)) = self.statuses.get_mut(index) {
            *open = status;
        }
    }

    /// Moves `finished` on as far as it can. An entry that lacks a key field or an event time fails here,
    /// once all before it are finished.
    fn advance(&mut self) {
        while let Some(&status) = self.statuses.get(self.finished) {
            let entry = &self.slice.entries[self.finished];
            match status {
                Status::Pending | Status::Stuck => return,
                Status::Defective => {
                    let error = self.run.options.defect(entry);
                    if !self.failed(self.finished, &error) {
                        return;
                    }
                }
                Status::Unreadable => {
                    let error = SinkError::new("its event time is missing or unreadable");
                    if self.commit.has_dead_letter() && !self.failed(self.finished, &error) {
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
        let deduplicates = self.run.deduplicates();
        let RunState { totals, keys, .. } = &mut *self.run;
        for (entry, status) in self.slice.entries[self.counted..self.finished]
            .iter()
            .zip(&self.statuses[self.counted..])
        {
            match status {
                Status::Delivered => {
                    totals.delivered += 1;
                    totals.last_id = Some(entry.id());
                    if deduplicates {
                        keys.insert(entry.idempotency_key());
                    }
                }
                Status::Duplicate => totals.duplicates += 1,
                Status::Filtered => totals.filtered += 1,
                Status::Unreadable => {
                    totals.filtered += 1;
                    totals.unreadable += 1;
                    totals.first_unreadable.get_or_insert(entry.id());
                }
                Status::Passed => totals.failed += 1,
                Status::Pending | Status::Defective | Status::Stuck => {}
            }
        }
        if let Commit::Checkpoint(job, _) = &mut self.commit {
            job.state.pass(self.slice, self.counted, self.finished);
        }
        self.counted = self.finished;
    }

    fn checkpoint_after(&self, count: usize) -> Checkpoint {
        let mut state = match &self.commit {
            Commit::Checkpoint(job, _) => job.state.clone(),
            _ => JobState::default(),
        };
        state.pass(self.slice, self.counted, count);
        Checkpoint(Box::new(state))
    }
}

brief_debug!(Page<'a>, this => len: this.statuses.len());
