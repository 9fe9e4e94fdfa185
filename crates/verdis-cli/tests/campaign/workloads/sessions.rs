//! Writes through a client with `exactly_once`, by `Client::run` and by redis-rs's traits.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use verdis::redis::{
    self, AsyncCommands, Pipeline, RedisError, RedisResult, RetryMethod, Script, cmd,
};
use verdis::{Batch, Client};

use super::batches::WRITE_AND_FAIL;
use crate::caller::{Caller, reported};
use crate::fleet::Clients;
use crate::history::{Claim, Effect, Incident, Source, Update, Word};
use crate::layout::{self, Place, TAGS};
use crate::progress::Moment;

pub(super) const WRITE: &str = "return redis.call('RPUSH', KEYS[1], ARGV[1])";
/// From 32 kB on, a SET goes in a MULTI.
const LARGE_BYTES: usize = 33_000;

/// A client with a session, whose retries outlast every fault. Several callers share it.
pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) database: i64,
    pub(super) opened: Moment,
    /// For each slot, when this caller began its last call there that was confirmed. The session's
    /// key existed after that.
    last_confirmed: [Moment; TAGS],
    has_loaded_script: bool,
    /// This caller's writes, which must apply in this order.
    pub(crate) order: Vec<Effect>,
}

impl Session {
    pub(crate) fn new(clients: &Clients, opened: Moment) -> Self {
        Self {
            client: clients.session.clone(),
            database: clients.session_database,
            opened,
            last_confirmed: [opened; TAGS],
            has_loaded_script: false,
            order: Vec::new(),
        }
    }
}

/// The ways in which redis-rs code writes.
#[derive(Clone, Copy, Debug)]
enum Style {
    Command,
    Script,
    Pipeline,
    AtomicPipeline,
}

async fn query(
    mut client: Client,
    style: Style,
    place: Place,
    effects: Range<Effect>,
) -> RedisResult<Vec<i64>> {
    let (effect, list) = (effects.start, place.list(effects.start));
    let mut pipeline = Pipeline::new();
    effects.for_each(|effect| _ = pipeline.add_command(place.write(effect)));
    match style {
        Style::Command => Ok(vec![client.rpush(list, effect).await?]),
        Style::Script => {
            Ok(vec![Script::new(WRITE).key(list).arg(effect).invoke_async(&mut client).await?])
        }
        Style::Pipeline => pipeline.query_async(&mut client).await,
        Style::AtomicPipeline => pipeline.atomic().query_async(&mut client).await,
    }
}

pub(super) fn call_function(place: Place, effect: Effect) -> redis::Cmd {
    cmd("FCALL").arg("write").arg(1).arg(place.list(effect)).arg(effect).clone()
}

/// What an error says of every write of its call.
fn meaning(error: &RedisError, style: Style) -> Word {
    let invites_retry = !matches!(error.retry_method(), RetryMethod::NoRetry);
    match (error.code(), style) {
        (Some("UNKNOWN" | "NOTKEPT"), _) if !invites_retry => Word::Unknown,
        // Others of the pipeline may have run, and redis-rs does not pass their replies on.
        (_, Style::Pipeline) if !invites_retry => Word::Dropped,
        _ => Word::NotRun,
    }
}

impl Caller {
    pub(crate) async fn session_batch(&mut self) {
        let (database, began) = (self.session.database, self.progress().now());
        let (only_place, spreads) = (self.place(database), self.random.bool());
        let (mut batch, mut sent) = (Batch::new(), Vec::new());
        let most = [1, 4, 16, 64, 64, 600][self.random.usize(..6)];
        for _ in 0..self.random.usize(1..=most) {
            let place = if spreads { self.place(database) } else { only_place };
            let effects = self.push_unit(&mut batch, place);
            sent.extend(effects.map(|effect| (place.tag, effect)));
        }
        let report = self.may_drop(self.session.client.run(batch)).await;
        let claims = sent.iter().enumerate().map(|(index, &(tag, effect))| match &report {
            Some(report) => (tag, reported(Source::Session, report.get(index).unwrap())),
            None => (tag, Claim::new(effect, Source::Session, Word::Dropped)),
        });
        self.record_session(began, claims.collect());
    }

    /// What a session sends in a MULTI, among plain writes: FCALL, and a large SET.
    pub(crate) async fn session_multi(&mut self) {
        let (place, began) = (self.place(self.session.database), self.progress().now());
        let (mut batch, mut sent) = (Batch::new(), Vec::new());
        for _ in 0..self.random.u8(1..8) {
            let kind = self.random.u8(..8);
            let effects = self.progress().take(if kind == 0 { 2 } else { 1 });
            let effect = effects.start;
            match kind {
                // A second run of the SET would wipe out what is appended.
                0 => {
                    let (key, filler) = (place.large_string(effect), " ".repeat(LARGE_BYTES));
                    batch.push(redis::Cmd::set(&key, format!("{effect}{filler}")));
                    batch.push(redis::Cmd::append(&key, format!(" {}", effect + 1)))
                }
                1..4 if self.shared.addresses.is_redis_7 => {
                    self.with_function.insert(effect);
                    batch.push(call_function(place, effect))
                }
                _ => batch.push(place.write(effect)),
            };
            sent.extend(effects.map(|effect| (effect, kind == 0)));
        }
        let report = self.may_drop(self.session.client.run(batch)).await;
        let claims = sent.iter().enumerate().map(|(index, &(effect, is_in_string))| {
            let Some(report) = &report else {
                return Claim::new(effect, Source::Session, Word::Dropped);
            };
            let mut claim = reported(Source::Session, report.get(index).unwrap());
            if is_in_string && claim.word == Word::Confirmed {
                claim.reply = Some(if claim.reply > Some(LARGE_BYTES as i64) { 2 } else { 1 });
            }
            claim
        });
        self.record_session(began, claims.map(|claim| (place.tag, claim)).collect());
    }

