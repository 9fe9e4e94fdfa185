//! Replays: windows, paging and gaps.

mod following;
mod merged;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use testkit::{Cluster, Server, cmd};
use verdis::drill::Fault;
use verdis::replay::{
    Checkpoint, Incomplete, Point, Replay, SinkError, Store, StreamId, Summary, Window, Zone,
};
use verdis::{Cause, Client};

use crate::support::{NO_RETRY, Rig, as_user};

/// A store as a user would write one.
#[derive(Clone, Default)]
pub(crate) struct Memory(Arc<Mutex<(Option<String>, Vec<String>)>>);

impl Store for Memory {
    fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        self.open(job)
    }

    fn open(&mut self, _: &str) -> Result<Option<Checkpoint>, SinkError> {
        Ok(self.0.lock().unwrap().0.as_deref().map(str::parse).transpose()?)
    }

    fn save(&mut self, _: &str, checkpoint: &Checkpoint, keys: &[&str]) -> Result<(), SinkError> {
        let mut stored = self.0.lock().unwrap();
        stored.0 = Some(checkpoint.to_string());
        stored.1.extend(keys.iter().map(|&key| key.to_owned()));
        Ok(())
    }

    fn has_seen(&mut self, _: &str, key: &str) -> Result<bool, SinkError> {
        Ok(self.0.lock().unwrap().1.iter().any(|seen| seen == key))
    }
}

fn id(millis: u64) -> StreamId {
    StreamId::new(millis, 0)
}

pub(crate) async fn stream_of(entries: u64) -> (Server, Client) {
    let server = Server::start();
    server.add_entries("s", 1..=entries);
    let client = Client::connect(server.url()).await.unwrap();
    (server, client)
}

async fn ids(replay: Replay) -> (Vec<StreamId>, Result<Summary, Incomplete>) {
    let mut ids = Vec::new();
    let result = replay.for_each(|entry| Ok(ids.push(entry.id()))).await;
    (ids, result)
}

/// The first and last entry delivered and their number, then each gap, then the cause of an early end.
async fn told(replay: Replay) -> String {
    let (ids, result) = ids(replay).await;
    assert!(ids.is_sorted());
    let mut words = vec![match (ids.first(), ids.last()) {
        (Some(first), Some(last)) => {
            format!("{}..{} ({})", first.millis(), last.millis(), ids.len())
        }
        _ => "none".to_owned(),
    }];
    let summary = result.as_ref().map_or_else(Incomplete::summary, Some);
    for gap in summary.map_or(&[][..], Summary::gaps) {
        let kind = if gap.is_replaced() {
            "replaced"
        } else if gap.is_certain() {
            "certain"
        } else {
            "possible"
        };
        words.push(format!("{kind} {}..{}", gap.after().millis(), gap.before().millis()));
    }
    words.extend(result.err().map(|error| error.error().cause().as_str().to_owned()));
    words.join(", ")
}

#[tokio::test]
async fn pages_follow_full_ids_through_restarts_and_overflow() {
    let (server, client) = stream_of(0).await;
    let max = u64::MAX;
    let mut added: Vec<_> = (0..5).map(|sequence| StreamId::new(100, sequence)).collect();
    added.extend([
        id(101),
        StreamId::new(101, max),
        id(102),
        StreamId::new(max, max - 1),
        StreamId::MAX,
    ]);
    added.iter().for_each(|id| server.run(&format!("XADD s {id} a 1")));
    for page in 1..=3 {
        assert_eq!(ids(client.replay("s", ..).page_entries(page)).await.0, added);
    }
    let (store, mut seen) = (Memory::default(), Vec::new());
    for _ in 0..6 {
        let (ids, result) =
            ids(client.replay("s", ..).job("j").store(store.clone()).page_entries(2).limit(2))
                .await;
        seen.extend(ids);
        assert_eq!(result.unwrap().is_finished(), seen.len() == added.len());
    }
    assert_eq!(seen, added);
}

