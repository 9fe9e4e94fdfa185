//! What a replay says: its window, its progress, its summary and the next step.

use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Value, json};
use verdis::Cause;
use verdis::internal::{ReplayDetails, is_beyond_repair};
use verdis::replay::{Gap, StreamId, Summary, Zone};

use super::Args;
use super::advice::{advise, advise_on_loss, remind_of_partly_failed};
use super::status::Status;
use crate::exit::Exit;
use crate::metrics::Delivery;
use crate::next_step::suggest;
use crate::output::{plural, printable_bytes, say};
use crate::streams::{Destination, gap_json};

const STREAMS_SHOWN: usize = 8;

pub(super) struct Narrator {
    args: Arc<Args>,
    zone: Zone,
    status: Status,
    has_announced: bool,
}

impl Narrator {
    pub(super) fn new(args: Arc<Args>, zone: Zone, metrics: Arc<Delivery>) -> Self {
        Self { status: Status::new(args.clone(), metrics), args, zone, has_announced: false }
    }

    pub(super) fn progress(&mut self, summary: &Summary) {
        if !self.has_announced {
            self.has_announced = true;
            self.announce(summary);
            self.warn(summary);
        }
        self.status.show(summary);
    }

    fn announce(&self, summary: &Summary) {
        let details = ReplayDetails::of(summary);
        let end = details.window_end.map(|id| match id.sequence() {
            u64::MAX => ("until", StreamId::new(id.millis().saturating_add(1), 0)),
            _ => ("through", id),
        });
        let window = |zone: &Zone| {
            let start = details
                .window_start
                .map_or_else(|| "the first entry".to_owned(), |id| time(zone, id));
            let end = end.map_or_else(
                || if self.args.follows() { "on, live" } else { "through the last" }.to_owned(),
                |(word, id)| format!("{word} {}", time(zone, id)),
            );
            format!("from {start} {end}")
        };
        let streams = match self.args.merges() {
            true => format!(" ({})", plural(summary.streams().len() as u64, "stream")),
            false => String::new(),
        };
        let (subject, zone) = (self.args.subject(), &self.zone);
        say(format_args!("window of {subject}{streams}: {} ({zone})", window(zone)));
        if self.args.pattern.is_some() && (1..=STREAMS_SHOWN).contains(&summary.streams().len()) {
            let keys = Vec::from_iter(summary.streams().map(printable_bytes));
            say(format_args!("  matching: {}", keys.join(" ")));
        }
        if window(&self.zone) != window(&Zone::utc()) {
            say(format_args!("  in UTC: {}", window(&Zone::utc())));
        }
        let ids = summary.ids();
        match (ids.is_empty(), end) {
            _ if self.args.from.is_some() => {}
            (false, _) if !self.args.follows() => {
                say(format_args!("  as ids: {} through {}", ids.start(), ids.end()))
            }
            (_, Some((word, id))) => say(format_args!("  as ids: {} {word} {id}", ids.start())),
            (_, None) => say(format_args!("  as ids: from {}", ids.start())),
        }
        if summary.is_resumed() && summary.is_finished() && self.args.from.is_some() {
            say("the job has already passed every entry of the file");
        } else if summary.is_resumed() && summary.is_finished() && end.is_some() {
            say("the job has already finished");
        } else if summary.is_resumed() && summary.is_finished() {
            say("the job has already finished; --catch-up extends it to the present");
        } else if summary.is_resumed() {
            match summary.position() {
                StreamId::MIN if summary.job_total() == 0 => say("resuming at the first entry"),
                id if id.sequence() == u64::MAX => {
                    say(format_args!("resuming at {}-0", id.millis().saturating_add(1)))
                }
                id => say(format_args!("resuming after {id}")),
            }
        }
    }

    fn warn(&self, summary: &Summary) {
        let details = ReplayDetails::of(summary);
        if details.lacks_stream {
            say(
                "warning: the file does not name its stream, so idempotency keys start with the file's name; for the original keys, give the stream's key too",
            );
        }
        if self.args.follows() && summary.streams().len() == 0 {
            say("warning: no stream matches yet; waiting for one");
        }
        for key in details.missing_streams.iter().filter(|_| self.args.follows()) {
            let hint = if key.contains(&b'*') { " (a pattern needs --match)" } else { "" };
            say(format_args!(
                "warning: there is no stream {} yet; waiting for it{hint}",
                printable_bytes(key)
            ));
        }
        let lateness = self.args.window.lateness.unwrap_or_default();
        let is_open = |id: StreamId| {
            let closes = id.time().and_then(|time| time.checked_add(lateness));
            closes.is_none_or(|closes| closes > SystemTime::now())
        };
        if details.window_end.is_some_and(is_open)
            && !self.args.follows()
            && self.args.from.is_none()
        {
            let what =
                if self.args.window.event_time.is_some() { "end plus the lateness" } else { "end" };
            say(format_args!(
                "warning: the window's {what} is still in the future; entries that come later are not replayed"
            ));
        }
    }

