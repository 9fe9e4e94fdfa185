//! `verdis drill`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use serde_json::json;
use verdis::drill::{Certainty, Drill, Fault, Finding, FindingKind};
use verdis::internal::{self, Census, Stop, Writes};
use verdis::redis::{self, RedisConnectionInfo};

use crate::exit::{Exit, Failure};
use crate::output::{Output, plural, print, say, write_summary};
use crate::server::{ServerArgs, address};
use crate::values::{duration, positive};

const FAULTS: &str = "\
Faults:
  lose-reply:COMMAND[:N]    let the server run COMMAND, and cut the connection before the reply
  cut-before:COMMAND[:N]    cut the connection before COMMAND reaches the server
  stall:COMMAND[:N]         let the server run COMMAND, and send no more replies
  delay:COMMAND:DURATION    cut the connection, and deliver COMMAND to the server late
  random:SEED[:N]           keep cutting connections, at about one command in N (default 100)

In the first three, N matching commands pass before the fault (default 0).
COMMAND can be * for any command, and INCR also matches INCRBY.
The program's writes are real, so use a test server. A Cluster is not supported.

Examples:
  verdis drill -u redis://127.0.0.1:6390 --fault lose-reply:INCR -- python app.py
  verdis drill -u redis://127.0.0.1:6390 --fault cut-before:LPUSH --baseline -- python app.py";

const INTERRUPTED: &str = "the program was interrupted, so the drill is incomplete";

#[derive(clap::Args)]
#[command(after_help = FAULTS)]
pub(crate) struct Args {
    /// The program to test. It must connect to REDIS_URL, which points at a proxy that injects the
    /// faults. A lost write counts against it only if it exits 0. Without a program, the proxy runs
    /// until you interrupt it
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
    /// How to break the connection; see Faults below; repeatable
    #[arg(long, value_name = "SPEC", required = true, value_parser = fault)]
    fault: Vec<Fault>,
    /// Run the program without faults first, and compare the writes of the two runs (uses MONITOR)
    #[arg(long, requires = "program")]
    baseline: bool,
    /// Inject each fault N times [default: 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    times: Option<u64>,
    /// Cut connections with a TCP reset instead of a normal close
    #[arg(long)]
    reset: bool,
    /// The proxy's HOST:PORT. A port alone means 127.0.0.1 [default: a free port]
    #[arg(long, value_name = "ADDR", default_value = "0", hide_default_value = true, value_parser = address)]
    listen: SocketAddr,
    /// Write the final summary to FILE too, as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
}

