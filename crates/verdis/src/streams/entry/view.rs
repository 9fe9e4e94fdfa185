//! One entry, as a view of the buffer that its page was read into.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use percent_encoding::percent_encode;

use super::StreamId;
use super::naming::{ESCAPED, Naming, Position};
use crate::resp::{Arguments, split_header, split_string};
use crate::streams::brief_debug;

const MAX_KEY_BYTES: usize = 200;

struct Buffer {
    bytes: Bytes,
    naming: Arc<Naming>,
}

/// One entry of a stream, with its fields in order, repeated names and binary bytes included.
///
/// A clone is cheap, and keeps its whole page in memory. `Debug` shows only the id.
#[derive(Clone)]
pub struct Entry {
    id: StreamId,
    buffer: Arc<Buffer>,
    /// Where its names and values are in the buffer, as a RESP array.
    fields: Range<usize>,
    deliveries: u64,
}

impl Entry {
    /// Indexes `count` entries that lie side by side from `start` on, as XRANGE gives them. `None`
    /// if they have another form.
    pub(crate) fn index(
        bytes: Bytes,
        start: usize,
        count: usize,
        naming: &Arc<Naming>,
    ) -> Option<Vec<Self>> {
        let buffer = Arc::new(Buffer { bytes, naming: naming.clone() });
        let offset = |rest: &[u8]| buffer.bytes.len() - rest.len();
        let mut rest = buffer.bytes.get(start..)?;
        let mut entries = Vec::with_capacity(count.min(rest.len()));
        for _ in 0..count {
            let (id, fields) = split_string(rest.strip_prefix(b"*2\r\n")?);
            let strings;
            (strings, rest) = split_header(Some(fields).filter(|fields| fields.starts_with(b"*"))?);
            for _ in 0..strings {
                rest = split_string(Some(rest).filter(|rest| rest.starts_with(b"$"))?).1;
            }
            let fields = offset(fields)..offset(rest);
            entries.push(Self {
                id: StreamId::parse(id)?,
                buffer: buffer.clone(),
                fields,
                deliveries: 0,
            });
        }
        Some(entries)
    }

    /// The one entry that starts at `start`.
    pub(crate) fn at(bytes: Bytes, start: usize, naming: &Arc<Naming>) -> Option<Self> {
        Self::index(bytes, start, 1, naming)?.pop()
    }

    /// Its id.
    #[must_use]
    #[inline]
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// The key of its stream. It is empty if the entry comes from a file that does not say.
    #[must_use]
    pub fn stream(&self) -> &[u8] {
        &self.naming().stream
    }

    /// How often its consumer group has delivered it, this time included, so 1 at first. Deliveries that
    /// met an outage do not count. In a replay, which has no group, it is 0.
    #[must_use]
    pub fn deliveries(&self) -> u64 {
        self.deliveries
    }

    pub(crate) fn in_delivery(self, deliveries: u64) -> Self {
        Self { deliveries, ..self }
    }

    /// Its names and values, in order.
    #[inline]
    pub fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        let mut strings = self.strings();
        std::iter::from_fn(move || Some((strings.next()?, strings.next()?)))
    }

    /// The value of a field. If the name occurs more than once, its last value.
    #[must_use]
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.pairs().filter(|pair| pair.0 == name.as_ref()).last().map(|pair| pair.1)
    }

    /// As [`get`](Self::get), if the value is UTF-8.
    #[must_use]
    pub fn text(&self, name: impl AsRef<[u8]>) -> Option<&str> {
        str::from_utf8(self.get(name)?).ok()
    }

    /// A name for the event that is the same in every run: `source/id`, or with key fields
    /// `source/value/value`. It is printable ASCII of at most 200 bytes; a longer one is hashed.
    ///
    /// The [source](crate::replay::Replay::source) is the stream's key unless one is given. A dead letter that
    /// is replayed from its file or stream keeps the key that it had.
    #[must_use]
    pub fn idempotency_key(&self) -> String {
        self.original_key().map_or_else(|| self.key_from(&self.naming().key_fields), str::to_owned)
    }

    pub(crate) fn key_from(&self, fields: &[Vec<u8>]) -> String {
        let mut key = self.naming().prefix.clone();
        if fields.is_empty() {
            key = format!("{key}/{}", self.id);
        }
        for field in fields {
            key.push('/');
            key.extend(percent_encode(
                &self.lookup(field).unwrap_or_default().unwrap_or_default(),
                ESCAPED,
            ));
        }
        if key.len() > MAX_KEY_BYTES { blake3::hash(key.as_bytes()).to_string() } else { key }
    }

    #[inline]
    pub(crate) fn naming(&self) -> &Naming {
        &self.buffer.naming
    }

    #[inline]
    pub(crate) fn stream_index(&self) -> usize {
        self.naming().position.stream_index()
    }

    /// Text by which a checkpoint can be moved past it.
    pub(crate) fn bookmark(&self) -> String {
        self.naming().position.bookmark(self.id)
    }

    /// Its id for a message, with its stream if it is one of several.
    pub(crate) fn label(&self) -> String {
        match self.naming().shows_stream {
            true => format!("{} of {}", self.id, super::naming::shown(self.stream())),
            false => self.id.to_string(),
        }
    }

    pub(crate) fn is_idempotency_key(text: &str) -> bool {
        (1..=MAX_KEY_BYTES).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_graphic())
    }

    /// Where it was read, and its rank there. Among entries from one place, a job's sink gets rising
    /// ranks, which are the same in every run.
    pub(crate) fn place(&self) -> (&[u8], StreamId) {
        match self.naming().position {
            Position::Line { number, .. } => (b"", StreamId::new(number, 0)),
            Position::OnlyStream | Position::Stream(_) => (self.stream(), self.id),
        }
    }

    #[inline]
    pub(crate) fn strings(&self) -> Arguments<'_> {
        Arguments::new(&self.buffer.bytes[self.fields.clone()])
    }

    /// A copy that does not keep its page in memory.
    pub(crate) fn detached(&self) -> Self {
        let bytes = Bytes::copy_from_slice(&self.buffer.bytes[self.fields.clone()]);
        let buffer = Arc::new(Buffer { bytes, naming: self.buffer.naming.clone() });
        Self { id: self.id, buffer, fields: 0..self.size(), deliveries: self.deliveries }
    }

    /// Where it ends in its page's buffer.
    pub(crate) fn end(&self) -> usize {
        self.fields.end
    }

    pub(crate) fn size(&self) -> usize {
        self.fields.len()
    }

    /// About the size of the entries that follow these. The mean alone would miss entries that grow
    /// towards the page's end.
    pub(crate) fn next_size(entries: &[Self]) -> Option<usize> {
        let last = entries.last()?.size();
        Some(last.max(entries.iter().map(Self::size).sum::<usize>() / entries.len()))
    }

    /// Tells this entry from another with the same id. The order of fields does not count, since a tool
    /// may have sorted them in an archive.
    pub(crate) fn digest(&self) -> String {
        let mut pairs: Vec<_> = self.pairs().collect();
        pairs.sort_unstable();
        super::filter::digest(pairs.into_iter().flat_map(<[&[u8]; 2]>::from))
    }
}

brief_debug!(Entry, this => id: this.id);
