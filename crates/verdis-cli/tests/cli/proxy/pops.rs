//! Blocking pops look as they do directly, and lose nothing.

use std::net::Shutdown;

use testkit::{Cable, Server, wait_until};
use verdis::drill::Fault;

use super::start;
use super::support::{PATIENT, Proxy, Wire, time_out};
use crate::support::Rig;

/// A pop, a command that gives it the element `a`, and one that shows what is left.
const KINDS: [(&str, &str, &str); 9] = [
    ("BLPOP q 0", "RPUSH q a b", "LRANGE q 0 -1"),
    ("BRPOP p q 0", "LPUSH q a b", "LRANGE q 0 -1"),
    ("BLMOVE q d LEFT RIGHT 0", "RPUSH q a b", "LRANGE q 0 -1"),
    ("BRPOPLPUSH q d 0", "LPUSH q a b", "LRANGE d 0 -1"),
    ("BZPOPMIN p q 0", "ZADD q 1.5 a 2 b", "ZRANGE q 0 -1 WITHSCORES"),
    ("BZPOPMAX q 0", "ZADD q inf a 2 b", "ZRANGE q 0 -1 WITHSCORES"),
    ("XREADGROUP GROUP g c COUNT 1 BLOCK 0 STREAMS s >", "XADD s 1-1 f a", "XPENDING s g"),
    ("BLMPOP 0 2 p q LEFT COUNT 2", "RPUSH q a b c", "LRANGE q 0 -1"),
    ("BZMPOP 0 2 p q MAX COUNT 2", "ZADD q 3 a 2 b 1 c", "ZRANGE q 0 -1 WITHSCORES"),
];

fn kinds(server: &Server) -> &'static [(&'static str, &'static str, &'static str)] {
    &KINDS[..if server.is_at_least(7, 0) { 9 } else { 7 }]
}

fn reset(server: &Server) {
    server.run("DEL p q d s");
    server.run("XGROUP CREATE s g $ MKSTREAM");
}

fn blocked(server: &Server, clients: u32) {
    wait_until("the pops wait", || server.info("blocked_clients") == clients.to_string());
}

fn show(server: &Server, command: &str) -> String {
    Wire::to(&server.url()).ask(command)
}

#[test]
fn each_kind_gets_the_servers_own_frames_whether_it_waits_or_not() {
    let ((server, proxy), direct) = (start(), Server::start());
    let refused = "SET q x; BLPOP q 0; BZPOPMIN q 0; RPUSH p a; BLPOP p q 0; RPUSH p a; BLMOVE p q LEFT LEFT 0; \
        BLPOP p -1; BLPOP p x; BLPOP p; BLMOVE p d UP LEFT 0; XREADGROUP GROUP none c BLOCK 0 STREAMS s >; \
        XREADGROUP GROUP g c BLOCK 0 STREAMS s 0; DEL p q; BLPOP p q 0.01; BLMOVE p d LEFT LEFT 0.01; \
        BZPOPMIN q 0.01; XREADGROUP GROUP g c BLOCK 1 STREAMS s >; RPUSH p 1; RPUSH q 2; BLPOP q p 0; BLPOP q p 0";
    for hello in ["HELLO 2", "HELLO 3"] {
        let [through, expected] =
            [(proxy.url(), &server), (direct.url(), &direct)].map(|(url, server)| {
                let (mut client, mut seen) = (Wire::to(&url), Vec::new());
                client.ask(hello);
                for (pop, push, left) in kinds(server) {
                    reset(server);
                    seen.push(client.ask(&format!("{push}; {pop}; {left}")));
                    reset(server);
                    client.send(&format!("{pop}; {left}"));
                    blocked(server, 1);
                    server.run(push);
                    seen.extend([client.next(), client.next()]);
                }
                reset(server);
                seen.push(client.ask(refused));
                seen
            });
        assert_eq!(through, expected);
    }
    assert_eq!(proxy.metric("unguarded_writes_total"), 0);
}

