//! Jobs on a server that turns writes away.

use super::{list, pushes};
use crate::support::{direct, lines};

#[test]
fn a_job_stops_at_a_server_that_turns_it_away_and_resumes() {
    let (server, desk) = direct();
    desk.write("f", pushes(10));
    for (setting, code) in [("maxmemory", "OOM"), ("min-replicas-to-write", "NOREPLICAS")] {
        server.run(&format!("CONFIG SET {setting} 1"));
        desk.run("run f --job j --retry-for 0 --summary s", 4).says(code);
        assert_eq!(desk.counts("s", ["failed", "unknown"]), [0, 0]);
        server.run(&format!("CONFIG SET {setting} 0"));
    }
    desk.run("run f --job j", 0);
    assert!(list(&server).into_iter().eq(0..10));
}

#[test]
fn a_once_job_stays_near_maxmemory_and_can_free_a_full_server() {
    let (server, desk) = direct();
    server.run("CONFIG SET maxmemory 8mb");
    desk.write("f", lines(60, |index| format!("SETRANGE k{index} 2000000 x")));
    desk.run("run f --job fill --once --retry-for 0", 4).says("OOM");
    assert!(server.info("used_memory").parse::<u64>().unwrap() < 13 << 20);
    server.run("CONFIG SET maxmemory 4mb");
    desk.write("g", lines(60, |index| format!("DEL k{index}")) + "INCR n");
    desk.run("run g --job free --once", 0);
    assert_eq!((server.number("n"), server.query::<i64>("EXISTS k0")), (1, 0));
}
