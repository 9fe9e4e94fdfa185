//! Ids without a job: after a restart or a failover, finds the confirmed lines that are gone.
//!
//! A server loses a line together with its receipt. So the file is read again, and the receipt of every
//! line that ran is looked up. Only the lines that were not plainly confirmed take memory, a few bits each.

use std::ops::Range;

use verdis::Verdict;
use verdis::internal::{CursorStore, MissingReason, operation_slots};

use crate::check::{READ_LINES, Run};
use crate::chunk::Role;
use crate::line_mask::LineMask;
use crate::line_set::LineSet;
use crate::outcome::Lost;
use crate::receipts::shows_a_run;
use crate::row::Row;
use crate::servers::PATIENCE;
use crate::totals::Totals;
use crate::{Error, ErrorKind};

/// The masks hold indexes in the file.
#[derive(Default)]
pub(crate) struct Recheck {
    /// The servers' clocks and eviction counts from before the first line.
    baseline: Option<CursorStore>,
    lines: u64,
    /// Neither confirmed nor unmet.
    others: LineMask,
    unmet: LineMask,
    duplicates: LineMask,
}

impl Recheck {
    pub(crate) async fn begin(run: &Run) -> Self {
        let baseline = tokio::time::timeout(PATIENCE, CursorStore::begin(&run.client, "")).await;
        Self { baseline: baseline.ok().and_then(Result::ok), ..Self::default() }
    }

    /// Says how long the receipts of this run last.
    pub(crate) fn ticket(&self) -> Option<String> {
        self.baseline.as_ref().map(CursorStore::ticket)
    }

    /// Takes the row of the file's next line.
    #[inline]
    pub(crate) fn add(&mut self, row: &Row) {
        match row.verdict {
            Verdict::Confirmed => {}
            Verdict::Unmet => self.unmet.insert(self.lines),
            _ => self.others.insert(self.lines),
        }
        if row.duplicate {
            self.duplicates.insert(self.lines);
        }
        self.lines += 1;
    }

    /// Counts the lost lines as unknown in `totals`. An error means that nothing shows whether any are.
    pub(crate) async fn find(&self, run: &Run, totals: &mut Totals) -> Result<Option<Lost>, Error> {
        let (mut chunker, mut next) = (run.chunker()?, 0);
        let mut lost = Lost { lines: LineSet::default(), is_proven: true };
        let (mut after, mut has_lapsed) = (*totals, false);
        while let Some(chunk) =
            chunker.next(READ_LINES).map_err(|error| run.source.explain(&error))?
        {
            let start = next;
            next += chunk.lines.len() as u64;
            let index = |place: usize| start + place as u64;
            let has_run = |place: &usize| !self.others.contains(index(*place));
            let identify = |lines: Range<usize>| {
                lines.clone().filter(has_run).find(|&at| chunk.lines[at].role == Role::Command)?;
                Some((lines.clone(), chunk.id(&lines)?.to_owned()))
            };
            let units: Vec<_> = chunk.units().filter_map(identify).collect();
            let receipts = run.receipts(&chunk, &units).await?;
            if receipts.iter().all(shows_a_run) {
                continue;
            }
            // Asked after the receipts, so that one which has only just expired is excused too.
            let (reasons, slots) = match &self.baseline {
                Some(baseline) => (
                    baseline.missing_reasons().await?,
                    operation_slots(&run.client, &chunk.batch).await?,
                ),
                None => Default::default(),
            };
            for ((lines, _), _) in units.iter().zip(&receipts).filter(|(_, it)| !shows_a_run(it)) {
                let slot = slots.get(chunk.lines[lines.start].index).copied().unwrap_or(0);
                match reasons.get(usize::from(slot)) {
                    Some(reason) if reason.spares_data() => {
                        has_lapsed = true;
                        continue;
                    }
                    reason => lost.is_proven &= reason == Some(&MissingReason::Lost),
                }
                for place in lines.clone().filter(has_run) {
                    lost.lines.push(index(place), chunk.lines[place].number);
                    after.lose(
                        self.unmet.contains(index(place)),
                        self.duplicates.contains(index(place)),
                    );
                }
            }
        }
        // A second run would also repeat the lines whose receipts have lapsed.
        lost.is_proven &= !has_lapsed;
        *totals = after;
        match (lost.lines.is_empty(), has_lapsed) {
            (true, true) => Err(Error::new(
                ErrorKind::Stopped,
                "some of their receipts have expired or been evicted",
            )),
            (is_whole, _) => Ok((!is_whole).then_some(lost)),
        }
    }
}
