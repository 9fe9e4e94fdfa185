//! What the server knows of a file besides its cursors: its record, its receipts, and signs of lost data.

mod earlier_run;
mod feasibility;
mod masters;
mod receipt_check;
mod receipts;
mod record;
mod recording;
mod replication;
mod used_ids;

pub(crate) use earlier_run::EarlierRun;
pub(crate) use masters::Masters;
pub(crate) use receipt_check::{CheckedUnit, ReceiptCheck, shows_a_run};
pub(crate) use record::{Damage, RecordStore, StoredRecord, can_evict_any_key, missing_reasons};
pub(crate) use recording::RecordUpdate;
pub(crate) use replication::{AtRisk, ReplicationWatch};
pub(crate) use used_ids::forget_ids;
