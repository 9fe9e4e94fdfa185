//! Redis commands per entry, applied exactly once on the target.

mod stored;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, LazyLock};

use serde::Serialize;

use self::stored::{
    StoredJob, ask, find_master_again, newer_format, parse_checkpoint, texts, unless_denied,
};
use super::contract::{new_owner, taken_over};
use super::culprit::Culprit;
use crate::batch::{Batch, Durability};
use crate::connection::{Delivery, Request};
use crate::context::Context;
use crate::receipt::{Script, Steps, millis};
use crate::replay::{Checkpoint, Entry, Opening, Page, Sink, SinkError, StreamId};
use crate::resp::{Arguments, Reply, encode};
use crate::verdict::{Author, Cause, Class, Error, Failure};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("commands.lua")));

/// A script is told only at its start that the server is full, so one call must not write much more.
const MAX_PAGE_BYTES: usize = 4 << 20;

type Build = Box<dyn FnMut(&Entry, &mut Batch) -> Result<(), SinkError> + Send>;

/// A sink that runs Redis commands for each entry, exactly once. One script call per page checks for
/// duplicates, runs the commands and stores the checkpoint, so it is safe to send again after a cut.
/// Make one with [`Client::commands_sink`] or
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
/// [`Client::stream_sink`]: crate::Client::stream_sink
pub struct Commands {
    context: Arc<Context>,
    /// The checkpoint lives in this key's slot.
    home: Vec<u8>,
    build: Build,
    /// Every entry gets the same command, so a failure is the target's and not the entry's.
    is_copy: bool,
    durability: Option<Durability>,
    job: String,
    owner: String,
    step: u64,
    is_resumable: bool,
    fell_short: bool,
    /// Outside a Cluster, the ACL has refused to let the script declare the commands' keys.
    hides_keys: bool,
}

#[derive(Serialize)]
struct Header<'a> {
    mode: &'static str,
    owner: &'a str,
    step: u64,
    #[serde(flatten)]
    steps: &'a Steps<'a>,
    entries: &'a [(String, usize, String)],
    checkpoint: &'a str,
    has_key_fields: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<String>,
}

/// A page's commands, as the script takes them.
#[derive(Default)]
struct PageCommands {
    batch: Batch,
    entries: Vec<(String, usize, String)>,
    indexes: Vec<usize>,
    has_key_fields: bool,
}

impl Commands {
    pub(crate) fn new(context: Arc<Context>, home: &[u8], build: Build) -> Self {
        let (job, owner) = Default::default();
        Self {
            context,
            home: home.to_vec(),
            build,
            is_copy: false,
            durability: None,
            job,
            owner,
            step: 0,
            is_resumable: true,
            fell_short: false,
            hides_keys: false,
        }
    }

