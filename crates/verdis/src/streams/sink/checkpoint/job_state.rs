//! How far a job has come in each of its streams, or in its file. No I/O.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Identity;
use super::gap_file::PassedGap;
use super::gap_tracker::GapTracker;
use crate::streams::entry::id::text;
use crate::streams::entry::naming::key_text;
use crate::streams::entry::{Entry, GapSpan, Position, StoredId, StreamId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct JobState {
    pub(crate) identity: Identity,
    /// The window as it was asked for, resolved when the job started.
    pub(crate) after: Option<StoredId>,
    pub(crate) last: Option<StoredId>,
    /// A stream keeps its index for as long as the job lives. They are shared, since the state is
    /// copied for every page.
    pub(crate) streams: Vec<Arc<StreamState>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) file: Option<FileState>,
    /// Lines of the file that may have applied although the checkpoint has not passed them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sent: Option<SentLines>,
    /// At least so many entries after the checkpoint have applied, in other slots of a Cluster.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) ahead: u64,
    /// Only in a store's copy: a page went to the target, and its outcome was not known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) in_doubt: bool,
    /// What the sink's `flush` returned.
    pub(crate) mark: Option<String>,
    /// The last run was not killed and met no error, so it had no effects past this checkpoint.
    #[serde(default)]
    pub(crate) is_closed: bool,
    /// How many entries it has finished.
    #[serde(default)]
    pub(crate) total: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StreamState {
    /// `None` in a replay of one stream.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "key_text")]
    pub(crate) key: Option<Vec<u8>>,
    /// Where reading began.
    pub(crate) origin: StoredId,
    #[serde(rename = "watch")]
    pub(crate) tracker: GapTracker,
    /// The gaps that the job has passed, in any of its runs.
    #[serde(default)]
    pub(crate) gaps: Vec<GapSpan>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileState {
    /// How many of its entries are finished, a digest of their lines, and the id of the last.
    pub(crate) passed: u64,
    pub(crate) digest: u64,
    #[serde(with = "text")]
    pub(crate) id: StreamId,
    /// How many entries it held when it was last opened.
    pub(crate) len: u64,
}

/// A file's first entries: how many, and a digest of their lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SentLines {
    pub(crate) count: u64,
    pub(crate) digest: u64,
}

/// What becomes of the job's state once the first `at` entries of a page are finished.
pub(crate) struct StateChange {
    pub(crate) at: usize,
    pub(crate) change: Change,
}

pub(crate) enum Change {
    /// With a gap, this is the stream's state beyond it.
    Stream {
        index: usize,
        state: Arc<StreamState>,
        gap: Option<GapSpan>,
    },
    File(FileState),
}

impl StateChange {
    pub(crate) fn gap(&self) -> Option<(usize, GapSpan)> {
        match self.change {
            Change::Stream { index, gap, .. } => Some((index, gap?)),
            Change::File(_) => None,
        }
    }
}

/// Entries with no gap between them, and the steps that lie among them.
#[derive(Clone, Copy)]
pub(crate) struct PageSlice<'a> {
    pub(crate) entries: &'a [Entry],
    pub(crate) steps: &'a [StateChange],
    /// How many entries of the page came before these.
    pub(crate) offset: usize,
}

impl<'a> PageSlice<'a> {
    pub(crate) fn of(entries: &'a [Entry]) -> Self {
        Self { entries, steps: &[], offset: 0 }
    }
}

/// One stream's finished entries that no step accounts for.
#[derive(Clone, Copy, Default)]
struct Remainder<'a> {
    /// The entries before this index are in a step.
    from: usize,
    count: usize,
    last: Option<&'a Entry>,
}

impl JobState {
    pub(crate) fn trackers(&self) -> impl Iterator<Item = &GapTracker> + Clone {
        self.streams.iter().map(|stream| &stream.tracker)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.trackers().all(GapTracker::is_finished)
            && self.file.is_none_or(|file| file.passed >= file.len)
    }

    pub(crate) fn is_of_one_stream(&self) -> bool {
        self.streams.len() == 1
    }

    /// If not, the job can start from its beginning without repeating anything.
    pub(crate) fn may_have_effects(&self) -> bool {
        self.streams.iter().any(|stream| stream.tracker.cursor > stream.origin.0)
            || self.file.is_some_and(|file| file.passed > 0)
            || self.ahead > 0
            || self.in_doubt
    }

    /// Every entry up to this id is finished. In a file, it is the id of the last finished entry.
    pub(crate) fn position(&self) -> StreamId {
        let open = self.trackers().filter(|tracker| tracker.cursor < tracker.through);
        let first_open = open.map(|tracker| tracker.cursor).min();
        let last = || self.trackers().map(|tracker| tracker.cursor).max();
        first_open.or_else(last).or(self.file.map(|file| file.id)).unwrap_or_default()
    }

