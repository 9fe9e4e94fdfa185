//! Sends Verdis's own harmless requests, following redirects and riding out faults.

use std::sync::Arc;

use super::{FEW_ATTEMPTS, Node, Routes, Topology, first_answer, is_from_replica};
use crate::connection::{Budget, Delivery, Purpose, Request, Retry, Traffic};
use crate::verdict::{Cause, Error, Failure, Refusal};

/// Where a node said to go, for one attempt.
#[derive(Clone)]
pub(crate) struct Redirect {
    pub(crate) node: Arc<Node>,
    pub(crate) asking: bool,
}

impl Routes {
    /// Where a node said to go, or else the slot's owner.
    pub(crate) fn destination(&self, slot: u16, redirect: Option<Redirect>) -> Redirect {
        redirect.unwrap_or_else(|| Redirect { node: self.owner(slot).clone(), asking: false })
    }
}

impl Topology {
    /// Learns from a refusal by `from`, and returns the node that it points to, if any.
    pub(crate) fn apply_refusal(
        &self,
        routes: &Routes,
        from: &Node,
        refusal: &Refusal,
    ) -> Option<Redirect> {
        let (address, asking) = match refusal {
            Refusal::Ask(address) => (address, true),
            Refusal::Moved(address) => {
                routes.mark_stale();
                (address, false)
            }
            Refusal::NotMaster | Refusal::Unsettled => {
                routes.mark_stale();
                if *refusal == Refusal::NotMaster && routes.has_one_address() {
                    from.leave_replica();
                } else if from.address().is_none() {
                    from.retire_connections();
                }
                return None;
            }
            Refusal::NoScript | Refusal::NotReady => return None,
        };
        Some(Redirect { node: self.named(routes, from, address)?, asking })
    }

    /// The node that `by` means by `address` in a redirect.
    pub(crate) fn named(&self, routes: &Routes, by: &Node, address: &str) -> Option<Arc<Node>> {
        let (host, port) = address.rsplit_once(':')?;
        let address = by.address()?.peer(host, port.parse().ok()?);
        (!routes.has_one_address()).then(|| self.node(address))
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
        self.ask_tracking_loss(slot, purpose, request, retry, &mut false).await
    }

    /// As [`ask_for`](Self::ask_for). Sets `was_lost` if a copy may have run without an answer.
    pub(crate) async fn ask_tracking_loss(
        &self,
        slot: u16,
        purpose: Purpose,
        request: &Request,
        retry: Retry,
        was_lost: &mut bool,
    ) -> Result<Delivery, Error> {
        let (mut budget, mut malformed) = (None, 0);
        let mut redirect: Option<Redirect> = None;
        loop {
            let routes = self.routes().await?;
            let Redirect { node, asking } = routes.destination(slot, redirect.take());
            let answer = match node.shared_for(purpose).await {
                Ok(connection) => {
                    let request = if asking { request.asking() } else { request.clone() };
                    let answer = connection.ask(request).await;
                    *was_lost |= answer.as_ref().is_err_and(|error| error.cause().is_transient());
                    answer.map(|delivery| if asking { delivery.without_asking() } else { delivery })
                }
                Err(error) => Err(error),
            };
            let error = match answer {
                Ok(delivery) => {
                    let refused = delivery.errors().find_map(|line| {
                        let refusal = Failure::of_own_step(line).refusal()?;
                        can_pass(&refusal, &routes).then_some((line, refusal))
                    });
                    let Some((line, refusal)) = refused else {
                        if delivery.errors().any(is_from_replica) {
                            self.apply_refusal(&routes, &node, &Refusal::NotMaster);
                        }
                        return Ok(delivery);
                    };
                    redirect = self.apply_refusal(&routes, &node, &refusal);
                    Error::refused("the request", line)
                }
                Err(error) if error.cause().is_transient() => {
                    // Most likely the reply is above the size limit, and would be so again.
                    malformed += u32::from(error.cause() == Cause::Protocol);
                    let is_page = matches!(purpose.traffic, Traffic::Pages { .. });
                    if malformed >= if is_page { 1 } else { FEW_ATTEMPTS } {
                        return Err(error);
                    }
                    routes.mark_stale();
                    if retry.ends_at_timeout && error.cause() == Cause::Timeout {
                        return Err(error);
                    }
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
        first_answer(routes.masters().iter().map(|node| node.ask(request)).collect()).await
    }
}

/// Whether the same request could be accepted later, or by another node.
fn can_pass(refusal: &Refusal, routes: &Routes) -> bool {
    match refusal {
        Refusal::Moved(_) | Refusal::Ask(_) => !routes.has_one_address(),
        Refusal::NotMaster => routes.may_find_master(),
        Refusal::NoScript => false,
        Refusal::Unsettled | Refusal::NotReady => true,
    }
}
