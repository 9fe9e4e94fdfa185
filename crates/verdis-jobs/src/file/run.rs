//! A file that has been checked, and what the check has found.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::SystemTime;

use verdis::Client;

use super::identity::Identity;
use super::options::Options;
use crate::Result;
use crate::input::{BadLines, InputError, LineMask, Source};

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
    /// Release 0.1 began the job, and sent `exit` like any other line.
    pub(crate) sends_exit: bool,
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
pub(crate) type Reached = Result<bool>;
