//! Checks a whole file before any of it is sent.

use std::mem::take;
use std::ops::Range;

use verdis::internal::JobBatch;

use super::chunk::{Chunk, Pick, Role};
use super::chunker::{Input, MAX_CHUNK_BYTES, READ_LINES};
use super::expiry::expires_at;
use super::find_bad;
use super::identity::Digester;
use super::run::{CheckedFile, Run};
use crate::input::{BadLines, Format, InputError, Reach, has_room, out_of_memory};
use crate::{Error, Result};

const NEEDS_OP: &str = r#"--once without --job needs JSON Lines with an id on every line, as {"op": "id", "command": [...]}; or use --job NAME"#;

/// What one reading of the file has found.
#[derive(Default)]
struct Reading {
    file: CheckedFile,
    format: Option<Format>,
    digester: Digester,
    /// Units that the library refuses.
    refused: BadLines,
    /// A `quit` or `exit` that no command has followed yet.
    quit: Option<u64>,
}

impl Run {
    /// Reads the whole file, and sets [`file`](Self::file).
    pub(crate) fn check_file(&mut self) -> Result<()> {
        let bad_lines = BadLines::new(self.options.lines.clone());
        self.file = CheckedFile { bad_lines, ..CheckedFile::default() };
        // A clean file is read once. Any other is read until nothing more is left out.
        let mut has_searched = false;
        let Reading { mut file, format, digester, quit, .. } = loop {
            match self.read()? {
                Ok(mut reading) => {
                    let before = self.file.bad_lines.count;
                    self.leave_out(&mut reading)?;
                    if self.file.bad_lines.count == before {
                        break reading;
                    }
                }
                Err(error) if has_searched || error.reach == Reach::File => {
                    return Err(self.source.explain(&error));
                }
                Err(_) => {
                    self.find_unreadable_lines()?;
                    has_searched = true;
                }
            }
        };
        if let Some(quit) = quit {
            self.ignored.push(quit);
            file.lines -= 1;
            file.operations -= 1;
        }
        if file.lines == 0 && self.options.lines.is_some() && self.file.bad_lines.count == 0 {
            return Err(Error::refused(
                "--lines names no command; for a MULTI block, name the line of its MULTI",
            ));
        }
        self.source.format = format;
        file.identity = digester.finish();
        file.identity.databases.extend(file.inner_databases.keys());
        // The last reading has passed over the bad lines, so these come from the ones before.
        file.has_refused_rows = self.file.has_refused_rows;
        file.bad_lines = take(&mut self.file.bad_lines);
        file.table.first_refused = self.file.table.first_refused.take();
        self.file = file;
        Ok(())
    }

    /// The inner error is the first bad line that is not yet left out.
    fn read(&self) -> Result<Result<Reading, InputError>> {
        let mut chunker = self.chunker()?;
        let mut reading = Reading::default();
        if let Input::Table(reader) = &mut chunker.input {
            reader.begin_check(self.options.lines.as_ref());
        }

        loop {
            let chunk = match chunker.next(READ_LINES, MAX_CHUNK_BYTES) {
                Ok(Some(chunk)) => chunk,
                Ok(None) => break,
                Err(error) => return Ok(Err(error)),
            };
            if self.options.table.is_none() {
                self.note_commands(&chunk, &mut reading);
            }
            self.check_chunk(&chunk, &mut reading)?;
            if self.options.once || self.options.job.is_some() {
                // A last `quit` is not sent.
                let len = chunk.lines.len() - usize::from(reading.quit.is_some());
                reading.digester.add(&chunk, len, self.options.database);
            }
            reading.file.lines += chunk.lines.len() as u64;
            reading.file.operations += chunk.batch.len() as u64;
            reading.file.has_ids |= chunk.lines.iter().any(|line| line.op.is_some());
        }
        reading.file.skipped = chunker.skipped;
        match chunker.input {
            Input::Commands(reader) => reading.format = reader.format,
            Input::Table(reader) => {
                reading.format = Some(reader.format());
                reading.file.table = reader.end_check();
            }
        }
        Ok(Ok(reading))
    }

    fn note_commands(&self, chunk: &Chunk, reading: &mut Reading) {
        let file = &mut reading.file;
        for line in &chunk.lines {
            if let Some(quit) = reading.quit.take() {
                let message = "redis-cli would stop here; remove this line, or those after it";
                reading.refused.add(quit, message);
            }
            let Some(mut arguments) = chunk.batch.arguments(line.index) else { continue };
            if line.role == Role::InnerSelect {
                let database =
                    arguments.nth(1).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
                file.inner_databases.extend(database.map(|database| (database, line.number)));
            } else if line.role != Role::Command {
                continue;
            } else if arguments.len() <= 2 {
                let is_bare = arguments.len() == 1;
                let name = arguments.next().unwrap_or_default();
                let is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
                file.has_flush |= is("FLUSHDB") || is("FLUSHALL");
                file.removes_records |= file.has_flush;
                let quits = is_bare && (is("QUIT") || (is("EXIT") && !self.sends_exit));
                reading.quit = quits.then_some(line.number);
            } else if arguments.len() == 3
                && arguments.clone().next().is_some_and(|name| name.eq_ignore_ascii_case(b"SWAPDB"))
            {
                file.removes_records = true;
            } else if expires_at(arguments).is_some_and(|time| time < self.started) {
                file.expired.get_or_insert((0, line.number)).0 += 1;
            }
        }
    }

