//! Clients that time out and send again, through seeded cuts, dead links and stalls.
//!
//! Each write appends a value to one list, so the list shows how often it ran. Some clients send the same
//! value on purpose, and each confirmation of it must then have a run of its own.

mod connection;
mod server;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use verdis::internal::{SharedCalls, Upstream, command};

use self::connection::{Connection, Link, Network};
use self::server::Server;
use crate::{Limits, Shared};

const TICK: Duration = Duration::from_millis(2);
const SAME: &str = "same";

struct Client {
    connection: Connection,
    timeout: Duration,
    calls_left: usize,
    /// The commands of its present call, each with the value that it pushes, and their replies so far.
    call: Vec<(Vec<u8>, Option<String>)>,
    replies: Vec<String>,
    heard_at: Instant,
}

#[derive(Default)]
struct History {
    /// Every value that a call has sent, and each confirmation with the list's length.
    sent: Vec<String>,
    confirmed: Vec<(String, usize)>,
    seen: BTreeSet<String>,
}

struct World {
    shared: Arc<Shared>,
    network: Network,
    /// Connections whose clients have gone.
    left: Vec<Connection>,
    history: History,
}

impl World {
    fn new(seed: u64) -> Self {
        let limits = Limits {
            silence: Duration::from_secs(1),
            answer_within: None,
            request_bytes: 1 << 20,
            buffer_bytes: 1 << 20,
        };
        let client = verdis::Client::builder("redis://server").wait_replicas(0).build().unwrap();
        let upstream = Upstream::of(&client).unwrap();
        let rules = upstream.rules("verdis:".to_owned(), limits.retry(), false);
        let unfit = tokio::sync::mpsc::channel(1).0;
        let (now, random, server) = (Instant::now(), Rng::with_seed(seed), Server::default());
        let shared = Arc::new(Shared::new(upstream, rules, limits, Arc::default(), unfit));
        let shared_calls =
            Arc::new(SharedCalls::new(shared.rules().clone(), "run".into(), 0, false).unwrap());
        let (dropped, shared_link) = (Vec::new(), Link::default());
        Self {
            shared,
            network: Network {
                random,
                now,
                server,
                frozen_until: now,
                dropped,
                shared_calls,
                shared_link,
            },
            left: Vec::new(),
            history: History::default(),
        }
    }

    fn new_call(&mut self) -> Vec<(Vec<u8>, Option<String>)> {
        let (random, sent) = (&mut self.network.random, &mut self.history.sent);
        let count = [1, 1, 1, 1, 1, 3, 3, 3, 400][random.usize(..9)];
        let is_same = count == 1 && random.bool();
        let mut call = Vec::new();
        for _ in 0..count {
            if count > 1 && random.u8(..4) == 0 {
                call.push((command(&["LLEN", "list"]).into(), None));
            }
            let value = if is_same { SAME.to_owned() } else { sent.len().to_string() };
            call.push((command(&["RPUSH", "list", &value]).into(), Some(value.clone())));
            sent.push(value);
        }
        if !is_same && random.u8(..4) == 0 {
            // After a cut, this read cannot simply wait again.
            let read = command(&["XREAD", "BLOCK", "1000", "STREAMS", "none", "$"]);
            call.push((read.into(), None));
        }
        call
    }

    fn send(&mut self, client: &mut Client) {
        client.connection.unread.extend(client.call.iter().flat_map(|(command, _)| command));
        client.replies = Vec::new();
        client.heard_at = self.network.now;
    }

    /// The client hangs up, and the proxy sees that before whatever the client sends next.
    fn reconnect(&mut self, client: &mut Client) {
        let new = Connection::open(&self.shared, self.network.now);
        let mut old = std::mem::replace(&mut client.connection, new);
        old.has_hung_up = true;
        old.step(&mut self.network);
        self.left.push(old);
    }

