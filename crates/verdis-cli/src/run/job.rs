//! `verdis run --job`: what a resumed job may send, and what it must ask the user first.

use serde::{Deserialize, Serialize};
use verdis::{Cause, Sequence};

use super::chunk::{Chunk, Role};
use super::input::Format;
use super::job_sender::JobSender;
use super::journal::Journal;
use super::reporter::Reporter;
use super::row::{Row, Rows};
use super::totals::Totals;
use super::{Run, Unknown};
use crate::exit::{Exit, Failure};
use crate::output::say;
use verdis_tools::Target;
use verdis_tools::state::{Job, JobKind, State};

/// What must not change while a job lives.
#[derive(Serialize, Deserialize)]
struct Spec {
    digest: String,
    format: Option<Format>,
    target: Target,
    /// The receipt prefix, if it runs with `--once`.
    once: Option<String>,
}

pub(super) struct JobRun<'a> {
    pub(super) run: &'a Run,
    pub(super) job: Job,
}

/// One chunk of the file, and its rows if the journal has them.
pub(super) struct Step {
    pub(super) number: u64,
    pub(super) chunk: Chunk,
    pub(super) rows: Option<Rows>,
}

impl<'a> JobRun<'a> {
    /// Takes the job, and refuses it if it was started with something else.
    pub(super) fn open(run: &'a Run, name: &str) -> Result<Self, Failure> {
        let job = State::open(&run.args.state.path()?)?.take(name, JobKind::Run)?;
        let this = Self { run, job };
        if let Some(old) = this.job.spec::<Spec>()? {
            let new = this.spec()?;
            let difference = match (&old.once, &new.once) {
                _ if (&old.digest, old.format) != (&new.digest, new.format) => {
                    format!("other contents than {} has now", run.source.name)
                }
                _ if !old.target.is_same(&new.target) => format!("another target, {}", old.target),
                (None, Some(_)) => "no --once".to_owned(),
                (Some(_), None) => "--once".to_owned(),
                (Some(prefix), Some(other)) if prefix != other => {
                    format!("--receipt-prefix {prefix}")
                }
                _ => return Ok(this),
            };
            return Err(this.job.changed(difference).into());
        }
        Ok(this)
    }

    fn spec(&self) -> Result<Spec, Failure> {
        let Run { args, source, client, .. } = self.run;
        let once = args.once.then(|| args.write.receipts.prefix.receipt_prefix.clone());
        Ok(Spec {
            digest: source.digest()?,
            format: source.format,
            target: args.server.target(client)?,
            once,
        })
    }

