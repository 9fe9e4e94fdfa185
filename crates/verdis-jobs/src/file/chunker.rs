//! Groups a file's commands into chunks, with MULTI blocks whole and one database each.

use std::io::BufRead;

use verdis::internal::JobBatch;
use verdis::{Batch, Queued};

use super::chunk::{Chunk, Line, Role, make_room};
use super::run::Run;
use crate::Result;
use crate::input::{Format, InputError, ParsedCommand, Reach, Reader};
use crate::table::{FilledRow, TableReader};

/// Lines per chunk, where the file is only read.
pub(crate) const READ_LINES: usize = 1024;
pub(crate) const MAX_CHUNK_BYTES: usize = 256 << 10;
pub(crate) const MAX_BLOCK_COMMANDS: usize = 1_000_000;

pub(crate) enum Input<'a, R> {
    Commands(Reader<R>),
    Table(Box<TableReader<'a, R>>),
}

pub(crate) struct Chunker<'a, R> {
    pub(crate) input: Input<'a, R>,
    builder: ChunkBuilder<'a>,
    /// The lines that were to be sent, and that were passed over as bad.
    pub(crate) skipped: u64,
    next_index: u64,
    is_at_end: bool,
}

impl Run {
    /// Reads the file from the top. Only the newest chunker may be used.
    pub(crate) fn chunker(&self) -> Result<Chunker<'_, impl BufRead>> {
        let builder = ChunkBuilder::new(self, None);
        Ok(Chunker { input: self.input()?, builder, skipped: 0, next_index: 0, is_at_end: false })
    }

    pub(crate) fn input(&self) -> Result<Input<'_, impl BufRead>> {
        let bytes = self.source.rewound()?;
        let format = self.source.format;
        let Some(table) = &self.options.table else {
            return Ok(Input::Commands(Reader::new(bytes, format)));
        };
        let reader = TableReader::new(table, bytes, format);
        Ok(Input::Table(Box::new(reader.map_err(|error| self.source.explain(&error))?)))
    }

    /// The first `count` commands, each with its line and as it would be sent.
    pub fn first_commands(&self, count: usize) -> Result<Chunk> {
        Ok(self.chunker()?.read_within(count, MAX_CHUNK_BYTES)?.unwrap_or_default())
    }
}

impl<R: BufRead> Chunker<'_, R> {
    /// The next chunk of a file that has been checked, and is only read.
    pub(crate) fn read(&mut self) -> Result<Option<Chunk>> {
        self.read_within(READ_LINES, MAX_CHUNK_BYTES)
    }

    /// As [`next`](Self::next), with an error that names the file.
    pub(crate) fn read_within(&mut self, lines: usize, bytes: usize) -> Result<Option<Chunk>> {
        self.next(lines, bytes).map_err(|error| self.builder.run.source.explain(&error))
    }

    /// The next chunk. It ends at the first boundary with this many `lines`, or `bytes` of arguments, and
    /// before a SELECT or a unit that must go alone.
    pub(crate) fn next(&mut self, lines: usize, bytes: usize) -> Result<Option<Chunk>, InputError> {
        let run = self.builder.run;
        let builder = &mut self.builder;
        let bad = &run.file.bad_lines;
        builder.chunk.lines.reserve(lines.min(1024));
        while !self.is_at_end && builder.ready.is_none() && !builder.is_full(lines, bytes) {
            let passed = match &mut self.input {
                Input::Commands(reader) => {
                    let may_switch = reader.format == Some(Format::Resp);
                    match reader.next() {
                        Ok(Some(record)) if run.ignored.contains(&record.line) => continue,
                        Ok(Some(record)) if !bad.skipped.contains(record.line) => {
                            builder.add(record, may_switch)?;
                            continue;
                        }
                        other => other.map(|record| record.map(|record| record.line)),
                    }
                }
                Input::Table(reader) => match reader.next_except(&bad.skipped) {
                    Ok(Some(row)) if !bad.skipped.contains(row.line) => {
                        builder.add_row(row)?;
                        continue;
                    }
                    other => other.map(|row| row.map(|row| row.line)),
                },
            };
            let line = match passed {
                Ok(line) => line,
                Err(error) if error.reach != Reach::File && bad.skipped.contains(error.line) => {
                    Some(error.line)
                }
                Err(error) => return Err(error),
            };
            self.skipped += u64::from(line.is_some_and(|line| bad.is_selected(line)));
            self.is_at_end = line.is_none_or(|line| bad.skipped.is_in_rest(line));
        }
        if let Input::Commands(reader) = &mut self.input {
            reader.free_large_buffer();
        }
        let Some(chunk) = builder.take()? else { return Ok(None) };
        let first_index = self.next_index;
        self.next_index += chunk.lines.len() as u64;
        Ok(Some(Chunk { first_index, ..chunk }))
    }
}

