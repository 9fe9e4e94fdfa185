//! A Cluster at one address. The keys `b`, `c` and `a` are on its first, second and third master.

use std::collections::BTreeSet;

use testkit::{Cluster, Server, wait_until};
use verdis::redis::{self, Commands};

use super::support::{PATIENT, Proxy, Wire};
use crate::support::Desk;

fn start() -> (Cluster, Proxy) {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), PATIENT);
    (cluster, proxy)
}

fn blocked(cluster: &Cluster) -> bool {
    cluster.nodes.iter().any(|node| node.info("blocked_clients") != "0")
}

#[test]
fn a_client_gets_the_frames_that_one_server_would_give() {
    let script = "SET a 1; SET b 2; INCR c; GET b; LPUSH a x; NOSUCH; INCR; MGET c none a b a; \
        EXISTS a b none a; TOUCH a b; PING; SELECT 0; CLIENT SETNAME me; GET c; CLIENT GETNAME; \
        HSET h f 1; HGETALL h; WATCH a; GET b; MULTI; INCR a; GET a; EXEC; \
        WATCH b; UNWATCH x; INCR b; MULTI; INCR b; EXEC; WATCH c; UNWATCH; MULTI; INCR b; PUBLISH x y; EXEC; \
        WATCH c; MULTI; EXEC; MULTI; INCR a; DISCARD; EXEC; EVAL \"return 7\" 0; \
        EVAL \"return redis.call('INCR', KEYS[1])\" 1 c; DEL a none b; UNLINK c h; MGET a b c; \
        RPUSH c x y; RPUSH b z; BLPOP a b c 0; BRPOP a b c 0; BLPOP a b c 0; BLPOP a b c 0.01; \
        ZADD c 1 m; BZPOPMIN a b c 0; SET b text; BLPOP a b 0; KEYS *; WAIT 0 0; \
        SUBSCRIBE a b; PSUBSCRIBE p*; PING; INCR a; UNSUBSCRIBE a; UNSUBSCRIBE; PUNSUBSCRIBE; INCR a; \
        SUBSCRIBE a; RESET; INCR a; QUIT";
    for hello in ["HELLO 2", "HELLO 3"] {
        let ((_cluster, proxy), server) = (start(), Server::start());
        let [through, direct] = [proxy.connect(), Wire::to(&server.url())].map(|mut client| {
            client.ask(hello);
            client.send(script);
            // Servers word this one differently.
            let frames = client.rest().into_iter();
            frames
                .map(|frame| frame.split("': only").next().unwrap().to_owned())
                .collect::<Vec<_>>()
        });
        assert_eq!(through, direct, "{hello}");
    }
}

#[test]
fn what_cannot_be_atomic_across_slots_does_not_run() {
    let (cluster, proxy) = start();
    let mut client = proxy.connect();
    client.ask("RPUSH list x");
    for (commands, codes) in [
        ("MSET a 1 b 1", "-CROSSSLOT"),
        ("MULTI; SET a 1; SET b 1; EXEC", "+OK +QUEUED +QUEUED -CROSSSLOT"),
        ("EVAL \"return redis.call('SET', KEYS[1], 1)\" 2 a b", "-CROSSSLOT"),
        ("BLMOVE list a LEFT LEFT 0", "-CROSSSLOT"),
        ("WATCH a b", "-CROSSSLOT"),
        ("WATCH a; WATCH b; UNWATCH", "+OK -CROSSSLOT +OK"),
        ("WATCH a; MULTI; SET b 1; EXEC", "+OK +OK +QUEUED -CROSSSLOT"),
        ("MULTI; FLUSHALL; EXEC", "+OK -CROSSSLOT -EXECABORT"),
        ("MULTI; CLUSTER SLOTS; EXEC", "+OK -CROSSSLOT -EXECABORT"),
        ("MONITOR; CLIENT REPLY OFF; CLUSTER FAILOVER; SHUTDOWN", "-ERR -ERR -ERR -ERR"),
    ] {
        assert_eq!(client.codes(commands), codes, "{commands}");
    }
    assert_eq!(client.ask("KEYS *; MSET {a}1 1 {a}2 2"), "*1 $4 list; +OK");
    // The WATCH that ended in CROSSSLOT is gone.
    cluster.nodes[2].run("SET a 1");
    assert_eq!(client.ask("MULTI; INCR a; EXEC"), "+OK; +QUEUED; *1 :2");

    cluster.nodes.iter().for_each(|node| node.run("ACL SETUSER app on >pw ~a ~verdis:* +@all"));
    let reply = client.ask("SET b 1; AUTH app pw; DEL a b");
    assert!(
        reply.contains("-UNKNOWN") && reply.contains("only some of its keys: NOPERM"),
        "{reply}"
    );
}

