//! Batches in a sequence. What a fault leaves open is followed up, or resumed by another client.

use std::collections::HashMap;

use verdis::{Batch, Report, Verdict};

use super::batches::replace_claims;
use crate::caller::{Caller, reported};
use crate::history::{Claim, Effect, Source, Word};

fn claims_of(report: &Report) -> impl Iterator<Item = Claim> {
    report.iter().map(|op| reported(Source::Sequence, op))
}

impl Caller {
    pub(crate) async fn sequence(&mut self) {
        let Ok(mut sequence) = self.client.sequence().await else { return };
        let database = self.database();
        let mut by_tag: HashMap<usize, Vec<Effect>> = HashMap::new();
        let (mut stream, mut batches, mut reports) = (self.client.stream(), Vec::new(), Vec::new());
        for _ in 0..self.random.usize(1..8) {
            let (mut batch, mut writes) = (Batch::new(), Vec::new());
            batch.database(database);
            let places = [self.place(database), self.place(database)];
            let count = self.random.i64(1..80);
            for effect in self.progress().take(count) {
                let place = places[self.random.usize(..2)];
                batch.push(place.write(effect)).once(format!("in-sequence-{effect}"));
                writes.push((place.tag, effect));
            }
            let unlinked = batch.clone();
            if sequence.append(&mut batch).await.is_err() {
                break;
            }
            writes.iter().for_each(|&(tag, effect)| by_tag.entry(tag).or_default().push(effect));
            batches.push(unlinked);
            reports.extend(stream.send(batch).await);
        }
        while let Some(report) = stream.next().await {
            reports.push(report);
        }
        assert_eq!(reports.len(), batches.len());

        let mut claims: Vec<_> = reports.iter().flat_map(claims_of).collect();
        if self.random.bool() {
            for report in &reports {
                let open =
                    report.follow_up_including_unknown(|op| op.verdict() == Verdict::Unknown);
                replace_claims(&mut claims, &self.client.run(open).await);
            }
        } else if claims.iter().any(|claim| claim.word != Word::Confirmed) {
            let again = self.resume(&sequence.ticket(), batches, &reports).await;
            // The server answers with the first replies, unless a failover has lost the batch.
            let confirmed: Vec<_> =
                claims.iter().filter(|c| c.word == Word::Confirmed).map(|c| c.effect).collect();
            claims.extend(again.into_iter().map(|claim| match claim.word {
                Word::Confirmed if confirmed.binary_search(&claim.effect).is_ok() => {
                    Claim { word: Word::Duplicate, ..claim }
                }
                _ => claim,
            }));
        }
        self.history.claims.extend(claims);
        self.history.orders.extend(by_tag.values().cloned());
        self.history.chains.extend(by_tag.into_values());
    }

    /// Goes through the same batches again, as after a crash.
    async fn resume(&self, ticket: &str, batches: Vec<Batch>, reports: &[Report]) -> Vec<Claim> {
        let (mut sequence, mut claims) = (self.other.resume_sequence(ticket).unwrap(), Vec::new());
        for (mut batch, report) in batches.into_iter().zip(reports) {
            if report.to_result().is_ok() {
                match sequence.skip(&batch).await {
                    Ok(missing) if missing.is_empty() && !sequence.has_lapsed() => continue,
                    _ => break,
                }
            }
            if sequence.append_again(&mut batch).await.is_err() {
                break;
            }
            claims.extend(claims_of(&self.other.run(batch).await));
        }
        claims
    }
}
