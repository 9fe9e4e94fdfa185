//! An attempt's leased connection: what is sent on it before the commit, and what its replies mean.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use bytes::Bytes;

use super::tx::{AttemptSettings, Interruption, Tx};
use crate::batch::Batch;
use crate::connection::{Connection, Delivery, Pending, Purpose, Request};
use crate::receipt::{Claim, Mode, ReceiptAnswer};
use crate::resp::Reply;
use crate::topology::{Lease, Node, Redirect};
use crate::verdict::{Cause, Error, Failure, Refusal};

/// Whether client tracking has been turned on for a connection.
#[derive(Default)]
struct Tracking(AtomicBool);

/// The one connection that carries an attempt from WATCH to EXEC.
pub(super) struct Pinned {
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
    /// Sends WATCH for the new ones among `keys`, then `reads`. The first call opens the connection.
    pub(super) async fn send(
        &mut self,
        keys: &[&[u8]],
        watches: bool,
        reads: &Batch,
    ) -> Result<(), Interruption> {
        let is_first = self.pinned.is_none();
        self.check_slots(keys)?;
        let mut request = Request::default();
        let opening = if is_first {
            Some(self.open(keys.first().copied(), &mut request).await?)
        } else {
            None
        };
        let Some(pinned) = &self.pinned else { return Ok(()) };
        if pinned.is_asking && !is_first && keys.iter().any(|key| !self.watched_set.contains(*key))
        {
            let error = Error::new(
                Cause::Unreachable,
                "the slot is migrating, and only some of the keys are known to have moved",
            );
            return Err(Interruption::Retry(error, None));
        }
        let watched: Vec<_> = keys
            .iter()
            .filter(|key| watches && self.watched_set.insert(key.to_vec()))
            .map(|key| key.to_vec())
            .collect();
        let transaction = &self.plan.transaction;
        let tag = self.plan.routes.tag(pinned.slot);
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
            let is_loaded = pinned.lease.connection.has_script();
            self.plan.call(Mode::Look, pinned.slot).encode(is_loaded, &mut request);
        }
        request.push_encoded(reads.encoded(0..reads.len()), reads.len());
        if request.commands > 0 {
            let pending = pinned.lease.connection.send(if pinned.is_asking {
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

    /// Makes sure that the connection is open, and that these keys are in its slot.
    pub(super) async fn pin(&mut self, keys: &[&[u8]]) -> Result<(), Interruption> {
        self.check_slots(keys)?;
        if self.pinned.is_none() {
            self.send(keys, false, &Batch::new()).await?;
        }
        self.drain().await.map(drop)
    }

    fn check_slots(&self, keys: &[&[u8]]) -> Result<(), Interruption> {
        let mut slots = keys.iter().map(|key| self.plan.routes.slot(key));
        let pinned = self.slot.or_else(|| slots.next());
        if slots.all(|slot| Some(slot) == pinned) {
            return Ok(());
        }
        let message = "a transaction's keys must be in one slot; give them one hash tag, as in {user:7}:balance and {user:7}:orders";
        Err(Interruption::Fatal(Error::invalid(message).with_code("CROSSSLOT")))
    }

    async fn open(
        &mut self,
        key: Option<&[u8]>,
        request: &mut Request,
    ) -> Result<Opening, Interruption> {
        let AttemptSettings { transaction, routes, redirect, .. } = &self.plan;
        let slot = key.map_or(0, |key| routes.slot(key));
        let Redirect { node, asking } = redirect
            .clone()
            .unwrap_or_else(|| Redirect { node: routes.owner(slot).clone(), asking: false });
        let receipts = &transaction.context.receipts;
        let user_id = transaction.once.as_deref().filter(|_| !transaction.is_id_private);
        if let Some(id) = user_id.filter(|_| routes.is_cluster()) {
            let claim = Claim { id, slot, takes_failed: false, needs_no_memory: false };
            let claimed = receipts.claim(&transaction.context.topology, vec![claim]).await;
            claimed.map_err(|error| self.failed(error))?;
        }
        let tracking = transaction.explains && !routes.is_older_than([6, 0, 0]);
        let lease = node
            .lease(Purpose::transaction(transaction.database, tracking))
            .await
            .map_err(|error| self.failed(error))?;
        if user_id.is_some() {
            let server = lease.connection.snapshot().await.map_err(|error| self.failed(error))?;
            receipts.check_kept("its receipt", server.policy).map_err(Interruption::Fatal)?;
        }
        let multi = lease
            .connection
            .probe_multi()
            .await
            .map_err(|error| self.failed(error))?
            .clone()
            .map_err(Interruption::Fatal)?;
        // The ACL may have changed since the probe, and writes behind a refused MULTI would run unguarded.
        if !asking {
            request.push(["MULTI"]);
            request.push([multi.closer]);
        }
        let starts_tracking = tracking
            && !asking
            && !lease.connection.state::<Tracking>().0.swap(true, Ordering::Relaxed);
        if starts_tracking {
            request.push(["CLIENT", "TRACKING", "ON"]);
        }
        self.slot = Some(slot);
        self.pinned = Some(Pinned { lease, node, slot, is_asking: asking });
        Ok(Opening { probes: !asking, starts_tracking })
    }

    /// Takes in every outstanding request, and returns the replies to the last one's reads.
    /// Dropping the future loses nothing.
    pub(super) async fn drain(&mut self) -> Result<Bytes, Interruption> {
        let mut reads = Bytes::new();
        while let Some(next) = self.outstanding.front_mut() {
            let delivery = (&mut next.pending).await;
            let Some(request) = self.outstanding.pop_front() else { break };
            let delivery = delivery.complete().map_err(|error| self.failed(error))?;
            let is_asking = self.pinned.as_ref().is_some_and(|pinned| pinned.is_asking);
            reads = self
                .take_in(&request, &if is_asking { delivery.without_asking() } else { delivery })?;
        }
        Ok(reads)
    }

    fn take_in(
        &mut self,
        request: &Outstanding,
        delivery: &Delivery,
    ) -> Result<Bytes, Interruption> {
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
            if let Some(interruption) = reply.and_then(|reply| self.moved_keys(request, reply)) {
                return Err(interruption);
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
        if request.opening.is_some() && self.plan.transaction.once.is_some() {
            let reply = replies
                .next()
                .ok_or_else(|| Interruption::Fatal(Error::unexpected("the receipt script")))?;
            match ReceiptAnswer::parse(reply) {
                ReceiptAnswer::Absent => {
                    if let Some(open) = self.connection() {
                        open.note_script(true);
                    }
                }
                ReceiptAnswer::Refused(line) => {
                    return Err(self.refused("the receipt script", line));
                }
                _ => return Err(Interruption::Receipt(delivery.bytes.slice_ref(reply.raw()))),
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
        self.pinned.as_ref().map(|pinned| &pinned.lease.connection)
    }

    fn require<'a>(&self, step: &str, reply: Option<Reply<'a>>) -> Result<Reply<'a>, Interruption> {
        let reply = reply.ok_or_else(|| Interruption::Fatal(Error::unexpected(step)))?;
        reply.as_error().map_or(Ok(reply), |line| Err(self.refused(step, line)))
    }

    /// Only an ASK for the declared keys shows that the importing node speaks for them. After any
    /// other, it would call a key missing that has not moved yet.
    fn moved_keys(&self, request: &Outstanding, reply: Reply<'_>) -> Option<Interruption> {
        let AttemptSettings { transaction, routes, .. } = &self.plan;
        let line = reply
            .as_error()
            .filter(|_| request.opening.is_some() && !transaction.keys.is_empty())?;
        let refusal = Failure::of_own_step(line)
            .refusal()
            .filter(|refusal| matches!(refusal, Refusal::Ask(_)) && routes.is_cluster())?;
        let redirect = transaction.context.topology.apply_refusal(
            routes,
            &self.pinned.as_ref()?.node,
            &refusal,
        );
        Some(Interruption::Retry(Error::refused("WATCH", line), redirect))
    }

    fn follows(&self, refusal: &Refusal) -> bool {
        match refusal {
            Refusal::Moved(_) | Refusal::Ask(_) | Refusal::Unsettled => {
                self.plan.routes.fails_over()
            }
            Refusal::NotMaster => self.plan.routes.may_find_master(),
            Refusal::Overloaded | Refusal::NoScript => false,
        }
    }

    pub(super) fn refused(&self, step: &str, line: &[u8]) -> Interruption {
        let error = Error::refused(step, line);
        match Failure::of_own_step(line).refusal() {
            Some(refusal) => self.redirected(&refusal, error),
            None => Interruption::Fatal(error),
        }
    }

    pub(super) fn redirected(&self, refusal: &Refusal, error: Error) -> Interruption {
        let topology = &self.plan.transaction.context.topology;
        match &self.pinned {
            Some(pinned) if self.follows(refusal) => {
                let redirect = topology.apply_refusal(&self.plan.routes, &pinned.node, refusal);
                Interruption::Retry(error, redirect.filter(|redirect| !redirect.asking))
            }
            Some(pinned) if *refusal == Refusal::NoScript => {
                pinned.lease.connection.note_script(false);
                Interruption::Retry(error, None)
            }
            Some(pinned) if *refusal == Refusal::NotMaster => {
                topology.apply_refusal(&self.plan.routes, &pinned.node, refusal);
                Interruption::Fatal(error)
            }
            _ => Interruption::Fatal(error),
        }
    }

    pub(super) fn failed(&self, error: Error) -> Interruption {
        if !error.cause().is_transient() {
            return Interruption::Fatal(error);
        }
        self.plan.routes.mark_stale();
        Interruption::Retry(error, None)
    }

    /// Ends an attempt that sent no EXEC. A connection in any doubt is closed and not reused.
    pub(super) async fn unwatch(&mut self) {
        let Some(pinned) = self.pinned.take().filter(|_| self.outstanding.is_empty()) else {
            return;
        };
        let answer = pinned.lease.connection.ask(Request::of(["UNWATCH"])).await;
        if answer
            .is_ok_and(|answer| answer.replies().next().is_some_and(|reply| reply.is_status("OK")))
        {
            pinned.lease.release();
        }
    }
}

pub(super) fn push_with_keys(request: &mut Request, name: &str, keys: &[Vec<u8>]) {
    request.push(
        [name.as_bytes()].into_iter().chain(keys.iter().map(Vec::as_slice)).collect::<Vec<_>>(),
    );
}
