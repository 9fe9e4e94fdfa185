//! `verdis replay`.

mod advice;
mod args;
mod job;
mod lag;
mod narrator;
mod sink_record;
mod source;
mod status;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use verdis::internal::{OWN_STREAM, ReplayDetails, Stop, except_stream, reading_file};
use verdis::replay::sink::{BoxSink, JsonFile};
use verdis::replay::{Incomplete, Replay, SqliteStore, Summary, Window, Zone};
use verdis::{Cause, Client, Verdict};

use self::job::ReplayJob;
use self::narrator::Narrator;
use self::source::{Rereadable, Streams};
use crate::exit::{Exit, Failure};
use crate::metrics::Delivery;
use crate::output::{Output, check_distinct, check_output, check_replaceable, say, write_summary};
use crate::streams::{Destination, Server, configure, dead_letter, stdout};
use crate::values::size;

pub(crate) use self::args::Args;
pub(crate) use self::job::forget;
pub(crate) use self::lag::{Standing, standings};

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    check(&args)?;
    let (zone, args) = (zone(&args)?, Arc::new(args));
    let source = Server::new(args.server.clone(), args.prefix.receipts(), args.durability.clone())?;
    let target = source.or_at(args.sink.to_url.as_deref())?;
    let stop = crate::stop::on_signals()?;
    let mut replay = settings(&args, &source.client, &zone, &stop)?;
    check_stdout(&args)?;
    let (metrics, _exporter) = Delivery::start(args.metrics).await?;
    if args.follow {
        // On a Cluster, the wait for each slot takes a connection.
        _ = rlimit::increase_nofile_limit(1024);
    }
    let out = |path: &Path| Ok(BoxSink::new(JsonFile::new(path).overwrite(args.overwrite)));
    let (redis, optional) = ((&target.client, args.durability.durability()), &args.filter.optional);
    let mut destination = Destination::new(&args.sink, redis, optional, out, stop.clone())?;
    let own_streams = own_streams(&args, &source, &target).await?;
    replay = own_streams.iter().fold(replay, except_stream);
    let file = match args.from.clone() {
        Some(path) => tokio::select! {
            file = Rereadable::open(path) => Some(file?),
            () = stop.requested() => return Err(Failure::new(Exit::Stopped, "stopped")),
        },
        None => None,
    };
    replay = file.iter().map(|file| &file.path).fold(replay, reading_file);
    let mut job = None;
    if let Some(name) = &args.job {
        let state_file = args.state.path()?;
        if !args.dry_run {
            let servers = [&source, &target];
            job = Some(ReplayJob::open(name, &args, servers, own_streams, &mut destination).await?);
        }
        if state_file.exists() {
            replay = replay.store(SqliteStore::open(state_file)?);
        }
        replay = replay.job(name);
    } else if !args.delivery.key_field.is_empty() {
        replay = replay.store(SqliteStore::temporary()?);
    }
    if let Some(path) = args.delivery.dead_letter.as_ref().filter(|_| !args.dry_run) {
        replay = replay.dead_letter(dead_letter::open(path)?);
    }
    let summary_file = Output::optional(args.summary.as_deref())?;

    let observers = Arc::new(Mutex::new((Narrator::new(args.clone(), zone, metrics), job)));
    let shared = observers.clone();
    let replay = replay.on_progress(move |summary| {
        let (narrator, job) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        narrator.progress(summary);
        if let Some(job) = job {
            job.progress(summary);
        }
    });
    let sink = destination.sink();
    let result = if args.dry_run { replay.dry_run_for(sink).await } else { replay.run(sink).await };
    let (exit, started) =
        (exit_of(&args, &result), result.as_ref().map_or_else(Incomplete::summary, Some));
    let (narrator, job) = &mut *observers.lock().unwrap_or_else(PoisonError::into_inner);
    let listed = job.take().zip(started).map_or(Ok(()), |(job, summary)| job.end(summary, exit));
    narrator.conclude(started, result.as_ref().err().map(Incomplete::error), exit, &destination);
    let json = narrator::to_json(started.unwrap_or(&Summary::default()), &args);
    Ok(exit.and(write_summary(summary_file, &json)).and(listed.map_err(Into::into)))
}

