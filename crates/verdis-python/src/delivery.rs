//! What replays and consumers share: entries, Python's answers about them, and the Redis sinks.

use std::sync::Arc;
use std::time::SystemTime;

use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::sync::Notify;
use verdis::Client;
use verdis::internal::{reworded, unclear};
use verdis::replay::sink::Commands;
use verdis::replay::{self, Page, SinkError};

use crate::codec::Codec;
use crate::task::{Answer, Link};
use crate::{invalid, setting};

/// As for a Rust closure's error of an unknown type.
const FAILURES_IN_A_ROW: usize = 100;

/// One entry of a stream. `entry[name]` gives a field.
#[pyclass(frozen, mapping, module = "verdis")]
pub struct Entry {
    entry: replay::Entry,
    codec: Arc<Py<Codec>>,
    /// Why it failed, if it is on its way to the dead letter.
    failure: Option<SinkError>,
}

impl Entry {
    pub fn new(entry: &replay::Entry, codec: &Arc<Py<Codec>>) -> Self {
        Self { entry: entry.clone(), codec: codec.clone(), failure: None }
    }
}

#[pymethods]
impl Entry {
    /// Its stream id, such as `1700000000000-0`.
    #[getter]
    fn id(&self) -> String {
        self.entry.id().to_string()
    }

    /// The key of its stream, decoded if the client decodes replies.
    #[getter]
    fn stream<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.codec.get().text(py, self.entry.stream(), false)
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

    /// How often its consumer group has delivered it, this time included. In a replay it is 0.
    #[getter]
    fn deliveries(&self) -> u64 {
        self.entry.deliveries()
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

    /// The field of this name, or the value at this path in a field's JSON, such as `payload.type`.
    #[pyo3(signature = (name, default = None))]
    fn lookup<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        default: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let codec = self.codec.get();
        let value = self.entry.lookup(codec.encoded(name)?);
        let value = value.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(value.map(|value| codec.text(name.py(), &value, false)).transpose()?.or(default))
    }

    /// The line that the command line writes for it.
    fn to_json(&self) -> String {
        self.entry.to_json()
    }

    /// Its line for a file of dead letters, from which `replay(file=...)` restores its idempotency key.
    fn to_dead_letter(&self, error: &str) -> String {
        let failure = self.failure.as_ref().map(|failure| reworded(failure, error));
        self.entry.to_dead_letter(&failure.unwrap_or_else(|| SinkError::new(error)))
    }

    /// For a dead letter: whether some of its Redis commands applied, so that it must not run again.
    #[getter]
    fn effects_possible(&self) -> bool {
        self.failure.as_ref().is_some_and(SinkError::effects_possible)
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

/// Tells a running replay or consumer to end. It works from any thread.
#[pyclass(frozen, from_py_object, module = "verdis._core")]
#[derive(Clone, Default)]
pub struct Stop(Arc<Notify>);

impl Stop {
    pub async fn requested(self) {
        self.0.notified().await;
    }
}

#[pymethods]
impl Stop {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    pub fn request(&self) {
        self.0.notify_one();
    }
}

/// Whether a handler that meets this error of Redis has met an outage.
#[pyfunction]
pub fn is_outage_code(code: &str) -> bool {
    verdis::internal::is_outage_code(code)
}

/// Defines `SummaryData`, which reaches Python as a dict of the shared figures and those listed.
macro_rules! summary_data {
    ($summary:ident => $($name:ident: $value:expr,)*) => {
        struct SummaryData(Summary);

        impl<'py> IntoPyObject<'py> for SummaryData {
            type Target = pyo3::types::PyDict;
            type Output = Bound<'py, Self::Target>;
            type Error = PyErr;

            fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
                let ($summary, dict) = (self.0, pyo3::types::PyDict::new(py));
                let gaps = $summary.gaps().iter().map(|gap| {
                    let (after, before) = (gap.after().to_string(), gap.before().to_string());
                    (after, before, gap.is_certain(), gap.is_replaced(), $summary.stream_of(gap))
                });
                dict.set_item("delivered", $summary.delivered())?;
                dict.set_item("duplicates", $summary.duplicates())?;
                dict.set_item("filtered", $summary.filtered())?;
                dict.set_item("failed", $summary.failed())?;
                dict.set_item("gaps", Vec::from_iter(gaps))?;
                dict.set_item("gap_count", $summary.gap_count())?;
                dict.set_item("outages", $summary.outages())?;
                dict.set_item("outage", $summary.outage().map(ToString::to_string))?;
                dict.set_item("absent_fields", delivery::texts($summary.absent_fields()))?;
                dict.set_item("waiting", $summary.waiting())?;
                dict.set_item("lag", $summary.lag().as_secs_f64())?;
                $(dict.set_item(stringify!($name), $value)?;)*
                Ok(dict)
            }
        }
    };
}
pub(crate) use summary_data;

/// An option that is off unless the plan sets it.
pub fn flag(plan: &Bound<'_, PyAny>, name: &str) -> PyResult<bool> {
    Ok(plan.getattr(name)?.extract::<Option<bool>>()?.unwrap_or(false))
}

pub fn texts<'a>(names: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
    names.map(|name| String::from_utf8_lossy(name).into()).collect()
}

