//! A shell command as a sink. Nothing of an entry is ever part of the command line.

use std::process::Stdio;
use std::time::Duration;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use verdis::internal::{Stop, unclear};
use verdis::replay::{Entry, SinkError};
use verdis::{Cause, Error};

/// The exit codes of `sysexits.h` by which a command says whose fault a failure is.
const EX_DATAERR: i32 = 65;
const EX_UNAVAILABLE: i32 = 69;
const EX_TEMPFAIL: i32 = 75;

/// So many failures of unclear cause are an outage.
const FAILURES_IN_A_ROW: usize = 100;
const TIMEOUTS_IN_A_ROW: usize = 5;

#[derive(Clone)]
pub(super) struct Exec {
    pub(super) command: String,
    pub(super) timeout: Duration,
    pub(super) stop: Stop,
}

impl Exec {
    pub(super) async fn handle(self, entry: Entry) -> Result<(), SinkError> {
        let mut child = Command::new("sh")
            .args(["-c", &self.command])
            .env("VERDIS_ID", entry.id().to_string())
            .env("VERDIS_DELIVERIES", entry.deliveries().to_string())
            .env("VERDIS_KEY", entry.idempotency_key())
            .env("VERDIS_STREAM", String::from_utf8_lossy(entry.stream()).replace('\0', "\u{fffd}"))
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
        let Ok(status) = tokio::time::timeout(self.timeout, run).await else {
            child.id().into_iter().for_each(kill_tree);
            let timeout = self.timeout;
            let error = SinkError::new(format_args!("the command ran longer than {timeout:?}"));
            return Err(unclear(error, TIMEOUTS_IN_A_ROW));
        };
        let status = status?;
        let error = SinkError::new(format_args!("the command ended with {status}"));
        match status.code() {
            Some(0) => Ok(()),
            Some(EX_DATAERR) => Err(error),
            Some(EX_UNAVAILABLE | EX_TEMPFAIL) => Err(error.outage()),
            // The shell could not start or find the program.
            Some(126 | 127) => Err(error.fatal()),
            // Ctrl-C reaches the command too, and can end it before this process has heard.
            None | Some(130 | 143) if self.is_stopping().await => {
                Err(SinkError::from(Error::from(Cause::Cancelled)).fatal())
            }
            _ => Err(unclear(error, FAILURES_IN_A_ROW)),
        }
    }

    async fn is_stopping(&self) -> bool {
        tokio::time::timeout(Duration::from_millis(100), self.stop.requested()).await.is_ok()
    }
}

/// Kills a process and all that it started.
///
/// A process group would be simpler, but it would cut the command off from Ctrl-C and from prompts on
/// the terminal.
fn kill_tree(root: u32) {
    let Ok(mut system) = System::new() else { return };
    let parents_only = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, parents_only);
    let mut doomed = Vec::from_iter(system.process(Pid::from_u32(root)));
    // Parents first, so that none goes on to its next step when its child dies.
    while let Some(process) = doomed.pop() {
        process.kill();
        let all = system.processes().values();
        doomed.extend(all.filter(|other| other.parent() == Some(process.pid())));
    }
}
