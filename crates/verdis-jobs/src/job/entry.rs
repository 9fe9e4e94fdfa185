//! A job's part in the server's record: what it writes there, and what it learns of missing cursors.

use verdis::Cause;
use verdis::internal::MissingReason;

use super::open::RunJob;
use super::progress::{Progress, Recorded};
use crate::Error;
use crate::chunk::Chunk;
use crate::outcome::{Event, Notice, OnEvent};
use crate::record::{Damage, Found, can_evict_any_key};
use crate::recording::Entry;
use crate::row::Row;

/// What the record adds to the reasons why a cursor or receipt may be missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Evidence {
    None,
    /// Database 0 was emptied, and the data is elsewhere.
    CursorsFlushed,
    /// The same, but a part of the data was in database 0.
    PartlyFlushed,
    /// The server has gone back, or a part of it has. So expiry is not all that can have happened.
    Behind,
    /// The whole record is gone, and eviction cannot have taken it.
    Gone,
}

impl Evidence {
    pub(super) fn weigh(self, reason: MissingReason) -> MissingReason {
        match self {
            Self::CursorsFlushed => MissingReason::Evicted,
            Self::PartlyFlushed => MissingReason::Unverifiable,
            Self::Behind if reason == MissingReason::Expired => MissingReason::Unverifiable,
            Self::Gone if reason.spares_data() => MissingReason::Unverifiable,
            _ => reason,
        }
    }

    pub(super) fn shows_loss(self) -> bool {
        matches!(self, Self::Behind | Self::Gone)
    }
}

impl RunJob<'_> {
    pub(super) async fn evidence(&self) -> Result<(Evidence, Option<Found>), Error> {
        let (found, recorded) = (self.run.own_record().await?, self.progress()?.recorded);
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
    pub(super) async fn record_start(&self, on_event: OnEvent<'_>) -> Result<(), Error> {
        if let Some(error) = &self.unrecorded {
            on_event(Event::Notice(Notice::OnlyInJournal(error.clone())));
            return Ok(());
        }
        let mut progress = self.progress()?;
        let entry = self.entry(&mut progress)?;
        progress.recorded = match self.run.record_start(&entry).await {
            Ok(true) => Recorded::Start,
            Err(error) if !self.run.options.once && error.is_denial => {
                on_event(Event::Notice(Notice::OnlyInJournal(error)));
                Recorded::Nothing
            }
            started => started.map(|_| Recorded::Nothing)?,
        };
        progress.save(&self.job)
    }

    /// Writes the record again, after a line of the file that may have removed it.
    pub(super) async fn record_again(&self, progress: &mut Progress) -> Result<(), Error> {
        let entry = Entry { has_sent: true, ..self.entry(progress)? };
        self.run.record_start(&entry).await.map(drop)
    }

    /// Call it when the journal and the server have just been compared. Unless that `has_checked` every
    /// line, the journal has stood in for cursors or receipts.
    pub(super) async fn record_end(
        &self,
        has_checked: bool,
        on_event: OnEvent<'_>,
    ) -> Result<(), Error> {
        let (totals, mut progress) = (self.totals()?, self.progress()?);
        if self.unrecorded.is_some() || progress.may_have_lost || progress.old_ticket.is_some() {
            return Ok(());
        }
        let entry = Entry { has_sent: true, ..self.entry(&mut progress)? };
        let is_finished = totals.settled() == totals.lines();
        if is_finished
            && !has_checked
            && progress.recorded == Recorded::Nothing
            && self.applied_at.is_none()
        {
            // An earlier release has finished the job, and nothing on the server bears that out any more.
            if self.run.options.uses_receipts() {
                on_event(Event::Notice(Notice::Unchecked(None)));
            }
            self.run.record_doubt(&entry).await;
        } else if is_finished {
            if self.run.record_finish(&entry, &totals, false, on_event).await? {
                progress.recorded = Recorded::Finish;
                progress.save(&self.job)?;
            }
        } else if self.has_row(Row::is_lost)?
            && let Ok(Some(found)) = self.run.own_record().await
            && found.vouched().is_some()
        {
            self.run.record_doubt(&entry).await;
        }
        Ok(())
    }

    fn entry(&self, progress: &mut Progress) -> Result<Entry, Error> {
        let options = &self.run.options;
        if progress.journal.is_none() {
            progress.journal = Some(format!("{:032x}", fastrand::u128(..)));
            progress.save(&self.job)?;
        }
        let ticket = match options.uses_receipts() {
            true if self.has_row(|row| row.lapsed || row.skipped)? => None,
            true => progress.receipts_ticket.clone(),
            false => progress.ticket.clone(),
        };
        Ok(Entry {
            cursors: options.uses_cursors().then(|| self.cursor_name()),
            journal: progress.journal.clone(),
            ticket,
            corrects: self.spec.corrects.clone(),
            has_sent: self.has_sent,
            knows_others: self.others.is_some(),
        })
    }

    /// Marks as unknown, for the user to decide, every line that another process may have sent.
    pub(super) async fn doubt_the_rest(&self, why: &str) -> Result<(), Error> {
        self.revise(async |chunk: &Chunk, rows: &mut [Row], _| {
            if !chunk.is_select() {
                doubt(rows, why);
            }
            Ok(true)
        })
        .await
    }
}

pub(super) fn doubt(rows: &mut [Row], why: &str) {
    for row in rows.iter_mut().filter(|row| !row.is_settled() && !row.is_beyond_proof()) {
        row.replace(Row::unknown(row.attempts, Cause::ReceiptUnverifiable, why));
    }
}
