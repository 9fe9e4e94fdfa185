//! Workers that wait for jobs, through a session, the proxy or Python. Jobs are pushed meanwhile,
//! a little slower than they are taken, so that queues are mostly empty and sometimes have a backlog.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use verdis::Batch;
use verdis::redis::{self, RedisError, Value};

use crate::caller::{Caller, reported};
use crate::history::{Claim, Pop, PopEnd, Source, Word};
use crate::layout::{self, GROUP, Place, QUEUE_TAGS, Queue};
use crate::progress::Moment;
use crate::promises::Teller;
use crate::totals::Table;

/// One blocking command.
pub(super) struct Request {
    pub(super) line: String,
    /// When the worker gives up, if it does.
    pub(super) patience: Option<Duration>,
    place: Place,
    queues: Vec<Queue>,
    count: usize,
}

#[derive(serde::Deserialize)]
pub(super) enum Answer {
    /// The strings in the reply.
    Reply(Vec<String>),
    GaveUp,
    NotRun(String),
    Unknown(String),
}

impl From<Result<Value, RedisError>> for Answer {
    fn from(result: Result<Value, RedisError>) -> Self {
        match result.and_then(Value::extract_error) {
            Ok(reply) => Self::Reply(layout::texts_in(&reply)),
            Err(error) if error.code() == Some("UNKNOWN") => Self::Unknown(error.to_string()),
            Err(error) => Self::NotRun(error.to_string()),
        }
    }
}

/// A connection to the proxy, with one request at a time.
struct Socket {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Socket {
    async fn open(address: &str, setup: [String; 2]) -> io::Result<Self> {
        let mut socket = Self { stream: TcpStream::connect(address).await?, received: Vec::new() };
        socket.stream.set_nodelay(true)?;
        for line in setup {
            socket.send(&line).await?;
            socket.reply().await?.extract_error().map_err(io::Error::other)?;
        }
        Ok(socket)
    }

    async fn send(&mut self, line: &str) -> io::Result<()> {
        self.stream.write_all(&testkit::cmd(line).get_packed_command()).await
    }

    /// Dropping its future loses nothing.
    async fn reply(&mut self) -> io::Result<Value> {
        loop {
            if self.stream.read_buf(&mut self.received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if let Ok(reply) = redis::parse_redis_value(&self.received) {
                self.received.clear();
                return Ok(reply);
            }
        }
    }

    /// Also returns whether the connection is still open.
    async fn pop(&mut self, request: &Request) -> (Answer, bool) {
        _ = self.send(&request.line).await;
        match timeout(request.patience.unwrap_or(Duration::MAX), self.reply()).await {
            Ok(Ok(reply)) => (Ok(reply).into(), true),
            Ok(Err(error)) => (Answer::NotRun(error.to_string()), false),
            // A reply can cross the hang-up, which no proxy could prevent. So it still counts.
            Err(_) => {
                _ = self.stream.shutdown().await;
                (self.reply().await.map_or(Answer::GaveUp, |reply| Ok(reply).into()), false)
            }
        }
    }
}

impl Caller {
    pub(crate) async fn session_pop(&mut self) {
        let (request, mut client) =
            (self.request(self.session.database), self.session.client.clone());
        let pop = async {
            let (command, patience) = (testkit::cmd(&request.line), request.patience);
            let result =
                timeout(patience.unwrap_or(Duration::MAX), command.query_async(&mut client));
            result.await.map_or(Answer::GaveUp, Answer::from)
        };
        let ((), answer) = tokio::join!(self.push_for(&request), pop);
        self.record_pop(request, answer, Source::Session, self.session.opened);
    }

    /// A few pops on a new connection.
    pub(crate) async fn proxy_pop(&mut self) {
        let (database, opened) = (self.database(), self.progress().now());
        let proxy = self.fleet.proxy.clone().unwrap();
        let setup = [format!("HELLO {}", self.random.u8(2..=3)), format!("SELECT {database}")];
        let Ok(mut socket) = Socket::open(&proxy.address, setup).await else { return };
        for _ in 0..self.random.u8(1..8) {
            let request = self.request(database);
            let ((), (answer, is_open)) =
                tokio::join!(self.push_for(&request), socket.pop(&request));
            self.record_pop(request, answer, Source::Proxy, opened);
            self.attribute(Teller::Watched(vec![proxy.fallbacks.clone()]));
            if !is_open {
                break;
            }
        }
    }

