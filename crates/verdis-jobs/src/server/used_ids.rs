//! The ids that files have had, remembered for longer than their receipts. See `docs/internals/formats.md`.
//!
//! A corrected, sorted or longer file has no record of its own. Without this list, the rows that it
//! shares with an earlier file would apply again once their receipts have expired.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use verdis::internal::RecordKey;
use verdis::{Client, Verdict};

use super::earlier_run::forget;
use super::receipt_check::ReceiptCheck;
use super::record::{RecordStore, StoredRecord, parse_stored};
use crate::file::{Chunk, Identified, MAX_IDS_PER_FILE, Run, id_digest};
use crate::input::LineSet;
use crate::report::Row;
use crate::time::now_millis;
use crate::{Error, Result};

const VERSION: u32 = 1;
/// The newest files keep this many ids between them, in under 3 MB.
const MAX_IDS: usize = 250_000;
/// An older file keeps this many, which still shows that most of it has come again.
const SAMPLE_IDS: usize = 16;
const MAX_FILES: usize = 10_000;

/// The ids that one file has sent, or may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct FileIds {
    v: u32,
    /// The name and database of the file's record.
    name: String,
    database: i64,
    time: u64,
    is_sample: bool,
    /// Digests in ascending order. Any start of them is thus a fair sample.
    #[serde(serialize_with = "write_digests", deserialize_with = "read_digests")]
    ids: Vec<u64>,
}

/// The lines that a run would send, by whether they could apply a second time.
#[derive(Default)]
struct Overlap {
    used: LineSet,
    last_used: u64,
    others: LineSet,
    /// The record of each earlier file that shares an id, if its receipts may have expired.
    files: BTreeMap<usize, Option<StoredRecord>>,
}

impl Run {
    /// For a run without a job. It renews the receipts that the file shares, if it `renews`.
    pub(crate) async fn refuse_used_ids(&self, renews: bool) -> Result<()> {
        let mut chunker = self.chunker()?;
        let chunks = std::iter::from_fn(|| chunker.read().transpose()).map(|chunk| {
            let chunk = chunk?;
            Ok((chunk.identified_units(), chunk))
        });
        self.refuse_used_among(chunks, &[], renews).await
    }

    /// Each chunk comes with the units that would be sent. `corrected` has the digests of the commands
    /// that this same file had before.
    pub(crate) async fn refuse_used_among(
        &self,
        chunks: impl Iterator<Item = Result<(Vec<Identified>, Chunk)>>,
        corrected: &[String],
        renews: bool,
    ) -> Result<()> {
        let mut files = read_all(&self.client).await?;
        let identity = &self.file.identity;
        files.retain(|file| {
            let mut own = corrected.iter().chain([&identity.commands]);
            file.database != self.options.database || !own.any(|own| file.name.ends_with(own))
        });
        let is_shared = |file: &FileIds| {
            identity.ids.len() == MAX_IDS_PER_FILE
                || file.ids.iter().any(|id| identity.ids.contains(id))
        };
        files.retain(is_shared);
        if files.is_empty() {
            return Ok(());
        }
        let overlap = self.find_overlap(chunks, &files, renews).await?;
        let expired = overlap.files.iter().filter_map(|(at, it)| Some((&files[*at], it.as_ref()?)));
        let is_sample = expired.clone().any(|(file, _)| file.is_sample);
        let is_unclear = expired.clone().any(|(_, found)| !has_run_whole(found));
        let Some((file, found)) = expired.max_by_key(|(_, found)| found.record.lines) else {
            return Ok(());
        };
        let others = &overlap.others;
        let grown = self.line_after_commands(&found.record.commands, found.record.lines);
        let grown = grown.filter(|line| is_sample && overlap.last_used < *line);
        let mut advice = match grown {
            _ if is_unclear => {
                "That file may not have applied in full, so look at the data, and name the missing rows with --lines".to_owned()
            }
            Some(line) => format!("The file has only gained lines, so send those with --lines {line}-"),
            None if is_sample || others.is_truncated => {
                "Other lines may repeat too. Send only the new rows, from a file of their own".to_owned()
            }
            None if others.is_empty() => "There are no other rows to send".to_owned(),
            None => format!("To send only the other rows, use --lines {others}"),
        };
        if self.options.job.is_some() && advice.contains("--lines") {
            advice += ", without --job or --retry-failed";
        }
        Err(Error::refused(format_args!(
            "{}:{}: these ids were in a file that was sent to database {} at {}. Their receipts have expired, so they could apply twice, and nothing was sent. {advice}. If the rows are new work, give them new ids. To apply them again, first run {} and that database",
            self.source.name,
            overlap.used,
            file.database,
            found.record.date(),
            forget(&file.name)
        )))
    }