fn fault(spec: &str) -> Result<Fault, String> {
    let spec = spec.trim().to_ascii_lowercase().replace('_', "-");
    let count = |text: Option<&&str>, default| {
        text.map_or(Ok(default), |text| {
            text.parse::<u64>().map_err(|_| format!("{text:?} is not a whole number"))
        })
    };
    let parts: Vec<_> = spec.split(':').collect();
    let on = |make: fn(&str) -> Fault| {
        Ok(make(&parts[1].replace('-', "_")).after(count(parts.get(2), 0)?))
    };
    match parts[..] {
        [_, "", ..] => Err("name a command after the colon".to_owned()),
        ["lose-reply", _] | ["lose-reply", _, _] => on(Fault::lose_reply),
        ["cut-before", _] | ["cut-before", _, _] => on(Fault::cut_before),
        ["stall", _] | ["stall", _, _] => on(Fault::stall),
        ["delay", command, time] => Ok(Fault::delay(&command.replace('-', "_"), duration(time)?)),
        ["random", _] | ["random", _, _] => Ok(Fault::random_cuts(count(parts.get(1), 0)?, count(parts.get(2), 100)?.try_into().unwrap_or(u32::MAX))),
        _ => Err("write lose-reply:COMMAND[:N], cut-before:COMMAND[:N], stall:COMMAND[:N], delay:COMMAND:DURATION or random:SEED[:N]".to_owned()),
    }
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    crate::output::check_program(args.summary.as_deref(), &args.program)?;
    let upstream = args.server.builder()?.connect().await?;
    let drill = Drill::start_on(&upstream, args.listen).await?;
    let summary_file = Output::optional(args.summary.as_deref())?;
    let stop = crate::stop::on_signals()?;
    let mut baseline = None;
    if args.baseline {
        let writes = run_without_faults(&args, &drill, "baseline", &stop).await?;
        baseline = Some((writes, Census::start(&drill).await?));
    }
    for fault in &args.fault {
        let fault = args.times.into_iter().fold(fault.clone(), Fault::times);
        drill.inject(if args.reset { fault.reset() } else { fault });
    }
    say(format_args!("listening on {}", drill.address()));
    let status = run_program(&args, &drill, "faults", &stop).await?;
    // The client is gone, so delayed requests are delivered now, to see what they do.
    drill.release();
    _ = tokio::time::timeout(Duration::from_secs(3), drill.settle()).await;

    let (mut findings, mut summary) = (drill.findings(), json!({}));
    // A control run resets both.
    let (fired, unfired) = (drill.fired(), drill.unfired());
    drill.timeline().iter().for_each(say);
    let has_succeeded = status.is_some_and(|status| status.success());
    if let Some((baseline, census)) = baseline {
        let writes = census.finish().await?;
        summary["baseline"] = compare(&writes, &baseline);
        let mut missing = if has_succeeded { writes.missing(&[&baseline]) } else { Vec::new() };
        if !missing.iter().all(|missing| is_explained(missing, &findings)) {
            say("the program may skip work that its first run did, so it runs once more");
            drill.disarm();
            let control = run_without_faults(&args, &drill, "control", &stop).await?;
            missing = writes.missing(&[&baseline, &control]);
        }
        findings = [writes.judge(&baseline, &findings), missing].concat();
    }
    let findings = weigh_losses(findings, status);
    let mut exit = conclude(&drill, &findings, fired, &unfired, args.baseline)?;
    if !args.program.is_empty() && stop.is_requested() {
        say(INTERRUPTED);
        exit = Exit::Stopped;
    }
    let to_json = |finding: &Finding| json!({ "kind": finding.kind().as_str(), "command": finding.command(), "count": finding.count(), "certainty": finding.certainty().as_str() });
    summary["fired"] = fired.into();
    summary["findings"] = findings.iter().map(to_json).collect();
    summary["program_exit"] = status.and_then(|status| status.code()).into();
    Ok(exit.and(write_summary(summary_file, &summary)))
}

/// `None` if it was interrupted, which without a program is the only end.
async fn run_program(
    args: &Args,
    drill: &Drill,
    run: &str,
    stop: &Stop,
) -> Result<Option<ExitStatus>, Failure> {
    let Some((program, arguments)) = args.program.split_first() else {
        stop.requested().await;
        return Ok(None);
    };
    let url = url_for(drill, args.server.info()?.redis_settings());
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).env("VERDIS_DRILL_RUN", run);
    command.env("REDIS_URL", &url).env("VERDIS_URL", &url);
    let cannot_run =
        |error| Failure::usage(format_args!("cannot run {}: {error}", program.display()));
    tokio::select! {
        status = command.kill_on_drop(true).status() => status.map(Some).map_err(cannot_run),
        () = stop.requested() => Ok(None),
    }
}

/// A loss is a finding only if the program claims success.
fn weigh_losses(mut findings: Vec<Finding>, status: Option<ExitStatus>) -> Vec<Finding> {
    let has_losses = findings.iter().any(|finding| finding.kind().is_loss());
    match status {
        Some(status) if !status.success() => {
            let rest = if has_losses { ", so what it lost was not lost in silence" } else { "" };
            say(format_args!("the program ended with {status}{rest}"));
            findings.retain(|finding| !finding.kind().is_loss());
        }
        None if has_losses => {
            say(
                "the client may have reported its losses; to tell, have the drill run it, after `--`",
            );
            findings = findings.into_iter().map(internal::with_loss_in_doubt).collect();
        }
        _ => {}
    }
    findings
}

/// Whether the faults kept at least that many such writes from the server.
fn is_explained(missing: &Finding, seen: &[Finding]) -> bool {
    let dropped = seen.iter().filter(|finding| {
        finding.kind() == FindingKind::LostWrite && finding.command() == missing.command()
    });
    dropped.map(Finding::count).sum::<u64>() >= missing.count()
}

async fn run_without_faults(
    args: &Args,
    drill: &Drill,
    run: &str,
    stop: &Stop,
) -> Result<Writes, Failure> {
    let census = Census::start(drill).await?;
    say("running the program without faults");
    match run_program(args, drill, run, stop).await? {
        None => Err(Failure::new(Exit::Stopped, INTERRUPTED)),
        Some(status) if status.success() => Ok(census.finish().await?),
        Some(status) => Err(Failure::usage(format_args!(
            "the program ended with {status} without any fault, so there is nothing to compare with"
        ))),
    }
}

