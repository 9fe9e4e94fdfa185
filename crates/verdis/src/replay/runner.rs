//! Moves pages from the reader to the sink, and the checkpoint behind them.

use std::time::Duration;

use tokio::time::Instant;

use super::archive::{Archive, Extent};
use super::gap::Span;
use super::id::Stored;
use super::ledger::Ledger;
use super::page::Stretch;
use super::reader::{Fetched, Origin, Reader};
use super::{Entry, Gap, Incomplete, Page, Sink, SinkError, StreamId, Summary};
use crate::verdict::{Cause, Error};

pub(super) struct Runner {
    ledger: Ledger,
    /// `None` for a job that had finished.
    reader: Option<(Reader, Option<Archive>)>,
    extent: Option<Extent>,
    /// Until the first page, whatever is trimmed counts as history.
    starts_at_head: bool,
    /// The most entries for the sink's next page. It shrinks while the sink leaves entries open.
    room: usize,
    /// When the rate lets the next entry go.
    turn: Instant,
    sink_is_broken: bool,
    flush_error: Option<SinkError>,
}

impl Runner {
    pub(super) fn new(
        ledger: Ledger,
        reader: Reader,
        archive: Option<(Archive, Extent)>,
        starts_at_head: bool,
    ) -> Self {
        let (archive, extent) = archive.unzip();
        Self { reader: Some((reader, archive)), extent, starts_at_head, ..Self::idle(ledger) }
    }

    pub(super) fn idle(ledger: Ledger) -> Self {
        let turn = Instant::now();
        Self {
            ledger,
            reader: None,
            extent: None,
            starts_at_head: false,
            room: usize::MAX,
            turn,
            sink_is_broken: false,
            flush_error: None,
        }
    }

    pub(super) async fn run(mut self, sink: &mut impl Sink) -> Result<Summary, Incomplete> {
        self.ledger.report_progress();
        let Some((reader, archive)) = self.reader.take() else { return Ok(self.ledger.summary) };
        self.ledger.state.is_closed = false;
        let mut result = self.commit(sink).await;
        if result.is_ok() {
            result = self.read_all(reader, archive, sink).await;
            self.ledger.state.is_closed = result.is_ok();
            result = result.and(self.commit(sink).await);
        }
        if self.ledger.replay.job.is_none() && !self.sink_is_broken {
            // What is left behind does no harm, and all the work is done.
            _ = sink.forget(&self.ledger.job).await;
        }
        self.ledger.report_progress();
        match result {
            Ok(()) => Ok(self.ledger.summary),
            Err(error) => Err(Incomplete { error, summary: Some(Box::new(self.ledger.summary)) }),
        }
    }

    async fn read_all(
        &mut self,
        reader: Reader,
        archive: Option<Archive>,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let watch = &self.ledger.state.watch;
        let mut pages = reader.start(watch.cursor, watch.through, archive.zip(self.extent.clone()));
        while self.ledger.state.watch.cursor < self.ledger.state.watch.through {
            if self.should_end() {
                return Ok(());
            }
            let fetched = tokio::select! {
                biased;
                () = self.ledger.replay.stop.clone() => return Ok(()),
                fetched = pages.next() => fetched?,
            };
            // On a single thread, this is when the request for the next page leaves.
            tokio::task::yield_now().await;
            let Fetched { entries, through, origin } = fetched;
            self.observe(entries.first().map(Entry::id), origin);
            if !self.deliver_page(&entries, through, sink).await? {
                return Ok(());
            }
        }
        while !self.ledger.state.watch.is_finished() {
            self.meet_gap(&[])?;
        }
        Ok(())
    }

    fn observe(&mut self, first: Option<StreamId>, origin: Origin) {
        let state = &mut self.ledger.state;
        let Origin::Live(info) = origin else { return state.watch.lose_count() };
        if let Some(info) = info.as_ref().filter(|_| std::mem::take(&mut self.starts_at_head)) {
            state.watch.jump(first.unwrap_or(info.head()).previous().min(state.watch.through));
            state.origin = Stored(state.watch.cursor);
            // The page itself shows that nothing before its first entry is wanted.
            state.watch.floor =
                state.watch.floor.max(info.head().previous().min(state.watch.through));
        }
        state.watch.observe(info, None, self.extent.as_ref());
        state.watch.expect_upcoming(first);
    }

