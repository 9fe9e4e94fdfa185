//! `verdis consume`.

mod args;

use std::path::Path;

use serde_json::{Value, json};
use verdis::consume::{Consume, Incomplete, Notice, Summary};
use verdis::internal::{OWN_STREAM, Stop, consumer_failure};
use verdis::replay::sink::{BoxSink, JsonLines};
use verdis::{Cause, Client};

use crate::exit::{Exit, Failure};
use crate::metrics::{Delivery, measure};
use crate::next_step::suggest;
use crate::output::{
    Output, check_distinct, check_output, plural, printable_bytes, say, write_summary,
};
use crate::streams::dead_letter::{self, SharedFile};
use crate::streams::{Destination, Server, configure, gap_json, stdout};
use crate::values::size;

pub(crate) use args::Args;

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    check(&args)?;
    let receipts = args.prefix.receipts().assume_no_eviction(args.assume_no_eviction);
    let source = Server::new(args.server.clone(), receipts, args.durability.clone())?;
    let target = source.or_at(args.sink.to_url.as_deref())?;
    let stop = crate::stop::on_signals()?;
    let (metrics, _exporter) = Delivery::start(args.metrics).await?;
    // On a Cluster, the wait for each slot takes a connection.
    _ = rlimit::increase_nofile_limit(1024);
    let summary_file = Output::optional(args.summary.as_deref())?;
    let shared = metrics.clone();
    let mut consume = settings(&args, &source.client, &stop)
        .on_progress(move |summary| measure!(shared, summary, true));
    let log = crate::progress::log(move || crate::progress::figures(&metrics));
    // The library cannot tell that two clients lead to one server.
    let is_read = |key: &Vec<u8>| {
        key == OWN_STREAM || args.keys.iter().any(|own| own.as_encoded_bytes() == key)
    };
    if args.sink.streams_written().iter().any(is_read) && target.is_same(&source).await? {
        return Err(Failure::usage(
            "the target is a stream that is consumed, so each entry would come back for ever",
        ));
    }
    // A replay's file starts afresh, which would lose the entries that earlier runs acknowledged.
    let file = |path: &Path| match args.dry_run {
        true => Ok(BoxSink::new(JsonLines::new(std::io::sink()))),
        false => Ok(BoxSink::new(JsonLines::new(SharedFile::open(path)?))),
    };
    let redis = (&target.client, args.durability.durability());
    let mut destination = Destination::new(&args.sink, redis, &args.filter.optional, file, stop)?;
    if let Some(path) = args.failures.dead_letter.as_ref().filter(|_| !args.dry_run) {
        consume = consume.dead_letter(dead_letter::open(path)?);
    }
    let sink = destination.sink();
    let result =
        if args.dry_run { consume.dry_run_for(sink).await } else { consume.run(sink).await };
    drop(log);
    Ok(conclude(&args, &result, &destination, summary_file))
}

fn check(args: &Args) -> Result<(), Failure> {
    let (out, dead_letter) = (&args.sink.out, &args.failures.dead_letter);
    check_distinct(&[
        ("--out", out.as_deref()),
        ("--db", args.sink.db.as_deref().map(Path::new)),
        ("--dead-letter", dead_letter.as_deref()),
        ("--summary", args.summary.as_deref()),
    ])?;
    for path in [out, dead_letter].into_iter().flatten() {
        check_output(path)?;
    }
    args.sink.check(args.delivery.concurrency, &args.durability, &args.filter)?;
    let prints = args.sink.prints() && !args.dry_run;
    if prints && out.is_none() {
        return Err(Failure::usage(
            "there is no sink, so the entries would be printed and acknowledged; give --command, --to-stream, --sql, --post, --exec or --out FILE, look with --dry-run, or print them on purpose with --out -",
        ));
    }
    if prints && stdout::is_closed() {
        return Err(Failure::new(
            Exit::Stopped,
            "stdout is closed, so entries would be acknowledged that nobody got; to discard them on purpose, use > /dev/null",
        ));
    }
    Ok(())
}

fn settings(args: &Args, client: &Client, stop: &Stop) -> Consume {
    let (failures, delivery) = (&args.failures, &args.delivery);
    let mut consume = client
        .consume(args.keys.iter().map(|key| key.as_encoded_bytes()), &args.group)
        .change_filter(args.change_filter)
        .change_order(delivery.change_order)
        .claim_after(args.claim_after)
        .max_deliveries(failures.max_deliveries)
        .drain(args.drain)
        .allow_gap(args.allow_gap)
        .on_notice(tell);
    if let Some(key) = &failures.dead_letter_stream {
        consume = consume.dead_letter_stream(key.as_encoded_bytes());
    }
    consume = args.consumer.iter().fold(consume, Consume::consumer);
    consume = failures.outage_after.map(size).into_iter().fold(consume, Consume::outage_after);
    consume = failures.give_up_after.into_iter().fold(consume, Consume::give_up_after);
    consume = delivery.remember_keys.into_iter().fold(consume, Consume::remember_keys);
    configure!(Consume, consume, args, stop)
}

