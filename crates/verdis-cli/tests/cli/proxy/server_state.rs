//! Paused, full, demoted and guarded servers, and those with other commands than Verdis knows.

use testkit::{Endpoint, Hosted, Server, wait_until};
use verdis::drill::Fault;

use super::support::{Proxy, Wire};
use crate::support::Rig;

#[test]
fn a_write_waits_out_a_pause_and_a_server_that_is_down() {
    let mut server = Server::with(&["appendonly yes", "appendfsync always"]);
    let proxy = Proxy::start(&server.url(), "");
    let [mut writer, mut watcher] = [(); 2].map(|()| proxy.connect());
    assert_eq!(watcher.ask("INCR w; WATCH w"), ":1; +OK");
    server.run("CLIENT PAUSE 5000 WRITE");
    watcher.send("MULTI; INCR w; EXEC");
    assert_eq!(writer.ask("INCR n"), ":1");
    assert_eq!([(); 3].map(|()| watcher.next()), ["+OK", "+QUEUED", "*1 :2"]);

    server.kill();
    wait_until("the port is closed", || server.connect().is_err());
    writer.send("INCR n");
    writer.stays_silent_for(std::time::Duration::from_secs(5));
    server.restart();
    assert_eq!(writer.next(), ":2");
}

#[test]
fn writes_leave_a_demoted_master_and_a_lasting_replica_gives_its_error() {
    let hosted = Hosted::start();
    let proxy = Proxy::start(&hosted.endpoint.url(), "");
    let [mut writer, mut watcher, mut worker, mut reader] = [(); 4].map(|()| proxy.connect());
    assert_eq!(
        [writer.ask("INCR n"), watcher.ask("INCR w"), reader.ask("GET n")],
        [":1", ":1", "$1 1"]
    );
    worker.send("BLPOP jobs 0");
    wait_until("it blocks", || hosted.old.info("blocked_clients") == "1");
    hosted.demote(false);
    writer.send("INCR n");
    wait_until("the old master has refused it on a new connection", || hosted.refusals() > 2);
    hosted.endpoint.move_to(&hosted.new);
    assert_eq!([writer.next(), reader.ask("RPUSH jobs a")], [":2", ":1"]);
    assert_eq!(worker.next(), "*2 $4 jobs $1 a");
    let commit = "WATCH w; MULTI; INCR w; EXEC";
    assert_eq!(
        [watcher.codes(commit), watcher.codes(commit)],
        ["+OK +OK +QUEUED *-1", "+OK +OK +QUEUED *1"]
    );
    assert_eq!(["n", "w"].map(|key| hosted.new.number(key)), [2, 2]);

    let on_replica = Proxy::start(&hosted.old.url(), "");
    let mut client = on_replica.connect();
    assert_eq!(client.codes("INCR n; GET none"), "-READONLY $-1");
    let outcomes = [client.codes(commit), client.codes(commit)];
    assert!(outcomes.contains(&"+OK +OK -READONLY -EXECABORT".to_owned()), "{outcomes:?}");
}

#[test]
fn wait_does_not_vouch_for_a_write_that_a_failover_lost() {
    for has_key in [false, true] {
        let Hosted { mut old, new, endpoint } = Hosted::start();
        let proxy = Proxy::start(&endpoint.url(), "");
        let mut client = proxy.connect();
        if has_key {
            assert_eq!(client.ask("INCR kept; WAIT 1 0"), ":1; :1");
        }
        new.run("REPLICAOF NO ONE");
        let _replica = new.replica(&[]);
        assert_eq!(client.ask("INCR n; INCR n"), ":1; :2");
        endpoint.move_to(&new);
        old.kill();
        assert_eq!(client.ask("WAIT 1 0; WAIT 1 0; GET n"), ":0; :0; $-1");
        assert_eq!(proxy.metric("lost_writes_total"), if has_key { 2 } else { 0 });

        // A reconnect that loses nothing spoils nothing.
        assert_eq!(client.ask("INCR n"), ":1");
        new.run("CLIENT KILL TYPE normal");
        assert_eq!(client.ask("WAIT 1 0"), ":1");
        assert_eq!(proxy.metric("lost_writes_total"), if has_key { 2 } else { 0 });
    }
}

