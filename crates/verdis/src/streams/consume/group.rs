//! The commands that one consumer sends about one stream of its group.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use percent_encoding::percent_encode;
use serde::Serialize;

use super::losses::GroupRead;
use super::replies::{
    GroupInfo, NO_KEY, checked, group_infos, number_in, script_reply, stream_info, vanished,
};
use crate::connection::{Delivery, Purpose, Request};
use crate::receipt::{Script, Steps, millis};
use crate::resp::{Reply, encode_header, encode_string, split_header};
use crate::streams::entry::{ESCAPED, Entry, EntryDigest, Naming, StoredId, StreamId, StreamInfo};
use crate::streams::requests::Word;
use crate::streams::sink::tally::Span;
use crate::topology::{Topology, stored_key};
use crate::verdict::Error;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("group.lua")));

pub(super) const NO_SUCH_KEY: &str =
    "there is no such key; check its spelling and the database number";

/// Keeps one call of the script short.
const MAX_IDS_PER_CALL: usize = 2000;

#[derive(Clone)]
pub(super) struct Group {
    pub(super) topology: Arc<Topology>,
    /// The prefix of Verdis's keys.
    pub(super) prefix: String,
    pub(super) key: Vec<u8>,
    pub(super) name: String,
    pub(super) consumer: String,
    /// The stream's previous owner, whose entries count as this consumer's own.
    pub(super) predecessor: Option<String>,
    pub(super) naming: Arc<Naming>,
    /// Once it has joined, the consumer waits out outages itself, so a request retries only briefly.
    pub(super) has_joined: bool,
    /// The server has refused MULTI for lack of memory, as some versions do.
    pub(super) reads_by_script: bool,
}

/// A line of XPENDING.
pub(super) struct PendingInfo {
    pub(super) id: StreamId,
    pub(super) is_own: bool,
    pub(super) idle: Duration,
}

pub(super) struct Claimed {
    /// Each with its deliveries so far.
    pub(super) entries: Vec<(Entry, u64)>,
    /// These are pending, but the stream has lost them.
    pub(super) gone: Vec<StreamId>,
    /// How many of the ids were looked at.
    pub(super) looked_at: usize,
}

#[derive(Default, Serialize)]
struct Header<'a> {
    step: &'a str,
    group: &'a str,
    consumer: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    predecessor: Option<&'a str>,
    ids: Vec<StoredId>,
    counts: &'a [u64],
    idle: u64,
    max_entries: usize,
    max_bytes: usize,
}

impl Group {
    /// The stream and its groups. `None` if there is no such key.
    pub(super) async fn look(&self) -> Result<Option<(StreamInfo, Vec<GroupInfo>)>, Error> {
        let request = self.command("XINFO STREAM", &[]).and("XINFO GROUPS", &self.key, &[]);
        let delivery = self.ask(&request).await?;
        let routes = self.topology.routes().await?;
        routes.require([6, 2, 0], "a consumer needs Redis 6.2 or later")?;
        if delivery.errors().any(|line| line == NO_KEY) {
            return Ok(None);
        }
        let mut replies = delivery.replies();
        Ok(Some((stream_info(replies.next())?, group_infos(replies.next())?)))
    }

    /// The stream, and the last id that this group has delivered. Each is `None` if it does not exist.
    ///
    /// A drain is what clears a stuck group. With a misspelt name it would deliver the whole stream
    /// again, so it is refused a new group while another has pending entries.
    pub(super) async fn find(
        &self,
        drains: bool,
    ) -> Result<(Option<StreamInfo>, Option<StreamId>), Error> {
        let Some((stream, groups)) = self.look().await? else {
            return if drains { Err(Error::invalid(NO_SUCH_KEY)) } else { Ok((None, None)) };
        };
        let own = groups.iter().find(|group| group.name == self.name.as_bytes());
        match groups.iter().find(|group| group.pending > 0) {
            Some(stuck) if drains && own.is_none() => Err(Error::invalid(format_args!(
                "the stream has no such group, and a new one would get all its entries; the group with pending entries is \"{}\"; for a new group, run XGROUP CREATE first",
                stuck.name.escape_ascii()
            ))),
            _ => Ok((Some(stream), own.map(|own| own.position))),
        }
    }

