//! Recognises a caller's own retry, so that it applies once.
//!
//! A caller that gives up on a pipeline leaves a record of it. If the same caller then sends the same
//! commands, on any connection, they get the first attempt's replies where that has applied, and run where
//! it has not. `docs/internals/retries.md` has the rules, and why they lose no confirmed write.
//!
//! | File | Job |
//! |---|---|
//! | `pipeline` | the record of one pipeline |
//! | `abandoned` | the records that wait for a retry |
//! | `search` | which record the caller's next commands repeat |
//! | `plan` | which of those commands run again |
//! | `repeat`, `script`, `lock` | what a second run of a command would do |
//! | `later_writes` | which writes undo what a record's commands did |

mod abandoned;
mod later_writes;
mod lock;
mod pipeline;
mod plan;
mod repeat;
mod script;
mod search;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::abandoned::Abandoned;
use self::abandoned::Caller;
use self::later_writes::LaterWrite;
use self::pipeline::digest;
pub(super) use self::pipeline::{Fingerprint, Pipeline};
pub(super) use self::plan::Replay;
use self::plan::{Question, Retry};
use self::repeat::Repeat;
use self::search::{Match, Search};
use super::Conversation;
use super::outbox::Recipient;
use super::setup::change_kind;
use super::units::Unit;
use crate::connection::Request;
use crate::resp::{Arguments, integer};
use crate::session::item::{Item, SendMode};
use crate::session::key::SessionKey;
use crate::stats::EventKind;
use crate::verdict::Error;

/// A conversation's part in that.
#[derive(Debug)]
pub(super) struct Retries {
    abandoned: Arc<Abandoned>,
    caller: Caller,
    stage: Stage,
    /// One for each of the next units, if they are a retry.
    plan: VecDeque<Replay>,
    pub(super) has_pipeline_ended: bool,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    None,
    Searching(Search),
    /// The server is being asked what became of the first attempt.
    Settling(Box<Retry>),
}

impl Conversation {
    /// From now on its pipelines can be retried through any conversation that has the same `abandoned`,
    /// `origin`, login and protocol.
    pub fn recognise_retries(&mut self, abandoned: Arc<Abandoned>, origin: &[u8]) {
        let caller = Caller { origin: origin.into(), user: None, is_resp3: self.is_resp3() };
        let (stage, plan) = Default::default();
        self.retries = Some(Retries { abandoned, caller, stage, plan, has_pipeline_ended: false });
    }

    /// The caller has had all its replies, and sends more. `may_continue` if that can be the next piece
    /// of the same pipeline.
    pub fn begin_pipeline(&mut self, may_continue: bool, now: Instant) {
        self.outbox.pipeline.begin(may_continue, now);
        if !may_continue {
            self.session.lend_keys();
        }
    }

    /// The caller has sent all of its pipeline.
    pub fn end_pipeline(&mut self) {
        if let Some(retries) = &mut self.retries {
            retries.has_pipeline_ended = true;
        }
    }

    /// Set while commands are held back because they may be a retry. If the caller sends nothing for this
    /// long, [end its pipeline](Self::end_pipeline).
    #[must_use]
    pub fn pause_that_ends_pipeline(&self, now: Instant) -> Option<Duration> {
        let Retries { abandoned, stage: Stage::Searching(search), .. } = self.retries.as_ref()?
        else {
            return None;
        };
        Some(abandoned.with(now, |state| search.pause(state)))
    }

    /// Whether commands are held back because they may be a retry.
    #[must_use]
    pub fn is_searching(&self) -> bool {
        self.retries.as_ref().is_some_and(|retries| matches!(retries.stage, Stage::Searching(_)))
    }

    pub(super) fn is_settling_retry(&self) -> bool {
        self.retries.as_ref().is_some_and(|retries| matches!(retries.stage, Stage::Settling(_)))
    }

    /// The caller has, or may have, the replies to all commands that have ended, except the last `missed`.
    pub fn replies_delivered(&mut self, missed: usize) {
        let pipeline = &mut self.outbox.pipeline;
        pipeline.delivered = pipeline.entries.len().saturating_sub(missed);
    }

