//! What `verdis run` says of a server that loses keys.

use testkit::{Server, wait_until};

use crate::support::{direct, lines};

#[test]
fn a_server_that_restarts_or_loses_keys_during_a_run_is_named() {
    let evict = |server: &mut Server| {
        server.run("CONFIG SET maxmemory-policy allkeys-random");
        server.run("CONFIG SET maxmemory 1");
        server.run("CONFIG SET maxmemory 0");
    };
    let flush = |server: &mut Server| server.run("FLUSHDB");
    for (fault, words) in [
        (Server::restart as fn(&mut Server), "has restarted"),
        (evict, "has evicted"),
        (flush, "FLUSHDB"),
    ] {
        for flags in ["", "--job j"] {
            let (mut server, desk) = direct();
            desk.write("f", lines(100_000, |_| "INCR n".into()));
            let running = desk.spawn(&format!("run f --rate 100 {flags}"));
            wait_until("it has begun", || server.number("n") > 0);
            running.signal("STOP");
            fault(&mut server);
            running.signal("INT");
            running.signal("CONT");
            running.wait();
            assert!(desk.read("stderr").contains(words), "{}", desk.read("stderr"));
        }
    }
    let (_server, desk) = direct();
    desk.write("f", "FLUSHDB\nINCR n");
    assert!(!desk.run("run f", 0).stderr.contains("warning"));
}
