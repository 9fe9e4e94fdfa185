//! Sets of line numbers, written as ranges.

use std::fmt;
use std::str::FromStr;

/// More ranges than this are of no use on a terminal or a command line.
const MAX_RANGES: usize = 500;

/// Inclusive ranges, ascending and apart.
#[derive(Clone, Debug, Default)]
pub struct LineSet {
    ranges: Vec<(u64, u64)>,
    /// The row after the last one that was added.
    next_row: u64,
    pub is_truncated: bool,
}

impl LineSet {
    /// Adds the line of the `row`th command. Neighbouring commands join, whatever comments lie between.
    pub fn push(&mut self, row: u64, line: u64) {
        let is_full = self.ranges.len() == MAX_RANGES;
        match self.ranges.last_mut() {
            Some(last) if row == self.next_row && !self.is_truncated => last.1 = line,
            _ if is_full => self.is_truncated = true,
            _ => self.ranges.push((line, line)),
        }
        self.next_row = row + 1;
    }

    pub fn contains(&self, line: u64) -> bool {
        self.overlaps(line, line)
    }

    /// Whether it has any of the lines from `first` through `last`.
    pub(crate) fn overlaps(&self, first: u64, last: u64) -> bool {
        self.ranges
            .get(self.ranges.partition_point(|range| range.1 < first))
            .is_some_and(|range| range.0 <= last)
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The lines that are in both.
    pub fn within(&self, other: Option<&Self>) -> Self {
        let Some(other) = other else { return self.clone() };
        let pairs = self.ranges.iter().flat_map(|own| {
            other.ranges.iter().map(move |theirs| (own.0.max(theirs.0), own.1.min(theirs.1)))
        });
        Self { ranges: pairs.filter(|(first, last)| first <= last).collect(), ..self.clone() }
    }
}

impl fmt::Display for LineSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |&(first, last): &(u64, u64)| match last {
            u64::MAX => format!("{first}-"),
            _ if first == last => first.to_string(),
            _ => format!("{first}-{last}"),
        };
        f.write_str(&self.ranges.iter().map(range).collect::<Vec<_>>().join(","))?;
        if self.is_truncated { f.write_str(" and more") } else { Ok(()) }
    }
}

impl FromStr for LineSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let last = if last.trim().is_empty() { u64::MAX } else { last.trim().parse().ok()? };
            Some((first.trim().parse().ok()?, last)).filter(|(first, last)| first <= last)
        };
        let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
        let ranges = ranges.filter(|ranges| ranges.is_sorted_by(|one, next| one.1 < next.0));
        Ok(Self {
            ranges: ranges.ok_or("write ascending line numbers and ranges, such as 4,10-20,50-")?,
            ..Self::default()
        })
    }
}