fn tell(notice: Notice<'_>) {
    match notice.stream() {
        Some(stream) => say(format_args!("{}: {notice}", printable_bytes(stream))),
        None => say(notice),
    }
}

fn exit_of(args: &Args, result: &Result<Summary, Incomplete>) -> Exit {
    let tried = |summary: &Summary| summary.delivered() + summary.failed();
    match result {
        Err(incomplete) => match Exit::of(incomplete.error()) {
            _ if incomplete.error().cause() == Cause::RolledBack => Exit::Unknown,
            // A refusal would say that nothing was written.
            Exit::Usage if incomplete.summary().map_or(0, tried) > 0 => Exit::Stopped,
            exit => exit,
        },
        Ok(summary) if args.dry_run && summary.gap_count() > 0 && !args.allow_gap => Exit::Gap,
        Ok(_) if args.dry_run || !args.drain => Exit::Done,
        Ok(summary) if summary.is_drained() => Exit::Done,
        Ok(summary) if args.delivery.limit.is_some_and(|limit| tried(summary) >= limit) => {
            Exit::Done
        }
        Ok(_) => Exit::Stopped,
    }
}

fn conclude(
    args: &Args,
    result: &Result<Summary, Incomplete>,
    destination: &Destination,
    file: Option<Output>,
) -> Exit {
    let exit = exit_of(args, result);
    let started = result.as_ref().map_or_else(Incomplete::summary, Some);
    destination.warn_of_absent(started.into_iter().flat_map(Summary::absent_fields));
    if let Err(error) = result {
        say(format_args!("verdis: {error}"));
    }
    if let Some(summary) = started.filter(|_| args.dry_run) {
        tell_preview(summary);
    } else if let Some(summary) = started {
        say(format_args!(
            "{} delivered, {}, {} filtered, {} failed, {} claimed",
            plural(summary.delivered(), "entry"),
            plural(summary.duplicates(), "duplicate"),
            summary.filtered(),
            summary.failed(),
            summary.claimed()
        ));
        advise(args, summary, exit);
    }
    exit.and(write_summary(file, &to_json(started.unwrap_or(&Summary::default()), args.dry_run)))
}

fn tell_preview(summary: &Summary) {
    for gap in summary.gaps() {
        say(format_args!("{}: {gap}", printable_bytes(summary.stream_of(gap))));
    }
    if let Some(first) = consumer_failure(summary) {
        let failed = plural(summary.failed(), "entry");
        say(format_args!("warning: {failed} would fail; the first: {first}"));
    }
    say(format_args!(
        "{} pending and {} waiting: {} would be delivered, {}, {} filtered",
        summary.claimed(),
        summary.waiting().unwrap_or(0),
        plural(summary.delivered(), "entry"),
        plural(summary.duplicates(), "duplicate"),
        summary.filtered()
    ));
}

fn advise(args: &Args, summary: &Summary, exit: Exit) {
    // Duplicates among entries that were not pending show that the group was set back.
    if summary.duplicates() > summary.claimed() && args.delivery.key_field.is_empty() {
        say(
            "note: the group had finished the duplicates before: they applied, were filtered out or went to the dead letter. To redo dead letters, use verdis replay --from FILE, or replay their stream. A new group applies every entry again",
        );
    }
    if summary.left_pending() > 0 {
        say(
            "fix the cause, or add --dead-letter FILE or --dead-letter-stream KEY, and run it again",
        );
    }
    if exit == Exit::Stopped {
        suggest("to go on", &[], &[]);
    }
}

fn to_json(summary: &Summary, is_dry: bool) -> Value {
    let gaps = summary.gaps().iter().map(|gap| gap_json(gap, Some(summary.stream_of(gap))));
    let mut object = json!({
        "consumer": summary.consumer(),
        "delivered": if is_dry { 0 } else { summary.delivered() },
        "duplicates": summary.duplicates(),
        "filtered": summary.filtered(),
        "failed": summary.failed(),
        "left_pending": summary.left_pending(),
        "claimed": if is_dry { 0 } else { summary.claimed() },
        "outages": summary.outages(),
        "gaps": gaps.collect::<Value>(),
        "drained": summary.is_drained(),
    });
    if is_dry {
        object["would_deliver"] = summary.delivered().into();
        object["pending"] = summary.claimed().into();
        object["waiting"] = summary.waiting().into();
    }
    object
}
