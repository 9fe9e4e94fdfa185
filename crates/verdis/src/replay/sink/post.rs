//! An HTTP endpoint as a sink.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url, redirect};

use crate::connection::{Budget, Pem, Retry, client_config};
use crate::replay::{Checkpoint, Entry, Opening, Page, Sink, SinkError, concurrent};
use crate::verdict::{Cause, Error};

/// A longer body is not read to its end, which costs only the connection.
const MAX_DRAINED_BYTES: usize = 64 << 10;

/// POSTs each entry as JSON, at least once, with its key in the header `Idempotency-Key`.
///
/// A 2xx answer delivers it. No answer, 408, 425, 429 and 5xx are tried again, after `Retry-After`
/// if there is one. 401, 405 and 407 stop the replay. Any other answer fails the entry, and
/// redirects are not followed.
pub struct Post {
    url: Url,
    headers: HeaderMap,
    pem: Pem,
    timeout: Duration,
    retry: Retry,
    client: Option<Client>,
}

impl Post {
    /// Posts to `url`.
    ///
    /// # Errors
    /// If it is no `http` or `https` URL.
    pub fn new(url: &str) -> Result<Self, Error> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        Ok(Self {
            url: url.ok_or_else(|| {
                Error::invalid("the URL to post to must start with http:// or https://")
            })?,
            headers: HeaderMap::new(),
            pem: Pem::default(),
            timeout: Duration::from_secs(60),
            retry: Retry::new()
                .attempts(6)
                .deadline(Duration::from_secs(300))
                .backoff(Duration::from_millis(200), Duration::from_secs(10)),
            client: None,
        })
    }

    /// Adds a header to every request.
    ///
    /// # Errors
    /// If the name or value is not allowed in HTTP, or the header is one that the sink sets per entry.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, Error> {
        let own = ["idempotency-key", "content-length", "transfer-encoding"];
        let name = HeaderName::try_from(name).ok().filter(|name| !own.contains(&name.as_str()));
        let (name, mut value) = name.zip(HeaderValue::try_from(value).ok()).ok_or_else(|| {
            Error::invalid("a header has a name or value that HTTP does not allow, or is one that Verdis sets per entry")
        })?;
        value.set_sensitive(true);
        self.headers.append(name, value);
        Ok(self)
    }

    /// Trusts these PEM certificates in place of the system's.
    #[must_use]
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.pem.authority = Some(pem.into());
        self
    }

    /// The longest time for one request. Default: 60 s.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The budget for one entry. Default: 6 attempts within 5 minutes, with pauses from 200 ms.
    #[must_use]
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    async fn send(
        &self,
        client: &Client,
        entry: &Entry,
        stop: impl Future<Output = ()>,
    ) -> Result<(), SinkError> {
        let mut budget = Budget::start(self.retry);
        let mut stop = std::pin::pin!(stop);
        loop {
            let request =
                client.post(self.url.clone()).header("Idempotency-Key", entry.idempotency_key());
            let (error, asked) = match request.body(entry.to_json()).send().await {
                Ok(response) => {
                    let (status, asked) = (response.status(), retry_after(&response));
                    drain(response).await;
                    let error = SinkError::new(format_args!("the endpoint answered {status}"));
                    match status {
                        _ if status.is_success() => return Ok(()),
                        _ if may_pass(status) => (error, asked),
                        _ if refuses_all(status) => return Err(error.fatal()),
                        _ => return Err(error),
                    }
                }
                Err(error) => (unanswered(error), None),
            };
            let Some(pause) = budget.spend_at_least(asked.unwrap_or_default()) else {
                return Err(error);
            };
            tokio::select! {
                () = tokio::time::sleep(pause) => {},
                () = &mut stop => return Err(SinkError::from(Error::from(Cause::Cancelled)).fatal()),
            }
        }
    }
}

fn may_pass(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status.as_u16(), 408 | 425 | 429)
}

/// The credentials and the method are the same for every entry.
fn refuses_all(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401 | 405 | 407)
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        time.duration_since(Timestamp::now()).try_into().ok()
    })
}

async fn drain(mut response: Response) {
    let mut bytes = 0;
    while bytes < MAX_DRAINED_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        bytes += chunk.len();
    }
}

/// An endpoint that cannot be reached would fail every entry. The URL may hold a secret.
fn unanswered(error: reqwest::Error) -> SinkError {
    let error = error.without_url();
    let reason = std::iter::successors(error.source(), |&source| source.source()).last();
    let failure =
        SinkError::new(format_args!("the endpoint did not answer: {}", reason.unwrap_or(&error)));
    if error.is_connect() { failure.fatal() } else { failure }
}

impl Sink for Post {
    async fn open(&mut self, _: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        let mut headers = self.headers.clone();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let builder = Client::builder()
            .tls_backend_preconfigured(client_config(&self.pem)?)
            .user_agent(concat!("verdis/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .redirect(redirect::Policy::none())
            .timeout(self.timeout);
        self.client = Some(builder.build()?);
        Ok(None)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let client = self.client.as_ref().ok_or_else(|| SinkError::new("the sink is not open"))?;
        let (sink, stop) = (&*self, page.progress.replay.stop.clone());
        concurrent::deliver(page, |entry| sink.send(client, entry, stop.clone())).await
    }
}

impl fmt::Debug for Post {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Post").field("host", &self.url.host_str()).finish_non_exhaustive()
    }
}
