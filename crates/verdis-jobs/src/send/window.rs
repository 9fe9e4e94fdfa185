//! Sends chunks under the window and the rate, and stops when told to.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use verdis::internal::Pace;
use verdis::{Batch, BatchStream, Report, Verdict};

use crate::Error;
use crate::file::{Chunk, Run};
use crate::report::{Caller, Halt, Notice, Row, Rows, StoredCause};

/// A chunk that has its verdicts, and what the caller attached to it.
pub(crate) struct Answered<T> {
    pub(crate) chunk: Chunk,
    pub(crate) rows: Rows,
    pub(crate) tag: T,
}

pub(crate) struct Window<'a, T> {
    run: &'a Run,
    stream: BatchStream,
    pub(crate) caller: Caller<'a>,
    in_flight: VecDeque<(Chunk, T, SystemTime)>,
    lines_in_flight: usize,
    answered: VecDeque<Answered<T>>,
    pace: Option<Pace>,
    errors_left: Option<u64>,
    /// On a Cluster, a node that is down does not stop the others.
    outlives_a_node: bool,
    /// A job stops at a server that is busy or full, since it can be resumed.
    pub(crate) halts_when_turned_away: bool,
    /// The chunks go under receipts, which are asked about duplicates and failures until that fails once.
    pub(crate) uses_receipts: bool,
    receipts_error: Option<Error>,
    /// Why nothing more is sent.
    pub(crate) halt: Option<Halt>,
    has_seen_stop: bool,
}

impl<'a, T> Window<'a, T> {
    pub(crate) fn new(run: &'a Run, caller: Caller<'a>, outlives_a_node: bool) -> Self {
        let Run { client, options, .. } = run;
        Self {
            run,
            stream: client.stream(),
            caller,
            in_flight: VecDeque::new(),
            lines_in_flight: 0,
            answered: VecDeque::new(),
            pace: options.rate.map(|rate| Pace::new(rate, Instant::now())),
            errors_left: options.max_errors,
            outlives_a_node,
            halts_when_turned_away: false,
            uses_receipts: options.uses_receipts(),
            receipts_error: None,
            halt: None,
            has_seen_stop: false,
        }
    }

    /// The chunks that have their verdicts by now, in the order of sending.
    pub(crate) fn take_answered(&mut self) -> impl Iterator<Item = Answered<T>> {
        self.answered.drain(..)
    }

    pub(crate) fn answered_mut(&mut self) -> &mut [Answered<T>] {
        self.answered.make_contiguous()
    }

    /// Whether every chunk that was sent has been taken again.
    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.answered.is_empty()
    }

    /// Waits until `chunk` may go. False if it must not, and then nothing is in flight any more.
    pub(crate) async fn admit(&mut self, chunk: &Chunk) -> bool {
        loop {
            self.notice_stop();
            let must_wait = self.halt.is_some()
                || chunk.is_select()
                || self.in_flight.back().is_some_and(|(last, ..)| last.database != chunk.database)
                || self.lines_in_flight + chunk.lines.len() > self.run.options.window;
            let turn = self
                .pace
                .map(|pace| pace.next_turn())
                .filter(|turn| *turn > Instant::now() && self.halt.is_none());
            if turn.is_none() && (!must_wait || self.in_flight.is_empty()) {
                return self.halt.is_none();
            }
            self.wait(turn).await;
        }
    }

    /// Sends `batch`, which holds the chunk's commands. The chunk must have been admitted.
    pub(crate) async fn send(&mut self, chunk: Chunk, mut batch: Batch, tag: T) {
        if let Some(pace) = &mut self.pace {
            pace.spend(chunk.lines.len() as u64, Instant::now());
        }
        if let Some(database) = chunk.database.filter(|_| chunk.is_select()) {
            let selected = self.run.client.check_database(database).await;
            let row = Row::of_select(&selected, self.run.options.keeps_values);
            if row.open {
                self.halt.get_or_insert(Halt::SelectFailed);
            }
            return self.answered.push_back(Answered { chunk, rows: Rows::all(1, row), tag });
        }
        if chunk.lines.is_empty() && self.in_flight.is_empty() {
            return self.answered.push_back(Answered { rows: Rows::unsent(&chunk), chunk, tag });
        }
        if let Some(durability) = self.run.options.durability {
            batch.durability(durability);
        }
        self.lines_in_flight += chunk.lines.len();
        self.in_flight.push_back((chunk, tag, SystemTime::now()));
        let report = tokio::select! {
            biased;
            report = self.stream.send(batch) => report,
            () = self.caller.stop.requested() => None,
        };
        self.receive(report).await;
    }

    /// Waits for all that is in flight.
    pub(crate) async fn finish(&mut self) {
        while !self.in_flight.is_empty() {
            self.notice_stop();
            self.wait(None).await;
        }
    }

    pub(crate) fn tell_of_receipts(&mut self) {
        if let Some(error) = self.receipts_error.take() {
            self.caller.notify(Notice::ReceiptsUnread(error));
        }
    }

    async fn wait(&mut self, until: Option<Instant>) {
        let report = tokio::select! {
            biased;
            report = self.stream.next(), if !self.in_flight.is_empty() => report,
            () = self.caller.stop.requested(), if !self.has_seen_stop => None,
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now).into()), if until.is_some() => None,
        };
        self.receive(report).await;
    }

    fn notice_stop(&mut self) {
        if !self.has_seen_stop && self.caller.stop.is_requested() {
            self.has_seen_stop = true;
            self.halt.get_or_insert(Halt::Requested);
            self.stream.stop();
        }
    }

    async fn receive(&mut self, report: Option<Report>) {
        let Some(report) = &report else { return };
        let Some((chunk, tag, sent)) = self.in_flight.pop_front() else { return };
        self.lines_in_flight -= chunk.lines.len();
        let mut rows = Rows::of_report(&chunk, report, self.run.options.keeps_values);
        if self.uses_receipts {
            let is_new = |row: &Row| row.may_have_had_effect() && !row.duplicate;
            if rows.rows.iter().any(is_new) {
                self.run.note_expiry(sent.checked_add(self.run.options.receipt_ttl));
            }
            if self.receipts_error.is_none() {
                self.receipts_error =
                    self.run.consult_receipts(&chunk, report, &mut rows.rows).await.err();
            }
        }
        // A line whose reply was not kept has run, so it holds up nothing.
        let is_trouble = |row: &&Row| {
            (!row.is_settled()
                && !self.outlives_a_node
                && row.cause() != Some(&StoredCause::ReplyNotKept))
                || (row.is_turned_away && self.halts_when_turned_away)
        };
        if let Some(row) = rows.rows.iter().find(is_trouble) {
            self.halt.get_or_insert_with(|| Halt::Line(row.text().to_owned()));
        }
        if let Some(left) = &mut self.errors_left {
            *left = left.saturating_sub(report.count(Verdict::Failed) as u64);
            if *left == 0 {
                self.halt.get_or_insert(Halt::MaxErrors);
            }
        }
        self.answered.push_back(Answered { chunk, rows, tag });
    }
}
