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

fn own_lists(connection: &mut Connection) -> RedisResult<Vec<String>> {
    let (mut cursor, mut keys) = (0, Vec::new());
    loop {
        let scan = cmd(&format!("SCAN {cursor} MATCH *verdis:* TYPE list COUNT 10000"));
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
    for key in queues.into_iter().chain(own_lists(connection)?) {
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

/// The jobs in a server's log of commands. A pop names its job in the reply that its session keeps.
pub(super) fn jobs_named_in(commands: &[u8]) -> Vec<Effect> {
    let job_at = |start: usize| {
        let rest = &commands[start + JOB_PREFIX.len()..];
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        str::from_utf8(&rest[..digits]).ok()?.parse().ok()
    };
    memchr::memmem::find_iter(commands, JOB_PREFIX).filter_map(job_at).collect()
}
