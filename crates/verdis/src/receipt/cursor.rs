//! What a call says about its sequence's cursor.

use serde::Serialize;

/// A batch's place in its sequence.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Place {
    pub(crate) number: u64,
    pub(crate) previous: u64,
    pub(crate) release: u64,
}
