//! Sends a job's unsettled lines, and writes each to the journal before it leaves.

use std::ops::Range;

use verdis::internal::{
    CursorFields, CursorStore, Expected, JobBatch, operation_keys, operation_slots,
};
use verdis::{Cause, Verdict};

use super::claim::{Claim, UNSETTLED, removes_keys};
use super::cursor::{Counter, Unit};
use super::merge::{in_flight, merge, reopen_turned_away};
use super::open::{RunJob, Step};
use super::parts::Parts;
use super::progress::Progress;
use super::receipts::Ids;
use crate::Error;
use crate::chunk::{Chunk, Pick};
use crate::outcome::{Event, Halt, OnEvent};
use crate::row::{Row, Rows, StoredCause};
use crate::sender::{Answered, Sender};
use verdis::internal::Stop;

/// How many lines ahead a Cluster is told that the job may have reached.
const ANNOUNCED_AHEAD: u64 = 8192;

/// What a pass over the file needs under cursors.
pub(super) struct Cursors {
    pub(super) store: CursorStore,
    pub(super) counter: Counter,
    pub(super) parts: Parts,
}

/// Which lines a pass over the file sends, and what keeps them from applying twice.
#[derive(Default)]
pub(super) struct Pass<'a> {
    pub(super) cursors: Option<&'a mut Cursors>,
    pub(super) ids: Option<Ids<'a>>,
    pub(super) only_retries: bool,
}

pub(super) struct Sent {
    /// Why it stopped early, if it did.
    pub(super) halt: Option<Halt>,
    /// A cursor was not where it was expected.
    pub(super) is_surprised: bool,
}

/// What is needed to put a sent chunk's verdicts into the journal.
struct Tag {
    number: u64,
    /// The chunk's rows before this attempt, and the places of those that were sent.
    before: Rows,
    places: Vec<usize>,
    units: Vec<Unit>,
}

pub(super) struct JobSender<'a> {
    job: &'a RunJob<'a>,
    sender: Sender<'a, Tag>,
    cursors: Option<&'a mut Cursors>,
    ids: Option<Ids<'a>>,
    only_retries: bool,
    progress: Progress,
    settled: u64,
    is_surprised: bool,
    on_event: OnEvent<'a>,
}

impl<'a> JobSender<'a> {
    pub(super) fn new(
        job: &'a RunJob<'a>,
        Pass { cursors, ids, only_retries }: Pass<'a>,
        stop: &Stop,
        on_event: OnEvent<'a>,
    ) -> Result<Self, Error> {
        // Under cursors, the slots of a dead node would stay behind for the whole file.
        let mut sender = Sender::new(job.run, stop, job.is_cluster && cursors.is_none());
        sender.halts_when_turned_away = cursors.is_none();
        sender.uses_receipts = ids.is_some();
        let (progress, settled) = (job.progress()?, job.totals()?.settled());
        Ok(Self {
            job,
            sender,
            cursors,
            ids,
            only_retries,
            progress,
            settled,
            is_surprised: false,
            on_event,
        })
    }

    pub(super) async fn run(mut self) -> Result<Sent, Error> {
        let result = self.send_all().await;
        self.drain().await?;
        self.sender.tell_of_receipts(self.on_event);
        Ok(Sent {
            halt: result.err().map(Halt::Error).or(self.sender.halt),
            is_surprised: self.is_surprised,
        })
    }

    async fn send_all(&mut self) -> Result<(), Error> {
        let mut reached = 0;
        for step in self.job.steps(self.cursors.as_ref().map(|cursors| &cursors.store))? {
            let Step { number, chunk, rows } = step?;
            if self.only_retries && rows.is_none() {
                break;
            }
            let start = reached;
            reached += chunk.lines.len() as u64;
            let before = rows.unwrap_or_else(|| Rows::unsent(&chunk));
            let units = match &mut self.cursors {
                Some(Cursors { counter, .. }) => counter
                    .units(&chunk, &operation_slots(&self.job.run.client, &chunk.batch).await?),
                None => Vec::new(),
            };
            if !self.is_due(&before.rows) {
                // The cursors take the verdicts in the file's order.
                if self.cursors.is_some() && !self.sender.is_idle() {
                    self.drain().await?;
                }
                self.cursors
                    .iter_mut()
                    .for_each(|cursors| cursors.parts.settle(&units, &before.rows));
                continue;
            }
            let (chunk, places) = self.due_part(chunk, start, &before.rows)?;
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
            let tag = Tag { number, before, places, units };
            if !goes_alone {
                self.send(chunk, tag).await?;
            } else if !self.send_alone(chunk, tag).await? {
                self.is_surprised |= self.sender.halt.is_none();
                break;
            }
        }
        Ok(())
    }

    /// Whether this pass sends any of these lines.
    fn is_due(&self, rows: &[Row]) -> bool {
        rows.iter().any(|row| !row.is_settled() && (row.retried || !self.only_retries))
    }

