//! What `verdis-jobs` builds its jobs on: cursors with a chosen name that count operations.
//!
//! None of this is public API. Outside a Cluster, everything counts as slot 0.

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use super::{Part, Sequence, SequencePlace, fresh_snapshots};
use crate::Client;
use crate::batch::builder::Wire;
use crate::batch::{Batch, Ops};
use crate::connection::Request;
use crate::receipt::{Baseline, CursorMove, Lifetime, Receipt, Script, fingerprint, record_script};
use crate::resp::{Reply, uppercase};
use crate::topology::{SLOTS, slot_of};
use crate::verdict::{Cause, Class, Error, Nature, Verdict};

static SET_CURSOR: LazyLock<Script> =
    LazyLock::new(|| record_script(include_str!("set_cursor.lua")));

/// One script call holds up every other client, so it ends once it has this many operations or bytes.
const CALL_OPERATIONS: usize = 1024;
const CALL_BYTES: usize = 256 << 10;

/// A slot, what its cursor must be as `set_cursor.lua` has it, and fields with their new values.
type Change<'a> = (u16, String, Vec<(&'a str, String)>);

#[doc(hidden)]
impl Sequence {
    /// A sequence whose cursors have this name. It writes nothing yet.
    pub async fn named(client: &Client, name: &str) -> Result<Self, Error> {
        Self::begin_as(client.context.clone(), name).await
    }

    /// As [`named`](Self::named), only for reading and setting cursors. It asks the servers nothing.
    #[must_use]
    pub fn unsurveyed(client: &Client, name: &str) -> Self {
        let baseline = Baseline::new(&client.context.receipts, std::iter::empty());
        Self::new(client.context.clone(), name, baseline)
    }

    /// Takes over the cursors that `earlier` wrote, and so the time from which they may expire.
    pub fn succeed(&mut self, earlier: &Self) {
        Arc::make_mut(&mut self.baseline).keep_deadline_of(&earlier.baseline);
    }

    /// Whether a master was set to evict keys when the sequence began.
    #[must_use]
    pub fn server_evicts(&self) -> bool {
        self.baseline.server_evicts()
    }

    /// The slot of each operation, which in a group is that of the group. Empty outside a Cluster.
    pub async fn slots(&self, batch: &Batch) -> Result<Vec<u16>, Error> {
        let topology = &self.context.topology;
        let (routes, mut slots) = (topology.routes().await?, Vec::new());
        if routes.is_cluster() {
            let keys = topology.key_map(batch.len(), |index| batch.command(index)).await?;
            while slots.len() < batch.len() {
                let unit = batch.unit(slots.len());
                slots.resize(unit.end, batch.slot(unit, &keys, &routes));
            }
        }
        Ok(slots)
    }

    /// Puts `batch` under the cursors. Each part is a slot, the count that its cursor must have, the
    /// indexes of the operations that follow that count, and `header.counted` for `cursor.lua`.
    pub fn join(
        &self,
        batch: &mut Batch,
        parts: impl Iterator<Item = (u16, u64, Vec<usize>, Value)>,
    ) {
        let mut calls = Vec::new();
        for (slot, mut previous, mut ops, mut counted) in parts {
            while !ops.is_empty() {
                let rest = ops.split_off(first_call(batch, &ops));
                let number = previous + ops.len() as u64;
                let counted = Some(std::mem::replace(&mut counted, json!({})));
                let place = CursorMove { number, previous, release: 0, counted };
                calls.push(Part { slot, place, ops: Ops::List(ops.into()) });
                (previous, ops) = (number, rest);
            }
        }
        let link = SequencePlace {
            name: self.name.clone(),
            len: batch.len(),
            parts: calls,
            earlier: None,
        };
        batch.link = Some(Arc::new(link));
    }

