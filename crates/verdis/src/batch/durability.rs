//! Waiting for replicas and the append-only file.

use std::time::Duration;

use crate::connection::Request;
use crate::receipt::millis;
use crate::resp::{Frames, Reply};
use crate::topology::Routes;
use crate::verdict::Error;

/// The timeout of a wait that follows one which fell short, so that a missing replica does not stall a job.
const SHORT_WAIT: Duration = Duration::from_millis(50);

/// How safe writes should be before they are reported, in place of the default wait for all replicas.
///
/// The wait runs on the connection that wrote. Falling short undoes nothing and changes no verdict:
/// it shows in [`Operation::is_durable`](crate::Operation::is_durable).
///
/// ```no_run
/// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
/// let mut batch = verdis::Batch::from(verdis::redis::Cmd::incr("balance", 25));
/// batch.durability(verdis::Durability::replicas(1));
/// let is_safe = client.run(batch).await.iter().all(|one| one.is_durable() == Some(true));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Durability {
    replicas: u32,
    fsync: bool,
    timeout: Duration,
}

impl Durability {
    /// Waits, for up to 2 seconds, until this many replicas have the writes (`WAIT`). With 0 it waits for none.
    pub fn replicas(replicas: u32) -> Self {
        Self { replicas, fsync: false, timeout: Duration::from_secs(2) }
    }

    /// Also waits until the master and those replicas have synced their append-only files
    /// (`WAITAOF`, from Redis 7.2). Use it with 0 replicas on a lone server.
    pub fn fsync(mut self, fsync: bool) -> Self {
        self.fsync = fsync;
        self
    }

    /// The longest wait.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub(crate) fn check(self, routes: &Routes) -> Result<(), Error> {
        let message = "waiting for fsync needs WAITAOF, which came with Redis 7.2";
        if self.fsync { routes.require([7, 2, 0], message) } else { Ok(()) }
    }

    /// Appends the one command that waits.
    pub(crate) fn push(self, request: &mut Request, fell_short: bool) {
        let timeout =
            if fell_short && !self.fsync { self.timeout.min(SHORT_WAIT) } else { self.timeout };
        // To the server, 0 means for ever.
        let (replicas, wait) =
            (self.replicas.to_string(), millis(timeout).clamp(1, u64::from(u32::MAX)).to_string());
        if self.fsync {
            request.push(["WAITAOF", "1", &replicas, &wait]);
        } else {
            request.push(["WAIT", &replicas, &wait]);
        }
        request.has_own_wait = self.replicas > 0 || !self.fsync;
        request.block_time = request.block_time.saturating_add(timeout);
    }

    /// Judges the reply at `index`. `None` if it did not arrive.
    pub(crate) fn is_met(self, mut replies: Frames<'_>, index: usize) -> Option<bool> {
        let reply = replies.nth(index)?;
        let at_least = |reply: Option<Reply<'_>>, count: u32| {
            reply.and_then(Reply::as_int) >= Some(i64::from(count))
        };
        let mut counts = reply.elements();
        Some(if self.fsync {
            at_least(counts.next(), 1) && at_least(counts.next(), self.replicas)
        } else {
            at_least(Some(reply), self.replicas)
        })
    }
}
