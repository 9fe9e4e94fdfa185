//! Lets a table that an earlier release began finish with the rows that it had.
//!
//! That release left out rows with an empty cell, sent those with a wrong number, and took `1,2` for a
//! header. A job counts the rows that are sent, so it cannot change rules half-way. The rules are not
//! stored. But they decide which rows are left out, so the job's digest shows which ones it began with.

use verdis::ReceiptId;
use verdis::internal::CursorStore;

use crate::Result;
use crate::file::{JobOptions, Run};
use crate::journal::{RunSpec, old_record_name};
use crate::time::briefly;

impl Run {
    /// Checks the table again under the earlier rules, and keeps that result if it was begun under them.
    /// `checked` is the result under the present ones. Unless the run `will_send`, it needs no server.
    pub(crate) async fn follow_earlier_rules(
        &mut self,
        stored: Option<RunSpec>,
        checked: Result<()>,
        will_send: bool,
    ) -> Result<()> {
        let job = self.options.job.clone();
        let skips = self.options.skips_bad_lines;
        let may_differ = checked.is_err()
            || self.file.bad_lines.count > 0
            || (skips && self.file.table.empty_values > 0);
        if self.options.table.is_none() || !may_differ {
            return checked;
        }

        if stored.is_none() && self.has_sent_a_refused_row().await {
            self.set_earlier_rules(true);
            return self.check_file();
        }
        let Some(job) = job else { return checked };
        let commands = stored.as_ref().and_then(|stored| stored.commands.as_ref());
        if checked.is_ok() && commands == Some(&self.file.identity.commands) {
            return checked;
        }
        let could_send = checked.is_ok() && (skips || self.file.bad_lines.count == 0);
        let present = std::mem::take(&mut self.file);
        self.set_earlier_rules(true);
        if self.check_file().is_ok()
            && (checked.is_err() || self.file.bad_lines.skipped != present.bad_lines.skipped)
        {
            let spec = RunSpec::new(self, &job)?;
            let is_begun = match stored {
                Some(stored) if stored.commands == spec.commands => true,
                // A corrected file has another digest. It must not bring in new wrong numbers.
                Some(stored) => {
                    stored.reading == spec.reading
                        && (stored.digest == spec.digest || !present.has_refused_rows)
                }
                None if !self.options.once => false,
                None => match self.is_known_to_server(&spec, &job).await {
                    // Under the present rules the job has other cursors, so it would start from the top.
                    Err(error) if will_send && could_send && self.options.uses_cursors() => {
                        return Err(error);
                    }
                    known => known.unwrap_or(false),
                },
            };
            if is_begun {
                return Ok(());
            }
        }
        self.set_earlier_rules(false);
        self.file = present;
        checked
    }

    fn set_earlier_rules(&mut self, has_them: bool) {
        if let Some(table) = &mut self.options.table {
            table.has_earlier_rules = has_them;
        }
    }

    /// Whether a row with a wrong number has a receipt. Only an earlier release can have sent it.
    async fn has_sent_a_refused_row(&self) -> bool {
        let options = &self.options;
        let is_stuck =
            options.uses_receipts() && !options.skips_bad_lines && !options.retries_failed;
        let Some((id, key)) = self.file.table.first_refused.as_ref().filter(|_| is_stuck) else {
            return false;
        };
        let receipt = self.client.receipt(ReceiptId::new(id).for_key(key.as_slice()));
        let Ok(Ok(Some(receipt))) = briefly(receipt).await else {
            return false;
        };
        receipt.to_result().is_err_and(|error| error.code() == Some("ERR"))
    }

    async fn is_known_to_server(&self, spec: &RunSpec, job: &JobOptions) -> Result<bool> {
        if let Some(found) = self.read_record(&job.name).await? {
            return Ok(found.record.commands == self.file.identity.commands);
        }
        let name = spec.old_cursor_name(&job.name);
        let record = old_record_name(&job.name, job.target.database);
        let previous = CursorStore::named(&self.client, &record).previous_job().await?;
        Ok(previous.is_some_and(|previous| previous.cursor_name == name)
            || CursorStore::named(&self.client, &name).total_position().await?.is_some())
    }
}