#[tokio::test]
async fn bounds_are_exact() {
    let (server, client) = stream_of(0).await;
    ["99-0", "100-0", "100-1", "200-0", "200-1", "201-0"]
        .iter()
        .for_each(|id| server.run(&format!("XADD s {id} a 1")));
    let at = |micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros);
    let cases: [(Window, &str); 7] = [
        ((at(100_000)..at(200_000)).into(), "100..100 (2)"),
        ((at(100_000)..=at(200_000)).into(), "100..200 (4)"),
        ((at(99_500)..at(200_500)).into(), "100..200 (4)"),
        ((StreamId::new(100, 1)..StreamId::new(200, 1)).into(), "100..200 (2)"),
        ((..=id(200)).into(), "99..200 (4)"),
        ((at(300_000)..).into(), "none"),
        ((at(200_000)..at(100_000)).into(), "none, invalid"),
    ];
    for (window, expected) in cases {
        assert_eq!(told(client.replay("s", window)).await, expected);
    }
    server.run("SET text x");
    for key in ["missing", "text"] {
        assert_eq!(told(client.replay(key, ..)).await, "none, invalid");
    }
}

#[tokio::test]
async fn a_job_keeps_its_window_and_refuses_another() {
    let (server, client) = stream_of(10).await;
    let store = Memory::default();
    let ages = || Window::all().since(Point::ago(Duration::from_secs(86_400 * 365 * 100)));
    let job = |key: &str, window: Window| {
        client.replay(key, window).job("j").store(store.clone()).allow_gap(true)
    };
    assert_eq!(ids(job("s", ages()).limit(4)).await.0.len(), 4);
    server.add_entries("s", 11..=20);
    for changed in [
        job("t", ages()),
        job("s", Window::all()),
        job("s", ages()).field_equals("n", "1"),
        job("s", ages()).key_field("n"),
    ] {
        assert_eq!(told(changed).await, "none, invalid");
    }
    // Older servers cannot rule out a trim before the first entry.
    let gap = if server.is_at_least(7, 0) { "" } else { ", possible 0..1" };
    assert_eq!(told(job("s", ages())).await, format!("5..10 (6){gap}"));
    assert_eq!(told(job("s", ages())).await, format!("none{gap}"));
    assert_eq!(told(job("s", ages()).catch_up(true)).await, "11..20 (10)");
    assert_eq!(told(client.replay("s", ..).job("without a store")).await, "none, invalid");
}

#[tokio::test]
async fn a_trim_that_passes_the_cursor_is_a_gap_and_one_behind_it_is_not() {
    let (server, client) = stream_of(1000).await;
    let store = Memory::default();
    let job = || client.replay("s", ..).job("j").store(store.clone());
    assert_eq!(told(job().limit(50)).await, "1..50 (50)");
    server.run("XTRIM s MINID 51");
    assert_eq!(told(job().limit(50)).await, "51..100 (50)");
    server.run("XTRIM s MINID 500");
    for _ in 0..2 {
        assert_eq!(told(job()).await, "none, certain 100..500, gap");
    }
    assert_eq!(told(job().allow_gap(true).limit(1)).await, "500..500 (1), certain 100..500");
    assert_eq!(told(job()).await, "501..1000 (500), certain 100..500");

    assert_eq!(told(client.replay("s", ..)).await, "500..1000 (501)");
    assert_eq!(told(client.replay("s", id(500)..)).await, "500..1000 (501)");
    assert_eq!(told(client.replay("s", id(300)..)).await, "none, possible 299..500, gap");
    assert_eq!(told(client.replay("s", id(300)..id(400))).await, "none, possible 299..500, gap");
}

#[tokio::test]
async fn trimming_during_the_replay_counts_only_ahead_of_the_reader() {
    for (lead, expected) in [(0, 1000), (300, 20)] {
        let (server, client) = stream_of(1000).await;
        let mut delivered = 0;
        let result = client.replay("s", ..).page_entries(10).for_each(|entry| {
            delivered += 1;
            Ok(server.run(&format!("XTRIM s MINID {}", entry.id().millis() + lead)))
        });
        let gaps = result.await.err().map(|error| error.summary().unwrap().gaps().len());
        assert_eq!(gaps, (lead > 0).then_some(1));
        assert!(delivered <= expected && (lead > 0 || delivered == expected), "{delivered}");
    }
}