    pub(super) fn journal(&self) -> Journal<'_> {
        Journal(&self.job)
    }

    /// The file's chunks, cut as the journal has them, and as `size` says behind that.
    pub(super) fn steps(
        &self,
        size: usize,
    ) -> Result<impl Iterator<Item = Result<Step, Failure>>, Failure> {
        let mut chunker = self.run.chunker()?;
        let mut is_journaled = true;
        let mut step = move |number| {
            let rows = if is_journaled { self.journal().read(number)? } else { None };
            is_journaled = rows.is_some();
            let chunk = chunker
                .next(rows.as_ref().map_or(size, |rows| rows.rows.len()))
                .map_err(|error| self.run.source.explain(&error))?;
            if rows.as_ref().is_some_and(|rows| {
                Some(rows.rows.len()) != chunk.as_ref().map(|chunk| chunk.lines.len())
            }) {
                return Err(Failure::usage("the file has changed while the job ran"));
            }
            Ok(chunk.map(|chunk| Step { number, chunk, rows }))
        };
        Ok((0..).map_while(move |number| step(number).transpose()))
    }

    pub(super) fn totals(&self) -> Result<Totals, Failure> {
        let mut totals = Totals::default();
        self.journal().for_each(|row| totals.add(row))?;
        let unsent = self.run.lines.saturating_sub(totals.lines());
        Ok(Totals { not_run: totals.not_run + unsent, open: totals.open + unsent, ..totals })
    }

    pub(super) fn is_finished(&self) -> Result<bool, Failure> {
        Ok(self.job.id().is_some() && self.totals()?.settled() == self.run.lines)
    }

    /// Sends what is left. Returns why it stopped early, if it did.
    pub(super) async fn advance(&mut self, reporter: &Reporter) -> Result<Option<String>, Failure> {
        if self.job.id().is_none() {
            let spec = self.spec()?;
            self.job.create(&self.run.source.name, &spec)?;
        }
        if !self.run.args.once {
            self.warn_of_another_process().await?;
            return Ok(self.send_rest(reporter, self.run.args.unknown).await?.0);
        }
        self.compare_with_server().await?;
        // The user's choice is about the lines that were in doubt when they made it.
        let mut choice = self.run.args.unknown;
        loop {
            let settled = self.totals()?.settled();
            let (halt, is_behind) = self.send_rest(reporter, choice.take()).await?;
            if !(is_behind
                && self.compare_with_server().await?
                && self.totals()?.settled() > settled)
            {
                return Ok(halt);
            }
        }
    }

    /// Without `--once` the server holds nothing of the job, so only a new process hints at a loss.
    async fn warn_of_another_process(&self) -> Result<(), Failure> {
        let info = self.run.client.run(verdis::redis::cmd("INFO").arg("server").take()).await;
        let info: String = info.decode().unwrap_or_default();
        let Some(now) = info.lines().find_map(|line| line.strip_prefix("run_id:")) else {
            return Ok(());
        };
        if self.job.position()?.is_some_and(|before| before != now) {
            say(
                "warning: the server has restarted or failed over since the job's last run, and may be behind the journal; only a job with --once can tell",
            );
        }
        Ok(self.job.set_position(now)?)
    }

    /// Returns why it stopped early, if it did, and whether a cursor was not where it should be.
    async fn send_rest(
        &self,
        reporter: &Reporter,
        choice: Option<Unknown>,
    ) -> Result<(Option<String>, bool), Failure> {
        let (args, client) = (&self.run.args, &self.run.client);
        let (mut needs_choice, mut is_unprovable) = (false, false);
        self.journal().for_each(|row| {
            needs_choice |= self.needs_choice(row);
            is_unprovable |=
                row.is_in_doubt() && row.cause().is_some_and(|cause| cause.starts_with("receipt_"));
        })?;
        if needs_choice && choice.is_none() {
            return Ok((Some("nothing is sent while lines are in doubt".to_owned()), false));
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
        JobSender::new(self, sequence, reporter.bar.clone())?.run().await
    }

    /// With `--once`, the server's cursor settles ordinary doubt by itself.
    pub(super) fn needs_choice(&self, row: &Row) -> bool {
        let is_beyond_proof = |cause: &str| {
            cause.starts_with("receipt_")
                || [Cause::RolledBack, Cause::ReplyNotKept].map(Cause::as_str).contains(&cause)
        };
        row.is_in_doubt() && (!self.run.args.once || row.cause().is_some_and(is_beyond_proof))
    }

    /// Begins a sequence that holds only the lines that are not settled.
    async fn start_sequence(&self, skips: bool) -> Result<Sequence, Failure> {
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
    async fn compare_with_server(&self) -> Result<bool, Failure> {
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
                        Cause::RolledBack.as_str(),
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
            say("the job's cursor has expired or was evicted; going on from the journal");
            let expired = |row: &mut Row| {
                *row = Row::unknown(
                    row.attempts,
                    Cause::ReceiptExpired.as_str(),
                    "the job's cursor has expired or was evicted, so the server cannot tell",
                )
            };
            self.job.atomically(|| {
                self.journal().rewrite(|row| {
                    if row.is_in_doubt() && row.cause() != Some(Cause::RolledBack.as_str()) {
                        expired(row)
                    }
                })
            })?;
            self.start_sequence(false).await?;
        }
        Ok(sequence.has_lapsed())
    }

    /// Reports the whole job, earlier runs included.
    pub(super) fn report(
        &self,
        reporter: &mut Reporter,
        halt: Option<&str>,
    ) -> Result<Exit, Failure> {
        let totals = self.totals()?;
        let mut needs_choice = false;
        if reporter.wants_every_line()
            || totals.confirmed < totals.lines()
            || totals.not_durable > 0
        {
            for step in self.steps(1024)? {
                let Step { chunk, rows, .. } = step?;
                let rows = rows.unwrap_or_else(|| Rows::all(chunk.lines.len(), Row::unsent()));
                needs_choice |= rows.rows.iter().any(|row| self.needs_choice(row));
                reporter.add(&chunk, &rows);
            }
        } else {
            reporter.totals = totals;
        }
        let exit = reporter.finish(halt);
        if needs_choice {
            self.run.suggest(
                "to leave the unknown lines as they are and go on",
                &["--unknown"],
                &["--unknown", "skip"],
            );
            self.run.suggest(
                "to send them again, which may apply them twice",
                &["--unknown"],
                &["--unknown", "resend"],
            );
        } else if matches!(exit, Exit::Unknown | Exit::Stopped) {
            self.run.suggest("to resume", &["--unknown"], &[]);
        }
        let status = match exit {
            Exit::Unknown => "in_doubt",
            Exit::Stopped => "stopped",
            _ => "finished",
        };
        Ok(exit.and(self.job.set_status(status).map_err(Failure::from)))
    }
}
