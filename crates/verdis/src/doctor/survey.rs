//! Asks one server about itself, and changes nothing.
//!
//! Rights are tried by queueing commands in a MULTI that is never committed. That needs no ACL command,
//! works on Redis 6.2, and loads no script.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::facts::{Answer, Facts, Probe};
use super::rights;
use crate::connection::{Address, Purpose, RawConnection, Request, Settings, in_time};
use crate::resp::Reply;
use crate::topology::stored_key;
use crate::verdict::Error;

const GREETING: &[u8] = b"*2\r\n$4\r\nPING\r\n$13\r\nverdis-doctor\r\n";

/// Whether `command` is the one that opens the doctor's connection. A drill spends no fault on that
/// connection, and the proxy lets the server itself answer it.
#[must_use]
pub fn is_doctors_greeting(command: &[u8]) -> bool {
    command == GREETING
}

/// Redis 6.2 takes only one for each CONFIG GET.
const SETTINGS: [&str; 6] = [
    "maxmemory",
    "maxmemory-policy",
    "appendonly",
    "appendfsync",
    "no-appendfsync-on-rewrite",
    "save",
];

/// These are not queued. They change nothing, or are refused, so they are tried on their own.
const UNQUEUED: [&str; 5] = ["MULTI", "EXEC", "WATCH", "UNWATCH", "INFO"];

pub(super) async fn ask(
    settings: &Settings,
    address: &Address,
    slot: Option<u16>,
    prefix: &str,
) -> Result<Facts, Error> {
    let (mut connection, greeting) =
        RawConnection::open(settings, address, Purpose::database(settings.database)).await?;
    let mut facts = Facts { greeting, ..Facts::default() };
    if facts.greeting.is_strict_proxy {
        facts.answers.extend([("EVAL", ""), ("MULTI", "")].map(|probe| (probe, Answer::Missing)));
        return Ok(facts);
    }
    let command = |(name, kind): Probe| {
        let kind = if kind.is_empty() { "receipt" } else { kind };
        words(name, stored_key(&format!("{prefix}{kind}:"), slot, b"doctor"))
    };
    in_time(settings, address, async {
        read_settings(&mut connection, &mut facts).await?;
        try_commands(&mut connection, &mut facts, command).await
    })
    .await?;
    Ok(facts)
}

async fn read_settings(connection: &mut RawConnection, facts: &mut Facts) -> Result<(), Error> {
    let mut request = Request::default();
    request.push_encoded(GREETING, 1);
    request.push(["INFO"]);
    SETTINGS.iter().for_each(|name| request.push(["CONFIG", "GET", name]));
    let replies = exchange(connection, &request).await?;
    let mut replies = replies.iter().map(|frame| Reply::new(frame)).skip(1);
    if let Some(info) = replies.next() {
        facts.info = String::from_utf8_lossy(info.as_bytes().unwrap_or_default()).into_owned();
        facts.answers.insert(("INFO", ""), answer(info));
    }
    for (name, reply) in SETTINGS.into_iter().zip(replies) {
        let value = reply.field(name).and_then(Reply::as_str);
        facts.config.extend(value.map(|value| (name, value.to_owned())));
    }
    Ok(())
}

async fn try_commands(
    connection: &mut RawConnection,
    facts: &mut Facts,
    command: impl Fn(Probe) -> Vec<Vec<u8>>,
) -> Result<(), Error> {
    let mut try_each = async |facts: &mut Facts, probes: &[Probe]| {
        let mut request = Request::default();
        probes.iter().for_each(|probe| request.push(command(*probe)));
        let replies = exchange(connection, &request).await?;
        let answers = replies.iter().map(|frame| answer(Reply::new(frame)));
        facts.answers.extend(probes.iter().copied().zip(answers));
        Ok::<_, Error>(())
    };
    // MULTI's answer must come first: behind a MULTI that is refused, commands would run.
    try_each(facts, &["EXEC", "WATCH", "UNWATCH", "MULTI"].map(|name| (name, ""))).await?;
    if *facts.answer(("MULTI", "")) != Answer::Accepted {
        return try_each(facts, &[("EVAL", ""), ("EVALSHA", ""), ("TIME", "")]).await;
    }
    let queued: BTreeSet<_> =
        rights::probes().filter(|probe| !UNQUEUED.contains(&probe.0)).collect();
    // Closing the connection drops the queue, also for a user who may not DISCARD.
    try_each(facts, &Vec::from_iter(queued)).await
}

fn answer(reply: Reply<'_>) -> Answer {
    reply.as_error().map_or(Answer::Accepted, Answer::of_error)
}

/// A command with enough arguments to be queued. Those that could make a key are malformed, so that
/// they would change nothing even on a server that ran them.
fn words(name: &str, key: Vec<u8>) -> Vec<Vec<u8>> {
    let arguments = match name {
        "MULTI" | "EXEC" | "UNWATCH" | "TIME" => "",
        "EVAL" => "return -1",
        "EVALSHA" => "0000000000000000000000000000000000000000 0",
        "WAIT" => "0 1",
        "WATCH" | "GET" | "PTTL" | "HKEYS" | "DEL" | "PERSIST" | "EXISTS" => "KEY",
        "HGET" | "HMGET" | "HDEL" | "PEXPIRE" | "ZREM" | "ZSCORE" | "XPENDING" => "KEY x",
        "XREAD" => "STREAMS KEY x",
        "XREADGROUP" => "GROUP x x STREAMS KEY x",
        "HSET" => "KEY x x x",
        "HPEXPIRE" | "HPTTL" | "XCLAIM" => "KEY x x x x",
        _ => "KEY x x",
    };
    let word = |word: &str| if word == "KEY" { key.clone() } else { word.into() };
    [name].into_iter().chain(arguments.split_whitespace()).map(word).collect()
}

async fn exchange(connection: &mut RawConnection, request: &Request) -> Result<Vec<Bytes>, Error> {
    connection.send(request).await?;
    let mut replies = Vec::new();
    while replies.len() < request.commands {
        replies.push(connection.frame().await?);
    }
    Ok(replies)
}
