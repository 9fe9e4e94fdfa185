//! Replays of four-field entries.

use std::cell::Cell;

use fred::prelude::StreamsInterface;
use redis::AsyncCommands;
use testkit::Server;

use crate::clients::Clients;
use crate::measure::Race;
use crate::programs::{self, Desk};
use crate::sockets;

const ENTRIES: usize = 1_000_000;
const PAGE: usize = 1000;

/// Entry `n` has the amount `n`.
pub fn fill(server: &Server, key: &str, entries: usize) {
    let script = "for n = ARGV[1] + 1, ARGV[1] + ARGV[2] do
        redis.call('XADD', KEYS[1], string.format('%d-%d', 1900000000000 + n / 4, n % 4),
          'event', 'evt-' .. n, 'type', 'order.paid', 'customer', n % 5000, 'amount', n)
    end";
    for start in (0..entries).step_by(100_000) {
        let mut command = redis::cmd("EVAL");
        let count = (entries - start).min(100_000);
        server.try_query::<()>(command.arg(script).arg(1).arg(key).arg(start).arg(count)).unwrap();
    }
}

fn number(digits: &[u8]) -> usize {
    str::from_utf8(digits).unwrap().parse().unwrap()
}

async fn sum_with_verdis(clients: &Clients) -> usize {
    let mut sum = 0;
    let replay = clients.verdis.replay("s", ..).for_each(|entry| {
        sum += number(entry.get("amount").unwrap());
        Ok(())
    });
    replay.await.unwrap();
    sum
}

async fn sum_with_redis_rs(clients: &Clients) -> usize {
    let (mut connection, mut start, mut sum) = (clients.redis_rs.clone(), "-".to_owned(), 0);
    loop {
        let page: redis::streams::StreamRangeReply =
            connection.xrange_count("s", &start, "+", PAGE).await.unwrap();
        let Some(last) = page.ids.last() else { return sum };
        sum += page.ids.iter().map(|entry| entry.get::<usize>("amount").unwrap()).sum::<usize>();
        start = format!("({}", last.id);
    }
}

/// Through raw values, which is fred's fastest way.
async fn sum_with_fred(clients: &Clients) -> usize {
    use fred::types::Value;
    let (mut start, mut sum) = ("-".to_owned(), 0);
    loop {
        let page: Value = clients.fred.xrange("s", &start, "+", Some(PAGE as u64)).await.unwrap();
        let mut last = None;
        for entry in page.into_array() {
            let [id, Value::Array(fields)] = &entry.into_array()[..] else {
                panic!("not an entry")
            };
            let pair = fields.chunks(2).find(|pair| pair[0].as_bytes() == Some(b"amount"));
            sum += number(pair.unwrap()[1].as_bytes().unwrap());
            last = Some(id.clone());
        }
        let Some(last) = last else { return sum };
        start = format!("({}", last.as_str().unwrap());
    }
}

fn sums(title: &str, entries: usize, url: impl Fn(&Server) -> String) {
    let server = Server::start();
    fill(&server, "s", entries);
    let (clients, sum) = (Clients::connect(&url(&server)), Cell::new(0));
    Race::new(title, entries)
        .enter("Verdis", || sum.set(clients.wait(sum_with_verdis(&clients))))
        .enter("redis-rs", || sum.set(clients.wait(sum_with_redis_rs(&clients))))
        .enter("fred", || sum.set(clients.wait(sum_with_fred(&clients))))
        .run(|| assert_eq!(sum.take(), entries * (entries + 1) / 2));
}

pub fn to_closure() {
    sums("Replay of 1 million entries to a closure", ENTRIES, Server::url);
}

pub fn with_latency() {
    sums("Replay to a closure, 1 ms away", ENTRIES / 4, |server| sockets::slow_link(server.port()));
}

pub fn count_lines(desk: &Desk, name: &str) -> usize {
    memchr::memchr_iter(b'\n', &std::fs::read(desk.path(name)).unwrap()).count()
}

pub fn to_file() {
    let server = Server::start();
    fill(&server, "s", ENTRIES);
    let desk = Desk::new(server.url());
    Race::new("Replay of 1 million entries to JSON Lines", ENTRIES)
        .enter("verdis replay --job --out", || {
            desk.verdis(&["replay", "s", "--job", "j", "--out", "f"])
        })
        .enter("redis-py with hiredis", || {
            programs::succeed(programs::python("dump.py").arg(server.url()).arg(desk.path("f")));
        })
        .run(|| {
            assert_eq!(count_lines(&desk, "f"), ENTRIES);
            desk.clear(&["f"]);
        });
}

pub fn scale() {
    let server = Server::start();
    let desk = Desk::new(server.url());
    for entries in [ENTRIES, 10 * ENTRIES] {
        fill(&server, &entries.to_string(), entries);
    }
    for flags in [&[][..], &["--key-field", "event"]] {
        programs::growth(&format!("verdis replay --job --out {}", flags.join(" ")), |entries| {
            let key = entries.to_string();
            let weight =
                desk.weigh(&[&["replay", &key, "--job", "j", "--out", "f"], flags].concat());
            assert_eq!(count_lines(&desk, "f"), entries);
            desk.clear(&["f"]);
            weight
        });
    }
    let add = testkit::cmd("XADD large * body").arg("x".repeat(1 << 20)).take();
    (0..500).for_each(|_| server.try_query::<()>(&add).unwrap());
    let (_, peak) = desk.weigh(&["replay", "large", "--out", "f"]);
    assert_eq!(count_lines(&desk, "f"), 500);
    println!("\nverdis replay --out\n  500 entries of 1 MiB take {peak:.0} MB");
}
