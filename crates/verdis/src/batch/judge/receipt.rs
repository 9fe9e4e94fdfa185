//! Judges what the receipt script answered.

use super::{Ending, Judge, refused};
use crate::batch::ledger::Ruling;
use crate::batch::{Ops, Origin};
use crate::receipt::{ReceiptAnswer, is_not_kept, is_not_run};
use crate::resp::Frames;
use crate::verdict::{Cause, Error, Verdict};

const SCRIPT_DENIED: &[u8] =
    b"NOPERM a write with an id or actor runs in a script, which needs EVAL, EVALSHA, Verdis's keys (~verdis:*) and database 0";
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
        let is_sequence = self.batch.link.is_some();
        let is_other_attempt = |call, attempt| matches!(&self.batch.origin, Origin::Transaction { caller, .. } if (&*caller.0, caller.1) != (call, attempt));
        let for_all_attempts = |ruling| Ruling { covers_all_attempts: true, ..ruling };
        let mut ending = Ending::Settled;
        let ruling = match answer {
            ReceiptAnswer::Ran(replies) => return self.stored_replies(ops, replies, false),
            // Another attempt of the transaction committed, and it may have queued other commands.
            ReceiptAnswer::Found { call, attempt, .. } if is_other_attempt(call, attempt) => {
                for_all_attempts(self.not_run(Cause::AlreadyCommitted))
            }
            ReceiptAnswer::Found { replies, call, .. } => {
                return self.stored_replies(ops, replies, call != own_call);
            }
            ReceiptAnswer::Mismatch => for_all_attempts(self.own_failure(ID_CONFLICT)),
            ReceiptAnswer::Void => for_all_attempts(self.not_run(Cause::Voided)),
            // A sequence stands still and can go on later, so its operations have not failed.
            ReceiptAnswer::Refused(line) if is_sequence && line.ends_with(b"access database") => {
                self.not_run(Error::refused("the cursor, which is kept in database 0", line))
            }
            ReceiptAnswer::Refused(line) if is_sequence => {
                ending = refused(line);
                self.not_run(Error::refused("the receipt script", line))
            }
            // The server's words would read as if the command itself were denied.
            ReceiptAnswer::Refused(line) if line.starts_with(b"NOPERM") => {
                self.own_failure(SCRIPT_DENIED)
            }
            ReceiptAnswer::Refused(line) => {
                ending = refused(line);
                Ruling { group: Some(Verdict::Failed), ..self.failure(line, false) }
            }
            ReceiptAnswer::Unproven(cause) if was_in_doubt => self.unknown(cause),
            ReceiptAnswer::Unproven(cause) => {
                ending = Ending::Stale;
                self.not_run(cause)
            }
            ReceiptAnswer::Absent => self.not_run(Cause::EarlierAttempt),
            ReceiptAnswer::Gap => return Ending::Gap,
            ReceiptAnswer::Unreadable(error) if !was_in_doubt => self.not_run(error),
            ReceiptAnswer::Unreadable(error) | ReceiptAnswer::Obscure(error) => self.unknown(error),
        };
        ops.iter().for_each(|index| self.ledger.settle(index, ruling));
        let error = self.ledger.error(ruling.grounds);
        let has_run = error.is_some_and(|error| error.cause() == Cause::ReplyNotKept);
        if is_sequence && matches!(ending, Ending::Settled) && !has_run {
            let mismatch = || Error::invalid("the sequence holds other commands at this place");
            return Ending::Broken(error.cloned().unwrap_or_else(mismatch));
        }
        ending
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
                None => self.unknown(Error::unexpected("the receipt script")),
                Some(reply) if is_not_kept(reply) => self.not_kept(index),
                Some(reply) if is_not_run(reply) => match reply.as_error() {
                    Some(line) => self.failure(line, false),
                    None => self.not_run(Cause::Aborted),
                },
                Some(reply) => self.reply(index, reply),
            };
            let has_run = !reply.is_some_and(is_not_run);
            let group = Some(if has_run { Verdict::Confirmed } else { Verdict::Failed });
            let ruling = Ruling { group, is_duplicate, covers_all_attempts: has_receipt, ..ruling };
            self.ledger.settle(index, ruling);
        }
        Ending::Settled
    }
}
