//! Asks whether a master answers, for the proxy's health checks.

use super::{Link, Setup, Upstream};
use crate::Error;
use crate::connection::{Address, Request};
use crate::resp::Reply;

/// Keeps its connection between questions, so that each costs the server one PING.
pub struct Probe {
    upstream: Upstream,
    link: Option<Link>,
}

impl Probe {
    #[must_use]
    pub fn new(upstream: Upstream) -> Self {
        Self { upstream, link: None }
    }

    /// The master's address, unless the Sentinels name none.
    #[must_use]
    pub fn master(&self) -> Option<String> {
        let node = self.upstream.0.first_seed();
        let linked = self.link.as_ref().map(|link| &link.address);
        linked
            .or(node.address())
            .cloned()
            .or_else(|| node.glance().0)
            .as_ref()
            .map(Address::to_string)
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
        let link = self.upstream.connect_to_log_in(&Setup::default(), None).await?;
        self.ping(link).await
    }

    async fn ping(&mut self, mut link: Link) -> Result<(), Error> {
        let replies = link.ask(&Request::of(["PING"]), self.upstream.0.settings.timeout).await?;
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
