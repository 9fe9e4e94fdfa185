//! Finds the entries that a stream lost before its group delivered them. No I/O.

use crate::streams::entry::{GapSpan, StreamId, StreamInfo};

/// One XREADGROUP, with the group as it was just before and the stream as it was at that moment.
#[derive(Clone, Debug)]
pub(super) struct GroupRead {
    /// The last id that the group had delivered, and how many entries were added up to there.
    pub(super) position: StreamId,
    pub(super) entries_read: Option<u64>,
    /// The last id that the group has delivered now.
    pub(super) reached: StreamId,
    /// It gave as many entries as were asked for, so more may follow.
    pub(super) is_full: bool,
    pub(super) stream: StreamInfo,
}

#[derive(Debug, Default)]
pub(super) struct GapFinder {
    reported_through: StreamId,
    /// Where the group stood when a deletion ahead of it was first seen. The server keeps only the
    /// highest deleted id, so others can lie anywhere from here to there.
    deleted_after: Option<StreamId>,
}

impl GapFinder {
    pub(super) fn find(&mut self, reading: &GroupRead) -> Vec<GapSpan> {
        let GroupRead { position, reached, is_full, ref stream, .. } = *reading;
        let (head, deleted) = (stream.head(), stream.max_deleted());
        let mut gaps = Vec::new();
        if let Some(is_certain) = loss_before_head(reading) {
            gaps.push(GapSpan::new(position, head, is_certain));
        }
        let through = if is_full { reached } else { stream.last_generated };
        if deleted <= position.max(head) {
            self.deleted_after = None;
        } else if deleted > through {
            self.deleted_after.get_or_insert(position);
        } else {
            let after = self.deleted_after.take().unwrap_or(position);
            let after = if stream.removed() == Some(1) { deleted.previous() } else { after };
            gaps.push(GapSpan::new(after, deleted.next(), true));
        }
        if reached < through && gaps.last().is_none_or(|gap| gap.before <= through) {
            gaps.push(GapSpan::new(reached, through.next(), true));
        }
        // The group does not move past a gap at the stream's end, so each reading shows that one again.
        gaps.retain(|gap| gap.before > self.reported_through);
        self.reported_through = gaps.last().map_or(self.reported_through, |gap| gap.before);
        gaps
    }
}

/// `None` if no entry is missing between the group and the stream's head. Otherwise whether the loss is certain.
fn loss_before_head(reading: &GroupRead) -> Option<bool> {
    let GroupRead { position, entries_read, ref stream, .. } = *reading;
    let (head, deleted) = (stream.head(), stream.max_deleted());
    if head <= position.next() {
        return None;
    }
    if stream.length == 0 || (position < deleted && deleted < head) {
        return Some(true);
    }
    let Some(at_most) = stream.removed_before_head() else {
        // Redis 6.2 keeps no counts. A group that has read nothing would always show a gap there.
        return (position != StreamId::MIN).then_some(false);
    };
    (at_most > entries_read.unwrap_or(0)).then_some(entries_read.is_some() && deleted < head)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::streams::entry::{Counters, EntryDigest};

    /// Reads to the end of a stream that was given the ids 1 to 10, and still has `kept`.
    fn gaps(
        position: u64,
        read: Option<u64>,
        kept: &[u64],
        deleted: Option<u64>,
    ) -> Vec<(u64, u64, bool)> {
        let id = |millis| StreamId::new(millis, 0);
        let stream = StreamInfo {
            length: kept.len() as u64,
            first: kept.first().map(|&first| EntryDigest { id: id(first), digest: String::new() }),
            newest: None,
            may_trim_the_middle: false,
            last_generated: id(10),
            counters: deleted.map(|deleted| Counters { added: 10, max_deleted: id(deleted) }),
        };
        let reached = id(kept.last().map_or(position, |&last| last.max(position)));
        let reading = GroupRead {
            position: id(position),
            entries_read: read,
            reached,
            is_full: false,
            stream,
        };
        let mut losses = GapFinder::default();
        let found = losses.find(&reading);
        assert_eq!(losses.find(&GroupRead { position: reached, ..reading }), []);
        found.iter().map(|gap| (gap.after.millis(), gap.before.millis(), gap.certain)).collect()
    }

    #[test]
    fn a_trim_is_a_gap_only_if_it_took_undelivered_entries() {
        assert_eq!(gaps(5, Some(5), &[8, 9, 10], Some(0)), [(5, 8, true)]);
        assert_eq!(gaps(7, Some(7), &[8, 9, 10], Some(0)), []);
        assert_eq!(gaps(8, Some(8), &[8, 9, 10], Some(0)), []);
        assert_eq!(gaps(10, Some(10), &[], Some(0)), []);
        assert_eq!(gaps(5, Some(5), &[], Some(0)), [(5, 10, true)]);
    }

    #[test]
    fn without_counts_a_gap_is_only_possible() {
        assert_eq!(gaps(0, None, &[8, 9, 10], Some(0)), [(0, 8, false)]);
        assert_eq!(gaps(5, None, &[8, 9, 10], None), [(5, 8, false)]);
        assert_eq!(gaps(0, None, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10], None), []);
    }

    #[test]
    fn a_deletion_is_a_gap_only_ahead_of_the_group() {
        assert_eq!(gaps(5, None, &[5, 6, 9, 10], Some(8)), [(5, 8, true)]);
        assert_eq!(gaps(5, Some(5), &[6, 7, 8, 9, 10], Some(5)), []);
        assert_eq!(gaps(5, None, &[5, 6, 7, 8, 9], None), [(9, 10, true)]);
    }
}
