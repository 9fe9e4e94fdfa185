//! How conflicts and their ranking are shown.

use serde_json::json;

use super::node::Conflict;
use super::ranking::{Blamed, Count, Ranking};
use super::watches::{AbortReason, Key};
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
        let blamed = if is_own { "itself".to_owned() } else { who(writer_name, &writer.address) };
        let place = if writer.is_in_script { ", in a script" } else { "" };
        format!("{} by {blamed}{place}", writer.command)
    });
    let (time, victim) = (json::time(*time).unwrap_or_default(), who(victim_name, victim_address));
    let (key, certainty) = (key_label(key), certainty(*reason));
    printable(&format!("{time}  {victim} lost its watch on {key}: {why} ({certainty})"))
}

pub(super) fn summarise(ranking: &Ranking, socket_watches: u64, dropped: u64) {
    let Count { conflicts, transactions } = ranking.total;
    let (found, seen) = (plural(conflicts, "conflict"), plural(transactions, "transaction"));
    say(format_args!("{found} in {seen} under WATCH{}", rate(ranking.total)));
    let row = |count: Count, label: String| {
        let Count { conflicts, transactions } = count;
        say(format_args!("  {conflicts:>7} of {transactions}{}  {label}", rate(count)));
    };
    if conflicts > 0 {
        say("hot keys:");
        ranking.keys().take(SHOWN_ROWS).for_each(|(key, count)| row(count, key_label(key)));
        say("writer -> victim, against the victim's transactions:");
        for ((blamed, victim), count) in ranking.pairs().take(SHOWN_ROWS) {
            match blamed {
                Blamed::Client(writer) => row(count, format!("{writer} -> {victim}")),
                Blamed::Nobody(reason) => row(count, format!("({}) -> {victim}", word(*reason))),
            }
        }
    }
    if socket_watches > 0 {
        let count = plural(socket_watches, "WATCH command");
        say(format_args!(
            "not followed: {count} from a Unix socket, whose clients share one address"
        ));
    }
    if dropped > 0 {
        let count = plural(dropped, "client");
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

/// Only a keyspace event confirms a reason. A flush has none, and aborts only if the key existed.
fn certainty(reason: AbortReason) -> &'static str {
    match reason {
        AbortReason::Write | AbortReason::Evicted | AbortReason::Expired => "confirmed",
        AbortReason::LikelyWrite | AbortReason::Flush | AbortReason::Unattributed => "likely",
    }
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
