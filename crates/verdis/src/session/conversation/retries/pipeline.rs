//! The record of a caller's pipeline: each unit's digest, and what became of it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Instant;

use bytes::Bytes;

use super::later_writes::FollowedKey;
use super::repeat::Repeat;
use crate::session::key::Mark;
use crate::session::{ItemEnd, PutBack, Rules};

/// Past this, the part of a pipeline that the caller has had its replies for is dropped.
const MAX_BYTES: usize = 32 << 20;
/// The most that is kept of earlier pieces, which may well have been pipelines of their own.
const MAX_EARLIER_BYTES: usize = 4 << 20;
/// The first and the latest pieces are those at which a retry is looked for.
const MAX_STARTS: usize = 32;
/// A longer pipeline or command does not come twice by chance, so later writes to its keys are not followed.
const MAX_FOLLOWED_UNITS: usize = 64;
const MAX_FOLLOWED_BYTES: usize = 16 << 10;

pub(super) fn digest(value: impl Hash) -> u64 {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    HASHER.hash_one(value)
}

#[derive(Clone, Copy, Debug)]
pub(in crate::session::conversation) struct Fingerprint {
    /// Of its database and its bytes.
    pub(super) digest: u64,
    pub(super) repeat: Repeat,
    pub(super) is_watched: bool,
    pub(super) is_guarded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// A retry may run it.
    NotApplied,
    /// Where its replies are in `replies`.
    Applied { start: u32, len: u32 },
    /// Its call's place in `calls_in_doubt`, and how many replies of that call come before its own.
    InDoubt { call: u32, offset: u32 },
    /// It may have applied, and nothing can tell.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) unit: Fingerprint,
    pub(super) outcome: Outcome,
}

#[derive(Debug, Default)]
pub(in crate::session::conversation) struct Pipeline {
    pub(super) entries: Vec<Entry>,
    replies: Vec<u8>,
    pub(super) calls_in_doubt: Vec<Mark>,
    /// By key, the last call that is known to have applied.
    pub(super) calls_applied: Vec<Mark>,
    /// On a Cluster, the slots that it writes to.
    pub(super) slots: BTreeSet<u16>,
    /// The entries at which the caller may have begun it, since it had all earlier replies by then.
    pub(super) starts: Vec<usize>,
    /// How many entries the caller has, or may have, the replies of.
    pub(super) delivered: usize,
    /// The first entry that got an error of Verdis's own in place of its reply.
    first_failed: Option<usize>,
    /// The caller had not sent all of it.
    pub(super) is_cut_short: bool,
    /// It was too long, so that its first entries are missing.
    pub(super) is_partial: bool,
    pub(super) started: Option<Instant>,
    /// It has a write that a retry would not run again, so the reads around that must not either.
    keeps_reads: bool,
    /// While it is short, the database and the commands of each entry, also of those that have not ended.
    units: Vec<(i64, Bytes)>,
    is_long: bool,
    pub(super) followed: Vec<FollowedKey>,
    /// What blocking pops have taken since the caller last had all its replies, by their entries.
    taken: Vec<(usize, PutBack)>,
}

impl Pipeline {
    /// The caller has all its replies, and sends more. If that may be the rest of the same pipeline,
    /// the record goes on.
    pub(super) fn begin(&mut self, may_continue: bool, now: Instant) {
        if !may_continue {
            self.clear();
        }
        let is_short = |&start: &usize| self.bytes_from(start) <= MAX_EARLIER_BYTES;
        if self.bytes() > MAX_EARLIER_BYTES {
            // Dropping half at a time keeps the cost per entry constant.
            let later = self.starts.iter().copied().filter(is_short);
            let start = later.filter(|&start| start >= self.entries.len() / 2).min();
            self.drop_first(start.unwrap_or(self.entries.len()));
        }
        if self.starts.len() == MAX_STARTS {
            self.starts.remove(MAX_STARTS / 2);
        }
        if self.starts.last() != Some(&self.entries.len()) {
            self.starts.push(self.entries.len());
        }
        self.delivered = self.entries.len();
        self.taken.clear();
        self.started.get_or_insert(now);
    }

