//! Fetches one stream's pages, from the server and from its archive.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::archive::{Archive, off_thread};
use crate::connection::{Delivery, Purpose, Request};
use crate::resp::{Frames, Reply, split_header};
use crate::streams::entry::{ArchiveContents, Entry, EntryDigest, Naming, StreamId, StreamInfo};
use crate::streams::sink::RunOptions;
use crate::verdict::{Cause, Error};

/// How far over its budget a page may turn out before it is dropped and asked for in parts.
const TOLERANCE: usize = 8;
const SMALL_PAGE_BYTES: usize = 64 << 10;

/// All the entries that there were up to the id `through`.
pub(super) struct FetchedPage {
    pub(super) entries: Vec<Entry>,
    pub(super) through: StreamId,
    pub(super) origin: ReadFrom,
    /// What the stream held at [`ReadRange::anchor`], if that was asked for.
    pub(super) probe: Option<Probe>,
}

pub(super) struct Probe {
    pub(super) id: StreamId,
    pub(super) found: Option<EntryDigest>,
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

/// The ids that a read is for.
#[derive(Clone, Copy)]
pub(super) struct ReadRange {
    pub(super) after: StreamId,
    /// The stream is known to have come this far, so a page that is not full has all up to here.
    pub(super) through: StreamId,
    /// A follower also takes what has been added since, up to here.
    pub(super) reach: StreamId,
    /// The last entry that a follower has read. A server that goes back to a snapshot can give its id
    /// to another entry, and then have the same figures as before.
    pub(super) anchor: Option<StreamId>,
}

/// What the readers of one replay share.
pub(super) struct ReaderSettings {
    pub(super) options: RunOptions,
    /// Whether the server has `XTRIM ... ACKED`, once that is known.
    has_acked_trim: OnceCell<bool>,
    /// A follower that has started waits out outages itself, and must hear of them soon.
    pub(super) is_followed: AtomicBool,
}

impl ReaderSettings {
    pub(super) fn new(options: RunOptions) -> Arc<Self> {
        Arc::new(Self { options, has_acked_trim: OnceCell::new(), is_followed: false.into() })
    }
}

#[derive(Clone)]
pub(super) struct Reader {
    source: Arc<ReaderSettings>,
    pub(super) key: Vec<u8>,
    pub(super) naming: Arc<Naming>,
    pub(super) archive: Option<Archive>,
    /// About the size of the next entries, and that of the last XINFO, which holds two whole ones.
    pub(super) entry_bytes: usize,
    info_bytes: usize,
    /// The next page's highest COUNT. It grows step by step, in case the entries do too.
    max_count: usize,
    pub(super) is_wrong_type: bool,
    /// Its first and last entry were dead letters, at the last look.
    pub(super) is_dead_letter: bool,
}

impl Reader {
    pub(super) fn new(source: Arc<ReaderSettings>, key: Vec<u8>) -> Self {
        Self {
            source,
            key,
            naming: Arc::default(),
            archive: None,
            entry_bytes: 0,
            info_bytes: 0,
            max_count: 1,
            is_wrong_type: false,
            is_dead_letter: false,
        }
    }

    pub(super) fn archived(&self) -> Option<&ArchiveContents> {
        self.archive.as_ref().map(|archive| &archive.contents)
    }

    pub(super) async fn info(&mut self) -> Result<Result<StreamInfo, Absent>, Error> {
        self.source.has_acked_trim.get_or_try_init(|| self.ask_about_acked_trim()).await?;
        let request = Request::on_key("XINFO STREAM", &self.key, &[]);
        let delivery = self.ask(&request, usize::MAX).await?;
        let info = self.parse_info(&delivery, delivery.replies().next())?;
        self.entry_bytes = self.info_bytes.saturating_sub(400) / 2;
        self.max_count = usize::MAX;
        Ok(info)
    }

