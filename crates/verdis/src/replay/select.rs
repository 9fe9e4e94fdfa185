//! Which entries of the window are wanted. No I/O.

use std::time::Duration;

use super::id::StoredId;
use super::{Entry, Replay, SinkError, StreamId, Zone};
use crate::receipt::millis;

#[derive(Clone, Debug, Default)]
pub(super) struct Filter {
    pub(super) equals: Vec<(Vec<u8>, Vec<u8>)>,
    pub(super) event_time: Option<EventTime>,
    optional: Vec<Vec<u8>>,
    #[cfg(feature = "jq")]
    expressions: Vec<super::Jq>,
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
    /// No condition leaves it out, and one cannot be judged on it.
    Failed,
}

impl Filter {
    /// Also returns how many milliseconds after its event the entry was added, if that can be told.
    #[inline]
    pub(super) fn choose(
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
    fn meets_conditions(&self, entry: &Entry) -> Result<bool, SinkError> {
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
        let identity = digest([field, reading.as_bytes()].into_iter().chain(pairs));
        #[cfg(feature = "jq")]
        if !self.expressions.is_empty() {
            let texts = self.expressions.iter().map(|filter| filter.text().as_bytes());
            return identity + &digest(std::collections::BTreeSet::from_iter(texts));
        }
        identity
    }
}

impl Replay {
    /// Says that it is no mistake if no entry has this field or path, which a filter names. It is then
    /// not among the [absent fields](super::Summary::absent_fields). SQL sinks have their own `optional`.
    pub fn optional(mut self, field: impl AsRef<[u8]>) -> Self {
        self.filter.optional.push(field.as_ref().to_vec());
        self
    }

    /// A digest of the conditions and expressions. Empty if there are none.
    pub(crate) fn filter_identity(&self) -> String {
        let identity = self.filter.identity();
        if identity == Filter::default().identity() { String::new() } else { identity }
    }

    pub(crate) fn leaves_out(&self, entry: &Entry) -> bool {
        matches!(self.filter.meets_conditions(entry), Ok(false))
    }

    /// The fields and paths that the conditions and expressions name, without the optional ones.
    pub(crate) fn filter_fields(&self) -> Vec<Vec<u8>> {
        let names = self.filter.equals.iter().map(|(name, _)| name.clone());
        #[cfg(feature = "jq")]
        let names = names.chain(
            self.filter.expressions.iter().flat_map(super::Jq::names).map(String::into_bytes),
        );
        names.filter(|name| !self.filter.optional.contains(name)).collect()
    }

    /// Takes only entries for which this jq expression holds. Several must all hold.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// let large = r#".payload.type == "refund" and .payload.cents > 10000"#.parse()?;
    /// let counted = client.replay("verdis-demo:orders", ..).filter_jq(large).dry_run().await?;
    /// println!("{} large refunds", counted.delivered());
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "jq")]
    pub fn filter_jq(mut self, expression: super::Jq) -> Self {
        self.filter.expressions.push(expression);
        self
    }

    /// Fails if a wanted entry lacks a key field, or has no valid JSON where one of these settings needs it.
    #[inline]
    pub(super) fn check_fields(&self, entry: &Entry) -> Result<(), SinkError> {
        for field in &self.rule.fields {
            // An empty value counts as missing, or all entries with one would be taken for the same event.
            if entry.lookup(field)?.is_none_or(|value| value.is_empty()) {
                let field = field.escape_ascii();
                return Err(SinkError::new(format_args!("it lacks the key field {field}")));
            }
        }
        self.order_by.iter().try_for_each(|field| entry.lookup(field).map(drop))
    }

    /// Why an entry cannot go to the sink, after [`Choice::Failed`] or a failure of `check_fields`.
    pub(super) fn defect(&self, entry: &Entry) -> SinkError {
        let check = || {
            self.filter.meets_conditions(entry)?;
            self.filter
                .event_time
                .iter()
                .try_for_each(|time| entry.lookup(&time.field).map(drop))?;
            self.check_fields(entry)
        };
        check().err().unwrap_or_else(|| SinkError::new("it cannot be read"))
    }

    /// The fields and paths by which entries are chosen, told apart and kept in order.
    fn named_fields(&self) -> Vec<Vec<u8>> {
        let names = (self.filter.event_time.iter().map(|time| &time.field))
            .chain(&self.rule.fields)
            .chain(&self.order_by)
            .filter(|name| !self.filter.optional.contains(name))
            .cloned()
            .chain(self.filter_fields());
        std::collections::BTreeSet::from_iter(names).into_iter().collect()
    }
}

/// The fields that the replay's settings name, and that no entry has had so far.
#[derive(Clone, Debug, Default)]
pub(super) struct AbsentFields(Option<Vec<Vec<u8>>>);

impl AbsentFields {
    #[inline]
    pub(super) fn take_in(&mut self, entry: &Entry, replay: &Replay) {
        let names = self.0.get_or_insert_with(|| replay.named_fields());
        names.retain(|name| !matches!(entry.lookup(name), Ok(Some(_))));
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().flatten().map(Vec::as_slice)
    }
}

/// The entry `1000-1` of the stream `s`.
#[cfg(all(test, feature = "jq"))]
pub(super) fn sample_entry(fields: &[(&str, &str)]) -> Entry {
    let mut wire = b"*2\r\n$6\r\n1000-1\r\n".to_vec();
    crate::resp::encode(&mut wire, Vec::from_iter(fields.iter().flat_map(|pair| [pair.0, pair.1])));
    let naming = super::naming::Naming::only(&super::naming::KeyRule::default(), b"s");
    Entry::index(wire.into(), 0, 1, &naming).unwrap().remove(0)
}

pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..16].to_owned()
}
