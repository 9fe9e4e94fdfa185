//! Counts conflicts by key, and by writer and victim, in bounded memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use super::node::Conflict;
use super::watches::{AbortReason, Key};

const MAX_ROWS: usize = 50_000;
const MAX_KEY_BYTES: usize = 200;

/// Conflicts, out of so many transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Count {
    pub(crate) conflicts: u64,
    pub(crate) transactions: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Blamed {
    /// A client's name, or its address if it has none.
    Client(String),
    /// No client is known, as for an expiry.
    Nobody(AbortReason),
}

struct Counts<K>(HashMap<K, Count>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Ord> Counts<K> {
    fn add(&mut self, label: K, is_conflict: bool) {
        if self.0.len() >= MAX_ROWS {
            // Dropping the half with the fewest conflicts keeps the rows that will be shown.
            let mut counts: Vec<_> = self.0.values().copied().collect();
            let median = *counts.select_nth_unstable(MAX_ROWS / 2).1;
            self.0.retain(|_, row| *row > median);
        }
        let row = self.0.entry(label).or_default();
        row.conflicts += u64::from(is_conflict);
        row.transactions += 1;
    }

    fn most_conflicts_first(&self) -> impl Iterator<Item = (&K, Count)> {
        let mut rows: Vec<_> = self.0.iter().filter(|(_, row)| row.conflicts > 0).collect();
        rows.sort_by_key(|(label, row)| (Reverse(row.conflicts), *label));
        rows.into_iter().map(|(label, row)| (label, *row))
    }
}

#[derive(Default)]
pub(crate) struct Ranking {
    pub(crate) total: Count,
    keys: Counts<Key>,
    victims: Counts<String>,
    pairs: Counts<(Blamed, String)>,
}

impl Ranking {
    pub(super) fn add(&mut self, client: &str, keys: &[Key], conflict: Option<&Conflict>) {
        self.total.transactions += 1;
        self.victims.add(client.to_owned(), conflict.is_some());
        for key in keys {
            let shortened = (key.0, key.1[..key.1.len().min(MAX_KEY_BYTES)].into());
            self.keys.add(shortened, conflict.is_some_and(|conflict| conflict.key == *key));
        }
        let Some(Conflict { writer, writer_name, reason, .. }) = conflict else { return };
        self.total.conflicts += 1;
        let writer = writer_name.clone().or_else(|| Some(writer.as_ref()?.address.clone()));
        let blamed = writer.map_or(Blamed::Nobody(*reason), Blamed::Client);
        self.pairs.add((blamed, client.to_owned()), true);
    }

    /// The keys that caused conflicts, worst first, each out of the transactions that watched it.
    pub(crate) fn keys(&self) -> impl Iterator<Item = (&Key, Count)> {
        self.keys.most_conflicts_first()
    }

    /// Writers and their victims, worst first, each out of all the victim's transactions.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&(Blamed, String), Count)> {
        self.pairs.most_conflicts_first().map(|(pair, count)| {
            let of_victim = self.victims.0.get(&pair.1).map_or(0, |row| row.transactions);
            (pair, Count { transactions: of_victim.max(count.conflicts), ..count })
        })
    }
}