    /// Keeps the memory of a short one, since most callers send another like it.
    pub(super) fn clear(&mut self) {
        let Self { mut entries, mut replies, mut starts, mut units, .. } = std::mem::take(self);
        if entries.capacity() <= 64 && replies.capacity() <= 1024 {
            entries.clear();
            replies.clear();
            starts.clear();
            units.clear();
            self.entries = entries;
            self.replies = replies;
            self.starts = starts;
            self.units = units;
        }
    }

    /// A unit is on its way, and will be [added](Self::add) when it ends.
    pub(super) fn expect(&mut self, repeat: Repeat, database: i64, wire: &Bytes) {
        self.keeps_reads |= repeat.is_harmful();
        self.is_long |= self.units.len() == MAX_FOLLOWED_UNITS;
        if self.is_long {
            return self.units.clear();
        }
        let is_followed = repeat > Repeat::Reads && wire.len() <= MAX_FOLLOWED_BYTES;
        self.units.push((database, if is_followed { wire.clone() } else { Bytes::new() }));
    }

    /// The next entry is a blocking pop that has taken this.
    pub(in crate::session::conversation) fn expect_taken(&mut self, job: PutBack) {
        self.taken.push((self.entries.len(), job));
    }

    /// A retry runs the last entry again.
    pub(in crate::session::conversation) fn forget_last_outcome(&mut self) {
        self.entries.last_mut().into_iter().for_each(|entry| entry.outcome = Outcome::NotApplied);
    }

    /// What the caller never got, newest first. A retry of those pops runs them again.
    pub(super) fn take_undelivered(&mut self) -> Vec<PutBack> {
        let mut taken = std::mem::take(&mut self.taken);
        taken.retain(|(entry, _)| *entry >= self.delivered);
        for (entry, _) in &taken {
            self.entries
                .get_mut(*entry)
                .into_iter()
                .for_each(|entry| entry.outcome = Outcome::NotApplied);
        }
        taken.into_iter().rev().map(|(_, job)| job).collect()
    }

    pub(in crate::session::conversation) fn add(&mut self, unit: Fingerprint, end: &ItemEnd<'_>) {
        let outcome = match end {
            ItemEnd::Replied(frames) => self.keep_replies(unit.repeat, frames),
            ItemEnd::Unknown(_, Some(place)) => {
                let is_same = |last: &Mark| {
                    last.number == place.call.number && last.key() == place.call.key()
                };
                if !self.calls_in_doubt.last().is_some_and(is_same) {
                    self.calls_in_doubt.push(place.call.clone());
                }
                let (call, offset) = (short(self.calls_in_doubt.len() - 1), short(place.offset));
                Outcome::InDoubt { call, offset }
            }
            // What a pop may have taken is lost whatever the retry does.
            ItemEnd::Unknown(_, None) if unit.repeat > Repeat::Takes => Outcome::Unknown,
            ItemEnd::Unknown(..) | ItemEnd::NotRun(_) => Outcome::NotApplied,
        };
        if !matches!(end, ItemEnd::Replied(_)) {
            self.first_failed.get_or_insert(self.entries.len());
        }
        self.entries.push(Entry { unit, outcome });
        if self.bytes() > MAX_BYTES {
            self.drop_first(self.delivered.max(self.entries.len() / 2));
            self.is_partial = true;
        }
    }

    /// The server has restarted without what it did. Others may have seen that before, as a worker that
    /// has taken a job, so it can be neither confirmed nor run again.
    pub(in crate::session::conversation) fn wipe(&mut self) {
        let entries = self.entries.iter_mut();
        for entry in entries.filter(|entry| !matches!(entry.outcome, Outcome::NotApplied)) {
            entry.outcome = Outcome::Unknown;
        }
    }

    pub(super) fn keep_replies(&mut self, repeat: Repeat, frames: &[u8]) -> Outcome {
        if (repeat == Repeat::Reads && !self.keeps_reads) || !repeat.has_applied(frames) {
            return Outcome::NotApplied;
        }
        let is_long = frames.len() > MAX_BYTES / 4;
        let frames = match (is_long, repeat.is_harmful()) {
            (false, _) => frames,
            (true, true) => return Outcome::Unknown,
            (true, false) => return Outcome::NotApplied,
        };
        let start = short(self.replies.len());
        self.replies.extend_from_slice(frames);
        Outcome::Applied { start, len: short(frames.len()) }
    }

