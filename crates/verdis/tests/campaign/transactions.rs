//! Read-modify-write of contended counters. Every attempt has an effect of its own.

use std::sync::{Arc, Mutex};

use redis::{AsyncCommands, Cmd};
use verdis::{AttemptResult, Client, Outcome, Reply};

use crate::caller::{Caller, Progress, reported, told};
use crate::history::{Claim, Effect, Source, Update, Word};
use crate::layout::{self, COUNTERS};

/// The attempts that came as far as queueing, each with its index in the outcome's history.
type Attempts = Arc<Mutex<Vec<(usize, Update)>>>;

async fn add_one(
    client: Client,
    counter: usize,
    id: Option<String>,
    progress: Arc<Progress>,
    attempts: Attempts,
) -> Outcome<Effect> {
    let key = layout::counter(counter);
    let mut transaction = client.transaction([&key]).explain(counter == 0);
    if let Some(id) = id {
        transaction = transaction.once(id);
    }
    let body = async move |tx: &mut verdis::Tx| {
        let read = tx.get::<_, Option<i64>>(key.clone()).await?.unwrap_or(0);
        let effect = progress.take(1).start;
        attempts
            .lock()
            .unwrap()
            .push((tx.attempt() as usize - 1, Update { effect, counter, read }));
        tx.queue(layout::write(effect));
        tx.queue(Cmd::set(&key, read + 1));
        Ok(effect)
    };
    transaction.run(body).await
}

fn claim(outcome: Option<&Outcome<Effect>>, index: usize, effect: Effect) -> Claim {
    let word = match outcome {
        None => Word::Dropped,
        Some(Outcome::Committed { value, report, .. }) if *value == effect => {
            return reported(effect, Source::Transaction, report.get(0).unwrap());
        }
        Some(Outcome::Unknown { attempts, .. })
            if matches!(attempts[index].result(), AttemptResult::Unknown(_)) =>
        {
            Word::Unknown
        }
        Some(_) => Word::NotRun,
    };
    told(effect, Source::Transaction, word)
}

impl Caller {
    pub(crate) async fn transaction(&mut self) {
        let counter = self.random.usize(..COUNTERS);
        let id = self.random.bool().then(|| format!("transaction-{}", self.random.u128(..)));
        let mut clients = vec![self.client.clone()];
        if id.is_some() && self.one_in(4) {
            clients.push(self.other.clone());
        }
        let calls = clients.into_iter().map(|client| {
            let (progress, attempts) = (self.progress.clone(), Attempts::default());
            let call =
                self.may_drop(add_one(client, counter, id.clone(), progress, attempts.clone()));
            async move { (call.await, attempts) }
        });
        let calls = futures_util::future::join_all(calls.collect::<Vec<_>>()).await;

        let mut rivals = Vec::new();
        for (outcome, attempts) in &calls {
            for &(index, update) in attempts.lock().unwrap().iter() {
                self.history.claims.push(claim(outcome.as_ref(), index, update.effect));
                self.history.updates.push(update);
                rivals.push(update.effect);
            }
        }
        for (outcome, _) in &calls {
            if let Some(Outcome::AlreadyCommitted { receipt, .. }) = outcome {
                let reply = receipt.replies().next().flatten().and_then(Reply::as_int);
                // A reply that names none of the rivals gives an effect that never ran.
                let effect = reply.filter(|effect| rivals.contains(effect)).unwrap_or(-1);
                let (source, word) = (Source::Transaction, Word::Duplicate);
                self.history.claims.push(Claim { effect, source, word, reply });
            }
        }
        self.history.rivals.push(rivals);
    }
}
