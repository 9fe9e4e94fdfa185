//! What to do after a replay that has left something undone.

use verdis::internal::ReplayDetails;
use verdis::replay::{StreamId, Summary};

use super::Args;
use crate::exit::Exit;
use crate::next_step::suggest;
use crate::output::{plural, say};

/// A job passes such entries, so every later run reminds of them.
pub(super) fn remind_of_partly_failed(summary: &Summary) {
    const SHOWN: usize = 10;
    let ids = summary.partly_failed();
    let shown = Vec::from_iter(ids.iter().take(SHOWN).map(StreamId::to_string)).join(", ");
    let (subject, whose) = match ids.len() {
        0 => return,
        1 => (format!("entry {shown}"), "its"),
        2..=SHOWN => (format!("entries {shown}"), "their"),
        _ => (format!("entries {shown} and others"), "their"),
    };
    say(format_args!(
        "warning: {subject} applied only in part, and will not run again; unless that has been done, run {whose} missing commands by hand"
    ));
}

/// For a Cluster that has lost entries which the checkpoint has passed.
pub(super) fn advise_on_loss(args: &Args) {
    let start_over = match &args.job {
        Some(job) => {
            let name = shlex::try_quote(job).unwrap_or_default();
            format!("start over after: verdis jobs {name} --forget")
        }
        None => "start over".to_owned(),
    };
    say(format_args!(
        "running it again cannot repair that; unless the node can be restored, undo what it wrote on all nodes, and {start_over}"
    ));
    if args.job.is_some() && !args.window.allow_gap {
        say("if the stream has lost those entries, --allow-gap goes on without them");
    }
}

pub(super) fn advise(args: &Args, summary: &Summary, exit: Exit) {
    if summary.is_finished() || args.dry_run {
        return;
    }
    let (advice, added): (_, &[&str]) = match exit {
        Exit::Gap => ("to go on without the missing entries", &["--allow-gap"]),
        // Without a dead letter, only an entry that applied in part counts as failed.
        Exit::Failed if ReplayDetails::of(summary).is_stuck_on_an_entry && summary.failed() > 0 => {
            ("to go on with the entries after it", &[])
        }
        Exit::Failed if ReplayDetails::of(summary).is_stuck_on_an_entry => {
            ("once the cause is fixed, or with --dead-letter FILE added, go on", &[])
        }
        Exit::Failed if ReplayDetails::of(summary).is_outage_suspected => (
            "once the cause is fixed, or with a higher --outage-after if the entries are at fault, go on",
            &[],
        ),
        Exit::Failed => ("once the cause is fixed, go on", &[]),
        _ => ("to go on", &[]),
    };
    if args.job.is_some() {
        return suggest(advice, &[], added);
    }
    if summary.applied_ahead() > 0 {
        let applied = plural(summary.delivered() + summary.applied_ahead(), "entry");
        return say(format_args!(
            "this run cannot be resumed, and another would repeat the {applied} that applied; undo them first, and give the next run --job NAME"
        ));
    }
    let has_one_position = args.from.is_none() && !args.merges();
    if args.follow && exit == Exit::Done && !has_one_position {
        return say("without --job, the next run cannot go on from here");
    }
    // Without a job, the way on is a new replay of the remaining ids. That would not know the window of
    // event times or the keys seen, and it would overwrite --out. Nor does one id say how far several
    // streams or a file have come.
    if exit == Exit::Unknown
        || !has_one_position
        || args.window.event_time.is_some()
        || args.sink.out.is_some()
        || !args.delivery.key_field.is_empty()
    {
        let name = format!("replay-{:06x}", fastrand::u32(..1 << 24));
        let advice = "this run cannot be resumed; undo what it delivered, and start again as a job";
        return suggest(advice, &[], &[added, &["--job", &name]].concat());
    }
    if summary.position() >= *summary.ids().end() && !args.follow {
        return say(
            "all that there is was delivered; check the key's spelling and the database number",
        );
    }
    let (position, through) = (summary.position(), summary.ids().end().to_string());
    let next = match position.sequence().checked_add(1) {
        Some(sequence) => StreamId::new(position.millis(), sequence),
        None => StreamId::new(position.millis().saturating_add(1), 0),
    };
    if args.follow {
        return suggest(advice, &["--since"], &[&["--since", &next.to_string()], added].concat());
    }
    let range = ["--since", &next.to_string(), "--through", &through];
    suggest(advice, &["--since", "--until", "--through"], &[&range, added].concat());
}
