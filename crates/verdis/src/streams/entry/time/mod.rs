//! Times as people type them and as logs write them.

mod calendar;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::SystemTime;

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

use super::window::{NANOS_PER_MILLI, TimeOrId};
use super::{Point, StreamId};
use crate::verdict::Error;

const MAX_TEXT_BYTES: usize = 200;
const FORMS: &str = "write it as 2026-12-24 09:00, 2026-12-24T09:00:00Z, yesterday 09:00, 2h ago, epoch milliseconds, @seconds or a stream id";

/// A time zone, for reading times that carry none and for showing times.
///
/// ```
/// use verdis::replay::Zone;
///
/// let zone = Zone::named("+09:00")?;
/// assert_eq!(zone.parse("2026-12-24 09:00")?, zone.parse("2026-12-24T00:00:00Z")?);
/// assert!(zone.parse("12/01/2026").is_err());
/// # Ok::<(), verdis::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Zone {
    zone: TimeZone,
    /// Read once, so that both ends of a window share it.
    now: Timestamp,
}

impl Zone {
    /// UTC.
    #[must_use]
    pub fn utc() -> Self {
        Self::of(TimeZone::UTC)
    }

    /// The system's zone, or UTC where none is set.
    ///
    /// # Errors
    /// If the variable `TZ` names no known zone.
    pub fn system() -> Result<Self, Error> {
        match TimeZone::try_system() {
            Ok(zone) => Ok(Self::of(zone)),
            Err(_) if std::env::var_os("TZ").is_none() => Ok(Self::utc()),
            Err(_) => Err(Error::invalid("the variable TZ names an unknown time zone")),
        }
    }

    /// An IANA zone such as `Asia/Tokyo`, an offset such as `+09:00`, `UTC` or `local`.
    ///
    /// # Errors
    /// If it is unknown, or an abbreviation such as `CST`, which several zones share.
    pub fn named(name: &str) -> Result<Self, Error> {
        match normalize(name).as_str() {
            "local" => Self::system(),
            text => calendar::zone(text).map(Self::of).map_err(|why| refusal(name, &why)),
        }
    }

    fn of(zone: TimeZone) -> Self {
        Self { zone, now: Timestamp::now() }
    }

    /// Reads a time or a stream id. `now`, `2h ago` and `yesterday` count from when this `Zone` was
    /// made. `docs/streams.md` lists the forms.
    ///
    /// # Errors
    /// If the text is no time or could mean several: a number that looks like seconds,
    /// `12/01/2026`, `CST`, or a time that daylight saving skips or repeats.
    pub fn parse(&self, text: &str) -> Result<Point, Error> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::invalid("a time may have 200 bytes"));
        }
        check_signs(text.trim())
            .and_then(|()| self.point(&normalize(text)))
            .map_err(|why| refusal(text, &why))
    }

    /// `2026-12-24 09:00:00.000+09:00`, or `None` past the year 9999.
    #[must_use]
    pub fn format(&self, time: SystemTime) -> Option<String> {
        let time = Timestamp::try_from(time).ok()?.to_zoned_datetime(self.zone.clone());
        Some(time.strftime("%Y-%m-%d %H:%M:%S%.3f%:z").to_string())
    }

    fn point(&self, text: &str) -> Result<Point, String> {
        if let Some(place) = numeric(text)? {
            let is_small_number =
                text.parse().is_ok_and(|number: u64| (2..100_000_000).contains(&number));
            return Ok(Point { is_small_number, ..Point::at(place) });
        }
        let relative = |time: Timestamp, words: String| Point {
            relative: Some(words),
            ..Point::at(TimeOrId::Nanos(time.as_nanosecond()))
        };
        let now = self.now.to_zoned_datetime(self.zone.clone());
        if let Some(span) = offset_from_now(text) {
            let time = now.checked_add(span).map_err(|_| "it lies too far away".to_owned())?;
            return Ok(relative(time.timestamp(), format!("now {span}")));
        }
        if let Some((day, clock)) = named_day(text, now.date()) {
            let time = calendar::on_day(day, clock, &self.zone)?;
            return Ok(relative(time, format!("{text} in {self}")));
        }
        Ok(Point::at(TimeOrId::Nanos(calendar::parse(text, &self.zone)?.as_nanosecond())))
    }

    /// A field's value in epoch milliseconds. A bare number is read in the unit, from seconds to
    /// nanoseconds, that puts it nearest to the entry's own time.
    pub(crate) fn event_millis(&self, value: &[u8], id: StreamId) -> Option<i64> {
        let text = str::from_utf8(value).ok().filter(|text| text.len() <= MAX_TEXT_BYTES)?.trim();
        if let Some(billionths) = decimal(text.strip_prefix('@').unwrap_or(text)) {
            let own = i128::from(id.millis());
            let units = [1_000_000_000, 1_000_000, 1_000_000_000_000, 1_000_000_000_000_000];
            let readings = units.into_iter().map(|unit| billionths / unit);
            let nearest = readings.min_by_key(|millis| millis.abs_diff(own))?;
            // Nearer to 1970 than to the entry: a counter or a year, and no time.
            let is_time = nearest.abs_diff(own) <= (own / 2).max(86_400_000).cast_unsigned();
            return i64::try_from(nearest).ok().filter(|_| is_time);
        }
        let time = text.parse().or_else(|_| calendar::parse(&normalize(text), &self.zone));
        time.ok().map(Timestamp::as_millisecond)
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.zone.iana_name() {
            Some(name) => f.write_str(name),
            None => write!(f, "UTC{}", self.zone.to_offset(self.now)),
        }
    }
}