#[test]
fn commands_without_keys_cover_all_masters() {
    let (cluster, proxy) = start();
    let mut client = redis::Client::open(proxy.url()).unwrap().get_connection().unwrap();
    let keys: BTreeSet<_> = (0..300).map(|number| format!("key{number}")).collect();
    let mut pipeline = redis::pipe();
    keys.iter().for_each(|key| _ = pipeline.set(key, 1));
    pipeline.exec(&mut client).unwrap();
    assert_eq!(client.keys::<_, BTreeSet<String>>("*").unwrap(), keys);
    assert_eq!(client.scan::<String>().unwrap().map(Result::unwrap).collect::<BTreeSet<_>>(), keys);

    // A slot that moves to a master which the SCAN has left is not missed.
    let (mut cursor, mut seen, mut has_moved) = (0_u64, BTreeSet::new(), false);
    let late = keys.iter().find(|key| cluster.first_owner(key) == 2).unwrap();
    while cursor != 0 || seen.is_empty() {
        let page: (u64, Vec<String>) = redis::cmd("SCAN").arg(cursor).query(&mut client).unwrap();
        if !has_moved && page.1.iter().any(|key| cluster.first_owner(key) == 1) {
            cluster.migrate(cluster.slot(late), 2, 0);
            has_moved = true;
        }
        cursor = page.0;
        seen.extend(page.1);
    }
    assert_eq!(seen, keys);

    let mut client = proxy.connect();
    let all: u64 = cluster.nodes.iter().map(|node| node.query::<u64>("DBSIZE")).sum();
    assert_eq!(client.ask("DBSIZE"), format!(":{all}"));
    assert!(client.ask("RANDOMKEY").starts_with('$'));
    let digest = client.ask("SCRIPT LOAD \"return 1\"")[4..].to_owned();
    let exists = format!("SCRIPT EXISTS {digest}");
    assert!(cluster.nodes.iter().all(|node| node.query::<Vec<u8>>(&exists) == [1]));
    cluster.nodes[1].run("SCRIPT FLUSH");
    assert_eq!(client.ask(&format!("{exists}; FLUSHDB; DBSIZE; RANDOMKEY")), "*1 :0; +OK; :0; $-1");
    assert_eq!(client.ask("INCR a; INCR b; INCR c"), ":1; :1; :1");
}

#[test]
fn a_pop_waits_for_keys_on_any_master() {
    let (cluster, proxy) = start();
    let mut worker = proxy.connect();
    for (key, node) in [("c", 1), ("c", 1), ("a", 2), ("b", 0)] {
        worker.send("BRPOP a b c 0");
        wait_until("it waits", || blocked(&cluster));
        cluster.nodes[node].run(&format!("LPUSH {key} job"));
        assert_eq!(worker.next(), format!("*2 $1 {key} $3 job"));
    }
    for (tag, node) in [("a", 2), ("b", 0)] {
        worker.send(&format!("BZPOPMIN {{{tag}}}1 {{{tag}}}2 0"));
        wait_until("it waits", || blocked(&cluster));
        cluster.nodes[node].run(&format!("ZADD {{{tag}}}2 1 job"));
        assert_eq!(worker.next(), format!("*3 $4 {{{tag}}}2 $3 job $1 1"));
    }
    worker.send("BRPOP a b c 0");
    wait_until("it waits", || blocked(&cluster));
    drop(worker);
    wait_until("it has gone", || proxy.metric("clients") == 0);
    cluster.nodes[0].run("LPUSH b job");
    assert_eq!(proxy.connect().ask("BRPOP a b c 0"), "*2 $1 b $3 job");
}

