//! Ways in which a client could tell a session from a connection.

use testkit::Server;

use super::support::{Proxy, Wire};

/// Sends each line through the proxy, and directly to a server of its own. The replies must be the same.
fn compare(proxy: &Proxy, lines: &[&str]) -> (Wire, Wire, Server) {
    let other = Server::start();
    let (mut client, mut direct) = (proxy.connect(), Wire::to(&other.url()));
    for line in lines {
        let [own, expected] = [&mut client, &mut direct].map(|wire| wire.ask(line));
        assert!(own == expected || line.starts_with("HELLO"), "{line}: {own} is not {expected}");
    }
    (client, direct, other)
}

#[test]
fn simple_writes_get_their_exact_replies_alone_and_together() {
    let (_server, proxy) = super::start();
    let writes = [
        "set k 9223372036854775806",
        "incr k",
        "INCR k",
        "SET k 1 NX",
        "SET k -9007199254740993 XX",
        "DECRBY k 2",
        "HINCRBY h f 9007199254740995",
        "HINCRBY k f 1",
        "MSET a 1 b 2",
        "ZADD z INCR 1.5 m",
        "ZADD z NX INCR 1 m",
        "XADD s 1-1 f v",
        "LTRIM none 0 1",
        "DEL a b k h z s",
    ];
    let together = writes.join("; ");
    compare(&proxy, &[&writes[..], &[&together, "HELLO 3"], &writes, &[&together]].concat());
}

#[test]
fn listings_leave_out_the_sessions_keys_unless_they_are_asked_for() {
    let (_server, proxy) = super::start();
    let (mut client, ..) = compare(&proxy, &["SET k v", "KEYS *", "SCAN 0; SET k w", "KEYS *:*"]);
    assert_eq!(client.codes("KEYS verdis:*"), "*1");
}

#[test]
fn tracking_and_keyspace_events_show_only_the_callers_keys() {
    let (server, proxy) = super::start();
    server.run("CONFIG SET notify-keyspace-events KEA");
    let [mut tracker, mut listener, mut writer] = [(); 3].map(|()| proxy.connect());
    tracker.ask("HELLO 3; CLIENT TRACKING ON BCAST NOLOOP");
    listener.ask("PSUBSCRIBE __key*");
    assert_eq!(tracker.ask("INCR own; MULTI; INCR own; EXEC"), ":1; +OK; +QUEUED; *1 :2");
    assert_eq!(writer.ask("INCR other"), ":1");
    assert_eq!(tracker.next(), ">2 $10 invalidate *1 $5 other");
    for end in
        ["own $6 incrby", "incrby $3 own", "own $6 incrby", "incrby $3 own", "other $6 incrby"]
    {
        let event = listener.next();
        assert!(event.ends_with(end), "{event}");
    }
}

#[test]
fn unusual_commands_in_a_block_answer_as_they_do_directly() {
    let (_server, proxy) = super::start();
    let lines = [
        "MULTI; UNSUBSCRIBE; INCR n; PUNSUBSCRIBE a*; EXEC",
        "HELLO 3",
        "SUBSCRIBE a",
        "MULTI; PING; UNSUBSCRIBE a; INCR n; EXEC",
        "INCR n",
    ];
    let (mut client, mut direct, _other) = compare(&proxy, &lines);
    // Valkey has words of its own for this refusal.
    assert_eq!(client.codes("MULTI; SAVE"), direct.codes("MULTI; SAVE"));
}

/// These came with Redis 8.8. Other servers must refuse them in the same words either way.
#[test]
fn a_ranking_keeps_its_order_and_a_large_index_is_not_rounded() {
    let (_server, proxy) = super::start();
    let vectors: Vec<_> =
        (0..12).map(|n| format!("VADD v VALUES 2 {n} 7 name{n} NOQUANT")).collect();
    let lines = [
        "HELLO 3",
        &vectors.join("; "),
        "VSIM v VALUES 2 3 1 WITHSCORES TRUTH; INCR n",
        "ARSET a 0 x; ARSEEK a 9007199254740993",
    ];
    let (mut client, mut direct, _other) = compare(&proxy, &lines);
    let reply = client.ask("ARINSERT a y");
    assert!(reply == direct.ask("ARINSERT a y") || reply.starts_with("-UNKNOWN it ran"), "{reply}");
}

#[test]
fn exec_says_why_the_server_refused_a_command_that_the_proxy_had_queued() {
    let (server, proxy) = super::start();
    let mut client = proxy.connect();
    assert_eq!(client.ask("INCR n; MULTI; INCR n"), ":1; +OK; +QUEUED");
    server.run("CONFIG SET maxmemory 1");
    assert!(client.ask("EXEC").starts_with("-EXECABORT Transaction discarded because of: OOM"));
}
