//! A target's record of which entries of a group are finished. No I/O. See `docs/internals/formats.md`.
//!
//! A tally only grows, so a consumer that wakes after any stall finds its entries there. It stays
//! small because pages that follow each other join into one span, and because a hole between two spans
//! is filled once the group has nothing pending there.

mod group_page;
mod spans;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, EntryDigest, SinkError, StreamId};
use crate::verdict::{Cause, Error};

pub(crate) use self::group_page::{
    GroupPage, OrderKey, Overlap, PageOrder, PageReport, WrittenTally, samples,
};
pub(crate) use self::spans::Span;
pub use self::spans::Spans;

const VERSION: u32 = 1;

/// Which of a stream's tallies: a Cluster has one per slot that is written. `None` is the sink's own.
pub type Place = Option<u16>;

/// The server whose streams a run reads.
#[derive(Clone, Copy)]
pub struct SourceServer<'a>(pub(crate) &'a Arc<Context>);

brief_debug!(SourceServer<'a>);

/// What a consumer asks of a sink that keeps tallies, beside delivering pages.
#[async_trait]
pub trait Tallies: Send {
    /// Comes in place of [`Sink::open`](super::Sink::open): before the first page, and again after an
    /// outage. The group's keys of events are kept under the name `job`.
    async fn open_group(&mut self, job: &str) -> Result<(), SinkError>;

    /// Where the entry's effects would be counted.
    async fn place_of(&mut self, entry: &Entry) -> Result<Place, SinkError> {
        _ = entry;
        Ok(None)
    }

    /// The streams that it appends to, if they are on the server which the run reads.
    fn copies_to(&self, source: SourceServer<'_>) -> Vec<Vec<u8>> {
        _ = source;
        Vec::new()
    }

    /// Reads a tally.
    async fn read(&mut self, name: &str, place: Place) -> Result<Tally, SinkError> {
        self.fill(name, place, &Spans::default()).await
    }

    /// Adds `spans` to a tally without any effect, and returns the tally. With none, it only reads.
    async fn fill(&mut self, name: &str, place: Place, spans: &Spans) -> Result<Tally, SinkError>;
}

/// The entries of one stream and group that must not apply again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    v: u32,
    pub(crate) pages: u64,
    pub(crate) done: Spans,
    /// The first and last entry of some pages, under the [rank](rank_of) of the page's number.
    /// Streams have no identity, so these tell one from another of the same name.
    pub(crate) samples: BTreeMap<u32, Vec<EntryDigest>>,
    /// Entries that applied in part and have not been reported yet, each with what the target said.
    #[serde(skip)]
    pub(crate) partial: Vec<(StreamId, String)>,
}

impl Default for Tally {
    fn default() -> Self {
        let (done, samples, partial) = Default::default();
        Self { v: VERSION, pages: 0, done, samples, partial }
    }
}

impl Tally {
    /// Reads what `to_string` gave, or makes an empty tally.
    ///
    /// # Errors
    /// If it is damaged, or of a newer format.
    pub fn parse(stored: Option<&str>) -> Result<Self, Error> {
        let Some(text) = stored.filter(|text| !text.is_empty()) else { return Ok(Self::default()) };
        serde_json::from_str(text)
            .ok()
            .filter(|tally: &Self| tally.v == VERSION)
            .ok_or_else(unreadable)
    }

    /// Adds ids that need no effect.
    #[must_use]
    pub fn filled(mut self, spans: &Spans) -> Self {
        self.done.add(spans);
        self
    }

    pub(crate) fn with_page(mut self, spans: &Spans, samples: Vec<EntryDigest>) -> Self {
        self.pages = self.pages.saturating_add(1);
        self.samples.insert(rank_of(self.pages), samples);
        self.filled(spans)
    }

    pub(crate) fn sample_ids(&self) -> Vec<StreamId> {
        self.samples.values().flatten().map(|sample| sample.id).collect()
    }

