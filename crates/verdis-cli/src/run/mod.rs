//! `verdis run`: check the whole file, send it, and report every line.

mod advice;
mod args;
mod failed_out;
mod reporter;
mod wording;

pub(crate) use args::Args;
use verdis::ClientBuilder;
use verdis_tools::run::input::Source;
use verdis_tools::run::{Event, Run, RunJob};

use self::reporter::Reporter;
use crate::exit::{Exit, Failure};
use crate::output::{check_distinct, plural, say};
use crate::values::size;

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
    let options = args.options(&client)?;
    let run = Run::check(Source::open(&args.file, args.format())?, client, options)?;
    if run.has_ids && args.once && args.job.is_some() {
        say("note: with --job the file applies once as a whole, and its op ids are only labels");
    }
    if args.check {
        if let Err(error) = run.check_feasible().await? {
            say(format_args!("note: the file was not checked against the server: {error}"));
        }
        let commands = plural(run.lines, "command");
        say(format_args!("{}: {commands}, all well formed; nothing was sent", run.source.name));
        return Ok(Exit::Done);
    }
    send(&args, &run).await
}

async fn send(args: &Args, run: &Run) -> Result<Exit, Failure> {
    let mut job = run.options.job.as_ref().map(|job| RunJob::open(run, job)).transpose()?;
    let reached = match &job {
        Some(job) => job.connect().await?,
        None => run.connect().await?,
    };
    let redactor = match (&args.report, &reached) {
        (Some(_), Ok(_)) => run.client.load_redactor().await,
        // A server that was silent once is not waited for again.
        _ => run.client.redactor(),
    };
    let mut reporter = Reporter::new(args, run, redactor)?;
    let stop = crate::stop::on_signals()?;
    let on_event = &mut |event: Event<'_>| {
        reporter.tell(event);
        if reporter.has_failed() {
            stop.request();
        }
    };
    let outcome = match &mut job {
        Some(job) => job.send(reached, &stop, on_event).await?,
        None => run.send(reached, &stop, on_event).await?,
    };
    let exit = reporter.finish(&outcome);
    advice::advise(args, run, &outcome, &reporter);
    Ok(exit.and(job.map_or(Ok(()), |job| job.close(&outcome)).map_err(Failure::from)))
}