    /// Whether it has finished entries that `other`, of the same job, has not.
    pub(crate) fn is_ahead_of(&self, other: &Self) -> bool {
        let passed = |state: &Self| state.file.map(|file| file.passed);
        self.trackers().zip(other.trackers()).any(|(own, other)| own.cursor > other.cursor)
            || passed(self) > passed(other)
    }

    /// The same job before its first entry.
    pub(crate) fn rewound(&self) -> Self {
        let rewind = |stream: &Arc<StreamState>| {
            let tracker = stream.tracker.rewound(stream.origin.0);
            Arc::new(StreamState { tracker, gaps: Vec::new(), key: stream.key.clone(), ..**stream })
        };
        // The slots know a file's lines by their numbers, so those that were passed must stay as they are.
        let passed = self.file.map(|file| SentLines { count: file.passed, digest: file.digest });
        Self {
            streams: self.streams.iter().map(rewind).collect(),
            file: self.file.map(|file| FileState { len: file.len, ..FileState::default() }),
            sent: self.sent.max(passed),
            in_doubt: false,
            is_closed: false,
            total: 0,
            ..self.clone()
        }
    }

    /// A job that has yet to read what this one has passed, and nothing else.
    pub(crate) fn passed_part(&self) -> Self {
        let mut part = self.rewound();
        for (stream, tracker) in part.streams.iter_mut().zip(self.trackers()) {
            Arc::make_mut(stream).tracker.through = tracker.cursor;
        }
        part.file = self.file.map(|file| FileState { len: file.passed, ..FileState::default() });
        part
    }

    pub(crate) fn passed_gaps(&self) -> Vec<PassedGap> {
        let streams = self.streams.iter();
        streams
            .flat_map(|stream| {
                stream.gaps.iter().map(|&span| PassedGap { stream: stream.key.clone(), span })
            })
            .collect()
    }

    pub(crate) fn apply(&mut self, change: &Change) {
        match change {
            Change::Stream { index, state, .. } => self.streams[*index] = state.clone(),
            Change::File(file) => self.file = Some(*file),
        }
    }

    /// Moves on from `slice.entries[..from]` being finished to `slice.entries[..to]`.
    pub(crate) fn pass(&mut self, slice: PageSlice<'_>, from: usize, to: usize) {
        let PageSlice { entries, steps, offset } = slice;
        let Some(last) = entries[from..to].last() else { return };
        self.total = self.total.saturating_add((to - from) as u64);
        self.pass_line(last.id(), last.naming().position);
        let mut remainders = vec![Remainder::default(); self.streams.len()];
        for step in steps.iter().filter(|step| step.at > offset + from && step.at <= offset + to) {
            self.apply(&step.change);
            if let Change::Stream { index, .. } = step.change {
                remainders[index].from = step.at - offset;
            }
        }
        let mut open = 0;
        for (place, entry) in (from..).zip(&entries[from..to]) {
            let remainder = remainders.get_mut(entry.stream_index());
            if let Some(remainder) = remainder.filter(|remainder| place >= remainder.from) {
                open += usize::from(remainder.count == 0);
                remainder.count += 1;
                remainder.last = Some(entry);
            }
        }
        let mut pass = |index: usize, remainder: &mut Remainder<'_>, next: Option<StreamId>| {
            let Some(last) = remainder.last.take() else { return false };
            let tracker = &mut Arc::make_mut(&mut self.streams[index]).tracker;
            tracker.pass(remainder.count, Some(last), last.id(), next);
            true
        };
        // Each stream's next entry is noted too, so that its loss before the next run is certain.
        let mut later = entries[to..].iter();
        while open > 0
            && let Some(next) = later.next()
        {
            let index = next.stream_index();
            open -= usize::from(pass(index, &mut remainders[index], Some(next.id())));
        }
        for (index, remainder) in remainders.iter_mut().enumerate() {
            pass(index, remainder, None);
        }
    }

    /// Moves past the entry with this [bookmark](Entry::bookmark), and those before it in its stream.
    pub(crate) fn pass_bookmark(&mut self, bookmark: &str) {
        let Some((id, position)) = Position::parse_bookmark(bookmark) else { return };
        self.pass_line(id, position);
        if let Some(stream) = self.streams.get_mut(position.stream_index()) {
            Arc::make_mut(stream).tracker.jump(id);
        }
    }

    fn pass_line(&mut self, id: StreamId, position: Position) {
        if let (Some(file), Position::Line { number, digest }) = (&mut self.file, position) {
            file.passed = number;
            file.digest = digest;
            file.id = id;
        }
    }
}