fn exit_of(args: &Args, result: &Result<Summary, Incomplete>) -> Exit {
    let summary = match result {
        Ok(summary) => summary,
        Err(incomplete) => {
            let error = incomplete.error();
            return match Exit::of(error) {
                _ if error.verdict() == Some(Verdict::Unknown) => Exit::Unknown,
                _ if error.cause() == Cause::RolledBack => Exit::Unknown,
                // A refusal would say that nothing was written.
                Exit::Usage if incomplete.summary().map_or(0, Summary::delivered) > 0 => {
                    Exit::Stopped
                }
                exit => exit,
            };
        }
    };
    let tried = summary.delivered() + summary.failed();
    let is_at_limit = args.delivery.limit.is_some_and(|limit| tried >= limit);
    // A stop is how a follower ends. But without a job, nothing would deliver what it left.
    let has_left_nothing = ReplayDetails::of(summary).has_caught_up && summary.outage().is_none();
    let has_followed = args.follows()
        && ReplayDetails::of(summary).window_end.is_none()
        && (args.job.is_some() || has_left_nothing);
    if !summary.is_finished() && !is_at_limit && !has_followed {
        Exit::Stopped
    } else if args.dry_run && !summary.gaps().is_empty() && !args.window.allow_gap {
        Exit::Gap
    } else if summary.is_durable() == Some(false) {
        Exit::NotDurable
    } else {
        Exit::Done
    }
}

/// The streams that the sink writes, if they are on the server that is read. Reading them too would never end.
async fn own_streams(
    args: &Args,
    source: &Server,
    target: &Server,
) -> Result<Vec<Vec<u8>>, Failure> {
    let (keys, streams) = (args.sink.streams_written(), args.streams());
    let is_followed = args.follow && keys.iter().any(|key| streams.lists(key) || key == OWN_STREAM);
    let may_match = !keys.is_empty() && matches!(streams, Streams::Matching(_));
    if !(is_followed || may_match) || !target.is_same(source).await? {
        return Ok(Vec::new());
    }
    if is_followed {
        return Err(Failure::usage(
            "the target is a stream that is followed, so its copies would be copied without end",
        ));
    }
    Ok(keys)
}

fn zone(args: &Args) -> Result<Zone, Failure> {
    let named =
        |name| Zone::named(name).map_err(|error| Failure::usage(format_args!("--tz {error}")));
    let zone = args.window.tz.as_deref().map_or_else(|| Ok(Zone::system()?), named)?;
    if let Some(path) = &args.from
        && !path.exists()
        && path.to_str().is_some_and(|text| zone.parse(text).is_ok())
    {
        let path = path.display();
        return Err(Failure::usage(format_args!(
            "there is no file {path}; --from takes a file, and --since a time"
        )));
    }
    Ok(zone)
}

fn check_stdout(args: &Args) -> Result<(), Failure> {
    if args.sink.prints() && !args.dry_run && stdout::is_closed() {
        let problem = "stdout is closed, so nobody gets the entries; to discard them on purpose, use > /dev/null";
        // Some programs discard a child's output in a way that looks the same. Without a job, that loses nothing.
        if args.job.is_some() {
            return Err(Failure::new(Exit::Stopped, problem));
        }
        say(format_args!("warning: {problem}"));
    }
    Ok(())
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
    state.map_or(Ok(()), |state| job::spare_archives(&state, args.job.as_deref(), &outputs))?;
    if let Some(path) = &args.window.archive
        && path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
    {
        say(format_args!("warning: the archive {} is empty", path.display()));
    }
    args.sink.check(args.delivery.concurrency, &args.durability, &args.filter)
}

fn settings(args: &Args, client: &Client, zone: &Zone, stop: &Stop) -> Result<Replay, Failure> {
    let (window, delivery) = (&args.window, &args.delivery);
    let point = |flag: &str, text: &Option<String>| {
        let point = text.as_deref().map(|text| zone.parse(text)).transpose();
        point.map_err(|error| Failure::usage(format_args!("{flag} {error}")))
    };
    let mut range = point("--since", &window.since)?.into_iter().fold(Window::all(), Window::since);
    range = point("--until", &window.until)?.into_iter().fold(range, Window::until);
    range = point("--through", &window.through)?.into_iter().fold(range, Window::through);

    let mut replay = (args.streams().replay(client, range))
        .allow_gap(window.allow_gap)
        .catch_up(args.catch_up)
        .follow(args.follow);
    if let Some(field) = &window.event_time {
        replay = replay.event_time(field, window.lateness.unwrap_or_default(), zone.clone());
    }
    replay = window.archive.iter().fold(replay, Replay::archive);
    replay = delivery.outage_after.map(size).into_iter().fold(replay, Replay::outage_after);
    Ok(configure!(Replay, replay, args, stop))
}
