//! Turns what a connection delivered into verdicts. No I/O.

mod delivery_reader;
mod group;
mod receipt;

use std::ops::Range;

use bytes::Bytes;

pub(crate) use self::delivery_reader::{CommandResult, DeliveryReader};
pub(crate) use self::group::ExecReply;
use super::ledger::Ruling;
use super::{Batch, Ledger, Ops};
use crate::resp::Reply;
use crate::session::NOT_KEPT;
use crate::topology::is_unblocked_by_demotion;
use crate::verdict::{Author, Cause, Error, Failure, Nature, Refusal, Rule, SessionError, Verdict};

const UNSEEN_SCRIPT: &[u8] = b"NOSCRIPT this client has not seen the script's source; send it with EVAL or SCRIPT LOAD first";

/// How a unit's attempt ended, as far as trying again is concerned.
#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Settled,
    /// It left, and no answer came.
    Lost(Error),
    /// It did not leave, or not far enough to have an effect.
    Unsent(Error),
    /// The server turned it away before it could have an effect.
    Refused(Refusal),
    /// A group neither ran as one nor was refused. The connection is not to be trusted.
    Irregular(Error),
    /// EXEC answered nil.
    Conflict,
    /// The script found its baseline out of date, though no other copy is in doubt.
    Stale,
    /// The sequence's cursor does not name its predecessor.
    Gap,
    /// The sequence cannot go on in this slot.
    Broken(Error),
}

pub(crate) struct Judge<'a> {
    batch: &'a Batch,
    ledger: &'a mut Ledger,
    buffer: u32,
    /// Applies to every operation that gets a reply.
    pub(crate) is_durable: Option<bool>,
}

impl<'a> Judge<'a> {
    /// Every reply that it is shown must lie in `replies`.
    pub(crate) fn new(batch: &'a Batch, ledger: &'a mut Ledger, replies: &Bytes) -> Self {
        let buffer = ledger.keep_buffer(replies.clone());
        Self { batch, ledger, buffer, is_durable: None }
    }

    /// Judges one command that was sent by itself.
    #[inline]
    pub(crate) fn command(&mut self, index: usize, reader: &mut DeliveryReader<'_>) -> Ending {
        match reader.next() {
            CommandResult::Reply(reply) => {
                self.ledger.lines[index].attempts += 1;
                let ruling = self.reply(index, reply);
                self.ledger.settle(index, ruling);
                match reply.as_error() {
                    Some(line) if !ruling.effects_possible => refused(line),
                    _ => Ending::Settled,
                }
            }
            result => self.silence(&Ops::Run(index..index + 1), result, reader),
        }
    }

    /// Corrects the count of a unit that was judged as sent once.
    #[inline]
    pub(crate) fn recount(&mut self, unit: Range<usize>, attempts: u32) {
        self.ledger.lines[unit]
            .iter_mut()
            .for_each(|line| line.attempts = (line.attempts + attempts).saturating_sub(1));
    }

    /// Judges WAIT or WAITAOF, and the two commands with which Verdis wrote just before it.
    /// `carried_all` says that all earlier writes went over this connection, so WAIT covers them anyway.
    pub(crate) fn wait(
        &mut self,
        index: usize,
        carried_all: bool,
        reader: &mut DeliveryReader<'_>,
    ) -> Ending {
        let own_write = error_of(reader.next());
        reader.next();
        let ending = self.command(index, reader);
        // A replica refuses the wait with a plain ERR.
        if self.ledger.lines[index].ruling.verdict == Verdict::Failed
            && let Some(ending @ Ending::Refused(Refusal::NotMaster)) = own_write.map(refused)
        {
            return ending;
        }
        if let Some(line) = own_write.filter(|_| !carried_all)
            && self.ledger.lines[index].ruling.verdict == Verdict::Confirmed
        {
            let error = Error::refused("Verdis's own write before the wait", line);
            self.ledger.settle_all(index..index + 1, Verdict::Unknown, error);
        }
        ending
    }

    /// Settles a group that is not sent, since it could not run as one.
    pub(crate) fn refuse_group(&mut self, ops: &Ops, error: Error) {
        let ruling = Ruling { group: Some(Verdict::Failed), ..self.not_run(error) };
        ops.iter().for_each(|index| self.ledger.settle(index, ruling));
    }

    /// Settles a unit that is not sent, since the script at `index` is known only by its SHA-1.
    pub(crate) fn refuse_unseen_script(&mut self, ops: &Ops, index: usize) {
        self.refuse_group(ops, Cause::Aborted.into());
        let ruling = self.own_failure(UNSEEN_SCRIPT);
        self.ledger.settle(index, ruling);
    }

