//! `verdis replay`.

mod args;
mod dead_letter;
mod exec;
mod job;
mod narrator;
mod sink;

use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use args::Args;
pub(crate) use job::forget;
use verdis::Client;
use verdis::replay::{Replay, SqliteStore, Summary, Window, Zone};

use self::job::ReplayJob;
use self::narrator::Narrator;
use self::sink::Destination;
use crate::exit::{Exit, Failure};
use crate::output::{Output, check_distinct, say};
use crate::values::size;
use verdis_tools::Stop;

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    check(&args)?;
    let zone = match &args.window.tz {
        Some(name) => {
            Zone::named(name).map_err(|error| Failure::usage(format_args!("--tz {error}")))?
        }
        None => Zone::system()?,
    };
    let client = args.server.builder()?.receipts(args.prefix.receipts()).build()?;
    let stop = crate::stop::on_signals()?;
    let mut replay = settings(&args, &client, &zone, stop.clone())?;
    let mut destination = Destination::new(&args, &client, stop)?;
    let job = match args.job.as_ref().filter(|_| !args.dry_run) {
        Some(name) => Some(ReplayJob::open(name, &args, &client, &mut destination).await?),
        None => None,
    };
    replay = match &job {
        Some(job) => replay.job(job.name()).store(job.store()?),
        None if args.delivery.key_field.is_empty() => replay,
        None => replay.store(SqliteStore::temporary()?),
    };
    if let Some(path) = args.delivery.dead_letter.as_ref().filter(|_| !args.dry_run) {
        replay = replay.dead_letter(dead_letter::open(path)?);
    }
    let summary_file = Output::optional(args.summary.as_deref())?;

    let watchers = Arc::new(Mutex::new((Narrator::new(&args, zone), job)));
    let shared = watchers.clone();
    let replay = replay.on_progress(move |summary: &Summary| {
        let (narrator, job) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        narrator.progress(summary);
        job.iter_mut().for_each(|job| job.progress(summary));
    });
    let result = if args.dry_run { replay.dry_run().await } else { destination.run(replay).await };

    let (narrator, job) = &mut *watchers.lock().unwrap_or_else(PoisonError::into_inner);
    let exit = narrator.conclude(&args, &result, summary_file);
    Ok(job.as_mut().map_or(exit, |job| exit.and(job.end(&result, exit))))
}

fn check(args: &Args) -> Result<(), Failure> {
    let state = args.state.path().ok();
    check_distinct(&[
        ("the state file", state.as_deref()),
        ("--archive", args.window.archive.as_deref()),
        ("--out", args.sink.out.as_deref()),
        ("--db", args.sink.db.as_deref().map(AsRef::as_ref)),
        ("--dead-letter", args.delivery.dead_letter.as_deref()),
        ("--summary", args.summary.as_deref()),
    ])?;
    job::spare_archives(args)?;
    if let Some(path) = &args.window.archive
        && path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
    {
        say(format_args!("warning: the archive {} is empty", path.display()));
    }
    let sink = &args.sink;
    if args.delivery.concurrency > 1
        && (sink.out.is_some() || sink.to_stream.is_some() || sink.sql.is_some())
    {
        return Err(Failure::usage(
            "--concurrency is for --post and --exec; an exactly-once sink commits a page at a time",
        ));
    }
    if args.durability.durability().is_some() && sink.to_stream.is_none() {
        return Err(Failure::usage("--wait-replicas and --wait-aof are for --to-stream"));
    }
    Ok(())
}

fn settings(args: &Args, client: &Client, zone: &Zone, stop: Stop) -> Result<Replay, Failure> {
    let (window, delivery) = (&args.window, &args.delivery);
    let point = |flag: &str, text: &Option<String>| {
        let point = text.as_deref().map(|text| zone.parse(text)).transpose();
        point.map_err(|error| Failure::usage(format_args!("{flag} {error}")))
    };
    let mut range = point("--since", &window.since)?.into_iter().fold(Window::all(), Window::since);
    range = point("--until", &window.until)?.into_iter().fold(range, Window::until);
    range = point("--through", &window.through)?.into_iter().fold(range, Window::through);

    let mut replay = client
        .replay(args.key.as_encoded_bytes(), range)
        .allow_gap(window.allow_gap)
        .catch_up(args.catch_up)
        .concurrency(delivery.concurrency.into())
        .page_entries(size(delivery.count))
        .stop_on(async move { stop.requested().await });
    replay = window
        .conditions
        .iter()
        .fold(replay, |replay, (field, value)| replay.field_equals(field, value));
    if let Some(field) = &window.event_time {
        replay = replay.event_time(field, window.lateness.unwrap_or_default(), zone.clone());
    }
    replay = window.archive.iter().fold(replay, Replay::archive);
    replay = delivery.source.iter().fold(replay, Replay::source);
    replay = delivery.key_field.iter().fold(replay, Replay::key_field);
    replay = delivery.order_by.iter().fold(replay, Replay::order_by);
    replay = delivery.rate.into_iter().fold(replay, Replay::rate);
    Ok(delivery.limit.into_iter().fold(replay, Replay::limit))
}
