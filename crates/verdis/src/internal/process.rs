//! What all of a Python process's connections share.

use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;

use super::commands;
use crate::ClientBuilder;
use crate::connection::lock;
use crate::process::PerProcess;
use crate::receipt::Scripts;
use crate::resp::Arguments;
use crate::session::{Abandoned, Rules};
use crate::stats::Counters;
use crate::verdict::Error;

/// A SHA-1 names the same script everywhere, so all clients of a process can share what they have seen.
static SCRIPTS: LazyLock<Arc<Mutex<Scripts>>> = LazyLock::new(Arc::default);

/// The pipelines that this process's callers have given up on. A forked child starts with none, or
/// parent and child could both take one write for their own.
#[must_use]
pub fn abandoned() -> &'static Arc<Abandoned> {
    static ABANDONED: LazyLock<PerProcess<Arc<Abandoned>>> =
        LazyLock::new(|| PerProcess::new(Arc::default()));
    ABANDONED.get(&Arc::default)
}

/// This process's counters. A forked child starts at zero.
#[must_use]
pub fn counters() -> &'static Arc<Counters> {
    static COUNTERS: LazyLock<PerProcess<Arc<Counters>>> =
        LazyLock::new(|| PerProcess::new(Counters::with_backlog().into()));
    COUNTERS.get(&|| Counters::with_backlog().into())
}

/// Makes the client add to [`counters`], in place of having its own.
pub fn count_for_process(mut builder: ClientBuilder) -> ClientBuilder {
    builder.counts_for_process = true;
    builder
}

/// Default rules that know every script given to [`learn_script`] or seen under other such rules.
#[must_use]
pub fn rules() -> Rules {
    Rules { scripts: SCRIPTS.clone(), ..Rules::default() }
}

/// Makes a script's source known to all [`rules`].
pub fn learn_script(source: &[u8]) {
    lock(&SCRIPTS).learn(source);
}

/// The same commands, with the source in place of the SHA-1 of each script that [`rules`] know.
///
/// # Errors
/// As [`commands`].
pub fn with_sources(packed: Bytes) -> Result<Bytes, Error> {
    let mut resolved = Vec::with_capacity(packed.len());
    for command in commands(packed)? {
        let eval = lock(&SCRIPTS).resolve(Arguments::new(&command));
        resolved.extend_from_slice(eval.as_deref().unwrap_or(&command));
    }
    Ok(resolved.into())
}
