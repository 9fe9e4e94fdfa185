//! Moves pages from the reader to the sink, and moves the checkpoint as they are finished.

use std::time::{Duration, Instant};

use super::dead_letter::mass_failure;
use super::job_state::{Step, Stretch};
use super::merge::MergedPage;
use super::progress::Progress;
use super::read_ahead::Read;
use super::selection::shown;
use super::start::Origin;
use super::{Gap, Incomplete, Page, Sink, SinkError, Summary};
use crate::pace::Pace;
use crate::verdict::{Cause, Error, Verdict};

/// How long an idle follower holds suspects before it tries them again.
const RETRY_SUSPECTS_AFTER: Duration = Duration::from_secs(1);
/// An idle follower stores its checkpoint on the target this often. That shows whether the target has
/// lost pages, or another process has taken the job.
const CONFIRM_EVERY: Duration = Duration::from_secs(15);

pub(super) struct Feeder {
    pub(super) progress: Progress,
    /// `None` if there is nothing to read: the job had finished, or its stream is another one.
    origin: Option<Origin>,
    /// The most entries for the sink's next page. It shrinks while the sink finishes only part of each.
    room: usize,
    pace: Option<Pace>,
    /// A sink that keeps the checkpoint has failed, and gets no further pages unless it is opened again.
    pub(super) sink_is_broken: bool,
    /// How often a follower has tried again in this outage.
    pub(super) failed_attempts: u32,
    handed_over_at: Instant,
    has_unsaved_work: bool,
    /// The suspects that went to the dead letter because the run had nothing more to try.
    suspects_given_up: u64,
    flush_error: Option<SinkError>,
}

impl Feeder {
    pub(super) fn new(progress: Progress, origin: Option<Origin>) -> Self {
        let pace = progress.replay.rate.map(|rate| Pace::new(rate, Instant::now()));
        Self {
            progress,
            origin,
            room: usize::MAX,
            pace,
            sink_is_broken: false,
            failed_attempts: 0,
            handed_over_at: Instant::now(),
            has_unsaved_work: false,
            suspects_given_up: 0,
            flush_error: None,
        }
    }

    pub(super) async fn run(mut self, sink: &mut impl Sink) -> Result<Summary, Incomplete> {
        self.progress.report_progress();
        let Some(origin) = self.origin.take() else {
            let gap = (self.progress.state.trackers().enumerate())
                .filter(|(_, tracker)| tracker.is_at_replacement())
                .find_map(|(index, tracker)| Some(Gap(tracker.gap_at(&[])?, index)));
            let result = gap.map_or(Ok(()), |gap| self.meet(gap));
            return self.end(result);
        };
        self.progress.state.is_closed = false;
        let mut result = self.commit(sink).await;
        if result.is_ok() {
            result = self.read_through_outages(origin, sink).await;
            self.progress.state.is_closed =
                result.is_ok() && self.progress.summary.outage.is_none();
            let committed = self.commit(sink).await;
            self.progress.is_unsaved = committed.is_err() || self.sink_is_broken;
            result = result.and(committed.or_else(|error| self.excuse(error)));
        } else {
            self.progress.is_unsaved = true;
        }
        if self.progress.replay.job.is_none() && !self.sink_is_broken {
            // Failing to tidy up is no error: the work is done, and what stays on the target is harmless.
            tokio::select! {
                biased;
                _ = sink.forget(&self.progress.job) => {},
                () = self.progress.replay.abandon.clone() => {},
            }
        }
        self.progress.report_progress();
        let Summary { delivered, duplicates, failed, .. } = self.progress.summary;
        if result.is_ok() && !self.progress.replay.is_dry_run {
            result = mass_failure(delivered + duplicates, failed, self.suspects_given_up)
                .map_or(Ok(()), Err);
        }
        self.end(result)
    }

    async fn read_through_outages(
        &mut self,
        origin: Origin,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let mut is_first = !self.progress.summary.is_resumed;
        loop {
            let result = self.read_all(&origin, std::mem::take(&mut is_first), sink).await;
            match self.settle_suspects(result) {
                Err(error) if self.progress.replay.follows && self.progress.is_outage => {
                    if !self.ride_out(error, sink).await? {
                        return Ok(());
                    }
                }
                result => return result.or_else(|error| self.excuse(error)),
            }
        }
    }

    /// A stop is how a follower ends. So it is no error that the stop cut a wait for the sink short,
    /// unless a page is in doubt or was lost.
    fn excuse(&self, error: Error) -> Result<(), Error> {
        let Progress { replay, is_outage, .. } = &self.progress;
        let is_waiting = *is_outage || error.cause() == Cause::Cancelled;
        let is_settled =
            error.verdict() != Some(Verdict::Unknown) && error.cause() != Cause::RolledBack;
        if replay.follows && replay.is_stopping() && is_waiting && is_settled {
            Ok(())
        } else {
            Err(error)
        }
    }

