//! An attempt's leased connection: what is sent on it before the commit, and what its replies mean.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tokio::time::Instant;

use super::tx::{Setting, Spoil, Tx};
use crate::batch::Batch;
use crate::connection::{Connection, Delivery, Pending, Purpose, Request};
use crate::receipt::{Answer, Mode, Steps};
use crate::resp::Reply;
use crate::topology::{Lease, Node, Redirect};
use crate::verdict::{Cause, Error, Failure, Refusal};

pub(super) struct Session {
    pub(super) lease: Lease,
    pub(super) node: Arc<Node>,
    pub(super) slot: u16,
    pub(super) is_asking: bool,
}

/// A request whose replies were not looked at yet, and what is in it.
pub(super) struct Outstanding {
    pending: Pending,
    sent: Instant,
    opening: Option<Opening>,
    watched: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
struct Opening {
    probes: bool,
    starts_tracking: bool,
}

impl Tx {
    /// Sends WATCH for the new ones among `keys`, then `reads`. The first call opens the session.
    pub(super) async fn send(
        &mut self,
        keys: &[&[u8]],
        watches: bool,
        reads: &Batch,
    ) -> Result<(), Spoil> {
        let is_first = self.session.is_none();
        self.check_slots(keys)?;
        let mut request = Request::default();
        let opening = if is_first {
            Some(self.open(keys.first().copied(), &mut request).await?)
        } else {
            None
        };
        let Some(session) = &self.session else { return Ok(()) };
        if session.is_asking && !is_first && keys.iter().any(|key| !self.watched_set.contains(*key))
        {
            let error = Error::new(
                Cause::Unreachable,
                "the slot is migrating, and only some of the keys are known to have moved",
            );
            return Err(Spoil::Retry(error, None));
        }
        let watched: Vec<_> = keys
            .iter()
            .filter(|key| watches && self.watched_set.insert(key.to_vec()))
            .map(|key| key.to_vec())
            .collect();
        let transaction = &self.setting.transaction;
        let tag = self.setting.routes.tag(session.slot);
        if !watched.is_empty() {
            push_with_keys(&mut request, "WATCH", &watched);
        }
        for key in watched.iter().filter(|_| self.explains()) {
            // Any read registers the key for tracking.
            request.push([b"PTTL", key.as_slice()]);
            request.push([
                b"XREVRANGE",
                transaction.context.audit.key(tag, key).as_slice(),
                b"+",
                b"-",
                b"COUNT",
                b"1",
            ]);
        }
        if is_first && transaction.once.is_some() {
            let is_loaded = session.lease.connection.script_loaded.load(Ordering::Relaxed);
            self.setting.call(Mode::Look, session.slot).encode(
                &Steps::default(),
                is_loaded,
                &mut request,
            );
        }
        request.push_encoded(reads.encoded(0..reads.len()), reads.len());
        if request.commands > 0 {
            let pending = session.lease.connection.send(if session.is_asking {
                request.asking()
            } else {
                request
            });
            self.watched.extend(watched.iter().cloned());
            self.outstanding.push_back(Outstanding {
                pending,
                sent: Instant::now(),
                opening,
                watched,
            });
        }
        Ok(())
    }

    /// Makes sure that the session is open, and that these keys are in its slot.
    pub(super) async fn pin(&mut self, keys: &[&[u8]]) -> Result<(), Spoil> {
        self.check_slots(keys)?;
        if self.session.is_none() {
            self.send(keys, false, &Batch::new()).await?;
        }
        self.drain().await.map(drop)
    }

    fn check_slots(&self, keys: &[&[u8]]) -> Result<(), Spoil> {
        let mut slots = keys.iter().map(|key| self.setting.routes.slot(key));
        let pinned = self.slot.or_else(|| slots.next());
        if slots.all(|slot| Some(slot) == pinned) {
            return Ok(());
        }
        let message = "a transaction's keys must be in one slot; give them one hash tag, as in {user:7}:balance and {user:7}:orders";
        Err(Spoil::Fatal(Error::invalid(message).with_code("CROSSSLOT")))
    }

