//! Plain and once-operations, with groups, failing commands, duplicates, follow-ups and voids.

use std::collections::HashSet;
use std::ops::Range;

use verdis::redis::{Cmd, cmd, pipe};
use verdis::{Batch, Durability, Operation, ReceiptId, ReceiptState, Report, Verdict};

use crate::caller::{Caller, effect_of, reported};
use crate::history::{Claim, Effect, Source, Word};
use crate::layout::{PLACEHOLDER, Place, TAGS};

pub(super) const WRITE_AND_FAIL: &str =
    "redis.call('RPUSH', KEYS[1], ARGV[1]) return redis.error_reply('LOADING made up')";

/// A command or a group.
#[derive(Clone)]
struct Unit {
    place: Place,
    effects: Range<Effect>,
    commands: Vec<Cmd>,
    is_once: bool,
}

/// What holds for a whole batch, and for its duplicates.
#[derive(Clone, Copy)]
struct Options {
    database: i64,
    /// The slot of all its commands, if they keep to one.
    tag: Option<usize>,
    durability: Option<Durability>,
    is_audited: bool,
}

impl Unit {
    fn id(&self) -> String {
        format!("operation-{}", self.effects.start)
    }

    fn source(&self) -> Source {
        if self.is_once { Source::Once } else { Source::Plain }
    }
}

fn batch_of(units: &[Unit], options: Options) -> Batch {
    let mut batch = Batch::new();
    batch.database(options.database);
    if let Some(durability) = options.durability {
        batch.durability(durability);
    }
    if options.is_audited {
        batch.actor("campaign");
    }
    for unit in units {
        let queued = if let [command] = &unit.commands[..] {
            batch.push(command)
        } else {
            let mut group = Batch::new();
            unit.commands.iter().for_each(|command| _ = group.push(command));
            batch.push_group(group)
        };
        if unit.is_once {
            queued.once(unit.id());
        }
    }
    batch
}

fn claims_of(units: &[Unit], report: Option<&Report>) -> Vec<Claim> {
    let effects =
        units.iter().flat_map(|unit| unit.effects.clone().map(|effect| (effect, unit.source())));
    let Some(report) = report else {
        return effects.map(|(effect, source)| Claim::new(effect, source, Word::Dropped)).collect();
    };
    assert_eq!(report.len(), effects.clone().count());
    effects.zip(report).map(|((_, source), op)| reported(source, op)).collect()
}

/// Puts a follow-up's answers in the place of the first ones, so that they are held to the stricter
/// rule. Returns their effects.
pub(super) fn replace_claims(claims: &mut [Claim], follow_up: &Report) -> Vec<Effect> {
    let replace = |op| {
        let new = reported(Source::Plain, op);
        let old = claims.iter_mut().find(|old| old.effect == new.effect).unwrap();
        let note = format!("{}, after {}", new.note(), old.note());
        let was_unknown = old.was_unknown || old.word == Word::Unknown;
        *old = Claim { source: old.source, was_unknown, note: Some(note.into()), ..new };
        old.effect
    };
    follow_up.iter().map(replace).collect()
}

impl Caller {
    pub(crate) async fn batch(&mut self, once_percent: u8) {
        let options = Options {
            database: self.database(),
            tag: self.random.bool().then(|| self.random.usize(..TAGS)),
            durability: self.durability(),
            is_audited: self.one_in(30),
        };
        let most = [1, 4, 4, 16, 16, 16, 64, 64, 64, 400][self.random.usize(..10)];
        let units: Vec<_> =
            (0..self.random.usize(1..=most)).map(|_| self.unit(once_percent, options)).collect();
        let once: Vec<_> = units.iter().filter(|unit| unit.is_once).cloned().collect();

        let began = self.progress().now();
        let racing = if self.one_in(10) { &once[..] } else { &[] };
        let (report, duplicate) = tokio::join!(
            self.may_drop(self.client.run(batch_of(&units, options))),
            self.may_drop(self.other.run(batch_of(racing, options)))
        );
        let mut claims = claims_of(&units, report.as_ref());
        let mut duplicates = claims_of(racing, duplicate.as_ref());
        let (mut resent, mut voids) = (HashSet::new(), Vec::new());
        // If a lost reply hides that one operation was refused and the next ran, the resend swaps them.
        if self.progress().has_refused_since(began) {
            let is_resent = |op: &Operation<'_>| op.attempts() > 1 && op.op_id().is_some();
            resent.extend(report.iter().flatten().filter(is_resent).filter_map(effect_of));
        }
        match &report {
            Some(report) => resent.extend(self.follow_up(report, &mut claims).await),
            None => voids = self.void_by_id(&once).await,
        }
        let is_troubled = claims.iter().any(|claim| claim.word > Word::FailedWithEffects);
        if self.one_in(if is_troubled { 2 } else { 20 }) {
            let again = self.may_drop(self.other.run(batch_of(&once, options))).await;
            duplicates.extend(claims_of(&once, again.as_ref()));
        }

        resent.extend(duplicates.iter().map(|claim| claim.effect));
        let in_order = claims.iter().map(|claim| claim.effect).filter(|e| !resent.contains(e));
        self.history.orders.push(in_order.collect());
        // A void blocks other calls only for as long as the server keeps it.
        let has_lost_keys = self.progress().has_failed_over_since(began);
        if has_lost_keys && (report.is_none() || !duplicates.is_empty()) {
            let voided = claims.iter_mut().chain(&mut duplicates).chain(&mut voids);
            voided.filter(|c| c.word == Word::Voided).for_each(|claim| claim.word = Word::NotRun);
        }
        self.history.claims.extend(claims.into_iter().chain(duplicates).chain(voids));
    }