    async fn find_overlap(
        &self,
        chunks: impl Iterator<Item = Result<(Vec<Identified>, Chunk)>>,
        files: &[FileIds],
        renews: bool,
    ) -> Result<Overlap> {
        let mut owners = HashMap::<u64, Vec<usize>>::new();
        for (place, file) in files.iter().enumerate() {
            file.ids.iter().for_each(|id| owners.entry(*id).or_default().push(place));
        }
        let owners_of = |id: &str| owners.get(&id_digest(id)).map_or(&[][..], Vec::as_slice);
        let mut overlap = Overlap::default();
        for next in chunks {
            let (units, chunk) = next?;
            let shared = units.iter().filter(|(_, id)| !owners_of(id).is_empty()).cloned();
            let checked =
                ReceiptCheck::new(self, renews).find(&chunk, shared.collect(), &[]).await?;
            let missing = checked.iter().filter(|unit| unit.receipt.is_none());
            let missing = BTreeSet::from_iter(missing.map(|unit| unit.lines.start));
            // A file that had not expired at the last chunk may have by now.
            overlap.files.retain(|_, found| found.is_some());
            for (lines, id) in &units {
                let mut is_used = false;
                for &place in owners_of(id).iter().filter(|_| missing.contains(&lines.start)) {
                    if let Entry::Vacant(entry) = overlap.files.entry(place) {
                        entry.insert(self.expired_record(&files[place]).await?);
                    }
                    is_used |= overlap.files[&place].is_some();
                }
                let number = chunk.lines[lines.start].number;
                let set = if is_used { &mut overlap.used } else { &mut overlap.others };
                lines.clone().for_each(|place| set.push(chunk.index_of(place), number));
                overlap.last_used = if is_used { number } else { overlap.last_used };
            }
        }
        Ok(overlap)
    }

    /// `None` if the file's rows that have no receipt may be sent.
    async fn expired_record(&self, file: &FileIds) -> Result<Option<StoredRecord>> {
        let store = RecordStore::new(&self.client, &file.name, file.database);
        let Some(found) = store.read(&[file.database].into()).await? else { return Ok(None) };
        // Only the user can tell which rows of such a file are missing, and says so with `--lines`.
        if self.options.lines.is_some() && !has_run_whole(&found) {
            return Ok(None);
        }
        Ok(found.may_have_expired(&self.client).await?.then_some(found))
    }

    /// Rows that failed without effect can come again in any file, so their ids are not remembered.
    pub(crate) fn note_failed_ids(&self, chunk: &Chunk, rows: &[Row]) {
        if !chunk.uses_receipts || rows.iter().all(|row| row.verdict != Verdict::Failed) {
            return;
        }
        for (lines, id) in chunk.identified_units() {
            let digest = id_digest(&id);
            let rows = &rows[lines];
            if rows.iter().any(|row| row.verdict == Verdict::Failed)
                && !rows.iter().any(|row| row.may_have_had_effect() || row.is_under_a_used_id())
                && self.file.identity.ids.contains(&digest)
            {
                self.failed_ids.borrow_mut().insert(digest);
            }
        }
    }

    /// Call it once the file's record has been written. `is_whole` is for a file whose rows have all run.
    pub(crate) async fn remember_ids(&self, is_whole: bool) -> Result<()> {
        let ids = &self.file.identity.ids;
        if ids.is_empty() {
            return Ok(());
        }
        let stored = read_all(&self.client).await?;
        let own = FileIds {
            v: VERSION,
            name: self.record_name(),
            database: self.options.database,
            time: now_millis(),
            is_sample: ids.len() == MAX_IDS_PER_FILE,
            ids: ids.difference(&self.failed_ids.borrow()).copied().collect(),
        };
        for file in changes(&stored, own, is_whole) {
            let text = serde_json::to_string(&file)?;
            let text = Some(text.as_str()).filter(|_| !file.ids.is_empty());
            key(&self.client).set_field(&file.field(), text).await?;
        }
        Ok(())
    }
}

