//! A chunk: lines of the file, and the batch that carries their commands.

use std::ops::Range;

use verdis::internal::JobBatch;
use verdis::{Batch, Queued};

use crate::input::{InputError, LARGE_BYTES, Source, out_of_memory};

/// What RESP adds to an argument, or to a command.
const MAX_FRAMING_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Command,
    Multi,
    Exec,
    Select,
    /// A SELECT in the middle of a block, as a server writes it when a script changes databases.
    InnerSelect,
}

#[derive(Clone)]
pub struct Line {
    /// The commands of one row of a table share it.
    pub number: u64,
    pub role: Role,
    /// Its operation in the batch; for MULTI and EXEC, the block's first.
    pub index: usize,
    pub op: Option<Box<str>>,
}

#[derive(Default)]
pub struct Chunk {
    pub lines: Vec<Line>,
    pub batch: Batch,
    /// As the last SELECT set it.
    pub database: Option<i64>,
    /// How many of the file's commands come before it. A part of a chunk has 0.
    pub(crate) first_index: u64,
    /// The lines' ids apply once, and are not just labels.
    pub(crate) uses_receipts: bool,
}

/// The lines of a unit, and their id.
pub(crate) type Identified = (Range<usize>, String);

/// How a unit goes into a part of its chunk.
pub(crate) enum Pick {
    AsItIs,
    /// Under this id, which it takes over if that has failed without effect.
    Retry(String),
}

impl Chunk {
    pub(crate) fn is_select(&self) -> bool {
        self.lines.first().is_some_and(|line| line.role == Role::Select)
    }

    /// The lines that travel together: one command, a row's commands, or a block with its MULTI and EXEC.
    pub fn units(&self) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let (first, rest) = self.lines[start..].split_first()?;
            let len = 1 + match first.role {
                Role::Multi => rest.iter().position(|line| line.role == Role::Exec)? + 1,
                _ => rest.iter().take_while(|line| line.number == first.number).count(),
            };
            start += len;
            Some(start - len..start)
        })
    }

    /// The operations of the batch that a unit's `lines` stand for.
    pub(crate) fn operations(&self, lines: &Range<usize>) -> Range<usize> {
        self.lines[lines.start].index
            ..self.lines.get(lines.end).map_or(self.batch.len(), |next| next.index)
    }

    /// The id of a unit: that of its commands, or else of its MULTI or EXEC.
    pub(crate) fn id(&self, lines: &Range<usize>) -> Option<&str> {
        let lines = &self.lines[lines.clone()];
        let commands = lines.iter().filter(|line| line.role == Role::Command);
        commands.chain(lines).find_map(|line| line.op.as_deref())
    }

    /// The units that have an id, each with that id.
    pub(crate) fn identified_units(&self) -> Vec<Identified> {
        let units = self.units().filter(|_| !self.is_select());
        units.filter_map(|lines| Some((lines.clone(), self.id(&lines)?.to_owned()))).collect()
    }

    /// The index in the file of the line at `place`.
    pub(crate) fn index_of(&self, place: usize) -> u64 {
        self.first_index + place as u64
    }

    /// Whether it should be sent and dropped before the next is read.
    pub(crate) fn is_large(&self) -> bool {
        self.batch.encoded_len() >= LARGE_BYTES
    }

    /// A copy with only these units, and the places of their lines in this chunk. `source` is for errors.
    pub(crate) fn pick(
        &self,
        source: &Source,
        units: impl IntoIterator<Item = (Range<usize>, Pick)>,
    ) -> crate::Result<(Self, Vec<usize>)> {
        let mut part =
            Self { database: self.database, uses_receipts: self.uses_receipts, ..Self::default() };
        let mut places = Vec::new();
        for (lines, pick) in units {
            let from = self.lines[lines.start].index;
            let to = part.batch.len();
            if !self.is_select() {
                let queued = self.copy_unit(&lines, &mut part.batch);
                let queued = queued.map_err(|error| source.explain(&error))?;
                match (pick, self.id(&lines).filter(|_| self.uses_receipts)) {
                    (Pick::Retry(id), _) => _ = queued.once(id).supersede(),
                    (Pick::AsItIs, Some(id)) => _ = queued.once(id),
                    (Pick::AsItIs, None) => {}
                }
            }
            let moved = |line: &Line| Line { index: line.index - from + to, ..line.clone() };
            part.lines.extend(self.lines[lines.clone()].iter().map(moved));
            places.extend(lines);
        }
        Ok((part.finish(), places))
    }

    fn copy_unit<'a>(
        &self,
        lines: &Range<usize>,
        batch: &'a mut Batch,
    ) -> Result<Queued<'a>, InputError> {
        let own = &self.lines[lines.clone()];
        let mut group = Batch::new();
        let mut labelled = own.iter().filter(|line| line.role == Role::Command).peekable();
        for index in self.operations(lines) {
            let Some(arguments) = self.batch.arguments(index) else { break };
            let label =
                labelled.next_if(|line| line.index == index).and_then(|line| line.op.as_deref());
            let bytes = arguments.clone().map(<[u8]>::len).sum();
            if own.len() == 1 {
                make_room(batch, bytes, arguments.len(), own[0].number)?;
                return Ok(with_label(batch.push_arguments(arguments), label));
            }
            make_room(&mut group, bytes, arguments.len(), own[0].number)?;
            with_label(group.push_arguments(arguments), label);
        }
        make_room(batch, group.encoded_len(), 0, own[0].number)?;
        Ok(batch.push_group(group))
    }

    /// Completes the batch, once it has all its commands.
    pub(crate) fn finish(mut self) -> Self {
        if let Some(database) = self.database {
            self.batch.database(database);
        }
        if self.lines.iter().any(|line| line.role == Role::InnerSelect) {
            self.batch.permit_selects();
        }
        self
    }

    /// The line that an error of the library is about.
    pub(crate) fn line_at_fault(&self, error: &verdis::Error) -> Option<u64> {
        let is_it = |line: &&Line| {
            matches!(line.role, Role::Command | Role::InnerSelect)
                && Some(line.index) == error.index()
        };
        self.lines.iter().find(is_it).map(|line| line.number)
    }
}

fn with_label<'a>(queued: Queued<'a>, label: Option<&str>) -> Queued<'a> {
    if let Some(label) = label { queued.label(label) } else { queued }
}

/// Makes room for a command of `count` arguments and `bytes`, once the batch is large. Growing by doubling
/// could take twice the memory, and failing to grow would abort.
#[inline]
pub(crate) fn make_room(
    batch: &mut Batch,
    bytes: usize,
    count: usize,
    line: u64,
) -> Result<(), InputError> {
    let total = batch.encoded_len() + bytes;
    if total >= LARGE_BYTES && !batch.try_reserve(bytes + (count + 1) * MAX_FRAMING_BYTES) {
        return Err(InputError::of_file(line, out_of_memory(total)));
    }
    Ok(())
}

impl Role {
    /// The command that a line of this role holds, unless it is an ordinary one.
    pub fn name(self) -> &'static str {
        match self {
            Self::Command => "",
            Self::Multi => "MULTI",
            Self::Exec => "EXEC",
            Self::Select | Self::InnerSelect => "SELECT",
        }
    }
}
