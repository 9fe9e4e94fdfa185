//! The values that the templates take from one row, and what makes one of them bad.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;

use serde_json::Value;
use verdis::internal::json_path;

use super::delimited::Delimited;
use super::objects::{Members, text_of};
use super::{Name, Table, spreadsheet};
use crate::input::InputError;

type Complaint = Cow<'static, str>;

/// Byte strings in one buffer.
#[derive(Debug, Default)]
pub(super) struct Pieces {
    pub(super) bytes: Vec<u8>,
    pub(super) spans: Vec<Range<usize>>,
}

pub(super) struct Values {
    pieces: Pieces,
    /// Which of the pieces each of the table's names has. Only a list has more or fewer than one.
    of_name: Vec<Range<usize>>,
    /// How many of them are empty.
    pub(super) empty: u64,
    has_earlier_rules: bool,
}

impl Values {
    pub(super) fn new(table: &Table) -> Self {
        Self {
            pieces: Pieces::default(),
            of_name: vec![0..0; table.names.len()],
            empty: 0,
            has_earlier_rules: table.has_earlier_rules,
        }
    }

    /// The value of the name at `place`.
    #[inline]
    pub(super) fn get(&self, place: usize) -> &[u8] {
        let pieces = &self.of_name[place];
        if pieces.is_empty() { b"" } else { self.pieces.get(pieces.start) }
    }

    #[inline]
    pub(super) fn all(&self, place: usize) -> impl ExactSizeIterator<Item = &[u8]> {
        self.of_name[place].clone().map(|piece| self.pieces.get(piece))
    }

    /// If the file `is_checked`, its bad rows are known, so plain cells are taken without a second look.
    #[inline]
    pub(super) fn read_cells<R: Read>(
        &mut self,
        table: &Table,
        rows: &Delimited<R>,
        line: u64,
        is_checked: bool,
    ) -> Result<(), InputError> {
        self.clear();
        for (place, (name, column)) in table.names.iter().zip(&rows.header.columns).enumerate() {
            let start = self.pieces.spans.len();
            match column {
                Some((column, None)) if is_checked => {
                    let (cell, _) = rows.cell(*column).unwrap_or_default();
                    self.pieces.push(|bytes| bytes.extend_from_slice(cell));
                }
                Some((column, path)) => rows
                    .text(*column)
                    .and_then(|(text, is_marked)| self.take(name, text, path.as_deref(), is_marked))
                    .map_err(|complaint| name.refuse(line, &complaint))?,
                None => self.take_all_cells(name, rows, line)?,
            }
            self.of_name[place] = start..self.pieces.spans.len();
        }
        Ok(())
    }

