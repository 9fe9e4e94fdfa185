//! Sets up the queues, and finds the jobs that a server holds.

use std::collections::HashMap;

use testkit::cmd;
use verdis::redis::{Connection, RedisResult, Value, from_redis_value};

use super::Servers;
use crate::history::{Effect, Spot, StoredJob};
use crate::layout::{self, GROUP, JOB_PREFIX, Place, QUEUE_TAGS, Queue};

impl Servers {
    pub(super) fn create_groups(&self) {
        for tag in 0..QUEUE_TAGS {
            for &database in layout::databases(self.topology) {
                let (master, key) =
                    (self.master_of(tag), Place { tag, database }.queue(Queue::Stream));
                master.insist::<Value>(&format!("SELECT {database}"));
                master.insist::<Value>(&format!("XGROUP CREATE {key} {GROUP} 0 MKSTREAM"));
                master.insist::<Value>("SELECT 0");
            }
        }
    }
}

fn scan(connection: &mut Connection, pattern: &str, kind: &str) -> RedisResult<Vec<String>> {
    let (mut cursor, mut keys) = (0, Vec::new());
    loop {
        let scan = cmd(&format!("SCAN {cursor} MATCH {pattern} TYPE {kind} COUNT 10000"));
        let (next, found): (u64, Vec<String>) = scan.query(connection)?;
        keys.extend(found);
        if next == 0 {
            keys.sort();
            keys.dedup();
            return Ok(keys);
        }
        cursor = next;
    }
}

/// The jobs in the connection's database.
pub(super) fn stored_jobs(connection: &mut Connection) -> RedisResult<Vec<StoredJob>> {
    let queues: Vec<String> = cmd("KEYS").arg(layout::QUEUE_PATTERN).query(connection)?;
    let mut jobs = Vec::new();
    for key in queues.into_iter().chain(scan(connection, "*verdis:*", "list")?) {
        let (read, spot) = match Queue::of(&key) {
            Some(Queue::High | Queue::Low) => (format!("LRANGE {key} 0 -1"), Spot::Waiting),
            Some(Queue::Sorted) => (format!("ZRANGE {key} 0 -1"), Spot::Waiting),
            Some(Queue::Stream) => {
                let groups: Vec<HashMap<String, Value>> =
                    cmd("XINFO GROUPS").arg(&key).query(connection)?;
                let last: String = from_redis_value(groups[0]["last-delivered-id"].clone())?;
                (format!("XRANGE {key} ({last} +"), Spot::Waiting)
            }
            Some(Queue::Working) => (format!("LRANGE {key} 0 -1"), Spot::Working),
            None => (format!("LRANGE {key} 0 -1"), Spot::Held),
        };
        let texts = layout::texts_in(&cmd(&read).query(connection)?);
        let found = texts.iter().filter_map(|text| layout::job_in(text));
        jobs.extend(found.map(|job| StoredJob { job, key: key.clone(), spot }));
    }
    Ok(jobs)
}

/// Each session key in the connection's database, with each job that its kept replies name.
pub(super) fn popped_jobs(connection: &mut Connection) -> RedisResult<Vec<(String, Effect)>> {
    let keys = scan(connection, "*verdis:session:*", "hash")?;
    let mut reads = verdis::redis::pipe();
    keys.iter().for_each(|key| _ = reads.hvals(key));
    let kept: Vec<Vec<Vec<u8>>> =
        if keys.is_empty() { Vec::new() } else { reads.query(connection)? };
    let mut jobs = Vec::new();
    for (key, replies) in keys.iter().zip(kept) {
        for reply in &replies {
            for rest in String::from_utf8_lossy(reply).split(JOB_PREFIX).skip(1) {
                let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next();
                jobs.extend(digits.and_then(|digits| Some((key.clone(), digits.parse().ok()?))));
            }
        }
    }
    Ok(jobs)
}
