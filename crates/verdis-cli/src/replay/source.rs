//! The streams or the file that a replay reads.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use verdis::Client;
use verdis::replay::{Replay, Window};
use verdis_jobs::Error;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Streams {
    /// The lines of one stream do not name it. With none, a file is read whatever its streams.
    Keys(Vec<Vec<u8>>),
    Matching(Vec<u8>),
}

impl Streams {
    pub(crate) fn replay(&self, client: &Client, window: Window) -> Replay {
        match self {
            Self::Keys(keys) if keys.len() == 1 => client.replay(&keys[0], window),
            Self::Keys(keys) => client.replay_streams(keys, window),
            Self::Matching(pattern) => client.replay_matching(pattern, window),
        }
    }

    pub(super) fn lists(&self, key: &[u8]) -> bool {
        matches!(self, Self::Keys(keys) if keys.iter().any(|listed| listed == key))
    }
}

/// A file of entries that can be read twice.
pub(super) struct Rereadable {
    pub(super) path: PathBuf,
    _copy: Option<TempDir>,
}

impl Rereadable {
    /// A pipe, or `-` for stdin, is copied to a temporary file first.
    pub(super) async fn open(path: PathBuf) -> Result<Self, Error> {
        let is_pipe = path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        if !is_pipe && path != Path::new("-") {
            return Ok(Self { path, _copy: None });
        }
        let name = path.display().to_string();
        let copy = move || {
            let folder = TempDir::new()?;
            let copy = folder.path().join("stdin");
            let mut file = std::fs::File::create(&copy)?;
            match is_pipe {
                true => io::copy(&mut std::fs::File::open(path)?, &mut file)?,
                false => io::copy(&mut io::stdin(), &mut file)?,
            };
            Ok(Self { path: copy, _copy: Some(folder) })
        };
        let copied =
            tokio::task::spawn_blocking(copy).await.unwrap_or_else(|error| Err(error.into()));
        copied
            .map_err(|error: io::Error| Error::refused(format_args!("cannot read {name}: {error}")))
    }
}
