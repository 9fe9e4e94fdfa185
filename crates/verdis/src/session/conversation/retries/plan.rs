//! Decides, for each unit of a retry, whether it runs or gets the first attempt's replies.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::later_writes::{is_unique, keys_of};
use super::lock::{lifetime, lock_check};
use super::pipeline::{Entry, Outcome, Pipeline};
use super::repeat::Repeat;
use super::script::ScriptKind;
use crate::resp::{Arguments, Reply};
use crate::session::answers::KEY_GONE;
use crate::session::conversation::units::Unit;
use crate::session::key::Mark;
use crate::session::script_answer::SessionAnswer;
use crate::session::{Item, Rules, shape};
use crate::verdict::{Cause, Class, Error, Nature};

/// A script's lifetimes are not known. So one that may grant a lock is answered only for a prompt retry.
const PROMPT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(in crate::session::conversation) enum Replay {
    Run,
    /// The first attempt has applied, and these were its replies.
    Reply(Bytes),
    /// The first attempt may have applied, and nothing can tell.
    Unknown(Error),
    /// It is a commit that comes without the WATCH of its first attempt.
    Conflict,
    /// The first attempt took a lock. This command finds out whether it still has it.
    CheckLock(Bytes),
    /// The server could not be asked, so the first attempt stays remembered. These two stand for a unit
    /// that may have applied, and for one that has not.
    Unsettled(Error),
    NotLogged,
}

/// What the server is asked before a retry is answered.
#[derive(Clone, Copy, Debug)]
pub(super) enum Question {
    /// Whether it still has the call at this place of `calls_applied`.
    Check(usize),
    /// Whether the call at this place of `calls_in_doubt` has applied.
    Settle(usize),
}

/// A retry, and the entries that it repeats.
#[derive(Debug)]
pub(super) struct Retry {
    pub(super) pipeline: Pipeline,
    /// How long after the caller gave up it came.
    delay: Duration,
    pub(super) questions: Vec<Question>,
}

impl Retry {
    pub(super) fn new(pipeline: Pipeline, delay: Duration) -> Self {
        let mut calls = Vec::new();
        let mut has_applied = false;
        for entry in &pipeline.entries {
            match entry.outcome {
                Outcome::InDoubt { call, .. } => calls.push(call as usize),
                Outcome::Applied { .. } => has_applied |= entry.unit.repeat.is_harmful(),
                Outcome::NotApplied | Outcome::Unknown => {}
            }
        }
        calls.dedup();
        let checks = (0..pipeline.calls_applied.len()).filter(|_| has_applied).map(Question::Check);
        let questions = checks.chain(calls.into_iter().map(Question::Settle)).collect();
        Self { pipeline, delay, questions }
    }

    pub(super) fn call_of(&self, question: Question) -> &Mark {
        match question {
            Question::Check(place) => &self.pipeline.calls_applied[place],
            Question::Settle(place) => &self.pipeline.calls_in_doubt[place],
        }
    }

    /// Set if the server would not settle a call, which can then still apply.
    pub(super) fn refusal(&self, answers: &[Vec<u8>]) -> Option<Error> {
        let settles = self
            .questions
            .iter()
            .zip(answers)
            .filter(|(one, _)| matches!(one, Question::Settle(_)));
        let line = settles.filter_map(|(_, answer)| Reply::new(answer).as_error()).next()?;
        Some(Error::refused("to tell about the first attempt", line))
    }

    /// Puts the server's answers into the entries. `units` are the retry's own, one per entry.
    pub(super) fn settle(
        &mut self,
        answers: &[Vec<u8>],
        units: &[&Unit],
        (rules, is_resp3): (&Rules, bool),
    ) {
        for (question, answer) in self.questions.clone().into_iter().zip(answers) {
            let (answer, call) =
                (SessionAnswer::parse(Reply::new(answer)), self.call_of(question).clone());
            let Question::Settle(place) = question else {
                // Replies that the first attempt got are no longer true if the server has lost its writes.
                if matches!(answer, SessionAnswer::Gone(_) | SessionAnswer::Gap(_))
                    || call.is_lost()
                {
                    let entries = self.pipeline.entries.iter_mut();
                    let applied =
                        entries.filter(|one| matches!(one.outcome, Outcome::Applied { .. }));
                    applied.for_each(|entry| entry.outcome = Outcome::Unknown);
                }
                continue;
            };
            let replies: Vec<_> = match &answer {
                SessionAnswer::Applied { replies, .. } => replies.clone().collect(),
                _ => Vec::new(),
            };
            for (index, unit) in units.iter().enumerate() {
                let Entry { unit: fingerprint, outcome } = self.pipeline.entries[index];
                let Outcome::InDoubt { call, offset } = outcome else { continue };
                if call as usize != place {
                    continue;
                }
                self.pipeline.entries[index].outcome = match answer {
                    SessionAnswer::Applied { .. } => {
                        let own = &mut replies.iter().skip(offset as usize).copied();
                        let mut frames = Vec::new();
                        shape::restore_item(&item_of(unit, rules), own, is_resp3, &mut frames);
                        self.pipeline.keep_replies(fingerprint.repeat, &frames)
                    }
                    SessionAnswer::Void | SessionAnswer::Gap(_) => Outcome::NotApplied,
                    _ => Outcome::Unknown,
                };
            }
            if matches!(answer, SessionAnswer::Applied { .. }) {
                self.pipeline.calls_applied.retain(|old| old.key() != call.key());
                self.pipeline.calls_applied.push(call);
            }
        }
    }

