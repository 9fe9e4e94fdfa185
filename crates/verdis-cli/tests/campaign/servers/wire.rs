//! The faults that wait on the way between clients and servers. All relays of an epoch share them.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::sync::watch;

use super::network::Network;

/// Where a connection is cut.
#[derive(Clone, Debug)]
pub(crate) enum Point {
    /// Before the next command of this name, also inside a script's arguments.
    Command(&'static str),
    /// Before the next string in a reply that starts like this.
    InReply(&'static str),
    RequestBytes(usize),
    ReplyBytes(usize),
}

/// What becomes of the requests from that point on. The client gets no reply to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rest {
    Dropped,
    Delivered,
    /// They are delivered, and the connection stays open until the client leaves.
    Stalled,
    /// They are delivered, and the server's side stays open until the next [`Wire::release`].
    Orphaned,
    Delayed(Duration),
    /// They are delivered at the next [`Wire::release`].
    Held,
}

#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub(crate) point: Point,
    pub(crate) rest: Rest,
    /// Ends the connection with a TCP reset, and not with an orderly close.
    pub(crate) resets: bool,
}

#[derive(Default)]
pub(crate) struct Wire {
    armed: Mutex<Option<Cut>>,
    /// Bytes pass in pieces of this size, unless it is 0.
    pub(crate) slice_bytes: AtomicUsize,
    /// Asks for no new cuts, since a cut would move a client that fails to move by itself.
    pub(crate) is_spared: AtomicBool,
    pub(super) releases: watch::Sender<()>,
    pub(super) network: Network,
}

impl Wire {
    pub(crate) fn arm(&self, cut: Cut) {
        *self.armed.lock().unwrap() = Some(cut);
    }

    pub(crate) fn is_armed(&self) -> bool {
        self.armed.lock().unwrap().is_some()
    }

    /// Returns whether the cut had fired.
    pub(crate) fn disarm(&self) -> bool {
        self.armed.lock().unwrap().take().is_none()
    }

    pub(crate) fn release(&self) {
        self.releases.send_replace(());
    }

    pub(super) fn slice(&self) -> usize {
        Some(self.slice_bytes.load(SeqCst)).filter(|&bytes| bytes > 0).unwrap_or(usize::MAX)
    }

    /// If the armed cut falls into these bytes, takes it and says how many still pass.
    pub(super) fn cut_in(&self, bytes: &[u8], is_request: bool) -> Option<(usize, Cut)> {
        let mut armed = self.armed.lock().unwrap();
        let passing = match (&mut armed.as_mut()?.point, is_request) {
            (Point::Command(name), true) | (Point::InReply(name), false) => {
                memchr::memmem::find(bytes, format!("\r\n{name}").as_bytes())?
            }
            (Point::RequestBytes(left), true) | (Point::ReplyBytes(left), false) => {
                if *left >= bytes.len() {
                    *left -= bytes.len();
                    return None;
                }
                *left
            }
            _ => return None,
        };
        Some((passing, armed.take()?))
    }
}
