//! Finds the lines that a master confirmed, and may have taken with it in a failover.
//!
//! This is for lines that no cursor or receipt can vouch for. Once a second it notes a master's replication
//! offset, and how many lines were answered by then. Those are safe once every replica has reached that offset.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use verdis::internal::{ask_masters, may_wait, operation_slots};

use super::Masters;
use crate::file::{Chunk, Run};
use crate::time::briefly;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Lines are known by their indexes in the file. It does nothing unless a master has had replicas.
#[derive(Default)]
pub(crate) struct ReplicationWatch(RefCell<State>);

#[derive(Default)]
struct State {
    /// By run id.
    masters: BTreeMap<String, Master>,
    sent: Option<Range<u64>>,
    /// The lines before this one have their verdicts. `answered_at_look` is the same, before the last look.
    answered: u64,
    answered_at_look: u64,
    /// Writes wait for all replicas, so only a fallback leaves some unreplicated.
    is_waiting: bool,
}

struct Master {
    first: Sighting,
    /// What it may have confirmed, and its replicas may lack.
    lines: Option<Range<u64>>,
    /// The lines before the first number are safe once the replicas have reached the second.
    goal: Option<(u64, u64)>,
    most_replicas: usize,
    /// Another master has appeared since this one last answered, so it gets no more lines.
    is_replaced: bool,
}

/// What a master said at one look.
#[derive(Clone)]
struct Sighting {
    history: String,
    was_promoted: bool,
    has_backlog: bool,
    offset: u64,
    /// The offset of each replica that is online.
    replicas: Vec<u64>,
    slots: BTreeSet<u16>,
}

/// The lines that were at risk on the masters that are gone.
pub(crate) struct AtRisk {
    lines: Vec<Range<u64>>,
    /// The slots that have stayed with one master.
    spared: BTreeSet<u16>,
}

impl ReplicationWatch {
    /// Comes before the first line is sent.
    pub(crate) async fn begin(&self, run: &Run, masters: &Masters) {
        if !masters.have_had_replicas() {
            return;
        }
        self.look(run, true).await;
        let is_waiting = run.options.wait_replicas.is_none()
            && briefly(may_wait(&run.client)).await.unwrap_or(false);
        self.0.borrow_mut().is_waiting = is_waiting;
    }

    pub(crate) fn is_active(&self) -> bool {
        !self.0.borrow().masters.is_empty()
    }

    /// Keeps looking while `work` runs.
    pub(crate) async fn during<T>(&self, run: &Run, work: impl Future<Output = T>) -> T {
        let looks = async {
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                self.look(run, false).await;
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            never = looks, if self.is_active() => never,
        }
    }

    pub(crate) fn note_sent(&self, lines: Range<u64>) {
        let state = &mut *self.0.borrow_mut();
        // A job can go back to earlier lines.
        state.answered = state.answered.min(lines.start);
        state.answered_at_look = state.answered_at_look.min(lines.start);
        widen(&mut state.sent, &lines);
        for master in state.masters.values_mut().filter(|master| !master.is_replaced) {
            widen(&mut master.lines, &lines);
            master.goal.take_if(|(answered, _)| *answered > lines.start);
        }
    }

    pub(crate) fn note_answered(&self, before: u64) {
        self.0.borrow_mut().answered = before;
    }

    /// A master that does not answer counts as gone, since its replica may be about to take over.
    pub(crate) async fn end(&self, run: &Run) -> Option<AtRisk> {
        if !self.is_active() {
            return None;
        }
        let now = self.look(run, true).await;
        let state = self.0.borrow();
        let has_waited = state.is_waiting && run.client.stats().replica_fallbacks == 0;
        let mut at_risk = AtRisk { lines: Vec::new(), spared: BTreeSet::new() };
        for (id, Master { first, lines, most_replicas, .. }) in &state.masters {
            let can_fail_over = first.has_backlog || *most_replicas > 0;
            let is_safe = has_waited && !first.replicas.is_empty();
            match now.get(id).filter(|now| first.is_continued_by(now)) {
                Some(now) => at_risk.spared.extend(first.slots.intersection(&now.slots)),
                None if can_fail_over && !is_safe => at_risk.lines.extend(lines.clone()),
                None => {}
            }
        }
        (!at_risk.lines.is_empty()).then_some(at_risk)
    }