    /// A replay for each of `units`. The entries must be settled.
    pub(super) fn plan(
        &self,
        units: &[&Unit],
        rules: &Rules,
        reads_again: bool,
        now: Instant,
    ) -> Vec<Replay> {
        let (mut kept, expired) = (KeptWrites::default(), self.expired_keys(units, rules, now));
        let mut plan = Vec::new();
        for (entry, unit) in self.pipeline.entries.iter().zip(units).rev() {
            let repeat = self.repeat_of(entry, unit, rules);
            let is_expired = !expired.is_empty()
                && repeat != Repeat::Takes
                && commands(unit).any(|command| {
                    keys_of(&command, rules).iter().any(|key| expired.contains(key))
                });
            let lacks_watch =
                entry.unit.is_watched && !matches!(unit, Unit::Block(block) if block.is_watched);
            // Run again, it could undo or see what a later write did, and that write is not run again.
            let is_fixed =
                repeat.is_harmful() || lacks_watch || kept.may_share_key(unit, repeat, rules);
            let replay = match (entry.outcome, self.pipeline.replies_of(entry.outcome)) {
                _ if repeat == Repeat::Reads && reads_again => Replay::Run,
                _ if is_expired && !lacks_watch => Replay::Run,
                (_, Some(replies)) if is_fixed => Replay::Reply(Bytes::copy_from_slice(replies)),
                (_, Some(_)) if repeat == Repeat::Locks => commands(unit)
                    .find_map(|lock| lock_check(&lock))
                    .map_or(Replay::Run, Replay::CheckLock),
                (Outcome::Unknown, _) if is_fixed && repeat > Repeat::Reads => {
                    Replay::Unknown(unknown(entry))
                }
                _ if lacks_watch => Replay::Conflict,
                _ => Replay::Run,
            };
            if repeat > Repeat::Reads && matches!(replay, Replay::Reply(_) | Replay::Unknown(_)) {
                kept.add(unit, rules);
            }
            plan.push(replay);
        }
        plan.reverse();
        plan
    }

    /// A script's source is looked at only now, since that takes time.
    fn repeat_of(&self, entry: &Entry, unit: &Unit, rules: &Rules) -> Repeat {
        let script = commands(unit).next().filter(|_| entry.unit.repeat == Repeat::RunsScript);
        match script.map(|script| ScriptKind::of(&script, rules)) {
            Some(ScriptKind::Harmless) => Repeat::Overwrites,
            Some(ScriptKind::MayLock) if self.delay > PROMPT => Repeat::Overwrites,
            _ => entry.unit.repeat,
        }
    }

    /// The keys to which the first attempt gave a lifetime that may be over. What it did to them is gone.
    fn expired_keys<'a>(
        &self,
        units: &[&'a Unit],
        rules: &Rules,
        now: Instant,
    ) -> HashSet<&'a [u8]> {
        let age = now.saturating_duration_since(self.pipeline.started.unwrap_or(now));
        let mut expired = HashSet::new();
        for unit in units {
            for command in
                commands(unit).filter(|one| lifetime(one).is_some_and(|time| time <= age))
            {
                // A job that was queued beside the key has not expired with it.
                let is_lock = Repeat::of_command(&command, rules) == Repeat::Locks;
                if is_lock || !commands(unit).any(|other| is_unique(&other)) {
                    expired.extend(command.get(1));
                }
            }
        }
        expired
    }

    /// As [`plan`](Self::plan), when the server could not be asked.
    pub(super) fn plan_unsettled(&self, error: &Error) -> Vec<Replay> {
        let replay = |entry: &Entry| match entry.outcome {
            _ if entry.unit.repeat == Repeat::Reads => Replay::NotLogged,
            Outcome::NotApplied => Replay::NotLogged,
            _ => Replay::Unsettled(error.clone()),
        };
        self.pipeline.entries.iter().map(replay).collect()
    }
}

fn unknown(entry: &Entry) -> Error {
    match entry.unit.is_guarded {
        true => Error::new(Cause::SessionLost, KEY_GONE),
        false => {
            Error::new(Cause::EarlierAttempt, "its first attempt was unguarded, and had no reply")
        }
    }
}

fn item_of(unit: &Unit, rules: &Rules) -> Item<()> {
    let block = matches!(unit, Unit::Block(_)).then_some(unit.commands().len());
    Item::new((), 0, unit.commands().concat().into(), block, rules)
}

fn commands(unit: &Unit) -> impl Iterator<Item = Arguments<'_>> {
    unit.commands().iter().map(|command| Arguments::new(command))
}

/// The keys of the writes that are not run again.
#[derive(Default)]
struct KeptWrites<'a> {
    keys: HashSet<&'a [u8]>,
    /// One of them can touch keys that it does not name.
    has_unknown_keys: bool,
}

impl<'a> KeptWrites<'a> {
    fn add(&mut self, unit: &'a Unit, rules: &Rules) {
        self.has_unknown_keys |= has_unknown_keys(unit, rules);
        self.keys.extend(commands(unit).flat_map(|command| keys_of(&command, rules)));
    }

    fn may_share_key(&self, unit: &Unit, repeat: Repeat, rules: &Rules) -> bool {
        // A lock is granted unchecked only where it is plainly the start of a later write, as in SET NX
        // and then INCR.
        if repeat == Repeat::Locks && self.has_unknown_keys {
            return false;
        }
        let is_kept = |command| keys_of(&command, rules).iter().any(|key| self.keys.contains(key));
        self.has_unknown_keys
            || (!self.keys.is_empty()
                && (has_unknown_keys(unit, rules) || commands(unit).any(is_kept)))
    }
}

fn has_unknown_keys(unit: &Unit, rules: &Rules) -> bool {
    let Some(table) = rules.table() else { return true };
    commands(unit).any(|command| {
        Class::of(command.clone()).nature == Nature::Script || table.has_movable_keys(&command)
    })
}