/// Forgets the ids of the file whose record has this name.
pub(crate) async fn forget_ids(client: &Client, name: &str, database: i64) -> Result<()> {
    Ok(key(client).set_field(&field(name, database), None).await?)
}

fn has_run_whole(found: &StoredRecord) -> bool {
    found.intact_totals().is_some_and(|counts| counts.unknown + counts.not_run == 0)
}

/// What to write in order to add `own` within the limits. A file without ids is to be removed.
fn changes(stored: &[FileIds], mut own: FileIds, is_whole: bool) -> Vec<FileIds> {
    let before = HashMap::<_, _>::from_iter(stored.iter().map(|file| (file.field(), file)));
    if let Some(earlier) = before.get(&own.field()) {
        own.time = earlier.time;
    }
    let mut files = Vec::from_iter(stored.iter().filter(|it| it.field() != own.field()).cloned());
    // A table that keeps growing would otherwise fill the list. Ids pass only to newer files, so that two
    // runs cannot each leave an id to the other.
    for file in files.iter_mut().filter(|file| is_whole && file.time < own.time) {
        file.ids.retain(|id| own.ids.binary_search(id).is_err());
    }
    files.insert(0, own);
    files[1..].sort_by_key(|file| Reverse(file.time));
    let mut total = 0;
    for (place, file) in files.iter_mut().enumerate() {
        total += file.ids.len();
        if place >= MAX_FILES {
            file.ids.clear();
        } else if total > MAX_IDS && file.ids.len() > SAMPLE_IDS {
            file.ids.truncate(SAMPLE_IDS);
            file.is_sample = true;
        }
    }
    files.retain(|file| match before.get(&file.field()) {
        Some(earlier) => *earlier != file,
        None => !file.ids.is_empty(),
    });
    files
}

async fn read_all(client: &Client) -> Result<Vec<FileIds>> {
    let texts = key(client).read_fields().await?;
    texts.iter().map(|text| parse_stored(text, VERSION, "list of used ids")).collect()
}

/// Ids are the same in all databases, so there is one list.
fn key(client: &Client) -> RecordKey<'_> {
    RecordKey::new(client, "ids", 0, None)
}

fn field(name: &str, database: i64) -> String {
    format!("{name}-{database}")
}

impl FileIds {
    fn field(&self) -> String {
        field(&self.name, self.database)
    }
}

fn write_digests<S: serde::Serializer>(ids: &[u64], serializer: S) -> Result<S::Ok, S::Error> {
    let bytes = Vec::from_iter(ids.iter().flat_map(|id| id.to_be_bytes()));
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn read_digests<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let bytes = BASE64_STANDARD.decode(text).map_err(serde::de::Error::custom)?;
    Ok(bytes.as_chunks().0.iter().map(|digest| u64::from_be_bytes(*digest)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(time: u64, ids: std::ops::Range<u64>) -> FileIds {
        let name = format!("file-{time}");
        FileIds { v: VERSION, name, database: 0, time, is_sample: false, ids: ids.collect() }
    }

    #[test]
    fn a_file_that_has_run_whole_takes_its_ids_over_from_older_ones() {
        let stored = [file(1, 0..10)];
        assert_eq!(changes(&stored, file(2, 5..12), false), [file(2, 5..12)]);
        assert_eq!(changes(&stored, file(2, 5..12), true), [file(2, 5..12), file(1, 0..5)]);
        assert_eq!(changes(&stored, FileIds { time: 9, ..file(1, 0..10) }, true), []);
    }

    #[test]
    fn old_files_shrink_to_a_sample_and_the_oldest_go() {
        let large = |time: u64| file(time, time * 50_000..(time + 1) * 50_000);
        let stored = Vec::from_iter((0..5).map(large));
        let sample = FileIds { is_sample: true, ..file(0, 0..16) };
        assert_eq!(changes(&stored, large(5), true), [large(5), sample]);

        let small = |time: u64| file(time, time..time + 1);
        let stored = Vec::from_iter((0..10_000).map(small));
        assert_eq!(changes(&stored, small(10_000), true), [small(10_000), file(0, 0..0)]);
    }
}