    /// Compares the samples with the stream. `found` are the entries that it has at their ids now, and
    /// any that is missing up to `removed_through` may have been trimmed or deleted.
    pub(crate) fn compare(&self, found: &[EntryDigest], removed_through: StreamId) -> SampleChecks {
        let mut checks: Vec<_> = (self.samples.values().flatten())
            .filter_map(|sample| match found.iter().find(|now| now.id == sample.id) {
                None if sample.id <= removed_through => None,
                now => Some((sample.id, now == Some(sample))),
            })
            .collect();
        checks.sort_unstable();
        SampleChecks(checks)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

/// Each rank is overwritten half as often as the one below, so a few samples cover all ages. The first
/// page's is kept for good. `group.lua` of the Redis sink counts the same way.
fn rank_of(page: u64) -> u32 {
    page.saturating_sub(1).trailing_zeros()
}

pub(crate) fn unreadable() -> Error {
    let message = "the group's tally on the target is damaged or of a newer format; restore it, or upgrade Verdis";
    Error::new(Cause::Unsupported, message)
}

pub(crate) fn rolled_back() -> Error {
    Error::new(
        Cause::RolledBack,
        "the target has lost writes that it confirmed, as in a failover, a restore or an eviction, so entries that were acknowledged shortly before may lack their effects",
    )
}

/// For each sample that can still be checked, in order: whether the stream holds that very entry.
pub(crate) struct SampleChecks(Vec<(StreamId, bool)>);

impl SampleChecks {
    pub(crate) fn is_another_stream(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|check| !check.1)
    }

    /// Whether the stream has lost or changed the next sample from `id` on. In a failover, the new
    /// master can give an entry an id that lies in a span from the old one.
    pub(crate) fn doubts(&self, id: StreamId) -> bool {
        self.0.iter().find(|check| check.0 >= id).is_some_and(|check| !check.1)
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn sample(millis: u64, digest: &str) -> EntryDigest {
        EntryDigest { id: StreamId::new(millis, 0), digest: digest.to_owned() }
    }

    fn after_pages(count: u64) -> Tally {
        (1..=count).fold(Tally::default(), |tally, page| {
            let span = Span { after: StreamId::new(page - 1, 0), through: StreamId::new(page, 0) };
            tally.with_page(&Spans::from(vec![span]), vec![sample(page, "a")])
        })
    }

    #[test]
    fn a_tally_of_many_pages_is_small_and_keeps_its_first_and_last_sample() {
        let tally = after_pages(10_000);
        assert_eq!((tally.done.len(), tally.samples.len()), (1, 15));
        assert!(
            [1, 10_000].iter().all(|&page| tally.sample_ids().contains(&StreamId::new(page, 0)))
        );
    }

    #[test]
    fn format_one_opens_and_a_newer_one_is_refused() {
        let stored = r#"{"v":1,"pages":1,"done":[{"after":"0-0","through":"1-0"}],"samples":{"64":[{"id":"1-0","digest":"a"}]}}"#;
        assert_eq!(Tally::parse(Some(stored)).unwrap(), after_pages(1));
        let newer = Tally::parse(Some(&stored.replace("\"v\":1", "\"v\":2")));
        assert_eq!(newer.unwrap_err().cause(), Cause::Unsupported);
    }

    #[test]
    fn samples_tell_a_trim_from_a_lost_tail_and_from_another_stream() {
        let (tally, id) = (after_pages(3), |millis| StreamId::new(millis, 0));
        let trimmed = tally.compare(&[], id(3));
        assert!(!trimmed.is_another_stream() && !trimmed.doubts(id(2)));
        let lost_tail = tally.compare(&[sample(1, "a"), sample(2, "a")], id(0));
        assert!(!lost_tail.is_another_stream() && !lost_tail.doubts(id(2)));
        assert!(lost_tail.doubts(StreamId::new(2, 1)));
        assert!(tally.compare(&[sample(1, "b")], id(0)).is_another_stream());
    }
}