    /// A unit's failure in Verdis's own words.
    fn own_failure(&mut self, line: &'static [u8]) -> Ruling {
        let buffer = self.ledger.keep_buffer(Bytes::from_static(line));
        let ruling = Ruling::new(Verdict::Failed, self.ledger.point_at(buffer, line));
        Ruling { group: Some(Verdict::Failed), ..ruling }
    }

    fn not_kept(&mut self, index: usize) -> Ruling {
        let verdict = match self.batch.built_in_rule(index).and_then(Rule::is_met_by_long_reply) {
            Some(true) => Verdict::Confirmed,
            Some(false) => Verdict::Unmet,
            None => Verdict::Unknown,
        };
        let grounds = self.ledger.keep_error(Cause::ReplyNotKept.into());
        Ruling { is_durable: self.is_durable, ..Ruling::new(verdict, grounds) }
    }

    pub(crate) fn silence(
        &mut self,
        ops: &Ops,
        result: CommandResult<'_>,
        reader: &DeliveryReader<'_>,
    ) -> Ending {
        let is_lost = !matches!(result, CommandResult::Unsent);
        ops.iter().for_each(|index| self.ledger.lines[index].attempts += u32::from(is_lost));
        let verdict = if is_lost { Verdict::Unknown } else { Verdict::NotRun };
        self.ledger.settle_all(ops.iter(), verdict, reader.error());
        if is_lost { Ending::Lost(reader.error()) } else { Ending::Unsent(reader.error()) }
    }

    #[inline]
    fn reply(&mut self, index: usize, reply: Reply<'_>) -> Ruling {
        let op = &self.batch.ops[index];
        let command = || self.batch.encoded(index..index + 1);
        if let Some(line) = reply.as_error() {
            if reply.raw() == NOT_KEPT {
                return self.not_kept(index);
            }
            if SessionError::of(line) == Some(SessionError::ReplyLost) {
                return self.unknown(Cause::ReplyNotKept);
            }
            // From a session elsewhere, as in Verdis's proxy. A script could make it up.
            let from_session = SessionError::of(line).map(SessionError::verdict);
            if from_session == Some(Verdict::NotRun) && op.class.nature != Nature::Script {
                let error = Error::from(Cause::Unreachable).with_server_message(line);
                return self.not_run(error);
            }
            let effects_possible = match (op.class.nature, Failure::author(line)) {
                (Nature::Script, _) if from_session != Some(Verdict::Unknown) => true,
                (Nature::Partial, _) if from_session != Some(Verdict::Unknown) => {
                    !Failure::of_own_step(line).precedes_execution()
                }
                (_, Author::Proxy) => return self.unknown(from_proxy(line)),
                (_, author) => author == Author::Unclear,
            };
            return self.failure(line, effects_possible);
        }
        if reply.raw() == b"+QUEUED\r\n" && op.class.nature != Nature::Script {
            return self.unknown(Error::unexpected("a command outside MULTI"));
        }
        let is_met = match op.note.as_ref().and_then(|note| note.condition.as_ref()) {
            Some(condition) => condition.is_met(reply),
            None => op.class.rule == Rule::Always || op.class.rule.is_met(reply, command()),
        };
        let verdict = if is_met { Verdict::Confirmed } else { Verdict::Unmet };
        let grounds = self.ledger.point_at(self.buffer, reply.raw());
        Ruling { is_durable: self.is_durable, ..Ruling::new(verdict, grounds) }
    }

    fn failure(&self, line: &[u8], effects_possible: bool) -> Ruling {
        let grounds = self.ledger.point_at(self.buffer, line);
        Ruling { effects_possible, ..Ruling::new(Verdict::Failed, grounds) }
    }

    fn not_run(&mut self, why: impl Into<Error>) -> Ruling {
        Ruling::new(Verdict::NotRun, self.ledger.keep_error(why.into()))
    }

    fn unknown(&mut self, why: impl Into<Error>) -> Ruling {
        Ruling::new(Verdict::Unknown, self.ledger.keep_error(why.into()))
    }
}

fn error_of(result: CommandResult<'_>) -> Option<&[u8]> {
    if let CommandResult::Reply(reply) = result { reply.as_error() } else { None }
}

fn from_proxy(line: &[u8]) -> Error {
    let message = match SessionError::of(line).is_some() {
        true => "its reply was lost, and the session could not settle it",
        false => {
            "a proxy answered with an error of its own, so the server may have run the command"
        }
    };
    Error::new(Cause::Protocol, message).with_server_message(line)
}

fn refused(line: &[u8]) -> Ending {
    if is_unblocked_by_demotion(line) {
        return Ending::Refused(Refusal::NotMaster);
    }
    Failure::of_own_step(line).refusal().map_or(Ending::Settled, Ending::Refused)
}
