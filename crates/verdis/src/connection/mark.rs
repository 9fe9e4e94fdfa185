//! What scripts must know of a server, as read at a known moment.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::{Connection, Request, info_field, lock};
use crate::resp::{Reply, integer};
use crate::verdict::{Cause, Error};

/// An old count only makes more resends unprovable, so it is renewed often where it moves.
const LIFE_WHILE_EVICTING: Duration = Duration::from_secs(1);
const LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(crate) struct Eviction {
    pub(crate) run_id: String,
    pub(crate) evicted_keys: String,
    pub(crate) is_possible: bool,
}

/// A part is `None` if the ACL denies the command that tells it.
#[derive(Debug)]
pub(crate) struct Mark {
    taken: Instant,
    server_millis: Option<u64>,
    pub(crate) eviction: Option<Eviction>,
    /// The ACL lets this user read and write any key.
    pub(crate) has_all_keys: bool,
    /// `min-replicas-to-write`, if it is set on a server whose scripts ignore it.
    pub(crate) min_replicas: Option<u32>,
}

/// What is remembered of a connection.
#[derive(Default)]
struct Known {
    mark: Mutex<Option<Arc<Mark>>>,
    has_script: AtomicBool,
}

impl Mark {
    /// The server's time now. It errs early, by the way back of the reply.
    pub(crate) fn server_millis(&self) -> Option<u64> {
        let elapsed = u64::try_from(self.taken.elapsed().as_millis()).ok()?;
        self.server_millis?.checked_add(elapsed)
    }

    fn is_fresh(&self) -> bool {
        let evicts = self.eviction.as_ref().is_some_and(|eviction| eviction.is_possible);
        self.taken.elapsed() < if evicts { LIFE_WHILE_EVICTING } else { LIFE }
    }
}

impl Connection {
    /// Whether the receipt script has run on it, so that EVALSHA will most likely do.
    pub(crate) fn has_script(&self) -> bool {
        self.state::<Known>().has_script.load(Ordering::Relaxed)
    }

    pub(crate) fn note_script(&self, is_loaded: bool) {
        self.state::<Known>().has_script.store(is_loaded, Ordering::Relaxed);
    }

    fn fresh_mark(&self) -> Option<Arc<Mark>> {
        lock(&self.state::<Known>().mark).clone().filter(|mark| mark.is_fresh())
    }

    pub(crate) fn forget_mark(&self) {
        *lock(&self.state::<Known>().mark) = None;
    }

    pub(crate) async fn mark(&self) -> Result<Arc<Mark>, Error> {
        if let Some(mark) = self.fresh_mark() {
            return Ok(mark);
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
        let mut min_replicas = None;
        if self.greeting.version < [7, 0, 0]
            && info_field(&info, "min_slaves_good_slaves").is_some()
        {
            let setting = self.ask(Request::of(["CONFIG", "GET", "min-slaves-to-write"])).await?;
            let count = setting
                .replies()
                .next()
                .and_then(|reply| reply.elements().nth(1)?.as_str()?.parse().ok());
            // INFO has that field only if at least one is needed.
            min_replicas = count.or(Some(1));
        }
        let eviction = parse_eviction(&info);
        let mark = Arc::new(Mark { taken, server_millis, eviction, has_all_keys, min_replicas });
        *lock(&self.state::<Known>().mark) = Some(mark.clone());
        Ok(mark)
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
fn parse_time(reply: Reply<'_>) -> Option<u64> {
    let mut parts = reply.elements().map(|part| u64::try_from(integer(part.as_bytes()?)?).ok());
    parts.next()??.checked_mul(1000)?.checked_add(parts.next()?? / 1000)
}
