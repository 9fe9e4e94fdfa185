//! `verdis doctor`, and its findings in `run --check` and at the proxy's start.

use testkit::{Cluster, Sentinels, Server, wait_until};

use crate::support::{Desk, Ended, direct};

/// The findings that do not hold, as `check:status`. The version's depends on the server under test.
#[track_caller]
fn doctor(url: &str, flags: &str, code: i32) -> (String, Ended) {
    let ended = Desk::new(url.to_owned()).run(&format!("doctor --json {flags}"), code);
    let rows = ended.rows();
    let notable = rows.iter().filter(|row| row["status"] != "holds" && row["check"] != "version");
    let words = notable.map(|row| format!("{}:{}", row["check"], row["status"]).replace('"', ""));
    (words.collect::<Vec<_>>().join(" "), ended)
}

const DURABLE: [&str; 2] = ["appendonly yes", "appendfsync always"];

fn as_user(server: &Server, rules: &str) -> String {
    server.run(&format!("ACL SETUSER app reset on >secret {rules}"));
    format!("redis://app:secret@127.0.0.1:{}", server.port())
}

#[test]
fn an_ordinary_server_gets_advice_and_a_durable_one_none() {
    let (server, desk) = direct();
    assert_eq!(doctor(&server.url(), "", 0).0, "persistence:advice");
    let ended = desk.run("doctor", 0);
    assert!(ended.stdout.contains("appendonly yes"), "{}", ended.stdout);
    let server = Server::with(&DURABLE);
    assert_eq!(doctor(&server.url(), "-3 -n 2", 0).0, "");
    server.run("CONFIG SET appendfsync everysec");
    assert_eq!(doctor(&server.url(), "", 0).0, "persistence:advice");
}

#[test]
fn it_changes_nothing_even_where_multi_is_denied() {
    let server = Server::with(&DURABLE);
    server.run("SET verdis:receipt:doctor kept");
    let state = || {
        let fields =
            ["rdb_changes_since_last_save", "aof_current_size", "number_of_cached_scripts"];
        (fields.map(|field| server.info(field)), server.query::<Vec<String>>("KEYS *"))
    };
    let before = state();
    doctor(&server.url(), "", 0);
    for rules in ["-multi", "-@transaction", "-discard -exec"] {
        doctor(&as_user(&server, &format!("~* +@all {rules}")), "", 1);
    }
    assert_eq!(state(), before);
    for write in ["set", "del", "hset", "hdel", "pexpire", "zadd", "xack", "xreadgroup"] {
        assert_eq!(server.calls(write), u64::from(write == "set"), "{write}");
    }
}

#[test]
fn eviction_fails_only_where_any_key_can_go() {
    let server = Server::with(&DURABLE);
    let url = server.url();
    server.run("CONFIG SET maxmemory-policy allkeys-lru");
    assert_eq!(doctor(&url, "", 0).0, "");
    server.run("CONFIG SET maxmemory 100mb");
    assert_eq!(doctor(&url, "", 1).0, "eviction:fails");
    assert_eq!(doctor(&url, "--assume-no-eviction", 0).0, "eviction:advice");
    server.run("SET a 1");
    server.run("CONFIG SET maxmemory 1");
    wait_until("it has evicted", || server.info("evicted_keys") != "0");
    server.run("CONFIG SET maxmemory 100mb");
    assert_eq!(doctor(&url, "--assume-no-eviction", 1).0, "eviction:fails");

    server.run("CONFIG SET maxmemory-policy volatile-lru");
    let has_field_expiry =
        server.try_query::<Vec<i64>>(&testkit::cmd("HPTTL a FIELDS 1 f")).is_ok();
    assert_eq!(doctor(&url, "", 0).0, if has_field_expiry { "" } else { "eviction:advice" });
    let right = if has_field_expiry { "hpexpire" } else { "zadd" };
    if has_field_expiry {
        assert_eq!(doctor(&as_user(&server, "~* +@all -hpexpire"), "", 0).0, "eviction:advice");
    }
    let (found, ended) = doctor(&as_user(&server, &format!("~* +@all -zadd -{right}")), "", 1);
    assert!(found == "eviction:fails" && ended.stdout.contains(&format!("+{right}")), "{found}");
}

