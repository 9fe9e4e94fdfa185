//! Several streams under one job.

use testkit::{Cluster, Server, cmd};
use verdis::redis::Cmd;
use verdis::replay::sink::JsonFile;
use verdis::replay::{Entry, Incomplete, Replay, SinkError, Summary};
use verdis::{Cause, Client};

use super::{Memory, stream_of};

/// Such as `a1` for the entry `1-0` of the stream `a`.
pub(super) fn name(entry: &Entry) -> String {
    format!("{}{}", entry.stream().escape_ascii(), entry.id().millis())
}

/// The entries' names, then the streams with gaps, then the cause of an early end.
pub(super) async fn told(replay: Replay) -> String {
    let mut words = Vec::new();
    let result = replay.for_each(|entry| Ok(words.push(name(entry)))).await;
    if let Some(summary) = result.as_ref().map_or_else(Incomplete::summary, Some) {
        words.extend(gaps(summary));
    }
    words.extend(result.err().map(|error| error.error().cause().as_str().to_owned()));
    words.join(" ")
}

fn gaps(summary: &Summary) -> impl Iterator<Item = String> {
    summary.gaps().iter().map(|gap| format!("gap:{}", summary.stream_of(gap).escape_ascii()))
}

pub(super) fn add(server: &Server, names: &str) {
    for name in names.split(' ') {
        let (key, number) = name.split_at(1);
        server.run(&format!("XADD {key} {number}-0 n {number}"));
    }
}

#[tokio::test]
async fn equal_ids_come_in_the_order_of_their_keys_under_keys_of_their_own() {
    let (server, client) = stream_of(0).await;
    add(&server, "a1 b1 b2 a3 b3");
    assert_eq!(told(client.replay_streams(["b", "a", "b"], ..)).await, "a1 b1 b2 a3 b3");
    let keys = async |replay: Replay| {
        let mut keys = Vec::new();
        replay.limit(2).for_each(|entry| Ok(keys.push(entry.idempotency_key()))).await.unwrap();
        keys.join(" ")
    };
    let both = || client.replay_streams(["a", "b"], ..);
    assert_eq!(keys(both()).await, "a/1-0 b/1-0");
    assert_eq!(keys(both().source("shop")).await, "shop/a/1-0 shop/b/1-0");
    assert_eq!(keys(both().key_field("n")).await, "a/1 b/1");
    assert_eq!(keys(both().key_field("n").source("shop")).await, "shop/1 shop/2");
    let mut line = String::new();
    both().limit(1).for_each(|entry| Ok(line = entry.to_json())).await.unwrap();
    let expected =
        r#"{"id":"1-0","time":"1970-01-01T00:00:00.001Z","stream":"a","fields":{"n":"1"}}"#;
    assert_eq!(line, expected);
    for refused in [client.replay_streams(["a", "typo"], ..), client.replay_matching("x*", ..)] {
        assert_eq!(told(refused).await, "invalid");
    }
}

#[tokio::test]
async fn any_mix_of_streams_is_merged_whole_through_any_stops() {
    let (server, client) = stream_of(0).await;
    for seed in 0..6 {
        let (mut random, mut expected) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut adds = verdis::redis::pipe();
        for stream in 0..random.usize(2..40) {
            // Some streams have entries so large that only a few fit the merge's memory.
            let size = if random.usize(..3) == 0 { 60_000 } else { 10 };
            let (key, mut id) = (format!("{seed}:{stream:02}:"), random.u64(..50));
            for _ in 0..random.usize(1..if size > 10 { 6 } else { 60 }) {
                id += random.u64(1..4);
                adds.add_command(cmd(&format!("XADD {key} {id}-0 v")).arg("x".repeat(size)).take());
                expected.push((id, key.clone()));
            }
        }
        adds.exec(&mut server.connect().unwrap()).unwrap();
        expected.sort();
        let (store, mut seen) = (Memory::default(), Vec::new());
        loop {
            let replay =
                client.replay_matching(format!("{seed}:*"), ..).job("j").store(store.clone());
            let replay = replay.page_bytes(0).page_entries(random.usize(1..30));
            let run = replay.limit(random.u64(1..200)).for_each(|entry| Ok(seen.push(name(entry))));
            let summary = run.await.unwrap();
            assert_eq!(summary.job_total(), seen.len() as u64);
            if summary.is_finished() {
                break;
            }
        }
        assert!(expected.iter().map(|(id, key)| format!("{key}{id}")).eq(seen), "seed {seed}");
    }
}