    /// The units to send of the chunk that starts at the index `start`, and the places of their lines.
    fn due_part(
        &self,
        chunk: Chunk,
        start: u64,
        rows: &[Row],
    ) -> Result<(Chunk, Vec<usize>), Error> {
        if !rows.iter().any(|row| row.is_settled() || row.retried) {
            return Ok((chunk, (0..rows.len()).collect()));
        }
        let pick = |lines: Range<usize>| {
            let ids = self.ids.filter(|_| rows[lines.start].retried);
            let id = ids.and_then(|ids| ids.of(&chunk, start, &lines));
            (lines, id.map_or(Pick::AsItIs, Pick::Retry))
        };
        let due = chunk.units().filter(|lines| self.is_due(&rows[lines.clone()]));
        chunk.pick(due.map(pick)).map_err(|error| self.job.run.source.explain(&error))
    }

    /// Makes sure that a later run knows of these lines, which end before the index `reached`.
    async fn journal_ahead(
        &mut self,
        number: u64,
        pending: &Rows,
        reached: u64,
    ) -> Result<(), Error> {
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
        if let Some(Cursors { store, .. }) = self.cursors.as_ref().filter(|_| must_announce) {
            let reached = Some(self.progress.announced);
            let fields = CursorFields { reached, ..CursorFields::default() };
            store.update([(0, Expected::Present, fields)]).await?;
        }
        Ok(())
    }

    async fn send(&mut self, mut chunk: Chunk, tag: Tag) -> Result<(), Error> {
        let (mut batch, is_large) = (chunk.batch.share(), chunk.is_large());
        if let Some(Cursors { store, parts, .. }) = &mut self.cursors {
            let is_due =
                |unit: &&Unit| !tag.before.rows[unit.lines.clone()].iter().all(Row::is_settled);
            batch.join_cursors(store, parts.divide(tag.units.iter().filter(is_due)));
        }
        self.sender.send(chunk, batch, tag).await;
        if is_large { self.drain().await } else { Ok(()) }
    }

    /// Sends a chunk of one unit that no script can hold. False if the pass cannot go on after it.
    async fn send_alone(&mut self, mut chunk: Chunk, mut tag: Tag) -> Result<bool, Error> {
        let (Some(cursors), Some(unit)) = (&mut self.cursors, tag.units.pop()) else {
            return Ok(false);
        };
        let is_resend = tag.before.rows.iter().any(Row::is_beyond_proof);
        let Some(claim) = Claim::take(cursors, &unit, is_resend).await? else { return Ok(false) };
        let removes_records = removes_keys(&chunk);
        let batch = claim.batch(&mut chunk, &cursors.store, self.job.run.options.database);
        if !is_resend {
            // The claim shows that no earlier attempt has run.
            tag.before
                .rows
                .iter_mut()
                .for_each(|row| *row = Row { attempts: row.attempts, ..Row::unsent() });
        }
        let number = tag.number;
        self.sender.halts_when_turned_away = true;
        self.sender.send(chunk, batch, tag).await;
        self.sender.finish().await;
        self.sender.halts_when_turned_away = false;
        for Answered { rows, .. } in self.sender.answered_mut() {
            let is_turned_away = rows.rows.iter().any(|row| row.is_turned_away)
                && !rows
                    .rows
                    .iter()
                    .any(|row| row.verdict == Verdict::Unmet || row.may_have_had_effect());
            for row in &mut rows.rows {
                if is_turned_away {
                    (row.verdict, row.open) = (Verdict::NotRun, true);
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
            self.job.record_again(&mut self.progress).await?;
        }
        Ok(rows.iter().all(Row::is_settled))
    }

    /// Waits for all that is in flight, and journals it. Lines that a busy or full server turned away
    /// halt the sender, so they are all found here, together with everything that was sent after them.
    async fn drain(&mut self) -> Result<(), Error> {
        self.sender.finish().await;
        let answered = self.sender.answered_mut();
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
    fn commit(&mut self, next: Option<(u64, &Rows)>) -> Result<(), Error> {
        let (job, journal) = (&self.job.job, self.job.journal());
        let count_settled =
            |rows: &Rows| rows.rows.iter().filter(|row| row.is_settled()).count() as u64;
        self.progress.commits += 1;
        job.atomically(|| {
            for Answered { chunk, rows, tag } in self.sender.take_answered() {
                self.is_surprised |= rows.rows.iter().any(|row| {
                    !row.is_settled()
                        && matches!(
                            row.cause(),
                            Some(StoredCause::RolledBack | StoredCause::ReplyNotKept)
                        )
                });
                self.settled -= count_settled(&tag.before);
                let merged =
                    merge(tag.before, &tag.places, rows, chunk.units(), self.cursors.is_some());
                self.settled += count_settled(&merged);
                self.cursors
                    .iter_mut()
                    .for_each(|cursors| cursors.parts.settle(&tag.units, &merged.rows));
                journal.write(tag.number, &merged)?;
            }
            next.map_or(Ok(()), |(number, rows)| journal.write(number, rows))?;
            self.progress.save(job)?;
            let lines = self.job.run.lines;
            job.set_progress(
                self.settled,
                if lines == 0 { 1.0 } else { self.settled as f64 / lines as f64 },
            )
        })?;
        (self.on_event)(Event::Progress(self.settled));
        self.progress.witness(job, self.job.spec.first_digest())
    }
}
