//! Waits on the server for new entries, with one XREAD BLOCK for the streams of each slot.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinError, JoinSet};

use crate::connection::{Connection, Delivery, Purpose, Request};
use crate::context::Context;
use crate::resp::Reply;
use crate::streams::entry::StreamId;
use crate::topology::is_from_replica;
use crate::verdict::{Cause, Error, Refusal};

const BLOCK_FOR: Duration = Duration::from_secs(10);
/// A master that was demoted may get no more entries, and its address may move at any time.
const BLOCK_ON_DEMOTED_FOR: Duration = Duration::from_millis(500);
/// A blocked XREAD takes up a connection, and on a Cluster it can name only one slot.
const MAX_CONNECTIONS: usize = 256;
/// How often the slots beyond those are asked, and how soon a wait that failed starts again.
const ASK_EVERY: Duration = Duration::from_millis(200);

/// A stream, and the id after which an entry counts as new.
pub(crate) struct Watched<'a> {
    pub(crate) index: usize,
    pub(crate) key: &'a [u8],
    pub(crate) after: StreamId,
}

pub(crate) struct News {
    pub(crate) index: usize,
    /// The first new entry. `None` after a cut or a redirect, when the stream must be read to tell.
    pub(crate) entry: Option<StreamId>,
}

/// Dropping it closes its connections.
pub(crate) struct Waiter {
    context: Arc<Context>,
    slots: HashMap<u16, SlotWait>,
    waits: JoinSet<Ended>,
}

struct SlotWait {
    may_block: bool,
    /// The connection is here between two waits.
    connection: Option<Arc<Connection>>,
    wait: Option<AbortHandle>,
}

struct Ended {
    slot: u16,
    connection: Option<Arc<Connection>>,
    news: Result<Vec<News>, Error>,
}

/// An XREAD for the streams of one slot.
struct SlotRead {
    slot: u16,
    streams: Vec<(usize, Vec<u8>, StreamId)>,
}

impl Waiter {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, slots: HashMap::new(), waits: JoinSet::new() }
    }

    /// Starts a wait for each slot that has none.
    pub(crate) async fn arm(
        &mut self,
        watched: impl IntoIterator<Item = Watched<'_>>,
    ) -> Result<(), Error> {
        let is_free =
            |slot| self.slots.get(&slot).is_none_or(|slot: &SlotWait| slot.wait.is_none());
        for read in slot_reads(&self.context, watched, is_free).await? {
            let new = SlotWait {
                may_block: self.slots.len() < MAX_CONNECTIONS,
                connection: None,
                wait: None,
            };
            let slot = self.slots.entry(read.slot).or_insert(new);
            let (context, may_block) = (self.context.clone(), slot.may_block);
            let wait = read.wait(context, may_block, slot.connection.take());
            slot.wait = Some(self.waits.spawn(wait));
        }
        Ok(())
    }

    /// Ends the wait in the slot of `key`, so that the next one can name that key too.
    pub(crate) async fn disarm(&mut self, key: &[u8]) -> Result<(), Error> {
        let slot = self.context.topology.routes().await?.slot(key);
        if let Some(wait) = self.slots.get_mut(&slot).and_then(|slot| slot.wait.take()) {
            wait.abort();
        }
        Ok(())
    }

    /// Returns when one of the waits ends, at the latest after [`BLOCK_FOR`]. It can be cancelled.
    pub(crate) async fn next(&mut self) -> Result<Vec<News>, Error> {
        match self.waits.join_next_with_id().await {
            Some(ended) => self.take_in(ended),
            None => std::future::pending().await,
        }
    }

    /// The news of the waits that have ended by now.
    pub(crate) fn so_far(&mut self) -> Result<Vec<News>, Error> {
        let mut news = Vec::new();
        while let Some(ended) = self.waits.try_join_next_with_id() {
            news.extend(self.take_in(ended)?);
        }
        Ok(news)
    }

    /// Asks without waiting about the streams that share a slot with one of `keys`.
    pub(crate) async fn ask_beside(
        &self,
        keys: &[&[u8]],
        watched: impl IntoIterator<Item = Watched<'_>>,
    ) -> Result<Vec<News>, Error> {
        let routes = self.context.topology.routes().await?;
        let mut slots: Vec<_> = keys.iter().map(|key| routes.slot(key)).collect();
        slots.sort_unstable();
        let is_named = |slot| slots.binary_search(&slot).is_ok();
        let mut slot_reads = slot_reads(&self.context, watched, is_named).await?;
        slot_reads.retain(|read| read.streams.len() > 1);
        let asks = slot_reads.iter().map(|read| read.ask(&self.context));
        // A slot that cannot answer, as while it migrates, is left to its wait.
        Ok(futures_util::future::join_all(asks).await.into_iter().flatten().flatten().collect())
    }

    fn take_in(
        &mut self,
        ended: Result<(tokio::task::Id, Ended), JoinError>,
    ) -> Result<Vec<News>, Error> {
        let Ok((id, Ended { slot, connection, news })) = ended else { return Ok(Vec::new()) };
        let is_latest =
            |slot: &&mut SlotWait| slot.wait.as_ref().is_some_and(|wait| wait.id() == id);
        if let Some(slot) = self.slots.get_mut(&slot).filter(is_latest) {
            slot.connection = connection;
            slot.wait = None;
        }
        news
    }
}

