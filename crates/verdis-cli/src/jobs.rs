//! `verdis jobs`.

use crate::exit::{Exit, Failure};
use crate::output::{print, printable, say};
use crate::server::ServerArgs;
use crate::state::StateArgs;
use verdis_tools::state::{JobKind, Listing, State};

#[derive(clap::Args)]
#[command(
    after_help = "The server flags serve --forget, which removes a replay's checkpoint from its target."
)]
pub(crate) struct Args {
    /// Show only this job
    name: Option<String>,
    /// Remove the job, so that its name starts from the top again
    #[arg(long, requires = "name")]
    forget: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: &Args) -> Result<Exit, Failure> {
    let path = args.state.path()?;
    let state = path.exists().then(|| State::open(&path)).transpose()?;
    let mut jobs = state.as_ref().map(State::list).transpose()?.unwrap_or_default();
    jobs.retain(|job| args.name.as_ref().is_none_or(|name| *name == job.name));
    match (&args.name, state.filter(|_| !jobs.is_empty())) {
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
                state.take(name, JobKind::Run)?.remove()?;
            }
            say(format_args!("forgot the job {name}"));
        }
        _ if args.json => jobs.iter().try_for_each(|job| print(serde_json::to_string(job)?))?,
        _ => table(&jobs)?,
    }
    Ok(Exit::Done)
}

fn table(jobs: &[Listing]) -> Result<(), Failure> {
    let width = jobs.iter().map(|job| job.name.chars().count()).max().unwrap_or(0).clamp(4, 60);
    print(format_args!(
        "{:width$}  {:6}  {:11}  {:>10}  {:>8}  {:24}  OF",
        "NAME", "KIND", "STATE", "DONE", "PROGRESS", "UPDATED"
    ))?;
    jobs.iter().try_for_each(|Listing { name, kind, subject, state, done, progress, updated }| {
        let (percent, updated) = ((progress * 100.0).floor(), updated.as_deref().unwrap_or_default());
        print(printable(&format!("{name:width$}  {kind:6}  {state:11}  {done:>10}  {percent:>7}%  {updated:24}  {subject}")))
    })
}
