//! Sends a job's unsettled lines, and writes each to the journal before it leaves.

use std::ops::Range;

use verdis::internal::{CursorFields, Expected, JobBatch, operation_keys};
use verdis::{Cause, Verdict};

use super::compare_receipts::Ids;
use super::open::{JobChunk, RunJob};
use crate::Result;
use crate::cursors::{Claim, CursorPass, UNSETTLED, Unit, removes_keys};
use crate::file::{Chunk, Pick};
use crate::journal::{Progress, in_flight, merge, reopen_turned_away};
use crate::report::{Caller, Event, Halt, Row, Rows, StoredCause};
use crate::send::{Answered, Sender};

/// How many lines ahead a Cluster is told that the job may have reached.
const ANNOUNCED_AHEAD: u64 = 8192;

/// Which lines a pass over the file sends, and what keeps them from applying twice.
pub(crate) struct Pass<'a> {
    pub(crate) cursors: Option<CursorPass>,
    pub(crate) ids: Option<Ids<'a>>,
    pub(crate) only_retries: bool,
}

pub(crate) struct Sent {
    /// Why it stopped early, if it did.
    pub(crate) halt: Option<Halt>,
    /// A cursor was not where it was expected.
    pub(crate) has_cursor_mismatch: bool,
    pub(crate) cursors: Option<CursorPass>,
}

/// What is needed to put a sent chunk's verdicts into the journal.
struct SentChunk {
    number: u64,
    /// The chunk's rows before this attempt, and the places of those that were sent.
    before: Rows,
    places: Vec<usize>,
    units: Vec<Unit>,
}

struct JobSender<'a> {
    job: &'a RunJob<'a>,
    sender: Sender<'a, SentChunk>,
    pass: Pass<'a>,
    progress: Progress,
    settled: u64,
    has_cursor_mismatch: bool,
}

impl RunJob<'_> {
    /// Records the job as started, and goes over the file once.
    pub(crate) async fn send_pass(&self, pass: Pass<'_>, caller: Caller<'_>) -> Result<Sent> {
        self.record_start(caller).await?;
        let has_cursors = pass.cursors.is_some();
        // Under cursors, the slots of a dead node would stay behind for the whole file.
        let mut sender = Sender::new(self.run, caller, self.is_cluster && !has_cursors);
        sender.halts_when_turned_away = !has_cursors;
        sender.uses_receipts = pass.ids.is_some();
        let progress = self.progress()?;
        let settled = self.totals()?.settled();
        let mut sending =
            JobSender { job: self, sender, pass, progress, settled, has_cursor_mismatch: false };
        let result = sending.send_all().await;
        sending.drain().await?;
        let JobSender { mut sender, pass, has_cursor_mismatch, .. } = sending;
        sender.tell_of_receipts();
        let halt = result.err().map(Halt::Error).or(sender.halt);
        Ok(Sent { halt, has_cursor_mismatch, cursors: pass.cursors })
    }
}