#[test]
fn wait_checks_each_new_master_again() {
    let Hosted { mut old, new, endpoint } = Hosted::start();
    let proxy = Proxy::start(&endpoint.url(), "");
    let mut client = proxy.connect();
    new.run("REPLICAOF NO ONE");
    let _replica = new.replica(&[]);
    assert_eq!(client.ask("INCR n"), ":1");
    old.run("CLIENT KILL TYPE normal");
    client.send("WAIT 1 0");
    wait_until("it has passed its check, and blocks", || old.info("blocked_clients") == "1");
    endpoint.move_to(&new);
    old.kill();
    assert_eq!(client.next(), ":0");
}

#[test]
fn a_restart_without_data_looks_like_one_to_a_client_with_a_write_in_doubt() {
    let mut server = Server::start();
    let proxy = Proxy::start(&server.url(), "");
    let mut client = proxy.connect();
    assert_eq!(client.ask("INCR n"), ":1");
    server.signal("STOP");
    client.send("INCR n");
    client.wait_in_vain();
    server.restart();
    if !server.is_at_least(7, 0) {
        return assert!(client.next().starts_with("-UNKNOWN"));
    }
    assert!(client.next().starts_with("closed"));
    assert_eq!(
        ["unknown_writes_total", "lost_writes_total"].map(|name| proxy.metric(name)),
        [1, 1]
    );
    // A worker may have seen the first attempt, so its retry must not run.
    let mut client = proxy.connect();
    assert!(client.ask("INCR n").starts_with("-UNKNOWN"));
    assert_eq!(client.ask("INCR n"), ":1");
}

#[test]
fn a_full_server_can_be_drained_under_every_policy() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), "");
    for policy in [
        "noeviction",
        "volatile-lru",
        "volatile-lfu",
        "volatile-ttl",
        "volatile-random",
        "allkeys-lru",
    ] {
        let answers = [server.url(), proxy.url()].map(|url| {
            server.run("CONFIG SET maxmemory 0");
            server.run("FLUSHALL");
            server.run("RPUSH list a b");
            server.run("SET k v");
            server.run(&format!("CONFIG SET maxmemory-policy {policy}"));
            server.run("CONFIG SET maxmemory 1");
            let mut client = Wire::to(&url);
            [client.ask("LPOP list"), client.codes("DEL k; SET other v; LLEN list; LPOP list")]
        });
        assert_eq!(answers[1], answers[0], "{policy}");
    }
    assert!(proxy.metric("unguarded_writes_total") > 0);
    assert!(proxy.desk.read("stderr").contains("evicts each session's key"));
}

#[test]
fn a_guard_that_is_switched_on_later_holds() {
    let server = Server::start();
    let _replica = server.replica(&[]);
    let proxy = Proxy::start(&server.url(), "");
    let mut client = proxy.connect();
    for (count, (on, off, code)) in (1..).zip([
        ("CONFIG SET min-replicas-to-write 2", "CONFIG SET min-replicas-to-write 1", "-NOREPLICAS"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "-OOM"),
        ("ACL SETUSER default -incr", "ACL SETUSER default +incr", "-NOPERM"),
    ]) {
        assert_eq!(client.ask("INCR n"), format!(":{count}"));
        server.run(on);
        assert_eq!(client.codes("INCR n; INCR n"), format!("{code} {code}"));
        server.run(off);
    }
    assert_eq!(client.ask("INCR n"), ":4");
}

