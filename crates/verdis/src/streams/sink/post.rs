//! An HTTP endpoint as a sink.

use std::error::Error as _;
use std::time::{Duration, Instant, SystemTime};

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url, redirect};

use super::tally::PageOrder;
use super::{Checkpoint, Opening, Page, Sink, concurrent, tls};
use crate::connection::{Budget, Retry};
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, FailureKind, SinkError};
use crate::verdict::{Cause, Error};

/// A longer body is not read to its end, which costs only the connection.
const MAX_DRAINED_BYTES: usize = 64 << 10;

/// A sink that POSTs each entry as JSON, at least once, with its key in the header `Idempotency-Key`.
///
/// | Answer | What happens |
/// |---|---|
/// | 2xx | The entry is delivered. |
/// | none, 408, 425, 429, 5xx | It is tried again, after `Retry-After` if there is one. If that lasts, the replay stops, except on 500. |
/// | 409 | It is tried again if an earlier request for it may still be in progress. Otherwise it fails. |
/// | 401, 402, 405 to 407, 411, 414, 415, 421, 426 | The replay stops, since every entry would get this. |
/// | 3xx, 403, 404, 410, a lasting 500 | It fails, unless [several do in a row](crate::replay::Replay::outage_after). Redirects are not followed. |
/// | any other | It fails. |
pub struct Post {
    url: Url,
    headers: HeaderMap,
    body: Option<String>,
    authority: Option<Vec<u8>>,
    timeout: Duration,
    retry: Retry,
    client: Option<Client>,
    /// When it was opened, if an earlier run may have left requests in progress.
    reopened_at: Option<Instant>,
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
            body: None,
            authority: None,
            timeout: Duration::from_secs(60),
            retry: Retry::new()
                .attempts(6)
                .deadline(Duration::from_secs(300))
                .backoff(Duration::from_millis(200), Duration::from_secs(10)),
            client: None,
            reopened_at: None,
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

    /// Posts this field or [path](Entry::lookup) as it was written, in place of the entry's line. An
    /// entry without it fails. The `Content-Type` stays `application/json` unless a header sets it.
    #[must_use]
    pub fn body(mut self, field: impl Into<String>) -> Self {
        self.body = Some(field.into());
        self
    }

    /// Trusts these PEM certificates in place of the system's.
    #[must_use]
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.authority = Some(pem.into());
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
        order: Option<&PageOrder>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), SinkError> {
        let body = entry.required(self.body.as_deref().unwrap_or("_json"))?.into_owned();
        let body = bytes::Bytes::from(body);
        let mut budget = Budget::start(self.retry);
        let mut stop = std::pin::pin!(stop);
        let follows_a_crash = self.reopened_at.is_some_and(|time| time.elapsed() < self.timeout);
        let mut may_be_in_progress = false;
        loop {
            let mut request =
                client.post(self.url.clone()).header("Idempotency-Key", entry.idempotency_key());
            // The body must be the same for each delivery under one key.
            if entry.deliveries() > 0 {
                request = request.header("Verdis-Deliveries", entry.deliveries());
            }
            let (error, asked) = match request.body(body.clone()).send().await {
                Ok(response) => {
                    let (status, asked) = (response.status(), retry_after(&response));
                    drain(response).await;
                    let error = SinkError::new(format_args!("the endpoint answered {status}"))
                        .with_kind(FailureKind::of_http_status(status.as_u16()));
                    // A gateway gives these when it has lost sight of the request.
                    may_be_in_progress |= matches!(status.as_u16(), 502 | 504);
                    match status.as_u16() {
                        200..300 => return Ok(()),
                        // That is how an endpoint says that it is still working on this key.
                        409 if may_be_in_progress || asked.is_some() => {
                            (error.with_kind(FailureKind::Outage), asked)
                        }
                        409 if follows_a_crash => (error, None),
                        408 | 425 | 429 | 500.. => (error, asked),
                        _ => return Err(error),
                    }
                }
                Err(error) => {
                    may_be_in_progress |= !error.is_connect();
                    (unanswered(error), None)
                }
            };
            let Some(pause) = budget.spend_at_least(asked.unwrap_or_default()) else {
                return Err(error);
            };
            tokio::select! {
                () = tokio::time::sleep(pause) => {},
                () = &mut stop => return Err(SinkError::from(Error::from(Cause::Cancelled)).fatal()),
            }
            // Another consumer may have sent later entries by now.
            if order.is_some_and(PageOrder::has_lost_lease) {
                return Err(error.with_kind(FailureKind::Outage));
            }
        }
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        // Some servers send a mail date, with an offset in place of GMT.
        let mail_date = || jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
        let time = httpdate::parse_http_date(text).ok().or_else(|| mail_date()?.try_into().ok())?;
        time.duration_since(SystemTime::now()).ok()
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

/// The message leaves the URL out, since it may hold a secret.
fn unanswered(error: reqwest::Error) -> SinkError {
    let error = error.without_url();
    let reason = std::iter::successors(error.source(), |&source| source.source()).last();
    let (reason, advice) = (reason.unwrap_or(&error), tls::advice(&error).unwrap_or_default());
    SinkError::new(format_args!("the endpoint did not answer: {reason}{advice}"))
        .with_kind(FailureKind::Outage)
}

impl Sink for Post {
    fn target(&self) -> Option<&[u8]> {
        self.body.as_deref().map(str::as_bytes)
    }

    fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        self.body.iter().try_for_each(|field| entry.required(field).map(drop))
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        self.reopened_at = opening.was_interrupted.then(Instant::now);
        let mut headers = self.headers.clone();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let builder = Client::builder()
            .tls_backend_preconfigured(tls::config(self.authority.as_deref())?)
            .user_agent(concat!("verdis/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .redirect(redirect::Policy::none())
            .timeout(self.timeout);
        self.client = Some(builder.build()?);
        Ok(None)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let client = self.client.as_ref().ok_or_else(|| SinkError::new("the sink is not open"))?;
        let (sink, stop) = (&*self, page.run.options.stop.clone());
        let order = page.order().cloned();
        let send = |entry| sink.send(client, entry, order.as_deref(), stop.clone());
        concurrent::deliver(page, send).await
    }
}

brief_debug!(Post, this => host: this.url.host_str());
