//! Sends entries without deliveries left to the dead letter, or leaves them pending.
//!
//! They are taken many at a time, since a tally is read and written whole.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Notice;
use super::builder::DeadLetter;
use super::consumer::{Consumer, StepError};
use super::pending::Held;
use crate::connection::Request;
use crate::streams::entry::{Entry, SinkError};
use crate::streams::sink::tally::{Place, Span};
use crate::streams::sink::{Sink, entry_failed};
use crate::verdict::{Cause, Error};

/// After a crash, the dead letter can get so many entries again.
const MAX_AT_A_TIME: u64 = 1024;

impl Consumer {
    /// Gives up the first exhausted entries of one stream.
    pub(super) async fn give_up(&mut self, sink: &mut impl Sink) -> Result<(), StepError> {
        let Some(stream) = self.pending.exhausted.front().map(|held| held.stream) else {
            return Ok(());
        };
        let exhausted =
            self.pending.exhausted.iter().take(self.allowance().min(MAX_AT_A_TIME) as usize);
        let len = exhausted.take_while(|held| held.stream == stream).count();
        self.pending.exhausted.make_contiguous()[..len].sort_unstable_by_key(Held::id);
        let mut places = vec![None; len];
        if let Some(tallies) = sink.tallies() {
            for (place, held) in places.iter_mut().zip(&self.pending.exhausted) {
                *place = tallies.place_of(&held.entry).await?;
            }
        }
        if self.drop_finished_or_lost(stream, &places, sink).await? {
            return Ok(());
        }
        let (mut reported, mut result) = (0, Ok(()));
        while reported < len && result.is_ok() && !self.run.options.is_stopping() {
            result = self.report_exhausted(reported).await;
            reported += usize::from(result.is_ok());
        }
        // From here on, a consumer that had stalled with such an entry can no longer apply it.
        let mut spans = BTreeMap::<Place, Vec<Span>>::new();
        for (held, &place) in self.pending.exhausted.iter().zip(&places[..reported]) {
            if held.is_in_dead_letter {
                spans.entry(place).or_default().push(held.span());
            }
        }
        if let Some(tallies) = sink.tallies() {
            for (place, spans) in spans {
                tallies.fill(&self.streams[stream].tally_name, place, &spans.into()).await?;
            }
        }
        for held in Vec::from_iter(self.pending.exhausted.drain(..reported)) {
            if held.is_in_dead_letter {
                self.streams[stream].finished.push(held.id());
            } else {
                self.hold_back_key_of(&held);
            }
        }
        result
    }

    /// Takes out of the first exhausted entries those that another consumer has claimed or applied. Returns
    /// whether there were any. `places` has an element for each entry.
    async fn drop_finished_or_lost(
        &mut self,
        stream: usize,
        places: &[Place],
        sink: &mut impl Sink,
    ) -> Result<bool, StepError> {
        let open =
            self.pending.exhausted.iter().zip(places).filter(|(held, _)| !held.is_in_dead_letter);
        let (ids, counts): (Vec<_>, Vec<_>) = open.clone().map(|(held, _)| held.count()).unzip();
        let whole = open.filter(|(held, _)| !held.has_applied_in_part());
        let whole: Vec<_> = whole.map(|(held, &place)| (held.id(), place)).collect();
        let lost = self.streams[stream].group.keep(&ids, &counts, Duration::ZERO).await?;
        if !lost.is_empty() {
            self.pending
                .exhausted
                .retain(|held| held.stream != stream || lost.binary_search(&held.id()).is_err());
            self.check_again(stream);
            return Ok(true);
        }
        let Some(tallies) = sink.tallies() else { return Ok(false) };
        for place in BTreeSet::from_iter(whole.iter().map(|entry| entry.1)) {
            let name = &self.streams[stream].tally_name;
            let tally = tallies.read(name, place).await?;
            let done =
                whole.iter().filter(|entry| entry.1 == place && tally.done.contains(entry.0));
            let done: Vec<_> = done.map(|entry| entry.0).collect();
            if !done.is_empty() {
                self.skip_done(stream, &tally, &done, false).await?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Hands the exhausted entry at `index` to the dead letter, or says that it stays pending.
    async fn report_exhausted(&mut self, index: usize) -> Result<(), StepError> {
        let held = &self.pending.exhausted[index];
        if held.is_in_dead_letter {
            return Ok(());
        }
        let (entry, used) = (held.entry.clone().in_delivery(held.deliveries()), held.deliveries());
        let error =
            held.failure.as_ref().map(|failure| failure.error.clone()).unwrap_or_else(|| {
                SinkError::new(format_args!(
                    "it was never acknowledged, and its consumer died or stalled during delivery {used}, its last"
                ))
            });
        if self.settings.dead_letter.is_none() && !held.has_applied_in_part() {
            self.summary.failure = Some(entry_failed(&entry, &error));
            if self.streams[held.stream].left.insert(entry.id()) {
                self.summary.totals.failed += 1;
                (self.settings.on_notice)(Notice::LeftPending { entry: &entry, error: &error });
            }
            return Ok(());
        }
        self.send_to_dead_letter(&entry, &error, used).await?;
        self.summary.totals.failed += 1;
        self.pending.exhausted[index].is_in_dead_letter = true;
        Ok(())
    }

    async fn send_to_dead_letter(
        &mut self,
        entry: &Entry,
        error: &SinkError,
        used: u64,
    ) -> Result<(), StepError> {
        let failed = |why: &dyn std::fmt::Display| {
            let problem = "failed, and so did the dead letter, so it stays pending";
            StepError::Final(Error::new(
                Cause::Sink,
                format!("entry {} {problem}: {why}", entry.id()),
            ))
        };
        match &mut self.settings.dead_letter {
            Some(DeadLetter::Closure(keep)) => keep(entry, error).map_err(|why| failed(&why))?,
            Some(DeadLetter::Stream(key)) => {
                let key = key.clone();
                let notes = entry.dead_letter_fields(error, &self.settings.group, used);
                let mut words = vec![b"XADD", key.as_slice(), b"*"];
                words.extend(entry.strings());
                words.extend(notes.iter().flat_map(|(name, value)| [name.as_bytes(), value]));
                let topology = &self.run.options.context.topology;
                let (slot, retry) = (topology.routes().await?.slot(&key), topology.retry().brief());
                let delivery = topology
                    .ask(slot, topology.default_database(), &Request::of(words), retry)
                    .await?;
                Error::check("XADD", delivery.replies().next()).map_err(|why| failed(&why))?;
            }
            None => {
                self.partly_applied += 1;
                (self.settings.on_notice)(Notice::AppliedInPart { entry, error });
                return Ok(());
            }
        }
        (self.settings.on_notice)(Notice::DeadLetter { entry, error });
        Ok(())
    }
}
