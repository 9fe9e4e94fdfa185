//! Finds the ids that more than one row has, without holding all ids in memory.
//!
//! Digests of the ids are dealt into piles, which go to a temporary file as they grow. Equal ids land in
//! the same pile, so the piles can be searched one at a time.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::hash::{BuildHasher, Hasher};
use std::io::{self, Read, Seek, SeekFrom, Write};

use foldhash::HashMap;
use foldhash::quality::RandomState;

use crate::input::{BadLines, InputError};

const PILES: usize = 256;
/// Two digests of the id, one of the whole row, and the line.
const ENTRY_BYTES: usize = 32;
const PAGE_BYTES: usize = 512 * ENTRY_BYTES;

pub(crate) struct RepeatedIds {
    hashers: [RandomState; 2],
    piles: Vec<Pile>,
    /// It is made when the first page is full.
    file: Option<File>,
    pages: u64,
    error: Option<io::Error>,
}

#[derive(Clone, Default)]
struct Pile {
    /// The numbers of its pages in the file, and the page that is being filled.
    pages: Vec<u64>,
    open: Vec<u8>,
}

/// The first row with an id.
struct First {
    line: u64,
    digest: u64,
    /// The first row that must not share the id with it.
    rival: Option<u64>,
}

impl RepeatedIds {
    pub(super) fn new() -> Self {
        Self {
            hashers: Default::default(),
            piles: vec![Pile::default(); PILES],
            file: None,
            pages: 0,
            error: None,
        }
    }

    /// Empty cells at the end of a row do not count.
    #[inline]
    pub(super) fn digest<'a>(&self, cells: impl Iterator<Item = &'a [u8]>) -> u64 {
        let mut hasher = self.hashers[0].build_hasher();
        for (column, cell) in cells.enumerate().filter(|(_, cell)| !cell.is_empty()) {
            hasher.write_usize(column);
            hasher.write(cell);
        }
        hasher.finish()
    }

    /// An error is kept for [`find`](Self::find).
    #[inline]
    pub(super) fn add(&mut self, id: &[u8], line: u64, digest: u64) {
        let [one, other] = self.hashers.each_ref().map(|hasher| hasher.hash_one(id));
        let number = one as usize % PILES;
        self.piles[number]
            .open
            .extend_from_slice([one, other, digest, line].map(u64::to_ne_bytes).as_flattened());
        if self.piles[number].open.len() == PAGE_BYTES {
            self.error = self.error.take().or_else(|| self.store(number).err());
            self.piles[number].open.clear();
        }
    }

    fn store(&mut self, number: usize) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.write_all(&self.piles[number].open)?;
        self.piles[number].pages.push(self.pages);
        self.pages += 1;
        Ok(())
    }

    /// Adds to `bad` all rows that share an id, since nothing says which is right. If each id
    /// `applies_once`, an exact copy of a row is harmless, and only gives a warning.
    pub(crate) fn find(
        mut self,
        applies_once: bool,
        bad: &mut BadLines,
    ) -> io::Result<Option<InputError>> {
        self.error.take().map_or(Ok(()), Err)?;
        let mut repeats = 0_u64;
        let mut first_repeat = (u64::MAX, 0);
        let mut seen = HashMap::<[u64; 2], First>::default();
        for pile in &self.piles {
            let mut has_repeats = false;
            seen.clear();
            self.visit(pile, |[one, other, digest, line]| match seen.entry([one, other]) {
                Entry::Vacant(place) => _ = place.insert(First { line, digest, rival: None }),
                Entry::Occupied(mut first) => {
                    let is_rival = !applies_once || first.get().digest != digest;
                    first.get_mut().rival = first.get().rival.or(is_rival.then_some(line));
                    has_repeats = true;
                }
            })?;
            if !has_repeats {
                continue;
            }
            self.visit(pile, |[one, other, _, line]| match seen[&[one, other]] {
                _ if bad.skipped.contains(line) => {}
                First { line: first, rival: Some(rival), .. } => {
                    let other = if line == first { rival } else { first };
                    bad.add(
                        line,
                        format_args!("line {other} has the same id; give each row its own"),
                    );
                }
                First { line: first, .. } if first < line => {
                    repeats += 1;
                    first_repeat = first_repeat.min((line, first));
                }
                First { .. } => {}
            })?;
        }
        let (line, first) = first_repeat;
        let message = format_args!(
            "this row repeats line {first} exactly, and applies only once ({repeats} such in all)"
        );
        Ok((repeats > 0).then(|| InputError::of_file(line, message)))
    }

    /// Gives a pile's entries in the order of their lines.
    fn visit(&self, pile: &Pile, mut visit: impl FnMut([u64; 4])) -> io::Result<()> {
        let mut visit_page = |page: &[u8]| {
            for entry in page.as_chunks::<8>().0.as_chunks::<4>().0 {
                visit(entry.map(u64::from_ne_bytes));
            }
        };
        if let Some(mut file) = self.file.as_ref() {
            let mut page = vec![0; PAGE_BYTES];
            for number in &pile.pages {
                file.seek(SeekFrom::Start(number * PAGE_BYTES as u64))?;
                file.read_exact(&mut page)?;
                visit_page(&page);
            }
        }
        visit_page(&pile.open);
        Ok(())
    }
}
