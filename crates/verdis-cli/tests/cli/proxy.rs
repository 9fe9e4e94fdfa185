//! `verdis proxy`, under a client that shows every byte.

mod cluster;
mod cluster_faults;
mod costs;
mod faithful;
mod faults;
mod handover;
mod health;
mod logs;
mod look_alikes;
mod pops;
mod reload;
mod retries;
mod running;
mod scripts;
mod server_state;
mod shared_calls;
mod support;

use std::io::Write;
use std::net::Shutdown;

use testkit::{Server, wait_until};

use self::support::{PATIENT, Proxy, Wire};

fn start() -> (Server, Proxy) {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), PATIENT);
    (server, proxy)
}

#[test]
fn every_kind_of_command_gets_the_servers_own_frames() {
    let script = "SET k 9007199254740993; INCR k; LPUSH k x; GET none; NOSUCH; INCR; SELECT 3; DEL k; \
        HSET h a 1; HGETALL h; ZADD z 1.5 m; ZINCRBY z 1 m; ZPOPMIN z; CLIENT SETNAME me; CLIENT GETNAME; \
        WATCH k; MULTI; INCR k; GET k; EXEC; WATCH k; INCR k; MULTI; INCR k; EXEC; MULTI; INCR k; DISCARD; EXEC; \
        EVAL \"return {1, false, redis.call('INCR', KEYS[1])}\" 1 k; RPUSH l a; BLPOP l 0; BLPOP l 0.01; \
        PUBLISH c m; SUBSCRIBE a b; PSUBSCRIBE p*; SUBSCRIBE; PING; INCR k; UNSUBSCRIBE a; UNSUBSCRIBE; \
        PUNSUBSCRIBE; UNSUBSCRIBE; INCR k; SUBSCRIBE a; RESET; INCR k; \
        CLIENT REPLY SKIP; INCR k; INCR k; QUIT";
    let ((_server, proxy), direct) = (start(), Server::start());
    for hello in ["HELLO 2", "HELLO 3"] {
        let [through, expected] = [proxy.url(), direct.url()].map(|url| {
            let mut client = Wire::to(&url);
            client.ask(&format!("FLUSHALL; {hello}"));
            client.send(script);
            client.rest()
        });
        assert!(expected.len() > 45);
        assert_eq!(through, expected);
    }
}

#[test]
fn a_watch_that_the_server_refused_causes_no_conflict_later() {
    let (server, proxy) = start();
    let mut client = proxy.connect();
    assert!(client.ask("WATCH").starts_with("-ERR wrong number"));
    assert_eq!(client.ask("MULTI; INCR n; EXEC"), "+OK; +QUEUED; *1 :1");

    // An earlier WATCH still holds.
    client.ask("WATCH n");
    client.ask("WATCH");
    server.run("INCR n");
    assert_eq!(client.ask("MULTI; INCR n; EXEC"), "+OK; +QUEUED; *-1");
    assert_eq!(server.number("n"), 2);
}

#[test]
fn inline_commands_and_a_half_closed_client_are_answered() {
    let (server, proxy) = start();
    for (request, expected) in [
        ("SET k \"a\\x41 b\"\r\n\nGET k\n", &["+OK", "$4 aA b"][..]),
        ("INCR n\n*1\r\n$x\r\nINCR n\n", &[":1", "-ERR Protocol error: invalid bulk length"]),
        ("POST / HTTP/1.1\r\nHost: a\r\n\r\nINCR n\r\n", &["-ERR Protocol error: this is HTTP"]),
        ("INCR n\n*2\r\n$4\r\nINCR\r\n$1\r\n", &[":2"]),
        ("QUIT\nINCR n\n", &["+OK"]),
    ] {
        let mut client = proxy.connect();
        // The end of its input is there before the proxy looks, however slow this test is.
        proxy.running.signal("STOP");
        client.socket.write_all(request.as_bytes()).unwrap();
        client.socket.shutdown(Shutdown::Write).unwrap();
        proxy.running.signal("CONT");
        assert_eq!(client.rest(), expected);
    }
    assert_eq!(server.number("n"), 2);
}

#[test]
fn messages_monitor_lines_and_blocked_pops_arrive() {
    let (server, proxy) = start();
    let [mut subscriber, mut monitor, mut worker, mut writer] = [(); 4].map(|()| proxy.connect());
    subscriber.ask("SUBSCRIBE news");
    worker.send("BLPOP jobs 0");
    wait_until("it blocks", || server.info("blocked_clients") == "1");
    assert_eq!(writer.ask("PUBLISH news 1; RPUSH jobs a"), ":1; :1");
    assert_eq!(subscriber.next(), "*3 $7 message $4 news $1 1");
    assert_eq!(worker.next(), "*2 $4 jobs $1 a");
    assert_eq!(monitor.ask("MONITOR"), "+OK");
    writer.ask("GET seen");
    assert!(monitor.next().ends_with("\"GET\" \"seen\""));

    worker.send("BLPOP jobs 0");
    wait_until("it blocks", || server.info("blocked_clients") == "1");
    drop(worker);
    wait_until("a worker that left takes nothing", || server.info("blocked_clients") == "0");
}

#[test]
fn a_pipeline_that_is_sent_whole_before_any_reply_is_read_gets_through() {
    let (server, proxy) = start();
    let (mut client, value) = (proxy.connect(), "v".repeat(4000));
    client.send(&vec![format!("GETSET k {value}; INCR n"); 5000].join(";"));
    for count in 1..=5000 {
        client.next();
        assert_eq!(client.next(), format!(":{count}"));
    }
    assert_eq!(server.number("n"), 5000);
}

#[test]
fn a_client_that_does_not_read_is_held_back_and_freed_before_it_would_resend() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "--max-buffer 64KiB --retry-for 3s");
    let (mut client, value) = (proxy.connect(), "v".repeat(4000));
    client.send(&vec![format!("ECHO {value}; INCR n"); 10_000].join(";"));
    let replies = client.rest();
    let ran = replies.iter().filter(|reply| reply.starts_with(':')).count();
    assert_eq!((replies.len(), ran as i64), (20_000, server.number("n")));
    assert!(
        ran > 0
            && replies[19_999].starts_with("-NOTRUN")
            && replies[19_999].contains("--max-buffer")
    );
}
