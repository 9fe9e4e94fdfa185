//! `--exec COMMAND`. Nothing of an entry is ever part of the command line.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use verdis::replay::{Entry, SinkError};
use verdis::{Cause, Error};

use crate::stop::Stop;

pub(super) struct Exec {
    pub(super) command: String,
    pub(super) timeout: Duration,
    pub(super) stop: Stop,
}

impl Exec {
    pub(super) async fn handle(&self, entry: Entry) -> Result<(), SinkError> {
        let mut child = Command::new("sh")
            .args(["-c", &self.command])
            .env("VERDIS_ID", entry.id().to_string())
            .env("VERDIS_KEY", entry.idempotency_key())
            .stdin(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| SinkError::new(format_args!("cannot run sh: {error}")).fatal())?;
        let run = async {
            if let Some(mut stdin) = child.stdin.take() {
                // A command need not read its input.
                _ = stdin.write_all((entry.to_json() + "\n").as_bytes()).await;
            }
            child.wait().await
        };
        let late = |_| {
            SinkError::new(format_args!(
                "the command ran longer than {:?}; programs that it started may still be running",
                self.timeout
            ))
        };
        let status = tokio::time::timeout(self.timeout, run).await.map_err(late)??;
        let error = SinkError::new(format_args!("the command ended with {status}"));
        match status.code() {
            Some(0) => Ok(()),
            // The shell could not find or start the program.
            Some(126 | 127) => Err(error.fatal()),
            // Ctrl-C reaches the command too, and can end it before this process has heard.
            None | Some(130 | 143) if self.is_stopping().await => {
                Err(SinkError::from(Error::from(Cause::Cancelled)).fatal())
            }
            _ => Err(error),
        }
    }

    async fn is_stopping(&self) -> bool {
        tokio::time::timeout(Duration::from_millis(100), self.stop.requested()).await.is_ok()
    }
}
