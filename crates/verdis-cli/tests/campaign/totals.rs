//! Counts what a campaign did.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::history::{Claim, History, PopEnd, Truth};
use crate::servers::Topology;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Table {
    Overall,
    Calls,
    /// An effect that several calls sent counts once here, and once per call among the verdicts.
    Operations,
    Faults,
    Verdicts,
    Pops,
}

#[derive(Default)]
pub(crate) struct Totals(BTreeMap<(Table, String), u64>);

impl Totals {
    pub(crate) fn add(&mut self, table: Table, row: impl Into<String>, count: u64) {
        *self.0.entry((table, row.into())).or_default() += count;
    }

    pub(crate) fn get(&self, table: Table, row: &str) -> u64 {
        self.0.get(&(table, row.to_owned())).copied().unwrap_or(0)
    }

    pub(crate) fn sum(&self, table: Table) -> u64 {
        self.0.iter().filter(|((own, _), _)| *own == table).map(|(_, count)| count).sum()
    }

    pub(crate) fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|((table, row), &count)| self.add(*table, row, count));
    }

    pub(crate) fn add_epoch(&mut self, history: &History, truth: &Truth) {
        let mut claims: Vec<_> = history.claims.iter().collect();
        claims.sort_by_key(|claim| (claim.word, claim.source));
        for alike in claims.chunk_by(|one, other| one.word == other.word) {
            self.add(Table::Verdicts, format!("{:?}", alike[0].word), alike.len() as u64);
        }
        let durable = claims.iter().filter(|claim| claim.must_survive).count();
        let is_gone =
            |claim: &&&Claim| claim.word.says_it_ran() && truth.kept(claim.effect).is_none();
        let gone = claims.iter().filter(is_gone).count();
        claims.sort_by_key(|claim| (claim.source, claim.effect));
        claims.dedup_by_key(|claim| claim.effect);
        for alike in claims.chunk_by(|one, other| one.source == other.source) {
            self.add(Table::Operations, format!("{:?}", alike[0].source), alike.len() as u64);
        }
        self.add(Table::Operations, "Repeated", history.repeats.len() as u64);
        self.add(Table::Operations, "Pop", history.pops.len() as u64);
        for pop in &history.pops {
            let end = match &pop.end {
                PopEnd::Took { .. } => "Took".to_owned(),
                end => format!("{end:?}"),
            };
            self.add(Table::Pops, format!("{:?} {end}", pop.source), 1);
        }
        let entries: usize = history.readings.iter().map(|reading| reading.seen.len()).sum();
        let lost = truth.runs.values().flatten().filter(|run| run.is_lost).count();
        self.add(Table::Overall, "Epochs", 1);
        self.add(Table::Overall, "Entries to closures and SQL", entries as u64);
        self.add(Table::Overall, "Writes that had to survive", durable as u64);
        self.add(Table::Overall, "Writes that failovers lost", lost as u64);
        self.add(Table::Overall, "Confirmed writes that are gone", gone as u64);
    }
}

/// All tables, with a column for each topology.
pub(crate) fn tabulate(columns: &[(Topology, Totals)]) -> String {
    let mut text = String::new();
    let mut line = |name: &str, all: String, cells: Vec<String>| {
        let cells: String = cells.iter().map(|cell| format!("{cell:>12}")).collect();
        writeln!(text, "{name:<32}{all:>12}{cells}").unwrap();
    };
    line("", "All".into(), columns.iter().map(|(topology, _)| format!("{topology:?}")).collect());
    let mut row = |name: &str, count: &dyn Fn(&Totals) -> u64| {
        let counts = columns.iter().map(|(_, totals)| count(totals));
        line(
            name,
            counts.clone().sum::<u64>().to_string(),
            counts.map(|n| n.to_string()).collect(),
        );
    };
    let rows: BTreeSet<_> = columns.iter().flat_map(|(_, totals)| totals.0.keys()).collect();
    let mut heading = Table::Overall;
    for (table, name) in rows {
        if std::mem::replace(&mut heading, *table) != *table {
            row(&format!("{table:?}"), &|totals| totals.sum(*table));
        }
        let indent = if *table == Table::Overall { "" } else { "  " };
        row(&format!("{indent}{name}"), &|totals| totals.get(*table, name));
    }
    text
}
