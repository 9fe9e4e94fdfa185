//! Dates with a clock time and a zone. All text here has been normalized.

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

use super::FORMS;

const DATES: &[&str] = &[
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y年%m月%d日",
    "%Y년 %m월 %d일",
    "%d/%b/%Y",
    "%d-%b-%Y",
    "%d %B %Y",
    "%d %b %Y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%B %d %Y",
    "%b %d %Y",
    "%Y%m%dt",
    "%d-%b-%y",
];
const CLOCKS: &[&str] = &[
    "%H:%M:%S%.f",
    "%H:%M",
    "%H時%M分%S秒",
    "%H时%M分%S秒",
    "%H時%M分",
    "%H时%M分",
    "%H点%M分",
    "%H時",
    "%H时",
    "%H点",
    "%H%M%S%.f",
    "%H",
];

const CLOCK_WORDS: [(&str, &str); 4] =
    [("noon", "12:00"), ("midnight", "00:00"), ("a.m.", "am"), ("p.m.", "pm")];
const HALVES_OF_DAY: [(&str, &str); 4] =
    [("上午", "am"), ("午前", "am"), ("下午", "pm"), ("午後", "pm")];
const NOT_AN_OFFSET: &str = "a dash here is ambiguous; give each end of a range its own flag, write a clock time as 09:00, and put a space before an offset";

pub(super) fn parse(text: &str, default: &TimeZone) -> Result<Timestamp, String> {
    let text = without_weekday(text);
    // As `date` prints it: Dec 24 09:00:00 UTC 2026.
    let reordered = match text.split(' ').collect::<Vec<_>>()[..] {
        [month, day, ref clock @ .., year]
            if clock.first().is_some_and(|clock| clock.contains(':')) && day.len() <= 2 =>
        {
            Some(format!("{day} {month} {year} {}", clock.join(" ")))
        }
        _ => None,
    };
    let text = reordered.as_deref().unwrap_or(text);
    let mut numbers =
        text.split(['/', '.', '-', ' ']).map(|part| part.parse::<u16>().map(|_| part.len()));
    if let [Some(Ok(1 | 2)), Some(Ok(1 | 2)), Some(Ok(_))] = std::array::from_fn(|_| numbers.next())
    {
        return Err(
            "day and month are ambiguous in this order; put the year first, as in 2026-12-24"
                .to_owned(),
        );
    }
    let dates = DATES.iter().filter_map(|format| prefix(format, text));
    let (fields, clock) = dates
        .into_iter()
        .find(|(fields, _)| fields.year() >= Some(1000))
        .ok_or_else(|| format!("it is no time that Verdis knows; {FORMS}"))?;
    let runs_on = starts_with_digit(clock)
        && text[..text.len() - clock.len()].ends_with(|last: char| last.is_ascii_digit());
    on_day(
        fields.to_date().ok().filter(|_| !runs_on).ok_or("there is no such date")?,
        clock,
        default,
    )
}

/// `rest` holds a clock time, a zone, both or neither.
pub(super) fn on_day(day: Date, rest: &str, default: &TimeZone) -> Result<Timestamp, String> {
    if rest.starts_with('-') {
        return Err(NOT_AN_OFFSET.to_owned());
    }
    let spelt = plain_clock(rest);
    let rest = spelt.strip_prefix('t').filter(|rest| starts_with_digit(rest)).unwrap_or(&spelt);
    let too_far = |_| "it lies too far away".to_owned();
    if !starts_with_digit(rest) {
        let zone = if rest.is_empty() { default.clone() } else { zone(rest)? };
        // A day starts at its first instant, even where midnight is skipped.
        return zone.to_ambiguous_timestamp(day.into()).compatible().map_err(too_far);
    }
    let (day, clock, rest) = match rest.strip_prefix("24:00") {
        Some(rest) => (
            day.tomorrow().map_err(too_far)?,
            Time::midnight(),
            rest.strip_prefix(":00").unwrap_or(rest),
        ),
        None => clock(rest)
            .map(|(clock, rest)| (day, clock, rest))
            .ok_or("there is no such time of day")?,
    };
    // Without its seconds or a T, 09:00-10:00 is more often a range than a time with an offset.
    let written = &spelt[..spelt.len() - rest.len()];
    if rest.starts_with('-')
        && !written.starts_with('t')
        && written.matches(char::is_numeric).count() < 5
    {
        return Err(NOT_AN_OFFSET.to_owned());
    }
    let zone = if rest.is_empty() { default.clone() } else { zone(rest.trim())? };
    let time = zone.to_ambiguous_timestamp(day.to_datetime(clock));
    let name = zone.iana_name().unwrap_or("this zone");
    match time.offset() {
        AmbiguousOffset::Unambiguous { .. } => time.unambiguous().map_err(too_far),
        AmbiguousOffset::Gap { before, after } => Err(format!(
            "daylight saving skips this time in {name}; choose another, or add the offset {before} or {after}"
        )),
        AmbiguousOffset::Fold { before, after } => Err(format!(
            "this time is ambiguous, since daylight saving repeats it in {name}; add the offset {before} for the first or {after} for the second"
        )),
    }
}

