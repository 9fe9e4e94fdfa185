//! Replays of entries with a JSON payload, with and without a filter on a path.

use std::cell::Cell;

use testkit::Server;

use crate::measure::Race;
use crate::programs::Desk;
use crate::replays::count_lines;

const ENTRIES: usize = 1_000_000;

/// Every entry is in euros, and every tenth is a refund.
fn fill(server: &Server) {
    let script = r#"for n = ARGV[1] + 1, ARGV[1] + 100000 do
        redis.call('XADD', KEYS[1], string.format('%d-0', n), 'payload', string.format(
          '{"event":"evt-%d","type":"%s","user":{"id":%d,"country":"FR"},"cents":%d,"currency":"EUR"}',
          n, n % 10 == 0 and 'refund' or 'order', n % 5000, n))
    end"#;
    for start in (0..ENTRIES).step_by(100_000) {
        server.try_query::<()>(redis::cmd("EVAL").arg(script).arg(1).arg("s").arg(start)).unwrap();
    }
}

pub fn filters() {
    let server = Server::start();
    fill(&server);
    let (desk, expected) = (Desk::new(server.url()), Cell::new(0));
    let replay = |flags: &[&str], lines| {
        expected.set(lines);
        desk.verdis(&[&["replay", "s", "--out", "f"], flags].concat());
    };
    let either = r#".payload.type == "refund" or .payload.user.id > 5000"#;
    Race::new("Replay of 1 million JSON payloads to a file", ENTRIES)
        .enter("--where on a path that all match", || {
            replay(&["--where", "payload.currency=EUR"], ENTRIES)
        })
        .enter("no filter", || replay(&[], ENTRIES))
        .enter("--filter on one path that all match", || {
            replay(&["--filter", r#".payload.currency == "EUR""#], ENTRIES)
        })
        .enter("--filter on two paths that a tenth match", || {
            replay(&["--filter", either], ENTRIES / 10)
        })
        .run(|| {
            assert_eq!(count_lines(&desk, "f"), expected.get());
            desk.clear(&["f"]);
        });
}
