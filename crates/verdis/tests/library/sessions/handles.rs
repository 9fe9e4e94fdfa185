//! What a handle remembers of WATCH, MULTI and SELECT, and what happens when that is lost.

use std::time::Duration;

use testkit::{Cluster, Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::{self, AsyncCommands, Cmd, Pipeline, RetryMethod};
use verdis::{Client, Retry};

use super::in_session;
use crate::support::{NO_RETRY, Rig, until};

fn block(line: &str) -> Pipeline {
    pipe(&[line]).atomic().clone()
}

#[tokio::test]
async fn a_commit_that_could_not_leave_is_not_sent_again_without_its_watch() {
    for is_exactly_once in [false, true] {
        let mut server = Server::start();
        let builder = Client::builder(server.url()).exactly_once(is_exactly_once).retry(NO_RETRY);
        let mut client = builder.connect().await.unwrap();
        cmd("WATCH w").exec_async(&mut client).await.unwrap();
        server.kill();
        client.get::<_, Option<i64>>("w").await.unwrap_err();
        let commit = block("SET w 101");
        let first = commit.query_async::<Option<()>>(&mut client).await;
        server.restart();
        // A lost WATCH can also end as a conflict, which nobody takes for a reason to resend.
        if let Err(error) = first {
            assert!(matches!(error.retry_method(), RetryMethod::NoRetry), "{error}");
            commit.exec_async(&mut client.clone()).await.unwrap_err();
        }
        assert_eq!(server.number("w"), 0);
        cmd("WATCH w").exec_async(&mut client).await.unwrap();
        commit.exec_async(&mut client).await.unwrap();
        assert_eq!(server.number("w"), 101);
    }
}

#[tokio::test]
async fn a_commit_whose_future_was_dropped_is_not_sent_again_without_its_watch() {
    let Rig { server, drill, client, .. } = &mut Rig::with(in_session).await;
    cmd("WATCH w").exec_async(client).await.unwrap();
    drill.inject(Fault::stall("INCR"));
    let commit = block("INCR w");
    tokio::select! {
        _ = commit.exec_async(client) => panic!("it had a reply"),
        () = until("the commit has run", || server.number("w") == 1) => {}
    }
    for _ in 0..2 {
        let error = commit.exec_async(client).await.unwrap_err();
        assert!(error.to_string().contains("lost their WATCH"), "{error}");
    }
    assert_eq!(server.number("w"), 1);
}

#[tokio::test]
async fn a_watch_or_multi_on_a_clone_that_is_dropped_at_once_is_not_ignored() {
    let Rig { server, client, .. } = &Rig::with(in_session).await;
    cmd("WATCH w").exec_async(&mut client.clone()).await.unwrap();
    assert_eq!(client.clone().get::<_, Option<i64>>("w").await.unwrap(), None);
    let mut other_task = client.clone();
    let elsewhere = async move { block("INCR other").exec_async(&mut other_task).await };
    tokio::spawn(elsewhere).await.unwrap().unwrap();
    let error = block("SET w 1").exec_async(&mut client.clone()).await.unwrap_err();
    assert!(error.to_string().contains("keep one handle"), "{error}");

    cmd("MULTI").exec_async(&mut client.clone()).await.unwrap();
    cmd("INCR w").exec_async(&mut client.clone()).await.unwrap_err();
    assert_eq!((server.number("w"), server.number("other")), (0, 1));

    // To read under a WATCH and then leave is no mistake.
    let mut kept = client.clone();
    cmd("WATCH w").exec_async(&mut kept).await.unwrap();
    cmd("GET w").exec_async(&mut kept).await.unwrap();
    drop(kept);
    block("SET w 2").exec_async(&mut client.clone()).await.unwrap();
    assert_eq!(server.number("w"), 2);
}

#[tokio::test]
async fn a_first_command_and_a_watch_ride_out_faults() {
    let patient = Retry::new().deadline(Duration::from_secs(60));
    let Rig { server, drill, client, .. } =
        &mut Rig::with(|builder| in_session(builder).retry(patient)).await;
    (0..5).for_each(|_| drill.inject(Fault::cut_before("COMMAND")));
    assert_eq!(client.incr::<_, _, i64>("n", 1).await.unwrap(), 1);
    (0..5).for_each(|_| drill.inject(Fault::cut_before("HELLO")));
    cmd("WATCH n").exec_async(client).await.unwrap();
    block("INCR n").exec_async(client).await.unwrap();
    assert_eq!((server.number("n"), drill.fired()), (2, 10));
}

#[tokio::test]
async fn select_holds_for_all_that_a_handle_does() {
    let Rig { server, client, .. } = &mut Rig::with(in_session).await;
    let mut earlier = client.clone();
    cmd("SELECT 3").exec_async(client).await.unwrap();
    cmd("SELECT 99").exec_async(client).await.unwrap_err();
    client.run(cmd("XADD s 1-0 f v")).await.to_result().unwrap();
    client.once("id").incr::<_, _, ()>("n", 1).await.unwrap();
    let add = async |tx: &mut verdis::Tx| Ok(tx.queue(Cmd::incr("n", 1)));
    assert_eq!(client.transaction(["n"]).run(add).await.as_str(), "committed");
    let sink = client.template_sink(["INCR n".parse().unwrap()]);
    client.consume(["s"], "g").drain(true).run(sink).await.unwrap();

    earlier.incr::<_, _, ()>("n", 10).await.unwrap();
    assert_eq!(client.get::<_, i64>("n").await.unwrap(), 3);
    cmd("SELECT 0").exec_async(client).await.unwrap();
    assert_eq!((client.get::<_, i64>("n").await.unwrap(), server.number("n")), (10, 10));
}

#[tokio::test]
async fn a_pipeline_with_an_id_says_why_it_was_refused() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    let unseen = format!("EVALSHA {} 1 a", redis::Script::new("return 1").get_hash());
    for (second, code) in [("INCR b", "CROSSSLOT"), (&unseen, "NOSCRIPT")] {
        let error = pipe(&["INCR a", second]).exec_async(&mut client.once("id")).await.unwrap_err();
        assert_eq!(error.code(), Some(code), "{error}");
    }
}
