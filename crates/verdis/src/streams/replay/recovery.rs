//! Goes on after a Redis target has lost what it confirmed, as in a failover.
//!
//! A checkpoint is lost together with its effects, so the replay goes back to it. On a Cluster, other slots
//! can lose entries that the checkpoint has passed. For those, all that the job has passed is read again.

use std::collections::VecDeque;
use std::sync::Arc;

use super::read_ahead::Fetched;
use super::running::RunningReplay;
use super::start::Origin;
use crate::streams::entry::SinkError;
use crate::streams::sink::commands::answers::is_slot_behind;
use crate::streams::sink::{
    Commit, JobProgress, Page, PageSlice, ProgressObserver, Repair, RunState, Sink, StateChange,
    Totals, no_progress,
};
use crate::verdict::{Cause, Error};

/// A target that loses pages more often than this before the job gets any further is not worth going on with.
const MAX_LOSSES_IN_A_ROW: u32 = 4;
const MAX_COUNTED_PAGES: usize = 4096;

#[derive(Default)]
pub(super) struct Losses {
    in_a_row: u32,
    /// The job's highest total at any loss.
    furthest: u64,
    /// The job's total and the run's counts before each of the last pages.
    counts: VecDeque<(u64, [u64; 5])>,
}

impl Losses {
    pub(super) fn note_counts(&mut self, total: u64, totals: &mut Totals) {
        if self.counts.len() == MAX_COUNTED_PAGES {
            self.counts.pop_front();
        }
        self.counts.push_back((total, counts(totals).map(|count| *count)));
    }

    /// Takes the run's counts back to when the job had this `total`, so that no entry counts twice.
    pub(super) fn take_back(&mut self, total: u64, totals: &mut Totals) {
        while let Some((_, earlier)) = self.counts.pop_back_if(|(own, _)| *own >= total) {
            counts(totals).into_iter().zip(earlier).for_each(|(count, earlier)| *count = earlier);
        }
    }
}

fn counts(totals: &mut Totals) -> [&mut u64; 5] {
    let Totals { delivered, duplicates, filtered, unreadable, failed, .. } = totals;
    [delivered, duplicates, filtered, unreadable, failed]
}

/// A repair counts apart from the run.
struct Unobserved;

impl ProgressObserver for Unobserved {
    fn report(&mut self, _: &RunState, _: &JobProgress) {}
}

impl RunningReplay {
    /// Returns `Ok` if `error` is a loss, and the replay can go on.
    pub(super) async fn recover(
        &mut self,
        error: Error,
        origin: &Origin,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let losses = &mut self.losses;
        losses.in_a_row =
            if self.job.state.total > losses.furthest { 1 } else { losses.in_a_row + 1 };
        losses.furthest = losses.furthest.max(self.job.state.total);
        let is_loss = error.cause() == Cause::RolledBack && self.run.is_exactly_once;
        if !is_loss || losses.in_a_row > MAX_LOSSES_IN_A_ROW || self.run.options.is_stopping() {
            return Err(error);
        }
        let stop = self.run.options.stop.clone();
        let recovered = async {
            // Whatever keeps it from opening, the caller must hear of the loss.
            let both = |again| Error::new(Cause::RolledBack, format_args!("{error}; {again}"));
            self.reopen(sink).await.map_err(both)?;
            if is_slot_behind(&error) { self.repair(origin, sink).await } else { Ok(()) }
        };
        tokio::select! {
            biased;
            () = stop => return Err(error),
            recovered = recovered => recovered?,
        }
        self.sink_is_broken = false;
        self.job.is_outage = false;
        Ok(())
    }

    /// Offers the sink every entry that the job has passed. It takes those that its slots lack.
    async fn repair(&mut self, origin: &Origin, sink: &mut impl Sink) -> Result<(), Error> {
        let mut run = RunState::new(self.run.options.clone(), true);
        let mut job = JobProgress::new(self.job.name.clone(), self.job.state.passed_part(), false);
        job.skips_dead_letters = self.job.skips_dead_letters;
        // The job has dealt with each failure before. A new one leaves its slot short.
        job.dead_letter = Some(Box::new(|_, _| Ok(())));
        job.repair = Some(Repair::default());
        let (mut pages, mut gaps) =
            (origin.read_again(&job.state, &run.options.filter), Vec::new());
        while let Fetched::Page(page) = pages.next().await.map_err(unrepaired)? {
            gaps.extend(page.steps.iter().filter_map(StateChange::gap));
            let mut entries = &page.entries[..];
            while !entries.is_empty() {
                match offer(PageSlice::of(entries), (&mut run, &mut job), sink).await? {
                    0 => return Err(unrepaired(no_progress())),
                    finished => entries = &entries[finished..],
                }
            }
        }
        let may_lack = match gaps.is_empty() {
            // The slots' counts include the entries that applied ahead of the checkpoint.
            true => self.job.state.ahead,
            false if self.run.options.allows_gaps => u64::MAX,
            false => 0,
        };
        job.repair.get_or_insert_default().may_lack = Some(may_lack);
        offer(PageSlice::of(&[]), (&mut run, &mut job), sink).await?;
        if job.repair.is_some_and(|repair| repair.is_short) {
            for (index, span) in gaps {
                self.reporter.note_gap(index, span);
                span.add_to(&mut Arc::make_mut(&mut self.job.state.streams[index]).gaps);
            }
        }
        self.reporter.summary.details.restored += job.repair.unwrap_or_default().restored;
        run.totals.partly_failed.into_iter().for_each(|id| self.run.totals.note_partly_failed(id));
        Ok(())
    }
}

/// Returns how many of the entries are finished.
async fn offer(
    slice: PageSlice<'_>,
    (run, job): (&mut RunState, &mut JobProgress),
    sink: &mut impl Sink,
) -> Result<usize, Error> {
    let failed = |error: SinkError| unrepaired(error.to_error());
    let (room, observer) = (run.options.page_entries, &mut Unobserved);
    let mut page =
        Page::new(run, Commit::Checkpoint(job, observer), slice, room).map_err(failed)?;
    sink.deliver(&mut page).await.map_err(failed)?;
    let finished = page.close().0;
    job.failure.take().map_or(Ok(finished), |error| Err(unrepaired(error)))
}

fn unrepaired(error: Error) -> Error {
    if error.cause() == Cause::RolledBack {
        return error;
    }
    let what = "the target has lost entries, and not all are delivered again yet";
    Error::new(Cause::RolledBack, format_args!("{what}: {error}"))
}
