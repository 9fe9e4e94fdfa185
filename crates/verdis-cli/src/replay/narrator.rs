//! What a replay says: its window, its progress, its summary and the next step.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;
use serde_json::{Value, json};
use verdis::Cause;
use verdis::replay::{Gap, StreamId, Summary, Zone};
use verdis_tools::replay::{Ending, Outcome};

use super::Args;
use crate::exit::Exit;
use crate::next_step::suggest;
use crate::output::{Output, plural, printable_bytes, say, write_summary};

const BAR_STEPS: u16 = 1000;

#[derive(Clone)]
pub(super) struct Narrator {
    zone: Zone,
    key: String,
    lateness: Option<Duration>,
    /// Entries on a terminal would scroll a bar away.
    shows_bar: bool,
    bar: Arc<OnceLock<ProgressBar>>,
    log: Arc<OnceLock<crate::progress::Log>>,
}

impl Narrator {
    pub(super) fn new(args: &Args, zone: Zone) -> Self {
        Self {
            zone,
            key: printable_bytes(args.key.as_encoded_bytes()),
            lateness: args
                .window
                .event_time
                .as_ref()
                .map(|_| args.window.lateness.unwrap_or_default()),
            shows_bar: !args.sink.writes_to_stdout()
                || args.dry_run
                || !std::io::IsTerminal::is_terminal(&std::io::stdout()),
            bar: Arc::default(),
            log: Arc::default(),
        }
    }

    pub(super) fn progress(&self, summary: &Summary) {
        let bar = self.bar.get_or_init(|| {
            self.announce(summary);
            if self.shows_bar {
                crate::progress::bar(BAR_STEPS.into())
            } else {
                ProgressBar::hidden()
            }
        });
        self.log.get_or_init(|| {
            let bar = bar.clone();
            crate::progress::log(move || format!("{}%", bar.position() / 10))
        });
        bar.set_position((summary.progress() * f64::from(BAR_STEPS)) as u64);
        if !bar.is_hidden() {
            bar.set_message(plural(summary.delivered(), "entry"));
        }
    }

    fn announce(&self, summary: &Summary) {
        let end = summary.window_end().map(|id| match id.sequence() {
            u64::MAX => ("until", StreamId::new(id.millis().saturating_add(1), 0)),
            _ => ("through", id),
        });
        let window = |zone: &Zone| {
            let start = summary
                .window_start()
                .map_or_else(|| "the first entry".to_owned(), |id| time(zone, id));
            let end = end.map_or_else(
                || "through the last".to_owned(),
                |(word, id)| format!("{word} {}", time(zone, id)),
            );
            format!("from {start} {end}")
        };
        say(format_args!("window of {}: {} ({})", self.key, window(&self.zone), self.zone));
        if window(&self.zone) != window(&Zone::utc()) {
            say(format_args!("  in UTC: {}", window(&Zone::utc())));
        }
        let ids = summary.ids();
        match (ids.is_empty(), end) {
            (false, _) => say(format_args!("  as ids: {} through {}", ids.start(), ids.end())),
            (true, Some((word, id))) => say(format_args!("  as ids: {} {word} {id}", ids.start())),
            (true, None) => say(format_args!("  as ids: from {}", ids.start())),
        }
        if let Some(reached) = summary.went_back_from() {
            say(format_args!(
                "warning: the job had come to {reached}, but the target's checkpoint is at {}, as after a failover or a restore; going on from there",
                summary.position()
            ));
        }
        if summary.is_resumed() && summary.is_finished() {
            say("the job has already finished; --catch-up extends it to the present");
        } else if summary.is_resumed() {
            say(format_args!("resuming after {}", summary.position()));
        }
        let is_open = |id: StreamId| {
            let closes =
                id.time().and_then(|time| time.checked_add(self.lateness.unwrap_or_default()));
            closes.is_none_or(|closes| closes > SystemTime::now())
        };
        if summary.window_end().is_some_and(is_open) {
            let what = if self.lateness.is_some() { "end plus the lateness" } else { "end" };
            say(format_args!(
                "warning: the window's {what} is still in the future; entries that come later are not replayed"
            ));
        }
    }

    pub(super) fn conclude(&self, args: &Args, outcome: Outcome, file: Option<Output>) -> Exit {
        self.bar.get().inspect(|bar| bar.finish_and_clear());
        let Outcome { ending, summary: started, error, never_bound, listed } = outcome;
        let summary = &started.clone().unwrap_or_default();
        let exit = match ending {
            Ending::Done => Exit::Done,
            Ending::NotDurable => Exit::NotDurable,
            Ending::Early(kind) => kind.into(),
        };
        for name in never_bound {
            say(format_args!("warning: no entry had a field {name}, so :{name} was always NULL"));
        }
        summary.gaps().iter().for_each(say);
        if let Some(error) = error.filter(|error| error.cause() != Cause::Gap) {
            say(format_args!("verdis: {}: {error}", self.key));
        }
        if started.is_some() {
            self.remark(args, summary);
            say(totals(args, summary));
            advise(args, summary, exit);
        } else if exit == Exit::Stopped {
            suggest("to try again", &[], &[]);
        }
        exit.and(write_summary(file, &to_json(summary, args.dry_run)))
            .and(listed.map_err(Into::into))
    }

