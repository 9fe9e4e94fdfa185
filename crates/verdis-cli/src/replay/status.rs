//! What a replay shows while it runs: its progress, and gaps and outages as they happen.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};
use verdis::internal::ReplayDetails;
use verdis::replay::{StreamId, Summary};

use super::Args;
use crate::metrics::{Delivery, measure};
use crate::output::{plural, printable_bytes, say};
use crate::progress::{self, Log, figures};

const BAR_STEPS: u16 = 1000;

pub(super) struct Status {
    args: Arc<Args>,
    metrics: Arc<Delivery>,
    bar: Option<(ProgressBar, Log)>,
    shown: Shown,
}

/// What has been said already.
#[derive(Default)]
struct Shown {
    gaps: HashSet<String>,
    gap_count: u64,
    left_out: usize,
    is_in_outage: bool,
    has_told_absent_fields: bool,
    went_back_from: Option<StreamId>,
    restored: u64,
}

impl Status {
    pub(super) fn new(args: Arc<Args>, metrics: Arc<Delivery>) -> Self {
        Self { args, metrics, bar: None, shown: Shown::default() }
    }

    pub(super) fn show(&mut self, summary: &Summary) {
        let (follows, details) = (self.args.follows(), ReplayDetails::of(summary));
        measure!(self.metrics, summary, follows);
        let bar =
            self.bar.get_or_insert_with(|| start_bar(&self.args, self.metrics.clone())).0.clone();
        bar.set_position((summary.progress() * f64::from(BAR_STEPS)) as u64);
        if !bar.is_hidden() {
            let entries = || plural(summary.delivered(), "entry");
            bar.set_message(if follows { figures(&self.metrics) } else { entries() });
        }
        let mut news = Vec::new();
        if let Some(reached) = details.went_back_from
            && self.shown.went_back_from.replace(reached) != Some(reached)
        {
            news.push(format!(
                "warning: the job had come to {reached}, but the target's checkpoint is at {}, as after a failover or a restore; going on from there",
                summary.position()
            ));
        }
        if let restored @ 1.. = details.restored - self.shown.restored {
            self.shown.restored = details.restored;
            let entries = plural(restored, "entry");
            news.push(format!(
                "warning: delivered {entries} again that the target had lost, as in a failover"
            ));
        }
        match (self.shown.is_in_outage, summary.outage()) {
            (false, Some(error)) => news.push(format!("warning: {error}; waiting to try again")),
            (true, None) => news.push("the outage is over".to_owned()),
            _ => {}
        }
        self.shown.is_in_outage = summary.outage().is_some();
        for key in details.left_out.iter().skip(self.shown.left_out).map(|key| printable_bytes(key))
        {
            self.shown.left_out += 1;
            news.push(format!(
                "note: left out the dead letters in {key}; to replay them, give that key"
            ));
        }
        // A follower may never come to its summary.
        if follows && self.shown.gap_count < summary.gap_count() {
            self.shown.gap_count = summary.gap_count();
            news.extend(self.new_gaps(summary));
        }
        if follows && !self.shown.has_told_absent_fields {
            for name in summary.absent_fields().map(printable_bytes) {
                news.push(format!("no entry had a field {name} so far; is it misspelt?"));
                self.shown.has_told_absent_fields = true;
            }
        }
        news.iter().for_each(|line| bar.suspend(|| say(line)));
    }

    pub(super) fn end(&mut self) {
        if let Some((bar, _)) = self.bar.take() {
            bar.finish_and_clear();
        }
    }

    /// The lines for the gaps that have not been said yet.
    pub(super) fn new_gaps(&mut self, summary: &Summary) -> Vec<String> {
        let line = |gap| match self.args.merges() {
            true => format!("{}: {gap}", printable_bytes(summary.stream_of(gap))),
            false => gap.to_string(),
        };
        let mut lines: Vec<_> = summary.gaps().iter().map(line).collect();
        let said = std::mem::replace(&mut self.shown.gaps, lines.iter().cloned().collect());
        lines.retain(|line| !said.contains(line));
        lines
    }
}

fn start_bar(args: &Args, metrics: Arc<Delivery>) -> (ProgressBar, Log) {
    // Entries on a terminal would scroll a bar away.
    let is_hidden =
        args.sink.writes_to_stdout() && !args.dry_run && std::io::stdout().is_terminal();
    let bar = if is_hidden { ProgressBar::hidden() } else { progress::bar(BAR_STEPS.into()) };
    if args.follows() {
        bar.set_style(ProgressStyle::default_spinner());
        return (bar, progress::log(move || figures(&metrics)));
    }
    let steps = bar.clone();
    let percent = move || steps.position() * 100 / u64::from(BAR_STEPS);
    (bar, progress::log(move || format!("{}%, {}", percent(), figures(&metrics))))
}
