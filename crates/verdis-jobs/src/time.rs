//! Times as they are stored and shown, and the limit on optional waits.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{Error, Result};

const OPTIONAL_ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// For a request that the run can do without, so that a silent server does not hold it up.
pub(crate) async fn briefly<T>(request: impl Future<Output = T>) -> Result<T> {
    let answer = tokio::time::timeout(OPTIONAL_ANSWER_TIMEOUT, request).await;
    answer.map_err(|_| Error::stopped("the server did not answer in time"))
}

/// In milliseconds since 1970.
pub(crate) fn now_millis() -> u64 {
    jiff::Timestamp::now().as_millisecond().cast_unsigned()
}

pub(crate) fn from_millis(millis: u64) -> SystemTime {
    UNIX_EPOCH.checked_add(Duration::from_millis(millis)).unwrap_or(UNIX_EPOCH)
}
