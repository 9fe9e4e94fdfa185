//! A snapshot of which node owns which slot.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Node, SLOTS, slot_of};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

/// Outside a Cluster there is one node, and every key counts as slot 0.
pub(crate) struct Routes {
    /// Never empty.
    masters: Vec<Arc<Node>>,
    replicas: Vec<Arc<Node>>,
    /// An index into `masters` per slot. An unowned slot points at a node that will say so.
    owners: Option<Vec<u16>>,
    stale: AtomicBool,
    /// Of the node that was asked. All zero if it would not tell.
    version: [u32; 3],
}

impl Routes {
    pub(super) fn single(node: Arc<Node>, version: [u32; 3]) -> Self {
        Self {
            masters: vec![node],
            replicas: Vec::new(),
            owners: None,
            stale: AtomicBool::new(false),
            version,
        }
    }

    /// Reads the reply of `CLUSTER SLOTS`.
    pub(super) fn cluster(
        slots: Reply<'_>,
        version: [u32; 3],
        node: impl Fn(&str, u16) -> Arc<Node>,
    ) -> Result<Self, Error> {
        let (mut masters, mut replicas) = (Vec::new(), Vec::new());
        let mut owners = vec![0; usize::from(SLOTS)];
        for range in slots.elements() {
            let mut fields = range.elements();
            let mut bound = || usize::try_from(fields.next()?.as_int()?).ok();
            let span = bound().zip(bound()).and_then(|(first, last)| owners.get_mut(first..=last));
            let mut members = fields.filter_map(|member| {
                let mut parts = member.elements();
                let host = parts.next()?.as_str().unwrap_or_default();
                Some(node(host, u16::try_from(parts.next()?.as_int()?).ok()?))
            });
            let (span, master) =
                span.zip(members.next()).ok_or_else(|| Error::unexpected("CLUSTER SLOTS"))?;
            span.fill(u16::try_from(place(&mut masters, master)).unwrap_or(0));
            members.for_each(|replica| _ = place(&mut replicas, replica));
        }
        if masters.is_empty() {
            return Err(Error::new(Cause::Unreachable, "the cluster has no slots assigned"));
        }
        Ok(Self { masters, replicas, owners: Some(owners), stale: AtomicBool::new(false), version })
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.owners.is_some()
    }

    pub(crate) fn is_older_than(&self, version: [u32; 3]) -> bool {
        self.version != [0; 3] && self.version < version
    }

    pub(crate) fn fails_over(&self) -> bool {
        self.is_cluster() || self.masters[0].address().is_none()
    }

    pub(crate) fn slot(&self, key: &[u8]) -> u16 {
        if self.is_cluster() { slot_of(key) } else { 0 }
    }

    /// The slot as it appears in the names of stored keys: only on a Cluster.
    pub(crate) fn tag(&self, slot: u16) -> Option<u16> {
        self.is_cluster().then_some(slot)
    }

    pub(crate) fn owner(&self, slot: u16) -> &Arc<Node> {
        let index = self.owners.as_ref().and_then(|owners| owners.get(usize::from(slot)));
        &self.masters[index.map_or(0, |&index| usize::from(index))]
    }

    pub(crate) fn slots_of<'a>(&'a self, node: &'a Arc<Node>) -> impl Iterator<Item = u16> + 'a {
        (0..if self.is_cluster() { SLOTS } else { 1 })
            .filter(|&slot| Arc::ptr_eq(self.owner(slot), node))
    }

    pub(crate) fn masters(&self) -> &[Arc<Node>] {
        &self.masters
    }

    pub(super) fn members(&self) -> Vec<Arc<Node>> {
        self.masters.iter().chain(&self.replicas).cloned().collect()
    }

    /// Has the next user of the topology fetch the slot map again.
    pub(crate) fn mark_stale(&self) {
        self.stale.store(self.is_cluster(), Ordering::Relaxed);
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.stale.load(Ordering::Relaxed)
    }
}

fn place(nodes: &mut Vec<Arc<Node>>, node: Arc<Node>) -> usize {
    nodes.iter().position(|known| Arc::ptr_eq(known, &node)).unwrap_or_else(|| {
        nodes.push(node);
        nodes.len() - 1
    })
}
