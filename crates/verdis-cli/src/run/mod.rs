//! `verdis run`: check the whole file, send it, and report every line.

mod advice;
mod args;
mod chunk;
mod failed_out;
mod input;
mod job;
mod job_sender;
mod journal;
mod line_set;
mod reporter;
mod row;
mod sender;
mod totals;

use std::io::BufRead;

pub(crate) use args::Args;
use args::Unknown;
use verdis::{Client, ClientBuilder};

use self::chunk::{Chunk, Chunker};
use self::input::Source;
use self::job::JobRun;
use self::reporter::Reporter;
use self::row::{Row, Rows};
use self::sender::Sender;
use crate::exit::{Exit, Failure};
use crate::output::{check_distinct, plural, say};
use crate::values::size;
use verdis_tools::Stop;

struct Run {
    args: Args,
    source: Source,
    client: Client,
    /// The number of commands in the file.
    lines: u64,
    is_cluster: std::cell::Cell<bool>,
    stop: std::cell::OnceCell<Stop>,
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let state = args.state.path().ok();
    check_distinct(&[
        ("the command file", Some(&args.file)),
        ("the state file", state.as_deref()),
        ("--report", args.report.as_deref()),
        ("--summary", args.summary.as_deref()),
        ("--failed-out", args.failed_out.as_deref()),
    ])?;
    let builder = args.write.apply(args.server.builder()?).window(size(args.window));
    let client = args
        .key_salt
        .iter()
        .fold(builder, |builder: ClientBuilder, salt| builder.key_salt(salt.as_str()))
        .build()?;
    let mut run = Run {
        source: Source::open(&args.file, args.format)?,
        args,
        client,
        lines: 0,
        is_cluster: false.into(),
        stop: Default::default(),
    };
    run.check()?;
    if run.args.check {
        say(format_args!(
            "{}: {}, all well formed; nothing was sent",
            run.source.name,
            plural(run.lines, "command")
        ));
        return Ok(Exit::Done);
    }
    match &run.args.job {
        Some(name) => run.as_job(name).await,
        None => run.directly().await,
    }
}

