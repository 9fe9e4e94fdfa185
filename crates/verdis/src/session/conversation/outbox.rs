//! Collects the replies for the client, in order.

use std::sync::Arc;

use bytes::Bytes;

use super::Failure;
use super::parts::Part;
use super::pops::StepEnd;
use super::retries::{Fingerprint, Pipeline};
use super::setup::change_kind;
use crate::resp::{Arguments, Frames, Reply};
use crate::session::{ItemEnd, shape};
use crate::verdict::{self, Cause, CommandTable, Error, SessionError};

/// Who gets an item's replies.
#[derive(Debug)]
pub(super) enum Recipient {
    Client(ClientItem),
    Table,
    /// They tell what became of the pipeline that the client is sending again.
    Retry,
    /// They end a step of a pop, or of putting an element back.
    Step,
    Nobody,
}

#[derive(Debug)]
pub(super) struct ClientItem {
    /// How many of its replies the client has had, from when it queued its block.
    skip: usize,
    block: Option<usize>,
    pub(super) effect: Effect,
    change: Option<Bytes>,
    /// Set if its outcome is kept for a retry.
    pub(super) fingerprint: Option<Fingerprint>,
    pub(super) part: Option<Part>,
}

impl Recipient {
    pub(super) fn client(
        skip: usize,
        block: Option<usize>,
        effect: Effect,
        change: Option<Bytes>,
    ) -> Self {
        Self::Client(ClientItem { skip, block, effect, change, fingerprint: None, part: None })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    Write,
    Pop,
    /// A pop whose element goes back, if it took one.
    GuardedPop,
}

/// What the client has been told, and what it has changed about its connection.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    pub(super) replies: Vec<u8>,
    /// The replies to the parts so far of a command that was split.
    parts: Vec<u8>,
    pub(super) failure: Option<Failure>,
    /// Why the commands that the session does not have yet must not run.
    pub(super) stop: Option<Error>,
    pub(super) may_have_written: bool,
    pub(super) pipeline: Pipeline,
    /// Commands that changed the connection and succeeded, not yet taken in.
    pub(super) changes: Vec<Bytes>,
    /// The server has answered a WATCH with an error.
    pub(super) has_refused_watch: bool,
    /// The answer to COMMAND: the table, none if there is none to be had, or an error that may pass.
    pub(super) table: Option<Result<Option<Arc<CommandTable>>, Vec<u8>>>,
    pub(super) retry_answers: Vec<Vec<u8>>,
    pub(super) step_end: Option<StepEnd>,
}

impl Outbox {
    pub(super) fn add(&mut self, mut recipient: Recipient, outcome: ItemEnd<'_>) {
        if let Recipient::Client(item) = &mut recipient
            && let Some(part) = item.part.take()
        {
            let start = self.replies.len();
            self.add(recipient, outcome);
            self.parts.extend(self.replies.drain(start..));
            if let Part::Last(join) = part {
                join.write(&std::mem::take(&mut self.parts), &mut self.replies);
            }
            return;
        }
        if let Recipient::Client(ClientItem { fingerprint: Some(fingerprint), .. }) = recipient {
            self.pipeline.add(fingerprint, &outcome);
        }
        match (recipient, outcome) {
            (Recipient::Nobody, _) => {}
            (Recipient::Step, end) => {
                self.step_end = Some(match end {
                    ItemEnd::Replied(frame) => StepEnd::Replied(Bytes::copy_from_slice(frame)),
                    ItemEnd::Unknown(why, place) => StepEnd::Unknown(why, place),
                    ItemEnd::NotRun(why) => StepEnd::NotRun(why),
                });
            }
            (Recipient::Table, ItemEnd::Replied(frame)) => self.table = Some(table_of(frame)),
            (Recipient::Retry, ItemEnd::Replied(frame)) => self.retry_answers.push(frame.to_vec()),
            (
                Recipient::Table | Recipient::Retry,
                ItemEnd::Unknown(why, _) | ItemEnd::NotRun(why),
            ) => {
                self.stop = Some(why);
            }
            (Recipient::Client(item), ItemEnd::Replied(frames)) => self.replied(item, frames),
            (Recipient::Client(item), ItemEnd::Unknown(why, _)) => {
                // What HELLO and the like have done ends with their connection. ioredis gives the
                // error of its handshake to the writes that wait, which must not look unknown.
                let is_setting =
                    item.change.is_some() && item.effect == Effect::None && item.block.is_none();
                self.failed(&item, why, !is_setting);
            }
            (Recipient::Client(item), ItemEnd::NotRun(why)) => self.failed(&item, why, false),
        }
    }

