//! The requests that read, set, find and remove cursors.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use futures_util::{StreamExt, stream};

use super::fields::number;
use super::{CursorFields, CursorStore, CursorUpdate, Expected, PreviousJob, slot_count};
use crate::connection::Request;
use crate::receipt::{Lifetime, Receipt, Script, record_script};
use crate::resp::Reply;
use crate::topology::{briefly, slot_of};
use crate::verdict::{Error, Verdict};

static SET_CURSOR: LazyLock<Script> =
    LazyLock::new(|| record_script(include_str!("set_cursor.lua")));

const SLOTS_ASKED_AT_ONCE: usize = 1024;

impl CursorStore {
    /// The cursor of one slot.
    pub async fn read(&self, slot: u16) -> Result<CursorFields, Error> {
        let mut found = self.read_fields(&[slot], CursorFields::NAMES).await?;
        Ok(CursorFields::parse(found.pop().unwrap_or_default().1))
    }

    /// Every slot's cursor, by slot.
    pub async fn read_all(&self) -> Result<Vec<CursorFields>, Error> {
        let mut found = self.read_fields(&self.all_slots().await?, CursorFields::NAMES).await?;
        found.sort_unstable_by_key(|(slot, _)| *slot);
        Ok(found.into_iter().map(|(_, values)| CursorFields::parse(values)).collect())
    }

    /// The positions of these slots' cursors, in any order. A missing cursor has none.
    pub async fn positions(&self, slots: &[u16]) -> Result<Vec<(u16, Option<u64>)>, Error> {
        let found = self.read_fields(slots, ["position"]).await?;
        Ok(found.into_iter().map(|(slot, [position])| (slot, number(position))).collect())
    }

    /// The sum of all positions. `None` if no slot has a cursor.
    pub async fn total_position(&self) -> Result<Option<u64>, Error> {
        let positions = self.positions(&self.all_slots().await?).await?;
        Ok(positions.into_iter().filter_map(|(_, position)| position).reduce(u64::saturating_add))
    }

    /// Earlier releases stored it like slot 0's cursor of this name.
    pub async fn previous_job(&self) -> Result<Option<PreviousJob>, Error> {
        let mut found = self.read_fields(&[0], ["format", "job", "state"]).await?;
        let [format, job, state] = found.pop().unwrap_or_default().1;
        Ok(job.map(|cursor_name| PreviousJob {
            cursor_name,
            has_run: format.as_deref() == Some("1") && state.as_deref() != Some("unused"),
            is_finished: state.as_deref() != Some("unfinished"),
        }))
    }

    /// The position of a cursor that came here with the keys of a single server, if this is a Cluster,
    /// or with those of a Cluster's slot 0, if it is not.
    pub async fn moved_position(&self) -> Result<Option<u64>, Error> {
        let routes = self.context.topology.routes().await?;
        let key = self.key((!routes.is_cluster()).then_some(0));
        let request = (slot_of(&key), Request::of([b"HGET".as_slice(), &key, b"position"]));
        let parse = |reply: Reply<'_>| reply.as_str()?.parse().ok();
        let mut found = self.ask("HGET of the cursor", vec![request], parse).await?;
        Ok(found.pop().and_then(|(_, position)| position))
    }

    /// The failed operations among those whose receipts these slots' cursors still hold. Each is a slot,
    /// and the cursor's position before the operation.
    pub async fn kept_failures(&self, slots: &[u16]) -> Result<BTreeSet<(u16, u64)>, Error> {
        let routes = self.context.topology.routes().await?;
        let read =
            |&slot: &u16| (slot, Request::of([b"HGETALL".as_slice(), &self.key(routes.tag(slot))]));
        let requests = slots.iter().map(read).collect();
        let found = self.ask("HGETALL of the cursor", requests, failed_positions).await?;
        Ok(found.iter().flat_map(|(slot, all)| all.iter().map(|one| (*slot, *one))).collect())
    }

    /// A cursor that is not as its update expects stays as it is, and makes the result false.
    pub async fn update(
        &self,
        updates: impl IntoIterator<Item = CursorUpdate>,
    ) -> Result<bool, Error> {
        let routes = self.context.topology.routes().await?;
        let set = |(slot, expected, fields)| {
            (slot, Request::of(self.update_command(routes.tag(slot), expected, fields)))
        };
        let requests = updates.into_iter().map(set).collect();
        let results = self.ask("the receipt script", requests, |reply| reply.as_int()).await?;
        Ok(results.iter().all(|(_, result)| *result == Some(1)))
    }

    /// The command that makes one update, in database 0. `slot` is `None` outside a Cluster.
    #[must_use]
    pub fn update_command(
        &self,
        slot: Option<u16>,
        expected: Expected,
        fields: CursorFields,
    ) -> Vec<Vec<u8>> {
        let lifetime = Lifetime::new(&self.context.receipts, self.baseline.lasts, slot);
        let head = [b"EVAL", SET_CURSOR.body.as_bytes(), b"1", &self.key(slot)].map(<[u8]>::to_vec);
        let texts = [serde_json::json!(lifetime).to_string(), expected.to_string()];
        let texts = texts.into_iter().chain(fields.into_arguments());
        head.into_iter().chain(texts.map(String::into_bytes)).collect()
    }

