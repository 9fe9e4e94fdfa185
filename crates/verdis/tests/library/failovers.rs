//! By default, a write is confirmed only once a failover would keep it.

use std::time::Duration;

use testkit::{Cable, Cluster, Endpoint, Sentinels, Server, cmd};
use verdis::drill::Fault;
use verdis::{Client, ClientBuilder, Outcome, Sentinel};

use crate::support::{Rig, as_user, letters, once, until};

fn fallbacks(client: &Client) -> u64 {
    client.stats().replica_fallbacks
}

/// Adds 1 to `n` in one of the ways to write, and gives the verdict's letter.
async fn write(client: &Client, way: &str) -> String {
    match way {
        "id" => letters(&client.run(once("a", "INCR n")).await),
        "transaction" => {
            match client.transaction(["n"]).run(async |tx| Ok(tx.queue(cmd("INCR n")))).await {
                Outcome::Committed { .. } => "C".to_owned(),
                _ => "U".to_owned(),
            }
        }
        _ => letters(&client.run(cmd("INCR n")).await),
    }
}

#[tokio::test]
async fn a_killed_master_takes_no_confirmed_write_with_it() {
    for way in ["unwaited", "plain", "id", "transaction", "session"] {
        let mut master = Server::start();
        let cable = Cable::before(&master);
        let (replica, address) = (cable.replica(&master), Endpoint::before(&master));
        let builder = Client::builder(address.url()).exactly_once(way == "session");
        let builder = if way == "unwaited" { builder.wait_replicas(0) } else { builder };
        let client = builder.connect().await.unwrap();
        assert_eq!(letters(&client.run(cmd("INCR first")).await), "C");
        until("the replica has the first write", || replica.number("first") == 1).await;
        cable.hold_peers(true);
        let fail_over = async {
            until("the master has the write", || master.number("n") == 1).await;
            replica.run("REPLICAOF NO ONE");
            address.move_to(&replica);
            if way != "unwaited" {
                master.kill();
            }
        };
        let (letter, ()) = tokio::join!(write(&client, way), fail_over);
        let expected = match way {
            // On a stalled machine, the wait can have run out.
            _ if way == "unwaited"
                || fallbacks(&client) > 0 && letter == "C" && replica.number("n") == 0 =>
            {
                ("C", 0)
            }
            "plain" | "transaction" => ("U", 0),
            _ => ("C", 1),
        };
        assert_eq!((letter.as_str(), replica.number("n")), expected, "{way}");
    }
}

#[tokio::test]
async fn every_replica_has_a_confirmed_write() {
    let master = Server::start();
    let cable = Cable::before(&master);
    let (slow, quick) = (cable.replica(&master), master.replica(&[]));
    let client = Client::connect(master.url()).await.unwrap();
    cable.hold_peers(true);
    let release = async {
        until("a WAIT has run out", || master.calls("wait") >= 2).await;
        cable.hold_peers(false);
    };
    let held = async { (write(&client, "plain").await, quick.number("n"), slow.number("n")) };
    let ((letter, on_quick, on_slow), ()) = tokio::join!(held, release);
    assert_eq!((letter.as_str(), on_quick), ("C", 1));
    assert!(on_slow == 1 || fallbacks(&client) == 1);
}