    /// Entries that were held back go to the dead letter if the run has nothing more to try.
    /// Otherwise the next run tries them again.
    fn settle_suspects(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        let is_at_its_end = match &result {
            Ok(()) => self.progress.is_at_the_end() || !self.progress.replay.is_stopping(),
            Err(error) => error.cause() == Cause::Gap,
        };
        if is_at_its_end {
            self.suspects_given_up = self.progress.suspect_count();
            self.progress.give_up_suspects();
        }
        self.progress.rewind_to_suspects();
        self.progress.failure.take().filter(|_| is_at_its_end).map_or(result, Err)
    }

    fn end(self, result: Result<(), Error>) -> Result<Summary, Incomplete> {
        match result {
            Ok(()) => Ok(self.progress.summary),
            Err(error) => Err(Incomplete { error, summary: Some(Box::new(self.progress.summary)) }),
        }
    }

    fn read_all(
        &mut self,
        origin: &Origin,
        is_first: bool,
        sink: &mut impl Sink,
    ) -> impl Future<Output = Result<(), Error>> {
        let mut pages = origin.read(&self.progress, is_first);
        async move {
            while !self.progress.is_at_the_end() && !self.should_end() {
                let chore = self.next_chore();
                let is_idle = async move {
                    match chore {
                        Some(time) => tokio::time::sleep_until(time.into()).await,
                        None => std::future::pending().await,
                    }
                };
                let read = tokio::select! {
                    biased;
                    () = self.progress.replay.stop.clone() => break,
                    read = pages.next() => Some(read),
                    () = is_idle => None,
                };
                match read {
                    None => self.do_chore(sink).await?,
                    Some(Ok(Read::Page(page))) => {
                        // On a single thread, this is when the request for the next page leaves.
                        tokio::task::yield_now().await;
                        self.deliver_page(&page, sink).await?;
                    }
                    Some(Ok(Read::Found(streams))) => {
                        self.progress.state.streams.extend(streams);
                        // A sink's bookmarks can name only streams that its checkpoint has.
                        self.commit(sink).await?;
                        self.progress.report_progress();
                    }
                    Some(Ok(Read::End)) => {
                        self.progress.has_followed_to_the_end = true;
                        break;
                    }
                    Some(Err(error)) => {
                        let cause = error.cause();
                        self.progress.is_outage = cause.is_transient() && cause != Cause::Protocol;
                        return Err(error);
                    }
                }
            }
            Ok(())
        }
    }

    /// When a follower has something to do although no entry comes.
    fn next_chore(&self) -> Option<Instant> {
        let progress = Some(&self.progress).filter(|progress| progress.replay.follows)?;
        if self.has_unsaved_work {
            Some(progress.save_due_at().into_std())
        } else if progress.suspects.is_some() {
            Some(self.handed_over_at + RETRY_SUSPECTS_AFTER)
        } else {
            progress.sink_keeps_checkpoint.then(|| self.handed_over_at + CONFIRM_EVERY)
        }
    }

