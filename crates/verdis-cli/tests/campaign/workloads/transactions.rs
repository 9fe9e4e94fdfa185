//! Read-modify-write of contended counters. Every attempt has an effect of its own.

use std::sync::{Arc, Mutex};

use verdis::redis::{AsyncCommands, Cmd};
use verdis::{AttemptResult, Cause, Outcome, Reply, Transaction, Verdict};

use crate::caller::{Caller, Shared, reported};
use crate::history::{Claim, Effect, FoundCommit, Incident, Source, Update, Word};
use crate::layout::{self, COUNTERS, Place};
use crate::progress::Moment;

/// The attempts that came as far as queueing, each with its index in the outcome's history.
type Attempts = Arc<Mutex<Vec<(usize, Update)>>>;

/// With `stumbles`, it also queues a write that fails there and then, and would succeed later. That
/// write's effect is the one after the attempt's own.
async fn add_one(
    transaction: Transaction,
    place: Place,
    stumbles: bool,
    shared: Arc<Shared>,
    attempts: Attempts,
) -> Outcome<Effect> {
    let body = async move |tx: &mut verdis::Tx| {
        let key = layout::counter(place.tag);
        let read = tx.get::<_, Option<i64>>(key.clone()).await?.unwrap_or(0);
        let effect = shared.progress.take(1 + i64::from(stumbles)).start;
        let update = Update { effect, counter: place.tag, read };
        attempts.lock().unwrap().push((tx.attempt() as usize - 1, update));
        tx.queue(place.write(effect));
        tx.queue(Cmd::set(&key, read + 1));
        if stumbles {
            let own = place.key(format_args!("own-{effect}"));
            tx.queue(Cmd::set(&own, "no list"));
            tx.queue(Cmd::rpush(&own, effect + 1));
            tx.queue(Cmd::del(&own));
        }
        Ok(effect)
    };
    transaction.run(body).await
}

fn claim(outcome: Option<&Outcome<Effect>>, index: usize, effect: Effect) -> Claim {
    let word = match outcome {
        None => Word::Dropped,
        Some(Outcome::Committed { value, report, .. }) if *value == effect => {
            return reported(Source::Transaction, report.get(0).unwrap());
        }
        Some(Outcome::Unknown { attempts, .. })
            if matches!(attempts[index].result(), AttemptResult::Unknown(_)) =>
        {
            Word::Unknown
        }
        Some(_) => Word::NotRun,
    };
    let note = outcome.map(|outcome| format!("attempt {index} of {}", outcome.as_str()).into());
    Claim { note, ..Claim::new(effect, Source::Transaction, word) }
}

impl Caller {
    pub(crate) async fn transaction(&mut self, is_in_session: bool) {
        let tag = self.random.usize(..COUNTERS);
        let place = Place { tag, database: layout::counter_database(self.topology(), tag) };
        let has_id = !is_in_session && self.random.bool();
        let id = has_id.then(|| format!("transaction-{}", self.random.u128(..)));
        let (durability, stumbles) = (self.durability(), self.one_in(10));
        let own = if is_in_session { &self.session.client } else { &self.client };
        let mut clients = vec![own.clone()];
        if has_id && self.one_in(4) {
            clients.push(self.other.clone());
        }
        let calls = clients.iter().map(|client| {
            let transaction = client.transaction([layout::counter(tag)]);
            let transaction = transaction.database(place.database).explain(tag == 0);
            let transaction = id.iter().fold(transaction, Transaction::once);
            let transaction = durability.into_iter().fold(transaction, Transaction::durability);
            let (shared, attempts) = (self.shared.clone(), Attempts::default());
            let call =
                self.may_drop(add_one(transaction, place, stumbles, shared, attempts.clone()));
            async move { (call.await, attempts) }
        });
        let calls = futures_util::future::join_all(calls.collect::<Vec<_>>()).await;

        let (mut claims, mut rivals) = (Vec::new(), Vec::new());
        for (outcome, attempts) in &calls {
            for &(index, update) in attempts.lock().unwrap().iter() {
                claims.push(claim(outcome.as_ref(), index, update.effect));
                self.history.updates.push(update);
                rivals.push(update.effect);
            }
        }
        if let (Some(Outcome::Unknown { error, .. }), _) = &calls[0] {
            // Its connection has a session of its own, which may have been idle for long.
            let is_excused = error.cause() == Cause::SessionLost
                && self.progress().has_failed_over_since(Moment::default());
            let incident = Incident::DoubtInSession(format!("a transaction: {error}"));
            self.history.incidents.extend((is_in_session && !is_excused).then_some(incident));
        }
        for outcome in calls.iter().filter_map(|(outcome, _)| outcome.as_ref()) {
            // In a session, the caller cannot tell whether Verdis gave it an id.
            if !is_in_session {
                self.follow_up_transaction(outcome, has_id, &mut claims).await;
            }
        }
        for (outcome, _) in &calls {
            if let Some(Outcome::AlreadyCommitted { receipt, is_durable, .. }) = outcome {
                self.history.found_commits.push(FoundCommit {
                    rivals: rivals.clone(),
                    reply: receipt.replies().next().flatten().and_then(Reply::as_int),
                    must_survive: *is_durable == Some(true),
                    is_told_fragile: *is_durable == Some(false),
                });
            }
        }
        self.history.claims.extend(claims);
        self.history.rivals.push(rivals);
    }

    /// Settles an unknown commit that has an id, or sends a commit's failed write again.
    async fn follow_up_transaction(
        &mut self,
        outcome: &Outcome<Effect>,
        has_id: bool,
        claims: &mut Vec<Claim>,
    ) {
        let follow_up = match outcome {
            Outcome::Unknown { report, .. } if has_id && !report.is_empty() => {
                report.follow_up_including_unknown(|_| true)
            }
            Outcome::Committed { report, .. } if !has_id && report.count(Verdict::Failed) == 1 => {
                report.follow_up(|op| op.verdict() == Verdict::Failed).unwrap_or_default()
            }
            _ => return,
        };
        let report = self.client.run(follow_up).await;
        if let Some(op) = report.get(0) {
            let new = reported(Source::Transaction, op);
            claims.retain(|old| old.effect != new.effect);
            let note = format!("a follow-up of {}: {}", outcome.as_str(), new.note());
            claims.push(Claim { note: Some(note.into()), ..new });
        }
    }
}
