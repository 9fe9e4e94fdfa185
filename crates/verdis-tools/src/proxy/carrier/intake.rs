//! Which of a client's commands are taken, and how fast.

use std::time::Instant;

use bytes::Bytes;
use verdis::internal::Acceptance;
use verdis::upstream::arguments;

use super::{Carrier, End, UNREAD_BYTES};
use crate::proxy::requests::TOO_LARGE;

/// The most commands and bytes that are in the session at once, but for one large command or block.
const WINDOW_COMMANDS: usize = 2048;
const WINDOW_BYTES: usize = 1 << 20;
/// How far a client is read ahead of its session, as long as it reads its replies.
const READ_AHEAD_BYTES: usize = 64 << 10;
/// What a queued command costs besides its bytes.
const QUEUED_BYTES: usize = 32;

#[derive(Debug)]
pub(super) enum Intake {
    Open,
    /// Commands are only counted, and each gets this error. Then the connection closes.
    Refusing {
        owed: u64,
        error: &'static str,
    },
    /// Nothing more is read. The connection closes after the last reply and these bytes.
    Closed(Bytes),
}

impl Carrier {
    pub(in crate::proxy) fn wants_requests(&self) -> bool {
        let is_stuck = self.replies.len() >= UNREAD_BYTES.min(self.limits.buffer_bytes);
        let limit = if is_stuck { self.limits.buffer_bytes } else { READ_AHEAD_BYTES };
        !self.has_hung_up
            && !matches!(self.intake, Intake::Closed(_))
            && (!self.has_backlog || self.requests.buffered() < limit)
    }

    /// Whether [`take_commands`](Self::take_commands) could do more than it last did.
    pub(super) fn can_take_more(&self) -> bool {
        let is_open = matches!(self.intake, Intake::Open);
        self.has_backlog && (!is_open || (!self.is_busy() && self.wants_frames()))
    }

    pub(super) fn take_commands(&mut self, now: Instant) {
        if self.conversation.is_idle() {
            (self.taken_commands, self.taken_bytes) = (0, 0);
        }
        let before = self.taken_commands;
        if self.leaves_by.is_some_and(|moment| now >= moment)
            && matches!(self.intake, Intake::Open)
            && !self.pipeline.is_flowing()
        {
            self.intake = Intake::Closed(Bytes::new());
        }
        while self.has_backlog {
            match self.intake {
                Intake::Closed(_) => self.has_backlog = false,
                Intake::Open if !self.has_room() => break,
                _ => match (self.requests.next_command(), &mut self.intake) {
                    (Ok(Some(_)), Intake::Refusing { owed, .. }) => *owed += 1,
                    (Ok(Some(command)), _) => self.take(command),
                    (Ok(None), _) => self.has_backlog = false,
                    (Err(why), _) => self.refuse_protocol(why),
                },
            }
        }
        if self.taken_commands > before {
            self.shared.counters.commands.add((self.taken_commands - before) as u64);
            self.note_transaction();
        }
    }

    fn has_room(&self) -> bool {
        self.foreign.is_none()
            && !self.subscriptions.is_waiting()
            && self.taken_commands < WINDOW_COMMANDS
            && self.taken_bytes < WINDOW_BYTES
            && self.wants_frames()
            // A RESET may be on its way, which decides how the next command must go.
            && (!self.subscriptions.any() || self.conversation.is_resp3() || self.conversation.is_idle())
    }

    fn take(&mut self, command: Bytes) {
        self.taken_commands += 1;
        self.taken_bytes += command.len();
        if self.conversation.is_in_transaction() {
            self.block_bytes += command.len() + QUEUED_BYTES;
        } else {
            self.block_bytes = 0;
        }
        if self.block_bytes > self.limits.request_bytes {
            self.refuse_protocol(TOO_LARGE);
        } else if self.subscriptions.confines(&command, self.conversation.is_resp3())
            || self.conversation.push(command.clone()) == Acceptance::Foreign
        {
            self.foreign = Some(command);
        }
    }

    fn refuse_protocol(&mut self, why: &str) {
        tracing::info!("a client is closed for a protocol error: {why}");
        self.intake = Intake::Closed(format!("-ERR Protocol error: {why}\r\n").into());
    }

    /// Deals with the command that the session did not take, now that all before it are answered.
    pub(super) fn send_foreign(&mut self, wire: Option<&mut Vec<u8>>) {
        let Some(command) = self.foreign.take() else { return };
        let words: Vec<_> = arguments(&command).take(3).map(<[u8]>::to_ascii_uppercase).collect();
        let is_paired = words[0].ends_with(b"SUBSCRIBE")
            || words == [&b"CLIENT"[..], b"REPLY", b"ON"]
            || self.subscriptions.confines(&command, self.conversation.is_resp3());
        match wire {
            _ if words[0] == b"QUIT" => {
                self.intake = Intake::Closed(Bytes::from_static(b"+OK\r\n"))
            }
            Some(wire) if is_paired => self.subscriptions.send(&command, wire),
            Some(_) => self.end = Some(End::Relay(command)),
            None => self.foreign = Some(command),
        }
    }

    /// Gives what follows the last real reply of a connection that is ending.
    pub(super) fn say_last_words(&mut self, now: Instant) {
        match &mut self.intake {
            Intake::Open => {}
            Intake::Closed(words) => self.replies.extend_from_slice(&std::mem::take(words)),
            Intake::Refusing { owed, error } if self.replies.len() < UNREAD_BYTES => {
                while *owed > 0 && self.replies.len() < UNREAD_BYTES {
                    self.replies.extend_from_slice(error.as_bytes());
                    *owed -= 1;
                }
                self.leave(now);
            }
            Intake::Refusing { .. } => {}
        }
    }
}
