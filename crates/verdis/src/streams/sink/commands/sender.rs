//! Sends the Redis sink's requests: a job's pages, their parts in a Cluster's slots, and a group's pages.

use serde::Serialize;

use crate::batch::Durability;
use crate::connection::{Delivery, Purpose, Request, Retry};
use crate::context::Context;
use crate::receipt::{Script, Steps};
use crate::resp::Reply;
use crate::streams::entry::StreamId;
use crate::verdict::{Author, Error, Failure};

pub(super) struct Sender<'a> {
    context: &'a Context,
    retry: Retry,
    /// Whether to try EVALSHA before EVAL.
    pub(super) may_be_loaded: bool,
    /// What to wait for after a script, and whether the last wait fell short.
    pub(super) wait: Option<(Durability, bool)>,
    /// A copy of a request may have run unanswered.
    pub(super) was_lost: bool,
}

impl<'a> Sender<'a> {
    /// A follower or a consumer waits out an outage itself, and so must hear of it soon.
    pub(super) fn new(context: &'a Context, waits_out_outages: bool) -> Self {
        let retry = context.topology.retry();
        let retry = if waits_out_outages { retry.brief() } else { retry };
        Self { context, retry, may_be_loaded: true, wait: None, was_lost: false }
    }

    /// Sends `request` to the owner of `key`.
    pub(super) async fn ask(&mut self, key: &[u8], request: &Request) -> Result<Delivery, Error> {
        let topology = &self.context.topology;
        let slot = topology.routes().await?.slot(key);
        let purpose = Purpose::sink(topology.default_database());
        topology.ask_tracking_loss(slot, purpose, request, self.retry, &mut self.was_lost).await
    }

    /// Returns the script's answer, with that of any wait after it. Each of the sink's scripts is safe
    /// to send again. `keys` lie in one slot, and there is at least one.
    pub(super) async fn call(
        &mut self,
        script: &Script,
        keys: &[Vec<u8>],
        header: &impl Serialize,
        steps: &Steps<'_>,
    ) -> Result<Delivery, Error> {
        let mut may_be_loaded = self.may_be_loaded;
        loop {
            let mut request = Request::default();
            steps.encode(script.invocation(may_be_loaded), keys, header, &mut request);
            if let Some((durability, fell_short)) = self.wait {
                durability.push(&mut request, fell_short);
            }
            let delivery = self.ask(&keys[0], &request).await?;
            // A proxy can give up on a call that the server goes on to run.
            self.was_lost |=
                refusal(&delivery).is_some_and(|line| Failure::author(line) == Author::Proxy);
            if !(may_be_loaded && is_refused_with(&delivery, "NOSCRIPT")) {
                return Ok(delivery);
            }
            may_be_loaded = false;
        }
    }

    /// Before Redis 7, a script ignores `min-replicas-to-write`. This bare write is refused for lack of
    /// replicas, and otherwise fails on its argument, so it changes nothing.
    pub(super) async fn wait_until_writable(&self, key: &[u8]) -> Result<(), Error> {
        // Losing this request leaves nothing in doubt, so it must not set `was_lost`.
        let mut copy = Self { ..*self };
        copy.ask(key, &Request::of([b"PEXPIRE", key, b"never"])).await.map(drop)
    }
}

/// Runs a command on one of Verdis's keys, within the client's whole retry budget. A refusal is an
/// error, which calls the key `what`.
pub(super) async fn run(
    context: &Context,
    command: &str,
    (what, key): (&str, &[u8]),
    arguments: &[&[u8]],
) -> Result<Delivery, Error> {
    let request = Request::of([&[command.as_bytes(), key], arguments].concat());
    let delivery = Sender::new(context, false).ask(key, &request).await?;
    Error::check(&format!("{command} of {what}"), delivery.replies().next())?;
    Ok(delivery)
}

fn refusal(delivery: &Delivery) -> Option<&[u8]> {
    delivery.replies().next().and_then(Reply::as_error)
}

pub(super) fn is_refused_with(delivery: &Delivery, code: &str) -> bool {
    refusal(delivery).map(Failure::known_code) == Some(code)
}

/// An id that a script can compare as text.
pub(super) fn padded(id: StreamId) -> String {
    format!("{:020}-{:020}", id.millis(), id.sequence())
}
