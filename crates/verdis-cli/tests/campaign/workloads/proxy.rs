//! Plain redis-rs, which never sends anything again, behind `verdis proxy`.

use std::fs::File;
use std::io::Read;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use tempfile::NamedTempFile;
use verdis::redis::aio::MultiplexedConnection;
use verdis::redis::{self, AsyncConnectionConfig, Pipeline, RedisResult, Value, cmd};

use super::sessions::{WRITE, call_function};
use crate::caller::Caller;
use crate::fleet::{FALLBACK_WARNING, Fallbacks};
use crate::history::{Claim, Effect, Source, Update, Word};
use crate::layout::{self, Place};
use crate::progress::Moment;
use crate::servers::{Addresses, Topology};

/// A proxy of an epoch, which all callers share.
pub(crate) struct Proxy {
    process: Child,
    pub(super) address: String,
    pub(crate) flags: &'static str,
    pub(crate) fallbacks: Arc<Fallbacks>,
}

impl Proxy {
    pub(crate) fn start(servers: &Addresses, flags: &'static str) -> Self {
        let line = format!("proxy --listen 0 {flags} {} {}", servers.wait_flag(), servers.flags());
        // Unlike a pipe's reader, a file cannot be behind.
        let file = NamedTempFile::new().unwrap();
        let mut log = Log { file: file.reopen().unwrap(), unfinished: Vec::new() };
        let process = Command::new(env!("CARGO_BIN_EXE_verdis"))
            .args(line.split_whitespace())
            .env_clear()
            .stderr(file.into_file())
            .spawn()
            .unwrap();
        let mut address = None;
        testkit::wait_until("the proxy listens", || {
            let lines = log.new_lines();
            address =
                lines.lines().find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()));
            address.is_some()
        });
        let state = Mutex::new((log, false));
        let fallbacks = Fallbacks::new(move || {
            let (log, has_warned) = &mut *state.lock().unwrap();
            *has_warned |= log.new_lines().contains(FALLBACK_WARNING);
            *has_warned
        });
        Self { process, address: address.unwrap(), flags, fallbacks }
    }
}

struct Log {
    file: File,
    unfinished: Vec<u8>,
}

impl Log {
    fn new_lines(&mut self) -> String {
        self.file.read_to_end(&mut self.unfinished).unwrap();
        let end = memchr::memrchr(b'\n', &self.unfinished).map_or(0, |last| last + 1);
        String::from_utf8_lossy(self.unfinished.drain(..end).as_slice()).into_owned()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

async fn connect(url: String) -> RedisResult<MultiplexedConnection> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await
}

/// What a write's own reply says, or that of its EXEC if that failed.
fn claim(effect: Effect, reply: &Value) -> Claim {
    let told = |word| Claim::new(effect, Source::Proxy, word);
    match reply {
        Value::Int(reply) => Claim { reply: Some(*reply), ..told(Word::Confirmed) },
        Value::ServerError(error) => {
            let word = match (error.code(), error.details().unwrap_or_default()) {
                ("UNKNOWN", details) if details.starts_with("it ran once") => Word::RanWithoutReply,
                ("UNKNOWN", _) => Word::Unknown,
                _ => Word::NotRun,
            };
            Claim { note: Some(error.to_string().into()), ..told(word) }
        }
        Value::Nil => told(Word::NotRun),
        other => panic!("effect {effect} got {other:?}"),
    }
}

impl Caller {
    /// A few calls on a new connection.
    pub(crate) async fn through_proxy(&mut self) {
        let (database, opened) = (self.database(), self.progress().now());
        let address = &self.fleet.proxy.as_ref().unwrap().address;
        let url = format!("redis://{address}/{database}?protocol={}", self.random.u8(2..=3));
        let Ok(mut connection) = connect(url).await else { return };
        let mut order = Vec::new();
        for _ in 0..self.random.u8(1..8) {
            let Some(claims) = self.proxy_call(&mut connection, database).await else { break };
            let is_abandoned = claims.iter().any(|claim| claim.word == Word::Dropped);
            self.record_guarded(claims, opened, &mut order);
            if is_abandoned {
                break;
            }
        }
        self.history.orders.push(order);
    }

    /// Gives `None` if the connection closed before any write.
    async fn proxy_call(
        &mut self,
        connection: &mut MultiplexedConnection,
        database: i64,
    ) -> Option<Vec<Claim>> {
        let (watches, mut pipeline) = (self.one_in(6), Pipeline::new());
        let is_block = watches || self.one_in(4);
        let most = if watches { 1 } else { [1, 8, 64, 600][self.random.usize(..4)] };
        let counter = self.counter_in(database);
        let mut read = 0;
        if watches {
            cmd("WATCH").arg(layout::counter(counter)).exec_async(connection).await.ok()?;
            let mut get = cmd("GET");
            let value = get.arg(layout::counter(counter)).query_async::<Option<i64>>(connection);
            read = value.await.ok()?.unwrap_or(0);
        }
        let count = self.random.i64(1..=most);
        let effects = self.progress().take(count);
        if is_block {
            pipeline.cmd("MULTI");
            self.history.groups.push(effects.clone().collect());
        }
        let has_one_slot = watches || (is_block && self.topology() == Topology::Cluster);
        for effect in effects.clone() {
            let place =
                if has_one_slot { Place { tag: counter, database } } else { self.place(database) };
            match self.random.u8(..200) {
                0..4 => pipeline.cmd("EVAL").arg(WRITE).arg(1).arg(place.list(effect)).arg(effect),
                // Under the caller's own WATCH it would be unguarded.
                4 if !watches && self.shared.addresses.is_redis_7 => {
                    self.with_function.extend(if is_block {
                        effects.clone()
                    } else {
                        effect..effect + 1
                    });
                    pipeline.add_command(call_function(place, effect))
                }
                _ => pipeline.add_command(place.write(effect)),
            };
        }
        if watches {
            pipeline.set(layout::counter(counter), read + 1);
            self.history.updates.push(Update { effect: effects.start, counter, read });
        }
        if is_block {
            pipeline.cmd("EXEC");
        }
        let replies = connection.send_packed_commands(&pipeline, 0, pipeline.len());
        let replies = self.may_drop(replies).await;
        let claim_of = |(index, effect)| match &replies {
            None => Claim::new(effect, Source::Proxy, Word::Dropped),
            // The proxy closes a connection only if nothing of the pipeline can have run.
            Some(Err(error)) => Claim {
                note: Some(error.to_string().into()),
                ..Claim::new(effect, Source::Proxy, Word::NotRun)
            },
            Some(Ok(replies)) => match replies.last().filter(|_| is_block) {
                Some(Value::Array(replies)) => claim(effect, &replies[index]),
                Some(exec) => claim(effect, exec),
                None => claim(effect, &replies[index]),
            },
        };
        Some(effects.enumerate().map(claim_of).collect())
    }

    /// Takes the claims of a session that is out of sight, and cannot be older than `opened`.
    pub(super) fn record_guarded(
        &mut self,
        claims: Vec<Claim>,
        opened: Moment,
        order: &mut Vec<Effect>,
    ) {
        for claim in claims {
            match claim.word {
                Word::Unknown => self.note_doubt(&claim, opened),
                _ => order.push(claim.effect),
            }
            self.history.claims.push(claim);
        }
    }
}
