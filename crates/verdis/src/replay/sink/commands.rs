//! Redis commands per entry, applied exactly once on the target.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, LazyLock};

use serde::Serialize;

use super::contract::{new_owner, taken_over};
use crate::batch::{Batch, Durability};
use crate::connection::{Delivery, Purpose, Request};
use crate::context::Context;
use crate::receipt::{Script, Steps, millis};
use crate::replay::{Checkpoint, Entry, Opening, Page, Sink, SinkError, StreamId};
use crate::resp::{Arguments, Reply, encode};
use crate::topology::stored_key;
use crate::verdict::{Cause, Error, Failure};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("commands.lua")));

type Build = Box<dyn FnMut(&Entry, &mut Batch) -> Result<(), SinkError> + Send>;

/// Runs Redis commands for each entry. Effects, duplicate check and checkpoint are one script call
/// per page, which is sent again after a cut. Make one with [`Client::commands_sink`] or
/// [`Client::stream_sink`].
///
/// Redis does not roll back. An entry whose commands all failed stops the job before it. One whose
/// commands partly failed is recorded, counts as failed, and never runs again.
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
}

#[derive(Serialize)]
struct Header<'a> {
    mode: &'static str,
    owner: &'a str,
    step: u64,
    steps: &'a [i64],
    entries: &'a [(String, usize, String)],
    checkpoint: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<String>,
}

/// A page's commands, as the script takes them.
#[derive(Default)]
struct PageCommands {
    batch: Batch,
    entries: Vec<(String, usize, String)>,
    indexes: Vec<usize>,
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
        let [hash, _] = Self::names(&self.context, &self.home, job).await?;
        let (delivery, _) =
            Self::ask(&self.context, &self.home, &Request::of([b"HKEYS", hash.as_slice()])).await?;
        let fields = Error::check("HKEYS of the checkpoint", delivery.replies().next())?.elements();
        let mut ids: Vec<_> = fields
            .filter_map(|field| StreamId::parse(field.as_bytes()?.strip_prefix(b"failed:")?))
            .collect();
        ids.sort_unstable();
        Ok(ids)
    }

    async fn names(context: &Context, home: &[u8], job: &str) -> Result<[Vec<u8>; 2], Error> {
        let routes = context.topology.routes().await?;
        let name = |kind| {
            stored_key(
                &format!("{}{kind}:", context.receipts.prefix),
                routes.tag(routes.slot(home)),
                job.as_bytes(),
            )
        };
        Ok(["replay", "replay-keys"].map(name))
    }

    /// The answer, and whether an earlier copy may have run unanswered.
    async fn ask(
        context: &Context,
        home: &[u8],
        request: &Request,
    ) -> Result<(Delivery, bool), Error> {
        let topology = &context.topology;
        let purpose = Purpose::sink(topology.default_database());
        let slot = topology.routes().await?.slot(home);
        topology.ask_noting_loss(slot, purpose, request, topology.retry()).await
    }

    async fn request(
        &mut self,
        mode: &'static str,
        load: &PageCommands,
        checkpoint: &str,
    ) -> Result<Request, Error> {
        let (context, batch) = (&self.context, &load.batch);
        let mut keys = Self::names(context, &self.home, &self.job).await?.to_vec();
        // A key that is not declared could be written on a node that has just given it away.
        if context.topology.routes().await?.is_cluster() {
            let map = context.topology.key_map(batch.len(), |index| batch.command(index)).await?;
            let used: BTreeSet<_> =
                (0..batch.len()).flat_map(|index| map.keys(index, &batch.command(index))).collect();
            keys.extend(used.into_iter().map(<[u8]>::to_vec));
        }
        let mut steps = Steps::default();
        (0..load.batch.len()).for_each(|index| steps.command(&load.batch.command(index)));
        let ttl = (!self.is_resumable).then(|| millis(self.context.receipts.ttl).to_string());
        let header = Header {
            mode,
            owner: &self.owner,
            step: self.step,
            steps: &steps.sizes,
            entries: &load.entries,
            checkpoint,
            ttl,
        };
        let mut request = Request::default();
        steps.encode(SCRIPT.invocation(false), &keys, &header, &mut request);
        Ok(request)
    }

    /// Collects the commands of the page's entries, up to the first that has none to give.
    fn load(&mut self, page: &mut Page<'_>) -> PageCommands {
        let mut load = PageCommands::default();
        page.end_before_dead_letters();
        for (index, entry) in page.entries() {
            let start = load.batch.len();
            let built = (self.build)(entry, &mut load.batch).and_then(|()| {
                Ok((start..load.batch.len())
                    .try_for_each(|command| load.batch.check_in_replay(command))?)
            });
            if let Err(error) = built {
                load.batch.truncate(start);
                // Its failure can be reported only once all before it have applied.
                if !load.indexes.is_empty() || !page.failed(index, &error) {
                    page.end_before(index + usize::from(load.indexes.is_empty()));
                    break;
                }
                continue;
            }
            let key = if page.has_key_fields() { entry.idempotency_key() } else { String::new() };
            load.entries.push((entry.id().to_string(), load.batch.len() - start, key));
            load.indexes.push(index);
        }
        load
    }
}