#[test]
fn each_missing_right_is_named_and_granting_it_is_enough() {
    let server = Server::with(&DURABLE);
    let url = as_user(&server, "~app:* +@all -@scripting -hdel -watch -acl");
    let (found, ended) = doctor(&url, "", 1);
    assert_eq!(found, "writes:unknown scripts:fails acl:fails acl:fails acl:fails");
    for fix in ended.rows().iter().filter_map(|row| row["fix"].as_str()?.strip_prefix("add ")) {
        server.run(&format!("ACL SETUSER app {}", fix.split(" to ").next().unwrap()));
    }
    assert_eq!(doctor(&url, "", 0).0, "");
    assert_eq!(doctor(&url, "--receipt-prefix other:", 1).0, "writes:unknown acl:fails acl:fails");
    let desk = Desk::new(url);
    desk.write("f", "INCR app:n");
    desk.run("run f --job j --once", 0);
    assert_eq!(server.number("app:n"), 1);
}

#[test]
fn what_a_hosted_service_hides_is_unknown_and_never_holds() {
    let hidden = ["rename-command CONFIG \"\"", "rename-command ACL \"\"", "appendonly yes"];
    let server = Server::with(&[&hidden[..], &["user app on >secret ~* +@all -info"]].concat());
    assert_eq!(doctor(&server.url(), "", 0).0, "persistence:unknown");
    let (found, _) = doctor(&format!("redis://app:secret@127.0.0.1:{}", server.port()), "", 0);
    assert_eq!(found, "acl:advice eviction:unknown persistence:unknown replicas:unknown");

    let server = Server::with(&["maxmemory 100mb", "maxmemory-policy allkeys-lfu"]);
    assert!(doctor(&as_user(&server, "~* +@all -info"), "", 1).0.contains("eviction:fails"));
    let server = Server::with(&["rename-command EVAL \"\""]);
    assert!(doctor(&server.url(), "", 1).0.starts_with("scripts:fails"));
}

#[test]
fn a_server_that_takes_no_writes_fails() {
    let server = Server::with(&DURABLE);
    for (setting, fix) in [("maxmemory", "raise maxmemory"), ("min-replicas-to-write", "replicas")]
    {
        server.run(&format!("CONFIG SET {setting} 1"));
        let (found, ended) = doctor(&server.url(), "", 1);
        assert!(found == "writes:fails" && ended.stdout.contains(fix), "{}", ended.stdout);
        server.run(&format!("CONFIG SET {setting} 0"));
    }
    let replica = server.replica(&DURABLE);
    assert_eq!(doctor(&replica.url(), "", 1).0, "writes:fails replicas:unknown");
}

#[test]
fn writes_wait_for_replicas_unless_the_user_lacks_a_right() {
    let server = Server::with(&DURABLE);
    let _replica = server.replica(&[]);
    for (rules, status, words, fix) in [
        ("", "holds", "writes wait for the replicas", None),
        ("-wait", "advice", "a failover can lose", Some("+wait")),
        ("-info", "unknown", "less reliably", Some("+info")),
        ("-info -wait", "unknown", "a failover can lose", Some("+wait")),
    ] {
        let rows = doctor(&as_user(&server, &format!("~* +@all {rules}")), "", 0).1.rows();
        let row = rows.iter().find(|row| row["check"] == "replicas").unwrap();
        assert!(
            row["status"] == status && row["message"].as_str().unwrap().contains(words),
            "{row}"
        );
        assert!(fix.is_none_or(|fix| row["fix"].as_str().unwrap().contains(fix)), "{row}");
    }
}

