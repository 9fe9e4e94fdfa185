//! A run's totals.

use verdis::Verdict;

use super::row::{Row, Troubles};

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub confirmed: u64,
    pub unmet: u64,
    pub failed: u64,
    pub unknown: u64,
    pub not_run: u64,
    /// Confirmed, and no duplicate.
    pub new: u64,
    pub duplicates: u64,
    /// Those of the duplicates that had no effect the first time either.
    pub failed_before: u64,
    pub not_durable: u64,
    /// Also those of lines whose own verdicts were not kept.
    pub troubles: Troubles,
    /// Unknown and not skipped.
    pub in_doubt: u64,
    /// Still to be sent.
    pub open: u64,
}

impl Totals {
    #[inline]
    pub fn add(&mut self, row: &Row) {
        *match row.verdict {
            Verdict::Confirmed => &mut self.confirmed,
            Verdict::Unmet => &mut self.unmet,
            Verdict::Failed => &mut self.failed,
            Verdict::Unknown => &mut self.unknown,
            Verdict::NotRun => &mut self.not_run,
        } += 1;
        self.new += u64::from(row.verdict == Verdict::Confirmed && !row.duplicate);
        self.duplicates += u64::from(row.duplicate);
        self.failed_before += u64::from(
            row.duplicate
                && matches!(row.verdict, Verdict::Failed | Verdict::NotRun)
                && !row.may_have_had_effect(),
        );
        self.troubles = self.troubles.with(row);
        self.not_durable += u64::from(row.durable == Some(false));
        self.in_doubt += u64::from(row.is_in_doubt());
        self.open += u64::from(row.open);
    }

    /// Makes unknown a line that was counted as confirmed, or as unmet.
    pub(crate) fn lose(&mut self, is_unmet: bool, is_duplicate: bool) {
        *if is_unmet { &mut self.unmet } else { &mut self.confirmed } -= 1;
        self.new -= u64::from(!is_unmet && !is_duplicate);
        self.duplicates -= u64::from(is_duplicate);
        self.unknown += 1;
        self.in_doubt += 1;
    }

    /// Makes unknown every line that has applied.
    pub(crate) fn lose_all(&mut self) {
        let applied = std::mem::take(&mut self.confirmed) + std::mem::take(&mut self.unmet);
        self.unknown += applied;
        self.in_doubt += applied;
        self.new = 0;
        self.duplicates = self.failed_before;
    }

    /// Counts as not run the lines of a file of `lines` that have no row, and returns their number.
    pub(crate) fn fill_up(&mut self, lines: u64) -> u64 {
        let unsent = lines.saturating_sub(self.lines());
        self.not_run += unsent;
        self.open += unsent;
        unsent
    }

    pub fn lines(&self) -> u64 {
        self.confirmed + self.unmet + self.failed + self.unknown + self.not_run
    }

    pub fn settled(&self) -> u64 {
        self.lines() - self.in_doubt - self.open
    }
}
