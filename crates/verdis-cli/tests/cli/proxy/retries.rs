//! Clients that give up and send again.

use std::io::Write;
use std::net::Shutdown;

use testkit::{Server, wait_until};
use verdis::drill::Fault;

use super::support::{Proxy, Wire, time_out};
use crate::support::Rig;

pub(super) const TOKEN: &str = "6f1c0d9e42b7a8355c1d";

/// The proxy does not leave a silent link by itself, so only its client's retry can settle a write.
pub(super) fn start() -> (Rig, Proxy) {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), "--timeout 50s");
    (rig, proxy)
}

/// The client gives up on `commands` while the reply to `stalled` is withheld.
pub(super) fn give_up(rig: &Rig, proxy: &Proxy, mut client: Wire, commands: &str, stalled: &str) {
    let (fired, unknown) = (rig.drill.fired(), proxy.metric("unknown_total"));
    rig.drill.inject(Fault::stall(stalled));
    client.send(commands);
    wait_until("the server has run it", || rig.drill.fired() > fired);
    time_out(client);
    wait_until("the proxy has seen the hang-up", || proxy.metric("unknown_total") > unknown);
    rig.settle(fired + 1);
}

#[test]
fn directly_a_retry_doubles() {
    let rig = Rig::start();
    let mut client = Wire::to(&rig.drill.url());
    rig.drill.inject(Fault::stall("INCR"));
    client.send("INCR n");
    wait_until("it has run", || rig.server.number("n") == 1);
    time_out(client);
    assert_eq!(Wire::to(&rig.drill.url()).ask("INCR n"), ":2");
}

#[test]
fn each_kind_of_write_applies_once_on_a_new_or_an_open_connection() {
    let (rig, proxy) = start();
    rig.server.run("RPUSH jobs a b c d");
    let script = "EVAL \"return redis.call('INCR', KEYS[1])\" 1 scripted";
    for (round, is_open) in [(1, false), (2, true)] {
        let element = ["a", "b"][round - 1];
        for (commands, stalled, expected) in [
            ("INCR lone", "INCR", format!(":{round}")),
            (script, "EVAL", format!(":{round}")),
            (
                "MULTI; SADD s x; INCR block; EXEC",
                "INCR",
                format!("+OK; +QUEUED; +QUEUED; *2 :{} :{round}", 2 - round),
            ),
            (
                "EXISTS piped; INCR piped; GET piped",
                "INCR",
                format!(":{}; :{round}; $1 {round}", round - 1),
            ),
            ("LPOP jobs", "LPOP", format!("$1 {element}")),
        ] {
            let (mut first, mut open) = (proxy.connect(), proxy.connect());
            assert_eq!(
                [first.ask("INCR other"), open.ask("INCR other")].map(|one| one.starts_with(':')),
                [true; 2]
            );
            give_up(&rig, &proxy, first, commands, stalled);
            let mut second = if is_open { open } else { proxy.connect() };
            assert_eq!(second.ask(commands), expected, "{commands}");
        }
    }
    assert_eq!(["lone", "scripted", "block", "piped"].map(|key| rig.server.number(key)), [2; 4]);
    assert_eq!(proxy.metric("saved_writes_total"), 10);
    let log = proxy.desk.read("stderr");
    assert!(log.contains("its caller gave up") && log.contains(&rig.drill.address().to_string()));
}

#[test]
fn a_retry_that_follows_its_hang_up_at_once_is_recognised() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "--timeout 50s");
    for count in 1..=10 {
        let (mut first, mut second) = (proxy.connect(), proxy.connect());
        first.ask("INCR other");
        second.ask("INCR other");
        server.signal("STOP");
        first.send("INCR n");
        time_out(first);
        second.send("INCR n");
        server.signal("CONT");
        assert_eq!(second.next(), format!(":{count}"));
    }
    assert_eq!(server.number("n"), 10);
}

#[test]
fn a_first_attempt_that_comes_late_is_blocked_and_repeated_retries_apply_once() {
    let (rig, proxy) = start();
    let mut client = proxy.connect();
    client.ask("INCR other");
    rig.drill.inject(Fault::hold("INCR"));
    rig.drill.inject(Fault::cut_before("INCR").times(u64::MAX));
    client.send("INCR n");
    wait_until("it is held", || rig.drill.fired() > 2);
    time_out(client);
    wait_until("the proxy has seen the hang-up", || proxy.metric("unknown_total") == 1);
    rig.drill.disarm();
    rig.server.signal("STOP");
    for _ in 0..3 {
        let mut client = proxy.connect();
        client.send("INCR n");
        time_out(client);
    }
    rig.server.signal("CONT");
    assert_eq!(proxy.connect().ask("INCR n"), ":1");
    rig.drill.release();
    rig.settle(rig.drill.fired());
    assert_eq!(rig.server.number("n"), 1);
}

