//! `verdis replay --job` to its exactly-once sinks, killed and resumed until it is done.

use std::ops::RangeInclusive;

use super::program::{End, Program};
use crate::caller::Caller;
use crate::history::{Claim, Reading, Source, Word};
use crate::layout::STREAM;

impl Caller {
    pub(crate) async fn replay_to_stream(&mut self) {
        let (window, place) = (self.window(), self.place(0));
        let effects = self.progress().take(window.clone().count() as i64);
        let sink = format!("--to-stream {}", place.copy(effects.start - *window.start() as i64));
        let mut program = self.replay_program(&window, &sink);
        let is_finished = self.finish_replay(&mut program, true).await;
        let word = if is_finished { Word::Confirmed } else { Word::Unknown };
        let note = Some(program.transcript.as_str().into());
        self.history.claims.extend(effects.clone().map(|effect| Claim {
            note: Option::clone(&note),
            ..Claim::new(effect, Source::RedisSink, word)
        }));
        self.history.orders.push(effects.clone().collect());
        self.history.chains.push(effects.collect());
        self.attribute(program.teller());
    }

    pub(crate) async fn replay_to_sql(&mut self) {
        let (window, sink) = (self.window(), "--db sink.db --sql 'INSERT INTO seen VALUES (:n)'");
        let mut program = self.replay_program(&window, sink);
        let database = rusqlite::Connection::open(program.path("sink.db")).unwrap();
        database.execute("CREATE TABLE seen (n INTEGER)", []).unwrap();
        let is_finished = self.finish_replay(&mut program, false).await;
        let mut rows = database.prepare("SELECT n FROM seen ORDER BY rowid").unwrap();
        let seen = rows.query_map([], |row| row.get::<_, u32>(0)).unwrap();
        self.history.readings.push(Reading {
            first: *window.start(),
            last: *window.end(),
            seen: seen.map(|number| number.unwrap().into()).collect(),
            delivered: None,
            is_finished,
        });
    }

    fn replay_program(&mut self, window: &RangeInclusive<u64>, sink: &str) -> Program {
        let (first, last, name) = (window.start(), window.end(), self.random.u64(..));
        let arguments =
            format!("replay {STREAM} --since {first}-0 --through {last}-0 --job job-{name} {sink}");
        Program::new(arguments, self.random.u32(..4))
    }

    async fn finish_replay(&mut self, program: &mut Program, is_to_redis: bool) -> bool {
        let began = self.progress().now();
        loop {
            let flags = format!("--count {}", self.random.usize(4..40));
            match self.run_program(program, &flags).await {
                End::Exit(0) => return true,
                End::Killed | End::Exit(3 | 4) => {}
                // A sink that is out of memory stops the job, and it can be resumed.
                End::Exit(1) if is_to_redis => {}
                // A target that has lost its checkpoint is refused.
                End::Exit(2) if is_to_redis && self.progress().has_failed_over_since(began) => {
                    return false;
                }
                End::Exit(_) => {
                    self.give_up(program);
                    return false;
                }
                End::GivenUp => return false,
            }
        }
    }
}
