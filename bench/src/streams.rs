//! Replays of several streams, and followers.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use testkit::Server;
use verdis::replay::Replay;

use crate::clients::Clients;
use crate::measure::{Race, median};
use crate::programs::{self, Desk};
use crate::replays::{count_lines, fill};

const ENTRIES: usize = 1_000_000;

/// As [`fill`], with the entries dealt out in turn to the streams `PREFIX0`, `PREFIX1` and so on.
fn deal(server: &Server, prefix: &str, streams: usize, entries: usize) {
    let script = "for n = ARGV[3] + 1, ARGV[3] + 100000 do
        redis.call('XADD', ARGV[1] .. n % ARGV[2], string.format('%d-%d', 1900000000000 + n / 4, n % 4),
          'event', 'evt-' .. n, 'type', 'order.paid', 'customer', n % 5000, 'amount', n)
    end";
    for start in (0..entries).step_by(100_000) {
        let mut command = redis::cmd("EVAL");
        server
            .try_query::<()>(command.arg(script).arg(0).arg(prefix).arg(streams).arg(start))
            .unwrap();
    }
}

pub fn merged() {
    let server = Server::start();
    fill(&server, "s", ENTRIES);
    deal(&server, "eight:", 8, ENTRIES);
    deal(&server, "many:", 1000, ENTRIES);
    let (clients, seen) = (Clients::connect(&server.url()), Cell::new(0));
    let count = |replay: Replay| {
        seen.set(clients.wait(replay.for_each(|_| Ok(()))).unwrap().delivered() as usize);
    };
    Race::new("Replay of 1 million entries in merged streams, to a closure", ENTRIES)
        .enter("8 streams", || count(clients.verdis.replay_matching("eight:*", ..)))
        .enter("1 stream", || count(clients.verdis.replay("s", ..)))
        .enter("1,000 streams", || count(clients.verdis.replay_matching("many:*", ..)))
        .run(|| assert_eq!(seen.take(), ENTRIES));

    let desk = Desk::new(server.url());
    let export = |pattern| desk.verdis(&["replay", "--match", pattern, "--job", "j", "--out", "f"]);
    Race::new("The same with verdis replay --job --out", ENTRIES)
        .enter("8 streams", || export("eight:*"))
        .enter("1 stream", || desk.verdis(&["replay", "s", "--job", "j", "--out", "f"]))
        .enter("1,000 streams", || export("many:*"))
        .run(|| {
            assert_eq!(count_lines(&desk, "f"), ENTRIES);
            desk.clear(&["f"]);
        });
}

pub fn scale() {
    for streams in [8, 1000] {
        let server = Server::start();
        let desk = Desk::new(server.url());
        for entries in [ENTRIES, 10 * ENTRIES] {
            deal(&server, &format!("{entries}:"), streams, entries);
        }
        programs::growth(&format!("verdis replay --job --out, of {streams} streams"), |entries| {
            let pattern = format!("{entries}:*");
            let weight = desk.weigh(&["replay", "--match", &pattern, "--job", "j", "--out", "f"]);
            assert_eq!(count_lines(&desk, "f"), entries);
            desk.clear(&["f"]);
            weight
        });
    }
}

/// The time from sending an XADD until its line comes out of `verdis replay --follow --job`.
pub fn follow() {
    const SAMPLES: usize = 1000;
    println!("\nLag of verdis replay --follow --job, from the XADD to the line on stdout");
    for streams in [1, 8, 1000] {
        let server = Server::start();
        let desk = Desk::new(server.url());
        let keys: Vec<_> = (0..streams).map(|number| format!("s{number}")).collect();
        keys.iter().for_each(|key| server.run(&format!("XADD {key} * n 0")));
        let mut command = desk.command(&["replay", "--follow", "--job", "j"]);
        let mut child =
            command.args(&keys).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.by_ref().take(streams).count(), streams);
        let sample = |(number, key): (usize, &String)| {
            std::thread::sleep(Duration::from_millis(5));
            let sent = Instant::now();
            server.run(&format!("XADD {key} * n {number}"));
            assert!(lines.next().unwrap().unwrap().ends_with(&format!(r#"{{"n":"{number}"}}}}"#)));
            sent.elapsed().as_secs_f64() * 1000.0
        };
        let mut lags: Vec<_> = (1..=SAMPLES).zip(keys.iter().cycle()).map(sample).collect();
        child.kill().and_then(|()| child.wait()).unwrap();
        lags.sort_by(f64::total_cmp);
        let (slow, usual) = (lags[SAMPLES * 99 / 100], median(lags));
        println!(
            "  {streams:>5} streams {usual:>8.2} ms at the median {slow:>8.2} ms at the 99th percentile"
        );
    }
}
