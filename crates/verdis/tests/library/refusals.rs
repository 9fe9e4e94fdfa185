//! A server that takes no writes, or no scripts, under `once` and the audit trail.

use testkit::{Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::{Batch, Client, Receipts};

use crate::support::{NO_RETRY, Rig, as_user, code, letters, once};

#[tokio::test]
async fn a_full_server_refuses_a_scripted_group_whole() {
    let Rig { server, client, .. } = &Rig::with(|builder| builder.retry(NO_RETRY)).await;
    server.run("SET old 1");
    server.run("CONFIG SET maxmemory 1");
    let mut audited = Batch::new();
    audited.actor("me").push_group(pipe(&["SET new 1", "DEL old"]));
    for batch in [audited, once("id", "SET new 1")] {
        assert_eq!(code(&client.run(batch).await, 0), "OOM");
    }
    assert_eq!(server.query::<Vec<String>>("KEYS *"), ["old"]);
}

#[tokio::test]
async fn denied_scripting_is_named() {
    let server = Server::start();
    let client =
        as_user(&server, "+@all -@scripting")(Client::builder(server.url())).build().unwrap();
    let error = client.run(once("id", "INCR counter")).await.to_result().unwrap_err();
    assert!(error.to_string().contains("needs EVAL") && server.number("counter") == 0, "{error}");
}

#[tokio::test]
async fn a_failed_operation_is_no_commit_of_its_id() {
    let Rig { server, client, .. } = &Rig::start().await;
    assert_eq!(letters(&client.run(once("id", "INCR")).await), "F");
    let outcome = client.transaction(["n"]).once("id").run(async |tx| Ok(tx.queue(cmd("INCR n"))));
    assert_eq!(outcome.await.into_result().unwrap_err().code(), Some("IDCONFLICT"));
    assert_eq!(server.number("n"), 0);
}

#[tokio::test]
async fn a_receipt_that_answers_a_resend_outlives_the_late_original() {
    let rig = Rig::start().await;
    let brief = Receipts::new().ttl(std::time::Duration::from_secs(600));
    let earlier = Client::builder(rig.server.url()).receipts(brief).build().unwrap();
    assert_eq!(letters(&earlier.run(once("id", "INCR n")).await), "C");
    rig.drill.inject(Fault::hold("INCR"));
    assert!(rig.client.run(once("id", "INCR n")).await.get(0).unwrap().is_duplicate());
    assert!(rig.server.query::<i64>("TTL verdis:receipt:id") > 80_000);
    rig.drill.release();
    rig.settle(1).await;
    assert_eq!(rig.server.number("n"), 1);
}

#[tokio::test]
async fn a_database_that_the_user_may_not_select_is_named_with_the_rule() {
    let server = Server::start();
    // Only Valkey 9.1 and later can limit a user to some databases.
    let has_rule = server.try_query::<()>(&cmd("ACL SETUSER probe db=1")).is_ok();
    let login = as_user(&server, if has_rule { "+@all db=1" } else { "+@all -select" });
    let error = login(Client::builder(server.url())).database(2).connect().await.unwrap_err();
    assert_eq!(error.code(), Some("NOPERM"));
    assert!(error.to_string().contains("+select and, on Valkey, 2 in its ACL rule"), "{error}");
}

#[tokio::test]
async fn a_user_who_cannot_reach_the_receipts_is_told_where_they_are() {
    let server = Server::start();
    let has_rule = server.try_query::<()>(&cmd("ACL SETUSER probe db=1")).is_ok();
    let login = as_user(&server, if has_rule { "+@all db=1" } else { "+@all" });
    let client = login(Client::builder(server.url())).database(1).connect().await.unwrap();
    if has_rule {
        let error = client.receipt("id").await.unwrap_err();
        assert!(error.to_string().contains("database 0"), "{error}");
    } else {
        server.run("ACL SETUSER app -select");
    }
    let error = client.run(once("id", "INCR n")).await.to_result().unwrap_err();
    assert!(error.to_string().contains("database 0"), "{error}");
    assert_eq!(server.info("db1"), "");
}