    /// Returns whether it made the group, and not another consumer.
    pub(super) async fn create(
        &self,
        position: StreamId,
        read: Option<u64>,
    ) -> Result<bool, Error> {
        let mut words: Vec<Word<'_>> = vec![&self.name, &position, &"MKSTREAM"];
        if let Some(read) = &read {
            words.extend([&"ENTRIESREAD" as Word<'_>, read]);
        }
        let delivery = self.ask(&self.command("XGROUP CREATE", &words)).await?;
        if delivery.errors().any(|line| line.starts_with(b"BUSYGROUP")) {
            return Ok(false);
        }
        checked("XGROUP CREATE", delivery.replies().next()).map(|_| true)
    }

    /// Takes up to `count` new entries. A reply above `max_bytes` is dropped. Sets `was_lost` if the
    /// group may have delivered entries that never arrived.
    pub(super) async fn read(
        &mut self,
        (count, max_bytes): (usize, usize),
        was_lost: &mut bool,
    ) -> Result<(Vec<Entry>, GroupRead, GroupInfo), Error> {
        if !self.reads_by_script {
            match self.send(&self.read_request(count), max_bytes, was_lost).await {
                Err(error) if error.code() == Some("OOM") => self.reads_by_script = true,
                delivery => {
                    let delivery = delivery?;
                    let mut replies = delivery.replies();
                    for step in ["MULTI", "XINFO GROUPS", "XINFO STREAM", "XREADGROUP"] {
                        checked(step, replies.next())?;
                    }
                    return self.reading(&delivery, checked("EXEC", replies.next())?, count);
                }
            }
        }
        let header = Header { step: "read", max_entries: count, ..Header::default() };
        let delivery = self.send(&self.script_request(header, &[]), max_bytes, was_lost).await?;
        self.reading(&delivery, script_reply(&delivery)?, count)
    }

    fn read_request(&self, count: usize) -> Request {
        let (key, count) = (self.key.as_slice(), count.to_string());
        let request = Request::of(["MULTI"]).and("XINFO GROUPS", key, &[]);
        let mut request = request.and("XINFO STREAM", key, &[]);
        let head = ["XREADGROUP", "GROUP", &self.name, &self.consumer, "COUNT", &count, "STREAMS"];
        request.push([&head.map(str::as_bytes)[..], &[key, b">"]].concat());
        request.push(["EXEC"]);
        request
    }

    fn reading(
        &self,
        delivery: &Delivery,
        results: Reply<'_>,
        count: usize,
    ) -> Result<(Vec<Entry>, GroupRead, GroupInfo), Error> {
        // While a slot is imported, each command in MULTI follows an ASKING.
        let mut results = results.elements().filter(|reply| !reply.is_status("OK"));
        let info = self.own(group_infos(results.next())?)?;
        let stream = stream_info(results.next())?;
        let streams = checked("XREADGROUP", results.next())?;
        // RESP2 has a list of pairs here, and RESP3 a map.
        let pair = if streams.is_array() { streams.elements().next() } else { Some(streams) };
        let list = pair.and_then(|pair| pair.elements().nth(1));
        let entries = list.map_or(Ok(Vec::new()), |list| self.entries(delivery, list))?;
        let GroupInfo { position, entries_read, .. } = info;
        let reached = entries.last().map_or(position, Entry::id);
        let is_full = entries.len() >= count;
        Ok((entries, GroupRead { position, entries_read, reached, is_full, stream }, info))
    }

    fn own(&self, groups: Vec<GroupInfo>) -> Result<GroupInfo, Error> {
        groups.into_iter().find(|group| group.name == self.name.as_bytes()).ok_or_else(vanished)
    }

    /// The first pending id after `after` that is idle for `idle`, or with `or_own` is this consumer's.
    pub(super) async fn first_claimable(
        &self,
        after: StreamId,
        idle: Duration,
        or_own: bool,
    ) -> Result<Option<StreamId>, Error> {
        let (start, idle) = (after.next(), millis(idle));
        let mut request = self.command("XPENDING", &[&self.name, &"IDLE", &idle, &start, &"+", &1]);
        if or_own {
            request =
                request.and("XPENDING", &self.key, &[&self.name, &start, &"+", &1, &self.consumer]);
        }
        let mut found = Vec::new();
        for reply in self.ask(&request).await?.replies() {
            found.extend(self.pending_list(Some(reply))?);
        }
        Ok(found.iter().map(|pending| pending.id).min())
    }

    pub(super) async fn pending(
        &self,
        span: Span,
        count: usize,
    ) -> Result<Vec<PendingInfo>, Error> {
        let delivery = self.ask(&self.and_pending(Request::default(), span, count)).await?;
        self.pending_list(delivery.replies().next())
    }

    /// The last id that the group has delivered, and what is pending. They are asked for together, so
    /// that no failover comes between the two answers.
    pub(super) async fn position_and_pending(
        &self,
        span: Span,
        count: usize,
    ) -> Result<(StreamId, Vec<PendingInfo>), Error> {
        let request = self.and_pending(self.command("XINFO GROUPS", &[]), span, count);
        let delivery = self.ask(&request).await?;
        let mut replies = delivery.replies();
        Ok((self.own(group_infos(replies.next())?)?.position, self.pending_list(replies.next())?))
    }

    /// Those of `spans` in which the group has delivered everything, and has nothing pending.
    pub(super) async fn finished_among(&self, spans: Vec<Span>) -> Result<Vec<Span>, Error> {
        // The position is read first: an entry that is delivered by then and not pending later is finished.
        // That holds only on one server, so all is asked together.
        let request = self.command("XINFO GROUPS", &[]);
        let request =
            spans.iter().fold(request, |request, &span| self.and_pending(request, span, 1));
        let delivery = self.ask(&request).await?;
        let mut replies = delivery.replies();
        let position = self.own(group_infos(replies.next())?)?.position;
        let mut finished = Vec::new();
        for span in spans {
            if self.pending_list(replies.next())?.is_empty() && span.through <= position {
                finished.push(span);
            }
        }
        Ok(finished)
    }

    fn command(&self, name: &str, arguments: &[Word<'_>]) -> Request {
        Request::on_key(name, &self.key, arguments)
    }

    fn and_pending(&self, request: Request, span: Span, count: usize) -> Request {
        request.and("XPENDING", &self.key, &[&self.name, &span.after.next(), &span.through, &count])
    }

    fn pending_list(&self, reply: Option<Reply<'_>>) -> Result<Vec<PendingInfo>, Error> {
        let line = |line: Reply<'_>| {
            let mut parts = line.elements();
            let (id, holder) = (StreamId::in_reply(parts.next())?, parts.next()?.as_bytes()?);
            let mut own_names = std::iter::once(&self.consumer).chain(&self.predecessor);
            Some(PendingInfo {
                id,
                is_own: own_names.any(|name| name.as_bytes() == holder),
                // An entry that XNACK has released has -1.
                idle: number_in(parts.next()).map_or(Duration::MAX, Duration::from_millis),
            })
        };
        let lines = checked("XPENDING", reply)?.elements().map(line);
        lines.collect::<Option<_>>().ok_or_else(|| Error::unexpected("XPENDING"))
    }

    /// Claims those of `ids` that are still idle for `idle`, or are this consumer's.
    pub(super) async fn claim(
        &self,
        ids: &[StreamId],
        idle: Duration,
        (max_entries, max_bytes): (usize, usize),
    ) -> Result<Claimed, Error> {
        let ids = &ids[..ids.len().min(MAX_IDS_PER_CALL)];
        let header = Header {
            step: "claim",
            predecessor: self.predecessor.as_deref(),
            idle: millis(idle),
            max_entries,
            max_bytes,
            ..Header::default()
        };
        let delivery = self.script(header, ids).await?;
        let mut parts = delivery.replies().flat_map(Reply::elements);
        let mut next = || parts.next().ok_or_else(|| Error::unexpected("the group's script"));
        let entries = self.entries(&delivery, next()?)?;
        let deliveries = next()?.elements().map(|count| number_in(Some(count)).unwrap_or(0));
        let gone = next()?.elements().filter_map(|id| StreamId::in_reply(Some(id))).collect();
        let looked_at = number_in(Some(next()?)).unwrap_or(0) as usize;
        Ok(Claimed { entries: entries.into_iter().zip(deliveries).collect(), gone, looked_at })
    }

    /// Sets the idle time of those of `ids` that are still this consumer's, and their deliveries unless
    /// `counts` is empty. Returns the others, in order.
    pub(super) async fn keep(
        &self,
        ids: &[StreamId],
        counts: &[u64],
        idle: Duration,
    ) -> Result<Vec<StreamId>, Error> {
        let (mut lost, mut counts) = (Vec::new(), counts.chunks(MAX_IDS_PER_CALL));
        for ids in ids.chunks(MAX_IDS_PER_CALL) {
            let counts = counts.next().unwrap_or_default();
            let header = Header { step: "keep", counts, idle: millis(idle), ..Header::default() };
            let delivery = self.script(header, ids).await?;
            lost.extend(
                delivery
                    .replies()
                    .flat_map(Reply::elements)
                    .filter_map(|id| StreamId::in_reply(Some(id))),
            );
        }
        Ok(lost)
    }

    /// Moves the group over ids without entries, and corrects its count of entries read.
    pub(super) async fn skip(&self, span: Span, read: Option<u64>) -> Result<(), Error> {
        let header = Header { step: "move", counts: read.as_slice(), ..Header::default() };
        self.script(header, &[span.after, span.through]).await.map(drop)
    }

    /// Removes this consumer from the group, unless it has pending entries.
    pub(super) async fn leave(&self) -> Result<(), Error> {
        self.script(Header { step: "leave", ..Header::default() }, &[]).await.map(drop)
    }

    pub(super) async fn acknowledge(&self, ids: &[StreamId]) -> Result<(), Error> {
        let mut request = Request { commands: 1, ..Request::default() };
        encode_header(&mut request.wire, b'*', 3 + ids.len());
        for word in [b"XACK", self.key.as_slice(), self.name.as_bytes()] {
            encode_string(&mut request.wire, word);
        }
        ids.iter().for_each(|id| encode_string(&mut request.wire, id.to_string().as_bytes()));
        checked("XACK", self.ask(&request).await?.replies().next()).map(drop)
    }

    /// The first `count` entries of each span. The group does not move.
    pub(super) async fn peek(&self, spans: &[Span], count: usize) -> Result<Vec<Entry>, Error> {
        let delivery = self.ask(&self.ranges(spans, count)).await?;
        self.in_ranges(&delivery, spans.len())
    }

    /// The entries that the stream has at `ids`, and the id up to which it may have removed others.
    pub(super) async fn samples(
        &self,
        ids: &[StreamId],
    ) -> Result<(Vec<EntryDigest>, StreamId), Error> {
        let spans = Vec::from_iter(ids.iter().copied().map(Span::of_entry));
        let delivery =
            self.ask(&self.ranges(&spans, 1).and("XINFO STREAM", &self.key, &[])).await?;
        let found = self.in_ranges(&delivery, ids.len())?.iter().map(EntryDigest::of).collect();
        let stream = stream_info(delivery.replies().nth(ids.len()))?;
        Ok((found, stream.head().previous().max(stream.max_deleted())))
    }

    fn ranges(&self, spans: &[Span], count: usize) -> Request {
        let and = |request: Request, span: &Span| {
            request.and_range(&self.key, span.after, span.through, count)
        };
        spans.iter().fold(Request::default(), and)
    }

    /// The entries in the first `count` replies.
    fn in_ranges(&self, delivery: &Delivery, count: usize) -> Result<Vec<Entry>, Error> {
        let mut found = Vec::new();
        for reply in delivery.replies().take(count) {
            found.extend(self.entries(delivery, checked("XRANGE", Some(reply))?)?);
        }
        Ok(found)
    }

    fn entries(&self, delivery: &Delivery, list: Reply<'_>) -> Result<Vec<Entry>, Error> {
        let (count, rest) = split_header(list.raw());
        let start = list.offset_in(&delivery.bytes) + list.raw().len() - rest.len();
        Entry::index(delivery.bytes.clone(), start, count, &self.naming)
            .ok_or_else(|| Error::unexpected("a read of the stream"))
    }

    async fn script(&self, header: Header<'_>, ids: &[StreamId]) -> Result<Delivery, Error> {
        let delivery = self.ask(&self.script_request(header, ids)).await?;
        script_reply(&delivery)?;
        Ok(delivery)
    }

    fn script_request(&self, header: Header<'_>, ids: &[StreamId]) -> Request {
        let ids = ids.iter().copied().map(StoredId).collect();
        let header = Header { group: &self.name, consumer: &self.consumer, ids, ..header };
        script_call(&SCRIPT, &[&self.key], &header)
    }

    /// The key of a record about the group, in the stream's slot. Without a `name`, it is the group's.
    pub(super) async fn record_key(
        &self,
        kind: &str,
        name: Option<&str>,
    ) -> Result<Vec<u8>, Error> {
        let routes = self.topology.routes().await?;
        let own = name_of([Some(self.name.as_bytes()), Some(&self.key), None]);
        let prefix = format!("{}{kind}:", self.prefix);
        let tag = routes.tag(routes.slot(&self.key));
        Ok(stored_key(&prefix, tag, name.unwrap_or(&own).as_bytes()))
    }

    pub(super) async fn ask(&self, request: &Request) -> Result<Delivery, Error> {
        self.send(request, usize::MAX, &mut false).await
    }

    async fn send(
        &self,
        request: &Request,
        max_bytes: usize,
        was_lost: &mut bool,
    ) -> Result<Delivery, Error> {
        let topology = &self.topology;
        let purpose = Purpose::pages(topology.default_database(), max_bytes);
        let slot = topology.routes().await?.slot(&self.key);
        let retry = if self.has_joined { topology.retry().brief() } else { topology.retry() };
        topology.ask_tracking_loss(slot, purpose, request, retry, was_lost).await
    }
}

/// A call of one of the consumer's scripts, which take only keys and a header.
pub(super) fn script_call(script: &Script, keys: &[&[u8]], header: &impl Serialize) -> Request {
    let mut request = Request::default();
    Steps::default().encode(script.invocation(false), keys, header, &mut request);
    request
}

pub(super) fn name_of(parts: [Option<&[u8]>; 3]) -> String {
    let parts = parts.into_iter().flatten().map(|part| percent_encode(part, ESCAPED).to_string());
    parts.collect::<Vec<_>>().join("/")
}
