//! What `verdis drill` needs beyond the library's drill.

pub use crate::drill::census::Census;
pub use crate::drill::comparison::Writes;
use crate::drill::{Drill, Finding};
use crate::verdict::Error;

/// Starts counting the writes that the server runs.
pub async fn count_writes(drill: &Drill) -> Result<Census, Error> {
    drill.census().await
}

/// Which of `redis-py` and `redis-rs` clients have named as their library.
pub fn client_libraries(drill: &Drill) -> Vec<&'static str> {
    drill.libraries()
}

/// The same finding if it is an unsafe retry, and otherwise an inconclusive one.
pub fn with_loss_in_doubt(finding: Finding) -> Finding {
    finding.with_loss_in_doubt()
}
