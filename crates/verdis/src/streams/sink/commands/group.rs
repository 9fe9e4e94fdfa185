//! The Redis sink for a consumer group: one script call per slot checks the tally there, runs the
//! entries' commands and extends the tally. So a call is safe to send again, by any consumer at any time.

use std::collections::{BTreeMap, HashMap, hash_map};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::Commands;
use super::answers::parse_tally;
use super::page_commands::{EntryCommands, PageCommands, one_slot, steps_of};
use super::sender::{Sender, padded};
use crate::batch::{Batch, Durability};
use crate::connection::Delivery;
use crate::context::Context;
use crate::receipt::{EvictionPolicy, Script, Steps};
use crate::resp::Reply;
use crate::streams::entry::{Entry, FailureKind, SinkError};
use crate::streams::sink::tally::{
    Overlap, Place, SourceServer, Span, Spans, Tallies, Tally, WrittenTally, rolled_back, samples,
    unreadable,
};
use crate::streams::sink::{Page, new_owner};
use crate::topology::{KeyMap, Routes, stored_key};
use crate::verdict::{Cause, Error};

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("entry.lua"), include_str!("group.lua"))));

const CALLS_IN_FLIGHT: usize = 64;

/// For each tally, by its key, the last page that this run has had confirmed there.
pub(super) type KnownPages = HashMap<Vec<u8>, KnownPage>;

#[derive(Clone, Copy, Default)]
pub(super) struct KnownPage {
    number: u64,
    /// The script acknowledged its entries, so a failover that takes the page makes them pending again.
    may_be_lost: bool,
}

#[derive(Default, Serialize)]
struct TallyHeader<'a> {
    owner: &'a str,
    known: u64,
    waits: bool,
    stops_early: bool,
    #[serde(flatten)]
    steps: Steps<'a>,
    spans: Vec<String>,
    counts: Vec<usize>,
    passes_failures: bool,
    /// For each entry of an ordered page, `1` if later ones must not run after its failure.
    stops: String,
    samples: String,
    group: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    stream: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    seen: Option<usize>,
    keys: Vec<&'a str>,
    now: i64,
    forget_before: i64,
}

/// One call of the script.
struct GroupCall<'a> {
    /// The first is the tally.
    keys: Vec<Vec<u8>>,
    header: TallyHeader<'a>,
}

impl GroupCall<'_> {
    async fn send(
        &self,
        context: &Context,
        durability: Option<Durability>,
    ) -> Result<Delivery, Error> {
        let mut sender = Sender::new(context, true);
        sender.wait = durability.map(|asked| (asked, false));
        let delivery = sender.call(&SCRIPT, &self.keys, &self.header, &self.header.steps).await?;
        let status =
            Error::check("the group's script", delivery.replies().next())?.elements().next();
        match status.and_then(Reply::as_str) {
            Some("behind") => Err(rolled_back()),
            Some("unreadable") => Err(unreadable()),
            _ if durability
                .is_some_and(|asked| asked.is_met(delivery.replies(), 1) != Some(true)) =>
            {
                let message =
                    "the writes are not as durable as asked, so their entries stay pending";
                Err(Error::new(Cause::Timeout, message))
            }
            _ => Ok(delivery),
        }
    }
}

impl Commands {
    pub(super) async fn deliver_for_group(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let commands = self.collect(page);
        let (context, routes) = (self.context.clone(), self.context.topology.routes().await?);
        if commands.entries.is_empty() {
            return Ok(());
        }
        if routes.is_older_than([7, 0, 0]) {
            // This is a name that a consumer's ACL covers.
            let own = self.stored_key("tally", "", routes.slot(&self.home), &routes);
            Sender::new(&context, true).wait_until_writable(&own).await?;
        }
        let map = self.key_map(&commands.batch, routes.is_cluster()).await?;
        let by_slot = self.split_by_slot(page, &commands, map.as_ref(), &routes);
        let (owner, group) = (self.owner.clone(), page.group_mut()?.0.group.clone());
        let mut calls = Vec::new();
        for (&slot, parts) in &by_slot {
            let mut indexes: Vec<_> = parts.iter().map(|part| part.index).collect();
            if by_slot.len() == 1 {
                // With these the page is one span, however many entries a filter leaves out.
                indexes.extend(
                    (0..parts[parts.len() - 1].index).filter(|&index| page.is_filtered(index)),
                );
                indexes.sort_unstable();
            }
            let mut call = self.call_for(page, (slot, &routes), &indexes, (&owner, &group))?;
            let (group_page, entries) = page.group_mut()?;
            if group_page.order.is_some() {
                let stop = |part: &&EntryCommands| {
                    if group_page.rest_may_apply(part.index) { '0' } else { '1' }
                };
                call.header.stops = parts.iter().map(stop).collect();
                // Entries that a failover made pending again must come before this page.
                call.header.known =
                    self.known_pages.get(&call.keys[0]).map_or(0, |page| page.number);
            }
            let own = parts.iter().flat_map(|part| part.commands.clone());
            let (batch, is_cluster) = (&commands.batch, routes.is_cluster());
            call.header.steps = steps_of(batch, own.clone(), is_cluster);
            call.keys.extend(self.declared_keys(batch, own, map.as_ref(), is_cluster));
            for part in parts {
                call.header.counts.push(part.commands.len());
                call.header.steps.text(entries[part.index].id().to_string().as_bytes());
                call.header.keys.extend(commands.has_key_fields.then_some(part.key.as_str()));
            }
            calls.push((call, indexes));
        }
        let durability = self.durability;
        let sent: Vec<_> = calls.iter().map(|call| call.0.send(&context, durability)).collect();
        let answers: Vec<_> = stream::iter(sent).buffered(CALLS_IN_FLIGHT).collect().await;
        for (((call, indexes), (&slot, parts)), answer) in
            calls.into_iter().zip(&by_slot).zip(answers)
        {
            match answer {
                Ok(delivery) => self.take_answer(page, &delivery, (slot, &call), parts, indexes)?,
                Err(error) => self.take_error(page, error, &call.keys[0], parts[0].index)?,
            }
        }
        Ok(())
    }

