//! The failed lines as a command file, for review.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use verdis::Verdict;
use verdis_tools::run::input::quote;
use verdis_tools::run::{Chunk, Role, Row};

use crate::exit::Failure;
use crate::json;
use crate::output::{Output, printable};

pub(super) struct FailedOut {
    pub(super) output: Output,
    is_json: bool,
    database: Option<i64>,
}

impl FailedOut {
    pub(super) fn create(path: &Path, is_json: bool) -> Result<Self, Failure> {
        Ok(Self { output: Output::create(path)?, is_json, database: None })
    }

    /// Running the file must repeat no effect, so whatever may have had one is commented out.
    pub(super) fn add(&mut self, chunk: &Chunk, rows: &[Row]) {
        // A command that wrote only in part is listed too, since the rest needs a person's attention.
        let is_trouble = |row: &Row| {
            matches!(row.verdict, Verdict::Failed | Verdict::Unknown)
                || (row.verdict == Verdict::Unmet && row.may_have_had_effect())
        };
        for unit in chunk.units().filter(|unit| rows[unit.clone()].iter().any(is_trouble)) {
            if let Some(database) = chunk.database.filter(|_| self.database != chunk.database) {
                self.database = chunk.database;
                self.command(false, None, [b"SELECT", database.to_string().as_bytes()].into_iter());
            }
            let is_in_doubt = rows[unit.clone()].iter().any(|row| row.verdict == Verdict::Unknown);
            for (line, row) in chunk.lines[unit.clone()].iter().zip(&rows[unit]) {
                let may_have_run =
                    is_in_doubt || row.verdict == Verdict::Unmet || row.may_have_had_effect();
                match (line.role, chunk.batch.arguments(line.index)) {
                    (Role::Command, Some(arguments)) => {
                        let note = printable(&format!(
                            "# line {}: {} {}",
                            line.number,
                            row.verdict,
                            row.text()
                        ));
                        self.output.line(|writer| writer.write_all(note.trim_end().as_bytes()));
                        self.command(may_have_run, line.op.as_deref(), arguments);
                    }
                    (Role::Select, _) => {}
                    (role, _) => self.command(
                        is_in_doubt,
                        line.op.as_deref(),
                        [role.name().as_bytes()].into_iter(),
                    ),
                }
            }
        }
    }

    fn command<'a>(
        &mut self,
        is_commented: bool,
        op: Option<&str>,
        arguments: impl Iterator<Item = &'a [u8]>,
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
