//! Finds unsafe retries in a log of requests. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::request::{LoggedRequest, ReplyKind, Role, digest};
use super::{Certainty, Event, FindingKind};

/// A count and the first occurrence, per kind, certainty and command.
pub(super) type FindingCounts = BTreeMap<(FindingKind, Certainty, String), (u64, Event)>;

/// A write that took effect.
struct Applied<'a> {
    entry: &'a LoggedRequest,
    /// The client learnt that it ran.
    is_known: bool,
    in_transaction: bool,
    is_watched: bool,
    /// For a write under WATCH, a digest without the values: a rerun computes new ones.
    shape: Option<u64>,
    /// Its connection has given up a WATCH before, as one does that finds its own id already there.
    follows_check: bool,
    /// An EXEC without MULTI followed it.
    precedes_stray_exec: bool,
}

/// One connection's state as the client sees it, which is what the client acts on after a cut.
#[derive(Default)]
struct ClientView {
    watched: HashSet<u64>,
    /// Digests of commands given to a MULTI whose end it has not seen.
    queued: HashSet<u64>,
    in_multi: bool,
    unanswered: HashSet<u64>,
}

/// One connection's state on the server.
#[derive(Default)]
struct ServerView<'a> {
    watched: Vec<u64>,
    queued: Option<Vec<&'a LoggedRequest>>,
    /// The indexes of its writes outside MULTI since its last transaction.
    loose: Vec<usize>,
    has_backed_off: bool,
    client: ClientView,
}

/// A connection that a fault hit, and its state at that moment.
struct Cut {
    at: Duration,
    connection: u64,
    client: ClientView,
}

struct History<'a> {
    runs: Vec<Applied<'a>>,
    /// Oldest first.
    cuts: Vec<Cut>,
    entries: &'a [LoggedRequest],
}

pub(super) fn analyse(
    entries: &[LoggedRequest],
    faults: &HashMap<u64, Duration>,
    tally: &mut FindingCounts,
) {
    let history = reconstruct(entries, faults);
    let kinds = [
        (FindingKind::Resent, resends(&history), "ran a second time"),
        (
            FindingKind::LostWatch,
            lost_watches(&history),
            "was committed without the WATCH from before the cut",
        ),
        (
            FindingKind::SplitTransaction,
            split_transactions(&history),
            "ran outside the MULTI that it belonged to",
        ),
    ];
    for (kind, found, text) in kinds {
        for (Applied { entry, .. }, is_likely) in found {
            count(tally, kind, is_likely && entry.request.role == Role::Write, entry, text);
        }
    }
}

pub(super) fn count(
    tally: &mut FindingCounts,
    kind: FindingKind,
    is_likely: bool,
    entry: &LoggedRequest,
    text: &str,
) {
    let LoggedRequest { connection, at, request, .. } = entry;
    let certainty = Certainty::of(is_likely);
    let first =
        || Event { at: *at, connection: *connection, text: format!("{} {text}", request.name) };
    tally.entry((kind, certainty, request.name.to_string())).or_insert_with(|| (0, first())).0 += 1;
}

fn reconstruct<'a>(entries: &'a [LoggedRequest], faults: &HashMap<u64, Duration>) -> History<'a> {
    let mut views = HashMap::<u64, ServerView<'a>>::new();
    let mut runs = Vec::new();
    for entry in entries {
        let view = views.entry(entry.connection).or_default();
        view.client.follow(entry);
        view.follow(entry, &mut runs);
    }
    let cut = |(connection, at): (&u64, &Duration)| {
        Some(Cut { at: *at, connection: *connection, client: views.remove(connection)?.client })
    };
    let mut cuts: Vec<_> = faults.iter().filter_map(cut).collect();
    cuts.sort_by_key(|cut| cut.at);
    History { runs, cuts, entries }
}