    fn check_chunk(&self, chunk: &Chunk, reading: &mut Reading) -> Result<()> {
        // A script call holds a copy of its commands.
        if self.options.uses_scripts() && chunk.is_large() && !has_room(chunk.batch.encoded_len()) {
            let line = chunk.lines.last().map_or(0, |line| line.number);
            return Err(self.source.refuse(line, out_of_memory(chunk.batch.encoded_len())));
        }
        let uses_cursors = self.options.uses_cursors();
        let checked =
            if uses_cursors { chunk.batch.check_scriptable() } else { chunk.batch.check() };
        if (checked.is_ok() && !chunk.uses_receipts) || chunk.is_select() {
            return Ok(());
        }
        for lines in chunk.units() {
            let first = chunk.lines[lines.start].number;
            if reading.quit == Some(first) || reading.refused.skipped.contains(first) {
                continue;
            }
            let mut fault = receipt_id_fault(chunk, &lines).map(|message| {
                let command =
                    chunk.lines[lines.clone()].iter().find(|line| line.role == Role::Command);
                (command.map_or(first, |line| line.number), message.to_owned())
            });
            if fault.is_some()
                && !reading.file.has_ids
                && chunk.lines.iter().all(|line| line.op.is_none())
            {
                return Err(self.source.refuse(first, NEEDS_OP));
            } else if fault.is_none() && checked.is_err() {
                let (unit, _) = chunk.pick(&self.source, [(lines.clone(), Pick::AsItIs)])?;
                if let Err(error) = unit.batch.check() {
                    let line = unit.line_at_fault(&error).unwrap_or(first);
                    fault = Some((line, format!("{error}; remove or change the line")));
                } else if uses_cursors && unit.batch.check_scriptable().is_err() {
                    reading.file.unscriptable.insert(first);
                }
            }
            if let Some((line, message)) = fault {
                reading.refused.add(line, message);
            }
        }
        Ok(())
    }

    /// Adds the bad lines of a reading to those that the next one leaves out.
    fn leave_out(&mut self, reading: &mut Reading) -> Result<()> {
        let CheckedFile { bad_lines, table, has_refused_rows, .. } = &mut self.file;
        if reading.refused.count > 0 {
            bad_lines.take_over(take(&mut reading.refused));
            return self.find_bad_blocks();
        }
        let found = &mut reading.file.table;
        *has_refused_rows |= found.refused.count > 0;
        table.first_refused = table.first_refused.take().or(found.first_refused.take());
        bad_lines.take_over(take(&mut found.refused));
        let Some(ids) = found.ids.take() else { return Ok(()) };
        let repeats = ids.find(self.options.uses_receipts(), bad_lines).map_err(|error| {
            Error::refused(format_args!("cannot use a temporary file to compare the ids: {error}"))
        })?;
        found.warnings.extend(repeats);
        Ok(())
    }

    fn find_unreadable_lines(&mut self) -> Result<()> {
        let mut bad = take(&mut self.file.bad_lines);
        let found = match self.input()? {
            Input::Commands(reader) => find_bad::malformed_lines(reader, &mut bad),
            Input::Table(reader) => find_bad::rows(*reader, &mut bad),
        };
        self.file.bad_lines = bad;
        found.map_err(|error| self.source.explain(&error))?;
        self.find_bad_blocks()
    }

    fn find_bad_blocks(&mut self) -> Result<()> {
        if self.options.table.is_some() {
            return Ok(());
        }
        let found = find_bad::blocks(self.source.reader()?, &mut self.file.bad_lines);
        found.map_err(|error| self.source.explain(&error))
    }
}

/// Why a unit cannot go under a receipt of its own.
fn receipt_id_fault(chunk: &Chunk, lines: &Range<usize>) -> Option<&'static str> {
    if !chunk.uses_receipts {
        return None;
    }
    let Some(id) = chunk.id(lines) else { return Some(NEEDS_OP) };
    let commands = chunk.lines[lines.clone()].iter().filter(|line| line.role == Role::Command);
    let has_other = commands.filter_map(|line| line.op.as_deref()).any(|other| other != id);
    has_other
        .then_some("a MULTI block applies once as a whole, so give all its commands the same op")
}
