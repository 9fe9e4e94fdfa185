//! Decides what may be sent again after a round of setbacks. No I/O.
//!
//! Two rules shape it. Nothing in doubt is resent unless a receipt or the caller makes that harmless.
//! And nothing is sent where it would change places with another command on its keys.

use std::collections::{HashMap, HashSet};

/// A batch's number in its stream, and an operation's index in it.
pub(super) type Position = (u64, usize);

/// The keys that a unit touches. `None` stands for all of them.
pub(super) type Footprint<'a> = Option<Vec<&'a [u8]>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ResendSafety {
    Plain,
    SafeToResend,
    Once,
    /// The server itself keeps a sequence in order.
    SequencePart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SetbackKind {
    Lost,
    /// `is_clean` if nothing of its batch had gone over that connection.
    Unsent {
        is_clean: bool,
    },
    Refused,
    Gap,
}

#[derive(Clone, Debug)]
pub(super) struct RetryCandidate<'a> {
    pub(super) position: Position,
    pub(super) safety: ResendSafety,
    pub(super) kind: SetbackKind,
    pub(super) is_in_doubt: bool,
    /// The budget allows another attempt, and the error is one that can pass.
    pub(super) may_retry: bool,
    pub(super) slot: u16,
    pub(super) keys: Footprint<'a>,
    /// Tells apart the nodes that retries would go to.
    pub(super) destination: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Resend,
    /// Read its receipt, and run nothing.
    Look,
    /// Decide again after the next round.
    Hold,
    GiveUp,
}

/// The last position at which each key was, or may have been, used.
#[derive(Debug, Default)]
pub(super) struct LastKeyUse<'a> {
    by_key: HashMap<&'a [u8], Position>,
    of_all: Option<Position>,
    of_any: Option<Position>,
}

impl<'a> LastKeyUse<'a> {
    pub(super) fn add(&mut self, keys: &Footprint<'a>, position: Position) {
        self.of_any = self.of_any.max(Some(position));
        match keys {
            None => self.of_all = self.of_all.max(Some(position)),
            Some(keys) => keys.iter().for_each(|key| {
                self.by_key
                    .entry(key)
                    .and_modify(|last| *last = position.max(*last))
                    .or_insert(position);
            }),
        }
    }

    fn last(&self, keys: &Footprint<'_>) -> Option<Position> {
        let Some(keys) = keys else { return self.of_any };
        keys.iter().filter_map(|key| self.by_key.get(key).copied()).max().max(self.of_all)
    }
}

/// `cases` are in order of position, and `ran` has the operations around them that ran or may have.
/// On a Cluster order holds per key; elsewhere it holds for the whole stream.
pub(super) fn plan<'a>(
    cases: &[RetryCandidate<'a>],
    mut ran: LastKeyUse<'a>,
    is_cluster: bool,
) -> Vec<Decision> {
    for case in cases.iter().filter(|case| case.kind == SetbackKind::Lost) {
        ran.add(&case.keys, case.position);
    }
    let mut plan = RecoveryPlanner { ran, is_cluster, ..RecoveryPlanner::default() };
    cases.iter().map(|case| plan.next(case)).collect()
}

#[derive(Default)]
struct RecoveryPlanner<'a> {
    ran: LastKeyUse<'a>,
    is_cluster: bool,
    /// Units that were left in doubt and may still arrive.
    in_doubt: LastKeyUse<'a>,
    cut_slots: HashSet<u16>,
    broken_slots: HashSet<u16>,
    retried_slots: HashSet<u16>,
    /// Where each key's retries go in this round; `None` once one of them is held.
    destinations: HashMap<&'a [u8], Option<usize>>,
}

impl<'a> RecoveryPlanner<'a> {
    fn next(&mut self, case: &RetryCandidate<'a>) -> Decision {
        let mut decision = self.decide(case);
        if decision == Decision::Resend
            && self.is_cluster
            && case.safety != ResendSafety::SequencePart
        {
            let keys = || case.keys.iter().flatten();
            if keys().any(|key| {
                self.destinations.get(key).is_some_and(|to| *to != Some(case.destination))
            }) {
                decision = Decision::Hold;
            }
            let destination = (decision == Decision::Resend).then_some(case.destination);
            self.destinations.extend(keys().map(|key| (*key, destination)));
        }
        if case.kind == SetbackKind::Lost {
            self.cut_slots.insert(case.slot);
        }
        match decision {
            Decision::Resend | Decision::Hold => _ = self.retried_slots.insert(case.slot),
            Decision::Look | Decision::GiveUp => {
                if case.is_in_doubt {
                    self.in_doubt.add(&case.keys, case.position);
                }
                if case.kind != SetbackKind::Refused {
                    self.broken_slots.insert(case.slot);
                }
            }
        }
        decision
    }

