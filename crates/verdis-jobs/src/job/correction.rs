//! Lets a job go on with a file in which only the lines that failed without effect have changed.

use verdis::internal::CursorStore;

use super::open::{JobChunk, RunJob};
use crate::file::Chunk;
use crate::journal::RunSpec;
use crate::report::{Row, failed_without_effect};
use crate::server::missing_reasons;
use crate::{Error, Result};

/// A digest of a job's commands that leaves out those which may be corrected.
#[derive(Default)]
pub(crate) struct FixedPart(blake3::Hasher);

impl FixedPart {
    pub(crate) fn add(&mut self, chunk: &Chunk, rows: &[Row]) {
        for lines in chunk.units() {
            let may_change = failed_without_effect(chunk, &lines, rows);
            let id = chunk.id(&lines).filter(|_| chunk.uses_receipts && !may_change);
            self.0.update(
                format!("{:?} {} {may_change} {id:?}", chunk.database, lines.len()).as_bytes(),
            );
            let operations = chunk.operations(&lines).filter(|_| !may_change);
            for arguments in operations.filter_map(|index| chunk.batch.arguments(index)) {
                self.0.update(&(arguments.len() as u64).to_le_bytes());
                arguments.for_each(|bytes| {
                    _ = self.0.update(&(bytes.len() as u64).to_le_bytes()).update(bytes)
                });
            }
        }
    }

    pub(crate) fn finish(&self) -> String {
        self.0.finalize().to_string()
    }
}

impl RunJob<'_> {
    /// Refuses a correction of any other line than those that failed without effect.
    pub(crate) fn check_correction(&self) -> Result<()> {
        let name = &self.options.name;
        let file = &self.run.source.name;
        let as_new = "as a new job, without --retry-failed";
        let without_job = if self.run.options.uses_receipts() { "without --job" } else { as_new };
        if !self.has_failed_lines()? {
            return Err(Error::refused(format_args!(
                "no line of the job {name} has failed, so it takes no other file; resume it with the file as it was, and send only the new or changed lines, from a file of their own, {as_new}"
            )));
        }
        if self.has_row(|row| row.revoked)? {
            return Err(Error::refused(format_args!(
                "the server may have lost lines of the job {name}; run the job with the file as it was, and then retry with the corrected one"
            )));
        }
        let Some(expected) = self.progress()?.fixed_part else {
            return Err(Error::refused(format_args!(
                "the job {name} was started with other commands than {file} gives now, and has not listed any failed lines; run it once more with the file as it was, and then with the corrected one"
            )));
        };
        let mut found = FixedPart::default();
        let is_cut_alike = self.chunks(None)?.all(|next| {
            let Ok(JobChunk { chunk, rows, .. }) = next else { return false };
            found.add(&chunk, &rows.rows);
            true
        });
        if !is_cut_alike || found.finish() != expected {
            return Err(Error::refused(format_args!(
                "{file} differs from the file of the job {name} in more than the lines that failed without effect; correct only those, where they stand, or send a file of them alone {without_job}"
            )));
        } else if self.run.options.uses_cursors() && !self.is_finished()? {
            return Err(Error::refused(format_args!(
                "the job {name} has not finished; let it finish with the file as it was, and then retry with the corrected one"
            )));
        }
        Ok(())
    }

    /// Makes the corrected file the job's own. Its cursors have another name, and are set from the journal.
    pub(crate) async fn adopt_correction(&mut self, earlier: RunSpec) -> Result<()> {
        let old_name = earlier.cursor_name(&self.options.name);
        if self.run.options.uses_cursors() {
            self.refuse_if_behind(&old_name).await?;
            self.agree_on_retry_name(&old_name, true).await?;
            self.spec.earlier_cursors.push(old_name);
        }
        let mut progress = self.progress()?;
        progress.is_migrating = self.run.options.uses_cursors();
        progress.ticket = None;
        self.job
            .atomically(|| self.job.set_spec(&self.spec).and_then(|()| progress.save(&self.job)))
    }

    /// The corrected file gets new cursors, which are set from the journal. That would hide any lines that
    /// the server has lost, so the old cursors are checked first.
    async fn refuse_if_behind(&self, cursor_name: &str) -> Result<()> {
        let progress = self.progress()?;
        if progress.is_migrating
            || self.applied_under(cursor_name).await? == self.run.file.operations
        {
            return Ok(());
        }
        let reasons = missing_reasons(&self.run.client, progress.ticket.as_deref()).await?;
        if reasons.iter().any(|reason| reason.spares_data()) {
            return Ok(());
        }
        Err(Error::refused(format_args!(
            "the server has lost lines of the job {}; run the job with the file as it was, and then retry with the corrected one",
            self.options.name
        )))
    }

    /// How many operations the cursors of this name count.
    pub(crate) async fn applied_under(&self, cursor_name: &str) -> Result<u64> {
        let store = CursorStore::begin(&self.run.client, cursor_name).await?;
        Ok(store.total_position().await?.unwrap_or(0))
    }
}
