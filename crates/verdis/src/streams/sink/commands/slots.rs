//! What a job keeps in each slot of a Cluster that it writes to.
//!
//! A slot's *marks* commit with its effects. They name the last entry that it took from each stream, so
//! an entry that comes again is passed over. The job's hash notes how many entries each slot has
//! confirmed, which shows if a slot loses some.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::time::Instant;

use super::Commands;
use super::answers::{Loss, Obstacle, answer, slots_behind};
use super::page_commands::{keys_of, steps_of};
use super::sender::{Sender, padded, run};
use super::stored::{StoredJob, drop_deadline, texts};
use crate::batch::{Batch, Durability};
use crate::context::Context;
use crate::receipt::{Lasts, Lifetime, Script, Steps};
use crate::resp::Reply;
use crate::streams::entry::{Entry, SinkError, StreamId};
use crate::topology::{KeyMap, SLOTS, stored_key};
use crate::verdict::Error;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("../../../receipt/lifetime.lua"),
        include_str!("renew.lua"),
        include_str!("entry.lua"),
        include_str!("slots.lua"),
    ))
});

pub(super) const CALLS_AT_ONCE: usize = 512;

/// The field of the job's hash that tells this job from an earlier one of its name.
pub(super) const START: &[u8] = b"slots";
/// Its value while the marks are being removed, when a missing one shows no loss.
pub(super) const FORGOTTEN: &str = "forgotten";
pub(super) const MARKS: &str = "the marks";
const COUNT_PREFIX: &str = "slot:";

/// What a job knows of the slots that it writes to.
pub(super) struct Slots {
    context: Arc<Context>,
    job: String,
    pub(super) start: String,
    is_resumable: bool,
    lasts: Option<Lasts>,
    /// Only then does one id say which entries a slot still has.
    pub(super) is_of_one_stream: bool,
    /// A follower waits out an outage itself, and must hear of it soon.
    pub(super) is_following: bool,
    /// How many entries each slot has confirmed, and when it last did.
    counts: HashMap<u16, (u64, Instant)>,
    /// The slots that had fewer when the job was opened, and how many they have now.
    pub(super) behind: HashMap<u16, u64>,
    /// It has been checked that their marks were lost together with the effects.
    pub(super) may_repair: bool,
    /// The slots whose counts the job's hash does not have yet.
    unsaved: HashSet<u16>,
    /// A copy of a call may still be on its way.
    was_lost: AtomicBool,
}

/// An entry whose commands are in a page's batch.
pub(super) struct Routed<'a> {
    /// Its index in the page.
    pub(super) index: usize,
    pub(super) entry: &'a Entry,
    pub(super) commands: Range<usize>,
    pub(super) slot: u16,
    /// Its event has been delivered before, or is earlier in this page.
    pub(super) is_repeat: bool,
}

#[derive(Serialize)]
struct SlotHeader<'a> {
    start: &'a str,
    count: u64,
    #[serde(flatten)]
    steps: &'a Steps<'a>,
    entries: Vec<(String, String, usize)>,
    stops_early: bool,
    #[serde(flatten)]
    lifetime: Option<Lifetime>,
}

/// What a slot's call said of its entries: a letter for each that it came to, and the last one's error.
pub(super) struct SlotAnswer {
    pub(super) letters: VecDeque<u8>,
    pub(super) code: String,
    count: u64,
}

impl Slots {
    /// Returns `None` if the job needs no marks. One that began on a Cluster keeps them wherever its keys move.
    pub(super) async fn open(
        sink: &mut Commands,
        stored: &StoredJob,
        is_of_one_stream: bool,
    ) -> Result<Option<Self>, SinkError> {
        let Commands { context, job, owner, is_resumable, lasts, slots: earlier, .. } = sink;
        if context.topology.routes().await?.is_cluster() {
            stored.run("HSETNX", &stored.hash, &[START, owner.as_bytes()]).await?;
        }
        let found = stored.run("HMGET", &stored.hash, &[START]).await?;
        let [start] = texts(found.replies().next());
        if start.is_empty() {
            return Ok(None);
        }
        let all = stored.run("HGETALL", &stored.hash, &[]).await?;
        let counts = all.replies().flat_map(Reply::pairs).filter_map(|(field, count)| {
            let slot = field.as_str()?.strip_prefix(COUNT_PREFIX)?.parse().ok()?;
            let known = earlier.as_ref().and_then(|earlier| earlier.counts.get(&slot));
            Some((
                slot,
                (count.as_str()?.parse().ok()?, known.map_or_else(Instant::now, |own| own.1)),
            ))
        });
        let mut slots = Self {
            context: context.clone(),
            job: job.clone(),
            start: start.to_owned(),
            is_resumable: *is_resumable,
            lasts: *lasts,
            is_of_one_stream,
            is_following: false,
            counts: counts.collect(),
            behind: HashMap::new(),
            may_repair: false,
            unsaved: HashSet::new(),
            was_lost: AtomicBool::new(earlier.is_some()),
        };
        for Loss { slot, entries, .. } in slots.losses().await? {
            slots.behind.insert(slot, slots.expected_count(slot).saturating_sub(entries));
        }
        Ok(Some(slots))
    }

