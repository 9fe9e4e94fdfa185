//! Redis commands per entry, applied exactly once on the target.

pub(crate) mod answers;
mod group;
mod page_commands;
mod repair;
mod sender;
mod slots;
mod spread;
mod stored;
mod templates;

use std::sync::{Arc, LazyLock};

use serde::Serialize;
use tokio::time::Instant;

use self::answers::answer;
use self::page_commands::{EntryCommands, PageCommands, keys_of, steps_of};
use self::sender::{Sender, is_refused_with};
use self::slots::Slots;
use self::stored::{StoredJob, drop_deadline, find_master_again, parse_checkpoint, unless_denied};
use super::{Checkpoint, Opening, Page, Sink, new_owner, taken_over};
use crate::batch::{Batch, Durability};
use crate::connection::Delivery;
use crate::context::Context;
use crate::receipt::{EvictionPolicy, Lasts, Lifetime, Script, Steps};
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, SinkError, StreamId};
use crate::template::CommandTemplate;
use crate::template::parts::TemplateParts;
use crate::topology::{KeyMap, Routes, slot_of};
use crate::verdict::{Cause, Class, Error};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("../../receipt/lifetime.lua"),
        include_str!("commands/renew.lua"),
        include_str!("commands/entry.lua"),
        include_str!("commands.lua"),
    ))
});

/// A script is told only at its start that the server is full, so one call must not write much more.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// Each attempt after the second means that yet another run has taken the job meanwhile.
const MAX_TAKEOVER_ATTEMPTS: usize = 10;

type Build = Box<dyn FnMut(&Entry, &mut Batch) -> Result<(), SinkError> + Send>;

/// A sink that runs Redis commands for each entry, exactly once. One script call per page checks for
/// duplicates, runs the commands and stores the checkpoint, so it is safe to send again after a cut.
/// Make one with [`Client::template_sink`], [`Client::commands_sink`] or
/// [`Client::stream_sink`].
///
/// Redis does not roll back. An entry whose commands all failed stops the job before it. One whose
/// commands partly failed is recorded, counts as failed, and never runs again.
///
/// ```no_run
/// # async fn example(client: verdis::Client) -> Result<(), verdis::replay::Incomplete> {
/// use verdis::redis::Cmd;
///
/// let totals = client.commands_sink("verdis-demo:totals", |entry, batch| {
///     let cents: i64 = entry.text("cents").unwrap_or("0").parse()?;
///     batch.push(Cmd::hincr("verdis-demo:totals", entry.get("customer").unwrap_or(b"-"), cents));
///     Ok(())
/// });
/// client.replay("verdis-demo:orders", ..).job("totals").run(totals).await?;
/// # Ok(()) }
/// ```
///
/// [`Client::commands_sink`]: crate::Client::commands_sink
/// [`Client::template_sink`]: crate::Client::template_sink
/// [`Client::stream_sink`]: crate::Client::stream_sink
pub struct Commands {
    context: Arc<Context>,
    /// The checkpoint lives in this key's slot.
    home: Vec<u8>,
    /// What must not change while a job lives.
    target: Vec<u8>,
    build: Build,
    /// What `build` fills, if it was made from templates.
    templates: Option<Arc<[CommandTemplate]>>,
    /// On a Cluster, templates can name keys in any slot.
    slots: Option<Slots>,
    /// Every entry gets the same command, so a failure is the target's and not the entry's.
    is_copy: bool,
    keeps_ids: bool,
    durability: Option<Durability>,
    job: String,
    owner: String,
    /// The run that it takes the job from.
    previous_owner: String,
    step: u64,
    is_resumable: bool,
    /// How its keys expire, if it is not resumable.
    lasts: Option<Lasts>,
    /// None of those keys is older than this.
    began: Instant,
    fell_short: bool,
    /// Outside a Cluster, the ACL has refused to let the script declare the commands' keys.
    hides_keys: bool,
    /// A follower waits out an outage itself, and must hear of it soon.
    is_following: bool,
    known_pages: group::KnownPages,
}

#[derive(Serialize)]
struct JobHeader<'a> {
    mode: &'static str,
    owner: &'a str,
    previous_owner: &'a str,
    step: u64,
    #[serde(flatten)]
    steps: &'a Steps<'a>,
    entries: Vec<(&'a str, usize, &'a str)>,
    checkpoint: &'a str,
    has_key_fields: bool,
    stops_early: bool,
    notes: &'a [(String, String)],
    #[serde(flatten)]
    lifetime: Option<Lifetime>,
}

