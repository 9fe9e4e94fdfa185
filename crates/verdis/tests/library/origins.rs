//! Follow-ups, repeated transactions and reused ids remember where they came from.

use testkit::{Cluster, Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::AsyncCommands;
use verdis::{Batch, Cause, Client, Durability, Outcome, Report, Transaction, Verdict};

use crate::support::{NO_RETRY, Rig, as_user, letters, once};

/// Reads `n`, and queues these lines.
async fn commit(transaction: Transaction, lines: &[&str]) -> Outcome<()> {
    let lines = pipe(lines);
    transaction
        .run(async |tx| {
            let _: Option<String> = tx.get("n").await?;
            tx.queue(&lines);
            Ok(())
        })
        .await
}

fn report_of(outcome: Outcome<()>) -> Report {
    match outcome {
        Outcome::Unknown { report, .. } | Outcome::Committed { report, .. } => report,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn the_follow_up_of_a_once_transaction_settles_it_and_never_writes() {
    for (fault, expected, count) in
        [(Fault::lose_reply("EXEC"), "C", 1), (Fault::hold("INCR"), "N", 0)]
    {
        let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
        let transaction = rig.client.transaction(["n"]).once("id");
        let outcome = transaction.run(async |tx| {
            let _: Option<i64> = tx.get("n").await?;
            // The second cut takes the call with which the transaction tries to settle itself.
            rig.drill.inject(fault.clone());
            rig.drill.inject(Fault::cut_before("EVAL").after(0));
            tx.queue(cmd("INCR n"));
            Ok(())
        });
        let lost = report_of(outcome.await);
        assert_eq!((letters(&lost).as_str(), rig.drill.fired()), ("U", 2));
        assert!(lost.follow_up(|_| true).is_err());
        let settled = rig.direct.run(lost.follow_up_including_unknown(|_| true)).await;
        let again = rig.direct.run(settled.follow_up(|_| true).unwrap()).await;
        let voided = rig.direct.void(lost.get(0).unwrap()).await.unwrap();
        assert_eq!([&settled, &again, &voided].map(letters), [expected; 3]);
        rig.drill.release();
        rig.settle(2).await;
        assert_eq!(rig.server.number("n"), count);
    }
}

#[tokio::test]
async fn the_writes_of_a_transaction_in_doubt_are_not_sent_without_their_watch() {
    let rig = Rig::start().await;
    rig.drill.inject(Fault::lose_reply("INCR"));
    let lost = report_of(commit(rig.client.transaction(["n"]), &["INCR n"]).await);
    rig.settle(1).await;
    let before = rig.server.number("n");
    let follow_up = lost.follow_up_including_unknown(|_| true);
    let mut regrouped = Batch::new();
    regrouped.push_group(&follow_up);
    for batch in [follow_up, regrouped] {
        assert!(batch.check().unwrap_err().to_string().contains("without their WATCH"));
        assert_eq!(letters(&rig.client.run(batch).await), "U");
    }
    assert_eq!(rig.server.number("n"), before);
}

#[tokio::test]
async fn a_follow_up_keeps_its_transactions_database_actor_and_durability() {
    let server = Server::start();
    let client = Client::connect(server.url()).await.unwrap();
    let third = Client::builder(server.url()).database(3).connect().await.unwrap();
    third.run(cmd("LPUSH list x")).await.to_result().unwrap();
    let transaction = client.transaction(["n"]).database(3).actor("billing");
    let transaction = transaction.durability(Durability::replicas(0));
    let first = report_of(commit(transaction, &["INCR n", "INCR list"]).await);
    third.run(cmd("DEL list")).await.to_result().unwrap();
    let second = client.run(first.follow_up(|op| op.verdict() == Verdict::Failed).unwrap()).await;
    assert_eq!((letters(&first), letters(&second)), ("CF".into(), "C".into()));
    assert_eq!(second.get(0).unwrap().is_durable(), Some(true));
    assert_eq!(third.audit_trail("list").await.unwrap()[0].actor(), "billing");
    assert_eq!(third.run(cmd("MGET n list")).await.decode::<[i64; 2]>().unwrap(), [1, 1]);
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test]
async fn the_follow_up_of_a_sequences_batch_keeps_its_place() {
    for (fault, is_late) in [(Fault::lose_reply("INCR"), false), (Fault::hold("INCR"), true)] {
        let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
        let mut sequence = rig.client.sequence().await.unwrap();
        let mut batch = once("id", "INCR n");
        batch.push(cmd("INCR m"));
        sequence.append(&mut batch).await.unwrap();
        rig.drill.inject(fault);
        let lost = rig.client.run(batch).await;
        if !is_late {
            rig.settle(1).await;
        }
        let settled = rig.client.run(lost.follow_up_including_unknown(|op| op.index() == 0)).await;
        let again = rig.client.run(settled.follow_up(|_| true).unwrap()).await;
        assert_eq!([&lost, &settled, &again].map(letters), ["UU", "CC", "CC"]);
        rig.drill.release();
        rig.settle(1).await;
        assert_eq!(["n", "m"].map(|key| rig.server.number(key)), [1, 1]);
    }
}

#[tokio::test]
async fn a_repeated_transaction_has_the_first_calls_verdicts() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.run("LPUSH list x");
    for (id, lines, verdict, index) in [
        ("failed", ["INCR n", "INCR list"], Verdict::Failed, Some(1)),
        ("unmet", ["SET list x NX", "DEL none"], Verdict::Unmet, Some(0)),
        ("confirmed", ["SETNX new 1", "DEL none"], Verdict::Confirmed, None),
    ] {
        let call = || commit(client.transaction(["n"]).once(id), &lines);
        let first: Vec<_> = report_of(call().await).iter().map(|op| Some(op.verdict())).collect();
        let second = call().await;
        let Outcome::AlreadyCommitted { receipt, .. } = &second else { panic!("{second:?}") };
        assert_eq!(receipt.verdicts().collect::<Vec<_>>(), first);
        let stored = client.receipt(id).await.unwrap().unwrap();
        assert_eq!(stored.verdicts().collect::<Vec<_>>(), first);
        let error = second.into_result().unwrap_err();
        assert_eq!((error.verdict(), error.index()), (Some(verdict), index));
    }
    assert_eq!(server.number("n"), 1);
}

#[tokio::test]
async fn an_id_stands_for_one_request() {
    let Rig { server, client, .. } = &Rig::start().await;
    let pay =
        |request| commit(client.transaction(["n"]).once("id").fingerprint(request), &["INCR n"]);
    assert_eq!(pay("25 to 7").await.as_str(), "committed");
    assert_eq!(pay("25 to 7").await.as_str(), "already_committed");
    let error = pay("26 to 7").await.into_result().unwrap_err();
    assert_eq!((error.code(), error.verdict()), (Some("IDCONFLICT"), Some(Verdict::NotRun)));
    assert_eq!(server.number("n"), 1);
}

#[tokio::test]
async fn what_wrote_in_part_is_not_followed_up_by_accident() {
    let Rig { server, client, .. } = &Rig::start().await;
    let mut batch = Batch::from(pipe(&[
        "BITFIELD b OVERFLOW FAIL INCRBY u8 0 1 INCRBY u2 8 9",
        "BITFIELD b OVERFLOW FAIL GET u8 0 INCRBY u2 8 9",
    ]));
    batch.push_arguments([
        "EVAL",
        "redis.call('INCR', 'n') return redis.error_reply('POOR 3')",
        "0",
    ]);
    let report = client.run(batch).await;
    assert_eq!(letters(&report), "MMF");
    assert_eq!(
        report.iter().map(|op| op.effects_possible()).collect::<Vec<_>>(),
        [true, false, true]
    );
    assert_eq!(
        [0, 1, 2].map(|index| report.follow_up(|op| op.index() == index).is_ok()),
        [false, true, false]
    );
    assert_eq!(report.follow_up_including_unknown(|_| true).len(), 3);

    let error = report.get(2).unwrap().to_error().unwrap();
    assert_eq!((error.server_message(), server.number("n")), (Some("POOR 3"), 1));
    assert!(!format!("{error} {error:?} {report:?}").contains("POOR"));
}

#[tokio::test]
async fn receipts_that_moved_from_one_server_to_a_cluster_are_honoured() {
    let (server, cluster) = (Server::start(), Cluster::start());
    let before = Client::connect(server.url()).await.unwrap();
    assert_eq!(letters(&before.run(once("a", "INCR n")).await), "C");
    assert_eq!(
        commit(before.transaction(["n"]).once("b"), &["INCR n"]).await.as_str(),
        "committed"
    );
    for key in server.query::<Vec<String>>("KEYS *") {
        let port = cluster.nodes[cluster.first_owner(&key)].port();
        server.run(&format!("MIGRATE 127.0.0.1 {port} {key} 0 10000"));
    }
    let after = Client::connect(cluster.url()).await.unwrap();
    assert!(after.run(once("a", "INCR n")).await.get(0).unwrap().is_duplicate());
    assert_eq!(
        commit(after.transaction(["n"]).once("b"), &["INCR n"]).await.as_str(),
        "already_committed"
    );
    assert_eq!(cluster.query::<i64>("GET n"), 2);
}

#[tokio::test]
async fn a_wait_covers_the_writes_before_it_on_any_connection() {
    let master = Server::start();
    let replica = master.replica(&[]);
    let client = Client::connect(master.url()).await.unwrap();
    let write_and_wait = async |client: &Client, wait: &str| {
        let mut stream = client.stream();
        assert!(stream.send(pipe(&["SET k v"; 1024])).await.is_none());
        assert!(stream.send(cmd(wait)).await.is_none());
        stream.next().await.unwrap().to_result().unwrap();
        stream.next().await.unwrap()
    };
    assert_eq!(letters(&write_and_wait(&client, "WAIT 1 30000").await), "C");
    replica.signal("STOP");
    let short = write_and_wait(&client, "WAIT 1 50").await;
    assert_eq!((letters(&short).as_str(), short.decode::<i64>().unwrap()), ("M", 0));
    assert_eq!(master.query::<Vec<String>>("KEYS *"), ["k"]);

    // Without the right to its own key, Verdis cannot make the count cover another connection's writes.
    let login = as_user(&master, "+@all resetkeys ~k");
    let limited = login(Client::builder(master.url())).connect().await.unwrap();
    assert!(matches!(letters(&write_and_wait(&limited, "WAIT 1 50").await).as_str(), "U" | "M"));
    replica.signal("CONT");
    assert_eq!(letters(&limited.run(pipe(&["SET k v", "WAIT 1 30000"])).await), "CC");
    let mut grouped = Batch::new();
    grouped.push_group(pipe(&["SET k v", "WAIT 1 50"]));
    assert_eq!(grouped.check().unwrap_err().cause(), Cause::Invalid);
}
