//! Notices at the start that the target has lost pages since the last run, as in a restore.
//!
//! A tally is lost together with its effects, while the group's acknowledgements stay. So the stream's
//! server keeps a record of how many pages each tally had.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::consumer::{Consumer, StepError};
use super::group::script_call;
use super::intake::GroupStream;
use crate::connection::Request;
use crate::receipt::Script;
use crate::resp::Reply;
use crate::streams::entry::{StoredId, StreamId};
use crate::streams::sink::Sink;
use crate::streams::sink::tally::Place;
use crate::verdict::{Cause, Error};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("restore.lua")));

const RECORD: &str = "tally-pages";
const SAVE_EVERY: Duration = Duration::from_secs(1);

/// How many pages a tally has, and the highest id of the last.
#[derive(Clone, Copy)]
pub(super) struct PageCount {
    pub(super) pages: u64,
    pub(super) last: StreamId,
}

/// The counts that the stream's server does not have yet.
pub(super) type UnsavedCounts = HashMap<Place, PageCount>;

#[derive(Default)]
pub(super) struct CountRecord {
    /// A digest of what the sink writes, once the target has been checked.
    pub(super) target: Option<String>,
    saved_at: Option<Instant>,
}

#[derive(Serialize)]
struct Header<'a> {
    target: &'a str,
    resets: bool,
    counts: Vec<(String, u64, StoredId)>,
}

impl Consumer {
    /// Comes before the first entry is taken.
    pub(super) async fn check_for_restore(
        &mut self,
        sink: &mut impl Sink,
    ) -> Result<(), StepError> {
        let target = blake3::hash(sink.target().unwrap_or_default()).to_hex()[..16].to_owned();
        for stream in 0..self.streams.len() {
            let Some(tallies) = sink.tallies() else { break };
            let GroupStream { group, tally_name, position, .. } = &self.streams[stream];
            let key = group.record_key(RECORD, Some(tally_name)).await?;
            let delivery = group.ask(&Request::of([b"HGETALL", key.as_slice()])).await?;
            if delivery.errors().any(|line| line.starts_with(b"NOPERM")) {
                continue;
            }
            let record = Error::check("the target's page counts", delivery.replies().next())?;
            let mut lost: Option<[StreamId; 2]> = None;
            for (place, count) in counts_in(record, &target)? {
                let tally = tallies.read(tally_name, place).await?;
                if tally.pages < count.pages {
                    // With several consumers, a lost entry can lie in any hole.
                    let first = tally.done.iter().next().map_or(StreamId::MIN, |span| span.through);
                    let [after, last] = lost.unwrap_or([StreamId::MAX, StreamId::MIN]);
                    lost =
                        Some([after.min(first).min(count.last.previous()), last.max(count.last)]);
                }
            }
            match lost {
                Some([after, last]) if *position >= last => {
                    return Err(StepError::Final(restored(after, last, &key)));
                }
                // The group was set back or made anew, so the entries come again.
                Some(_) => self.write_counts(stream, &target, true).await?,
                None => {}
            }
        }
        self.counts.target = Some(target);
        Ok(())
    }

    /// Must come after the acknowledgement of the pages that it counts. A failure only leaves the record
    /// older, so it does not stop the consumer.
    pub(super) async fn save_counts(&mut self, is_last_time: bool) {
        let is_unsaved = self.streams.iter().any(|source| !source.unsaved_counts.is_empty());
        let is_early = |saved_at: Instant| !is_last_time && saved_at.elapsed() < SAVE_EVERY;
        if !is_unsaved || self.counts.saved_at.is_some_and(is_early) {
            return;
        }
        self.counts.saved_at = Some(Instant::now());
        let target = self.counts.target.clone().unwrap_or_default();
        for stream in 0..self.streams.len() {
            if !self.streams[stream].unsaved_counts.is_empty() {
                _ = self.write_counts(stream, &target, false).await;
            }
        }
    }

    async fn write_counts(
        &mut self,
        stream: usize,
        target: &str,
        resets: bool,
    ) -> Result<(), Error> {
        let source = &mut self.streams[stream];
        let key = source.group.record_key(RECORD, Some(&source.tally_name)).await?;
        let counts = source.unsaved_counts.iter().map(|(place, count)| {
            let slot = place.map(|slot| slot.to_string()).unwrap_or_default();
            (format!("pages:{slot}"), count.pages, StoredId(count.last))
        });
        let header = Header { target, resets, counts: counts.collect() };
        let delivery = source.group.ask(&script_call(&SCRIPT, &[&key], &header)).await?;
        source.unsaved_counts.clear();
        Error::check("the target's page counts", delivery.replies().next()).map(drop)
    }
}

/// None if the record is of another target.
fn counts_in(record: Reply<'_>, target: &str) -> Result<Vec<(Place, PageCount)>, Error> {
    let text = |name| record.field(name).and_then(Reply::as_str);
    if text("format").is_some_and(|format| format != "1") {
        let problem = "the target's page counts were stored by a newer Verdis; upgrade this one";
        return Err(Error::invalid(problem));
    }
    let count = |(name, value): (Reply<'_>, Reply<'_>)| {
        let place = name.as_str()?.strip_prefix("pages:")?.parse().ok();
        let (pages, last) = value.as_str()?.split_once(' ')?;
        Some((place, PageCount { pages: pages.parse().ok()?, last: last.parse().ok()? }))
    };
    let is_own = text("target") == Some(target);
    Ok(record.pairs().filter(|_| is_own).filter_map(count).collect())
}

fn restored(after: StreamId, last: StreamId, key: &[u8]) -> Error {
    Error::new(
        Cause::RolledBack,
        format_args!(
            "the target has lost writes since the last run, as in a restore, so entries after {after} through {last} were acknowledged and lack their effects; to apply what it lacks, set the group back to {after} with XGROUP SETID; to go on without them, or with a new target, delete the key {} on the stream's server",
            key.escape_ascii()
        ),
    )
}
