//! Counts what a campaign did.

use std::collections::BTreeMap;
use std::fmt;

use crate::faults::Kind;
use crate::history::{History, Source, Word};

const SOURCES: [Source; 4] = [Source::Plain, Source::Once, Source::Transaction, Source::Replay];

#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) epochs: u64,
    /// Distinct effects. One that several calls sent counts once here, and once per call in `words`.
    pub(crate) operations: u64,
    pub(crate) words: BTreeMap<Word, [u64; SOURCES.len()]>,
    pub(crate) entries_to_closures: u64,
    pub(crate) faults: BTreeMap<Kind, u64>,
    pub(crate) dropped_futures: u64,
}

impl Totals {
    pub(crate) fn add(&mut self, history: &History, dropped_futures: u64) {
        let mut effects = Vec::new();
        for claim in &history.claims {
            self.words.entry(claim.word).or_default()[claim.source as usize] += 1;
            effects.push(claim.effect);
        }
        effects.sort_unstable();
        effects.dedup();
        self.epochs += 1;
        self.operations += effects.len() as u64;
        self.entries_to_closures +=
            history.readings.iter().map(|reading| reading.seen.len() as u64).sum::<u64>();
        self.dropped_futures += dropped_futures;
    }
}

fn row(f: &mut fmt::Formatter<'_>, name: &str, cells: &[impl fmt::Display]) -> fmt::Result {
    write!(f, "{name:<20}")?;
    cells.iter().try_for_each(|cell| write!(f, "{cell:>12}"))?;
    writeln!(f)
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        row(f, "Epochs", &[self.epochs])?;
        row(f, "Operations", &[self.operations])?;
        row(f, "Entries to closures", &[self.entries_to_closures])?;
        row(f, "Dropped futures", &[self.dropped_futures])?;
        row(f, "Faults", &[self.faults.values().sum::<u64>()])?;
        self.faults
            .iter()
            .try_for_each(|(kind, count)| row(f, &format!("  {kind:?}"), &[count]))?;
        let names = SOURCES.map(|source| format!("{source:?}"));
        row(f, "Verdicts", &[&["All".to_owned()], &names[..]].concat())?;
        self.words.iter().try_for_each(|(word, counts)| {
            row(f, &format!("  {word:?}"), &[&[counts.iter().sum()], &counts[..]].concat())
        })
    }
}
