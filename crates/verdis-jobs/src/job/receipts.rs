//! A job's lines that go under receipts: a table's rows with ids, and retries under cursors.

use std::ops::Range;

use verdis::internal::{CursorStore, MissingReason, operation_slots};
use verdis::{Receipt, Verdict};

use super::entry::Evidence;
use super::open::RunJob;
use super::send::{JobSender, Pass};
use crate::Error;
use crate::chunk::{Chunk, Role};
use crate::options::Unknown;
use crate::outcome::{Event, Halt, Notice, OnEvent};
use crate::receipts::shows_a_run;
use crate::row::{Row, StoredCause};
use verdis::internal::Stop;

/// Where the ids of a job's lines come from.
#[derive(Clone, Copy)]
pub(super) enum Ids<'a> {
    /// Each row of the table has its own.
    OfRows,
    /// A line that is retried gets this name and its index in the file.
    OfRetries(&'a str),
}

impl Ids<'_> {
    /// `start` is the index in the file of the chunk's first line.
    pub(super) fn of(self, chunk: &Chunk, start: u64, lines: &Range<usize>) -> Option<String> {
        match self {
            Self::OfRows => chunk.id(lines).map(str::to_owned),
            Self::OfRetries(name) => Some(format!("{name}-{}", start + lines.start as u64)),
        }
    }

    fn cover(self, row: &Row) -> bool {
        matches!(self, Self::OfRows) || row.retried
    }
}

impl RunJob<'_> {
    /// Compares the journal with the receipts, sends what is due under them, and compares again.
    pub(super) async fn send_with_receipts(
        &self,
        ids: Ids<'_>,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        let (choice, is_retry) = (self.options.unknown, self.run.options.retries_failed);
        self.compare_receipts(ids, choice).await?;
        let only_retries = is_retry || matches!(ids, Ids::OfRetries(_));
        if choice.is_none() && self.awaits_choice()? {
            return Ok(Some(Halt::AwaitsChoice));
        } else if !self.has_row(|row| !row.is_settled() && row.retried)?
            && (only_retries || self.is_finished()?)
        {
            if !only_retries {
                on_event(Event::Notice(Notice::AlreadyFinished));
            }
            return Ok(None);
        }
        self.record_start(on_event).await?;
        let pass = Pass { cursors: None, ids: Some(ids), only_retries };
        let halt = JobSender::new(self, pass, stop, on_event)?.run().await?.halt;
        // After other trouble, the server would most likely not answer.
        if matches!(halt, None | Some(Halt::MaxErrors)) {
            self.compare_receipts(ids, None).await?;
        }
        Ok(halt)
    }

    /// Renews the receipts of the lines that were sent, and corrects the rows of those that have none.
    async fn compare_receipts(&self, ids: Ids<'_>, choice: Option<Unknown>) -> Result<(), Error> {
        let (client, mut progress) = (&self.run.client, self.progress()?);
        let earlier = progress
            .receipts_ticket
            .as_ref()
            .map(|ticket| CursorStore::resume(client, ticket))
            .transpose()?;
        // Every receipt that is renewed after this outlasts the new ticket.
        let fresh = CursorStore::begin(client, &self.cursor_name()).await?;
        let (evidence, _) = self.evidence().await?;
        let is_open_to_doubt =
            |row: &Row| !row.lapsed || evidence.shows_loss() || evidence == Evidence::PartlyFlushed;
        let mut next = 0;
        let compare = async |chunk: &Chunk, rows: &mut [Row], is_journaled: bool| {
            let start = next;
            next += rows.len() as u64;
            let was_sent = |lines: &Range<usize>| {
                rows[lines.clone()]
                    .iter()
                    .any(|row| ids.cover(row) && !row.open && !row.skipped && is_open_to_doubt(row))
            };
            let identify =
                |lines: Range<usize>| Some((lines.clone(), ids.of(chunk, start, &lines)?));
            let units: Vec<_> = chunk.units().filter(was_sent).filter_map(identify).collect();
            let receipts = self.run.receipts(chunk, &units).await?;
            // Asked after the receipts, so that one which has only just expired is excused too.
            let (reasons, slots) = match &earlier {
                Some(earlier) if !receipts.iter().all(shows_a_run) => {
                    (earlier.missing_reasons().await?, operation_slots(client, &chunk.batch).await?)
                }
                _ => Default::default(),
            };
            for ((lines, _), receipt) in units.into_iter().zip(receipts) {
                let slot =
                    slots.get(chunk.lines[lines.start].index).map_or(0, |slot| usize::from(*slot));
                let reason = reasons.get(slot).copied().unwrap_or(MissingReason::Unverifiable);
                let has_lapsed = rows[lines.start].lapsed;
                let reason =
                    evidence.weigh(if has_lapsed { MissingReason::Expired } else { reason });
                let (lines, rows) = (&chunk.lines[lines.clone()], &mut rows[lines]);
                // A receipt of no effect may have replaced a lost one, and then it ends no doubt. It is
                // also what a server has that has lost a retry.
                let needs_proof = lines.iter().zip(&*rows).any(|(line, row)| {
                    row.is_beyond_proof()
                        || (row.is_in_doubt() && reason != MissingReason::Lost)
                        || (line.role == Role::Command
                            && matches!(row.verdict, Verdict::Confirmed | Verdict::Unmet))
                });
                let is_telling = shows_a_run(&receipt) || !needs_proof;
                match receipt.filter(|_| is_telling) {
                    Some(receipt) => {
                        with_receipt(rows, &receipt, self.run.options.keeps_values, choice)
                    }
                    None => without_receipt(rows, reason),
                }
                if choice == Some(Unknown::Skip) {
                    rows.iter_mut().for_each(|row| row.skipped |= row.is_beyond_proof());
                }
            }
            Ok(is_journaled)
        };
        self.revise(compare).await?;
        progress.receipts_ticket = Some(fresh.ticket());
        progress.save(&self.job)
    }
}

/// A line in doubt gets its verdict from the receipt when it is sent again.
fn with_receipt(rows: &mut [Row], receipt: &Receipt, keeps_values: bool, choice: Option<Unknown>) {
    for row in rows {
        if row.cause() == Some(&StoredCause::ReplyNotKept) {
            // It has run, so not even a resend runs it again.
            row.skipped |= choice.is_some() && row.is_in_doubt();
        } else if row.is_beyond_proof() {
            row.replace(Row::new(Verdict::Unknown, row.attempts, None));
        } else if keeps_values {
            row.set_applied(receipt.written_at());
        }
    }
}

/// A unit that has applied keeps its verdicts if its receipt is gone for a reason that spares its data.
fn without_receipt(rows: &mut [Row], reason: MissingReason) {
    let has_applied = rows.iter().all(Row::is_settled)
        && rows.iter().any(|row| row.verdict == Verdict::Unmet || row.may_have_had_effect());
    let has_lapsed = has_applied && reason.spares_data();
    for row in rows {
        if has_lapsed {
            row.lapsed = true;
        } else if has_applied {
            row.replace(Row::lost(row.attempts, reason == MissingReason::Lost));
        } else if let Some(cause) =
            reason.cause().filter(|_| row.is_in_doubt() && !row.is_beyond_proof())
        {
            let text = "their receipts may have expired or been evicted, so the server cannot tell";
            row.replace(Row::unknown(row.attempts, cause, text));
        }
    }
}
