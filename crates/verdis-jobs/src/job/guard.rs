//! What keeps a job's lines from applying twice.

use std::ops::Range;

use crate::file::Chunk;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Guard<'a> {
    /// The file applies once as a whole.
    Cursors,
    /// Each row of a table has an id, and so a receipt.
    RowIds,
    /// Each line that is retried has a receipt. Its id is this name and the line's index in the file.
    RetryIds(&'a str),
    /// Scripts are denied, so the journal alone knows what was sent.
    Journal,
}

impl Guard<'_> {
    pub(crate) fn uses_receipts(self) -> bool {
        matches!(self, Self::RowIds | Self::RetryIds(_))
    }

    /// The id of the receipt that guards these lines, if one does.
    pub(crate) fn id(self, chunk: &Chunk, lines: &Range<usize>) -> Option<String> {
        match self {
            Self::RowIds => chunk.id(lines).map(str::to_owned),
            Self::RetryIds(name) => Some(format!("{name}-{}", chunk.index_of(lines.start))),
            Self::Cursors | Self::Journal => None,
        }
    }
}
