//! The Redis sink's script must meet the server's limits as bare commands would.

use testkit::{Cluster, Server, cmd};
use verdis::replay::sink::Commands;
use verdis::{Client, Retry};

use super::number;
use crate::replays::stream_of;
use crate::support::{as_user, until};

/// Runs `lines` for each entry, with its number in place of `#`.
fn commands(client: &Client, lines: &'static [&'static str]) -> Commands {
    client.commands_sink("k", move |entry, batch| {
        let fill = |line: &&str| cmd(&line.replace('#', &number(entry).to_string()));
        Ok(lines.iter().map(fill).for_each(|command| _ = batch.push(command)))
    })
}

#[tokio::test]
async fn a_page_stops_near_the_memory_limit_and_a_full_server_takes_deletions() {
    let ((_source, client), target) = (stream_of(60).await, Server::with(&["maxmemory 8mb"]));
    let to = Client::builder(target.url()).retry(Retry::new().attempts(2)).connect().await.unwrap();
    let end =
        client.replay("s", ..).run(commands(&to, &["SETRANGE k# 2000000 x"])).await.unwrap_err();
    let written = target.query::<Vec<String>>("KEYS k*").len() as u64;
    assert!(end.to_string().contains("OOM") && end.error().verdict().is_none(), "{end:?}");
    assert!(
        (1..=5).contains(&written) && end.summary().unwrap().delivered() == written,
        "{written}"
    );

    target.run("CONFIG SET maxmemory 1");
    client.replay("s", ..).job("tidy").run(commands(&to, &["DEL k#"])).await.unwrap();
    assert!(target.query::<Vec<String>>("KEYS k*").is_empty());
}

#[tokio::test]
async fn an_entry_that_replaces_a_key_stays_whole_in_a_migrating_slot() {
    let ((_source, client), cluster) = (stream_of(3).await, Cluster::start());
    let to = Client::connect(cluster.url()).await.unwrap();
    let (slot, owner) = (cluster.slot("k"), cluster.first_owner("k"));
    let (other, sink) = ((owner + 1) % 3, || commands(&to, &["DEL k", "HSET k n #"]));
    client.replay("s", ..).job("j").limit(1).run(sink()).await.unwrap();
    cluster.begin_migration(slot, owner, other);
    let calls = cluster.nodes[owner].calls("eval");
    let running = tokio::spawn(client.replay("s", ..).job("j").run(sink()));
    until("the page is tried twice", || {
        running.is_finished() || cluster.nodes[owner].calls("eval") > calls + 3
    })
    .await;
    assert_eq!(cluster.nodes[owner].query::<u64>("EXISTS k"), 1);
    cluster.finish_migration(slot, owner, other);
    assert_eq!(running.await.unwrap().unwrap().delivered(), 2);
    assert_eq!(cluster.query::<u64>("HGET k n"), 3);
}

#[tokio::test]
async fn keys_are_declared_unless_the_acl_forbids_that() {
    let ((_source, client), target) =
        (stream_of(2).await, Server::with(&["slowlog-log-slower-than 0"]));
    let to = Client::connect(target.url()).await.unwrap();
    client.replay("s", ..).run(commands(&to, &["INCR n#"])).await.unwrap();
    client.replay("s", ..).run(to.stream_sink("copy")).await.unwrap();
    let declared = |record: verdis::redis::Value| {
        let words: Vec<String> =
            verdis::redis::from_redis_value(record.into_sequence().unwrap().remove(3)).ok()?;
        let count: usize = words.get(2).filter(|_| words[0] == "EVAL")?.parse().ok()?;
        Some(words[3..3 + count].to_vec())
    };
    let declared: Vec<_> = target
        .query::<Vec<_>>("SLOWLOG GET 128")
        .into_iter()
        .filter_map(declared)
        .flatten()
        .collect();
    assert!(
        ["n1", "n2", "copy"].iter().all(|key| declared.contains(&key.to_string())),
        "{declared:?}"
    );

    // A declared key needs the rights to read and to write. Redis 6.2 cannot grant them apart.
    let rule = if target.is_at_least(7, 0) { "%W~outbox" } else { "~outbox" };
    let login = as_user(&target, &format!("+@all resetkeys ~verdis:* {rule}"));
    let writer = login(Client::builder(target.url())).connect().await.unwrap();
    client.replay("s", ..).run(writer.stream_sink("outbox")).await.unwrap();
    assert_eq!(target.entry_numbers("outbox"), [1, 2]);
}

#[tokio::test]
async fn an_entry_with_a_forbidden_command_stops_the_replay_before_any_of_it_runs() {
    let ((_source, client), target) = (stream_of(2).await, Server::start());
    let to =
        as_user(&target, "+@all -rpush")(Client::builder(target.url())).connect().await.unwrap();
    let replay = client.replay("s", ..).dead_letter(|entry, _| panic!("{entry:?} is not at fault"));
    let end = replay.run(commands(&to, &["INCR n", "RPUSH list #"])).await.unwrap_err();
    // Before Redis 7, a script cannot ask the ACL in advance.
    let applied = i64::from(!target.is_at_least(7, 0));
    assert!(end.to_string().contains("NOPERM") && target.number("n") == applied, "{end}");
}

#[tokio::test]
async fn settings_that_a_sink_cannot_heed_are_refused() {
    let (server, client) = stream_of(1).await;
    let with_id = client.commands_sink("n", |_, batch| {
        batch.push(testkit::cmd("INCR n")).once("id");
        Ok(())
    });
    let error = client.replay("s", ..).run(with_id).await.unwrap_err();
    assert!(error.to_string().contains("key_field"), "{error}");
    let no_copy = client.template_sink(["INCR n".parse().unwrap()]).keep_ids(true);
    assert!(client.replay("s", ..).run(no_copy).await.unwrap_err().summary().is_none());
    let feedback = client.template_sink(["XADD s * n 2".parse().unwrap()]);
    assert!(client.consume(["s"], "g").drain(true).run(feedback).await.is_err());
    assert_eq!(server.query::<Vec<String>>("KEYS n"), [""; 0]);
}
