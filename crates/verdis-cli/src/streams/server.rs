//! A Redis server that is read or written, and whether two of them are the same.

use verdis::{Client, ClientBuilder, Receipts};
use verdis_jobs::{Error, Target};

use crate::exit::Failure;
use crate::server::{DurabilityArgs, ServerArgs};

#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) client: Client,
    flags: ServerArgs,
    receipts: Receipts,
    durability: DurabilityArgs,
}

impl Server {
    pub(crate) fn new(
        flags: ServerArgs,
        receipts: Receipts,
        durability: DurabilityArgs,
    ) -> Result<Self, Failure> {
        let client = durability.apply(flags.builder()?).receipts(receipts.clone()).build()?;
        Ok(Self { client, flags, receipts, durability })
    }

    /// The server at `url`, or without one this server.
    pub(crate) fn or_at(&self, url: Option<&str>) -> Result<Self, Failure> {
        match url {
            Some(url) => {
                Self::new(self.flags.for_url(url), self.receipts.clone(), self.durability.clone())
            }
            None => Ok(self.clone()),
        }
    }

    /// How a job remembers it. A first run connects, so that a Cluster's other nodes are known.
    pub(crate) async fn describe(&self, is_first_run: bool) -> Result<Target, Error> {
        if is_first_run {
            self.client.is_cluster().await?;
        }
        self.flags.target(&self.client).map_err(|failure| Error::refused(failure.message))
    }

    pub(crate) async fn is_same(&self, other: &Self) -> Result<bool, Error> {
        let (here, there) = (self.describe(true).await?, other.describe(true).await?);
        if here.is_same(&there) || here.database != there.database {
            return Ok(here.is_same(&there));
        }
        // One server can have several addresses, as behind a proxy.
        let (own, others) = tokio::join!(self.run_ids(), other.run_ids());
        Ok(own.iter().any(|id| others.contains(id)))
    }

    /// There are none for a user who may not ask.
    async fn run_ids(&self) -> Vec<String> {
        let texts =
            verdis::internal::ask_masters(&self.client, &[&["INFO", "server"]]).await.concat();
        let lines = texts.iter().flat_map(|text| text.lines());
        lines.filter_map(|line| line.strip_prefix("run_id:")).map(str::to_owned).collect()
    }
}

/// The settings for a job's server. The credentials in `flags` go only to the server that they name.
pub(crate) fn reach(flags: &ServerArgs, server: &Target) -> Result<ClientBuilder, Error> {
    let builder = || {
        let is_named = flags.target(&flags.builder()?.build()?)?.is_same(server);
        if is_named { flags.builder() } else { flags.for_url(&server.url()).builder() }
    };
    builder().map_err(|failure| Error::refused(failure.message))
}
