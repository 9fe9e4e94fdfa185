//! Jobs: what a resumed run may send, and what it must ask the user first.

mod compare;
mod cursor;
mod forget;
mod journal;
mod merge;
mod migrate;
mod notes;
mod once;
mod open;
mod parts;
mod progress;
mod reconcile;
mod send;

pub use forget::Trace;
pub use open::RunJob;

use self::open::Step;
use self::send::JobSender;
use super::check::Reached;
use super::options::Unknown;
use super::outcome::{Event, Halt, Notice, OnEvent, Outcome};
use super::row::Rows;
use super::servers::Servers;
use crate::{Error, ErrorKind, Stop};

impl RunJob<'_> {
    /// As [`Run::connect`](super::Run::connect). A finished job can do without the server.
    pub async fn connect(&self) -> Result<Reached, Error> {
        match (self.is_finished()?, self.run.options.once) {
            (true, false) => Ok(Ok(false)),
            (true, true) => Ok(self.run.client.is_cluster().await.map_err(Error::from)),
            (false, false) => self.run.connect().await,
            (false, true) => match self.run.connect().await? {
                Ok(is_cluster) => match self.refuse_if_moved(is_cluster).await {
                    Err(error) if error.kind == ErrorKind::Refused => Err(error),
                    checked => Ok(checked.map(|()| is_cluster)),
                },
                unreachable => Ok(unreachable),
            },
        }
    }

    /// Sends what earlier runs have left, and then reports the whole job.
    pub async fn send(
        &mut self,
        reached: Reached,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Outcome, Error> {
        // Without the journal, nothing says that no line is in doubt.
        let in_doubt = |error| Error { kind: ErrorKind::InDoubt, ..error };
        self.mend_journal(on_event).await.map_err(in_doubt)?;
        let was_finished = self.is_finished()?;
        let halt = match async { self.advance(reached?, stop, on_event).await }.await {
            Err(error) if self.run.options.once && self.is_finished().map_err(in_doubt)? => {
                was_finished.then(|| on_event(Event::Notice(Notice::AlreadyFinished)));
                on_event(Event::Notice(Notice::Unchecked(Some(error))));
                None
            }
            halt => halt.unwrap_or_else(|error| Some(Halt::Error(error))),
        };
        self.report(halt, on_event).map_err(in_doubt)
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
        let totals = self.totals()?;
        if self.run.options.reports_every_line
            || totals.confirmed < totals.lines()
            || totals.not_durable > 0
        {
            for step in self.steps(None)? {
                let Step { chunk, rows, .. } = step?;
                let rows = rows.unwrap_or_else(|| Rows::unsent(&chunk));
                on_event(Event::Lines(&chunk, &rows));
            }
        }
        Ok(Outcome { totals, halt, needs_choice: totals.in_doubt > 0 && self.awaits_choice()? })
    }

    fn create(&mut self) -> Result<(), Error> {
        if self.job.id().is_some() {
            return Ok(());
        }
        // Any node of the Cluster may be named when the job is resumed.
        if self.is_cluster {
            self.spec.target.addresses.extend(self.run.client.addresses());
            self.spec.target.addresses.sort();
            self.spec.target.addresses.dedup();
        }
        self.job.create(&self.run.source.name, &self.spec)
    }

    /// If the state file has lost the journal's last commits, their lines are unknown and not unsent.
    async fn mend_journal(&mut self, on_event: OnEvent<'_>) -> Result<(), Error> {
        let mut progress = self.progress()?;
        if !progress.catch_up(&self.job, &self.spec.digest) {
            return Ok(());
        }
        on_event(Event::Notice(Notice::JournalDamaged));
        self.create()?;
        self.doubt_through(progress.reached).await?;
        progress.save(&self.job)
    }

    /// Sends what is left. Returns why it stopped early, if it did.
    async fn advance(
        &mut self,
        is_cluster: bool,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        if !self.run.options.once && self.is_finished()? {
            on_event(Event::Notice(Notice::AlreadyFinished));
            return Ok(None);
        }
        self.is_cluster = is_cluster;
        self.create()?;
        let progress = self.progress()?;
        if !self.run.options.once {
            return self.send_plain(&progress.servers, stop, on_event).await;
        }
        if let Some(ticket) = &progress.old_ticket
            && let Some(halt) = self.migrate(ticket, on_event).await?
        {
            return Ok(Some(halt));
        }
        let servers = Servers::ask(self.run).await;
        let halt = self.send_once(stop, on_event).await;
        servers.warn_of_losses(self.run, on_event).await;
        halt
    }

    /// Without `--once` the server holds nothing of the job, so only its own counts hint at a loss.
    async fn send_plain(
        &self,
        before: &Servers,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        let remember = |servers: &Servers| {
            let mut progress = self.progress()?;
            progress.servers.clone_from(servers);
            progress.save(&self.job)
        };
        let servers = before.warn_of_losses(self.run, on_event).await;
        remember(&servers)?;
        match self.options.unknown {
            None if self.awaits_choice()? => return Ok(Some(Halt::AwaitsChoice)),
            Some(Unknown::Skip) => self
                .job
                .atomically(|| self.journal().rewrite(|row| row.skipped |= row.is_in_doubt()))?,
            _ => {}
        }
        let halt = JobSender::new(self, None, stop, on_event)?.run().await?.halt;
        let remembered = remember(&servers.warn_of_losses(self.run, on_event).await);
        Ok(halt.or(remembered.err().map(Halt::Error)))
    }
}