    fn unit(&mut self, once_percent: u8, options: Options) -> Unit {
        let is_once = self.random.u8(..100) < once_percent;
        let tag = options.tag.unwrap_or_else(|| self.random.usize(..TAGS));
        let place = Place { tag, database: options.database };
        let size = if self.one_in(8) { self.random.i64(2..8) } else { 1 };
        let effects = self.progress().take(size);
        let mut sound = Vec::new();
        let command = |effect| match self.random.u8(..200) {
            // The first fails when it runs; the second while it is queued, which aborts its group.
            0..4 => Cmd::lset(place.list(effect), i32::MAX as isize, effect),
            4 => cmd("LSET").arg(place.list(effect)).arg(effect).clone(),
            5..7 if !is_once && !options.is_audited => {
                cmd("EVAL").arg(WRITE_AND_FAIL).arg(1).arg(place.list(effect)).arg(effect).clone()
            }
            _ => {
                sound.push(effect);
                place.write(effect)
            }
        };
        let commands = effects.clone().map(command).collect();
        self.history.groups.extend((sound.len() > 1).then_some(sound));
        Unit { place, effects, commands, is_once }
    }

    /// Follows up on what is safe to send again, or voids a few unknown once-operations. Returns the
    /// effects that were sent again.
    async fn follow_up(&mut self, report: &Report, claims: &mut [Claim]) -> Vec<Effect> {
        let is_open = |op: Operation<'_>| op.verdict() == Verdict::Unknown && op.op_id().is_some();
        let follow_up = match self.random.u8(..4) {
            0 => report.follow_up_including_unknown(is_open),
            1 => report.follow_up(|op| op.verdict() == Verdict::NotRun).unwrap_or_default(),
            _ => {
                let mut open: Vec<_> = report.iter().filter(|op| is_open(*op)).collect();
                open.dedup_by_key(|op| op.op_id());
                for op in open.into_iter().take(self.random.usize(..8)) {
                    replace_claims(claims, &self.client.void(op).await.unwrap());
                }
                return Vec::new();
            }
        };
        replace_claims(claims, &self.client.run(follow_up).await)
    }

    /// A dropped future leaves no report, so only the ids can settle it.
    async fn void_by_id(&mut self, units: &[Unit]) -> Vec<Claim> {
        let mut claims = Vec::new();
        for unit in units.iter().take(4) {
            let id = ReceiptId::new(unit.id()).for_key(unit.place.list(0));
            let Ok(receipt) = self.other.void_id(id).await else { break };
            let told = |effect, word| Claim::new(effect, Source::Once, word);
            if receipt.state() == ReceiptState::Voided {
                claims.extend(unit.effects.clone().map(|effect| told(effect, Word::Voided)));
                continue;
            }
            for (effect, reply) in unit.effects.clone().zip(receipt.replies()) {
                let reply = reply.and_then(verdis::Reply::as_int);
                let word = if reply.is_some() { Word::Duplicate } else { Word::Failed };
                claims.push(Claim { reply, ..told(effect, word) });
            }
        }
        claims
    }

    /// Deletes a key and writes it anew, in one group, under a receipt or an actor. In a migrating
    /// slot, a script that does this finds that the key no longer belongs to its node.
    pub(crate) async fn replace(&mut self) {
        if let Some((place, key)) = self.prepared.take() {
            let effects = Vec::from_iter(self.progress().take(2));
            let (mut group, mut batch) = (pipe(), Batch::new());
            group.add_command(place.write(effects[0])).del(&key).rpush(&key, effects[1]);
            let queued = batch.database(place.database).push_group(&group);
            let source = if self.one_in(3) {
                queued.once(format!("replace-{key}"));
                Source::Once
            } else {
                batch.actor("campaign");
                Source::Plain
            };
            let report = self.client.run(batch).await;
            self.history.claims.extend(report.iter().step_by(2).map(|op| reported(source, op)));
            self.history.groups.push(effects);
        }
        let database = self.database();
        let place = self.place(database);
        let key = place.key(format_args!("own-{}", self.random.u64(..)));
        let mut batch = Batch::new();
        // The actor makes the key's audit trail too. Without it, a migrating slot refuses the group.
        batch.database(database).actor("campaign").push(Cmd::rpush(&key, PLACEHOLDER));
        // If this came late, it would follow the replacement.
        if self.client.run(batch).await.to_result().is_ok() {
            self.prepared = Some((place, key));
        }
    }
}