/// The script's two values behind its status, if that is the `expected` one.
fn answer<'a>(delivery: &'a Delivery, expected: &str) -> Result<[&'a str; 2], SinkError> {
    let mut parts = Error::check("the replay's script", delivery.replies().next())?.elements();
    let [status, first, second] =
        std::array::from_fn(|_| parts.next().and_then(Reply::as_str).unwrap_or_default());
    match status {
        _ if status == expected => Ok([first, second]),
        "taken" => Err(taken_over()),
        "behind" => Err(Error::new(
            Cause::RolledBack,
            "the target has lost pages that it confirmed; resuming the job sends them again",
        )
        .into()),
        "unreadable" => Err(Error::new(
            Cause::Unsupported,
            "the job's checkpoint on the target is of a newer format; upgrade Verdis",
        )
        .into()),
        _ => Err(Error::unexpected("the replay's script").into()),
    }
}

impl Sink for Commands {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    fn target(&self) -> Option<&[u8]> {
        Some(&self.home)
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        (self.job, self.owner, self.step) = (opening.job().to_owned(), new_owner()?, 0);
        self.is_resumable = opening.is_resumable();
        let routes = self.context.topology.routes().await?;
        self.durability.map_or(Ok(()), |durability| durability.check(&routes))?;
        let request = self.request("open", &PageCommands::default(), "").await?;
        let (delivery, _) = Self::ask(&self.context, &self.home, &request).await?;
        let [text, after] = answer(&delivery, "opened")?;
        let mut checkpoint: Option<Checkpoint> =
            Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose()?;
        if let (Some(checkpoint), Ok(after)) = (&mut checkpoint, after.parse()) {
            checkpoint.0.tracker.jump(after);
        }
        Ok(checkpoint)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let load = self.load(page);
        self.step += 1;
        let mut request = self.request("page", &load, &page.final_checkpoint().to_string()).await?;
        self.durability.inspect(|durability| durability.push(&mut request, self.fell_short));
        let (delivery, was_lost) =
            Self::ask(&self.context, &self.home, &request).await.map_err(|error| {
                let message = format!(
                    "{error}; the last page may have applied, and resuming the job settles that"
                );
                let error = SinkError::from(Error::new(error.cause(), message));
                if load.indexes.is_empty() { error } else { error.in_doubt() }
            })?;
        // A refusal speaks only for the last copy.
        let is_in_doubt = was_lost && !load.indexes.is_empty();
        let [letters, code] = answer(&delivery, "ran")
            .map_err(|error| if is_in_doubt { error.in_doubt() } else { error })?;
        if let Some(durability) = self.durability {
            // Replication keeps order, so the last wait speaks for every page before it.
            self.fell_short = durability.is_met(delivery.replies(), 1) != Some(true);
            page.progress.summary.is_durable = Some(!self.fell_short);
        }
        let code = Failure::known_code(code.as_bytes());
        for (letter, &index) in letters.bytes().zip(&load.indexes) {
            match letter {
                b'D' => page.delivered(index),
                b'R' => page.duplicate(index),
                b'P' => {
                    let message = format!(
                        "some of its commands applied and one failed with {code}; it will not run again"
                    );
                    _ = page.failed(index, &SinkError::new(message).in_part());
                }
                _ => {
                    let error = SinkError::new(format_args!("the target answered {code}"));
                    _ = page.failed(index, &if self.is_copy { error.fatal() } else { error });
                }
            }
        }
        Ok(())
    }

    async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        let [hash, seen] = Self::names(&self.context, &self.home, job).await?;
        let mut request = Request::of([b"UNLINK", hash.as_slice()]);
        request.push([b"UNLINK", seen.as_slice()]);
        let (delivery, _) = Self::ask(&self.context, &self.home, &request).await?;
        Ok(delivery.replies().try_for_each(|reply| {
            Error::check("UNLINK of the checkpoint", Some(reply)).map(drop)
        })?)
    }
}

impl fmt::Debug for Commands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commands").field("job", &self.job).finish_non_exhaustive()
    }
}
