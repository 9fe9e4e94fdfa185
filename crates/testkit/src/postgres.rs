//! One PostgreSQL server.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use tempfile::TempDir;

use crate::server::find_program;
use crate::{free_port, wait_until};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;

/// A running PostgreSQL server that trusts the user `postgres`.
pub struct Postgres {
    programs: PathBuf,
    folder: TempDir,
    port: u16,
    is_root: bool,
    pooler: Option<Child>,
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
        let server = Self { programs, folder, port: free_port(), is_root, pooler: None };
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

    /// Its port.
    #[must_use]
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The `openssl` program that is installed with it, or else the system's.
    #[must_use]
    pub fn openssl(&self) -> Command {
        Command::new(
            Some(self.programs.join("openssl"))
                .filter(|path| path.exists())
                .unwrap_or("openssl".into()),
        )
    }

    /// Turns TLS on, with this certificate and key as PEM.
    pub fn use_tls(&self, certificate: &[u8], key: &[u8]) {
        for (name, pem) in [("data/server.crt", certificate), ("data/server.key", key)] {
            let path = self.folder.path().join(name);
            fs::write(&path, pem).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
            std::os::unix::fs::chown(&path, self.is_root.then_some(NOBODY), None).unwrap();
        }
        self.sql("ALTER SYSTEM SET ssl = on");
        self.check("pg_ctl", &["restart", "-w", "-D", "data", "-l", "log"]);
    }

    /// Starts PgBouncer before it, in transaction mode, and returns that URL. It hands out its
    /// connections in turn, so a client's next transaction can get another one.
    pub fn pool(&mut self) -> String {
        let program = find_program("VERDIS_TEST_PGBOUNCER", &["pgbouncer"], "pgbouncer")
            .expect("this test needs PgBouncer; run scripts/test --matrix, which installs it");
        let (port, server) = (free_port(), self.port);
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={server} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 3\n"
        );
        fs::write(self.folder.path().join("pool.ini"), config).unwrap();
        self.pooler =
            Some(self.command(program).arg("pool.ini").stderr(Stdio::null()).spawn().unwrap());
        wait_until("PgBouncer listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        format!("postgres://postgres@127.0.0.1:{port}/postgres")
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

    fn command(&self, program: impl AsRef<Path>) -> Command {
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
        if let Some(pooler) = &mut self.pooler {
            _ = pooler.kill();
            _ = pooler.wait();
        }
        _ = self.command("pg_ctl").args(["stop", "-D", "data", "-m", "immediate"]).output();
    }
}
