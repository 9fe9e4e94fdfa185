//! Batches that apply exactly once and in order, with one cursor on the server and not a receipt each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{Batch, Ops};
use crate::cursor::CursorStore;
use crate::receipt::{Baseline, CursorMove, MissingReason};
use crate::topology::Topology;
use crate::verdict::Error;

/// A batch's place in a sequence.
pub(crate) struct SequencePlace {
    pub(crate) name: Arc<str>,
    pub(crate) len: usize,
    pub(crate) parts: Vec<Part>,
    /// Set if an earlier process may have sent it.
    pub(crate) earlier: Option<Arc<Baseline>>,
}

/// The operations of one slot, and the last batch before this one that had any there.
pub(crate) struct Part {
    pub(crate) slot: u16,
    pub(crate) place: CursorMove,
    pub(crate) ops: Ops,
}

/// Makes a long run of batches apply exactly once and in order, through cuts and crashes.
///
/// Each batch applies only when the server's cursor names its predecessor. The server keeps the
/// replies of batches until they are [released](Self::release), so its memory stays bounded. On a
/// Cluster there is one cursor per slot, and order holds per slot.
///
/// Store the [`ticket`](Self::ticket) before sending anything, and note each batch before you send
/// it. After a crash, [resume](crate::Client::resume_sequence) and go through the same batches from
/// the first: [`skip`](Self::skip) those whose reports you have, and
/// [`append_again`](Self::append_again) those that may have been sent.
///
/// Dropping one of its futures leaves the sequence as it was.
///
/// ```no_run
/// # async fn example(client: verdis::Client, batches: Vec<verdis::Batch>) -> Result<(), verdis::Error> {
/// let (mut sequence, mut stream) = (client.sequence().await?, client.stream());
/// let ticket = sequence.ticket(); // Store it now, to resume after a crash.
/// let mut stored = 0;
/// for mut batch in batches {
///     sequence.append(&mut batch).await?;
///     if let Some(report) = stream.send(batch).await {
///         report.to_result()?; // Store its verdicts here.
///         stored += 1;
///         sequence.release(stored);
///     }
/// }
/// while let Some(report) = stream.next().await {
///     report.to_result()?;
/// }
/// # Ok(()) }
/// ```
pub struct Sequence {
    store: CursorStore,
    len: u64,
    released: u64,
    /// For each slot, the last batch that had operations there.
    heads: HashMap<u16, u64>,
    /// The server's cursors, as first read.
    positions: HashMap<u16, u64>,
    /// By slot. Empty until a cursor is missing.
    missing_reasons: Vec<MissingReason>,
    has_lapsed: bool,
}

impl Sequence {
    pub(crate) fn new(store: CursorStore) -> Self {
        Self {
            store,
            len: 0,
            released: 0,
            heads: HashMap::new(),
            positions: HashMap::new(),
            missing_reasons: Vec::new(),
            has_lapsed: false,
        }
    }

    /// Text from which another process can resume this sequence. It holds no keys or values.
    #[must_use]
    pub fn ticket(&self) -> String {
        self.store.ticket()
    }

    /// Makes `batch` the next of the sequence. Send it unchanged, through one
    /// [`BatchStream`](crate::BatchStream) with the others. Its `once` ids count as labels.
    ///
    /// # Errors
    /// If a command cannot run under a receipt, or the server cannot be asked for its keys.
    pub async fn append(&mut self, batch: &mut Batch) -> Result<(), Error> {
        self.link(batch, None).await
    }

    /// As [`append`](Self::append), for a batch that an earlier process may have sent.
    ///
    /// # Errors
    /// As [`append`](Self::append).
    pub async fn append_again(&mut self, batch: &mut Batch) -> Result<(), Error> {
        self.link(batch, Some(self.store.baseline.clone())).await
    }

