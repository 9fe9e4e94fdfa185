//! One connection's [`Conversation`], with its buffers. Python moves the bytes.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use verdis::internal::{self, Acceptance, Conversation, Failure, Splitter};
use verdis::{Cause, Retry, embed};

use crate::codec::Codec;
use crate::report::{self, ReportData};
use crate::{invalid, seconds, setting};

/// What the connections to one server share.
#[pyclass(frozen, module = "verdis._core")]
pub struct Rules {
    rules: Arc<internal::Rules>,
    salt: Vec<u8>,
}

pub fn retry(settings: &Bound<'_, PyAny>) -> PyResult<Retry> {
    Ok(Retry::new().attempts(u32::MAX).deadline(seconds(setting!(settings, "deadline" as f64))?))
}

#[pymethods]
impl Rules {
    #[new]
    fn new(settings: &Bound<'_, PyAny>, is_cluster: bool, fails_over: bool) -> PyResult<Self> {
        let mut rules = embed::rules();
        rules.prefix = setting!(settings, "receipt_prefix" as String);
        rules.allows_at_most_once = setting!(settings, "allow_at_most_once" as bool);
        (rules.retry, rules.is_cluster, rules.fails_over) =
            (retry(settings)?, is_cluster, fails_over);
        Ok(Self { rules: Arc::new(rules), salt: setting!(settings, "key_salt" as Vec<u8>) })
    }
}

#[pyclass(module = "verdis._core")]
pub struct Talk {
    conversation: Conversation,
    rules: Py<Rules>,
    splitter: Splitter,
    /// The replies that the caller has not taken yet, and how many commands lack a taken reply.
    replies: Splitter,
    #[pyo3(get)]
    unanswered: usize,
    /// These four cover all commands since the last moment with none unanswered.
    failure: Option<Failure>,
    #[pyo3(get)]
    may_have_written: bool,
    has_success: bool,
    /// Kept only on a Cluster, until they are answered.
    commands: Vec<Bytes>,
    /// Commands of an open MULTI block get their replies only at the next output.
    owes_output: bool,
}

#[pymethods]
impl Talk {
    #[new]
    fn new(rules: Py<Rules>, database: i64, is_resp3: bool) -> PyResult<Self> {
        Ok(Self {
            conversation: Conversation::new(rules.get().rules.clone(), database, is_resp3)
                .map_err(invalid)?,
            rules,
            splitter: Splitter::new(usize::MAX),
            replies: Splitter::new(usize::MAX),
            unanswered: 0,
            failure: None,
            may_have_written: false,
            has_success: false,
            commands: Vec::new(),
            owes_output: false,
        })
    }

    /// Takes packed commands. With `False` it met one whose replies would not pair with commands.
    fn push(&mut self, packed: &[u8]) -> PyResult<bool> {
        let commands = embed::commands(Bytes::copy_from_slice(packed)).map_err(invalid)?;
        if self.unanswered == 0 {
            (self.failure, self.may_have_written, self.has_success) = (None, false, false);
        }
        if self.rules.get().rules.is_cluster {
            self.commands.extend_from_slice(&commands);
        }
        for command in commands {
            if self.conversation.push(command) == Acceptance::Foreign {
                return Ok(false);
            }
            self.unanswered += 1;
        }
        Ok(true)
    }