    fn decide(&self, case: &RetryCandidate<'a>) -> Decision {
        if !case.may_retry {
            return Decision::GiveUp;
        }
        let keeps_order = match (case.safety, case.kind) {
            (_, SetbackKind::Gap) => self.retried_slots.contains(&case.slot),
            (ResendSafety::SequencePart, _) => true,
            _ if self.in_doubt.last(&case.keys).is_some() => false,
            (_, SetbackKind::Refused) => {
                let scope = if self.is_cluster { &case.keys } else { &None };
                self.ran.last(scope).is_none_or(|last| last < case.position)
            }
            (ResendSafety::Plain, SetbackKind::Lost) => false,
            (ResendSafety::Plain, SetbackKind::Unsent { is_clean }) => {
                is_clean
                    && !self.cut_slots.contains(&case.slot)
                    && !self.broken_slots.contains(&case.slot)
            }
            _ => case.is_in_doubt || !self.broken_slots.contains(&case.slot),
        };
        match (keeps_order, case.safety) {
            (true, _) => Decision::Resend,
            (false, ResendSafety::Once) if case.is_in_doubt => Decision::Look,
            (false, _) => Decision::GiveUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Decision::{GiveUp, Hold, Look, Resend};
    use super::*;

    const UNSENT: SetbackKind = SetbackKind::Unsent { is_clean: false };

    fn cases(rows: &[(ResendSafety, SetbackKind, &'static str)]) -> Vec<RetryCandidate<'static>> {
        let case = |(index, &(safety, kind, keys)): (
            usize,
            &(ResendSafety, SetbackKind, &'static str),
        )| RetryCandidate {
            position: (0, index),
            safety,
            kind,
            is_in_doubt: kind == SetbackKind::Lost,
            may_retry: true,
            slot: 0,
            keys: Some(keys.as_bytes().chunks(1).collect()),
            destination: 0,
        };
        rows.iter().enumerate().map(case).collect()
    }

    #[test]
    fn once_operations_never_overtake_a_plain_one_in_doubt() {
        let cases = cases(&[
            (ResendSafety::Once, SetbackKind::Lost, "a"),
            (ResendSafety::Plain, SetbackKind::Lost, "a"),
            (ResendSafety::Once, SetbackKind::Lost, "ab"),
            (ResendSafety::Once, SetbackKind::Lost, "b"),
            (ResendSafety::Once, SetbackKind::Lost, "c"),
            (ResendSafety::Once, UNSENT, "d"),
        ]);
        assert_eq!(
            plan(&cases, LastKeyUse::default(), false),
            [Resend, GiveUp, Look, Look, Resend, GiveUp]
        );
    }

    #[test]
    fn a_cut_ends_the_batch_at_its_first_plain_operation() {
        let cases = cases(&[
            (ResendSafety::Once, UNSENT, "a"),
            (ResendSafety::Plain, UNSENT, "b"),
            (ResendSafety::Once, UNSENT, "c"),
        ]);
        assert_eq!(plan(&cases, LastKeyUse::default(), false), [Resend, GiveUp, GiveUp]);
    }

    #[test]
    fn a_refused_operation_never_falls_behind_a_later_one() {
        let cases = cases(&[
            (ResendSafety::Once, SetbackKind::Refused, "ab"),
            (ResendSafety::Once, SetbackKind::Refused, "c"),
        ]);
        let ran = || {
            let mut ran = LastKeyUse::default();
            ran.add(&Some(vec![b"a"]), (0, 2));
            ran
        };
        assert_eq!(plan(&cases, ran(), true), [GiveUp, Resend]);
        assert_eq!(plan(&cases, ran(), false), [GiveUp, GiveUp]);
    }

    #[test]
    fn one_key_is_never_retried_on_two_nodes_at_once() {
        let mut cases = cases(&[
            (ResendSafety::Plain, SetbackKind::Refused, "ab"),
            (ResendSafety::Plain, SetbackKind::Refused, "a"),
            (ResendSafety::Plain, SetbackKind::Refused, "a"),
            (ResendSafety::Plain, SetbackKind::Refused, "b"),
        ]);
        cases[1].destination = 1;
        assert_eq!(plan(&cases, LastKeyUse::default(), true), [Resend, Hold, Hold, Resend]);
    }
}
