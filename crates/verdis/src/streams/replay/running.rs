//! Moves pages from the reader to the sink, and moves the checkpoint as they are finished.

use std::time::{Duration, Instant};

use super::merge::MergedPage;
use super::read_ahead::Fetched;
use super::recovery::Losses;
use super::reporter::Reporter;
use super::start::Origin;
use super::{Incomplete, Replay, Summary};
use crate::streams::entry::{Gap, SinkError, shown};
use crate::streams::sink::commands::answers::is_slot_behind;
use crate::streams::sink::{
    Commit, JobProgress, Page, PageSlice, ProgressObserver, RunState, Sink, StateChange,
    StopSignal, check_dead_letters, no_progress,
};
use crate::verdict::{Cause, Error, Verdict};

/// How long an idle follower holds suspects before it tries them again.
const RETRY_SUSPECTS_AFTER: Duration = Duration::from_secs(1);
/// An idle follower stores its checkpoint on the target this often. That shows whether the target has
/// lost pages, or another process has taken the job.
const CONFIRM_EVERY: Duration = Duration::from_secs(15);

pub(super) struct RunningReplay {
    pub(super) run: RunState,
    pub(super) job: JobProgress,
    pub(super) reporter: Reporter,
    pub(super) is_resumable: bool,
    pub(super) moves_its_end: bool,
    is_dry_run: bool,
    /// `None` if there is nothing to read: the job had finished, or its stream is another one.
    pub(super) origin: Option<Origin>,
    /// The most entries for the sink's next page. It shrinks while the sink finishes only part of each.
    room: usize,
    end_of_grace: StopSignal,
    /// A sink that keeps the checkpoint has failed, and gets no further pages unless it is opened again.
    pub(super) sink_is_broken: bool,
    handed_over_at: Instant,
    has_unsaved_work: bool,
    /// The suspects that went to the dead letter because the run had nothing more to try.
    suspects_given_up: u64,
    flush_error: Option<SinkError>,
    pub(super) losses: Losses,
}

impl RunningReplay {
    /// It has nothing to read until it is given an origin.
    pub(super) fn new(
        replay: Replay,
        mut job: JobProgress,
        is_exactly_once: bool,
        end_of_grace: StopSignal,
    ) -> Self {
        let moves_its_end = replay.moves_its_end();
        job.store = replay.store;
        job.dead_letter = replay.dead_letter;
        job.follows = replay.follows;
        job.skips_dead_letters = replay.selection.is_pattern();
        // A run that catches up lists only the gaps that it meets itself.
        let streams = job.state.streams.iter().enumerate().filter(|_| !moves_its_end);
        let gaps = streams
            .flat_map(|(index, stream)| stream.gaps.iter().map(move |&span| Gap(span, index)))
            .collect();
        let reporter = Reporter {
            summary: Summary {
                is_resumed: job.is_resumed,
                is_following: job.follows,
                gaps,
                ..Summary::default()
            },
            on_progress: replay.on_progress,
            only_key: replay.selection.only().map(<[u8]>::to_vec),
            is_unsaved: false,
            has_followed_to_the_end: false,
        };
        Self {
            run: RunState::new(replay.options, is_exactly_once),
            job,
            reporter,
            is_resumable: replay.job.is_some(),
            moves_its_end,
            is_dry_run: replay.is_dry_run,
            origin: None,
            room: usize::MAX,
            end_of_grace,
            sink_is_broken: false,
            handed_over_at: Instant::now(),
            has_unsaved_work: false,
            suspects_given_up: 0,
            flush_error: None,
            losses: Losses::default(),
        }
    }

