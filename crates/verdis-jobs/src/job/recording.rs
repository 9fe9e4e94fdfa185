//! A job's part in the server's record: what it writes there, and what it learns of missing cursors.

use super::open::RunJob;
use crate::Result;
use crate::file::Chunk;
use crate::journal::{Progress, Recorded};
use crate::report::{Caller, Notice, Row, mark_unverifiable};
use crate::server::{Damage, Evidence, RecordUpdate, StoredRecord, can_evict_any_key};

impl RunJob<'_> {
    pub(crate) async fn evidence(&self) -> Result<(Evidence, Option<StoredRecord>)> {
        let found = self.run.own_record().await?;
        let recorded = self.progress()?.recorded;
        let evidence = match &found {
            Some(found) if found.damage == Damage::CursorsFlushed => Evidence::CursorsFlushed,
            Some(found) if found.damage == Damage::PartlyFlushed => Evidence::PartlyFlushed,
            Some(found) if found.damage != Damage::None => Evidence::Behind,
            Some(found) if recorded == Recorded::Finish && found.record.finished.is_none() => {
                Evidence::Behind
            }
            Some(_) => Evidence::None,
            None if recorded == Recorded::Nothing => Evidence::None,
            None if recorded == Recorded::Start && self.run.contents.removes_records => {
                Evidence::None
            }
            // A correction has replaced the record, or eviction has taken it.
            None if self.run.read_record(&self.run.record_name()).await?.is_some()
                || can_evict_any_key(&self.run.client).await =>
            {
                Evidence::None
            }
            None => Evidence::Gone,
        };
        Ok((evidence, found))
    }

    /// Call it before any line is sent.
    pub(crate) async fn record_start(&self, caller: Caller<'_>) -> Result<()> {
        if let Some(error) = &self.unrecorded {
            caller.notify(Notice::OnlyInJournal(error.clone()));
            return Ok(());
        }
        let mut progress = self.progress()?;
        let entry = self.entry(&mut progress)?;
        progress.recorded = match self.run.record_start(&entry).await {
            Ok(true) => Recorded::Start,
            Err(error) if !self.run.options.once && error.is_denial => {
                caller.notify(Notice::OnlyInJournal(error));
                Recorded::Nothing
            }
            started => started.map(|_| Recorded::Nothing)?,
        };
        progress.save(&self.job)
    }

    /// Writes the record again, after a line of the file that may have removed it.
    pub(crate) async fn record_again(&self, progress: &mut Progress) -> Result<()> {
        let entry = RecordUpdate { has_sent: true, ..self.entry(progress)? };
        self.run.record_start(&entry).await.map(drop)
    }

    /// Call it when the journal and the server have just been compared. `has_checked` is false if some
    /// cursors or receipts had expired, so that only the journal knows their lines.
    pub(crate) async fn record_end(&self, has_checked: bool, caller: Caller<'_>) -> Result<()> {
        let totals = self.totals()?;
        let mut progress = self.progress()?;
        if self.unrecorded.is_some() || progress.may_have_lost || progress.old_ticket.is_some() {
            return Ok(());
        }
        let entry = RecordUpdate { has_sent: true, ..self.entry(&mut progress)? };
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
            self.run.record_doubt(&entry).await;
        } else if is_finished {
            if self.run.record_finish(&entry, &totals, false, caller).await? {
                progress.recorded = Recorded::Finish;
                progress.save(&self.job)?;
            }
        } else if self.has_row(Row::is_lost)?
            && let Ok(Some(found)) = self.run.own_record().await
            && found.intact_totals().is_some()
        {
            self.run.record_doubt(&entry).await;
        }
        Ok(())
    }

    fn entry(&self, progress: &mut Progress) -> Result<RecordUpdate> {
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
        })
    }

    /// Marks as unknown, for the user to decide, every line that another process may have sent.
    pub(crate) async fn doubt_the_rest(&self, why: &str) -> Result<()> {
        self.revise(async |chunk: &Chunk, rows: &mut [Row], _| {
            if !chunk.is_select() {
                mark_unverifiable(rows, why);
            }
            Ok(true)
        })
        .await
    }
}
