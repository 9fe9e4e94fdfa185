//! Metrics of a long-running command, served in Prometheus's text format.

mod delivery;
pub(crate) mod proxy;

use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use verdis::internal::{Histogram, Number};
use verdis_jobs::Error;

pub(crate) use self::delivery::{Delivery, measure};

const MAX_SCRAPES: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

/// The text of one scrape. Every name gets the prefix `verdis_`.
#[derive(Debug, Default)]
pub(crate) struct Page(String);

impl Page {
    pub(crate) fn counter(&mut self, name: &'static str, help: &'static str, number: &Number) {
        self.describe(name, help, "counter");
        _ = writeln!(self.0, "verdis_{name} {}", number.get());
    }

    pub(crate) fn gauge(&mut self, name: &'static str, help: &'static str, number: &Number) {
        self.describe(name, help, "gauge");
        _ = writeln!(self.0, "verdis_{name} {}", number.get());
    }

    pub(crate) fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        histogram: &Histogram,
    ) {
        self.describe(name, help, "histogram");
        let mut count = 0;
        for (limit, in_bucket) in histogram.buckets() {
            count += in_bucket;
            let limit = if limit.is_finite() { limit.to_string() } else { "+Inf".to_owned() };
            _ = writeln!(self.0, "verdis_{name}_bucket{{le=\"{limit}\"}} {count}");
        }
        let sum = histogram.sum().as_secs_f64();
        _ = writeln!(self.0, "verdis_{name}_sum {sum}\nverdis_{name}_count {count}");
    }

    fn describe(&mut self, name: &str, help: &str, kind: &str) {
        _ = writeln!(self.0, "# HELP verdis_{name} {help}\n# TYPE verdis_{name} {kind}");
    }
}

/// Answers scrapes until it is dropped.
#[derive(Debug)]
pub(crate) struct Exporter {
    pub(crate) address: SocketAddr,
    _task: JoinSet<()>,
}

impl Exporter {
    /// `fill` is called for each scrape.
    pub(crate) async fn start(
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