    pub(super) async fn run(mut self, sink: &mut impl Sink) -> Result<Summary, Incomplete> {
        self.report_progress();
        let Some(origin) = self.origin.take() else {
            let gap = (self.job.state.trackers().enumerate())
                .filter(|(_, tracker)| tracker.is_at_replacement())
                .find_map(|(index, tracker)| Some(Gap(tracker.gap_at(&[])?, index)));
            let result = gap.map_or(Ok(()), |gap| self.meet(gap));
            return self.reporter.summary.into_result(result);
        };
        let mut is_first = !self.reporter.summary.is_resumed;
        let result = loop {
            let is_first = std::mem::take(&mut is_first);
            let Err(error) = self.attempt(&origin, is_first, sink).await else { break Ok(()) };
            if let Err(error) = self.recover(error, &origin, sink).await {
                break Err(error);
            }
        };
        if !self.is_resumable && !self.sink_is_broken {
            // Failing to tidy up is no error: the work is done, and what stays on the target is harmless.
            tokio::select! {
                biased;
                _ = sink.forget(&self.job.name) => {},
                () = self.end_of_grace.clone() => {},
            }
        }
        self.report_progress();
        let result = match result {
            Ok(()) if !self.is_dry_run => {
                check_dead_letters(&self.run.totals, self.suspects_given_up)
            }
            result => result,
        };
        self.reporter.summary.into_result(result)
    }

    /// Reads from the job's position on, and stores the checkpoint before and after.
    async fn attempt(
        &mut self,
        origin: &Origin,
        is_first: bool,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        self.job.state.is_closed = false;
        self.reporter.has_followed_to_the_end = false;
        let committed = self.commit(sink).await;
        self.reporter.is_unsaved = committed.is_err();
        committed?;
        let result = self.read_through_outages(origin, is_first, sink).await;
        self.job.state.is_closed = result.is_ok() && self.reporter.summary.outage().is_none();
        let committed = self.commit(sink).await;
        self.reporter.is_unsaved = committed.is_err() || self.sink_is_broken;
        result.and(committed.or_else(|error| self.unless_stopped(error)))
    }

    pub(super) fn report_progress(&mut self) {
        self.reporter.report(&self.run, &self.job);
    }

    async fn read_through_outages(
        &mut self,
        origin: &Origin,
        mut is_first: bool,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        loop {
            let result = self.read_all(origin, std::mem::take(&mut is_first), sink).await;
            match self.settle_suspects(result) {
                Err(error) if self.job.follows && self.job.is_outage && !is_slot_behind(&error) => {
                    if !self.wait_out(error, sink).await? {
                        return Ok(());
                    }
                }
                result => return result.or_else(|error| self.unless_stopped(error)),
            }
        }
    }

