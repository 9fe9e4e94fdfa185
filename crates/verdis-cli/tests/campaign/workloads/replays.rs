//! Replays of a random window, to Redis exactly once and to a closure.

use std::ops::RangeInclusive;
use std::time::Duration;

use verdis::replay::{Entry, Incomplete, Replay, StreamId, Summary};
use verdis::{Client, Verdict};

use crate::caller::Caller;
use crate::history::{Claim, Reading, Source, Word};
use crate::layout::{ENTRIES, STREAM};

fn number(entry: &Entry) -> u64 {
    entry.text("n").unwrap().parse().unwrap()
}

/// Nothing is ever removed from the stream, so a gap would be a false alarm.
fn summary_of(result: &Result<Summary, Incomplete>) -> Option<&Summary> {
    let summary = result.as_ref().map_or_else(Incomplete::summary, Some);
    summary.inspect(|summary| assert!(summary.gaps().is_empty(), "{summary:?}"))
}

impl Caller {
    pub(super) fn window(&mut self) -> RangeInclusive<u64> {
        let first = self.random.u64(1..=ENTRIES);
        first..=ENTRIES.min(first + self.random.u64(..300))
    }

    fn replay(&mut self, client: &Client, window: &RangeInclusive<u64>) -> Replay {
        let ids = StreamId::new(*window.start(), 0)..=StreamId::new(*window.end(), 0);
        client.replay(STREAM, ids).page_entries(self.random.usize(16..128))
    }

    /// Resumes the job a few times, or leaves it after its first run to test that run's word.
    pub(crate) async fn replay_to_redis(&mut self) {
        let window = self.window();
        let effects = self.progress().take(window.clone().count() as i64);
        let (job, base) =
            (format!("job-{}", effects.start), effects.start - *window.start() as i64);
        let (may_leave, place) = (self.random.bool(), self.place(0));
        let mut runs = 0..20;
        let (position, rest) = loop {
            let client = if self.one_in(4) { self.other.clone() } else { self.client.clone() };
            let sink = client.commands_sink(place.list(0), move |entry, batch| {
                Ok(_ = batch.push(place.write(base + number(entry) as i64)))
            });
            let run = self.replay(&client, &window).job(&job).run(sink);
            let result = self.may_drop(run).await;
            let summary = result.as_ref().and_then(summary_of);
            let position = summary.map_or(0, |summary| summary.position().millis());
            match result {
                Some(Ok(summary)) if summary.is_finished() => break (u64::MAX, Word::NotRun),
                _ if !may_leave && runs.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(30)).await;
                }
                // An earlier run may have got further than this one could see.
                _ if !may_leave => break (position, Word::Unknown),
                None => break (position, Word::Dropped),
                Some(Err(stop)) if stop.error().verdict() == Some(Verdict::Unknown) => {
                    break (position, Word::Unknown);
                }
                Some(_) => break (position, Word::NotRun),
            }
        };
        self.history.orders.push(effects.clone().collect());
        self.history.chains.push(effects.clone().collect());
        self.history.claims.extend(effects.zip(window).map(|(effect, number)| {
            let word = if number <= position { Word::Confirmed } else { rest };
            Claim::new(effect, Source::RedisSink, word)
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
