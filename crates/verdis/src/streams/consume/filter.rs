//! Keeps a wrong filter from costing a group its entries, since what it leaves out is acknowledged.
//!
//! The stream's server has a record of the group's filter, and a consumer with another is refused. So
//! is one whose filter names a field that no entry has. The record also holds the group's order, which
//! a single consumer without it would break.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use percent_encoding::percent_encode;
use serde::Serialize;

use super::builder::ConsumerSettings;
use super::consumer::Consumer;
use super::group::script_call;
use crate::connection::Request;
use crate::receipt::Script;
use crate::streams::entry::{ESCAPED, Entry, StreamId, shown};
use crate::streams::sink::RunOptions;
use crate::streams::sink::tally::Span;
use crate::verdict::{Cause, Error};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("filter.lua")));

const RECORD: &str = "tally-filter";
/// A consumer without a filter loses nothing, so it need not ask before each page.
const CHECK_UNFILTERED_EVERY: Duration = Duration::from_secs(1);
/// Nothing says how large the entries are, so a read is kept short.
const PAGE: usize = 256;

pub(super) struct GroupFilter {
    /// Empty if there is no filter.
    identity: String,
    /// The field of `order_by`, percent-encoded. Empty if there is none.
    order: String,
    /// The fields that it names, and that no entry is known to have had.
    unseen: Vec<Vec<u8>>,
    /// This user may not use the records, and the consumer has no need of them.
    is_denied: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum FilterStep {
    /// Stores the filter if the group has none.
    Join,
    /// Also replaces the filter or the order, as the settings ask.
    Change,
    /// Notes that entries have had all its fields.
    Confirm,
    /// Removes a filter that was never confirmed, so that the corrected one is not refused.
    Withdraw,
}

#[derive(Serialize)]
struct Header<'a> {
    step: FilterStep,
    group: &'a str,
    filter: &'a str,
    order: &'a str,
    changes_filter: bool,
    changes_order: bool,
}

impl GroupFilter {
    pub(super) fn new(options: &RunOptions) -> Self {
        Self {
            identity: options.filter.identity_if_any(),
            order: percent_encode(options.order_by.as_deref().unwrap_or_default(), ESCAPED)
                .to_string(),
            unseen: options.filter.fields(),
            is_denied: false,
        }
    }

    fn see(&mut self, entry: &Entry) {
        self.unseen.retain(|name| !matches!(entry.lookup(name), Ok(Some(_))));
    }
}

impl Consumer {
    /// Refuses a wrong filter, or makes it the group's. `missing` are the streams without the group.
    pub(super) async fn join_with_filter(&mut self, missing: &[usize]) -> Result<(), Error> {
        let ConsumerSettings { changes_filter, changes_order, .. } = self.settings;
        // All that can be refused comes before the first record is written.
        for stream in (0..self.streams.len()).filter(|stream| !missing.contains(stream)) {
            let Some(record) = self.read_record(stream).await? else { continue };
            if !changes_filter || record.filter == self.filter.identity {
                self.accept_filter(&record)?;
            }
            if !changes_order {
                self.accept_order(&record)?;
            }
        }
        for stream in 0..self.streams.len() {
            let source = &self.streams[stream];
            if !self.filter.unseen.is_empty() && source.position < StreamId::MAX {
                let waiting = Span { after: source.position, through: StreamId::MAX };
                let entries = source.group.peek(&[waiting], PAGE).await?;
                self.check_fields(&entries).await?;
            }
        }
        for stream in 0..self.streams.len() {
            let step =
                if changes_filter || changes_order { FilterStep::Change } else { FilterStep::Join };
            let record = self.write_record(stream, step, missing.contains(&stream)).await?;
            self.accept(record.as_ref())?;
        }
        Ok(())
    }

    /// Comes before the first `len` ready entries are handed over, and any of them is acknowledged.
    pub(super) async fn check_filter(&mut self, stream: usize, len: usize) -> Result<(), Error> {
        if !self.filter.unseen.is_empty() {
            let page =
                Vec::from_iter(self.pending.ready.iter().take(len).map(|held| held.entry.clone()));
            if let Err(error) = self.check_fields(&page).await {
                for stream in (0..self.streams.len()).filter(|_| error.cause() == Cause::Invalid) {
                    _ = self.write_record(stream, FilterStep::Withdraw, false).await;
                }
                return Err(error);
            }
        }
        let has_filter = !self.filter.identity.is_empty();
        if !has_filter && Instant::now() < self.streams[stream].next_filter_check {
            return Ok(());
        }
        let mut record = self.read_record(stream).await?;
        if record.is_none() {
            record = self.write_record(stream, FilterStep::Join, false).await?;
        }
        self.accept(record.as_ref())?;
        if has_filter
            && self.filter.unseen.is_empty()
            && record.is_some_and(|record| !record.is_checked)
        {
            self.write_record(stream, FilterStep::Confirm, false).await?;
        }
        self.streams[stream].next_filter_check = Instant::now() + CHECK_UNFILTERED_EVERY;
        Ok(())
    }

    fn accept(&mut self, record: Option<&FilterRecord>) -> Result<(), Error> {
        let Some(record) = record else { return Ok(()) };
        self.accept_filter(record)?;
        self.accept_order(record)
    }

