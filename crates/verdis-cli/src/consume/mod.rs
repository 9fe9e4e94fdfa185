//! `verdis consume`.

mod args;

use std::path::Path;
use std::sync::Arc;

use crate::metrics::Delivery;
use crate::streams::SinkChoice;
use crate::streams::consumer::{self, Options, Outcome};
pub(crate) use args::Args;
use serde_json::{Value, json};
use verdis::Client;
use verdis::consume::{Consume, Notice, Summary};

use crate::exit::{Exit, Failure};
use crate::next_step::suggest;
use crate::output::{
    Output, check_distinct, check_output, plural, printable_bytes, say, write_summary,
};
use crate::values::size;
use verdis::internal::consumer_failure;

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    check(&args)?;
    let receipts = args.prefix.receipts().assume_no_eviction(args.assume_no_eviction);
    let client = args.server.builder()?.receipts(receipts.clone()).build()?;
    let sink = args.sink.options(
        &args.server,
        (&args.prefix, receipts),
        &args.durability,
        &client,
        &args.filter.optional,
    )?;
    let prints = matches!(sink.choice, SinkChoice::Stdout) && !args.dry_run;
    if prints && args.sink.out.is_none() {
        return Err(Failure::usage(
            "there is no sink, so the entries would be printed and acknowledged; give --command, --to-stream, --sql, --post, --exec or --out FILE, look with --dry-run, or print them on purpose with --out -",
        ));
    }
    if prints && crate::replay::stdout::is_closed() {
        return Err(Failure::new(
            Exit::Stopped,
            "stdout is closed, so entries would be acknowledged that nobody got; to discard them on purpose, use > /dev/null",
        ));
    }
    let (stop, metrics) = (crate::stop::on_signals()?, Arc::<Delivery>::default());
    let exporter = match args.metrics {
        Some(address) => Some(metrics.serve(address).await?),
        None => None,
    };
    if let Some(exporter) = &exporter {
        say(format_args!("metrics on {}", exporter.address));
    }
    // On a Cluster, the wait for each slot takes a connection.
    _ = rlimit::increase_nofile_limit(1024);
    let summary_file = Output::optional(args.summary.as_deref())?;
    let options = Options {
        consume: settings(&args, &client),
        keys: args.keys.iter().map(|key| key.as_encoded_bytes().to_vec()).collect(),
        source: crate::replay::server(args.server.clone(), client),
        sink,
        dead_letter: args.failures.dead_letter.clone(),
        drains: args.drain,
        allows_gaps: args.allow_gap,
        is_dry_run: args.dry_run,
        limit: args.delivery.limit,
        metrics: metrics.clone(),
    };
    let log = crate::progress::log(move || crate::progress::figures(&metrics));
    let outcome = consumer::run(options, stop).await?;
    drop(log);
    Ok(conclude(&args, outcome, summary_file))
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
    args.sink.check(args.delivery.concurrency, &args.durability, &args.filter)
}

fn settings(args: &Args, client: &Client) -> Consume {
    let (failures, delivery) = (&args.failures, &args.delivery);
    let mut consume = client
        .consume(args.keys.iter().map(|key| key.as_encoded_bytes()), &args.group)
        .change_filter(args.change_filter)
        .change_order(delivery.change_order)
        .claim_after(args.claim_after)
        .max_deliveries(failures.max_deliveries)
        .concurrency(delivery.concurrency.into())
        .page_entries(size(delivery.count))
        .on_notice(tell);
    consume = args.filter.apply_to_consumer(consume);
    if let Some(key) = &failures.dead_letter_stream {
        consume = consume.dead_letter_stream(key.as_encoded_bytes());
    }
    consume = args.consumer.iter().fold(consume, Consume::consumer);
    consume = failures.outage_after.map(size).into_iter().fold(consume, Consume::outage_after);
    consume = failures.give_up_after.into_iter().fold(consume, Consume::give_up_after);
    consume = delivery.source.iter().fold(consume, Consume::source);
    consume = delivery.key_field.iter().fold(consume, Consume::key_field);
    consume = delivery.remember_keys.into_iter().fold(consume, Consume::remember_keys);
    consume = delivery.order_by.iter().fold(consume, Consume::order_by);
    delivery.rate.into_iter().fold(consume, Consume::rate)
}

fn tell(notice: Notice<'_>) {
    match notice.stream() {
        Some(stream) => say(format_args!("{}: {notice}", printable_bytes(stream))),
        None => say(notice),
    }
}

fn conclude(args: &Args, outcome: Outcome, file: Option<Output>) -> Exit {
    let Outcome { ending, summary: started, error, never_bound } = outcome;
    let exit = ending.map_or(Exit::Done, Exit::from);
    for name in never_bound {
        say(format_args!("warning: no entry had a field {name}, so :{name} was always NULL"));
    }
    for name in started.iter().flat_map(Summary::absent_fields).map(printable_bytes) {
        say(format_args!("warning: no entry had a field {name}"));
    }
    if let Some(error) = error {
        say(format_args!("verdis: {error}"));
    }
    if let Some(summary) = started.as_ref().filter(|_| args.dry_run) {
        tell_preview(summary);
    } else if let Some(summary) = &started {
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
    exit.and(write_summary(file, &to_json(&started.unwrap_or_default(), args.dry_run)))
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
    if exit == Exit::Unknown && args.sink.sql.is_empty() {
        say(
            "with --wait-replicas or --wait-aof, an entry is acknowledged only once its effects are that safe",
        );
    }
    if exit == Exit::Stopped {
        suggest("to go on", &[], &[]);
    }
}

fn to_json(summary: &Summary, is_dry: bool) -> Value {
    let gaps = summary.gaps().iter().map(|gap| {
        json!({
            "stream": crate::json::bytes(summary.stream_of(gap)),
            "after": gap.after().to_string(),
            "before": gap.before().to_string(),
            "certainty": if gap.is_certain() { "certain" } else { "possible" },
        })
    });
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