/// Sets the options that a `Replay` and a `Consume` share. `$plan` is a `verdis._delivery.Plan`.
macro_rules! configure {
    ($kind:ident, $builder:expr, $plan:ident) => {{
        let mut run = $builder.allow_gap($crate::delivery::flag($plan, "allow_gap")?);
        run = setting!($plan, "limit" as Option<u64>).into_iter().fold(run, $kind::limit);
        run = setting!($plan, "rate" as Option<u64>).into_iter().fold(run, $kind::rate);
        run = setting!($plan, "source" as Option<String>).into_iter().fold(run, $kind::source);
        run = setting!($plan, "key_fields" as Vec<Vec<u8>>).into_iter().fold(run, $kind::key_field);
        run = setting!($plan, "optional" as Vec<Vec<u8>>).into_iter().fold(run, $kind::optional);
        if let Some(failures) = setting!($plan, "outage_after" as Option<usize>) {
            run = run.outage_after(failures);
        }
        for (field, value) in setting!($plan, "where" as Vec<(Vec<u8>, Vec<u8>)>) {
            run = run.field_equals(field, value);
        }
        if let Some(expression) = setting!($plan, "filter" as Option<String>) {
            run = run.filter_jq(expression.parse().map_err($crate::invalid)?);
        }
        if !$crate::delivery::has_sink_on_server($plan)? {
            // A handler that is running is always waited for.
            run = run.stop_grace(std::time::Duration::MAX);
        }
        run
    }};
}
pub(crate) use configure;

pub fn has_sink_on_server(plan: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!(plan.getattr("templates")?.is_none() && plan.getattr("copy")?.is_none()))
}

pub fn sink_on_server(client: &Client, plan: &Bound<'_, PyAny>) -> PyResult<Option<Commands>> {
    if let Some(texts) = setting!(plan, "templates" as Option<Vec<String>>) {
        let templates: Result<Vec<_>, _> = texts.iter().map(|text| text.parse()).collect();
        return Ok(Some(client.template_sink(templates.map_err(invalid)?)));
    }
    let copy = setting!(plan, "copy" as Option<(Vec<u8>, bool)>);
    Ok(copy.map(|(key, keeps_ids)| client.stream_sink(key).keep_ids(keeps_ids)))
}

/// Waits for Python to keep each entry, since it is passed or acknowledged as soon as this returns.
pub fn dead_letter(
    link: Link,
    codec: Arc<Py<Codec>>,
) -> impl FnMut(&replay::Entry, &SinkError) -> Result<(), SinkError> + Send {
    move |entry, error| {
        let entry = Entry { failure: Some(error.clone()), ..Entry::new(entry, &codec) };
        let asked = link.ask("dead_letter", (entry, error.to_string()));
        let answer =
            tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(asked));
        match answer.kind.as_str() {
            "ok" => Ok(()),
            _ => Err(SinkError::new(why(&answer)).fatal()),
        }
    }
}

pub fn why(answer: &Answer) -> &str {
    answer.text.as_deref().unwrap_or("the caller has gone")
}

/// Python answers a page with a byte per entry that it came to, as in `verdis._delivery.Mark`. If the
/// last one failed, the text says why. Returns whether it did, and the page may still go on.
pub fn take_marks(
    page: &mut Page<'_>,
    indexes: impl Iterator<Item = usize>,
    answer: &Answer,
) -> bool {
    let mut goes_on = false;
    for (mark, index) in answer.bytes.iter().zip(indexes) {
        let error = || SinkError::new(why(answer));
        match mark {
            0 => page.delivered(index),
            1 => page.duplicate(index),
            2 => goes_on = page.failed(index, &error()),
            3 => goes_on = page.failed(index, &unclear(error(), FAILURES_IN_A_ROW)),
            _ => goes_on = page.failed(index, &error().outage()),
        }
    }
    goes_on
}
