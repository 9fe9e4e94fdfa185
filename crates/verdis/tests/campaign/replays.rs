//! Replays of a random window, to Redis exactly once and to a closure.

use std::ops::RangeInclusive;

use verdis::replay::{Entry, Incomplete, Replay, StreamId, Summary};
use verdis::{Client, Verdict};

use crate::caller::{Caller, told};
use crate::history::{Reading, Source, Word};
use crate::layout::{ENTRIES, STREAM, write};

fn number(entry: &Entry) -> u64 {
    entry.text("n").unwrap().parse().unwrap()
}

/// Nothing is ever removed from the stream, so a gap would be a false alarm.
fn summary_of(result: &Result<Summary, Incomplete>) -> Option<&Summary> {
    let summary = result.as_ref().map_or_else(Incomplete::summary, Some);
    summary.inspect(|summary| assert!(summary.gaps().is_empty(), "{summary:?}"))
}

impl Caller {
    fn window(&mut self) -> RangeInclusive<u64> {
        let first = self.random.u64(1..=ENTRIES);
        first..=ENTRIES.min(first + self.random.u64(..300))
    }

    fn replay(&mut self, client: &Client, window: &RangeInclusive<u64>) -> Replay {
        let ids = StreamId::new(*window.start(), 0)..=StreamId::new(*window.end(), 0);
        client.replay(STREAM, ids).page_entries(self.random.usize(16..128))
    }

    /// Resumes until the job is finished, or leaves it after its first run to test that run's word.
    pub(crate) async fn replay_to_redis(&mut self) {
        let window = self.window();
        let effects = self.progress.take(window.clone().count() as i64);
        let (job, base) =
            (format!("job-{}", effects.start), effects.start - *window.start() as i64);
        let may_leave = self.random.bool();
        let (position, rest) = loop {
            let client = if self.one_in(4) { self.other.clone() } else { self.client.clone() };
            let sink = client.commands_sink(STREAM, move |entry, batch| {
                Ok(_ = batch.push(write(base + number(entry) as i64)))
            });
            let run = self.replay(&client, &window).job(&job).run(sink);
            let result = self.may_drop(run).await;
            let summary = result.as_ref().and_then(summary_of);
            let position = summary.map_or(0, |summary| summary.position().millis());
            match result {
                Some(Ok(summary)) if summary.is_finished() => break (u64::MAX, Word::NotRun),
                _ if !may_leave => self.wait_for_server().await,
                None => break (position, Word::Dropped),
                Some(Err(stop)) if stop.error().verdict() == Some(Verdict::Unknown) => {
                    break (position, Word::Unknown);
                }
                Some(_) => break (position, Word::NotRun),
            }
        };
        self.history.claims.extend(effects.zip(window).map(|(effect, number)| {
            told(effect, Source::Replay, if number <= position { Word::Confirmed } else { rest })
        }));
    }

    pub(crate) async fn replay_to_closure(&mut self) {
        let (window, mut seen) = (self.window(), Vec::new());
        let replay = self.replay(&self.client.clone(), &window);
        let result = self.may_drop(replay.for_each(|entry| Ok(seen.push(number(entry))))).await;
        let summary = result.as_ref().and_then(summary_of);
        self.history.readings.push(Reading {
            first: *window.start(),
            last: *window.end(),
            seen,
            delivered: result.is_some().then(|| summary.map_or(0, Summary::delivered)),
            is_finished: matches!(result, Some(Ok(_))),
        });
    }
}