async fn slot_reads(
    context: &Context,
    watched: impl IntoIterator<Item = Watched<'_>>,
    is_wanted: impl Fn(u16) -> bool,
) -> Result<Vec<SlotRead>, Error> {
    let routes = context.topology.routes().await?;
    let mut slots = BTreeMap::<_, Vec<_>>::new();
    for Watched { index, key, after } in watched {
        let slot = routes.slot(key);
        if is_wanted(slot) {
            slots.entry(slot).or_default().push((index, key.to_vec(), after));
        }
    }
    Ok(slots.into_iter().map(|(slot, streams)| SlotRead { slot, streams }).collect())
}

impl SlotRead {
    async fn wait(
        self,
        context: Arc<Context>,
        may_block: bool,
        mut connection: Option<Arc<Connection>>,
    ) -> Ended {
        let mut news = if may_block {
            self.block(&context, &mut connection).await
        } else {
            tokio::time::sleep(ASK_EVERY).await;
            self.ask(&context).await
        };
        // The caller then reads these streams, and that read retries or reports the error.
        if news.as_ref().is_err_and(|error| error.code() != Some("NOPERM")) {
            connection = None;
            tokio::time::sleep(ASK_EVERY).await;
            let streams = self.streams.iter();
            news = Ok(streams.map(|stream| News { index: stream.0, entry: None }).collect());
        }
        Ended { slot: self.slot, connection, news }
    }

    async fn block(
        &self,
        context: &Context,
        kept: &mut Option<Arc<Connection>>,
    ) -> Result<Vec<News>, Error> {
        let routes = context.topology.routes().await?;
        let owner = routes.owner(self.slot);
        let connection = match kept.take().filter(|connection| connection.is_usable()) {
            Some(connection) => connection,
            None => {
                // The lease ends here, so the wait takes no room in the pool.
                let purpose = Purpose::database(context.topology.default_database());
                owner.lease(purpose).await?.connection
            }
        };
        let is_demoted = connection.greeting.is_replica && owner.was_master();
        let block_time = if is_demoted { BLOCK_ON_DEMOTED_FOR } else { BLOCK_FOR };
        let delivery =
            connection.ask(Request { block_time, ..self.request(Some(block_time)) }).await?;
        if delivery.errors().any(is_from_replica) {
            context.topology.apply_refusal(&routes, owner, &Refusal::NotMaster);
        }
        if !is_demoted {
            *kept = Some(connection);
        }
        self.read(&delivery)
    }

    async fn ask(&self, context: &Context) -> Result<Vec<News>, Error> {
        let owner = context.topology.routes().await?.owner(self.slot).clone();
        let purpose = Purpose::pages(context.topology.default_database(), usize::MAX);
        self.read(&owner.shared_for(purpose).await?.ask(self.request(None)).await?)
    }

    fn request(&self, block: Option<Duration>) -> Request {
        let (blocks, millis) = (block.is_some(), block.unwrap_or_default().as_millis().to_string());
        let mut words = vec!["XREAD", "COUNT", "1"];
        words.extend(["BLOCK", &millis].into_iter().filter(|_| blocks).chain(["STREAMS"]));
        let ids: Vec<_> = self.streams.iter().map(|stream| stream.2.to_string()).collect();
        let keys = self.streams.iter().map(|stream| stream.1.as_slice());
        let words = words.into_iter().map(str::as_bytes).chain(keys);
        Request::of(words.chain(ids.iter().map(String::as_bytes)).collect::<Vec<_>>())
    }

    fn read(&self, delivery: &Delivery) -> Result<Vec<News>, Error> {
        let reply = Error::check("XREAD", delivery.replies().next())?;
        if reply.is_nil() {
            return Ok(Vec::new());
        }
        // RESP2 has an array of pairs where RESP3 has a map.
        let pairs: Vec<_> = match reply.is_array() {
            true => reply.elements().flat_map(Reply::pairs).collect(),
            false => reply.pairs().collect(),
        };
        let indexes: HashMap<_, _> =
            self.streams.iter().map(|stream| (stream.1.as_slice(), stream.0)).collect();
        let news = |(key, entries): (Reply<'_>, Reply<'_>)| {
            let id = StreamId::parse(entries.elements().next()?.elements().next()?.as_bytes()?)?;
            Some(News { index: *indexes.get(key.as_bytes()?)?, entry: Some(id) })
        };
        let news = pairs.into_iter().map(news).collect::<Option<Vec<_>>>();
        news.filter(|news| !news.is_empty()).ok_or_else(|| Error::from(Cause::Protocol))
    }
}