    async fn look(&self, run: &Run, wants_slots: bool) -> BTreeMap<String, Sighting> {
        {
            let state = &mut *self.0.borrow_mut();
            state.answered_at_look = state.answered;
        }
        let asked = async {
            let has_slots = wants_slots && run.client.is_cluster().await.unwrap_or(false);
            let commands: [&[&str]; 2] = [&["INFO"], &["CLUSTER", "NODES"]];
            ask_masters(&run.client, &commands[..=usize::from(has_slots)]).await
        };
        let answers = briefly(asked).await.unwrap_or_default();
        let now = answers.iter().filter_map(|texts| Sighting::parse(&texts.concat())).collect();
        self.0.borrow_mut().take_in(&now);
        now
    }
}

impl State {
    fn take_in(&mut self, now: &BTreeMap<String, Sighting>) {
        let has_newcomer = now.keys().any(|id| !self.masters.contains_key(id));
        for (id, seen) in now {
            // One that comes later has its slots from another master.
            let slots = if self.sent.is_none() { seen.slots.clone() } else { BTreeSet::new() };
            self.masters.entry(id.clone()).or_insert_with(|| Master {
                first: Sighting { slots, ..seen.clone() },
                lines: self.sent.clone(),
                goal: None,
                most_replicas: 0,
                is_replaced: false,
            });
        }
        for (id, master) in &mut self.masters {
            let Some(seen) = now.get(id) else {
                master.is_replaced |= has_newcomer;
                continue;
            };
            if let (true, Some(sent)) = (std::mem::take(&mut master.is_replaced), &self.sent) {
                widen(&mut master.lines, sent);
            }
            if master.first.is_continued_by(seen) {
                master.advance(seen, self.answered_at_look);
            }
        }
    }
}

impl Master {
    fn advance(&mut self, seen: &Sighting, answered: u64) {
        self.most_replicas = self.most_replicas.max(seen.replicas.len());
        // A replica that has left can still be promoted.
        let slowest =
            seen.replicas.iter().min().filter(|_| seen.replicas.len() == self.most_replicas);
        let reached = self.goal.take_if(|(_, offset)| slowest.is_some_and(|own| *own >= *offset));
        if let (Some((safe, _)), Some(lines)) = (reached, &mut self.lines) {
            lines.start = lines.start.max(safe);
        }
        self.goal.get_or_insert((answered, seen.offset));
    }
}

impl Sighting {
    /// Takes the answers to INFO and CLUSTER NODES. `None` unless they are a master's.
    fn parse(text: &str) -> Option<(String, Self)> {
        let fields: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once(':')).collect();
        let field = |name| fields.get(name).copied().unwrap_or_default();
        let online = fields.values().filter(|value| value.contains("state=online"));
        let offset = |value: &&str| {
            value.split(',').find_map(|part| part.strip_prefix("offset=")?.parse::<u64>().ok())
        };
        let own = text.lines().find(|line| line.contains(" myself,")).unwrap_or_default();
        let slots = own.split(' ').skip(8).filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        });
        let seen = Self {
            history: field("master_replid").to_owned(),
            was_promoted: field("master_replid2").contains(|digit| digit != '0'),
            has_backlog: field("repl_backlog_active") == "1",
            offset: field("master_repl_offset").parse().unwrap_or(u64::MAX),
            replicas: online.filter_map(offset).collect(),
            slots: slots.flatten().collect(),
        };
        (field("role") == "master").then(|| (field("run_id").to_owned(), seen))
    }

    /// A master also takes a new replication id when its first replica comes, and long after its last has gone.
    fn is_continued_by(&self, now: &Self) -> bool {
        self.history == now.history || !now.was_promoted
    }
}

impl AtRisk {
    /// The places of the chunk's lines that are among them.
    pub(crate) async fn places(&self, run: &Run, chunk: &Chunk) -> Vec<usize> {
        let is_in_range =
            |place| self.lines.iter().any(|lines| lines.contains(&chunk.index_of(place)));
        let units = Vec::from_iter(chunk.units().filter(|unit| is_in_range(unit.start)));
        if units.is_empty() || chunk.is_select() {
            return Vec::new();
        }
        let slots = match self.spared.is_empty() {
            true => Vec::new(),
            false => operation_slots(&run.client, &chunk.batch).await.unwrap_or_default(),
        };
        let is_spared = |unit: &Range<usize>| {
            slots.get(chunk.lines[unit.start].index).is_some_and(|slot| self.spared.contains(slot))
        };
        units.into_iter().filter(|unit| !is_spared(unit)).flatten().collect()
    }
}

fn widen(range: &mut Option<Range<u64>>, by: &Range<u64>) {
    let own = range.get_or_insert(by.clone());
    *own = own.start.min(by.start)..own.end.max(by.end);
}