    fn split_by_slot<'a>(
        &self,
        page: &mut Page<'_>,
        commands: &'a PageCommands,
        map: Option<&KeyMap>,
        routes: &Routes,
    ) -> BTreeMap<u16, Vec<&'a EntryCommands>> {
        let (mut by_slot, mut slot_of_key) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
        let order = page.order().filter(|_| routes.is_cluster()).cloned();
        let (home, map) = (routes.slot(&self.home), map.filter(|_| routes.is_cluster()));
        for part in &commands.entries {
            let (index, own) = (part.index, part.commands.clone());
            let slot = map.map_or(Some(home), |map| one_slot(&commands.batch, own, map, home));
            // No order holds between the calls, so a key's entries wait from its second slot on.
            if let Some(order) = &order {
                match slot_of_key.entry(order.keys[index]) {
                    hash_map::Entry::Vacant(first) => _ = first.insert(slot),
                    hash_map::Entry::Occupied(earlier)
                        if slot.is_some() && *earlier.get() == slot => {}
                    hash_map::Entry::Occupied(mut earlier) => {
                        earlier.insert(None);
                        continue;
                    }
                }
            }
            match slot {
                Some(slot) => by_slot.entry(slot).or_default().push(part),
                None => {
                    let problem = "its keys lie in several slots, so its commands cannot apply together; give them one {hash tag}";
                    _ = page.failed(index, &SinkError::new(problem));
                }
            }
        }
        by_slot
    }

    fn stored_key(&self, kind: &str, name: &str, slot: u16, routes: &Routes) -> Vec<u8> {
        let prefix = format!("{}{kind}:", self.context.receipts.prefix);
        stored_key(&prefix, routes.tag(slot), name.as_bytes())
    }

    fn call<'a>(&self, owner: &'a str, tally: Vec<u8>, spans: &Spans) -> GroupCall<'a> {
        let known = self.known_pages.get(&tally).filter(|page| !page.may_be_lost);
        let text = |span: Span| format!("{} {}", padded(span.after), padded(span.through));
        let header = TallyHeader {
            owner,
            known: known.map_or(0, |page| page.number),
            waits: self.durability.is_some(),
            stops_early: self.templates.is_some(),
            passes_failures: !self.is_copy,
            spans: spans.iter().map(text).collect(),
            ..TallyHeader::default()
        };
        GroupCall { keys: vec![tally], header }
    }

    /// A call that covers the page's entries at `indexes`, and has no commands yet.
    fn call_for<'a>(
        &self,
        page: &mut Page<'_>,
        (slot, routes): (u16, &Routes),
        indexes: &[usize],
        (owner, group): (&'a str, &'a str),
    ) -> Result<GroupCall<'a>, SinkError> {
        let is_source = Arc::ptr_eq(&self.context, &page.run.options.context);
        let has_key_fields = page.has_key_fields();
        let (group_page, entries) = page.group_mut()?;
        let tally = self.stored_key("tally", &group_page.tally_name, slot, routes);
        let GroupCall { mut keys, mut header } =
            self.call(owner, tally, &group_page.spans_of(indexes));
        header.samples = serde_json::to_string(&samples(entries, indexes))?;
        header.group = group;
        header.now = group_page.now_millis;
        header.forget_before = group_page.forget_before_millis;
        if has_key_fields {
            keys.push(self.stored_key("tally-keys", &self.job, slot, routes));
            header.seen = Some(keys.len());
        }
        let stream = entries[indexes[0]].stream();
        if is_source && routes.slot(stream) == slot {
            keys.push(stream.to_vec());
            header.stream = Some(keys.len());
        }
        Ok(GroupCall { keys, header })
    }

    fn take_answer(
        &mut self,
        page: &mut Page<'_>,
        delivery: &Delivery,
        (slot, call): (u16, &GroupCall<'_>),
        parts: &[&EntryCommands],
        indexes: Vec<usize>,
    ) -> Result<(), SinkError> {
        let words: Vec<_> = delivery.replies().take(1).flat_map(Reply::elements).collect();
        let number = |reply: Reply<'_>| reply.as_int().unwrap_or(0).unsigned_abs();
        let known = self.known_pages.entry(call.keys[0].clone()).or_default();
        let &[_, pages, spans, letters, codes, is_acknowledged] = words.as_slice() else {
            let (tally, own_page) = parse_tally(delivery, &self.owner)?;
            let is_own = own_page > known.number;
            known.number = own_page;
            known.may_be_lost |= is_own && call.header.stream.is_some();
            page.group_mut()?.0.report.overlaps.push(Overlap { tally, indexes, is_own });
            return Ok(());
        };
        *known = KnownPage { number: number(pages), may_be_lost: number(is_acknowledged) == 1 };
        let (group_page, entries) = page.group_mut()?;
        let letters = letters.as_bytes().unwrap_or_default().iter().zip(parts);
        let finished = letters.clone().filter(|letter| b"DR".contains(letter.0));
        let mut finished = finished.map(|(_, part)| part.index);
        let count = if known.may_be_lost {
            group_page.report.acknowledged.extend(finished);
            None
        } else {
            finished.next_back().map(|index| (known.number, entries[index].id()))
        };
        group_page.report.written.push(WrittenTally {
            place: Some(slot),
            spans: number(spans) as usize,
            count,
        });
        let mut codes = codes.as_str().unwrap_or_default().lines();
        for (&letter, part) in letters {
            let code = if b"DR".contains(&letter) { None } else { codes.next() };
            self.report(page, part.index, letter, code.unwrap_or_default());
        }
        Ok(())
    }

    fn take_error(
        &mut self,
        page: &mut Page<'_>,
        mut error: Error,
        tally: &[u8],
        index: usize,
    ) -> Result<(), SinkError> {
        let may_be_lost = self.known_pages.get(tally).is_some_and(|page| page.may_be_lost);
        match error.cause() {
            Cause::RolledBack if may_be_lost => {
                self.known_pages.remove(tally);
                page.group_mut()?.0.report.is_set_back = true;
                let message = "the server has lost the last pages, so their entries come again";
                error = Error::new(Cause::Unreachable, message);
            }
            Cause::RolledBack | Cause::Unsupported => return Err(error.into()),
            // A declared key needs the rights to read and to write it, which its commands may not.
            _ => self.hides_keys |= error.code() == Some("NOPERM"),
        }
        _ = page.failed(index, &SinkError::from(error).with_kind(FailureKind::Outage));
        Ok(())
    }
}

