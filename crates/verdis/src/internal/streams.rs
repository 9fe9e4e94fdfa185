//! What the command line, the jobs and Python need of streams beyond the public API.

pub use crate::streams::consume::summary::consumer_failure;
pub use crate::streams::entry::path::follow as json_path;
pub use crate::streams::entry::{reworded, unclear};
pub use crate::streams::replay::backlog::job_backlog;
pub use crate::streams::replay::builder::{except_stream, reading_file};
pub use crate::streams::replay::summary::ReplayDetails;
pub use crate::streams::sink::commands::answers::is_beyond_repair;
pub use crate::streams::sink::json_lines::Stdout;
#[cfg(feature = "postgres")]
pub use crate::streams::sink::postgres::with_postgres_environment;
pub use crate::streams::sink::tables as sql;
pub use crate::streams::sink::tally::{Place, SourceServer, Spans, Tallies, Tally};
pub use crate::template::parts::{Argument, OWN_STREAM, Template, TemplateParts};
