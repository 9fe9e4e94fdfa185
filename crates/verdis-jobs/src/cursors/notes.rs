//! What a cursor remembers of lines whose receipts it has dropped. No I/O.
//!
//! Nearly all lines are plainly confirmed, so only the others get a note. From the notes, a run that
//! has lost its journal learns the verdicts again. They hold no keys or values, and their size is bounded.
//!
//! A note is a line of JSON, `[first, last, row]`, about the rows of its slot with these indexes in the
//! file. A row of `null` repeats that of the note before.

use verdis::{Cause, Verdict};

use crate::report::{Detail, Row, Troubles};
use crate::{Error, Result};

/// The `last` of a note that stands for every later line, because there is no room for more.
const ONWARDS: u64 = u64::MAX;

#[derive(Clone, Debug)]
struct Note {
    first: u64,
    last: u64,
    row: Row,
}

/// The notes of one cursor.
#[derive(Clone, Debug, Default)]
pub(crate) struct Notes(Vec<Note>);

impl Notes {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let damaged = || Error::refused("the job's cursor on the server is damaged");
        let mut all = Vec::<Note>::new();
        for line in text.lines() {
            let (first, last, row): (_, _, Option<Row>) =
                serde_json::from_str(line).map_err(|_| damaged())?;
            let row = row.or_else(|| Some(all.last()?.row.clone())).ok_or_else(damaged)?;
            all.push(Note { first, last, row });
        }
        // Two processes can have noted the same lines, divided in other ways.
        all.sort_by_key(|note| note.first);
        all.dedup_by(|later, earlier| later.last <= earlier.last && later.last != ONWARDS);
        Ok(Self(all))
    }

    /// The row of a line whose receipt was dropped.
    pub(crate) fn row(&self, index: u64) -> Row {
        let before = &self.0[..self.0.partition_point(|note| note.first <= index)];
        match before.last() {
            Some(note) if index <= note.last => note.row.clone(),
            _ => Row::new(Verdict::Confirmed, 1, None),
        }
    }
}

/// Writes the notes on a slot's settled lines, which it is given in order.
#[derive(Clone, Debug)]
pub(crate) struct NoteWriter {
    text: String,
    /// The bytes that the cursor still has room for.
    room: usize,
    /// The note that the next line may still extend, and the row of the last one in `text`.
    open: Option<Note>,
    written: Option<Row>,
    /// Set once the room is used up: what has gone wrong with the lines since.
    overflow: Option<Troubles>,
}

impl NoteWriter {
    /// Goes on after the cursor's `notes`, which leave `room` bytes.
    pub(crate) fn new(notes: &Notes, room: usize) -> Self {
        let last = notes.0.last().filter(|note| note.last == ONWARDS);
        let overflow = last.map(|note| note.row.hidden_troubles());
        Self { text: String::new(), room, open: None, written: None, overflow }
    }

    #[inline]
    pub(crate) fn add(&mut self, index: u64, row: &Row) {
        let is_plain = row.verdict == Verdict::Confirmed && row.durable != Some(false);
        if !is_plain {
            self.add_notable(index, without_values(row));
        } else if self.open.is_some() {
            self.close();
        }
    }

    /// Notes lines that are known to have applied, and nothing more.
    pub(crate) fn add_unknown(&mut self, first: u64, last: u64) {
        self.add_notable(first, forgotten(Troubles::default()));
        if let Some(note) = &mut self.open {
            note.last = last;
        }
    }

    /// The notes since the last call.
    pub(crate) fn take(&mut self) -> String {
        self.close();
        self.written = None;
        std::mem::take(&mut self.text)
    }

    fn add_notable(&mut self, index: u64, row: Row) {
        if let Some(note) = self.open.as_mut().filter(|note| note.row == row) {
            note.last = index;
            return;
        }
        self.close();
        if self.room > 0 && self.overflow.is_none() {
            self.open = Some(Note { first: index, last: index, row });
            return;
        }
        let troubles = self.overflow.unwrap_or_default().with(&row);
        if self.overflow.replace(troubles) != Some(troubles) {
            self.open = Some(Note { first: index, last: ONWARDS, row: forgotten(troubles) });
            self.close();
        }
    }

    fn close(&mut self) {
        let Some(Note { first, last, row }) = self.open.take() else { return };
        let new = Some(&row).filter(|row| self.written.as_ref() != Some(row));
        let line = serde_json::to_string(&(first, last, new)).unwrap_or_default() + "\n";
        self.room = self.room.saturating_sub(line.len());
        self.text += &line;
        self.written = Some(row);
    }
}

fn without_values(row: &Row) -> Row {
    let detail = row.detail.as_deref().map(|detail| Detail {
        message: None,
        reply: None,
        applied: None,
        ..detail.clone()
    });
    let detail = detail.filter(|detail| detail.effects_possible || row.verdict != Verdict::Unmet);
    Row {
        open: false,
        skipped: row.skipped,
        durable: row.durable.filter(|is_durable| !is_durable),
        ..Row::new(row.verdict, 1, detail)
    }
}

fn forgotten(troubles: Troubles) -> Row {
    let text = "they were sent, but neither the journal nor the server has kept their verdicts";
    let mut row = Row { skipped: true, ..Row::unknown(1, Cause::ReplyNotKept, text) };
    row.detail.get_or_insert_default().hides = troubles;
    row
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn notes_are_bounded_and_give_the_true_verdict_or_none(
            lines in prop::collection::vec((0..5_usize, any::<bool>()), 0..200),
            room in 0..4000_usize,
        ) {
            let verdict = |kind| *[Verdict::Failed, Verdict::Unmet].get(kind).unwrap_or(&Verdict::Confirmed);
            let (mut text, mut writer) = (String::new(), NoteWriter::new(&Notes::default(), room));
            for (index, &(kind, resumes)) in (0..).zip(&lines) {
                writer.add(index, &Row::new(verdict(kind), 1, None));
                if resumes {
                    text += &writer.take();
                    writer = NoteWriter::new(&Notes::parse(&text).unwrap(), room.saturating_sub(text.len()));
                }
            }
            text += &writer.take();
            prop_assert!(text.len() < room + 800);
            let notes = Notes::parse(&text).unwrap();
            for (index, &(kind, _)) in (0..).zip(&lines) {
                let row = notes.row(index);
                if row.verdict != verdict(kind) {
                    prop_assert!(row.verdict == Verdict::Unknown && text.len() >= room);
                    prop_assert!(kind != 0 || row.hidden_troubles().failed);
                }
            }
        }
    }

    #[test]
    fn a_note_inside_another_hides_none_of_it() {
        let notes =
            Notes::parse("[1,9,{\"verdict\":\"failed\",\"attempts\":1}]\n[3,4,null]\n").unwrap();
        assert_eq!(
            [7, 10].map(|index| notes.row(index).verdict),
            [Verdict::Failed, Verdict::Confirmed]
        );
    }
}
