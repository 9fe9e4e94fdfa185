//! Checks a whole file before any of it is sent.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::BufRead;
use std::ops::Range;
use std::time::SystemTime;

use verdis::Client;
use verdis::internal::JobBatch;

use crate::Error;
use crate::bad_lines::BadLines;
use crate::chunk::{Chunk, Pick, Role};
use crate::chunker::{Chunker, Input};
use crate::identity::{Digester, Identity};
use crate::input::{Format, InputError, Reach, Source, has_room, out_of_memory};
use crate::line_mask::LineMask;
use crate::options::Options;
use crate::table::{Findings, TableReader};
use crate::{expiry, sift};

/// Lines per chunk, where the file is only read.
pub(crate) const READ_LINES: usize = 1024;
const NEEDS_OP: &str = r#"--once without --job needs JSON Lines with an id on every line, as {"op": "id", "command": [...]}; or use --job NAME"#;

/// A file that has been checked, with the client and options for sending it.
pub struct Run {
    pub source: Source,
    pub client: Client,
    pub options: Options,
    /// Unless they are to be skipped, a file that has any must not be sent.
    pub bad_lines: BadLines,
    pub contents: Contents,
    /// The number of commands that are to be sent.
    pub lines: u64,
    /// The commands that the server is sent for them, which leaves out MULTI, EXEC and SELECT.
    pub(crate) operations: u64,
    /// Empty unless the file has a job or ids.
    pub(crate) identity: Identity,
    /// In milliseconds since 1970.
    pub(crate) started: u64,
    /// A first AUTH and a last `quit`, which are meant for redis-cli.
    pub(crate) ignored: Vec<u64>,
    /// Under cursors: the first lines of the units that no script can run.
    pub unscriptable: LineMask,
    /// Whether a table has rows that the server would refuse, and the id and key of the first.
    pub(crate) has_refused_rows: bool,
    pub(crate) first_refused: Option<(String, Vec<u8>)>,
    /// The earliest time at which a receipt that the run has written or seen may expire.
    pub(crate) remembered_until: Cell<Option<SystemTime>>,
    /// Every id of the file has a receipt, which this run has given a full lifetime.
    pub(crate) has_renewed: Cell<bool>,
}

/// What the check has seen in the file.
#[derive(Default)]
pub struct Contents {
    /// Whether any line has an id.
    pub has_ids: bool,
    /// The lines that are left out because they, or their block or value, are bad.
    pub skipped: u64,
    /// The commands that set an expiry time which has passed, and the line of the first.
    pub expired: Option<(u64, u64)>,
    /// A table's values that are sent as empty, and its commands that an empty array leaves out.
    pub empty_values: u64,
    pub idle_commands: u64,
    /// What is odd about a table, and does not keep it from being sent.
    pub warnings: Vec<InputError>,
    /// Whether the file itself empties a database.
    pub(crate) has_flush: bool,
    /// Whether it does that, or swaps databases.
    pub(crate) removes_records: bool,
    /// The databases that are selected in the middle of a block, each with a line that does it.
    pub(crate) inner_databases: BTreeMap<i64, u64>,
}

/// What [`Run::connect`] found: whether the server is a Cluster, or why it cannot be reached.
pub(crate) type Reached = Result<bool, Error>;

/// What one reading of the file has found.
#[derive(Default)]
struct Reading {
    contents: Contents,
    lines: u64,
    operations: u64,
    format: Option<Format>,
    digester: Digester,
    /// Units that the library refuses.
    refused: BadLines,
    unscriptable: LineMask,
    /// A `quit` or `exit` that no command has followed yet.
    quit: Option<u64>,
    table: Findings,
}

/// The result of a check, while another is tried.
pub(crate) struct Checked {
    pub(crate) bad_lines: BadLines,
    contents: Contents,
    lines: u64,
    operations: u64,
    identity: Identity,
    unscriptable: LineMask,
}

impl Run {
    /// Reads the whole file, and finds its bad lines. It asks the server only whether it denies scripts
    /// to a job that may do without, and whether an earlier release began a table that has bad lines. It
    /// can do without the answers unless the run `will_send`.
    pub async fn check(
        source: Source,
        client: Client,
        mut options: Options,
        will_send: bool,
    ) -> Result<Self, Error> {
        if options.job.is_some() {
            options.once = super::job::applies_once(&client, &options).await;
        }
        let mut run = Self {
            bad_lines: BadLines::default(),
            source,
            client,
            options,
            contents: Contents::default(),
            lines: 0,
            operations: 0,
            identity: Identity::default(),
            started: super::record::now(),
            ignored: Vec::new(),
            unscriptable: LineMask::default(),
            has_refused_rows: false,
            first_refused: None,
            remembered_until: Cell::default(),
            has_renewed: Cell::default(),
        };
        if run.options.table.is_none() {
            run.source.check_kind()?;
            run.source.check_line_lengths()?;
            run.ignored.extend(run.source.login().map(|login| login.line));
        }
        let checked = run.find_bad_lines();
        run.follow_earlier_rules(checked, will_send).await?;
        Ok(run)
    }

