//! Judges what the receipt script answered.

use super::{Ending, Judge, refused};
use crate::batch::ledger::Ruling;
use crate::batch::{Ops, Origin};
use crate::receipt::{ReceiptAnswer, is_not_kept, is_not_run};
use crate::resp::Frames;
use crate::verdict::{Cause, Error, Verdict};

const SCRIPT_DENIED: &[u8] =
    b"NOPERM once and audit run as a script, which needs EVAL, EVALSHA, its own keys, and database 0 for receipts";
const ID_CONFLICT: &[u8] = b"IDCONFLICT this id was already used for other commands";

impl Judge<'_> {
    /// Judges the receipt script's answer for the unit `ops`, which was sent as `own_call`.
    pub(crate) fn answer(
        &mut self,
        ops: &Ops,
        own_call: &str,
        answer: ReceiptAnswer<'_>,
    ) -> Ending {
        ops.iter().for_each(|index| self.ledger.lines[index].attempts += 1);
        let was_in_doubt = ops.iter().next().is_some_and(|first| self.ledger.is_in_doubt(first));
        let (ruling, ending) = match answer {
            ReceiptAnswer::Ran(replies) => return self.stored_replies(ops, replies, false),
            // Another attempt of the transaction committed, and it may have queued other commands.
            ReceiptAnswer::Found { call, attempt, .. } if matches!(&self.batch.origin, Origin::Transaction { caller, .. } if (&*caller.0, caller.1) != (call, attempt)) =>
            {
                let ruling = self.without_reply(Verdict::NotRun, Cause::AlreadyCommitted.into());
                (Ruling { covers_all_attempts: true, ..ruling }, Ending::Settled)
            }
            ReceiptAnswer::Found { replies, call, .. } => {
                return self.stored_replies(ops, replies, call != own_call);
            }
            ReceiptAnswer::Mismatch => (
                Ruling { covers_all_attempts: true, ..self.own_failure(ID_CONFLICT) },
                Ending::Settled,
            ),
            ReceiptAnswer::Void => (
                Ruling {
                    covers_all_attempts: true,
                    ..self.without_reply(Verdict::NotRun, Cause::Voided.into())
                },
                Ending::Settled,
            ),
            // A sequence stands still and can go on later, so its operations have not failed.
            ReceiptAnswer::Refused(line)
                if self.batch.link.is_some() && line.ends_with(b"access database") =>
            {
                let error = Error::refused("the cursor, which is kept in database 0", line);
                (self.without_reply(Verdict::NotRun, error), Ending::Settled)
            }
            ReceiptAnswer::Refused(line) if self.batch.link.is_some() => (
                self.without_reply(Verdict::NotRun, Error::refused("the receipt script", line)),
                refused(line),
            ),
            // The server's words would read as if the command itself were denied.
            ReceiptAnswer::Refused(line) if line.starts_with(b"NOPERM") => {
                (self.own_failure(SCRIPT_DENIED), Ending::Settled)
            }
            ReceiptAnswer::Refused(line) => (
                Ruling { group: Some(Verdict::Failed), ..self.failure(line, false) },
                refused(line),
            ),
            ReceiptAnswer::Unproven(cause) if was_in_doubt => {
                (self.without_reply(Verdict::Unknown, cause.into()), Ending::Settled)
            }
            ReceiptAnswer::Unproven(cause) => {
                (self.without_reply(Verdict::NotRun, cause.into()), Ending::Stale)
            }
            ReceiptAnswer::Absent => {
                (self.without_reply(Verdict::NotRun, Cause::EarlierAttempt.into()), Ending::Settled)
            }
            ReceiptAnswer::Gap => return Ending::Gap,
            ReceiptAnswer::Unreadable(error) if !was_in_doubt => {
                (self.without_reply(Verdict::NotRun, error), Ending::Settled)
            }
            ReceiptAnswer::Unreadable(error) | ReceiptAnswer::Obscure(error) => {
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
}
