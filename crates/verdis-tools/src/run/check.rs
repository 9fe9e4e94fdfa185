//! Checks a whole file before any of it is sent.

use std::io::BufRead;

use verdis::redis::cluster_routing::Slot;
use verdis::{Batch, Cause, Client, Sequence};

use super::chunk::{Chunk, Chunker};
use super::input::{InputError, Source, has_room, out_of_memory};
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
    /// The commands that the server is sent for them, which leaves out MULTI, EXEC and SELECT.
    pub(super) operations: u64,
    /// Whether the file itself empties a database.
    pub(super) has_flush: bool,
}

/// What [`Run::connect`] found: whether the server is a Cluster, or why it cannot be reached.
pub(super) type Reached = Result<bool, Error>;

impl Run {
    /// Reads the whole file, and refuses it if any line cannot be sent. It needs no server.
    pub fn check(source: Source, client: Client, options: Options) -> Result<Self, Error> {
        source.check_line_lengths()?;
        let mut run = Self {
            source,
            client,
            options,
            lines: 0,
            has_ids: false,
            operations: 0,
            has_flush: false,
        };
        let mut operations = 0;
        let (mut chunker, mut lines, mut has_ids) = (run.chunker()?, 0, false);
        while let Some(chunk) = chunker.next(1024).map_err(|error| run.source.explain(&error))? {
            let checked = if run.options.once && run.options.job.is_some() {
                chunk.batch.check_scriptable()
            } else {
                chunk.batch.check()
            };
            checked.map_err(|error| run.refusal(&chunk, error))?;
            // A script call holds a copy of its commands.
            if (run.options.once || run.options.is_audited)
                && chunk.is_large()
                && !has_room(chunk.batch.encoded_len())
            {
                let line = chunk.lines.last().map_or(0, |line| line.number);
                return Err(run
                    .source
                    .explain(&InputError::new(line, out_of_memory(chunk.batch.encoded_len()))));
            }
            lines += chunk.lines.len() as u64;
            operations += chunk.batch.len() as u64;
            has_ids |= chunk.lines.iter().any(|line| line.op.is_some());
        }
        if lines == 0 && run.options.lines.is_some() {
            return Err(Error::refused(
                "--lines names no command; for a MULTI block, name the line of its MULTI",
            ));
        }
        let (format, has_flush) = (chunker.format(), chunker.has_flush);
        drop(chunker);
        (run.lines, run.has_ids, run.source.format) = (lines, has_ids, format);
        (run.operations, run.has_flush) = (operations, has_flush);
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

    /// Finds lines that this server would refuse however often they were sent. A run reports those as
    /// failed, and sends the others. It also makes the checks of [`connect`](Self::connect).
    pub async fn check_feasible(&self) -> Result<Reached, Error> {
        let is_cluster = match self.client.is_cluster().await {
            Ok(is_cluster) => is_cluster,
            Err(error) => return Ok(Err(error.into())),
        };
        let answers =
            Sequence::ask_masters(&self.client, &[&["CONFIG", "GET", "proto-max-bulk-len"]]).await;
        let limit = answers.iter().filter_map(|texts| texts.last()?.parse::<usize>().ok()).max();
        let mut chunker = self.chunker()?;
        let mut database = None;
        while let Some(chunk) = chunker.next(1024).map_err(|error| self.source.explain(&error))? {
            let refuse = |line: usize, message: &dyn std::fmt::Display| {
                Err(self.source.explain(&InputError::new(chunk.lines[line].number, message)))
            };
            if let Some(new) = chunk.database.filter(|new| database.replace(*new) != Some(*new))
                && let Err(error) = self.client.check_database(new).await
                && error.cause() == Cause::Denied
            {
                return refuse(0, &error);
            }
            let keys = if is_cluster {
                Sequence::keys(&self.client, &chunk.batch).await?
            } else {
                Vec::new()
            };
            for lines in chunk.units() {
                let operations = chunk.operations(&lines);
                let mut arguments =
                    operations.clone().filter_map(|index| chunk.batch.arguments(index)).flatten();
                if let Some(limit) =
                    limit.filter(|limit| arguments.any(|bytes| bytes.len() > *limit))
                {
                    return refuse(
                        lines.start,
                        &format_args!(
                            "an argument is longer than the server's proto-max-bulk-len, {limit} bytes"
                        ),
                    );
                }
                let mut slots =
                    keys.get(operations).into_iter().flatten().flatten().map(Slot::for_key);
                if slots.next().is_some_and(|first| slots.any(|slot| slot != first)) {
                    return refuse(
                        lines.start,
                        &"its keys are in different slots, so no node of the Cluster can take it; split it, or give the keys one hash tag",
                    );
                }
            }
        }
        self.connect().await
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
