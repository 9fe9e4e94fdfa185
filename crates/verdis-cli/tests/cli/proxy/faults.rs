//! Cuts, stalls and restarts between the proxy and the server.

use testkit::{Server, wait_until};
use verdis::drill::Fault;

use super::support::{PATIENT, Proxy};
use crate::support::Rig;

fn start(flags: &str) -> (Rig, Proxy) {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), flags);
    (rig, proxy)
}

#[test]
fn writes_apply_once_through_every_fault_and_are_counted() {
    let (rig, proxy) = start("--retry-for 50s --timeout 500ms");
    let mut client = proxy.connect();
    let faults = [Fault::lose_reply, Fault::cut_before, Fault::stall, Fault::hold];
    for (round, fault) in (0..).zip(faults) {
        rig.drill.inject(fault("INCR"));
        let n = round * 2;
        let expected = format!(":{}; +OK; +QUEUED; *1 :{}; ${} {}", n + 1, n + 2, 1, n + 2);
        assert_eq!(client.ask("INCR n; MULTI; INCR n; EXEC; GET n"), expected);
    }
    rig.drill.release();
    rig.settle(4);
    assert_eq!(rig.server.number("n"), 8);
    assert!(proxy.metric("reconnects_total") >= 4 && proxy.metric("resends_total") >= 8);
    assert!(proxy.metric("saved_writes_total") >= 4 && proxy.metric("latency_seconds_count") >= 4);
    assert_eq!(
        ["unknown_total", "commands_total", "clients"].map(|name| proxy.metric(name)),
        [0, 20, 1]
    );
}

#[test]
fn a_reconnect_restores_the_login_the_protocol_the_database_and_the_name() {
    let (rig, proxy) = start(PATIENT);
    rig.server.run("ACL SETUSER app on >secret ~* &* +@all");
    let mut client = proxy.connect();
    client.ask("HELLO 3 AUTH app secret; SELECT 4; CLIENT SETNAME me; AUTH app wrong; SELECT 99");
    rig.drill.inject(Fault::lose_reply("HSET"));
    let replies = client.ask("HSET h a secret; HGETALL h; ACL WHOAMI; CLIENT GETNAME");
    assert_eq!(replies, ":1; %1 $1 a $6 secret; $3 app; $2 me");
    rig.settle(1);
    assert_eq!(
        (rig.server.info("db4").starts_with("keys=2"), rig.server.info("db0")),
        (true, String::new())
    );

    rig.server.run("ACL SETUSER app resetpass >other");
    rig.server.run("CLIENT KILL USER app");
    client.send("GET k");
    assert!(client.next().contains("WRONGPASS") && client.next() == "closed");
    assert!(!proxy.desk.read("stderr").contains("secret"));
}

#[test]
fn a_lost_watch_is_a_conflict_and_a_commit_is_found() {
    let (rig, proxy) = start(PATIENT);
    let mut client = proxy.connect();
    rig.drill.inject(Fault::cut_before("GET"));
    assert_eq!(client.ask("WATCH k; GET k"), "+OK; $-1");
    assert_eq!(client.ask("MULTI; INCR k; EXEC"), "+OK; +QUEUED; *-1");
    rig.drill.inject(Fault::lose_reply("EXEC"));
    assert_eq!(client.ask("WATCH k; MULTI; INCR k; EXEC"), "+OK; +OK; +QUEUED; *1 :1");
    rig.settle(2);
    assert_eq!(rig.server.number("k"), 1);
}

#[test]
fn state_that_cannot_be_restored_closes_the_client() {
    let (server, proxy) = super::start();
    let [mut subscriber, mut cache, mut worker, mut plain] = [(); 4].map(|()| proxy.connect());
    subscriber.ask("SUBSCRIBE news");
    cache.ask("HELLO 3; CLIENT TRACKING ON; GET k");
    plain.ask("INCR n");
    worker.ask("INCR n");
    worker.send("XREAD BLOCK 0 STREAMS jobs $");
    wait_until("it blocks", || server.info("blocked_clients") == "1");
    server.run("CLIENT KILL TYPE pubsub");
    server.run("CLIENT KILL TYPE normal");
    assert_eq!([subscriber.next(), worker.next()], ["closed"; 2]);
    assert_eq!(cache.rest(), [">2 $10 invalidate _"]);
    assert_eq!(plain.ask("INCR n"), ":3");
    assert!(proxy.desk.read("stderr").contains("a blocking command is unknown"));
}

#[test]
fn a_resp3_subscribers_writes_apply_once_before_it_is_closed() {
    let (rig, proxy) = start(PATIENT);
    let mut client = proxy.connect();
    client.ask("HELLO 3; SUBSCRIBE news");
    rig.drill.inject(Fault::lose_reply("INCR"));
    client.send("INCR n");
    assert_eq!((client.rest(), rig.server.number("n")), (vec![":1".to_owned()], 1));
}

#[test]
fn it_acts_as_a_server_that_is_down_only_when_a_resend_is_harmless() {
    let mut server = Server::start();
    let proxy = Proxy::start(&server.url(), "--retry-for 2s");
    let [mut frozen, mut watcher, mut selecting] = [(); 3].map(|()| proxy.connect());
    assert_eq!(
        [frozen.ask("INCR n"), watcher.ask("WATCH n"), selecting.ask("WATCH n")],
        [":1", "+OK", "+OK"]
    );
    server.signal("STOP");
    assert_eq!(frozen.codes("INCR n; INCR n; FLUSHALL"), "-UNKNOWN -UNKNOWN -NOTRUN");
    assert_eq!(proxy.metric("unknown_total"), 2);
    server.kill();
    let mut fresh = proxy.connect();
    fresh.send("INCR n; GET n");
    selecting.send("SELECT 1");
    // Closed, it might reconnect and commit without its WATCH.
    assert_eq!(watcher.codes("GET n"), "-NOTRUN");
    assert_eq!(fresh.next(), "closed");
    assert!(selecting.next().starts_with("-NOTRUN"));
    server.restart();
    assert_eq!(selecting.codes("INCR n"), "-NOTRUN");
    assert_eq!(watcher.codes("MULTI; INCR n; EXEC"), "+OK +QUEUED *-1");
    assert_eq!(frozen.ask("INCRBY n 1"), ":1");
}

#[test]
fn a_slow_read_is_waited_for_and_not_repeated() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "--retry-for 1s --timeout 200ms");
    let mut client = proxy.connect();
    wait_until("it is connected", || {
        client.ask("PING") == "+PONG" || {
            client = proxy.connect();
            false
        }
    });
    server.run("CLIENT PAUSE 2000");
    assert_eq!((client.ask("GET k"), server.calls("get")), ("$-1".to_owned(), 1));
}

#[test]
fn a_write_whose_client_hung_up_is_blocked() {
    let (rig, proxy) = start(PATIENT);
    let mut client = proxy.connect();
    client.ask("INCR n");
    // The request is held, and the resend never arrives, so that the write stays in doubt.
    rig.drill.inject(Fault::hold("INCR"));
    rig.drill.inject(Fault::cut_before("INCR").times(u64::MAX));
    client.send("INCR n");
    wait_until("it has been resent for a while", || rig.drill.fired() > 7);
    drop(client);
    wait_until("the old session takes no more calls", || {
        let keys: Vec<String> = rig.server.query("KEYS verdis:session:*");
        keys.iter().any(|key| rig.server.query(&format!("HEXISTS {key} closed")))
    });
    rig.drill.release();
    rig.settle(rig.drill.fired());
    assert_eq!(rig.server.number("n"), 1);
}
