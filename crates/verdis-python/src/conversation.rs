//! One connection's conversation, with its buffers. Python moves the bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use verdis::internal::{self, Acceptance, Event, Failure, Polling, Replicas, Setup, Splitter};
use verdis::{Cause, Retry};

use crate::codec::Codec;
use crate::master_watch::MasterWatch;
use crate::pops::{PutBacks, Watchers};
use crate::report::{self, ReportData};
use crate::{invalid, seconds, setting};

/// What the connections to one server share.
#[pyclass(frozen, module = "verdis._core")]
pub struct Rules {
    rules: Arc<internal::Rules>,
    salt: Vec<u8>,
    replicas: Arc<Replicas>,
    /// For how long a call may go without progress.
    limit: Duration,
}

/// Without a deadline, Python's clock ends a call.
fn retry(settings: &Bound<'_, PyAny>) -> PyResult<Retry> {
    let deadline = setting!(settings, "deadline" as Option<f64>).map(seconds).transpose()?;
    Ok(Retry::new().attempts(u32::MAX).deadline(deadline.unwrap_or(Duration::MAX)))
}

#[pymethods]
impl Rules {
    #[new]
    fn new(
        settings: &Bound<'_, PyAny>,
        is_cluster: bool,
        fails_over: bool,
        limit: f64,
    ) -> PyResult<Self> {
        let mut rules = internal::rules();
        rules.prefix = setting!(settings, "receipt_prefix" as String);
        rules.allows_at_most_once = setting!(settings, "allow_at_most_once" as bool);
        rules.retry = retry(settings)?;
        rules.is_cluster = is_cluster;
        rules.fails_over = fails_over;
        // The package looks for a source by itself, so a caller without one never sees a NOSCRIPT.
        rules.asks_for_sources = false;
        let (salt, limit) = (setting!(settings, "key_salt" as Vec<u8>), seconds(limit)?);
        let replicas = Replicas::new(setting!(settings, "wait_replicas" as Option<u32>), limit);
        Ok(Self { rules: Arc::new(rules), salt, replicas, limit })
    }
}

#[pyclass(module = "verdis._core")]
pub struct Conversation {
    conversation: internal::Conversation,
    rules: Py<Rules>,
    splitter: Splitter,
    /// The replies that the caller has not taken yet, and how many commands lack a taken reply.
    replies: Splitter,
    #[pyo3(get)]
    unanswered: usize,
    /// These cover all commands since the last moment with none unanswered.
    failure: Option<Failure>,
    #[pyo3(get)]
    may_have_written: bool,
    /// The last commands that were pushed call a script whose source is not known.
    #[pyo3(get)]
    lacks_source: bool,
    has_success: bool,
    /// The caller has taken some of their replies.
    has_taken: bool,
    /// They have failed, and yet redis-py's retry would double nothing: what has applied is remembered.
    #[pyo3(get)]
    is_retry_safe: bool,
    events: Vec<Event>,
    has_failed: bool,
    has_new_replies: bool,
    /// Kept only on a Cluster, until they are answered.
    commands: Vec<Bytes>,
    /// Commands of an open MULTI block get their replies only at the next output.
    owes_output: bool,
}

#[pymethods]
impl Conversation {
    #[new]
    fn new(rules: Py<Rules>, database: i64, is_resp3: bool, caller: &str) -> PyResult<Self> {
        let mut conversation =
            internal::Conversation::new(rules.get().rules.clone(), database, is_resp3)
                .map_err(invalid)?;
        conversation.recognise_retries(internal::abandoned().clone(), caller.as_bytes());
        conversation.show_lost_watch_as_cut();
        conversation.keep_connection();
        conversation.guard_pops(true);
        conversation.wait_for(rules.get().replicas.clone(), rules.get().limit);
        Ok(Self {
            conversation,
            rules,
            splitter: Splitter::new(usize::MAX),
            replies: Splitter::new(usize::MAX),
            unanswered: 0,
            failure: None,
            may_have_written: false,
            lacks_source: false,
            has_success: false,
            has_taken: false,
            is_retry_safe: false,
            events: Vec::new(),
            has_failed: false,
            has_new_replies: false,
            commands: Vec::new(),
            owes_output: false,
        })
    }

    /// Takes packed commands. With `False` it met one whose replies would not pair with commands.
    fn push(&mut self, packed: &[u8]) -> PyResult<bool> {
        let commands = internal::commands(Bytes::copy_from_slice(packed)).map_err(invalid)?;
        if self.unanswered == 0 {
            self.failure = None;
            self.may_have_written = false;
            self.has_success = false;
            self.has_taken = false;
            self.is_retry_safe = false;
            self.conversation.begin_pipeline(false, Instant::now());
        }
        if self.rules.get().rules.is_cluster {
            self.commands.extend_from_slice(&commands);
        }
        self.lacks_source = commands.iter().any(|one| self.rules.get().rules.lacks_source(one));
        for command in commands {
            if self.conversation.push(command) == Acceptance::Foreign {
                return Ok(false);
            }
            self.unanswered += 1;
        }
        self.conversation.end_pipeline();
        Ok(true)
    }