impl JobSender<'_> {
    async fn send_all(&mut self) -> Result<()> {
        for next in self.job.chunks(self.pass.cursors.as_ref().map(|cursors| &cursors.store))? {
            let JobChunk { number, chunk, rows: before, is_journaled } = next?;
            if self.pass.only_retries && !is_journaled {
                break;
            }
            let reached = chunk.index_of(chunk.lines.len());
            let units = match &mut self.pass.cursors {
                Some(cursors) => cursors.counter.units(&self.job.run.client, &chunk).await?,
                None => Vec::new(),
            };
            if !self.is_due(&before.rows) {
                // The cursors take the verdicts in the file's order.
                if self.pass.cursors.is_some() && !self.sender.is_idle() {
                    self.drain().await?;
                }
                if let Some(cursors) = &mut self.pass.cursors {
                    cursors.parts.settle(&units, &before.rows);
                }
                continue;
            }
            let (chunk, places) = self.due_part(chunk, &before.rows)?;
            let goes_alone = self.job.run.unscriptable.contains(chunk.lines[0].number);
            if goes_alone {
                self.drain().await?;
            }
            if !self.sender.admit(&chunk).await {
                break;
            }
            let pending =
                if chunk.is_select() { before.clone() } else { in_flight(&before, &places) };
            self.journal_ahead(number, &pending, reached).await?;
            let tag = SentChunk { number, before, places, units };
            if !goes_alone {
                self.send(chunk, tag).await?;
            } else if !self.send_alone(chunk, tag).await? {
                self.has_cursor_mismatch |= self.sender.halt.is_none();
                break;
            }
        }
        Ok(())
    }

    /// Whether this pass sends any of these lines.
    fn is_due(&self, rows: &[Row]) -> bool {
        rows.iter().any(|row| !row.is_settled() && (row.retried || !self.pass.only_retries))
    }

    /// The units to send of the chunk, and the places of their lines.
    fn due_part(&self, chunk: Chunk, rows: &[Row]) -> Result<(Chunk, Vec<usize>)> {
        if !rows.iter().any(|row| row.is_settled() || row.retried) {
            return Ok((chunk, (0..rows.len()).collect()));
        }
        let pick = |lines: Range<usize>| {
            let ids = self.pass.ids.filter(|_| rows[lines.start].retried);
            let id = ids.and_then(|ids| ids.of(&chunk, &lines));
            (lines, id.map_or(Pick::AsItIs, Pick::Retry))
        };
        let due = chunk.units().filter(|lines| self.is_due(&rows[lines.clone()]));
        chunk.pick(due.map(pick)).map_err(|error| self.job.run.source.explain(&error))
    }

    /// Makes sure that a later run knows of these lines, which end before the index `reached`.
    async fn journal_ahead(&mut self, number: u64, pending: &Rows, reached: u64) -> Result<()> {
        let progress = &mut self.progress;
        let must_announce =
            reached > progress.announced && self.pass.cursors.is_some() && self.job.is_cluster;
        progress.reached = progress.reached.max(reached);
        if must_announce {
            progress.announced = reached + ANNOUNCED_AHEAD;
        }
        if pending.rows.iter().any(|row| row.retried && row.is_in_doubt()) {
            progress.last_retry = progress.commits + 1;
        }
        self.commit(Some((number, pending)))?;
        if let Some(CursorPass { store, .. }) = self.pass.cursors.as_ref().filter(|_| must_announce)
        {
            let reached = Some(self.progress.announced);
            let fields = CursorFields { reached, ..CursorFields::default() };
            store.update([(0, Expected::Present, fields)]).await?;
        }
        Ok(())
    }

    async fn send(&mut self, mut chunk: Chunk, tag: SentChunk) -> Result<()> {
        let mut batch = chunk.batch.share();
        let is_large = chunk.is_large();
        if let Some(CursorPass { store, parts, .. }) = &mut self.pass.cursors {
            let is_due =
                |unit: &&Unit| !tag.before.rows[unit.lines.clone()].iter().all(Row::is_settled);
            batch.join_cursors(store, parts.divide(tag.units.iter().filter(is_due)));
        }
        self.sender.send(chunk, batch, tag).await;
        if is_large { self.drain().await } else { Ok(()) }
    }

    /// Sends a chunk of one unit that no script can hold. False if the pass cannot go on after it.
    async fn send_alone(&mut self, mut chunk: Chunk, mut tag: SentChunk) -> Result<bool> {
        let (Some(cursors), Some(unit)) = (&mut self.pass.cursors, tag.units.pop()) else {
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
        self.sender.halts_when_turned_away = true;
        self.sender.send(chunk, batch, tag).await;
        self.sender.finish().await;
        self.sender.halts_when_turned_away = false;
        for Answered { rows, .. } in self.sender.answered_mut() {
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
        if let Some(cursors) = &mut self.pass.cursors {
            claim.settle(cursors, &rows).await?;
        }
        if removes_records {
            self.job.record_again(&mut self.progress).await?;
        }
        Ok(rows.iter().all(Row::is_settled))
    }

    /// Waits for all that is in flight, and journals it. Lines that a busy or full server turned away
    /// halt the sender, so they are all found here, together with everything that was sent after them.
    async fn drain(&mut self) -> Result<()> {
        self.sender.finish().await;
        let answered = self.sender.answered_mut();
        if self.pass.cursors.is_none()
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
            for Answered { chunk, rows, tag } in self.sender.take_answered() {
                self.has_cursor_mismatch |= rows.rows.iter().any(shows_cursor_mismatch);
                self.settled -= count_settled(&tag.before);
                let merged = merge(
                    tag.before,
                    &tag.places,
                    rows,
                    chunk.units(),
                    self.pass.cursors.is_some(),
                );
                self.settled += count_settled(&merged);
                if let Some(cursors) = &mut self.pass.cursors {
                    cursors.parts.settle(&tag.units, &merged.rows);
                }
                journal.write(tag.number, &merged)?;
            }
            next.map_or(Ok(()), |(number, rows)| journal.write(number, rows))?;
            self.progress.save(job)?;
            let lines = self.job.run.lines;
            let share = if lines == 0 { 1.0 } else { self.settled as f64 / lines as f64 };
            job.set_progress(self.settled, share)
        })?;
        (self.sender.caller.on_event)(Event::Progress(self.settled));
        self.progress.witness(job, self.job.spec.first_digest())
    }
}

fn shows_cursor_mismatch(row: &Row) -> bool {
    !row.is_settled()
        && matches!(row.cause(), Some(StoredCause::RolledBack | StoredCause::ReplyNotKept))
}
