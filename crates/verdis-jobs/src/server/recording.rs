//! Keeps the server's [record](super::record) of a file up to date while the file is sent.

use std::time::Duration;

use verdis::internal::check_receipts_are_kept;

use super::record::{Damage, FileRecord, FinalCounts, RECORD_VERSION, RecordStore, StoredRecord};
use crate::file::Run;
use crate::report::{Caller, Notice, Totals};
use crate::time::{briefly, now_millis};
use crate::{Error, ErrorKind, Result};

/// A write of the record fails only if another process has changed it, so some process always gets on.
const ATTEMPTS: u32 = 20;

/// What a run puts into the record.
#[derive(Default)]
pub(crate) struct RecordUpdate {
    pub(crate) cursors: Option<String>,
    pub(crate) journal: Option<String>,
    /// All cursors and receipts of the file last as long as this says. `None` if some are gone.
    pub(crate) ticket: Option<String>,
    /// The commands that the job had before its failed lines were corrected.
    pub(crate) corrects: Vec<String>,
    /// The job is under way, so it goes on even if another has taken its name.
    pub(crate) has_sent: bool,
    /// The run has seen, and allowed for, a record of another process.
    pub(crate) knows_others: bool,
}

impl Run {
    /// The name of the record that says how far the file has come. A file with ids is the same under any job.
    pub(crate) fn record_name(&self) -> String {
        match &self.options.job {
            Some(job) if !self.options.uses_receipts() => job.name.clone(),
            _ => format!("file-{}", self.file.identity.commands),
        }
    }

    fn record_names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.options.job.iter().map(|job| job.name.clone()));
        if self.options.uses_receipts() && self.file.lines > 0 {
            names.push(self.record_name());
        }
        names
    }

    fn record_store(&self, name: &str) -> RecordStore<'_> {
        RecordStore::new(&self.client, name, self.options.database)
    }

    pub(crate) async fn read_record(&self, name: &str) -> Result<Option<StoredRecord>> {
        let found = self.record_store(name).read(&self.file.identity.databases).await;
        let mut found = found.map_err(|error| Error {
            message: format!("cannot tell whether {} has been applied: {error}", self.source.name),
            ..error
        })?;
        // A FLUSHDB in the file itself removes copies of the record. That is no loss while the file is
        // unfinished.
        if let Some(found) = &mut found
            && self.file.removes_records
            && found.record.finished.is_none()
        {
            found.damage = Damage::None;
        }
        Ok(found)
    }

    /// The record of this very file.
    pub(crate) async fn own_record(&self) -> Result<Option<StoredRecord>> {
        let found = self.read_record(&self.record_name()).await?;
        Ok(found.filter(|found| found.record.commands == self.file.identity.commands))
    }

    /// Call it before any line is sent. False if the name belongs to other commands.
    pub(crate) async fn record_start(&self, update: &RecordUpdate) -> Result<bool> {
        if self.options.uses_receipts() {
            // No row could be sent, so the file must not count as started.
            check_receipts_are_kept(&self.client).await?.map_err(Error::refused)?;
        }
        let is_recorded = self.change_records(update, None, self.options.retries_failed).await?;
        self.remember_ids(false).await?;
        Ok(is_recorded)
    }

    /// Call it once it is known that the server holds the lines. A record of an earlier finish stays,
    /// unless this run `has_changed` the result. False if the finish could not be recorded.
    ///
    /// The only error is that the data has been flushed.
    pub(crate) async fn record_finish(
        &self,
        update: &RecordUpdate,
        totals: &Totals,
        has_changed: bool,
        caller: Caller<'_>,
    ) -> Result<bool> {
        let change = async {
            let counts = Some(FinalCounts::of(totals));
            let is_recorded = self.change_records(update, counts, has_changed).await?;
            self.remember_ids(totals.unknown + totals.not_run == 0).await.map(|()| is_recorded)
        };
        match change.await {
            Err(error) if error.kind != ErrorKind::InDoubt => {
                caller.notify(Notice::NotRecorded(error));
                Ok(false)
            }
            changed => changed,
        }
    }

    /// Records that the file was sent, and takes back any finish. The run reports its doubt in any case.
    pub(crate) async fn record_doubt(&self, update: &RecordUpdate) {
        _ = briefly(self.change_records(update, None, true)).await;
    }

    async fn change_records(
        &self,
        update: &RecordUpdate,
        finished: Option<FinalCounts>,
        replaces_finish: bool,
    ) -> Result<bool> {
        let mut is_recorded = true;
        for name in self.record_names() {
            is_recorded &= self.change_record(&name, update, finished, replaces_finish).await?;
        }
        Ok(is_recorded)
    }

    async fn change_record(
        &self,
        name: &str,
        update: &RecordUpdate,
        finished: Option<FinalCounts>,
        replaces_finish: bool,
    ) -> Result<bool> {
        for _ in 0..ATTEMPTS {
            let found = self.read_record(name).await?;
            let own = found.as_ref().filter(|it| it.record.commands == self.file.identity.commands);
            let is_shared = own.is_some_and(|own| own.record.journal != update.journal);
            match (own, &found) {
                (Some(StoredRecord { damage: Damage::DataFlushed(database), .. }), _)
                    if name == self.record_name() =>
                {
                    return Err(Error::new(ErrorKind::InDoubt, self.flushed(*database)));
                }
                (Some(own), _) if own.intact_totals().is_some() && !replaces_finish => {
                    return Ok(true);
                }
                // Without scripts, two processes would both send every line.
                (Some(_), _) if is_shared && !self.options.once && !update.knows_others => {
                    return Err(Error::refused(format_args!(
                        "another process has started the job {name}"
                    )));
                }
                (None, Some(other)) if !update.corrects.contains(&other.record.commands) => {
                    return match update.has_sent {
                        true => Ok(false),
                        false => Err(self.refuse_other_record(name, &other.record)),
                    };
                }
                _ => {}
            }
            let mut record = self.new_record(update, finished).await?;
            if is_shared && self.options.once {
                record.journal = None;
            }
            if own.is_some_and(|own| own.damage == Damage::CursorsFlushed) {
                record.ticket = None;
            }
            if self.record_store(name).write(found.as_ref(), &record, self.options.once).await? {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..20))).await;
        }
        Err(Error::stopped("other processes keep changing the record of this file"))
    }

    async fn new_record(
        &self,
        update: &RecordUpdate,
        finished: Option<FinalCounts>,
    ) -> Result<FileRecord> {
        let lifetime = u64::try_from(self.options.receipt_ttl.as_millis()).unwrap_or(u64::MAX);
        Ok(FileRecord {
            v: RECORD_VERSION,
            commands: self.file.identity.commands.clone(),
            lines: self.file.lines,
            cursors: update.cursors.clone(),
            time: now_millis(),
            finished,
            journal: update.journal.clone(),
            ticket: update.ticket.clone(),
            until: self.started.saturating_add(lifetime),
            copies: RecordStore::places(&self.client, &self.file.identity.databases).await?,
            uses_database_0: self.file.identity.databases.contains(&0),
            names: self.record_names(),
        })
    }
}