    /// A write, a group, a script, or one of them that fails.
    fn push_unit(&mut self, batch: &mut Batch, place: Place) -> Range<Effect> {
        let size = if self.one_in(10) { self.random.i64(2..8) } else { 1 };
        let effects = self.progress().take(size);
        let (effect, list) = (effects.start, place.list(effects.start));
        if size > 1 {
            let mut group = redis::pipe();
            effects.clone().for_each(|effect| _ = group.add_command(place.write(effect)));
            self.history.groups.push(effects.clone().collect());
            batch.push_group(group);
            return effects;
        }
        match self.random.u8(..100) {
            0..2 => batch.push(redis::Cmd::lset(list, i32::MAX as isize, effect)),
            2..4 => batch.push(cmd("EVAL").arg(WRITE).arg(1).arg(list).arg(effect).clone()),
            4 => batch.push(cmd("EVAL").arg(WRITE_AND_FAIL).arg(1).arg(list).arg(effect).clone()),
            _ => batch.push(place.write(effect)),
        };
        effects
    }

    pub(crate) async fn session_traits(&mut self) {
        let styles = [Style::Command, Style::Script, Style::Pipeline, Style::AtomicPipeline];
        let (style, began) = (styles[self.random.usize(..4)], self.progress().now());
        // Until the client has seen a script's source, EVALSHA goes unguarded and may stay unknown.
        if matches!(style, Style::Script) && !self.session.has_loaded_script {
            let loaded = Script::new(WRITE).load_async(&mut self.session.client).await;
            self.session.has_loaded_script = loaded.is_ok();
            return;
        }
        let count = match style {
            Style::Command | Style::Script => 1,
            Style::Pipeline | Style::AtomicPipeline => self.random.i64(2..40),
        };
        let (place, effects) = (self.place(self.session.database), self.progress().take(count));
        if let Style::AtomicPipeline = style {
            self.history.groups.push(effects.clone().collect());
        }
        let call = query(self.session.client.clone(), style, place, effects.clone());
        let result = self.may_drop(call).await;
        let claim = |(index, effect): (usize, Effect)| {
            let told = |word| Claim::new(effect, Source::Session, word);
            let claim = match &result {
                None => told(Word::Dropped),
                Some(Ok(replies)) => Claim { reply: Some(replies[index]), ..told(Word::Confirmed) },
                Some(Err(error)) => Claim {
                    note: Some(format!("{style:?}: {error}").into()),
                    ..told(meaning(error, style))
                },
            };
            (place.tag, claim)
        };
        self.record_session(began, effects.enumerate().map(claim).collect());
    }

    /// Adds one to a counter with redis-rs's own WATCH and EXEC, in one attempt.
    pub(crate) async fn session_watch(&mut self) {
        let database = self.session.database;
        let tag = self.counter_in(database);
        let (mut client, key) = (self.session.client.clone(), layout::counter(tag));
        let Ok(()) = cmd("WATCH").arg(&key).exec_async(&mut client).await else { return };
        let Ok(read) = client.get::<_, Option<i64>>(&key).await else { return };
        let (read, effect) = (read.unwrap_or(0), self.progress().take(1).start);
        let mut commit = redis::pipe();
        commit.atomic().add_command(Place { tag, database }.write(effect));
        commit.set(&key, read + 1).ignore();
        let told = |word| Claim::new(effect, Source::Session, word);
        let claim = match self.may_drop(commit.query_async(&mut client)).await {
            None => told(Word::Dropped),
            Some(Ok(None)) => told(Word::NotRun),
            Some(Ok(Some((reply,)))) => Claim { reply: Some(reply), ..told(Word::Confirmed) },
            Some(Err(error)) => {
                let word = meaning(&error, Style::AtomicPipeline);
                Claim { note: Some(format!("after WATCH: {error}").into()), ..told(word) }
            }
        };
        // Each connection for WATCH has a session of its own, which may have been idle for long.
        if claim.word == Word::Unknown {
            self.note_doubt(&claim, Moment::default());
        }
        self.history.updates.push(Update { effect, counter: tag, read });
        self.history.claims.push(claim);
    }

    /// Takes a call's claims, each with its tag.
    fn record_session(&mut self, began: Moment, claims: Vec<(usize, Claim)>) {
        let unknown = claims.iter().filter(|(_, claim)| claim.word == Word::Unknown);
        unknown.for_each(|(tag, claim)| self.note_doubt(claim, self.session.last_confirmed[*tag]));
        for (tag, claim) in claims {
            if claim.word == Word::Confirmed {
                self.session.last_confirmed[tag] = began;
            }
            // What stays in doubt may still arrive.
            self.session.order.extend((claim.word != Word::Unknown).then_some(claim.effect));
            self.history.claims.push(claim);
        }
    }

    /// The loss of the session's key excuses it. That key existed after `key_seen`.
    pub(super) fn note_doubt(&mut self, claim: &Claim, key_seen: Moment) {
        // An FCALL whose MULTI a full server refuses goes unguarded, since some functions may run there.
        let has_lacked_memory = self.progress().has_lacked_memory.load(SeqCst);
        if has_lacked_memory && self.with_function.contains(&claim.effect) {
            return;
        }
        let blames_key = claim.note().contains("session's key");
        if !(blames_key && self.progress().has_failed_over_since(key_seen)) {
            let text = format!("effect {}: {}", claim.effect, claim.note());
            self.history.incidents.push(Incident::DoubtInSession(text));
        }
    }
}
