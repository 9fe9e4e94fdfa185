//! Sends a job's unsettled lines, and writes each to the journal before it leaves.

use verdis::Sequence;

use super::merge::{in_flight, merge};
use super::open::{RunJob, Step};
use crate::run::chunk::Chunk;
use crate::run::outcome::{Event, Halt, OnEvent};
use crate::run::row::{Row, Rows, StoredCause};
use crate::run::sender::{Answered, Sender};
use crate::{Error, Stop};

/// What is needed to put a sent chunk's verdicts into the journal.
struct Tag {
    number: u64,
    /// The chunk's rows before this attempt, and the places of those that were sent.
    before: Rows,
    places: Vec<usize>,
    /// Its number in the sequence.
    link: u64,
}

pub(super) struct JobSender<'a> {
    job: &'a RunJob<'a>,
    sender: Sender<Tag>,
    sequence: Option<Sequence>,
    /// Batches in the sequence so far, and how many from its start have durable verdicts.
    links: u64,
    released: u64,
    settled: u64,
    is_behind: bool,
    on_event: OnEvent<'a>,
}

impl<'a> JobSender<'a> {
    pub(super) fn new(
        job: &'a RunJob<'a>,
        sequence: Option<Sequence>,
        is_cluster: bool,
        stop: &Stop,
        on_event: OnEvent<'a>,
    ) -> Result<Self, Error> {
        // A sequence that went on past a dead node could never release its replies.
        let sender = Sender::new(job.run, stop, is_cluster && sequence.is_none());
        Ok(Self {
            job,
            sender,
            sequence,
            links: 0,
            released: 0,
            settled: job.totals()?.settled(),
            is_behind: false,
            on_event,
        })
    }

    /// Returns why it stopped early, if it did, and whether the server has lost earlier writes.
    pub(super) async fn run(mut self) -> Result<(Option<Halt>, bool), Error> {
        let result = self.send_all().await;
        self.sender.finish().await;
        self.commit(None)?;
        Ok((result.err().map(Halt::Error).or(self.sender.halt), self.is_behind))
    }

    async fn send_all(&mut self) -> Result<(), Error> {
        for step in self.job.steps(self.job.run.options.chunk_size())? {
            let Step { number, chunk, rows } = step?;
            let before = rows.unwrap_or_else(|| Rows::all(chunk.lines.len(), Row::unsent()));
            let (chunk, places) = self.pick(chunk, &before.rows);
            let is_link = self.sequence.is_some() && !chunk.is_select() && !places.is_empty();
            self.links += u64::from(is_link);
            if places.iter().all(|&place| before.rows[place].is_settled()) {
                if let Some(sequence) = self.sequence.as_mut().filter(|_| is_link) {
                    sequence.skip(&chunk.batch).await?;
                    self.released += u64::from(self.released + 1 == self.links);
                }
                continue;
            }
            if !self.sender.admit(&chunk).await {
                break;
            }
            let mut batch = chunk.batch.clone();
            if let Some(sequence) = self.sequence.as_mut().filter(|_| is_link) {
                sequence.release(self.released);
                // What the user chose to resend goes as if for the first time.
                let is_again = |&place: &usize| {
                    before.rows[place].is_in_doubt() && !self.job.needs_choice(&before.rows[place])
                };
                if places.iter().any(is_again) {
                    sequence.append_again(&mut batch).await?
                } else {
                    sequence.append(&mut batch).await?
                }
            }
            let tag = Tag { number, before, places, link: if is_link { self.links } else { 0 } };
            self.commit(Some((&tag, chunk.is_select())))?;
            self.sender.send(chunk, batch, tag).await;
        }
        Ok(())
    }

    /// The part of the chunk that goes to the server, and its rows' places. A sequence must see the
    /// same batch every time, and skips for itself what has applied.
    fn pick(&self, chunk: Chunk, rows: &[Row]) -> (Chunk, Vec<usize>) {
        let goes =
            |row: &Row| if self.sequence.is_some() { !row.retired } else { !row.is_settled() };
        if rows.iter().all(goes) {
            return (chunk, (0..rows.len()).collect());
        }
        chunk.subset(|unit| rows[unit.clone()].iter().any(goes))
    }

    /// Makes durable the verdicts that have come in, and that `next` is about to be sent.
    fn commit(&mut self, next: Option<(&Tag, bool)>) -> Result<(), Error> {
        let (job, journal) = (&self.job.job, self.job.journal());
        let mut released = self.released;
        job.atomically(|| {
            for Answered { chunk, rows, tag } in self.sender.take_answered() {
                self.is_behind |=
                    rows.rows.iter().any(|row| row.cause() == Some(&StoredCause::RolledBack));
                let count =
                    |rows: &Rows| rows.rows.iter().filter(|row| row.is_settled()).count() as u64;
                let settled_before = count(&tag.before);
                let merged =
                    merge(tag.before, &tag.places, rows, chunk.units(), self.sequence.is_some());
                self.settled += count(&merged) - settled_before;
                released += u64::from(
                    tag.link == released + 1 && count(&merged) == merged.rows.len() as u64,
                );
                journal.write(tag.number, &merged)?;
            }
            if let Some((tag, is_select)) = next {
                journal.write(
                    tag.number,
                    &if is_select {
                        tag.before.clone()
                    } else {
                        in_flight(&tag.before, &tag.places)
                    },
                )?;
            }
            job.set_progress(
                self.settled,
                if self.job.run.lines == 0 {
                    1.0
                } else {
                    self.settled as f64 / self.job.run.lines as f64
                },
            )
        })?;
        self.released = released;
        (self.on_event)(Event::Progress(self.settled));
        Ok(())
    }
}
