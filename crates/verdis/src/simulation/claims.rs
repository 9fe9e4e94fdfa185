//! Holds what the client was told against what the servers ran.

use std::collections::HashMap;

use super::{Layout, READS, Seen, World};
use crate::resp::{Reply, encode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Its reply names this place in the history.
    Ran(usize),
    NotRun,
    Unknown,
}

impl Fate {
    /// The model's errors all come before a command runs.
    pub(crate) fn of(reply: Reply<'_>) -> Self {
        match (reply.as_int(), reply.as_error()) {
            (Some(place), _) => Self::Ran(place.try_into().unwrap()),
            (_, Some(line)) if line.starts_with(b"UNKNOWN") => Self::Unknown,
            (_, Some(_)) => Self::NotRun,
            _ => panic!("an operation got the reply {}", reply.raw().escape_ascii()),
        }
    }
}

/// One operation, and what the client says of it. Its token is its place in the list of claims.
#[derive(Clone, Debug, Default)]
pub(crate) struct Claim {
    pub(crate) name: &'static str,
    pub(crate) key: &'static str,
    pub(crate) database: i64,
    pub(crate) caller: u64,
    pub(crate) fate: Option<Fate>,
    /// It is in one group with the operation before it.
    pub(crate) joins_previous: bool,
    pub(crate) needs_watch: bool,
    pub(crate) may_repeat: bool,
    pub(crate) may_be_overtaken: bool,
}

impl Claim {
    pub(crate) fn words(&self, token: usize) -> [String; 3] {
        [self.name.to_owned(), self.key.to_owned(), format!("#{token}")]
    }

    pub(crate) fn encode(&self, token: usize, wire: &mut Vec<u8>) {
        encode(wire, self.words(token));
    }

    pub(crate) fn writes(&self) -> bool {
        !READS.contains(&self.name)
    }
}

impl World {
    /// Call [`drain`](Self::drain) first, since a late command can make a claim false.
    pub(crate) fn check(self, claims: &[Claim]) -> Seen {
        let (history, is_cluster) = (&self.servers.history, self.servers.layout == Layout::Cluster);
        let (mut latest, mut previous) = (HashMap::new(), None);
        for (token, claim) in claims.iter().enumerate() {
            let runs: Vec<_> =
                (0..history.len()).filter(|&at| history[at].token == token).collect();
            let kept: Vec<_> = runs.iter().copied().filter(|&at| !history[at].is_undone).collect();
            let require = |holds: bool, rule| assert!(holds, "{rule}: #{token} {claim:?} {runs:?}");
            let is_single = claim.writes() && !claim.may_repeat;
            require(kept.len() <= 1 || !is_single, "it ran twice");
            for run in runs.iter().map(|&at| &history[at]) {
                require(run.database == claim.database, "it ran in another database");
                require(run.is_watched || !claim.needs_watch, "it ran without its WATCH");
            }
            let mut place = kept.first().copied().filter(|_| claim.writes());
            match claim.fate {
                None => require(false, "it has no outcome"),
                Some(Fate::NotRun) => require(kept.is_empty() || !claim.writes(), "it did run"),
                Some(Fate::Ran(at)) => {
                    require(runs.contains(&at), "its reply is another's");
                    require(!is_single || kept.iter().all(|&own| own == at), "it ran again");
                    place = if claim.may_repeat { place } else { Some(at) };
                }
                Some(Fate::Unknown) => {}
            }
            if claim.joins_previous && claim.writes() && claims[token - 1].writes() {
                require(place == previous.map(|at| at + 1), "its group did not run as one");
            }
            previous = place;
            // Order always holds per key. On one server it holds across keys too, except that an
            // operation in doubt can still arrive.
            let is_settled = claim.fate != Some(Fate::Unknown);
            let scopes = [claim.key].into_iter().chain((is_settled && !is_cluster).then_some("*"));
            for scope in scopes.filter(|_| place.is_some()) {
                let last = latest.entry((claim.caller, scope)).or_default();
                require(place > *last, "it ran before an earlier operation");
                *last = if claim.may_be_overtaken { *last } else { place };
            }
        }
        self.servers.seen
    }
}
