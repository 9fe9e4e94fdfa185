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
    pub(crate) counted: Option<JobHeader>,
}

/// What the call of a job says besides.
#[derive(Clone, Debug, Default, Serialize)]
pub struct JobHeader {
    /// The cursor need not exist yet.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub opens: bool,
    /// Receipts that the cursor may drop.
    #[serde(flatten)]
    pub release: Option<Release>,
}

/// Replaces the receipts of some operations with notes, once the job's journal has their verdicts.
#[derive(Clone, Debug, Serialize)]
pub struct Release {
    /// The position before the first of them.
    pub after: u64,
    /// The position after the last.
    #[serde(rename = "release")]
    pub through: u64,
    /// What the cursor must remember of them.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub notes: String,
}
