//! A run's totals, and the exit code that they give.

use serde_json::{Value, json};
use verdis::Verdict;

use super::row::Row;
use crate::exit::Exit;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub(super) confirmed: u64,
    pub(super) unmet: u64,
    pub(super) failed: u64,
    pub(super) unknown: u64,
    pub(super) not_run: u64,
    pub(super) duplicates: u64,
    pub(super) not_durable: u64,
    /// Unknown and not skipped.
    pub(super) in_doubt: u64,
    /// Still to be sent.
    pub(super) open: u64,
}

impl Totals {
    #[inline]
    pub(super) fn add(&mut self, row: &Row) {
        *match row.verdict {
            Verdict::Confirmed => &mut self.confirmed,
            Verdict::Unmet => &mut self.unmet,
            Verdict::Failed => &mut self.failed,
            Verdict::Unknown => &mut self.unknown,
            Verdict::NotRun => &mut self.not_run,
        } += 1;
        self.duplicates += u64::from(row.duplicate);
        self.not_durable += u64::from(row.durable == Some(false));
        self.in_doubt += u64::from(row.is_in_doubt());
        self.open += u64::from(row.open);
    }

    pub(super) fn lines(&self) -> u64 {
        self.confirmed + self.unmet + self.failed + self.unknown + self.not_run
    }

    pub(super) fn settled(&self) -> u64 {
        self.lines() - self.in_doubt - self.open
    }

    pub(super) fn exit(&self, is_strict: bool) -> Exit {
        match self {
            Self { in_doubt: 1.., .. } => Exit::Unknown,
            Self { open: 1.., .. } => Exit::Stopped,
            Self { failed: 1.., .. } | Self { not_run: 1.., .. } => Exit::Failed,
            Self { unmet: 1.., .. } if is_strict => Exit::Failed,
            Self { not_durable: 1.., .. } => Exit::NotDurable,
            _ => Exit::Done,
        }
    }

    pub(super) fn to_json(self) -> Value {
        let Self { confirmed, unmet, failed, unknown, not_run, duplicates, not_durable, .. } = self;
        let mut summary = json!({ "confirmed": confirmed, "unmet": unmet, "failed": failed, "unknown": unknown, "not_run": not_run });
        for (name, count) in [("duplicates", duplicates), ("not_durable", not_durable)]
            .into_iter()
            .filter(|(_, count)| *count > 0)
        {
            summary[name] = count.into();
        }
        summary
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { confirmed, unmet, failed, unknown, not_run, .. } = self;
        write!(
            f,
            "{confirmed} confirmed, {unmet} unmet, {failed} failed, {unknown} unknown, {not_run} not run"
        )
    }
}
