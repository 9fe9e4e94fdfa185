//! Jobs: what a resumed run may send, and what it must ask the user first.

mod claim;
mod compare;
mod correction;
mod cursor;
mod earlier_rules;
mod entry;
mod forget;
mod journal;
mod listing;
mod merge;
mod migrate;
mod name;
mod notes;
mod once;
mod open;
mod parts;
mod progress;
mod receipts;
mod reconcile;
mod retry;
mod send;
mod spec;
mod standing;

pub use forget::Trace;
pub use listing::find_lost;
pub(super) use name::applies_once;
pub use open::RunJob;
pub(super) use spec::took_exit_for_a_command;

use self::correction::FixedPart;
use self::open::Step;
use self::receipts::Ids;
use self::send::{JobSender, Pass};
use super::check::Reached;
use super::options::Unknown;
use super::outcome::{Event, Halt, Notice, OnEvent, Outcome};
use super::past::Past;
use super::record::Found;
use super::row::Rows;
use super::servers::Servers;
use crate::{Error, ErrorKind};
use verdis::internal::Stop;

impl RunJob<'_> {
    /// As [`Run::connect`](super::Run::connect). A finished job can do without the server.
    pub async fn connect(&mut self) -> Result<Reached, Error> {
        let options = &self.run.options;
        let reached = match (self.is_finished()? && !options.retries_failed, options.once) {
            (true, false) => return Ok(Ok(false)),
            (true, true) => {
                let checked = async {
                    self.is_cluster = self.run.client.is_cluster().await?;
                    self.consult_record().await.map(|()| self.is_cluster)
                };
                return Ok(checked.await);
            }
            (false, _) => self.run.connect().await?,
        };
        let prepared = async {
            self.is_cluster = reached?;
            self.prepare().await.map(|()| self.is_cluster)
        };
        match prepared.await {
            // A retry that cannot begin has no rows to report, as the journal may be of another file.
            Err(error) if error.kind == ErrorKind::Refused || options.retries_failed => Err(error),
            reached => Ok(reached),
        }
    }

    /// Refuses what the server shows to be unsafe, and takes over a corrected file.
    async fn prepare(&mut self) -> Result<(), Error> {
        let options = &self.run.options;
        self.refuse_without_scripts().await?;
        self.consult_record().await?;
        if options.uses_cursors() && !matches!(self.past, Some(Past::Applied(..))) {
            self.refuse_if_moved(self.is_cluster).await?;
        }
        if options.retries_failed
            && self.job.id().is_none()
            && !options.uses_receipts()
            && !(options.once && self.applied_under(&self.cursor_name()).await? > 0)
        {
            return Err(Error::refused(format_args!(
                "nothing shows that the job {} has run with this file, so no line is known to have failed; name its state file with --state, or send a file of only the failed lines as a new job, without --retry-failed",
                self.options.name
            )));
        }
        match self.uncorrected.take() {
            Some(earlier) => self.adopt_correction(earlier).await,
            None => Ok(()),
        }
    }

    async fn consult_record(&mut self) -> Result<(), Error> {
        let found = self.consult_name().await?;
        self.applied_at = found.as_ref().and_then(Found::applied_at);
        self.past = self.past(found.as_ref()).await?;
        Ok(())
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
        if let Some(past @ (Past::Applied(..) | Past::Flushed(_))) = &self.past {
            return self.run.recall(past, on_event);
        }
        let is_new = self.job.id().is_none();
        self.mend_journal(on_event).await.map_err(in_doubt)?;
        let was_finished = self.is_finished()?;
        let halt = match async { self.advance(reached?, stop, on_event).await }.await {
            // Only a flush of the data has this kind.
            Err(error) if error.kind == ErrorKind::InDoubt => {
                return self.run.recall(&Past::Flushed(error.message), on_event);
            }
            // Another process has taken the name first.
            Err(error) if is_new && error.is_own_refusal() && self.journal().read(0)?.is_none() => {
                self.job.remove()?;
                return Err(error);
            }
            Err(error)
                if self.run.options.once
                    && !self.run.options.retries_failed
                    && self.is_finished().map_err(in_doubt)? =>
            {
                if was_finished {
                    on_event(Event::Notice(Notice::AlreadyFinished));
                }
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
            let mut fixed_part = (totals.failed > 0).then(FixedPart::default);
            for step in self.steps(None)? {
                let Step { chunk, rows, .. } = step?;
                let rows = rows.unwrap_or_else(|| Rows::unsent(&chunk));
                fixed_part.iter_mut().for_each(|part| part.add(&chunk, &rows.rows));
                on_event(Event::Lines(&chunk, &rows));
            }
            let mut progress = self.progress()?;
            // Saving would drop the ticket of a job that is not yet taken over.
            if let Some(part) = fixed_part.filter(|_| progress.old_ticket.is_none()) {
                progress.fixed_part = Some(part.finish());
                progress.save(&self.job)?;
            }
        }
        Ok(Outcome {
            totals,
            halt,
            needs_choice: totals.in_doubt > 0 && self.awaits_choice()?,
            remembered_until: self
                .run
                .remembered_until
                .get()
                .filter(|_| self.run.options.uses_receipts()),
            applied_at: self
                .applied_at
                .filter(|_| totals.settled() == totals.lines() && !self.run.options.retries_failed),
            ..Outcome::default()
        })
    }

    fn create(&mut self) -> Result<(), Error> {
        if self.job.id().is_some() {
            // A corrected file becomes the job's own only once the server has been asked.
            return if self.uncorrected.is_none() { self.job.set_spec(&self.spec) } else { Ok(()) };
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
        let commits = progress.commits;
        if !progress.catch_up(&self.job, &self.spec.witness_digests()) {
            return Ok(());
        }
        on_event(Event::Notice(Notice::JournalDamaged));
        self.create()?;
        self.doubt_through(progress.reached, progress.last_retry > commits).await?;
        progress.save(&self.job)
    }

    /// Sends what is left. Returns why it stopped early, if it did.
    async fn advance(
        &mut self,
        is_cluster: bool,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        let options = &self.run.options;
        if !options.once && !options.retries_failed && self.is_finished()? {
            on_event(Event::Notice(Notice::AlreadyFinished));
            return Ok(None);
        }
        self.is_cluster = is_cluster;
        self.create()?;
        if let Some(Past::Unclear(why)) = &self.past {
            self.doubt_the_rest(why).await?;
        }
        let progress = self.progress()?;
        if !self.run.options.once {
            return self.send_plain(&progress.servers, stop, on_event).await;
        }
        if let Some(ticket) = &progress.old_ticket
            && let Some(halt) = self.migrate(ticket, on_event).await?
        {
            return Ok(Some(halt));
        }
        self.send_guarded(stop, on_event).await
    }

    /// The cursors or receipts show at the end whether the server has lost lines.
    async fn send_guarded(
        &self,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        let (options, servers) = (&self.run.options, Servers::ask(self.run).await);
        let mut has_lapsed = false;
        let pass_on = &mut |event: Event<'_>| {
            has_lapsed |=
                matches!(event, Event::Notice(Notice::CursorLapsed | Notice::Unchecked(_)));
            on_event(event);
        };
        let halt = if options.uses_cursors() {
            self.send_with_cursors(stop, pass_on).await
        } else {
            if options.retries_failed {
                self.reopen_failed(Some(Ids::OfRows), pass_on).await?;
            }
            self.send_with_receipts(Ids::OfRows, stop, pass_on).await
        };
        let has_checked = matches!(halt, Ok(None))
            && !has_lapsed
            && !self.has_row(|row| row.lapsed || !row.is_settled())?;
        servers.warn(&Servers::ask(self.run).await, self.run, has_checked, on_event);
        if matches!(halt, Ok(None | Some(Halt::AwaitsChoice | Halt::MaxErrors))) {
            self.record_end(has_checked, on_event).await?;
        }
        halt
    }

    /// Without scripts the server does not count the lines, so only its own counts hint at a loss.
    async fn send_plain(
        &self,
        before: &Servers,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        let remember = |(servers, has_warned): &(Servers, bool)| {
            let mut progress = self.progress()?;
            progress.servers.clone_from(servers);
            progress.may_have_lost |= has_warned;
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
        let only_retries = self.run.options.retries_failed;
        if only_retries {
            self.reopen_failed(None, on_event).await?;
        }
        let pass = Pass { only_retries, ..Pass::default() };
        self.record_start(on_event).await?;
        let halt = JobSender::new(self, pass, stop, on_event)?.run().await?.halt;
        let remembered = remember(&servers.0.warn_of_losses(self.run, on_event).await);
        if remembered.is_ok() && self.is_finished()? {
            self.record_end(true, on_event).await?;
        }
        Ok(halt.or(remembered.err().map(Halt::Error)))
    }
}
