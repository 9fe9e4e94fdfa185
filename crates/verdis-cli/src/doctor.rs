//! `verdis doctor`, and its findings in `run --check`.

use serde_json::json;
use verdis::doctor::{Check, Finding, Status};
use verdis_jobs::Run;

use crate::exit::{Exit, Failure};
use crate::output::{plural, print, printable, say};
use crate::server::{PrefixArgs, ServerArgs};

const NOTES: &str = "\
Each check has one of these results:
  holds     all is well
  advice    Verdis keeps its guarantees, but the setup has a risk or a limit
  unknown   the server did not give enough information
  FAILS     a guarantee does not hold; exit 1

Log in as your application's user, since the results depend on that user's permissions.

Example:
  verdis doctor -u redis://127.0.0.1:6390";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    /// Assume that the server never fills up, as other commands do with this option
    #[arg(long)]
    assume_no_eviction: bool,
    #[command(flatten)]
    prefix: PrefixArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let receipts = args.prefix.receipts().assume_no_eviction(args.assume_no_eviction);
    let findings = args.server.builder()?.receipts(receipts).build()?.doctor().await?;
    for of_server in findings.chunk_by(|one, other| one.server() == other.server()) {
        if args.json { print_json(of_server) } else { print_table(of_server) }?;
    }
    let count =
        |status| findings.iter().filter(|finding| finding.status() == status).count() as u64;
    let (failed, unknown) = (count(Status::Fails), count(Status::Unknown));
    let mut parts = vec![match (failed, unknown) {
        (0, 0) => "all of Verdis's guarantees hold".to_owned(),
        (0, _) => "no check failed".to_owned(),
        _ => format!("{} failed", plural(failed, "check")),
    }];
    if unknown > 0 {
        parts.push(format!("could not tell for {}", plural(unknown, "check")));
    }
    if let advice @ 1.. = count(Status::Advice) {
        parts.push(format!("{} of advice", plural(advice, "piece")));
    }
    say(parts.join("; "));
    if findings.iter().any(|finding| finding.check() == Check::Connection) {
        return Ok(Exit::Stopped);
    }
    Ok(if failed > 0 { Exit::Failed } else { Exit::Done })
}

fn print_table(findings: &[Finding]) -> Result<(), Failure> {
    findings.first().map_or(Ok(()), |first| print(printable(first.server())))?;
    for finding in findings {
        let status =
            if finding.status() == Status::Fails { "FAILS" } else { finding.status().as_str() };
        let (check, message) = (finding.check().as_str(), printable(finding.message()));
        print(format_args!("  {status:8} {check:12} {message}"))?;
        if let Some(fix) = finding.fix() {
            print(format_args!("  {:21} -> {}", "", printable(fix)))?;
        }
    }
    Ok(())
}

fn print_json(findings: &[Finding]) -> Result<(), Failure> {
    findings.iter().try_for_each(|finding| {
        print(json!({
            "server": finding.server(),
            "check": finding.check().as_str(),
            "status": finding.status().as_str(),
            "affects": Vec::from_iter(finding.affects().iter().map(|feature| feature.as_str())),
            "message": finding.message(),
            "fix": finding.fix(),
        }))
    })
}

/// Warns of the guarantees that fail for this run, and refuses it if it depends on one.
pub(crate) async fn check_run(run: &Run) -> Result<(), Failure> {
    let findings = run.failing_guarantees().await;
    for finding in &findings {
        say(printable(&format!("warning: {finding}")));
    }
    if findings.iter().any(|finding| run.depends_on(finding)) {
        return Err(Failure::usage(
            "this run needs a guarantee that fails on this server; nothing was sent",
        ));
    }
    Ok(())
}
