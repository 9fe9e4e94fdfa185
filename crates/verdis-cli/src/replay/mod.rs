//! `verdis replay`.

mod advice;
mod args;
mod filter_args;
mod narrator;
mod sink_args;
mod status;
pub(crate) mod stdout;

use std::path::Path;
use std::sync::Arc;

use crate::metrics::Delivery;
use crate::streams::{self, JobOptions, Options, Prepared, Server, SinkChoice};
pub(crate) use args::Args;
pub(crate) use filter_args::FilterArgs;
pub(crate) use sink_args::SinkArgs;
use verdis::replay::{Replay, Window, Zone};
use verdis::{Client, ClientBuilder};
use verdis_jobs::state::Job;
use verdis_jobs::{Error, Target};

use self::narrator::Narrator;
use crate::exit::{Exit, Failure};
use crate::output::{Output, check_distinct, check_output, check_replaceable, say};
use crate::server::ServerArgs;
use crate::values::size;

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    check(&args)?;
    let zone = match &args.window.tz {
        Some(name) => {
            Zone::named(name).map_err(|error| Failure::usage(format_args!("--tz {error}")))?
        }
        None => Zone::system()?,
    };
    if let Some(path) = &args.from
        && !path.exists()
        && path.to_str().is_some_and(|text| zone.parse(text).is_ok())
    {
        let path = path.display();
        return Err(Failure::usage(format_args!(
            "there is no file {path}; --from takes a file, and --since a time"
        )));
    }
    let client = args.server.builder()?.receipts(args.prefix.receipts()).build()?;
    let stop = crate::stop::on_signals()?;
    let job = args.job.clone().map(|name| {
        let subject = args.subject();
        args.state.path().map(|state_file| JobOptions { name, state_file, subject })
    });
    let (replay, metrics) = (settings(&args, &client, &zone)?, Arc::<Delivery>::default());
    let optional = &args.filter.optional;
    let mut sink = args.sink.options(
        &args.server,
        (&args.prefix, args.prefix.receipts()),
        &args.durability,
        &client,
        optional,
    )?;
    if let SinkChoice::File { overwrites, .. } = &mut sink.choice {
        *overwrites = args.overwrite;
    }
    let options = Options {
        streams: args.streams(),
        file: args.from.clone(),
        sink,
        source: server(args.server.clone(), client),
        job: job.transpose()?,
        key_fields: args.delivery.key_field.clone(),
        dead_letter: args.delivery.dead_letter.clone(),
        limit: args.delivery.limit,
        allows_gaps: args.window.allow_gap,
        catches_up: args.catch_up,
        follows: args.follow,
        is_dry_run: args.dry_run,
        metrics: metrics.clone(),
    };
    if matches!(options.sink.choice, SinkChoice::Stdout) && !args.dry_run && stdout::is_closed() {
        let problem = "stdout is closed, so nobody gets the entries; to discard them on purpose, use > /dev/null";
        // Some programs discard a child's output in a way that looks the same. Without a job, that loses nothing.
        if args.job.is_some() {
            return Err(Failure::new(Exit::Stopped, problem));
        }
        say(format_args!("warning: {problem}"));
    }
    let exporter = match args.metrics {
        Some(address) => Some(metrics.serve(address).await?),
        None => None,
    };
    if let Some(exporter) = &exporter {
        say(format_args!("metrics on {}", exporter.address));
    }
    if args.follow {
        // On a Cluster, the wait for each slot takes a connection.
        _ = rlimit::increase_nofile_limit(1024);
    }
    let prepared = Prepared::open(replay, options, stop).await?;
    let summary_file = Output::optional(args.summary.as_deref())?;
    let narrator = Arc::new(Narrator::new(&args, zone, metrics));
    let shared = narrator.clone();
    let outcome = prepared.run(move |summary| shared.progress(summary)).await;
    Ok(narrator.conclude(&args, outcome, summary_file))
}

/// The settings for a job's server. The credentials in `flags` go only to the server that they name.
pub(crate) fn reach(flags: &ServerArgs, server: &Target) -> Result<ClientBuilder, Error> {
    let builder = || {
        let is_named = flags.target(&flags.builder()?.build()?)?.is_same(server);
        if is_named { flags.builder() } else { flags.for_url(&server.url()).builder() }
    };
    builder().map_err(refused)
}

/// Removes a job, and its checkpoint on the target with the credentials that `flags` has.
pub(crate) async fn forget(job: Job, flags: &ServerArgs) -> Result<(), Failure> {
    if let Some(error) = streams::forget(job, |server| reach(flags, server)).await? {
        say(format_args!(
            "warning: the job's checkpoint stays on its target ({error}); the next job of this name there removes it"
        ));
    }
    Ok(())
}

fn refused(failure: Failure) -> Error {
    Error::refused(failure.message)
}

pub(crate) fn server(flags: ServerArgs, client: Client) -> Server {
    Server { client, target: Box::new(move |client| flags.target(client).map_err(refused)) }
}

fn check(args: &Args) -> Result<(), Failure> {
    if args.once {
        return Err(Failure::usage(
            "replay has no --once; with --job NAME, running it again goes on where it stopped",
        ));
    }
    let state = args.state.path().ok();
    check_distinct(&[
        ("the state file", state.as_deref()),
        ("--archive", args.window.archive.as_deref()),
        ("--from", args.from.as_deref()),
        ("--out", args.sink.out.as_deref()),
        ("--db", args.sink.db.as_deref().map(AsRef::as_ref)),
        ("--dead-letter", args.delivery.dead_letter.as_deref()),
        ("--summary", args.summary.as_deref()),
    ])?;
    if let Some(path) = &args.sink.out {
        check_replaceable(path)?;
    }
    for path in [&args.delivery.dead_letter, &args.summary].into_iter().flatten() {
        check_output(path)?;
    }
    let outputs = [&args.sink.out, &args.summary, &args.delivery.dead_letter];
    let outputs: Vec<&Path> = outputs.into_iter().filter_map(Option::as_deref).collect();
    state.map_or(Ok(()), |state| streams::spare_archives(&state, args.job.as_deref(), &outputs))?;
    if let Some(path) = &args.window.archive
        && path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
    {
        say(format_args!("warning: the archive {} is empty", path.display()));
    }
    args.sink.check(args.delivery.concurrency, &args.durability, &args.filter)
}

fn settings(args: &Args, client: &Client, zone: &Zone) -> Result<Replay, Failure> {
    let (window, delivery) = (&args.window, &args.delivery);
    let point = |flag: &str, text: &Option<String>| {
        let point = text.as_deref().map(|text| zone.parse(text)).transpose();
        point.map_err(|error| Failure::usage(format_args!("{flag} {error}")))
    };
    let mut range = point("--since", &window.since)?.into_iter().fold(Window::all(), Window::since);
    range = point("--until", &window.until)?.into_iter().fold(range, Window::until);
    range = point("--through", &window.through)?.into_iter().fold(range, Window::through);

    let mut replay = (args.streams().replay(client, range))
        .concurrency(delivery.concurrency.into())
        .page_entries(size(delivery.count));
    replay = args.filter.apply(replay);
    if let Some(field) = &window.event_time {
        replay = replay.event_time(field, window.lateness.unwrap_or_default(), zone.clone());
    }
    replay = window.archive.iter().fold(replay, Replay::archive);
    replay = delivery.source.iter().fold(replay, Replay::source);

    replay = delivery.order_by.iter().fold(replay, Replay::order_by);
    replay = delivery.outage_after.map(size).into_iter().fold(replay, Replay::outage_after);
    Ok(delivery.rate.into_iter().fold(replay, Replay::rate))
}