fn refusal(text: &str, why: &str) -> Error {
    Error::invalid(format_args!("{:?}: {why}", text.trim()))
}

/// Refuses what would change its meaning in [`normalize`].
fn check_signs(text: &str) -> Result<(), String> {
    let is_month = |unit: &str| unit == "M";
    if offset_from_now(&normalize(text)).is_some()
        && text.split(|sign: char| !sign.is_alphabetic()).any(is_month)
    {
        return Err("M is ambiguous; write min for minutes or mo for months".to_owned());
    }
    if text
        .strip_prefix('(')
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-'))
    {
        return Err(
            "a window's start is always included and `until` is not; write the id without ("
                .to_owned(),
        );
    }
    Ok(())
}

/// Lower case, ASCII for the signs that keyboards and word processors swap in, and single spaces.
fn normalize(text: &str) -> String {
    let plain = |character: char| match character {
        '！'..='～' => char::from_u32(u32::from(character) - 0xfee0).unwrap_or(character),
        '‐'..='—' | '−' => '-',
        '\u{feff}' | '\u{200b}'..='\u{200f}' | '"' | '\'' | '[' | ']' | '(' | ')' => ' ',
        other => other.to_ascii_lowercase(),
    };
    text.chars().map(plain).collect::<String>().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A number with up to nine decimals, in billionths.
fn decimal(text: &str) -> Option<i128> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(whole) || !is_digits(fraction) || whole.len() > 20 {
        return None;
    }
    let digits = fraction.bytes().chain(std::iter::repeat(b'0')).take(9);
    Some(digits.fold(whole.parse().ok()?, |value, digit| value * 10 + i128::from(digit - b'0')))
}

/// A stream id, `@seconds` or epoch milliseconds.
fn numeric(text: &str) -> Result<Option<TimeOrId>, String> {
    if let Some(id) = StreamId::parse(text.as_bytes()) {
        let is_month = text.len() == 7 && (1970..2200).contains(&id.millis());
        if is_month && (1..=12).contains(&id.sequence()) {
            return Err(format!(
                "it is a month or a stream id; write {text}-01, or 0{text} for the id"
            ));
        }
        return Ok(Some(TimeOrId::Id(id)));
    }
    if let Some(seconds) = text.strip_prefix('@') {
        let nanos = decimal(seconds).filter(|nanos| nanos / 1_000_000_000 < 100_000_000_000);
        return Ok(Some(TimeOrId::Nanos(
            nanos.ok_or("@ takes epoch seconds; for milliseconds, leave it out")?,
        )));
    }
    let Some(billionths) = decimal(text) else { return Ok(None) };
    let padded = format!("{text:0<14}");
    let is_date = matches!(text.len(), 8 | 12 | 14)
        && DateTime::strptime("%Y%m%d%H%M%S", &padded)
            .is_ok_and(|time| (1970..2200).contains(&time.year()));
    let (whole, as_id) = (billionths / 1_000_000_000, "for the stream id, add -0");
    match whole {
        _ if is_date => {
            Err(format!("it looks like a date without dashes; write 2026-12-24 09:00, or {as_id}"))
        }
        100_000_000..100_000_000_000 => Err(format!(
            "it looks like epoch seconds, and a bare number is milliseconds; write @{text}, or {as_id}"
        )),
        100_000_000_000_000.. => Err(format!(
            "it looks like microseconds or nanoseconds, and a bare number is milliseconds; shorten it, or {as_id}"
        )),
        ..100_000_000 if text.contains('.') => Err(format!("it is no time; {FORMS}")),
        _ => Ok(Some(TimeOrId::Nanos(billionths / (1_000_000_000 / NANOS_PER_MILLI)))),
    }
}

/// `now`, `now-1h`, `now+1h`, `15m`, `-15m` or `2 hours ago`.
fn offset_from_now(text: &str) -> Option<Span> {
    let (is_ahead, length) = match text.strip_prefix("now").map(str::trim_start) {
        Some("") => return Some(Span::new()),
        Some(rest) => (rest.starts_with('+'), rest.strip_prefix(['+', '-'])?),
        None => (text.starts_with('+'), text.trim_start_matches(['+', '-'])),
    };
    // jiff also reads 09:00:00 as a length.
    let span: Span = Some(length.trim()).filter(|text| !text.contains(':'))?.parse().ok()?;
    Some(if is_ahead { span.abs() } else { -span.abs() })
}

/// The day that `yesterday`, `today` or `tomorrow` means, and what follows. A bare clock time is today's.
fn named_day(text: &str, today: Date) -> Option<(Date, &str)> {
    let days = [
        ("yesterday", today.yesterday().ok()?),
        ("today", today),
        ("tomorrow", today.tomorrow().ok()?),
    ];
    let named = days.into_iter().find_map(|(word, day)| {
        Some((day, text.strip_prefix(word).or_else(|| text.strip_suffix(word))?))
    });
    let is_hour = text.len() <= 5 && (text.ends_with("am") || text.ends_with("pm"));
    named.or_else(|| (is_hour || matches!(text.find(':'), Some(1 | 2))).then_some((today, text)))
}