    pub(super) fn request(&mut self, database: i64) -> Request {
        let place = Place { tag: self.random.usize(..QUEUE_TAGS), database };
        let [high, low, sorted, stream, working] = Queue::ALL.map(|queue| place.queue(queue));
        let (millis, count) = ([50, 100, 300][self.random.usize(..3)], self.random.usize(1..4));
        let seconds = f64::from(millis) / 1000.0;
        let (name, side) = [("BLPOP", "LEFT"), ("BRPOP", "RIGHT")][self.random.usize(..2)];
        let (one, both) = (vec![Queue::High], vec![Queue::High, Queue::Low]);
        let (line, queues, count) = match self.random.u8(..9) {
            0 | 1 => (format!("{name} {high} {seconds}"), one, 1),
            2 | 3 => (format!("BLMOVE {low} {working} {side} LEFT {seconds}"), vec![Queue::Low], 1),
            4 => (format!("BZPOPMIN {sorted} {seconds}"), vec![Queue::Sorted], 1),
            5 => {
                let read = format!("XREADGROUP GROUP {GROUP} worker COUNT {count} BLOCK {millis}");
                (format!("{read} STREAMS {stream} >"), vec![Queue::Stream], count)
            }
            6 if self.shared.addresses.is_redis_7 => {
                (format!("BLMPOP {seconds} 2 {high} {low} {side} COUNT {count}"), both, count)
            }
            _ => (format!("{name} {high} {low} {seconds}"), both, 1),
        };
        // Giving up on a stream excuses missing entries, so on one stream nobody does.
        let gives_up = self.one_in(6) && (queues != [Queue::Stream] || place.tag > 0);
        let patience = gives_up.then(|| Duration::from_millis(self.random.u64(..30)));
        Request { line, patience, place, queues, count }
    }

    /// Each push is in a group with an effect, which so tells whether it ran and was kept.
    pub(super) async fn push_for(&mut self, request: &Request) {
        sleep(Duration::from_millis(self.random.u64(..30))).await;
        let (place, mut batch) = (request.place, Batch::new());
        let count = match self.random.u8(..100) {
            0..35 => return,
            35..98 => 1,
            _ => 8,
        };
        for job in self.progress().take(count) {
            let queue = *self.random.choice(&request.queues).unwrap();
            let (key, text) = (place.queue(queue), layout::job_text(job));
            let push = match queue {
                Queue::Sorted => format!("ZADD {key} {job} {text}"),
                Queue::Stream => format!("XADD {key} * job {text}"),
                _ => format!("RPUSH {key} {text}"),
            };
            let mut group = redis::pipe();
            group.add_command(place.write(job)).add_command(testkit::cmd(&push));
            batch.database(place.database).push_group(group);
            self.history.pushes.push((job, key));
        }
        let report = self.client.run(batch).await;
        self.history.claims.extend(report.iter().step_by(2).map(|op| reported(Source::Plain, op)));
        self.attribute(Teller::Watched(vec![self.clients().plain_fallbacks.clone()]));
    }

    /// The worker's session cannot be older than `opened`.
    pub(super) fn record_pop(
        &mut self,
        request: Request,
        answer: Answer,
        source: Source,
        opened: Moment,
    ) {
        let queues: Vec<_> = request.queues.iter().map(|&one| request.place.queue(one)).collect();
        let (mut note, ended) = (request.line.clone(), self.progress().effects());
        let end = match answer {
            Answer::Reply(texts) => {
                let jobs: Vec<_> = texts.iter().filter_map(|text| layout::job_in(text)).collect();
                let queue = texts.iter().find(|text| Queue::of(text).is_some());
                let queue = queue.unwrap_or(&queues[0]).clone();
                if jobs.is_empty() { PopEnd::Nothing } else { PopEnd::Took { queue, jobs } }
            }
            Answer::GaveUp => {
                self.totals.add(Table::Faults, "WorkerGaveUp", 1);
                // An entry cannot go back. It stays pending, for the group to claim.
                if request.queues == [Queue::Stream] { PopEnd::Unknown } else { PopEnd::GaveUp }
            }
            Answer::NotRun(error) => {
                note = format!("{note}: {error}");
                PopEnd::NotRun
            }
            Answer::Unknown(error) => {
                note = format!("{note}: {error}");
                let claim = Claim::new(0, source, Word::Unknown);
                self.note_doubt(&Claim { note: Some(note.as_str().into()), ..claim }, opened);
                PopEnd::Unknown
            }
        };
        let (count, moves) = (request.count, request.line.starts_with("BLMOVE"));
        self.history.pops.push(Pop {
            source,
            queues,
            count,
            moves,
            end,
            must_survive: false,
            ended,
            note,
        });
    }
}
