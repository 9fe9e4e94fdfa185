//! A snapshot of which node owns which slot.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::{Node, SLOTS, slot_of};
use crate::connection::{info_field, lock};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

enum SlotLayout {
    /// One server. Every key counts as slot 0.
    Single,
    /// One address that spreads keys over shards by their hash tags.
    Sharded,
    /// An index into `masters` per slot. An unowned slot points at a node that will say so.
    Cluster(Vec<u16>),
}

pub(crate) struct Routes {
    /// Never empty.
    masters: Vec<Arc<Node>>,
    replicas: Vec<Arc<Node>>,
    /// The masters that have a replica.
    backed: Vec<Arc<Node>>,
    digest: OnceLock<u64>,
    layout: SlotLayout,
    /// The Cluster's epoch, which each failover raises. `None` if the node would not tell.
    pub(super) epoch: Option<u64>,
    stale: AtomicBool,
    /// Of the node that was asked. All zero if it would not tell.
    version: [u32; 3],
}

impl Routes {
    pub(super) fn single(node: Arc<Node>, version: [u32; 3], is_sharded: bool) -> Self {
        Self {
            masters: vec![node],
            replicas: Vec::new(),
            backed: Vec::new(),
            digest: OnceLock::new(),
            layout: if is_sharded { SlotLayout::Sharded } else { SlotLayout::Single },
            epoch: None,
            stale: AtomicBool::new(false),
            version,
        }
    }

    /// Reads the reply of `CLUSTER SLOTS`.
    pub(super) fn cluster(
        slots: Reply<'_>,
        epoch: Option<u64>,
        version: [u32; 3],
        node: impl Fn(&str, u16) -> Arc<Node>,
    ) -> Result<Self, Error> {
        let (mut masters, mut replicas, mut backed) = (Vec::new(), Vec::new(), Vec::new());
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
            span.fill(u16::try_from(place(&mut masters, master.clone())).unwrap_or(0));
            for replica in members {
                place(&mut replicas, replica);
                place(&mut backed, master.clone());
            }
        }
        if masters.is_empty() {
            return Err(Error::new(Cause::Unreachable, "the cluster has no slots assigned"));
        }
        let layout = SlotLayout::Cluster(owners);
        let (stale, digest) = Default::default();
        Ok(Self { masters, replicas, backed, digest, layout, epoch, stale, version })
    }

    /// Whether keys have slots: on a Cluster, and on an endpoint that shards behind one address.
    pub(crate) fn is_cluster(&self) -> bool {
        !matches!(self.layout, SlotLayout::Single)
    }

    /// Whether all commands go to one address, so that there are no redirects to follow.
    pub(crate) fn has_one_address(&self) -> bool {
        !matches!(self.layout, SlotLayout::Cluster(_))
    }

    pub(crate) fn is_older_than(&self, version: [u32; 3]) -> bool {
        self.version != [0; 3] && self.version < version
    }

    /// Fails with `message` on a server that is older than `version`.
    pub(crate) fn require(&self, version: [u32; 3], message: &str) -> Result<(), Error> {
        if self.is_older_than(version) {
            Err(Error::new(Cause::Unsupported, message))
        } else {
            Ok(())
        }
    }

    /// Whether another server can take over from a master: on a Cluster, and behind Sentinel.
    pub(crate) fn fails_over(&self) -> bool {
        !self.has_one_address() || self.masters[0].address().is_none()
    }

    /// Whether a write that a replica has just refused could reach a master on another try.
    pub(crate) fn may_find_master(&self) -> bool {
        self.fails_over() || lock(&self.masters[0].role).may_lead_to_master(Instant::now())
    }

    pub(crate) fn slot(&self, key: &[u8]) -> u16 {
        if self.is_cluster() { slot_of(key) } else { 0 }
    }

    /// The slot as it appears in the names of stored keys: only on a Cluster.
    pub(crate) fn tag(&self, slot: u16) -> Option<u16> {
        self.is_cluster().then_some(slot)
    }

    pub(crate) fn owner(&self, slot: u16) -> &Arc<Node> {
        let SlotLayout::Cluster(owners) = &self.layout else { return &self.masters[0] };
        &self.masters[owners.get(usize::from(slot)).map_or(0, |&index| usize::from(index))]
    }

    pub(crate) fn slots_of<'a>(&'a self, node: &'a Arc<Node>) -> impl Iterator<Item = u16> + 'a {
        (0..if self.is_cluster() { SLOTS } else { 1 }).filter(move |&slot| self.owner(slot) == node)
    }

    pub(crate) fn masters(&self) -> &[Arc<Node>] {
        &self.masters
    }

    pub(crate) fn has_replica(&self, master: &Arc<Node>) -> bool {
        self.backed.contains(master)
    }

    /// The same in any process for the same masters and slots.
    pub(crate) fn digest(&self) -> u64 {
        *self.digest.get_or_init(|| {
            let mut bytes: Vec<_> =
                self.masters.iter().flat_map(|master| master.to_string().into_bytes()).collect();
            if let SlotLayout::Cluster(owners) = &self.layout {
                bytes.extend(owners.iter().flat_map(|owner| owner.to_le_bytes()));
            }
            blake3::hash(&bytes).as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
        })
    }

    pub(super) fn members(&self) -> Vec<Arc<Node>> {
        self.masters.iter().chain(&self.replicas).cloned().collect()
    }

    /// Has the next user of the topology fetch the slot map again.
    pub(crate) fn mark_stale(&self) {
        self.stale.store(!self.has_one_address(), Ordering::Relaxed);
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.stale.load(Ordering::Relaxed)
    }
}

/// Reads the reply of `CLUSTER INFO`.
pub(super) fn parse_epoch(info: Reply<'_>) -> Option<u64> {
    info_field(info.as_str()?, "cluster_current_epoch")?.parse().ok()
}

/// The index of `node` in `nodes`, to which it is added if it is new.
fn place(nodes: &mut Vec<Arc<Node>>, node: Arc<Node>) -> usize {
    nodes.iter().position(|known| *known == node).unwrap_or_else(|| {
        nodes.push(node);
        nodes.len() - 1
    })
}
