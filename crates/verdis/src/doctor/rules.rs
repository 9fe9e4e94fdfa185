//! Turns what a server has said into findings. No I/O.

use std::fmt::Display;

use super::Status::{Advice, Fails, Holds, Unknown};
use super::facts::{Answer, Facts};
use super::rights::{self, FIELD_EXPIRY, INFO, Lack, SCRIPTS, SWEEP, WAIT};
use super::{Check, Feature, Finding};

/// What keeps records on the server, through scripts.
const SCRIPTED: &[Feature] = &[Feature::Sessions, Feature::Ids, Feature::Streams];

/// What the client's own settings add.
pub(super) struct ClientSetup<'a> {
    pub(super) prefix: &'a str,
    pub(super) assumes_no_eviction: bool,
    /// The server is a Cluster's or a Sentinel's master.
    pub(super) fails_over: bool,
}

pub(super) fn judge(facts: &Facts, setup: &ClientSetup<'_>) -> Vec<Finding> {
    let mut findings = vec![writes(facts), scripts(facts, setup).affecting(SCRIPTED)];
    findings.extend(rights::judge(facts, setup.prefix));
    findings.push(eviction(facts, setup).affecting(SCRIPTED));
    findings.extend([persistence(facts), replicas(facts, setup), version(facts)]);
    findings
}

pub(super) fn unreached(server: impl Display, error: impl Display) -> Finding {
    let message = format!("this master could not be asked: {error}");
    let mut finding = Check::Connection.is(Unknown, message);
    finding.server = server.to_string();
    finding
}

fn is_replica(facts: &Facts) -> bool {
    facts.greeting.is_replica || facts.info("role") == Some("slave")
}

fn writes(facts: &Facts) -> Finding {
    let tried = [("HSET", "session"), ("SET", "receipt")].map(|probe| facts.answer(probe));
    let refusal = tried.iter().find_map(|answer| match answer {
        Answer::Refused(code) => Some(code.as_str()),
        _ => None,
    });
    let (reason, fix) =
        match refusal {
            // One that does take writes loses them when it next copies its master.
            _ if is_replica(facts) => ("it is a replica", "connect to its master"),
            None if tried.contains(&&Answer::Accepted) => {
                return Check::Writes.is(Holds, "the server takes writes");
            }
            None => return Check::Writes.is(
                Unknown,
                "the doctor writes nothing, and this server or login allows no dry run of a write",
            ),
            Some("READONLY" | "REDIRECT" | "MASTERDOWN") => {
                ("it is read-only", "connect to the master")
            }
            Some("OOM") => ("its memory is full", "delete keys, or raise maxmemory"),
            Some("NOREPLICAS") => {
                ("too few replicas are up", "mend the replicas, or lower min-replicas-to-write")
            }
            Some("MISCONF") => ("it cannot save to its disk", "see the server's log"),
            Some("CLUSTERDOWN") => ("the Cluster is down", "see CLUSTER INFO and CLUSTER NODES"),
            Some("LOADING") => ("it is loading its data", "wait for that"),
            Some("BUSY") => ("it is busy", "wait, or end the running script with SCRIPT KILL"),
            Some(_) => ("it refuses them for now", "see the server's log"),
        };
    Check::Writes
        .is(Fails, format!("the server is not fit for writes, since {reason}"))
        .with_fix(fix)
}

fn scripts(facts: &Facts, setup: &ClientSetup<'_>) -> Finding {
    match SCRIPTS.lack(facts, setup.prefix) {
        Some(Lack { reason, fix }) => {
            let message = format!(
                "scripts cannot run, since {reason}; sessions, ids, jobs and Redis sinks need them to apply a write once"
            );
            Check::Scripts.is(Fails, message).with_fix(fix)
        }
        None if SCRIPTS.is_untold(facts) => {
            Check::Scripts.is(Unknown, "the server gave no clear answer to EVAL")
        }
        None => Check::Scripts.is(Holds, "scripts can run, so a write can apply once"),
    }
}

