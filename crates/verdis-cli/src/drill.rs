//! `verdis drill`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use verdis::drill::{Certainty, Drill, Fault, Finding};
use verdis::redis::{self, RedisConnectionInfo};

use crate::exit::{Exit, Failure};
use crate::output::{Output, plural, print, say, write_summary};
use crate::server::{ServerArgs, address};
use crate::values::{duration, positive};

const FAULTS: &str = "\
Faults (COMMAND may be * for any; INCR also matches INCRBY):
  lose-reply:COMMAND[:N]    relay N replies to it (default 0), let the server run what was sent, cut
  cut-before:COMMAND[:N]    let N pass, and cut before the next reaches the server
  stall:COMMAND[:N]         let it run, and answer nothing more
  delay:COMMAND:DURATION    cut the client, and deliver the request late
  random:SEED[:N]           keep cutting at random, at one command in N (default 100)

Example:
  verdis drill -u redis://127.0.0.1:6390 --fault lose-reply:INCR -- python app.py";

#[derive(clap::Args)]
#[command(after_help = FAULTS)]
pub(crate) struct Args {
    /// The fault to inject (see below); repeatable
    #[arg(long, value_name = "SPEC", required = true, value_parser = fault)]
    fault: Vec<Fault>,
    /// Fire each fault N times [default: 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    times: Option<u64>,
    /// Cut with a TCP reset
    #[arg(long)]
    reset: bool,
    /// Listen on this HOST:PORT, or PORT of the loopback address [default: a free one]
    #[arg(long, value_name = "ADDR", default_value = "0", hide_default_value = true, value_parser = address)]
    listen: SocketAddr,
    /// Also write the summary to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// A program to run with REDIS_URL pointing at the proxy. Without one, the proxy runs until interrupted
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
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
    let upstream = args.server.builder()?.connect().await?;
    let drill = Drill::start_on(&upstream, args.listen).await?;
    let summary_file = Output::optional(args.summary.as_deref())?;
    for fault in &args.fault {
        let fault = args.times.into_iter().fold(fault.clone(), Fault::times);
        drill.inject(if args.reset { fault.reset() } else { fault });
    }
    let stop = crate::stop::on_signals()?;
    say(format_args!("listening on {}", drill.address()));
    let status = match args.program.split_first() {
        Some((program, arguments)) => {
            let url = url_for(&drill, args.server.info()?.redis_settings());
            let mut command = tokio::process::Command::new(program);
            command
                .args(arguments)
                .env("REDIS_URL", &url)
                .env("VERDIS_URL", &url)
                .kill_on_drop(true);
            tokio::select! {
                status = command.status() => Some(status.map_err(|error| Failure::usage(format_args!("cannot run {}: {error}", program.display())))?),
                () = stop.requested() => None,
            }
        }
        None => {
            stop.requested().await;
            None
        }
    };
    // The client is gone, so delayed requests are delivered now, to see what they do.
    drill.release();
    _ = tokio::time::timeout(Duration::from_secs(3), drill.settle()).await;

    let findings = drill.findings();
    drill.timeline().iter().for_each(say);
    status
        .filter(|status| !status.success())
        .inspect(|status| say(format_args!("the program ended with {status}")));
    let mut exit = conclude(&drill, &findings)?;
    if !args.program.is_empty() && stop.is_requested() {
        say("the program was interrupted, so the drill is incomplete");
        exit = Exit::Stopped;
    }
    let to_json = |finding: &Finding| json!({ "kind": finding.kind().as_str(), "command": finding.command(), "count": finding.count(), "certainty": finding.certainty().as_str() });
    let summary = json!({
        "fired": drill.fired(),
        "findings": findings.iter().map(to_json).collect::<Vec<_>>(),
        "program_exit": status.and_then(|status| status.code()),
    });
    Ok(exit.and(write_summary(summary_file, &summary)))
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

fn conclude(drill: &Drill, findings: &[Finding]) -> Result<Exit, Failure> {
    for finding in findings {
        let (kind, certainty) = (finding.kind().as_str(), finding.certainty().as_str());
        print(format_args!("{kind}: {} x {} ({certainty})", finding.command(), finding.count()))?;
    }
    let mut likely: Vec<_> = findings
        .iter()
        .filter(|finding| finding.certainty() == Certainty::Likely)
        .map(Finding::kind)
        .collect();
    likely.dedup();
    likely
        .iter()
        .for_each(|kind| say(format_args!("the usual fix for {}: {}", kind.as_str(), kind.cure())));
    let unfired = drill.unfired();
    unfired.iter().for_each(|fault| say(format_args!("the fault {fault} never fired, so nothing was tested; check that the client uses the proxy and sends that command")));
    let verdict = match (likely.is_empty(), findings.is_empty()) {
        (false, _) => "an unsafe retry was found",
        (true, false) => {
            "only inconclusive findings; give each write its own key or value to be sure"
        }
        (true, true) => "no unsafe retry was found",
    };
    say(format_args!("{} fired: {verdict}", plural(drill.fired(), "fault")));
    Ok(match (likely.is_empty(), unfired.is_empty()) {
        (false, _) => Exit::Failed,
        (true, false) => Exit::Usage,
        (true, true) => Exit::Done,
    })
}
