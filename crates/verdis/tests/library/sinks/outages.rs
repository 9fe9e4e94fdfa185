//! A dead letter takes only an entry's own fault.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use testkit::{Server, cmd, free_port};
use verdis::replay::sink::{self, Sqlite, rusqlite};
use verdis::replay::{Entry, Replay, SinkError};
use verdis::{Cause, Client, Retry};

use super::number;
use crate::replays::{Memory, stream_of};

#[derive(Clone, Default)]
struct DeadLetter(Arc<Mutex<Vec<u64>>>);

impl DeadLetter {
    fn of(&self, replay: Replay) -> Replay {
        let kept = self.0.clone();
        replay.dead_letter(move |entry, _| Ok(kept.lock().unwrap().push(number(entry))))
    }

    fn numbers(&self) -> Vec<u64> {
        self.0.lock().unwrap().clone()
    }
}

/// An application's own error type, with or without a source.
#[derive(Debug)]
struct AppError(Option<io::Error>);

impl std::fmt::Display for AppError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the application failed")
    }
}

impl std::error::Error for AppError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.as_ref()?)
    }
}

#[tokio::test]
async fn a_question_mark_on_a_connection_error_stops_and_on_a_parse_error_does_not() {
    let (server, client) = stream_of(5).await;
    let closed = format!("127.0.0.1:{}", free_port());
    let refused = || std::net::TcpStream::connect(&closed).unwrap_err();
    let url = format!("redis://{closed}");
    let wrong_type = server.try_query::<()>(&cmd("INCR s")).unwrap_err();
    let errors: [(SinkError, bool); 6] = [
        (refused().into(), true),
        (AppError(Some(refused())).into(), true),
        (Client::connect(url.as_str()).await.unwrap_err().into(), true),
        (verdis::redis::Client::open(url).unwrap().get_connection().err().unwrap().into(), true),
        ("x".parse::<u8>().unwrap_err().into(), false),
        (wrong_type.into(), false),
    ];
    for (error, stops) in errors {
        let dead = DeadLetter::default();
        let handle = |entry: &Entry| if number(entry) < 3 { Ok(()) } else { Err(error.clone()) };
        let result = dead.of(client.replay("s", ..)).for_each(handle).await;
        let end = result
            .err()
            .map(|end| (end.error().cause(), end.summary().unwrap().position().millis()));
        let expected = if stops { (Some((Cause::Sink, 2)), vec![]) } else { (None, vec![3, 4, 5]) };
        assert_eq!((end, dead.numbers()), expected, "{error}");
    }
}

#[tokio::test]
async fn unclear_failures_are_dead_letters_when_scattered_and_an_outage_when_in_a_row() {
    let (_server, client) = stream_of(300).await;
    for concurrency in [1, 4] {
        let (store, dead) = (Memory::default(), DeadLetter::default());
        let job = |is_down: bool| {
            let replay = client.replay("s", ..).job("j").store(store.clone()).page_entries(7);
            dead.of(replay).concurrency(concurrency).run(sink::each(move |entry| async move {
                let n = number(&entry);
                if matches!(n, 3 | 7 | 8 | 300) || (is_down && n > 20) {
                    Err(AppError(None))?
                } else {
                    Ok(())
                }
            }))
        };
        let end = job(true).await.unwrap_err();
        let summary = end.summary().unwrap();
        assert!(end.to_string().contains("in a row from 21-0"), "{end}");
        assert_eq!((summary.position().millis(), summary.failed()), (20, 3));
        assert_eq!(dead.numbers(), [3, 7, 8]);
        assert_eq!(job(false).await.unwrap().delivered(), 279);
        assert_eq!(dead.numbers(), [3, 7, 8, 300]);
    }
}

#[tokio::test]
async fn a_crash_does_not_pass_entries_that_were_held_back() {
    let (_server, client) = stream_of(10).await;
    let (store, dead) = (Memory::default(), DeadLetter::default());
    let job = || dead.of(client.replay("s", ..).job("j").store(store.clone()));
    let crash = tokio::sync::Notify::new();
    let handle = async |entry: Entry| match number(&entry) {
        ..3 => Ok(()),
        3..6 => {
            // Long enough for the checkpoint to be saved in between.
            tokio::time::sleep(Duration::from_millis(110)).await;
            Err(AppError(None).into())
        }
        _ => {
            crash.notify_one();
            std::future::pending().await
        }
    };
    tokio::select! {
        ended = job().run(sink::each(&handle)) => panic!("{ended:?}"),
        () = crash.notified() => {},
    }
    assert_eq!(
        (job().for_each(|_| Ok(())).await.unwrap().delivered(), dead.numbers()),
        (8, vec![])
    );
}

fn database(schema: &str) -> (tempfile::TempDir, rusqlite::Connection) {
    let folder = tempfile::tempdir().unwrap();
    let database = rusqlite::Connection::open(folder.path().join("db")).unwrap();
    database.execute_batch(schema).unwrap();
    (folder, database)
}

