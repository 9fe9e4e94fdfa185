//! A server's append-only files: the folder with its manifest, and the snapshot that they can start with.

use std::io;
use std::path::{Path, PathBuf};

const MAGIC_BYTES: usize = 9;
const CHECKSUM_BYTES: usize = 8;
/// The marks in a snapshot before a pair of texts about the server, and before its end.
const ABOUT_SERVER: u8 = 0xfa;
const END: u8 = 0xff;

/// The files that a folder or a manifest stands for, in the order in which a server loads them. Any
/// other path gives `None`.
pub(super) fn files(path: &Path) -> io::Result<Option<Vec<PathBuf>>> {
    let is_named_manifest = |path: &Path| path.extension().is_some_and(|end| end == "manifest");
    let manifest = if path.is_dir() {
        let paths = path.read_dir()?.flatten().map(|entry| entry.path());
        let [one] =
            <[_; 1]>::try_from(Vec::from_iter(paths.filter(|path| is_named_manifest(path))))
                .map_err(|_| {
                    io::Error::other(
                        "it is a folder without exactly one .manifest; name a file in it",
                    )
                })?;
        one
    } else if is_named_manifest(path) {
        path.to_owned()
    } else {
        return Ok(None);
    };
    let text = std::fs::read_to_string(&manifest)?;
    let lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut entries = lines
        .map(entry)
        .collect::<Option<Vec<_>>>()
        .ok_or_else(|| io::Error::other("a line of the manifest names no file, or no type"))?;
    // The base comes first, then the increments. History is what a rewrite has replaced.
    entries.retain(|(_, kind)| kind != "h");
    entries.sort_by_key(|(_, kind)| kind != "b");
    Ok(Some(entries.into_iter().map(|(name, _)| manifest.with_file_name(name)).collect()))
}

/// The name and type in a line such as `file appendonly.aof.1.incr.aof seq 1 type i`.
fn entry(line: &str) -> Option<(String, String)> {
    let mut reader = super::Reader::new(line.as_bytes(), Some(super::Format::Text));
    let words: Vec<_> = reader.next().ok()??.arguments().map(String::from_utf8_lossy).collect();
    let value = |key| Some(words.chunks_exact(2).find(|pair| pair[0] == key)?[1].to_string());
    Some((value("file").filter(|name| !name.contains(['/', '\\']))?, value("type")?))
}

pub(super) fn is_manifest(line: &str) -> bool {
    line.starts_with("file ") && entry(line).is_some()
}

pub(super) fn is_snapshot(head: &[u8]) -> bool {
    let magic = head.get(..MAGIC_BYTES).unwrap_or_default();
    let version = magic.strip_prefix(b"REDIS").or(magic.strip_prefix(b"VALKEY"));
    version.is_some_and(|digits| digits.iter().all(u8::is_ascii_digit))
}

/// Where the commands start in a file that begins with `head`, or `None` if a snapshot with data is in
/// the way. A server that starts empty writes a snapshot of nothing, and only commands after that.
pub(super) fn start_of_commands(head: &[u8]) -> Option<usize> {
    if !is_snapshot(head) {
        return Some(0);
    }
    let mut at = MAGIC_BYTES;
    loop {
        at = match *head.get(at)? {
            ABOUT_SERVER => end_of_text(head, end_of_text(head, at + 1)?)?,
            END => return Some(at + 1 + CHECKSUM_BYTES).filter(|end| *end <= head.len()),
            _ => return None,
        };
    }
}

fn end_of_text(head: &[u8], at: usize) -> Option<usize> {
    Some(match *head.get(at)? {
        len @ ..0x40 => at + 1 + usize::from(len),
        high @ 0x40..0x80 => {
            at + 2 + usize::from(u16::from_be_bytes([high - 0x40, *head.get(at + 1)?]))
        }
        // A number of 1, 2 or 4 bytes.
        kind @ 0xc0..=0xc2 => at + 1 + (1 << (kind - 0xc0)),
        _ => return None,
    })
}
