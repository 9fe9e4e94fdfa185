//! Turns what a connection delivered into verdicts. No I/O.

use std::ops::Range;

use bytes::Bytes;

use super::ledger::Ruling;
use super::{Batch, Ledger, Ops, Origin};
use crate::connection::Delivery;
use crate::receipt::{Answer, is_not_kept, is_not_run};
use crate::resp::{Frames, Reply};
use crate::session::NOT_KEPT;
use crate::verdict::{Author, Cause, Error, Failure, Nature, Refusal, Rule, Verdict};

const SCRIPT_DENIED: &[u8] =
    b"NOPERM once and audit run as a script, which needs EVAL, EVALSHA, its own keys, and database 0 for receipts";
const ID_CONFLICT: &[u8] = b"IDCONFLICT this id was already used for other commands";
const UNSEEN_SCRIPT: &[u8] = b"NOSCRIPT this client has not seen the script's source; send it with EVAL or SCRIPT LOAD first";

/// What is known of one command on the wire.
#[derive(Clone, Copy)]
pub(crate) enum Heard<'a> {
    Reply(Reply<'a>),
    /// It left, and no reply came.
    Silence,
    Unsent,
}

/// Tells what was heard of a segment's commands, one after another.
pub(crate) struct Witness<'a> {
    replies: Frames<'a>,
    position: usize,
    bytes: usize,
    sent: usize,
    error: Option<&'a Error>,
}

impl<'a> Witness<'a> {
    pub(crate) fn new(delivery: &'a Delivery) -> Self {
        Self {
            sent: delivery.sent,
            error: delivery.error.as_ref(),
            ..Self::of_replies(&delivery.bytes)
        }
    }

    /// For commands that all left.
    #[inline]
    pub(crate) fn of_replies(bytes: &'a [u8]) -> Self {
        Self {
            replies: Frames::new(bytes),
            position: 0,
            bytes: bytes.len(),
            sent: usize::MAX,
            error: None,
        }
    }

    pub(crate) fn of_error(error: &'a Error) -> Self {
        Self { error: Some(error), ..Self::of_replies(&[]) }
    }

    #[inline]
    pub(crate) fn next(&mut self) -> Heard<'a> {
        self.position += 1;
        match self.replies.next() {
            Some(reply) => Heard::Reply(reply),
            None if self.position <= self.sent => Heard::Silence,
            None => Heard::Unsent,
        }
    }

    pub(crate) fn reply(&mut self) -> Option<Reply<'a>> {
        if let Heard::Reply(reply) = self.next() { Some(reply) } else { None }
    }

    /// Where the replies not yet given start.
    pub(crate) fn offset(&self) -> usize {
        self.bytes - self.replies.remaining_bytes()
    }

    pub(crate) fn error(&self) -> Error {
        self.error.cloned().unwrap_or_else(|| Error::unexpected("a command"))
    }
}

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
    /// The script found its guard out of date, though no other copy is in doubt.
    Stale,
    /// The sequence's cursor does not name its predecessor.
    Gap,
    /// The sequence cannot go on in this slot.
    Broken(Error),
}

