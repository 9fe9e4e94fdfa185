//! Follows a connection's subscriptions. No I/O.
//!
//! A command such as UNSUBSCRIBE is answered by any number of frames. So it is sent alone, with a PING
//! after it whose reply shows where they end.

use super::{arguments, command, elements};

/// Whose business a frame is.
pub enum Addressee {
    /// A push, a message, or a frame about a subscription.
    Client,
    /// An ordinary reply.
    Session,
    /// The reply to the PING.
    Nobody,
}

/// What one connection has subscribed to.
#[derive(Debug, Default)]
pub struct Subscriptions {
    /// Channels and patterns are counted together, and shard channels apart.
    channels: i64,
    shard_channels: i64,
    /// While a command waits for its PING's reply, whether it has had a frame of its own.
    is_answered: Option<bool>,
}

impl Subscriptions {
    /// Whether it has a subscription.
    #[must_use]
    pub fn any(&self) -> bool {
        self.channels > 0 || self.shard_channels > 0
    }

    pub(super) fn has_channels(&self) -> bool {
        self.channels > 0
    }

    /// Whether a command has not had all its frames.
    #[must_use]
    pub fn is_waiting(&self) -> bool {
        self.is_answered.is_some()
    }

    /// Whether `command` must go around the session, because RESP2 lets a subscriber do next to nothing.
    #[must_use]
    pub fn confines(&self, command: &[u8], is_resp3: bool) -> bool {
        self.any()
            && !is_resp3
            && arguments(command).next().is_some_and(|name| !name.eq_ignore_ascii_case(b"RESET"))
    }

    /// Appends `request` and its PING.
    pub fn send(&mut self, request: &[u8], wire: &mut Vec<u8>) {
        wire.extend_from_slice(request);
        wire.extend_from_slice(&command(&["PING"]));
        self.is_answered = Some(false);
    }

    /// Takes the server's next frame.
    pub fn sort(&mut self, frame: &[u8], is_resp3: bool) -> Addressee {
        let is_push = frame.starts_with(b">");
        if !self.any() && !self.is_waiting() {
            return if is_push { Addressee::Client } else { Addressee::Session };
        }
        let is_notice = is_push || (!is_resp3 && frame.starts_with(b"*"));
        let kind = elements(frame).next().and_then(|kind| kind.as_bytes()).filter(|_| is_notice);
        let count = || elements(frame).last().and_then(|count| count.as_int()).unwrap_or(0);
        match (kind.unwrap_or_default(), self.is_answered) {
            (b"ssubscribe" | b"sunsubscribe", _) => self.shard_channels = count(),
            (kind, _) if kind.ends_with(b"subscribe") => self.channels = count(),
            (kind, _) if is_push || kind.ends_with(b"message") => return Addressee::Client,
            // This is the PING's reply, which is an error if the user may not send one.
            (_, Some(true)) => {
                self.is_answered = None;
                return Addressee::Nobody;
            }
            (_, Some(false)) => {}
            (_, None) => {
                if frame == b"+RESET\r\n" {
                    *self = Self::default();
                }
                return Addressee::Session;
            }
        }
        self.is_answered = self.is_answered.map(|_| true);
        Addressee::Client
    }
}