    fn remark(&self, args: &Args, summary: &Summary) {
        if let (count, Some(first)) = (summary.unreadable(), summary.first_unreadable()) {
            say(format_args!(
                "warning: left out {} whose event time is missing or unreadable, first {first}",
                plural(count, "entry")
            ));
        }
        if let Some(greatest) = summary.greatest_lateness() {
            let is_over = Some(greatest) > self.lateness;
            let caution = if is_over {
                "; that is over --lateness, so later events of the window may have been missed"
            } else {
                ""
            };
            let greatest =
                jiff::SignedDuration::try_from(greatest).unwrap_or(jiff::SignedDuration::MAX);
            say(format_args!("the greatest lateness seen is {greatest:#}{caution}"));
        }
        if !summary.is_provable() && args.window.archive.is_some() {
            say(
                "note: the window cannot be proved complete: the archive may not hold all that the stream has lost",
            );
        } else if !summary.is_provable() {
            say(
                "note: this server cannot prove that no entry is missing: it is older than Redis 7.0, or XTRIM ... ACKED may have removed entries, which leaves no trace",
            );
        }
        if summary.is_durable() == Some(false) {
            say("written, but not as durably as asked");
        }
        if let Some(path) =
            args.delivery.dead_letter.as_ref().filter(|_| summary.failed() > 0 && !args.dry_run)
        {
            say(format_args!(
                "warning: {} failed and went to {}",
                plural(summary.failed(), "entry"),
                path.display()
            ));
        }
        if args.dry_run && summary.failed() > 0 {
            say(format_args!(
                "warning: {} would fail for lack of a key field",
                plural(summary.failed(), "entry")
            ));
        }
        if summary.delivered() + summary.failed() == 0
            && summary.is_finished()
            && !summary.is_resumed()
        {
            let place = |id: &StreamId| format!("{} ({id})", time(&self.zone, *id));
            match summary.stream_ids() {
                Some(ids) => say(format_args!(
                    "nothing matched; the stream's entries lie from {} to {}",
                    place(ids.start()),
                    place(ids.end())
                )),
                None => say("nothing matched; the stream is empty"),
            }
        }
    }
}

fn time(zone: &Zone, id: StreamId) -> String {
    id.time().and_then(|time| zone.format(time)).unwrap_or_else(|| id.to_string())
}

fn totals(args: &Args, summary: &Summary) -> String {
    let (delivered, duplicates, filtered) =
        (summary.delivered(), summary.duplicates(), summary.filtered());
    let verb = if args.dry_run { "would be delivered" } else { "delivered" };
    let last = summary.last_id().map(|id| format!("; the last is {id}")).unwrap_or_default();
    format!(
        "{} {verb}, {}, {filtered} filtered{last}",
        plural(delivered, "entry"),
        plural(duplicates, "duplicate")
    )
}

fn advise(args: &Args, summary: &Summary, exit: Exit) {
    if summary.is_finished() || args.dry_run {
        return;
    }
    let (advice, added): (_, &[&str]) = match exit {
        Exit::Gap => ("to go on without the missing entries", &["--allow-gap"]),
        Exit::Failed if summary.is_stuck_on_an_entry() => {
            ("once the cause is mended, or with --dead-letter FILE added, go on", &[])
        }
        Exit::Failed if summary.is_outage_suspected() => (
            "once the cause is mended, or with a higher --outage-after if the entries are at fault, go on",
            &[],
        ),
        Exit::Failed => ("once the cause is mended, go on", &[]),
        _ => ("to go on", &[]),
    };
    if args.job.is_some() {
        return suggest(advice, &[], added);
    }
    // Without a job, the way on is a new replay of the remaining ids. That would not know the window of
    // event times or the keys seen, and it would overwrite --out.
    if exit == Exit::Unknown
        || args.window.event_time.is_some()
        || args.sink.out.is_some()
        || !args.delivery.key_field.is_empty()
    {
        let name = format!("replay-{:06x}", fastrand::u32(..1 << 24));
        let advice = "this run cannot be resumed; undo what it delivered, and start again as a job";
        return suggest(advice, &[], &[added, &["--job", &name]].concat());
    }
    if summary.position() >= *summary.ids().end() {
        return say(
            "all that there is was delivered; check the key's spelling and the database number",
        );
    }
    let (position, through) = (summary.position(), summary.ids().end().to_string());
    let next = match position.sequence().checked_add(1) {
        Some(sequence) => StreamId::new(position.millis(), sequence),
        None => StreamId::new(position.millis().saturating_add(1), 0),
    };
    let range = ["--since", &next.to_string(), "--through", &through];
    suggest(advice, &["--since", "--until", "--through"], &[&range, added].concat());
}

fn to_json(summary: &Summary, is_dry: bool) -> Value {
    let gap = |gap: &Gap| {
        let certainty = if gap.is_certain() { "certain" } else { "possible" };
        json!({ "after": gap.after().to_string(), "before": gap.before().to_string(), "certainty": certainty, "replaced": gap.is_replaced() })
    };
    json!({
        "delivered": if is_dry { 0 } else { summary.delivered() },
        "would_deliver": is_dry.then(|| summary.delivered()),
        "duplicates": summary.duplicates(),
        "filtered": summary.filtered(),
        "unreadable": summary.unreadable(),
        "failed": summary.failed(),
        "last_id": summary.last_id().filter(|_| !is_dry).map(|id| id.to_string()),
        "gaps": summary.gaps().iter().map(gap).collect::<Value>(),
        "finished": summary.is_finished(),
        "provable": summary.is_provable(),
        "greatest_lateness_ms": summary.greatest_lateness().map(|lateness| lateness.as_millis() as u64),
    })
}
