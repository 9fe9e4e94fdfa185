//! The failed lines as a file that can be corrected and sent.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use verdis::Verdict;
use verdis_jobs::input::{Format, quote};
use verdis_jobs::{Chunk, Line, LineMask, Role, Row, Run};

use crate::exit::Failure;
use crate::json;
use crate::output::{Output, plural, printable, say};

pub(super) struct FailedOut<'a> {
    pub(super) output: Output,
    run: &'a Run,
    name: String,
    is_json: bool,
    database: Option<i64>,
    /// Of a table: the rows to write at the end, and the numbers of those that are not safe to send again.
    rows: LineMask,
    unsafe_rows: u64,
    used_ids: u64,
}

impl<'a> FailedOut<'a> {
    pub(super) fn create(path: &Path, run: &'a Run) -> Result<Self, Failure> {
        Ok(Self {
            output: Output::create(path)?,
            run,
            name: path.display().to_string(),
            is_json: Format::of_extension(path).or(run.source.format) == Some(Format::Jsonl),
            database: None,
            rows: LineMask::default(),
            unsafe_rows: 0,
            used_ids: 0,
        })
    }

    pub(super) fn finish(mut self) -> Result<(), Failure> {
        let Self { output, run, name, rows, unsafe_rows, used_ids, .. } = &mut self;
        if let Some(table) = &run.options.table {
            let write = &mut |row: &[u8]| output.line(|writer| writer.write_all(row));
            if table.write_excerpt(&run.source, &run.file.bad_lines, rows, write)? {
                say(format_args!(
                    "{name}: an apostrophe marks the cells that a spreadsheet would change; it is not sent, as long as the file keeps its last column"
                ));
            }
        }
        if *unsafe_rows > 0 {
            let rows = plural(*unsafe_rows, "row");
            say(format_args!(
                "{name} leaves out {rows} that may have changed data; --report has every verdict"
            ));
        }
        if *used_ids > 0 {
            let rows = plural(*used_ids, "row");
            say(format_args!(
                "{name} leaves out {rows} whose id has already run with other values"
            ));
        }
        self.output.finish()
    }

    /// Running the file must repeat no effect, so whatever may have had one is commented out. A table has
    /// no comments, so there it is left out.
    pub(super) fn add(&mut self, chunk: &Chunk, rows: &[Row]) {
        // A command that wrote only in part is listed too, since the rest needs a person's attention.
        let is_trouble = |row: &Row| {
            matches!(row.verdict, Verdict::Failed | Verdict::Unknown)
                || (row.verdict == Verdict::Unmet && row.may_have_had_effect())
        };
        for unit in chunk.units().filter(|unit| rows[unit.clone()].iter().any(is_trouble)) {
            let lines = &chunk.lines[unit.clone()];
            let rows = &rows[unit];
            if self.run.options.table.is_none() {
                self.add_commands(chunk, lines, rows);
            } else if rows.iter().any(Row::is_under_a_used_id) {
                self.used_ids += 1;
            } else if rows.iter().any(Row::may_have_run) {
                self.unsafe_rows += 1;
            } else {
                self.rows.insert(lines[0].number);
            }
        }
    }

    fn add_commands(&mut self, chunk: &Chunk, lines: &[Line], rows: &[Row]) {
        if let Some(database) = chunk.database.filter(|_| self.database != chunk.database) {
            self.database = chunk.database;
            self.command(false, None, [b"SELECT", database.to_string().as_bytes()].into_iter());
        }
        let is_in_doubt =
            rows.iter().any(|row| row.verdict == Verdict::Unknown || row.is_under_a_used_id());
        for (line, row) in lines.iter().zip(rows) {
            let op = line.op.as_deref();
            match (line.role, chunk.batch.arguments(line.index)) {
                (Role::Command, Some(arguments)) => {
                    let note = format!("# line {}: {} {}", line.number, row.verdict, row.text());
                    self.output.line(|writer| write!(writer, "{}", printable(&note).trim_end()));
                    self.command(is_in_doubt || row.may_have_run(), op, arguments);
                }
                (Role::Select, _) => {}
                (Role::InnerSelect, Some(arguments)) => {
                    self.command(is_in_doubt, None, arguments);
                    // The next line needs a SELECT of its own, whichever database it is in.
                    self.database = None;
                }
                (role, _) => self.command(is_in_doubt, op, [role.name().as_bytes()].into_iter()),
            }
        }
    }

    fn command<'b>(
        &mut self,
        is_commented: bool,
        op: Option<&str>,
        arguments: impl Iterator<Item = &'b [u8]>,
    ) {
        let text = match (self.is_json, op) {
            (false, _) => quote(arguments),
            (true, None) => arguments.map(json::bytes).collect::<Value>().to_string(),
            (true, Some(op)) => {
                json!({ "op": op, "command": arguments.map(json::bytes).collect::<Value>() })
                    .to_string()
            }
        };
        self.output.line(|writer| write!(writer, "{}{text}", if is_commented { "# " } else { "" }));
    }
}