#[test]
fn a_long_pipeline_of_which_a_part_was_answered_applies_once() {
    let (rig, proxy) = start();
    let commands: Vec<_> = (0..20_000).map(|item| format!("RPUSH list {item}")).collect();
    let (commands, mut first) = (commands.join(";"), proxy.connect());
    rig.drill.inject(Fault::stall("RPUSH").after(12_000));
    first.send(&commands);
    assert_eq!(first.next(), ":1");
    wait_until("it stalls", || rig.drill.fired() == 1);
    time_out(first);
    wait_until("the proxy has seen the hang-up", || proxy.metric("unknown_total") > 0);
    let mut second = proxy.connect();
    second.send(&commands);
    (1..=20_000).for_each(|length| assert_eq!(second.next(), format!(":{length}")));
    assert!(rig.server.query::<Vec<usize>>("LRANGE list 0 -1").into_iter().eq(0..20_000));
}

#[test]
fn a_pipeline_that_outgrows_the_buffer_applies_once() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "--timeout 50s --max-buffer 64KiB");
    let value = "v".repeat(10_000);
    let push =
        |item: usize| verdis::internal::command(&["RPUSH", "list", &format!("{item}{value}")]);
    let request: Vec<u8> = (0..3000).flat_map(push).collect();
    let mut first = proxy.connect();
    first.ask("INCR other");
    server.signal("STOP");
    first.socket.set_write_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
    assert!(first.socket.write_all(&request).is_err());
    drop(first);

    let mut second = proxy.connect();
    let mut socket = second.socket.try_clone().unwrap();
    socket.write_all(&request[..20_000]).unwrap();
    let sending = std::thread::spawn(move || socket.write_all(&request[20_000..]).unwrap());
    server.signal("CONT");
    (1..=3000).for_each(|length| assert_eq!(second.next(), format!(":{length}")));
    sending.join().unwrap();
    assert_eq!(server.query::<usize>("LLEN list"), 3000);
}

#[test]
fn a_write_before_a_blocking_command_that_is_cut_applies_once() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "");
    for (length, wait) in
        [(1, "XREAD BLOCK 1000 STREAMS none $"), (2, "XREAD BLOCK 1000 STREAMS a b 0 $")]
    {
        let (commands, mut first) = (format!("RPUSH list x; {wait}"), proxy.connect());
        first.send(&commands);
        wait_until("it blocks", || server.info("blocked_clients") == "1");
        server.run("CLIENT KILL TYPE normal");
        assert_eq!(first.rest(), [format!(":{length}")]);
        assert_eq!(proxy.connect().ask(&commands), format!(":{length}; *-1"));
    }
    // These can simply wait again.
    for (length, wait, reply) in [
        (3, "WAIT 1 1000", ":0"),
        (4, "XREAD BLOCK 1000 STREAMS none 0", "*-1"),
        (5, "BLPOP none 1", "*-1"),
    ] {
        let mut client = proxy.connect();
        client.send(&format!("RPUSH list x; {wait}"));
        wait_until("it blocks", || server.info("blocked_clients") == "1");
        server.run("CLIENT KILL TYPE normal");
        assert_eq!([client.next(), client.next()], [format!(":{length}"), reply.to_owned()]);
    }
    assert_eq!(server.query::<usize>("LLEN list"), 5);
}

#[test]
fn a_reply_that_arrives_after_the_clients_shutdown_was_not_delivered() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "--timeout 50s");
    let mut first = proxy.connect();
    first.ask("INCR other");
    server.signal("STOP");
    first.send("INCR n");
    first.wait_in_vain();
    // The proxy finds the reply and the hang-up both waiting, and takes the reply first.
    proxy.running.signal("STOP");
    server.signal("CONT");
    wait_until("it has run", || server.number("n") == 1);
    first.socket.shutdown(Shutdown::Both).unwrap();
    drop(first);
    proxy.running.signal("CONT");
    wait_until("the proxy has let it go", || proxy.metric("clients") == 0);
    assert_eq!(proxy.connect().ask("INCR n"), ":1");
}

#[test]
fn commands_of_a_client_that_does_not_wait_all_apply() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "");
    // Paused, the proxy cannot mistake a slow test for a client that waits.
    proxy.running.signal("STOP");
    for _ in 0..100 {
        proxy.connect().send("CLIENT SETNAME me; SELECT 2; RPUSH list x");
    }
    proxy.running.signal("CONT");
    server.run("SELECT 2");
    wait_until("all have applied", || server.query::<usize>("LLEN list") == 100);
}

#[test]
fn a_retry_crosses_neither_logins_nor_databases_and_is_matched_once() {
    let (rig, proxy) = start();
    rig.server.run("ACL SETUSER one on >pw ~* +@all");
    rig.server.run("ACL SETUSER other on >pw ~* +@all");
    let mut first = proxy.connect();
    first.ask("AUTH one pw");
    give_up(&rig, &proxy, first, "INCR n", "INCR");
    assert_eq!(proxy.connect().ask("AUTH other pw; INCR n"), "+OK; :2");
    assert_eq!(proxy.connect().codes("AUTH one wrong; INCR n"), "-WRONGPASS :3");
    assert_eq!(proxy.connect().ask("AUTH one pw; SELECT 1; INCR n; INCR n"), "+OK; +OK; :1; :2");
    assert_eq!(proxy.connect().ask("AUTH one pw; INCR n; INCR n"), "+OK; :1; :4");
}