#[tokio::test]
async fn deletions_are_found_where_the_server_counts_them() {
    let (server, client) = stream_of(10).await;
    server.run("XDEL s 5-0");
    if !server.is_at_least(7, 0) {
        let (ids, summary) = ids(client.replay("s", ..)).await;
        return assert_eq!((ids.len(), summary.unwrap().is_provable()), (9, false));
    }
    assert_eq!(told(client.replay("s", ..)).await, "1..4 (4), certain 4..6, gap");
    assert_eq!(
        told(client.replay("s", ..).allow_gap(true).page_entries(2)).await,
        "1..10 (9), certain 4..6"
    );
    assert_eq!(told(client.replay("s", ..id(5))).await, "1..4 (4)");
    assert_eq!(told(client.replay("s", id(6)..)).await, "6..10 (5)");
    server.run("XDEL s 8-0");
    assert_eq!(told(client.replay("s", ..)).await, "none, certain 0..9, gap");
    assert_eq!(told(client.replay("s", ..id(7))).await, "none, possible 0..7, gap");
    assert!(ids(client.replay("s", id(9)..)).await.1.unwrap().is_provable());
}

#[tokio::test]
async fn a_trimmed_stream_with_a_group_is_provable_unless_the_server_can_trim_its_middle() {
    let (server, client) = stream_of(10).await;
    server.run("XGROUP CREATE s readers 0");
    server.run("XTRIM s MINID 5");
    let trims_the_middle = server.try_query::<()>(&cmd("XTRIM other MAXLEN 9 ACKED")).is_ok();
    let summary = ids(client.replay("s", ..)).await.1.unwrap();
    assert_eq!(summary.is_provable(), server.is_at_least(7, 0) && !trims_the_middle);
}

#[tokio::test]
async fn a_replaced_stream_is_a_gap() {
    type Replace = fn(&Server);
    let replacements: [Replace; 4] = [
        |_| {},
        |server| server.add_entries("s", 1..=7),
        |server| server.add_entries("s", 50..=70),
        |server| (1..=10).for_each(|n| server.run(&format!("XADD s {n}-0 other contents"))),
    ];
    for replace in replacements {
        let (server, client) = stream_of(10).await;
        let store = Memory::default();
        let job = || client.replay("s", ..).job("j").store(store.clone());
        assert_eq!(told(job().limit(3)).await, "1..3 (3)");
        server.run("DEL s");
        replace(&server);
        let told = told(job()).await;
        assert!(
            told == "none, replaced 3..10, gap"
                || (told == "none, certain 3..50, gap" && !server.is_at_least(7, 0)),
            "{told}"
        );
    }
}

#[tokio::test]
async fn catching_up_reports_only_what_was_lost_between_runs() {
    let (server, client) = stream_of(10).await;
    let store = Memory::default();
    let job =
        || client.replay("s", ..).job("j").store(store.clone()).catch_up(true).allow_gap(true);
    assert_eq!(told(job()).await, "1..10 (10)");
    assert_eq!(told(job()).await, "none");
    server.add_entries("s", 11..=20);
    server.run("XTRIM s MINID 11");
    let counts = server.is_at_least(7, 0);
    assert_eq!(
        told(job()).await,
        if counts { "11..20 (10)" } else { "11..20 (10), possible 10..11" }
    );
    server.add_entries("s", 21..=30);
    server.run("XTRIM s MINID 25");
    assert_eq!(
        told(job()).await,
        format!("25..30 (6), {} 20..25", if counts { "certain" } else { "possible" })
    );
    assert_eq!(told(job()).await, "none");
}

