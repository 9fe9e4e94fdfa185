//! The server's record of the latest `--once` job of each name.
//!
//! Cursors and receipts know a job only with the same file and flags. On a machine without its state
//! file, one mended cell or one forgotten flag would make it a new job, which applies everything again.
//! The record is only a safety net, so a server that refuses it or is silent does not stop the job.

use std::collections::BTreeSet;

use verdis::Sequence;

use super::open::{RunJob, cursor_prefix};
use crate::Error;
use crate::run::chunk::Role;
use crate::run::outcome::Namesake;
use crate::run::servers::PATIENCE;
use crate::run::totals::Totals;

const FORMAT: &str = "1";
const FIELDS: [&str; 6] = ["format", "job", "file", "ids", "head", "state"];
const FINISHED: &str = "finished";
/// It has finished, with lines that failed or were skipped.
const FLAWED: &str = "flawed";
const UNFINISHED: &str = "unfinished";
/// It has stopped before any line ran.
const UNUSED: &str = "unused";

/// The record has this many of a file's first commands. They are looked for among more of another file's.
const HEAD_COMMANDS: usize = 16;
const SEARCHED_COMMANDS: usize = 1024;

/// The record is stored like a cursor of this name, so it needs no other rights.
pub(super) fn record_name(job: &str, database: i64) -> String {
    format!("{}{database}", record_prefix(job))
}

pub(super) fn record_prefix(job: &str) -> String {
    format!("{}latest-", cursor_prefix(job))
}

