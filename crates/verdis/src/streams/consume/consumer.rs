//! The consumer's loop: what it does next, how it waits out an outage, and how it ends.

use std::time::{Duration, Instant, SystemTime};

use super::builder::ConsumerSettings;
use super::filter::GroupFilter;
use super::intake::{GroupStream, Trim};
use super::lease::LeaseStep;
use super::pending::{Held, PendingEntries};
use super::renewer::ClaimRenewer;
use super::restore::CountRecord;
use super::{Incomplete, Notice, Summary};
use crate::streams::entry::{Gap, GapSpan, SinkError, StreamId};
use crate::streams::sink::outage::CONSUMER_PAUSES;
use crate::streams::sink::{RunState, Sink, StopSignal, check_dead_letters};
use crate::streams::waiter::Waiter;
use crate::verdict::{Cause, Error};

/// An entry that is given back counts as idle for this long, so that any consumer claims it at once.
const FREED: Duration = Duration::from_secs(86_400);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Consumer {
    pub(super) settings: ConsumerSettings,
    pub(super) run: RunState,
    /// The name under which an exactly-once sink keeps the group's keys of events.
    pub(super) job: String,
    pub(super) streams: Vec<GroupStream>,
    pub(super) renewer: ClaimRenewer,
    pub(super) pending: PendingEntries,
    pub(super) filter: GroupFilter,
    pub(super) summary: Summary,
    pub(super) waiter: Waiter,
    pub(super) next_stream: usize,
    /// The most entries for the next page, going by how the sink coped with the last.
    pub(super) room: usize,

    pub(super) is_sink_open: bool,
    /// Entries applied in part, and no dead letter has them.
    pub(super) partly_applied: u64,
    /// The lowest and highest id that the sink has had.
    pub(super) handed_over: Option<[StreamId; 2]>,
    pub(super) counts: CountRecord,
    /// The server no longer counts the delivery that met the present outage.
    pub(super) is_refunded: bool,
}

/// Why a step did not get through.
pub(super) enum StepError {
    Outage(Error),
    Final(Error),
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        if error.cause().is_transient() || error.cause() == Cause::PoolExhausted {
            Self::Outage(error)
        } else {
            Self::Final(error)
        }
    }
}

impl From<SinkError> for StepError {
    fn from(error: SinkError) -> Self {
        // A replay can redo what its target lost. A consumer cannot, since it has acknowledged those entries.
        if error.may_pass() && error.cause() != Cause::RolledBack {
            Self::Outage(error.to_error())
        } else {
            Self::Final(error.to_error())
        }
    }
}

impl Consumer {
    pub(super) fn is_ordered(&self) -> bool {
        self.run.options.order_by.is_some()
    }

    pub(super) async fn run(
        mut self,
        sink: &mut impl Sink,
        end_of_grace: StopSignal,
    ) -> Result<Summary, Incomplete> {
        self.report_progress();

        let mut result = tokio::select! {
            biased;
            result = self.work(sink) => result,
            () = end_of_grace => Ok(()),
        };
        // Unfinished entries stay pending, so it is no error when a stop cuts the sink short.
        let is_cancelled = result.as_ref().is_err_and(|error| error.cause() == Cause::Cancelled);
        if is_cancelled && self.run.options.is_stopping() {
            result = Ok(());
        }
        _ = tokio::time::timeout(GOODBYE_TIMEOUT, self.leave()).await;
        (0..self.streams.len()).for_each(|stream| self.tell_trim(stream));
        self.report_progress();
        let result = result.map_err(|error| self.with_remedy(error)).and_then(|()| self.judge());
        self.summary.into_result(result)
    }

    async fn work(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        while !self.summary.is_drained && self.allowance() > 0 && !self.run.options.is_stopping() {
            match self.step(sink).await {
                Ok(()) => match self.pending.outage.clone() {
                    Some(error) => self.note_outage(&suspected(&error))?,
                    None if self.summary.outages.end() => {
                        self.is_refunded = false;
                        (self.settings.on_notice)(Notice::Recovered {});
                    }
                    None => {}
                },
                Err(StepError::Final(error)) => return Err(error),
                Err(StepError::Outage(error)) => self.wait_out(&error).await?,
            }
            self.report_progress();
        }
        // No later page would notice if a failover took the last ones, so they are checked here.
        match self.check_tallies(sink).await {
            Err(StepError::Final(error)) => Err(error),
            _ => Ok(()),
        }
    }