#[test]
fn one_logins_rights_do_not_affect_anothers() {
    let rig = Rig::start();
    rig.server.run("ACL SETUSER health on >pw +ping");
    rig.server.run("ACL SETUSER reader on >pw ~* +@read");
    let proxy = Proxy::start(&rig.drill.url(), "");
    assert_eq!(proxy.connect().ask("AUTH health pw; PING"), "+OK; +PONG");
    assert_eq!(proxy.connect().ask("AUTH reader pw; GET k; HGETALL h"), "+OK; $-1; *0");

    let mut client = proxy.connect();
    let sha = client.ask("SCRIPT LOAD \"return redis.call('INCR', 'n')\"")[4..].to_owned();
    assert_eq!(proxy.connect().codes("AUTH health pw; SCRIPT FLUSH"), "+OK -NOPERM");
    rig.drill.inject(Fault::lose_reply("EVAL"));
    assert_eq!(client.ask(&format!("EVALSHA {sha} 0")), ":1");
    assert_eq!(client.codes(&format!("SCRIPT FLUSH; EVALSHA {sha} 0")), "+OK -NOSCRIPT");
    assert_eq!((rig.drill.fired(), rig.server.number("n")), (1, 1));
}

#[test]
fn the_newest_login_is_used_after_a_cut() {
    let server = Server::with(&["user app on >old >new ~* +@all"]);
    let proxy = Proxy::start(&server.url(), "");
    let mut client = proxy.connect();
    client.ask("HELLO 3 AUTH app old SETNAME me; AUTH app new");
    server.run("ACL SETUSER app <old");
    server.run("CLIENT KILL USER app");
    assert_eq!(client.ask("INCR n; ACL WHOAMI; CLIENT GETNAME; GET none"), ":1; $3 app; $2 me; _");
}

#[test]
fn a_block_that_no_script_can_hold_has_its_scripts_sources() {
    let (server, proxy) = super::start();
    let (mut client, source) = (proxy.connect(), "return redis.call('INCR', 'n')");
    assert_eq!(client.ask(&format!("EVAL \"{source}\" 0")), ":1");
    let sha = verdis::redis::Script::new(source).get_hash().to_owned();
    let block = format!("MULTI; EVALSHA {sha} 0; RPUSH list {}; EXEC", "x ".repeat(8000));
    assert_eq!(client.ask(&block), "+OK; +QUEUED; +QUEUED; *2 :2 :8000");
    assert_eq!((server.number("n"), proxy.metric("unguarded_writes_total")), (2, 0));
}

#[test]
fn an_answer_to_command_that_is_no_table_counts_as_denied() {
    for answer in ["return {}", "return redis.error_reply('ERR command is not available')"] {
        let rig = Rig::start();
        let endpoint = Endpoint::before(&rig.server);
        endpoint.answer_command_with(answer);
        let proxy = Proxy::start(&endpoint.url(), "");
        let mut client = proxy.connect();
        let replies =
            ["INCR n", "MULTI", "INCR n", "EXEC", "GET n"].map(|command| client.ask(command));
        assert_eq!(replies, [":1", "+OK", "+QUEUED", "*1 :2", "$1 2"]);
        assert_eq!(rig.server.query::<Vec<String>>("KEYS verdis:session:*").len(), 1);
    }
}

#[test]
fn a_cache_is_invalidated_as_directly() {
    let (server, proxy) = super::start();
    for (mode, commands) in [
        ("OPTIN", "CLIENT CACHING YES; GET k"),
        ("OPTIN", "CLIENT CACHING YES; GET k; INCR n"),
        ("OPTIN", "CLIENT CACHING YES; MULTI; GET k; INCR n; EXEC"),
        ("OPTOUT", "GET k; CLIENT CACHING NO; GET other; INCR n"),
    ] {
        let mut client = proxy.connect();
        client.ask(&format!("HELLO 3; CLIENT TRACKING ON {mode} NOLOOP"));
        let mut pushes_after = |commands: &str| {
            client.send(&format!("{commands}; ECHO end"));
            let frames = std::iter::repeat_with(|| client.next());
            // Redis 6.2 also tracks the session's key, which no cache holds.
            let is_push = |frame: &String| frame.starts_with('>') && !frame.contains("verdis:");
            Vec::from_iter(frames.take_while(|frame| frame != "$3 end").filter(is_push))
        };
        pushes_after(commands);
        server.run("MSET other v k v");
        let pushes = pushes_after("PING");
        assert_eq!(pushes, [">2 $10 invalidate *1 $1 k"], "{commands}");
    }
}
