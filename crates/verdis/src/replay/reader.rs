//! Fetches pages one ahead of their use, from the stream and from its archive.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::archive::{Archive, off_thread};
use super::id::StoredId;
use super::naming::Naming;
use super::stream_info::{ArchiveContents, Counters, EntryDigest, StreamInfo};
use super::{Entry, StreamId};
use crate::connection::{Delivery, Purpose, Request, lock};
use crate::context::Context;
use crate::resp::{Frames, Reply, split_header};
use crate::verdict::{Cause, Error};

/// How far over its budget a page may turn out before it is dropped and asked for in parts.
const TOLERANCE: usize = 8;

/// All the entries that there were up to the id `through`.
pub(super) struct FetchedPage {
    pub(super) entries: Vec<Entry>,
    pub(super) through: StreamId,
    pub(super) origin: ReadFrom,
}

pub(super) enum ReadFrom {
    /// The stream, with its XINFO from just after the page. `None` if the stream is gone.
    Live(Option<StreamInfo>),
    Archive,
}

/// Why a key is no stream.
#[derive(Clone, Copy)]
pub(super) enum Absent {
    Missing,
    WrongType,
}

pub(super) struct Reader {
    pub(super) context: Arc<Context>,
    pub(super) key: Vec<u8>,
    pub(super) naming: Arc<Naming>,
    pub(super) max_count: usize,
    pub(super) max_bytes: usize,
    /// The next page's COUNT, and the size of the last XINFO, which holds two whole entries.
    pub(super) count: usize,
    pub(super) info_bytes: usize,
    /// Whether the server has `XTRIM ... ACKED`, once that is known.
    pub(super) has_acked_trim: Option<bool>,
}

/// The task that reads ahead. Dropping this ends it.
pub(super) struct ReadAhead {
    pages: mpsc::Receiver<Result<FetchedPage, Error>>,
    task: JoinHandle<()>,
}

impl ReadAhead {
    pub(super) async fn next(&mut self) -> Result<FetchedPage, Error> {
        self.pages.recv().await.unwrap_or_else(|| Err(Cause::Cancelled.into()))
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Reader {
    pub(super) async fn info(&mut self) -> Result<Result<StreamInfo, Absent>, Error> {
        if self.has_acked_trim.is_none() {
            self.has_acked_trim = Some(self.ask_about_acked_trim().await?);
        }
        let delivery =
            self.ask(&Request::of([b"XINFO", b"STREAM".as_slice(), &self.key]), usize::MAX).await?;
        let info = self.parse_info(&delivery, delivery.replies().next())?;
        self.count = self.fitting(self.info_bytes.saturating_sub(400) / 2);
        Ok(info)
    }

    /// Redis 8.2 brought that option together with XDELEX. Valkey has higher version numbers and
    /// neither of them. A server that will not tell may have it.
    async fn ask_about_acked_trim(&self) -> Result<bool, Error> {
        if self.context.topology.routes().await?.is_older_than([8, 2, 0]) {
            return Ok(false);
        }
        let delivery = self.ask(&Request::of(["COMMAND", "INFO", "XDELEX"]), usize::MAX).await?;
        let command = delivery.replies().flat_map(Reply::elements).next();
        Ok(command.is_none_or(|command| command.elements().next().is_some()))
    }

    /// The entry with this id, as it is now.
    pub(super) async fn probe(&self, id: StreamId) -> Result<Option<EntryDigest>, Error> {
        let delivery = self.ask(&self.range(id.previous(), id, 1), usize::MAX).await?;
        Ok(self.parse_entries(&delivery)?.first().map(EntryDigest::of))
    }

    pub(super) fn start(
        mut self,
        mut cursor: StreamId,
        through: StreamId,
        archive: Option<(Archive, ArchiveContents)>,
    ) -> ReadAhead {
        let archive = archive.map(|(file, contents)| (Arc::new(Mutex::new(file)), contents));
        let (sender, pages) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            let mut unmerged = Vec::new();
            while cursor < through {
                // Reserving first keeps it to one page in use and one ahead.
                let Ok(slot) = sender.reserve().await else { return };
                let page = match &archive {
                    Some((_, contents)) if cursor.next() < contents.first => {
                        self.live(cursor, through.min(contents.first.previous())).await
                    }
                    Some((archive, contents)) if cursor < contents.last.id => {
                        self.archived(archive, &mut unmerged, cursor, through.min(contents.last.id))
                            .await
                    }
                    _ => self.live(cursor, through).await,
                };
                cursor = page.as_ref().map_or(through, |page| page.through);
                slot.send(page);
            }
        });
        ReadAhead { pages, task }
    }

    /// The archive's entries together with the stream's, since a filter may have left some out of it.
    async fn archived(
        &mut self,
        archive: &Arc<Mutex<Archive>>,
        unmerged: &mut Vec<Entry>,
        after: StreamId,
        through: StreamId,
    ) -> Result<FetchedPage, Error> {
        if unmerged.is_empty() {
            let (archive, naming, limits) =
                (archive.clone(), self.naming.clone(), (self.max_count, self.max_bytes));
            *unmerged =
                off_thread(move || lock(&archive).page((after, through), limits, &naming)).await?;
        }
        let live = self.live(after, unmerged.last().map_or(through, Entry::id)).await?;
        let later =
            unmerged.split_off(unmerged.partition_point(|entry| entry.id() <= live.through));
        let mut entries = std::mem::replace(unmerged, later);
        entries.extend(live.entries);
        entries.sort_by_key(Entry::id);
        entries.dedup_by_key(|entry| entry.id());
        Ok(FetchedPage { entries, through: live.through, origin: ReadFrom::Archive })
    }

