//! The Python package, in a process that makes the calls which it is sent. `caller.py` is that process.

use std::process::Stdio;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::pops;
use crate::caller::Caller;
use crate::history::{Claim, Repeat, Source, Update, Word};
use crate::layout::{self, Place};
use crate::progress::Moment;
use crate::promises::Teller;
use crate::servers::Topology;
use crate::totals::Table;

/// Names a Python that can import `verdis`.
pub(crate) const PYTHON: &str = "VERDIS_TEST_PYTHON";

pub(crate) struct Python {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
    database: i64,
    started: Moment,
    /// The newest fleet in whose time it has made a call.
    generation: usize,
    has_fallen_back: bool,
}

#[derive(Deserialize)]
struct Answer {
    /// The counter's value, if a WATCH got as far as its commit.
    read: Option<i64>,
    /// How often an impatient caller has made its call again.
    retries: u64,
    /// For each write: what the caller was told, its reply, and any error.
    writes: Vec<(Word, Option<i64>, Option<String>)>,
}

impl Python {
    async fn ask<T: DeserializeOwned>(&mut self, call: &serde_json::Value) -> T {
        let stdin = self.process.stdin.as_mut().unwrap();
        stdin.write_all(format!("{call}\n").as_bytes()).await.unwrap();
        let line = self.answers.next_line().await.unwrap().expect("Python answers");
        let (answer, fallbacks): (T, u64) = serde_json::from_str(&line).unwrap();
        self.has_fallen_back = fallbacks > 0;
        answer
    }
}

impl Caller {
    /// A call with a short timeout, which the application itself makes again after an error.
    pub(crate) async fn impatient_python_call(&mut self) {
        let is_async = self.random.bool();
        let mut python = self.take_python(is_async, true);
        // A cluster pipeline can end with some commands answered, and a new call would repeat those.
        let styles = ["command", "script", "block", "pipeline"];
        let styles = &styles[..if self.topology() == Topology::Cluster { 3 } else { 4 }];
        let (style, is_repeat) = (*self.random.choice(styles).unwrap(), self.one_in(3));
        let count = if matches!(style, "block" | "pipeline") { self.random.i64(2..400) } else { 1 };
        let (place, effects) = match is_repeat {
            true => (Repeat::PLACE, self.shared.repeated..self.shared.repeated + 1),
            false => (self.place(python.database), self.progress().take(count)),
        };
        let writes: Vec<_> = effects.clone().map(|effect| (place.list(effect), effect)).collect();
        let answer: Answer =
            python.ask(&json!({"style": style, "writes": writes, "counter": null})).await;
        self.totals.add(Table::Faults, "OwnRetry", answer.retries);
        if style == "block" && !is_repeat {
            self.history.groups.push(effects.clone().collect());
        }
        for (effect, (word, reply, error)) in effects.zip(answer.writes) {
            if is_repeat {
                self.history.repeats.push(Repeat { effect, reply });
                continue;
            }
            let note = format!("Python's {style} after {} retries: {error:?}", answer.retries);
            let claim = Claim::new(effect, Source::Retrying, word);
            self.history.claims.push(Claim { reply, note: Some(note.into()), ..claim });
        }
        self.put_back(python);
    }

    pub(crate) async fn python_pop(&mut self) {
        let is_async = self.random.bool();
        let mut python = self.take_python(is_async, false);
        let request = self.request(python.database);
        let patience = request.patience.map(|patience| patience.as_secs_f64());
        let call = json!({"pop": request.line, "patience": patience});
        let ((), answer) = tokio::join!(self.push_for(&request), python.ask::<pops::Answer>(&call));
        self.record_pop(request, answer, Source::Python, python.started);
        self.put_back(python);
    }

    /// As in the fleet, one that has gone on without a replica is replaced before a failover.
    fn take_python(&mut self, is_async: bool, is_impatient: bool) -> Python {
        let generation = self.fleet.generation;
        let retired = self.python.take_if(|old| old.has_fallen_back && old.generation < generation);
        if let Some(retired) = retired {
            self.retired_pythons.push(retired);
            self.history.orders.push(std::mem::take(&mut self.session.order));
        }
        let python = self.python.take();
        Python { generation, ..python.unwrap_or_else(|| self.start_python(is_async, is_impatient)) }
    }

    /// It gave all verdicts that are new.
    fn put_back(&mut self, python: Python) {
        self.attribute(Teller::Process { has_fallen_back: python.has_fallen_back });
        self.python = Some(python);
    }

    fn start_python(&mut self, is_async: bool, is_impatient: bool) -> Python {
        let database = if is_impatient { Repeat::PLACE.database } else { self.database() };
        let servers = &self.shared.addresses;
        let setup = json!({
            "topology": format!("{:?}", servers.topology),
            "ports": servers.ports,
            "database": database,
            "protocol": self.random.u8(2..=3),
            "waits": servers.waits,
            "is_async": is_async,
            "is_impatient": is_impatient,
        });
        let mut process = Command::new(std::env::var_os(PYTHON).expect(PYTHON))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/campaign/workloads/caller.py"))
            .arg(setup.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        let (started, generation) = (self.progress().now(), self.fleet.generation);
        Python { process, answers, database, started, generation, has_fallen_back: false }
    }

    pub(crate) async fn python_call(&mut self, is_async: bool) {
        let mut python = self.take_python(is_async, false);
        let styles = ["command", "script", "watch", "block", "pipeline", "pipeline", "report"];
        let (style, database) = (*self.random.choice(&styles).unwrap(), python.database);
        let count = match style {
            "command" | "script" | "watch" => 1,
            "block" => self.random.i64(2..40),
            _ => self.random.i64(2..600),
        };
        let (counter, effects) = (self.counter_in(database), self.progress().take(count));
        let is_spread = matches!(style, "pipeline" | "report") && self.random.bool();
        let only_place = match style {
            "watch" => Place { tag: counter, database },
            _ => self.place(database),
        };
        let mut list =
            |effect| if is_spread { self.place(database) } else { only_place }.list(effect);
        let writes: Vec<_> = effects.clone().map(|effect| (list(effect), effect)).collect();
        let call = json!({"style": style, "writes": writes, "counter": layout::counter(counter)});
        let Answer { read, writes, .. } = python.ask(&call).await;

        assert_eq!(writes.len() as i64, count);
        if style == "block" {
            self.history.groups.push(effects.clone().collect());
        }
        self.history.updates.extend(read.map(|read| Update {
            effect: effects.start,
            counter,
            read,
        }));
        let claims = effects.zip(writes).map(|(effect, (word, reply, error))| Claim {
            reply,
            note: error.map(|error| format!("{style}: {error}").into()),
            ..Claim::new(effect, Source::Python, word)
        });
        let mut order = std::mem::take(&mut self.session.order);
        self.record_guarded(claims.collect(), python.started, &mut order);
        self.session.order = order;
        self.put_back(python);
    }
}
