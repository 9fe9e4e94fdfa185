//! `verdis jobs`.

use std::collections::HashMap;
use std::time::Duration;

use crate::exit::{Exit, Failure};
use crate::output::{print, printable, say};
use crate::progress::span;
use crate::replay::{Standing, standings};
use crate::server::{PrefixArgs, ServerArgs};
use crate::state::StateArgs;
use verdis::Receipts;
use verdis_jobs::state::{Job, JobKind, Listing, State};
use verdis_jobs::{Trace, find_lost};

const NOTES: &str = "\
Verdis logs in to a job's server with the options above, to check the job or to forget it.
  lost        the server no longer has all the writes of this finished run
  finished?   the run finished, but Verdis could not check that on the server
  LAG         what a replay would read if it caught up now

Examples:
  verdis jobs
  verdis jobs june-import --forget";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    /// The job to show or forget [default: show all jobs]
    name: Option<String>,
    /// Delete the job's progress, here and on the server, so that it can apply again from the
    /// start. For a file that was sent with ids, give the name that its run printed (file-...)
    #[arg(long, requires = "name")]
    forget: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    prefix: PrefixArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: &Args) -> Result<Exit, Failure> {
    let path = args.state.path()?;
    let state = path.exists().then(|| State::open(&path)).transpose()?;
    let mut jobs = state.as_ref().map(State::list).transpose()?.unwrap_or_default();
    jobs.retain(|job| args.name.as_ref().is_none_or(|name| *name == job.name));
    match (&args.name, state.filter(|_| !jobs.is_empty())) {
        (Some(name), None) if args.forget => forget_on_server(name, args, &path).await?,
        (Some(name), None) => {
            return Err(Failure::usage(format_args!(
                "there is no job {name} in {}",
                path.display()
            )));
        }
        (None, None) => say(format_args!("no jobs in {}", path.display())),
        (Some(name), Some(state)) if args.forget => {
            if jobs[0].kind == JobKind::Replay.as_str() {
                crate::replay::forget(state.take(name, JobKind::Replay)?, &args.server).await?;
            } else {
                forget_run(&state.take(name, JobKind::Run)?, &args.server).await?;
            }
            say(format_args!("forgot the job {name}"));
        }
        _ => {
            let reach = |server: &_| crate::streams::reach(&args.server, server);
            let is_finished_run =
                |job: &&Listing| job.kind == JobKind::Run.as_str() && job.state == "finished";
            let names = Vec::from_iter(jobs.iter().filter(is_finished_run).map(|job| &*job.name));
            let losses = find_lost(&path, &names, reach).await?;
            show(standings(&path, jobs, &args.server).await?, &losses, args.json)?;
        }
    }
    Ok(Exit::Done)
}

/// For each finished run: whether its server has lost lines, or why that is not known.
type Losses = HashMap<String, Result<bool, verdis_jobs::Error>>;

fn show(mut jobs: Vec<Standing>, losses: &Losses, as_json: bool) -> Result<(), Failure> {
    for Standing { listing, trouble, .. } in &mut jobs {
        let name = &listing.name;
        if let Some(trouble) = trouble {
            say(format_args!(
                "warning: {name} may be behind; its server was not reached ({trouble})"
            ));
        }
        match losses.get(name) {
            Some(Ok(true)) => {
                say(format_args!(
                    "warning: {name} had finished, but its server has gone back or been emptied since; its command with --check lists the lost lines"
                ));
                "lost".clone_into(&mut listing.state);
            }
            Some(Err(error)) => {
                say(format_args!(
                    "warning: {name} had finished, but it was not checked that its server still holds it ({error})"
                ));
                if !as_json {
                    listing.state.push('?');
                }
            }
            Some(Ok(false)) | None => {}
        }
    }
    if !as_json {
        return table(&jobs);
    }
    jobs.iter().try_for_each(|job| {
        let mut row = serde_json::to_value(job)?;
        row["checked"] = losses.get(&job.listing.name).map(Result::is_ok).into();
        print(row)
    })
}

async fn forget_run(job: &Job, flags: &ServerArgs) -> Result<(), Failure> {
    if let Some(trace) = Trace::of(job)? {
        let remove = async {
            let is_named = flags.target(&flags.builder()?.build()?)?.is_same(&trace.target);
            let flags = if is_named { flags.clone() } else { flags.for_url(&trace.target.url()) };
            let receipts = Receipts::new().prefix(&trace.receipt_prefix);
            let client = flags.builder()?.receipts(receipts).connect().await?;
            Ok::<_, Failure>(trace.remove(&client).await?)
        };
        if let Err(Failure { message, .. }) = remove.await {
            say(format_args!(
                "warning: the server still knows the job ({message}), so its name stays taken; to start from the top and apply everything again, repeat this command with the server's flags"
            ));
        }
    }
    Ok(job.remove()?)
}

/// For a job whose state file is elsewhere, or lost.
async fn forget_on_server(name: &str, args: &Args, state: &std::path::Path) -> Result<(), Failure> {
    let client = args.server.builder()?.receipts(args.prefix.receipts()).build()?;
    let on_server = match Trace::remove_all(&client, name).await {
        Ok(true) => return Ok(say(format_args!("forgot the job {name} on the server"))),
        Ok(false) => "or on the server".to_owned(),
        Err(error) => format!("and the server could not be asked: {error}"),
    };
    Err(Failure::usage(format_args!("there is no job {name} in {}, {on_server}", state.display())))
}

fn table(jobs: &[Standing]) -> Result<(), Failure> {
    let names = jobs.iter().map(|job| job.listing.name.chars().count());
    let width = names.max().unwrap_or(0).clamp(4, 60);
    print(format_args!(
        "{:width$}  {:6}  {:11}  {:>10}  {:>8}  {:>16}  {:24}  OF",
        "NAME", "KIND", "STATE", "DONE", "PROGRESS", "LAG", "UPDATED"
    ))?;
    jobs.iter().try_for_each(|job| {
        let Listing { name, kind, subject, state, done, progress, updated } = &job.listing;
        let percent = (progress * 100.0).floor();
        let updated = updated.as_deref().unwrap_or_default();
        let lag = match (job.lag, job.lag_ms.map(Duration::from_millis).map(span)) {
            (Some(0), _) => "0".to_owned(),
            (Some(entries), Some(time)) => format!("{entries} ({time})"),
            (_, time) => time.unwrap_or_else(|| "-".to_owned()),
        };
        print(printable(&format!("{name:width$}  {kind:6}  {state:11}  {done:>10}  {percent:>7}%  {lag:>16}  {updated:24}  {subject}")))
    })
}
