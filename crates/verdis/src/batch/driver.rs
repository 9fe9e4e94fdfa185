//! Carries out, with Tokio, what the [`Machine`] decides.
//!
//! All state changes happen between awaits, so its futures can be dropped and called again.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::machine::{Action, Connected, Machine, Need, Policy, ScriptTerms, Wanted};
use super::record::{is_recording, record};
use super::survey::{Map, survey};
use super::{Batch, Report, conclude};
use crate::connection::{Connection, Delivery, Pending, Purpose, after};
use crate::context::{Context, pop};
use crate::receipt::Baseline;
use crate::session::driver::{Order, Submitted};
use crate::topology::{Lease, Node, Routes};
use crate::verdict::{Cause, Error};

/// How long one reading of the server's clock serves for first copies.
const TERMS_LAST: Duration = Duration::from_millis(100);

pub(crate) struct BatchDriver {
    context: Arc<Context>,
    machine: Machine<Map>,
    /// By the machine's channel numbers.
    channels: Vec<Option<ChannelConnection>>,
    flights: VecDeque<Pending>,
    submitted: VecDeque<Submitted>,
    /// The driver's name with the session, and where the session notes that it has given up on it.
    caller: Option<(u64, Arc<OnceLock<Error>>)>,
}

struct ChannelConnection {
    node: Arc<Node>,
    connection: Arc<Connection>,
    lease: Option<Lease>,
}

