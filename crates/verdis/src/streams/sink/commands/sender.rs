//! Sends the Redis sink's requests: a job's pages, their parts in a Cluster's slots, and a group's pages.

use serde::Serialize;

use crate::batch::Durability;
use crate::connection::{Delivery, Purpose, Request, Retry};
use crate::context::Context;
use crate::receipt::{Script, Steps};
use crate::resp::Reply;
use crate::streams::entry::StreamId;
use crate::verdict::{Author, Error, Failure};

/// One call of one of the sink's scripts. Each of them is safe to send again.
pub(super) struct ScriptCall<'a, K, H> {
    pub(super) script: &'a Script,
    /// Whether to try EVALSHA before EVAL.
    pub(super) may_be_loaded: bool,
    /// They lie in one slot, and there is at least one.
    pub(super) keys: &'a [K],
    pub(super) header: &'a H,
    pub(super) steps: &'a Steps<'a>,
    /// What to wait for after the script, and whether the last wait fell short.
    pub(super) wait: Option<(Durability, bool)>,
}

pub(super) struct Sender<'a> {
    context: &'a Context,
    retry: Retry,
    /// A copy of a request may have run unanswered.
    pub(super) was_lost: bool,
}

impl<'a> Sender<'a> {
    /// A follower or a consumer waits out an outage itself, and so must hear of it soon.
    pub(super) fn new(context: &'a Context, waits_out_outages: bool) -> Self {
        let retry = context.topology.retry();
        let retry = if waits_out_outages { retry.brief() } else { retry };
        Self { context, retry, was_lost: false }
    }

    /// Sends `request` to the owner of `key`.
    async fn ask(&mut self, key: &[u8], request: &Request) -> Result<Delivery, Error> {
        let topology = &self.context.topology;
        let slot = topology.routes().await?.slot(key);
        let purpose = Purpose::sink(topology.default_database());
        topology.ask_tracking_loss(slot, purpose, request, self.retry, &mut self.was_lost).await
    }

    /// Returns the script's answer, with that of any wait after it.
    pub(super) async fn call(
        &mut self,
        call: ScriptCall<'_, impl AsRef<[u8]>, impl Serialize>,
    ) -> Result<Delivery, Error> {
        let mut may_be_loaded = call.may_be_loaded;
        loop {
            let mut request = Request::default();
            call.steps.encode(
                call.script.invocation(may_be_loaded),
                call.keys,
                call.header,
                &mut request,
            );
            if let Some((durability, fell_short)) = call.wait {
                durability.push(&mut request, fell_short);
            }
            let delivery = self.ask(call.keys[0].as_ref(), &request).await?;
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
        // Its loss leaves nothing in doubt, so it goes through a copy.
        let mut copy = Self { ..*self };
        copy.ask(key, &Request::of([b"PEXPIRE", key, b"never"])).await.map(drop)
    }
}

/// Sends `request` to the owner of `key`, within the client's whole retry budget.
pub(super) async fn ask(
    context: &Context,
    key: &[u8],
    request: &Request,
) -> Result<Delivery, Error> {
    Sender::new(context, false).ask(key, request).await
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