fn rows(database: &rusqlite::Connection) -> Vec<u64> {
    let mut query = database.prepare("SELECT n FROM t ORDER BY rowid").unwrap();
    query.query_map([], |row| row.get::<_, u32>(0)).unwrap().map(|n| n.unwrap().into()).collect()
}

#[tokio::test]
async fn a_renamed_table_stops_the_replay_and_a_bad_value_does_not() {
    let (_server, client) = stream_of(6).await;
    let (folder, database) = database("CREATE TABLE t (n INTEGER)");
    let insert = "INSERT INTO t VALUES (json(iif(:_ms = 2, '{', :n)))";
    let mut sink = Sqlite::statement(folder.path().join("db"), insert).unwrap();
    let dead = DeadLetter::default();
    let job = || dead.of(client.replay("s", ..).job("j"));
    job().limit(3).run(&mut sink).await.unwrap();
    database.execute_batch("ALTER TABLE t RENAME TO away").unwrap();
    assert!(job().run(&mut sink).await.unwrap_err().to_string().contains("no such table"));
    database.execute_batch("ALTER TABLE away RENAME TO t").unwrap();
    job().run(&mut sink).await.unwrap();
    assert_eq!((rows(&database), dead.numbers()), (vec![1, 3, 4, 5, 6], vec![2]));
}

#[tokio::test]
async fn sqlite_compares_the_time_as_a_number_and_a_field_after_a_cast() {
    let (_server, client) = stream_of(20).await;
    let (folder, database) = database("CREATE TABLE t (n INTEGER)");
    let insert = "INSERT INTO t SELECT :n WHERE :_ms > 8 AND CAST(:n AS NUMERIC) < 12";
    let sink = Sqlite::statement(folder.path().join("db"), insert).unwrap();
    client.replay("s", ..).run(sink).await.unwrap();
    assert_eq!(rows(&database), [9, 10, 11]);
}

#[tokio::test]
async fn the_row_that_breaks_a_deferred_foreign_key_is_named() {
    let (_server, client) = stream_of(100).await;
    let (folder, database) = database(
        "CREATE TABLE known (n INTEGER PRIMARY KEY);
         CREATE TABLE t (n INTEGER REFERENCES known DEFERRABLE INITIALLY DEFERRED)",
    );
    let good: Vec<u64> = (1..=100).filter(|n| ![37, 38, 100].contains(n)).collect();
    good.iter()
        .for_each(|n| database.execute_batch(&format!("INSERT INTO known VALUES ({n})")).unwrap());
    let mut sink =
        Sqlite::statement(folder.path().join("db"), "INSERT INTO t VALUES (:n)").unwrap();
    let (job, dead) = (|| client.replay("s", ..).job("j").key_field("n"), DeadLetter::default());
    let end = job().run(&mut sink).await.unwrap_err();
    assert!(end.to_string().contains("entry 37-0 failed: FOREIGN KEY"), "{end}");
    assert_eq!(dead.of(job()).run(&mut sink).await.unwrap().delivered(), 61);
    assert_eq!((rows(&database), dead.numbers()), (good, vec![37, 38, 100]));
}

#[tokio::test]
async fn a_redis_target_that_refuses_writes_stops_the_replay_with_nothing_in_doubt() {
    let (_source, client) = stream_of(6).await;
    let nobody = format!("REPLICAOF 127.0.0.1 {}", free_port());
    for (code, refuse, allow) in [
        ("OOM", "CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        ("READONLY", nobody.as_str(), "REPLICAOF NO ONE"),
        ("NOPERM", "ACL SETUSER default -rpush", "ACL SETUSER default +rpush"),
        ("NOREPLICAS", "CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    ] {
        let (target, dead) = (Arc::new(Server::start()), DeadLetter::default());
        let to =
            Client::builder(target.url()).retry(Retry::new().attempts(3)).connect().await.unwrap();
        let (server, mut refuse) = (target.clone(), Some(refuse.to_owned()));
        let mut sink = to.commands_sink("list", move |entry, batch| {
            refuse.take_if(|_| number(entry) == 3).inspect(|line| server.run(line));
            Ok(_ = batch.push(cmd(&format!("RPUSH list {}", number(entry)))))
        });
        let job = || dead.of(client.replay("s", ..).job("j").page_entries(2));
        let end = job().run(&mut sink).await.unwrap_err();
        assert!(
            end.to_string().contains(code) && end.error().verdict().is_none(),
            "{code}: {end:?}"
        );
        target.run(allow);
        assert_eq!(job().run(&mut sink).await.unwrap().delivered(), 4, "{code}");
        assert_eq!(
            (target.query("LRANGE list 0 -1"), dead.numbers()),
            (vec![1, 2, 3, 4, 5, 6], vec![])
        );
    }
}
