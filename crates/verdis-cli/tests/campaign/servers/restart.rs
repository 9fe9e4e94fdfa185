//! Crashes of the lone server, and of replicas.

use std::fs::{self, File};
use std::path::PathBuf;

use memchr::memmem::rfind;

use super::network::Link;
use super::{LOG_FILE, Node, Servers, Topology};

impl Servers {
    /// Kills the lone server. It comes back with every write that it answered.
    pub(crate) fn restart(&mut self) {
        restart_with_log_of(&mut self.nodes[0], usize::MAX);
    }

    /// Kills the lone server, and brings it back without the writes made during `lag`.
    pub(crate) fn restart_from_older_log(&mut self, lag: impl FnOnce()) {
        let length = fs::metadata(log_file(&self.nodes[0])).unwrap().len();
        lag();
        self.nodes[0].shut_out_clients();
        let newer = self.contents(0);
        let undone = restart_with_log_of(&mut self.nodes[0], length as usize);
        let older = self.contents(0);
        self.losses.add(newer, &older, &undone);
        self.nodes[0].admit_clients();
    }

    /// Kills a replica of the master of `tag`. After `outage` it comes back empty.
    pub(crate) fn kill_replica(&mut self, tag: usize, number: usize, outage: impl FnOnce()) {
        let shard = &self.shards[self.owners[tag]];
        let (master, replica) = (shard.master, shard.replicas[number]);
        // Its configuration file may make it a master at first.
        self.nodes[replica].shut_out_clients();
        self.nodes[replica].server.kill();
        outage();
        self.nodes[replica].server.restart();
        if self.topology == Topology::Sentinel {
            self.nodes[replica].follow(&self.nodes[master]);
        }
        self.nodes[replica].admit_clients();
    }

    pub(crate) fn delay_replica(&self, tag: usize, number: usize, link: Link, wait: impl FnOnce()) {
        self.replica_of(tag, number).set_link(link);
        wait();
        self.replica_of(tag, number).set_link(Link::SOUND);
    }
}

/// Keeps at most `length` bytes of the log, and no part of an unfinished MULTI block. A server
/// that left such a part in its log would run it at its next start. Returns the rest.
fn restart_with_log_of(node: &mut Node, length: usize) -> Vec<u8> {
    node.server.kill();
    let bytes = fs::read(log_file(node)).unwrap();
    let kept = &bytes[..length.min(bytes.len())];
    let open = rfind(kept, b"*1\r\n$5\r\nMULTI\r\n");
    let end = open.filter(|_| open > rfind(kept, b"*1\r\n$4\r\nEXEC\r\n")).unwrap_or(kept.len());
    File::options().write(true).open(log_file(node)).unwrap().set_len(end as u64).unwrap();
    node.server.restart();
    bytes[end..].to_vec()
}

/// From Redis 7.0 on, the log is one of several files in a folder.
fn log_file(node: &Node) -> PathBuf {
    let part = node.server.folder().join(format!("appendonlydir/{LOG_FILE}.1.incr.aof"));
    if part.exists() { part } else { node.server.folder().join(LOG_FILE) }
}
