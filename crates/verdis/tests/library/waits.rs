//! WAIT after a change of master.

use testkit::{Endpoint, Server, cmd, pipe};
use verdis::{Cause, Client, ClientBuilder, redis};

use crate::support::{as_user, letters};

const WAIT: &str = "WAIT 1 30000";

async fn run(client: &Client, line: &str) -> String {
    letters(&client.run(cmd(line)).await)
}

/// `old` confirms a write that `new`, which has a replica, never gets. `replace` ends `old`'s term.
async fn lose_a_write(
    settings: impl Fn(&Server, ClientBuilder) -> ClientBuilder,
    replace: impl FnOnce(&mut Server),
) {
    let mut old = Server::start();
    let new = old.replica(&[]);
    new.run("REPLICAOF NO ONE");
    let _replica = new.replica(&[]);
    let endpoint = Endpoint::before(&old);
    let builder = settings(&old, settings(&new, Client::builder(endpoint.url())));
    let client = builder.connect().await.unwrap();
    assert_eq!(run(&client, "SET lost 1").await, "C");
    endpoint.move_to(&new);
    replace(&mut old);

    let mut plain = redis::Client::open(endpoint.url()).unwrap().get_connection().unwrap();
    assert_eq!((cmd(WAIT).query(&mut plain), new.number("lost")), (Ok(1), 0));
    let report = client.run(cmd(WAIT)).await;
    let wait = report.get(0).unwrap();
    assert_eq!((letters(&report).as_str(), wait.cause()), ("U", Some(Cause::RolledBack)));
    assert!(wait.reply().is_none());
    // Asking again, or reading, brings nothing back.
    assert_eq!(letters(&client.run(pipe(&[WAIT, "GET lost", WAIT])).await), "UCU");
    assert_eq!(run(&client, "SET lost 1").await, "C");
    assert_eq!((run(&client, WAIT).await, new.number("lost")), ("C".into(), 1));
}

#[tokio::test]
async fn a_wait_does_not_vouch_for_the_writes_of_a_dead_master() {
    lose_a_write(|_, builder| builder, Server::kill).await;
    lose_a_write(|_, builder| builder.exactly_once(true), Server::kill).await;
}

#[tokio::test]
async fn a_wait_does_not_vouch_for_a_master_that_is_cut_off_and_still_confirms() {
    lose_a_write(|_, builder| builder, |_| {}).await;
}

#[tokio::test]
async fn without_info_a_lost_connection_counts_as_a_change() {
    lose_a_write(|server, builder| as_user(server, "+@all -info")(builder), Server::kill).await;
}

#[tokio::test]
async fn a_master_that_has_been_a_replica_in_between_is_another() {
    let (server, other) = (Server::start(), Server::start());
    let client = Client::connect(server.url()).await.unwrap();
    assert_eq!(run(&client, "SET lost 1").await, "C");
    server.run(&format!("REPLICAOF 127.0.0.1 {}", other.port()));
    testkit::wait_until("it has dropped its data", || server.info("master_link_status") == "up");
    server.run("REPLICAOF NO ONE");
    let _replica = server.replica(&[]);
    assert_eq!((run(&client, WAIT).await, server.number("lost")), ("U".into(), 0));
}

#[tokio::test]
async fn a_new_connection_to_the_same_master_spoils_nothing() {
    let server = Server::start();
    let client = Client::connect(server.url()).await.unwrap();
    assert_eq!(run(&client, "SET kept 1").await, "C");
    // Its first replica gives a master a new replication id.
    let replica = server.replica(&[]);
    for _ in 0..2 {
        assert!(server.query::<u32>("CLIENT KILL TYPE normal") > 0);
        assert_eq!((run(&client, WAIT).await, replica.number("kept")), ("C".into(), 1));
    }
}

#[tokio::test]
async fn a_write_and_its_wait_follow_a_demotion_together() {
    let hosted = testkit::Hosted::start();
    let client = Client::connect(hosted.endpoint.url()).await.unwrap();
    let write_and_wait = async || letters(&client.run(pipe(&["INCR n", WAIT])).await);
    assert_eq!(write_and_wait().await, "CC");
    hosted.demote(true);
    hosted.endpoint.move_to(&hosted.new);
    assert_eq!((write_and_wait().await, write_and_wait().await), ("CU".into(), "CC".into()));
    assert_eq!(hosted.new.number("n"), 3);
}
