//! Sends Verdis's own harmless requests, following redirects and riding out faults.

use std::sync::Arc;

use super::{Node, Routes, Topology, briefly, first_answer};
use crate::connection::{Budget, Delivery, Purpose, Request, Retry};
use crate::verdict::{Cause, Error, Failure, Refusal};

/// Where a node said to go, for one attempt.
#[derive(Clone)]
pub(crate) struct Redirect {
    pub(crate) node: Arc<Node>,
    pub(crate) asking: bool,
}

impl Topology {
    /// Learns from a refusal by `from`, and returns the node that it points to, if any.
    pub(crate) fn heed(&self, routes: &Routes, from: &Node, refusal: &Refusal) -> Option<Redirect> {
        let (address, asking) = match refusal {
            Refusal::Ask(address) => (address, true),
            Refusal::Moved(address) => {
                routes.mark_stale();
                (address, false)
            }
            Refusal::NotMaster | Refusal::Unsettled => {
                routes.mark_stale();
                if from.address().is_none() {
                    from.retire_connections();
                }
                return None;
            }
            Refusal::NoScript | Refusal::Overloaded => return None,
        };
        let (host, port) = address.rsplit_once(':')?;
        let address = from.address()?.peer(host, port.parse().ok()?);
        routes.is_cluster().then(|| Redirect { node: self.node(address), asking })
    }

    /// Sends `request` to the owner of `slot`, as often as it takes. It must be safe to repeat, and
    /// hold no user's script, whose errors could pass for refusals.
    pub(crate) async fn ask(
        &self,
        slot: u16,
        database: i64,
        request: &Request,
        retry: Retry,
    ) -> Result<Delivery, Error> {
        self.ask_for(slot, Purpose::database(database), request, retry).await
    }

    /// As [`ask`](Self::ask), on the connection that is kept for `purpose`.
    pub(crate) async fn ask_for(
        &self,
        slot: u16,
        purpose: Purpose,
        request: &Request,
        retry: Retry,
    ) -> Result<Delivery, Error> {
        Ok(self.ask_noting_loss(slot, purpose, request, retry).await?.0)
    }

    /// As [`ask_for`](Self::ask_for), and says whether an earlier copy may have run unanswered.
    pub(crate) async fn ask_noting_loss(
        &self,
        slot: u16,
        purpose: Purpose,
        request: &Request,
        retry: Retry,
    ) -> Result<(Delivery, bool), Error> {
        let (mut budget, mut was_lost) = (None, false);
        let mut redirect: Option<Redirect> = None;
        loop {
            let routes = self.routes().await?;
            let Redirect { node, asking } = redirect
                .take()
                .unwrap_or_else(|| Redirect { node: routes.owner(slot).clone(), asking: false });
            let error = match ask_node(&node, purpose, request, asking).await {
                Ok(delivery) => {
                    let refused = delivery
                        .errors()
                        .find_map(|line| Some((line, Failure::of_own_step(line).refusal()?)));
                    let Some((line, refusal)) = refused.filter(|(_, refusal)| {
                        *refusal != Refusal::NotMaster || routes.fails_over()
                    }) else {
                        return Ok((delivery, was_lost));
                    };
                    redirect = self.heed(&routes, &node, &refusal);
                    Error::refused("the request", line)
                }
                // The page is too large, most likely, and would be so again.
                Err(error) if error.cause() == Cause::Protocol && purpose.page_bytes.is_some() => {
                    return Err(error);
                }
                Err(error) if error.cause().is_transient() => {
                    routes.mark_stale();
                    was_lost = true;
                    error
                }
                Err(error) => return Err(error),
            };
            let budget = budget.get_or_insert_with(|| Budget::start(retry));
            match budget.spend() {
                None => return Err(error),
                Some(_) if redirect.is_some() && !asking && budget.failures() == 1 => {}
                Some(pause) => tokio::time::sleep(pause).await,
            }
        }
    }

    /// Asks whichever master answers first something that all of them know.
    pub(super) async fn ask_any(&self, request: &Request) -> Result<Delivery, Error> {
        let routes = self.routes().await?;
        let purpose = Purpose::database(self.default_database());
        let attempts = routes
            .masters()
            .iter()
            .map(|node| briefly(move || ask_node(node, purpose, request, false)))
            .collect();
        first_answer(attempts).await
    }
}

async fn ask_node(
    node: &Node,
    purpose: Purpose,
    request: &Request,
    asking: bool,
) -> Result<Delivery, Error> {
    let connection = node.shared_for(purpose).await?;
    if !asking {
        return connection.ask(request.clone()).await;
    }
    Ok(connection.ask(request.asking()).await?.without_asking())
}