    /// These fields of the cursors of these slots.
    pub async fn read_cursors<const N: usize>(
        &self,
        slots: &[u16],
        fields: [&str; N],
    ) -> Result<Vec<(u16, [Option<String>; N])>, Error> {
        let routes = self.context.topology.routes().await?;
        let read = |&slot: &u16| {
            let key = self.context.receipts.cursor_key(routes.tag(slot), &self.name);
            let words = [b"HMGET".as_slice(), &key].into_iter().chain(fields.map(str::as_bytes));
            (slot, Request::of(Vec::from_iter(words)))
        };
        let mut cursors = Vec::with_capacity(slots.len());
        let keep = |slot, reply: Reply<'_>| {
            let mut values = reply.elements().map(|value| value.as_str().map(str::to_owned));
            cursors.push((slot, fields.map(|_| values.next().flatten())));
        };
        self.context
            .ask_slots("HMGET of the cursor", slots.iter().map(read).collect(), keep)
            .await?;
        Ok(cursors)
    }

    /// The operations that have failed, among those whose replies these slots' cursors still hold. Each is
    /// a slot, and the number of its operations that came before.
    pub async fn kept_failures(&self, slots: &[u16]) -> Result<Vec<(u16, u64)>, Error> {
        let routes = self.context.topology.routes().await?;
        let read = |&slot: &u16| {
            let key = self.context.receipts.cursor_key(routes.tag(slot), &self.name);
            (slot, Request::of([b"HGETALL".as_slice(), &key]))
        };
        let mut failures = Vec::new();
        let keep = |slot, reply: Reply<'_>| {
            let mut parts = reply.elements();
            while let Some((field, value)) = parts.next().zip(parts.next()) {
                let end = field.as_str().and_then(|text| text.parse::<u64>().ok());
                let receipt = value.as_bytes().and_then(|text| Receipt::parse(text, None).ok()?);
                let Some((end, receipt)) = end.zip(receipt) else { continue };
                let counts = end.saturating_sub(receipt.verdicts().count() as u64)..end;
                for (count, verdict) in counts.zip(receipt.verdicts()) {
                    if matches!(verdict, Some(Verdict::Failed | Verdict::NotRun)) {
                        failures.push((slot, count));
                    }
                }
            }
        };
        self.context
            .ask_slots("HGETALL of the cursor", slots.iter().map(read).collect(), keep)
            .await?;
        Ok(failures)
    }

    /// A cursor that is not as its change expects stays as it is, and makes the result false.
    pub async fn set_cursors(&self, changes: &[Change<'_>]) -> Result<bool, Error> {
        let routes = self.context.topology.routes().await?;
        let set = |(slot, expected, fields): &Change<'_>| {
            (*slot, Request::of(self.cursor_command(routes.tag(*slot), expected, fields)))
        };
        let mut are_all_set = true;
        let note = |_, reply: Reply<'_>| are_all_set &= reply.as_int() == Some(1);
        self.context
            .ask_slots("the receipt script", changes.iter().map(set).collect(), note)
            .await?;
        Ok(are_all_set)
    }

    /// The command that makes one change of [`set_cursors`](Self::set_cursors), in database 0. `slot` is
    /// `None` outside a Cluster.
    #[must_use]
    pub fn cursor_command(
        &self,
        slot: Option<u16>,
        expected: &str,
        fields: &[(&str, String)],
    ) -> Vec<Vec<u8>> {
        let receipts = &self.context.receipts;
        let key = receipts.cursor_key(slot, &self.name);
        let header = json!(Lifetime::new(receipts, self.baseline.lasts, slot)).to_string();
        let script = SET_CURSOR.body.as_bytes();
        let head = [b"EVAL", script, b"1", &key, header.as_bytes(), expected.as_bytes()];
        let fields = fields.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        head.into_iter().chain(fields).map(<[u8]>::to_vec).collect()
    }

    /// For each slot, why a cursor may be missing from the node that owns it now: `ReceiptExpired`,
    /// `ReceiptEvicted`, or `ReceiptUnverifiable` if that node cannot tell.
    pub async fn excuses(&self) -> Result<Vec<Option<Cause>>, Error> {
        let (routes, snapshots) = fresh_snapshots(&self.context).await?;
        let mut excuses = vec![None; if routes.is_cluster() { SLOTS.into() } else { 1 }];
        for (node, snapshot) in routes.masters().iter().zip(snapshots) {
            let excuse = self.baseline.excuse(&self.context.receipts, &snapshot);
            routes.slots_of(node).for_each(|slot| excuses[usize::from(slot)] = excuse);
        }
        Ok(excuses)
    }

    /// The position of a cursor that came here with the keys of a single server, if this is a Cluster,
    /// or with those of a Cluster's slot 0, if it is not.
    pub async fn moved_cursor(&self) -> Result<Option<u64>, Error> {
        let routes = self.context.topology.routes().await?;
        let key = self.context.receipts.cursor_key((!routes.is_cluster()).then_some(0), &self.name);
        let request = vec![(slot_of(&key), Request::of([b"HGET".as_slice(), &key, b"position"]))];
        let mut position = None;
        let keep =
            |_, reply: Reply<'_>| position = reply.as_str().and_then(|text| text.parse().ok());
        self.context.ask_slots("HGET of the cursor", request, keep).await?;
        Ok(position)
    }
}

