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
use crate::topology::{Lease, Redirect};
use crate::verdict::{Cause, Error, Failure, Refusal};

/// Whether client tracking has been turned on for a connection.
#[derive(Default)]
struct Tracking(AtomicBool);

/// The one connection that carries an attempt from WATCH to EXEC.
pub(super) struct Pinned {
    pub(super) lease: Lease,
    pub(super) slot: u16,
    pub(super) is_asking: bool,
}

/// A request whose replies were not looked at yet, and what is in it.
pub(super) struct Outstanding {
    pending: Pending,
    sent: Instant,
    /// It is the attempt's first, so it probes MULTI and looks for the receipt.
    is_first: bool,
    starts_tracking: bool,
    watched: Vec<Vec<u8>>,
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
        let starts_tracking = is_first && self.open(keys.first().copied(), &mut request).await?;
        let Some(pinned) = &self.pinned else { return Ok(()) };
        let has_new_key = || keys.iter().any(|key| !self.watched_set.contains(*key));
        if pinned.is_asking && !is_first && has_new_key() {
            let message =
                "the slot is migrating, and only some of the keys are known to have moved";
            return Err(Interruption::Retry(Error::new(Cause::Unreachable, message), None));
        }
        let new = keys.iter().filter(|key| watches && self.watched_set.insert(key.to_vec()));
        let watched: Vec<_> = new.map(|key| key.to_vec()).collect();
        let transaction = &self.plan.transaction;
        let tag = self.plan.routes.tag(pinned.slot);
        if !watched.is_empty() {
            push_with_keys(&mut request, "WATCH", &watched);
        }
        for key in watched.iter().filter(|_| self.explains()) {
            // Any read registers the key for tracking.
            request.push([b"PTTL", key.as_slice()]);
            let trail = transaction.context.audit.key(tag, key);
            request.push([b"XREVRANGE", trail.as_slice(), b"+", b"-", b"COUNT", b"1"]);
        }
        if is_first && transaction.once.is_some() {
            let is_loaded = pinned.lease.connection.has_script();
            self.plan.call(Mode::Look, pinned.slot).encode(is_loaded, &mut request);
        }
        request.push_encoded(reads.encoded(0..reads.len()), reads.len());
        if request.commands > 0 {
            let request = if pinned.is_asking { request.asking() } else { request };
            let (pending, sent) = (pinned.lease.connection.send(request), Instant::now());
            self.watched.extend(watched.iter().cloned());
            let outstanding = Outstanding { pending, sent, is_first, starts_tracking, watched };
            self.outstanding.push_back(outstanding);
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

    /// Leases the connection. Returns whether it has added CLIENT TRACKING to `request`.
    async fn open(
        &mut self,
        key: Option<&[u8]>,
        request: &mut Request,
    ) -> Result<bool, Interruption> {
        let AttemptSettings { transaction, routes, redirect, .. } = &self.plan;
        let slot = key.map_or(0, |key| routes.slot(key));
        let Redirect { node, asking } = routes.destination(slot, redirect.clone());
        let failed = |error| self.failed(error);
        let receipts = &transaction.context.receipts;
        let user_id = transaction.user_id();
        if let Some(id) = user_id.filter(|_| routes.is_cluster()) {
            let claim = Claim { id, slot, takes_failed: false, needs_no_memory: false };
            receipts.claim(&transaction.context.topology, vec![claim]).await.map_err(failed)?;
        }
        let tracking = transaction.explains && !routes.is_older_than([6, 0, 0]);
        let purpose = Purpose::transaction(transaction.database, tracking);
        let lease = node.lease(purpose).await.map_err(failed)?;
        if user_id.is_some() {
            let server = lease.connection.snapshot().await.map_err(failed)?;
            receipts.check_kept("its receipt", server.policy).map_err(Interruption::Fatal)?;
        }
        let multi = lease.connection.probe_multi().await.map_err(failed)?;
        let end_of_multi = multi.map_err(Interruption::Fatal)?;
        // The ACL may have changed since the probe, and writes behind a refused MULTI would run unguarded.
        if !asking {
            request.push(["MULTI"]);
            request.push([end_of_multi]);
        }
        let starts_tracking = tracking
            && !asking
            && !lease.connection.state::<Tracking>().0.swap(true, Ordering::Relaxed);
        if starts_tracking {
            request.push(["CLIENT", "TRACKING", "ON"]);
        }
        self.slot = Some(slot);
        self.pinned = Some(Pinned { lease, slot, is_asking: asking });
        Ok(starts_tracking)
    }

    /// Takes in every outstanding request, and returns the replies to the last one's reads.
    /// Dropping the future loses nothing.
    pub(super) async fn drain(&mut self) -> Result<Bytes, Interruption> {
        let mut reads = Bytes::new();
        while let Some(next) = self.outstanding.front_mut() {
            let delivery = (&mut next.pending).await;
            let Some(request) = self.outstanding.pop_front() else { break };
            let delivery = delivery.complete().map_err(|error| self.failed(error))?;
            let delivery = if self.is_asking() { delivery.without_asking() } else { delivery };
            reads = self.read_replies(&request, &delivery)?;
        }
        Ok(reads)
    }

    fn read_replies(
        &mut self,
        request: &Outstanding,
        delivery: &Delivery,
    ) -> Result<Bytes, Interruption> {
        let mut replies = delivery.replies();
        if request.is_first && !self.is_asking() {
            self.require("MULTI", replies.next())?;
            self.require("the end of an empty MULTI", replies.next())?;
        }
        // Where tracking is denied, conflicts just name fewer keys.
        if request.starts_tracking {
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
        if request.is_first && self.plan.transaction.once.is_some() {
            let missing = || Interruption::Fatal(Error::unexpected("the receipt script"));
            let reply = replies.next().ok_or_else(missing)?;
            match ReceiptAnswer::parse(reply) {
                ReceiptAnswer::Absent => self.note_script(true),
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
        let reads = |first: Reply<'_>| delivery.bytes.slice(first.offset_in(&delivery.bytes)..);
        Ok(replies.next().map(reads).unwrap_or_default())
    }

    pub(super) fn is_asking(&self) -> bool {
        self.pinned.as_ref().is_some_and(|pinned| pinned.is_asking)
    }

    pub(super) fn note_script(&self, is_loaded: bool) {
        if let Some(connection) = self.connection() {
            connection.note_script(is_loaded);
        }
    }

    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        self.pinned.as_ref().map(|pinned| &pinned.lease.connection)
    }

    fn require<'a>(&self, step: &str, reply: Option<Reply<'a>>) -> Result<Reply<'a>, Interruption> {
        let reply = reply.ok_or_else(|| Interruption::Fatal(Error::unexpected(step)))?;
        reply.as_error().map_or(Ok(reply), |line| Err(self.refused(step, line)))
    }

    /// Follows an ASK only if it answers the WATCH of the declared keys, which proves that they have all
    /// moved. Otherwise the importing node could report a key as missing that has not moved yet.
    fn moved_keys(&self, request: &Outstanding, reply: Reply<'_>) -> Option<Interruption> {
        let AttemptSettings { transaction, routes, .. } = &self.plan;
        let (line, node) = (reply.as_error()?, self.pinned.as_ref()?.lease.node());
        let refusal @ Refusal::Ask(_) = Failure::of_own_step(line).refusal()? else { return None };
        if !request.is_first || transaction.keys.is_empty() || !routes.is_cluster() {
            return None;
        }
        let redirect = transaction.context.topology.apply_refusal(routes, node, &refusal);
        Some(Interruption::Retry(Error::refused("WATCH", line), redirect))
    }

    fn follows(&self, refusal: &Refusal) -> bool {
        match refusal {
            Refusal::Moved(_) | Refusal::Ask(_) | Refusal::Unsettled => {
                self.plan.routes.fails_over()
            }
            Refusal::NotMaster => self.plan.routes.may_find_master(),
            Refusal::NotReady | Refusal::NoScript => false,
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
        let Some(Pinned { lease, .. }) = &self.pinned else { return Interruption::Fatal(error) };
        let learn =
            || self.context().topology.apply_refusal(&self.plan.routes, lease.node(), refusal);
        match refusal {
            _ if self.follows(refusal) => {
                Interruption::Retry(error, learn().filter(|redirect| !redirect.asking))
            }
            Refusal::NoScript => {
                self.note_script(false);
                Interruption::Retry(error, None)
            }
            Refusal::NotMaster => {
                learn();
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
        let is_ok = |reply: Reply<'_>| reply.is_status("OK");
        if answer.is_ok_and(|answer| answer.replies().next().is_some_and(is_ok)) {
            pinned.lease.release();
        }
    }
}

pub(super) fn push_with_keys(request: &mut Request, name: &str, keys: &[Vec<u8>]) {
    let keys = keys.iter().map(Vec::as_slice);
    request.push(Vec::from_iter([name.as_bytes()].into_iter().chain(keys)));
}
