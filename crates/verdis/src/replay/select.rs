//! Which entries of the window are wanted. No I/O.

use std::time::Duration;

use super::id::StoredId;
use super::{Entry, StreamId, Zone};
use crate::receipt::millis;

#[derive(Clone, Debug, Default)]
pub(super) struct Filter {
    pub(super) equals: Vec<(Vec<u8>, Vec<u8>)>,
    pub(super) event_time: Option<EventTime>,
}

#[derive(Clone, Debug)]
pub(super) struct EventTime {
    pub(super) field: Vec<u8>,
    pub(super) lateness: Duration,
    pub(super) zone: Zone,
}

pub(super) enum Choice {
    Wanted,
    Filtered,
    /// Its event time is missing or is no time.
    Unreadable,
}

impl Filter {
    /// Also returns how many milliseconds after its event the entry was added, if that can be told.
    #[inline]
    pub(super) fn choose(
        &self,
        entry: &Entry,
        [after, last]: [Option<StoredId>; 2],
    ) -> (Choice, Option<u64>) {
        if !self.equals.iter().all(|(name, value)| entry.get(name) == Some(value)) {
            return (Choice::Filtered, None);
        }
        let Some(EventTime { field, zone, .. }) = &self.event_time else {
            return (Choice::Wanted, None);
        };
        let Some(time) = entry.get(field).and_then(|value| zone.event_millis(value, entry.id()))
        else {
            return (Choice::Unreadable, None);
        };
        let time = u64::try_from(time).unwrap_or(0);
        let is_inside = after.is_none_or(|after| time >= after.0.next().millis())
            && last.is_none_or(|last| time <= last.0.millis());
        let choice = if is_inside { Choice::Wanted } else { Choice::Filtered };
        (choice, Some(entry.id().millis().saturating_sub(time)))
    }

    /// The id after which reading starts. The start is widened too, since a producer's clock can be
    /// ahead of the server's.
    pub(super) fn widen_start(&self, after: StreamId) -> StreamId {
        self.lateness().map_or(after, |lateness| {
            StreamId::new(after.next().millis().saturating_sub(lateness), 0).previous()
        })
    }

    pub(super) fn widen_end(&self, last: StreamId) -> StreamId {
        self.lateness().map_or(last, |lateness| {
            StreamId::new(last.millis().saturating_add(lateness), u64::MAX)
        })
    }

    fn lateness(&self) -> Option<u64> {
        self.event_time.as_ref().map(|event_time| millis(event_time.lateness))
    }

    /// The order in which conditions were given does not count.
    pub(super) fn identity(&self) -> String {
        let mut equals: Vec<_> = self.equals.iter().collect();
        equals.sort_unstable();
        equals.dedup();
        let reading = |time: &EventTime| format!("{} in {}", millis(time.lateness), time.zone);
        let reading = self.event_time.as_ref().map(reading).unwrap_or_default();
        let field = self.event_time.as_ref().map_or(&[][..], |event_time| &event_time.field);
        let pairs = equals.into_iter().flat_map(|(name, value)| [name.as_slice(), value]);
        digest([field, reading.as_bytes()].into_iter().chain(pairs))
    }
}

pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..16].to_owned()
}