    /// The caller will not read the replies that it lacks, so its pipeline is kept for its retry. Call it
    /// once every command has ended. Returns false if the pipeline was too long to keep whole.
    pub fn abandon_pipeline(&mut self, is_cut_short: bool, now: Instant) -> bool {
        let mut pipeline = std::mem::take(&mut self.outbox.pipeline);
        self.put_back_later(pipeline.take_undelivered().into_iter());
        let Some(retries) = self.retries.as_ref().filter(|_| !pipeline.entries.is_empty()) else {
            return true;
        };
        let is_used = |slot| !self.session.rules.is_cluster || pipeline.slots.contains(&slot);
        let own =
            self.session.keys.values().filter(|key| key.is_checked).map(SessionKey::last_applied);
        let calls = own.chain(self.session.wait.earlier_calls().cloned());
        let calls: Vec<_> =
            calls.filter(|call| call.number > 0 && is_used(call.place().1)).collect();
        pipeline.calls_applied.extend(calls.into_iter().filter(|call| now < call.expires));
        pipeline.is_cut_short = is_cut_short;
        pipeline.close(&self.session.rules);
        if self.resends_only_unanswered {
            pipeline.starts.clear();
        }
        let is_whole = !pipeline.is_partial;
        retries.abandoned.with(now, |state| state.insert(retries.caller.clone(), pipeline, now));
        is_whole
    }

    /// Frees the record of the last pipeline, whose replies the caller has long had.
    pub fn forget_pipeline(&mut self) {
        self.outbox.pipeline = Pipeline::default();
        self.session.lend_keys();
    }

    /// The login or the protocol has changed, so earlier commands were another caller's.
    pub(super) fn caller_changed(&mut self) {
        if let Some(retries) = &mut self.retries {
            retries.caller.user = self.session.user.clone();
            retries.caller.is_resp3 = self.session.dialect.is_resp3;
            let started = self.outbox.pipeline.started;
            self.outbox.pipeline.clear();
            self.outbox.pipeline.starts.push(0);
            self.outbox.pipeline.started = started;
        }
    }

    /// Returns true once it is clear whether the first unread unit is part of a retry.
    pub(super) fn look_for_retry(&mut self, now: Instant) -> bool {
        let Some(retries) = &mut self.retries else { return true };
        if matches!(retries.stage, Stage::None)
            && (!retries.plan.is_empty() || retries.abandoned.is_empty())
        {
            return true;
        }
        let retry = match std::mem::take(&mut retries.stage) {
            Stage::None => self.search(None, now),
            Stage::Searching(search) => self.search(Some(search), now),
            Stage::Settling(retry) => Some(retry),
        };
        let Some(retry) = retry else { return !self.is_searching() };
        let answers = &self.outbox.retry_answers;
        let (is_answered, refusal) =
            (answers.len() == retry.questions.len(), retry.refusal(answers));
        if is_answered && refusal.is_none() {
            self.make_plan(*retry, now);
            return true;
        }
        if let Some(retries) = &mut self.retries {
            retries.stage = Stage::Settling(retry);
        }
        if let Some(error) = refusal.filter(|_| is_answered) {
            self.end_unread(&error, now);
        }
        false
    }

    fn search(&mut self, search: Option<Search>, now: Instant) -> Option<Box<Retry>> {
        let (database, retries) = (self.session.dialect.database, self.retries.as_mut()?);
        let Retries { abandoned, caller, stage, has_pipeline_ended, .. } = retries;
        let retry = abandoned.with(now, |state| {
            let mut search = match search {
                Some(search) => search,
                None => Search::start(
                    state,
                    caller,
                    digest_of(self.unread.front()?, database),
                    database,
                )?,
            };
            let mut has_ended = *has_pipeline_ended;
            while search.needs_more(state)
                && let Some(unit) = self.unread.get(search.units)
            {
                search.units += 1;
                if unit.is_work() {
                    search.compare(state, digest_of(unit, search.database), unit.bytes());
                } else if !follow_setup(unit, &mut search.database) {
                    has_ended = true;
                    break;
                }
            }
            if !has_ended && search.needs_more(state) {
                *stage = Stage::Searching(search);
                return None;
            }
            let Match { number, start, len } = search.best(state)?;
            let delay = now.saturating_duration_since(state.get(number)?.stored);
            Some(Retry::new(state.claim(number, start..start + len)?, delay))
        })?;
        self.ask_about(&retry);
        Some(Box::new(retry))
    }

    fn ask_about(&mut self, retry: &Retry) {
        self.outbox.retry_answers.clear();
        for &question in &retry.questions {
            let (call, mut request) = (retry.call_of(question), Request::default());
            match question {
                Question::Check(_) => call.check(self.session.dialect, &mut request),
                Question::Settle(_) => call.settle(self.session.dialect, &mut request),
            }
            let way = SendMode::Read { fits_script: false };
            let item = Item::with_way(Recipient::Retry, 0, request.wire.into(), way);
            self.session.push(Item { slot: call.place().1, settles: true, ..item });
        }
    }

