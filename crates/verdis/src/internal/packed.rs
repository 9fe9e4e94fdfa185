//! Commands and replies as bytes, for front doors that have another client's sockets. No I/O.

use bytes::Bytes;

use crate::batch::{Batch, DeliveryReader, Judge, Ledger, Report};
use crate::connection::Request;
use crate::process::Ids;
use crate::resp::{Arguments, Frames, Reply, integer};
use crate::session::{Failure, Rules};
use crate::verdict::{Error, Redactor, SessionError};

/// Whether a Cluster node that is the wrong one for this command would say so, or do no harm.
/// Any node answers a command without keys, such as FLUSHALL, as if it had been meant.
#[must_use]
pub fn finds_its_node(rules: &Rules, command: &[u8]) -> bool {
    let arguments = Arguments::new(command);
    let mut has_key = false;
    if let Some(table) = rules.table.get() {
        table.each_known_key(&arguments, |_| has_key = true);
    }
    let name = arguments.get(0).unwrap_or_default();
    let is = |word: &&str| name.eq_ignore_ascii_case(word.as_bytes());
    has_key || ["MULTI", "EXEC", "ASKING", "PUBLISH"].iter().any(is)
}

/// Whether any of these replies shows a command that ran without an error.
#[must_use]
pub fn has_success(replies: &[u8]) -> bool {
    let mut successes = 0;
    for reply in Frames::new(replies) {
        match reply.as_error() {
            // This takes back the OK to its block's MULTI.
            Some(line) if line.starts_with(b"EXECABORT") => successes = 0,
            None if !reply.is_status("QUEUED") => successes += 1,
            _ => {}
        }
        if successes > 1 {
            break;
        }
    }
    successes > 0
}

/// Describes commands for log records, as a client with these rules and this salt would.
#[must_use]
pub fn redactor(rules: &Rules, salt: &[u8]) -> Redactor {
    Redactor::new(salt).with_table(rules.table.get().cloned())
}

/// A reply's frame.
#[must_use]
pub fn raw(reply: Reply<'_>) -> &[u8] {
    reply.raw()
}

/// The words of `command`, which must be a whole array of strings.
#[must_use]
pub fn arguments(command: &[u8]) -> Arguments<'_> {
    Arguments::new(command)
}

/// The elements of `frame`, which must be whole. There are none unless it is an aggregate or a push.
pub fn elements(frame: &[u8]) -> impl Iterator<Item = Reply<'_>> {
    Reply::new(frame).elements()
}

/// A command of these words.
#[must_use]
pub fn command(words: &[impl AsRef<[u8]>]) -> Bytes {
    Request::of(words).wire.into()
}

/// Splits packed commands.
///
/// # Errors
/// Unless they are whole, non-empty RESP arrays of strings.
pub fn commands(mut packed: Bytes) -> Result<Vec<Bytes>, Error> {
    let mut commands = Vec::new();
    while !packed.is_empty() {
        let len = command_len(&packed)
            .ok_or_else(|| Error::invalid("a command must be a whole RESP array of strings"))?;
        commands.push(packed.split_to(len));
    }
    Ok(commands)
}

fn command_len(bytes: &[u8]) -> Option<usize> {
    fn header(bytes: &[u8], kind: u8) -> Option<(usize, &[u8])> {
        let bytes = bytes.strip_prefix(&[kind])?;
        let (digits, rest) = bytes.split_at(bytes.iter().position(|byte| !byte.is_ascii_digit())?);
        Some((usize::try_from(integer(digits)?).ok()?, rest.strip_prefix(b"\r\n")?))
    }
    let (count, mut rest) = header(bytes, b'*').filter(|(count, _)| *count > 0)?;
    for _ in 0..count {
        let (len, string) = header(rest, b'$')?;
        rest = string.get(len..)?.strip_prefix(b"\r\n")?;
    }
    Some(bytes.len() - rest.len())
}

/// Makes a batch of packed commands, as one group if it `is_atomic`.
///
/// # Errors
/// As [`commands`].
pub fn batch(packed: Bytes, is_atomic: bool) -> Result<Batch, Error> {
    let mut batch = Batch::new();
    for command in commands(packed)? {
        batch.push_arguments(Arguments::new(&command));
    }
    if is_atomic && !batch.is_empty() {
        batch.group_from(0);
    }
    Ok(batch)
}

/// Judges the replies that a [`Conversation`](crate::internal::Conversation) gave for a [`batch`].
/// A group's replies include those to MULTI and EXEC.
///
/// # Errors
/// If the system gives no randomness for the report's id.
pub fn judge(batch: Batch, replies: &Bytes, failure: Option<&Failure>) -> Result<Report, Error> {
    let (mut ledger, mut frames) = (Ledger::new(&batch), Frames::new(replies));
    let (mut judge, mut unanswered) = (Judge::new(&batch, &mut ledger, replies), Vec::new());
    for unit in batch.units() {
        let is_group = batch.group(unit.start).is_some();
        let start = replies.len() - frames.remaining_bytes();
        let last = frames.nth(if is_group { unit.len() + 1 } else { 0 });
        let mut reader = DeliveryReader::of_replies(&replies[start..]);
        match failure.zip(last.and_then(Reply::as_error).and_then(SessionError::of)) {
            Some((failure, own)) => unanswered.push((unit, own.verdict(), failure.error.clone())),
            None if is_group => _ = judge.group(unit, &mut reader),
            None => _ = judge.command(unit.start, &mut reader),
        }
    }
    for (unit, verdict, error) in unanswered {
        ledger.settle_all(unit, verdict, error);
    }
    Ok(Report::new(Ids::new()?.next(), batch, ledger))
}

/// A report in which nothing left the process.
///
/// # Errors
/// As [`judge`].
pub fn not_run(batch: Batch, error: &Error) -> Result<Report, Error> {
    let mut ledger = Ledger::new(&batch);
    ledger.refuse(error);
    Ok(Report::new(Ids::new()?.next(), batch, ledger))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_aborted_block_is_no_success() {
        let aborted = "+OK\r\n+QUEUED\r\n-READONLY no\r\n-EXECABORT no\r\n";
        assert!(!has_success(aborted.as_bytes()));
        assert!(has_success(format!(":1\r\n{aborted}").as_bytes()));
        assert!(has_success(format!("{aborted}:1\r\n").as_bytes()));
    }

    #[test]
    fn only_whole_commands_are_split() {
        let split =
            |packed: &'static [u8]| commands(Bytes::from_static(packed)).map(|all| all.len());
        assert_eq!(split(b"*1\r\n$4\r\nPING\r\n*2\r\n$3\r\nGET\r\n$0\r\n\r\n").ok(), Some(2));
        for bad in [&b"PING\r\n"[..], b"*0\r\n", b"*1\r\n:1\r\n", b"*1\r\n$9\r\nPING\r\n", b"*\r\n"]
        {
            assert!(split(bad).is_err(), "{}", bad.escape_ascii());
        }
    }
}
