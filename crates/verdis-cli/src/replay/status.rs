//! What a replay shows while it runs: its progress, and gaps and outages as they happen.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::sync::{Arc, Mutex, PoisonError};

use crate::metrics::Delivery;
use indicatif::{ProgressBar, ProgressStyle};
use verdis::replay::{StreamId, Summary};

use super::Args;
use crate::output::{plural, printable_bytes, say};
use crate::progress::{self, Log, figures};
use verdis::internal::ReplayDetails;

const BAR_STEPS: u16 = 1000;

pub(super) struct Status {
    metrics: Arc<Delivery>,
    follows: bool,
    merges: bool,
    /// Entries on a terminal would scroll a bar away.
    shows_bar: bool,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    bar: Option<(ProgressBar, Log)>,
    gaps: HashSet<String>,
    gap_count: u64,
    left_out: usize,
    is_in_outage: bool,
    has_told_absent_fields: bool,
    went_back_from: Option<StreamId>,
}

impl Status {
    pub(super) fn new(args: &Args, metrics: Arc<Delivery>) -> Self {
        let is_quiet = !args.sink.writes_to_stdout() || args.dry_run;
        Self {
            metrics,
            follows: args.follow && !args.dry_run,
            merges: args.merges(),
            shows_bar: is_quiet || !std::io::stdout().is_terminal(),
            shown: Mutex::default(),
        }
    }

    pub(super) fn show(&self, summary: &Summary) {
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        let bar = shown.bar.get_or_insert_with(|| self.start()).0.clone();
        bar.set_position((summary.progress() * f64::from(BAR_STEPS)) as u64);
        if !bar.is_hidden() {
            let entries = || plural(summary.delivered(), "entry");
            bar.set_message(if self.follows { figures(&self.metrics) } else { entries() });
        }
        let mut news = Vec::new();
        if let Some(reached) = ReplayDetails::of(summary).went_back_from
            && shown.went_back_from.replace(reached) != Some(reached)
        {
            news.push(format!(
                "warning: the job had come to {reached}, but the target's checkpoint is at {}, as after a failover or a restore; going on from there",
                summary.position()
            ));
        }
        match (
            std::mem::replace(&mut shown.is_in_outage, summary.outage().is_some()),
            summary.outage(),
        ) {
            (false, Some(error)) => news.push(format!("warning: {error}; waiting to try again")),
            (true, None) => news.push("the outage is over".to_owned()),
            _ => {}
        }
        let told =
            std::mem::replace(&mut shown.left_out, ReplayDetails::of(summary).left_out.len());
        for key in
            ReplayDetails::of(summary).left_out.iter().skip(told).map(|key| printable_bytes(key))
        {
            news.push(format!(
                "note: left out the dead letters in {key}; to replay them, give that key"
            ));
        }
        // A follower may never come to its summary.
        if self.follows
            && std::mem::replace(&mut shown.gap_count, summary.gap_count()) < summary.gap_count()
        {
            news.extend(self.new_gaps(summary, &mut shown));
        }
        if self.follows && !shown.has_told_absent_fields {
            for name in summary.absent_fields().map(printable_bytes) {
                news.push(format!("no entry had a field {name} so far; is it misspelt?"));
                shown.has_told_absent_fields = true;
            }
        }
        news.iter().for_each(|line| bar.suspend(|| say(line)));
    }

    pub(super) fn end(&self) {
        let bar = self.shown.lock().unwrap_or_else(PoisonError::into_inner).bar.take();
        if let Some((bar, _)) = bar {
            bar.finish_and_clear();
        }
    }

    /// Says the gaps that have not been said yet.
    pub(super) fn tell_gaps(&self, summary: &Summary) {
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        self.new_gaps(summary, &mut shown).iter().for_each(say);
    }

    fn new_gaps(&self, summary: &Summary, shown: &mut Shown) -> Vec<String> {
        let line = |gap| match self.merges {
            true => format!("{}: {gap}", printable_bytes(summary.stream_of(gap))),
            false => gap.to_string(),
        };
        let mut lines: Vec<_> = summary.gaps().iter().map(line).collect();
        let said = std::mem::replace(&mut shown.gaps, lines.iter().cloned().collect());
        lines.retain(|line| !said.contains(line));
        lines
    }

    fn start(&self) -> (ProgressBar, Log) {
        let bar =
            if self.shows_bar { progress::bar(BAR_STEPS.into()) } else { ProgressBar::hidden() };
        if self.follows {
            bar.set_style(ProgressStyle::default_spinner());
        }
        let (metrics, follows, steps) = (self.metrics.clone(), self.follows, bar.clone());
        let log = progress::log(move || match follows {
            true => figures(&metrics),
            false => {
                format!("{}%, {}", steps.position() * 100 / u64::from(BAR_STEPS), figures(&metrics))
            }
        });
        (bar, log)
    }
}