    async fn live(&mut self, after: StreamId, through: StreamId) -> Result<FetchedPage, Error> {
        let delivery = loop {
            let mut request = self.range(after, through, self.count);
            request.push([b"XINFO", b"STREAM".as_slice(), &self.key]);
            let limit = self.max_bytes.saturating_mul(TOLERANCE).max(self.info_bytes * 2);
            let limit = limit.checked_next_power_of_two().filter(|_| self.count > 1);
            match self.ask(&request, limit.unwrap_or(usize::MAX)).await {
                Err(error) if error.cause() == Cause::Protocol && self.count > 1 => {
                    self.count = self.count.div_ceil(TOLERANCE * 4);
                }
                delivery => break delivery?,
            }
        };
        let entries = self.parse_entries(&delivery)?;
        // XINFO's reply starts where the last entry ends, which saves scanning the page again.
        let second = match entries.last() {
            Some(last) => Frames::new(&delivery.bytes[last.end()..]).next(),
            None => delivery.replies().nth(1),
        };
        let info = self.parse_info(&delivery, second)?.ok();
        let last = entries.iter().try_fold(after, |previous, entry| {
            Some(entry.id()).filter(|&id| id > previous && id <= through)
        });
        let last = last.ok_or_else(|| Error::unexpected("XRANGE"))?;
        let through = if entries.len() < self.count { through } else { last };
        // The mean alone would miss entries that grow towards the page's end.
        let mean = entries.iter().map(Entry::size).sum::<usize>() / entries.len().max(1);
        let size = mean.max(entries.last().map_or(0, Entry::size));
        self.count = self.fitting(size).min(self.count.saturating_mul(4));
        Ok(FetchedPage { entries, through, origin: ReadFrom::Live(info) })
    }

    fn fitting(&self, entry_bytes: usize) -> usize {
        (self.max_bytes / (entry_bytes + 32)).clamp(1, self.max_count)
    }

    fn range(&self, after: StreamId, through: StreamId, count: usize) -> Request {
        let [start, end, count] =
            [after.next().to_string(), through.to_string(), count.to_string()];
        Request::of([
            b"XRANGE",
            self.key.as_slice(),
            start.as_bytes(),
            end.as_bytes(),
            b"COUNT",
            count.as_bytes(),
        ])
    }

    async fn ask(&self, request: &Request, page_bytes: usize) -> Result<Delivery, Error> {
        let topology = &self.context.topology;
        let purpose = Purpose::pages(topology.default_database(), page_bytes);
        let slot = topology.routes().await?.slot(&self.key);
        topology.ask_for(slot, purpose, request, topology.retry()).await
    }

    fn parse_entries(&self, delivery: &Delivery) -> Result<Vec<Entry>, Error> {
        // The first reply is looked at in place, since finding its end would be a pass of its own.
        if !delivery.bytes.starts_with(b"*") {
            return match delivery.replies().next() {
                Some(reply) if absence(reply).is_some() => Ok(Vec::new()),
                reply => Error::check("XRANGE", reply).and(Err(Error::unexpected("XRANGE"))),
            };
        }
        let (count, rest) = split_header(&delivery.bytes);
        Entry::index(delivery.bytes.clone(), delivery.bytes.len() - rest.len(), count, &self.naming)
            .ok_or_else(|| Error::unexpected("XRANGE"))
    }

    fn parse_info(
        &mut self,
        delivery: &Delivery,
        reply: Option<Reply<'_>>,
    ) -> Result<Result<StreamInfo, Absent>, Error> {
        if let Some(absent) = reply.and_then(absence) {
            return Ok(Err(absent));
        }
        let reply = Error::check("XINFO STREAM", reply)?;
        self.info_bytes = reply.raw().len();
        let number = |name| u64::try_from(reply.field(name)?.as_int()?).ok();
        let id = |name| StreamId::parse(reply.field(name)?.as_bytes()?);
        let entry = |name| {
            let start = reply.field(name)?.offset_in(&delivery.bytes);
            Entry::index(delivery.bytes.clone(), start, 1, &self.naming)?.pop()
        };
        let info = || {
            let counters = number("entries-added").zip(id("max-deleted-entry-id"));
            Some(StreamInfo {
                length: number("length")?,
                first: entry("first-entry").as_ref().map(EntryDigest::of),
                newest: entry("last-entry").map(|entry| StoredId(entry.id())),
                last_generated: id("last-generated-id")?,
                counters: counters.map(|(added, max_deleted)| Counters { added, max_deleted }),
                may_trim_the_middle: self.has_acked_trim != Some(false) && number("groups")? > 0,
            })
        };
        info().map(Ok).ok_or_else(|| Error::unexpected("XINFO STREAM"))
    }
}

fn absence(reply: Reply<'_>) -> Option<Absent> {
    match reply.as_error()? {
        b"ERR no such key" => Some(Absent::Missing),
        line => line.starts_with(b"WRONGTYPE").then_some(Absent::WrongType),
    }
}