#[test]
fn a_subscriber_hears_all_masters_once() {
    let (cluster, proxy) = start();
    let (mut client, mut subscriber) = (proxy.connect(), proxy.connect());
    assert_eq!(client.ask("CONFIG SET notify-keyspace-events E$"), "+OK");
    subscriber.ask("SUBSCRIBE news");
    assert_eq!(
        subscriber.ask("PSUBSCRIBE __keyevent@0__:se[t]"),
        "*3 $10 psubscribe $20 __keyevent@0__:se[t] :2"
    );
    assert_eq!(subscriber.codes("PING"), "*2");
    assert_eq!(client.ask("PUBLISH news own; PUBSUB CHANNELS"), ":1; *1 $4 news");
    assert!(subscriber.next().ends_with("own"));
    for (node, key) in cluster.nodes.iter().zip(["b", "c", "a"]) {
        node.run("PUBLISH news other");
        assert!(subscriber.next().ends_with("other"));
        client.ask(&format!("SET {key} 1"));
        assert!(subscriber.next().ends_with(&format!(":set $1 {key}")));
    }
    assert_eq!(subscriber.codes("PING"), "*2");

    if cluster.nodes[0].is_at_least(7, 0) {
        let mut subscriber = proxy.connect();
        assert!(subscriber.ask("SSUBSCRIBE a").ends_with(":1"));
        assert!(subscriber.ask("SSUBSCRIBE b").ends_with(":2"));
        assert_eq!(client.ask("SPUBLISH a hello"), ":1");
        assert!(subscriber.next().ends_with("hello"));
        cluster.migrate(cluster.slot("a"), 2, 1);
        assert_eq!(subscriber.next(), "closed");
    }
}

#[test]
fn tracking_covers_every_master_that_is_read() {
    let (cluster, proxy) = start();
    let mut client = proxy.connect();
    client.ask("HELLO 3; CLIENT TRACKING ON OPTIN; CLIENT CACHING YES; MGET a b c");
    for (node, key) in cluster.nodes.iter().zip(["b", "c", "a"]) {
        node.run(&format!("SET {key} 1"));
        assert_eq!(client.next(), format!(">2 $10 invalidate *1 $1 {key}"));
    }
    cluster.nodes[1].run("CLIENT KILL TYPE normal");
    assert_eq!(client.rest(), [">2 $10 invalidate _"]);
}

#[test]
fn a_cluster_client_sees_the_proxy_as_the_only_node() {
    let (cluster, proxy) = start();
    let mut client =
        redis::cluster::ClusterClient::new([proxy.url()]).unwrap().get_connection().unwrap();
    for key in ["a", "b", "c"] {
        assert_eq!(client.incr::<_, _, i64>(key, 1).unwrap(), 1);
    }
    assert!(
        cluster
            .nodes
            .iter()
            .all(|node| node.query::<Vec<String>>("KEYS verdis:session:*").len() == 1)
    );
    let port = proxy.address.rsplit(':').next().unwrap();
    let mut views = vec!["CLUSTER SLOTS", "CLUSTER NODES"];
    views.extend(cluster.nodes[0].is_at_least(7, 0).then_some("CLUSTER SHARDS"));
    for view in views {
        let reply = proxy.connect().ask(view);
        let names = |port: String| {
            reply.contains(&format!(":{port} ")) || reply.contains(&format!(":{port}@"))
        };
        assert!(names(port.to_owned()) && reply.contains("16383"), "{reply}");
        assert!(!cluster.nodes.iter().any(|node| names(node.port().to_string())), "{reply}");
    }
}

