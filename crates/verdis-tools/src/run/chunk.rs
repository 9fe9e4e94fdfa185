//! Groups a file's commands into batches, with MULTI blocks whole and one database each.

use std::io::BufRead;
use std::ops::Range;

use verdis::{Arguments, Batch};

use super::input::{Format, InputError, LARGE_BYTES, Reader, Record, out_of_memory};
use super::line_set::LineSet;

pub(super) const MAX_CHUNK_BYTES: usize = 256 << 10;
/// What RESP adds to an argument, or to a command.
const MAX_FRAMING_BYTES: usize = 16;
const MAX_BLOCK_COMMANDS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Command,
    Multi,
    Exec,
    Select,
}

pub struct Line {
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
}

impl Chunk {
    pub(super) fn is_select(&self) -> bool {
        self.lines.first().is_some_and(|line| line.role == Role::Select)
    }

    /// The lines that travel together: one command, or a block with its MULTI and EXEC.
    pub fn units(&self) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let len = match self.lines.get(start)?.role {
                Role::Multi => {
                    self.lines[start..].iter().position(|line| line.role == Role::Exec)? + 1
                }
                _ => 1,
            };
            start += len;
            Some(start - len..start)
        })
    }

    /// The operations of the batch that a unit's `lines` stand for.
    pub(super) fn operations(&self, lines: &Range<usize>) -> Range<usize> {
        self.lines[lines.start].index
            ..self.lines.get(lines.end).map_or(self.batch.len(), |next| next.index)
    }

    /// Whether it should be sent and dropped before the next is read.
    pub(super) fn is_large(&self) -> bool {
        self.batch.encoded_len() >= LARGE_BYTES
    }

    /// The same chunk with only the units that `keep` takes, and the places of their lines in this one.
    pub(super) fn subset(
        &self,
        keep: impl Fn(&Range<usize>) -> bool,
    ) -> Result<(Self, Vec<usize>), InputError> {
        let mut builder = Builder::new(self.database, false);
        let places: Vec<_> = self.units().filter(keep).flatten().collect();
        for line in places.iter().map(|&place| &self.lines[place]) {
            // These lines have passed once, so only memory can be short.
            builder.add(
                line.number,
                line.role,
                line.op.as_deref(),
                self.batch.arguments(line.index),
            )?;
        }
        Ok((builder.finish(), places))
    }

    /// The line that an error of the library is about.
    pub(super) fn line_at_fault(&self, error: &verdis::Error) -> Option<InputError> {
        let line = self
            .lines
            .iter()
            .find(|line| line.role == Role::Command && Some(line.index) == error.index())?;
        Some(InputError::new(line.number, format_args!("{error}; remove or change the line")))
    }
}

struct Builder {
    chunk: Chunk,
    /// The open block, and the place of its MULTI among the lines.
    block: Option<(Batch, usize)>,
    applies_ids_once: bool,
    bytes: usize,
}

impl Builder {
    fn new(database: Option<i64>, applies_ids_once: bool) -> Self {
        Self {
            chunk: Chunk { database, ..Chunk::default() },
            block: None,
            applies_ids_once,
            bytes: 0,
        }
    }

