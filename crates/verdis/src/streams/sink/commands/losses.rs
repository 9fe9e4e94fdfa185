//! Says what the slots of a Cluster have lost. No I/O.

use crate::streams::entry::StreamId;
use crate::verdict::{Cause, Error, Verdict};

const OPENING: &str = "the target has lost entries that it confirmed";
const SLOTS_SHOWN: usize = 10;

pub(super) struct Loss {
    pub(super) slot: u16,
    pub(super) entries: u64,
    /// The last entry that the slot still has, if that is known.
    pub(super) after: Option<StreamId>,
}

/// `losses` is empty if it is not known which slots they are.
pub(super) fn slots_behind(mut losses: Vec<Loss>) -> Error {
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
    let message = format!(
        "{OPENING}, as in a failover or an eviction{extent}; the checkpoint has passed them, so they cannot be delivered again; restore the node, or forget the job and rebuild its keys"
    );
    Error::new(Cause::RolledBack, message).with_verdict(Verdict::Unknown)
}

/// Whether the error is a loss that going on with the job cannot repair.
#[must_use]
pub fn is_slot_behind(error: &Error) -> bool {
    error.cause() == Cause::RolledBack && error.to_string().starts_with(OPENING)
}