#[test]
fn it_finds_a_cluster_that_was_down_or_wants_a_login() {
    let mut cluster = Cluster::start();
    let (first, second) = (cluster.nodes[0].url(), cluster.nodes[1].url());
    cluster.nodes[0].kill();
    let late = Proxy::start(&first, PATIENT);
    let other = Proxy::start(&first, &format!("-u {first} -u {second} {PATIENT}"));
    assert_eq!(other.connect().ask("INCR a"), ":1");
    let mut client = late.connect();
    client.send("INCR a; MGET a b c");
    cluster.nodes[0].restart();
    assert_eq!([client.next(), client.next()], [":2", "*3 $1 2 $-1 $-1"]);

    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET requirepass secret"));
    let proxy = Proxy::start(&first, PATIENT);
    let mut stranger = proxy.connect();
    assert_eq!(stranger.codes("INCR a"), "-NOAUTH");
    assert_eq!(proxy.connect().ask("AUTH secret; INCR b; MGET a b"), "+OK; :1; *2 $1 2 $1 1");
    assert_eq!(
        stranger.codes("INCR a; GET c; AUTH wrong; CLUSTER SLOTS"),
        "-NOAUTH -NOAUTH -WRONGPASS -NOAUTH"
    );
    assert_eq!(stranger.ask("AUTH secret; INCR a; INCR c"), "+OK; :3; :1");
}

#[test]
fn a_login_that_may_not_ask_for_the_slots_hinders_no_other() {
    let cluster = Cluster::start();
    for node in &cluster.nodes {
        node.run("ACL SETUSER app on >pw ~* +@all -cluster");
        node.run("CONFIG SET requirepass secret");
    }
    let proxy = Proxy::start(&cluster.url(), PATIENT);
    let reply = proxy.connect().ask("AUTH app pw; INCR a");
    assert!(reply.contains("-NOTRUN") && reply.contains("CLUSTER SLOTS"), "{reply}");
    assert_eq!(proxy.connect().ask("AUTH secret; INCR a"), "+OK; :1");
    assert_eq!(proxy.connect().ask("AUTH app pw; INCR a; INCR b"), "+OK; :2; :1");
}

#[test]
fn a_redirect_that_a_script_makes_up_is_not_followed() {
    let ((cluster, proxy), elsewhere) = (start(), Server::start());
    if !elsewhere.is_at_least(7, 0) {
        // Without EVAL_RO, each script runs inside a call.
        let moved = "EVAL \"return redis.error_reply('TRYAGAIN no')\" 1 a";
        return assert_eq!(proxy.connect().codes(moved), "-TRYAGAIN");
    }
    let (mut client, connections) = (proxy.connect(), elsewhere.info("total_connections_received"));
    for line in [format!("MOVED 15495 127.0.0.1:{}", elsewhere.port()), "TRYAGAIN no".to_owned()] {
        let script = format!("EVAL_RO \"return redis.error_reply('{line}')\" 1 a");
        assert_eq!(client.codes(&script), "-TRYAGAIN");
    }
    assert_eq!(elsewhere.info("total_connections_received"), connections);
    cluster.nodes[2].run("SET a 1");
    cluster.begin_migration(cluster.slot("a"), 2, 0);
    cluster.move_keys(&["a"], 2, 0);
    assert_eq!(client.ask("EVAL_RO \"return redis.call('GET', KEYS[1])\" 1 a"), "$1 1");
}

#[test]
fn one_address_with_shards_has_the_same_rules() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), &format!("--sharded {PATIENT}"));
    let mut client = proxy.connect();
    assert_eq!(client.codes("INCR a; INCR b; MSET a 5 b 5; MGET a b"), ":1 :1 -CROSSSLOT *2");
    assert_eq!(server.query::<Vec<String>>("KEYS verdis:session:{*}:*").len(), 2);
    assert_eq!(client.ask("RPUSH c x; BLPOP d c 0; DEL a b"), ":1; *2 $1 c $1 x; :2");

    let two = format!("proxy --listen 0 -u {} -u {}", server.url(), proxy.url());
    Desk::new(server.url()).run(&two, 2).says("is not a Cluster node");
}

#[test]
fn clients_share_the_session_keys_of_the_slots_that_they_write() {
    let (cluster, proxy) = start();
    let mut clients: Vec<_> = (0..5).map(|_| proxy.connect()).collect();
    for (turn, client) in (1..).zip(&mut clients) {
        for key in 0..200 {
            assert_eq!(client.ask(&format!("INCR key{key}")), format!(":{turn}"));
        }
    }
    let own = |node: &Server| node.query::<Vec<String>>("KEYS verdis:session:*").len();
    assert!(cluster.nodes.iter().map(own).sum::<usize>() <= 200 + 5 * 17);
}
