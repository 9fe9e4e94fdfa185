//! How conflicts and their ranking are shown.

use crate::blame::observe::{AbortReason, Conflict, Count, Culprit, Key, Outcome};
use serde_json::json;

use crate::json;
use crate::output::{plural, printable, printable_bytes, say};

const SHOWN_ROWS: usize = 10;

pub(super) fn json_line(conflict: &Conflict) -> String {
    let Conflict { time, victim_address, victim_name, key, reason, writer, writer_name } = conflict;
    let writer = writer.as_ref().map(|writer| {
        json!({ "addr": writer.address, "name": writer_name, "command": writer.command, "script": writer.is_in_script })
    });
    let victim = json!({ "addr": victim_address, "name": victim_name });
    json!({ "time": json::time(*time), "victim": victim, "key": json::bytes(&key.1), "database": key.0, "certainty": certainty(*reason), "cause": word(*reason), "writer": writer }).to_string()
}

pub(super) fn text_line(conflict: &Conflict) -> String {
    let Conflict { time, victim_address, victim_name, key, reason, writer, writer_name } = conflict;
    let who = |name: &Option<String>, address: &str| {
        name.as_ref().map_or_else(|| address.to_owned(), |name| format!("{name} ({address})"))
    };
    let why = writer.as_ref().map_or(word(*reason).to_owned(), |writer| {
        let is_own = writer.address == *victim_address;
        let culprit = if is_own { "itself".to_owned() } else { who(writer_name, &writer.address) };
        let place = if writer.is_in_script { ", in a script" } else { "" };
        format!("{} by {culprit}{place}", writer.command)
    });
    let (time, victim) = (json::time(*time).unwrap_or_default(), who(victim_name, victim_address));
    let (key, certainty) = (key_label(key), certainty(*reason));
    printable(&format!("{time}  {victim} lost its watch on {key}: {why} ({certainty})"))
}

pub(super) fn summarise(outcome: &Outcome) {
    let Some(ranking) = &outcome.ranking else { return };
    let Count { conflicts, transactions } = ranking.total;
    let (found, seen) = (plural(conflicts, "conflict"), plural(transactions, "transaction"));
    say(format_args!("{found} in {seen} under WATCH{}", rate(ranking.total)));
    let row = |count: Count, label: String| {
        say(format_args!(
            "  {:>7} of {}{}  {label}",
            count.conflicts,
            count.transactions,
            rate(count)
        ));
    };
    if conflicts > 0 {
        say("hot keys:");
        ranking.keys().take(SHOWN_ROWS).for_each(|(key, count)| row(count, key_label(key)));
        say("writer -> victim, against the victim's transactions:");
        for ((culprit, victim), count) in ranking.pairs().take(SHOWN_ROWS) {
            match culprit {
                Culprit::Client(writer) => row(count, format!("{writer} -> {victim}")),
                Culprit::Nobody(reason) => row(count, format!("({}) -> {victim}", word(*reason))),
            }
        }
    }
    if outcome.socket_watches > 0 {
        let count = plural(outcome.socket_watches, "WATCH command");
        say(format_args!(
            "not followed: {count} from a Unix socket, whose clients share one address"
        ));
    }
    if outcome.dropped > 0 {
        let count = plural(outcome.dropped, "client");
        say(format_args!(
            "not followed: {count}, because too many keys were being watched at once"
        ));
    }
}

fn word(reason: AbortReason) -> &'static str {
    match reason {
        AbortReason::Write | AbortReason::LikelyWrite => "write",
        AbortReason::Evicted => "evicted",
        AbortReason::Expired => "expired",
        AbortReason::Flush => "flush",
        AbortReason::Unattributed => "unattributed",
    }
}

fn certainty(reason: AbortReason) -> &'static str {
    if reason.is_confirmed() { "confirmed" } else { "likely" }
}

fn key_label((database, key): &Key) -> String {
    match database {
        0 => printable_bytes(key),
        _ => format!("{} (database {database})", printable_bytes(key)),
    }
}

fn rate(count: Count) -> String {
    match count.transactions {
        0 => String::new(),
        all => format!(" ({:.0}%)", count.conflicts as f64 * 100.0 / all as f64),
    }
}