/// Without what stands between a date and its clock time, and with words as digits.
fn plain_clock(text: &str) -> String {
    let text = text.trim_matches([' ', ',', ':', '_', '@']).trim_start_matches("at ");
    let weekdays = ['月', '火', '水', '木', '金', '土', '日'];
    let text = text.trim_start_matches(weekdays).trim_start_matches("曜日").trim_start();
    let half = HALVES_OF_DAY.iter().find_map(|(word, half)| Some((text.strip_prefix(word)?, half)));
    let text =
        half.map_or_else(|| text.to_owned(), |(clock, half)| format!("{} {half}", clock.trim()));
    CLOCK_WORDS.iter().fold(text, |text, (word, plain)| text.replace(word, plain)).replace(',', ".")
}

fn clock(text: &str) -> Option<(Time, &str)> {
    let (fields, rest) = CLOCKS.iter().find_map(|format| prefix(format, text))?;
    let (hour, rest) = match (fields.hour()?, rest.trim_start().split_at_checked(2)) {
        (hour @ 1..=12, Some(("am", rest))) => (hour % 12, rest),
        (hour @ 1..=12, Some(("pm", rest))) => (hour % 12 + 12, rest),
        (hour, _) => (hour, rest),
    };
    let (minute, second) = (fields.minute().unwrap_or(0), fields.second().unwrap_or(0));
    let time = Time::new(hour, minute, second, fields.subsec_nanosecond().unwrap_or(0)).ok()?;
    (!starts_with_digit(rest.trim_start_matches([':', '.', ' ']))).then_some((time, rest))
}

/// `z`, `utc`, `+09:00`, `gmt+9` or `asia/tokyo`. Behind an offset, a name adds nothing.
pub(super) fn zone(text: &str) -> Result<TimeZone, String> {
    let word = text.split(' ').next().unwrap_or_default();
    let offset = ["utc", "gmt", "ut", "z"].iter().find_map(|name| word.strip_prefix(name));
    match offset.unwrap_or(word) {
        "" if word == text && !word.is_empty() => Ok(TimeZone::UTC),
        offset if offset.starts_with(['+', '-']) => fixed(offset)
            .map(TimeZone::fixed)
            .ok_or_else(|| "write the offset as +09:00 or -0500".to_owned()),
        _ if (3..=5).contains(&text.len()) && text.ends_with('t') && text != "egypt" => {
            Err(format!(
                "the zone abbreviation {} is ambiguous; name a zone such as America/Chicago or Asia/Shanghai, or an offset such as +08:00",
                text.to_uppercase()
            ))
        }
        _ => TimeZone::get(text).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
            "unknown time zone; name one such as Europe/Paris, or an offset such as +01:00"
                .to_owned()
        }),
    }
}

fn fixed(offset: &str) -> Option<Offset> {
    let (sign, digits) = offset.split_at_checked(1)?;
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() > 2 => digits.split_at_checked(digits.len() - 2)?,
        None => (digits, "0"),
    };
    let part =
        |text: &str, limit| text.parse::<u8>().ok().filter(|&part| part < limit).map(i32::from);
    let seconds = part(hours, 24)? * 3600 + part(minutes, 60)? * 60;
    Offset::from_seconds(if sign == "-" { -seconds } else { seconds }).ok()
}

fn without_weekday(text: &str) -> &str {
    let rest = ["%A", "%a"].iter().find_map(|format| prefix(format, text));
    rest.map_or(text, |(_, rest)| rest.trim_start_matches([',', ' ']))
}

fn prefix<'a>(format: &str, text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (fields, len) = BrokenDownTime::parse_prefix(format, text).ok()?;
    Some((fields, text.get(len..)?))
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|character: char| character.is_ascii_digit())
}
