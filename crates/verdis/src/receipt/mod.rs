//! Receipts: what Verdis stores so that an operation applies once. See `docs/internals/formats.md`.

mod answer;
mod audit;
mod baseline;
mod call;
mod claim;
mod conditions;
mod cursor;
mod lifetime;
mod lookup;
mod script;
mod snapshot;
mod steps;
mod stored;
mod user_scripts;

use std::time::Duration;

pub(crate) use answer::{ReceiptAnswer, is_not_kept, is_not_run};
pub(crate) use audit::Records;
pub use audit::{Audit, AuditRecord};
pub(crate) use baseline::Baseline;
pub use baseline::MissingReason;
pub(crate) use call::{Mode, ReceiptCall, Unit, fingerprint};
pub(crate) use claim::{Claim, IDS_AT_ONCE};
pub(crate) use conditions::StoredConditions;
pub(crate) use cursor::CursorMove;
pub use cursor::{JobHeader, Release};
pub(crate) use lifetime::{EvictionPolicy, Lasts, Lifetime, index_key};
pub use lookup::ReceiptId;
pub(crate) use lookup::Stored;
pub(crate) use script::{SCRIPT, Script, record_script};
pub(crate) use snapshot::ServerSnapshot;
pub(crate) use steps::Steps;
pub use stored::{Receipt, ReceiptState};
pub(crate) use user_scripts::{Host, Scripts, UserScript};

use crate::topology::stored_key;
use crate::verdict::{Cause, Error};

const MAX_ID_BYTES: usize = 1024;

/// How receipts are named and how long they last, for [`ClientBuilder::receipts`].
///
/// ```no_run
/// # async fn example(url: &str) -> Result<(), verdis::Error> {
/// let week = verdis::Receipts::new().ttl(std::time::Duration::from_secs(7 * 86_400));
/// let client = verdis::Client::builder(url).receipts(week).connect().await?;
/// # Ok(()) }
/// ```
///
/// [`ClientBuilder::receipts`]: crate::ClientBuilder::receipts
#[derive(Clone, Debug)]
#[must_use]
pub struct Receipts {
    pub(crate) prefix: String,
    pub(crate) ttl: Duration,
    max_bytes: usize,
    pub(crate) never_evicts: bool,
}

impl Receipts {
    /// Receipts under `verdis:` that last 24 hours and keep up to 1 MiB of replies.
    pub fn new() -> Self {
        Self {
            prefix: "verdis:".to_owned(),
            ttl: Duration::from_secs(86_400),
            max_bytes: 1 << 20,
            never_evicts: false,
        }
    }

    /// What the names of receipts, job cursors and replay checkpoints start with. No braces.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// How long a receipt lasts, and so how long its id is deduplicated. At least 100 ms.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = ttl;
        self
    }

    /// How many bytes of replies one receipt keeps. The first caller always gets them all. Past the
    /// limit, a duplicate gets verdicts and replies of up to 64 bytes, but not the longer ones.
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.max_bytes = max_bytes;
        self
    }

    /// Declares that the server evicts no receipt or tally, since it never fills up. Without this, ids and
    /// tallies are refused under an `allkeys-*` policy. And where INFO is denied, an operation in doubt
    /// whose receipt is missing stays `Unknown`.
    pub fn assume_no_eviction(mut self, assume: bool) -> Self {
        self.never_evicts = assume;
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_storage("receipt", &self.prefix, self.ttl)
    }

    /// Refuses a server that could evict `what`, after which writes would apply again.
    pub(crate) fn check_kept(&self, what: &str, policy: EvictionPolicy) -> Result<(), Error> {
        if self.never_evicts || policy != EvictionPolicy::AnyKey {
            return Ok(());
        }
        Err(Error::new(
            Cause::Unsupported,
            format_args!(
                "this server may evict any key, and without {what} a write would apply again; set maxmemory-policy to noeviction or a volatile one, or pass --assume-no-eviction (assume_no_eviction in code) if it never fills up"
            ),
        ))
    }

    pub(crate) fn key(&self, slot: Option<u16>, id: &str) -> Vec<u8> {
        stored_key(&[&self.prefix, "receipt:"].concat(), slot, id.as_bytes())
    }

    /// A key that is written and removed just before a WAIT.
    pub(crate) fn wait_key(&self) -> String {
        format!("{}wait", self.prefix)
    }

    pub(crate) fn cursor_key(&self, slot: Option<u16>, name: &str) -> Vec<u8> {
        stored_key(&format!("{}sequence:", self.prefix), slot, name.as_bytes())
    }
}

impl Default for Receipts {
    fn default() -> Self {
        Self::new()
    }
}

pub(crate) fn check_storage(what: &str, prefix: &str, ttl: Duration) -> Result<(), Error> {
    if prefix.contains(['{', '}']) {
        return Err(Error::invalid(format_args!(
            "the {what} prefix must not hold braces, which would choose its slot"
        )));
    }
    if !(Duration::from_millis(100)..=Duration::from_secs(86_400 * 3650)).contains(&ttl) {
        return Err(Error::invalid(format_args!(
            "the {what} lifetime must be between 100 ms and 10 years"
        )));
    }
    Ok(())
}

pub(crate) fn check_id(id: &str) -> Result<(), Error> {
    match id.len() {
        1..=MAX_ID_BYTES => Ok(()),
        _ => Err(Error::invalid("an operation id must have 1 to 1,024 bytes")),
    }
}

pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}
