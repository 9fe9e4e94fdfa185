//! Runs a blocking pop of a client with sessions, in a task that outlives its caller.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Context;
use super::leased::LeasedConversation;
use crate::session::driver::{ItemResult, Results, Submitted};
use crate::verdict::{Cause, Verdict};

/// The pause between two attempts to put an element back.
const PAUSE: Duration = Duration::from_millis(200);

/// `key` is one of the pop's keys. Unless the results are taken, their element goes back.
pub(crate) fn submit(
    context: Arc<Context>,
    database: i64,
    command: Bytes,
    key: &[u8],
) -> Submitted {
    let slot = context.topology.known_routes().map_or(0, |routes| routes.slot(key));
    let (submitted, sender, mut caller) = Submitted::of_pop();
    tokio::spawn(async move {
        let mut line = match LeasedConversation::for_pops(context.clone(), database, slot).await {
            Ok(line) => line,
            Err(error) => return drop(sender.send(Results::of_failure(Verdict::NotRun, error))),
        };
        let ended = tokio::select! {
            biased;
            _ = caller.gives_up() => None,
            ended = line.exchange([command].into_iter()) => Some(ended),
        };
        let is_delivered = match ended {
            Some((_, Some(failure))) => {
                let verdict =
                    if failure.is_pop_in_doubt { Verdict::Unknown } else { Verdict::NotRun };
                _ = sender.send(Results::of_failure(verdict, failure.error));
                false
            }
            Some((replies, None)) => {
                let item = ItemResult { attempts: 1, replies: Ok(0..replies.len()) };
                sender.send(Results { bytes: replies.into(), items: vec![item] }).is_ok()
                    && !caller.gives_up().await
            }
            None => false,
        };
        if !is_delivered {
            line.give_up(&Cause::Cancelled.into());
            line.conversation.abandon_pipeline(false, Instant::now());
        }
        line.conversation.forget_pipeline();
        let mut jobs = line.conversation.take_put_backs();
        while !jobs.is_empty() {
            line.conversation.put_back(jobs, Instant::now());
            line.exchange([].into_iter()).await;
            jobs = line.conversation.take_put_backs();
            tokio::time::sleep(if jobs.is_empty() { Duration::ZERO } else { PAUSE }).await;
        }
        line.into_lease().into_iter().for_each(crate::topology::Lease::release);
    });
    submitted
}
