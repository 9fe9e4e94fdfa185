//! Finds every bad line of a file that has one, and the lines that cannot go without it.

use std::io::BufRead;

use super::chunk::Role;
use super::chunker::{MAX_BLOCK_COMMANDS, database_of, role_of};
use crate::input::kind::{first_word, starts_with_command};
use crate::input::{BadLines, Format, InputError, ParsedCommand, Reach, Reader};
use crate::table::TableReader;

pub(crate) fn rows(
    mut reader: TableReader<'_, impl BufRead>,
    bad: &mut BadLines,
) -> Result<(), InputError> {
    loop {
        match reader.next() {
            Ok(Some(_)) => {}
            Ok(None) => return Ok(()),
            Err(error) if error.reach == Reach::Rest => return bad.add_error(error),
            Err(error) => bad.add_error(error)?,
        }
    }
}

/// Finds the lines that cannot be read. A quote that is open at the end of a line may be a value with
/// line breaks, and no line inside that must be taken for a command.
pub(crate) fn malformed_lines(
    mut reader: Reader<impl BufRead>,
    bad: &mut BadLines,
) -> Result<(), InputError> {
    reader.written = Some(Vec::new());
    let mut open = None::<(u64, u8)>;
    let mut previous = 0;
    loop {
        reader.awaited_quote = open.map(|(_, quote)| quote);
        let (line, error) = match reader.next() {
            Ok(None) => return Ok(()),
            Ok(Some(record)) => (record.line, None),
            Err(error) => (error.line, Some(error)),
        };
        let written = reader.written.as_deref().unwrap_or_default();
        if let Some((first, quote)) = open.filter(|(_, quote)| has_unescaped(written, *quote)) {
            let is_command = starts_with_command(written);
            if error.is_some() && closes(written, quote, is_command) {
                (first..=line).for_each(|inside| bad.skipped.insert(inside));
                let message = format!(
                    "the quoted value of line {first} seems to end here, and none of it can be sent; write its line breaks as \\n in double quotes"
                );
                bad.list(first..=line, line, message);
                open = None;
                continue;
            }
            open = open.filter(|_| !is_command);
        }
        match error {
            None => previous = line,
            // A stray RESP argument means that the command before it announced too few, so that is bad too.
            Some(error) if error.reach == Reach::Rest => {
                let first = if written.starts_with(b"$") && previous > 0 { previous } else { line };
                let first = open.map_or(first, |(opened, _)| opened);
                return Ok(bad.add_rest(first, line, error.message));
            }
            // Without this SELECT, the later lines would go to the wrong database.
            Some(error) if first_word(written).eq_ignore_ascii_case(b"SELECT") => {
                let first = open.map_or(line, |(opened, _)| opened);
                return Ok(bad.add_rest(first, line, error.message));
            }
            Some(error) => {
                bad.add_error(error)?;
                if reader.format != Some(Format::Jsonl) {
                    open = open.or(open_quote(written).map(|quote| (line, quote)));
                }
            }
        }
    }
}

fn has_unescaped(line: &[u8], quote: u8) -> bool {
    let mut is_escaped = false;
    line.iter().any(|&byte| {
        let is_it = byte == quote && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_it
    })
}

/// The first quote of a line that is not a well-formed argument.
fn open_quote(line: &[u8]) -> Option<u8> {
    let mut line = line.to_vec();
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'"', b'\'', &line[at..])?;
        let quote = line[at];
        match verdis::internal::unquote(&mut line, at) {
            Some((_, rest)) if line.get(rest).is_none_or(u8::is_ascii_whitespace) => at = rest,
            _ => return Some(quote),
        }
    }
}

/// Whether a bad line reads as the end of a value that an earlier line opened with `quote`.
fn closes(line: &[u8], quote: u8, is_command: bool) -> bool {
    open_quote(&[&[quote], line].concat()).is_none() || (!is_command && line.ends_with(&[quote]))
}

/// A MULTI block that is being read.
struct Block {
    first: u64,
    commands: usize,
    /// Its SELECT lines. They are sent even if the block is not, since later lines need their database.
    selects: Vec<u64>,
    /// Its first bad line.
    spoiled_by: Option<u64>,
}