    fn output<'py>(&mut self, py: Python<'py>) -> Bound<'py, PyBytes> {
        let mut wire = Vec::new();
        self.owes_output = false;
        self.conversation.output(Instant::now(), &mut wire);
        self.collect();
        PyBytes::new(py, &wire)
    }

    /// Takes bytes from the server, and returns the pushes among them.
    fn feed(&mut self, bytes: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        self.splitter.buffer().extend_from_slice(bytes);
        let (now, mut pushes) = (Instant::now(), Vec::new());
        while let Some(frame) = self.splitter.next_frame().map_err(invalid)? {
            if frame.starts_with(b">") {
                pushes.push(frame.to_vec());
            } else {
                self.conversation.reply(&frame, now);
            }
        }
        self.collect();
        self.owes_output = self.is_in_transaction();
        Ok(pushes)
    }

    fn lost(&mut self, cause: &str, message: &str) {
        self.splitter = Splitter::new(usize::MAX);
        self.conversation.lost(&error(cause, message), Instant::now());
        self.collect();
    }

    /// Ends all commands, as `lost` does when the deadline has passed.
    fn give_up(&mut self, cause: &str, message: &str) {
        self.conversation.give_up(&error(cause, message), Instant::now());
        self.collect();
    }

    /// The socket is replaced while no reply is due.
    fn leave(&mut self) {
        self.splitter = Splitter::new(usize::MAX);
        self.conversation.leave();
    }

    /// Ends all commands and drops their replies. Returns whether that left a write or pop in doubt.
    fn abandon(&mut self) -> bool {
        self.conversation.give_up(&Cause::Cancelled.into(), Instant::now());
        let failure = self.conversation.take_failure();
        self.collect();
        (self.replies, self.splitter) = (Splitter::new(usize::MAX), Splitter::new(usize::MAX));
        self.unanswered = 0;
        failure.is_some_and(|failure| failure.is_write_in_doubt || failure.is_pop_in_doubt)
    }

    fn take<'py>(
        &mut self,
        py: Python<'py>,
        codec: &Codec,
        is_raw: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let frame = self.replies.next_frame().map_err(invalid)?.unwrap_or_default();
        self.unanswered = self.unanswered.saturating_sub(1);
        codec.parse(py, &mut &frame[..], is_raw, 0)
    }

    fn take_all<'py>(&mut self, py: Python<'py>, codec: &Codec) -> PyResult<Bound<'py, PyList>> {
        let (replies, count) =
            (self.replies.buffer().split(), std::mem::take(&mut self.unanswered));
        let mut rest = &replies[..];
        let values = (0..count).map(|_| codec.parse(py, &mut rest, false, 0));
        PyList::new(py, values.collect::<PyResult<Vec<_>>>()?)
    }

    /// Takes all replies, as the verdicts of these commands.
    fn take_report(&mut self, packed: &[u8], is_atomic: bool) -> PyResult<ReportData> {
        let (replies, rules) = (self.replies.buffer().split().freeze(), self.rules.get());
        self.unanswered = 0;
        let batch = embed::batch(Bytes::copy_from_slice(packed), is_atomic).map_err(invalid)?;
        let report = embed::judge(batch, &replies, self.failure.as_ref()).map_err(invalid)?;
        Ok(report::of_report(&report, &embed::redactor(&rules.rules, &rules.salt)))
    }

    /// The cause, the message, and whether a blocking pop is in doubt.
    #[getter]
    fn failure(&self) -> Option<(&'static str, String, bool)> {
        let Failure { error, is_pop_in_doubt, .. } = self.failure.as_ref()?;
        Some((error.cause().as_str(), error.to_string(), *is_pop_in_doubt))
    }

    /// Unlike `may_have_written`, this is false if the server refused every command.
    #[getter]
    fn may_have_applied(&self) -> bool {
        self.may_have_written && (self.has_success || self.failure.is_some())
    }

    /// Whether a command that still lacks its reply may write.
    #[getter]
    fn has_writes(&self) -> bool {
        self.conversation.has_writes()
    }

    /// Whether the commands may be offered to another node of the Cluster.
    #[getter]
    fn can_roam(&self) -> bool {
        let rules = &self.rules.get().rules;
        self.commands.iter().all(|command| embed::finds_its_node(rules, command))
    }

    #[getter]
    fn database(&self) -> i64 {
        self.conversation.database()
    }

    /// Whether all replies are here, and no push is half read.
    #[getter]
    fn is_settled(&mut self) -> bool {
        !self.is_waiting() && self.conversation.is_idle() && !self.owes_output
    }

    #[getter]
    fn is_waiting(&mut self) -> bool {
        self.conversation.is_waiting() || self.splitter.buffer().has_remaining()
    }

    #[getter]
    fn is_in_transaction(&self) -> bool {
        self.conversation.is_in_transaction()
    }

    /// The seconds until something may be sent again.
    #[getter]
    fn pause(&self) -> f64 {
        let left = |moment: Instant| moment.saturating_duration_since(Instant::now()).as_secs_f64();
        self.conversation.resume_at().map_or(0.0, left)
    }

    /// The `host:port` to move to, or an empty text for whichever server is now the master.
    #[getter]
    fn wanted_elsewhere(&self) -> Option<&str> {
        self.conversation.wanted_elsewhere().map(Option::unwrap_or_default)
    }

    #[getter]
    fn setup(&self) -> Vec<&[u8]> {
        self.conversation.setup().collect()
    }
}

impl Talk {
    fn collect(&mut self) {
        let replies = self.conversation.take_replies();
        self.replies.buffer().extend_from_slice(&replies);
        self.may_have_written |= self.conversation.take_may_have_written();
        self.has_success =
            self.has_success || (self.may_have_written && embed::has_success(&replies));
        if self.conversation.is_idle() {
            self.commands.clear();
        }
        if let Some(failure) = self.conversation.take_failure() {
            self.failure.get_or_insert(failure);
        }
    }
}

fn error(cause: &str, message: &str) -> verdis::Error {
    let causes =
        [Cause::Timeout, Cause::Unreachable, Cause::Protocol, Cause::Credentials, Cause::Denied];
    let cause = causes.into_iter().find(|known| known.as_str() == cause);
    internal::error(cause.unwrap_or(Cause::Closed), message)
}

/// Whether the first of these commands starts a subscription or the like.
#[pyfunction]
pub fn is_foreign(packed: &[u8]) -> PyResult<bool> {
    let first =
        embed::commands(Bytes::copy_from_slice(packed)).ok().and_then(|all| all.into_iter().next());
    let mut conversation = Conversation::new(Arc::default(), 0, false).map_err(invalid)?;
    Ok(first.is_some_and(|command| conversation.push(command) == Acceptance::Foreign))
}

/// The report for commands that found no connection.
#[pyfunction]
pub fn not_run(rules: &Rules, packed: &[u8], cause: &str, message: &str) -> PyResult<ReportData> {
    let batch = embed::batch(Bytes::copy_from_slice(packed), false).map_err(invalid)?;
    let report = embed::not_run(batch, &error(cause, message)).map_err(invalid)?;
    Ok(report::of_report(&report, &embed::redactor(&rules.rules, &rules.salt)))
}