    fn add<'a>(
        &mut self,
        number: u64,
        role: Role,
        op: Option<&str>,
        arguments: Option<impl ExactSizeIterator<Item = &'a [u8]> + Clone>,
    ) -> Result<(), InputError> {
        let refuse = |message: &str| Err(InputError::new(number, message));
        let Chunk { lines, batch, .. } = &mut self.chunk;
        let mut index = batch.len();
        let (count, bytes) =
            arguments.clone().map_or((0, 0), |all| (all.len(), all.map(<[u8]>::len).sum()));
        self.bytes += bytes;
        // Growing by doubling could take twice the memory, and failing to grow would abort.
        let target = self.block.as_mut().map_or(&mut *batch, |(commands, _)| commands);
        if self.bytes >= LARGE_BYTES && !target.try_reserve(bytes + (count + 1) * MAX_FRAMING_BYTES)
        {
            return refuse(&out_of_memory(self.bytes));
        }
        match (role, &mut self.block, arguments) {
            (Role::Multi, None, _) => self.block = Some((Batch::new(), lines.len())),
            (Role::Multi, Some(_), _) => {
                return refuse("MULTI inside MULTI; end the first block with EXEC");
            }
            (Role::Select, Some((_, first)), _) if *first + 1 < lines.len() => {
                return refuse("SELECT inside MULTI; a block has one database, so move it before");
            }
            (Role::Exec, None, _) => {
                return refuse("EXEC without MULTI; remove it, or open the block with MULTI");
            }
            (Role::Exec, block @ Some(_), _) => {
                let (mut commands, first) = block.take().unwrap_or_default();
                // An empty block still needs an answer from the server.
                if commands.is_empty() {
                    commands.push_arguments(["PING"]);
                }
                if !batch.try_reserve(commands.encoded_len()) {
                    return refuse(&out_of_memory(self.bytes));
                }
                let queued = batch.push_group(commands);
                let mut ids = lines[first + 1..].iter().filter_map(|line| line.op.as_deref());
                match ids.next().or(lines[first].op.as_deref()).or(op) {
                    Some(id) if self.applies_ids_once && ids.any(|other| other != id) => {
                        return Err(InputError::new(
                            lines[first].number,
                            "a MULTI block applies once as a whole, so give all its commands the same op",
                        ));
                    }
                    Some(id) if self.applies_ids_once => _ = queued.once(id),
                    None if self.applies_ids_once => return Err(needs_op(lines[first].number)),
                    _ => {}
                }
            }
            (Role::Command, Some((commands, _)), _) if commands.len() >= MAX_BLOCK_COMMANDS => {
                return refuse(
                    "a MULTI block may have 1,000,000 commands; split it, or add the EXEC that is missing",
                );
            }
            (Role::Command, Some((commands, _)), Some(arguments)) => {
                index += commands.len();
                op.into_iter().fold(commands.push_arguments(arguments), verdis::Queued::label);
            }
            (Role::Command, None, Some(arguments)) => match (op, batch.push_arguments(arguments)) {
                (Some(id), queued) if self.applies_ids_once => _ = queued.once(id),
                (Some(id), queued) => _ = queued.label(id),
                (None, _) if self.applies_ids_once => return Err(needs_op(number)),
                (None, _) => {}
            },
            (Role::Select | Role::Command, ..) => {}
        }
        lines.push(Line { number, role, index, op: op.map(Box::from) });
        Ok(())
    }

    /// Takes back the MULTI, if that is the last line.
    fn take_multi(&mut self) -> Option<Line> {
        self.chunk.lines.pop_if(|line| line.role == Role::Multi).inspect(|_| self.block = None)
    }

    fn finish(mut self) -> Chunk {
        if let Some(database) = self.chunk.database {
            self.chunk.batch.database(database);
        }
        self.chunk
    }
}

fn needs_op(line: u64) -> InputError {
    InputError::new(
        line,
        r#"--once without --job needs JSON Lines with an id on every line, as {"op": "id", "command": [...]}; or add --job NAME"#,
    )
}

pub(super) struct Chunker<'a, R> {
    reader: Reader<R>,
    selection: Option<&'a LineSet>,
    applies_ids_once: bool,
    database: Option<i64>,
    /// A SELECT that was read, and that ended the chunk before it.
    select: Option<Chunk>,
    /// Likewise a block that opens with a SELECT, as Redis writes them in its append-only files.
    begun: Option<Builder>,
    skips_block: bool,
    /// Whether FLUSHDB or FLUSHALL has been read.
    pub(super) has_flush: bool,
    /// A chunk ends once its arguments have this many bytes.
    pub(super) max_bytes: usize,
}

impl<'a, R: BufRead> Chunker<'a, R> {
    pub(super) fn new(
        reader: Reader<R>,
        selection: Option<&'a LineSet>,
        applies_ids_once: bool,
    ) -> Self {
        Self {
            reader,
            selection,
            applies_ids_once,
            database: None,
            select: None,
            begun: None,
            skips_block: false,
            has_flush: false,
            max_bytes: MAX_CHUNK_BYTES,
        }
    }

