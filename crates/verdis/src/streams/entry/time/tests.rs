use proptest::prelude::*;

use super::*;

/// Tokyo, on 25 December 2026 at 12:00.
fn tokyo() -> Zone {
    Zone { now: "2026-12-25T03:00:00Z".parse().unwrap(), ..Zone::named("asia/TOKYO").unwrap() }
}

fn utc(zone: &Zone, text: &str) -> String {
    match zone.parse(text).unwrap_or_else(|error| panic!("{error}")).place {
        TimeOrId::Nanos(nanos) => Timestamp::from_nanosecond(nanos).unwrap().to_string(),
        TimeOrId::Id(id) => id.to_string(),
    }
}

#[test]
fn every_spelling_of_one_time_gives_that_time() {
    let spellings = [
        "2026-12-24T00:00:00Z",
        "2026-12-24t09:00:00+09:00",
        "2026-12-24T09:00+09:00[Asia/Tokyo]",
        "2026-12-24 09:00",
        "2026-12-24 9:00:00",
        " 2026-12-24  09:00:00.000\r\n",
        "\u{feff}2026/12/24 09:00",
        "2026.12.24 09:00",
        "2026年12月24日 09:00",
        "2026年12月24日9時00分",
        "２０２６年１２月２４日　０９：００",
        "24 Dec 2026 09:00:00.000",
        "24/Dec/2026:08:00:00 +0800",
        "[23/Dec/2026:19:00:00 -0500]",
        "Thu, 24 Dec 2026 00:00:00 GMT",
        "Thursday, 24-Dec-26 00:00:00 GMT",
        "Thu Dec 24 09:00:00 2026",
        "Thu Dec 24 00:00:00 UTC 2026",
        "December 24, 2026 9:00 AM",
        "Dec 24, 2026 at 9am",
        "Dec 24, 2026 @ 09:00:00.000",
        "2026年12月24日(木) 09:00",
        "2026年12月24日 上午9点00分",
        "2026-12-23T19:00-05:00",
        "2026-12-23 19:00:00-05:00",
        "2026-12-23 19:00 -05:00",
        "yesterday 9 a.m.",
        "yesterday midnight UTC",
        "20261224T090000",
        "2026-12-24 08:00:00 +0800 CST",
        "2026-12-24 08:00 UTC+8",
        "2026-12-24 01:00 Europe/Paris",
        "2026-12-23 24:00 UTC",
        "2026-12-24 UTC",
        "yesterday 09:00",
        "Yesterday at 9:00",
        "09:00 yesterday",
        "27h",
        "27H ago",
        "now-27h",
        "now - 1d 3h",
        "-27h",
        "1 day 3 hours ago",
        "1798070400000",
        "@1798070400",
    ];
    for text in spellings {
        assert_eq!(utc(&tokyo(), text), "2026-12-24T00:00:00Z", "{text}");
    }
}

#[test]
fn fractions_days_and_ids_are_kept() {
    for (text, expected) in [
        ("2026-12-24 09:00:00,123", "2026-12-24T00:00:00.123Z"),
        ("@1798070400.5", "2026-12-24T00:00:00.5Z"),
        ("2026-12-24", "2026-12-23T15:00:00Z"),
        ("2026/1/2 12:30 am", "2026-01-01T15:30:00Z"),
        ("09:00:00", "2026-12-25T00:00:00Z"),
        ("9pm", "2026-12-25T12:00:00Z"),
        ("yesterday noon", "2026-12-24T03:00:00Z"),
        ("2026年12月24日 下午3:00", "2026-12-24T06:00:00Z"),
        ("now+15m", "2026-12-25T03:15:00Z"),
        ("500", "1970-01-01T00:00:00.5Z"),
        ("1798070400000-7", "1798070400000-7"),
        ("2000-1", "2000-1"),
    ] {
        assert_eq!(utc(&tokyo(), text), expected, "{text}");
    }
}

#[test]
fn what_could_mean_several_times_is_refused_with_its_cause() {
    let new_york = Zone::named("America/New_York").unwrap();
    for (text, cause) in [
        ("1798070400", "epoch seconds"),
        ("1798070400.5", "epoch seconds"),
        ("1798070400000000", "microseconds"),
        ("20261224", "date without dashes"),
        ("2026-12", "month or a stream id"),
        ("12/01/2026", "ambiguous"),
        ("24.12.26 09:00", "year first"),
        ("2026-12-24 09:00 CST", "CST is ambiguous"),
        ("2026-12-24 09:00 Mars/Olympus", "unknown time zone"),
        ("2026-03-08 02:30", "skips"),
        ("2026-11-01 01:30", "repeats"),
        ("2026-02-30", "no such date"),
        ("2026-12-24 25:00", "no such time"),
        ("2026-12-24 09:60", "no such time"),
        ("2026-12-245", "no such"),
        ("yesterday 09:00-10:00", "dash here is ambiguous"),
        ("2026-12-24 09-00", "dash here is ambiguous"),
        ("2026-12-24-0900", "dash here is ambiguous"),
        ("now-1M", "M is ambiguous"),
        ("@1798102800000", "epoch seconds"),
        ("(1798102800000-0", "without ("),
        ("soon", "no time"),
        ("", "no time"),
    ] {
        let error = new_york.parse(text).expect_err(text).to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(["CST", "EST", "Nowhere", ""].iter().all(|name| Zone::named(name).is_err()));
}

#[test]
fn an_event_time_is_read_in_the_unit_that_fits_its_entry() {
    let read =
        |text: &str| tokyo().event_millis(text.as_bytes(), StreamId::new(1_798_070_460_000, 0));
    for text in
        ["1798070400", "1798070400.0", "1798070400000", "1798070400000000000", "2026-12-24 09:00"]
    {
        assert_eq!(read(text), Some(1_798_070_400_000), "{text}");
    }
    assert_eq!(["", "2026", "20261224", "2h ago", "12/01/2026"].map(read), [None; 5]);
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn no_text_panics(text in "(20[0-9]{2}|[0-9]{1,20}|[-+:/.,@ tz]|年|月|日|dec|now|ago|h|pm|\\PC){0,12}") {
        let zone = tokyo();
        prop_assert_eq!(zone.parse(&text).ok(), zone.parse(&format!(" {text}\r\n")).ok());
    }
}
