//! Which entries are wanted. No I/O.

use std::time::Duration;

use super::id::StoredId;
use super::{Entry, SinkError, StreamId, Zone};
use crate::receipt::millis;

#[derive(Clone, Debug, Default)]
pub(crate) struct Filter {
    pub(crate) equals: Vec<(Vec<u8>, Vec<u8>)>,
    pub(crate) event_time: Option<EventTime>,
    pub(crate) optional: Vec<Vec<u8>>,
    #[cfg(feature = "jq")]
    pub(crate) expressions: Vec<super::Jq>,
}

#[derive(Clone, Debug)]
pub(crate) struct EventTime {
    pub(crate) field: Vec<u8>,
    pub(crate) lateness: Duration,
    pub(crate) zone: Zone,
}

pub(crate) enum Choice {
    Wanted,
    Filtered,
    /// Its event time is missing or is no time.
    Unreadable,
    /// No condition leaves it out, and one cannot be judged on it.
    Failed,
}

impl Filter {
    /// Also returns how many milliseconds after its event the entry was added, if that can be told.
    #[inline]
    pub(crate) fn choose(
        &self,
        entry: &Entry,
        [after, last]: [Option<StoredId>; 2],
    ) -> (Choice, Option<u64>) {
        let choice = match self.meets_conditions(entry) {
            Ok(false) => return (Choice::Filtered, None),
            Ok(true) => Choice::Wanted,
            Err(_) => Choice::Failed,
        };
        let Some(EventTime { field, zone, .. }) = &self.event_time else { return (choice, None) };
        let time = match entry.lookup(field) {
            Ok(value) => value.and_then(|value| zone.event_millis(&value, entry.id())),
            Err(_) => return (Choice::Failed, None),
        };
        let Some(time) = time else { return (Choice::Unreadable, None) };
        let time = u64::try_from(time).unwrap_or(0);
        let is_inside = after.is_none_or(|after| time >= after.0.next().millis())
            && last.is_none_or(|last| time <= last.0.millis());
        let choice = if is_inside { choice } else { Choice::Filtered };
        (choice, Some(entry.id().millis().saturating_sub(time)))
    }

    /// One condition that does not hold decides, whatever the order and even if another fails.
    #[inline]
    pub(crate) fn meets_conditions(&self, entry: &Entry) -> Result<bool, SinkError> {
        let verdicts = (self.equals.iter())
            .map(|(name, value)| Ok(entry.lookup(name)?.is_some_and(|found| *found == **value)));
        #[cfg(feature = "jq")]
        let verdicts = verdicts.chain(self.expressions.iter().map(|filter| filter.wants(entry)));
        let mut all = Ok(true);
        for verdict in verdicts {
            match verdict {
                Ok(false) => return Ok(false),
                verdict => all = all.and(verdict),
            }
        }
        all
    }

    /// The id after which reading starts. The start is widened too, since a producer's clock can be
    /// ahead of the server's.
    pub(crate) fn widen_start(&self, after: StreamId) -> StreamId {
        self.lateness().map_or(after, |lateness| {
            StreamId::new(after.next().millis().saturating_sub(lateness), 0).previous()
        })
    }

    pub(crate) fn widen_end(&self, last: StreamId) -> StreamId {
        self.lateness().map_or(last, |lateness| {
            StreamId::new(last.millis().saturating_add(lateness), u64::MAX)
        })
    }

    fn lateness(&self) -> Option<u64> {
        self.event_time.as_ref().map(|event_time| millis(event_time.lateness))
    }

    /// The order in which conditions were given does not count.
    pub(crate) fn identity(&self) -> String {
        let mut equals: Vec<_> = self.equals.iter().collect();
        equals.sort_unstable();
        equals.dedup();
        let reading = |time: &EventTime| format!("{} in {}", millis(time.lateness), time.zone);
        let reading = self.event_time.as_ref().map(reading).unwrap_or_default();
        let field = self.event_time.as_ref().map_or(&[][..], |event_time| &event_time.field);
        let pairs = equals.into_iter().flat_map(|(name, value)| [name.as_slice(), value]);
        let identity = digest([field, reading.as_bytes()].into_iter().chain(pairs));
        #[cfg(feature = "jq")]
        if !self.expressions.is_empty() {
            let texts = self.expressions.iter().map(|filter| filter.text().as_bytes());
            return identity + &digest(std::collections::BTreeSet::from_iter(texts));
        }
        identity
    }

    /// A digest of the conditions and expressions. Empty if there are none.
    pub(crate) fn identity_if_any(&self) -> String {
        let identity = self.identity();
        if identity == Filter::default().identity() { String::new() } else { identity }
    }

    pub(crate) fn leaves_out(&self, entry: &Entry) -> bool {
        matches!(self.meets_conditions(entry), Ok(false))
    }

    /// The fields and paths that the conditions and expressions name, without the optional ones.
    pub(crate) fn fields(&self) -> Vec<Vec<u8>> {
        let names = self.equals.iter().map(|(name, _)| name.clone());
        #[cfg(feature = "jq")]
        let names =
            names.chain(self.expressions.iter().flat_map(super::Jq::names).map(String::into_bytes));
        names.filter(|name| !self.optional.contains(name)).collect()
    }
}

/// The entry `1000-1` of the stream `s`.
#[cfg(all(test, feature = "jq"))]
pub(crate) fn sample_entry(fields: &[(&str, &str)]) -> Entry {
    let mut wire = b"*2\r\n$6\r\n1000-1\r\n".to_vec();
    crate::resp::encode(&mut wire, Vec::from_iter(fields.iter().flat_map(|pair| [pair.0, pair.1])));
    let naming = super::naming::Naming::only(&super::naming::KeyRule::default(), b"s");
    Entry::index(wire.into(), 0, 1, &naming).unwrap().remove(0)
}

pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..16].to_owned()
}