#[tokio::test]
async fn a_read_error_is_never_the_end_of_the_stream() {
    for retry in [verdis::Retry::new(), NO_RETRY] {
        let server = Server::start();
        server.add_entries("s", 1..=100);
        server.run("XGROUP CREATE s readers 0");
        let (reader, groups) = (as_user(&server, "+@read +@connection"), || {
            server.query::<verdis::redis::Value>("XINFO GROUPS s")
        });
        let before = groups();
        let direct = Client::connect(server.url()).await.unwrap();
        let drill = verdis::drill::Drill::start(&direct).await.unwrap();
        let client = reader(Client::builder(drill.url())).retry(retry).connect().await.unwrap();
        drill.inject(Fault::lose_reply("XRANGE").after(3));
        let expected = if retry == NO_RETRY { "1..30 (30), closed" } else { "1..100 (100)" };
        assert_eq!(
            (told(client.replay("s", ..).page_entries(10)).await.as_str(), drill.fired()),
            (expected, 1)
        );
        assert_eq!(groups(), before);
    }
}

#[tokio::test]
async fn a_page_that_turns_out_huge_is_asked_for_in_parts() {
    let rig = Rig::with(|builder| builder.max_reply_bytes(3 << 20)).await;
    rig.server.add_entries("s", 1..=500);
    for n in 501..=540 {
        rig.server
            .try_query::<()>(cmd(&format!("XADD s {n}-0 blob")).arg(vec![0xff_u8; 200 << 10]))
            .unwrap();
    }
    rig.server.add_entries("s", 541..=600);
    assert_eq!(told(rig.client.replay("s", ..)).await, "1..600 (600)");
}

#[tokio::test]
async fn event_time_decides_and_lateness_widens() {
    let (server, client) = stream_of(0).await;
    let base = 1_798_070_400_000_u64;
    let rows = [
        (-9000, "-9000"),
        (-500, "100"),
        (0, "-1"),
        (500, "0"),
        (600, "soon"),
        (3000, "999"),
        (3001, "1000"),
        (9000, "500"),
    ];
    for (offset, time) in rows {
        let time =
            time.parse().map_or(time.to_owned(), |time| base.strict_add_signed(time).to_string());
        server.run(&format!("XADD s {}-0 at {time}", base.strict_add_signed(offset)));
    }
    let at = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    let replay = client.replay("s", at(base)..at(base + 1000)).event_time(
        "at",
        Duration::from_secs(5),
        Zone::utc(),
    );
    let (ids, summary) = ids(replay).await;
    let summary = summary.unwrap();
    assert_eq!(ids, [base - 500, base + 500, base + 3000].map(id));
    assert_eq!((summary.filtered(), summary.unreadable()), (3, 1));
    assert_eq!(summary.first_unreadable(), Some(id(base + 600)));
    assert_eq!(summary.greatest_lateness(), Some(Duration::from_millis(2001)));
}

#[tokio::test]
async fn a_replay_follows_its_stream_to_another_node() {
    let cluster = Cluster::start();
    let (slot, owner) = (cluster.slot("s"), cluster.first_owner("s"));
    cluster.nodes[owner].add_entries("s", 1..=100);
    let (client, other) = (Client::connect(cluster.url()).await.unwrap(), (owner + 1) % 3);
    let mut delivered = 0;
    let summary = client.replay("s", ..).page_entries(10).for_each(|_| {
        delivered += 1;
        match delivered {
            15 => cluster.begin_migration(slot, owner, other),
            35 => cluster.move_keys(&["s"], owner, other),
            65 => cluster.finish_migration(slot, owner, other),
            _ => {}
        }
        Ok(())
    });
    assert_eq!(
        (summary.await.unwrap().delivered(), cluster.nodes[other].query("XLEN s")),
        (100, 100)
    );
}

#[tokio::test]
async fn a_checkpoint_of_format_one_resumes_and_a_newer_one_is_refused() {
    let (_server, client) = stream_of(10).await;
    let stored = include_str!("../fixtures/checkpoint-v1.json");
    let job = |text: String| {
        let store = Memory(Arc::new(Mutex::new((Some(text), Vec::new()))));
        client
            .replay("s", id(2)..id(9))
            .field_equals("event", "2")
            .key_field("n")
            .job("j")
            .store(store)
    };
    assert_eq!(told(job(stored.to_owned())).await, "5..5 (1)");
    let error = job(stored.replace(r#""v":1"#, r#""v":3"#)).for_each(|_| Ok(())).await.unwrap_err();
    assert!(error.error().cause() == Cause::Unsupported && error.to_string().contains("version 3"));
}