impl BatchDriver {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        let machine = Machine::new(Policy {
            window: context.topology.settings.window,
            retry: context.topology.configured_retry,
            default_database: context.topology.default_database(),
            receipts: context.receipts.clone(),
            audit: context.audit.clone(),
            is_exactly_once: context.exactly_once,
            actor: context.actor.clone(),
        });
        Self {
            context,
            machine,
            channels: Vec::new(),
            flights: VecDeque::new(),
            submitted: VecDeque::new(),
            caller: None,
        }
    }

    /// `is_only` unless other batches go through this driver too.
    pub(crate) fn push(&mut self, mut batch: Batch, is_only: bool) {
        batch.resolve_scripts(&self.context.scripts);
        // The server may lack one batch's script and have the next one's. Only a cursor keeps the order then.
        if !is_only && batch.link.is_none() {
            batch.pasted = None;
        }
        self.machine.push(batch, self.context.ids.next());
    }

    /// Goes on with a batch that the short cut has sent on `connection`.
    pub(super) fn take_over(
        &mut self,
        batch: Batch,
        (routes, connection): (Arc<Routes>, Arc<Connection>),
        delivery: &Delivery,
    ) {
        let node = routes.owner(0).clone();
        self.channels.push(Some(ChannelConnection { node, connection, lease: None }));
        let map = Map { context: self.context.clone(), routes };
        self.machine.take_over(batch, self.context.ids.next(), map, delivery);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.machine.is_full()
    }

    /// Sends what the window allows, without waiting for replies.
    pub(crate) async fn start(&mut self) {
        while self.machine.is_fresh() {
            match self.poll() {
                Need::Delivery | Need::Results | Need::Nothing => break,
                need => _ = self.meet(need).await,
            }
        }
    }

    /// The report of the oldest batch, or `None` if there is no batch.
    pub(crate) async fn next(&mut self) -> Option<Report> {
        loop {
            match self.report_or_need() {
                Ok(report) => return report,
                Err(need) => _ = self.meet(need).await,
            }
        }
    }

    /// As [`next`](Self::next), but it abandons the batch after `limit` without progress.
    pub(super) async fn next_within(&mut self, limit: Duration) -> Option<Report> {
        let mut deadline = after(Instant::now(), limit);
        loop {
            let need = match self.report_or_need() {
                Ok(report) => return report,
                Err(need) => need,
            };
            // Cut short, connecting and loading the command table would begin again with each call.
            let is_setup = matches!(need, Need::Survey(_) | Need::Connection(_));
            let has_progressed = if is_setup && self.machine.is_fresh() {
                Ok(self.meet(need).await)
            } else {
                tokio::time::timeout_at(deadline.into(), self.meet(need)).await
            };
            match has_progressed {
                Ok(true) => deadline = after(Instant::now(), limit),
                Ok(false) => {}
                Err(_) => {
                    self.abandon();
                    let mut report = self.next().await?;
                    report.ledger.replace_cause(Cause::Cancelled, Cause::Timeout);
                    return Some(report);
                }
            }
        }
    }

    fn report_or_need(&mut self) -> Result<Option<Report>, Need<Arc<Node>>> {
        let need = self.poll();
        if let Some(mut report) = self.machine.take_report() {
            self.flush();
            conclude(&self.context, &mut report);
            return Ok(Some(report));
        }
        match need {
            Need::Nothing => Ok(None),
            Need::Delivery if self.flights.is_empty() => Ok(None),
            need => Err(need),
        }
    }

    /// Sends nothing more. What has started to leave still gets its verdict.
    pub(crate) fn stop(&mut self) {
        self.machine.stop();
        // Newest first, so that no command leaves after one that was withdrawn.
        self.flights.iter().rev().for_each(Pending::withdraw);
        self.submitted.iter_mut().for_each(Submitted::withdraw);
    }

    /// Stops, and waits for no reply. Every batch then has its report at once.
    pub(crate) fn abandon(&mut self) {
        self.stop();
        for pending in self.flights.drain(..) {
            self.machine.delivered(&pending.abandon());
        }
        for submitted in self.submitted.drain(..) {
            self.machine.results_came(&submitted.abandon());
        }
        // Replies may still be due on them.
        self.channels.iter_mut().flatten().for_each(|held| held.lease = None);
    }

    fn poll(&mut self) -> Need<Arc<Node>> {
        let need = self.machine.poll(Instant::now());
        self.carry_out();
        need
    }

    fn flush(&mut self) {
        self.machine.flush();
        self.carry_out();
    }

    fn carry_out(&mut self) {
        while let Some(action) = self.machine.next_action() {
            let held = |channel: usize| self.channels.get(channel)?.as_ref();
            let connection = |channel| held(channel).map(|held| &held.connection);
            let routes = || self.context.topology.current_routes();
            match action {
                Action::Send(channel, segment) => {
                    self.flights.extend(connection(channel).map(|open| open.send(segment)));
                }
                Action::Submit { batch, ops, database } => self.submit(batch, ops, database),
                Action::ApplyRefusal(channel, refusal) => {
                    if let (Some(held), Some(routes)) = (held(channel), routes()) {
                        self.context.topology.apply_refusal(&routes, &held.node, &refusal);
                    }
                }
                Action::DistrustMap => self.context.topology.distrust_routes(),
                Action::Retire(channel) => {
                    if let Some(open) = connection(channel) {
                        open.retire();
                    }
                }
                Action::ForgetServerState(channel) => {
                    if let Some(open) = connection(channel) {
                        open.forget_snapshot();
                    }
                }
                Action::NoteScript { channel, is_loaded } => {
                    if let Some(open) = connection(channel) {
                        open.note_script(is_loaded);
                    }
                }
                Action::CloseChannels => self.release_leases(),
            }
        }
    }

    fn submit(&mut self, batch: u64, ops: std::ops::Range<usize>, database: i64) {
        // The survey has found the rules.
        let Some(rules) = self.context.known_rules() else { return };
        let is_halted = self.caller.as_ref().is_some_and(|(_, halt)| halt.get().is_some());
        if let Some(pop) = self.machine.batch(batch).pop(ops.start).filter(|_| !is_halted) {
            let (command, key) = (pop.wire().clone(), &pop.sources()[0]);
            return self.submitted.push_back(pop::submit(
                self.context.clone(),
                database,
                command,
                key,
            ));
        }
        let number = self.context.ids.next();
        let (caller, halt) = self.caller.get_or_insert_with(|| (number, Arc::default())).clone();
        let order =
            Order { caller, halt: Some(halt), ..self.machine.batch(batch).order(ops, number) };
        self.submitted.push_back(self.context.sessions.submit(rules, database, order));
    }

    fn release_leases(&mut self) {
        self.channels.drain(..).flatten().filter_map(|held| held.lease).for_each(Lease::release);
    }

    /// Returns whether the batch has come closer to its end, and has not just been refused or cut.
    async fn meet(&mut self, need: Need<Arc<Node>>) -> bool {
        let context = self.context.clone();
        match need {
            Need::Survey(number) => {
                let survey = survey(&context, self.machine.batch(number)).await;
                self.machine.surveyed(number, survey);
                return true;
            }
            Need::Keys(number) => {
                let keys = self.machine.batch(number).key_map(&context.topology).boxed().await.ok();
                self.machine.keys_found(number, keys);
            }
            Need::Connection(wanted) => {
                let connected = self.connect(&wanted).await;
                let is_progress = connected.is_ok() && self.machine.is_fresh();
                self.machine.connected(wanted.channel, connected);
                return is_progress;
            }
            Need::Time(moment) => self.wait(tokio::time::sleep_until(moment.into())).await,
            Need::Round(moment) => {
                if moment > Instant::now() {
                    tokio::time::sleep_until(moment.into()).await;
                }
                let routes = context.topology.routes().await.ok();
                self.machine.start_round(routes.map(|routes| Map { context, routes }));
            }
            Need::Results => {
                if let Some(submitted) = self.submitted.front_mut() {
                    let results = submitted.await;
                    self.submitted.pop_front();
                    self.machine.results_came(&results);
                    return true;
                }
            }
            Need::Delivery => {
                if let Some(pending) = self.flights.front_mut() {
                    let delivery = pending.await;
                    self.flights.pop_front();
                    self.machine.delivered(&delivery);
                    return self.machine.is_fresh();
                }
            }
            Need::Nothing => {}
        }
        false
    }

    /// Awaits `step`. If that takes time, what is ready leaves first.
    async fn wait<T>(&mut self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        if let Some(result) = step.as_mut().now_or_never() {
            return result;
        }
        self.flush();
        step.await
    }

    async fn connect(&mut self, wanted: &Wanted<Arc<Node>>) -> Result<Connected, Error> {
        let Wanted { channel, node, kind, .. } = wanted;
        self.channels.resize_with(self.channels.len().max(channel + 1), || None);
        let held = self.channels[*channel].as_ref().map(|held| held.connection.clone());
        let connection = match held.filter(|open| !wanted.may_replace || open.is_usable()) {
            Some(connection) => connection,
            None => {
                let (connection, lease) = if kind.is_leased {
                    let lease =
                        self.wait(node.lease(Purpose::database(kind.database)).boxed()).await?;
                    (lease.connection.clone(), Some(lease))
                } else {
                    (self.wait(node.shared(kind.database)).await?, None)
                };
                self.channels[*channel] = Some(ChannelConnection {
                    node: node.clone(),
                    connection: connection.clone(),
                    lease,
                });
                connection
            }
        };
        let mut connected =
            Connected { is_script_loaded: connection.has_script(), ..Connected::default() };
        if wanted.multi {
            connected.multi = Some(self.wait(connection.probe_multi().boxed()).await?.map(drop));
        }
        if wanted.script_terms {
            let snapshot = self.wait(connection.snapshot().boxed()).await?;
            if wanted.has_user_ids {
                self.context.receipts.check_kept("its receipt", snapshot.policy)?;
            }
            let receipts = self.context.receipts_for(wanted.are_ids_private);
            connected.script_terms = Some(ScriptTerms {
                receipts_last: receipts.ttl,
                baseline: Arc::new(Baseline::new(&receipts, [&*snapshot].into_iter())),
                expires: Instant::now() + TERMS_LAST.min(self.context.receipts.ttl / 4),
                has_all_keys: snapshot.has_all_keys,
                min_replicas: snapshot.min_replicas,
            });
        }
        Ok(connected)
    }
}

impl Drop for BatchDriver {
    fn drop(&mut self) {
        if self.flights.is_empty() {
            self.release_leases();
        }
        self.stop();
        if is_recording() {
            self.abandon();
            self.machine.poll(Instant::now());
            while let Some(report) = self.machine.take_report() {
                record(&self.context, &report);
            }
        }
    }
}
