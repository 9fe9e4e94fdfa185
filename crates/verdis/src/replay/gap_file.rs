//! The gaps that an archive's job has passed. They stand in `FILE.gaps`, since the archive itself
//! holds entries only.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::gap::GapSpan;

#[derive(Serialize, Deserialize)]
struct GapFile {
    v: u32,
    gaps: Vec<GapSpan>,
}

pub(super) fn path_for(archive: &Path) -> PathBuf {
    archive.with_added_extension("gaps")
}

pub(super) fn read(archive: &Path) -> io::Result<Vec<GapSpan>> {
    match fs::read(path_for(archive)).map(|bytes| serde_json::from_slice(&bytes)) {
        Ok(Ok(GapFile { v: 1, gaps })) => Ok(gaps),
        Ok(_) => Err(io::Error::other("it is damaged, or from a newer Verdis")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Without gaps there is no file.
pub(super) fn write(archive: &Path, gaps: &[GapSpan]) -> io::Result<()> {
    let path = path_for(archive);
    if gaps.is_empty() {
        return if path.exists() { fs::remove_file(path) } else { Ok(()) };
    }
    let draft = path.with_added_extension("new");
    let text = serde_json::to_string(&GapFile { v: 1, gaps: gaps.to_vec() })?;
    let mut file = File::create(&draft)?;
    writeln!(file, "{text}")
        .and_then(|()| file.sync_all())
        .inspect_err(|_| _ = fs::remove_file(&draft))?;
    fs::rename(draft, path)
}