/// Says where the two runs differ, and returns all their counts.
fn compare(writes: &Writes, baseline: &Writes) -> serde_json::Value {
    let counts = writes.beside(baseline);
    say(format_args!(
        "the server ran {} without faults, and {} with them",
        plural(baseline.total(), "write"),
        writes.total()
    ));
    for (command, (expected, ran)) in counts.iter().filter(|(_, (expected, ran))| expected != ran) {
        say(format_args!("  {command}: {ran} in place of {expected}"));
    }
    let row = |(command, (expected, ran))| json!({ "command": command, "expected": expected, "ran": ran });
    counts.into_iter().map(row).collect()
}

/// The proxy passes logins through, so its URL carries the upstream's credentials and database.
fn url_for(drill: &Drill, login: &RedisConnectionInfo) -> String {
    let Some(mut url) = redis::parse_redis_url(&drill.url()) else { return drill.url() };
    _ = url.set_username(&login.username().unwrap_or_default().replace('%', "%25"));
    _ = url.set_password(login.password().map(|password| password.replace('%', "%25")).as_deref());
    if login.db() != 0 {
        url.set_path(&login.db().to_string());
    }
    url.into()
}

fn conclude(
    drill: &Drill,
    findings: &[Finding],
    fired: u64,
    unfired: &[Fault],
    has_baseline: bool,
) -> Result<Exit, Failure> {
    for finding in findings {
        let (kind, certainty) = (finding.kind().as_str(), finding.certainty().as_str());
        print(format_args!("{kind}: {} x {} ({certainty})", finding.command(), finding.count()))?;
    }
    let likely = findings.iter().filter(|finding| finding.certainty() == Certainty::Likely);
    let mut likely: Vec<_> = likely.map(Finding::kind).collect();
    unfired.iter().for_each(|fault| say(format_args!("the fault {fault} never fired, so nothing was tested; check that the client uses the proxy and sends that command")));
    let verdict = match (likely.is_empty(), findings.is_empty(), has_baseline) {
        (false, ..) if likely.iter().all(|kind| kind.is_loss()) => {
            "data was lost, and the program still exited with 0"
        }
        (false, ..) if likely.iter().any(|kind| kind.is_loss()) => {
            "an unsafe retry and a loss were found"
        }
        (false, ..) => "an unsafe retry was found",
        (true, false, false) => {
            "only inconclusive findings; --baseline settles them by counting the writes that ran"
        }
        (true, false, true) => "only inconclusive findings; no write was certainly doubled or lost",
        (true, true, false) => {
            "no unsafe retry was found, and no silent loss; some show only with --baseline"
        }
        (true, true, true) => "no unsafe retry was found, and no silent loss",
    };
    say(format_args!("{} fired: {verdict}", plural(fired, "fault")));
    if likely.is_empty() {
        return Ok(if unfired.is_empty() { Exit::Done } else { Exit::Usage });
    }
    likely.sort_by_key(|kind| kind.cure());
    likely.dedup_by_key(|kind| kind.cure());
    for kind in likely {
        say(format_args!("the usual fix for {}: {}", kind.as_str(), kind.cure()));
    }
    // Sessions do not guard blocking pops.
    let is_blocking_pop = |finding: &Finding| {
        finding.kind() == FindingKind::LostPop
            && (finding.command().starts_with('B') || finding.command() == "XREADGROUP")
    };
    let mut curable = findings.iter().filter(|finding| !is_blocking_pop(finding));
    if !curable.any(|finding| finding.certainty() == Certainty::Likely) {
        return Ok(Exit::Failed);
    }
    for library in internal::client_libraries(drill) {
        say(match library {
            "redis-py" => {
                "the cure for redis-py: use verdis.Redis in place of redis.Redis, or call verdis.install() where a library such as Celery builds the client"
            }
            _ => {
                "the cure for redis-rs: use verdis::Client::builder(url).exactly_once(true) as the connection"
            }
        });
    }
    say(
        "the cure for any client: run `verdis proxy -u <the server's URL>` beside it, and point its URL there",
    );
    Ok(Exit::Failed)
}
