//! A set of line numbers that takes a bit per line, however scattered they are.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LineMask {
    words: Vec<u64>,
    /// It also holds every line from this one on.
    rest: Option<u64>,
}

impl LineMask {
    pub fn insert(&mut self, line: u64) {
        let word = (line / 64) as usize;
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= 1 << (line % 64);
    }

    pub(crate) fn insert_rest(&mut self, first: u64) {
        self.rest = Some(self.rest.map_or(first, |rest| rest.min(first)));
    }

    #[inline]
    pub fn contains(&self, line: u64) -> bool {
        self.is_in_rest(line)
            || self.words.get((line / 64) as usize).is_some_and(|word| word >> (line % 64) & 1 == 1)
    }

    /// Whether it holds this line and all that follow.
    #[inline]
    pub(crate) fn is_in_rest(&self, line: u64) -> bool {
        self.rest.is_some_and(|rest| line >= rest)
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty() && self.rest.is_none()
    }

    /// Its lines, up to the first of the rest.
    pub fn lines(&self) -> impl Iterator<Item = u64> {
        let end = self.rest.map_or(self.words.len() as u64 * 64, |rest| rest + 1);
        (0..end).filter(|line| self.contains(*line))
    }
}