    /// A follower normally ends by a stop. So it is no error if the stop interrupts a wait for the
    /// sink, unless a page is in doubt or was lost.
    fn unless_stopped(&self, error: Error) -> Result<(), Error> {
        let is_waiting = self.job.is_outage || error.cause() == Cause::Cancelled;
        let is_settled =
            error.verdict() != Some(Verdict::Unknown) && error.cause() != Cause::RolledBack;
        if self.job.follows && self.run.options.is_stopping() && is_waiting && is_settled {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// Entries that were held back go to the dead letter if the run has nothing more to try.
    /// Otherwise the next run tries them again.
    fn settle_suspects(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        let is_at_its_end = match &result {
            Ok(()) => self.reporter.is_at_the_end(&self.job) || !self.run.options.is_stopping(),
            Err(error) => error.cause() == Cause::Gap,
        };
        if is_at_its_end {
            self.suspects_given_up = self.job.suspect_count();
            self.job.give_up_suspects();
        }
        self.job.rewind_to_suspects(&mut self.run);
        self.job.failure.take().filter(|_| is_at_its_end).map_or(result, Err)
    }

    fn read_all(
        &mut self,
        origin: &Origin,
        is_first: bool,
        sink: &mut impl Sink,
    ) -> impl Future<Output = Result<(), Error>> {
        let mut pages = origin.read(&self.job.state, &self.run.options.filter, is_first);
        async move {
            while !self.reporter.is_at_the_end(&self.job) && !self.should_end() {
                let idle_work = self.next_idle_work();
                let is_idle = async move {
                    match idle_work {
                        Some(time) => tokio::time::sleep_until(time.into()).await,
                        None => std::future::pending().await,
                    }
                };
                let read = tokio::select! {
                    biased;
                    () = self.run.options.stop.clone() => break,
                    read = pages.next() => Some(read),
                    () = is_idle => None,
                };
                match read {
                    None => self.do_idle_work(sink).await?,
                    Some(Ok(Fetched::Page(page))) => {
                        // On a single thread, this is when the request for the next page leaves.
                        tokio::task::yield_now().await;
                        self.deliver_page(&page, sink).await?;
                    }
                    Some(Ok(Fetched::Found(streams))) => {
                        self.job.state.streams.extend(streams);
                        // A sink's bookmarks can name only streams that its checkpoint has.
                        self.commit(sink).await?;
                        self.report_progress();
                    }
                    Some(Ok(Fetched::End)) => {
                        self.reporter.has_followed_to_the_end = true;
                        break;
                    }
                    Some(Err(error)) => {
                        let cause = error.cause();
                        self.job.is_outage = cause.is_transient() && cause != Cause::Protocol;
                        return Err(error);
                    }
                }
            }
            Ok(())
        }
    }

    /// When a follower has something to do although no entry comes.
    fn next_idle_work(&self) -> Option<Instant> {
        if !self.job.follows {
            None
        } else if self.has_unsaved_work {
            Some(self.job.save_due_at().into_std())
        } else if self.job.suspects.is_some() {
            Some(self.handed_over_at + RETRY_SUSPECTS_AFTER)
        } else {
            self.run.is_exactly_once.then(|| self.handed_over_at + CONFIRM_EVERY)
        }
    }

    async fn do_idle_work(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        if self.has_unsaved_work {
            self.save(sink)?;
        } else if let Some(error) = self.job.first_suspicion() {
            // Had the sink been down, they would go to the dead letter as soon as it is back.
            self.job.is_outage = true;
            return Err(error);
        } else {
            self.commit(sink).await?;
        }
        self.report_progress();
        Ok(())
    }

    /// Returns early if the replay ends before the page does.
    async fn deliver_page(&mut self, page: &MergedPage, sink: &mut impl Sink) -> Result<(), Error> {
        let (mut done, mut later) = (0, &page.steps[..]);
        loop {
            let steps;
            (steps, later) =
                later.split_at(later.iter().take_while(|step| step.gap().is_none()).count());
            for step in steps.iter().take_while(|step| step.at <= done) {
                self.job.state.apply(&step.change);
            }
            if self.job.follows {
                // The lag must show even if the sink now hangs.
                self.report_progress();
            }
            let end = later.first().map_or(page.entries.len(), |gap| gap.at);
            while done < end {
                let slice = PageSlice { entries: &page.entries[done..end], steps, offset: done };
                let Some(finished) = self.deliver(slice, sink).await? else { return Ok(()) };
                done += finished;
            }
            let Some((index, _)) = later.first().and_then(StateChange::gap) else { break };
            let tracker = &self.job.state.streams[index].tracker;
            if self.should_end() && tracker.cursor < tracker.through {
                return Ok(());
            }
            self.pass_gap(later, sink).await?;
            later = &later[1..];
        }
        if self.job.suspects.is_none() && self.reporter.summary.outages.end() {
            self.report_progress();
        }
        Ok(())
    }

    /// Stops at the gap of the first of `steps`, or goes past it.
    async fn pass_gap(&mut self, steps: &[StateChange], sink: &mut impl Sink) -> Result<(), Error> {
        let mut gaps = steps.iter().filter_map(StateChange::gap);
        let Some((first, span)) = gaps.next() else { return Ok(()) };
        if let Err(error) = self.meet(Gap(span, first)) {
            // Whoever decides to go on should know of the other streams' gaps too.
            let others = gaps.filter(|gap| gap.0 != first);
            others.for_each(|(index, span)| self.reporter.note_gap(index, span));
            return Err(error);
        }
        self.job.state.apply(&steps[0].change);
        // A sink may keep a record of gaps, and no entry need come after this one.
        self.deliver(PageSlice::of(&[]), sink).await.map(drop)
    }

    fn meet(&mut self, gap: Gap) -> Result<(), Error> {
        self.reporter.note_gap(gap.1, gap.0);
        if self.run.options.allows_gaps {
            return Ok(());
        }
        let key = self.job.state.streams[gap.1].key.as_deref();
        let place = key.map(|key| format!("in {} ", shown(key))).unwrap_or_default();
        Err(Error::new(Cause::Gap, format_args!("stopped {place}at {gap}")))
    }

    fn should_end(&self) -> bool {
        self.run.totals.tried() >= self.run.options.limit || self.run.options.is_stopping()
    }

    /// Hands the sink the start of `slice`. Returns how many entries are finished, or `None` to end.
    async fn deliver(
        &mut self,
        slice: PageSlice<'_>,
        sink: &mut impl Sink,
    ) -> Result<Option<usize>, Error> {
        if !slice.entries.is_empty() {
            if let Some(time) = self.run.next_page_at().filter(|_| !self.should_end()) {
                self.run.sleep_until(time).await;
            }
            if self.should_end() {
                return Ok(None);
            }
        }
        let (before, started) = (self.run.totals.tried(), Instant::now());
        let room = self.run.page_room(before).min(self.room);
        let (finished, taken) = self.hand_over(slice, room, sink).await?;
        self.room = if finished < taken { finished.max(1) } else { self.room }.saturating_mul(2);
        self.run.count_towards_rate(self.run.totals.tried() - before, started);
        if let Some(failure) = self.job.failure.take() {
            return Err(failure);
        }
        if finished == 0 && taken > 0 && !self.run.options.is_stopping() {
            return Err(no_progress());
        }
        self.has_unsaved_work = true;
        if self.job.follows && self.job.store.is_none() {
            self.run.forget_old_keys();
        }
        if self.job.is_save_due(&self.run) {
            self.save(sink)?;
        }
        self.report_progress();
        Ok(Some(finished))
    }

    async fn hand_over(
        &mut self,
        slice: PageSlice<'_>,
        room: usize,
        sink: &mut impl Sink,
    ) -> Result<(usize, usize), Error> {
        let keeps = self.run.is_exactly_once;
        let commits_entries = keeps && !slice.entries.is_empty();
        if commits_entries {
            self.job.is_page_in_doubt = true;
            // If the target loses its checkpoint after a crash, only the store shows that this page went out.
            if self.job.has_unsaved_first_effects() {
                self.save(sink)?;
            }
        }
        self.losses.note_counts(self.job.state.total, &mut self.run.totals);
        let commit = Commit::Checkpoint(&mut self.job, &mut self.reporter);
        let mut page =
            Page::new(&mut self.run, commit, slice, room).map_err(|error| error.to_error())?;
        let delivered = tokio::select! {
            biased;
            delivered = sink.deliver(&mut page) => delivered,
            () = self.end_of_grace.clone() => Err(abandoned(commits_entries)),
        };
        self.handed_over_at = Instant::now();
        // Where effects and checkpoint commit together, nothing of a failed page counts.
        let counts = if delivered.is_ok() || !keeps { page.close() } else { (0, 0) };
        let result = delivered.map_err(|error| self.job.note_failure(&error));
        if commits_entries {
            self.job.is_page_in_doubt =
                result.as_ref().is_err_and(|error| error.verdict() == Some(Verdict::Unknown));
        }
        self.sink_is_broken |= keeps && result.is_err();
        result.map(|()| counts)
    }

    /// Stores the checkpoint as it stands, wherever it is kept.
    pub(super) async fn commit(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        let mut kept = Ok(());
        if self.run.is_exactly_once && !self.sink_is_broken {
            kept = self.hand_over(PageSlice::of(&[]), 0, sink).await.map(drop);
        }
        // The store's copy is saved even so, since it is what shows the next run that the target lost its own.
        kept.and(self.save(sink))
    }

    pub(super) fn save(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        self.has_unsaved_work = false;
        // After a failed sync, a second one can succeed although the data is lost. So it is never retried.
        if self.flush_error.is_none() {
            match sink.flush() {
                Ok(mark) => self.job.state.mark = mark,
                Err(error) => self.flush_error = Some(error),
            }
        }
        self.flush_error
            .clone()
            .map_or_else(|| self.job.save(&mut self.run), Err)
            .map_err(|error| error.to_error())
    }
}

fn abandoned(is_in_doubt: bool) -> SinkError {
    let error = SinkError::from(Error::new(
        Cause::Cancelled,
        "stopped without waiting any longer for the sink",
    ));
    if is_in_doubt { error.in_doubt() } else { error }
}