    async fn do_chore(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        if self.has_unsaved_work {
            self.save(sink)?;
        } else if let Some(error) = self.progress.first_suspicion() {
            // Had the sink been down, they would go to the dead letter as soon as it is back.
            self.progress.is_outage = true;
            return Err(error);
        } else {
            self.commit(sink).await?;
        }
        self.progress.report_progress();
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
                self.progress.state.apply(&step.change);
            }
            if self.progress.replay.follows {
                // The lag must show even if the sink now hangs.
                self.progress.report_progress();
            }
            let end = later.first().map_or(page.entries.len(), |gap| gap.at);
            while done < end {
                let stretch = Stretch { entries: &page.entries[done..end], steps, offset: done };
                let Some(finished) = self.deliver(stretch, sink).await? else { return Ok(()) };
                done += finished;
            }
            let Some((index, _)) = later.first().and_then(Step::gap) else { break };
            let tracker = &self.progress.state.streams[index].tracker;
            if self.should_end() && tracker.cursor < tracker.through {
                return Ok(());
            }
            self.pass_gap(later, sink).await?;
            later = &later[1..];
        }
        self.note_recovery();
        Ok(())
    }

    fn note_recovery(&mut self) {
        if self.progress.suspects.is_none() && self.progress.summary.outage.take().is_some() {
            self.failed_attempts = 0;
            self.progress.report_progress();
        }
    }

    /// Stops at the gap of the first of `steps`, or goes past it.
    async fn pass_gap(&mut self, steps: &[Step], sink: &mut impl Sink) -> Result<(), Error> {
        let mut gaps = steps.iter().filter_map(Step::gap);
        let Some((first, span)) = gaps.next() else { return Ok(()) };
        if let Err(error) = self.meet(Gap(span, first)) {
            // Whoever decides to go on should know of the other streams' gaps too.
            let others = gaps.filter(|gap| gap.0 != first);
            others.for_each(|(index, span)| self.progress.note_gap(index, span));
            return Err(error);
        }
        self.progress.state.apply(&steps[0].change);
        // A sink may keep a record of gaps, and no entry need come after this one.
        self.deliver(Stretch::of(&[]), sink).await.map(drop)
    }

    fn meet(&mut self, gap: Gap) -> Result<(), Error> {
        self.progress.note_gap(gap.1, gap.0);
        if self.progress.replay.allows_gaps {
            return Ok(());
        }
        let key = self.progress.state.streams[gap.1].key.as_deref();
        let place = key.map(|key| format!("in {} ", shown(key))).unwrap_or_default();
        Err(Error::new(Cause::Gap, format_args!("stopped {place}at {gap}")))
    }

    fn should_end(&self) -> bool {
        self.progress.summary.tried() >= self.progress.replay.limit
            || self.progress.replay.is_stopping()
    }

    /// Hands the sink the start of `stretch`. Returns how many entries are finished, or `None` to end.
    async fn deliver(
        &mut self,
        stretch: Stretch<'_>,
        sink: &mut impl Sink,
    ) -> Result<Option<usize>, Error> {
        if !stretch.entries.is_empty() && !self.wait_for_turn().await {
            return Ok(None);
        }
        let (replay, before) = (&self.progress.replay, self.progress.summary.tried());
        // A burst keeps every concurrent handler busy, but is never more than one second's entries.
        let at_once = (replay.concurrency as u64).min(replay.rate.unwrap_or(u64::MAX));
        let (burst, started) =
            (self.pace.map_or(u64::MAX, |pace| pace.burst().max(at_once)), Instant::now());
        let room = burst.min(replay.limit.saturating_sub(before));
        let room =
            usize::try_from(room).unwrap_or(usize::MAX).min(self.room).min(replay.page_entries);
        let (finished, taken) = self.hand_over(stretch, room, sink).await?;
        self.room = if finished < taken { finished.max(1) } else { self.room }.saturating_mul(2);
        if let Some(pace) = &mut self.pace {
            pace.spend(self.progress.summary.tried() - before, started);
        }
        if let Some(failure) = self.progress.failure.take() {
            return Err(failure);
        }
        if finished == 0 && taken > 0 && !self.progress.replay.is_stopping() {
            return Err(Error::new(
                Cause::Sink,
                "the sink said nothing of the first entry of its page",
            ));
        }
        self.has_unsaved_work = true;
        if self.progress.replay.follows {
            self.progress.forget_old_keys();
        }
        if self.progress.is_save_due() {
            self.save(sink)?;
        }
        self.progress.report_progress();
        Ok(Some(finished))
    }

    async fn hand_over(
        &mut self,
        stretch: Stretch<'_>,
        room: usize,
        sink: &mut impl Sink,
    ) -> Result<(usize, usize), Error> {
        let (keeps, abandon) =
            (self.progress.sink_keeps_checkpoint, self.progress.replay.abandon.clone());
        let may_have_effects = !stretch.entries.is_empty();
        let mut page =
            Page::new(&mut self.progress, stretch, room).map_err(|error| error.to_error())?;
        let delivered = tokio::select! {
            biased;
            delivered = sink.deliver(&mut page) => delivered,
            () = abandon => Err(abandoned(keeps && may_have_effects)),
        };
        self.handed_over_at = Instant::now();
        let Err(error) = delivered else { return Ok(page.close()) };
        self.sink_is_broken = keeps;
        // Where effects and checkpoint commit together, nothing of a failed page counts.
        if !keeps {
            page.close();
        }
        Err(self.progress.note_failure(&error))
    }

    /// False if the replay should end instead.
    async fn wait_for_turn(&mut self) -> bool {
        if let Some(turn) = self.pace.map(|pace| pace.next_turn())
            && turn > Instant::now()
            && !self.should_end()
        {
            tokio::select! {
                () = tokio::time::sleep_until(turn.into()) => {},
                () = self.progress.replay.stop.clone() => {},
            }
        }
        !self.should_end()
    }

    /// Stores the checkpoint as it stands, wherever it is kept.
    pub(super) async fn commit(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        let mut kept = Ok(());
        if self.progress.sink_keeps_checkpoint && !self.sink_is_broken {
            kept = self.hand_over(Stretch::of(&[]), 0, sink).await.map(drop);
        }
        // The store's copy is saved even so, since it is what shows the next run that the target lost its own.
        kept.and(self.save(sink))
    }

    pub(super) fn save(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        self.has_unsaved_work = false;
        // After a failed sync, a second one can succeed although the data is lost. So it is never retried.
        if self.flush_error.is_none() {
            match sink.flush() {
                Ok(mark) => self.progress.state.mark = mark,
                Err(error) => self.flush_error = Some(error),
            }
        }
        self.flush_error
            .clone()
            .map_or_else(|| self.progress.save(), Err)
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
