//! The commands to paste after a run that left lines open or in doubt.

use std::path::Path;

use verdis_jobs::{Evidence, Outcome, Run};

use super::args::Args;
use super::reporter::{Listed, Reporter};
use crate::output::say;

pub(super) fn advise(args: &Args, run: &Run, outcome: &Outcome, reporter: &Reporter<'_>) {
    let reminder = if run.source.is_spooled { ", with the same input piped in" } else { "" };
    let suggest = |advice: &str, without: &[&str], with: &[&str]| {
        crate::next_step::suggest(&format!("{advice}{reminder}"), without, with);
    };
    if let Some(advice) = &outcome.advice {
        return say(advice);
    } else if outcome.totals.settled() == outcome.totals.lines() {
        return advise_on_skipped(args, run, outcome.totals.failed > 0);
    } else if args.retry_failed
        && args.job.is_some()
        && outcome.halt.is_none()
        && !outcome.needs_choice
    {
        return say(
            "the job has other lines left; to go on with them, run it without --retry-failed",
        );
    } else if outcome.needs_choice {
        let choose = |advice, choice| suggest(advice, &["--unknown"], &["--unknown", choice]);
        choose("to leave the unknown lines as they are and go on", "skip");
        let advice = if reporter.is_risky_to_resend {
            "to send them again, which may apply them twice"
        } else {
            "to restore them, which is safe unless someone has deleted Verdis's own keys"
        };
        return choose(advice, "resend");
    } else if args.job.is_some() {
        return suggest("to resume", &["--unknown"], &[]);
    } else if let Some(lost) =
        outcome.lost.as_ref().filter(|lost| lost.evidence != Evidence::Unreplicated)
    {
        return if lost.evidence == Evidence::ReceiptsLost {
            suggest(
                "the same command applies only the missing lines, after the later ones",
                &[],
                &[],
            );
        } else {
            say(
                "look at the keys of the unknown lines, and send only the missing ones with --lines; the whole file would apply every line that has no receipt",
            );
        };
    } else if run.options.once {
        return suggest(
            "the ids make it safe to run the file again; do so before their receipts expire",
            &[],
            &[],
        );
    }
    let steps = [
        (
            outcome.lost.as_ref().map(|lost| &lost.lines),
            "the failover may have lost these lines (--job NAME can tell which); send those that you find missing",
        ),
        (
            reporter.lines(Listed::InDoubt),
            "the unknown lines may have applied (--job NAME avoids this); if you find that they did not, send them",
        ),
        (reporter.lines(Listed::Open), "to send the lines that did not run"),
    ];
    let steps = steps.into_iter().filter_map(|(lines, advice)| Some((lines?, advice)));
    let (too_long, steps): (Vec<_>, Vec<_>) = steps.partition(|(lines, _)| lines.is_truncated);
    if !too_long.is_empty() {
        say(
            "there are too many ranges to list; --report names every line, and --job NAME makes a run resumable",
        );
    }
    for (step, (lines, advice)) in steps.into_iter().enumerate() {
        let mut flags = vec![("--lines", lines.within(args.lines.as_ref()).to_string())];
        // The next run must not overwrite this one's files, which are the only record of its lines.
        for (flag, path) in [
            ("--report", &args.report),
            ("--failed-out", &args.failed_out),
            ("--summary", &args.summary),
        ] {
            flags.extend(path.as_ref().and_then(|path| Some((flag, free_name(path, step)?))));
        }
        let without: Vec<_> = flags.iter().map(|(flag, _)| *flag).collect();
        let with: Vec<_> = flags.iter().flat_map(|(flag, value)| [*flag, value]).collect();
        suggest(advice, &without, &with);
    }
}

/// The advice depends on ids, since without them a corrected file would apply its other lines again.
fn advise_on_skipped(args: &Args, run: &Run, has_failed: bool) {
    if run.file.bad_lines.count == 0 {
        return;
    }
    if let Some(path) = args.failed_out.as_ref().filter(|_| run.options.table.is_some()) {
        let job = if args.job.is_some() { " as a new job" } else { "" };
        let retry = match run.options.uses_receipts() {
            true if has_failed => {
                ", and once more with --retry-failed for the rows that the server refused"
            }
            true => ", without --retry-failed",
            false => "",
        };
        return say(format_args!(
            "{} has the skipped rows; correct them there, and run that file{job}{retry}",
            path.display()
        ));
    }
    say(match (&args.job, run.options.uses_receipts()) {
        (None, true) => {
            "correct the skipped lines, and run the file again without --retry-failed; the ids keep the others from applying twice"
        }
        (None, false) => {
            "correct the skipped lines, and send only those, with --lines or from a file of their own"
        }
        (Some(_), _) => {
            "the job cannot take in skipped lines later; copy only those to a file of their own, correct them there, and run that as a new job"
        }
    });
}

/// A name like `report-2.jsonl` that no file has, after `skipped` such names. `None` for stdout and pipes.
fn free_name(path: &Path, skipped: usize) -> Option<String> {
    path.symlink_metadata().ok().filter(std::fs::Metadata::is_file)?;
    let stem = path.file_stem()?.display();
    let extension = path.extension().map(|text| format!(".{}", text.display())).unwrap_or_default();
    let names = (2_u32..).map(|number| path.with_file_name(format!("{stem}-{number}{extension}")));
    Some(names.filter(|name| !name.exists()).nth(skipped)?.display().to_string())
}
