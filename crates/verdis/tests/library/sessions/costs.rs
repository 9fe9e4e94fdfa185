//! What sessions and ids send to the server, and scripts that it already has.

use testkit::{Cluster, Server, cmd};
use verdis::drill::Fault;
use verdis::redis::{AsyncCommands, Script};
use verdis::{Cause, Client, Verdict};

use super::in_session;
use crate::support::Rig;

const COUNT: &str = "return redis.call('INCR', KEYS[1])";

fn bytes_in(server: &Server) -> u64 {
    server.info("total_net_input_bytes").parse().unwrap()
}

#[tokio::test]
async fn a_script_that_the_server_already_has_applies_once_with_its_reply() {
    let rig = Rig::with(in_session).await;
    rig.server.try_query::<String>(cmd("SCRIPT LOAD").arg(COUNT)).unwrap();
    let (script, mut client) = (Script::new(COUNT), rig.client.clone());
    for expected in 1..=3 {
        rig.drill.inject(Fault::lose_reply("EVAL"));
        assert_eq!(script.key("n").invoke_async::<i64>(&mut client).await.unwrap(), expected);
    }
    rig.settle(3).await;
    assert_eq!((rig.server.number("n"), client.stats().unguarded_writes), (3, 0));
}

#[tokio::test]
async fn a_long_script_is_not_sent_with_each_call_nor_with_each_id() {
    let server = Server::start();
    let mut client = in_session(Client::builder(server.url())).connect().await.unwrap();
    let script = Script::new(&format!("--{}\n{COUNT}", "x".repeat(30_000)));
    let mut before = 0;
    for round in 1..=13 {
        let mut once = client.once(format!("id-{round}"));
        assert_eq!(script.key("a").invoke_async::<i64>(&mut once).await.unwrap(), round);
        assert_eq!(script.key("a").invoke_async::<i64>(&mut once).await.unwrap(), round);
        assert_eq!(script.key("b").invoke_async::<i64>(&mut client).await.unwrap(), round);
        if round == 3 {
            before = bytes_in(&server);
        }
    }
    assert!(bytes_in(&server) - before < 30_000);
}

#[tokio::test]
async fn each_node_of_a_cluster_gets_the_sessions_script_once() {
    let cluster = Cluster::start();
    let mut client = in_session(Client::builder(cluster.url())).connect().await.unwrap();
    for key in 0..300 {
        assert_eq!(client.incr::<_, _, i64>(key, 1).await.unwrap(), 1);
    }
    assert!(cluster.nodes.iter().all(|node| node.calls("eval") == 1));
}

#[tokio::test]
async fn writes_that_no_script_can_hold_share_a_multi_and_leave_the_pool_clean() {
    let rig = Rig::with(|builder| in_session(builder).pool_size(1)).await;
    let unfit = || cmd("EVAL").arg(format!("redis.setresp(2) {COUNT}")).arg(1).arg("n").take();
    let reports = futures_util::future::join_all((0..40).map(|_| rig.client.run(unfit()))).await;
    let mut counts: Vec<i64> = reports.iter().map(|report| report.decode().unwrap()).collect();
    counts.sort_unstable();
    assert_eq!(counts, Vec::from_iter(1..=40));
    assert!(rig.server.calls("watch") < 10);

    rig.drill.inject(Fault::lose_reply("EVAL"));
    let error = rig.client.run(unfit()).await.get(0).unwrap().to_error().unwrap();
    assert_eq!((error.verdict(), error.cause()), (Some(Verdict::Unknown), Cause::ReplyNotKept));
    rig.settle(1).await;
    let (mut client, large) = (rig.client.clone(), vec![b'v'; 100_000]);
    client.set::<_, _, ()>("large", &large).await.unwrap();
    let mut block = verdis::redis::pipe();
    cmd("WATCH n").exec_async(&mut client).await.unwrap();
    assert_eq!(
        block.atomic().incr("n", 1).query_async::<[i64; 1]>(&mut client).await.unwrap(),
        [42]
    );
    assert_eq!(client.stats().unguarded_writes, 0);
}
