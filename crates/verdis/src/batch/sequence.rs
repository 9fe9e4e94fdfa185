//! Batches that apply exactly once and in order, with one cursor on the server and not a receipt each.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Batch, Ops};
use crate::connection::{Mark, Request};
use crate::context::Context;
use crate::receipt::{Guard, Place};
use crate::resp::integer;
use crate::verdict::{Cause, Error};

/// A batch's place in a sequence.
pub(crate) struct Link {
    pub(crate) name: Arc<str>,
    pub(crate) len: usize,
    pub(crate) parts: Vec<Part>,
    /// Set if an earlier process may have sent it.
    pub(crate) earlier: Option<Arc<Guard>>,
}

/// The operations of one slot, and the last batch before this one that had any there.
pub(crate) struct Part {
    pub(crate) slot: u16,
    pub(crate) place: Place,
    pub(crate) ops: Ops,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    v: u32,
    name: String,
    guard: Guard,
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
pub struct Sequence {
    context: Arc<Context>,
    name: Arc<str>,
    guard: Arc<Guard>,
    len: u64,
    released: u64,
    heads: HashMap<u16, u64>,
    /// The server's cursors, as first read.
    cursors: HashMap<u16, u64>,
    /// Whether expiry or eviction explains a cursor that is gone. `None` until one is.
    has_lapsed: Option<bool>,
}

impl Sequence {
    pub(crate) async fn begin(context: Arc<Context>) -> Result<Self, Error> {
        let marks = fresh_marks(&context).await?;
        let guard = Guard::new(&context.receipts, marks.iter().map(|mark| &**mark));
        let name = format!("{:016x}", context.ids.next());
        Ok(Self::new(context, &name, guard))
    }

    pub(crate) fn resume(context: Arc<Context>, ticket: &str) -> Result<Self, Error> {
        match serde_json::from_str(ticket) {
            Ok(Ticket { v: 1, name, guard }) => Ok(Self::new(context, &name, guard)),
            _ => Err(Error::new(
                Cause::Unsupported,
                "the sequence's ticket is damaged, or from a newer Verdis",
            )),
        }
    }

    fn new(context: Arc<Context>, name: &str, guard: Guard) -> Self {
        Self {
            context,
            name: name.into(),
            guard: Arc::new(guard),
            len: 0,
            released: 0,
            heads: HashMap::new(),
            cursors: HashMap::new(),
            has_lapsed: None,
        }
    }

    /// Text from which another process can resume this sequence. It holds no keys or values.
    #[must_use]
    pub fn ticket(&self) -> String {
        let ticket = Ticket { v: 1, name: self.name.to_string(), guard: Guard::clone(&self.guard) };
        serde_json::to_string(&ticket).unwrap_or_default()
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
        self.link(batch, Some(self.guard.clone())).await
    }

    /// Passes over a batch that applied earlier, and returns the indexes of its operations that the
    /// server has no record of. There are some only after a failover lost writes, or if the cursor
    /// was deleted. A cursor that may have expired or been evicted shows in [`has_lapsed`](Self::has_lapsed).
    ///
    /// # Errors
    /// If the server cannot be asked.
    pub async fn skip(&mut self, batch: &Batch) -> Result<Vec<usize>, Error> {
        let parts = self.split(batch).await?;
        let unread =
            parts.iter().map(|part| part.slot).filter(|slot| !self.cursors.contains_key(slot));
        let cursors = try_join_all(unread.map(|slot| self.read_cursor(slot))).await?;
        self.cursors.extend(cursors);
        if self.has_lapsed.is_none()
            && parts.iter().any(|part| self.cursors.get(&part.slot) == Some(&0))
        {
            let marks = fresh_marks(&self.context).await?;
            self.has_lapsed = Some(marks.iter().any(|mark| self.guard.may_have_lapsed(mark)));
        }
        self.advance(&parts);
        let behind = parts.iter().filter(|part| match self.cursors.get(&part.slot) {
            Some(0) => !self.has_lapsed(),
            position => position < Some(&self.len),
        });
        let mut missing: Vec<_> = behind.flat_map(|part| part.ops.iter()).collect();
        missing.sort_unstable();
        Ok(missing)
    }

    /// Whether [`skip`](Self::skip) has met a cursor that is gone, and may have expired or been evicted.
    /// Such a sequence cannot go on: begin another for the batches that have not applied.
    #[must_use]
    pub fn has_lapsed(&self) -> bool {
        self.has_lapsed == Some(true)
    }

    /// Lets the server drop the replies of the first `batches` batches, once you have stored their
    /// reports. It takes effect with the next batch that is appended.
    pub fn release(&mut self, batches: u64) {
        self.released = batches.min(self.len);
    }

    async fn link(&mut self, batch: &mut Batch, earlier: Option<Arc<Guard>>) -> Result<(), Error> {
        batch.link = None;
        batch.check_scriptable()?;
        let parts = self.split(batch).await?;
        self.advance(&parts);
        let link = Link { name: self.name.clone(), len: batch.len(), parts, earlier };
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
            Part {
                slot,
                place: Place { number: self.len + 1, previous, release: self.released },
                ops,
            }
        };
        let topology = &self.context.topology;
        let routes = topology.routes().await?;
        if !routes.is_cluster() {
            return Ok(Vec::from_iter(
                (!batch.is_empty()).then(|| part(0, Ops::Run(0..batch.len()))),
            ));
        }
        let keys = topology.key_map(batch.len(), |index| batch.command(index)).await?;
        let mut by_slot = BTreeMap::<u16, Vec<usize>>::new();
        let mut start = 0;
        while start < batch.len() {
            let unit = batch.unit(start);
            start = unit.end;
            by_slot.entry(batch.slot(unit.clone(), &keys, &routes)).or_default().extend(unit);
        }
        Ok(by_slot.into_iter().map(|(slot, list)| part(slot, Ops::List(list.into()))).collect())
    }

    async fn read_cursor(&self, slot: u16) -> Result<(u16, u64), Error> {
        let topology = &self.context.topology;
        let key = self.context.receipts.cursor_key(topology.routes().await?.tag(slot), &self.name);
        let request = Request::of([b"HGET", key.as_slice(), b"position"]);
        let delivery = topology.ask(slot, 0, &request, topology.retry()).await?;
        let position = Error::check("HGET of the cursor", delivery.replies().next())?
            .as_bytes()
            .and_then(integer);
        Ok((slot, position.and_then(|position| u64::try_from(position).ok()).unwrap_or(0)))
    }
}

async fn fresh_marks(context: &Context) -> Result<Vec<Arc<Mark>>, Error> {
    let (topology, mut marks) = (&context.topology, Vec::new());
    for node in topology.routes().await?.masters() {
        let mark = || async {
            let connection = node.shared(topology.default_database()).await?;
            connection.forget_mark();
            connection.mark().await
        };
        marks.push(crate::topology::briefly(mark).await?);
    }
    Ok(marks)
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence")
            .field("name", &self.name)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