    pub(super) fn replies_of(&self, outcome: Outcome) -> Option<&[u8]> {
        let Outcome::Applied { start, len } = outcome else { return None };
        self.replies.get(start as usize..)?.get(..len as usize)
    }

    fn drop_first(&mut self, count: usize) {
        let dropped = self.reply_start(count);
        self.entries.drain(..count);
        self.units.drain(..count.min(self.units.len()));
        self.replies.drain(..dropped);
        for entry in &mut self.entries {
            if let Outcome::Applied { start, .. } = &mut entry.outcome {
                *start -= short(dropped);
            }
        }
        self.starts = self.starts.iter().filter_map(|start| start.checked_sub(count)).collect();
        self.delivered = self.delivered.saturating_sub(count);
        self.taken.retain_mut(|(entry, _)| {
            entry.checked_sub(count).map(|place| *entry = place).is_some()
        });
        self.first_failed = self.first_failed.map(|first| first.saturating_sub(count));
        self.is_partial &= self.starts.is_empty() && !self.entries.is_empty();
    }

    /// Where the replies of the entries from `first` on begin.
    fn reply_start(&self, first: usize) -> usize {
        let start = self.entries[first..].iter().find_map(|entry| match entry.outcome {
            Outcome::Applied { start, .. } => Some(start as usize),
            _ => None,
        });
        start.unwrap_or(self.replies.len())
    }

    fn bytes_from(&self, first: usize) -> usize {
        (self.entries.len() - first) * size_of::<Entry>() + self.replies.len()
            - self.reply_start(first)
    }

    pub(super) fn bytes(&self) -> usize {
        self.entries.len() * size_of::<Entry>() + self.replies.len()
    }

    /// The caller has given up on it. An error of Verdis's own is no reply, so a retry can start there.
    pub(super) fn close(&mut self, rules: &Rules) {
        self.followed = FollowedKey::all_of(&self.entries, &std::mem::take(&mut self.units), rules);
        for entry in &mut self.entries[..self.delivered] {
            // The caller has been told that this is unknown. Sending it again is its own choice.
            if entry.outcome == Outcome::Unknown && self.first_failed.is_some() {
                entry.outcome = Outcome::NotApplied;
            }
        }
        self.delivered = self.delivered.min(self.first_failed.unwrap_or(usize::MAX));
    }

    /// Moves the outcomes of these entries into a pipeline of their own, for the retry that has matched them.
    /// If they come once more, they run.
    pub(super) fn split_off(&mut self, range: Range<usize>) -> Self {
        let is_inside = |key: &&FollowedKey| range.contains(&key.entry);
        let mut part = Self {
            calls_in_doubt: self.calls_in_doubt.clone(),
            calls_applied: self.calls_applied.clone(),
            starts: vec![0],
            delivered: self.delivered.saturating_sub(range.start).min(range.len() - 1),
            is_cut_short: self.is_cut_short,
            started: self.started,
            keeps_reads: self.keeps_reads,
            followed: self.followed.iter().filter(is_inside).copied().collect(),
            ..Self::default()
        };
        part.followed.iter_mut().for_each(|key| key.entry -= range.start);
        for index in range {
            let mut entry = self.entries[index];
            if let Some(replies) = self.replies_of(entry.outcome) {
                entry.outcome = Outcome::Applied {
                    start: short(part.replies.len()),
                    len: short(replies.len()),
                };
                part.replies.extend_from_slice(replies);
            }
            part.entries.push(entry);
            self.entries[index].outcome = Outcome::NotApplied;
        }
        part
    }

    /// Whether a retry must not simply run the entry at `index` again.
    pub(super) fn needs_care(&self, index: usize) -> bool {
        let Entry { unit, outcome } = self.entries[index];
        match outcome {
            _ if unit.is_watched && index >= self.delivered => true,
            Outcome::NotApplied => false,
            Outcome::Applied { .. } | Outcome::Unknown => unit.repeat >= Repeat::Locks,
            Outcome::InDoubt { .. } => unit.repeat > Repeat::Reads,
        }
    }
}

/// The limits above keep every count far below this.
fn short(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
