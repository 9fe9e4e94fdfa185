//! A Rust replay whose sink is Python code, or the server itself.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use verdis::Client;
use verdis::internal::sql::Recorder;
use verdis::internal::{ReplayDetails, reading_file};
use verdis::replay::sink::BoxSink;
use verdis::replay::{
    Checkpoint, Opening, Page, Point, Replay, Sink, SinkError, SqliteStore, Summary, Window, Zone,
};

use crate::codec::Codec;
use crate::database;
use crate::delivery::{self, Entry, Stop, flag};
use crate::task::{self, Answer, Link, Started};
use crate::{invalid, report, seconds, setting};

delivery::summary_data! { summary =>
    last_id: summary.last_id().map(|id| id.to_string()),
    applied_ahead: summary.applied_ahead(),
    partly_failed: Vec::from_iter(summary.partly_failed().iter().map(ToString::to_string)),
    left_out: delivery::texts(ReplayDetails::of(&summary).left_out.iter().map(Vec::as_slice)),
    is_resumed: summary.is_resumed(),
    is_finished: summary.is_finished(),
}

/// `plan` is a `verdis._delivery.Plan`.
pub fn start(
    client: &Client,
    plan: &Bound<'_, PyAny>,
    codec: Py<Codec>,
    stop: Stop,
) -> PyResult<Started> {
    let (mut replay, codec) = (configure(client, plan)?, Arc::new(codec));
    let has_dead_letter = !plan.getattr("dead_letter")?.is_none();
    let recorder = database::recorder(plan)?;
    let on_server = delivery::sink_on_server(client, plan)?;
    task::start(|link| async move {
        if has_dead_letter {
            replay = replay.dead_letter(delivery::dead_letter(link.clone(), codec.clone()));
        }
        let progress = link.clone();
        let replay = replay
            .on_progress(move |summary| progress.tell("progress", SummaryData(summary.clone())))
            .stop_on(stop.clone().requested());
        let in_python = InPython { link: link.clone(), codec, recorder, stop, is_stopping: false };
        match replay.run(on_server.map_or_else(|| BoxSink::new(in_python), BoxSink::new)).await {
            Ok(summary) => link.tell("end", (Some(SummaryData(summary)), None::<bool>)),
            Err(end) => link.tell(
                "end",
                (end.summary().cloned().map(SummaryData), report::of_error(end.error())),
            ),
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
    let keys = setting!(plan, "streams" as Vec<Vec<u8>>);
    let replay = match setting!(plan, "match" as Option<Vec<u8>>) {
        Some(pattern) => client.replay_matching(pattern, window),
        None if keys.len() == 1 => client.replay(&keys[0], window),
        None => client.replay_streams(keys, window),
    };
    let mut replay = delivery::configure!(Replay, replay, plan)
        .catch_up(flag(plan, "catch_up")?)
        .follow(flag(plan, "follow")?);
    replay = setting!(plan, "job" as Option<String>).into_iter().fold(replay, Replay::job);
    replay = setting!(plan, "file" as Option<PathBuf>).into_iter().fold(replay, reading_file);
    if let Some(field) = setting!(plan, "event_time" as Option<String>) {
        let lateness = setting!(plan, "lateness" as Option<f64>).unwrap_or(0.0);
        replay = replay.event_time(field, seconds(lateness)?, zone()?);
    }
    Ok(match setting!(plan, "state" as Option<PathBuf>) {
        Some(path) => replay.store(SqliteStore::open(path).map_err(invalid)?),
        None if flag(plan, "needs_temporary_store")? => {
            replay.store(SqliteStore::temporary().map_err(invalid)?)
        }
        None => replay,
    })
}

struct InPython {
    link: Link,
    codec: Arc<Py<Codec>>,
    recorder: Option<Recorder>,
    stop: Stop,
    is_stopping: bool,
}

impl InPython {
    /// Reads the checkpoint. With an owner, it takes the job over first.
    async fn load(&self, owner: Option<String>) -> Result<Option<Checkpoint>, SinkError> {
        if self.recorder.is_none() {
            return Ok(None);
        }
        let text = checked(self.link.ask("load", owner).await)?.text;
        Ok(text.map(|text| text.parse()).transpose()?)
    }
}

impl Sink for InPython {
    fn keeps_checkpoint(&self) -> bool {
        self.recorder.is_some()
    }

    async fn peek(&mut self, _: &str) -> Result<Option<Checkpoint>, SinkError> {
        self.load(None).await
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        let Some(recorder) = &mut self.recorder else { return Ok(None) };
        recorder.begin(opening.job())?;
        let owner = recorder.owner.clone();
        self.load(Some(owner)).await
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let wanted = page.entries().filter(|_| !self.is_stopping);
        let entries: Vec<_> = wanted.map(|(_, entry)| Entry::new(entry, &self.codec)).collect();
        let answer = checked(self.link.ask("page", entries).await)?;
        delivery::take_marks(page, page.entries().map(|entry| entry.0), &answer);
        if answer.kind == "stop" {
            self.is_stopping = true;
            self.stop.request();
        }
        if let Some(recorder) = &self.recorder {
            let writes = database::of_writes(recorder.writes(page, None, None)?);
            checked(self.link.ask("commit", writes).await).map_err(SinkError::in_doubt)?;
        }
        Ok(())
    }
}

fn checked(answer: Answer) -> Result<Answer, SinkError> {
    match answer.kind.as_str() {
        "ok" | "stop" => Ok(answer),
        _ => Err(SinkError::new(delivery::why(&answer)).fatal()),
    }
}