/// How many of `ops` go into one script call. A script is told only at its start that the server is
/// full. So a call ends after a command that can take much memory, and commands that free memory do
/// not wait in one call with later ones that a full server refuses.
fn first_call(batch: &Batch, ops: &[usize]) -> usize {
    let frees = |index| {
        let name = batch.command(index).next().unwrap_or_default();
        matches!(
            uppercase(name, &mut [0; 48]),
            b"DEL"
                | b"UNLINK"
                | b"GETDEL"
                | b"HDEL"
                | b"SREM"
                | b"SPOP"
                | b"LPOP"
                | b"RPOP"
                | b"LREM"
                | b"LTRIM"
                | b"ZREM"
                | b"ZREMRANGEBYSCORE"
                | b"ZREMRANGEBYRANK"
                | b"ZREMRANGEBYLEX"
                | b"XDEL"
                | b"XTRIM"
                | b"EXPIRE"
                | b"PEXPIRE"
                | b"EXPIREAT"
                | b"PEXPIREAT"
        )
    };
    let (mut len, mut bytes, mut only_frees) = (0, 0, true);
    while let Some(&first) = ops.get(len).filter(|_| len < CALL_OPERATIONS && bytes < CALL_BYTES) {
        let mut unit = batch.unit(first);
        bytes += batch.offset(unit.end) - batch.offset(unit.start);
        if only_frees && !unit.clone().all(frees) {
            if len > 0 {
                break;
            }
            only_frees = false;
        }
        len += unit.len();
        if unit.any(|index| Class::can_balloon(batch.command(index))) {
            break;
        }
    }
    len.min(ops.len())
}

#[doc(hidden)]
impl Batch {
    /// Makes room for this many more bytes of commands. False if the memory cannot be had.
    pub fn try_reserve(&mut self, bytes: usize) -> bool {
        match &mut self.wire {
            Wire::Open(wire) => {
                wire.try_reserve(bytes).or_else(|_| wire.try_reserve_exact(bytes)).is_ok()
            }
            Wire::Sealed(_) => true,
        }
    }

    /// Lets its groups hold SELECT. Each such group must end by selecting the batch's own database,
    /// and every database must be known to exist.
    pub fn permit_selects(&mut self) {
        for index in 0..self.len() {
            let name = self.command(index).next().unwrap_or_default();
            if name.eq_ignore_ascii_case(b"SELECT") && self.group(index).is_some() {
                self.ops[index].class.nature = Nature::Plain;
            }
        }
    }

    /// Whether other commands than the operation at `index`, with its group, have written `receipt`.
    #[must_use]
    pub fn conflicts_with(&self, index: usize, database: i64, receipt: &Receipt) -> bool {
        let unit = self.unit(index);
        let commands = unit.clone().map(|index| self.command_in_script(index));
        let own = fingerprint(self.database.unwrap_or(database), commands);
        !unit.clone().any(|index| self.lacks_source(index)) && receipt.fingerprint != Some(own)
    }

    /// The size of its commands as they are sent.
    #[must_use]
    pub fn encoded_len(&self) -> usize {
        self.offset(self.len())
    }

    /// A clone that shares the bytes of the commands.
    pub fn share(&mut self) -> Self {
        self.wire.seal();
        self.clone()
    }
}
