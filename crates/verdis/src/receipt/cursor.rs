//! What a call says about its sequence's cursor. See `cursor.lua`.

use serde::Serialize;

/// The call applies if the cursor is at `previous`, and moves it to `number`.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct CursorMove {
    pub(crate) number: u64,
    pub(crate) previous: u64,
    /// The receipts of batches up to this one may be dropped.
    pub(crate) release: u64,
    /// Set if the cursor counts operations and not batches, as that of a job does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) counted: Option<serde_json::Value>,
}
