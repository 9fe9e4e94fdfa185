//! How far a job has come in each of its streams, or in its file. No I/O.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::checkpoint::Identity;
use super::gap::GapSpan;
use super::gap_file::PassedGap;
use super::gap_tracker::GapTracker;
use super::id::{StoredId, text};
use super::naming::{Position, key_text};
use super::{Entry, StreamId};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct JobState {
    pub(super) identity: Identity,
    /// The window as it was asked for, resolved when the job started.
    pub(super) after: Option<StoredId>,
    pub(super) last: Option<StoredId>,
    /// A stream keeps its index for as long as the job lives. They are shared, since the state is
    /// copied for every page.
    pub(super) streams: Vec<Arc<StreamState>>,
    pub(super) file: Option<FileState>,
    /// Lines of the file that may have applied although the checkpoint has not passed them all.
    pub(super) sent: Option<SentLines>,
    /// At least so many entries after the checkpoint have applied, in other slots of a Cluster.
    pub(super) ahead: u64,
    /// What the sink's `flush` returned.
    pub(super) mark: Option<String>,
    /// The last run was not killed and met no error, so it had no effects past this checkpoint.
    pub(super) is_closed: bool,
    /// How many entries it has finished.
    pub(super) total: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StreamState {
    /// `None` in a replay of one stream.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "key_text")]
    pub(super) key: Option<Vec<u8>>,
    /// Where reading began.
    pub(super) origin: StoredId,
    #[serde(rename = "watch")]
    pub(super) tracker: GapTracker,
    /// The gaps that the job has passed, in any of its runs.
    #[serde(default)]
    pub(super) gaps: Vec<GapSpan>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileState {
    /// How many of its entries are finished, a digest of their lines, and the id of the last.
    pub(super) passed: u64,
    pub(super) digest: u64,
    #[serde(with = "text")]
    pub(super) id: StreamId,
    /// How many entries it held when it was last opened.
    pub(super) len: u64,
}

/// A file's first entries: how many, and a digest of their lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct SentLines {
    pub(super) count: u64,
    pub(super) digest: u64,
}

/// What becomes of the job's state once the first `at` entries of a page are finished.
pub(super) struct Step {
    pub(super) at: usize,
    pub(super) change: Change,
}

pub(super) enum Change {
    /// With a gap, this is the stream's state beyond it.
    Stream {
        index: usize,
        state: Arc<StreamState>,
        gap: Option<GapSpan>,
    },
    File(FileState),
}

impl Step {
    pub(super) fn gap(&self) -> Option<(usize, GapSpan)> {
        match self.change {
            Change::Stream { index, gap, .. } => Some((index, gap?)),
            Change::File(_) => None,
        }
    }
}

/// Entries with no gap between them, and the steps that lie among them.
#[derive(Clone, Copy)]
pub(super) struct Stretch<'a> {
    pub(super) entries: &'a [Entry],
    pub(super) steps: &'a [Step],
    /// How many entries of the page came before these.
    pub(super) offset: usize,
}

impl<'a> Stretch<'a> {
    pub(super) fn of(entries: &'a [Entry]) -> Self {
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
    pub(super) fn trackers(&self) -> impl Iterator<Item = &GapTracker> + Clone {
        self.streams.iter().map(|stream| &stream.tracker)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.trackers().all(GapTracker::is_finished)
            && self.file.is_none_or(|file| file.passed >= file.len)
    }

    pub(super) fn is_of_one_stream(&self) -> bool {
        self.streams.len() == 1
    }

    pub(super) fn has_moved(&self) -> bool {
        self.streams.iter().any(|stream| stream.tracker.cursor > stream.origin.0)
            || self.file.is_some_and(|file| file.passed > 0)
    }

    /// Every entry up to this id is finished. In a file, it is the id of the last finished entry.
    pub(super) fn position(&self) -> StreamId {
        let open = self.trackers().filter(|tracker| tracker.cursor < tracker.through);
        let first_open = open.map(|tracker| tracker.cursor).min();
        let last = || self.trackers().map(|tracker| tracker.cursor).max();
        first_open.or_else(last).or(self.file.map(|file| file.id)).unwrap_or_default()
    }

    /// Whether it has finished entries that `other`, of the same job, has not.
    pub(super) fn is_ahead_of(&self, other: &Self) -> bool {
        let passed = |state: &Self| state.file.map(|file| file.passed);
        self.trackers().zip(other.trackers()).any(|(own, other)| own.cursor > other.cursor)
            || passed(self) > passed(other)
    }

    pub(super) fn passed_gaps(&self) -> Vec<PassedGap> {
        let streams = self.streams.iter();
        streams
            .flat_map(|stream| {
                stream.gaps.iter().map(|&span| PassedGap { stream: stream.key.clone(), span })
            })
            .collect()
    }

    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Stream { index, state, .. } => self.streams[*index] = state.clone(),
            Change::File(file) => self.file = Some(*file),
        }
    }

    /// Moves on from `stretch.entries[..from]` being finished to `stretch.entries[..to]`.
    pub(super) fn pass(&mut self, stretch: Stretch<'_>, from: usize, to: usize) {
        let Stretch { entries, steps, offset } = stretch;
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
                (remainder.count, remainder.last) = (remainder.count + 1, Some(entry));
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
    pub(super) fn pass_bookmark(&mut self, bookmark: &str) {
        let Some((id, position)) = Position::parse_bookmark(bookmark) else { return };
        self.pass_line(id, position);
        if let Some(stream) = self.streams.get_mut(position.stream_index()) {
            Arc::make_mut(stream).tracker.jump(id);
        }
    }

    fn pass_line(&mut self, id: StreamId, position: Position) {
        if let (Some(file), Position::Line { number, digest }) = (&mut self.file, position) {
            (file.passed, file.digest, file.id) = (number, digest, id);
        }
    }
}