impl Commands {
    pub(crate) fn new(context: Arc<Context>, home: &[u8], build: Build) -> Self {
        Self {
            context,
            home: home.to_vec(),
            target: home.to_vec(),
            build,
            templates: None,
            slots: None,
            is_copy: false,
            keeps_ids: false,
            durability: None,
            job: String::new(),
            owner: String::new(),
            previous_owner: String::new(),
            step: 0,
            is_resumable: true,
            lasts: None,
            began: Instant::now(),
            fell_short: false,
            hides_keys: false,
            is_following: false,
            known_pages: group::KnownPages::new(),
        }
    }

    /// Waits for replicas or the append-only file after each page. See
    /// [`Summary::is_durable`](crate::replay::Summary::is_durable).
    #[must_use]
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = Some(durability);
        self
    }

    /// The entries of `job` whose commands partly failed, in any of its runs.
    ///
    /// # Errors
    /// If the server cannot be asked.
    pub async fn partly_failed(&mut self, job: &str) -> Result<Vec<StreamId>, Error> {
        let stored = self.stored(job).await?;
        stored.find().await?.map_or(stored, |found| found.0).partly_failed().await
    }

    // The future must not borrow `self`, whose closure need not be `Sync`.
    fn stored(&self, job: &str) -> impl Future<Output = Result<StoredJob, Error>> + use<> {
        let (context, home, job) = (self.context.clone(), self.home.clone(), job.to_owned());
        async move { StoredJob::on(&context, &home, &job).await }
    }

    /// Calls the job's script. `mode` is `open` or `page`.
    async fn call_job_script(
        &mut self,
        sender: &mut Sender<'_>,
        mode: &'static str,
        commands: &PageCommands,
        checkpoint: &str,
    ) -> Result<Delivery, Error> {
        let StoredJob { hash, seen, .. } = self.stored(&self.job).await?;
        let is_cluster = self.context.topology.routes().await?.is_cluster();
        let batch = &commands.batch;
        // In a migrating slot, a declared key that does not exist makes the server refuse the call.
        let mut keys = if commands.has_key_fields { vec![hash, seen] } else { vec![hash] };
        if !batch.is_empty() {
            let map = self.key_map(batch, is_cluster).await?;
            keys.extend(self.declared_keys(batch, 0..batch.len(), map.as_ref(), is_cluster));
        }
        let steps = steps_of(batch, 0..batch.len(), is_cluster);
        let entries = commands.entries.iter();
        let tag = is_cluster.then(|| slot_of(&self.home));
        let lifetime = Lifetime::new(&self.context.receipts, self.lasts, tag);
        let header = JobHeader {
            mode,
            owner: &self.owner,
            previous_owner: &self.previous_owner,
            step: self.step,
            steps: &steps,
            entries: entries.map(|own| (&*own.bookmark, own.commands.len(), &*own.key)).collect(),
            checkpoint,
            has_key_fields: commands.has_key_fields,
            stops_early: self.templates.is_some(),
            notes: &commands.notes,
            lifetime: (!self.is_resumable).then_some(lifetime),
        };
        sender.may_be_loaded = false;
        sender.call(&SCRIPT, &keys, &header, &steps).await
    }

    /// `None` where the commands' keys need not or cannot be looked up.
    async fn key_map(&mut self, batch: &Batch, is_cluster: bool) -> Result<Option<KeyMap>, Error> {
        if self.is_copy || (self.hides_keys && !is_cluster) {
            return Ok(None);
        }
        match self.context.topology.key_map(batch.len(), |index| batch.command(index)).await {
            Err(error) if error.cause() == Cause::Denied && !is_cluster => {
                self.hides_keys = true;
                Ok(None)
            }
            map => map.map(Some),
        }
    }

    /// A Cluster, and servers such as Dragonfly, need every key that a script uses declared.
    fn declared_keys(
        &self,
        batch: &Batch,
        commands: impl Iterator<Item = usize>,
        map: Option<&KeyMap>,
        is_cluster: bool,
    ) -> Vec<Vec<u8>> {
        match map {
            Some(map) => keys_of(batch, commands, map),
            None if self.is_copy && (is_cluster || !self.hides_keys) => vec![self.home.clone()],
            None => Vec::new(),
        }
    }

    async fn check_settings(&mut self) -> Result<Arc<Routes>, SinkError> {
        if self.keeps_ids && !self.is_copy {
            return Err(SinkError::new("only a sink that copies to a stream can keep ids"));
        }
        let routes = self.context.topology.routes().await?;
        if let Some(durability) = self.durability {
            durability.check(&routes)?;
        }
        Ok(routes)
    }

    /// Makes this run the job's owner, and returns the script's answer.
    async fn take_over(&mut self) -> Result<Delivery, SinkError> {
        let context = self.context.clone();
        let mut sender = Sender::new(&context, false);
        for _ in 0..MAX_TAKEOVER_ATTEMPTS {
            let delivery =
                self.call_job_script(&mut sender, "open", &PageCommands::default(), "").await?;
            match answer(&delivery, "owned") {
                Ok([owner, _]) => self.previous_owner = owner.to_owned(),
                Err(_) => return Ok(delivery),
            }
        }
        Err(taken_over())
    }

    /// Sends a page, and returns the script's answer with any WAIT's after it.
    async fn send(
        &mut self,
        commands: &PageCommands,
        checkpoint: &str,
        was_lost: &mut bool,
    ) -> Result<Delivery, Error> {
        let context = self.context.clone();
        let mut sender = Sender::new(&context, self.is_following);
        sender.wait = self.durability.map(|asked| (asked, self.fell_short));
        if !commands.batch.is_empty() && context.topology.routes().await?.is_older_than([7, 0, 0]) {
            sender.wait_until_writable(&self.stored(&self.job).await?.hash).await?;
        }
        loop {
            let delivery = self.call_job_script(&mut sender, "page", commands, checkpoint).await;
            *was_lost |= sender.was_lost;
            let delivery = delivery?;
            // A declared key needs the rights to read and to write it, which its commands may not.
            if self.hides_keys || !is_refused_with(&delivery, "NOPERM") {
                return Ok(delivery);
            }
            self.hides_keys = true;
        }
    }

    /// Collects the commands of the page's entries, up to the first for which `build` fails.
    fn collect(&mut self, page: &mut Page<'_>) -> PageCommands {
        let mut commands =
            PageCommands { has_key_fields: page.has_key_fields(), ..PageCommands::default() };
        let (mut bytes, table) = (0, self.context.topology.loaded_table());
        page.end_before_dead_letters();
        for (index, entry) in page.entries() {
            let start = commands.batch.len();
            let built = entry.check_not_in_part(self.is_copy);
            let built =
                built.and_then(|()| (self.build)(entry, &mut commands.batch)).and_then(|()| {
                    Ok((start..commands.batch.len()).try_for_each(|command| {
                        commands.batch.check_in_replay(command, table.as_deref())
                    })?)
                });
            if let Err(error) = built {
                commands.batch.truncate(start);
                // A replay can report its failure only once all before it have applied.
                let is_reported = commands.entries.is_empty() || page.takes_failures_early();
                if !is_reported || !page.failed(index, &error) {
                    page.end_before(index + usize::from(is_reported));
                    break;
                }
                continue;
            }
            let key = if page.has_key_fields() { entry.idempotency_key() } else { String::new() };
            let own = start..commands.batch.len();
            let bookmark = entry.bookmark();
            commands.entries.push(EntryCommands { index, commands: own.clone(), bookmark, key });
            let mut own = own.map(|command| commands.batch.command(command));
            bytes += own.clone().map(|command| command.encoded().len()).sum::<usize>();
            if bytes > MAX_PAGE_BYTES || (!self.is_copy && own.any(Class::can_balloon)) {
                page.end_before(index + 1);
                break;
            }
        }
        commands
    }
}

