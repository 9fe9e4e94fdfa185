//! `verdis blame`, under scripted clients.

use serde_json::Value;
use testkit::{Cluster, Server, cmd, pipe, wait_until};
use verdis::redis::{self, Connection};

use crate::support::{Desk, Running, direct};

fn watch(desk: &Desk, flags: &str) -> Running {
    let running = desk.spawn(&format!("blame --for 5m {flags}"));
    wait_until("it is watching", || desk.read("stderr").contains("watching"));
    running
}

fn named(server: &Server, name: &str) -> Connection {
    let mut connection = server.connect().unwrap();
    send(&mut connection, &format!("CLIENT SETNAME {name}"));
    connection
}

fn send(connection: &mut Connection, lines: &str) {
    pipe(&lines.split("; ").collect::<Vec<_>>()).ignore_errors().exec(connection).unwrap();
}

/// Returns whether it committed.
fn commit(connection: &mut Connection) -> bool {
    let replies: Vec<redis::Value> =
        pipe(&["MULTI", "SET result secret", "EXEC"]).query(connection).unwrap();
    replies[2] != redis::Value::Nil
}

fn conflicts(desk: &Desk, running: Running) -> Vec<String> {
    running.signal("INT");
    assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
    assert!(!(desk.read("stdout") + &desk.read("stderr")).contains("secret"));
    let words = |row: &Value| {
        let fields = [
            &row["victim"]["name"],
            &row["key"],
            &row["cause"],
            &row["certainty"],
            &row["writer"]["name"],
            &row["writer"]["command"],
        ];
        fields.iter().filter_map(|field| field.as_str()).collect::<Vec<_>>().join(" ")
    };
    desk.rows("stdout").iter().map(words).collect()
}

#[test]
fn each_abort_is_charged_to_its_writer() {
    for (flags, certainty) in [("--enable-events", "confirmed"), ("", "likely")] {
        let (server, desk) = direct();
        let (mut victim, running) =
            (named(&server, "victim"), watch(&desk, &format!("--json {flags}")));
        let mut writer = named(&server, "writer");
        let big = format!("SET k {}", "secret".repeat(400_000));
        let cases = [
            (big.as_str(), false),
            ("EVAL redis.call('append',KEYS[1],'x') 1 k", false),
            ("MULTI; GET k; DEL k; EXEC", false),
            ("SADD set a; SUNIONSTORE k set", false),
            ("SADD k a", true),
            ("SELECT 1; SET k secret; FLUSHDB; SELECT 0", true),
            ("FLUSHDB", false),
        ];
        for (lines, commits) in cases {
            send(&mut victim, "WATCH other k");
            send(&mut writer, lines);
            assert_eq!(commit(&mut victim), commits);
        }
        send(&mut victim, "WATCH k; INCR k");
        assert!(!commit(&mut victim));
        send(&mut victim, "WATCH k; INCR k; UNWATCH; MULTI; EXEC");
        let write = |who: &str| format!("victim k write {certainty} {who}");
        let mut expected =
            ["writer SET", "writer APPEND", "writer DEL", "writer SUNIONSTORE", "victim INCR"]
                .map(write)
                .to_vec();
        expected.insert(4, "victim k flush likely writer FLUSHDB".to_owned());
        assert_eq!(conflicts(&desk, running), expected);
        assert!(
            desk.read("stderr").contains("6 conflicts in 8 transactions")
                && desk.read("stderr").contains("5 of 8 (62%)  writer -> victim")
        );
        assert_eq!(server.query::<Vec<String>>("CONFIG GET notify-keyspace-events")[1], "");
    }
}

#[test]
fn events_tell_no_ops_and_expiry_apart_and_patterns_choose_keys() {
    let (server, desk) = direct();
    server.run("CONFIG SET notify-keyspace-events EA");
    server.run("SADD cart:1 a");
    let (mut victim, mut idle, mut writer) =
        (named(&server, "victim"), named(&server, "idle"), named(&server, "writer"));
    let running = watch(&desk, "--json 'cart:[^x]'");
    for key in ["cart:1", "cart:x"] {
        send(&mut victim, &format!("WATCH cart:1 {key}"));
        send(&mut idle, "SADD cart:1 a");
        send(&mut writer, &format!("SADD {key} b"));
        assert!(!commit(&mut victim));
    }
    send(&mut victim, "MULTI; PEXPIRE cart:1 500; EXEC; WATCH cart:1");
    wait_until("the key expires", || !server.query::<bool>("EXISTS cart:1"));
    assert!(!commit(&mut victim));
    assert_eq!(
        conflicts(&desk, running),
        ["victim cart:1 write confirmed writer SADD", "victim cart:1 expired confirmed"]
    );
}

#[test]
fn every_master_of_a_cluster_is_watched() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let running = watch(&desk, "--json --enable-events");
    for key in ["a", "b", "c"] {
        let mut victim = named(&cluster.nodes[cluster.first_owner(key)], key);
        send(&mut victim, &format!("WATCH {key}; INCR {key}; MULTI; INCR {key}; EXEC"));
        wait_until("it is reported", || {
            desk.read("stdout").contains(&format!("\"key\":\"{key}\""))
        });
    }
    assert_eq!(
        conflicts(&desk, running),
        ["a", "b", "c"].map(|key| format!("{key} {key} write confirmed {key} INCR"))
    );
}

#[test]
fn it_ends_by_itself_and_restores_the_setting_when_monitor_is_denied() {
    let (server, desk) = direct();
    desk.run("blame --for 50ms", 0).says("two thirds").says("0 conflicts");
    server.try_query::<()>(&cmd("ACL SETUSER app on >pw ~* +@all -monitor")).unwrap();
    desk.run("blame --user app -a pw --enable-events", 2).says("NOPERM");
    assert_eq!(server.query::<Vec<String>>("CONFIG GET notify-keyspace-events")[1], "");
}

#[test]
fn neither_a_reader_nor_an_idle_trim_is_blamed_and_a_hangup_restores_the_setting() {
    let (server, desk) = direct();
    server.run("RPUSH k 1");
    let (mut victim, running) = (named(&server, "victim"), watch(&desk, "--json --enable-events"));
    let (mut idler, mut writer) = (named(&server, "idler"), named(&server, "writer"));
    send(&mut victim, "WATCH k");
    send(&mut idler, "LTRIM k 0 99");
    send(&mut writer, "RPUSH k 2");
    assert!(!commit(&mut victim));

    send(&mut victim, "WATCH k");
    let mut worker = named(&server, "worker");
    worker.send_packed_command(&cmd("BRPOPLPUSH source k 0").get_packed_command()).unwrap();
    wait_until("the worker waits", || server.info("blocked_clients") == "1");
    send(&mut writer, "LPUSH source job");
    send(&mut idler, "LLEN k");
    assert!(!commit(&mut victim));

    running.signal("HUP");
    assert_eq!(running.wait(), Some(0));
    let writers: Vec<_> =
        desk.rows("stdout").iter().map(|row| row["writer"]["name"].clone()).collect();
    assert!(writers.len() == 2 && writers[0] == "writer" && writers[1] != "idler", "{writers:?}");
    assert_eq!(server.query::<Vec<String>>("CONFIG GET notify-keyspace-events")[1], "");
}