    async fn open(&mut self, key: Option<&[u8]>, request: &mut Request) -> Result<Opening, Spoil> {
        let Setting { transaction, routes, redirect, .. } = &self.setting;
        let slot = key.map_or(0, |key| routes.slot(key));
        let Redirect { node, asking } = redirect
            .clone()
            .unwrap_or_else(|| Redirect { node: routes.owner(slot).clone(), asking: false });
        let tracking = transaction.explains && !routes.is_older_than([6, 0, 0]);
        let lease = node
            .lease(Purpose { database: transaction.database, tracking, page_bytes: None })
            .await
            .map_err(|error| self.failed(error))?;
        let multi = lease
            .connection
            .probe_multi()
            .await
            .map_err(|error| self.failed(error))?
            .clone()
            .map_err(Spoil::Fatal)?;
        // The ACL may have changed since the probe, and writes behind a refused MULTI would run unguarded.
        if !asking {
            request.push(["MULTI"]);
            request.push([multi.closer]);
        }
        let starts_tracking =
            tracking && !asking && !lease.connection.is_tracking.swap(true, Ordering::Relaxed);
        if starts_tracking {
            request.push(["CLIENT", "TRACKING", "ON"]);
        }
        self.slot = Some(slot);
        self.session = Some(Session { lease, node, slot, is_asking: asking });
        Ok(Opening { probes: !asking, starts_tracking })
    }

    /// Takes in every outstanding request, and returns the replies to the last one's reads.
    /// Dropping the future loses nothing.
    pub(super) async fn drain(&mut self) -> Result<Bytes, Spoil> {
        let mut reads = Bytes::new();
        while let Some(next) = self.outstanding.front_mut() {
            let delivery = (&mut next.pending).await;
            let Some(request) = self.outstanding.pop_front() else { break };
            let delivery = delivery.complete().map_err(|error| self.failed(error))?;
            let is_asking = self.session.as_ref().is_some_and(|session| session.is_asking);
            reads = self
                .take_in(&request, &if is_asking { delivery.without_asking() } else { delivery })?;
        }
        Ok(reads)
    }

    fn take_in(&mut self, request: &Outstanding, delivery: &Delivery) -> Result<Bytes, Spoil> {
        let mut replies = delivery.replies();
        if request.opening.is_some_and(|opening| opening.probes) {
            self.require("MULTI", replies.next())?;
            self.require("the end of an empty MULTI", replies.next())?;
        }
        // Where tracking is denied, conflicts just name fewer keys.
        if request.opening.is_some_and(|opening| opening.starts_tracking) {
            replies.next();
        }
        let mut watch_start = 0;
        if !request.watched.is_empty() {
            let reply = replies.next();
            if let Some(spoil) = reply.and_then(|reply| self.moved_keys(request, reply)) {
                return Err(spoil);
            }
            watch_start = self.require("WATCH", reply)?.offset_in(&delivery.bytes);
        }
        if self.explains() {
            self.evidence.listen(delivery, 0..watch_start);
            request.watched.iter().for_each(|key| {
                self.evidence.watch(key, request.sent, replies.next(), replies.next())
            });
            self.evidence.listen(delivery, watch_start..delivery.bytes.len());
        }
        if request.opening.is_some() && self.setting.transaction.once.is_some() {
            let reply = replies
                .next()
                .ok_or_else(|| Spoil::Fatal(Error::unexpected("the receipt script")))?;
            match Answer::parse(reply) {
                Answer::Absent => {
                    _ = self
                        .connection()
                        .inspect(|open| open.script_loaded.store(true, Ordering::Relaxed))
                }
                Answer::Refused(line) => return Err(self.refused("the receipt script", line)),
                _ => return Err(Spoil::Receipt(delivery.bytes.slice_ref(reply.raw()))),
            }
        }
        let is_redirect = |line: &&[u8]| {
            Failure::of_own_step(line).refusal().is_some_and(|refusal| self.follows(&refusal))
        };
        if let Some(line) = replies.clone().filter_map(Reply::as_error).find(is_redirect) {
            return Err(self.refused("a read", line));
        }
        Ok(replies
            .next()
            .map(|first| delivery.bytes.slice(first.offset_in(&delivery.bytes)..))
            .unwrap_or_default())
    }

    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        self.session.as_ref().map(|session| &session.lease.connection)
    }