    pub(super) fn read_members(
        &mut self,
        table: &Table,
        members: &Members<'_>,
        line: u64,
    ) -> Result<(), InputError> {
        self.clear();
        for (place, name) in table.names.iter().enumerate() {
            let start = self.pieces.spans.len();
            self.take_member(name, members).map_err(|complaint| name.refuse(line, &complaint))?;
            self.of_name[place] = start..self.pieces.spans.len();
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.pieces.clear();
        self.empty = 0;
    }

    fn take_all_cells<R: Read>(
        &mut self,
        name: &Name,
        rows: &Delimited<R>,
        line: u64,
    ) -> Result<(), InputError> {
        let header = &rows.header;
        for column in 0..header.names.len().max(rows.cells.len()) {
            let title = header.names.get(column).map_or("", |title| title.trim());
            if Some(column) == header.marks_column {
                continue;
            } else if !title.is_empty() {
                rows.text(column)
                    .and_then(|(text, _)| self.push_pair(name, title, text))
                    .map_err(|complaint| refuse(line, title, &complaint))?;
            } else if rows.cells.get(column).is_some_and(|cell| !cell.trim_ascii().is_empty()) {
                let complaint = format!(
                    "takes column {}, which has no name; name it in the header, or remove it",
                    column + 1
                );
                return Err(name.refuse(line, &complaint));
            }
        }
        Ok(())
    }

    fn take_member(&mut self, name: &Name, members: &Members<'_>) -> Result<(), Complaint> {
        for (member, path) in name.readings() {
            if let Some(text) = members.get(member)? {
                return self.take(name, &text, path, false);
            }
        }
        if name.is_whole_row() {
            self.push_members(name, members)
        } else {
            Err("is missing".into())
        }
    }

    /// Adds the value that `path` leads to in `text`, or says what is wrong with it.
    #[inline]
    fn take(
        &mut self,
        name: &Name,
        text: &str,
        path: Option<&str>,
        is_marked: bool,
    ) -> Result<(), Complaint> {
        match path {
            None => self.push(name, text, name.identifies, is_marked),
            Some("*") => self.push_list(name, text),
            Some(path) => match path.strip_suffix(".*") {
                Some(path) => self.push_list(name, &follow(text, path)?),
                None => self.push(name, &follow(text, path)?, name.identifies, is_marked),
            },
        }
    }

    /// Adds an array's members, or an object's names and values. An empty cell has none.
    fn push_list(&mut self, name: &Name, text: &str) -> Result<(), Complaint> {
        let malformed = |_| r#"needs a JSON array, such as ["a", "b"], or an object"#;
        match text.trim() {
            "" | "null" => Ok(()),
            text if text.starts_with('{') => {
                self.push_members(name, &serde_json::from_str(text).map_err(malformed)?)
            }
            text => {
                let members: Vec<_> = serde_json::from_str(text).map_err(malformed)?;
                members.into_iter().enumerate().try_for_each(|(index, member)| {
                    let identifies = name.identifies && index % name.key_step == 0;
                    self.push(name, &text_of(member)?, identifies, false)
                })
            }
        }
    }

    fn push_members(&mut self, name: &Name, members: &Members<'_>) -> Result<(), Complaint> {
        if let Some(title) = members.repeated() {
            return Err(format!("has `{title:.40}` twice; remove one").into());
        }
        members.iter().try_for_each(|(title, value)| self.push_pair(name, title, &text_of(value)?))
    }

    fn push_pair(&mut self, name: &Name, title: &str, value: &str) -> Result<(), Complaint> {
        self.push(name, title, name.identifies, false)?;
        self.push(name, value, name.identifies && name.key_step == 1, false)
    }

    #[inline]
    fn push(
        &mut self,
        name: &Name,
        value: &str,
        identifies: bool,
        is_marked: bool,
    ) -> Result<(), Complaint> {
        if value.trim_start().is_empty() {
            if identifies || name.is_required {
                return Err("is empty, and is part of a key or id".into());
            } else if self.has_earlier_rules {
                return Err("is empty".into());
            }
            self.empty += 1;
        } else if identifies
            && !is_marked
            && let Some(complaint) = key_fault(value)
        {
            return Err(complaint);
        } else if identifies
            && spreadsheet::is_translated_error(value)
            && !(is_marked || self.has_earlier_rules)
        {
            return Err(format!("is {value}, which is a spreadsheet's error").into());
        }
        self.pieces.push(|bytes| bytes.extend_from_slice(value.as_bytes()));
        Ok(())
    }
}

fn follow<'a>(text: &'a str, path: &str) -> Result<Cow<'a, str>, Complaint> {
    if text.is_empty() {
        return Ok(text.into());
    }
    let found = json_path(text, path.as_bytes());
    match found.map_err(|_| "is a path into a cell that holds no JSON")? {
        Some(value) => Ok(value),
        None if meets_null(text, path) => Ok("".into()),
        None => Err("is missing".into()),
    }
}

/// A null says that there is no value, whereas a member that is missing may be misspelt.
fn meets_null(text: &str, path: &str) -> bool {
    let Ok(root) = serde_json::from_str::<Value>(text) else { return false };
    let mut value = Some(&root);
    for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        value = match value {
            Some(Value::Null) => return true,
            Some(Value::Array(members)) => step.parse().ok().and_then(|at: usize| members.get(at)),
            other => other.and_then(|object| object.get(step)),
        };
    }
    value == Some(&Value::Null)
}

/// Why a key or id is unlikely to be the one that was meant.
#[inline]
pub(super) fn key_fault(value: &str) -> Option<Complaint> {
    if value.trim().len() < value.len() {
        Some("has a space before or after it, which would make it another key or id".into())
    } else if value.starts_with(is_invisible) || value.ends_with(is_invisible) {
        Some(
            "starts or ends with an invisible character, which would make it another key or id"
                .into(),
        )
    } else {
        let look = spreadsheet::rewritten(value)?;
        Some(
            format!("is {value:.40}, which looks like {look}; export the column again as text")
                .into(),
        )
    }
}

/// A control character, a BOM or a space without width, as exports and pasted text can leave.
fn is_invisible(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{feff}' | '\u{200b}')
}

fn refuse(line: u64, column: &str, complaint: &str) -> InputError {
    InputError::of_line(line, format_args!("`{column}` {complaint}"))
}

impl Name {
    pub(super) fn refuse(&self, line: u64, complaint: &str) -> InputError {
        refuse(line, &self.text, complaint)
    }
}

impl Pieces {
    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.spans.clear();
    }

    #[inline]
    pub(super) fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        self.spans.push(start..self.bytes.len());
    }

    #[inline]
    pub(super) fn get(&self, place: usize) -> &[u8] {
        &self.bytes[self.spans[place].clone()]
    }
}
