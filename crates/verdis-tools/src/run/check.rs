//! Checks a whole file before any of it is sent.

use std::io::BufRead;

use verdis::{Batch, Client};

use super::chunk::{Chunk, Chunker};
use super::input::Source;
use super::options::Options;
use crate::{Error, ErrorKind};

/// A command file that has passed the checks, with the client and options for sending it.
pub struct Run {
    pub source: Source,
    pub client: Client,
    pub options: Options,
    /// The number of commands in the file.
    pub lines: u64,
    /// Whether any line has an `op` id.
    pub has_ids: bool,
}

/// What [`Run::connect`] found: whether the server is a Cluster, or why it cannot be reached.
pub(super) type Reached = Result<bool, Error>;

impl Run {
    /// Reads the whole file, and refuses it if any line cannot be sent. It needs no server.
    pub fn check(source: Source, client: Client, options: Options) -> Result<Self, Error> {
        let mut run = Self { source, client, options, lines: 0, has_ids: false };
        let (mut chunker, mut lines, mut has_ids) = (run.chunker()?, 0, false);
        while let Some(chunk) = chunker.next(1024).map_err(|error| run.source.explain(&error))? {
            let checked = if run.options.once && run.options.job.is_some() {
                chunk.batch.check_scriptable()
            } else {
                chunk.batch.check()
            };
            checked.map_err(|error| run.refusal(&chunk, error))?;
            lines += chunk.lines.len() as u64;
            has_ids |= chunk.lines.iter().any(|line| line.op.is_some());
        }
        if lines == 0 && run.options.lines.is_some() {
            return Err(Error::refused(
                "--lines names no command; for a MULTI block, name the line of its MULTI",
            ));
        }
        let format = chunker.format();
        drop(chunker);
        (run.lines, run.has_ids, run.source.format) = (lines, has_ids, format);
        Ok(run)
    }

    /// Connects, and makes the checks that need the server. A server that cannot be reached is no
    /// refusal: the run then reports its lines as not run.
    pub async fn connect(&self) -> Result<Reached, Error> {
        match self.check_with_server().await {
            Err(error) if error.kind != ErrorKind::Stopped => Err(error),
            reached => Ok(reached),
        }
    }

    async fn check_with_server(&self) -> Reached {
        let is_cluster = self.client.is_cluster().await?;
        if let Some(durability) = self.options.durability {
            self.client.check(Batch::new().durability(durability)).await?;
        }
        if is_cluster || self.options.is_audited {
            let mut chunker = self.chunker()?;
            while let Some(chunk) =
                chunker.next(1024).map_err(|error| self.source.explain(&error))?
            {
                self.client
                    .check(&chunk.batch)
                    .await
                    .map_err(|error| self.refusal(&chunk, error))?;
            }
        }
        Ok(is_cluster)
    }

    /// Reads the file from the top. Only the newest chunker may be used.
    pub(super) fn chunker(&self) -> Result<Chunker<'_, impl BufRead>, Error> {
        let Options { lines, once, job, .. } = &self.options;
        Ok(Chunker::new(self.source.reader()?, lines.as_ref(), *once && job.is_none()))
    }

    fn refusal(&self, chunk: &Chunk, error: verdis::Error) -> Error {
        chunk
            .line_at_fault(&error)
            .map_or_else(|| error.into(), |error| self.source.explain(&error))
    }
}
