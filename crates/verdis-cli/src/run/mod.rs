//! `verdis run`: check the whole file, send it, and report every line.

mod advice;
mod args;
mod check;
mod complaints;
mod failed_out;
mod report_file;
mod reporter;
mod summary;
mod wording;

use std::cell::RefCell;
use std::time::SystemTime;

pub(crate) use args::Args;
use verdis_jobs::input::Source;
use verdis_jobs::{Caller, Run, RunEvent, RunJob};

use self::reporter::Reporter;
use crate::exit::{Exit, Failure};
use crate::output::check_distinct;
use crate::values::size;

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let started = SystemTime::now();
    let table = args.table()?;
    let state = args.state.path().ok();
    check_distinct(&[
        ("the command file", Some(&args.file)),
        ("the state file", state.as_deref()),
        ("--report", args.report.as_deref()),
        ("--summary", args.summary.as_deref()),
        ("--failed-out", args.failed_out.as_deref()),
    ])?;
    let mut source = Source::open(&args.file, args.format())?;
    if table.is_some() {
        source.open_sheet(args.sheet.as_deref())?;
    }
    let mut builder = args.write.apply(args.server.builder()?).window(size(args.window));
    // As in redis-cli, an AUTH at the top of the file replaces any other login.
    if let Some(login) = source.login().filter(|_| table.is_none()) {
        builder =
            builder.username(login.user.as_deref().unwrap_or("default")).password(login.password);
    }
    if let Some(salt) = &args.key_salt {
        builder = builder.key_salt(salt.as_str());
    }
    let client = builder.build()?;
    let options = args.options(&client, table)?;
    let run = Run::check(source, client, options, !args.check).await?;
    if args.check {
        return check::check_only(&run, &args).await;
    }
    check::before_sending(&run, args.failed_out.as_deref())?;
    send(&args, &run, started).await
}

async fn send(args: &Args, run: &Run, started: SystemTime) -> Result<Exit, Failure> {
    let mut job = run.options.job.as_ref().map(|job| RunJob::open(run, job)).transpose()?;
    let reached = match &mut job {
        Some(job) => job.connect().await?,
        None => run.connect().await?,
    };
    let redactor = match (&args.report, &reached) {
        (Some(_), Ok(_)) => run.client.load_redactor().await,
        // A server that was silent once is not waited for again.
        _ => run.client.redactor(),
    };
    let reporter = RefCell::new(Reporter::new(args, run, redactor, started)?);
    let stop = crate::stop::on_signals()?;
    let on_event = &|event: RunEvent<'_>| {
        let mut reporter = reporter.borrow_mut();
        reporter.tell(event);
        if reporter.has_failed() {
            stop.request();
        }
    };
    let caller = Caller { stop: &stop, on_event };
    let outcome = match &mut job {
        Some(job) => job.send(reached, caller).await?,
        None => run.send(reached, caller).await?,
    };
    let mut reporter = reporter.into_inner();
    let exit = reporter.finish(&outcome);
    advice::advise(args, run, &outcome, &reporter);
    Ok(exit.and(job.map_or(Ok(()), |job| job.close(&outcome)).map_err(Failure::from)))
}