#[test]
fn bad_flags_a_wrong_login_and_a_dead_server_have_the_usual_exits() {
    let (mut server, desk) = direct();
    desk.run("doctor --nonsense", 2);
    desk.run("doctor --receipt-prefix '{'", 2);
    desk.run("doctor --user nobody -a wrong", 2);
    server.kill();
    assert_eq!(desk.run("doctor", 4).stdout, "");
}

#[test]
fn every_master_of_a_cluster_is_asked() {
    let mut cluster = Cluster::with(false, &DURABLE);
    assert_eq!(doctor(&cluster.url(), "", 0).0, ["replicas:advice"; 3].join(" "));
    cluster.nodes[1].run("CONFIG SET maxmemory 100mb");
    cluster.nodes[1].run("CONFIG SET maxmemory-policy allkeys-lru");
    let rows = doctor(&cluster.url(), "", 1).1.rows();
    let failing = rows.iter().filter(|row| row["status"] == "fails").map(|row| &row["server"]);
    assert_eq!(Vec::from_iter(failing), [&format!("127.0.0.1:{}", cluster.nodes[1].port())]);
    cluster.nodes[2].kill();
    assert!(doctor(&cluster.url(), "", 4).0.contains("connection:unknown"));
}

#[test]
fn behind_sentinel_the_master_is_asked() {
    let setup = Sentinels::with(&DURABLE, &[]);
    let desk = Desk::new(String::new());
    let line =
        format!("doctor --json --sentinel 127.0.0.1:{} --master main", setup.sentinels[0].port());
    let ended = Ended::from(desk.command(&line).env_remove("VERDIS_URL").output().unwrap());
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    let master = format!("127.0.0.1:{}", setup.master.port());
    assert!(ended.rows().iter().all(|row| row["server"] == master));
    assert!(ended.stdout.contains("writes wait for the replicas"));
}

#[test]
fn check_tells_what_fails_for_its_kind_of_run() {
    let server = Server::start();
    let desk = Desk::new(as_user(&server, "~* +@all -@scripting"));
    desk.write("f", "INCR n");
    assert!(!desk.run("run f --check", 0).stderr.contains("warning"));
    desk.run("run f --check --job j --once", 2).says("+eval");
    server.run("CONFIG SET maxmemory 1");
    desk.run("run f --check", 0).says("memory is full");
    server.run("CONFIG SET maxmemory 100mb");
    server.run("CONFIG SET maxmemory-policy allkeys-lru");
    let desk = Desk::new(server.url());
    desk.write("f", r#"{"op": "id", "command": ["INCR", "n"]}"#);
    desk.run("run f --check --once", 2).says("evict any key");
    desk.run("run f --check --once --assume-no-eviction", 0);
    desk.write("g", "INCR n");
    desk.run("run g --check --job j --once", 0).says("evict any key");
    assert_eq!(server.query::<u64>("DBSIZE"), 0);
}

#[test]
fn behind_the_proxy_it_still_hears_the_server() {
    let server = Server::with(&DURABLE);
    as_user(&server, "~* +@all -eval");
    let desk = Desk::new(server.url());
    let _running = desk.spawn("proxy --listen 0");
    let address =
        || Some(desk.read("stderr").split_once("listening on ")?.1.split_once('\n')?.0.to_owned());
    wait_until("it listens", || address().is_some());
    let url = format!("redis://app:secret@{}", address().unwrap());
    assert_eq!(doctor(&url, "", 1).0, "scripts:fails");
}

#[test]
fn the_proxy_starts_without_its_server_and_warns_once_it_is_there() {
    let mut server = Server::with(&["maxmemory 100mb", "maxmemory-policy allkeys-lru"]);
    server.kill();
    let desk = Desk::new(server.url());
    let _running = desk.spawn("proxy --listen 0");
    wait_until("it listens", || desk.read("stderr").contains("listening on"));
    server.restart();
    wait_until("it warns", || desk.read("stderr").contains("allkeys-lru can evict any key"));
    assert!(!desk.read("stderr").contains("appendonly"));
}
