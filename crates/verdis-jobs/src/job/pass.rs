//! One pass over a job's file. It sends the unsettled lines, and writes each to the journal before it leaves.

use std::ops::Range;

use verdis::internal::{CursorFields, Expected, JobBatch, operation_keys};
use verdis::{Cause, Verdict};

use super::guard::Guard;
use super::open::{JobChunk, RunJob};
use crate::Result;
use crate::cursors::{Claim, CursorPass, CursorUnit, UNSETTLED, removes_keys};
use crate::file::{Chunk, Pick};
use crate::journal::{JobProgress, in_flight, merge, reopen_turned_away};
use crate::report::{Caller, Halt, Row, Rows, RunEvent, StoredCause};
use crate::send::{Answered, Window};
use crate::server::RecordUpdate;

/// How many lines ahead a Cluster is told that the job may have reached.
const ANNOUNCED_AHEAD: u64 = 8192;

/// What is needed to put a sent chunk's verdicts into the journal.
struct SentChunk {
    number: u64,
    /// The index in the file after its last line.
    reached: u64,
    /// The chunk's rows before this attempt, and the places of those that were sent.
    before: Rows,
    places: Vec<usize>,
    units: Vec<CursorUnit>,
}

pub(crate) struct Pass<'a> {
    job: &'a RunJob<'a>,
    window: Window<'a, SentChunk>,
    pub(crate) guard: Guard<'a>,
    pub(crate) cursors: Option<CursorPass>,
    /// A cursor was not where it was expected.
    pub(crate) has_cursor_mismatch: bool,
    progress: JobProgress,
    settled: u64,
}

impl<'a> Pass<'a> {
    /// Records on the server that the job has started.
    pub(crate) async fn start(
        job: &'a RunJob<'a>,
        guard: Guard<'a>,
        cursors: Option<CursorPass>,
        caller: Caller<'a>,
    ) -> Result<Self> {
        job.record_start(caller).await?;
        // A job under cursors stops when a node is down, since no later line of that node's slots could apply.
        let mut window = Window::new(job.run, caller, job.is_cluster && cursors.is_none());
        window.halts_when_turned_away = cursors.is_none();
        window.uses_receipts = guard.uses_receipts();
        let progress = job.progress()?;
        let settled = job.totals()?.settled();
        Ok(Self { job, window, guard, cursors, has_cursor_mismatch: false, progress, settled })
    }

    /// Returns why it stopped early, if it did.
    pub(crate) async fn send(&mut self) -> Result<Option<Halt>> {
        let result = self.send_all().await;
        self.drain().await?;
        self.window.tell_of_receipts();
        Ok(result.err().map(Halt::Error).or(self.window.halt.take()))
    }

    async fn send_all(&mut self) -> Result<()> {
        for next in self.job.chunks(self.cursors.as_ref().map(|cursors| &cursors.store))? {
            let JobChunk { number, chunk, rows: before, is_journaled } = next?;
            if self.job.sends_only_retries(self.guard) && !is_journaled {
                break;
            }
            let reached = chunk.index_of(chunk.lines.len());
            let units = match &mut self.cursors {
                Some(cursors) => cursors.counter.units(&self.job.run.client, &chunk).await?,
                None => Vec::new(),
            };
            if !self.is_due(&before.rows) {
                // The cursors take the verdicts in the file's order.
                if self.cursors.is_some() && !self.window.is_idle() {
                    self.drain().await?;
                }
                if let Some(cursors) = &mut self.cursors {
                    cursors.settle(&units, &before.rows);
                }
                continue;
            }
            self.job.replication.note_sent(chunk.index_of(0)..reached);
            let (chunk, places) = self.due_part(chunk, &before.rows)?;
            let goes_alone = self.job.run.file.unscriptable.contains(chunk.lines[0].number);
            if goes_alone {
                self.drain().await?;
            }
            if !self.window.admit(&chunk).await {
                break;
            }
            let pending =
                if chunk.is_select() { before.clone() } else { in_flight(&before, &places) };
            self.journal_ahead(number, &pending, reached).await?;
            let tag = SentChunk { number, reached, before, places, units };
            if !goes_alone {
                self.send_chunk(chunk, tag).await?;
            } else if !self.send_alone(chunk, tag).await? {
                self.has_cursor_mismatch |= self.window.halt.is_none();
                break;
            }
        }
        Ok(())
    }

    /// Whether this pass sends any of these lines.
    fn is_due(&self, rows: &[Row]) -> bool {
        let only_retries = self.job.sends_only_retries(self.guard);
        rows.iter().any(|row| !row.is_settled() && (row.retried || !only_retries))
    }

    /// The units to send of the chunk, and the places of their lines.
    fn due_part(&self, chunk: Chunk, rows: &[Row]) -> Result<(Chunk, Vec<usize>)> {
        if !rows.iter().any(|row| row.is_settled() || row.retried) {
            return Ok((chunk, (0..rows.len()).collect()));
        }
        let pick = |lines: Range<usize>| {
            let id = self.guard.id(&chunk, &lines).filter(|_| rows[lines.start].retried);
            (lines, id.map_or(Pick::AsItIs, Pick::Retry))
        };
        let due = chunk.units().filter(|lines| self.is_due(&rows[lines.clone()]));
        chunk.pick(&self.job.run.source, due.map(pick))
    }

