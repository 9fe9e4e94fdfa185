//! Checks the settings, opens the sink and finds or makes the groups. No entry is taken here.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::builder::{ConsumerSettings, DeadLetter};
use super::consumer::Consumer;
use super::filter::GroupFilter;
use super::group::{Group, name_of};
use super::intake::GroupStream;
use super::lease::{Lease, Member};
use super::ordered::StreamOrder;
use super::pending::{PendingEntries, RetryRules};
use super::renewer::ClaimRenewer;
use super::restore::CountRecord;
use super::{Consume, Summary};
use crate::streams::entry::{Naming, SinkError, StreamId};
use crate::streams::sink::tally::SourceServer;
use crate::streams::sink::{Opening, RunState, Sink, StopSignal};
use crate::streams::waiter::Waiter;
use crate::template::parts::OWN_STREAM;
use crate::verdict::{Cause, Error};

const MAX_NAME_BYTES: usize = 1024;
/// The pause between two tries of an entry grows up to `claim_after`, within these bounds.
const SHORTEST_RETRY_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(10);

impl Consume {
    pub(super) async fn start(
        self,
        sink: &mut impl Sink,
        end_of_grace: StopSignal,
    ) -> Result<Consumer, Error> {
        self.check(sink)?;
        let context = self.options.context.clone();
        let consumer = self.settings.consumer.clone();
        let consumer = consumer.unwrap_or_else(|| format!("verdis-{:016x}", context.ids.next()));
        let groups = self.groups(&consumer);
        let leases = self.leases();
        let Self { options, settings } = self;
        let source = options.rule.source.clone();
        let job = name_of([Some(b"group"), Some(settings.group.as_bytes()), source.as_deref()]);
        let streams = groups.iter().enumerate().map(|(index, group)| {
            let tally = name_of([Some(group.name.as_bytes()), Some(&group.key), source.as_deref()]);
            GroupStream::new(group.clone(), tally, leases.get(index).cloned().map(StreamOrder::new))
        });
        let streams = streams.collect();
        let pending = PendingEntries::new(RetryRules {
            max_deliveries: settings.max_deliveries,
            has_dead_letter: settings.dead_letter.is_some(),
            longest_pause: settings.claim_after.clamp(SHORTEST_RETRY_PAUSE, LONGEST_RETRY_PAUSE),
            outage_threshold: options.outage_threshold(),
            order_by: options.order_by.clone(),
        });
        let mut consumer = Consumer {
            filter: GroupFilter::new(&options),
            summary: Summary::new(consumer, &settings.keys),
            waiter: Waiter::new(context.clone()),
            renewer: ClaimRenewer::start(context, groups, leases, settings.claim_after)?,
            room: options.concurrency,
            run: RunState::new(options, sink.keeps_checkpoint()),
            settings,
            job,
            streams,
            pending,
            next_stream: 0,
            is_sink_open: true,
            partly_applied: 0,
            handed_over: None,
            counts: CountRecord::default(),
            is_refunded: false,
        };
        tokio::select! {
            biased;
            joined = consumer.join(sink) => joined?,
            () = end_of_grace => return Err(Cause::Cancelled.into()),
        }
        Ok(consumer)
    }

    /// One for each stream, if it keeps an order.
    fn leases(&self) -> Vec<Arc<Lease>> {
        let (context, settings) = (&self.options.context, &self.settings);
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let token = format!("{started:015}-{:016x}", context.ids.next());
        let lease = |index| {
            let member = Member { token: token.clone(), index, drains: settings.drains };
            Arc::new(Lease::new(member, settings.claim_after))
        };
        let streams = if self.options.order_by.is_some() { settings.keys.len() } else { 0 };
        (0..streams).map(lease).collect()
    }

    pub(super) fn groups(&self, consumer: &str) -> Vec<Group> {
        let (keys, rule) = (&self.settings.keys, &self.options.rule);
        let groups = keys.iter().enumerate().map(|(index, key)| Group {
            topology: self.options.context.topology.clone(),
            prefix: self.options.context.receipts.prefix.clone(),
            key: key.clone(),
            name: self.settings.group.clone(),
            consumer: consumer.to_owned(),
            predecessor: None,
            has_joined: false,
            reads_by_script: false,
            naming: match keys.len() {
                1 => Naming::only(rule, key),
                _ => Naming::one_of_many(rule, key, index),
            },
        });
        groups.collect()
    }