#[test]
fn a_write_whose_reply_was_delivered_is_not_matched_by_itself() {
    let (rig, proxy) = start();
    let mut first = proxy.connect();
    first.send("INCR n; XREAD BLOCK 0 STREAMS none $");
    assert_eq!(first.next(), ":1");
    time_out(first);
    wait_until("the proxy has seen the hang-up", || proxy.metric("unknown_total") == 1);
    assert_eq!(proxy.connect().ask("INCR n"), ":2");
    assert_eq!(proxy.connect().ask("INCR n; INCR m"), ":3; :1");
    assert_eq!(rig.server.number("n"), 3);
}

#[test]
fn an_overwrite_runs_again_unless_a_later_write_builds_on_it() {
    let (rig, proxy) = start();
    give_up(&rig, &proxy, proxy.connect(), "SET k v; INCR n; DEL gone", "INCR");
    rig.server.run("MSET k other gone back");
    assert_eq!(proxy.connect().ask("SET k v; INCR n; DEL gone; GET k"), "+OK; :1; :1; $1 v");

    give_up(&rig, &proxy, proxy.connect(), "DEL list; RPUSH list a", "RPUSH");
    assert_eq!(proxy.connect().ask("DEL list; RPUSH list a; LLEN list"), ":0; :1; :1");
}

#[test]
fn a_write_runs_again_once_its_key_was_replaced_or_flushed() {
    let (rig, proxy) = start();
    for reset in ["DEL n", "SET n 0", "FLUSHALL"] {
        rig.server.run("SET n 5");
        give_up(&rig, &proxy, proxy.connect(), "INCR n", "INCR");
        proxy.connect().ask(reset);
        assert_eq!((proxy.connect().ask("INCR n"), rig.server.number("n")), (":1".to_owned(), 1));
    }
}

#[test]
fn a_lock_is_granted_again_only_while_its_token_holds_it() {
    let (rig, proxy) = start();
    let lock = format!("SET lock {TOKEN} NX EX 1000");
    give_up(&rig, &proxy, proxy.connect(), &lock, "SET");
    assert_eq!([proxy.connect().ask(&lock), proxy.connect().ask(&lock)], ["+OK", "$-1"]);

    // Another has taken it meanwhile. With a value that all holders share, nothing could show that.
    for (lock, rivals) in [(lock.as_str(), "SET lock other"), ("SET lock 1 NX", "SET lock 1")] {
        rig.server.run("DEL lock");
        give_up(&rig, &proxy, proxy.connect(), lock, "SET");
        rig.server.run(rivals);
        assert_eq!(proxy.connect().ask(lock), "$-1");
    }
}

#[test]
fn a_commit_that_is_sent_again_without_its_watch_never_runs_anew() {
    let (rig, proxy) = start();
    let commit = "MULTI; SET k mine; EXEC";
    let mut first = proxy.connect();
    first.ask("INCR other; WATCH k");
    give_up(&rig, &proxy, first, commit, "EXEC");
    rig.server.run("SET k theirs");
    assert_eq!(proxy.connect().ask(commit), "+OK; +QUEUED; *1 +OK");

    let mut first = proxy.connect();
    first.ask("INCR other; WATCH k");
    rig.server.run("SET k theirs");
    give_up(&rig, &proxy, first, commit, "EXEC");
    assert_eq!(proxy.connect().ask(commit), "+OK; +QUEUED; *-1");
    assert_eq!(rig.server.query::<String>("GET k"), "theirs");
}

#[test]
fn a_retry_that_nothing_can_settle_is_unknown() {
    let (rig, proxy) = start();
    let load = testkit::cmd("SCRIPT LOAD return(redis.call('INCR','n'))");
    let unseen = format!("EVALSHA {} 0", rig.server.try_query::<String>(&load).unwrap());
    // Its client has no source to send.
    let mut client = proxy.connect();
    client.ask("SCRIPT EXISTS x; SET other 1");
    rig.server.run("ACL SETUSER default -script");
    assert!(client.ask(&unseen).starts_with(':'));
    give_up(&rig, &proxy, client, &unseen, "EVALSHA");
    let mut client = proxy.connect();
    assert_eq!(client.codes(&unseen), "-UNKNOWN");

    give_up(&rig, &proxy, proxy.connect(), "INCR m", "INCR");
    for key in rig.server.query::<Vec<String>>("KEYS verdis:session:*") {
        rig.server.run(&format!("DEL {key}"));
    }
    assert_eq!(proxy.connect().codes("INCR m"), "-UNKNOWN");
    assert_eq!(["n", "m"].map(|key| rig.server.number(key)), [2, 1]);
}
