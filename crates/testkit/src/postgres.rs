//! One PostgreSQL server.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::free_port;
use crate::server::find_program;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// A running PostgreSQL server that trusts the user `postgres`.
pub struct Postgres {
    programs: PathBuf,
    folder: TempDir,
    port: u16,
    is_root: bool,
}

impl Postgres {
    /// Makes a database and starts its server.
    #[must_use]
    pub fn start() -> Self {
        let initdb = find_program("VERDIS_TEST_INITDB", &["initdb"], "postgres")
            .expect("this test needs PostgreSQL; run scripts/test --matrix, which installs it");
        let folder = TempDir::new().unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        if is_root {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let programs = initdb.canonicalize().unwrap().parent().map(Path::to_owned).unwrap();
        let server = Self { programs, folder, port: free_port(), is_root };
        server.check(
            "initdb",
            &[
                "-D",
                "data",
                "-U",
                "postgres",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--locale=C",
                "--no-sync",
            ],
        );
        let options =
            format!("-p {} -h 127.0.0.1 -c unix_socket_directories= -c fsync=off", server.port);
        server.check("pg_ctl", &["start", "-w", "-D", "data", "-l", "log", "-o", &options]);
        server
    }

    /// Its URL.
    #[must_use]
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// Runs SQL, and returns the rows with `|` between columns.
    pub fn sql(&self, sql: &str) -> String {
        let output = self
            .check("psql", &["-X", "-A", "-t", "-v", "ON_ERROR_STOP=1", "-c", sql, &self.url()]);
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn check(&self, program: &str, arguments: &[&str]) -> Output {
        let output = self.command(program).args(arguments).output().unwrap();
        assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
        output
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.current_dir(self.folder.path());
        if self.is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        _ = self.command("pg_ctl").args(["stop", "-D", "data", "-m", "immediate"]).output();
    }
}
