//! The server's lasting record of a file, which outlives its cursors and receipts. See `docs/internals/formats.md`.
//!
//! The main copy is in database 0. Each other database that the file writes to has one too, and so has each
//! master of a Cluster. A copy is written after the data beside it, so whatever takes that data takes
//! the copy too.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use verdis::internal::{CursorStore, MissingReason, RecordKey, ask_masters};
use verdis::{Cause, Client};

use crate::report::{Totals, Troubles};
use crate::time::{from_millis, now_millis};
use crate::{Error, Result, json};

pub(crate) const RECORD_VERSION: u32 = 1;

/// A database, and on a Cluster a slot.
pub(crate) type Place = (i64, Option<u16>);
const MAIN: Place = (0, None);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileRecord {
    pub(crate) v: u32,
    /// The digest of the file's commands, and their number.
    pub(crate) commands: String,
    pub(crate) lines: u64,
    /// The name of the job's cursors, if it has any.
    pub(crate) cursors: Option<String>,
    /// When the file finished, or else when a run last wrote this, in milliseconds since 1970.
    pub(crate) time: u64,
    pub(crate) finished: Option<FinalCounts>,
    /// The journal that knows of every line that was sent, if there is one.
    pub(crate) journal: Option<String>,
    /// Tells whether cursors or receipts may be gone. Without one, they may.
    pub(crate) ticket: Option<String>,
    /// The ticket's deadline by the writer's clock, for servers that do not tell their own.
    pub(crate) until: u64,
    pub(crate) copies: Vec<Place>,
    pub(crate) uses_database_0: bool,
    /// All names under which the file is recorded.
    pub(crate) names: Vec<String>,
}

/// How a file has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FinalCounts {
    pub(crate) confirmed: u64,
    pub(crate) unmet: u64,
    pub(crate) failed: u64,
    pub(crate) unknown: u64,
    pub(crate) not_run: u64,
    pub(crate) troubles: Troubles,
}

/// What the copies of a record say of the data beside them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Damage {
    None,
    /// The server, or one master of a Cluster, has gone back to an earlier state.
    Behind,
    /// This database was emptied. The cursors and receipts in database 0 do not show that.
    DataFlushed(i64),
    /// Database 0 was emptied, and the data is elsewhere.
    CursorsFlushed,
    /// Database 0 was emptied, and only a part of the data is elsewhere.
    PartlyFlushed,
    /// The whole record is gone, and eviction cannot have taken it. Only a journal can show this.
    Gone,
}

impl Damage {
    /// Corrects the reason for a missing cursor or receipt, which rests only on clocks and eviction counts.
    pub(crate) fn correct(self, reason: MissingReason) -> MissingReason {
        match self {
            Self::CursorsFlushed => MissingReason::Evicted,
            Self::PartlyFlushed => MissingReason::Unverifiable,
            Self::Gone if reason.spares_data() => MissingReason::Unverifiable,
            // The server has gone back, so the key may have been lost before it could expire.
            _ if self.shows_loss() && reason == MissingReason::Expired => {
                MissingReason::Unverifiable
            }
            _ => reason,
        }
    }

    /// Whether the cursors or receipts are gone, though data in other databases is not.
    pub(crate) fn has_flushed_keys(self) -> bool {
        matches!(self, Self::CursorsFlushed | Self::PartlyFlushed)
    }

    pub(crate) fn shows_loss(self) -> bool {
        matches!(self, Self::Behind | Self::DataFlushed(_) | Self::Gone)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct StoredRecord {
    pub(crate) record: FileRecord,
    pub(crate) damage: Damage,
    /// The main copy as it was read.
    text: Option<String>,
    /// The other copies that were there.
    present: Vec<Place>,
}

/// The record of one name, for a file that starts in one database.
pub(crate) struct RecordStore<'a> {
    client: &'a Client,
    key: String,
}

impl<'a> RecordStore<'a> {
    pub(crate) fn new(client: &'a Client, name: &str, database: i64) -> Self {
        let key = format!("{}-{database}", &blake3::hash(name.as_bytes()).to_hex()[..32]);
        Self { client, key }
    }

    /// Where a file that writes to these databases has copies.
    pub(crate) async fn places(client: &Client, databases: &BTreeSet<i64>) -> Result<Vec<Place>> {
        let slots = RecordKey::slot_per_master(client).await?;
        let mut places = Vec::new();
        for &database in databases {
            if database != 0 {
                match client.check_database(database).await {
                    // The file's own SELECT is refused too.
                    Err(error) if error.cause() == Cause::Denied => continue,
                    checked => checked?,
                }
            }
            if slots.is_empty() && database != 0 {
                places.push((database, None));
            }
            places.extend(slots.iter().map(|&slot| (database, Some(slot))));
        }
        Ok(places)
    }

