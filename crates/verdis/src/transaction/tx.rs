//! The read phase of one attempt, on its leased connection.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use redis::aio::ConnectionLike;
use redis::{Cmd, ErrorKind, Pipeline, RedisError, RedisFuture, RedisResult, Value};
use tokio::time::Instant;

use super::Transaction;
use super::evidence::Evidence;
use crate::batch::{Batch, check_on};
use crate::connection::{Connection, Delivery, Pending, Purpose, Request};
use crate::receipt::{Answer, Call, Guard, Mode, Steps};
use crate::resp::{Frames, Reply, uppercase};
use crate::topology::{KeyMap, Lease, Node, Redirect, Routes};
use crate::verdict::{Cause, Error, Failure, Nature, Refusal, command_name};

/// What an attempt inherits from the transaction and its earlier attempts.
#[derive(Clone)]
pub(super) struct Setting {
    pub(super) transaction: Arc<Transaction>,
    pub(super) routes: Arc<Routes>,
    pub(super) call: Arc<str>,
    pub(super) number: u32,
    pub(super) redirect: Option<Redirect>,
    /// Set once an attempt is in doubt.
    pub(super) earlier: Option<Arc<Guard>>,
}

/// Why an attempt cannot commit.
pub(super) enum Spoil {
    /// Another attempt may do better.
    Retry(Error, Option<Redirect>),
    Fatal(Error),
    /// The receipt exists; this is the script's answer.
    Receipt(Bytes),
}

pub(super) struct Session {
    pub(super) lease: Lease,
    pub(super) node: Arc<Node>,
    pub(super) slot: u16,
    pub(super) is_asking: bool,
}

/// A request whose replies were not looked at yet, and what is in it.
struct Outstanding {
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

/// The closure's handle: reads go to the server at once, and writes are queued for the commit.
///
/// redis-rs's `AsyncCommands`, `AsyncTypedCommands` and `query_async` work on it. Keys that are read
/// are watched first. A write sent that way is refused, since it would break its own watch, and so is
/// a blocking command; either ends the transaction.
pub struct Tx {
    pub(super) setting: Setting,
    pub(super) session: Option<Session>,
    /// Set when the session opens, and kept when it ends.
    pub(super) slot: Option<u16>,
    pub(super) watched: Vec<Vec<u8>>,
    watched_set: HashSet<Vec<u8>>,
    outstanding: VecDeque<Outstanding>,
    pub(super) reads: Vec<Bytes>,
    pub(super) writes: Batch,
    pub(super) evidence: Evidence,
    pub(super) spoil: Option<Spoil>,
    watches_reads: bool,
}

impl Tx {
    /// Queues a `Cmd`, or the commands of a `Pipeline` or [`Batch`], for the commit.
    pub fn queue(&mut self, commands: impl Into<Batch>) {
        self.writes.push_group(commands);
    }

    /// Watches more keys. When it returns, they and all keys before them are being watched.
    ///
    /// # Errors
    /// If the attempt cannot commit any more. Pass the error on; the outcome gives the cause.
    pub async fn watch(&mut self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> RedisResult<()> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_ref().to_vec()).collect();
        let keys: Vec<_> = keys.iter().map(Vec::as_slice).collect();
        let result = self.exchange(&keys, true, &Batch::new()).await;
        self.report(result).map(drop)
    }

    /// With `false`, later reads do not watch their keys, so a change to them causes no conflict.
    pub fn watch_reads(&mut self, watch: bool) {
        self.watches_reads = watch;
    }

