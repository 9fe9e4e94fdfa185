//! The gaps that an archive's job has passed. They stand in `FILE.gaps`, since the archive itself
//! holds entries only.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::streams::entry::GapSpan;

#[derive(Serialize, Deserialize)]
struct GapFile {
    v: u32,
    gaps: Vec<PassedGap>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PassedGap {
    /// `None` in a replay of one stream.
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        with = "crate::streams::entry::naming::key_text"
    )]
    pub(crate) stream: Option<Vec<u8>>,
    #[serde(flatten)]
    pub(crate) span: GapSpan,
}

pub(crate) fn path_for(archive: &Path) -> PathBuf {
    archive.with_added_extension("gaps")
}

/// The gaps in the stream at `key`.
pub(crate) fn read(archive: &Path, key: &[u8]) -> io::Result<Vec<GapSpan>> {
    match fs::read(path_for(archive)).map(|bytes| serde_json::from_slice(&bytes)) {
        Ok(Ok(GapFile { v: 1 | 2, gaps })) => {
            let is_own = |gap: &&PassedGap| gap.stream.as_ref().is_none_or(|stream| stream == key);
            Ok(gaps.iter().filter(is_own).map(|gap| gap.span).collect())
        }
        Ok(_) => Err(io::Error::other("it is damaged, or from a newer Verdis")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Without gaps there is no file.
pub(crate) fn write(archive: &Path, gaps: &[PassedGap]) -> io::Result<()> {
    let path = path_for(archive);
    if gaps.is_empty() {
        return if path.exists() { fs::remove_file(path) } else { Ok(()) };
    }
    let draft = path.with_added_extension("new");
    let v = if gaps.iter().any(|gap| gap.stream.is_some()) { 2 } else { 1 };
    let text = serde_json::to_string(&GapFile { v, gaps: gaps.to_vec() })?;
    let mut file = File::create(&draft)?;
    writeln!(file, "{text}")
        .and_then(|()| file.sync_all())
        .inspect_err(|_| _ = fs::remove_file(&draft))?;
    fs::rename(draft, path)
}
