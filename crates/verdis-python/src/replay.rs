//! A Rust replay whose sink is Python code.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::sync::Notify;
use verdis::Client;
use verdis::replay::{
    self, Checkpoint, Opening, Page, Point, Replay, Sink, SinkError, SqliteStore, Summary, Window,
    Zone,
};

use crate::codec::Codec;
use crate::task::{self, Answer, Link, Started};
use crate::{invalid, report, seconds, setting};

/// One entry of a stream. `entry[name]` gives a field.
#[pyclass(frozen, mapping, module = "verdis")]
pub struct Entry {
    entry: replay::Entry,
    codec: Arc<Py<Codec>>,
}

#[pymethods]
impl Entry {
    /// Its stream id, such as `1700000000000-0`.
    #[getter]
    fn id(&self) -> String {
        self.entry.id().to_string()
    }

    /// When it was added, in UTC.
    #[getter]
    fn time(&self) -> Option<SystemTime> {
        self.entry.id().time()
    }

    /// The same text for the same event, in every run.
    #[getter]
    fn idempotency_key(&self) -> String {
        self.entry.idempotency_key()
    }

    /// A new dict of its fields, decoded if the client decodes replies.
    #[getter]
    fn fields<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (codec, fields) = (self.codec.get(), PyDict::new(py));
        for (name, value) in self.entry.pairs() {
            fields.set_item(codec.text(py, name, false)?, codec.text(py, value, false)?)?;
        }
        Ok(fields)
    }

    /// A field's value, or `default`.
    #[pyo3(signature = (name, default = None))]
    fn get<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        default: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let codec = self.codec.get();
        let value = self.entry.get(codec.encoded(name)?);
        Ok(value.map(|value| codec.text(name.py(), value, false)).transpose()?.or(default))
    }

    /// The line that the command line writes for it.
    fn to_json(&self) -> String {
        self.entry.to_json()
    }

    fn __getitem__<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.get(name, None)?.ok_or_else(|| PyKeyError::new_err(name.clone().unbind()))
    }

    fn __contains__(&self, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.entry.get(self.codec.get().encoded(name)?).is_some())
    }

    fn __repr__(&self) -> String {
        format!("<Entry {}>", self.entry.id())
    }
}

#[derive(IntoPyObject)]
struct SummaryData {
    delivered: u64,
    duplicates: u64,
    filtered: u64,
    failed: u64,
    last_id: Option<String>,
    gaps: Vec<(String, String, bool)>,
    is_resumed: bool,
    is_finished: bool,
}

/// `plan` is a `verdis._replay.Plan`.
pub fn start(
    client: &Client,
    plan: &Bound<'_, PyAny>,
    codec: Py<Codec>,
    keeps_checkpoint: bool,
) -> PyResult<Started> {
    let (mut replay, codec, stop) =
        (configure(client, plan)?, Arc::new(codec), Arc::new(Notify::new()));
    let has_dead_letter = !plan.getattr("dead_letter")?.is_none();
    task::start(|link| async move {
        if has_dead_letter {
            let (link, codec) = (link.clone(), codec.clone());
            replay = replay.dead_letter(move |entry, error| {
                let letter =
                    (Entry { entry: entry.clone(), codec: codec.clone() }, error.to_string());
                // The checkpoint must not pass the entry before Python has kept it.
                let wait =
                    || tokio::runtime::Handle::current().block_on(link.ask("dead_letter", letter));
                checked(tokio::task::block_in_place(wait)).map(drop)
            });
        }
        let signal = stop.clone();
        let replay = replay.stop_on(async move { signal.notified().await });
        match replay
            .run(InPython { link: link.clone(), codec, keeps_checkpoint, stop, is_stopping: false })
            .await
        {
            Ok(summary) => link.tell("end", (Some(of_summary(&summary)), None::<bool>)),
            Err(end) => {
                link.tell("end", (end.summary().map(of_summary), report::of_error(end.error())))
            }
        }
    })
}

