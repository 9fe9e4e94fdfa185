//! Puts what the scripts answer into words.

use super::Commands;
use super::losses::slots_behind;
use super::stored::{keys_lost, newer_format, texts};
use crate::connection::Delivery;
use crate::streams::entry::{FailureKind, SinkError};
use crate::streams::sink::{Page, taken_over};
use crate::verdict::{Cause, Error, Failure};

/// The two values that follow the script's status, if that is the `expected` one.
pub(super) fn answer<'a>(
    delivery: &'a Delivery,
    expected: &str,
) -> Result<[&'a str; 2], SinkError> {
    let [status, first, second] =
        texts(Some(Error::check("the replay's script", delivery.replies().next())?));
    let error = match status {
        _ if status == expected => return Ok([first, second]),
        "taken" => return Err(taken_over()),
        "behind" => Error::new(
            Cause::RolledBack,
            "the target has lost pages that it confirmed, or the job's checkpoint, as in a failover, a restart or an eviction",
        ),
        "slot_behind" => slots_behind(Vec::new()),
        "left_over" => Error::new(
            Cause::Sink,
            "a job of this name has written to the target, and its checkpoint is gone, so going on could repeat entries; restore it, or forget the job to start over",
        ),
        "keys_lost" => keys_lost(),
        "unreadable" => newer_format(),
        _ => Error::unexpected("the replay's script"),
    };
    Err(error.into())
}

/// What the target said, and whose fault that is. `failure` is from `run_entry` in `entry.lua`.
pub(super) fn in_words(failure: &str) -> (String, FailureKind) {
    let (code, commands) = failure.split_once(' ').unwrap_or((failure, ""));
    let (said, kind) = meaning(code);
    let words = match commands {
        "" => said.to_owned(),
        _ if commands.contains(',') => format!("{said}, so commands {commands} are missing"),
        _ => format!("{said}, so command {commands} is missing"),
    };
    (words, kind)
}

fn meaning(code: &str) -> (&str, FailureKind) {
    match code {
        "UNKNOWN" => ("that it has no such command", FailureKind::Outage),
        "LOWID" => ("ERR: the stream has had this id or a higher one", FailureKind::Entry),
        "NOTINTEGER" => ("ERR: a value is no integer, or out of range", FailureKind::Entry),
        "NOTFLOAT" => ("ERR: a value is no number", FailureKind::Entry),
        "OVERFLOW" => ("ERR: the sum would overflow", FailureKind::Entry),
        "SYNTAX" => ("ERR: a syntax error", FailureKind::Entry),
        _ => {
            let code = Failure::known_code(code.as_bytes());
            (code, FailureKind::of_redis_code(code))
        }
    }
}

impl Commands {
    /// Tells the page what a script's letter says of an entry. Returns whether to go on.
    pub(super) fn report(&self, page: &mut Page<'_>, index: usize, letter: u8, code: &str) -> bool {
        match letter {
            b'D' => page.delivered(index),
            b'R' => page.duplicate(index),
            _ => return page.failed(index, &self.failure(letter, code, page.group().is_some())),
        }
        true
    }

    /// The error of an entry that got the letter `F` or `P`.
    fn failure(&self, letter: u8, code: &str, is_of_a_group: bool) -> SinkError {
        // A group hands out an entry that is claimed after later ones, so the next may well fit.
        if self.is_copy && code == "LOWID" && is_of_a_group {
            return SinkError::new(
                "its id cannot be kept, since the target stream has had that id or a higher one",
            );
        }
        if self.is_copy && code == "LOWID" {
            let message = "the target stream has had the next entry's id or a higher one; an id can be kept only in a stream that ends before it";
            return SinkError::new(message).fatal();
        }
        let (said, kind) = in_words(code);
        match letter {
            b'P' => SinkError::applied_in_part(&said),
            _ => SinkError::new(format_args!("the target answered {said}")),
        }
        .with_kind(if self.is_copy { FailureKind::Outage } else { kind })
    }
}
