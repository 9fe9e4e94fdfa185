//! A Cluster at one address, through cuts, resharding, failovers and dead masters. The keys `b`, `c`
//! and `a` are on its first, second and third master.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use testkit::{Certificates, Cluster, cmd, wait_until};

use super::support::{PATIENT, Proxy, Wire, time_out};

const LISTS: usize = 12;

/// While `faults` runs, one client pushes to lists on all masters, and a worker takes jobs from two.
/// `faults` can wait for a few more rounds of that.
fn under_load(cluster: &mut Cluster, faults: impl FnOnce(&mut Cluster, &dyn Fn())) {
    let proxy = Proxy::start(&cluster.url(), "");
    let (rounds, stops) = (AtomicUsize::new(0), AtomicBool::new(false));
    let (mut client, mut worker) = (proxy.connect(), proxy.connect());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !stops.load(SeqCst) {
                let round = rounds.load(SeqCst) + 1;
                let pushes: Vec<_> =
                    (0..LISTS).map(|list| format!("RPUSH list{list} {round}")).collect();
                assert_eq!(
                    client.codes(&pushes.join(";")),
                    vec![format!(":{round}"); LISTS].join(" ")
                );
                assert_eq!(
                    client.ask("MULTI; INCR {a}n; EXEC"),
                    format!("+OK; +QUEUED; *1 :{round}")
                );
                client.ask(&format!("RPUSH {} {round}", ["a", "b"][round % 2]));
                assert!(worker.ask("BLPOP a b 0").ends_with(&format!(" {round}")));
                rounds.store(round, SeqCst);
            }
        });
        let goes_on = || {
            let before = rounds.load(SeqCst);
            wait_until("it goes on", || rounds.load(SeqCst) > before + 2 || writer.is_finished());
        };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            goes_on();
            faults(cluster, &goes_on);
            goes_on();
        }));
        stops.store(true, SeqCst);
        outcome.unwrap();
    });
    for list in 0..LISTS {
        let values: Vec<usize> = cluster.query(&format!("LRANGE list{list} 0 -1"));
        assert!(values.into_iter().eq(1..=rounds.load(SeqCst)));
    }
    assert_eq!((proxy.metric("unknown_writes_total"), proxy.metric("lost_writes_total")), (0, 0));
}

#[test]
fn writes_and_pops_apply_once_through_cuts_and_resharding() {
    under_load(&mut Cluster::start(), |cluster, goes_on| {
        for key in ["list1", "list2", "a", "b"] {
            let from = cluster.first_owner(key);
            cluster.migrate(cluster.slot(key), from, (from + 1) % 3);
            for node in &cluster.nodes {
                goes_on();
                node.run("CLIENT KILL TYPE normal");
            }
        }
    });
}

#[test]
fn writes_and_pops_apply_once_when_a_master_dies_or_freezes() {
    under_load(&mut Cluster::with_replicas(), |cluster, goes_on| {
        cluster.nodes[0].kill();
        goes_on();
        cluster.nodes[2].signal("STOP");
        goes_on();
        cluster.nodes[2].kill();
    });
}

#[test]
fn a_key_that_has_left_its_migrating_slot_is_found() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), PATIENT);
    let mut client = proxy.connect();
    cluster.nodes[2].run("MSET a 1 {a}stays 2");
    cluster.begin_migration(cluster.slot("a"), 2, 0);
    cluster.move_keys(&["a"], 2, 0);
    assert_eq!(client.ask("GET a; GET {a}stays; GET b; EXISTS a b"), "$1 1; $1 2; $-1; :1");
    client.send("INCR a; INCR {a}stays");
    cluster.finish_migration(cluster.slot("a"), 2, 0);
    assert_eq!([client.next(), client.next()], [":2", ":3"]);
}

#[test]
fn a_commit_never_follows_its_slot_without_its_watch() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), PATIENT);
    for (from, block, then) in
        [(2, "INCR a", "GET b"), (1, "GET a", "GET a"), (0, "INCR a", "WATCH {a}2")]
    {
        let mut client = proxy.connect();
        client.ask("WATCH a");
        cluster.migrate(cluster.slot("a"), from, (from + 2) % 3);
        proxy.connect().ask("SET a 10");
        assert!(!client.ask(then).starts_with('-'));
        assert_eq!(client.ask(&format!("MULTI; {block}; EXEC")), "+OK; +QUEUED; *-1");
        assert_eq!(client.ask("WATCH a; MULTI; INCR a; EXEC"), "+OK; +OK; +QUEUED; *1 :11");
    }
}

#[test]
fn a_watched_key_that_is_made_on_the_importing_node_is_a_conflict() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), PATIENT);
    let mut client = proxy.connect();
    client.ask("INCR a; WATCH {a}new");
    cluster.begin_migration(cluster.slot("a"), 2, 0);
    assert_eq!(Wire::to(&cluster.nodes[0].url()).ask("ASKING; SET {a}new 1"), "+OK; +OK");
    assert_eq!(client.ask("MULTI; INCR a; EXEC"), "+OK; +QUEUED; *-1");
}

