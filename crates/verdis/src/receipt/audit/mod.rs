//! The audit trail: a capped stream per key that says who wrote it. See `docs/internals/formats.md`.

use std::time::{Duration, SystemTime};

use crate::connection::Request;
use crate::receipt::{check_storage, millis};
use crate::resp::Reply;
use crate::topology::{Topology, stored_key};
use crate::verdict::{Cause, Error};

/// How audit trails are named and bounded, for [`ClientBuilder::audit`].
///
/// Writes are recorded only where an actor is named.
///
/// ```no_run
/// # async fn example(url: &str) -> Result<(), verdis::Error> {
/// let short = verdis::Audit::new().length(50);
/// let client = verdis::Client::builder(url).actor("billing").audit(short).connect().await?;
/// # Ok(()) }
/// ```
///
/// [`ClientBuilder::audit`]: crate::ClientBuilder::audit
#[derive(Clone, Debug)]
#[must_use]
pub struct Audit {
    prefix: String,
    length: u32,
    ttl: Duration,
}

impl Audit {
    /// Trails under `verdis:audit:` that keep 1,000 records, for 24 hours after the last write.
    pub fn new() -> Self {
        Self { prefix: "verdis:audit:".to_owned(), length: 1000, ttl: Duration::from_secs(86_400) }
    }

    /// What the names of trails start with. No braces.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    pub(crate) fn key_prefix(&self) -> &str {
        &self.prefix
    }

    /// How many records each key keeps. At least 1.
    pub fn length(mut self, records: u32) -> Self {
        self.length = records.max(1);
        self
    }

    /// How long a trail outlives its last record.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = ttl;
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.prefix.is_empty() {
            return Err(Error::invalid(
                "the audit prefix must not be empty, or a trail would be its own key",
            ));
        }
        check_storage("audit", &self.prefix, self.ttl)
    }

    pub(crate) fn key(&self, slot: Option<u16>, key: &[u8]) -> Vec<u8> {
        stored_key(&self.prefix, slot, key)
    }

    pub(crate) fn records<'a>(&self, actor: &'a str) -> Records<'a> {
        let (length, ttl) = (self.length.to_string(), millis(self.ttl).to_string());
        Records { actor, length, ttl, records: Vec::new() }
    }

    pub(crate) async fn read(
        &self,
        topology: &Topology,
        key: &[u8],
    ) -> Result<Vec<AuditRecord>, Error> {
        let routes = topology.routes().await?;
        let slot = routes.slot(key);
        let request =
            Request::of([b"XRANGE", self.key(routes.tag(slot), key).as_slice(), b"-", b"+"]);
        let delivery =
            topology.ask(slot, topology.default_database(), &request, topology.retry()).await?;
        let entries = Error::check("XRANGE of the audit trail", delivery.replies().next())?;
        entries.elements().map(|entry| AuditRecord::parse(key, entry)).collect()
    }
}

impl Default for Audit {
    fn default() -> Self {
        Self::new()
    }
}

/// What one script call writes to the trails. `trail.lua` reads it.
#[derive(Debug, serde::Serialize)]
pub(crate) struct Records<'a> {
    actor: &'a str,
    length: String,
    ttl: String,
    records: Vec<serde_json::Value>,
}

impl Records<'_> {
    /// Adds the record of the next step, whose trails are at these places among the call's keys.
    pub(crate) fn push(&mut self, operation: &str, trails: std::ops::Range<usize>) {
        self.records.extend([operation.into(), (trails.start + 1).into(), trails.end.into()]);
    }
}

/// One write to one key, as its writer recorded it. A write that changed nothing leaves one too.
#[derive(Clone, PartialEq, Eq)]
pub struct AuditRecord {
    key: Vec<u8>,
    id: String,
    actor: String,
    operation: Option<String>,
    command: String,
}

impl AuditRecord {
    pub(crate) fn parse(key: &[u8], entry: Reply<'_>) -> Result<Self, Error> {
        let mut parts = entry.elements();
        let (id, fields) =
            parts.next().zip(parts.next()).ok_or_else(|| Error::unexpected("XRANGE"))?;
        let text = |reply: Option<Reply<'_>>| {
            String::from_utf8_lossy(reply.and_then(Reply::as_bytes).unwrap_or_default())
                .into_owned()
        };
        if text(fields.field("v")) != "1" {
            let message = "an audit record is not in format version 1; a newer Verdis or another program wrote it";
            return Err(Error::new(Cause::Unsupported, message));
        }
        Ok(Self {
            key: key.to_vec(),
            id: text(Some(id)),
            actor: text(fields.field("actor")),
            operation: Some(text(fields.field("op"))).filter(|id| !id.is_empty()),
            command: text(fields.field("command")),
        })
    }

    /// The key that was written.
    #[must_use]
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// When, by the server's clock.
    #[must_use]
    pub fn time(&self) -> SystemTime {
        let millis = self.id.split('-').next().and_then(|millis| millis.parse().ok()).unwrap_or(0);
        SystemTime::UNIX_EPOCH
            .checked_add(Duration::from_millis(millis))
            .unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Who, in the writer's own words.
    #[must_use]
    pub fn actor(&self) -> &str {
        &self.actor
    }

    /// The write's operation id or label, if it had one.
    #[must_use]
    pub fn op_id(&self) -> Option<&str> {
        self.operation.as_deref()
    }

    /// The command's name.
    #[must_use]
    pub fn command(&self) -> &str {
        &self.command
    }
}

impl std::fmt::Debug for AuditRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut record = f.debug_struct("AuditRecord");
        record.field("id", &self.id).field("actor", &self.actor).field("op_id", &self.operation);
        record.field("command", &self.command).finish_non_exhaustive()
    }
}