    async fn step(&mut self, sink: &mut impl Sink) -> Result<(), StepError> {
        if self.is_ordered() {
            self.attend_leases(sink.keeps_checkpoint()).await?;
        }
        if !self.is_sink_open {
            self.open_sink(sink).await?;
            self.is_sink_open = true;
        }
        if self.counts.target.is_none() {
            self.check_for_restore(sink).await?;
        }
        self.acknowledge().await?;
        self.save_counts(false).await;
        self.pending.give_up(true);
        if self.pending.ready.is_empty() && self.pending.exhausted.is_empty() {
            self.pending.retry(Instant::now());
        }
        let has_work =
            |pending: &PendingEntries| !(pending.ready.is_empty() && pending.exhausted.is_empty());
        if !has_work(&self.pending) && !self.take_in(sink).await? {
            self.pending.give_up(false);
            if !has_work(&self.pending) {
                return self.rest().await;
            }
        }
        // An exhausted entry goes to the dead letter next, so later entries of its key need not be given back.
        if self.pending.exhausted.is_empty() {
            self.hold_back();
        }
        self.tell_renewer();
        let handled = if self.pending.exhausted.is_empty() {
            self.deliver(sink).await
        } else {
            self.give_up(sink).await
        };
        self.is_sink_open = handled.is_ok() || !sink.keeps_checkpoint();
        self.tell_renewer();
        self.acknowledge().await?;
        handled?;
        self.fill_holes(sink).await
    }

    /// Ends a drain that is done, or waits for new entries, a retry or the next look at pending ones.
    async fn rest(&mut self) -> Result<(), StepError> {
        if self.settings.drains && self.pending.all().next().is_none() && self.is_drained().await? {
            self.summary.is_drained = true;
            return Ok(());
        }
        let sweeps =
            self.streams.iter().map(|source| source.next_sweep).filter(|_| self.pending.has_room());
        let retry = self.pending.next_retry().map(|next| next.0);
        let until = sweeps.chain(retry).min().unwrap_or_else(Instant::now);
        let stop = self.run.options.stop.clone();
        tokio::select! {
            waited = self.wait_for_entries(until) => Ok(waited?),
            () = stop => Ok(()),
        }
    }

    /// Notes that the server or the sink is down. Fails once that has lasted too long.
    fn note_outage(&mut self, error: &Error) -> Result<(), Error> {
        if self.summary.outage().is_none() {
            (self.settings.on_notice)(Notice::Outage { error });
        }
        let length = self.summary.outages.note(error.clone());
        let Some(limit) = self.settings.outage_limit.filter(|&limit| length >= limit) else {
            return Ok(());
        };
        let problem =
            format!("gave up after an outage of {limit:?}, which used up no deliveries: {error}");
        Err(Error::new(Cause::Unreachable, problem))
    }

    async fn wait_out(&mut self, error: &Error) -> Result<(), Error> {
        self.note_outage(error)?;
        self.report_progress();
        // Without this, each consumer that is killed during the outage would cost a delivery.
        if !self.is_refunded {
            let refund = set_counts(&self.streams, self.pending.ready.iter(), Duration::ZERO);
            self.is_refunded = refund.await.is_ok();
        }
        self.run.sleep_until(self.summary.outages.next_try(CONSUMER_PAUSES)).await;
        Ok(())
    }

    /// Tells the server of the entries that are finished or given back.
    pub(super) async fn acknowledge(&mut self) -> Result<(), Error> {
        for source in &mut self.streams {
            if !source.finished.is_empty() {
                source.group.acknowledge(&source.finished).await?;
                source.finished.clear();
            }
            if !source.given_back.is_empty() {
                let (ids, counts): (Vec<_>, Vec<_>) = source.given_back.iter().copied().unzip();
                source.group.keep(&ids, &counts, FREED.max(self.settings.claim_after)).await?;
                source.given_back.clear();
            }
        }
        Ok(())
    }

    pub(super) fn tell_renewer(&self) {
        let stream = self.pending.ready.front().map_or(0, |held| held.stream);
        self.renewer.claims.hold(stream, self.pending.all().map(|held| (held.stream, held.id())));
    }

    async fn leave(&mut self) -> Result<(), Error> {
        self.renewer.claims.hold(0, std::iter::empty());
        self.acknowledge().await?;
        let idle = FREED.max(self.settings.claim_after);
        set_counts(&self.streams, self.pending.all(), idle).await?;
        self.save_counts(true).await;
        let is_named = self.settings.consumer.is_some();
        for source in &mut self.streams {
            let left = Vec::from_iter(source.left.iter().copied());
            // Another consumer may have taken some of them over since.
            let gone = source.group.keep(&left, &[], idle).await?;
            // In order, later entries wait behind them, so a drain still has to report them.
            if source.order.is_none() || !self.settings.drains {
                source.left.retain(|id| gone.binary_search(id).is_err());
            }
            if let Some(order) = &source.order {
                order.lease.step(&source.group, LeaseStep::Leave).await?;
            }
            if !is_named {
                source.group.leave().await?;
            }
        }
        Ok(())
    }

    /// How many more entries the limit allows.
    pub(super) fn allowance(&self) -> u64 {
        self.run.options.limit.saturating_sub(self.summary.totals.tried())
    }

