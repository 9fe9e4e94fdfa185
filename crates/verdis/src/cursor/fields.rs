//! The fields of a job's cursor, and the condition under which they are set. No I/O.

use std::fmt;

/// The fields of a cursor. `None` means that a field is missing, or in an update that it stays as it is.
#[derive(Clone, Debug, Default)]
pub struct CursorFields {
    /// The version of the stored format.
    pub format: Option<u64>,
    /// How many of the slot's operations have applied.
    pub position: Option<u64>,
    /// The position up to which `notes` has replaced the receipts.
    pub released: Option<u64>,
    /// The verdicts of released operations that were not plainly confirmed.
    pub notes: Option<String>,
    /// The token of the process that may send a line which no script can run.
    pub claim: Option<String>,
    /// In slot 0: the job's ticket.
    pub ticket: Option<String>,
    /// In slot 0: an index in the file that no sent line has reached.
    pub reached: Option<u64>,
    /// In a job's `-retries` key: what the ids of its retries start with.
    pub retry_name: Option<String>,
}

impl CursorFields {
    /// The format of cursors that count operations, as those of jobs do.
    pub const JOB_FORMAT: u64 = 2;

    pub(super) const NAMES: [&str; 8] =
        ["format", "position", "released", "notes", "claim", "ticket", "reached", "name"];

    /// A job's cursor at `position`, which needs no receipts since `notes` covers all its operations.
    #[must_use]
    pub fn released_at(position: u64, notes: String) -> Self {
        Self {
            format: Some(Self::JOB_FORMAT),
            position: Some(position),
            released: Some(position),
            notes: Some(notes),
            ..Self::default()
        }
    }

    /// Takes the values in the order of [`NAMES`](Self::NAMES).
    pub(super) fn parse(values: [Option<String>; 8]) -> Self {
        let [format, position, released, notes, claim, ticket, reached, retry_name] = values;
        let [format, position, released, reached] =
            [format, position, released, reached].map(number);
        Self { format, position, released, notes, claim, ticket, reached, retry_name }
    }

    /// The names and values of the fields that are set, as HSET takes them.
    pub(super) fn into_arguments(self) -> impl Iterator<Item = String> {
        let numbers = [self.format, self.position, self.released, self.reached];
        let [format, position, released, reached] = numbers.map(|number| Some(number?.to_string()));
        let values = [
            format,
            position,
            released,
            self.notes,
            self.claim,
            self.ticket,
            reached,
            self.retry_name,
        ];
        let pairs = Self::NAMES.into_iter().zip(values);
        pairs.filter_map(|(name, value)| Some([name.to_owned(), value?])).flatten()
    }
}

/// A field that is no number counts as 0, as it does in `cursor.lua`.
pub(super) fn number(text: Option<String>) -> Option<u64> {
    text.map(|text| text.parse().unwrap_or(0))
}

/// What a cursor must be for an update to take effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// It does not exist.
    Missing,
    /// It exists, at any position.
    Present,
    /// It is at this position.
    At(u64),
}

/// As `set_cursor.lua` takes it.
impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("missing"),
            Self::Present => f.write_str("any"),
            Self::At(position) => write!(f, "{position}"),
        }
    }
}

/// A slot, what its cursor must be, and the fields to set.
pub type CursorUpdate = (u16, Expected, CursorFields);

/// What earlier releases stored about the latest job of a name.
pub struct PreviousJob {
    /// The name of its cursors.
    pub cursor_name: String,
    /// False if it stopped before any line ran.
    pub has_run: bool,
    /// Whether it came to the end of its file.
    pub is_finished: bool,
}