    pub(crate) fn find_bad_lines(&mut self) -> Result<(), Error> {
        self.bad_lines = BadLines::new(self.options.lines.clone());
        // A clean file is read once. Any other is read until nothing more is left out.
        let mut is_sifted = false;
        let reading = loop {
            match self.read()? {
                Ok(mut reading) => {
                    if !self.leave_out(&mut reading)? {
                        break reading;
                    }
                }
                Err(error) if is_sifted || error.reach == Reach::File => {
                    return Err(self.source.explain(&error));
                }
                Err(_) => is_sifted = self.sift().map(|()| true)?,
            }
        };
        if reading.lines == 0 && self.options.lines.is_some() && self.bad_lines.count == 0 {
            return Err(Error::refused(
                "--lines names no command; for a MULTI block, name the line of its MULTI",
            ));
        }
        (self.lines, self.operations) = (reading.lines, reading.operations);
        (self.contents, self.unscriptable) = (reading.contents, reading.unscriptable);
        self.source.format = reading.format;
        self.identity = reading.digester.finish();
        self.identity.databases.extend(self.contents.inner_databases.keys());
        Ok(())
    }

    pub(crate) fn take_findings(&mut self) -> Checked {
        Checked {
            bad_lines: std::mem::take(&mut self.bad_lines),
            contents: std::mem::take(&mut self.contents),
            lines: self.lines,
            operations: self.operations,
            identity: std::mem::take(&mut self.identity),
            unscriptable: std::mem::take(&mut self.unscriptable),
        }
    }

    pub(crate) fn restore_findings(&mut self, checked: Checked) {
        self.bad_lines = checked.bad_lines;
        self.contents = checked.contents;
        self.lines = checked.lines;
        self.operations = checked.operations;
        self.identity = checked.identity;
        self.unscriptable = checked.unscriptable;
    }