    pub(super) fn check(&self, sink: &mut impl Sink) -> Result<(), Error> {
        let ConsumerSettings { keys, group, consumer, dead_letter, .. } = &self.settings;
        let is_bad_name = |name: &String| name.is_empty() || name.len() > MAX_NAME_BYTES;
        let source = SourceServer(&self.options.context);
        let written = sink.tallies().map(|sink| sink.copies_to(source)).unwrap_or_default();
        let problem = if keys.is_empty() {
            "there is no stream to consume"
        } else if is_bad_name(group) || consumer.as_ref().is_some_and(is_bad_name) {
            "the name of a group or consumer must have 1 to 1,024 bytes"
        } else if self.options.order_by.as_ref().is_some_and(Vec::is_empty) {
            "the field to order by has no name"
        } else if matches!(dead_letter, Some(DeadLetter::Stream(key)) if keys.contains(key)) {
            "the dead letter is a stream that is consumed, so a bad entry would come back for ever"
        } else if sink.keeps_checkpoint() && sink.tallies().is_none() {
            "this sink keeps a replay's checkpoint, which cannot say which entries of a group have applied"
        } else if sink.keeps_checkpoint() && self.options.concurrency > 1 {
            "an exactly-once sink commits a page at a time, and takes no concurrency"
        } else if written.iter().any(|key| keys.contains(key) || key == OWN_STREAM) {
            "the target is a stream that is consumed, so each entry would come back for ever"
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}

impl Consumer {
    pub(super) async fn open_sink(&mut self, sink: &mut impl Sink) -> Result<(), SinkError> {
        let job = &self.job;
        if let Some(tallies) = sink.tallies() {
            return tallies.open_group(job).await;
        }
        let opening = Opening {
            job,
            is_resumable: false,
            mark: None,
            was_interrupted: true,
            is_read_once: true,
            known: None,
        };
        sink.open(&opening).await.map(drop)
    }

    /// All that can be refused comes before the first group is made.
    async fn join(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        let mut missing = Vec::new();
        for (index, source) in self.streams.iter_mut().enumerate() {
            let (stream, position) = source.group.find(self.settings.drains).await?;
            if stream.is_none() && source.group.key.contains(&b'*') {
                return Err(Error::invalid(
                    "there is no such key, and a consumer takes no pattern; list the streams, or create this one first",
                ));
            }
            let stream = stream.as_ref();
            let head = stream.map_or(StreamId::MIN, |stream| stream.head().previous());
            source.position = position.unwrap_or(head);
            if self.settings.drains {
                source.drain_through = stream.map(|stream| stream.last_generated);
            }
            if position.is_none() {
                missing.push((index, stream.and_then(|stream| stream.added_before_head())));
            }
        }
        if let Some(DeadLetter::Stream(key)) = &self.settings.dead_letter {
            let dead = Group { key: key.clone(), ..self.streams[0].group.clone() };
            let refused =
                |error: Error| Error::new(error.cause(), format_args!("the dead letter: {error}"));
            dead.look().await.map_err(refused)?;
        }
        self.open_sink(sink).await.map_err(SinkError::at_start)?;
        self.join_with_filter(&Vec::from_iter(missing.iter().map(|missing| missing.0))).await?;
        for (index, read) in missing {
            let GroupStream { group, position, .. } = &self.streams[index];
            if group.create(*position, read).await? {
                (self.settings.on_notice)(super::Notice::GroupCreated { stream: &group.key });
            }
        }
        self.streams.iter_mut().for_each(|source| source.group.has_joined = true);
        if self.settings.drains {
            // The budget is longer where a failover may have to be waited for.
            let budget = self.run.options.context.topology.retry().longest();
            self.settings.outage_limit.get_or_insert(budget.max(Duration::from_secs(30)));
        }
        Ok(())
    }
}
