//! The two hashes in which the Redis sink keeps a job: its checkpoint, and the keys seen.
//!
//! On a Cluster their names hold a tag that puts them in the target's slot, and on a single server
//! they do not. So when all keys have moved from one kind of server to the other, a job's hashes are
//! there under the other names.

use std::sync::Arc;

use super::sender::{Sender, run};
use crate::connection::{Delivery, Purpose, Request};
use crate::context::Context;
use crate::receipt::index_key;
use crate::resp::Reply;
use crate::streams::entry::{Position, StreamId};
use crate::streams::sink::Checkpoint;
use crate::topology::{slot_of, stored_key};
use crate::verdict::{Cause, Error};

/// Takes a removed key out of the index of deadlines. Where the ACL denies that, it was never in it.
pub(super) async fn drop_deadline(context: &Context, key: &[u8]) -> Result<(), Error> {
    let tag = context.topology.routes().await?.tag(slot_of(key));
    let index = index_key(&context.receipts.prefix, tag);
    let request = Request::of([b"ZREM", index.as_bytes(), key]);
    Sender::new(context, false).ask(key, &request).await.map(drop)
}

/// Where one job's hashes are.
#[derive(Clone)]
pub(super) struct StoredJob {
    context: Arc<Context>,
    home: Vec<u8>,
    job: String,
    is_tagged: bool,
    pub(super) hash: Vec<u8>,
    pub(super) seen: Vec<u8>,
}

impl StoredJob {
    /// Under the names that this server uses.
    pub(super) async fn on(context: &Arc<Context>, home: &[u8], job: &str) -> Result<Self, Error> {
        Ok(Self::new(context, home, job, context.topology.routes().await?.is_cluster()))
    }

    /// Under the names that the other kind of server would use.
    pub(super) fn under_other_names(&self) -> Self {
        Self::new(&self.context, &self.home, &self.job, !self.is_tagged)
    }

    fn new(context: &Arc<Context>, home: &[u8], job: &str, is_tagged: bool) -> Self {
        let [hash, seen] = ["replay", "replay-keys"].map(|kind| {
            let prefix = format!("{}{kind}:", context.receipts.prefix);
            stored_key(&prefix, is_tagged.then(|| slot_of(home)), job.as_bytes())
        });
        let (context, home, job) = (context.clone(), home.to_vec(), job.to_owned());
        Self { context, home, job, is_tagged, hash, seen }
    }

    /// Finds the job's checkpoint under either name, and says where it is.
    pub(super) async fn find(&self) -> Result<Option<(Self, Checkpoint)>, Error> {
        if let Some(checkpoint) = self.checkpoint().await? {
            return Ok(Some((self.clone(), checkpoint)));
        }
        let other = self.under_other_names();
        Ok(unless_denied(other.checkpoint().await)?.map(|checkpoint| (other, checkpoint)))
    }

    async fn checkpoint(&self) -> Result<Option<Checkpoint>, Error> {
        let found = self.run("HMGET", &self.hash, &[b"format", b"checkpoint", b"after"]).await?;
        match texts(found.replies().next()) {
            ["" | "1", text, after] => parse_checkpoint(text, after),
            _ => Err(newer_format()),
        }
    }

    /// Those of `keys` that the job has seen.
    pub(super) async fn seen_among(&self, keys: &[String]) -> Result<Vec<String>, Error> {
        let fields: Vec<_> = keys.iter().map(String::as_bytes).collect();
        let found = self.run("HMGET", &self.seen, &fields).await?;
        let values = found.replies().flat_map(Reply::elements);
        let seen = keys.iter().zip(values).filter(|(_, value)| value.as_bytes().is_some());
        Ok(seen.map(|(key, _)| key.clone()).collect())
    }

    /// For each key, the bookmark of the entry that it was delivered with. It is empty if that is not known.
    pub(super) async fn first_entries(&self, keys: &[&str]) -> Result<Vec<String>, Error> {
        let fields: Vec<_> = keys.iter().map(|key| key.as_bytes()).collect();
        let found = self.run("HMGET", &self.seen, &fields).await?;
        let values = found.replies().flat_map(Reply::elements);
        Ok(values.map(|value| value.as_str().unwrap_or_default().to_owned()).collect())
    }

