//! Moves slots between the masters of a Cluster, a few keys at a time.

use std::collections::BTreeSet;

use fastrand::Rng;
use testkit::cmd;
use verdis::redis::Value;

use super::{Node, Servers, poll};
use crate::layout::{self, TAGS};

impl Node {
    pub(super) fn id(&self) -> String {
        self.insist("CLUSTER MYID")
    }

    fn slot_of(&self, tag: usize) -> u16 {
        self.insist(&format!("CLUSTER KEYSLOT {}", layout::counter(tag)))
    }

    /// The id, epoch and slots of each master that has slots, as this node sees them.
    fn view(&self) -> BTreeSet<Vec<String>> {
        let members: String = self.insist("CLUSTER NODES");
        let rows = members.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let pick = |row: Vec<&str>| [&[row[0], row[6]], &row[8..]].concat().join(" ");
        let owners = rows.filter(|row| row.len() > 8).map(pick);
        owners.map(|row| row.split(' ').map(str::to_owned).collect()).collect()
    }
}

impl Servers {
    /// A node that has missed an epoch would not outbid it, and lose the slots that it takes over.
    pub(super) fn wait_for_slot_owners(&self) {
        let masters: BTreeSet<_> = self.shards.iter().map(|s| self.nodes[s.master].id()).collect();
        poll("all nodes agree on the slots' owners", || {
            let views: Vec<_> = self.nodes.iter().map(Node::view).collect();
            let epochs: BTreeSet<_> = views[0].iter().map(|row| &row[1]).collect();
            views.iter().all(|view| *view == views[0])
                && views[0].iter().map(|row| &row[0]).eq(&masters)
                && epochs.len() == masters.len()
        });
    }

    /// Moves the slots of some tags to one master. `pause` is called while they are on their way.
    pub(crate) fn reshard(&mut self, random: &mut Rng, pause: impl Fn()) {
        self.wait_for_slot_owners();
        let to = (self.owners[random.usize(..TAGS)] + random.usize(1..3)) % 3;
        let tags = random.choose_multiple((0..TAGS).filter(|&tag| self.owners[tag] != to), 2);
        let target = &self.nodes[self.shards[to].master];
        let moves: Vec<_> = tags.iter().map(|&t| (target.slot_of(t), self.master_of(t))).collect();
        for (slot, source) in &moves {
            target.insist::<Value>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", source.id()));
            source.insist::<Value>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", target.id()));
        }
        pause();
        for (slot, source) in &moves {
            move_keys(*slot, source, target, &mut random.fork());
        }
        pause();
        for (slot, source) in &moves {
            let assign = format!("CLUSTER SETSLOT {slot} NODE {}", target.id());
            [target, source].iter().for_each(|node| _ = node.insist::<Value>(&assign));
        }
        tags.iter().for_each(|&tag| self.owners[tag] = to);
    }
}

fn move_keys(slot: u16, source: &Node, target: &Node, random: &mut Rng) {
    loop {
        let count = [1, 1, 8, 200][random.usize(..4)];
        let keys: Vec<Vec<u8>> = source.insist(&format!("CLUSTER GETKEYSINSLOT {slot} {count}"));
        if keys.is_empty() {
            return;
        }
        let mut migrate = cmd(&format!("MIGRATE 127.0.0.1 {}", target.server.port()));
        migrate.arg("").arg(0).arg(60_000).arg("KEYS").arg(keys);
        // BUSYKEY would mean that something made one key on both nodes.
        if let Err(error) = source.server.try_query::<()>(&migrate) {
            assert!(error.to_string().contains("luster"), "MIGRATE: {error}");
        }
    }
}