    fn make_plan(&mut self, mut retry: Retry, now: Instant) {
        let Some(retries) = &mut self.retries else { return };
        let (session, answers) =
            (&mut self.session, std::mem::take(&mut self.outbox.retry_answers));
        let units =
            self.unread.iter().filter(|unit| unit.is_work()).take(retry.pipeline.entries.len());
        let units: Vec<_> = units.collect();
        retry.settle(&answers, &units, (&session.rules, session.dialect.is_resp3));
        // A read that the server does not see is not tracked, so its value must not be cached.
        retries.plan = retry.plan(&units, &session.rules, session.is_tracking, now).into();

        let entries = retry.pipeline.entries.iter().zip(&retries.plan);
        let (mut saved, mut unknown) = (0, None);
        for (entry, replay) in entries.filter(|(entry, _)| entry.unit.repeat > Repeat::Reads) {
            match replay {
                Replay::Reply(_) | Replay::CheckLock(_) => saved += 1,
                Replay::Unknown(error) => unknown = Some(error),
                _ => continue,
            }
            if !entry.unit.is_guarded || unknown.is_some() {
                session.wait.writes_lost();
            }
        }
        session.report(EventKind::Saved, saved, "its caller gave up, and sent it again");
        if saved > 0 {
            // A WAIT must cover these writes, and this retry may be abandoned in its turn.
            let own = &mut self.outbox.pipeline;
            session.wait.forget_expired(now);
            for call in &retry.pipeline.calls_applied {
                session.wait.add(call.clone());
                own.calls_applied.push(call.clone());
            }
            own.started = own.started.into_iter().chain(retry.pipeline.started).min();
        }
    }

    /// The unread units will not run. If they are a retry, their first attempt stays remembered.
    pub(super) fn break_off_retry(&mut self, error: &Error, now: Instant) {
        let Some(retries) = &mut self.retries else { return };
        retries.abandoned.note_failure(now);
        if let Stage::Settling(retry) = std::mem::take(&mut retries.stage) {
            retries.plan = retry.plan_unsettled(error).into();
            retries
                .abandoned
                .with(now, |state| state.insert(retries.caller.clone(), retry.pipeline, now));
        }
    }

    /// The digest of the unit that is read next, and what the retry that it is part of has decided.
    pub(super) fn next_of_pipeline(&mut self, unit: &Unit) -> (Option<u64>, Replay) {
        let Some(retries) = &mut self.retries else { return (None, Replay::Run) };
        match retries.plan.pop_front().unwrap_or(Replay::Run) {
            replay @ (Replay::Unsettled(_) | Replay::NotLogged) => (None, replay),
            replay => (Some(digest_of(unit, self.session.dialect.database)), replay),
        }
    }

    /// Has the item's outcome recorded.
    pub(super) fn log(
        &mut self,
        item: &mut Item<Recipient>,
        digest_of_unit: Option<u64>,
        replay: &Replay,
    ) {
        let (Some(unit), database) = (digest_of_unit, self.session.dialect.database) else {
            return;
        };
        let repeat = Repeat::of(item, &self.session.rules);
        self.outbox.pipeline.expect(repeat, database, &item.wire);
        let fingerprint = Fingerprint {
            digest: unit,
            repeat,
            is_watched: item.is_watched || matches!(replay, Replay::Conflict),
            is_guarded: item.way == SendMode::Guarded && !self.session.is_unguarded,
        };
        if self.session.rules.is_cluster && item.may_write() {
            self.outbox.pipeline.slots.insert(item.slot);
        }
        if let Recipient::Client(own) = &mut item.tag {
            own.fingerprint = Some(fingerprint);
        }
    }

    /// The item is about to run. Abandoned writes that it undoes no longer count.
    pub(super) fn note_write(&self, item: &Item<Recipient>, now: Instant) {
        let Some(Retries { abandoned, caller, .. }) = &self.retries else { return };
        if abandoned.is_empty() || !item.may_write() {
            return;
        }
        let database = self.session.dialect.database;
        abandoned.with(now, |state| {
            for command in item.commands() {
                let is =
                    |name: &[u8]| command.get(0).is_some_and(|own| own.eq_ignore_ascii_case(name));
                if is(b"FLUSHALL") || is(b"FLUSHDB") {
                    state.flushed(caller, is(b"FLUSHDB").then_some(database));
                }
                for write in LaterWrite::all_of(&command, database, &self.session.rules) {
                    state.note_write(caller, &write);
                }
            }
        });
    }
}

fn digest_of(unit: &Unit, database: i64) -> u64 {
    digest((database, matches!(unit, Unit::Block(_)), unit.commands()))
}

/// Follows a unit that sets up the connection. Returns false if another caller may come after it.
fn follow_setup(unit: &Unit, database: &mut i64) -> bool {
    let Unit::Command(command) = unit else { return true };
    let arguments = Arguments::new(command);
    match change_kind(&arguments).as_deref() {
        Some(b"AUTH" | b"HELLO" | b"RESET") => return false,
        Some(b"SELECT") => *database = arguments.get(1).and_then(integer).unwrap_or(*database),
        _ => {}
    }
    true
}