    /// If the main copy is missing, it looks for another in `databases`.
    pub(crate) async fn read(&self, databases: &BTreeSet<i64>) -> Result<Option<StoredRecord>> {
        let mut text = self.at(MAIN).read().await?;
        if text.is_none() {
            let Some((place, record)) = self.any_copy(databases).await? else { return Ok(None) };
            // Another process may have written both since.
            text = self.at(MAIN).read().await?;
            if text.is_none() {
                let damage = match place {
                    (_, Some(_)) => Damage::Behind,
                    _ if record.uses_database_0 => Damage::PartlyFlushed,
                    _ => Damage::CursorsFlushed,
                };
                return Ok(Some(StoredRecord { record, damage, text, present: Vec::new() }));
            }
        }
        let record = FileRecord::parse(text.as_deref().unwrap_or_default())?;
        let (mut damage, mut present) = (Damage::None, Vec::new());
        for &place in &record.copies {
            let copy =
                self.at(place).read().await?.as_deref().map(FileRecord::parse).transpose()?;
            present.extend(copy.is_some().then_some(place));
            match (copy, place) {
                (None, _) if can_evict_any_key(self.client).await => {}
                (None, (database, None)) => {
                    damage = Damage::DataFlushed(database);
                    break;
                }
                (Some(copy), _) if copy.finished.is_some() || record.finished.is_none() => {}
                _ => damage = Damage::Behind,
            }
        }
        Ok(Some(StoredRecord { record, damage, text, present }))
    }

    /// Writes an unfinished record. False if the record is no longer as it was `found`.
    ///
    /// The writer can be killed between two copies, and the main one must never list a copy that was not
    /// written. So at first it lists only those that are there already.
    pub(crate) async fn write(
        &self,
        found: Option<&StoredRecord>,
        record: &FileRecord,
        uses_script: bool,
    ) -> Result<bool> {
        let text = serde_json::to_string(record)?;
        let mut main = found.and_then(|found| found.text.clone());
        let present = found.map(|found| found.present.clone()).unwrap_or_default();
        if !record.copies.is_empty() {
            let first = FileRecord { copies: present.clone(), ..record.clone() };
            let first = serde_json::to_string(&first)?;
            if !self.at(MAIN).replace(main.as_deref(), &first, uses_script).await? {
                return Ok(false);
            }
            main = Some(first);
        }
        // A copy that has vanished shows a flush, and must stay missing. And a copy on a new master that lacks
        // the main one would look as if only database 0 had been flushed, and so vouch for lost data.
        let may_create = async |place, main: Option<&str>| -> Result<bool> {
            Ok(!present.contains(&place) && self.at(MAIN).read().await?.as_deref() == main)
        };
        for &place in &record.copies {
            let held = self.at(place).read().await?;
            let may_write = held.is_some() || may_create(place, main.as_deref()).await?;
            if !may_write || !self.at(place).replace(held.as_deref(), &text, uses_script).await? {
                return Ok(false);
            }
        }
        if !self.at(MAIN).replace(main.as_deref(), &text, uses_script).await? {
            return Ok(false);
        }
        // A failover between these writes can take a new copy, which would look like a flush for ever.
        for &place in record.copies.iter().filter(|place| !present.contains(place)) {
            if self.at(place).read().await?.is_none() {
                if !may_create(place, Some(&text)).await? {
                    return Ok(false);
                }
                self.at(place).replace(None, &text, uses_script).await?;
            }
        }
        Ok(true)
    }

    /// Marks the record as finished, the main copy last. False if a script finds that a copy is not the one
    /// that was `written`.
    pub(crate) async fn finish(
        &self,
        written: &FileRecord,
        counts: FinalCounts,
        uses_script: bool,
    ) -> Result<bool> {
        let finished = FileRecord { time: now_millis(), finished: Some(counts), ..written.clone() };
        let (before, after) = (serde_json::to_string(written)?, serde_json::to_string(&finished)?);
        for &place in written.copies.iter().chain([&MAIN]) {
            if !self.at(place).replace(Some(&before), &after, uses_script).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The main copy goes last, since it lists the others.
    pub(crate) async fn remove(&self, copies: &[Place]) -> Result<()> {
        for &place in copies.iter().chain([&MAIN]) {
            self.at(place).remove().await?;
        }
        Ok(())
    }

    async fn any_copy(&self, databases: &BTreeSet<i64>) -> Result<Option<(Place, FileRecord)>> {
        for place in Self::places(self.client, databases).await? {
            if let Some(text) = self.at(place).read().await? {
                return Ok(Some((place, FileRecord::parse(&text)?)));
            }
        }
        Ok(None)
    }

    fn at(&self, (database, slot): Place) -> RecordKey<'a> {
        RecordKey::new(self.client, &self.key, database, slot)
    }
}

impl FileRecord {
    fn parse(text: &str) -> Result<Self> {
        parse_stored(text, RECORD_VERSION, "record of this file")
    }