impl RunJob<'_> {
    /// For a job that the state file lacks. Refuses it if it would repeat an earlier job of its name, and
    /// returns an earlier one that it only may repeat.
    pub(super) async fn check_name(&self) -> Result<Option<Namesake>, Error> {
        let (options, file) = (&self.run.options, &self.run.source.name);
        let own = Sequence::unsurveyed(&self.run.client, &self.cursor_name());
        let read = async {
            let [position] = first(own.read_cursors(&[0], ["position"]).await?);
            Ok((position.is_some(), first(self.record().read_cursors(&[0], FIELDS).await?)))
        };
        let Some((has_cursor, record)) = briefly(read).await else { return Ok(None) };
        let same_file = |flags| {
            self.refuse(&format!("has already run {file} {flags}"), "give the flags that it had")
        };
        let [_, job, _, _, _, state] = &record;
        let is_unused = state.as_deref() == Some(UNUSED) && *job == Some(self.cursor_name());
        if has_cursor && !is_unused {
            return if options.once { Ok(None) } else { Err(same_file("with --once")) };
        }
        let [Some(format), Some(job), Some(digest), Some(ids), Some(head), Some(state)] = record
        else {
            return Ok(None);
        };
        let is_guarded = options.once && job == self.cursor_name();
        if format != FORMAT || state == UNUSED || is_guarded || self.ids().as_ref() == Some(&ids) {
            return Ok(None);
        } else if digest == self.spec.digest {
            return Err(same_file(match (ids.is_empty(), options.uses_receipts(), options.once) {
                (false, false, _) => "with --id and --once",
                (true, true, _) => "with --once and no --id",
                (true, false, false) => "with --once",
                _ => "with another --command, --id or --format",
            }));
        }
        let (commands, head) = (self.head(SEARCHED_COMMANDS)?, Vec::from_iter(head.split(' ')));
        let shared = head.iter().filter(|digest| commands.contains(**digest)).count();
        let namesake =
            Namesake { is_finished: state != UNFINISHED, is_alike: shared * 2 >= head.len() };
        // Scripts for release 0.1 may send one command file after another under one name, also at once.
        // That release had no tables.
        let is_table = options.table.is_some();
        if !namesake.is_finished && (namesake.is_alike || is_table) {
            return Err(self.refuse(
                &format!("is unfinished, and has other contents than {file}"),
                "finish it with the file and flags that it had",
            ));
        } else if state == FLAWED && namesake.is_alike && is_table {
            return Err(self.refuse(
                &format!("has failed or skipped rows, and {file} looks like a corrected copy of its file"),
                "send only those rows, from a file of their own under another name, or for failed rows add --retry-failed where that job's state file is",
            ));
        }
        Ok(Some(namesake))
    }

    /// Makes this the latest job of its name. False if the server has not taken that.
    pub(super) async fn enter(&self) -> bool {
        let Ok(head) = self.head(HEAD_COMMANDS) else { return false };
        let values = [
            FORMAT.to_owned(),
            self.cursor_name(),
            self.spec.digest.clone(),
            self.ids().unwrap_or_default(),
            Vec::from_iter(head).join(" "),
            UNFINISHED.to_owned(),
        ];
        let mut fields = Vec::from_iter(FIELDS.into_iter().zip(values));
        fields.push(("position", "0".to_owned()));
        let record = self.record();
        let write = async {
            Ok(record.set_cursors(&[(0, "missing".to_owned(), fields.clone())]).await?
                || record.set_cursors(&[(0, "any".to_owned(), fields)]).await?)
        };
        briefly(write).await == Some(true)
    }

    /// Notes how the job has ended, unless another has become the latest.
    pub(super) async fn leave(&self, totals: &Totals) {
        let is_flawed = totals.troubles.failed || self.run.bad_lines.count > 0;
        let state = match totals.settled() == totals.lines() {
            true if is_flawed => FLAWED,
            true => FINISHED,
            false if totals.open == totals.lines() => UNUSED,
            false => UNFINISHED,
        };
        let record = self.record();
        let write = async {
            let [job] = first(record.read_cursors(&[0], ["job"]).await?);
            let change = (0, "any".to_owned(), vec![("state", state.to_owned())]);
            Ok(job == Some(self.cursor_name()) && record.set_cursors(&[change]).await?)
        };
        briefly(write).await;
    }

    fn record(&self) -> Sequence {
        let name = record_name(&self.options.name, self.spec.target.database);
        Sequence::unsurveyed(&self.run.client, &name)
    }

    /// A digest of the templates, if the rows go under ids. Under the same ones, no row applies twice.
    fn ids(&self) -> Option<String> {
        let options = &self.run.options;
        let templates = options.table.as_ref().filter(|_| options.uses_receipts())?.canonical(true);
        Some(blake3::hash(serde_json::json!(templates).to_string().as_bytes()).to_string())
    }

    /// Short digests of the file's first commands.
    fn head(&self, count: usize) -> Result<BTreeSet<String>, Error> {
        let (mut chunker, mut digests, mut left) = (self.run.chunker()?, BTreeSet::new(), count);
        while left > 0
            && let Some(chunk) =
                chunker.next(left).map_err(|error| self.run.source.explain(&error))?
        {
            for line in chunk.lines.iter().filter(|line| line.role == Role::Command).take(left) {
                let mut hasher = blake3::Hasher::new();
                for bytes in chunk.batch.arguments(line.index).into_iter().flatten() {
                    hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
                }
                digests.insert(hasher.finalize().to_hex()[..8].to_owned());
                left -= 1;
            }
        }
        Ok(digests)
    }

    fn refuse(&self, what: &str, way_on: &str) -> Error {
        let name = shlex::try_quote(&self.options.name).unwrap_or_default();
        Error::refused(format_args!(
            "the server knows a job {name} that {what}, so nothing was sent; {way_on}. Under another name, or after `verdis jobs {name} --forget` with the server's flags, this file applies in full, and repeats what that job has applied"
        ))
    }
}

fn first<const N: usize>(mut cursors: Vec<(u16, [Option<String>; N])>) -> [Option<String>; N] {
    cursors.pop().map_or([const { None }; N], |(_, fields)| fields)
}

async fn briefly<T>(work: impl Future<Output = Result<T, verdis::Error>>) -> Option<T> {
    tokio::time::timeout(PATIENCE, work).await.ok()?.ok()
}