    fn require<'a>(&self, step: &str, reply: Option<Reply<'a>>) -> Result<Reply<'a>, Spoil> {
        let reply = reply.ok_or_else(|| Spoil::Fatal(Error::unexpected(step)))?;
        reply.as_error().map_or(Ok(reply), |line| Err(self.refused(step, line)))
    }

    /// Only an ASK for the declared keys shows that the importing node speaks for them. After any
    /// other, it would call a key missing that has not moved yet.
    fn moved_keys(&self, request: &Outstanding, reply: Reply<'_>) -> Option<Spoil> {
        let Setting { transaction, routes, .. } = &self.setting;
        let line = reply
            .as_error()
            .filter(|_| request.opening.is_some() && !transaction.keys.is_empty())?;
        let refusal = Failure::of_own_step(line)
            .refusal()
            .filter(|refusal| matches!(refusal, Refusal::Ask(_)) && routes.is_cluster())?;
        let redirect =
            transaction.context.topology.heed(routes, &self.session.as_ref()?.node, &refusal);
        Some(Spoil::Retry(Error::refused("WATCH", line), redirect))
    }

    fn follows(&self, refusal: &Refusal) -> bool {
        !matches!(refusal, Refusal::Overloaded | Refusal::NoScript)
            && self.setting.routes.fails_over()
    }

    pub(super) fn refused(&self, step: &str, line: &[u8]) -> Spoil {
        let error = Error::refused(step, line);
        match Failure::of_own_step(line).refusal() {
            Some(refusal) => self.redirected(&refusal, error),
            None => Spoil::Fatal(error),
        }
    }

    pub(super) fn redirected(&self, refusal: &Refusal, error: Error) -> Spoil {
        let topology = &self.setting.transaction.context.topology;
        match &self.session {
            Some(session) if self.follows(refusal) => {
                let redirect = topology.heed(&self.setting.routes, &session.node, refusal);
                Spoil::Retry(error, redirect.filter(|redirect| !redirect.asking))
            }
            Some(session) if *refusal == Refusal::NoScript => {
                session.lease.connection.script_loaded.store(false, Ordering::Relaxed);
                Spoil::Retry(error, None)
            }
            _ => Spoil::Fatal(error),
        }
    }

    pub(super) fn failed(&self, error: Error) -> Spoil {
        if !error.cause().is_transient() {
            return Spoil::Fatal(error);
        }
        self.setting.routes.mark_stale();
        Spoil::Retry(error, None)
    }

    /// Ends an attempt that sent no EXEC. A connection in any doubt is closed and not reused.
    pub(super) async fn unwatch(&mut self) {
        let Some(session) = self.session.take().filter(|_| self.outstanding.is_empty()) else {
            return;
        };
        let answer = session.lease.connection.ask(Request::of(["UNWATCH"])).await;
        if answer
            .is_ok_and(|answer| answer.replies().next().is_some_and(|reply| reply.is_status("OK")))
        {
            session.lease.release();
        }
    }
}

pub(super) fn push_with_keys(request: &mut Request, name: &str, keys: &[Vec<u8>]) {
    request.push(
        [name.as_bytes()].into_iter().chain(keys.iter().map(Vec::as_slice)).collect::<Vec<_>>(),
    );
}
