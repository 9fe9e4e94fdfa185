//! Which key broke a transaction, who wrote it, and the audit trail behind that.

use testkit::{Server, cmd, pipe, wait_until};
use verdis::redis::AsyncCommands;
use verdis::{Audit, Batch, Cause, Client, Conflict, Touch};

use crate::support::{NO_RETRY, Rig, as_user, letters, once};

/// Watches `a`, reads `b`, lets `interfere` run, and returns the conflict.
async fn conflict(client: &Client, interfere: impl AsyncFn()) -> Conflict {
    let outcome = client.transaction(["a"]).explain(true).retry(NO_RETRY).run(async |tx| {
        tx.exists::<_, ()>("b").await?;
        interfere().await;
        Ok(tx.queue(cmd("SET result 1")))
    });
    let outcome = outcome.await;
    outcome.attempts()[0].conflict().unwrap_or_else(|| panic!("{outcome:?}")).clone()
}

fn keys(conflict: &Conflict) -> Vec<(&str, Touch)> {
    conflict.keys().iter().map(|key| (str::from_utf8(key.key()).unwrap(), key.touch())).collect()
}

#[tokio::test]
async fn every_kind_of_touch_conflicts_and_names_its_key() {
    let Rig { server, client, .. } = &Rig::start().await;
    let rows: [(&[&str], _); 5] = [
        (&["SET a 1"], vec![("a", Touch::Invalidated)]),
        (&["SET b 2", "SET b 1"], vec![("b", Touch::Invalidated)]),
        (
            &["DEL b", "SET unwatched 1", "INCR a"],
            vec![("a", Touch::Invalidated), ("b", Touch::Invalidated)],
        ),
        (&["FLUSHDB"], vec![("a", Touch::Flushed), ("b", Touch::Flushed)]),
        (
            &[
                "CONFIG SET maxmemory-policy volatile-ttl",
                "CONFIG SET maxmemory 1",
                "PING",
                "CONFIG SET maxmemory 0",
            ],
            vec![("b", Touch::Invalidated)],
        ),
    ];
    for (lines, expected) in rows {
        server.run("SET a 1");
        server.run("SET b 1 EX 1000");
        let found = conflict(client, async || lines.iter().for_each(|line| server.run(line))).await;
        assert_eq!(keys(&found), expected, "{lines:?}");
        assert_eq!(found.to_string(), "unattributed: an unaudited writer, expiry or eviction");
    }
    assert_eq!(server.number("result"), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn expiry_is_told_from_a_deletion() {
    let Rig { server, client, .. } = &Rig::start().await;
    for (deletes, expected) in [(false, Touch::Expired), (true, Touch::Invalidated)] {
        // Long enough for a loaded machine to connect and watch it.
        server.run("SET b 1 PX 4000");
        server.run("SET clock 1 PX 4010");
        let found = conflict(client, async || {
            deletes.then(|| server.run("DEL b"));
            wait_until("the time is up", || server.number("clock") == 0);
        });
        assert_eq!(keys(&found.await), [("b", expected)]);
    }
}

#[tokio::test]
async fn without_tracking_nothing_is_guessed() {
    let server = Server::start();
    let client =
        as_user(&server, "+@all -client")(Client::builder(server.url())).connect().await.unwrap();
    assert!(conflict(&client, async || server.run("INCR a")).await.keys().is_empty());
}

#[tokio::test]
async fn a_conflict_lists_the_audited_writers_of_its_window_only() {
    let Rig { client, direct, .. } = &Rig::start().await;
    let as_actor = |actor: &str, mut batch: Batch| direct.run(&*batch.actor(actor));
    assert_eq!(letters(&as_actor("before", cmd("INCR a").into()).await), "C");
    let found = conflict(client, async || {
        assert_eq!(letters(&as_actor("billing", once("pay-1", "INCR a")).await), "C");
        let outcome = direct
            .transaction(["b"])
            .actor("ops")
            .label("fix")
            .run(async |tx| Ok(tx.queue(cmd("SET b 1"))))
            .await;
        assert!(outcome.into_result().is_ok());
    });
    let found = found.await;
    let writers: Vec<_> = found
        .writers()
        .iter()
        .map(|writer| (writer.key(), writer.actor(), writer.op_id(), writer.command()))
        .collect();
    assert_eq!(
        writers,
        [(&b"a"[..], "billing", Some("pay-1"), "INCR"), (b"b", "ops", Some("fix"), "SET")]
    );
}

#[tokio::test]
async fn only_writes_that_ran_leave_a_record() {
    let Rig { server, client, .. } =
        &Rig::with(|builder| builder.actor("app").audit(Audit::new().prefix("trail:").length(3)))
            .await;
    let trail = async |key| {
        client
            .audit_trail(key)
            .await
            .unwrap()
            .iter()
            .map(|record| record.command().to_owned())
            .collect::<Vec<_>>()
    };
    let mut batch =
        Batch::from(pipe(&["set n 1", "GET n", "LPUSH n x", "SADD s m", "SUNIONSTORE t s"]));
    batch.push_group(pipe(&["INCR n", "INCR"]));
    batch.push(cmd("DECR n")).once("a");
    batch.push(cmd("DECR n")).once("a");
    assert_eq!(letters(&client.run(batch).await), "CCFCCNFCC");
    let aborted = client.transaction(["n"]).retry(NO_RETRY).run(async |tx| {
        tx.watch(["n"]).await?;
        server.run("INCR n");
        Ok(tx.queue(cmd("APPEND n 0")))
    });
    assert_eq!(aborted.await.as_str(), "conflict");
    assert_eq!(
        (trail("n").await, trail("t").await),
        (vec!["SET".to_owned(), "DECR".to_owned()], vec!["SUNIONSTORE".to_owned()])
    );
    assert_eq!(trail("s").await.len(), if server.is_at_least(7, 0) { 1 } else { 2 });

    assert!(client.run(pipe(&["INCR n"; 5])).await.to_result().is_ok());
    assert_eq!(trail("n").await, ["INCR"; 3]);
    assert!(server.query::<i64>("TTL trail:n") > 86_000);

    server.run("SET trail:blocked text");
    assert_eq!(
        (letters(&client.run(cmd("INCR blocked")).await).as_str(), server.number("blocked")),
        ("F", 0)
    );
    assert_eq!(client.run(cmd("FLUSHDB")).await.get(0).unwrap().cause(), Some(Cause::Invalid));
}