    fn accept_order(&self, record: &FilterRecord) -> Result<(), Error> {
        let difference = match (record.order.as_str(), self.filter.order.as_str()) {
            (theirs, own) if theirs == own => return Ok(()),
            ("", _) => "the group runs without an order, and this consumer has one".to_owned(),
            (theirs, "") => format!("the group is ordered by {theirs}, and this consumer is not"),
            (theirs, own) => {
                format!("the group is ordered by {theirs}, and this consumer by {own}")
            }
        };
        Err(Error::invalid(format_args!(
            "{difference}, so entries would apply out of order; give all its consumers the same --order-by, or change the group's with --change-order (`change_order` in a program)"
        )))
    }

    fn accept_filter(&mut self, record: &FilterRecord) -> Result<(), Error> {
        let difference = match (record.filter.as_str(), self.filter.identity.as_str()) {
            (theirs, own) if theirs == own => {
                // A stream that is trimmed may have no entry with a rare field just now.
                if record.is_checked {
                    self.filter.unseen.clear();
                }
                return Ok(());
            }
            ("", _) => "the group has no filter, and this consumer has one",
            (_, "") => "the group has a filter, and this consumer has none",
            _ => "the group has another filter",
        };
        Err(Error::invalid(format_args!(
            "{difference}, so entries that one consumer wants would be acknowledged by another; give each filter its own group, or change the group's with --change-filter (`change_filter` in a program)"
        )))
    }

    /// Fails if the filter leaves out one of `entries`, and names a field that the streams lack.
    async fn check_fields(&mut self, entries: &[Entry]) -> Result<(), Error> {
        entries.iter().for_each(|entry| self.filter.see(entry));
        let options = &self.run.options;
        if self.filter.unseen.is_empty()
            || !entries.iter().any(|entry| options.filter.leaves_out(entry))
        {
            return Ok(());
        }
        for source in &self.streams {
            let through =
                source.group.look().await?.map_or(StreamId::MIN, |found| found.0.last_generated);
            let mut after = StreamId::MIN;
            while after < through && !self.filter.unseen.is_empty() {
                let entries = source.group.peek(&[Span { after, through }], PAGE).await?;
                entries.iter().for_each(|entry| self.filter.see(entry));
                after = entries.last().map_or(through, Entry::id);
            }
        }
        let Some(name) = self.filter.unseen.first() else { return Ok(()) };
        let name = shown(name);
        Err(Error::invalid(format_args!(
            "no entry has a field {name}, which the filter names, and what it leaves out would be acknowledged; if that is not misspelt, add --optional {name} (`optional` in a program)"
        )))
    }

    async fn read_record(&mut self, stream: usize) -> Result<Option<FilterRecord>, Error> {
        let key = self.streams[stream].group.record_key(RECORD, None).await?;
        let request = Request::on_key("HMGET", &key, &[&"format", &"filter", &"checked", &"order"]);
        self.ask_for_record(stream, &request).await
    }

    async fn write_record(
        &mut self,
        stream: usize,
        step: FilterStep,
        lacks_group: bool,
    ) -> Result<Option<FilterRecord>, Error> {
        // Two keys cannot be named while their slot migrates, so the stream is left out if it can be.
        let names_stream = lacks_group && self.read_record(stream).await?.is_some();
        let group = &self.streams[stream].group;
        let key = group.record_key(RECORD, None).await?;
        let keys = [key.as_slice(), &group.key];
        let header = Header {
            step,
            group: &group.name,
            filter: &self.filter.identity,
            order: &self.filter.order,
            changes_filter: self.settings.changes_filter,
            changes_order: self.settings.changes_order,
        };
        let request = script_call(&SCRIPT, &keys[..1 + usize::from(names_stream)], &header);
        self.ask_for_record(stream, &request).await
    }

    async fn ask_for_record(
        &mut self,
        stream: usize,
        request: &Request,
    ) -> Result<Option<FilterRecord>, Error> {
        if self.filter.is_denied {
            return Ok(None);
        }
        let delivery = self.streams[stream].group.ask(request).await?;
        if delivery.errors().any(|line| line.starts_with(b"NOPERM")) {
            let ConsumerSettings { changes_filter, changes_order, .. } = self.settings;
            let is_plain = self.filter.identity.is_empty() && self.filter.order.is_empty();
            if is_plain && !changes_filter && !changes_order {
                self.filter.is_denied = true;
                return Ok(None);
            }
            let problem = "this user may not check that the group's consumers have the same filter and order (NOPERM); allow HMGET, HSET and HDEL on the keys verdis:tally*";
            return Err(Error::new(Cause::Denied, problem).with_code("NOPERM"));
        }
        let mut fields = Error::check("the group's filter", delivery.replies().next())?.elements();
        let [format, filter, checked, order] =
            [(); 4].map(|()| fields.next().and_then(|field| field.as_str()));
        match format {
            None => Ok(None),
            Some("1") => Ok(Some(FilterRecord {
                filter: filter.unwrap_or_default().to_owned(),
                order: order.unwrap_or_default().to_owned(),
                is_checked: checked == Some("1"),
            })),
            Some(_) => Err(Error::invalid(
                "the group's filter was stored by a newer Verdis; upgrade this one",
            )),
        }
    }
}

/// What the server has stored of a group's filter.
struct FilterRecord {
    filter: String,
    order: String,
    is_checked: bool,
}
