//! Plain and once-operations, with groups, failing commands, duplicates, follow-ups and voids.

use std::ops::Range;

use redis::{Cmd, cmd};
use verdis::{Batch, ReceiptState, Report, Verdict};

use crate::caller::{Caller, reported, told};
use crate::history::{Claim, Effect, Source, Word};
use crate::layout::{hash, write};

const WRITE_AND_FAIL: &str =
    "redis.call('HINCRBY', KEYS[1], ARGV[1], ARGV[1]) return redis.error_reply('LOADING made up')";

/// A command or a group.
#[derive(Clone)]
struct Unit {
    effects: Range<Effect>,
    commands: Vec<Cmd>,
    is_once: bool,
}

impl Unit {
    fn id(&self) -> String {
        format!("operation-{}", self.effects.start)
    }

    fn source(&self) -> Source {
        if self.is_once { Source::Once } else { Source::Plain }
    }
}

fn batch_of(units: &[Unit]) -> Batch {
    let mut batch = Batch::new();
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
        return effects.map(|(effect, source)| told(effect, source, Word::Dropped)).collect();
    };
    assert_eq!(report.len(), effects.clone().count());
    effects.zip(report).map(|((effect, source), op)| reported(effect, source, op)).collect()
}

impl Caller {
    pub(crate) async fn batch(&mut self, once_percent: u8) {
        let most = [1, 4, 4, 16, 16, 16, 64, 64, 64, 400][self.random.usize(..10)];
        let units: Vec<_> =
            (0..self.random.usize(1..=most)).map(|_| self.unit(once_percent)).collect();
        let once: Vec<_> = units.iter().filter(|unit| unit.is_once).cloned().collect();

        let racing = if self.one_in(10) { &once[..] } else { &[] };
        let (report, duplicate) = tokio::join!(
            self.may_drop(self.client.run(batch_of(&units))),
            self.may_drop(self.other.run(batch_of(racing)))
        );
        self.history.claims.extend(claims_of(racing, duplicate.as_ref()));
        let mut claims = claims_of(&units, report.as_ref());
        match report {
            Some(report) => self.settle(&report, &mut claims).await,
            None => self.void_by_id(&once).await,
        }
        let is_troubled = claims.iter().any(|claim| claim.word > Word::FailedWithEffects);
        self.history.claims.extend(claims);

        if self.one_in(if is_troubled { 2 } else { 20 }) {
            let again = self.may_drop(self.other.run(batch_of(&once))).await;
            self.history.claims.extend(claims_of(&once, again.as_ref()));
        }
    }

    fn unit(&mut self, once_percent: u8) -> Unit {
        let is_once = self.random.u8(..100) < once_percent;
        let size = if self.one_in(8) { self.random.i64(2..8) } else { 1 };
        let effects = self.progress.take(size);
        let mut sound = Vec::new();
        let command = |effect| match self.random.u8(..200) {
            // The first fails when it runs; the second while it is queued, which aborts its group.
            0..4 => Cmd::hincr(hash(effect), effect, "no number"),
            4 => cmd("HINCRBY").arg(hash(effect)).arg(effect).clone(),
            5..7 if !is_once => {
                cmd("EVAL").arg(WRITE_AND_FAIL).arg(1).arg(hash(effect)).arg(effect).clone()
            }
            _ => {
                sound.push(effect);
                write(effect)
            }
        };
        let commands = effects.clone().map(command).collect();
        self.history.groups.extend((sound.len() > 1).then_some(sound));
        Unit { effects, commands, is_once }
    }

    /// Follows up on unknown once-operations, or voids a few. The answer replaces the claim, so that
    /// it is held to the stricter rule.
    async fn settle(&mut self, report: &Report, claims: &mut [Claim]) {
        let is_open =
            |op: verdis::Operation<'_>| op.verdict() == Verdict::Unknown && op.op_id().is_some();
        let mut replace = |settled: Report| {
            for op in &settled {
                let field = str::from_utf8(op.arguments().nth(2).unwrap()).unwrap();
                let effect = field.parse().unwrap();
                let index = claims.binary_search_by_key(&effect, |claim| claim.effect).unwrap();
                claims[index] = reported(effect, Source::Once, op);
            }
        };
        if self.one_in(3) {
            replace(self.client.run(report.follow_up_including_unknown(is_open)).await);
        } else {
            let mut open: Vec<_> = report.iter().filter(|op| is_open(*op)).collect();
            open.dedup_by_key(|op| op.op_id());
            for op in open.into_iter().take(self.random.usize(..8)) {
                replace(self.client.void(op).await.unwrap());
            }
        }
    }

    /// A dropped future leaves no report, so only the ids can settle it.
    async fn void_by_id(&mut self, units: &[Unit]) {
        for unit in units.iter().take(4) {
            let Ok(receipt) = self.other.void_id(unit.id()).await else { return };
            let claims = &mut self.history.claims;
            if receipt.state() == ReceiptState::Voided {
                claims.extend(unit.effects.clone().map(|e| told(e, Source::Once, Word::Voided)));
                continue;
            }
            for (effect, reply) in unit.effects.clone().zip(receipt.replies()) {
                let reply = reply.and_then(verdis::Reply::as_int);
                let word = if reply.is_some() { Word::Duplicate } else { Word::Failed };
                claims.push(Claim { effect, source: Source::Once, word, reply });
            }
        }
    }
}