    /// Journals these lines before they are sent. `reached` is the index in the file after the last.
    async fn journal_ahead(&mut self, number: u64, pending: &Rows, reached: u64) -> Result<()> {
        let progress = &mut self.progress;
        let must_announce =
            reached > progress.announced && self.cursors.is_some() && self.job.is_cluster;
        progress.reached = progress.reached.max(reached);
        if must_announce {
            progress.announced = reached + ANNOUNCED_AHEAD;
        }
        if pending.rows.iter().any(|row| row.retried && row.is_in_doubt()) {
            progress.last_retry = progress.commits + 1;
        }
        self.commit(Some((number, pending)))?;
        if let Some(CursorPass { store, .. }) = self.cursors.as_ref().filter(|_| must_announce) {
            let reached = Some(self.progress.announced);
            let fields = CursorFields { reached, ..CursorFields::default() };
            store.update([(0, Expected::Present, fields)]).await?;
        }
        Ok(())
    }

    async fn send_chunk(&mut self, mut chunk: Chunk, tag: SentChunk) -> Result<()> {
        let mut batch = chunk.batch.share();
        let is_large = chunk.is_large();
        if let Some(cursors) = &mut self.cursors {
            let is_due = |unit: &&CursorUnit| {
                !tag.before.rows[unit.lines.clone()].iter().all(Row::is_settled)
            };
            let parts = cursors.divide(tag.units.iter().filter(is_due));
            batch.join_cursors(&cursors.store, parts);
        }
        self.window.send(chunk, batch, tag).await;
        if is_large { self.drain().await } else { Ok(()) }
    }

    /// Sends a chunk of one unit that no script can hold. False if the pass cannot go on after it.
    async fn send_alone(&mut self, mut chunk: Chunk, mut tag: SentChunk) -> Result<bool> {
        let (Some(cursors), Some(unit)) = (&mut self.cursors, tag.units.pop()) else {
            return Ok(false);
        };
        let is_resend = tag.before.rows.iter().any(Row::is_beyond_proof);
        let Some(claim) = Claim::take(cursors, &unit, is_resend).await? else { return Ok(false) };
        let removes_records = removes_keys(&chunk);
        let batch = claim.batch(&mut chunk, &cursors.store, self.job.run.options.database);
        if !is_resend {
            // The claim shows that no earlier attempt has run.
            for row in &mut tag.before.rows {
                *row = Row { attempts: row.attempts, ..Row::unsent() };
            }
        }
        let number = tag.number;
        self.window.halts_when_turned_away = true;
        self.window.send(chunk, batch, tag).await;
        self.window.finish().await;
        self.window.halts_when_turned_away = false;
        for Answered { rows, .. } in self.window.answered_mut() {
            let is_turned_away = rows.rows.iter().any(|row| row.is_turned_away)
                && !rows.rows.iter().any(Row::may_have_run);
            for row in &mut rows.rows {
                if is_turned_away {
                    row.verdict = Verdict::NotRun;
                    row.open = true;
                } else if row.is_in_doubt() {
                    *row = Row::unknown(row.attempts, Cause::ReplyNotKept, UNSETTLED);
                }
            }
        }
        self.commit(None)?;
        let rows = self.job.journal().read(number)?.unwrap_or_default().rows;
        if let Some(cursors) = &mut self.cursors {
            claim.settle(cursors, &rows).await?;
        }
        if removes_records {
            let update = self.job.record_update(&mut self.progress)?;
            self.job.run.record_start(&RecordUpdate { has_sent: true, ..update }).await?;
        }
        Ok(rows.iter().all(Row::is_settled))
    }

    /// Waits for all that is in flight, and journals it. Lines that a busy or full server turned away
    /// stop the sending, so they are all found here, together with everything that was sent after them.
    async fn drain(&mut self) -> Result<()> {
        self.window.finish().await;
        let answered = self.window.answered_mut();
        if self.cursors.is_none()
            && answered.iter().any(|one| one.rows.rows.iter().any(|row| row.is_turned_away))
        {
            let mut chunks = Vec::new();
            for Answered { chunk, rows, .. } in answered {
                let keys =
                    operation_keys(&self.job.run.client, &chunk.batch).await.unwrap_or_default();
                chunks.push((&*chunk, keys, &mut rows.rows[..]));
            }
            reopen_turned_away(&mut chunks);
        }
        self.commit(None)
    }

    /// Makes durable the verdicts that have come in, and the rows of the chunk that is about to be sent.
    fn commit(&mut self, next: Option<(u64, &Rows)>) -> Result<()> {
        let job = &self.job.job;
        let journal = self.job.journal();
        let count_settled =
            |rows: &Rows| rows.rows.iter().filter(|row| row.is_settled()).count() as u64;
        self.progress.commits += 1;
        job.atomically(|| {
            for Answered { chunk, rows, tag } in self.window.take_answered() {
                self.has_cursor_mismatch |= rows.rows.iter().any(shows_cursor_mismatch);
                self.job.replication.note_answered(tag.reached);
                self.settled -= count_settled(&tag.before);
                let has_cursors = self.cursors.is_some();
                let merged = merge(tag.before, &tag.places, rows, chunk.units(), has_cursors);
                self.settled += count_settled(&merged);
                if let Some(cursors) = &mut self.cursors {
                    cursors.settle(&tag.units, &merged.rows);
                }
                journal.write(tag.number, &merged)?;
            }
            next.map_or(Ok(()), |(number, rows)| journal.write(number, rows))?;
            self.progress.save(job)?;
            let lines = self.job.run.file.lines;
            let share = if lines == 0 { 1.0 } else { self.settled as f64 / lines as f64 };
            job.set_progress(self.settled, share)
        })?;
        (self.window.caller.on_event)(RunEvent::Progress(self.settled));
        self.progress.witness(job, self.job.spec.first_digest())
    }
}

fn shows_cursor_mismatch(row: &Row) -> bool {
    !row.is_settled()
        && matches!(row.cause(), Some(StoredCause::RolledBack | StoredCause::ReplyNotKept))
}
