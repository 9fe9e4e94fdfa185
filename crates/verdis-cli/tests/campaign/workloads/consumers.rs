//! Several `verdis consume` in one group. One is killed, one stalls until long after a drain has
//! finished its entries, and the drain is killed too. Half of the groups that write to SQL keep an order.

use std::time::Duration;

use tokio::process::{Child, Command};
use tokio::time::sleep;
use verdis::Verdict;

use super::program::{End, Program};
use crate::caller::Caller;
use crate::history::{Claim, Reading, Source, Word};
use crate::layout::{ENTRIES, STREAM};
use crate::totals::Table;

async fn signal(child: &Child, name: &str) {
    // It may have ended on a fault.
    let Some(id) = child.id() else { return };
    let kill =
        Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &id.to_string()]).status();
    assert!(kill.await.unwrap().success());
}

impl Caller {
    /// On a Cluster, the target is mostly in another slot than the stream.
    pub(crate) async fn consume_to_stream(&mut self) {
        let effects = self.progress().take(ENTRIES as i64);
        let sink = format!("--to-stream {}", self.place(0).copy(effects.start - 1));
        let (mut program, group) = self.consumer_program(&sink);
        let is_drained = self.consume(&mut program, &group, true).await;
        let word = if is_drained { Word::Confirmed } else { Word::Unknown };
        let note = Some(program.transcript.as_str().into());
        self.history.claims.extend(effects.map(|effect| Claim {
            note: Option::clone(&note),
            ..Claim::new(effect, Source::RedisSink, word)
        }));
        self.attribute(program.teller());
    }

    pub(crate) async fn consume_to_sql(&mut self) {
        // Entries that lack the field count as equal, so this asks for the order of the whole stream.
        let (flags, order) = if self.random.bool() {
            ("--order-by none --optional none", "rowid")
        } else {
            ("", "n")
        };
        let sink = format!("{flags} --db sink.db --sql 'INSERT INTO seen VALUES (:n)'");
        let (mut program, group) = self.consumer_program(&sink);
        let database = rusqlite::Connection::open(program.path("sink.db")).unwrap();
        database.execute("CREATE TABLE seen (n INTEGER)", []).unwrap();
        if self.consume(&mut program, &group, false).await {
            let mut rows =
                database.prepare(&format!("SELECT n FROM seen ORDER BY {order}")).unwrap();
            let seen = rows.query_map([], |row| row.get::<_, u32>(0)).unwrap();
            let seen = seen.map(|number| number.unwrap().into()).collect();
            self.history.readings.push(Reading {
                first: 1,
                last: ENTRIES,
                seen,
                delivered: None,
                is_finished: true,
            });
        }
    }

    fn consumer_program(&mut self, sink: &str) -> (Program, String) {
        let group = format!("group-{}", self.random.u64(..));
        let arguments = format!("consume {STREAM} --group {group} --claim-after 100ms {sink}");
        (Program::without_state(arguments, self.random.u32(..3)), group)
    }

    /// Returns whether a drain has ended with exit 0. A consumer that stalls in SQLite can hold its
    /// lock, so there it wakes before the drain.
    async fn consume(&mut self, program: &mut Program, group: &str, stalls_for_long: bool) -> bool {
        let began = self.progress().now();
        self.create_group(group).await;
        let [mut killed, mut stalled] = ["killed", "stalled"].map(|name| {
            let flags = format!("--count {} --rate 1000", self.random.usize(4..40));
            self.start_program(program, &flags, name)
        });
        sleep(Duration::from_millis(self.random.u64(50..400))).await;
        signal(&stalled, "STOP").await;
        sleep(Duration::from_millis(self.random.u64(..300))).await;
        _ = killed.kill().await;
        self.totals.add(Table::Faults, "ConsumerKilled", 1);
        self.totals.add(Table::Faults, "ConsumerStalled", 1);
        if !stalls_for_long {
            signal(&stalled, "CONT").await;
        }
        let is_drained = loop {
            let has_group = self.create_group(group).await;
            let flags =
                format!("--drain --give-up-after 2s --count {}", self.random.usize(20..200));
            match self.run_program(program, &flags).await {
                End::Exit(0) => break true,
                End::Killed | End::Exit(4) => {}
                End::Exit(2) if !has_group => {}
                // A failover can take the group, or pages of the target.
                End::Exit(2 | 5) if self.progress().has_failed_over_since(began) => {}
                // Each later run would report the same loss.
                End::Exit(3) if self.progress().has_failed_over_since(began) => break false,
                End::Exit(_) => {
                    self.give_up(program);
                    break false;
                }
                End::GivenUp => break false,
            }
        };
        signal(&stalled, "CONT").await;
        sleep(Duration::from_millis(200)).await;
        _ = stalled.kill().await;
        for log in ["killed", "stalled"] {
            program.read_log(log);
        }
        is_drained
    }

    async fn create_group(&mut self, group: &str) -> bool {
        let report =
            self.client.run(testkit::cmd(&format!("XGROUP CREATE {STREAM} {group} 0"))).await;
        report.iter().all(|op| {
            op.verdict() == Verdict::Confirmed
                || op.failure().is_some_and(|failure| failure.code() == "BUSYGROUP")
        })
    }
}
