//! Reads what the scripts answer, and puts their failures into words. No I/O.

use super::Commands;
use super::stored::{keys_lost, newer_format, texts};
use crate::connection::Delivery;
use crate::resp::Reply;
use crate::streams::entry::{FailureKind, SinkError, StreamId};
use crate::streams::sink::tally::{Span, Tally, unreadable};
use crate::streams::sink::{Page, taken_over};
use crate::verdict::{Cause, Error, Failure, Verdict};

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
        "slot_behind" => slots_behind(Vec::new(), Obstacle::None),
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
fn in_words(failure: &str) -> (String, FailureKind) {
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

/// The tally in the script's answer, and the number of the last page that the run `owner` has there.
pub(super) fn parse_tally(delivery: &Delivery, owner: &str) -> Result<(Tally, u64), Error> {
    let (mut tally, mut own_page) = (Tally::default(), 0);
    let fields = delivery.replies().flat_map(Reply::elements).nth(1).ok_or_else(unreadable)?;
    for (name, value) in fields.pairs() {
        let (name, value) = name.as_str().zip(value.as_str()).ok_or_else(unreadable)?;
        match name.split_once(':').unwrap_or((name, "")) {
            ("done", _) => {
                let ids = value.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>();
                let ids = ids.map_err(|_| unreadable())?;
                tally.done = ids
                    .chunks_exact(2)
                    .map(|ids| Span { after: ids[0], through: ids[1] })
                    .collect();
            }
            ("pages", _) => tally.pages = value.parse().map_err(|_| unreadable())?,
            ("sample", rank) => {
                let sample = rank.parse().ok().zip(serde_json::from_str(value).ok());
                tally.samples.extend([sample.ok_or_else(unreadable)?]);
            }
            ("partial", id) => {
                let said = in_words(value).0;
                tally.partial.push((id.parse().map_err(|_| unreadable())?, said));
            }
            ("run", run) if run == owner => own_page = value.parse().map_err(|_| unreadable())?,
            _ => {}
        }
    }
    Ok((tally, own_page))
}

const SLOTS_BEHIND: &str = "the target has lost entries that it confirmed";
const BEYOND_REPAIR: &str = "they cannot be delivered again";
const SLOTS_SHOWN: usize = 10;

pub(super) struct Loss {
    pub(super) slot: u16,
    pub(super) entries: u64,
    /// The last entry that the slot still has, if that is known.
    pub(super) after: Option<StreamId>,
}

/// Why lost entries cannot be delivered again.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    None,
    NoProof,
    EntriesGone,
}

/// `losses` is empty if it is not known which slots they are.
pub(super) fn slots_behind(mut losses: Vec<Loss>, obstacle: Obstacle) -> Error {
    losses.sort_unstable_by_key(|loss| loss.slot);
    let mut extent = String::new();
    if !losses.is_empty() {
        let entries = losses.iter().fold(0_u64, |sum, loss| sum.saturating_add(loss.entries));
        let slots = losses.iter().take(SLOTS_SHOWN).map(|loss| loss.slot.to_string());
        let noun = if losses.len() == 1 { "slot" } else { "slots" };
        extent = format!(": at least {entries} in {noun} {}", Vec::from_iter(slots).join(", "));
        if losses.len() > SLOTS_SHOWN {
            extent += &format!(" and {} more", losses.len() - SLOTS_SHOWN);
        }
        if let Some(after) = losses.iter().map(|loss| loss.after).min().flatten() {
            extent += &format!(", all after {after}");
        }
    }
    let why = match obstacle {
        Obstacle::None => String::new(),
        Obstacle::NoProof => format!(
            "; {BEYOND_REPAIR}, since only Verdis's marks may be gone, by eviction or expiry"
        ),
        Obstacle::EntriesGone => {
            format!("; {BEYOND_REPAIR}, since they are no longer in the stream, or fail now")
        }
    };
    let message = format!("{SLOTS_BEHIND}, as in a failover{extent}{why}");
    Error::new(Cause::RolledBack, message).with_verdict(Verdict::Unknown)
}

/// Whether the error is a loss that going on with the job cannot repair.
#[must_use]
pub fn is_beyond_repair(error: &Error) -> bool {
    is_slot_behind(error) && error.to_string().contains(BEYOND_REPAIR)
}

/// Whether the error is a loss of entries that the checkpoint has passed.
pub(crate) fn is_slot_behind(error: &Error) -> bool {
    error.cause() == Cause::RolledBack && error.to_string().starts_with(SLOTS_BEHIND)
}