    fn start_anew(&mut self, database: i64, is_resp3: bool) {
        self.conversation.start_anew(database, is_resp3);
    }

    /// Its socket leads to the master at this host and port, which these Sentinels watch.
    fn follow(&mut self, watch: Option<&MasterWatch>, host: String, port: u16) {
        self.conversation.set_witness(watch.and_then(|watch| watch.witness(host, port)));
    }

    #[getter]
    fn lacks_watcher(&self) -> bool {
        self.conversation.lacks_watcher()
    }

    fn watch_with(&mut self, watchers: Option<&Watchers>) -> PyResult<()> {
        let commands = self.conversation.setup().map(Bytes::copy_from_slice).collect();
        let setup = Setup { commands, database: self.conversation.database(), ..Setup::default() };
        let watcher = watchers.map(|watchers| watchers.get(&setup)).transpose()?;
        self.conversation.set_watcher(watcher.flatten());
        Ok(())
    }

    /// `soon` before a pop whose caller will watch the socket, and `woken` or `no` when it reads.
    fn set_polling(&mut self, polling: &str) {
        self.conversation.set_polling(match polling {
            "soon" => Polling::Soon,
            "woken" => Polling::Woken,
            _ => Polling::No,
        });
    }

    #[getter]
    fn is_popping(&self) -> bool {
        self.conversation.is_popping()
    }

    #[getter]
    fn is_pop_parked(&self) -> bool {
        self.conversation.is_pop_parked()
    }

    fn take_put_backs(&mut self) -> Option<PutBacks> {
        Some(self.conversation.take_put_backs()).filter(|jobs| !jobs.is_empty()).map(PutBacks)
    }

    fn put_back(&mut self, jobs: &PutBacks) {
        self.conversation.put_back(jobs.0.clone(), Instant::now());
        self.collect();
    }

    fn release_keys(&mut self) {
        self.conversation.release_keys();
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

    /// Ends all commands, for the fault that is being ridden out. No reply may be due.
    fn give_up(&mut self) {
        let fault = self.conversation.fault().cloned();
        self.conversation.give_up(&fault.unwrap_or_else(|| Cause::Timeout.into()), Instant::now());
        self.collect();
    }

    /// The socket is replaced while no reply is due.
    fn leave(&mut self) {
        self.splitter = Splitter::new(usize::MAX);
        self.conversation.leave(Instant::now());
    }

    /// Ends all commands, and keeps them for the caller's retry. Returns whether an element may be lost.
    fn abandon(&mut self) -> bool {
        let (now, why) =
            (Instant::now(), internal::error(Cause::Cancelled, "the call was interrupted"));
        self.conversation.give_up(&why, now);
        let failure = self.conversation.take_failure();
        if self.unanswered > 0 {
            if self.has_taken {
                self.conversation.replies_delivered(1);
            }
            self.conversation.abandon_pipeline(false, now);
        }
        self.collect();
        self.replies = Splitter::new(usize::MAX);
        self.splitter = Splitter::new(usize::MAX);
        self.unanswered = 0;
        failure.is_some_and(|failure| failure.may_have_lost_element)
    }

    /// Adds what has happened to the process's counters. Returns what to log, each with its counter.
    fn count_events(&mut self, server: &str) -> Vec<(&'static str, u64, String)> {
        self.has_failed = false;
        let logged =
            self.events.drain(..).filter(|event| internal::counters().count(server, event));
        logged.map(|event| (event.counter(), event.writes(), event.to_string())).collect()
    }

    /// Whether there is something to count, or a new failure.
    #[getter]
    fn has_events(&self) -> bool {
        self.has_failed || !self.events.is_empty() || self.conversation.has_put_backs()
    }

    fn take<'py>(
        &mut self,
        py: Python<'py>,
        codec: &Codec,
        is_raw: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let frame = self.replies.next_frame().map_err(invalid)?.unwrap_or_default();
        self.unanswered = self.unanswered.saturating_sub(1);
        self.has_taken = true;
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
        let batch = internal::batch(Bytes::copy_from_slice(packed), is_atomic).map_err(invalid)?;
        let report = internal::judge(batch, &replies, self.failure.as_ref()).map_err(invalid)?;
        Ok(report::of_report(&report, &internal::redactor(&rules.rules, &rules.salt)))
    }

