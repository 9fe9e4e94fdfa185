//! Callers of the proxy that have a short timeout, and send their commands again after it.

use std::io;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use verdis::redis::{Pipeline, cmd};

use super::sessions::WRITE;
use crate::caller::Caller;
use crate::history::{Claim, Repeat, Source, Word};
use crate::totals::Table;

/// Well within the time for which a pipeline is remembered.
const KEEPS_TRYING: Duration = Duration::from_secs(15);

/// A connection whose replies are all one line long, but for the header of EXEC's.
struct Lines {
    socket: BufReader<TcpStream>,
    line: Vec<u8>,
}

impl Lines {
    async fn open(address: &str) -> io::Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(Self { socket: BufReader::new(socket), line: Vec::new() })
    }

    /// Dropping its future loses nothing.
    async fn next(&mut self) -> io::Result<String> {
        if self.socket.read_until(b'\n', &mut self.line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(String::from_utf8_lossy(&std::mem::take(&mut self.line)).trim_end().to_owned())
    }
}

/// Returns once the proxy has had a turn. It answers a lone MULTI by itself.
async fn proxy_has_run(address: &str) -> io::Result<()> {
    let mut probe = Lines::open(address).await?;
    probe.socket.write_all(b"MULTI\r\n").await?;
    probe.next().await.map(drop)
}

/// One attempt: the last line for each write, or `None` after a timeout.
async fn attempt(
    address: &str,
    request: &[u8],
    (writes, is_block): (usize, bool),
    patience: Duration,
) -> io::Result<Option<Vec<String>>> {
    let mut lines = Lines::open(address).await?;
    lines.socket.write_all(request).await?;
    // SELECT has a reply too, and in a block so have MULTI, EXEC and the queueing of each write.
    let before = if is_block { writes + 3 } else { 1 };
    let mut replies: Vec<String> = Vec::new();
    while replies.len() < before + writes {
        // The timeout counts only while the proxy runs, since the hop to it is not under test.
        let timed_out = async {
            proxy_has_run(address).await?;
            sleep(patience).await;
            proxy_has_run(address).await
        };
        let line = match timeout(patience, lines.next()).await {
            Ok(line) => line?,
            Err(_) => tokio::select! {
                biased;
                line = lines.next() => line?,
                result = timed_out => {
                    result?;
                    // As redis-py does.
                    return lines.socket.shutdown().await.map(|()| None).or(Ok(None));
                }
            },
        };
        let is_failed_block = is_block && replies.len() + 1 == before && line.starts_with('-');
        if is_failed_block {
            return Ok(Some(vec![line; writes]));
        }
        replies.push(line);
    }
    Ok(Some(replies.split_off(before)))
}

impl Caller {
    pub(crate) async fn impatiently_through_proxy(&mut self) {
        let (is_repeat, is_block) = (self.one_in(3), self.one_in(4));
        let count = if is_repeat { 1 } else { [1, 1, 8, 600][self.random.usize(..4)] };
        let (place, effects) = match is_repeat {
            true => (Repeat::PLACE, self.shared.repeated..self.shared.repeated + 1),
            false => {
                let database = self.database();
                (self.place(database), self.progress().take(count))
            }
        };
        let mut pipeline = Pipeline::new();
        if is_block {
            pipeline.atomic();
        }
        for effect in effects.clone() {
            match !is_repeat && self.one_in(50) {
                true => pipeline.cmd("EVAL").arg(WRITE).arg(1).arg(place.list(effect)).arg(effect),
                false => pipeline.add_command(place.write(effect)),
            };
        }
        let select = cmd("SELECT").arg(place.database).get_packed_command();
        let request = [select, pipeline.get_packed_pipeline()].concat();

        let address = self.fleet.default_proxy.as_ref().unwrap().address.clone();
        let (patience, started) = (Duration::from_millis(self.random.u64(30..120)), Instant::now());
        let mut attempts = 0;
        let replies = loop {
            attempts += 1;
            match attempt(&address, &request, (count as usize, is_block), patience).await {
                Ok(Some(replies)) => break replies,
                _ if self.one_in(12) || started.elapsed() > KEEPS_TRYING => break Vec::new(),
                _ => self.totals.add(Table::Faults, "OwnRetry", 1),
            }
        };

        let reply = |index: usize| replies.get(index)?.strip_prefix(':')?.parse().ok();
        if is_repeat {
            return self.history.repeats.push(Repeat { effect: effects.start, reply: reply(0) });
        }
        for (index, effect) in effects.clone().enumerate() {
            // An error is about its own attempt, so it rules out a run only if that was the first.
            let word = match (reply(index), replies.get(index)) {
                (Some(_), _) => Word::Confirmed,
                (None, Some(line)) if attempts == 1 && !line.starts_with("-UNKNOWN") => {
                    Word::NotRun
                }
                (None, _) => Word::Dropped,
            };
            let note = format!("{attempts} attempts at {count} writes: {:?}", replies.get(index));
            let claim = Claim::new(effect, Source::Retrying, word);
            self.history.claims.push(Claim {
                reply: reply(index),
                note: Some(note.into()),
                ..claim
            });
        }
        if is_block {
            self.history.groups.push(effects.collect());
        }
    }
}
