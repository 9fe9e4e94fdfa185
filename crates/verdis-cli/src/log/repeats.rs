//! Leaves out a warning that keeps coming, and counts it. No I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Record;

/// This many alike are written before any is left out.
const BURST: u64 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// Past this many different warnings, the rest count as one.
const MAX_KINDS: usize = 1024;

#[derive(Default)]
pub(super) struct Repeats(HashMap<String, Series>);

struct Series {
    written: u64,
    left_out: u64,
    /// The last that was left out.
    last: Option<Record>,
    pause: Duration,
    due: Instant,
}

impl Repeats {
    /// Gives the record back if it should be written now.
    pub(super) fn admit(&mut self, record: Record, now: Instant) -> Option<Record> {
        // Records are alike whatever their client, and whatever numbers their text has.
        let mut kind = record.message.replace(|one: char| one.is_ascii_digit(), "");
        kind.extend(record.fields.get("server").map(ToString::to_string));
        if self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind) {
            kind.clear();
        }
        let (pause, due) = (FIRST_PAUSE, now + FIRST_PAUSE);
        let series = self.0.entry(kind).or_insert(Series {
            written: 0,
            left_out: 0,
            last: None,
            pause,
            due,
        });
        if series.written < BURST {
            series.written += 1;
            return Some(record);
        }
        series.left_out += 1;
        series.last = Some(record);
        None
    }

    /// One record for each series whose pause is over. A series that goes on waits twice as long.
    pub(super) fn due(&mut self, now: Instant) -> Vec<Record> {
        let mut records = Vec::new();
        self.0.retain(|_, series| {
            if now < series.due {
                return true;
            }
            let Some(record) = series.summary() else { return false };
            records.push(record);
            series.pause = LONGEST_PAUSE.min(series.pause * 2);
            series.due = now + series.pause;
            true
        });
        records
    }

    pub(super) fn finish(&mut self) -> Vec<Record> {
        self.0.values_mut().filter_map(Series::summary).collect()
    }
}

impl Series {
    fn summary(&mut self) -> Option<Record> {
        let mut record = self.last.take()?;
        // This one is written after all.
        let left_out = std::mem::take(&mut self.left_out) - 1;
        if left_out > 0 {
            record.fields.insert("left_out", left_out.into());
        }
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_of_an_hour_takes_few_lines_and_every_record_is_counted() {
        let (mut repeats, start, mut lines) = (Repeats::default(), Instant::now(), Vec::new());
        let record = |text: String| Record::new(tracing::Level::WARN, text);
        for second in 0..3600 {
            let now = start + Duration::from_secs(second);
            lines.extend(repeats.admit(record(format!("{second} writes are unknown")), now));
            lines.extend(repeats.due(now));
        }
        assert!(repeats.admit(record("another".to_owned()), start).is_some());
        lines.extend(repeats.finish());
        let left_out = lines.iter().filter_map(|line| line.fields.get("left_out")?.as_u64());
        assert_eq!((lines.len() < 20, left_out.sum::<u64>() + lines.len() as u64), (true, 3600));

        assert!(repeats.due(start + LONGEST_PAUSE * 8).is_empty());
        assert!(repeats.admit(record("1 writes are unknown".to_owned()), start).is_some());
    }
}
