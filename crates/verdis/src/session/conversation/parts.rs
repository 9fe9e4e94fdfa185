//! Splits a command whose keys are in several slots, and joins the replies to its parts. It also
//! shows a Cluster client one node, the proxy, which has all slots.

use std::collections::HashMap;
use std::net::SocketAddr;

use bytes::Bytes;

use super::Conversation;
use super::units::Unit;
use crate::connection::Request;
use crate::resp::{Arguments, Frames, Reply, encode_header, encode_string, uppercase};
use crate::session::shape;
use crate::topology::{SLOTS, slot_of};
use crate::verdict::SessionError;

const NO_ADDRESS: &[u8] = b"ERR a Cluster client must reach the proxy by TCP";

#[derive(Debug)]
pub(super) enum Part {
    Earlier,
    Last(Box<Join>),
}

/// How the replies to the parts become the client's reply.
#[derive(Debug)]
pub(super) enum Join {
    /// Each key's value is the next of this part.
    Values(Vec<usize>),
    Count,
    Deleted,
    /// Unless the server has refused the command, this is the reply.
    Replace(Vec<u8>),
}

impl Conversation {
    /// Where the client has reached the proxy.
    pub fn set_address(&mut self, address: Option<SocketAddr>) {
        self.address = address;
    }

    pub(super) fn add_lone_command(&mut self, command: Bytes) {
        let parts = self.session.rules.hides_cluster.then(|| self.split(&command)).flatten();
        let Some((mut parts, join)) = parts else { return self.add_unit(Unit::Command(command)) };
        let last = parts.pop().unwrap_or(command);
        parts.into_iter().for_each(|part| self.add_unit(Unit::Part(part, Part::Earlier)));
        self.add_unit(Unit::Part(last, Part::Last(Box::new(join))));
    }

    fn split(&self, command: &Bytes) -> Option<(Vec<Bytes>, Join)> {
        let mut words = Arguments::new(command);
        let (name, mut buffer) = (words.next()?, [0; 48]);
        let join = match (uppercase(name, &mut buffer), words.len()) {
            (b"MGET", 2..) => Join::Values,
            (b"EXISTS" | b"TOUCH", 2..) => |_| Join::Count,
            (b"DEL" | b"UNLINK", 2..) => |_| Join::Deleted,
            (b"CLUSTER", 1) => {
                let reply = one_node(words.next()?, self.address, self.is_resp3())?;
                return Some((vec![command.clone()], Join::Replace(reply)));
            }
            _ => return None,
        };
        let (mut parts, mut by_slot) = (Vec::new(), HashMap::new());
        let places = words.map(|key| {
            let place = *by_slot.entry(slot_of(key)).or_insert(parts.len());
            if place == parts.len() {
                parts.push(vec![name]);
            }
            parts[place].push(key);
            place
        });
        let join = join(places.collect());
        let parts = parts.into_iter().map(|words| Request::of(words).wire.into());
        (parts.len() > 1).then(|| (parts.collect(), join))
    }
}

impl Join {
    /// Appends the reply for these, which are one per part.
    pub(super) fn write(&self, replies: &[u8], out: &mut Vec<u8>) {
        let replies = Frames::new(replies);
        let errors = replies.clone().filter_map(Reply::as_error);
        let unknown = errors.clone().find(|line| line.starts_with(b"UNKNOWN"));
        let has_run = replies.clone().any(|reply| reply.as_error().is_none());
        match (self, unknown.or(errors.clone().next())) {
            (Self::Deleted, Some(line)) if has_run && unknown.is_none() => {
                let start = SessionError::Unknown.opening().as_bytes();
                shape::error(&[start, b": it ran for only some of its keys: ", line].concat(), out);
            }
            (_, Some(line)) => shape::error(line, out),
            (Self::Values(places), None) => {
                let mut parts: Vec<_> = replies.map(Reply::elements).collect();
                encode_header(out, b'*', places.len());
                for &place in places {
                    let value = parts.get_mut(place).and_then(Iterator::next);
                    out.extend_from_slice(value.map_or(shape::NOT_KEPT, Reply::raw));
                }
            }
            (Self::Count | Self::Deleted, None) => {
                let sum = replies.filter_map(Reply::as_int).fold(0, i64::saturating_add);
                out.extend_from_slice(format!(":{sum}\r\n").as_bytes());
            }
            (Self::Replace(reply), None) => out.extend_from_slice(reply),
        }
    }
}

/// The reply to a CLUSTER command that would name the nodes.
fn one_node(subcommand: &[u8], address: Option<SocketAddr>, is_resp3: bool) -> Option<Vec<u8>> {
    let mut buffer = [0; 48];
    let subcommand = uppercase(subcommand, &mut buffer);
    if !matches!(subcommand, b"SLOTS" | b"SHARDS" | b"NODES" | b"MYID") {
        return None;
    }
    let Some(address) = address else { return Some(shape::refused(None, NO_ADDRESS)) };
    let (host, port, last) = (address.ip().to_canonical().to_string(), address.port(), SLOTS - 1);
    let id = &blake3::hash(address.to_string().as_bytes()).to_hex()[..40];
    let text = |text: &str| {
        let mut frame = Vec::new();
        encode_string(&mut frame, text.as_bytes());
        String::from_utf8_lossy(&frame).into_owned()
    };
    let map = |fields: &[(&str, String)]| {
        let (kind, len) = if is_resp3 { ('%', fields.len()) } else { ('*', fields.len() * 2) };
        let fields: String = fields.iter().map(|(name, value)| text(name) + value).collect();
        format!("{kind}{len}\r\n{fields}")
    };
    let range = format!(":0\r\n:{last}\r\n");
    let reply = match subcommand {
        b"SLOTS" => format!("*1\r\n*3\r\n{range}*3\r\n{}:{port}\r\n{}", text(&host), text(id)),
        b"NODES" => {
            text(&format!("{id} {host}:{port}@0 myself,master - 0 0 1 connected 0-{last}\n"))
        }
        b"MYID" => text(id),
        _ => {
            let node = map(&[
                ("id", text(id)),
                ("port", format!(":{port}\r\n")),
                ("ip", text(&host)),
                ("endpoint", text(&host)),
                ("role", text("master")),
                ("replication-offset", ":0\r\n".to_owned()),
                ("health", text("online")),
            ]);
            let shard = [("slots", format!("*2\r\n{range}")), ("nodes", format!("*1\r\n{node}"))];
            format!("*1\r\n{}", map(&shard))
        }
    };
    Some(reply.into_bytes())
}
