//! Metrics of a long-running command, served in Prometheus's text format.

mod delivery;
pub(crate) mod proxy;

use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use verdis::internal::{Histogram, Number, Stop};
use verdis_jobs::Error;
use verdis_proxy::{ListenAddress, Listener, Socket};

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

    /// One sample of a metric that has been described.
    fn labelled(&mut self, name: &str, (label, text): (&str, &str), value: u64) {
        let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        _ = writeln!(self.0, "verdis_{name}{{{label}=\"{text}\"}} {value}");
    }

    fn describe(&mut self, name: &str, help: &str, kind: &str) {
        _ = writeln!(self.0, "# HELP verdis_{name} {help}\n# TYPE verdis_{name} {kind}");
    }
}

/// The answer to a request for a path. Its text is on the page.
#[derive(Clone, Copy)]
pub(crate) enum Status {
    Ok,
    Unavailable,
    NotFound,
}

/// Answers scrapes until it is dropped.
#[derive(Debug)]
pub(crate) struct Exporter {
    pub(crate) address: ListenAddress,
    closing: Stop,
    task: JoinSet<()>,
}

impl Exporter {
    /// `fill` is called for each scrape.
    pub(crate) async fn start(
        address: SocketAddr,
        fill: impl Fn(&mut Page) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Ok(Self::serve(Self::bind(address, false).await?, move |path, page| match path {
            "/" | "/metrics" => {
                fill(page);
                Status::Ok
            }
            _ => Status::NotFound,
        }))
    }

    pub(crate) async fn bind(address: SocketAddr, reuses_port: bool) -> Result<Listener, Error> {
        Listener::bind(&ListenAddress::Tcp(address), reuses_port).await.map_err(|error| {
            Error::refused(format_args!("cannot serve metrics on {address}: {error}"))
        })
    }

    /// `respond` is called with the path of each request.
    pub(crate) fn serve(
        listener: Listener,
        respond: impl Fn(&str, &mut Page) -> Status + Send + Sync + 'static,
    ) -> Self {
        let closing = Stop::default();
        let mut this = Self {
            address: listener.place.clone(),
            closing: closing.clone(),
            task: JoinSet::new(),
        };
        let respond = Arc::new(respond);
        let scrape =
            move |socket| tokio::time::timeout(SCRAPE_TIMEOUT, answer(socket, respond.clone()));
        this.task.spawn(async move {
            let mut scrapes = JoinSet::new();
            loop {
                tokio::select! {
                    () = closing.requested() => break,
                    Some(_) = scrapes.join_next() => {}
                    accepted = listener.accept(), if scrapes.len() < MAX_SCRAPES => match accepted {
                        Ok(socket) => _ = scrapes.spawn(scrape(socket)),
                        Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                    },
                }
            }
            scrapes.extend(listener.close().await.into_iter().map(scrape));
            scrapes.join_all().await;
        });
        this
    }

    /// Stops listening, and answers the requests that have arrived.
    pub(crate) async fn close(self) {
        self.closing.request();
        self.task.join_all().await;
    }
}

async fn answer(
    mut socket: Socket,
    respond: Arc<impl Fn(&str, &mut Page) -> Status>,
) -> io::Result<()> {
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
            (Ok(_), Some("GET" | "HEAD"), Some(path)) => match respond(path, &mut page) {
                Status::Ok => break "200 OK",
                Status::Unavailable => break "503 Service Unavailable",
                Status::NotFound => break "404 Not Found",
            },
            (Ok(_), ..) => break "404 Not Found",
            (Err(_), ..) => break "400 Bad Request",
        }
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
        page.0.len(),
        if head.starts_with(b"HEAD") { "" } else { &page.0 }
    );
    socket.write_all(response.as_bytes()).await
}