/// Decides where one chunk ends and the next begins.
struct ChunkBuilder<'a> {
    run: &'a Run,
    chunk: Chunk,
    /// The open block, and the place of its MULTI among the lines.
    block: Option<(Batch, usize)>,
    bytes: usize,
    /// No further unit may join the chunk.
    is_closed: bool,
    /// The chunk before, if it has ended because the last line belongs in this one.
    ready: Option<Chunk>,
    /// As the last SELECT set it.
    database: Option<i64>,
    /// `--lines` leaves out the block that is being read.
    skips_block: bool,
}

impl<'a> ChunkBuilder<'a> {
    fn new(run: &'a Run, database: Option<i64>) -> Self {
        let uses_receipts = run.options.uses_receipts();
        let chunk = Chunk { database, uses_receipts, ..Chunk::default() };
        Self {
            run,
            chunk,
            block: None,
            bytes: 0,
            is_closed: false,
            ready: None,
            database,
            skips_block: false,
        }
    }

    #[inline]
    fn is_full(&self, lines: usize, bytes: usize) -> bool {
        self.block.is_none()
            && (self.is_closed || self.chunk.lines.len() >= lines || self.bytes >= bytes)
    }

    #[inline]
    fn add(&mut self, record: &ParsedCommand, may_switch: bool) -> Result<(), InputError> {
        let role = role_of(record)?;
        let is_in_block = self.block.is_some();
        let is_wanted =
            is_in_block || (!self.skips_block && self.run.file.bad_lines.is_selected(record.line));
        self.skips_block =
            !is_wanted && (role == Role::Multi || (self.skips_block && role != Role::Exec));
        if role == Role::Select {
            return self.select(record, is_wanted, may_switch);
        } else if !is_wanted {
            return Ok(());
        } else if !is_in_block {
            self.begin_unit(record.line);
        }
        self.push(record, role)
    }

    fn select(
        &mut self,
        record: &ParsedCommand,
        is_wanted: bool,
        may_switch: bool,
    ) -> Result<(), InputError> {
        self.database = Some(database_of(record)?);
        let multi = self.chunk.lines.pop_if(|line| line.role == Role::Multi);
        if self.block.is_some() && multi.is_none() {
            self.is_closed = true;
            return if may_switch {
                self.push(record, Role::InnerSelect)
            } else {
                Err(misplaced(record))
            };
        }
        let is_alone = multi.is_none() || self.is_closed;
        self.cut();
        // A block can open with a SELECT, as Redis writes them in its append-only files.
        if let Some(multi) = multi {
            self.block = Some((Batch::new(), 0));
            self.chunk.lines.push(Line { index: 0, ..multi });
        }
        if is_wanted {
            self.is_closed = is_alone;
            self.push(record, Role::Select)?;
        }
        Ok(())
    }

    /// A unit that no script can run gets a chunk of its own.
    #[inline]
    fn begin_unit(&mut self, line: u64) {
        if self.run.file.unscriptable.contains(line) {
            self.cut();
            self.is_closed = true;
        }
    }

    /// Ends the open chunk, and begins another in the present database.
    fn cut(&mut self) {
        let ended = std::mem::replace(self, Self::new(self.run, self.database));
        self.skips_block = ended.skips_block;
        self.ready = (!ended.chunk.lines.is_empty()).then(|| ended.chunk.finish());
    }

    fn take(&mut self) -> Result<Option<Chunk>, InputError> {
        if self.ready.is_none() {
            if let Some((_, first)) = &self.block {
                let line = self.chunk.lines[*first].number;
                return Err(InputError::of_rest(line, "this MULTI is never closed"));
            }
            self.cut();
        }
        Ok(self.ready.take())
    }

