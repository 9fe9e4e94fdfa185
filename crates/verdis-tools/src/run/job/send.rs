//! Sends a job's unsettled lines, and writes each to the journal before it leaves.

use verdis::Sequence;

use super::cursor::{Counter, Unit};
use super::merge::{in_flight, merge, reopen_turned_away};
use super::open::{RunJob, Step};
use super::parts::Parts;
use super::progress::Progress;
use crate::run::outcome::{Event, Halt, OnEvent};
use crate::run::row::{Row, Rows, StoredCause};
use crate::run::sender::{Answered, Sender};
use crate::{Error, Stop};

/// How many lines ahead a Cluster is told that the job may have reached.
const ANNOUNCED_AHEAD: u64 = 8192;

/// What a pass over the file needs under `--once`.
pub(super) struct Cursors {
    pub(super) sequence: Sequence,
    pub(super) counter: Counter,
    pub(super) parts: Parts,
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
    sender: Sender<Tag>,
    cursors: Option<&'a mut Cursors>,
    progress: Progress,
    settled: u64,
    is_surprised: bool,
    on_event: OnEvent<'a>,
}

impl<'a> JobSender<'a> {
    pub(super) fn new(
        job: &'a RunJob<'a>,
        cursors: Option<&'a mut Cursors>,
        stop: &Stop,
        on_event: OnEvent<'a>,
    ) -> Result<Self, Error> {
        // Under cursors, the slots of a dead node would stay behind for the whole file.
        let mut sender = Sender::new(job.run, stop, job.is_cluster && cursors.is_none());
        sender.halts_when_turned_away = cursors.is_none();
        let (progress, settled) = (job.progress()?, job.totals()?.settled());
        Ok(Self { job, sender, cursors, progress, settled, is_surprised: false, on_event })
    }

    pub(super) async fn run(mut self) -> Result<Sent, Error> {
        let result = self.send_all().await;
        self.drain().await?;
        Ok(Sent {
            halt: result.err().map(Halt::Error).or(self.sender.halt),
            is_surprised: self.is_surprised,
        })
    }

    async fn send_all(&mut self) -> Result<(), Error> {
        let mut reached = 0;
        for step in self.job.steps(self.cursors.as_ref().map(|cursors| &cursors.sequence))? {
            let Step { number, chunk, rows } = step?;
            reached += chunk.lines.len() as u64;
            let before = rows.unwrap_or_else(|| Rows::unsent(&chunk));
            let units = match &mut self.cursors {
                Some(Cursors { sequence, counter, .. }) => {
                    counter.units(&chunk, &sequence.slots(&chunk.batch).await?)
                }
                None => Vec::new(),
            };
            let is_due = |lines: &std::ops::Range<usize>| {
                !before.rows[lines.clone()].iter().all(Row::is_settled)
            };
            if !is_due(&(0..chunk.lines.len())) {
                // The cursors take the verdicts in the file's order.
                if self.cursors.is_some() && !self.sender.is_idle() {
                    self.drain().await?;
                }
                self.cursors
                    .iter_mut()
                    .for_each(|cursors| cursors.parts.settle(&units, &before.rows));
                continue;
            }
            let (mut chunk, places) = if before.rows.iter().any(Row::is_settled) {
                chunk.subset(is_due).map_err(|error| self.job.run.source.explain(&error))?
            } else {
                (chunk, (0..before.rows.len()).collect())
            };
            if !self.sender.admit(&chunk).await {
                break;
            }
            let is_announced = reached <= self.progress.announced
                || self.cursors.is_none()
                || !self.job.is_cluster;
            self.progress.reached = self.progress.reached.max(reached);
            if !is_announced {
                self.progress.announced = reached + ANNOUNCED_AHEAD;
            }
            let pending =
                if chunk.is_select() { before.clone() } else { in_flight(&before, &places) };
            self.commit(Some((number, &pending)))?;

            let mut batch = chunk.batch.share();
            if let Some(Cursors { sequence, parts, .. }) = &mut self.cursors {
                sequence.join(
                    &mut batch,
                    parts.divide(units.iter().filter(|unit| is_due(&unit.lines))).into_iter(),
                );
                if !is_announced {
                    let reached = vec![("reached", self.progress.announced.to_string())];
                    sequence.set_cursors(&[(0, "any".to_owned(), reached)]).await?;
                }
            }
            let is_large = chunk.is_large();
            self.sender.send(chunk, batch, Tag { number, before, places, units }).await;
            if is_large {
                self.drain().await?;
            }
        }
        Ok(())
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
                    Sequence::keys(&self.job.run.client, &chunk.batch).await.unwrap_or_default();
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
        self.progress.witness(job, &self.job.spec.digest)
    }
}
