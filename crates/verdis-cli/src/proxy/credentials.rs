//! The proxy's passwords and certificates, which SIGHUP reads again.

use std::path::{Path, PathBuf};

use verdis::internal::Upstream;

use crate::exit::Failure;
use crate::output::say;
use crate::server::{ServerArgs, read_file};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Credentials")]
pub(super) struct PasswordFiles {
    /// Read the server's password from FILE, at startup and on SIGHUP
    #[arg(long, value_name = "FILE", conflicts_with = "pass")]
    pass_file: Option<PathBuf>,
    /// Read the Sentinels' password from FILE, at startup and on SIGHUP
    #[arg(long, value_name = "FILE", requires = "sentinel")]
    sentinel_pass_file: Option<PathBuf>,
}

impl PasswordFiles {
    /// `server`, with the passwords that the files hold now.
    pub(super) fn apply(&self, server: &ServerArgs) -> Result<ServerArgs, Failure> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(password).transpose();
        Ok(server.with_passwords(read(&self.pass_file)?, read(&self.sentinel_pass_file)?))
    }
}

fn password(path: &Path) -> Result<String, Failure> {
    let bytes = read_file(path)?;
    let text = str::from_utf8(&bytes).unwrap_or_default().trim_start_matches('\u{feff}');
    match text.trim_end_matches(['\r', '\n']) {
        line if line.is_empty() || line.contains('\n') => Err(Failure::usage(format_args!(
            "{} must hold the password as one line of UTF-8",
            path.display()
        ))),
        line => Ok(line.to_owned()),
    }
}

/// From its creation on, SIGHUP no longer ends the process.
pub(super) struct Hangups(#[cfg(unix)] tokio::signal::unix::Signal);

impl Hangups {
    pub(super) fn listen() -> Result<Self, Failure> {
        #[cfg(unix)]
        return tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())
            .map(Self)
            .map_err(|error| Failure::usage(format_args!("cannot listen for signals: {error}")));
        #[cfg(not(unix))]
        Ok(Self())
    }

    async fn next(&mut self) -> Option<()> {
        #[cfg(unix)]
        return self.0.recv().await;
        #[cfg(not(unix))]
        None
    }

    /// Reads all the files at each signal. Either all are taken or none.
    pub(super) async fn reload(
        mut self,
        upstream: Upstream,
        server: ServerArgs,
        files: PasswordFiles,
    ) {
        while self.next().await.is_some() {
            let (server, files) = (server.clone(), files.clone());
            // A slow disk must not hold up the clients.
            let read = tokio::task::spawn_blocking(move || {
                Ok(files.apply(&server)?.builder()?.build()?)
            });
            match read.await.unwrap_or_else(|error| Err(Failure::usage(error))) {
                Ok(client) => {
                    upstream.adopt_credentials(&client);
                    say("reloaded the passwords and certificates");
                    // They are kept all the same, since the server may get its new ones later.
                    if let Err(error) = upstream.check().await {
                        let cause = error.cause().as_str();
                        tracing::warn!(server = %upstream, cause, "after the reload: {error}");
                    }
                }
                Err(Failure { message, .. }) => {
                    say(format_args!(
                        "warning: keeping the old passwords and certificates: {message}"
                    ));
                }
            }
        }
    }
}