impl ClientView {
    fn follow(&mut self, entry: &LoggedRequest) {
        let request = &entry.request;
        if !entry.is_relayed && !request.keys.is_empty() {
            self.unanswered.insert(request.digest);
        }
        match request.role {
            Role::Watch => self.watched.extend(&request.keys),
            Role::Multi => self.in_multi = true,
            Role::Exec | Role::Discard | Role::Unwatch if entry.is_relayed => {
                *self = Self::default()
            }
            Role::Write | Role::MaybeWrite if self.in_multi => {
                _ = self.queued.insert(request.digest)
            }
            _ => {}
        }
    }
}

impl<'a> ServerView<'a> {
    fn follow(&mut self, entry: &'a LoggedRequest, runs: &mut Vec<Applied<'a>>) {
        let run = |entry, is_known| Applied {
            entry,
            is_known,
            in_transaction: false,
            is_watched: false,
            shape: None,
            follows_check: false,
            precedes_stray_exec: false,
        };
        match (entry.request.role, entry.answer, &mut self.queued) {
            (_, ReplyKind::None, _) => {}
            (Role::Exec, _, None) => {
                self.loose.drain(..).for_each(|index| runs[index].precedes_stray_exec = true)
            }
            (Role::Exec | Role::Discard, answer, Some(queued)) => {
                let has_run = entry.request.role == Role::Exec && answer == ReplyKind::Fine;
                for write in queued.drain(..).filter(|_| has_run) {
                    let is_watched = !self.watched.is_empty();
                    let shape = is_watched
                        .then(|| digest((&self.watched, &write.request.name, &write.request.keys)));
                    runs.push(Applied {
                        in_transaction: true,
                        is_watched,
                        shape,
                        follows_check: is_watched && self.has_backed_off,
                        ..run(write, entry.is_relayed)
                    });
                }
                self.queued = None;
                self.watched = Vec::new();
                self.loose = Vec::new();
            }
            (Role::MaybeWrite, _, None) | (Role::Write, ReplyKind::Fine | ReplyKind::Nil, None) => {
                self.loose.push(runs.len());
                runs.push(run(entry, entry.is_relayed));
            }
            (_, ReplyKind::Error, _) => {}
            (Role::Write | Role::MaybeWrite, _, Some(queued)) => queued.push(entry),
            (Role::Multi, _, None) => self.queued = Some(Vec::new()),
            (Role::Watch, _, None) => self.watched.extend(&entry.request.keys),
            (Role::Unwatch, _, None) => {
                self.has_backed_off |= !std::mem::take(&mut self.watched).is_empty()
            }
            _ => {}
        }
    }
}