    /// Which attempt this is, from 1.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.setting.number
    }

    /// Sends the declared WATCH without waiting, so that it shares a round trip with the first read.
    pub(super) async fn begin(setting: Setting) -> Self {
        let mut tx = Self {
            setting,
            session: None,
            slot: None,
            watched: Vec::new(),
            watched_set: HashSet::new(),
            outstanding: VecDeque::new(),
            reads: Vec::new(),
            writes: Batch::new(),
            evidence: Evidence::default(),
            spoil: None,
            watches_reads: true,
        };
        let transaction = tx.setting.transaction.clone();
        let keys: Vec<_> = transaction.keys.iter().map(Vec::as_slice).collect();
        if !keys.is_empty() || !tx.setting.routes.is_cluster() {
            tx.spoil = tx.send(&keys, true, &Batch::new()).await.err();
        }
        // The receipt may make running the closure again needless.
        if tx.setting.earlier.is_some() {
            tx.settle().await;
        }
        tx
    }

    pub(super) fn is_spoiled(&self) -> bool {
        self.spoil.is_some()
    }

    pub(super) fn explains(&self) -> bool {
        self.setting.transaction.explains
            && self.session.as_ref().is_some_and(|session| !session.is_asking)
    }

    /// Waits for all that was sent.
    pub(super) async fn settle(&mut self) {
        if self.spoil.is_none() {
            self.spoil = self.drain().await.err();
        }
    }

    async fn read(&mut self, reads: &Batch) -> RedisResult<Vec<Value>> {
        let result = self.try_read(reads).await;
        let replies = self.report(result)?;
        let values = Frames::new(&replies).map(Reply::to_value).collect();
        self.reads.push(replies);
        Ok(values)
    }

    async fn try_read(&mut self, reads: &Batch) -> Result<Bytes, Option<Spoil>> {
        reads.check().map_err(Spoil::Fatal)?;
        let map = self.key_map(reads).await?;
        (0..reads.len())
            .try_for_each(|index| check_read(reads, index, &map))
            .map_err(Spoil::Fatal)?;
        check_on(reads, &map, self.setting.routes.is_cluster(), false).map_err(Spoil::Fatal)?;
        let keys: Vec<_> =
            (0..reads.len()).flat_map(|index| map.keys(index, &reads.command(index))).collect();
        self.exchange(&keys, self.watches_reads, reads).await
    }

    /// `Err(None)` if the attempt was spoiled before.
    async fn exchange(
        &mut self,
        keys: &[&[u8]],
        watches: bool,
        reads: &Batch,
    ) -> Result<Bytes, Option<Spoil>> {
        if self.is_spoiled() {
            return Err(None);
        }
        self.send(keys, watches, reads).await?;
        Ok(self.drain().await?)
    }

    /// Keeps the first spoil, even if the closure swallows the error that it is given.
    fn report(&mut self, result: Result<Bytes, Option<Spoil>>) -> RedisResult<Bytes> {
        result.map_err(|spoil| {
            self.spoil = self.spoil.take().or(spoil);
            let detail = match &self.spoil {
                Some(Spoil::Retry(error, _) | Spoil::Fatal(error)) => error.to_string(),
                _ => "its id already has a receipt".to_owned(),
            };
            RedisError::from((ErrorKind::Client, "this attempt of the transaction is over", detail))
        })
    }

    pub(super) async fn key_map(&self, batch: &Batch) -> Result<KeyMap, Spoil> {
        let topology = &self.setting.transaction.context.topology;
        topology
            .key_map(batch.len(), |index| batch.command(index))
            .await
            .map_err(|error| self.failed(error))
    }

    /// Sends WATCH for the new ones among `keys`, then `reads`. The first call opens the session.
    async fn send(&mut self, keys: &[&[u8]], watches: bool, reads: &Batch) -> Result<(), Spoil> {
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
    async fn drain(&mut self) -> Result<Bytes, Spoil> {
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
            watch_start = self.require("WATCH", replies.next())?.offset_in(&delivery.bytes);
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
                Spoil::Retry(error, topology.heed(&self.setting.routes, &session.node, refusal))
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

impl Setting {
    /// A call of the receipt script for this attempt. A rerun computes other commands, so it has no
    /// fingerprint and matches by id alone.
    pub(super) fn call(&self, mode: Mode, slot: u16) -> Call<'_> {
        let transaction = &self.transaction;
        let receipts = &transaction.context.receipts;
        let mut call = Call::new(receipts, mode, transaction.database, &self.call);
        (call.attempt, call.again, call.guard) =
            (self.number, self.earlier.is_some(), self.earlier.as_deref());
        call.touch = transaction.durability.is_some();
        call.keys
            .extend(transaction.once.as_ref().map(|id| receipts.key(self.routes.tag(slot), id)));
        call
    }
}

pub(super) fn push_with_keys(request: &mut Request, name: &str, keys: &[Vec<u8>]) {
    request.push(
        [name.as_bytes()].into_iter().chain(keys.iter().map(Vec::as_slice)).collect::<Vec<_>>(),
    );
}

fn check_read(reads: &Batch, index: usize, keys: &KeyMap) -> Result<(), Error> {
    let (arguments, nature) = (reads.command(index), reads.ops[index].class.nature);
    let name = arguments.get(0).unwrap_or_default();
    let is_read = match uppercase(name, &mut [0; 48]) {
        b"EVAL_RO" | b"EVALSHA_RO" | b"FCALL_RO" => true,
        b"PUBLISH" | b"SPUBLISH" => false,
        _ => !keys.table.writes(&arguments) && !matches!(nature, Nature::Script | Nature::Blocking),
    };
    if is_read {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "{} cannot run while a transaction reads, since it may write or block; queue it",
        command_name(name)
    )))
}

impl ConnectionLike for Tx {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async move { Ok(self.read(&command.into()).await?.pop().unwrap_or(Value::Nil)) })
    }

    /// An atomic pipeline is sent without MULTI, whose EXEC would end the watch. The watch itself
    /// makes its reads consistent, or the attempt conflicts.
    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        _offset: usize,
        _count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(async move {
            let values = self.read(&pipeline.into()).await?;
            Ok(if pipeline.is_transaction() { vec![Value::Array(values)] } else { values })
        })
    }

    fn get_db(&self) -> i64 {
        self.setting.transaction.database
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").field("attempt", &self.setting.number).finish_non_exhaustive()
    }
}