    /// Passes over a batch that applied earlier, and returns the indexes of its operations that the
    /// server has no record of. There are some only after a failover lost writes, or if the cursor
    /// was deleted. A cursor that may have expired or been evicted shows in [`has_lapsed`](Self::has_lapsed).
    ///
    /// # Errors
    /// If the server cannot be asked.
    pub async fn skip(&mut self, batch: &Batch) -> Result<Vec<usize>, Error> {
        let parts = self.split(batch).await?;
        let slots = || parts.iter().map(|part| part.slot);
        let unread: Vec<_> = slots().filter(|slot| !self.positions.contains_key(slot)).collect();
        for (slot, position) in self.store.positions(&unread).await? {
            self.positions.insert(slot, position.unwrap_or(0));
        }
        if self.missing_reasons.is_empty()
            && slots().any(|slot| self.positions.get(&slot) == Some(&0))
        {
            self.missing_reasons = self.store.missing_reasons().await?;
        }
        self.advance(&parts);
        let mut missing = Vec::new();
        for part in &parts {
            match (self.positions.get(&part.slot), self.missing_reasons.get(usize::from(part.slot)))
            {
                (Some(0), Some(reason)) if reason.spares_data() => self.has_lapsed = true,
                (position, _) if position < Some(&self.len) => missing.extend(part.ops.iter()),
                _ => {}
            }
        }
        missing.sort_unstable();
        Ok(missing)
    }

    /// Whether [`skip`](Self::skip) has met a cursor that is gone, and may have expired or been evicted.
    /// Such a sequence cannot go on: begin another for the batches that have not applied.
    #[must_use]
    pub fn has_lapsed(&self) -> bool {
        self.has_lapsed
    }

    /// Lets the server drop the replies of the first `batches` batches, once you have stored their
    /// reports. It takes effect with the next batch that is appended.
    pub fn release(&mut self, batches: u64) {
        self.released = batches.min(self.len);
    }

    async fn link(
        &mut self,
        batch: &mut Batch,
        earlier: Option<Arc<Baseline>>,
    ) -> Result<(), Error> {
        batch.link = None;
        batch.check_scriptable()?;
        let parts = self.split(batch).await?;
        self.advance(&parts);
        let link =
            SequencePlace { name: self.store.name.clone(), len: batch.len(), parts, earlier };
        batch.link = Some(Arc::new(link));
        Ok(())
    }

    fn advance(&mut self, parts: &[Part]) {
        self.len += 1;
        self.heads.extend(parts.iter().map(|part| (part.slot, self.len)));
    }

    async fn split(&self, batch: &Batch) -> Result<Vec<Part>, Error> {
        let part = |slot, ops| {
            let previous = self.heads.get(&slot).copied().unwrap_or(0);
            let place = CursorMove {
                number: self.len + 1,
                previous,
                release: self.released,
                counted: None,
            };
            Part { slot, place, ops }
        };
        let slots = batch.slots(&self.store.context.topology).await?;
        if slots.is_empty() {
            let whole = (!batch.is_empty()).then(|| part(0, Ops::Run(0..batch.len())));
            return Ok(Vec::from_iter(whole));
        }
        let mut by_slot = BTreeMap::<u16, Vec<usize>>::new();
        for (index, slot) in slots.into_iter().enumerate() {
            by_slot.entry(slot).or_default().push(index);
        }
        Ok(by_slot.into_iter().map(|(slot, list)| part(slot, Ops::List(list.into()))).collect())
    }
}

impl Batch {
    /// The slot of each operation, which in a group is that of the group. Empty outside a Cluster.
    pub(crate) async fn slots(&self, topology: &Topology) -> Result<Vec<u16>, Error> {
        let routes = topology.routes().await?;
        let mut slots = Vec::new();
        if routes.is_cluster() {
            let keys = self.key_map(topology).await?;
            for unit in self.units() {
                slots.resize(unit.end, self.slot(unit, &keys, &routes));
            }
        }
        Ok(slots)
    }
}

redacted_debug!(Sequence, len);