    /// Fails if some of the keys seen are gone. The script checks this itself, but only for its own call.
    pub(super) async fn check_keys_seen(&self) -> Result<(), Error> {
        let noted = self.run("HMGET", &self.hash, &[b"keys"]).await?;
        let [noted] = texts(noted.replies().next());
        let found =
            self.run("HLEN", &self.seen, &[]).await?.replies().next().and_then(Reply::as_int);
        if found < noted.parse().ok() { Err(keys_lost()) } else { Ok(()) }
    }

    pub(super) async fn partly_failed(&self) -> Result<Vec<StreamId>, Error> {
        let found = self.run("HKEYS", &self.hash, &[]).await?;
        let mut ids: Vec<_> = (found.replies().flat_map(Reply::elements))
            .filter_map(|field| Position::parse_bookmark(field.as_str()?.strip_prefix("failed:")?))
            .map(|(id, _)| id)
            .collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// Renames both hashes, across slots if need be. The checkpoint goes last, so a move that is
    /// interrupted is made again.
    pub(super) async fn move_to(&self, new: &Self) -> Result<(), Error> {
        let moved = async {
            for (from, to) in [(&self.seen, &new.seen), (&self.hash, &new.hash)] {
                let dump = self.run("DUMP", from, &[]).await?;
                let Some(payload) = dump.replies().next().and_then(Reply::as_bytes) else {
                    continue;
                };
                match new.run("RESTORE", to, &[b"0", payload]).await {
                    Err(error) if error.code() == Some("BUSYKEY") && to == &new.seen => {}
                    restored => _ = restored?,
                }
            }
            self.remove().await
        };
        moved.await.map_err(|error: Error| {
            let [from, from_seen, to, to_seen] =
                [&self.hash, &self.seen, &new.hash, &new.seen].map(|name| name.escape_ascii());
            Error::new(
                error.cause(),
                format_args!(
                    "the job was begun on another kind of server, and its checkpoint cannot be moved ({error}); allow DUMP and RESTORE, or move {from} to {to}, and {from_seen}, if it exists, to {to_seen}"
                ),
            )
        })
    }

    pub(super) async fn remove(&self) -> Result<(), Error> {
        self.run("UNLINK", &self.hash, &[]).await?;
        self.run("UNLINK", &self.seen, &[]).await.map(drop)
    }

    pub(super) async fn run(
        &self,
        command: &str,
        key: &[u8],
        arguments: &[&[u8]],
    ) -> Result<Delivery, Error> {
        run(&self.context, command, ("the checkpoint", key), arguments).await
    }
}

/// Behind Sentinel, makes the next request ask who the master is. A run ends with an empty page, and a
/// master that has just been replaced would confirm it, with all the pages that are about to be lost.
pub(super) async fn find_master_again(context: &Context) -> Result<(), Error> {
    let node = context.topology.routes().await?.owner(0).clone();
    if node.address().is_none() {
        node.shared_for(Purpose::sink(context.topology.default_database())).await?.retire();
    }
    Ok(())
}

/// An ACL need not cover the names that this server does not use.
pub(super) fn unless_denied<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    result
        .or_else(|error| if error.code() == Some("NOPERM") { Ok(T::default()) } else { Err(error) })
}

/// The first elements of an array. One that is nil or missing is empty.
pub(super) fn texts<const N: usize>(array: Option<Reply<'_>>) -> [&str; N] {
    let mut elements = array.into_iter().flat_map(Reply::elements);
    std::array::from_fn(|_| elements.next().and_then(Reply::as_str).unwrap_or_default())
}

/// `after` has a bookmark of each stream's last entry that applied, if a page stopped partway since the
/// checkpoint was stored.
pub(super) fn parse_checkpoint(text: &str, after: &str) -> Result<Option<Checkpoint>, Error> {
    if text.is_empty() {
        return Ok(None);
    }
    let mut checkpoint: Checkpoint = text.parse()?;
    after.split_whitespace().for_each(|bookmark| checkpoint.0.pass_bookmark(bookmark));
    Ok(Some(checkpoint))
}

pub(super) fn keys_lost() -> Error {
    Error::new(
        Cause::Sink,
        "the target has lost the keys that this job has seen, as in an eviction, so going on could repeat events; restore them, or forget the job to start over",
    )
}

pub(super) fn newer_format() -> Error {
    let message = "the job's checkpoint on the target is of a newer format; upgrade Verdis";
    Error::new(Cause::Unsupported, message)
}
