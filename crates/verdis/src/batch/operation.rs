//! One operation's line in a report.

use std::fmt;

use redis::FromRedisValue;

use super::Report;
use super::ledger::Ruling;
use super::report::mismatch;
use crate::resp::{Arguments, Reply};
use crate::verdict::{Cause, Error, Failure, Rule, Verdict, command_name};

/// One command of a [`Report`], with its verdict and the evidence for it.
///
/// `Debug` shows no keys or values.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub(super) report: &'a Report,
    pub(super) index: usize,
}

impl<'a> Operation<'a> {
    /// Its place in the batch.
    #[must_use]
    pub fn index(self) -> usize {
        self.index
    }

    /// What became of it.
    #[must_use]
    #[inline]
    pub fn verdict(self) -> Verdict {
        self.ruling().verdict
    }

    /// The reply of a `Confirmed` or `Unmet` operation. Under a receipt it can be missing, with the
    /// cause [`Cause::ReplyNotKept`].
    #[must_use]
    pub fn reply(self) -> Option<Reply<'a>> {
        self.bytes().filter(|_| self.verdict() != Verdict::Failed).map(Reply::new)
    }

    /// Converts the reply as redis-rs would.
    ///
    /// # Errors
    /// If there is no normal reply, or it does not fit `T`.
    pub fn decode<T: FromRedisValue>(self) -> Result<T, Error> {
        match self.reply() {
            Some(reply) => reply
                .decode()
                .map_err(|_| mismatch::<T>().at(self.index).with_verdict(self.verdict())),
            None => Err(self.to_error().unwrap_or_else(|| Cause::ReplyNotKept.into())),
        }
    }

    /// The server's error, if the operation is `Failed`.
    #[must_use]
    pub fn failure(self) -> Option<Failure<'a>> {
        let line = self.bytes().filter(|_| self.verdict() == Verdict::Failed)?;
        let command = self.report.batch.encoded(self.index..self.index + 1);
        Some(Failure::new(line, command, self.ruling().effects_possible))
    }

    /// Whether it changed data, or may have. If not, sending it again cannot repeat an effect.
    ///
    /// This is true for `Confirmed` and `Unknown`, for a script that failed, for an `Unmet` command that
    /// wrote in part, such as `HEXPIRE` with one missing field, and for one that only missed your own
    /// [`Condition`](crate::Condition).
    #[must_use]
    pub fn effects_possible(self) -> bool {
        match self.verdict() {
            Verdict::Confirmed | Verdict::Unknown => true,
            Verdict::Failed => self.ruling().effects_possible,
            Verdict::NotRun => false,
            Verdict::Unmet => {
                let (rule, command) = self.rule();
                self.wrote_in_part() || self.reply().is_none_or(|reply| rule.is_met(reply, command))
            }
        }
    }

    /// Whether it is not `Confirmed`, and has or may have done part of its work.
    pub(super) fn wrote_in_part(self) -> bool {
        let (rule, command) = self.rule();
        match (self.verdict(), self.failure(), self.reply()) {
            (_, Some(failure), _) => failure.effects_possible() && !failure.precedes_execution(),
            (Verdict::Unmet, _, Some(reply)) => rule.wrote_in_part(reply, command),
            _ => false,
        }
    }

    fn rule(self) -> (Rule, &'a [u8]) {
        let batch = &self.report.batch;
        (batch.ops[self.index].class.rule, batch.encoded(self.index..self.index + 1))
    }

    /// Why there is no reply.
    #[must_use]
    #[inline]
    pub fn cause(self) -> Option<Cause> {
        match (self.report.ledger.error(self.ruling().grounds), self.verdict()) {
            (Some(error), _) => Some(error.cause()),
            (None, Verdict::Unknown) => Some(Cause::EarlierAttempt),
            (None, Verdict::NotRun) => Some(Cause::Cancelled),
            (None, _) => None,
        }
    }

    /// What went wrong, in words that are safe to log. `None` if it is `Confirmed` with a reply.
    #[must_use]
    pub fn to_error(self) -> Option<Error> {
        let error = match (self.report.ledger.error(self.ruling().grounds), self.failure()) {
            (Some(error), _) => error.clone(),
            (None, Some(failure)) => Error::new(Cause::Failed, failure)
                .with_code(failure.code())
                .with_server_message(failure.message().as_bytes()),
            (None, None) => {
                self.cause().or((self.verdict() == Verdict::Unmet).then_some(Cause::Unmet))?.into()
            }
        };
        Some(error.at(self.index).with_verdict(self.verdict()))
    }

    /// How often it left the process, counting the batches that it was a follow-up to.
    #[must_use]
    #[inline]
    pub fn attempts(self) -> u32 {
        self.report.ledger.lines[self.index].attempts
    }

    /// Whether another call had already applied its id, so that this is that call's reply.
    #[must_use]
    #[inline]
    pub fn is_duplicate(self) -> bool {
        self.ruling().is_duplicate
    }

    /// Whether its effects were as safe as the batch's [`Durability`](crate::Durability) asked.
    /// `None` if none was asked, or if there is no normal reply.
    #[must_use]
    #[inline]
    pub fn is_durable(self) -> Option<bool> {
        self.ruling().is_durable
    }

    /// What became of its atomic group as a whole, if it is in one.
    ///
    /// `Confirmed`: the group ran as one step, though single commands may have failed. `Failed`: it
    /// was refused, and nothing of it ran. `Unmet`: MULTI was denied at the last moment, and the
    /// commands ran one by one.
    #[must_use]
    pub fn group_verdict(self) -> Option<Verdict> {
        self.report.batch.group(self.index).map(|_| self.ruling().group.unwrap_or(self.verdict()))
    }

    /// Its `once` id, or else its label.
    #[must_use]
    pub fn op_id(self) -> Option<&'a str> {
        self.report.batch.op_id(self.index)
    }

    /// The command's name and arguments.
    #[must_use]
    pub fn arguments(self) -> Arguments<'a> {
        self.report.batch.command(self.index)
    }

    #[inline]
    fn ruling(self) -> &'a Ruling {
        &self.report.ledger.lines[self.index].ruling
    }

    fn bytes(self) -> Option<&'a [u8]> {
        self.report.ledger.bytes(self.ruling().grounds)
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}: {}",
            self.index,
            command_name(self.arguments().next().unwrap_or_default()),
            self.verdict()
        )?;
        self.to_error().map_or(Ok(()), |error| write!(f, " ({error})"))
    }
}