    /// `started` is `None` if the replay was refused before its window was known.
    pub(super) fn conclude(
        &mut self,
        started: Option<&Summary>,
        error: Option<&verdis::Error>,
        exit: Exit,
        destination: &Destination,
    ) {
        self.status.end();
        let (args, empty) = (&*self.args, Summary::default());
        let summary = started.unwrap_or(&empty);
        destination.warn_of_absent(summary.absent_fields());
        self.status.new_gaps(summary).iter().for_each(say);
        let has_lost_entries = error.is_some_and(is_beyond_repair);
        if let Some(error) = error.filter(|error| error.cause() != Cause::Gap) {
            // The errors of a file name it themselves.
            let is_named = self.args.from.is_some() && error.cause() == Cause::Invalid;
            let subject = if is_named { String::new() } else { format!("{}: ", args.subject()) };
            say(format_args!("verdis: {subject}{error}"));
            let is_pattern = |key: &std::ffi::OsString| key.as_encoded_bytes().contains(&b'*');
            if started.is_none() && exit == Exit::Usage && args.keys.iter().any(is_pattern) {
                say("if that key is a pattern, give it with --match");
            }
        }
        if started.is_some() {
            self.remark(args, summary);
            say(totals(args, summary));
            tell_of_entries_ahead(args, summary);
            remind_of_partly_failed(summary);
        }
        if has_lost_entries {
            advise_on_loss(args);
        } else if started.is_some() {
            advise(args, summary, exit);
        } else if exit == Exit::Stopped {
            suggest("to try again", &[], &[]);
        }
    }

    fn remark(&self, args: &Args, summary: &Summary) {
        let details = ReplayDetails::of(summary);
        if let (count, Some(first)) = (summary.unreadable(), summary.first_unreadable()) {
            say(format_args!(
                "warning: left out {} whose event time is missing or unreadable, first {first}",
                plural(count, "entry")
            ));
        }
        if let Some(greatest) = summary.greatest_lateness() {
            let is_over = greatest > args.window.lateness.unwrap_or_default();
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
        let failed = plural(summary.failed(), "entry");
        match (&args.delivery.dead_letter, &details.first_failure) {
            _ if summary.failed() == 0 => {}
            (_, Some(first)) if args.dry_run => {
                say(format_args!("warning: {failed} would fail; the first: {first}"))
            }
            (Some(path), _) if !args.dry_run => {
                say(format_args!("warning: {failed} failed and went to {}", path.display()))
            }
            _ => {}
        }
        if summary.delivered() + summary.failed() == 0
            && summary.is_finished()
            && !summary.is_resumed()
        {
            let place = |id: &StreamId| format!("{} ({id})", time(&self.zone, *id));
            let (whose, empty) = match (self.args.from.is_some(), self.args.merges()) {
                (true, _) => ("file's", "file is"),
                (_, true) => ("streams'", "streams are"),
                _ => ("stream's", "stream is"),
            };
            match details.stream_ids {
                Some((first, last)) => {
                    let (first, last) = (place(&first), place(&last));
                    say(format_args!(
                        "nothing matched; the {whose} entries lie from {first} to {last}"
                    ));
                }
                None => say(format_args!("nothing matched; the {empty} empty")),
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

fn tell_of_entries_ahead(args: &Args, summary: &Summary) {
    let ahead = match summary.applied_ahead() {
        0 => return,
        1 => "1 later entry has".to_owned(),
        count => format!("{count} later entries have"),
    };
    let outlook = match (&args.job, args.dry_run) {
        (_, true) => "; they are in this count, and the job will not apply them again",
        (Some(_), _) => "; the job will count them when it goes on, and not apply them again",
        (None, _) => "",
    };
    say(format_args!("at least {ahead} applied already, in other slots of the Cluster{outlook}"));
}

pub(super) fn to_json(summary: &Summary, args: &Args) -> Value {
    let is_dry = args.dry_run;
    let gap = |gap: &Gap| {
        let mut object = gap_json(gap, args.merges().then(|| summary.stream_of(gap)));
        object["replaced"] = gap.is_replaced().into();
        object
    };
    let mut object = json!({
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
    });
    if summary.applied_ahead() > 0 {
        object["applied_ahead"] = summary.applied_ahead().into();
    }
    object
}