fn configure(client: &Client, plan: &Bound<'_, PyAny>) -> PyResult<Replay> {
    let zone_name = setting!(plan, "tz" as Option<String>);
    let zone = || zone_name.as_deref().map_or_else(Zone::system, Zone::named).map_err(invalid);
    let point = |name| -> PyResult<Option<Point>> {
        let point = plan.getattr(name)?;
        Ok(match point.extract::<Option<f64>>() {
            Ok(ago) => ago.map(seconds).transpose()?.map(Point::ago),
            Err(_) => Some(zone()?.parse(&point.extract::<String>()?).map_err(invalid)?),
        })
    };
    let window = point("since")?.into_iter().fold(Window::all(), Window::since);
    let window = point("until")?.into_iter().fold(window, Window::until);
    let mut replay = client
        .replay(setting!(plan, "stream" as Vec<u8>), window)
        .allow_gap(setting!(plan, "allow_gap" as bool))
        .catch_up(setting!(plan, "catch_up" as bool));
    replay = setting!(plan, "job" as Option<String>).into_iter().fold(replay, Replay::job);
    replay = setting!(plan, "limit" as Option<u64>).into_iter().fold(replay, Replay::limit);
    replay = setting!(plan, "rate" as Option<u64>).into_iter().fold(replay, Replay::rate);
    replay =
        setting!(plan, "key_fields" as Vec<Vec<u8>>).into_iter().fold(replay, Replay::key_field);
    for (field, value) in setting!(plan, "where" as Vec<(Vec<u8>, Vec<u8>)>) {
        replay = replay.field_equals(field, value);
    }
    Ok(match setting!(plan, "state" as Option<PathBuf>) {
        Some(path) => replay.store(SqliteStore::open(path).map_err(invalid)?),
        None if setting!(plan, "needs_temporary_store" as bool) => {
            replay.store(SqliteStore::temporary().map_err(invalid)?)
        }
        None => replay,
    })
}

struct InPython {
    link: Link,
    codec: Arc<Py<Codec>>,
    keeps_checkpoint: bool,
    stop: Arc<Notify>,
    is_stopping: bool,
}

impl InPython {
    async fn stored(&self, event: &'static str) -> Result<Option<Checkpoint>, SinkError> {
        if !self.keeps_checkpoint {
            return Ok(None);
        }
        Ok(checked(self.link.ask(event, ()).await)?.text.map(|text| text.parse()).transpose()?)
    }
}

impl Sink for InPython {
    fn keeps_checkpoint(&self) -> bool {
        self.keeps_checkpoint
    }

    async fn peek(&mut self, _: &str) -> Result<Option<Checkpoint>, SinkError> {
        self.stored("peek").await
    }

    async fn open(&mut self, _: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        self.stored("open").await
    }

    /// Python answers with a byte per finished entry, 1 for a duplicate, and why the next one failed.
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let wanted = page.entries().filter(|_| !self.is_stopping);
        let entries: Vec<_> = wanted
            .map(|(_, entry)| Entry { entry: entry.clone(), codec: self.codec.clone() })
            .collect();
        let answer = checked(self.link.ask("page", entries).await)?;
        let mut indexes = page.entries().map(|(index, _)| index);
        for (mark, index) in answer.bytes.iter().zip(indexes.by_ref()) {
            if *mark == 1 { page.duplicate(index) } else { page.delivered(index) }
        }
        if let Some((why, index)) = answer.text.zip(indexes.next()) {
            _ = page.failed(index, &SinkError::new(why));
        }
        if answer.kind == "stop" {
            self.is_stopping = true;
            self.stop.notify_one();
        }
        if self.keeps_checkpoint {
            let checkpoint = page.checkpoint().to_string();
            checked(self.link.ask("commit", checkpoint).await).map_err(SinkError::in_doubt)?;
        }
        Ok(())
    }
}

fn checked(answer: Answer) -> Result<Answer, SinkError> {
    match answer.kind.as_str() {
        "ok" | "stop" => Ok(answer),
        _ => Err(SinkError::new(answer.text.as_deref().unwrap_or("the caller has gone")).fatal()),
    }
}

fn of_summary(summary: &Summary) -> SummaryData {
    let gaps = summary
        .gaps()
        .iter()
        .map(|gap| (gap.after().to_string(), gap.before().to_string(), gap.is_certain()));
    SummaryData {
        delivered: summary.delivered(),
        duplicates: summary.duplicates(),
        filtered: summary.filtered(),
        failed: summary.failed(),
        last_id: summary.last_id().map(|id| id.to_string()),
        gaps: gaps.collect(),
        is_resumed: summary.is_resumed(),
        is_finished: summary.is_finished(),
    }
}
