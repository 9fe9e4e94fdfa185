//! A file as a run sees it: its options, its chunks, and the check of all its lines. It needs no server.

mod check;
mod chunk;
mod chunker;
mod expiry;
mod find_bad;
mod identity;
mod options;
mod run;

pub use chunk::{Chunk, Line, Role};
pub(crate) use chunk::{Identified, Pick};
pub(crate) use chunker::MAX_CHUNK_BYTES;
pub(crate) use identity::{Digester, MAX_IDS_PER_FILE, id_digest};
pub use options::{DEFAULT_WINDOW, JobOptions, Options, Unknown};
pub use run::Run;
pub(crate) use run::{CheckedFile, Reached};