fn resends<'a, 'b>(history: &'b History<'a>) -> Vec<(&'b Applied<'a>, bool)> {
    let cut_at: HashMap<_, _> = history.cuts.iter().map(|cut| (cut.connection, cut.at)).collect();
    let last_seen: HashMap<_, _> =
        history.entries.iter().map(|entry| (entry.request.digest, entry)).collect();
    // A client resends a write that it saw succeed only if it resends the whole pipeline. So look
    // for the pipeline's unanswered commands on another connection.
    let is_retried = |cut: &&Cut| {
        let mut unanswered =
            cut.client.unanswered.iter().filter_map(|digest| last_seen.get(digest));
        unanswered.any(|last| last.connection != cut.connection)
    };
    let retried: HashSet<_> =
        history.cuts.iter().filter(is_retried).map(|cut| cut.connection).collect();

    let mut found = BTreeMap::new();
    let identities: [fn(&Applied<'_>) -> Option<u64>; 2] =
        [|run| Some(run.entry.request.digest), |run| run.shape];
    for (is_shape, identity) in [false, true].into_iter().zip(identities) {
        let mut suspects = HashMap::<u64, Vec<&Applied<'_>>>::new();
        let mut first_runs = HashMap::<u64, u32>::new();
        let mut repeats = Vec::new();
        for (index, run) in history.runs.iter().enumerate() {
            let Some(identity) = identity(run) else { continue };
            let earlier = suspects.entry(identity).or_default();
            let is_original = |original: &mut &Applied<'_>| {
                original.entry.connection != run.entry.connection
                    && cut_at[&original.entry.connection] <= run.entry.at
            };
            match earlier.pop_if(is_original) {
                Some(original) => {
                    let is_explained =
                        !original.is_known || retried.contains(&original.entry.connection);
                    repeats.push((index, identity, is_explained && !run.follows_check));
                }
                None => *first_runs.entry(identity).or_default() += 1,
            }
            if cut_at.contains_key(&run.entry.connection) && !(is_shape && run.is_known) {
                earlier.push(run);
            }
        }
        for (index, identity, fits_a_retry) in repeats {
            found.entry(index).or_insert(fits_a_retry && first_runs[&identity] == 1);
        }
    }
    let found = found.into_iter().map(|(index, is_likely)| (&history.runs[index], is_likely));
    found.filter(|(run, _)| run.entry.request.effect.can_double()).collect()
}

fn lost_watches<'a, 'b>(history: &'b History<'a>) -> Vec<(&'b Applied<'a>, bool)> {
    let unwatched: Vec<_> =
        history.runs.iter().filter(|run| run.in_transaction && !run.is_watched).collect();
    let watches: Vec<_> =
        history.entries.iter().filter(|entry| entry.request.role == Role::Watch).collect();
    let mut opened = HashMap::new();
    history.entries.iter().for_each(|entry| _ = opened.entry(entry.connection).or_insert(entry.at));
    let mut found = Vec::new();
    for Cut { at, connection, client } in
        history.cuts.iter().filter(|cut| !cut.client.watched.is_empty())
    {
        let touches = |entry: &LoggedRequest| {
            entry.request.keys.iter().any(|key| client.watched.contains(key))
        };
        let is_new = |entry: &LoggedRequest| opened[&entry.connection] >= *at;
        let later_watches = watches[watches.partition_point(|watch| watch.at < *at)..].iter();
        // A later WATCH on an old connection may come from another client. So for a commit on a new
        // connection, only a WATCH on a new connection counts as watching again.
        let [watched_by_any, watched_by_new] = [false, true].map(|only_new| {
            let mut again = later_watches
                .clone()
                .filter(|watch| watch.connection != *connection && touches(watch));
            again.find(|watch| !only_new || is_new(watch)).map_or(Duration::MAX, |watch| watch.at)
        });
        let is_related = |run: &Applied<'_>| {
            touches(run.entry) || client.queued.contains(&run.entry.request.digest)
        };
        // A program that also writes these keys unwatched may have meant to.
        let is_habit = unwatched.iter().any(|run| run.entry.at < *at && is_related(run));
        let mut after = unwatched.iter().filter(|run| {
            let watched_again = if is_new(run.entry) { watched_by_new } else { watched_by_any };
            (*at..watched_again).contains(&run.entry.at) && run.entry.connection != *connection
        });
        let related = after.clone().find(|run| is_related(run)).map(|run| (*run, !is_habit));
        let unrelated = || after.next().filter(|run| is_new(run.entry)).map(|run| (*run, false));
        found.extend(related.or_else(unrelated));
    }
    found
}

fn split_transactions<'a, 'b>(history: &'b History<'a>) -> Vec<(&'b Applied<'a>, bool)> {
    let open: Vec<_> = history.cuts.iter().filter(|cut| cut.client.in_multi).collect();
    let loose = history.runs.iter().filter(|run| !run.in_transaction);
    let mut times = HashMap::<u64, u32>::new();
    loose.clone().for_each(|run| *times.entry(run.entry.request.digest).or_default() += 1);
    let mut counted = HashSet::new();
    let judge = |run: &'b Applied<'a>| {
        let digest = run.entry.request.digest;
        let mut earlier = open
            .iter()
            .filter(|cut| cut.at <= run.entry.at && cut.connection != run.entry.connection);
        let belongs = earlier.any(|Cut { connection, client, .. }| {
            run.precedes_stray_exec
                || (client.queued.contains(&digest) && counted.insert((*connection, digest)))
        });
        // Bytes that also run outside MULTI at other times may have been meant to.
        belongs.then(|| (run, run.precedes_stray_exec || times[&digest] == 1))
    };
    loose.filter_map(judge).collect()
}