fn eviction(facts: &Facts, setup: &ClientSetup<'_>) -> Finding {
    let policy = facts.info("maxmemory_policy").or(facts.config("maxmemory-policy"));
    // Some hosted services have a limit and do not show it.
    let limit = facts.info("maxmemory").or(facts.config("maxmemory"));
    match policy {
        Some("noeviction") => Check::Eviction.is(Holds, "no key is evicted (noeviction)"),
        // Verdis writes lasting records there even without a limit, since one can be set later.
        Some(policy) if policy.starts_with("volatile-") => volatile(facts, setup, policy),
        _ if limit == Some("0") => Check::Eviction.is(Holds, "no key is evicted (no maxmemory)"),
        Some(policy) if policy.starts_with("allkeys-") => {
            let evicted = facts.info("evicted_keys").filter(|count| *count != "0");
            let (status, consequence) = match (setup.assumes_no_eviction, evicted) {
                (false, _) => (Fails, "ids, and consumers that write to this server, are refused. Sessions and jobs run, but a write in doubt can stay unknown".to_owned()),
                (true, Some(count)) => (Fails, format!("an id can apply twice. You assume no eviction, but {count} keys have been evicted")),
                (true, None) => (Advice, "an id can apply twice if memory ever fills up, which you assume it does not".to_owned()),
            };
            Check::Eviction.is(status, format!("{policy} can evict any key, Verdis's records too, so {consequence}"))
                .with_fix("set maxmemory-policy to noeviction or volatile-lru")
        }
        _ => Check::Eviction.is(Unknown, "the server does not tell whether it can evict any key")
            .with_fix("allow INFO; or make sure that maxmemory-policy is not allkeys-*, and pass --assume-no-eviction"),
    }
}

/// Records have no TTL there, so something else must remove them in time.
fn volatile(facts: &Facts, setup: &ClientSetup<'_>, policy: &str) -> Finding {
    let kept = format!("Verdis's records outlast eviction ({policy})");
    if FIELD_EXPIRY.is_untold(facts) || SWEEP.is_untold(facts) {
        let message = format!(
            "the rights that keep Verdis's records from eviction ({policy}) could not be tried"
        );
        return Check::Eviction.is(Unknown, message);
    }
    let Some(for_fields) = FIELD_EXPIRY.lack(facts, setup.prefix) else {
        return Check::Eviction.is(Holds, format!("{kept}; your own keys with a TTL do not"));
    };
    let for_fields = Some(for_fields).filter(|_| facts.has_field_expiry());
    if let Some(for_sweep) = SWEEP.lack(facts, setup.prefix) {
        let Lack { reason, fix } = for_fields.unwrap_or(for_sweep);
        let message = format!(
            "{reason}, so Verdis cannot keep its records from eviction ({policy}); ids and jobs are refused"
        );
        return Check::Eviction.is(Fails, message).with_fix(fix);
    }
    let upgrade = "on Redis 7.4 or Valkey 9 they expire by themselves".to_owned();
    Check::Eviction
        .is(Advice, format!("{kept}, but only later calls of Verdis remove those that are due"))
        .with_fix(for_fields.map_or(upgrade, |lack| lack.fix))
}

/// `None` if the server does not tell.
fn has_append_only_file(facts: &Facts) -> Option<bool> {
    let setting = facts.info("aof_enabled").or(facts.config("appendonly"))?;
    Some(matches!(setting, "1" | "yes"))
}

/// Verdis does not promise that a confirmed write is durable, so this never fails.
fn persistence(facts: &Facts) -> Finding {
    let loses = |what: &str| {
        let rest = "nothing applies twice, since Verdis's records are lost with the writes";
        Check::Persistence.is(Advice, format!("{what}; {rest}"))
    };
    let skips_in_rewrites = facts.config("no-appendfsync-on-rewrite") == Some("yes");
    match (has_append_only_file(facts), facts.config("appendfsync")) {
        (None, _) => {
            Check::Persistence.is(Unknown, "the server does not tell whether it keeps its data")
        }
        (Some(false), _) => loses(match facts.config("save") {
            Some("") => "a restart loses all data",
            _ => "a crash loses all writes since the last snapshot",
        })
        .with_fix("to keep them, set appendonly yes"),
        (_, None) => Check::Persistence.is(
            Unknown,
            "there is an append-only file, but the server does not tell how often it is synced",
        ),
        (_, Some("always")) if skips_in_rewrites => {
            loses("a power cut during a snapshot or rewrite can lose writes")
                .with_fix("to keep them, set no-appendfsync-on-rewrite no")
        }
        (_, Some("always")) => {
            Check::Persistence.is(Holds, "a confirmed write outlasts a crash (appendfsync always)")
        }
        (_, Some(pace)) => {
            loses(&format!("a power cut can lose the last seconds of writes (appendfsync {pace})"))
                .with_fix("to keep them, set appendfsync always, or pass --wait-aof")
        }
    }
}

