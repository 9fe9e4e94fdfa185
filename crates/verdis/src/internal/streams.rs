//! What the command line, the jobs and Python need of streams beyond the public API.

use std::fmt::Display;
use std::path::PathBuf;

use crate::consume;
#[cfg(feature = "postgres")]
use crate::replay::sink::Postgres;
use crate::replay::{Checkpoint, Replay, SinkError, Summary};
pub use crate::streams::entry::path::follow as json_path;
pub use crate::streams::replay::summary::ReplayDetails;
pub use crate::streams::sink::commands::losses::is_slot_behind;
pub use crate::streams::sink::json_lines::Stdout;
pub use crate::streams::sink::tables as sql;
pub use crate::streams::sink::tally::{Place, SourceServer, Spans, Tallies, Tally};
pub use crate::template::parts::{Argument, OWN_STREAM, Template, TemplateParts};
use crate::verdict::Error;

/// Has `replay` read a file, and take from it only the lines of its own streams.
pub fn reading_file(replay: Replay, path: impl Into<PathBuf>) -> Replay {
    replay.file(path)
}

/// Leaves `key` out of the streams that match the replay's pattern.
pub fn except_stream(replay: Replay, key: impl AsRef<[u8]>) -> Replay {
    replay.except(key)
}

/// The [lag](Summary::lag) of the job at `checkpoint`, were it to catch up now. It only reads.
///
/// # Errors
/// If the server cannot be asked.
pub async fn job_backlog(replay: Replay, checkpoint: Checkpoint) -> Result<Summary, Error> {
    replay.backlog(checkpoint).await
}

/// Why the last entry that was left pending failed, or in a dry run, why the first would.
#[must_use]
pub fn consumer_failure(summary: &consume::Summary) -> Option<&Error> {
    summary.failure()
}

/// The same failure in other words.
pub fn reworded(error: &SinkError, message: impl Display) -> SinkError {
    error.reworded(message)
}

/// Says that either the entry or the sink may be at fault, and that `limit` such failures in a row are
/// an outage.
#[must_use]
pub fn unclear(error: SinkError, limit: usize) -> SinkError {
    error.unclear(limit)
}

/// Takes what the sink's URL leaves out from `PGHOST` and the like.
///
/// # Errors
/// If one of them has a value that cannot be used.
#[cfg(feature = "postgres")]
pub fn with_postgres_environment(sink: Postgres) -> Result<Postgres, Error> {
    sink.defaults_from_environment()
}
