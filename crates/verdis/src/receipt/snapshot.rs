//! What scripts must know of a server, as read at a known moment.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::EvictionPolicy;
use crate::connection::{Connection, Request, info_field, lock};
use crate::resp::{Reply, integer};
use crate::verdict::{Cause, Error};

/// How long a snapshot is reused on a server that can evict receipts. An old eviction count is safe, but it leaves
/// more resends `Unknown`, so it is read often there. So is a `min-replicas-to-write` that is set.
const SHORT_LIFE: Duration = Duration::from_secs(1);
const LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(crate) struct Eviction {
    pub(crate) run_id: String,
    pub(crate) evicted_keys: String,
    pub(crate) is_possible: bool,
}

/// A part is `None` if the ACL denies the command that tells it.
#[derive(Debug)]
pub(crate) struct ServerSnapshot {
    taken: Instant,
    server_millis: Option<u64>,
    pub(crate) eviction: Option<Eviction>,
    pub(crate) policy: EvictionPolicy,
    /// The ACL lets this user read and write any key.
    pub(crate) has_all_keys: bool,
    /// `min-replicas-to-write`, on a server whose scripts ignore it. With 0, a script that finds it
    /// switched on refuses to run, and the snapshot is taken again.
    pub(crate) min_replicas: Option<u32>,
}

/// What is remembered of a connection.
#[derive(Default)]
struct ScriptCache {
    snapshot: Mutex<Option<Arc<ServerSnapshot>>>,
    has_script: AtomicBool,
}

impl ServerSnapshot {
    /// An estimate of the server's time now. It is too early by the time that TIME's reply took to
    /// arrive.
    pub(crate) fn server_millis(&self) -> Option<u64> {
        let elapsed = u64::try_from(self.taken.elapsed().as_millis()).ok()?;
        self.server_millis?.checked_add(elapsed)
    }

    pub(crate) fn evicts_receipts(&self) -> bool {
        self.policy != EvictionPolicy::Volatile
            && self.eviction.as_ref().is_some_and(|eviction| eviction.is_possible)
    }

    fn is_fresh(&self) -> bool {
        let evicts = self.evicts_receipts();
        self.taken.elapsed() < if evicts || self.min_replicas > Some(0) { SHORT_LIFE } else { LIFE }
    }
}

impl Connection {
    /// Whether the receipt script has run on it, so that EVALSHA will most likely do.
    pub(crate) fn has_script(&self) -> bool {
        self.state::<ScriptCache>().has_script.load(Ordering::Relaxed)
    }

    pub(crate) fn note_script(&self, is_loaded: bool) {
        self.state::<ScriptCache>().has_script.store(is_loaded, Ordering::Relaxed);
    }

    fn fresh_snapshot(&self) -> Option<Arc<ServerSnapshot>> {
        lock(&self.state::<ScriptCache>().snapshot).clone().filter(|snapshot| snapshot.is_fresh())
    }

    pub(crate) fn forget_snapshot(&self) {
        *lock(&self.state::<ScriptCache>().snapshot) = None;
    }

    pub(crate) async fn snapshot(&self) -> Result<Arc<ServerSnapshot>, Error> {
        if let Some(snapshot) = self.fresh_snapshot() {
            return Ok(snapshot);
        }
        let mut request = Request::of(["INFO"]);
        request.push(["TIME"]);
        // Only the pattern `*` matches a random name. Neither command changes anything.
        let any_key = format!("\x01{:016x}", fastrand::u64(..));
        request.push(["PEXPIRE", &any_key, "1"]);
        request.push(["GET", &any_key]);
        let delivery = self.ask(request).await?;
        let mut replies = delivery.replies();
        let mut allowed = |step| match Error::check(step, replies.next()) {
            Err(error) if error.cause() != Cause::Denied => Err(error),
            reply => Ok(reply.ok()),
        };
        let info = allowed("INFO")?
            .and_then(Reply::as_bytes)
            .map(String::from_utf8_lossy)
            .unwrap_or_default();
        let server_millis = allowed("TIME")?.and_then(parse_time);
        let has_all_keys =
            !replies.filter_map(Reply::as_error).any(|line| line.starts_with(b"NOPERM"));
        let taken = Instant::now();
        let is_ignored = self.greeting.version < [7, 0, 0] && !info.is_empty();
        let mut min_replicas = is_ignored.then_some(0);
        if is_ignored && info_field(&info, "min_slaves_good_slaves").is_some() {
            let setting = self.ask(Request::of(["CONFIG", "GET", "min-slaves-to-write"])).await?;
            let count = setting
                .replies()
                .next()
                .and_then(|reply| reply.elements().nth(1)?.as_str()?.parse().ok());
            // INFO has that field only if at least one is needed.
            min_replicas = count.or(Some(1));
        }
        let snapshot = Arc::new(ServerSnapshot {
            taken,
            server_millis,
            eviction: parse_eviction(&info),
            policy: EvictionPolicy::from_info(&info),
            has_all_keys,
            min_replicas,
        });
        *lock(&self.state::<ScriptCache>().snapshot) = Some(snapshot.clone());
        Ok(snapshot)
    }
}

fn parse_eviction(info: &str) -> Option<Eviction> {
    let field = |name| info_field(info, name);
    Some(Eviction {
        run_id: field("run_id")?.to_owned(),
        evicted_keys: field("evicted_keys")?.to_owned(),
        is_possible: field("maxmemory")? != "0" && field("maxmemory_policy")? != "noeviction",
    })
}

/// The reply of `TIME`, in milliseconds.
pub(super) fn parse_time(reply: Reply<'_>) -> Option<u64> {
    let mut parts = reply.elements().map(|part| u64::try_from(integer(part.as_bytes()?)?).ok());
    parts.next()??.checked_mul(1000)?.checked_add(parts.next()?? / 1000)
}
