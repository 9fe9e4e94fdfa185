//! `verdis consume` into Redis, beside a loop that is only at least once.

use testkit::Server;

use crate::measure::Race;
use crate::programs::{self, Desk};
use crate::replays::fill;

const ENTRIES: usize = 500_000;

fn arguments(key: &str) -> [&str; 7] {
    let command = "HINCRBY balance:{{customer}} cents {{amount}}";
    ["consume", key, "--group", "g", "--drain", "--command", command]
}

/// Checks the balances, and leaves only the streams, with a new group on `key`.
fn check_and_clear(server: &Server, key: &str, entries: usize) {
    let script = "local sum = 0
        for _, key in ipairs(redis.call('KEYS', 'balance:*')) do
          sum = sum + redis.call('HGET', key, 'cents')
          redis.call('DEL', key)
        end
        redis.call('DEL', 'verdis:tally:g/' .. KEYS[1])
        return { sum, redis.call('XPENDING', KEYS[1], 'g')[1] }";
    let found = server.try_query::<(usize, usize)>(redis::cmd("EVAL").arg(script).arg(1).arg(key));
    assert_eq!(found.unwrap(), (entries * (entries + 1) / 2, 0));
    server.run(&format!("XGROUP DESTROY {key} g"));
    server.run(&format!("XGROUP CREATE {key} g 0"));
}

pub fn into_redis() {
    let server = Server::start();
    fill(&server, "s", ENTRIES);
    server.run("XGROUP CREATE s g 0");
    let desk = Desk::new(server.url());
    Race::new("A consumer group of 500,000 entries into Redis", ENTRIES)
        .enter("verdis consume --command", || desk.verdis(&arguments("s")))
        .enter("redis-py, at least once", || {
            programs::succeed(programs::python("consume.py").arg(server.url()));
        })
        .run(|| check_and_clear(&server, "s", ENTRIES));
}

pub fn scale() {
    let server = Server::start();
    let desk = Desk::new(server.url());
    for entries in [1_000_000, 10_000_000] {
        fill(&server, &entries.to_string(), entries);
    }
    programs::growth("verdis consume --command", |entries| {
        let key = entries.to_string();
        let weight = desk.weigh(&arguments(&key));
        check_and_clear(&server, &key, entries);
        weight
    });
}