/// What EXEC said.
pub(crate) enum Exec<'a> {
    Ran(Frames<'a>),
    Other(Ending),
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
    pub(crate) fn command(&mut self, index: usize, witness: &mut Witness<'_>) -> Ending {
        match witness.next() {
            Heard::Reply(reply) => {
                self.ledger.lines[index].attempts += 1;
                let ruling = self.reply(index, reply);
                self.ledger.settle(index, ruling);
                match reply.as_error() {
                    Some(line) if !ruling.effects_possible => refused(line),
                    _ => Ending::Settled,
                }
            }
            heard => self.silence(&Ops::Run(index..index + 1), heard, witness),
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
    /// `carried_all` says that its connection has carried earlier segments, and no other has.
    pub(crate) fn wait(
        &mut self,
        index: usize,
        carried_all: bool,
        witness: &mut Witness<'_>,
    ) -> Ending {
        let own_write = error_of(witness.next());
        witness.next();
        let ending = self.command(index, witness);
        if let Some(line) = own_write.filter(|_| !carried_all)
            && self.ledger.lines[index].ruling.verdict == Verdict::Confirmed
        {
            let error = Error::refused("the write that makes the count cover earlier writes", line);
            self.ledger.settle_all(index..index + 1, Verdict::Unknown, error);
        }
        ending
    }

    /// Settles a group that is not sent, since it could not run as one.
    pub(crate) fn refuse_group(&mut self, ops: &Ops, error: Error) {
        let ruling =
            Ruling { group: Some(Verdict::Failed), ..self.without_reply(Verdict::NotRun, error) };
        ops.iter().for_each(|index| self.ledger.settle(index, ruling));
    }

    /// Settles a unit that is not sent, since the script at `culprit` is known only by its SHA-1.
    pub(crate) fn refuse_unseen_script(&mut self, ops: &Ops, culprit: usize) {
        self.refuse_group(ops, Cause::Aborted.into());
        let ruling = self.own_failure(UNSEEN_SCRIPT);
        self.ledger.settle(culprit, ruling);
    }

    /// A unit's failure in Verdis's own words.
    fn own_failure(&mut self, line: &'static [u8]) -> Ruling {
        let buffer = self.ledger.keep_buffer(Bytes::from_static(line));
        let ruling = Ruling::new(Verdict::Failed, self.ledger.point_at(buffer, line));
        Ruling { group: Some(Verdict::Failed), ..ruling }
    }

    /// Judges MULTI, the commands of `range` and EXEC.
    pub(crate) fn group(&mut self, range: Range<usize>, witness: &mut Witness<'_>) -> Ending {
        let ops = Ops::Run(range.clone());
        match self.exec(&ops, false, 0, witness) {
            Exec::Other(ending) => ending,
            Exec::Ran(replies) => {
                self.elements(range, replies);
                Ending::Settled
            }
        }
    }

    /// Follows a MULTI up to its EXEC, and settles `ops` unless it ran. Inside it are `extra` commands
    /// of Verdis's own, then the operations, or one script that holds them all.
    pub(crate) fn exec<'w>(
        &mut self,
        ops: &Ops,
        is_scripted: bool,
        extra: usize,
        witness: &mut Witness<'w>,
    ) -> Exec<'w> {
        let multi = witness.next();
        let count = extra + if is_scripted { 1 } else { ops.len() };
        let queued: Vec<_> = (0..count).map(|_| witness.next()).collect();
        let exec = witness.next();
        let own = |position: usize| queued[extra + if is_scripted { 0 } else { position }];
        for (position, index) in ops.iter().enumerate() {
            self.ledger.lines[index].attempts += u32::from(!matches!(own(position), Heard::Unsent));
        }
        let is_open = matches!(multi, Heard::Reply(reply) if reply.as_error().is_none());
        let is_guarded = is_open || queued.iter().all(|heard| matches!(heard, Heard::Unsent));
        let queue_error = queued.iter().find_map(|heard| error_of(*heard));

        let (verdict, group, error, ending) = match exec {
            _ if let Some(line) = queued
                .iter()
                .chain([&multi, &exec])
                .filter_map(|heard| error_of(*heard))
                .find(|line| Failure::author(line) == Author::Proxy) =>
            {
                self.ledger.settle_all(ops.iter(), Verdict::Unknown, from_proxy(line));
                return Exec::Other(Ending::Irregular(from_proxy(line)));
            }
            _ if !is_open && matches!(multi, Heard::Reply(_)) => {
                return Exec::Other(self.unwrapped(ops, is_scripted, own, witness));
            }
            Heard::Reply(reply) if reply.is_array() && reply.elements().count() == count => {
                let mut replies = reply.elements();
                replies.by_ref().take(extra).for_each(drop);
                return Exec::Ran(replies);
            }
            Heard::Reply(reply) if reply.is_nil() => {
                let error = Error::new(Cause::Aborted, "a watched key was touched");
                (Verdict::NotRun, Verdict::NotRun, error, Ending::Conflict)
            }
            Heard::Reply(reply) => match reply.as_error() {
                Some(line) => {
                    let reason = queue_error.unwrap_or_else(|| abort_reason(line));
                    let code = Failure::known_code(reason);
                    let error = Error::new(
                        Cause::Aborted,
                        format_args!("its group was refused as a whole ({code})"),
                    );
                    (Verdict::NotRun, Verdict::Failed, error.with_code(code), refused(reason))
                }
                None => (
                    Verdict::Unknown,
                    Verdict::Unknown,
                    Error::unexpected("EXEC"),
                    Ending::Irregular(Error::unexpected("EXEC")),
                ),
            },
            Heard::Unsent if is_guarded => {
                (Verdict::NotRun, Verdict::NotRun, witness.error(), Ending::Unsent(witness.error()))
            }
            // Without MULTI's answer, commands that left may have run unwrapped.
            Heard::Unsent | Heard::Silence => {
                (Verdict::Unknown, Verdict::Unknown, witness.error(), Ending::Lost(witness.error()))
            }
        };
        let grounds = self.ledger.keep_error(error);
        for (position, index) in ops.iter().enumerate() {
            let ruling = match own(position) {
                Heard::Unsent => Ruling::new(Verdict::NotRun, grounds),
                heard => error_of(heard)
                    .map_or(Ruling::new(verdict, grounds), |line| self.failure(line, false)),
            };
            self.ledger.settle(index, Ruling { group: Some(group), ..ruling });
        }
        Exec::Other(ending)
    }

    /// MULTI was refused after all, so each command stands by its own reply.
    fn unwrapped<'w>(
        &mut self,
        ops: &Ops,
        is_scripted: bool,
        own: impl Fn(usize) -> Heard<'w>,
        witness: &Witness<'_>,
    ) -> Ending {
        let error =
            Error::new(Cause::Denied, "the server refused MULTI, so the commands ran without it");
        for (position, index) in ops.iter().enumerate() {
            let ruling = match own(position) {
                Heard::Reply(reply) if !is_scripted => self.reply(index, reply),
                Heard::Unsent => {
                    Ruling::new(Verdict::NotRun, self.ledger.keep_error(witness.error()))
                }
                _ => Ruling::new(Verdict::Unknown, self.ledger.keep_error(error.clone())),
            };
            self.ledger.settle(index, Ruling { group: Some(Verdict::Unmet), ..ruling });
        }
        Ending::Irregular(error)
    }

    /// Judges the receipt script's answer for the unit `ops`, which was sent as `own_call`.
    pub(crate) fn answer(&mut self, ops: &Ops, own_call: &str, answer: Answer<'_>) -> Ending {
        ops.iter().for_each(|index| self.ledger.lines[index].attempts += 1);
        let was_in_doubt = ops.iter().next().is_some_and(|first| self.ledger.is_in_doubt(first));
        let (ruling, ending) = match answer {
            Answer::Ran(replies) => return self.stored_replies(ops, replies, false),
            // Another attempt of the transaction committed, and it may have queued other commands.
            Answer::Found { call, attempt, .. } if matches!(&self.batch.origin, Origin::Transaction { caller, .. } if (&*caller.0, caller.1) != (call, attempt)) =>
            {
                let ruling = self.without_reply(Verdict::NotRun, Cause::AlreadyCommitted.into());
                (Ruling { covers_all_attempts: true, ..ruling }, Ending::Settled)
            }
            Answer::Found { replies, call, .. } => {
                return self.stored_replies(ops, replies, call != own_call);
            }
            Answer::Mismatch => (
                Ruling { covers_all_attempts: true, ..self.own_failure(ID_CONFLICT) },
                Ending::Settled,
            ),
            Answer::Void => (
                Ruling {
                    covers_all_attempts: true,
                    ..self.without_reply(Verdict::NotRun, Cause::Voided.into())
                },
                Ending::Settled,
            ),
            // A sequence stands still and can go on later, so its operations have not failed.
            Answer::Refused(line)
                if self.batch.link.is_some() && line.ends_with(b"access database") =>
            {
                let error = Error::refused("the cursor, which is kept in database 0", line);
                (self.without_reply(Verdict::NotRun, error), Ending::Settled)
            }
            Answer::Refused(line) if self.batch.link.is_some() => (
                self.without_reply(Verdict::NotRun, Error::refused("the receipt script", line)),
                refused(line),
            ),
            // The server's words would read as if the command itself were denied.
            Answer::Refused(line) if line.starts_with(b"NOPERM") => {
                (self.own_failure(SCRIPT_DENIED), Ending::Settled)
            }
            Answer::Refused(line) => (
                Ruling { group: Some(Verdict::Failed), ..self.failure(line, false) },
                refused(line),
            ),
            Answer::Unproven(cause) if was_in_doubt => {
                (self.without_reply(Verdict::Unknown, cause.into()), Ending::Settled)
            }
            Answer::Unproven(cause) => {
                (self.without_reply(Verdict::NotRun, cause.into()), Ending::Stale)
            }
            Answer::Absent => {
                (self.without_reply(Verdict::NotRun, Cause::EarlierAttempt.into()), Ending::Settled)
            }
            Answer::Gap => return Ending::Gap,
            Answer::Unreadable(error) if !was_in_doubt => {
                (self.without_reply(Verdict::NotRun, error), Ending::Settled)
            }
            Answer::Unreadable(error) | Answer::Obscure(error) => {
                (self.without_reply(Verdict::Unknown, error), Ending::Settled)
            }
        };
        ops.iter().for_each(|index| self.ledger.settle(index, ruling));
        let error = self.ledger.error(ruling.grounds).cloned();
        match (ending, error) {
            (Ending::Settled, error)
                if self.batch.link.is_some()
                    && error.as_ref().is_none_or(|error| error.cause() != Cause::ReplyNotKept) =>
            {
                Ending::Broken(error.unwrap_or_else(|| {
                    Error::invalid("the sequence holds other commands at this place")
                }))
            }
            (ending, _) => ending,
        }
    }

    pub(crate) fn stored_replies(
        &mut self,
        ops: &Ops,
        mut replies: Frames<'_>,
        is_duplicate: bool,
    ) -> Ending {
        let has_receipt = self.batch.link.is_some() || self.batch.once(ops.span().start).is_some();
        for index in ops.iter() {
            let reply = replies.next();
            let ruling = match reply {
                None => {
                    self.without_reply(Verdict::Unknown, Error::unexpected("the receipt script"))
                }
                Some(reply) if is_not_kept(reply) => self.not_kept(index),
                Some(reply) if is_not_run(reply) => match reply.as_error() {
                    Some(line) => self.failure(line, false),
                    None => self.without_reply(Verdict::NotRun, Cause::Aborted.into()),
                },
                Some(reply) => self.reply(index, reply),
            };
            let group = Some(if reply.is_some_and(is_not_run) {
                Verdict::Failed
            } else {
                Verdict::Confirmed
            });
            self.ledger.settle(
                index,
                Ruling { group, is_duplicate, covers_all_attempts: has_receipt, ..ruling },
            );
        }
        Ending::Settled
    }

    fn not_kept(&mut self, index: usize) -> Ruling {
        let verdict = match self.batch.built_in_rule(index).and_then(Rule::is_met_by_long_reply) {
            Some(true) => Verdict::Confirmed,
            Some(false) => Verdict::Unmet,
            None => Verdict::Unknown,
        };
        Ruling {
            is_durable: self.is_durable,
            ..self.without_reply(verdict, Cause::ReplyNotKept.into())
        }
    }

    pub(crate) fn silence(&mut self, ops: &Ops, heard: Heard<'_>, witness: &Witness<'_>) -> Ending {
        let is_lost = !matches!(heard, Heard::Unsent);
        ops.iter().for_each(|index| self.ledger.lines[index].attempts += u32::from(is_lost));
        self.ledger.settle_all(
            ops.iter(),
            if is_lost { Verdict::Unknown } else { Verdict::NotRun },
            witness.error(),
        );
        if is_lost { Ending::Lost(witness.error()) } else { Ending::Unsent(witness.error()) }
    }

    #[inline]
    fn reply(&mut self, index: usize, reply: Reply<'_>) -> Ruling {
        let op = &self.batch.ops[index];
        let command = || self.batch.encoded(index..index + 1);
        if let Some(line) = reply.as_error() {
            if reply.raw() == NOT_KEPT {
                return self.not_kept(index);
            }
            // From a session elsewhere, as in Verdis's proxy. A script could make it up.
            if line.starts_with(b"NOTRUN ") && op.class.nature != Nature::Script {
                return self.without_reply(
                    Verdict::NotRun,
                    Error::from(Cause::Unreachable).with_server_message(line),
                );
            }
            let effects_possible = match (op.class.nature, Failure::author(line)) {
                (Nature::Script, _) if !line.starts_with(b"UNKNOWN ") => true,
                (Nature::Partial, _) if !line.starts_with(b"UNKNOWN ") => {
                    !Failure::of_own_step(line).precedes_execution()
                }
                (_, Author::Proxy) => {
                    return self.without_reply(Verdict::Unknown, from_proxy(line));
                }
                (_, author) => author == Author::Unclear,
            };
            return self.failure(line, effects_possible);
        }
        if reply.raw() == b"+QUEUED\r\n" && op.class.nature != Nature::Script {
            return self
                .without_reply(Verdict::Unknown, Error::unexpected("a command outside MULTI"));
        }
        let is_met = match op.note.as_ref().and_then(|note| note.condition.as_ref()) {
            Some(condition) => condition.is_met(reply),
            None => op.class.rule == Rule::Always || op.class.rule.is_met(reply, command()),
        };
        let verdict = if is_met { Verdict::Confirmed } else { Verdict::Unmet };
        Ruling {
            is_durable: self.is_durable,
            ..Ruling::new(verdict, self.ledger.point_at(self.buffer, reply.raw()))
        }
    }

    fn failure(&self, line: &[u8], effects_possible: bool) -> Ruling {
        Ruling {
            effects_possible,
            ..Ruling::new(Verdict::Failed, self.ledger.point_at(self.buffer, line))
        }
    }

    fn without_reply(&mut self, verdict: Verdict, error: Error) -> Ruling {
        Ruling::new(verdict, self.ledger.keep_error(error))
    }

    /// Settles the operations of a group that ran, by the elements of EXEC's reply.
    pub(crate) fn elements(&mut self, range: Range<usize>, replies: Frames<'_>) {
        for (index, reply) in range.zip(replies) {
            let ruling = Ruling { group: Some(Verdict::Confirmed), ..self.reply(index, reply) };
            self.ledger.settle(index, ruling);
        }
    }
}

fn error_of(heard: Heard<'_>) -> Option<&[u8]> {
    if let Heard::Reply(reply) = heard { reply.as_error() } else { None }
}

fn from_proxy(line: &[u8]) -> Error {
    let message = match line.starts_with(b"UNKNOWN ") {
        true => "its reply was lost, and the session could not settle it",
        false => {
            "a proxy answered with an error of its own, so the server may have run the command"
        }
    };
    Error::new(Cause::Protocol, message).with_server_message(line)
}

fn refused(line: &[u8]) -> Ending {
    Failure::of_own_step(line).refusal().map_or(Ending::Settled, Ending::Refused)
}

/// When EXEC itself is refused, the server quotes the reason after its own words.
fn abort_reason(line: &[u8]) -> &[u8] {
    line.strip_prefix(b"EXECABORT Transaction discarded because of: ").unwrap_or(line)
}