    pub(crate) fn to_stream(context: Arc<Context>, key: &[u8]) -> Self {
        let mut head = Vec::new();
        encode(&mut head, [b"XADD", key, b"*"]);
        let copy = move |entry: &Entry, batch: &mut Batch| {
            batch.push_arguments(Arguments::new(&head).chain(entry.strings()).collect::<Vec<_>>());
            Ok(())
        };
        Self { is_copy: true, ..Self::new(context, key, Box::new(copy)) }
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

    // This takes `&mut` because the closure in `self` need not be `Sync`.
    async fn stored(&mut self, job: &str) -> Result<StoredJob, Error> {
        StoredJob::on(&self.context, &self.home, job).await
    }

    async fn request(
        &mut self,
        mode: &'static str,
        commands: &PageCommands,
        checkpoint: &str,
    ) -> Result<Request, Error> {
        let StoredJob { hash, seen, .. } =
            StoredJob::on(&self.context, &self.home, &self.job).await?;
        let (context, batch) = (&self.context, &commands.batch);
        // In a migrating slot, a declared key that does not exist makes the server refuse the call.
        let mut keys = if commands.has_key_fields { vec![hash, seen] } else { vec![hash] };
        let is_cluster = context.topology.routes().await?.is_cluster();
        // A Cluster, and servers such as Dragonfly, need every key declared.
        let declares = !batch.is_empty() && (is_cluster || !self.hides_keys);
        if declares && self.is_copy {
            keys.push(self.home.clone());
        } else if declares {
            match context.topology.key_map(batch.len(), |index| batch.command(index)).await {
                Ok(map) => {
                    let used =
                        (0..batch.len()).flat_map(|index| map.keys(index, &batch.command(index)));
                    keys.extend(used.collect::<BTreeSet<_>>().into_iter().map(<[u8]>::to_vec));
                }
                Err(error) if error.cause() == Cause::Denied && !is_cluster => {
                    self.hides_keys = true
                }
                Err(error) => return Err(error),
            }
        }
        let mut steps = Steps::default();
        (0..batch.len()).for_each(|index| steps.command(&batch.command(index)));
        steps.removes_keys = is_cluster
            && (1..batch.len()).any(|next| Class::can_remove_key(batch.command(next - 1)));
        let ttl = (!self.is_resumable).then(|| millis(self.context.receipts.ttl).to_string());
        let header = Header {
            mode,
            owner: &self.owner,
            step: self.step,
            steps: &steps,
            entries: &commands.entries,
            checkpoint,
            has_key_fields: commands.has_key_fields,
            ttl,
        };
        let mut request = Request::default();
        steps.encode(SCRIPT.invocation(false), &keys, &header, &mut request);
        Ok(request)
    }

    /// Sends a page, and returns the script's answer with any WAIT's after it.
    async fn send(
        &mut self,
        commands: &PageCommands,
        checkpoint: &str,
        was_lost: &mut bool,
    ) -> Result<Delivery, Error> {
        if !commands.batch.is_empty()
            && self.context.topology.routes().await?.is_older_than([7, 0, 0])
        {
            StoredJob::on(&self.context, &self.home, &self.job)
                .await?
                .wait_until_writable()
                .await?;
        }
        loop {
            let mut request = self.request("page", commands, checkpoint).await?;
            self.durability.inspect(|durability| durability.push(&mut request, self.fell_short));
            let delivery = ask(&self.context, &self.home, &request, was_lost).await?;
            let refusal = delivery.replies().next().and_then(Reply::as_error);
            // A proxy can give up on a call that the server goes on to run.
            *was_lost |= refusal.is_some_and(|line| Failure::author(line) == Author::Proxy);
            // A declared key needs the rights to read and to write it, which its commands may not.
            if self.hides_keys || refusal.map(Failure::known_code) != Some("NOPERM") {
                return Ok(delivery);
            }
            self.hides_keys = true;
        }
    }

    /// Collects the commands of the page's entries, up to the first for which `build` fails.
    fn collect(&mut self, page: &mut Page<'_>) -> PageCommands {
        let mut commands =
            PageCommands { has_key_fields: page.has_key_fields(), ..PageCommands::default() };
        let mut bytes = 0;
        page.end_before_dead_letters();
        for (index, entry) in page.entries() {
            let start = commands.batch.len();
            let built = (self.build)(entry, &mut commands.batch).and_then(|()| {
                Ok((start..commands.batch.len())
                    .try_for_each(|command| commands.batch.check_in_replay(command))?)
            });
            if let Err(error) = built {
                commands.batch.truncate(start);
                // Its failure can be reported only once all before it have applied.
                if !commands.indexes.is_empty() || !page.failed(index, &error) {
                    page.end_before(index + usize::from(commands.indexes.is_empty()));
                    break;
                }
                continue;
            }
            let key = if page.has_key_fields() { entry.idempotency_key() } else { String::new() };
            commands.entries.push((entry.bookmark(), commands.batch.len() - start, key));
            commands.indexes.push(index);
            let mut own =
                (start..commands.batch.len()).map(|command| commands.batch.command(command));
            bytes += own.clone().map(|command| command.encoded().len()).sum::<usize>();
            if bytes > MAX_PAGE_BYTES || (!self.is_copy && own.any(Class::can_balloon)) {
                page.end_before(index + 1);
                break;
            }
        }
        commands
    }
}

/// The two values that follow the script's status, if that is the `expected` one.
fn answer<'a>(delivery: &'a Delivery, expected: &str) -> Result<[&'a str; 2], SinkError> {
    let [status, first, second] =
        texts(Some(Error::check("the replay's script", delivery.replies().next())?));
    let error = match status {
        _ if status == expected => return Ok([first, second]),
        "taken" => return Err(taken_over()),
        "behind" => Error::new(
            Cause::RolledBack,
            "the target has lost pages that it confirmed, or the job's checkpoint, as in a failover, a restart or an eviction",
        ),
        "keys_lost" => Error::new(
            Cause::Sink,
            "the target has lost the keys that this job has seen, as in an eviction, so going on could repeat events; restore them, or forget the job to start over",
        ),
        "unreadable" => newer_format(),
        _ => Error::unexpected("the replay's script"),
    };
    Err(error.into())
}