    pub(super) fn report_gap(&mut self, stream: usize, span: GapSpan) {
        self.summary.note_gap(stream, span, None);
        let key = &self.streams[stream].group.key;
        (self.settings.on_notice)(Notice::Gap { stream: key, gap: Gap(span, stream) });
    }

    /// Notes entries that the stream has lost. One trim can take pending entries, which are found in
    /// many parts, and undelivered ones. So all losses before the same `head` count as one gap.
    pub(super) fn report_loss(&mut self, stream: usize, span: GapSpan, head: StreamId) {
        if span.before > head {
            return self.report_gap(stream, span);
        }
        if self.streams[stream].trim.is_some_and(|trim| trim.head != head) {
            self.tell_trim(stream);
        }
        let earlier = self.streams[stream].trim.filter(|trim| trim.head == head);
        let whole = earlier.map_or(span, |trim| trim.span.joined(span));
        self.summary.note_gap(stream, whole, earlier.map(|trim| trim.span));
        let is_told = earlier.is_some_and(|trim| trim.is_told && trim.span == whole);
        self.streams[stream].trim = Some(Trim { span: whole, head, is_told });
    }

    pub(super) fn tell_trim(&mut self, stream: usize) {
        let GroupStream { trim, group, .. } = &mut self.streams[stream];
        if let Some(trim) = trim.as_mut().filter(|trim| !trim.is_told) {
            trim.is_told = true;
            let gap = Gap(trim.span, stream);
            (self.settings.on_notice)(Notice::Gap { stream: &group.key, gap });
        }
    }

    fn report_progress(&mut self) {
        let held = self.pending.all().map(Held::id);
        let oldest = held.chain(self.streams.iter().filter_map(GroupStream::oldest_waiting)).min();
        let age = oldest.and_then(|id| SystemTime::now().duration_since(id.time()?).ok());
        self.summary.lag = age.unwrap_or_default();
        self.summary.waiting = self.streams.iter().map(|source| source.waiting).sum();
        self.summary.left_pending =
            self.streams.iter().map(|source| source.left.len() as u64).sum();
        self.note_absent_fields();
        (self.settings.on_progress)(&self.summary);
    }

    /// Warns of a misspelt field at once, because the entries that a filter leaves out are acknowledged.
    fn note_absent_fields(&mut self) {
        // The list starts full at the first entry, and only shrinks.
        if self.summary.absent_fields().next().is_none() {
            let tell = &mut self.settings.on_notice;
            self.run.totals.absent_fields().for_each(|field| tell(Notice::AbsentField { field }));
        }
        self.summary.totals.absent_fields.clone_from(&self.run.totals.absent_fields);
    }

    /// Adds to a lost write how to repair it. The tally was lost with the effects, so a group that is
    /// set back applies only what is missing.
    fn with_remedy(&self, error: Error) -> Error {
        let lost = self.handed_over.filter(|_| error.cause() == Cause::RolledBack);
        let Some([first, last]) = lost else { return error };
        Error::new(
            Cause::RolledBack,
            format_args!(
                "{error}; this run handled {first} through {last}; to apply what the target lacks from there on, set the group back to {} with XGROUP SETID before any consumer goes on, unless the tally was evicted or another program has handled some of those entries",
                first.previous()
            ),
        )
    }

    fn judge(&self) -> Result<(), Error> {
        let Summary { left_pending, gap_count, .. } = self.summary;
        let (partly_applied, totals) = (self.partly_applied, &self.summary.totals);
        let fail = |cause, message: String| Err(Error::new(cause, message));
        if gap_count > 0 && !self.run.options.allows_gaps {
            fail(Cause::Gap, format!("entries are, or may be, missing; gaps: {gap_count}"))
        } else if let Some(last) = self.summary.failure.as_ref().filter(|_| left_pending > 0) {
            let problem = "entries keep failing, and there is no dead letter";
            fail(Cause::Sink, format!("{problem}; left pending: {left_pending}; the last: {last}"))
        } else if partly_applied > 0 {
            let problem = "entries applied only in part, so what is missing must be done by hand";
            fail(Cause::Sink, format!("{problem}: {partly_applied}"))
        } else {
            check_dead_letters(totals, self.pending.suspects_given_up)
        }
    }
}

/// Has the server count only the deliveries that the entries have used up.
async fn set_counts(
    streams: &[GroupStream],
    held: impl Iterator<Item = &Held>,
    idle: Duration,
) -> Result<(), Error> {
    let mut held: Vec<_> = held.map(|held| (held.stream, held.count())).collect();
    held.sort_unstable();
    for held in held.chunk_by(|one, next| one.0 == next.0) {
        let (ids, counts): (Vec<_>, Vec<_>) = held.iter().map(|held| held.1).unzip();
        streams[held[0].0].group.keep(&ids, &counts, idle).await?;
    }
    Ok(())
}

fn suspected(last: &SinkError) -> Error {
    Error::new(
        Cause::Sink,
        format_args!(
            "so many entries failed in a row that it looks like an outage; the last error: {last}"
        ),
    )
}