    fn replied(&mut self, ClientItem { skip, effect, change, .. }: ClientItem, frames: &[u8]) {
        let start = match skip {
            0 => 0,
            _ => {
                Frames::new(frames).nth(skip).map_or(frames.len(), |frame| frame.offset_in(frames))
            }
        };
        // The client was told QUEUED for a command that the server has refused, so EXEC must say why.
        let mut refusals = Frames::new(&frames[..start]).filter_map(Reply::as_error);
        match refusals.find(|line| !line.starts_with(b"ERR")) {
            Some(line) if frames.ends_with(shape::ABORTED) => {
                self.replies.extend_from_slice(&frames[start..frames.len() - shape::ABORTED.len()]);
                let aborted = [shape::DISCARDED_BECAUSE, line].concat();
                shape::error(&aborted, &mut self.replies);
            }
            _ => self.replies.extend_from_slice(&frames[start..]),
        }
        self.may_have_written |= effect != Effect::None;
        let Some(command) = change else { return };
        if has_succeeded(frames) {
            self.changes.push(command);
        } else if change_kind(&Arguments::new(&command)).is_some_and(|kind| kind == b"WATCH") {
            self.has_refused_watch = true;
        }
    }

    fn failed(&mut self, item: &ClientItem, error: Error, is_in_doubt: bool) {
        let mut before = Vec::new();
        if let Some(commands) = item.block {
            shape::queued(commands, &mut before);
        }
        for frame in Frames::new(&before).skip(item.skip) {
            self.replies.extend_from_slice(frame.raw());
        }
        let start =
            if is_in_doubt { SessionError::Unknown } else { SessionError::NotRun }.opening();
        shape::error(format!("{start}: {error}").as_bytes(), &mut self.replies);

        // With these causes nothing can still apply, so later commands overtake nothing.
        if !matches!(error.cause(), Cause::SessionLost | Cause::EarlierAttempt) {
            self.stop = Some(error.clone());
        }
        let failure = self.failure.get_or_insert(Failure {
            error,
            is_write_in_doubt: false,
            is_pop_in_doubt: false,
            may_have_lost_element: false,
            is_state_lost: false,
            is_watch_lost: false,
            is_wiped: false,
        });
        let doubt = if is_in_doubt { item.effect } else { Effect::None };
        failure.is_state_lost |= item.change.is_some();
        failure.is_write_in_doubt |= doubt == Effect::Write;
        failure.is_pop_in_doubt |= matches!(doubt, Effect::Pop | Effect::GuardedPop);
        failure.may_have_lost_element |= doubt == Effect::Pop;
        self.may_have_written |= doubt == Effect::Write;
    }
}

fn table_of(frame: &[u8]) -> Result<Option<Arc<CommandTable>>, Vec<u8>> {
    let reply = Reply::new(frame);
    let may_pass = |line: &&[u8]| {
        verdict::Failure::of_own_step(line).refusal().is_some()
            || line.starts_with(b"NOAUTH")
            || line.starts_with(b"ERR max number of clients")
    };
    match reply.as_error().filter(may_pass) {
        Some(line) => Err(line.to_vec()),
        None => Ok(CommandTable::parse_if_any(reply).map(Arc::new)),
    }
}

/// Whether a command that changes the connection has done so.
fn has_succeeded(frames: &[u8]) -> bool {
    // In a block, the only error that SELECT gives is about the index.
    let is_bad_select = |reply: Reply<'_>| {
        reply.as_error().is_some_and(|line| {
            line.starts_with(b"ERR DB index") || line.starts_with(b"ERR invalid DB")
        })
    };
    Frames::new(frames).last().is_some_and(|last| {
        last.as_error().is_none() && !last.is_nil() && !last.elements().any(is_bad_select)
    })
}