#[test]
fn a_lost_reply_and_a_hang_up_lose_nothing() {
    let (rig, direct) = (Rig::start(), Server::start());
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    for (round, (pop, push, left)) in (0..).zip(kinds(&rig.server)) {
        let name = pop.split(' ').next().unwrap();
        for server in [&rig.server, &direct] {
            reset(server);
            server.run(push);
        }
        let untouched = show(&direct, left);
        if name != "XREADGROUP" {
            rig.drill.inject(Fault::stall(name));
            let mut client = proxy.connect();
            client.send(pop);
            wait_until("it is taken", || show(&rig.server, left) != untouched);
            time_out(client);
            wait_until("it is back", || show(&rig.server, left) == untouched);
            assert_eq!(rig.server.query::<i64>("LLEN d"), 0);
        }
        rig.drill.inject(Fault::lose_reply(name));
        let both = format!("{pop}; {left}");
        assert_eq!(proxy.connect().ask(&both), show(&direct, &both));
        assert!(rig.drill.fired() > round && rig.drill.unfired().is_empty());
    }
    assert_eq!(proxy.metric("unknown_writes_total"), 0);
}

#[test]
fn a_job_that_a_worker_has_left_unread_goes_back_and_one_that_it_has_read_does_not() {
    let (server, proxy) = start();
    server.run("RPUSH q a b");
    let (mut reader, mut leaver) = (proxy.connect(), proxy.connect());
    assert_eq!(reader.ask("BLPOP q 0"), "*2 $1 q $1 a");
    reader.socket.shutdown(Shutdown::Both).unwrap();
    drop(reader);
    leaver.send("BLPOP q 0");
    wait_until("the reply has come", || leaver.has_bytes());
    leaver.socket.shutdown(Shutdown::Both).unwrap();
    drop(leaver);
    wait_until("both have gone", || proxy.metric("clients") == 0);
    assert_eq!(server.query::<Vec<String>>("LRANGE q 0 -1"), ["b"]);
}

#[test]
fn a_job_whose_pop_a_restart_has_undone_is_not_put_back_as_well() {
    for has_session_key in [true, false] {
        let (mut server, proxy) = start();
        let mut leaver = proxy.connect();
        if has_session_key {
            leaver.ask("INCR n");
        }
        server.run("RPUSH q a b");
        server.run("SAVE");
        leaver.send("BLPOP q 0");
        wait_until("the reply has come", || leaver.has_bytes());
        server.kill();
        server.restart();
        leaver.socket.shutdown(Shutdown::Both).unwrap();
        drop(leaver);
        wait_until("it has gone", || proxy.metric("clients") == 0);
        assert_eq!(server.query::<Vec<String>>("LRANGE q 0 -1"), ["a", "b"]);
    }
}

#[test]
fn a_held_job_that_a_restore_brings_back_is_not_taken_for_one_of_another_queue() {
    let (server, proxy) = start();
    let mut worker = proxy.connect();
    worker.send("BLPOP q 0");
    blocked(&server, 1);
    let mut monitor = Wire::to(&format!("127.0.0.1:{}", server.port()));
    monitor.ask("MONITOR");
    server.run("RPUSH q old");
    assert!(worker.next().ends_with("old"));
    let held = std::iter::repeat_with(|| monitor.next())
        .find_map(|line| line.split('"').find(|word| word.contains(":held:")).map(str::to_owned));
    server.run(&format!("RPUSH {} old", held.unwrap()));

    worker.send("BLPOP other 0");
    blocked(&server, 1);
    // After a cut, the proxy looks in the held list.
    drop(monitor);
    server.run("CLIENT KILL TYPE normal");
    wait_until("it waits again or has a job", || {
        worker.has_bytes() || server.info("blocked_clients") == "1"
    });
    server.run("RPUSH other new");
    assert!(worker.next().ends_with("new"));
    assert_eq!(server.query::<i64>("LLEN other"), 0);
}

