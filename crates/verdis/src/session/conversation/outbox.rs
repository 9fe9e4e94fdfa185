//! Collects the replies for the client, in order.

use std::sync::Arc;

use bytes::Bytes;

use super::Failure;
use super::setup::change_kind;
use crate::resp::{Arguments, Frames, Reply};
use crate::session::{ItemEnd, shape};
use crate::verdict::CommandTable;

/// Who gets an item's replies.
#[derive(Debug)]
pub(super) enum Recipient {
    /// They are the client's. It has had the first `skip` of them, from when it queued its block.
    Client {
        skip: usize,
        block: Option<usize>,
        effect: Effect,
        change: Option<Bytes>,
    },
    Table,
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    Write,
    Pop,
}

/// What the client has been told, and what it has changed about its connection.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    pub(super) replies: Vec<u8>,
    pub(super) failure: Option<Failure>,
    pub(super) may_have_written: bool,
    /// Commands that changed the connection and succeeded, not yet taken in.
    pub(super) changes: Vec<Bytes>,
    /// The server has answered a WATCH with an error.
    pub(super) has_refused_watch: bool,
    /// The answer to COMMAND: the table, none if that is denied, or an error that may pass.
    pub(super) table: Option<Result<Option<Arc<CommandTable>>, Vec<u8>>>,
}

impl Outbox {
    pub(super) fn add(&mut self, recipient: Recipient, outcome: ItemEnd<'_>) {
        let (code, error) = match (&recipient, outcome) {
            (Recipient::Nobody, _) => return,
            (Recipient::Table, ItemEnd::Replied(frame)) => {
                let reply = Reply::new(frame);
                return self.table = Some(match reply.as_error() {
                    None => Ok(Some(Arc::new(CommandTable::parse(reply)))),
                    Some(line)
                        if line.starts_with(b"NOPERM")
                            || line.starts_with(b"ERR unknown command") =>
                    {
                        Ok(None)
                    }
                    Some(line) => Err(line.to_vec()),
                });
            }
            (Recipient::Client { skip, effect, change, .. }, ItemEnd::Replied(frames)) => {
                let start = Frames::new(frames)
                    .nth(*skip)
                    .map_or(frames.len(), |frame| frame.offset_in(frames));
                self.replies.extend_from_slice(&frames[if *skip == 0 { 0 } else { start }..]);
                self.may_have_written |= *effect != Effect::None;
                self.has_refused_watch |= frames.starts_with(b"-")
                    && change.as_ref().is_some_and(|command| {
                        change_kind(&Arguments::new(command)).is_some_and(|kind| kind == b"WATCH")
                    });
                let has_succeeded = |_: &Bytes| {
                    let is_fine = |reply: Reply<'_>| reply.as_error().is_none() && !reply.is_nil();
                    // In a block, the only error that SELECT gives is about the index.
                    let is_bad_select = |reply: Reply<'_>| {
                        reply.as_error().is_some_and(|line| {
                            line.starts_with(b"ERR DB index") || line.starts_with(b"ERR invalid DB")
                        })
                    };
                    Frames::new(frames)
                        .last()
                        .is_some_and(|last| is_fine(last) && !last.elements().any(is_bad_select))
                };
                return self.changes.extend(change.clone().filter(has_succeeded));
            }
            (_, ItemEnd::Unknown(error)) => ("UNKNOWN", error),
            (_, ItemEnd::NotRun(error)) => ("NOTRUN", error),
        };
        let failure = self.failure.get_or_insert_with(|| Failure {
            error: error.clone(),
            is_write_in_doubt: false,
            is_pop_in_doubt: false,
            is_state_lost: false,
        });
        let Recipient::Client { skip, block, effect, change } = recipient else {
            return self.table = Some(Err(format!("NOTRUN it did not run: {error}").into_bytes()));
        };
        let doubt = if code == "UNKNOWN" { effect } else { Effect::None };
        failure.is_state_lost |= change.is_some();
        failure.is_write_in_doubt |= doubt == Effect::Write;
        failure.is_pop_in_doubt |= doubt == Effect::Pop;
        self.may_have_written |= doubt == Effect::Write;
        let mut before = Vec::new();
        block.inspect(|&commands| shape::queued(commands, &mut before));
        Frames::new(&before)
            .skip(skip)
            .for_each(|frame| self.replies.extend_from_slice(frame.raw()));
        let what = if code == "UNKNOWN" { "it may have run" } else { "it did not run" };
        shape::error(format!("{code} {what}: {error}").as_bytes(), &mut self.replies);
    }
}
