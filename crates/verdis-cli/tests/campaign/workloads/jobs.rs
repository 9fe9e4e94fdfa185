//! `verdis run --job`, exactly once and at most once, as an operator would drive it to its end.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use serde_json::{Value, json};
use verdis_jobs::input;
use verdis_jobs::state::{JobKind, State};

use super::program::{End, Harm, Program};
use crate::caller::Caller;
use crate::history::{Claim, Effect, Source, Word};
use crate::progress::Moment;
use crate::servers::Topology;

pub(crate) struct Job {
    program: Program,
    is_once: bool,
    /// The effect of each line, by its number, unless that is MULTI or EXEC.
    lines: Vec<(u64, Effect)>,
    last_run_began: Moment,
    is_harmed: bool,
    /// The operator has let it leave unknown lines as they are.
    has_skipped: bool,
    is_finished: bool,
}

impl Caller {
    pub(crate) async fn job(&mut self, is_once: bool) {
        let mut job = self.write_job(is_once);
        self.finish(&mut job).await;
        // As when a container is started again, after its job is done.
        if job.is_finished && self.one_in(4) {
            self.may_harm(&mut job);
            self.finish(&mut job).await;
        }
        self.finished_jobs.push(job);
    }

    /// A failover can take the lines of a finished job. Running it again must bring that to light.
    pub(crate) async fn close_jobs(&mut self) {
        for mut job in std::mem::take(&mut self.finished_jobs) {
            let is_exposed = self.progress().has_failed_over_since(job.last_run_began);
            if job.is_once && job.is_finished && is_exposed {
                self.finish(&mut job).await;
            }
            self.judge(&job);
        }
    }

    fn write_job(&mut self, is_once: bool) -> Job {
        let (database, mut text, mut lines) = (self.database(), Vec::new(), Vec::new());
        // Long stretches on one slot let a failover take lines that no later line would miss.
        for _ in 0..self.random.usize(2..40) {
            let (place, is_block) = (self.place(database), self.one_in(5));
            let count = self.random.i64(2..if is_block { 8 } else { 150 });
            let effects = self.progress().take(count);
            text.extend(is_block.then(|| "MULTI".to_owned()));
            for effect in effects.clone() {
                text.push(format!("RPUSH {} {effect}", place.list(effect)));
                lines.push((text.len() as u64, effect));
            }
            text.extend(is_block.then(|| "EXEC".to_owned()));
            self.history.groups.extend(is_block.then(|| effects.collect()));
        }
        let name = format!("job-{}", lines[0].1);
        let mut arguments = format!("run commands.txt --job {name} -n {database}");
        arguments += " --report report.jsonl --show-values";
        let replicas = self.shared.addresses.replicas;
        if replicas > 0 && self.one_in(6) {
            arguments += &format!(" --wait-replicas {replicas} --wait-timeout 50ms");
        }
        let program = Program::new(arguments, self.random.u32(..4));
        fs::write(program.path("commands.txt"), text.join("\n")).unwrap();
        if !is_once {
            self.begin_at_most_once(&program, &name, database);
        }
        let began = self.progress().now();
        Job {
            program,
            is_once,
            lines,
            last_run_began: began,
            is_harmed: false,
            has_skipped: false,
            is_finished: false,
        }
    }

    /// The servers allow scripts, so only a job that an earlier release began without them does without.
    fn begin_at_most_once(&self, program: &Program, name: &str, database: i64) {
        let master = if self.topology() == Topology::Sentinel { "main@" } else { "" };
        let flags = self.shared.addresses.flags().replace("redis://", "");
        let addresses = flags.split(' ').filter(|word| word.contains(':'));
        let addresses = Vec::from_iter(addresses.map(|address| format!("{master}{address}")));
        let file = input::Source::open(&program.path("commands.txt"), None).unwrap();
        let spec = json!({
            "digest": file.digest().unwrap(),
            "format": "text",
            "target": {"addresses": addresses, "database": database},
            "once": null,
        });
        let state = State::open(&program.path("state/state.db")).unwrap();
        state.take(name, JobKind::Run).unwrap().create("commands.txt", &spec).unwrap();
    }

    async fn finish(&mut self, job: &mut Job) {
        let mut doubts = 0;
        job.is_finished = loop {
            let window = [50, 200, 1000, 4096][self.random.usize(..4)];
            let rate = ["", "", "--rate 3000", "--rate 20000"][self.random.usize(..4)];
            // A job under cursors settles most doubt by itself. What is left, a failover has lost
            // and is safe to send again.
            let choice = match (doubts, job.is_once) {
                (0, _) | (1, true) => "",
                (_, true) => "--unknown resend",
                _ => "--unknown skip",
            };
            job.has_skipped |= choice == "--unknown skip";
            job.last_run_began = self.progress().now();
            let flags = format!("--window {window} {rate} {choice}");
            match self.run_program(&mut job.program, &flags).await {
                End::Exit(0 | 7) => break true,
                // A line that a full server refused stays failed, if a later one has used its key.
                End::Exit(1) if !job.is_once => break true,
                End::Exit(3) => doubts += 1,
                End::Exit(4) => {}
                End::Killed => self.may_harm(job),
                // It may refuse damaged state. Only a job under cursors can do without.
                End::Exit(2) if job.is_harmed && job.is_once => {
                    self.harm(&mut job.program, Harm::StateLost);
                    job.is_harmed = false;
                }
                End::Exit(2) if job.is_harmed => break false,
                End::Exit(_) => {
                    self.give_up(&job.program);
                    break false;
                }
                End::GivenUp => break false,
            }
        };
    }

    /// A job that runs at most once would go on under cursors without its state, so that is never lost whole.
    fn may_harm(&mut self, job: &mut Job) {
        let mut harms = vec![Harm::WalLost, Harm::WalCutShort, Harm::WalBitFlipped];
        if job.is_once {
            harms.extend([Harm::StateLost; 2]);
        }
        if self.random.bool() {
            let harm = self.random.choice(harms).unwrap();
            job.is_harmed |= self.harm(&mut job.program, harm) && harm != Harm::StateLost;
        }
    }

    fn judge(&mut self, job: &Job) {
        let report = fs::read_to_string(job.program.path("report.jsonl")).unwrap_or_default();
        let rows = report.lines().filter(|_| job.is_finished).map(|row| {
            let row: Value = serde_json::from_str(row).unwrap();
            (row["line"].as_u64().unwrap(), row)
        });
        let rows: HashMap<_, _> = rows.collect();
        let source = if job.is_once { Source::OnceJob } else { Source::Job };
        let vouches = job.is_once && job.is_finished && !job.has_skipped;
        let must_survive = vouches;
        let note: Arc<str> = job.program.transcript.as_str().into();
        let mut in_order = Vec::new();
        for (line, effect) in &job.lines {
            let row = rows.get(line).unwrap_or(&Value::Null);
            let word = match row["verdict"].as_str() {
                Some("confirmed") => Word::Confirmed,
                Some("failed") => Word::Failed,
                Some("not_run") => Word::NotRun,
                None if vouches => Word::Confirmed,
                _ => Word::Unknown,
            };
            // A line that was skipped can still be on its way.
            in_order.extend((word == Word::Confirmed).then_some(*effect));
            self.history.claims.push(Claim {
                reply: row["reply"].as_i64(),
                must_survive: must_survive || (row["durable"] == true && word == Word::Confirmed),
                is_told_fragile: row["durable"] == false,
                note: Some(note.clone()),
                ..Claim::new(*effect, source, word)
            });
        }
        self.history.orders.push(in_order);
        self.attribute(job.program.teller());
    }
}