#[tokio::test]
async fn a_gap_names_its_stream_and_an_archive_keeps_it_there() {
    let (server, client) = stream_of(0).await;
    add(&server, "a1 b2 c3 a4 b5 c6 a7 b8 c9");
    let store = Memory::default();
    let job = || client.replay_streams(["a", "b", "c"], ..).job("j").store(store.clone());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("all.jsonl");
    assert_eq!(job().limit(3).run(JsonFile::new(&path)).await.unwrap().delivered(), 3);
    server.run("XTRIM a MINID 4");
    server.run("XTRIM b MINID 8");
    server.run("XTRIM c MINID 9");
    let stopped = job().run(JsonFile::new(&path)).await.unwrap_err();
    assert_eq!(stopped.error().cause(), Cause::Gap);
    assert_eq!(Vec::from_iter(gaps(stopped.summary().unwrap())), ["gap:b", "gap:c"]);
    assert_eq!(job().allow_gap(true).run(JsonFile::new(&path)).await.unwrap().delivered(), 4);

    assert_eq!(told(client.replay("a", ..).archive(&path)).await, "a1 a4 a7");
    let both = client.replay_streams(["a", "b"], ..).archive(&path).allow_gap(true);
    assert_eq!(told(both).await, "a1 b2 a4 a7 b8 gap:b");
}

#[tokio::test]
async fn streams_that_appear_are_taken_when_catching_up_and_those_that_vanish_are_gaps() {
    let (server, client) = stream_of(0).await;
    add(&server, "b2 b4 c3");
    server.run("SET d text");
    let store = Memory::default();
    let job = || client.replay_matching("?", ..).job("j").store(store.clone());
    assert_eq!(told(job().limit(1)).await, "b2");
    add(&server, "a1 a5");
    assert_eq!(told(job()).await, "c3 b4");
    assert_eq!(told(job().catch_up(true)).await, "a1 a5");
    add(&server, "a6");
    server.run("DEL c");
    assert_eq!(told(job().catch_up(true)).await, "gap:c gap");
    assert_eq!(told(job().catch_up(true).allow_gap(true)).await, "a6 gap:c");
    assert_eq!(told(job().catch_up(true)).await, "");
    add(&server, "e7 e8");
    server.run("XTRIM e MAXLEN 1");
    let expected = if server.is_at_least(7, 0) { "gap:e gap" } else { "e8" };
    assert_eq!(told(job().catch_up(true)).await, expected);
    assert_eq!(
        told(client.replay_matching("*", ..).job("j").store(store.clone())).await,
        "invalid"
    );
}

/// The script then stores a position within the page, and no later commit replaces it.
#[tokio::test]
async fn a_crash_after_a_redis_page_that_stopped_partway_repeats_and_skips_nothing() {
    let (server, client) = stream_of(0).await;
    add(&server, "a1 b1 a2 b2 a3 b3");
    server.run("SET b2 text");
    let sink = || {
        client.commands_sink("log", |entry, batch| Ok(_ = batch.push(Cmd::rpush(name(entry), "x"))))
    };
    let job = || client.replay_streams(["a", "b"], ..).job("j");
    let crash = |_: &Entry, _: &SinkError| -> Result<(), SinkError> { panic!("a crash") };
    tokio::spawn(job().dead_letter(crash).run(sink())).await.unwrap_err();
    server.run("DEL b2");
    assert_eq!(job().run(sink()).await.unwrap().delivered(), 3);
    for key in ["a1", "b1", "a2", "b2", "a3", "b3"] {
        assert_eq!(server.query::<u64>(&format!("LLEN {key}")), 1, "{key}");
    }
}

#[tokio::test]
async fn a_pattern_finds_streams_on_every_master() {
    let cluster = Cluster::start();
    for (number, key) in (1..=9).zip(["a", "b", "c"].iter().cycle()) {
        cluster.query::<()>(&format!("XADD {key} {number}-0 n {number}"));
    }
    let client = Client::connect(cluster.url()).await.unwrap();
    assert_eq!(told(client.replay_matching("*", ..)).await, "a1 b2 c3 a4 b5 c6 a7 b8 c9");
    assert_eq!(
        told(verdis::internal::except_stream(client.replay_matching("*", ..), "b")).await,
        "a1 c3 a4 c6 a7 c9"
    );
}

#[tokio::test]
async fn a_checkpoint_of_format_two_resumes() {
    let (server, client) = stream_of(0).await;
    add(&server, "a1 b1 a2 b2");
    let store = Memory::default();
    let job = || client.replay_streams(["a", "b"], ..).job("j").store(store.clone());
    store.0.lock().unwrap().0 = Some(include_str!("../../fixtures/checkpoint-v2.json").to_owned());
    assert_eq!(told(job()).await, "b2");
}

#[tokio::test]
async fn the_stream_that_the_sink_writes_is_never_read_back() {
    let (server, client) = stream_of(0).await;
    add(&server, "a1 b2");
    for _ in 0..2 {
        let job = client.replay_matching("*", ..).job("j").catch_up(true);
        job.run(client.stream_sink("copy")).await.unwrap();
    }
    assert_eq!(server.entry_numbers("copy"), [1, 2]);
    let endless = client.replay("a", ..).follow(true).run(client.stream_sink("a")).await;
    assert_eq!(endless.unwrap_err().error().cause(), Cause::Invalid);
}
