//! Prints conflicts as they come, and their ranking at the end.

use std::collections::HashMap;
use std::io::Write;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::windows::{Cause, Exec};
use crate::json;
use crate::output::{plural, printable, printable_bytes, say};

const MAX_ROWS: usize = 50_000;
const MAX_LABEL_BYTES: usize = 200;
const SHOWN_ROWS: usize = 10;

/// The names of an EXEC's client and of the writer that interrupted it.
#[derive(Default)]
pub(super) struct Parties {
    pub(super) victim: Option<String>,
    pub(super) writer: Option<String>,
}

/// Conflicts, and the EXECs that they are counted against.
#[derive(Default)]
struct Tally(HashMap<String, (u64, u64)>);

impl Tally {
    fn add(&mut self, label: String, conflicts: u64, execs: u64) {
        if self.0.len() >= MAX_ROWS {
            // Rows with no conflict or few go first, so the hot ones stay.
            let mut counts: Vec<_> = self.0.values().copied().collect();
            let median = *counts.select_nth_unstable(MAX_ROWS / 2).1;
            self.0.retain(|_, row| *row > median);
        }
        let row = self.0.entry(label).or_default();
        *row = (row.0 + conflicts, row.1 + execs);
    }

    fn hottest(&self) -> impl Iterator<Item = (&String, &(u64, u64))> {
        let mut rows: Vec<_> = self.0.iter().filter(|(_, row)| row.0 > 0).collect();
        rows.sort_by_key(|(label, row)| (std::cmp::Reverse(row.0), *label));
        rows.into_iter().take(SHOWN_ROWS)
    }
}

#[derive(Default)]
pub(super) struct Board {
    pub(super) prints_json: bool,
    pub(super) has_lost_its_reader: bool,
    execs: u64,
    conflicts: u64,
    keys: Tally,
    victims: Tally,
    /// Labelled `writer\nvictim`; neither can hold a line break.
    pairs: Tally,
}

impl Board {
    pub(super) fn add(&mut self, exec: &Exec, names: &Parties, time: SystemTime) {
        let label =
            |name: &Option<String>, address: &str| printable(name.as_deref().unwrap_or(address));
        let victim = label(&names.victim, &exec.client);
        self.execs += 1;
        self.victims.add(victim.clone(), exec.conflict.is_some().into(), 1);
        for key in &exec.keys {
            let is_at_fault = exec.conflict.as_ref().is_some_and(|conflict| conflict.0 == *key);
            self.keys.add(
                key_label(key.0, &key.1[..key.1.len().min(MAX_LABEL_BYTES)]),
                is_at_fault.into(),
                1,
            );
        }
        let Some(((database, key), touch)) = &exec.conflict else { return };
        self.conflicts += 1;
        let (cause, certainty) = describe(touch.cause);
        let writer = touch
            .writer
            .as_ref()
            .map_or_else(|| format!("({cause})"), |writer| label(&names.writer, &writer.address));
        self.pairs.add(format!("{writer}\n{victim}"), 1, 0);
        let line = if self.prints_json {
            let writer = touch.writer.as_ref().map_or(Value::Null, |writer| {
                json!({ "addr": writer.address, "name": names.writer, "command": writer.command, "script": writer.is_in_script })
            });
            let victim = json!({ "addr": exec.client, "name": names.victim });
            json!({ "time": json::time(time), "victim": victim, "key": json::bytes(key), "database": database, "certainty": certainty, "cause": cause, "writer": writer }).to_string()
        } else {
            let who = |name: &Option<String>, address: &str| {
                name.as_ref()
                    .map_or_else(|| address.to_owned(), |name| format!("{name} ({address})"))
            };
            let why = match &touch.writer {
                Some(writer) => {
                    let culprit = if writer.address == exec.client {
                        "itself".to_owned()
                    } else {
                        who(&names.writer, &writer.address)
                    };
                    format!(
                        "{} by {culprit}{}",
                        writer.command,
                        if writer.is_in_script { ", in a script" } else { "" }
                    )
                }
                None => cause.to_owned(),
            };
            let (time, victim) =
                (json::time(time).unwrap_or_default(), who(&names.victim, &exec.client));
            printable(&format!(
                "{time}  {victim} lost its watch on {}: {why} ({certainty})",
                key_label(*database, key)
            ))
        };
        self.has_lost_its_reader |= writeln!(std::io::stdout(), "{line}").is_err();
    }

    pub(super) fn rank(&self) {
        say(format_args!(
            "{} in {} under WATCH{}",
            plural(self.conflicts, "conflict"),
            plural(self.execs, "transaction"),
            rate(self.conflicts, self.execs)
        ));
        if self.conflicts == 0 {
            return;
        }
        say("hot keys:");
        for (key, &(conflicts, execs)) in self.keys.hottest() {
            say(format_args!("  {conflicts:>7} of {execs}{}  {key}", rate(conflicts, execs)));
        }
        say("writer -> victim, against the victim's transactions:");
        for (pair, &(conflicts, _)) in self.pairs.hottest() {
            let (writer, victim) = pair.split_once('\n').unwrap_or_default();
            let execs = self.victims.0.get(victim).map_or(0, |row| row.1).max(conflicts);
            say(format_args!(
                "  {conflicts:>7} of {execs}{}  {writer} -> {victim}",
                rate(conflicts, execs)
            ));
        }
    }
}

fn describe(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::Write => ("write", "confirmed"),
        Cause::Evicted => ("evicted", "confirmed"),
        Cause::Expired => ("expired", "confirmed"),
        // A flush aborts only if the key existed, and gives no event that would tell.
        Cause::Flush => ("flush", "likely"),
        Cause::LikelyWrite => ("write", "likely"),
        Cause::Unattributed => ("unattributed", "likely"),
    }
}

fn key_label(database: i64, key: &[u8]) -> String {
    if database == 0 {
        printable_bytes(key)
    } else {
        format!("{} (database {database})", printable_bytes(key))
    }
}

fn rate(conflicts: u64, execs: u64) -> String {
    if execs == 0 {
        String::new()
    } else {
        format!(" ({:.0}%)", conflicts as f64 * 100.0 / execs as f64)
    }
}