#[test]
fn a_refusal_by_one_master_costs_no_reply_of_another() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), PATIENT);
    let mut client = proxy.connect();
    client.ask("INCR a; INCR b");
    let large = "x".repeat(5 << 20);
    cluster.nodes[0].try_query::<()>(cmd("RPUSH {b}list").arg(&large)).unwrap();
    client.ask("RPUSH {b}other 1; LPOP {b}other");
    cluster.nodes[2].run("SCRIPT FLUSH");
    let replies = client.ask("INCR a; LPOP {b}list; INCR a; INCR b");
    assert!(replies == format!(":2; $5242880 {large}; :3; :2"), "{replies:.200}");
    assert_eq!(proxy.metric("saved_writes_total"), 0);
}

#[test]
fn a_cluster_that_is_down_for_lack_of_a_master_says_so() {
    let lines = ["cluster-require-full-coverage yes", "cluster-node-timeout 1000"];
    let mut cluster = Cluster::with(false, &lines);
    let proxy = Proxy::start(&cluster.url(), "");
    proxy.connect().ask("PING");
    cluster.nodes[0].kill();
    let state = || cluster.nodes[2].query::<String>("CLUSTER INFO");
    wait_until("the Cluster is down", || state().contains("cluster_state:fail"));
    assert_eq!(proxy.connect().codes("GET a; INCR c"), "-CLUSTERDOWN -CLUSTERDOWN");
    assert_eq!(proxy.connect().codes("BLPOP b a 0"), "-CLUSTERDOWN");
}

#[test]
fn a_dead_master_costs_only_the_commands_for_its_slots() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), "");
    let (mut client, mut worker) = (proxy.connect(), proxy.connect());
    assert_eq!(client.ask("INCR a; INCR b; INCR c"), ":1; :1; :1");
    cluster.nodes[0].kill();
    assert_eq!(
        proxy.connect().ask("PING; INCR a; CLIENT SETNAME new; GET c"),
        "+PONG; :2; +OK; $1 1"
    );
    // All its commands are for that master, so it holds up nothing by waiting.
    worker.send("RPUSH {b}jobs 1");
    assert_eq!(
        client.codes(
            "INCR a; GET b; INCR c; INCR {b}new; GET a; PUBLISH x y; MGET a b; FLUSHALL; GET c"
        ),
        ":3 -CLUSTERDOWN :2 -CLUSTERDOWN $1 :0 -CLUSTERDOWN -CLUSTERDOWN $1"
    );
    let up = |node: usize| {
        proxy.metric(&format!("master_up{{address=\"127.0.0.1:{}\"}}", cluster.nodes[node].port()))
    };
    wait_until("the metrics show it", || (up(0), up(1), up(2)) == (0, 1, 1));
    cluster.nodes[0].restart();
    assert_eq!(worker.next(), ":1");
    assert_eq!(client.ask("INCR {b}new"), ":1");
}

#[test]
fn a_write_to_a_master_that_stays_frozen_is_unknown_and_the_others_go_on() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster.url(), "");
    let mut client = proxy.connect();
    assert_eq!(client.ask("INCR a; INCR b; INCR c"), ":1; :1; :1");
    cluster.nodes[1].signal("STOP");
    assert_eq!(client.codes("INCR a; INCR c; INCR b"), ":2 -UNKNOWN :2");
    cluster.nodes[1].signal("CONT");
    wait_until("it is back", || client.ask("SET c 10") == "+OK");
    assert_eq!(client.ask("MGET a b c"), "*3 $1 2 $1 2 $2 10");
}

#[test]
fn over_tls_a_wrong_name_runs_nothing_and_the_right_one_works() {
    let certificates = Certificates::for_name("localhost");
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| certificates.path(name));
    let flags = format!("--cacert {ca:?} --cert {cert:?} --key {key:?}");
    let cluster = Cluster::with(false, &[&certificates.server_config(), "tls-cluster yes"]);
    // The seed has the certificate's name, and the nodes announce IP addresses.
    let url = cluster.nodes[0].tls_url().replace("127.0.0.1", "localhost");
    let proxy = Proxy::start(&url, &flags);
    for command in ["HELLO 3", "INCR a"] {
        assert_eq!(proxy.connect().codes(command), "-NOTRUN");
    }
    let proxy = Proxy::start(&url, &format!("{flags} --sni localhost"));
    assert_eq!(proxy.connect().codes("INCR a; INCR b; INCR c"), ":1 :1 :1");
}

#[test]
fn going_on_without_a_replica_is_counted_even_if_the_client_has_left() {
    let cluster = Cluster::with_replicas();
    let proxy = Proxy::start(&cluster.url(), "");
    let mut client = proxy.connect();
    assert_eq!(client.ask("INCR a"), ":1");
    cluster.nodes[3..].iter().for_each(|replica| replica.signal("STOP"));
    client.send("INCR a");
    time_out(client);
    wait_until("it is counted", || proxy.metric("replica_fallbacks_total") == 1);
    cluster.nodes[3..].iter().for_each(|replica| replica.signal("CONT"));
}
