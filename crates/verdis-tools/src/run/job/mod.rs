//! Jobs: what a resumed run may send, and what it must ask the user first.

mod journal;
mod merge;
mod open;
mod send;

pub use open::RunJob;
use verdis::{Cause, Sequence};

use self::open::Step;
use self::send::JobSender;
use super::check::Reached;
use super::chunk::Role;
use super::options::Unknown;
use super::outcome::{Event, Halt, Notice, OnEvent, Outcome};
use super::row::{Row, Rows, StoredCause};
use crate::{Error, ErrorKind, Stop};

impl RunJob<'_> {
    /// Sends what earlier runs have left, and then reports the whole job.
    pub async fn send(
        &mut self,
        reached: Reached,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Outcome, Error> {
        let halt = match reached {
            _ if self.is_finished()? => {
                on_event(Event::Notice(Notice::AlreadyFinished));
                Ok(None)
            }
            Ok(is_cluster) => self.advance(is_cluster, stop, on_event).await,
            Err(error) => Err(error),
        };
        // Without a report, nothing says that no line is in doubt.
        self.report(halt.unwrap_or_else(|error| Some(Halt::Error(error))), on_event)
            .map_err(|error| Error { kind: ErrorKind::InDoubt, ..error })
    }

    /// Notes in the state file how the job ended, for listings.
    pub fn close(&self, outcome: &Outcome) -> Result<(), Error> {
        self.job.set_status(match (outcome.totals.in_doubt, outcome.totals.open) {
            (1.., _) => "in_doubt",
            (_, 1..) => "stopped",
            _ => "finished",
        })
    }

    fn report(&self, halt: Option<Halt>, on_event: OnEvent<'_>) -> Result<Outcome, Error> {
        let (totals, mut needs_choice) = (self.totals()?, false);
        if self.run.options.reports_every_line
            || totals.confirmed < totals.lines()
            || totals.not_durable > 0
        {
            for step in self.steps(1024)? {
                let Step { chunk, rows, .. } = step?;
                let rows = rows.unwrap_or_else(|| Rows::all(chunk.lines.len(), Row::unsent()));
                needs_choice |= rows.rows.iter().any(|row| self.needs_choice(row));
                on_event(Event::Lines(&chunk, &rows));
            }
        }
        Ok(Outcome { totals, halt, needs_choice })
    }

    /// Sends what is left. Returns why it stopped early, if it did.
    async fn advance(
        &mut self,
        is_cluster: bool,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        if self.job.id().is_none() {
            if is_cluster {
                self.spec.target.addresses.extend(self.run.client.addresses());
            }
            self.job.create(&self.run.source.name, &self.spec)?;
        }
        if !self.run.options.once {
            self.warn_of_another_process(on_event).await?;
            return Ok(self.send_rest(is_cluster, stop, on_event, self.options.unknown).await?.0);
        }
        self.compare_with_server(on_event).await?;
        // The user's choice is about the lines that were in doubt when they made it.
        let mut choice = self.options.unknown;
        loop {
            let settled = self.totals()?.settled();
            let (halt, is_behind) =
                self.send_rest(is_cluster, stop, on_event, choice.take()).await?;
            if !(is_behind
                && self.compare_with_server(on_event).await?
                && self.totals()?.settled() > settled)
            {
                return Ok(halt);
            }
        }
    }

    /// Without `--once` the server holds nothing of the job, so only a new process hints at a loss.
    async fn warn_of_another_process(&self, on_event: OnEvent<'_>) -> Result<(), Error> {
        let info = self.run.client.run(verdis::redis::cmd("INFO").arg("server").take()).await;
        let info: String = info.decode().unwrap_or_default();
        let Some(now) = info.lines().find_map(|line| line.strip_prefix("run_id:")) else {
            return Ok(());
        };
        if self.job.position()?.is_some_and(|before| before != now) {
            on_event(Event::Notice(Notice::ServerReplaced));
        }
        self.job.set_position(now)
    }

    /// Returns why it stopped early, if it did, and whether a cursor was not where it should be.
    async fn send_rest(
        &self,
        is_cluster: bool,
        stop: &Stop,
        on_event: OnEvent<'_>,
        choice: Option<Unknown>,
    ) -> Result<(Option<Halt>, bool), Error> {
        let (args, client) = (&self.run.options, &self.run.client);
        let (mut needs_choice, mut is_unprovable) = (false, false);
        self.journal().for_each(|row| {
            needs_choice |= self.needs_choice(row);
            is_unprovable |= row.is_in_doubt()
                && matches!(
                    row.cause(),
                    Some(
                        StoredCause::ReceiptExpired
                            | StoredCause::ReceiptEvicted
                            | StoredCause::ReceiptUnverifiable
                    )
                );
        })?;
        if needs_choice && choice.is_none() {
            return Ok((Some(Halt::AwaitsChoice), false));
        }
        let skips = needs_choice && choice == Some(Unknown::Skip);
        let sequence = match (args.once, self.job.position()?) {
            (false, _) => {
                self.job.atomically(|| {
                    if skips {
                        self.journal().rewrite(|row| row.skipped |= row.is_in_doubt())
                    } else {
                        Ok(())
                    }
                })?;
                None
            }
            (true, Some(ticket)) if !skips && !is_unprovable => {
                Some(client.resume_sequence(&ticket)?)
            }
            (true, _) => Some(self.start_sequence(skips).await?),
        };
        JobSender::new(self, sequence, is_cluster, stop, on_event)?.run().await
    }

    /// Begins a sequence that holds only the lines that are not settled.
    async fn start_sequence(&self, skips: bool) -> Result<Sequence, Error> {
        let sequence = self.run.client.sequence().await?;
        self.job.atomically(|| {
            self.journal().rewrite(|row| {
                row.skipped |= skips && row.is_in_doubt();
                row.retired = row.is_settled();
            })?;
            self.job.set_position(&sequence.ticket())
        })?;
        Ok(sequence)
    }

    /// Finds the lines that the journal has as applied and the server's cursors do not cover.
    /// Returns whether a cursor had merely lapsed, so that the job goes on in a new sequence.
    async fn compare_with_server(&self, on_event: OnEvent<'_>) -> Result<bool, Error> {
        let Some(ticket) = self.job.position()? else { return Ok(false) };
        let mut sequence = self.run.client.resume_sequence(&ticket)?;
        for step in self.steps(1)? {
            let Step { number, chunk, rows: Some(mut rows) } = step? else { break };
            let (members, places) = chunk.subset(|unit| !rows.rows[unit.start].retired);
            if places.is_empty() || chunk.is_select() {
                continue;
            }
            let missing = sequence.skip(&members.batch).await?;
            let mut is_changed = false;
            for (line, place) in members.lines.iter().zip(places) {
                let row = &mut rows.rows[place];
                if line.role != Role::Select
                    && row.is_settled()
                    && missing.binary_search(&line.index).is_ok()
                {
                    *row = Row::unknown(
                        row.attempts,
                        Cause::RolledBack,
                        "the server is behind the journal: it confirmed these lines, and no longer holds its record of them",
                    );
                    is_changed = true;
                }
            }
            if is_changed {
                self.job.atomically(|| self.journal().write(number, &rows))?;
            }
        }
        if sequence.has_lapsed() {
            on_event(Event::Notice(Notice::CursorLapsed));
            let expired = |row: &mut Row| {
                *row = Row::unknown(
                    row.attempts,
                    Cause::ReceiptExpired,
                    "the job's cursor has expired or was evicted, so the server cannot tell",
                )
            };
            self.job.atomically(|| {
                self.journal().rewrite(|row| {
                    if row.is_in_doubt() && row.cause() != Some(&StoredCause::RolledBack) {
                        expired(row)
                    }
                })
            })?;
            self.start_sequence(false).await?;
        }
        Ok(sequence.has_lapsed())
    }
}
