//! Keeps an output flag from destroying an input, a database or the state file.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use same_file::Handle;

use crate::exit::Failure;

const SQLITE_HEADER: &[u8] = b"SQLite format 3\0";
/// Where SQLite's header has the `application_id`, and that of a state file.
const STATE_ID: (std::ops::Range<usize>, &[u8]) = (68..72, b"VRDS");
/// What SQLite and archives add to a file's name, for the files that belong to it.
const COMPANIONS: [&str; 4] = ["-wal", "-shm", "-journal", ".gaps"];

/// Refuses to let one file serve two purposes, which would destroy it.
pub(crate) fn check_distinct(files: &[(&str, Option<&Path>)]) -> Result<(), Failure> {
    let is_stored = |path: &Path| {
        path != Path::new("-")
            && path.metadata().map_or(true, |found| found.is_file() || found.is_dir())
    };
    let named: Vec<_> = files
        .iter()
        .filter_map(|(name, path)| Some((name, path.filter(|path| is_stored(path))?)))
        .collect();
    for (index, (name, path)) in named.iter().enumerate() {
        for (other, earlier) in &named[..index] {
            let relation = if is_same(path, earlier) {
                "are the same file"
            } else if belongs_to(path, earlier) || belongs_to(earlier, path) {
                "share a file"
            } else {
                continue;
            };
            return Err(Failure::usage(format_args!(
                "{other} and {name} {relation}, {}; give them different names",
                path.display()
            )));
        }
    }
    Ok(())
}

/// Refuses an output that is the program to run, or one of its arguments.
pub(crate) fn check_program(output: Option<&Path>, program: &[OsString]) -> Result<(), Failure> {
    let mut inputs = program.iter().map(Path::new).filter(|path| path.is_file());
    inputs.try_for_each(|input| {
        check_distinct(&[("the program's file", Some(input)), ("--summary", output)])
    })
}

/// Refuses what not even `--overwrite` may replace.
pub(crate) fn check_replaceable(path: &Path) -> Result<(), Failure> {
    if path == Path::new("-") {
        return Ok(());
    }
    let head = head_of(path);
    let state_files = [
        std::env::var_os("VERDIS_STATE").map(PathBuf::from),
        verdis_jobs::state::default_path().ok(),
    ];
    let is_state = (head.starts_with(SQLITE_HEADER) && head.get(STATE_ID.0) == Some(STATE_ID.1))
        || state_files
            .iter()
            .flatten()
            .any(|state| is_same(path, state) || belongs_to(path, state));
    let is_stdin = || {
        Handle::stdin().is_ok_and(|stdin| Handle::from_path(path).is_ok_and(|file| file == stdin))
    };
    if is_state {
        Err(refusal(path, "is a state file"))
    } else if !head.is_empty() && is_stdin() {
        Err(refusal(path, "is also read, as stdin"))
    } else if head.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"-----BEGIN ")) {
        Err(refusal(path, "holds a certificate or key"))
    } else {
        Ok(())
    }
}

/// For reports, summaries and dead letters, which have no `--overwrite`.
pub(crate) fn check_output(path: &Path) -> Result<(), Failure> {
    check_replaceable(path)?;
    if path != Path::new("-") && head_of(path).starts_with(SQLITE_HEADER) {
        return Err(refusal(path, "is a database"));
    }
    Ok(())
}

fn refusal(path: &Path, why: &str) -> Failure {
    Failure::usage(format_args!("{} {why}; name another file for the output", path.display()))
}

/// Empty unless it is a regular file, since reading a pipe would wait, or take its data.
fn head_of(path: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    if path.is_file()
        && let Ok(file) = File::open(path)
    {
        _ = file.take(8192).read_to_end(&mut head);
    }
    head
}

fn is_same(one: &Path, other: &Path) -> bool {
    // Comparing opens the files, which would wait on a pipe.
    if one.is_file()
        && other.is_file()
        && let Ok(is_same) = same_file::is_same_file(one, other)
    {
        return is_same;
    }
    resolved(one) == resolved(other)
}

/// Whether `path` is a companion of the file `owner`, or a file in the folder `owner`.
fn belongs_to(path: &Path, owner: &Path) -> bool {
    let (path, owner) = (resolved(path), resolved(owner));
    let rest =
        path.as_os_str().as_encoded_bytes().strip_prefix(owner.as_os_str().as_encoded_bytes());
    COMPANIONS.iter().any(|ending| rest == Some(ending.as_bytes()))
        || (path.is_file() && path.parent() == Some(&owner))
}

/// The path without links and `..`, also if its file does not exist yet.
fn resolved(path: &Path) -> PathBuf {
    let full = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let in_its_folder = || Some(full.parent()?.canonicalize().ok()?.join(full.file_name()?));
    full.canonicalize().ok().or_else(in_its_folder).unwrap_or(full)
}
