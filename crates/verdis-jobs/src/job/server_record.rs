//! A job and the server's record: what it learns there before it sends, and what it writes there.

use verdis::internal::{CursorFields, CursorStore, Expected, PreviousJob};
use verdis::{Cause, Client, Verdict};

use super::guard::Guard;
use super::open::{JobChunk, RunJob};
use crate::file::Run;
use crate::journal::{JobProgress, Recorded, needs_same_bytes, old_record_name};
use crate::report::{Caller, Loss, Notice, Row};
use crate::server::{Damage, EarlierRun, Masters, RecordUpdate, StoredRecord, can_evict_any_key};
use crate::{Error, Result};

/// Runs a script that writes nothing. Any other error is left for the run itself to meet.
pub(crate) async fn denial_of_scripts(client: &Client) -> Option<verdis::Error> {
    let probe = async {
        let fields = CursorFields { position: Some(0), ..CursorFields::default() };
        CursorStore::begin(client, "probe").await?.update([(0, Expected::Present, fields)]).await
    };
    probe.await.err().filter(|error| {
        error.cause() == Cause::Unsupported
            || (error.cause() == Cause::Denied && matches!(error.code(), Some("NOPERM" | "ERR")))
    })
}

impl RunJob<'_> {
    pub(crate) async fn refuse_without_scripts(&self) -> Result<()> {
        let Run { client, options, .. } = self.run;
        if self.job.id().is_some() || !options.once {
            return Ok(());
        }
        let Some(error) = denial_of_scripts(client).await else { return Ok(()) };
        Err(Error::refused(format_args!(
            "a job needs scripts to apply its file once, so nothing was sent; grant them, or add --allow-at-most-once, under which a cut leaves lines unknown ({error})"
        )))
    }

    pub(crate) async fn consult_record(&mut self) -> Result<()> {
        let found = self.consult_name().await?;
        self.applied_at = found.as_ref().and_then(StoredRecord::applied_at);
        self.earlier_run = self.earlier_run(found.as_ref()).await?;
        match self.earlier_run {
            None => self.refuse_used_ids(true).await,
            Some(_) => Ok(()),
        }
    }

    /// As [`Run::refuse_used_ids`], for the rows that the job has left.
    pub(crate) async fn refuse_used_ids(&self, renews: bool) -> Result<()> {
        let options = &self.run.options;
        if !options.uses_receipts() || (self.is_finished()? && !options.retries_failed) {
            return Ok(());
        }
        let is_left = |row: &Row| match options.retries_failed {
            true => row.verdict == Verdict::Failed && !row.may_have_had_effect(),
            false => !row.is_settled(),
        };
        let chunks = self.chunks(None)?.map(|next| {
            let JobChunk { chunk, rows, .. } = next?;
            let mut units = chunk.identified_units();
            units.retain(|(lines, _)| rows.rows[lines.clone()].iter().any(is_left));
            Ok((units, chunk))
        });
        self.run.refuse_used_among(chunks, &self.spec.corrects, renews).await
    }

    /// Refuses other commands than the server has under the job's name, and finds out whether other
    /// processes have sent these. It writes nothing, and returns the file's record.
    pub(crate) async fn consult_name(&mut self) -> Result<Option<StoredRecord>> {
        let run = self.run;
        let name = &self.options.name;
        let mut progress = self.progress()?;
        progress.restore_from_witness(&self.job, &self.spec.witness_digests());
        self.has_sent = progress.commits > 0
            || progress.old_ticket.is_some()
            || self.journal().read(0)?.is_some();
        let named = match run.read_record(name).await {
            // The user has accepted a job that only its journal knows.
            Err(error) if !run.options.once && error.is_denial => {
                self.unrecorded = Some(error);
                return Ok(None);
            }
            named => named?,
        };
        match &named {
            _ if self.has_sent => {}
            Some(own) if own.record.commands == run.file.identity.commands => {
                if own.record.cursors.is_some() {
                    self.spec.cursors.clone_from(&own.record.cursors);
                }
            }
            // Other commands are safe here, since a retry sends only the ids whose receipts show a failure.
            Some(other)
                if run.options.retries_failed
                    && run.options.uses_receipts()
                    && other.record.cursors.is_none()
                    && !other.may_have_expired(&run.client).await? =>
            {
                self.spec.corrects.push(other.record.commands.clone());
            }
            Some(other) => return Err(run.refuse_other_record(name, &other.record)),
            None => match self.consult_old_record().await {
                Err(error) if !run.options.once && error.is_denial => {}
                consulted => consulted?,
            },
        }
        let found = match run.options.uses_receipts() {
            true => run.own_record().await?,
            false => named.filter(|found| found.record.commands == run.file.identity.commands),
        };
        let is_foreign = |found: &&StoredRecord| {
            progress.journal.is_none() || found.record.journal != progress.journal
        };
        if let Some(found) = found.as_ref().filter(is_foreign) {
            self.others = Some(found.why_unknown());
        }
        Ok(found)
    }

    /// Why the job must not send, if the record knows more than its journal and its cursors or receipts.
    pub(crate) async fn earlier_run(
        &self,
        found: Option<&StoredRecord>,
    ) -> Result<Option<EarlierRun>> {
        let run = self.run;
        let options = &self.run.options;
        let Some(found) = found else { return Ok(None) };
        if let Damage::DataFlushed(database) = found.damage {
            return Ok(Some(EarlierRun::Flushed(run.flushed(database))));
        } else if self.others.is_none() {
            return Ok(None);
        } else if options.retries_failed {
            return match found.may_have_expired(&run.client).await? {
                false => Ok(None),
                true => Err(Error::refused(format_args!(
                    "the job {} has also run with another state file, and the server no longer knows which lines were retried there; send the lines that are still missing as a new job",
                    self.options.name
                ))),
            };
        } else if self.is_finished()? {
            return Ok(None);
        } else if options.uses_receipts() {
            return run.earlier_run_of_ids(Some(found)).await;
        }
        let has_cursors = options.once && found.record.cursors.is_some();
        Ok(match found.intact_totals() {
            Some(_)
                if has_cursors
                    && self.applied_under(&self.cursor_name()).await? == run.file.operations =>
            {
                None
            }
            Some(counts) if !has_cursors || found.may_have_expired(&run.client).await? => {
                Some(EarlierRun::Applied(Box::new(found.record.clone()), counts))
            }
            // The comparison with the cursors shows how far the others came.
            None if has_cursors => None,
            _ => Some(EarlierRun::Unclear(found.why_unknown())),
        })
    }

    /// Refuses a job whose cursors have moved here between a single server and a Cluster, where they
    /// count other things.
    pub(crate) async fn refuse_if_moved(&self) -> Result<()> {
        let name = &self.options.name;
        let file = &self.run.source.name;
        let mut moved = None;
        for cursors in [self.cursor_name(), self.spec.old_cursor_name(name)] {
            moved =
                moved.or(CursorStore::named(&self.run.client, &cursors).moved_position().await?);
        }
        let Some(applied) = moved else { return Ok(()) };
        let advice = match self.line_after(applied)? {
            _ if !self.is_cluster => {
                "finish it on that Cluster, and move the keys again".to_owned()
            }
            Some(line) => format!(
                "the lines before {file}:{line} have applied; send the rest as a new job, with --lines {line}-"
            ),
            None => "the whole file has applied, so there is nothing to send".to_owned(),
        };
        let origin = if self.is_cluster { "a single server" } else { "a Cluster" };
        Err(Error::refused(format_args!(
            "the job {name} ran on {origin}, and its keys have moved here; {advice}"
        )))
    }

    /// The number of the line that follows the file's first `operations`.
    fn line_after(&self, operations: u64) -> Result<Option<u64>> {
        let mut passed = 0;
        for next in self.chunks(None)? {
            let chunk = next?.chunk;
            for lines in chunk.units().filter(|_| !chunk.is_select()) {
                passed += chunk.operations(&lines).len() as u64;
                if passed > operations {
                    return Ok(Some(chunk.lines[lines.start].number));
                }
            }
        }
        Ok(None)
    }

    /// Earlier releases knew a job by its file's bytes. Such a job goes on under its own cursors.
    async fn consult_old_record(&mut self) -> Result<()> {
        let run = self.run;
        let name = &self.options.name;
        let old_name = self.spec.old_cursor_name(name);
        let record = CursorStore::named(&run.client, &old_record_name(name, run.options.database));
        let previous = record.previous_job().await?.filter(|previous| previous.has_run);
        let position = CursorStore::named(&run.client, &old_name).read(0).await?.position;
        if position.is_some() || previous.as_ref().is_some_and(|it| it.cursor_name == old_name) {
            if !run.options.once {
                return Err(Error::refused(format_args!(
                    "the job {name} has run with scripts, and needs them to go on"
                )));
            }
            self.spec.cursors = Some(old_name);
            if run.options.uses_cursors() {
                let why = "the job has run, and the server no longer knows how far it came";
                self.others = Some(why.to_owned());
            }
        } else if let Some(PreviousJob { is_finished, .. }) = previous
            && !(run.options.retries_failed && run.options.uses_receipts())
        {
            return Err(needs_same_bytes(&run.refuse_other_commands(name, is_finished, None)));
        }
        Ok(())
    }

    /// What the server has lost, judged by its record and by what this journal has seen the record say.
    pub(crate) async fn damage(&self, found: Option<&StoredRecord>) -> Result<Damage> {
        Ok(match (found, self.progress()?.recorded) {
            (Some(found), Recorded::Finish)
                if found.damage == Damage::None && found.record.finished.is_none() =>
            {
                Damage::Behind
            }
            (Some(found), _) => found.damage,
            (None, Recorded::Nothing) => Damage::None,
            (None, Recorded::Start) if self.run.file.removes_records => Damage::None,
            // A correction has replaced the record, or eviction has taken it.
            (None, _)
                if self.run.read_record(&self.run.record_name()).await?.is_some()
                    || can_evict_any_key(&self.run.client).await =>
            {
                Damage::None
            }
            (None, _) => Damage::Gone,
        })
    }

    /// Call it before any line is sent.
    pub(crate) async fn record_start(&self, caller: Caller<'_>) -> Result<()> {
        if let Some(error) = &self.unrecorded {
            caller.notify(Notice::OnlyInJournal(error.clone()));
            return Ok(());
        }
        let mut progress = self.progress()?;
        let update = self.record_update(&mut progress)?;
        progress.recorded = match self.run.record_start(&update).await {
            Ok(true) => Recorded::Start,
            Err(error) if !self.run.options.once && error.is_denial => {
                caller.notify(Notice::OnlyInJournal(error));
                Recorded::Nothing
            }
            started => started.map(|_| Recorded::Nothing)?,
        };
        progress.save(&self.job)
    }

    /// Call it when the journal and the server have just been compared. `has_checked` is false if some
    /// cursors or receipts had expired, so that only the journal knows their lines.
    /// `servers` is from before that comparison.
    pub(crate) async fn record_end(
        &self,
        has_checked: bool,
        servers: &Masters,
        caller: Caller<'_>,
    ) -> Result<()> {
        let totals = self.totals()?;
        let mut progress = self.progress()?;
        if self.unrecorded.is_some() || progress.may_have_lost || progress.old_ticket.is_some() {
            return Ok(());
        }
        let update = RecordUpdate { has_sent: true, ..self.record_update(&mut progress)? };
        let is_finished = totals.settled() == totals.lines();
        if is_finished
            && !has_checked
            && progress.recorded == Recorded::Nothing
            && self.applied_at.is_none()
        {
            // An earlier release has finished the job, and nothing on the server confirms that any more.
            if self.run.options.uses_receipts() {
                caller.notify(Notice::Unchecked(None));
            }
            self.run.record_doubt(&update).await;
        } else if is_finished {
            if totals.failed > 0 && self.run.options.uses_receipts() {
                for next in self.chunks(None)? {
                    let JobChunk { chunk, rows, .. } = next?;
                    self.run.note_failed_ids(&chunk, &rows.rows);
                }
            }
            let update =
                RecordUpdate { has_found_keys: has_checked && self.run.options.once, ..update };
            let mut checked = None;
            let holds_lines = async || {
                matches!(checked.insert(self.holds_lines(servers, caller).await), Ok(true))
            };
            let is_recorded =
                self.run.record_finish(&update, &totals, false, holds_lines, caller).await?;
            if is_recorded {
                let mut progress = self.progress()?;
                progress.recorded = Recorded::Finish;
                progress.save(&self.job)?;
            }
            // A new master that takes no record may lack the lines too.
            let needs_check = match checked.transpose()? {
                Some(holds) => holds && !is_recorded,
                None => !is_recorded || self.has_seen_loss.get(),
            };
            if needs_check {
                self.holds_lines(servers, caller).await?;
            }
        } else if self.has_row(Row::is_lost)?
            && let Ok(Some(found)) = self.run.own_record().await
            && found.intact_totals().is_some()
        {
            self.run.record_doubt(&update).await;
        }
        Ok(())
    }

    /// Whether the server still has the lines that it had at the last comparison. `servers` is from before that.
    async fn holds_lines(&self, servers: &Masters, caller: Caller<'_>) -> Result<bool> {
        let options = &self.run.options;
        if !options.once {
            self.note_losses(caller).await?;
            return Ok(!self.progress()?.may_have_lost);
        }
        let now = Masters::ask(self.run).await;
        let losses = servers.losses(&now);
        self.remember_losses(&losses);
        let is_same = servers.is_undisturbed(&now) && !losses.contains(&Loss::Flushed);
        // Without INFO and with expired keys, nothing could show a loss.
        if is_same || (servers.is_empty() && self.has_expired_keys()?) {
            return Ok(true);
        }
        if options.uses_receipts() {
            self.compare_receipts(Guard::RowIds, None).await?;
        } else if !self.has_expired_keys()? {
            self.compare_cursors(None, caller).await?;
            if let Some(name) = self.progress()?.retry_name {
                self.compare_receipts(Guard::RetryIds(&name), None).await?;
            }
        }
        let is_finished = self.is_finished()?;
        if is_finished && self.has_expired_keys()? {
            return Err(Error::stopped(
                "it has restarted, failed over or been flushed, and the job's cursors or receipts have expired",
            ));
        }
        Ok(is_finished)
    }

    /// Whether only the journal knows some lines, because their cursors or receipts are gone.
    pub(crate) fn has_expired_keys(&self) -> Result<bool> {
        Ok(self.has_expired_cursors.get() || self.has_row(|row| row.receipt_expired)?)
    }

    pub(crate) fn record_update(&self, progress: &mut JobProgress) -> Result<RecordUpdate> {
        let options = &self.run.options;
        if progress.journal.is_none() {
            progress.journal = Some(format!("{:032x}", fastrand::u128(..)));
            progress.save(&self.job)?;
        }
        let ticket = match options.uses_receipts() {
            true if self.has_row(|row| row.receipt_expired || row.skipped)? => None,
            true => progress.receipts_ticket.clone(),
            false => progress.ticket.clone(),
        };
        Ok(RecordUpdate {
            cursors: options.uses_cursors().then(|| self.cursor_name()),
            journal: progress.journal.clone(),
            ticket,
            corrects: self.spec.corrects.clone(),
            has_sent: self.has_sent,
            knows_others: self.others.is_some(),
            has_found_keys: false,
        })
    }
}