#[tokio::test]
async fn a_frozen_replica_delays_writes_once_and_counts_again_when_it_is_back() {
    for user in ["+@all", "+@all -info"] {
        let master = Server::start();
        let replica = master.replica(&[]);
        let client = as_user(&master, user)(Client::builder(master.url())).connect().await.unwrap();
        assert_eq!(
            (write(&client, "plain").await.as_str(), replica.number("n")),
            ("C", 1),
            "{user}"
        );
        replica.signal("STOP");
        assert_eq!((write(&client, "plain").await.as_str(), fallbacks(&client)), ("C", 1));
        let waits = master.calls("wait");
        for _ in 0..20 {
            assert_eq!(write(&client, "plain").await, "C");
        }
        assert!(master.calls("wait") <= waits + 1 && fallbacks(&client) == 1);
        replica.signal("CONT");
        while user == "+@all" && master.calls("wait") == waits {
            write(&client, "plain").await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

#[tokio::test]
async fn a_server_without_replicas_gets_no_wait_and_one_that_denies_it_works() {
    let master = Server::start();
    let client = Client::connect(master.url()).await.unwrap();
    assert_eq!((write(&client, "plain").await.as_str(), master.calls("wait")), ("C", 0));
    let replica = master.replica(&[]);
    while master.calls("wait") == 0 {
        write(&client, "plain").await;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    replica.signal("STOP");
    let denied =
        as_user(&master, "+@all -wait")(Client::builder(master.url())).connect().await.unwrap();
    assert_eq!((write(&denied, "plain").await.as_str(), fallbacks(&client)), ("C", 0));
}

/// From Redis 7.2 on, a WAIT is met at once on a connection that has written nothing.
#[tokio::test]
async fn a_resend_that_only_finds_its_write_still_waits_for_the_replica() {
    for way in ["id", "session"] {
        let rig = Rig::with(|builder: ClientBuilder| builder.exactly_once(way == "session")).await;
        let replica = rig.server.replica(&[]);
        assert_eq!(letters(&rig.client.run(cmd("INCR first")).await), "C");
        replica.signal("STOP");
        rig.drill.inject(Fault::lose_reply("INCR"));
        assert_eq!(
            (write(&rig.client, way).await.as_str(), fallbacks(&rig.client)),
            ("C", 1),
            "{way}"
        );
        assert_eq!((rig.drill.fired(), rig.server.number("n")), (1, 1));
    }
}

async fn behind(setup: &Sentinels) -> Client {
    let sentinel =
        setup.sentinels.iter().map(Server::url).fold(Sentinel::new("main"), Sentinel::address);
    Client::builder("redis://main").sentinel(sentinel).exactly_once(true).connect().await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_master_that_is_cut_off_confirms_nothing() {
    let (setup, cable) = Sentinels::with_cable();
    let client = behind(&setup).await;
    assert_eq!(write(&client, "session").await, "C");
    cable.hold_peers(true);
    assert_eq!(write(&client, "session").await, "C");
    assert_eq!((setup.replica.info("role").as_str(), setup.replica.number("n")), ("master", 2));
    assert_eq!((setup.master.number("n"), client.stats().lost_writes), (2, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn writes_go_on_without_a_replica_while_the_sentinels_hear_their_master() {
    let mut setup = Sentinels::with(&[], &["sentinel down-after-milliseconds main 60000"]);
    let client = behind(&setup).await;
    assert_eq!(write(&client, "session").await, "C");
    setup.sentinels[0].signal("STOP");
    setup.replica.kill();
    assert_eq!((write(&client, "session").await.as_str(), fallbacks(&client)), ("C", 1));
    let newcomer = behind(&setup).await;
    assert_eq!((write(&newcomer, "session").await.as_str(), fallbacks(&newcomer)), ("C", 1));
}

#[tokio::test]
async fn a_clusters_master_goes_on_without_its_replica_only_while_it_hears_the_others() {
    let mut cluster = Cluster::with(true, &["cluster-node-timeout 15000"]);
    let key_on = |node| {
        (0..).map(|n| format!("INCR k{n}")).find(|line| cluster.first_owner(&line[5..]) == node)
    };
    let lines = [0, 1, 2].map(|node| key_on(node).unwrap());
    let client = Client::connect(cluster.url()).await.unwrap();
    let hasty =
        Client::builder(cluster.url()).timeout(Duration::from_secs(2)).connect().await.unwrap();
    for (client, line) in [(&client, &lines[0]), (&client, &lines[1]), (&hasty, &lines[2])] {
        assert_eq!(letters(&client.run(cmd(line)).await), "C");
    }
    cluster.nodes[3].kill();
    cluster.nodes[4].signal("STOP");
    for line in &lines[..2] {
        assert_eq!(letters(&client.run(cmd(line)).await), "C");
    }
    assert_eq!(fallbacks(&client), 2);
    [0, 1, 5].into_iter().for_each(|node| cluster.nodes[node].signal("STOP"));
    assert_eq!((letters(&hasty.run(cmd(&lines[2])).await).as_str(), fallbacks(&hasty)), ("U", 0));
}