#[test]
fn a_job_that_one_worker_has_read_is_not_given_to_the_next_as_its_retry() {
    let (server, proxy) = start();
    server.run("RPUSH q a");
    let mut first = proxy.connect();
    first.send("BLPOP q 0; BLPOP q 0");
    assert_eq!(first.next(), "*2 $1 q $1 a");
    time_out(first);
    wait_until("it has gone", || proxy.metric("clients") == 0);
    server.run("RPUSH q b c");
    assert_eq!(proxy.connect().ask("BLPOP q 0; BLPOP q 0"), "*2 $1 q $1 b; *2 $1 q $1 c");
}

#[test]
fn a_waiting_move_never_has_its_element_outside_its_two_lists() {
    let (server, proxy) = start();
    let mut worker = proxy.connect();
    worker.send("BLMOVE q working LEFT RIGHT 0");
    blocked(&server, 1);
    proxy.running.signal("STOP");
    server.run("RPUSH q a b");
    assert_eq!(show(&server, "LRANGE q 0 -1"), "*2 $1 a $1 b");
    proxy.running.signal("CONT");
    assert_eq!(worker.next(), "$1 a");
}

#[test]
fn a_large_element_survives_a_lost_reply() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    rig.server.run(&format!("RPUSH q {}", "x".repeat(5_000_000)));
    rig.drill.inject(Fault::lose_reply("BLPOP"));
    assert_eq!((proxy.connect().ask("BLPOP q 0").len(), rig.drill.fired()), (5_000_017, 1));
}

#[test]
fn a_waiter_that_is_left_on_a_dead_link_keeps_nothing() {
    let server = Server::start();
    let cable = Cable::before(&server);
    let proxy = Proxy::start(&cable.url(), PATIENT);
    // The control: the server gives the element to a client that is no longer there.
    let mut plain = Wire::to(&cable.url());
    plain.send("BLPOP lost 0");
    blocked(&server, 1);
    let (mut early, mut late, mut gone) = (proxy.connect(), proxy.connect(), proxy.connect());
    early.send("BLPOP early 0");
    late.send("BLPOP late 0");
    gone.send("BLPOP gone 0");
    blocked(&server, 4);
    cable.silence();
    ["lost", "early", "gone"].iter().for_each(|key| server.run(&format!("RPUSH {key} a")));
    drop(gone);
    wait_until("it is back", || server.query::<i64>("LLEN gone") == 1);
    cable.hang_up_on_clients();
    assert_eq!((plain.next().as_str(), early.next().as_str()), ("closed", "*2 $5 early $1 a"));
    wait_until("the held lists are closed", || {
        server.query::<Vec<String>>("KEYS verdis:*held:*").len() >= 3
    });
    server.run("RPUSH late a");
    assert_eq!((late.next().as_str(), server.query::<i64>("LLEN lost")), ("*2 $4 late $1 a", 0));
}

#[test]
fn a_proxy_that_is_stopped_leaves_no_element_behind() {
    let server = Server::start();
    let cable = Cable::before(&server);
    let mut proxy = Proxy::start(&cable.url(), "");
    let mut worker = proxy.connect();
    worker.send("BLPOP q 0");
    blocked(&server, 1);
    cable.silence();
    server.run("RPUSH q a");
    proxy.running.signal("TERM");
    cable.hang_up_on_clients();
    let replies = worker.rest();
    wait_until("it ends", || proxy.running.has_ended());
    let left: Vec<String> = server.query("LRANGE q 0 -1");
    assert_eq!(replies.len() + left.len(), 1, "{replies:?}");
}