    /// The cause, the message, and whether an unguarded pop may have lost an element.
    #[getter]
    fn failure(&self) -> Option<(&'static str, String, bool)> {
        let Failure { error, may_have_lost_element, .. } = self.failure.as_ref()?;
        Some((error.cause().as_str(), error.to_string(), *may_have_lost_element))
    }

    #[getter]
    fn is_watch_lost(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.is_watch_lost)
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

    /// Whether a write has or may have applied, so that redis-py must not simply send the call again.
    #[getter]
    fn must_settle(&self) -> bool {
        self.may_have_written || self.conversation.has_writes_in_doubt()
    }

    #[getter]
    fn can_settle_elsewhere(&self) -> bool {
        self.conversation.can_settle_elsewhere()
    }

    #[getter]
    fn is_recovering(&self) -> bool {
        self.conversation.fault().is_some()
    }

    /// Whether the bytes that have just come have only ended a step of a pop.
    #[getter]
    fn is_within_pop(&self) -> bool {
        self.conversation.is_popping() && !self.has_new_replies
    }

    /// Whether the bytes that have just come are progress, so that the call's time starts anew.
    #[getter]
    fn is_progressing(&self) -> bool {
        self.conversation.fault().is_none() && !self.conversation.is_replica_late()
    }

    /// Why the socket must be given up, although it works.
    #[getter]
    fn breakage(&self) -> Option<(&'static str, String)> {
        self.conversation.breakage().map(|error| (error.cause().as_str(), error.to_string()))
    }

    /// The cause of the fault that is being ridden out.
    #[getter]
    fn fault(&self) -> Option<&'static str> {
        Some(self.conversation.fault()?.cause().as_str())
    }

    /// For how many seconds the command that is due may block.
    #[getter]
    fn block_time(&self) -> f64 {
        match self.conversation.block_time() {
            // A socket takes no timeout that is much longer.
            time if time > Duration::from_secs(1 << 21) => f64::INFINITY,
            time => time.as_secs_f64(),
        }
    }

    /// Whether the commands may be offered to another node of the Cluster.
    #[getter]
    fn can_change_node(&self) -> bool {
        let rules = &self.rules.get().rules;
        self.commands.iter().all(|command| internal::finds_its_node(rules, command))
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

impl Conversation {
    fn collect(&mut self) {
        let replies = self.conversation.take_replies();
        self.replies.buffer().extend_from_slice(&replies);
        self.has_new_replies = !replies.is_empty();
        self.may_have_written |= self.conversation.take_may_have_written();
        self.has_success =
            self.has_success || (self.may_have_written && internal::has_success(&replies));
        if self.conversation.is_idle() {
            self.commands.clear();
        }
        self.events.extend(self.conversation.take_events());
        let mut is_safe = self.failure.is_none();
        if let Some(failure) = self.conversation.take_failure() {
            is_safe &= failure.is_pop_in_doubt && !failure.is_write_in_doubt;
            self.failure.get_or_insert(failure);
            self.has_failed = true;
        }
        // The caller is about to get an exception, and may retry on any connection.
        if self.failure.is_some() && self.conversation.backlog().0 == 0 {
            self.conversation.replies_delivered(0);
            let is_kept = self.conversation.abandon_pipeline(false, Instant::now());
            self.is_retry_safe |= is_safe && is_kept && !self.is_in_transaction();
        }
    }
}

#[pyfunction]
pub fn stats() -> [(&'static str, u64); 5] {
    let stats = internal::counters().stats();
    [
        ("saved_writes", stats.saved_writes),
        ("unknown_writes", stats.unknown_writes),
        ("unguarded_writes", stats.unguarded_writes),
        ("lost_writes", stats.lost_writes),
        ("replica_fallbacks", stats.replica_fallbacks),
    ]
}

/// A connection could not be made, so its caller has had no chance to retry.
#[pyfunction]
pub fn note_failure() {
    internal::abandoned().note_failure(Instant::now());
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
    let first = internal::commands(Bytes::copy_from_slice(packed))
        .ok()
        .and_then(|all| all.into_iter().next());
    let mut conversation =
        internal::Conversation::new(Arc::default(), 0, false).map_err(invalid)?;
    Ok(first.is_some_and(|command| conversation.push(command) == Acceptance::Foreign))
}

/// The report for commands that found no connection.
#[pyfunction]
pub fn not_run(rules: &Rules, packed: &[u8], cause: &str, message: &str) -> PyResult<ReportData> {
    let batch = internal::batch(Bytes::copy_from_slice(packed), false).map_err(invalid)?;
    let report = internal::not_run(batch, &error(cause, message)).map_err(invalid)?;
    Ok(report::of_report(&report, &internal::redactor(&rules.rules, &rules.salt)))
}