    /// Reads the file from the top. Only the newest chunker may be used.
    pub(crate) fn chunker(&self) -> Result<Chunker<'_, impl BufRead>, Error> {
        Ok(Chunker::new(self.input()?, self))
    }

    pub(crate) fn input(&self) -> Result<Input<'_, impl BufRead>, Error> {
        let (bytes, format) = (self.source.rewound()?, self.source.format);
        let Some(table) = &self.options.table else {
            return Ok(Input::Commands(super::input::Reader::new(bytes, format)));
        };
        let reader = TableReader::new(table, bytes, format);
        Ok(Input::Table(Box::new(reader.map_err(|error| self.source.explain(&error))?)))
    }

    /// The first `count` commands, each with its line and as it would be sent.
    pub fn first_commands(&self, count: usize) -> Result<Chunk, Error> {
        Ok(self
            .chunker()?
            .next(count)
            .map_err(|error| self.source.explain(&error))?
            .unwrap_or_default())
    }

    /// The inner error is the first bad line that is not yet left out.
    fn read(&self) -> Result<Result<Reading, InputError>, Error> {
        let (mut chunker, mut reading) = (self.chunker()?, Reading::default());
        if let Input::Table(reader) = &mut chunker.input {
            reader.begin_check(BadLines::new(self.options.lines.clone()));
        }
        let now = jiff::Timestamp::now().as_millisecond().cast_unsigned();
        loop {
            let chunk = match chunker.next(READ_LINES) {
                Ok(Some(chunk)) => chunk,
                Ok(None) => break,
                Err(error) => return Ok(Err(error)),
            };
            if self.options.table.is_none() {
                self.note_commands(&chunk, now, &mut reading);
            }
            self.check_chunk(&chunk, &mut reading).map_err(|error| self.source.explain(&error))?;
            if self.options.once || self.options.job.is_some() {
                // A last `quit` is not sent.
                let len = chunk.lines.len() - usize::from(reading.quit.is_some());
                reading.digester.add(&chunk, len, self.options.database);
            }
            reading.lines += chunk.lines.len() as u64;
            reading.operations += chunk.batch.len() as u64;
            reading.contents.has_ids |= chunk.lines.iter().any(|line| line.op.is_some());
        }
        reading.contents.skipped = chunker.skipped;
        match chunker.input {
            Input::Commands(reader) => reading.format = reader.format,
            Input::Table(reader) => {
                reading.format = Some(reader.format());
                reading.table = reader.end_check();
                reading.contents.warnings = std::mem::take(&mut reading.table.warnings);
                reading.contents.empty_values = reading.table.empty_values;
                reading.contents.idle_commands = reading.table.idle_commands;
            }
        }
        Ok(Ok(reading))
    }

    fn note_commands(&self, chunk: &Chunk, now: u64, reading: &mut Reading) {
        let contents = &mut reading.contents;
        for line in &chunk.lines {
            if let Some(quit) = reading.quit.take() {
                reading
                    .refused
                    .add(quit, "redis-cli would stop here; remove this line, or those after it");
            }
            let Some(mut arguments) = chunk.batch.arguments(line.index) else { continue };
            if line.role == Role::InnerSelect {
                let database =
                    arguments.nth(1).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
                contents.inner_databases.extend(database.map(|database| (database, line.number)));
            } else if line.role != Role::Command {
            } else if arguments.len() <= 2 {
                let (is_bare, name) = (arguments.len() == 1, arguments.next().unwrap_or_default());
                let is = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
                contents.has_flush |= is("FLUSHDB") || is("FLUSHALL");
                contents.removes_records |= contents.has_flush;
                let quits = is_bare
                    && (is("QUIT")
                        || (is("EXIT") && !super::job::took_exit_for_a_command(&self.options)));
                reading.quit = quits.then_some(line.number);
            } else if arguments.len() == 3
                && arguments.clone().next().is_some_and(|name| name.eq_ignore_ascii_case(b"SWAPDB"))
            {
                contents.removes_records = true;
            } else if expiry::expires_at(arguments).is_some_and(|time| time < now) {
                contents.expired.get_or_insert((0, line.number)).0 += 1;
            }
        }
    }

    fn check_chunk(&self, chunk: &Chunk, reading: &mut Reading) -> Result<(), InputError> {
        // A script call holds a copy of its commands.
        if (self.options.once || self.options.is_audited)
            && chunk.is_large()
            && !has_room(chunk.batch.encoded_len())
        {
            let line = chunk.lines.last().map_or(0, |line| line.number);
            return Err(InputError::new(line, out_of_memory(chunk.batch.encoded_len())));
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
            let mut fault = id_fault(chunk, &lines).map(|message| {
                let command =
                    chunk.lines[lines.clone()].iter().find(|line| line.role == Role::Command);
                (command.map_or(first, |line| line.number), message.to_owned())
            });
            if fault.is_some()
                && !reading.contents.has_ids
                && chunk.lines.iter().all(|line| line.op.is_none())
            {
                return Err(InputError::new(first, NEEDS_OP));
            } else if fault.is_none() && checked.is_err() {
                let (unit, _) = chunk.pick([(lines.clone(), Pick::AsItIs)])?;
                fault = unit.batch.check().err().map(|error| {
                    (
                        unit.line_at_fault(&error).unwrap_or(first),
                        format!("{error}; remove or change the line"),
                    )
                });
                if fault.is_none() && uses_cursors && unit.batch.check_scriptable().is_err() {
                    reading.unscriptable.insert(first);
                }
            }
            if let Some((line, message)) = fault {
                reading.refused.add(line, message);
            }
        }
        Ok(())
    }

    /// Leaves out what a reading has found. True if that changes what the next one would find.
    fn leave_out(&mut self, reading: &mut Reading) -> Result<bool, Error> {
        let before = self.bad_lines.count;
        if reading.refused.count > 0 {
            self.bad_lines.take_over(std::mem::take(&mut reading.refused));
            self.sift_blocks()?;
        } else {
            self.leave_out_rows(reading)?;
        }
        let has_changed = self.bad_lines.count > before;
        if let Some(quit) = reading.quit.filter(|_| !has_changed) {
            self.ignored.push(quit);
            (reading.lines, reading.operations) = (reading.lines - 1, reading.operations - 1);
        }
        Ok(has_changed)
    }

    fn leave_out_rows(&mut self, reading: &mut Reading) -> Result<(), Error> {
        let Findings { ids, refused, first_refused, .. } = std::mem::take(&mut reading.table);
        self.has_refused_rows |= refused.count > 0;
        self.first_refused = self.first_refused.take().or(first_refused);
        self.bad_lines.take_over(refused);
        let Some(ids) = ids else { return Ok(()) };
        let repeats =
            ids.find(self.options.uses_receipts(), &mut self.bad_lines).map_err(|error| {
                Error::refused(format_args!(
                    "cannot use a temporary file to compare the ids: {error}"
                ))
            })?;
        reading.contents.warnings.extend(repeats);
        Ok(())
    }

    fn sift(&mut self) -> Result<(), Error> {
        let mut bad = std::mem::take(&mut self.bad_lines);
        let sifted = match self.input()? {
            Input::Commands(reader) => sift::malformed(reader, &mut bad),
            Input::Table(reader) => sift::rows(*reader, &mut bad),
        };
        self.bad_lines = bad;
        sifted.map_err(|error| self.source.explain(&error))?;
        self.sift_blocks()
    }

    fn sift_blocks(&mut self) -> Result<(), Error> {
        if self.options.table.is_some() {
            return Ok(());
        }
        let sifted = sift::blocks(self.source.reader()?, &mut self.bad_lines);
        sifted.map_err(|error| self.source.explain(&error))
    }
}

/// Why a unit cannot go under a receipt of its own.
fn id_fault(chunk: &Chunk, lines: &Range<usize>) -> Option<&'static str> {
    if !chunk.uses_receipts {
        return None;
    }
    let Some(id) = chunk.id(lines) else { return Some(NEEDS_OP) };
    let commands = chunk.lines[lines.clone()].iter().filter(|line| line.role == Role::Command);
    let has_other = commands.filter_map(|line| line.op.as_deref()).any(|other| other != id);
    has_other
        .then_some("a MULTI block applies once as a whole, so give all its commands the same op")
}