impl Sink for Commands {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    fn target(&self) -> Option<&[u8]> {
        Some(&self.home)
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
        (self.job, self.owner, self.step) = (opening.job().to_owned(), new_owner()?, 0);
        self.is_resumable = opening.is_resumable();
        let routes = self.context.topology.routes().await?;
        self.durability.map_or(Ok(()), |durability| durability.check(&routes))?;
        let stored = self.stored(opening.job()).await?;
        if self.is_resumable
            && let Some((found, _)) = stored.find().await?
            && found.hash != stored.hash
        {
            found.move_to(&stored).await?;
        }
        let request = self.request("open", &PageCommands::default(), "").await?;
        let delivery = ask(&self.context, &self.home, &request, &mut false).await?;
        let [text, after] = answer(&delivery, "opened")?;
        Ok(parse_checkpoint(text, after)?)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let commands = self.collect(page);
        if page.is_empty() && self.step > 0 {
            find_master_again(&self.context).await?;
        }
        self.step += 1;
        let (checkpoint, mut was_lost) = (page.checkpoint_before(usize::MAX).to_string(), false);
        let delivery = self.send(&commands, &checkpoint, &mut was_lost).await;
        // A refusal shows only that the last copy of the page did not run.
        let with_doubt = |error: SinkError| {
            if was_lost && !commands.indexes.is_empty() { error.in_doubt() } else { error }
        };
        let delivery = delivery.map_err(|error| with_doubt(error.into()))?;
        let [letters, code] = answer(&delivery, "ran").map_err(with_doubt)?;
        if let Some(durability) = self.durability {
            // Replication keeps order, so the last wait speaks for every page before it.
            self.fell_short = durability.is_met(delivery.replies(), 1) != Some(true);
            page.progress.summary.is_durable = Some(!self.fell_short);
        }
        let (code, culprit) = match Failure::known_code(code.as_bytes()) {
            _ if code == "UNKNOWN" => ("that it has no such command", Culprit::Outage),
            code if self.is_copy => (code, Culprit::Outage),
            code => (code, Culprit::of_redis_code(code)),
        };
        for (letter, &index) in letters.bytes().zip(&commands.indexes) {
            match letter {
                b'D' => page.delivered(index),
                b'R' => page.duplicate(index),
                b'P' => {
                    let message = format!(
                        "some of its commands applied, and then the target answered {code}; it will not run again"
                    );
                    _ = page.failed(index, &SinkError::new(message).blaming(culprit).in_part());
                }
                _ => {
                    let error = SinkError::new(format_args!("the target answered {code}"));
                    _ = page.failed(index, &error.blaming(culprit));
                }
            }
        }
        Ok(())
    }

    async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        let stored = self.stored(job).await?;
        stored.remove().await?;
        if self.is_resumable || job != self.job {
            unless_denied(stored.under_other_names().remove().await)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Commands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commands").field("job", &self.job).finish_non_exhaustive()
    }
}