    fn key(&self, slot: u16) -> Vec<u8> {
        marks_key(&self.context, &self.job, slot)
    }

    /// Without a job the marks expire, so a slot that has long been idle may have lost them.
    fn expected_count(&self, slot: u16) -> u64 {
        let is_kept =
            |at: Instant| self.is_resumable || at.elapsed() < self.context.receipts.ttl / 2;
        self.counts.get(&slot).filter(|(_, at)| is_kept(*at)).map_or(0, |(count, _)| *count)
    }

    /// Fails if a slot has lost entries that it confirmed.
    pub(super) async fn check_counts(&self) -> Result<(), SinkError> {
        let losses = self.losses().await?;
        if losses.is_empty() { Ok(()) } else { Err(slots_behind(losses, Obstacle::None).into()) }
    }

    pub(super) async fn losses(&self) -> Result<Vec<Loss>, Error> {
        let check = |slot: u16| async move {
            let found = run(&self.context, "HMGET", (MARKS, &self.key(slot)), &[b"count"]).await?;
            let [count] = texts(found.replies().next());
            let entries = self.expected_count(slot).saturating_sub(count.parse().unwrap_or(0));
            if entries == 0 {
                return Ok::<_, Error>(None);
            }
            Ok(Some(Loss { slot, entries, after: self.last_id(slot).await }))
        };
        let slots = Vec::from_iter(self.counts.keys().copied());
        let checked = stream::iter(slots).map(check).buffer_unordered(CALLS_AT_ONCE);
        Ok(Vec::from_iter(checked.try_collect::<Vec<_>>().await?.into_iter().flatten()))
    }

    /// Ends a repair. From now on, the slots are expected to have what they have.
    pub(super) fn accept_counts(&mut self) {
        for (slot, count) in self.behind.drain() {
            self.counts.insert(slot, (count, Instant::now()));
            self.unsaved.insert(slot);
        }
    }

    /// The last entry that a slot has, if that can be told.
    async fn last_id(&self, slot: u16) -> Option<StreamId> {
        let key = self.is_of_one_stream.then(|| self.key(slot))?;
        let found = run(&self.context, "HGETALL", (MARKS, &key), &[]).await.ok()?;
        let mut marks = found.replies().flat_map(Reply::pairs);
        let last = marks.find(|mark| mark.0.as_str().is_some_and(|name| name.starts_with("last:")));
        last?.1.as_str()?.parse().ok()
    }

    /// Applies those of `entries` that the slot does not have yet, up to the first that fails.
    async fn call(
        &self,
        slot: u16,
        entries: &[&Routed<'_>],
        (batch, map): (&Batch, &KeyMap),
        wait: Option<(Durability, bool)>,
    ) -> Result<(SlotAnswer, bool), SinkError> {
        let commands = entries.iter().flat_map(|routed| routed.commands.clone());
        let steps = steps_of(batch, commands.clone(), true);
        let keys =
            Vec::from_iter([self.key(slot)].into_iter().chain(keys_of(batch, commands, map)));
        let header = SlotHeader {
            start: &self.start,
            count: self.behind.get(&slot).copied().unwrap_or_else(|| self.expected_count(slot)),
            steps: &steps,
            entries: entries.iter().map(|routed| routed.for_script()).collect(),
            stops_early: true,
            lifetime: (!self.is_resumable)
                .then(|| Lifetime::new(&self.context.receipts, self.lasts, Some(slot))),
        };
        let mut sender = Sender::new(&self.context, self.is_following);
        sender.wait = wait;
        let delivery = sender.call(&SCRIPT, &keys, &header, &steps).await;
        self.was_lost.fetch_or(sender.was_lost, Ordering::Relaxed);
        let delivery = delivery?;
        let [letters, code] = answer(&delivery, "ran")?;
        let [_, _, _, count] = texts(delivery.replies().next());
        let count = count.parse().map_err(|_| Error::unexpected("the replay's script"))?;
        let is_durable = wait
            .is_none_or(|(durability, _)| durability.is_met(delivery.replies(), 1) == Some(true));
        let (letters, code) = (letters.bytes().collect(), code.to_owned());
        Ok((SlotAnswer { letters, code, count }, is_durable))
    }

    /// Makes one call for each slot of `entries`.
    pub(super) async fn call_all(
        &mut self,
        entries: Vec<&Routed<'_>>,
        commands: (&Batch, &KeyMap),
    ) -> Result<Vec<(u16, SlotAnswer)>, SinkError> {
        let mut by_slot = BTreeMap::<u16, Vec<&Routed<'_>>>::new();
        for routed in entries.into_iter().filter(|routed| !routed.is_repeat) {
            by_slot.entry(routed.slot).or_default().push(routed);
        }
        if self.context.topology.routes().await?.is_older_than([7, 0, 0]) {
            for slot in one_per_node(&self.context, Vec::from_iter(by_slot.keys().copied())).await?
            {
                let stored = StoredJob::on(&self.context, &self.key(slot), &self.job).await?;
                Sender::new(&self.context, self.is_following)
                    .wait_until_writable(&stored.hash)
                    .await?;
            }
        }
        let mut calls = Vec::with_capacity(by_slot.len());
        let this = &*self;
        for (&slot, entries) in &by_slot {
            calls
                .push(async move { Ok((slot, this.call(slot, entries, commands, None).await?.0)) });
        }
        let answers: Result<Vec<_>, SinkError> =
            stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).try_collect().await;
        for (slot, answer) in answers.iter().flatten() {
            if let Some(count) = self.behind.get_mut(slot) {
                *count = answer.count;
            } else {
                self.counts.insert(*slot, (answer.count, Instant::now()));
                self.unsaved.insert(*slot);
            }
        }
        answers
    }

