//! Finds, in a log of requests, the writes that never arrived and the pops whose reply nobody got. No I/O.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::FindingKind;
use super::effect::{Effect, is_overwriting, is_repeatable};
use super::request::{LoggedRequest, Role};

/// A kind, whether it is likely, and the request.
type Loss<'a> = (FindingKind, bool, &'a LoggedRequest);

/// A write that a fault kept from the server.
struct Dropped<'a> {
    entry: &'a LoggedRequest,
    /// The keys that its transaction had watched.
    watched: Vec<u64>,
}

/// Requests, by what became of them.
#[derive(Default)]
struct Outcomes<'a> {
    /// Those that reached the server, in a MULTI together with their EXEC.
    arrived: Vec<&'a LoggedRequest>,
    dropped: Vec<Dropped<'a>>,
    /// Pops that took something, and whose reply was withheld.
    unheard: Vec<&'a LoggedRequest>,
}

#[derive(Default)]
struct OpenTransaction<'a> {
    watched: Vec<u64>,
    queued: Option<Vec<&'a LoggedRequest>>,
}

/// `faults` has the connections whose losses count.
pub(super) fn find<'a>(
    entries: &'a [LoggedRequest],
    faults: &HashMap<u64, Duration>,
) -> Vec<Loss<'a>> {
    if faults.is_empty() {
        return Vec::new();
    }
    let outcomes = Outcomes::of(entries, faults);
    let arrivals = Arrivals::of(&outcomes.arrived);
    let writes = outcomes.dropped.iter().filter_map(|dropped| {
        Some((FindingKind::LostWrite, arrivals.judge_write(dropped)?, dropped.entry))
    });
    let pops = outcomes
        .unheard
        .iter()
        .filter_map(|pop| Some((FindingKind::LostPop, arrivals.judge_pop(pop)?, *pop)));
    writes.chain(pops).collect()
}

impl<'a> Outcomes<'a> {
    fn of(entries: &'a [LoggedRequest], faults: &HashMap<u64, Duration>) -> Self {
        let mut outcomes = Self::default();
        let mut connections = HashMap::<u64, OpenTransaction<'a>>::new();
        for entry in entries {
            let connection = connections.entry(entry.connection).or_default();
            match (entry.request.role, &mut connection.queued) {
                (Role::Multi, None) => connection.queued = Some(Vec::new()),
                (Role::Exec, Some(queued)) => {
                    let queued = std::mem::take(queued);
                    outcomes.add(&queued, entry, &std::mem::take(connection).watched);
                }
                (Role::Discard, _) | (Role::Unwatch, None) => {
                    *connection = OpenTransaction::default()
                }
                (_, Some(queued)) => queued.push(entry),
                (role, None) => {
                    if role == Role::Watch {
                        connection.watched.extend(&entry.request.keys);
                    }
                    outcomes.add(&[entry], entry, &[]);
                }
            }
        }
        // The client of a connection that was cut had no chance to send its EXEC.
        for connection in connections.into_values() {
            outcomes.add_dropped(&connection.queued.unwrap_or_default(), &connection.watched);
        }
        outcomes.dropped.retain(|dropped| faults.contains_key(&dropped.entry.connection));
        outcomes.unheard.retain(|pop| faults.contains_key(&pop.connection));
        outcomes
    }

