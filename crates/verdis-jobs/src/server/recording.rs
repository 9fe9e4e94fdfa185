//! Keeps the server's [record](super::record) of a file up to date while the file is sent.

use std::time::{Duration, Instant};

use verdis::internal::check_receipts_are_kept;

use super::record::{Damage, FileRecord, FinalCounts, RECORD_VERSION, RecordStore, StoredRecord};
use crate::file::Run;
use crate::report::{Caller, Notice, Totals};
use crate::time::{briefly, now_millis};
use crate::{Error, ErrorKind, Result};

/// A write of the record fails if another process, a failover or a flush has changed it meanwhile.
const ATTEMPTS: u32 = 20;
const CONTENDED: &str = "the record of this file keeps changing; is another process running it?";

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
    /// The job has just found all its cursors or receipts, so it has not allowed for a flush of those.
    pub(crate) has_found_keys: bool,
}

/// What came of writing an unfinished record.
enum Change {
    Written(Box<FileRecord>),
    /// An earlier finish stays.
    Unneeded,
    /// The name belongs to other commands.
    NameTaken,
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
        let changes = self.change_records(update, self.options.retries_failed).await?;
        self.remember_ids(false).await?;
        Ok(has_every_name(&changes))
    }

    /// Call it once it is known that the server holds the lines. A record of an earlier finish stays,
    /// unless this run `has_changed` the result. False if the finish could not be recorded, or if the
    /// server no longer `holds_lines`.
    ///
    /// The only error is that the data has been flushed.
    pub(crate) async fn record_finish(
        &self,
        update: &RecordUpdate,
        totals: &Totals,
        has_changed: bool,
        mut holds_lines: impl AsyncFnMut() -> bool,
        caller: Caller<'_>,
    ) -> Result<bool> {
        let change = async {
            // Replication keeps the order of writes. So any master that has a record which was written after
            // the lines has the lines, and only such a record may become finished.
            for _ in 0..ATTEMPTS {
                let started = Instant::now();
                let changes = self.change_records(update, has_changed).await?;
                let is_written = changes.iter().any(|(_, one)| matches!(one, Change::Written(_)));
                if is_written && !holds_lines().await {
                    return Ok(false);
                }
                if self.finish_records(&changes, FinalCounts::of(totals)).await? {
                    // Without a script, the finish is written on whichever master there is by then.
                    if is_written && !self.options.once && !holds_lines().await {
                        self.record_doubt(update).await;
                        return Ok(false);
                    }
                    self.remember_ids(totals.unknown + totals.not_run == 0).await?;
                    return Ok(has_every_name(&changes));
                }
                // Long enough for another process to finish, if that is what has got in the way.
                tokio::time::sleep(started.elapsed().mul_f64(3.0 * fastrand::f64())).await;
            }
            Err(Error::stopped(CONTENDED))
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
        _ = briefly(self.change_records(update, true)).await;
    }

    async fn finish_records(
        &self,
        changes: &[(String, Change)],
        counts: FinalCounts,
    ) -> Result<bool> {
        for (name, change) in changes {
            if let Change::Written(record) = change
                && !self.record_store(name).finish(record, counts, self.options.once).await?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn change_records(
        &self,
        update: &RecordUpdate,
        replaces_finish: bool,
    ) -> Result<Vec<(String, Change)>> {
        let mut changes = Vec::new();
        for name in self.record_names() {
            let change = self.change_record(&name, update, replaces_finish).await?;
            changes.push((name, change));
        }
        Ok(changes)
    }

    async fn change_record(
        &self,
        name: &str,
        update: &RecordUpdate,
        replaces_finish: bool,
    ) -> Result<Change> {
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
                    return Ok(Change::Unneeded);
                }
                // Writing would hide the flush, and the missing keys would then pass for lost lines.
                (Some(own), _) if update.has_found_keys && own.damage.has_flushed_keys() => {
                    return Err(Error::stopped(self.flushed(0)));
                }
                // Without scripts, two processes would both send every line.
                (Some(_), _) if is_shared && !self.options.once && !update.knows_others => {
                    return Err(Error::refused(format_args!(
                        "another process has started the job {name}"
                    )));
                }
                (None, Some(other)) if !update.corrects.contains(&other.record.commands) => {
                    return match update.has_sent {
                        true => Ok(Change::NameTaken),
                        false => Err(self.refuse_other_record(name, &other.record)),
                    };
                }
                _ => {}
            }
            let mut record = self.new_record(update).await?;
            // Each write must differ from the last, even within a millisecond.
            record.time = record.time.max(own.map_or(0, |own| own.record.time.saturating_add(1)));
            if is_shared && self.options.once {
                record.journal = None;
            }
            if own.is_some_and(|own| own.damage == Damage::CursorsFlushed) {
                record.ticket = None;
            }
            if self.record_store(name).write(found.as_ref(), &record, self.options.once).await? {
                return Ok(Change::Written(Box::new(record)));
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..20))).await;
        }
        Err(Error::stopped(CONTENDED))
    }

    async fn new_record(&self, update: &RecordUpdate) -> Result<FileRecord> {
        let lifetime = u64::try_from(self.options.receipt_ttl.as_millis()).unwrap_or(u64::MAX);
        Ok(FileRecord {
            v: RECORD_VERSION,
            commands: self.file.identity.commands.clone(),
            lines: self.file.lines,
            cursors: update.cursors.clone(),
            time: now_millis(),
            finished: None,
            journal: update.journal.clone(),
            ticket: update.ticket.clone(),
            until: self.started.saturating_add(lifetime),
            copies: RecordStore::places(&self.client, &self.file.identity.databases).await?,
            uses_database_0: self.file.identity.databases.contains(&0),
            names: self.record_names(),
        })
    }
}

fn has_every_name(changes: &[(String, Change)]) -> bool {
    !changes.iter().any(|(_, change)| matches!(change, Change::NameTaken))
}