#[async_trait]
impl Tallies for Commands {
    async fn open_group(&mut self, job: &str) -> Result<(), SinkError> {
        let routes = self.check_settings().await?;
        // After an outage it is the same run, and must still notice lost pages.
        if self.job != job {
            self.job = job.to_owned();
            self.owner = new_owner()?;
            self.known_pages.clear();
        }
        let policy = EvictionPolicy::ask(&self.context.topology, routes.slot(&self.home)).await?;
        self.context.receipts.check_kept("the group's tally", policy)?;
        Ok(self.check_templates().await?)
    }

    fn copies_to(&self, source: SourceServer<'_>) -> Vec<Vec<u8>> {
        if Arc::ptr_eq(&self.context, source.0) { self.streams_written() } else { Vec::new() }
    }

    async fn place_of(&mut self, entry: &Entry) -> Result<Place, SinkError> {
        let (routes, mut batch) = (self.context.topology.routes().await?, Batch::new());
        if !routes.is_cluster() || (self.build)(entry, &mut batch).is_err() {
            return Ok(None);
        }
        let (home, map) = (routes.slot(&self.home), self.key_map(&batch, true).await?);
        Ok(map.map_or(Some(home), |map| one_slot(&batch, 0..batch.len(), &map, home)))
    }

    async fn fill(&mut self, name: &str, place: Place, spans: &Spans) -> Result<Tally, SinkError> {
        let (context, owner) = (self.context.clone(), self.owner.clone());
        let routes = context.topology.routes().await?;
        let key = self.stored_key("tally", name, place.unwrap_or(routes.slot(&self.home)), &routes);
        let call = self.call(&owner, key, spans);
        let delivery = call.send(&context, self.durability).await?;
        Ok(parse_tally(&delivery, &owner)?.0)
    }
}