fn replicas(facts: &Facts, setup: &ClientSetup<'_>) -> Finding {
    match facts.info("connected_slaves").and_then(|count| count.parse::<u32>().ok()) {
        _ if is_replica(facts) => Check::Replicas.is(Unknown, "only its master can tell"),
        None => hidden_replicas(facts, setup),
        Some(0) if setup.fails_over => Check::Replicas
            .is(Advice, "no replica is connected, so none is ready to take over")
            .with_fix("add a replica"),
        Some(0) => {
            Check::Replicas.is(Holds, "no replica is connected that a failover could go back to")
        }
        Some(count) => with_replicas(facts, setup, count),
    }
}

fn hidden_replicas(facts: &Facts, setup: &ClientSetup<'_>) -> Finding {
    let lacks = [WAIT, INFO].map(|rights| rights.lack(facts, setup.prefix));
    let consequence = match lacks[0] {
        Some(_) => "; if it has, a failover can lose confirmed writes, since WAIT is denied",
        None => ", so Verdis finds them less reliably, and writes may not wait for one",
    };
    let message = format!("the server does not tell whether it has replicas{consequence}");
    let fixes = Vec::from_iter(lacks.into_iter().flatten().map(|lack| lack.fix));
    let finding = Check::Replicas.is(Unknown, message);
    if fixes.is_empty() { finding } else { finding.with_fix(fixes.join(", and ")) }
}

fn with_replicas(facts: &Facts, setup: &ClientSetup<'_>, count: u32) -> Finding {
    let waits = format!("writes wait for the replicas ({count} connected)");
    let empties = has_append_only_file(facts) == Some(false) && facts.config("save") == Some("");
    if let Some(Lack { reason, fix }) = WAIT.lack(facts, setup.prefix) {
        let message = format!(
            "{reason}, so writes cannot wait for the replicas ({count} connected), and a failover can lose confirmed ones"
        );
        Check::Replicas.is(Advice, message).with_fix(fix)
    } else if WAIT.is_untold(facts) {
        Check::Replicas.is(Unknown, format!("{waits} if WAIT is allowed, which could not be tried"))
    } else if empties {
        let message = format!("{waits}, but if this master restarts by itself, it empties them");
        Check::Replicas
            .is(Advice, message)
            .with_fix("set appendonly yes, or do not restart it before a failover")
    } else {
        Check::Replicas.is(Holds, format!("{waits}, so a failover keeps what was confirmed"))
    }
}

fn version(facts: &Facts) -> Finding {
    let [major, minor, patch] = facts.greeting.version;
    let finding = |status, rest: &str| {
        Check::Version.is(status, format!("version {major}.{minor}.{patch} {rest}"))
    };
    let upgrade = "upgrade to Redis 7.2 or later, or to Valkey";
    match [major, minor] {
        [0, 0] => Check::Version.is(Unknown, "the server does not tell its version"),
        _ if facts.greeting.version < [6, 0, 9] => finding(
            Fails,
            "commits a transaction whose watched key has expired, and cannot run consumers",
        )
        .with_fix(upgrade)
        .affecting(&[Feature::Transactions, Feature::Streams]),
        [6, 0 | 1] => {
            finding(Fails, "cannot run consumers").with_fix(upgrade).affecting(&[Feature::Streams])
        }
        [6, _] => finding(Advice, "cannot prove that a replay is complete, and has no --wait-aof")
            .with_fix(upgrade),
        [7, 0 | 1] => finding(Holds, "has all that Verdis uses, except for --wait-aof"),
        _ => finding(Holds, "has all that Verdis uses"),
    }
}
