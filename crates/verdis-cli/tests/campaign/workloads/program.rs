//! Runs the `verdis` program in a folder of its own, kills it, and harms the state that it keeps.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::caller::Caller;
use crate::fleet::FALLBACK_WARNING;
use crate::history::Incident;
use crate::promises::Teller;
use crate::totals::Table;

/// Once the faults are over, a job may need this many runs to finish.
const CALM_RUNS: u32 = 6;
const COMMON_FLAGS: &str = "--timeout 1s --retry-for 2s";

pub(super) struct Program {
    folder: TempDir,
    /// Those that stay the same from run to run.
    arguments: String,
    has_state: bool,
    kills_left: u32,
    calm_runs: u32,
    has_fallen_back: bool,
    /// Every command line, what it printed, and what was done to its state.
    pub(super) transcript: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Exit(i32),
    Killed,
    /// It hung, died or keeps failing, which is on record as an incident.
    GivenUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Harm {
    StateLost,
    WalLost,
    WalCutShort,
    WalBitFlipped,
}

impl Program {
    pub(super) fn new(arguments: String, kills: u32) -> Self {
        let arguments = format!("{arguments} --state state/state.db");
        Self { has_state: true, ..Self::without_state(arguments, kills) }
    }

    pub(super) fn without_state(arguments: String, kills: u32) -> Self {
        let folder = TempDir::new().unwrap();
        let transcript = format!("verdis {arguments}\n");
        Self {
            folder,
            arguments,
            has_state: false,
            kills_left: kills,
            calm_runs: 0,
            has_fallen_back: false,
            transcript,
        }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Must be called for each process that has run.
    pub(super) fn read_log(&mut self, name: &str) -> String {
        let said = fs::read_to_string(self.path(name)).unwrap();
        self.has_fallen_back |= said.contains(FALLBACK_WARNING);
        said
    }

    pub(super) fn teller(&self) -> Teller {
        Teller::Process { has_fallen_back: self.has_fallen_back }
    }
}

impl Caller {
    /// What it says goes to the file `log`.
    pub(super) fn start_program(&self, program: &Program, flags: &str, log: &str) -> Child {
        let servers = self.shared.addresses.flags();
        let has_count = program.arguments.contains("--wait-replicas");
        let wait = if has_count { "" } else { self.shared.addresses.wait_flag() };
        let line = format!("{} {flags} {wait} {COMMON_FLAGS} {servers}", program.arguments);
        Command::new(env!("CARGO_BIN_EXE_verdis"))
            .args(shlex::split(&line).unwrap())
            .current_dir(program.folder.path())
            .env_clear()
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(fs::File::create(program.path(log)).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    pub(super) async fn run_program(&mut self, program: &mut Program, flags: &str) -> End {
        program.calm_runs += u32::from(self.progress().is_over());
        if program.calm_runs > CALM_RUNS {
            return self.give_up(program);
        }
        let effects = self.progress().effects();
        let mut child = self.start_program(program, flags, "stderr");
        let kills = program.kills_left > 0 && !self.progress().is_over();
        let (delay, state) = (self.random.u64(5..200), program.path("state"));
        let time_to_kill = async {
            // On a loaded machine, most kills would otherwise come before the program has begun.
            while program.has_state && !state.exists() {
                sleep(Duration::from_millis(5)).await;
            }
            sleep(Duration::from_millis(delay)).await;
        };
        let status = tokio::select! {
            status = self.shared.unless_hung(child.wait()) => Some(status),
            () = time_to_kill, if kills => None,
        };
        _ = child.kill().await;
        let end = match status {
            None => {
                program.kills_left -= 1;
                self.totals.add(Table::Faults, "ProgramKilled", 1);
                End::Killed
            }
            Some(Some(status)) => status.unwrap().code().map_or(End::GivenUp, End::Exit),
            Some(None) => End::GivenUp,
        };
        let said = program.read_log("stderr");
        let is_advice = |line: &&str| line.ends_with(':') || line.starts_with("  verdis ");
        let said: Vec<_> = said.lines().filter(|line| !is_advice(line)).collect();
        let last_lines = said[said.len().saturating_sub(6)..].join("\n");
        program.transcript +=
            &format!("$ ... {flags} (at effect {effects})\n{last_lines}\n{end:?}\n");
        match end {
            End::GivenUp => return self.give_up(program),
            End::Exit(1..) => sleep(Duration::from_millis(100)).await,
            End::Exit(_) | End::Killed => {}
        }
        end
    }

    pub(super) fn give_up(&mut self, program: &Program) -> End {
        self.history.incidents.push(Incident::BadExit(program.transcript.clone()));
        End::GivenUp
    }

    /// Returns whether there was anything to harm.
    pub(super) fn harm(&mut self, program: &mut Program, harm: Harm) -> bool {
        let wal = program.path("state/state.db-wal");
        let mut bytes = fs::read(&wal).unwrap_or_default();
        let is_done = match harm {
            Harm::StateLost => fs::remove_dir_all(program.path("state")).is_ok(),
            _ if bytes.is_empty() => false,
            Harm::WalLost => fs::remove_file(wal).is_ok(),
            Harm::WalCutShort => fs::write(wal, &bytes[..self.random.usize(..bytes.len())]).is_ok(),
            Harm::WalBitFlipped => {
                let at = self.random.usize(..bytes.len());
                bytes[at] ^= 1 << self.random.u8(..8);
                fs::write(wal, bytes).is_ok()
            }
        };
        if is_done {
            self.totals.add(Table::Faults, format!("{harm:?}"), 1);
            program.transcript += &format!("{harm:?}\n");
        }
        is_done
    }
}
