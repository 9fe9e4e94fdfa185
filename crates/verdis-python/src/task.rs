//! Work on the background thread, as a dialogue with Python.
//!
//! The work posts events and may wait for an answer to each. It never takes the GIL. It rings through a
//! socket, so Python waits as it does for any socket: under gevent, under asyncio, and open to Ctrl-C.

use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

/// The runtime of this process. A forked child leaves its parent's alone, since that has no threads here.
pub fn runtime() -> PyResult<&'static Runtime> {
    static SHARED: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, runtime)) = shared.filter(|(process, _)| *process == std::process::id()) {
        return Ok(runtime);
    }
    let runtime =
        Builder::new_multi_thread().worker_threads(1).thread_name("verdis").enable_all().build()?;
    Ok(shared.insert((std::process::id(), Box::leak(Box::new(runtime)))).1)
}

type Payload = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// Python's answer to an event. What the parts mean depends on the event.
#[derive(Default)]
pub struct Answer {
    pub kind: String,
    pub bytes: Vec<u8>,
    pub text: Option<String>,
}

/// The work's end of the dialogue.
#[derive(Clone)]
pub struct Link {
    events: mpsc::UnboundedSender<(&'static str, Payload)>,
    answers: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<Answer>>>,
    bell: Arc<UnixStream>,
}

impl Link {
    pub fn tell(
        &self,
        kind: &'static str,
        payload: impl for<'py> IntoPyObject<'py> + Send + 'static,
    ) {
        if self.events.send((kind, Box::new(|py| payload.into_py_any(py)))).is_ok() {
            _ = (&*self.bell).write_all(b"!");
        }
    }

    /// The answer has an empty kind if Python has gone.
    pub async fn ask(
        &self,
        kind: &'static str,
        payload: impl for<'py> IntoPyObject<'py> + Send + 'static,
    ) -> Answer {
        self.tell(kind, payload);
        self.answers.lock().await.recv().await.unwrap_or_default()
    }
}

/// Python's end of the dialogue.
#[pyclass(module = "verdis._core")]
pub struct Task {
    /// `None` once it is cancelled.
    parts: Option<Parts>,
    process: u32,
}

struct Parts {
    events: mpsc::UnboundedReceiver<(&'static str, Payload)>,
    answers: mpsc::UnboundedSender<Answer>,
    work: AbortHandle,
}

/// A task, and the descriptor of a socket that gets one byte per event. Python owns that socket.
pub type Started = (Task, i32);

pub fn start<F>(work: impl FnOnce(Link) -> F) -> PyResult<Started>
where
    F: Future<Output = ()> + Send + 'static,
{
    let (runtime, (bell, ear)) = (runtime()?, UnixStream::pair()?);
    let (event_sender, events) = mpsc::unbounded_channel();
    let (answers, answer_receiver) = mpsc::unbounded_channel();
    let link = Link {
        events: event_sender,
        answers: Arc::new(answer_receiver.into()),
        bell: Arc::new(bell),
    };
    let _entered = runtime.enter();
    let work = runtime.spawn(work(link)).abort_handle();
    let task = Task { parts: Some(Parts { events, answers, work }), process: std::process::id() };
    Ok((task, ear.into_raw_fd()))
}

#[pymethods]
impl Task {
    /// The next event. After a ring, `None` means that the work has broken off.
    fn take(&mut self, py: Python<'_>) -> PyResult<Option<(&'static str, Py<PyAny>)>> {
        let event = self.parts.as_mut().and_then(|parts| parts.events.try_recv().ok());
        event.map(|(kind, payload)| Ok((kind, payload(py)?))).transpose()
    }

    fn answer(&self, kind: String, bytes: &[u8], text: Option<String>) {
        if let Some(parts) = &self.parts {
            _ = parts.answers.send(Answer { kind, bytes: bytes.to_vec(), text });
        }
    }

    fn cancel(&mut self) {
        match self.parts.take() {
            Some(parts) if self.process == std::process::id() => parts.work.abort(),
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.cancel();
    }
}
