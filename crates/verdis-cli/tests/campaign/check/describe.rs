//! Puts violations into words.

use std::collections::BTreeMap;

use super::Violation;
use crate::history::{Claim, Incident};

impl Violation {
    /// A name under which like ones are counted.
    pub(crate) fn kind(&self) -> String {
        let name = |text: String| text.split(['(', ' ']).next().unwrap().to_owned();
        match self {
            Self::Effect(rule, claims, _) => format!("{rule:?} in {:?}", claims[0].source),
            Self::TornGroup(claims) | Self::OutOfOrder(claims) | Self::Hole(claims) => {
                format!("{} in {:?}", name(format!("{self:?}")), claims[0].source)
            }
            Self::Job(rule, _) => format!("{rule:?} job"),
            Self::Incident(Incident::Hung(what)) => format!("Hung in {what}"),
            Self::Incident(incident) => name(format!("{incident:?}")),
            _ => name(format!("{self:?}")),
        }
    }

    fn evidence(&self) -> String {
        match self {
            Self::Effect(_, claims, runs) => format!("{}{runs:?}", what_was_said(claims)),
            Self::TornGroup(claims)
            | Self::CommittedTwice(claims)
            | Self::OutOfOrder(claims)
            | Self::Hole(claims) => what_was_said(claims),
            Self::Incident(Incident::BadExit(transcript)) => transcript.clone(),
            _ => format!("{self:?}"),
        }
    }
}

fn what_was_said(claims: &[Claim]) -> String {
    let line = |claim: &Claim| {
        let Claim { effect, word, reply, .. } = claim;
        let firmly = if claim.must_survive { " for good" } else { "" };
        format!("effect {effect} is {word:?}{firmly} with the reply {reply:?}: {}\n", claim.note())
    };
    claims.iter().map(line).collect()
}

/// Each kind with its count and its first example.
pub(crate) fn describe(violations: &[Violation]) -> String {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    violations.iter().for_each(|found| kinds.entry(found.kind()).or_default().push(found));
    let lines = kinds.iter().map(|(kind, found)| {
        let example = found[0].evidence().trim_end().replace('\n', "\n    ");
        format!("  {} times {kind}\n    {example}\n", found.len())
    });
    lines.collect()
}
