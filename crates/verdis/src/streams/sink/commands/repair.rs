//! Gives a Cluster's slots the entries that they have lost, although the checkpoint has passed those.
//!
//! A slot's marks are lost together with its effects, so they show exactly which entries it lacks. That
//! does not hold for marks that have expired or were evicted, and then nothing is repaired.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Commands;
use super::answers::{Obstacle, slots_behind};
use super::sender::run;
use super::slots::{
    CALLS_AT_ONCE, FORGOTTEN, MARKS, Routed, START, Slots, marks_key, one_per_node,
};
use super::spread::slot_of_entry;
use super::stored::{StoredJob, texts};
use crate::receipt::{EvictionPolicy, Lasts};
use crate::streams::entry::SinkError;
use crate::streams::sink::{Checkpoint, JobState, Page};
use crate::topology::SLOTS;
use crate::verdict::Error;

impl Commands {
    /// Takes a page of entries that come again. The checkpoint stays where it is.
    pub(super) async fn repair(
        &mut self,
        slots: &mut Slots,
        page: &mut Page<'_>,
    ) -> Result<(), SinkError> {
        if !slots.may_repair {
            let emptied = slots.behind.iter().filter(|(_, count)| **count == 0).map(|one| *one.0);
            if slots.start == FORGOTTEN || !self.keeps_marks(emptied.collect()).await? {
                return Err(slots_behind(slots.losses().await?, Obstacle::NoProof).into());
            }
            slots.may_repair = true;
        }
        let Some(repair) = &mut page.job()?.repair else { return Ok(()) };
        let Some(may_lack) = repair.may_lack else { return self.restore(slots, page).await };
        let losses = slots.losses().await?;
        let lacking = losses.iter().fold(0_u64, |sum, loss| sum.saturating_add(loss.entries));
        if lacking > may_lack {
            return Err(slots_behind(losses, Obstacle::EntriesGone).into());
        }
        repair.is_short = lacking > 0;
        slots.accept_counts();
        Ok(())
    }

    async fn restore(&mut self, slots: &mut Slots, page: &mut Page<'_>) -> Result<(), SinkError> {
        let commands = self.collect(page);
        let batch = &commands.batch;
        let map = self.context.topology.key_map(batch.len(), |index| batch.command(index)).await?;
        let mut firsts = Vec::new();
        if commands.has_key_fields && !commands.entries.is_empty() {
            let keys = Vec::from_iter(commands.entries.iter().map(|own| own.key.as_str()));
            firsts = self.stored(&self.job).await?.first_entries(&keys).await?;
        }
        let mut routed = Vec::new();
        for (place, ((index, entry), own)) in page.entries().zip(&commands.entries).enumerate() {
            let is_first = firsts.get(place).is_none_or(|first| *first == own.bookmark);
            match slot_of_entry(batch, own.commands.clone(), &map) {
                Ok(slot) if is_first && slots.behind.contains_key(&slot) => {
                    let commands = own.commands.clone();
                    routed.push(Routed { index, entry, commands, slot, is_repeat: false });
                }
                _ => page.duplicate(index),
            }
        }
        let before: u64 = slots.behind.values().sum();
        for (slot, answer) in slots.call_all(routed.iter().collect(), (batch, &map)).await? {
            let own = routed.iter().filter(|routed| routed.slot == slot);
            // A call ends at a failure. The entries after that come again in the next page.
            for (letter, routed) in answer.letters.into_iter().zip(own) {
                self.report(page, routed.index, letter, &answer.code);
            }
        }
        let restored = slots.behind.values().sum::<u64>().saturating_sub(before);
        page.job()?.repair.iter_mut().for_each(|repair| repair.restored += restored);
        Ok(())
    }

    /// Whether marks that are missing from these slots can only have been lost with their effects.
    async fn keeps_marks(&mut self, among: Vec<u16>) -> Result<bool, Error> {
        let may_have_expired =
            !self.is_resumable && self.began.elapsed() >= self.context.receipts.ttl / 2;
        let outlast_eviction = self.is_resumable || self.lasts == Some(Lasts::Must);
        let mut are_kept = !may_have_expired;
        for slot in one_per_node(&self.context, among).await? {
            are_kept &= match EvictionPolicy::ask(&self.context.topology, slot).await? {
                EvictionPolicy::Nothing => true,
                EvictionPolicy::Volatile => outlast_eviction,
                EvictionPolicy::AnyKey | EvictionPolicy::Unknown => false,
            };
        }
        Ok(are_kept)
    }

    /// For a job that the target has no checkpoint of. If slots still have its marks, it starts at the top
    /// again, and they pass over what they have.
    pub(super) async fn restart(
        &mut self,
        stored: &StoredJob,
        known: &JobState,
    ) -> Result<Option<Checkpoint>, Error> {
        let (context, job) = (&*self.context, &self.job);
        let start_in = |slot| async move {
            let key = marks_key(context, job, slot);
            let found = run(context, "HMGET", (MARKS, &key), &[b"start"]).await?;
            Ok::<_, Error>(texts::<1>(found.replies().next())[0].to_owned())
        };
        let starts = stream::iter(0..SLOTS).map(start_in).buffer_unordered(CALLS_AT_ONCE);
        let starts: Vec<_> = starts.try_collect().await?;
        let Some(start) = starts.iter().find(|start| !start.is_empty()) else { return Ok(None) };
        if !self.keeps_marks(Vec::from_iter(0..SLOTS)).await? {
            return Ok(None);
        }
        // Keys that outlived the checkpoint would make repeats of entries that the slots may lack.
        stored.run("UNLINK", &stored.seen, &[]).await?;
        stored.run("HSET", &stored.hash, &[START, start.as_bytes()]).await?;
        Ok(Some(Checkpoint(Box::new(known.rewound()))))
    }
}
