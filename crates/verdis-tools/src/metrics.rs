//! Metrics of a long-running command, served in Prometheus's text format.

use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::Error;

const BUCKET_SECONDS: [f64; 10] =
    [0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5];
const MAX_SCRAPES: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

/// A counter or a gauge.
#[derive(Debug, Default)]
pub struct Number(AtomicU64);

impl Number {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Histogram {
    /// The last is for all that is longer.
    buckets: [Number; BUCKET_SECONDS.len() + 1],
    micros: Number,
}

impl Histogram {
    pub fn record(&self, time: Duration) {
        self.buckets[BUCKET_SECONDS.partition_point(|&limit| limit < time.as_secs_f64())].add(1);
        self.micros.add(time.as_micros().try_into().unwrap_or(0));
    }
}

/// The text of one scrape. Every name gets the prefix `verdis_`.
#[derive(Debug, Default)]
pub struct Page(String);

impl Page {
    pub fn counter(&mut self, name: &'static str, help: &'static str, number: &Number) {
        self.describe(name, help, "counter");
        _ = writeln!(self.0, "verdis_{name} {}", number.get());
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str, number: &Number) {
        self.describe(name, help, "gauge");
        _ = writeln!(self.0, "verdis_{name} {}", number.get());
    }

    pub fn histogram(&mut self, name: &'static str, help: &'static str, histogram: &Histogram) {
        self.describe(name, help, "histogram");
        let limits = BUCKET_SECONDS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
        let mut count = 0;
        for (limit, bucket) in limits.zip(&histogram.buckets) {
            count += bucket.get();
            _ = writeln!(self.0, "verdis_{name}_bucket{{le=\"{limit}\"}} {count}");
        }
        let sum = Duration::from_micros(histogram.micros.get()).as_secs_f64();
        _ = writeln!(self.0, "verdis_{name}_sum {sum}\nverdis_{name}_count {count}");
    }

    fn describe(&mut self, name: &str, help: &str, kind: &str) {
        _ = writeln!(self.0, "# HELP verdis_{name} {help}\n# TYPE verdis_{name} {kind}");
    }
}

/// The metrics of a command that hands entries to a sink.
#[derive(Debug, Default)]
pub struct Delivery {
    pub delivered: Number,
    pub failed: Number,
    pub duplicates: Number,
    pub filtered: Number,
    pub gaps: Number,
    pub outages: Number,
    lag: Mutex<Lag>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Lag {
    entries: Option<u64>,
    time: Duration,
    /// When it was measured, if it grows with the clock.
    grows_since: Option<Instant>,
}

impl Delivery {
    /// How many entries wait, if that is known, and the age of the oldest. An age above zero goes on
    /// growing until the next call, so that it shows a sink that hangs.
    pub fn set_lag(&self, entries: Option<u64>, age: Duration) {
        self.store(Lag { entries, time: age, grows_since: (!age.is_zero()).then(Instant::now) });
    }

    /// As [`set_lag`](Self::set_lag), for work whose end is fixed.
    pub fn set_remainder(&self, entries: Option<u64>, time: Duration) {
        self.store(Lag { entries, time, grows_since: None });
    }

    /// For an outage, in which it is no longer known that no entry waits.
    pub fn doubt_lag(&self) {
        let mut lag = self.lag.lock().unwrap_or_else(PoisonError::into_inner);
        lag.entries = lag.entries.filter(|&entries| entries > 0);
    }

    fn store(&self, lag: Lag) {
        *self.lag.lock().unwrap_or_else(PoisonError::into_inner) = lag;
    }

    /// The lag now, in entries and in time.
    pub fn lag(&self) -> (Option<u64>, Duration) {
        let lag = *self.lag.lock().unwrap_or_else(PoisonError::into_inner);
        let growth = lag.grows_since.map_or(Duration::ZERO, |since| since.elapsed());
        (lag.entries, lag.time.saturating_add(growth))
    }

    pub async fn serve(self: &Arc<Self>, address: SocketAddr) -> Result<Exporter, Error> {
        let metrics = self.clone();
        Exporter::start(address, move |page| metrics.fill(page)).await
    }

    fn fill(&self, page: &mut Page) {
        page.counter("delivered_total", "Entries that the sink took.", &self.delivered);
        page.counter("failed_total", "Entries that failed and were passed.", &self.failed);
        page.counter("duplicates_total", "Entries skipped as repeats.", &self.duplicates);
        page.counter("filtered_total", "Entries that a filter left out.", &self.filtered);
        page.counter("gaps_total", "Places where entries are, or may be, missing.", &self.gaps);
        page.counter("outages_total", "Outages of the server or the sink.", &self.outages);
        let (entries, time) = self.lag();
        page.describe("lag_seconds", "How far behind the oldest waiting entry is.", "gauge");
        _ = writeln!(page.0, "verdis_lag_seconds {:.3}", time.as_secs_f64());
        if let Some(entries) = entries {
            page.gauge("lag_entries", "Entries that wait.", &Number(entries.into()));
        }
    }
}

/// Answers scrapes until it is dropped.
#[derive(Debug)]
pub struct Exporter {
    pub address: SocketAddr,
    _task: JoinSet<()>,
}

impl Exporter {
    /// `fill` is called for each scrape.
    pub async fn start(
        address: SocketAddr,
        fill: impl Fn(&mut Page) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let refused =
            |error| Error::refused(format_args!("cannot serve metrics on {address}: {error}"));
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        let (address, mut task) = (listener.local_addr().map_err(refused)?, JoinSet::new());
        let fill = Arc::new(fill);
        task.spawn(async move {
            let mut scrapes = JoinSet::new();
            loop {
                if scrapes.len() >= MAX_SCRAPES {
                    scrapes.join_next().await;
                }
                match listener.accept().await {
                    Ok((socket, _)) => {
                        _ = scrapes.spawn(tokio::time::timeout(
                            SCRAPE_TIMEOUT,
                            answer(socket, fill.clone()),
                        ));
                    }
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        });
        Ok(Self { address, _task: task })
    }
}

async fn answer(mut socket: TcpStream, fill: Arc<impl Fn(&mut Page)>) -> io::Result<()> {
    let (mut head, mut page) = (Vec::new(), Page::default());
    let status = loop {
        if (&mut socket).take(16 << 10).read_buf(&mut head).await? == 0 || head.len() > 16 << 10 {
            return Ok(());
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match (
            request.parse(&head),
            request.method,
            request.path.and_then(|path| path.split('?').next()),
        ) {
            (Ok(httparse::Status::Partial), ..) => {}
            (Ok(_), Some("GET"), Some("/" | "/metrics")) => {
                fill(&mut page);
                break "200 OK";
            }
            (Ok(_), ..) => break "404 Not Found",
            (Err(_), ..) => break "400 Bad Request",
        }
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
        page.0.len(),
        page.0
    );
    socket.write_all(response.as_bytes()).await
}