    /// Replication keeps order, so waiting for one more write on each node covers all earlier ones.
    pub(super) async fn is_durable(
        &self,
        commands: (&Batch, &KeyMap),
        wait: (Durability, bool),
    ) -> Result<bool, SinkError> {
        let mut is_durable = true;
        for slot in one_per_node(&self.context, Vec::from_iter(self.counts.keys().copied())).await?
        {
            is_durable &= self.call(slot, &[], commands, Some(wait)).await?.1;
        }
        Ok(is_durable)
    }

    /// For a run that was no job, and has ended. Marks that still hold off a late call are left to expire.
    pub(super) async fn forget(self) -> Result<(), Error> {
        let slots = self.counts.keys().copied().filter(|_| !self.was_lost.load(Ordering::Relaxed));
        remove_marks(&self.context, &self.job, slots.collect(), self.lasts.is_some()).await
    }

    /// The fields that the job's hash has to take in with the next checkpoint.
    pub(super) fn take_unsaved(&mut self) -> Vec<(String, String)> {
        let note = |slot| (format!("{COUNT_PREFIX}{slot}"), self.counts[&slot].0.to_string());
        self.unsaved.drain().map(note).collect()
    }
}

impl Routed<'_> {
    fn for_script(&self) -> (String, String, usize) {
        let (stream, rank) = self.entry.place();
        (stream.escape_ascii().to_string(), padded(rank), self.commands.len())
    }
}

pub(super) async fn one_per_node(
    context: &Context,
    mut slots: Vec<u16>,
) -> Result<Vec<u16>, Error> {
    let (routes, mut nodes) = (context.topology.routes().await?, HashSet::new());
    slots.retain(|&slot| nodes.insert(Arc::as_ptr(routes.owner(slot)).addr()));
    Ok(slots)
}

pub(super) fn marks_key(context: &Context, job: &str, slot: u16) -> Vec<u8> {
    stored_key(&format!("{}replay-slot:", context.receipts.prefix), Some(slot), job.as_bytes())
}

/// Removes a job's marks. A crash can leave some in slots that its hash does not list, so it tries all.
pub(super) async fn forget(
    context: &Arc<Context>,
    stored: &StoredJob,
    job: &str,
) -> Result<(), Error> {
    if !context.topology.routes().await?.is_cluster() {
        let found = stored.run("HMGET", &stored.hash, &[START]).await?;
        if texts(found.replies().next()) == [""] {
            return Ok(());
        }
    }
    // A full server refuses this, and must still let the job be forgotten.
    _ = stored.run("HSET", &stored.hash, &[START, FORGOTTEN.as_bytes()]).await;
    remove_marks(context, job, Vec::from_iter(0..SLOTS), false).await
}

async fn remove_marks(
    context: &Context,
    job: &str,
    slots: Vec<u16>,
    have_deadlines: bool,
) -> Result<(), Error> {
    let remove = |slot: u16| async move {
        let key = marks_key(context, job, slot);
        run(context, "UNLINK", (MARKS, &key), &[]).await?;
        if have_deadlines { drop_deadline(context, &key).await } else { Ok(()) }
    };
    stream::iter(slots).map(remove).buffer_unordered(CALLS_AT_ONCE).try_collect().await
}
