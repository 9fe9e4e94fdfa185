//! The server's clock and eviction count at a known moment.

use std::sync::Arc;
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
    pub(crate) fn fresh_mark(&self) -> Option<Arc<Mark>> {
        lock(&self.mark).clone().filter(|mark| mark.is_fresh())
    }

    pub(crate) fn forget_mark(&self) {
        *lock(&self.mark) = None;
    }

    pub(crate) async fn mark(&self) -> Result<Arc<Mark>, Error> {
        if let Some(mark) = self.fresh_mark() {
            return Ok(mark);
        }
        let mut request = Request::of(["INFO"]);
        request.push(["TIME"]);
        let delivery = self.ask(request).await?;
        let mut replies = delivery.replies();
        let mut allowed = |step| match Error::check(step, replies.next()) {
            Err(error) if error.cause() != Cause::Denied => Err(error),
            reply => Ok(reply.ok()),
        };
        let eviction = allowed("INFO")?.and_then(parse_eviction);
        let server_millis = allowed("TIME")?.and_then(parse_time);
        let mark = Arc::new(Mark { taken: Instant::now(), server_millis, eviction });
        *lock(&self.mark) = Some(mark.clone());
        Ok(mark)
    }
}

fn parse_eviction(reply: Reply<'_>) -> Option<Eviction> {
    let info = String::from_utf8_lossy(reply.as_bytes()?);
    let field = |name| info_field(&info, name);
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