    /// Redis 8.2 brought that option together with XDELEX. Valkey has higher version numbers and
    /// neither of them. A server that will not tell may have it.
    async fn ask_about_acked_trim(&self) -> Result<bool, Error> {
        if self.source.options.context.topology.routes().await?.is_older_than([8, 2, 0]) {
            return Ok(false);
        }
        let delivery = self.ask(&Request::of(["COMMAND", "INFO", "XDELEX"]), usize::MAX).await?;
        let command = delivery.replies().flat_map(Reply::elements).next();
        Ok(command.is_none_or(|command| command.elements().next().is_some()))
    }

    /// The entry with this id, as it is now.
    pub(super) async fn probe(&self, id: StreamId) -> Result<Option<EntryDigest>, Error> {
        let request = Request::default().and_range(&self.key, id.previous(), id, 1);
        let delivery = self.ask(&request, usize::MAX).await?;
        Ok(self.parse_entries(&delivery.bytes)?.first().map(EntryDigest::of))
    }

    /// The next page, of about `bytes`.
    pub(super) async fn page(
        &mut self,
        ids: ReadRange,
        bytes: usize,
    ) -> Result<FetchedPage, Error> {
        let up_to = |id: StreamId| ReadRange { through: id, reach: id, ..ids };
        match self.archived().map(|contents| (contents.first, contents.last.id)) {
            Some((first, _)) if ids.after.next() < first && ids.after < ids.through => {
                self.live(up_to(ids.through.min(first.previous())), bytes).await
            }
            Some((_, last)) if ids.after < last.min(ids.through) => {
                self.with_archive(up_to(ids.through.min(last)), bytes).await
            }
            _ => self.live(ids, bytes).await,
        }
    }

    /// The archive's entries together with the stream's, since a filter may have left some out of it.
    async fn with_archive(&mut self, ids: ReadRange, bytes: usize) -> Result<FetchedPage, Error> {
        let Some(mut archive) = self.archive.take() else { return self.live(ids, bytes).await };
        if archive.unmerged.is_empty() {
            let (naming, limits) = (self.naming.clone(), (self.source.options.page_entries, bytes));
            let span = (ids.after, ids.through);
            let read = move || archive.read_page(span, limits, &naming).map(|()| archive);
            archive = off_thread(read).await?;
        }
        let unmerged = &mut archive.unmerged;
        let last = unmerged.last().map_or(ids.through, Entry::id);
        let live = self.live(ReadRange { through: last, reach: last, ..ids }, bytes).await?;
        let later =
            unmerged.split_off(unmerged.partition_point(|entry| entry.id() <= live.through));
        let mut entries = std::mem::replace(unmerged, later);
        entries.extend(live.entries);
        entries.sort_by_key(Entry::id);
        entries.dedup_by_key(|entry| entry.id());
        self.archive = Some(archive);
        Ok(FetchedPage { entries, through: live.through, origin: ReadFrom::Archive, probe: None })
    }