    fn step(&mut self, client: &mut Client) {
        client.connection.step(&mut self.network);
        while let Some(frame) = client.connection.replies.next_frame().unwrap() {
            client.replies.push(String::from_utf8_lossy(&frame).trim_end().to_owned());
            client.heard_at = self.network.now;
        }
        if client.replies.len() == client.call.len() {
            for ((_, value), reply) in client.call.drain(..).zip(client.replies.drain(..)) {
                assert!(!reply.starts_with('-'), "{reply}");
                self.history
                    .confirmed
                    .extend(value.map(|value| (value, reply[1..].parse().unwrap())));
            }
            if client.calls_left > 0 {
                client.calls_left -= 1;
                client.call = self.new_call();
                self.send(client);
            }
        } else if client.connection.is_closed || self.network.now - client.heard_at > client.timeout
        {
            let how = if client.connection.is_closed { "closed" } else { "timeout" };
            let part = if client.replies.is_empty() { "" } else { " after some replies" };
            self.history.seen.insert(format!("{how}{part}"));
            self.reconnect(client);
            // Now and then it gives up for good.
            if self.network.random.u8(..6) == 0 {
                client.call.clear();
            }
            self.send(client);
        }
    }

    fn strike(&mut self, client: &mut Client) {
        match self.network.random.u8(..4) {
            3 => self.network.cut_shared_link(),
            0 => client.connection.cut(&mut self.network),
            1 => client.connection.silence(),
            _ => {
                let stall = Duration::from_millis(self.network.random.u64(..1500));
                self.network.frozen_until = self.network.now + stall;
            }
        }
    }

    fn pass_time(&mut self) {
        self.network.now += TICK;
        self.network.carry_shared_calls();
        self.left.retain_mut(|connection| {
            connection.step(&mut self.network);
            !connection.is_closed
        });
        let Network { random, server, dropped, .. } = &mut self.network;
        if random.u8(..40) == 0 {
            dropped.retain_mut(|link| link.run_next(server));
        }
    }

    fn run(mut self) -> BTreeSet<String> {
        let (now, mut faults) = (self.network.now, self.network.random.usize(..10));
        let mut clients = [50, 50, 300, 3000].map(|millis| Client {
            connection: Connection::open(&self.shared, now),
            timeout: Duration::from_millis(millis),
            calls_left: 12,
            call: Vec::new(),
            replies: Vec::new(),
            heard_at: now,
        });
        while clients.iter().any(|one| one.calls_left > 0 || !one.call.is_empty())
            || !self.left.is_empty()
        {
            assert!(self.network.now - now < Duration::from_secs(25), "it does not end");
            for client in &mut clients {
                if faults > 0
                    && self.network.frozen_until <= self.network.now
                    && self.network.random.u8(..12) == 0
                {
                    faults -= 1;
                    self.strike(client);
                }
                self.step(client);
            }
            self.pass_time();
        }
        self.network.cut_shared_link();
        let Network { mut server, dropped, .. } = self.network;
        for mut link in dropped {
            while link.run_next(&mut server) {}
        }
        self.history.check(&server.list);
        server.seen.into_iter().chain(self.history.seen).collect()
    }
}

impl History {
    fn check(&self, list: &[String]) {
        let count = |values: &[String]| values.iter().filter(|value| *value == SAME).count();
        let others: BTreeSet<_> = list.iter().filter(|value| *value != SAME).collect();
        assert_eq!(others.len() + count(list), list.len(), "a write ran twice");
        assert!(count(list) <= count(&self.sent), "the same write ran more often than it was made");
        let places: BTreeSet<_> = self.confirmed.iter().map(|(_, length)| length).collect();
        assert_eq!(places.len(), self.confirmed.len(), "a new write was taken for a retry");
        for (value, length) in &self.confirmed {
            assert_eq!(list.get(length - 1), Some(value), "a write got another's reply");
        }
    }
}

#[test]
fn a_clients_retries_apply_once_and_no_new_write_is_taken_for_one() {
    let mut seen = BTreeSet::new();
    for seed in 0..150 {
        // The jitter of retries comes from this thread's generator.
        fastrand::seed(seed);
        let run = std::panic::catch_unwind(|| World::new(seed).run());
        seen.extend(run.unwrap_or_else(|_| panic!("the seed {seed} fails")));
    }
    for expected in [
        "timeout",
        "timeout after some replies",
        "closed after some replies",
        "session found",
        "session gone",
        "settle found",
        "settle gap",
        "check kept",
        "shared",
        "look absent",
    ] {
        assert!(seen.contains(expected), "no seed brought about {expected}: {seen:?}");
    }
}
