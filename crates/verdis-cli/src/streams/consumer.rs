//! A consumer of a group, with the sinks, dead-letter file and metrics that a replay has.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use verdis::Cause;
use verdis::consume::{Consume, Summary};
use verdis::internal::OWN_STREAM;
use verdis::replay::sink::{BoxSink, JsonLines};

use crate::metrics::Delivery;
use crate::streams::dead_letter::{self, SharedFile};
use crate::streams::destination::Destination;
use crate::streams::{Server, SinkChoice, SinkOptions};
use verdis::internal::Stop;
use verdis_jobs::{Error, ErrorKind};

pub(crate) struct Options {
    /// The streams, the group, and any other setting that is not named below.
    pub(crate) consume: Consume,
    /// The streams again, and the server that holds them.
    pub(crate) keys: Vec<Vec<u8>>,
    pub(crate) source: Server,
    pub(crate) sink: SinkOptions,
    pub(crate) dead_letter: Option<PathBuf>,
    pub(crate) drains: bool,
    pub(crate) allows_gaps: bool,
    pub(crate) is_dry_run: bool,
    pub(crate) limit: Option<u64>,
    pub(crate) metrics: Arc<Delivery>,
}

pub(crate) struct Outcome {
    /// `None` if it did what was asked.
    pub(crate) ending: Option<ErrorKind>,
    /// `None` if it was refused before it began.
    pub(crate) summary: Option<Summary>,
    pub(crate) error: Option<verdis::Error>,
    /// The SQL parameters that were NULL in every entry, as a misspelt one is.
    pub(crate) never_bound: Vec<String>,
}

pub(crate) async fn run(options: Options, stop: Stop) -> Result<Outcome, Error> {
    let Options { consume, keys, source, sink, dead_letter, drains, limit, metrics, .. } = options;
    let Options { allows_gaps, is_dry_run, .. } = options;
    // The library cannot tell that two clients lead to one server.
    if let Some((written, server)) = sink.choice.streams_written()
        && written.iter().any(|key| keys.contains(key) || key == OWN_STREAM)
        && server.is_same(&source).await?
    {
        return Err(Error::refused(
            "the target is a stream that is consumed, so each entry would come back for ever",
        ));
    }
    let mut destination = match &sink.choice {
        // A replay's file starts afresh, which would lose the entries that earlier runs acknowledged.
        SinkChoice::File { path, .. } if !is_dry_run => {
            Destination::Other(BoxSink::new(JsonLines::new(SharedFile::open(path)?)))
        }
        _ => Destination::new(&sink, stop.clone())?,
    };
    let mut consume = consume
        .drain(drains)
        .allow_gap(allows_gaps)
        .limit(limit.unwrap_or(u64::MAX))
        .stop_on(async move { stop.requested().await })
        .on_progress(move |summary| measure(summary, &metrics));
    if matches!(sink.choice, SinkChoice::Exec(_)) {
        // Killing a user's program halfway is worse than waiting for its timeout.
        consume = consume.stop_grace(Duration::MAX);
    }
    if let Some(path) = dead_letter.filter(|_| !is_dry_run) {
        consume = consume.dead_letter(dead_letter::open(&path)?);
    }
    let sink = destination.sink();
    let result = if is_dry_run { consume.dry_run_for(sink).await } else { consume.run(sink).await };
    let (summary, error) = match result {
        Ok(summary) => (Some(summary), None),
        Err(incomplete) => (incomplete.summary().cloned(), Some(verdis::Error::from(incomplete))),
    };
    let tried = summary.as_ref().map_or(0, |summary| summary.delivered() + summary.failed());
    let is_at_its_end = summary.as_ref().is_some_and(Summary::is_drained)
        || Some(tried) >= limit.or(Some(u64::MAX));
    let ending = match error.as_ref().map(|error| (error.cause(), ErrorKind::from(error))) {
        Some((Cause::RolledBack, _)) => Some(ErrorKind::InDoubt),
        // A refusal would say that nothing was written.
        Some((_, ErrorKind::Refused)) if tried > 0 => Some(ErrorKind::Stopped),
        Some((_, kind)) => Some(kind),
        None if is_dry_run => {
            let has_gaps = summary.as_ref().is_some_and(|summary| summary.gap_count() > 0);
            (has_gaps && !allows_gaps).then_some(ErrorKind::Gap)
        }
        None => (drains && !is_at_its_end).then_some(ErrorKind::Stopped),
    };
    Ok(Outcome { ending, summary, error, never_bound: destination.never_bound() })
}

fn measure(summary: &Summary, metrics: &Delivery) {
    metrics.delivered.set(summary.delivered());
    metrics.failed.set(summary.failed());
    metrics.duplicates.set(summary.duplicates());
    metrics.filtered.set(summary.filtered());
    metrics.gaps.set(summary.gap_count());
    metrics.outages.set(summary.outages());
    metrics.set_lag(summary.waiting(), summary.lag());
    if summary.outage().is_some() {
        metrics.doubt_lag();
    }
}
