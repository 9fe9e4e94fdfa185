//! The gap rules against a model of a stream that is trimmed and deleted from while it is read.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::gap_tracker::GapTracker;
use crate::streams::entry::{Counters, Entry, EntryDigest, StoredId, StreamId, StreamInfo};

struct Model {
    ids: BTreeSet<u64>,
    added: u64,
    max_deleted: u64,
}

fn id(number: u64) -> StreamId {
    StreamId::new(number, 0)
}

impl Model {
    fn info(&self) -> StreamInfo {
        StreamInfo {
            length: self.ids.len() as u64,
            first: self
                .ids
                .first()
                .map(|&first| EntryDigest { id: id(first), digest: String::new() }),
            newest: self.ids.last().map(|&last| StoredId(id(last))),
            last_generated: id(self.added),
            counters: Some(Counters { added: self.added, max_deleted: id(self.max_deleted) }),
            may_trim_the_middle: false,
        }
    }

    fn change(&mut self, (kind, number): (u8, u64)) {
        match kind {
            0 => self.ids.retain(|&kept| kept >= number),
            1 if self.ids.remove(&number) => self.max_deleted = self.max_deleted.max(number),
            2 => {
                self.added += 1;
                self.ids.insert(self.added);
            }
            _ => {}
        }
    }
}

fn entries(numbers: &[u64]) -> Vec<Entry> {
    let frame = |number| format!("*2\r\n${}\r\n{number}-0\r\n*0\r\n", format!("{number}-0").len());
    let wire: String = numbers.iter().map(frame).collect();
    Entry::index(wire.into(), 0, numbers.len(), &Default::default()).unwrap()
}

proptest! {
    #![proptest_config(crate::seeded(5000))]

    #[test]
    fn no_loss_is_missed_and_none_is_called_certain_wrongly(
        since in 1..20_u64,
        until in 20..45_u64,
        changes in prop::collection::vec((0..14_u8, 1..42_u64), 40),
    ) {
        let mut model = Model { ids: (1..=40).collect(), added: 40, max_deleted: 0 };
        let mut changes = changes.into_iter();
        let mut change = |model: &mut Model| changes.next().into_iter().for_each(|step| model.change(step));
        (0..3).for_each(|_| change(&mut model));
        let mut tracker = GapTracker::new(Some(id(since).previous()), id(since).previous(), Some(&model.info()));
        tracker.freeze(id(until), Some(&model.info()), None);
        tracker.observe(Some(model.info()), None, None);
        let (last, mut read, mut gaps) = (tracker.through.millis(), BTreeSet::new(), Vec::new());
        while tracker.cursor < tracker.through {
            change(&mut model);
            let unread = model.ids.iter().copied().filter(|&number| id(number) > tracker.cursor && number <= last);
            let page: Vec<_> = unread.take(5).collect();
            let through = page.get(4).map_or(tracker.through, |&number| id(number));
            change(&mut model);
            tracker.observe(Some(model.info()), None, None);
            while tracker.clear_through() < through {
                gaps.extend(tracker.gap_at(&[]));
                tracker.pass_gap();
            }
            tracker.pass(page.len(), entries(&page).last(), through, None);
            read.extend(page);
        }
        for missed in (since..=last).filter(|number| !read.contains(number)) {
            prop_assert!(gaps.iter().any(|gap| gap.after < id(missed) && id(missed) < gap.before), "{missed} {gaps:?}");
        }
        for gap in &gaps {
            let mut inside = (since..=last).filter(|&number| gap.after < id(number) && id(number) < gap.before);
            prop_assert!(!gap.replaced && (!gap.certain || inside.any(|number| !model.ids.contains(&number))), "{gap:?}");
        }
        prop_assert!(gaps.is_empty() || model.ids.len() as u64 != model.added);
    }
}
