//! Asks whether a master answers, for the proxy's health checks.

use std::sync::Arc;

use super::upstream::connect_to;
use super::{Link, Setup, Upstream};
use crate::Error;
use crate::connection::{Address, Request, Settings};
use crate::resp::Reply;
use crate::topology::Node;

/// Keeps its connection between questions, so that each costs the server one PING.
pub struct Probe {
    settings: Arc<Settings>,
    node: Arc<Node>,
    link: Option<Link>,
}

impl Probe {
    /// One for each master that the server has now. It takes those of `earlier` that it can.
    #[must_use]
    pub fn for_masters(upstream: &Upstream, mut earlier: Vec<Self>) -> Vec<Self> {
        let probe = |node| match earlier.iter().position(|probe| probe.node == node) {
            Some(place) => earlier.swap_remove(place),
            None => Self { settings: upstream.topology.settings.clone(), node, link: None },
        };
        upstream.masters().into_iter().map(probe).collect()
    }

    /// The master's address, unless the Sentinels name none.
    #[must_use]
    pub fn master(&self) -> Option<String> {
        let known = self.link.as_ref().map(|link| &link.address).or(self.node.address());
        known.cloned().or_else(|| self.node.glance().0).as_ref().map(Address::to_string)
    }

    /// A master that only wants another login, or more rights, has answered.
    ///
    /// # Errors
    /// If it cannot be reached, is silent, or runs nobody's commands.
    pub async fn ask(&mut self) -> Result<(), Error> {
        // The loss of the old connection says nothing about the server.
        if let Some(link) = self.link.take()
            && self.ping(link).await.is_ok()
        {
            return Ok(());
        }
        let setup = Setup { logs_in: true, ..Setup::default() };
        let link = connect_to(&self.settings, &self.node, &setup, None).await?;
        self.ping(link).await
    }

    async fn ping(&mut self, mut link: Link) -> Result<(), Error> {
        let replies = link.ask(&Request::of(["PING"]), self.settings.timeout).await?;
        let outages = ["LOADING", "BUSY", "MASTERDOWN", "DENIED", "ERR max number of clients"];
        let is_outage =
            |line: &&[u8]| outages.iter().any(|start| line.starts_with(start.as_bytes()));
        let refusal = replies.first().and_then(|reply| Reply::new(reply).as_error());
        if let Some(line) = refusal.filter(is_outage) {
            return Err(Error::refused("PING", line));
        }
        self.link = Some(link);
        Ok(())
    }
}
