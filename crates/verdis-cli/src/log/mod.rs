//! The proxy's log: one line per record, as text or JSON, without floods.

mod repeats;

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use self::repeats::Repeats;
use crate::terminal::printable;

static IS_JSON: AtomicBool = AtomicBool::new(false);
static REPEATS: LazyLock<Mutex<Repeats>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn start(format: Format, level: LevelFilter) {
    IS_JSON.store(format == Format::Json, Ordering::Relaxed);
    _ = tracing_subscriber::registry().with(level).with(Lines).try_init();
}

/// Writes how many records were left out, for ever.
pub(crate) async fn report_repeats() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let due = repeats().due(Instant::now());
        due.iter().for_each(Record::write);
    }
}

/// Writes what is still left out.
pub(crate) fn finish() {
    let rest = repeats().finish();
    rest.iter().for_each(Record::write);
}

/// In a JSON log, a line for the user is a record too. Returns whether it was written.
pub(crate) fn say_as_json(line: &str) -> bool {
    let is_json = IS_JSON.load(Ordering::Relaxed);
    if is_json {
        let (level, message) = match line.split_once(": ") {
            Some(("verdis", message)) => (Level::ERROR, message),
            Some(("warning", message)) => (Level::WARN, message),
            _ => (Level::INFO, line),
        };
        Record::new(level, message.to_owned()).write();
    }
    is_json
}

fn repeats() -> MutexGuard<'static, Repeats> {
    REPEATS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Record {
    time: jiff::Timestamp,
    level: Level,
    message: String,
    fields: BTreeMap<&'static str, Value>,
}

impl Record {
    fn new(level: Level, message: String) -> Self {
        Self { time: jiff::Timestamp::now(), level, message, fields: BTreeMap::new() }
    }

    fn write(&self) {
        let Self { time, level, message, fields } = self;
        let mut line;
        if IS_JSON.load(Ordering::Relaxed) {
            let message = Value::from(message.as_str());
            line = format!(r#"{{"time":"{time:.3}","level":"{level}","message":{message}"#);
            for (name, value) in fields {
                _ = write!(line, r#","{name}":{value}"#);
            }
            line.push('}');
        } else {
            line = format!("{time:.3} {level} {}", printable(message));
            for (name, value) in fields {
                _ = write!(line, " {name}={value}");
            }
        }
        line.push('\n');
        _ = std::io::stderr().write_all(line.as_bytes());
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            name => _ = self.fields.insert(name, value.into()),
        }
    }
}

struct Lines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, fields: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut record = Record::new(*fields.metadata().level(), String::new());
        fields.record(&mut record);
        if let Some(span) = context.span(id) {
            span.extensions_mut().replace(record);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut record = Record::new(*event.metadata().level(), String::new());
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(outer) = span.extensions().get::<Record>() {
                record.fields.extend(outer.fields.clone());
            }
        }
        event.record(&mut record);
        // Whoever asks for more than warnings wants each record.
        let record = match LevelFilter::current() <= LevelFilter::WARN {
            true => repeats().admit(record, Instant::now()),
            false => Some(record),
        };
        record.iter().for_each(Record::write);
    }
}