    pub(super) fn format(&self) -> Option<Format> {
        self.reader.format
    }

    /// The next chunk. It ends at the first boundary with `lines` lines or more, or sooner if it is
    /// large or a SELECT follows. The same sizes therefore give the same chunks.
    pub(super) fn next(&mut self, lines: usize) -> Result<Option<Chunk>, InputError> {
        if let Some(select) = self.select.take() {
            return Ok(Some(select));
        }
        let mut builder =
            self.begun.take().unwrap_or_else(|| Builder::new(self.database, self.applies_ids_once));
        builder.chunk.lines.reserve(lines.min(1024));
        while builder.block.is_some()
            || (builder.chunk.lines.len() < lines && builder.bytes < self.max_bytes)
        {
            let Some(record) = self.reader.next()? else { break };
            let role = role_of(record)?;
            self.has_flush |= record.is("FLUSHDB") || record.is("FLUSHALL");
            let is_wanted = builder.block.is_some()
                || (!self.skips_block
                    && self.selection.is_none_or(|set| set.contains(record.line)));
            self.skips_block =
                !is_wanted && (role == Role::Multi || (self.skips_block && role != Role::Exec));
            if role == Role::Select && builder.block.is_none() {
                self.database = Some(database_of(record)?);
                let mut select = Builder::new(self.database, false);
                select.add(record.line, role, record.op.as_deref(), Some(record.arguments()))?;
                self.select = is_wanted.then(|| select.finish());
                if !builder.chunk.lines.is_empty() {
                    break;
                } else if is_wanted {
                    return Ok(self.select.take());
                }
                builder.chunk.database = self.database;
            } else if role == Role::Select
                && let Some(multi) = builder.take_multi()
            {
                self.database = Some(database_of(record)?);
                let mut block = Builder::new(self.database, self.applies_ids_once);
                block.add(multi.number, multi.role, multi.op.as_deref(), None::<Arguments<'_>>)?;
                block.add(record.line, role, None, Some(record.arguments()))?;
                if !builder.chunk.lines.is_empty() {
                    self.begun = Some(block);
                    break;
                }
                builder = block;
            } else if is_wanted {
                builder.add(record.line, role, record.op.as_deref(), Some(record.arguments()))?;
            }
        }
        self.reader.free_large_buffer();
        if let Some((_, first)) = builder.block {
            return Err(InputError::new(
                builder.chunk.lines[first].number,
                "this MULTI is never closed; add EXEC",
            ));
        }
        Ok((!builder.chunk.lines.is_empty()).then(|| builder.finish()))
    }
}

#[inline]
fn role_of(record: &Record) -> Result<Role, InputError> {
    let role = match () {
        () if record.is("MULTI") => Role::Multi,
        () if record.is("EXEC") => Role::Exec,
        () if record.is("SELECT") => return Ok(Role::Select),
        () if record.is("DISCARD") => {
            return Err(InputError::new(
                record.line,
                "DISCARD would undo its block; remove the block",
            ));
        }
        () => return Ok(Role::Command),
    };
    if record.arguments().len() == 1 {
        Ok(role)
    } else {
        Err(InputError::new(
            record.line,
            "MULTI and EXEC take no arguments; put each on a line of its own",
        ))
    }
}

fn database_of(record: &Record) -> Result<i64, InputError> {
    let number = record.arguments().nth(1).filter(|_| record.arguments().len() == 2);
    number
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok())
        .ok_or_else(|| InputError::new(record.line, "SELECT takes one database number"))
}

impl Role {
    /// The command that a line of this role holds, unless it is an ordinary one.
    pub fn name(self) -> &'static str {
        match self {
            Self::Command => "",
            Self::Multi => "MULTI",
            Self::Exec => "EXEC",
            Self::Select => "SELECT",
        }
    }
}
