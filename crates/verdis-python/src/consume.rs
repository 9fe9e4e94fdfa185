//! A Rust consumer whose sink is Python code, or the server itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use verdis::Client;
use verdis::consume::{Consume, Summary};
use verdis::internal::sql::{self, Recorder, Write};
use verdis::internal::{Place, Spans, Tallies, Tally};
use verdis::replay::sink::BoxSink;
use verdis::replay::{Page, Sink, SinkError};

use crate::codec::Codec;
use crate::database;
use crate::delivery::{self, Entry, Stop, flag};
use crate::task::{self, Answer, Link, Started};
use crate::{report, seconds, setting};

/// As `verdis._delivery.PAGE_SECONDS`.
const PAGE_TIME: Duration = Duration::from_millis(200);

/// Python keeps only so many exceptions for the dead letter: `verdis._delivery._MAX_FAILURES`.
const MAX_PARTS: usize = 1000;

delivery::summary_data! { summary =>
    consumer: summary.consumer(),
    left_pending: summary.left_pending(),
    claimed: summary.claimed(),
    is_drained: summary.is_drained(),
}

/// `plan` is a `verdis._delivery.Plan`.
pub fn start(
    client: &Client,
    plan: &Bound<'_, PyAny>,
    codec: Py<Codec>,
    stop: Stop,
) -> PyResult<Started> {
    let (mut consume, codec) = (configure(client, plan)?, Arc::new(codec));
    let has_dead_letter = !plan.getattr("dead_letter")?.is_none();
    let recorder = database::recorder(plan)?;
    let on_server = delivery::sink_on_server(client, plan)?;
    task::start(|link| async move {
        if has_dead_letter {
            consume = consume.dead_letter(delivery::dead_letter(link.clone(), codec.clone()));
        }
        let (notices, progress) = (link.clone(), link.clone());
        let consume = consume
            .on_notice(move |notice| notices.tell("notice", notice.to_string()))
            .on_progress(move |summary| progress.tell("progress", SummaryData(summary.clone())))
            .stop_on(stop.requested());
        let in_python = || BoxSink::new(InPython { link: link.clone(), codec, recorder });
        match consume.run(on_server.map_or_else(in_python, BoxSink::new)).await {
            Ok(summary) => link.tell("end", (Some(SummaryData(summary)), None::<bool>)),
            Err(end) => link.tell(
                "end",
                (end.summary().cloned().map(SummaryData), report::of_error(end.error())),
            ),
        }
    })
}

fn configure(client: &Client, plan: &Bound<'_, PyAny>) -> PyResult<Consume> {
    let time = |name| -> PyResult<_> {
        plan.getattr(name)?.extract::<Option<f64>>()?.map(seconds).transpose()
    };
    let mut consume = client
        .consume(setting!(plan, "streams" as Vec<Vec<u8>>), setting!(plan, "group" as String))
        .drain(flag(plan, "drain")?)
        .change_filter(flag(plan, "change_filter")?)
        .change_order(flag(plan, "change_order")?);
    consume = delivery::configure!(Consume, consume, plan);
    if let Some(field) = setting!(plan, "order_by" as Option<Vec<u8>>) {
        consume = consume.order_by(field);
    }
    consume = setting!(plan, "consumer" as Option<String>).iter().fold(consume, Consume::consumer);
    consume = time("claim_after")?.into_iter().fold(consume, Consume::claim_after);
    consume = time("give_up_after")?.into_iter().fold(consume, Consume::give_up_after);
    consume = time("remember_keys")?.into_iter().fold(consume, Consume::remember_keys);
    consume = setting!(plan, "max_deliveries" as Option<u64>)
        .into_iter()
        .fold(consume, Consume::max_deliveries);
    let dead = setting!(plan, "dead_letter_stream" as Option<Vec<u8>>);
    Ok(dead.into_iter().fold(consume, Consume::dead_letter_stream))
}

struct InPython {
    link: Link,
    codec: Arc<Py<Codec>>,
    recorder: Option<Recorder>,
}

impl InPython {
    /// Ends the transaction that Python has open, with the page's entries in the tally.
    async fn commit(&self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let Some(recorder) = &self.recorder else { return Ok(()) };
        let name = sql::tally_of(page).unwrap_or_default().to_owned();
        let stored = checked(self.link.ask("lock", name).await)?.text;
        self.write(self.or_roll_back(recorder.writes(page, stored.as_deref(), None)).await?).await
    }

    async fn write(&self, writes: Vec<Write>) -> Result<(), SinkError> {
        checked(self.link.ask("commit", database::of_writes(writes)).await).map(drop)
    }

    async fn or_roll_back<T>(&self, result: Result<T, SinkError>) -> Result<T, SinkError> {
        if result.is_err() {
            checked(self.link.ask("rollback", ()).await)?;
        }
        result
    }
}

impl Sink for InPython {
    fn keeps_checkpoint(&self) -> bool {
        self.recorder.is_some()
    }

    fn tallies(&mut self) -> Option<&mut dyn Tallies> {
        if self.recorder.is_some() { Some(self) } else { None }
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let (entries, started): (Vec<_>, _) = (page.entries().collect(), Instant::now());
        if entries.is_empty() {
            return Ok(());
        }
        // Python returns at a failure. The page goes on, so that its tally is not rewritten for each.
        let (mut rest, mut len) = (entries.as_slice(), entries.len());
        for _ in 0..MAX_PARTS {
            let part = &rest[..len.min(rest.len())];
            let asked =
                Vec::from_iter(part.iter().map(|(_, entry)| Entry::new(entry, &self.codec)));
            let answer = checked(self.link.ask("page", asked).await)?;
            let has_passed = delivery::take_marks(page, part.iter().map(|entry| entry.0), &answer);
            let is_whole = answer.bytes.len() == part.len() && answer.text.is_none();
            rest = &rest[answer.bytes.len().min(part.len())..];
            len = (answer.bytes.len() * 2).max(16);
            let is_late = started.elapsed() > PAGE_TIME || page.is_stopping();
            if rest.is_empty() || is_late || !(has_passed || is_whole) {
                break;
            }
        }
        self.commit(page).await
    }
}

#[async_trait::async_trait]
impl Tallies for InPython {
    async fn open_group(&mut self, job: &str) -> Result<(), SinkError> {
        if let Some(recorder) = &mut self.recorder {
            recorder.begin(job)?;
        }
        checked(self.link.ask("open", job.to_owned()).await).map(drop)
    }

    async fn fill(&mut self, name: &str, _: Place, spans: &Spans) -> Result<Tally, SinkError> {
        let event = if spans.is_empty() { "read" } else { "lock" };
        let stored = checked(self.link.ask(event, name.to_owned()).await)?.text;
        let tally = Tally::parse(stored.as_deref()).map_err(Into::into);
        let tally = self.or_roll_back(tally).await?.filled(spans);
        if !spans.is_empty() {
            self.write(vec![Write::tally(name, &tally)]).await?;
        }
        Ok(tally)
    }
}

fn checked(answer: Answer) -> Result<Answer, SinkError> {
    let why = delivery::why(&answer);
    match answer.kind.as_str() {
        "ok" => Ok(answer),
        "outage" => Err(SinkError::new(why).outage()),
        _ => Err(SinkError::new(why).fatal()),
    }
}