impl Run {
    fn chunker(&self) -> Result<Chunker<'_, impl BufRead>, Failure> {
        Ok(Chunker::new(
            self.source.reader()?,
            self.args.lines.as_ref(),
            self.args.once && self.args.job.is_none(),
        ))
    }

    /// Several chunks fit the window, and a second holds many under `--rate`.
    fn chunk_size(&self) -> usize {
        size((self.args.window / 4).min(self.args.rate.map_or(u64::MAX, |rate| rate / 20)))
            .clamp(1, 1024)
    }

    fn sender<T>(&self, may_outlive_a_node: bool) -> Result<Sender<T>, Failure> {
        let stop = self.stop.get().cloned().map_or_else(crate::stop::on_signals, Ok)?;
        Ok(Sender::new(
            &self.client,
            &self.args,
            self.stop.get_or_init(|| stop).clone(),
            may_outlive_a_node && self.is_cluster.get(),
        ))
    }

    fn refusal(&self, chunk: &Chunk, error: verdis::Error) -> Failure {
        chunk.blame(&error).map_or_else(|| error.into(), |error| self.source.explain(&error))
    }

    /// Reads the whole file, and counts its commands.
    fn check(&mut self) -> Result<(), Failure> {
        let (mut chunker, mut lines) = (self.chunker()?, 0);
        let mut has_ids = false;
        while let Some(chunk) = chunker.next(1024).map_err(|error| self.source.explain(&error))? {
            let checked = if self.args.once && self.args.job.is_some() {
                chunk.batch.check_scriptable()
            } else {
                chunk.batch.check()
            };
            checked.map_err(|error| self.refusal(&chunk, error))?;
            lines += chunk.lines.len() as u64;
            has_ids |= chunk.lines.iter().any(|line| line.op.is_some());
        }
        if lines == 0 && self.args.lines.is_some() {
            return Err(Failure::usage(
                "--lines names no command; for a MULTI block, name the line of its MULTI",
            ));
        }
        if has_ids && self.args.once && self.args.job.is_some() {
            say(
                "note: with --job the file applies once as a whole, and its op ids are only labels",
            );
        }
        let format = chunker.format();
        drop(chunker);
        (self.lines, self.source.format) = (lines, format);
        Ok(())
    }

    /// Connects, and makes the checks that need the server. `Ok(Err)` if it cannot be reached.
    async fn connect(&self) -> Result<Result<(), String>, Failure> {
        let checks = async {
            self.is_cluster.set(self.client.is_cluster().await?);
            if let Some(durability) = self.args.write.durability.durability() {
                self.client.check(verdis::Batch::new().durability(durability)).await?;
            }
            if self.is_cluster.get() || self.args.write.actor.is_some() {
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
            Ok(())
        };
        match checks.await {
            Err(Failure { exit: Exit::Stopped, message }) => Ok(Err(message)),
            result => result.map(Ok),
        }
    }

    async fn reporter(&self, is_reachable: bool) -> Result<Reporter, Failure> {
        let mut reporter = Reporter::new(&self.args, &self.source, self.lines)?;
        if self.args.report.is_some() {
            // A server that was silent once is not waited for again.
            reporter.redactor = Some(if is_reachable {
                self.client.load_redactor().await
            } else {
                self.client.redactor()
            });
        }
        Ok(reporter)
    }

    async fn as_job(&self, name: &str) -> Result<Exit, Failure> {
        let mut job = JobRun::open(self, name)?;
        if job.is_finished()? {
            say(format_args!("the job {name} has already finished; nothing was sent"));
            return job.report(&mut self.reporter(true).await?, None);
        }
        let reached = self.connect().await?;
        let mut reporter = self.reporter(reached.is_ok()).await?;
        let halt = match reached {
            Ok(()) => job.advance(&reporter).await.unwrap_or_else(|failure| Some(failure.message)),
            Err(why) => Some(why),
        };
        // Without a report, nothing says that no line is in doubt.
        job.report(&mut reporter, halt.as_deref())
            .map_err(|failure| Failure { exit: Exit::Unknown, ..failure })
    }

    async fn directly(&self) -> Result<Exit, Failure> {
        let reached = self.connect().await?;
        let mut reporter = self.reporter(reached.is_ok()).await?;
        let mut sender = self.sender(true)?;
        sender.halt = reached.err();
        let mut chunker = self.chunker()?;
        let report = |sender: &mut Sender<()>, reporter: &mut Reporter| {
            while let Some(landed) = sender.take() {
                reporter.add(&landed.chunk, &landed.rows);
                reporter.bar.set_position(reporter.totals.lines());
            }
            if reporter.has_failed() {
                sender.halt.get_or_insert_with(|| "the report cannot be written".to_owned());
            }
        };
        while let Ok(Some(mut chunk)) = chunker.next(self.chunk_size()) {
            let is_admitted = sender.admit(&chunk).await;
            report(&mut sender, &mut reporter);
            if is_admitted {
                let batch = if reporter.needs_commands() {
                    chunk.batch.clone()
                } else {
                    std::mem::take(&mut chunk.batch)
                };
                sender.send(chunk, batch, ()).await;
            } else {
                reporter.add(&chunk, &Rows::all(chunk.lines.len(), Row::unsent()));
            }
        }
        sender.finish().await;
        report(&mut sender, &mut reporter);
        if let unread @ 1.. = self.lines.saturating_sub(reporter.totals.lines()) {
            say(format_args!(
                "{} changed or became unreadable during the run; its last {} not sent",
                self.source.name,
                plural(unread, "command")
            ));
            reporter.totals.not_run += unread;
            reporter.totals.open += unread;
        }
        let exit = reporter.finish(sender.halt.as_deref());
        self.advise(&reporter);
        Ok(exit)
    }
}
