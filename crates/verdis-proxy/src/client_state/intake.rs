//! Which of a client's commands are taken, and how fast.

use std::time::Instant;

use bytes::Bytes;
use verdis::internal::{Acceptance, is_doctors_greeting};
use verdis::internal::{arguments, command};

use super::{ClientState, End, UNREAD_BYTES};
use crate::requests::TOO_LARGE;

/// The most commands and bytes that are in the session at once, but for one large command or block.
/// That keeps a distant server busy.
const WINDOW_COMMANDS: usize = 32_768;
const WINDOW_BYTES: usize = 8 << 20;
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

impl ClientState {
    pub(crate) fn wants_requests(&self) -> bool {
        !self.has_hung_up && !matches!(self.intake, Intake::Closed(_)) && !self.is_buffer_full()
    }

    pub(super) fn is_buffer_full(&self) -> bool {
        self.has_backlog && self.requests.buffered() >= self.limits.buffer_bytes
    }

    pub(super) fn tend_jam(&mut self) {
        if self.is_settled() {
            self.head = None;
        }
        let Some(head) = &self.head else { return self.is_behind_jam = false };
        if !self.is_jam && self.is_buffer_full() {
            self.is_jam = true;
            self.shared.jams.add(head);
        }
        self.is_behind_jam = self.is_behind_jam && self.shared.jams.holds_back(head);
    }

    /// Ends the search for a retry if the client has stopped sending. Returns whether it did.
    pub(super) fn end_pipeline_if_paused(&mut self, now: Instant) -> bool {
        let Some(pause) = self.conversation.pause_that_ends_pipeline(now) else { return false };
        let takes_no_more = self.foreign.is_some() || !matches!(self.intake, Intake::Open);
        let is_paused = self.has_hung_up || self.pipeline.silence() >= pause;
        let has_ended = takes_no_more || (is_paused && !self.has_backlog);
        if has_ended {
            self.conversation.end_pipeline();
            self.conversation.prepare(now);
        }
        has_ended
    }

    /// Whether [`take_commands`](Self::take_commands) could do more than it last did.
    pub(super) fn can_take_more(&self) -> bool {
        self.has_backlog && (!matches!(self.intake, Intake::Open) || self.has_room())
    }

    pub(super) fn take_commands(&mut self, now: Instant) {
        let mut taken = 0;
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
                    (Ok(Some(command)), _) => {
                        taken += 1;
                        self.take(command);
                    }
                    (Ok(None), _) => self.has_backlog = false,
                    (Err(why), _) => self.refuse_protocol(why),
                },
            }
        }
        if taken > 0 {
            self.shared.counters.commands.add(taken);
            self.note_transaction();
        }
    }

    fn has_room(&self) -> bool {
        let (commands, bytes) = self.conversation.backlog();
        // The search for a retry must see the whole pipeline, and has a limit of its own.
        let fits = (commands < WINDOW_COMMANDS && bytes < WINDOW_BYTES)
            || self.conversation.is_searching();
        fits && !self.is_behind_jam
            && self.foreign.is_none()
            && !self.subscriptions.is_waiting()
            && self.wants_frames()
            // A RESET may be on its way, which decides how the next command must go.
            && (!self.subscriptions.any() || self.conversation.is_resp3() || self.conversation.is_idle())
    }

    fn take(&mut self, command: Bytes) {
        let command = without_redirects(command);
        self.has_sent_login |= is_login(&command);
        if self.conversation.is_in_transaction() {
            self.block_bytes += command.len() + QUEUED_BYTES;
        } else {
            self.block_bytes = 0;
        }
        if self.block_bytes > self.limits.request_bytes {
            self.refuse_protocol(TOO_LARGE);
        } else if self.subscriptions.confines(&command, self.conversation.is_resp3())
            // The proxy answers QUEUED by itself, which would pass for the server's consent.
            || (is_doctors_greeting(&command) && !self.conversation.is_in_transaction())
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
        self.conversation.share_calls(None);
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
            Intake::Closed(words) => {
                self.shared.counters.errors.count(words);
                self.replies.extend_from_slice(&std::mem::take(words));
            }
            Intake::Refusing { owed, error } if self.replies.len() < UNREAD_BYTES => {
                while *owed > 0 && self.replies.len() < UNREAD_BYTES {
                    self.replies.extend_from_slice(error.as_bytes());
                    self.shared.counters.errors.count(error.as_bytes());
                    *owed -= 1;
                }
                self.leave(now);
            }
            Intake::Refusing { .. } => {}
        }
    }
}

fn is_login(request: &[u8]) -> bool {
    let (mut words, is_auth) =
        (arguments(request), |word: &[u8]| word.eq_ignore_ascii_case(b"AUTH"));
    words.next().is_some_and(|name| {
        is_auth(name) || (name.eq_ignore_ascii_case(b"HELLO") && words.any(is_auth))
    })
}

/// With CLIENT CAPA REDIRECT, a Valkey replica would send the client to its master, around the proxy.
fn without_redirects(request: Bytes) -> Bytes {
    let mut words = arguments(&request);
    let mut is = |name: &[u8]| words.next().is_some_and(|word| word.eq_ignore_ascii_case(name));
    if !(is(b"CLIENT") && is(b"CAPA")) {
        return request;
    }
    let other = |word: &'_ [u8]| !word.eq_ignore_ascii_case(b"REDIRECT");
    let words = arguments(&request).map(|word| if other(word) { word } else { b"none" });
    command(&words.collect::<Vec<_>>())
}