    /// False if the replay ends before the page does.
    async fn deliver_page(
        &mut self,
        mut unread: &[Entry],
        through: StreamId,
        sink: &mut impl Sink,
    ) -> Result<bool, Error> {
        loop {
            let clear = self.ledger.state.watch.clear_through();
            let (mut entries, behind) =
                unread.split_at(unread.partition_point(|entry| entry.id() <= clear));
            // Before a gap, the cursor stays on the last entry.
            let end = if clear >= through {
                through
            } else {
                entries.last().map_or(StreamId::MIN, Entry::id)
            };
            while !entries.is_empty() || self.ledger.state.watch.cursor < end {
                let stretch =
                    Stretch { entries, through: end, upcoming: behind.first().map(Entry::id) };
                let Some(finished) = self.deliver(stretch, sink).await? else { return Ok(false) };
                entries = &entries[finished..];
            }
            if clear >= through || self.should_end() {
                return Ok(clear >= through);
            }
            self.meet_gap(behind)?;
            unread = behind;
        }
    }

    fn meet_gap(&mut self, unread: &[Entry]) -> Result<(), Error> {
        if let Some(span) = self.ledger.state.watch.gap_at(unread) {
            let mut spans: Vec<Span> = self.ledger.summary.gaps.iter().map(|gap| gap.0).collect();
            span.add_to(&mut spans);
            self.ledger.summary.gaps = spans.into_iter().map(Gap).collect();
            if !self.ledger.replay.allows_gaps {
                return Err(Error::new(Cause::Gap, format_args!("stopped at {}", Gap(span))));
            }
            span.add_to(&mut self.ledger.state.gaps);
        }
        self.ledger.state.watch.pass_gap();
        Ok(())
    }

    fn should_end(&self) -> bool {
        self.ledger.summary.tried() >= self.ledger.replay.limit || self.ledger.replay.is_stopping()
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
        let (replay, before) = (&self.ledger.replay, self.ledger.summary.tried());
        let burst = replay
            .rate
            .map_or(u64::MAX, |rate| (rate / 20).max(replay.concurrency as u64).min(rate));
        let room = burst.min(replay.limit.saturating_sub(before));
        let room = usize::try_from(room).unwrap_or(usize::MAX).min(self.room);
        let (finished, taken) = self.hand_over(stretch, room, sink).await?;
        self.room = if finished < taken { finished.max(1) } else { self.room }.saturating_mul(2);
        if let Some(rate) = self.ledger.replay.rate {
            let handled = self.ledger.summary.tried() - before;
            self.turn += Duration::from_secs_f64(handled as f64 / rate as f64);
        }
        if let Some(failure) = self.ledger.failure.take() {
            return Err(failure);
        }
        if finished == 0 && taken > 0 && !self.ledger.replay.is_stopping() {
            return Err(Error::new(
                Cause::Sink,
                "the sink said nothing of the first entry of its page",
            ));
        }
        if self.ledger.is_save_due() {
            self.save(sink)?;
        }
        self.ledger.report_progress();
        Ok(Some(finished))
    }

    async fn hand_over(
        &mut self,
        stretch: Stretch<'_>,
        room: usize,
        sink: &mut impl Sink,
    ) -> Result<(usize, usize), Error> {
        let keeps = self.ledger.sink_keeps_checkpoint;
        let mut page =
            Page::new(&mut self.ledger, stretch, room).map_err(|error| error.to_error())?;
        let Err(error) = sink.deliver(&mut page).await else { return Ok(page.close()) };
        self.sink_is_broken = keeps;
        // Where effects and checkpoint commit together, nothing of a failed page counts.
        if !keeps {
            page.close();
        }
        Err(error.to_error())
    }

    /// False if the replay should end instead.
    async fn wait_for_turn(&mut self) -> bool {
        let now = Instant::now();
        if self.turn > now && !self.should_end() {
            tokio::select! {
                () = tokio::time::sleep_until(self.turn) => {},
                () = self.ledger.replay.stop.clone() => {},
            }
        }
        // Time lost in a stall is not made up in a burst.
        self.turn = self.turn.max(now.checked_sub(Duration::from_millis(10)).unwrap_or(now));
        !self.should_end()
    }

    /// Stores the checkpoint as it stands, wherever it is kept.
    async fn commit(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        if self.ledger.sink_keeps_checkpoint && !self.sink_is_broken {
            self.hand_over(
                Stretch { entries: &[], through: StreamId::MIN, upcoming: None },
                0,
                sink,
            )
            .await?;
        }
        self.save(sink)
    }

    fn save(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        // After a failed sync the next one can succeed without the data, so there must be none.
        if self.flush_error.is_none() {
            match sink.flush() {
                Ok(mark) => self.ledger.state.mark = mark,
                Err(error) => self.flush_error = Some(error),
            }
        }
        self.flush_error
            .clone()
            .map_or_else(|| self.ledger.save(), Err)
            .map_err(|error| error.to_error())
    }
}
