//! The read phase of one attempt, as its closure sees it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use redis::{ErrorKind, RedisError, RedisResult, Value};

use super::Transaction;
use super::evidence::Evidence;
use super::pinned::{Outstanding, Pinned};
use crate::batch::{Batch, check_on};
use crate::context::Context;
use crate::receipt::{Baseline, Mode, ReceiptCall, Unit};
use crate::resp::{Frames, Reply, uppercase};
use crate::topology::{KeyMap, Redirect, Routes};
use crate::verdict::{Error, Nature, command_name};

/// What an attempt inherits from the transaction and its earlier attempts.
#[derive(Clone)]
pub(super) struct AttemptSettings {
    pub(super) transaction: Arc<Transaction>,
    pub(super) routes: Arc<Routes>,
    pub(super) call: Arc<str>,
    pub(super) number: u32,
    pub(super) redirect: Option<Redirect>,
    /// Set once an attempt is in doubt.
    pub(super) earlier: Option<Arc<Baseline>>,
}

/// Why an attempt cannot commit.
pub(super) enum Interruption {
    /// Another attempt may do better.
    Retry(Error, Option<Redirect>),
    Fatal(Error),
    /// The receipt exists; this is the script's answer.
    Receipt(Bytes),
    /// EXEC answered nil.
    Conflict,
    /// The writes were refused as a whole.
    Rejected(Error),
}

/// The closure's handle: reads go to the server at once, and writes are queued for the commit.
///
/// redis-rs's `AsyncCommands`, `AsyncTypedCommands` and `query_async` work on it. Keys that are read
/// are watched first. A write sent that way is refused, since it would break its own watch, and so is
/// a blocking command; either ends the transaction.
pub struct Tx {
    pub(super) plan: AttemptSettings,
    pub(super) pinned: Option<Pinned>,
    /// Set when the connection opens, and kept when it ends.
    pub(super) slot: Option<u16>,
    pub(super) watched: Vec<Vec<u8>>,
    pub(super) watched_set: HashSet<Vec<u8>>,
    pub(super) outstanding: VecDeque<Outstanding>,
    pub(super) reads: Vec<Bytes>,
    pub(super) writes: Batch,
    pub(super) evidence: Evidence,
    pub(super) interruption: Option<Interruption>,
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
        self.plan.number
    }

    /// Returns once the declared keys are watched, since the closure may read them through another client.
    pub(super) async fn begin(plan: AttemptSettings) -> Self {
        let mut tx = Self {
            plan,
            pinned: None,
            slot: None,
            watched: Vec::new(),
            watched_set: HashSet::new(),
            outstanding: VecDeque::new(),
            reads: Vec::new(),
            writes: Batch::new(),
            evidence: Evidence::default(),
            interruption: None,
            watches_reads: true,
        };
        let transaction = tx.plan.transaction.clone();
        let keys: Vec<_> = transaction.keys.iter().map(Vec::as_slice).collect();
        if !keys.is_empty() || !tx.plan.routes.is_cluster() {
            tx.interruption = tx.send(&keys, true, &Batch::new()).await.err();
        }
        // After an attempt in doubt, the receipt may make running the closure again needless.
        if !keys.is_empty() || tx.plan.earlier.is_some() {
            tx.settle().await;
        }
        tx
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interruption.is_some()
    }

    pub(super) fn explains(&self) -> bool {
        self.plan.transaction.explains
            && self.pinned.as_ref().is_some_and(|pinned| !pinned.is_asking)
    }

    /// Waits for all that was sent.
    pub(super) async fn settle(&mut self) {
        if self.interruption.is_none() {
            self.interruption = self.drain().await.err();
        }
    }

    fn database(&self) -> i64 {
        self.plan.transaction.database
    }

    /// An atomic pipeline is sent without MULTI, whose EXEC would end the watch. The watch itself
    /// makes its reads consistent, or the attempt conflicts.
    async fn query(&mut self, reads: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        let result = self.try_read(&reads).await;
        let replies = self.report(result)?;
        let values = Frames::new(&replies).map(Reply::to_value).collect();
        self.reads.push(replies);
        Ok(if is_atomic { vec![Value::Array(values)] } else { values })
    }

    async fn try_read(&mut self, reads: &Batch) -> Result<Bytes, Option<Interruption>> {
        reads.check().map_err(Interruption::Fatal)?;
        let map = self.key_map(reads).await?;
        let check = |index| check_read(reads, index, &map);
        (0..reads.len()).try_for_each(check).map_err(Interruption::Fatal)?;
        check_on(reads, &map, self.plan.routes.is_cluster(), false).map_err(Interruption::Fatal)?;
        self.exchange(&reads.keys(&map), self.watches_reads, reads).await
    }

    /// `Err(None)` if the attempt was interrupted before.
    async fn exchange(
        &mut self,
        keys: &[&[u8]],
        watches: bool,
        reads: &Batch,
    ) -> Result<Bytes, Option<Interruption>> {
        if self.is_interrupted() {
            return Err(None);
        }
        self.send(keys, watches, reads).await?;
        Ok(self.drain().await?)
    }

    /// Keeps the first interruption, even if the closure swallows the error that it is given.
    fn report(&mut self, result: Result<Bytes, Option<Interruption>>) -> RedisResult<Bytes> {
        result.map_err(|interruption| {
            self.interruption = self.interruption.take().or(interruption);
            let detail = match &self.interruption {
                Some(Interruption::Retry(error, _) | Interruption::Fatal(error)) => {
                    error.to_string()
                }
                _ => "its id already has a receipt".to_owned(),
            };
            RedisError::from((ErrorKind::Client, "this attempt of the transaction is over", detail))
        })
    }

    pub(super) fn context(&self) -> &Context {
        &self.plan.transaction.context
    }

    pub(super) async fn key_map(&self, batch: &Batch) -> Result<KeyMap, Interruption> {
        batch.key_map(&self.context().topology).await.map_err(|error| self.failed(error))
    }
}

impl AttemptSettings {
    /// A call of the receipt script for this attempt. A rerun computes other commands, so it has no
    /// fingerprint and matches by id alone.
    pub(super) fn call(&self, mode: Mode, slot: u16) -> ReceiptCall<'_> {
        let transaction = &self.transaction;
        let receipts = &transaction.context.receipts_for(transaction.is_id_private);
        let tag = self.routes.tag(slot);
        let mut call = ReceiptCall::new(receipts, mode, transaction.database, tag);
        call.again = self.earlier.is_some();
        call.baseline = self.earlier.as_deref();
        if !mode.runs_commands() {
            call.units.push(Unit::sent_by(&self.call, self.number));
        }
        call.touch = transaction.durability.is_some();
        call.keys.extend(transaction.once.as_ref().map(|id| receipts.key(tag, id).into()));
        call
    }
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

async_connection_like!(Tx);

redacted_debug!(Tx);