    pub(crate) fn time(&self) -> SystemTime {
        from_millis(self.time)
    }

    /// Its time, for messages.
    pub(crate) fn date(&self) -> String {
        json::time(self.time()).unwrap_or_default()
    }
}

impl StoredRecord {
    /// The totals of a file that has finished, unless the server has lost some of it.
    pub(crate) fn intact_totals(&self) -> Option<FinalCounts> {
        self.record
            .finished
            .filter(|_| matches!(self.damage, Damage::None | Damage::CursorsFlushed))
    }

    /// Why the lines of its file are unknown to a run that has no journal of them.
    pub(crate) fn why_unknown(&self) -> String {
        let date = self.record.date();
        if self.record.finished.is_some() {
            return format!(
                "the file was applied at {date}, but the server has lost some of it since"
            );
        }
        format!(
            "the file was started at {date} and did not finish, and the server no longer knows how far it came"
        )
    }

    /// When the file finished, unless the server has lost some of it.
    pub(crate) fn applied_at(&self) -> Option<SystemTime> {
        self.intact_totals().map(|_| self.record.time())
    }

    /// Whether the file's cursors or receipts may be gone, though its data is not.
    pub(crate) async fn may_have_expired(&self, client: &Client) -> Result<bool> {
        let is_flushed = self.damage.has_flushed_keys();
        let Some(ticket) = self.record.ticket.as_ref().filter(|_| !is_flushed) else {
            return Ok(true);
        };
        let is_overdue =
            |reason| reason == MissingReason::Unverifiable && now_millis() >= self.record.until;
        let reasons = missing_reasons(client, Some(ticket)).await?;
        Ok(reasons.into_iter().any(|reason| reason.spares_data() || is_overdue(reason)))
    }
}

impl FinalCounts {
    pub(crate) fn of(totals: &Totals) -> Self {
        let Totals { confirmed, unmet, failed, unknown, not_run, troubles, .. } = *totals;
        // A later run may find the writes as durable as it asks.
        let troubles = Troubles { not_durable: false, ..troubles };
        Self { confirmed, unmet, failed, unknown, not_run, troubles }
    }

    /// For a run that finds all of it done.
    pub(crate) fn totals(self) -> Totals {
        let Self { confirmed, unmet, failed, unknown, not_run, troubles } = self;
        let totals = Totals { confirmed, unmet, failed, unknown, not_run, ..Totals::default() };
        Totals { duplicates: confirmed + unmet, troubles, ..totals }
    }

    /// The lines that need not have left a receipt.
    pub(crate) fn unapplied(self) -> u64 {
        self.failed + self.unknown + self.not_run
    }
}

/// Reads JSON whose member `v` is at most `version`.
pub(super) fn parse_stored<T: DeserializeOwned>(text: &str, version: u32, what: &str) -> Result<T> {
    let value: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if value["v"].as_u64() > Some(version.into()) {
        return Err(Error::refused(format_args!(
            "a newer Verdis wrote the server's {what}; upgrade Verdis"
        )));
    }
    serde_json::from_value(value)
        .map_err(|_| Error::refused(format_args!("the server's {what} is damaged")))
}

/// For each slot, what it would mean if a cursor or receipt of this `ticket` were missing. Empty without one.
pub(crate) async fn missing_reasons(
    client: &Client,
    ticket: Option<&str>,
) -> Result<Vec<MissingReason>> {
    let Some(ticket) = ticket else { return Ok(Vec::new()) };
    Ok(CursorStore::resume(client, ticket)?.missing_reasons().await?)
}

/// If so, a record that is missing proves nothing.
pub(crate) async fn can_evict_any_key(client: &Client) -> bool {
    let masters = ask_masters(client, &[&["INFO", "memory"]]).await;
    let evicts = |info: &String| {
        info.contains("\nmaxmemory_policy:allkeys") && !info.contains("\nmaxmemory:0\r")
    };
    masters.iter().flatten().any(evicts)
}