    /// Removes the cursors, also any that have moved here between a single server and a Cluster.
    pub async fn remove(&self) -> Result<(), Error> {
        // The rights that a job needs include PEXPIRE, but not DEL.
        let remove = |slot| {
            let key = self.key(slot);
            (slot_of(&key), Request::of([b"PEXPIRE".as_slice(), &key, b"0"]))
        };
        let slots = self.all_slots().await?.into_iter().map(Some).chain([None]);
        self.ask("the removal of the cursor", slots.map(remove).collect(), |_| ()).await.map(drop)
    }

    /// The names of all cursors that start with this store's name, which must hold no wildcard. It scans
    /// database 0 of every master.
    pub async fn scan_names(&self) -> Result<BTreeSet<String>, Error> {
        let prefix = self.context.receipts.cursor_key(None, "");
        let mut pattern: Vec<_> = prefix.iter().flat_map(|&byte| [b'\\', byte]).collect();
        pattern.extend([b"*", self.name.as_bytes(), b"*"].concat());
        let name = |key: Reply<'_>| {
            let rest = str::from_utf8(key.as_bytes()?.get(prefix.len()..)?).ok()?;
            Some(rest[rest.find(&*self.name)?..].to_owned())
        };
        let mut names = BTreeSet::new();
        for node in self.context.topology.routes().await?.masters() {
            let mut next = b"0".to_vec();
            loop {
                let request =
                    Request::of([b"SCAN", &next[..], b"MATCH", &pattern, b"COUNT", b"1000"]);
                let delivery =
                    briefly(|| async { node.shared(0).await?.ask(request.clone()).await }).await?;
                let mut parts = Error::check("SCAN", delivery.replies().next())?.elements();
                next = parts.next().and_then(Reply::as_bytes).unwrap_or(b"0").to_vec();
                names.extend(parts.flat_map(Reply::elements).filter_map(name));
                if next == b"0" {
                    break;
                }
            }
        }
        Ok(names)
    }

    fn key(&self, slot: Option<u16>) -> Vec<u8> {
        self.context.receipts.cursor_key(slot, &self.name)
    }

    async fn all_slots(&self) -> Result<Vec<u16>, Error> {
        Ok((0..slot_count(&*self.context.topology.routes().await?)).collect())
    }

    async fn read_fields<const N: usize>(
        &self,
        slots: &[u16],
        fields: [&str; N],
    ) -> Result<Vec<(u16, [Option<String>; N])>, Error> {
        let routes = self.context.topology.routes().await?;
        let read = |&slot: &u16| {
            let key = self.key(routes.tag(slot));
            let words = [b"HMGET".as_slice(), &key].into_iter().chain(fields.map(str::as_bytes));
            (slot, Request::of(Vec::from_iter(words)))
        };
        let parse = |reply: Reply<'_>| {
            let mut values = reply.elements();
            fields.map(|_| Some(values.next()?.as_str()?.to_owned()))
        };
        self.ask("HMGET of the cursor", slots.iter().map(read).collect(), parse).await
    }

    /// Sends one repeatable command for each slot to database 0. Many are in flight at once, and each
    /// follows redirects and rides out a failover. The results come in any order.
    async fn ask<T>(
        &self,
        step: &str,
        requests: Vec<(u16, Request)>,
        parse: impl Fn(Reply<'_>) -> T,
    ) -> Result<Vec<(u16, T)>, Error> {
        let topology = &self.context.topology;
        let ask = |(slot, request)| async move {
            (slot, topology.ask(slot, 0, &request, topology.retry()).await)
        };
        let mut results = Vec::with_capacity(requests.len());
        let mut answers = stream::iter(requests).map(ask).buffer_unordered(SLOTS_ASKED_AT_ONCE);
        while let Some((slot, delivery)) = answers.next().await {
            results.push((slot, parse(Error::check(step, delivery?.replies().next())?)));
        }
        Ok(results)
    }
}

/// A cursor holds each call's receipt under the position that the call led to.
fn failed_positions(cursor: Reply<'_>) -> Vec<u64> {
    let mut positions = Vec::new();
    let mut parts = cursor.elements();
    while let Some((field, value)) = parts.next().zip(parts.next()) {
        let end = field.as_str().and_then(|text| text.parse::<u64>().ok());
        let receipt = value.as_bytes().and_then(|text| Receipt::parse(text, None).ok()?);
        let Some((end, receipt)) = end.zip(receipt) else { continue };
        let start = end.saturating_sub(receipt.verdicts().count() as u64);
        for (position, verdict) in (start..end).zip(receipt.verdicts()) {
            if matches!(verdict, Some(Verdict::Failed | Verdict::NotRun)) {
                positions.push(position);
            }
        }
    }
    positions
}