/// Finds the blocks that are not whole, or that have a bad line. Call it after [`malformed_lines`].
pub(crate) fn blocks(
    mut reader: Reader<impl BufRead>,
    bad: &mut BadLines,
) -> Result<(), InputError> {
    reader.written = Some(Vec::new());
    // `stray` is the first bad line since the last block, which may have been meant as a MULTI.
    let mut block = None::<Block>;
    let mut stray = None::<u64>;
    loop {
        let (line, kind) = match reader.next() {
            Ok(None) => break,
            Ok(Some(record)) if bad.skipped.contains(record.line) => (record.line, LineKind::Bad),
            Ok(Some(record)) => (record.line, kind_of(record, bad)),
            Err(error) if error.reach == Reach::File => return Err(error),
            Err(error) => {
                let word = first_word(reader.written.as_deref().unwrap_or_default());
                let is_exec = word.eq_ignore_ascii_case(b"EXEC");
                (error.line, if is_exec { LineKind::BadEnd } else { LineKind::Bad })
            }
        };
        if bad.skipped.is_in_rest(line) {
            break;
        }
        match (kind, &mut block) {
            (LineKind::Good(Role::Multi), None) => {
                block =
                    Some(Block { first: line, commands: 0, selects: Vec::new(), spoiled_by: None });
                stray = None;
            }
            (LineKind::Good(Role::Multi), Some(_)) => {
                bad.add(line, "MULTI inside MULTI; end the first block with EXEC");
            }
            (LineKind::Good(Role::Exec), None) => {
                bad.add(line, "EXEC without MULTI; remove it, or open the block with MULTI");
                if let Some(first) = stray.take() {
                    (first..line).for_each(|inside| bad.skipped.insert(inside));
                }
            }
            (LineKind::Good(Role::Select), Some(open)) => {
                if open.commands + open.selects.len() > 0 && reader.format != Some(Format::Resp) {
                    let text = "SELECT inside MULTI; a block has one database, so move it before";
                    bad.list(line..=line, line, text);
                    open.spoiled_by.get_or_insert(line);
                }
                open.selects.push(line);
            }
            (LineKind::Good(Role::Select), None) => stray = None,
            (LineKind::Good(Role::Command), Some(open)) => {
                open.commands += 1;
                if open.commands == MAX_BLOCK_COMMANDS + 1 {
                    bad.add(line, "a MULTI block may have 1,000,000 commands; split it, or add the EXEC that is missing");
                }
            }
            (LineKind::Bad, None) => stray = stray.or(Some(line)),
            _ => {}
        }
        if let Some(open) = &mut block {
            open.spoiled_by = open.spoiled_by.or(bad.skipped.contains(line).then_some(line));
        }
        if let Some(ended) =
            block.take_if(|_| matches!(kind, LineKind::Good(Role::Exec) | LineKind::BadEnd))
        {
            ended.end(line, bad);
        }
    }
    if let Some(Block { first, .. }) = block {
        bad.add_rest(first, first, "this MULTI is never closed; add EXEC");
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum LineKind {
    Good(Role),
    Bad,
    /// A bad line that was meant to end its block.
    BadEnd,
}

fn kind_of(record: &ParsedCommand, bad: &mut BadLines) -> LineKind {
    match role_of(record) {
        Ok(Role::Select) if let Err(error) = database_of(record) => {
            bad.add_rest(error.line, error.line, error.message);
            LineKind::Bad
        }
        Ok(role) => LineKind::Good(role),
        Err(error) => {
            bad.add(error.line, error.message);
            if record.is("MULTI") { LineKind::Good(Role::Multi) } else { LineKind::BadEnd }
        }
    }
}

impl Block {
    fn end(self, last: u64, bad: &mut BadLines) {
        let Some(cause) = self.spoiled_by else { return };
        let lines = (self.first..=last).filter(|line| self.selects.binary_search(line).is_err());
        lines.for_each(|line| bad.skipped.insert(line));
        if !bad.is_selected(cause) {
            let text = format_args!("line {cause} of this block is bad");
            bad.list(self.first..=self.first, self.first, text);
        }
    }
}
