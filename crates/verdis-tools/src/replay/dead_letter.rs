//! A file as the dead letter.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::Value;
use verdis::replay::{Entry, SinkError};

use crate::Error;

/// Appends each entry's line with an `error` added, and syncs it before the checkpoint can pass it.
pub(super) fn open(
    path: &Path,
) -> Result<impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + use<>, Error> {
    let file = File::options().append(true).create(true).open(path);
    let mut file = file.map_err(|error| {
        Error::refused(format_args!("cannot write {}: {error}", path.display()))
    })?;
    let can_sync = file.metadata().is_ok_and(|metadata| metadata.is_file());
    Ok(move |entry: &Entry, error: &SinkError| {
        let mut line = entry.to_json();
        line.pop();
        file.write_all(
            format!("{line},\"error\":{}}}\n", Value::from(error.to_string())).as_bytes(),
        )?;
        Ok(if can_sync { file.sync_data() } else { Ok(()) }?)
    })
}
