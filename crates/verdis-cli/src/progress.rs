//! Progress on stderr: a bar on a terminal, and otherwise a line every so often.

use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::metrics::Delivery;

use crate::output::{plural, say};

const FIRST_LINE_AFTER: Duration = Duration::from_secs(5);
const LINE_EVERY: Duration = Duration::from_secs(10);
/// A line that has not changed is said only every so many turns, so that idle work fills no log.
const IDLE_TURNS: u32 = 6;

pub(crate) fn bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:32} {percent:>3}% {msg} (about {eta} left)");
    ProgressBar::new(total)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

/// The lines go on until this is dropped.
#[must_use]
pub(crate) struct Log {
    _running: mpsc::Sender<()>,
}

/// Unless stderr is a terminal, says `line` every so often. It runs on a thread of its own, so it
/// also speaks while the work is stuck.
pub(crate) fn log(line: impl Fn() -> String + Send + 'static) -> Log {
    let (running, ended) = mpsc::channel();
    let speak = move || {
        let (mut pause, mut last, mut skipped) = (FIRST_LINE_AFTER, String::new(), 0);
        while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let text = line();
            skipped = if text == last { (skipped + 1) % IDLE_TURNS } else { 0 };
            if skipped == 0 {
                say(format_args!("progress: {text}"));
            }
            pause = LINE_EVERY;
            last = text;
        }
    };
    if !stderr().is_terminal() {
        // The work can do without these lines.
        _ = std::thread::Builder::new().spawn(speak);
    }
    Log { _running: running }
}

/// A lag as people read it, such as `40ms` or `2m 5s`.
pub(crate) fn span(time: Duration) -> String {
    let rounded = match time.as_secs() {
        0 => jiff::SignedDuration::from_millis(time.subsec_millis().into()),
        seconds => jiff::SignedDuration::from_secs(seconds.try_into().unwrap_or(i64::MAX)),
    };
    format!("{rounded:#}")
}

/// The counts and the lag of a replay or a consumer.
pub(crate) fn figures(metrics: &Delivery) -> String {
    let lag = match metrics.lag() {
        (Some(0), _) => "up to date".to_owned(),
        (Some(entries), time) => format!("lag {} ({})", plural(entries, "entry"), span(time)),
        (None, Duration::ZERO) if metrics.outages.get() > 0 => "lag unknown".to_owned(),
        (None, time) => format!("lag {}", span(time)),
    };
    let (delivered, failed) = (metrics.delivered.get(), metrics.failed.get());
    format!("{delivered} delivered, {failed} failed, {}, {lag}", plural(metrics.gaps.get(), "gap"))
}
