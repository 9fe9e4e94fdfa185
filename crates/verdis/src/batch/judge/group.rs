//! Judges MULTI, the commands that it queues, and EXEC.

use std::ops::Range;

use super::{CommandResult, DeliveryReader, Ending, Judge, error_of, from_proxy, refused};
use crate::batch::Ops;
use crate::batch::ledger::Ruling;
use crate::resp::Frames;
use crate::verdict::{Author, Cause, Error, Failure, Verdict};

/// What EXEC said.
pub(crate) enum ExecReply<'a> {
    Ran(Frames<'a>),
    Other(Ending),
}

impl Judge<'_> {
    /// Judges MULTI, the commands of `range` and EXEC.
    pub(crate) fn group(&mut self, range: Range<usize>, reader: &mut DeliveryReader<'_>) -> Ending {
        let ops = Ops::Run(range.clone());
        match self.exec(&ops, false, 0, reader) {
            ExecReply::Other(ending) => ending,
            ExecReply::Ran(replies) => {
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
        reader: &mut DeliveryReader<'w>,
    ) -> ExecReply<'w> {
        let multi = reader.next();
        let count = extra + if is_scripted { 1 } else { ops.len() };
        let queued: Vec<_> = (0..count).map(|_| reader.next()).collect();
        let exec = reader.next();
        let own = |position: usize| queued[extra + if is_scripted { 0 } else { position }];
        for (position, index) in ops.iter().enumerate() {
            self.ledger.lines[index].attempts +=
                u32::from(!matches!(own(position), CommandResult::Unsent));
        }
        let is_open = matches!(multi, CommandResult::Reply(reply) if reply.as_error().is_none());
        let is_guarded =
            is_open || queued.iter().all(|result| matches!(result, CommandResult::Unsent));
        let queue_error = queued.iter().find_map(|result| error_of(*result));

        let mut errors =
            queued.iter().chain([&multi, &exec]).filter_map(|result| error_of(*result));
        if let Some(line) = errors.find(|line| Failure::author(line) == Author::Proxy) {
            self.ledger.settle_all(ops.iter(), Verdict::Unknown, from_proxy(line));
            return ExecReply::Other(Ending::Irregular(from_proxy(line)));
        }
        let (verdict, group, error, ending) = match exec {
            _ if !is_open && matches!(multi, CommandResult::Reply(_)) => {
                return ExecReply::Other(self.unwrapped(ops, is_scripted, own, reader));
            }
            CommandResult::Reply(reply)
                if reply.is_array() && reply.elements().count() == count =>
            {
                let mut replies = reply.elements();
                replies.by_ref().take(extra).for_each(drop);
                return ExecReply::Ran(replies);
            }
            CommandResult::Reply(reply) if reply.is_nil() => {
                let error = Error::new(Cause::Aborted, "a watched key was touched");
                (Verdict::NotRun, Verdict::NotRun, error, Ending::Conflict)
            }
            CommandResult::Reply(reply) => match reply.as_error() {
                Some(line) => {
                    let reason = queue_error.unwrap_or_else(|| abort_reason(line));
                    let code = Failure::known_code(reason);
                    let message = format!("its group was refused as a whole ({code})");
                    let error = Error::new(Cause::Aborted, message).with_code(code);
                    (Verdict::NotRun, Verdict::Failed, error, refused(reason))
                }
                None => {
                    let error = Error::unexpected("EXEC");
                    (Verdict::Unknown, Verdict::Unknown, error.clone(), Ending::Irregular(error))
                }
            },
            CommandResult::Unsent if is_guarded => {
                (Verdict::NotRun, Verdict::NotRun, reader.error(), Ending::Unsent(reader.error()))
            }
            // Without MULTI's answer, commands that left may have run unwrapped.
            CommandResult::Unsent | CommandResult::Silence => {
                (Verdict::Unknown, Verdict::Unknown, reader.error(), Ending::Lost(reader.error()))
            }
        };
        let grounds = self.ledger.keep_error(error);
        for (position, index) in ops.iter().enumerate() {
            let ruling = match own(position) {
                CommandResult::Unsent => Ruling::new(Verdict::NotRun, grounds),
                result => error_of(result)
                    .map_or(Ruling::new(verdict, grounds), |line| self.failure(line, false)),
            };
            self.ledger.settle(index, Ruling { group: Some(group), ..ruling });
        }
        ExecReply::Other(ending)
    }

    /// MULTI was refused after all, so each command stands by its own reply.
    fn unwrapped<'w>(
        &mut self,
        ops: &Ops,
        is_scripted: bool,
        own: impl Fn(usize) -> CommandResult<'w>,
        reader: &DeliveryReader<'_>,
    ) -> Ending {
        let error =
            Error::new(Cause::Denied, "the server refused MULTI, so the commands ran without it");
        for (position, index) in ops.iter().enumerate() {
            let ruling = match own(position) {
                CommandResult::Reply(reply) if !is_scripted => self.reply(index, reply),
                CommandResult::Unsent => self.not_run(reader.error()),
                _ => self.unknown(error.clone()),
            };
            self.ledger.settle(index, Ruling { group: Some(Verdict::Unmet), ..ruling });
        }
        Ending::Irregular(error)
    }

    /// Settles the operations of a group that ran, by the elements of EXEC's reply.
    pub(crate) fn elements(&mut self, range: Range<usize>, replies: Frames<'_>) {
        for (index, reply) in range.zip(replies) {
            let ruling = Ruling { group: Some(Verdict::Confirmed), ..self.reply(index, reply) };
            self.ledger.settle(index, ruling);
        }
    }
}

/// When EXEC itself is refused, the server quotes the reason after its own words.
fn abort_reason(line: &[u8]) -> &[u8] {
    line.strip_prefix(b"EXECABORT Transaction discarded because of: ").unwrap_or(line)
}
