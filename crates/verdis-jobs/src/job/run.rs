//! A run of a job from start to end: it connects, chooses how to send, and reports.

use verdis::Cause;

use super::correction::FixedPart;
use super::guard::Guard;
use super::open::{JobChunk, RunJob};
use crate::file::{Chunk, Reached, Run};
use crate::report::{
    Caller, Evidence, Halt, Loss, Notice, Outcome, Row, RunEvent, mark_unverifiable,
};
use crate::server::{AtRisk, EarlierRun, Masters};
use crate::{Error, ErrorKind, Result};

impl RunJob<'_> {
    /// As [`Run::connect`]. A finished job can do without the server.
    pub async fn connect(&mut self) -> Result<Reached> {
        let Run { client, options, .. } = self.run;
        if self.is_finished()? && !options.retries_failed {
            let checked = async {
                if options.once {
                    self.is_cluster = client.is_cluster().await?;
                    self.consult_record().await?;
                }
                Ok(self.is_cluster)
            };
            return Ok(checked.await);
        }
        let reached = self.run.connect().await?;
        let prepared = async {
            self.is_cluster = reached?;
            self.prepare().await.map(|()| self.is_cluster)
        };
        match prepared.await {
            // A retry that cannot begin reports no rows, since the journal may still be that of the
            // uncorrected file.
            Err(error) if error.kind == ErrorKind::Refused || options.retries_failed => Err(error),
            reached => Ok(reached),
        }
    }

    /// Refuses what the server shows to be unsafe, and takes over a corrected file.
    async fn prepare(&mut self) -> Result<()> {
        let options = &self.run.options;
        self.refuse_without_scripts().await?;
        self.consult_record().await?;
        if options.uses_cursors() && !matches!(self.earlier_run, Some(EarlierRun::Applied(..))) {
            self.refuse_if_moved().await?;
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

    /// Sends what earlier runs have left, and then reports the whole job.
    pub async fn send(&mut self, reached: Reached, caller: Caller<'_>) -> Result<Outcome> {
        // If the journal cannot be read, any line may have been sent.
        let in_doubt = |error| Error { kind: ErrorKind::InDoubt, ..error };
        if let Some(earlier_run @ (EarlierRun::Applied(..) | EarlierRun::Flushed(_))) =
            &self.earlier_run
        {
            return self.run.report_earlier_run(earlier_run, caller);
        }
        let is_new = self.job.id().is_none();
        let was_in_doubt = self.job.is_in_doubt();
        self.repair_journal(caller).await.map_err(in_doubt)?;
        let was_finished = self.is_finished()?;
        let halt = match reached {
            Ok(_) => self.advance(caller).await,
            Err(error) => Err(error),
        };
        let is_verified = is_verified(&halt);
        let mut doubt = None;
        let halt = match halt {
            // `advance` gives this kind only if the data's database has been flushed.
            Err(error) if error.kind == ErrorKind::InDoubt => {
                return self.run.report_earlier_run(&EarlierRun::Flushed(error.message), caller);
            }
            // Another process has taken the name first.
            Err(error) if is_new && error.is_own_refusal() && self.journal().read(0)?.is_none() => {
                self.job.remove()?;
                return Err(error);
            }
            Err(error) if self.run.options.once && self.is_finished().map_err(in_doubt)? => {
                let is_repeat = was_finished && !self.run.options.retries_failed;
                if is_repeat && was_in_doubt && !self.has_seen_loss.get() {
                    self.job.set_status("in_doubt").map_err(in_doubt)?;
                    return Err(Error::new(
                        ErrorKind::InDoubt,
                        format_args!(
                            "the job's last run ended with unknown lines, and they could not be checked now: {error}"
                        ),
                    ));
                } else if is_repeat {
                    caller.notify(Notice::AlreadyFinished);
                }
                match self.has_seen_loss.get() {
                    true => doubt = Some(error.clone()),
                    false => caller.notify(Notice::Unchecked(Some(error.clone()))),
                }
                self.run.options.retries_failed.then_some(Halt::Error(error))
            }
            halt => halt.unwrap_or_else(|error| Some(Halt::Error(error))),
        };
        let mut outcome = self.report(halt, caller).map_err(in_doubt)?;
        if let Some(error) = doubt {
            self.revoke(None).await.map_err(in_doubt)?;
            outcome.revoke_all(format!(
                "the server may have lost lines, and they could not be checked: {error}; the same command tries again"
            ));
        } else if self.run.options.once {
            if !is_verified && let Some(at_risk) = self.replication.end(self.run).await {
                self.revoke(Some(&at_risk)).await.map_err(in_doubt)?;
            }
            self.report_revoked(&mut outcome).map_err(in_doubt)?;
        }
        Ok(outcome)
    }

    /// Notes in the state file how the job ended, for listings.
    pub fn close(&self, outcome: &Outcome) -> Result<()> {
        self.job.set_status(match (outcome.totals.in_doubt, outcome.totals.open) {
            (1.., _) => "in_doubt",
            (_, 1..) => "stopped",
            _ => "finished",
        })
    }

    fn report(&self, halt: Option<Halt>, caller: Caller<'_>) -> Result<Outcome> {
        let totals = self.totals()?;
        if self.run.options.reports_every_line
            || totals.confirmed < totals.lines()
            || totals.not_durable > 0
        {
            let mut fixed_part = (totals.failed > 0).then(FixedPart::default);
            for next in self.chunks(None)? {
                let JobChunk { chunk, rows, .. } = next?;
                if let Some(part) = &mut fixed_part {
                    part.add(&chunk, &rows.rows);
                }
                (caller.on_event)(RunEvent::Lines(&chunk, &rows));
            }
            let mut progress = self.progress()?;
            // Saving would drop the ticket of a job that is not yet taken over.
            if let Some(part) = fixed_part.filter(|_| progress.old_ticket.is_none()) {
                progress.fixed_part = Some(part.finish());
                progress.save(&self.job)?;
            }
        }
        let options = &self.run.options;
        let is_repeat = totals.settled() == totals.lines() && !options.retries_failed;
        Ok(Outcome {
            totals,
            halt,
            needs_choice: totals.in_doubt > 0 && self.awaits_choice()?,
            remembered_until: self.run.remembered_until.get().filter(|_| options.uses_receipts()),
            applied_at: self.applied_at.filter(|_| is_repeat),
            ..Outcome::default()
        })
    }

    fn create(&mut self) -> Result<()> {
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
    async fn repair_journal(&mut self, caller: Caller<'_>) -> Result<()> {
        let mut progress = self.progress()?;
        let commits = progress.commits;
        if !progress.restore_from_witness(&self.job, &self.spec.witness_digests()) {
            return Ok(());
        }
        caller.notify(Notice::JournalDamaged);
        self.create()?;
        self.doubt_through(progress.reached, progress.last_retry > commits).await?;
        progress.save(&self.job)
    }

    /// Sends what is left. Returns why it stopped early, if it did.
    async fn advance(&mut self, caller: Caller<'_>) -> Result<Option<Halt>> {
        let options = &self.run.options;
        if !options.once && !options.retries_failed && self.is_finished()? {
            caller.notify(Notice::AlreadyFinished);
            return Ok(None);
        }
        self.create()?;
        if let Some(EarlierRun::Unclear(why)) = &self.earlier_run {
            // Another process may have sent any line, so the user must decide about all that are open.
            let doubt = async |chunk: &Chunk, rows: &mut [Row], _| {
                if !chunk.is_select() {
                    mark_unverifiable(rows, why);
                }
                Ok(true)
            };
            self.revise(doubt).await?;
        }
        if !options.once {
            return self.send_at_most_once(caller).await;
        }
        if let Some(ticket) = self.progress()?.old_ticket
            && let Some(halt) = self.migrate(&ticket, caller).await?
        {
            return Ok(Some(halt));
        }
        self.send_exactly_once(caller).await
    }

    /// The cursors or receipts show at the end whether the server has lost lines.
    async fn send_exactly_once(&self, caller: Caller<'_>) -> Result<Option<Halt>> {
        let options = &self.run.options;
        let servers = Masters::ask(self.run).await;
        self.restore_if_recorded().await?;
        if options.uses_receipts() && options.retries_failed {
            self.reopen_failed(Guard::RowIds, caller).await?;
        }
        self.replication.begin(self.run, &servers).await;
        let applied = async {
            match options.uses_cursors() {
                true => self.apply_with_retries(caller).await,
                false => self.apply(Guard::RowIds, caller).await,
            }
        };
        let halt = self.replication.during(self.run, applied).await;

        let has_checked = matches!(halt, Ok(None))
            && !self.has_expired_keys()?
            && !self.has_row(|row| !row.is_settled())?;
        let losses = servers.losses(&Masters::ask(self.run).await);
        self.remember_losses(&losses);
        self.run.warn_of(&losses, has_checked, caller);
        if is_verified(&halt) {
            self.record_end(has_checked, &servers, caller).await?;
        }
        halt
    }

    /// After one of these losses, a check that fails makes the job's lines unknown.
    pub(crate) fn remember_losses(&self, losses: &[Loss]) {
        let has_lost = losses.contains(&Loss::Replaced)
            || (losses.contains(&Loss::Flushed) && !self.run.file.has_flush);
        self.has_seen_loss.update(|has_seen| has_seen || has_lost);
    }

    async fn send_at_most_once(&self, caller: Caller<'_>) -> Result<Option<Halt>> {
        let servers = self.note_losses(caller).await?;
        self.replication.begin(self.run, &servers).await;
        let must_choose = self.options.unknown.is_none() && self.awaits_choice()?;
        if self.run.options.retries_failed && !must_choose {
            self.reopen_failed(Guard::Journal, caller).await?;
        }
        let halt = self.replication.during(self.run, self.apply(Guard::Journal, caller)).await?;
        if let Some(at_risk) = self.replication.end(self.run).await {
            self.doubt_unreplicated(&at_risk).await?;
        }
        let noted = self.note_losses(caller).await;
        if let Ok(servers) = &noted
            && self.is_finished()?
        {
            self.record_end(true, servers, caller).await?;
        }
        Ok(halt.or(noted.err().map(Halt::Error)))
    }

    async fn doubt_unreplicated(&self, at_risk: &AtRisk) -> Result<()> {
        let doubt = async |chunk: &Chunk, rows: &mut [Row], is_journaled| {
            for place in at_risk.places(self.run, chunk).await {
                let row = &mut rows[place];
                if row.may_be_unreplicated(self.run.options.wait_replicas) {
                    row.replace(Row::unknown(
                        row.attempts,
                        Cause::RolledBack,
                        Evidence::UNREPLICATED,
                    ));
                }
            }
            Ok(is_journaled)
        };
        self.revise(doubt).await
    }

    /// Without scripts the server keeps no count of the lines, so only INFO can hint at a loss.
    pub(crate) async fn note_losses(&self, caller: Caller<'_>) -> Result<Masters> {
        let mut progress = self.progress()?;
        let now = Masters::ask(self.run).await;
        progress.may_have_lost |= self.run.warn_of(&progress.servers.losses(&now), false, caller);
        if !now.is_empty() {
            progress.servers = now.clone();
        }
        progress.save(&self.job).map(|()| now)
    }
}

/// Whether the run has ended by comparing its journal with the cursors or receipts.
fn is_verified(halt: &Result<Option<Halt>>) -> bool {
    matches!(halt, Ok(None | Some(Halt::AwaitsChoice | Halt::MaxErrors)))
}
