//! No text panics as a time or a zone, and a time that is shown reads back as the same instant.
#![no_main]

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use verdis::replay::{Point, Zone};

/// Daylight saving moves Lord Howe by half an hour, and has skipped midnight in São Paulo.
static ZONES: LazyLock<[Zone; 4]> = LazyLock::new(|| {
    ["UTC", "-23:59", "Australia/Lord_Howe", "America/Sao_Paulo"]
        .map(|name| Zone::named(name).unwrap())
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, rest @ ..] = data else { return };
    let zone = &ZONES[usize::from(choice % 4)];
    if let Ok(text) = str::from_utf8(rest) {
        _ = zone.parse(text);
        _ = Zone::named(text);
    }

    if let Some(bytes) = rest.first_chunk() {
        let millis = u64::from_le_bytes(*bytes) >> 16;
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
        if let Some(text) = zone.format(time) {
            assert_eq!(ZONES[0].parse(&text).unwrap(), Point::from(time), "{text}");
        }
    }
});