    fn push(&mut self, record: &ParsedCommand, role: Role) -> Result<(), InputError> {
        let number = record.line;
        let op = record.op.as_deref();
        let arguments = record.arguments();
        let Chunk { lines, batch, uses_receipts, .. } = &mut self.chunk;
        let mut index = batch.len();
        let bytes = arguments.clone().map(<[u8]>::len).sum();
        self.bytes += bytes;
        match (role, &mut self.block) {
            (Role::Command, None) => {
                make_room(batch, bytes, arguments.len(), number)?;
                identify(batch.push_arguments(arguments), op, *uses_receipts);
            }
            (Role::Command | Role::InnerSelect, Some((commands, _)))
                if commands.len() < MAX_BLOCK_COMMANDS =>
            {
                index += commands.len();
                make_room(commands, bytes, arguments.len(), number)?;
                identify(commands.push_arguments(arguments), op, false);
            }
            (Role::Multi, None) => self.block = Some((Batch::new(), lines.len())),
            (Role::Select, _) | (Role::Exec, Some(_)) => {}
            _ => return Err(misplaced(record)),
        }
        lines.push(Line { number, role, index, op: op.map(Box::from) });
        if role == Role::Exec { self.end_block(number) } else { Ok(()) }
    }

    fn end_block(&mut self, number: u64) -> Result<(), InputError> {
        let (mut commands, first) = self.block.take().unwrap_or_default();
        let lines = first..self.chunk.lines.len();
        let chunk = &mut self.chunk;
        if chunk.lines[first..].iter().any(|line| line.role == Role::InnerSelect) {
            // The connection is shared, so it must end up in the database that it was in.
            let database = chunk.database.unwrap_or(self.run.options.database);
            commands.push_arguments(["SELECT", &database.to_string()]);
        } else if commands.is_empty() {
            // An empty block still needs an answer from the server.
            commands.push_arguments(["PING"]);
        }
        make_room(&mut chunk.batch, commands.encoded_len(), 0, number)?;
        let id = chunk.id(&lines).filter(|_| chunk.uses_receipts).map(str::to_owned);
        identify(chunk.batch.push_group(commands), id.as_deref(), true);
        Ok(())
    }

    fn add_row(&mut self, row: &FilledRow) -> Result<(), InputError> {
        if !self.run.file.bad_lines.is_selected(row.line) {
            return Ok(());
        }
        self.begin_unit(row.line);
        let Chunk { lines, batch, uses_receipts, .. } = &mut self.chunk;
        let id = row.id();
        let start = batch.len();
        let mut commands = row.commands();
        let line =
            |index| Line { number: row.line, role: Role::Command, index, op: id.map(Box::from) };
        lines.extend((start..start + commands.len()).map(line));
        self.bytes += row.len();
        make_room(batch, row.len(), 0, row.line)?;
        if commands.len() > 1 {
            let mut group = Batch::new();
            commands.for_each(|arguments| _ = group.push_arguments(arguments));
            identify(batch.push_group(group), id, *uses_receipts);
        } else if let Some(arguments) = commands.next() {
            identify(batch.push_arguments(arguments), id, *uses_receipts);
        }
        Ok(())
    }
}

#[inline]
fn identify(queued: Queued<'_>, id: Option<&str>, applies_once: bool) {
    match id {
        Some(id) if applies_once => _ = queued.once(id),
        Some(id) => _ = queued.label(id),
        None => {}
    }
}

/// Users do not see this message. It makes the check search the blocks, and say what is wrong with each.
fn misplaced(record: &ParsedCommand) -> InputError {
    InputError::of_line(record.line, "the line does not fit its MULTI block")
}

#[inline]
pub(crate) fn role_of(record: &ParsedCommand) -> Result<Role, InputError> {
    let refuse = |message| Err(InputError::of_line(record.line, message));
    let role = match () {
        () if record.is("MULTI") => Role::Multi,
        () if record.is("EXEC") => Role::Exec,
        () if record.is("SELECT") => return Ok(Role::Select),
        () if record.is("DISCARD") => {
            return refuse("DISCARD would undo its block; remove the block");
        }
        () => return Ok(Role::Command),
    };
    if record.arguments().len() == 1 {
        Ok(role)
    } else {
        refuse("MULTI and EXEC take no arguments; put each on a line of its own")
    }
}

pub(crate) fn database_of(record: &ParsedCommand) -> Result<i64, InputError> {
    let number = record.arguments().nth(1).filter(|_| record.arguments().len() == 2);
    number
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok())
        .ok_or_else(|| InputError::of_rest(record.line, "SELECT takes one database number"))
}