impl Sink for Commands {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    fn tallies(&mut self) -> Option<&mut dyn super::tally::Tallies> {
        Some(self)
    }

    fn target(&self) -> Option<&[u8]> {
        Some(&self.target)
    }

    fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        entry.check_not_in_part(self.is_copy)?;
        let templates = self.templates.as_deref().unwrap_or_default();
        let mut names = templates.iter().flat_map(CommandTemplate::names);
        names.try_for_each(|name| entry.required(name).map(drop))
    }

    async fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        Ok(self.stored(job).await?.find().await?.map(|found| found.1))
    }

    async fn peek_keys(&mut self, job: &str, keys: &[String]) -> Result<Vec<String>, SinkError> {
        match self.stored(job).await?.find().await? {
            Some((stored, _)) if !keys.is_empty() => Ok(stored.seen_among(keys).await?),
            _ => Ok(Vec::new()),
        }
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        let routes = self.check_settings().await?;
        if self.job != opening.job() {
            self.began = Instant::now();
            self.slots = None;
        }
        self.job = opening.job().to_owned();
        self.owner = new_owner()?;
        self.step = 0;
        self.is_resumable = opening.is_resumable();
        self.check_templates().await?;
        if !self.is_resumable {
            let policy = EvictionPolicy::ask(&self.context.topology, routes.slot(&self.home));
            self.lasts = Lasts::under([policy.await?]);
        }
        let stored = self.stored(opening.job()).await?;
        if self.is_resumable
            && let Some((found, _)) = stored.find().await?
            && found.hash != stored.hash
        {
            found.move_to(&stored).await?;
        }
        let delivery = self.take_over().await?;
        let [text, after] = answer(&delivery, "opened")?;
        let mut checkpoint = parse_checkpoint(text, after)?;
        if self.templates.is_some() {
            if let Some(known) =
                opening.known.filter(|_| checkpoint.is_none() && routes.is_cluster())
            {
                checkpoint = self.restart(&stored, known).await?;
            }
            let is_of_one = checkpoint.as_ref().is_some_and(|found| found.0.is_of_one_stream());
            self.slots = Slots::open(self, &stored, is_of_one).await?;
        }
        Ok(checkpoint)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        if page.group().is_some() {
            return self.deliver_for_group(page).await;
        }
        if page.job()?.repair.is_some() {
            let Some(mut slots) = self.slots.take() else { return Ok(()) };
            let repaired = self.repair(&mut slots, page).await;
            self.slots = Some(slots);
            return repaired;
        }
        self.is_following = page.job()?.follows && !page.is_empty();
        if self.step == 0 && page.job()?.is_resumed && !self.is_copy {
            // This is only a reminder, so a user who may not ask goes on without it.
            let earlier = self.partly_failed(&self.job.clone()).await.unwrap_or_default();
            earlier.into_iter().for_each(|id| page.run.totals.note_partly_failed(id));
        }
        let (mut commands, mut are_slots_durable) = (self.collect(page), true);
        let has_effects = !commands.entries.is_empty();
        // Whether the page may have had effects although its last call fails.
        let mut was_lost = self.slots.is_some();
        if let Some(mut slots) = self.slots.take() {
            let applied = self.apply_in_slots(&mut slots, page, &commands).await;
            self.slots = Some(slots);
            (commands, are_slots_durable) = applied?;
        }
        if page.is_empty() && self.step > 0 {
            find_master_again(&self.context).await?;
        }
        self.step += 1;
        let checkpoint = page.checkpoint_before(usize::MAX).to_string();
        let delivery = self.send(&commands, &checkpoint, &mut was_lost).await;
        // A refusal shows only that the last copy of the page did not run.
        let with_doubt = |error: SinkError| {
            if was_lost && has_effects { error.in_doubt() } else { error }
        };
        let delivery = delivery.map_err(|error| with_doubt(error.into()))?;
        let [letters, code] = answer(&delivery, "ran").map_err(with_doubt)?;
        if let Some(durability) = self.durability {
            // Replication keeps order, so the last wait covers every page before it.
            self.fell_short =
                durability.is_met(delivery.replies(), 1) != Some(true) || !are_slots_durable;
            page.run.totals.is_durable = Some(!self.fell_short);
        }
        // Entries that went to their slots have been reported already.
        if self.slots.is_none() {
            for (letter, entry) in letters.bytes().zip(&commands.entries) {
                self.report(page, entry.index, letter, code);
            }
        }
        Ok(())
    }

    async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        let stored = self.stored(job).await?;
        match self.slots.take() {
            Some(slots) if !self.is_resumable && job == self.job => slots.forget().await?,
            _ if self.templates.is_some() => slots::forget(&self.context, &stored, job).await?,
            _ => {}
        }
        stored.remove().await?;
        if self.lasts.is_some() {
            drop_deadline(&self.context, &stored.hash).await?;
            drop_deadline(&self.context, &stored.seen).await?;
        }
        if self.is_resumable || job != self.job {
            unless_denied(stored.under_other_names().remove().await)?;
        }
        Ok(())
    }
}

brief_debug!(Commands, this => job: this.job);