#[test]
fn workers_take_turns_also_with_those_that_do_not_use_the_proxy() {
    let (server, proxy) = start();
    for (pop, push, urls) in [
        ("BLPOP q 0", "RPUSH q a", [proxy.url(), server.url(), proxy.url()]),
        ("BZPOPMIN z 0", "ZADD z 1 a", [proxy.url(), proxy.url(), proxy.url()]),
    ] {
        let mut workers = urls.map(|url| Wire::to(&url));
        for (count, worker) in (1..).zip(&mut workers) {
            worker.send(pop);
            blocked(&server, count);
        }
        // A wait begins anew every few seconds, which changes the order.
        let mut shares = [0; 3];
        for _ in 0..30 {
            server.run(push);
            let mut winner = None;
            wait_until("one gets it", || {
                winner = workers.iter().position(Wire::has_bytes);
                winner.is_some()
            });
            let winner = winner.unwrap();
            assert!(workers[winner].next().contains("$1 a"));
            shares[winner] += 1;
            workers[winner].send(pop);
            blocked(&server, 3);
        }
        assert!(shares.iter().all(|share| *share >= 5), "{pop}: {shares:?}");
        drop(workers);
        blocked(&server, 0);
    }
}

#[test]
fn client_unblock_ends_a_pop() {
    let (server, proxy) = start();
    let mut worker = proxy.connect();
    let id = worker.ask("CLIENT ID")[1..].to_owned();
    for pop in ["BLPOP q 0", "BZPOPMIN z 0"] {
        for (way, reply) in
            [("TIMEOUT", "*-1"), ("ERROR", "-UNBLOCKED client unblocked via CLIENT UNBLOCK")]
        {
            worker.send(pop);
            // An unblock that meets the very end of one wait is taken for that end.
            wait_until("it has a reply", || {
                server.run(&format!("CLIENT UNBLOCK {id} {way}"));
                worker.has_bytes()
            });
            assert_eq!(worker.next(), reply);
        }
    }
}

#[test]
fn where_a_way_of_waiting_is_denied_another_is_used() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let denials = ["-client", "-blmove", "-lmove", "-llen", "-hello"];
    for (round, denied) in (1..).zip(denials) {
        rig.server.run(&format!("ACL SETUSER u{round} on >secret ~* +@all {denied}"));
        let mut worker = proxy.connect();
        worker.ask(&format!("AUTH u{round} secret"));
        worker.send("BLPOP p q 0");
        blocked(&rig.server, 1);
        rig.server.run("RPUSH q a b");
        assert_eq!(worker.next(), "*2 $1 q $1 a", "{denied}");
        rig.drill.inject(Fault::lose_reply("BLPOP"));
        assert_eq!(
            (worker.ask("BLPOP p q 0").as_str(), rig.drill.fired()),
            ("*2 $1 q $1 b", round)
        );
    }
    assert_eq!(proxy.metric("unguarded_writes_total"), 0);

    rig.server.run("ACL SETUSER bare on >secret ~* +@all -@scripting");
    rig.server.run("RPUSH q a");
    assert_eq!(proxy.connect().ask("AUTH bare secret; BLPOP q 0"), "+OK; *2 $1 q $1 a");
    assert_eq!(proxy.metric("unguarded_writes_total"), 1);
    assert!(proxy.desk.read("stderr").contains("unguarded"));
}

#[test]
fn workers_can_empty_a_server_that_is_full() {
    let (server, proxy) = start();
    let mut worker = proxy.connect();
    worker.ask("RPUSH q a b c; BLPOP q 0");
    server.run("CONFIG SET maxmemory 1");
    assert_eq!(worker.ask("BLPOP q 0; BLPOP q 0; BLPOP q 0.3"), "*2 $1 q $1 b; *2 $1 q $1 c; *-1");
    server.run("CONFIG SET maxmemory 0");
    server.run("RPUSH q a");
    server.run("CONFIG SET maxmemory 1");
    assert_eq!(proxy.connect().ask("BLPOP q 0"), "*2 $1 q $1 a");
}
