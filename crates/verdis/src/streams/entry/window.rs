//! The part of a stream to replay.

use std::ops::{Bound, Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};
use std::time::{Duration, SystemTime};

use super::StreamId;
use crate::verdict::Error;

pub(crate) const NANOS_PER_MILLI: i128 = 1_000_000;

/// One end of a [`Window`]: a time or a stream id. [`Zone::parse`](crate::replay::Zone::parse) reads one
/// as people type it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Point {
    pub(crate) place: TimeOrId,
    /// The text of a relative time such as `1h`. A resumed job compares this, since the time has moved.
    pub(crate) relative: Option<String>,
    /// A small number was typed, such as `15` or `2026`. That is a mistake unless the stream's ids
    /// are not times.
    pub(crate) is_small_number: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TimeOrId {
    Id(StreamId),
    /// Since the Unix epoch.
    Nanos(i128),
}

impl Point {
    /// This long before now. A resumed job keeps the time that it meant when the job started.
    #[must_use]
    pub fn ago(duration: Duration) -> Self {
        let place = TimeOrId::Nanos(nanos(SystemTime::now()) - duration.as_nanos().cast_signed());
        Self { relative: Some(format!("{}ms ago", duration.as_millis())), ..Self::at(place) }
    }

    pub(crate) fn at(place: TimeOrId) -> Self {
        Self { place, relative: None, is_small_number: false }
    }
}

impl From<SystemTime> for Point {
    fn from(time: SystemTime) -> Self {
        Self::at(TimeOrId::Nanos(nanos(time)))
    }
}

impl From<StreamId> for Point {
    fn from(id: StreamId) -> Self {
        Self::at(TimeOrId::Id(id))
    }
}

pub(crate) fn nanos(time: SystemTime) -> i128 {
    match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => after.as_nanos().cast_signed(),
        Err(before) => -before.duration().as_nanos().cast_signed(),
    }
}

impl TimeOrId {
    /// The highest id before it.
    fn id_before(self) -> StreamId {
        match self {
            Self::Id(id) => id.previous(),
            Self::Nanos(nanos) => Self::Nanos(nanos - 1).id_through(),
        }
    }

    /// The highest id that is not after it.
    pub(crate) fn id_through(self) -> StreamId {
        match self {
            Self::Id(id) => id,
            Self::Nanos(..0) => StreamId::MIN,
            Self::Nanos(nanos) => u64::try_from(nanos / NANOS_PER_MILLI)
                .map_or(StreamId::MAX, |millis| StreamId::new(millis, u64::MAX)),
        }
    }

    fn order(self) -> (i128, u64) {
        match self {
            Self::Id(id) => (i128::from(id.millis()) * NANOS_PER_MILLI, id.sequence()),
            Self::Nanos(nanos) => (nanos, 0),
        }
    }
}

/// The part of a stream to replay. Any range of times, ids or [`Point`]s converts into one.
///
/// ```
/// use std::time::{Duration, SystemTime};
/// use verdis::replay::{Point, Window};
///
/// let end = SystemTime::now();
/// let an_hour: Window = (end - Duration::from_secs(3600)..end).into();
/// let the_last_hour = Window::all().since(Point::ago(Duration::from_secs(3600)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    start: Option<Point>,
    end: Bound<Point>,
}

impl Window {
    /// All that the stream holds when the replay starts.
    pub fn all() -> Self {
        Self { start: None, end: Bound::Unbounded }
    }

    /// Starts at this point, which is included.
    pub fn since(mut self, point: impl Into<Point>) -> Self {
        self.start = Some(point.into());
        self
    }

    /// Ends before this point.
    pub fn until(mut self, point: impl Into<Point>) -> Self {
        self.end = Bound::Excluded(point.into());
        self
    }

    /// Ends with this id, or with the whole millisecond of this time.
    pub fn through(mut self, point: impl Into<Point>) -> Self {
        self.end = Bound::Included(point.into());
        self
    }

    /// The id after which it starts, if it has a start.
    pub(crate) fn after(&self) -> Option<StreamId> {
        self.start.as_ref().map(|point| point.place.id_before())
    }

    /// Its highest id, if it has an end.
    pub(crate) fn last(&self) -> Option<StreamId> {
        match &self.end {
            Bound::Included(point) => Some(point.place.id_through()),
            Bound::Excluded(point) => Some(point.place.id_before()),
            Bound::Unbounded => None,
        }
    }

    /// `last` is the stream's last id.
    pub(crate) fn check_numbers(&self, last: Option<StreamId>) -> Result<(), Error> {
        let ends = [self.start.as_ref(), self.end_point()];
        let has_times = last.is_some_and(StreamId::is_a_time);
        if has_times && ends.into_iter().flatten().any(|point| point.is_small_number) {
            return Err(Error::invalid(
                "a bare number is epoch milliseconds, and this one lies in 1970; write a time such as 15m, 09:00 or 2026-12-24, or add -0 for the stream id",
            ));
        }
        Ok(())
    }

    fn end_point(&self) -> Option<&Point> {
        match &self.end {
            Bound::Included(point) | Bound::Excluded(point) => Some(point),
            Bound::Unbounded => None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match (&self.start, &self.end) {
            (Some(start), Bound::Included(end) | Bound::Excluded(end))
                if start.place.order() > end.place.order() && self.after() >= self.last() =>
            {
                Err(Error::invalid("the window ends before it starts; are its bounds swapped?"))
            }
            _ => Ok(()),
        }
    }

    /// Its start and end in words that stay the same while the clock moves.
    pub(crate) fn identity(&self) -> [String; 2] {
        let describe = |point: Option<&Point>, id: Option<StreamId>, sign: &str| {
            let relative = point.and_then(|point| point.relative.as_ref());
            let relative = relative.map(|text| format!("{sign}{text}"));
            relative.or(id.map(|id| id.to_string())).unwrap_or_default()
        };
        let sign = if matches!(self.end, Bound::Included(_)) { "<=" } else { "<" };
        let start = describe(self.start.as_ref(), self.after(), ">=");
        [start, describe(self.end_point(), self.last(), sign)]
    }
}

impl From<RangeFull> for Window {
    fn from(_: RangeFull) -> Self {
        Self::all()
    }
}

impl<P: Into<Point>> From<Range<P>> for Window {
    fn from(range: Range<P>) -> Self {
        Self::all().since(range.start).until(range.end)
    }
}

impl<P: Into<Point>> From<RangeInclusive<P>> for Window {
    fn from(range: RangeInclusive<P>) -> Self {
        let (start, end) = range.into_inner();
        Self::all().since(start).through(end)
    }
}

impl<P: Into<Point>> From<RangeFrom<P>> for Window {
    fn from(range: RangeFrom<P>) -> Self {
        Self::all().since(range.start)
    }
}

impl<P: Into<Point>> From<RangeTo<P>> for Window {
    fn from(range: RangeTo<P>) -> Self {
        Self::all().until(range.end)
    }
}

impl<P: Into<Point>> From<RangeToInclusive<P>> for Window {
    fn from(range: RangeToInclusive<P>) -> Self {
        Self::all().through(range.end)
    }
}
