//! A file that has been checked, and what the check has found.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use verdis::Client;

use super::identity::Identity;
use super::options::Options;
use crate::Result;
use crate::input::{BadLines, LineMask, Source};
use crate::table::Findings;

/// A file that has been checked, with the client and options for sending it.
pub struct Run {
    pub source: Source,
    pub client: Client,
    pub options: Options,
    pub file: CheckedFile,
    /// In milliseconds since 1970.
    pub(crate) started: u64,
    /// A first AUTH and a last `quit`, which are meant for redis-cli.
    pub(crate) ignored: Vec<u64>,
    /// Release 0.1 began the job, and sent `exit` like any other line.
    pub(crate) sends_exit: bool,
    /// The earliest time at which a receipt that the run has written or seen may expire.
    pub(crate) remembered_until: Cell<Option<SystemTime>>,
    /// Every id of the file has a receipt, which this run has given a full lifetime.
    pub(crate) has_renewed: Cell<bool>,
    /// The digests of the ids whose rows have failed without effect.
    pub(crate) failed_ids: RefCell<BTreeSet<u64>>,
}

/// What the check has found in the file.
#[derive(Default)]
pub struct CheckedFile {
    /// Unless they are to be skipped, a file that has any must not be sent.
    pub bad_lines: BadLines,
    /// The number of commands that are to be sent.
    pub lines: u64,
    /// The commands that the server is sent for them, which leaves out MULTI, EXEC and SELECT.
    pub(crate) operations: u64,
    /// Empty unless the file has a job or ids.
    pub(crate) identity: Identity,
    /// Under cursors: the first lines of the units that no script can run.
    pub unscriptable: LineMask,
    /// Whether any line has an id.
    pub has_ids: bool,
    /// The lines that are left out because they, or their block or value, are bad.
    pub skipped: u64,
    /// The commands that set an expiry time which has passed, and the line of the first.
    pub expired: Option<(u64, u64)>,
    pub table: Findings,
    /// Whether a table has rows that the server would refuse.
    pub(crate) has_refused_rows: bool,
    /// Whether the file itself empties a database.
    pub(crate) has_flush: bool,
    /// Whether it does that, or swaps databases.
    pub(crate) removes_records: bool,
    /// The databases that are selected in the middle of a block, each with a line that does it.
    pub(crate) inner_databases: BTreeMap<i64, u64>,
}

/// What [`Run::connect`] found: whether the server is a Cluster, or why it cannot be reached.
pub(crate) type Reached = Result<bool>;
