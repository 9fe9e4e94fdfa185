//! Moves pages from the reader to the sink, and moves the checkpoint as they are finished.

use std::time::Instant;

use super::archive::Archive;
use super::gap::GapSpan;
use super::id::StoredId;
use super::page::Stretch;
use super::progress::Progress;
use super::reader::{FetchedPage, ReadFrom, Reader};
use super::stream_info::ArchiveContents;
use super::{Entry, Gap, Incomplete, Page, Sink, SinkError, StreamId, Summary};
use crate::pace::Pace;
use crate::verdict::{Cause, Error};

pub(super) struct Feeder {
    progress: Progress,
    /// `None` if there is nothing to read: the job had finished, or its stream is another one.
    reader: Option<(Reader, Option<Archive>)>,
    contents: Option<ArchiveContents>,
    /// The window has no start, and no page has been read yet. Entries trimmed until then are no gap.
    starts_at_head: bool,
    /// The most entries for the sink's next page. It shrinks while the sink finishes only part of each.
    room: usize,
    pace: Option<Pace>,
    /// A sink that keeps the checkpoint has failed on a page, and gets no further calls.
    sink_is_broken: bool,
    flush_error: Option<SinkError>,
}

impl Feeder {
    pub(super) fn new(
        progress: Progress,
        reader: Reader,
        archive: Option<(Archive, ArchiveContents)>,
        starts_at_head: bool,
    ) -> Self {
        let (archive, contents) = archive.unzip();
        Self { reader: Some((reader, archive)), contents, starts_at_head, ..Self::idle(progress) }
    }

    pub(super) fn idle(progress: Progress) -> Self {
        let pace = progress.replay.rate.map(|rate| Pace::new(rate, Instant::now()));
        Self {
            progress,
            reader: None,
            contents: None,
            starts_at_head: false,
            room: usize::MAX,
            pace,
            sink_is_broken: false,
            flush_error: None,
        }
    }

    pub(super) async fn run(mut self, sink: &mut impl Sink) -> Result<Summary, Incomplete> {
        self.progress.report_progress();
        let Some((reader, archive)) = self.reader.take() else {
            let result = self.meet_last_gaps();
            return self.end(result);
        };
        self.progress.state.is_closed = false;
        let mut result = self.commit(sink).await;
        if result.is_ok() {
            result = self.read_all(reader, archive, sink).await;
            result = self.settle_suspects(result);
            self.progress.state.is_closed = result.is_ok();
            let committed = self.commit(sink).await;
            self.progress.is_unsaved = committed.is_err() || self.sink_is_broken;
            result = result.and(committed);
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
        self.end(result)
    }

    /// Entries that were held back go to the dead letter if the run has nothing more to try.
    /// Otherwise the next run tries them again.
    fn settle_suspects(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        let is_at_its_end = match &result {
            Ok(()) => {
                self.progress.state.tracker.is_finished() || !self.progress.replay.is_stopping()
            }
            Err(error) => error.cause() == Cause::Gap,
        };
        if is_at_its_end {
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

    async fn read_all(
        &mut self,
        reader: Reader,
        archive: Option<Archive>,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let tracker = &self.progress.state.tracker;
        let mut pages =
            reader.start(tracker.cursor, tracker.through, archive.zip(self.contents.clone()));
        while self.progress.state.tracker.cursor < self.progress.state.tracker.through {
            if self.should_end() {
                return Ok(());
            }
            let fetched = tokio::select! {
                biased;
                () = self.progress.replay.stop.clone() => return Ok(()),
                fetched = pages.next() => fetched?,
            };
            // On a single thread, this is when the request for the next page leaves.
            tokio::task::yield_now().await;
            let FetchedPage { entries, through, origin } = fetched;
            self.observe(entries.first().map(Entry::id), origin);
            if !self.deliver_page(&entries, through, sink).await? {
                return Ok(());
            }
        }
        self.meet_last_gaps()
    }

    fn meet_last_gaps(&mut self) -> Result<(), Error> {
        while !self.progress.state.tracker.is_finished() {
            self.meet_gap(&[])?;
        }
        Ok(())
    }

    fn observe(&mut self, first: Option<StreamId>, origin: ReadFrom) {
        let state = &mut self.progress.state;
        let ReadFrom::Live(info) = origin else { return state.tracker.lose_count() };
        if let Some(info) = info.as_ref().filter(|_| std::mem::take(&mut self.starts_at_head)) {
            state.tracker.jump(first.unwrap_or(info.head()).previous().min(state.tracker.through));
            state.origin = StoredId(state.tracker.cursor);
            // The page itself shows that nothing before its first entry is wanted.
            state.tracker.floor =
                state.tracker.floor.max(info.head().previous().min(state.tracker.through));
        }
        state.tracker.observe(info, None, self.contents.as_ref());
        state.tracker.expect_upcoming(first);
    }

    /// False if the replay ends before the page does.
    async fn deliver_page(
        &mut self,
        mut unread: &[Entry],
        through: StreamId,
        sink: &mut impl Sink,
    ) -> Result<bool, Error> {
        loop {
            let clear = self.progress.state.tracker.clear_through();
            let (mut entries, later) =
                unread.split_at(unread.partition_point(|entry| entry.id() <= clear));
            // Before a gap, the cursor stays on the last entry.
            let end = if clear >= through {
                through
            } else {
                entries.last().map_or(StreamId::MIN, Entry::id)
            };
            while !entries.is_empty() || self.progress.state.tracker.cursor < end {
                let stretch =
                    Stretch { entries, through: end, upcoming: later.first().map(Entry::id) };
                let Some(finished) = self.deliver(stretch, sink).await? else { return Ok(false) };
                entries = &entries[finished..];
            }
            if clear >= through || self.should_end() {
                return Ok(clear >= through);
            }
            self.meet_gap(later)?;
            unread = later;
        }
    }

    fn meet_gap(&mut self, unread: &[Entry]) -> Result<(), Error> {
        if let Some(span) = self.progress.state.tracker.gap_at(unread) {
            let mut spans: Vec<GapSpan> =
                self.progress.summary.gaps.iter().map(|gap| gap.0).collect();
            span.add_to(&mut spans);
            self.progress.summary.gaps = spans.into_iter().map(Gap).collect();
            if !self.progress.replay.allows_gaps {
                return Err(Error::new(Cause::Gap, format_args!("stopped at {}", Gap(span))));
            }
            span.add_to(&mut self.progress.state.gaps);
        }
        self.progress.state.tracker.pass_gap();
        Ok(())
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
        let room = usize::try_from(room).unwrap_or(usize::MAX).min(self.room);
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
        let Err(error) = delivered else { return Ok(page.close()) };
        self.sink_is_broken = keeps;
        // Where effects and checkpoint commit together, nothing of a failed page counts.
        if !keeps {
            page.close();
        }
        Err(error.to_error())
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
    async fn commit(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        let mut kept = Ok(());
        if self.progress.sink_keeps_checkpoint && !self.sink_is_broken {
            let nothing = Stretch { entries: &[], through: StreamId::MIN, upcoming: None };
            kept = self.hand_over(nothing, 0, sink).await.map(drop);
        }
        // The store's copy is saved even so, since it is what shows the next run that the target lost its own.
        kept.and(self.save(sink))
    }

    fn save(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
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