    async fn live(&mut self, ids: ReadRange, bytes: usize) -> Result<FetchedPage, Error> {
        let fitting = bytes / (self.entry_bytes + 32);
        let mut count = fitting.min(self.max_count).clamp(1, self.source.options.page_entries);
        let delivery = loop {
            let mut request = Request::default().and_range(&self.key, ids.after, ids.reach, count);
            if let Some(id) = ids.anchor {
                request = request.and("XRANGE", &self.key, &[&id, &id]);
            }
            let request = request.and("XINFO STREAM", &self.key, &[]);
            // Each limit has a connection of its own, so there should be few different ones.
            let limit = bytes.max(SMALL_PAGE_BYTES).saturating_mul(TOLERANCE);
            let limit = limit.max(self.info_bytes * 2).checked_next_power_of_two();
            match self.ask(&request, limit.filter(|_| count > 1).unwrap_or(usize::MAX)).await {
                Err(error) if error.cause() == Cause::Protocol && count > 1 => {
                    count = count.div_ceil(TOLERANCE * 4);
                }
                delivery => break delivery?,
            }
        };
        let mut entries = self.parse_entries(&delivery.bytes)?;
        // The next reply starts where the last entry ends, which saves scanning the page again.
        let len = entries.last().map(Entry::end);
        let mut later = Frames::new(&delivery.bytes[len.unwrap_or(0)..]).skip(len.is_none().into());
        let mut probe = None;
        if let Some(id) = ids.anchor {
            let reply = later.next().ok_or_else(|| Error::unexpected("XRANGE"))?;
            let found = self.parse_entries(&delivery.bytes.slice_ref(reply.raw()))?;
            probe = Some(Probe { id, found: found.first().map(EntryDigest::of) });
        }
        let info = self.parse_info(&delivery, later.next())?.ok();
        // A page that waits in a merge must not keep a much larger buffer in memory.
        let is_small = |len: &usize| *len < SMALL_PAGE_BYTES.max(self.info_bytes * 2);
        if let Some(len) = len.filter(|_| self.naming.shows_stream).filter(is_small) {
            entries = self.parse_entries(&Bytes::copy_from_slice(&delivery.bytes[..len]))?;
        }
        let last = entries.iter().try_fold(ids.after, |previous, entry| {
            Some(entry.id()).filter(|&id| id > previous && id <= ids.reach)
        });
        let last = last.ok_or_else(|| Error::unexpected("XRANGE"))?;
        let through = if entries.len() < count { ids.through.max(last) } else { last };
        self.entry_bytes = Entry::next_size(&entries).unwrap_or(self.entry_bytes);
        self.max_count = count.saturating_mul(4);
        Ok(FetchedPage { entries, through, origin: ReadFrom::Live(info), probe })
    }

    async fn ask(&self, request: &Request, page_bytes: usize) -> Result<Delivery, Error> {
        let topology = &self.source.options.context.topology;
        let purpose = Purpose::pages(topology.default_database(), page_bytes);
        let slot = topology.routes().await?.slot(&self.key);
        let is_followed = self.source.is_followed.load(Ordering::Relaxed);
        let retry = if is_followed { topology.retry().brief() } else { topology.retry() };
        topology.ask_for(slot, purpose, request, retry).await
    }

    fn parse_entries(&self, replies: &Bytes) -> Result<Vec<Entry>, Error> {
        // The first reply is looked at in place, since finding its end would be a pass of its own.
        if !replies.starts_with(b"*") {
            return match Frames::new(replies).next() {
                Some(reply) if absence(reply).is_some() => Ok(Vec::new()),
                reply => Error::check("XRANGE", reply).and(Err(Error::unexpected("XRANGE"))),
            };
        }
        let (count, rest) = split_header(replies);
        Entry::index(replies.clone(), replies.len() - rest.len(), count, &self.naming)
            .ok_or_else(|| Error::unexpected("XRANGE"))
    }

    fn parse_info(
        &mut self,
        delivery: &Delivery,
        reply: Option<Reply<'_>>,
    ) -> Result<Result<StreamInfo, Absent>, Error> {
        let absent = reply.and_then(absence);
        self.is_wrong_type = matches!(absent, Some(Absent::WrongType));
        if let Some(absent) = absent {
            return Ok(Err(absent));
        }
        let reply = Error::check("XINFO STREAM", reply)?;
        self.info_bytes = reply.raw().len();
        let [first, last] = ["first-entry", "last-entry"].map(|end| {
            let start = reply.field(end)?.offset_in(&delivery.bytes);
            Entry::at(delivery.bytes.clone(), start, &self.naming)
        });
        let is_dead = |end: &Entry| end.is_dead_letter_in(&self.key);
        self.is_dead_letter =
            first.as_ref().is_some_and(is_dead) && last.as_ref().is_some_and(is_dead);
        let mut info = StreamInfo::parse(reply)?;
        info.first = first.as_ref().map(EntryDigest::of);
        info.may_trim_the_middle &= self.source.has_acked_trim.get() != Some(&false);
        Ok(Ok(info))
    }
}

fn absence(reply: Reply<'_>) -> Option<Absent> {
    match reply.as_error()? {
        b"ERR no such key" => Some(Absent::Missing),
        line => line.starts_with(b"WRONGTYPE").then_some(Absent::WrongType),
    }
}
