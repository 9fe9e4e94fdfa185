//! Which streams a replay reads: one, a list, or those that match a pattern.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::batch::KeyScan;
use crate::context::Context;
use crate::streams::entry::digest;
use crate::verdict::Error;

/// Every checkpoint holds a record of each stream, and is written with every page.
pub(super) const MAX_STREAMS: usize = 10_000;

#[derive(Clone, Debug)]
pub(crate) enum Selection {
    One(Vec<u8>),
    Listed(BTreeSet<Vec<u8>>),
    Matching { pattern: Vec<u8>, except: Vec<Vec<u8>> },
}

impl Selection {
    pub(crate) fn listed(keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self::Listed(keys.into_iter().map(|key| key.as_ref().to_vec()).collect())
    }

    pub(crate) fn matching(pattern: &[u8]) -> Self {
        Self::Matching { pattern: pattern.to_vec(), except: Vec::new() }
    }

    /// The key of a replay of one stream, whose lines and checkpoint do not name it.
    pub(super) fn only(&self) -> Option<&[u8]> {
        if let Self::One(key) = self { Some(key) } else { None }
    }

    pub(super) fn lists(&self, key: &[u8]) -> bool {
        self.only() == Some(key) || matches!(self, Self::Listed(keys) if keys.contains(key))
    }

    pub(super) fn is_pattern(&self) -> bool {
        matches!(self, Self::Matching { .. })
    }

    /// The order in which keys were listed does not count.
    pub(super) fn identity(&self) -> String {
        match self {
            Self::One(key) => digest([key.as_slice()]),
            Self::Listed(keys) => {
                digest([b"listed".as_slice()].into_iter().chain(keys.iter().map(Vec::as_slice)))
            }
            Self::Matching { pattern, .. } => digest([b"matching".as_slice(), pattern]),
        }
    }

    /// The keys as they are now, in the order in which equal ids are delivered.
    pub(super) async fn keys(&self, context: &Arc<Context>) -> Result<BTreeSet<Vec<u8>>, Error> {
        let (pattern, except) = match self {
            Self::One(key) => return Ok([key.clone()].into()),
            Self::Listed(keys) => return check_count(keys.len()).map(|()| keys.clone()),
            Self::Matching { pattern, except } => (pattern, except),
        };
        let routes = context.topology.routes().await?;
        routes.require([6, 0, 0], "a pattern of streams needs Redis 6.0 or later")?;
        let trails = context.audit.key_prefix().as_bytes();
        let is_wanted = |key: &Vec<u8>| {
            !except.contains(key) && (!key.starts_with(trails) || pattern.starts_with(trails))
        };
        // One scan of a Cluster misses a key that moves to a node that it has already scanned.
        let scans = if routes.has_one_address() { 1 } else { 2 };
        let mut keys = BTreeSet::new();
        for _ in 0..scans {
            let mut scan = KeyScan::of_streams(context.clone(), pattern);
            while let Some(key) = scan.next().await {
                keys.extend(Some(key?).filter(is_wanted));
                check_count(keys.len())?;
            }
        }
        Ok(keys)
    }
}

pub(super) fn check_count(streams: usize) -> Result<(), Error> {
    if streams > MAX_STREAMS {
        return Err(Error::invalid(format_args!(
            "one job reads at most {MAX_STREAMS} streams; share them among several jobs"
        )));
    }
    Ok(())
}