    /// `last` is the EXEC of `commands`, or the one command itself.
    fn add(&mut self, commands: &[&'a LoggedRequest], last: &LoggedRequest, watched: &[u64]) {
        if last.is_dropped {
            return self.add_dropped(commands, watched);
        }
        self.arrived.extend(commands);
        for (entry, _) in
            commands.iter().zip(&last.withheld_data).filter(|(_, has_data)| **has_data)
        {
            if matches!(entry.request.effect, Effect::Takes | Effect::Moves) {
                self.unheard.push(entry);
            }
        }
    }

    fn add_dropped(&mut self, commands: &[&'a LoggedRequest], watched: &[u64]) {
        let writes = commands.iter().filter(|entry| entry.request.gives_data());
        self.dropped.extend(writes.map(|entry| Dropped { entry, watched: watched.to_vec() }));
    }
}

/// The requests that reached the server, indexed so that a long pipeline is judged in linear time.
#[derive(Default)]
struct Arrivals<'a> {
    by_digest: HashMap<u64, Repeats>,
    by_target: HashMap<(&'a str, &'a [u64]), Repeats>,
    /// The last write with each word, and how many have it.
    by_word: HashMap<(&'a str, u32), (&'a LoggedRequest, u32)>,
    last_watch: HashMap<u64, Duration>,
    /// When the program last looked for work that was left in a key.
    last_recovery: HashMap<u64, Duration>,
    /// Commands of which some write came without its words.
    unread: HashSet<&'a str>,
}

#[derive(Clone, Copy, Default)]
struct Repeats {
    count: u64,
    last: Duration,
}

impl Repeats {
    fn add(&mut self, at: Duration) {
        self.count += 1;
        self.last = self.last.max(at);
    }
}

impl<'a> Arrivals<'a> {
    fn of(arrived: &[&'a LoggedRequest]) -> Self {
        let mut all = Self::default();
        for &entry in arrived {
            let (request, name) = (&entry.request, &*entry.request.name);
            if request.gives_data() {
                all.by_digest.entry(request.digest).or_default().add(entry.at);
                all.by_target.entry((name, &request.keys)).or_default().add(entry.at);
                for word in &request.words {
                    let (last, count) = all.by_word.entry((name, *word)).or_insert((entry, 0));
                    *last = entry;
                    *count += 1;
                }
                if request.words.is_empty() {
                    all.unread.insert(name);
                }
            }
            let recovered = match (request.effect, name) {
                (Effect::Moves, "XREADGROUP") => &[],
                (Effect::Moves, _) => request.keys.get(..1).unwrap_or_default(),
                (Effect::Takes, _)
                | (_, "XREADGROUP" | "XPENDING" | "XCLAIM" | "XAUTOCLAIM" | "LRANGE" | "LINDEX") => {
                    &request.keys[..]
                }
                _ if request.role == Role::MaybeWrite => &request.keys[..],
                _ => &[],
            };
            all.last_recovery.extend(recovered.iter().map(|key| (*key, entry.at)));
            if request.role == Role::Watch {
                all.last_watch.extend(request.keys.iter().map(|key| (*key, entry.at)));
            }
        }
        all
    }

    /// Whether its loss is likely. `None` if it was made up for.
    fn judge_write(&self, dropped: &Dropped<'_>) -> Option<bool> {
        let LoggedRequest { at, request, .. } = dropped.entry;
        let name = &*request.name;
        let alike = self.by_target.get(&(name, &request.keys)).copied().unwrap_or_default();
        if request.role == Role::MaybeWrite {
            // A script may only read, so there is no more to say than that it never came back.
            return (alike.last <= *at).then_some(false);
        }
        let same = self.by_digest.get(&request.digest).copied().unwrap_or_default();
        if same.last > *at {
            // In a loop of equal writes, the next one looks like a retry.
            return (same.count > 1 && !is_repeatable(name)).then_some(false);
        }
        if dropped.watched.iter().any(|key| self.last_watch.get(key) > Some(at)) {
            // A transaction that starts again computes new values, or finds nothing left to do.
            return (alike.count > 1).then_some(false);
        }
        let is_shared_with_one = |word: &u32| {
            self.by_word.get(&(name, *word)).is_some_and(|(other, count)| {
                *count == 1 && other.at > *at && other.request.keys == request.keys
            })
        };
        let may_be_retried = alike.last > *at
            && (is_overwriting(name)
                || self.unread.contains(name)
                || request.words.iter().any(is_shared_with_one));
        let was_done_before = same.count > 0 && is_repeatable(name);
        Some(!may_be_retried && !was_done_before)
    }

    /// Whether its loss is likely. `None` if the program went back for what it had moved.
    fn judge_pop(&self, pop: &LoggedRequest) -> Option<bool> {
        if pop.request.effect == Effect::Takes {
            return Some(true);
        }
        let (keys, is_stream) = (&pop.request.keys, &*pop.request.name == "XREADGROUP");
        if !is_stream && keys.first() == keys.last() {
            return None;
        }
        let holders = keys.iter().skip(usize::from(!is_stream));
        match holders.filter_map(|key| self.last_recovery.get(key)).max() {
            Some(last) if *last > pop.at => None,
            // A program that looks at its start finds the element when it next starts.
            looked => Some(looked.is_none()),
        }
    }
}
