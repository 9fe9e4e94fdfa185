//! The commands that each feature needs, and which of them a user lacks. No I/O.

use super::Status::{Advice, Fails, Holds, Unknown};
use super::facts::{Answer, Facts, Probe};
use super::{Check, Feature, Finding, Status};

/// Commands that are needed together. Each pair is the commands for one kind of Verdis's keys.
pub(super) struct Rights(&'static [(&'static str, &'static str)]);

/// Their keys are the user's own, so only the commands are judged.
const ANY_KEY: &str = "";

pub(super) const SCRIPTS: Rights = Rights(&[("EVAL EVALSHA", ANY_KEY)]);
pub(super) const WAIT: Rights = Rights(&[("WAIT", ANY_KEY)]);
pub(super) const INFO: Rights = Rights(&[("INFO", ANY_KEY)]);
pub(super) const FIELD_EXPIRY: Rights =
    Rights(&[("HGET HSET HKEYS HPEXPIRE HPTTL PERSIST EXISTS", "receipt")]);
pub(super) const SWEEP: Rights = Rights(&[
    ("TIME", ANY_KEY),
    ("HGET HSET DEL PTTL PERSIST EXISTS", "receipt"),
    ("ZADD ZSCORE ZRANGEBYSCORE ZREM", "expiry"),
]);

/// What is needed, by whom, what its lack means, and how bad that is.
const FEATURES: [(Rights, &[Feature], &str, Status); 6] = [
    (
        Rights(&[("MULTI EXEC WATCH UNWATCH", ANY_KEY)]),
        &[Feature::Transactions],
        "groups and transactions cannot run",
        Fails,
    ),
    (
        Rights(&[("HGET HSET HDEL PEXPIRE", "session")]),
        &[Feature::Sessions],
        "sessions, Python and the proxy cannot write",
        Fails,
    ),
    (
        Rights(&[("GET SET PTTL PEXPIRE", "receipt"), ("HGET HMGET HSET HKEYS HDEL", "sequence")]),
        &[Feature::Ids],
        "ids and jobs cannot be relied on",
        Fails,
    ),
    (
        Rights(&[("INFO TIME", ANY_KEY)]),
        &[Feature::Ids, Feature::Sessions],
        "after a cut or restart, more writes stay unknown",
        Advice,
    ),
    (
        Rights(&[("XRANGE XREAD XREADGROUP XACK XCLAIM XPENDING", ANY_KEY)]),
        &[Feature::Streams],
        "replays or consumers cannot read",
        Advice,
    ),
    (WAIT, Feature::ALL, "writes cannot wait for replicas", Advice),
];

/// Every command to try. One can come more than once.
pub(super) fn probes() -> impl Iterator<Item = Probe> {
    let needs = FEATURES.into_iter().map(|feature| feature.0);
    needs.chain([SCRIPTS, FIELD_EXPIRY, SWEEP]).flat_map(|need| need.probes())
}

/// What stands between a user and some [`Rights`].
pub(super) struct Lack {
    pub(super) reason: String,
    pub(super) fix: String,
}

impl Rights {
    fn probes(&self) -> impl Iterator<Item = Probe> + use<> {
        self.0.iter().flat_map(|&(names, kind)| names.split(' ').map(move |name| (name, kind)))
    }

    pub(super) fn is_untold(&self, facts: &Facts) -> bool {
        self.probes().any(|probe| *facts.answer(probe) == Answer::Untold)
    }

    pub(super) fn lack(&self, facts: &Facts, prefix: &str) -> Option<Lack> {
        let with =
            |answer: Answer| self.probes().filter(move |probe| *facts.answer(*probe) == answer);
        let missing: Vec<_> = with(Answer::Missing).map(|probe| probe.0).collect();
        if !missing.is_empty() {
            let names = missing.join(", ");
            return Some(Lack {
                reason: format!("the server does not know {names}"),
                fix: format!("have the server offer {names} without a rename"),
            });
        }
        let commands =
            with(Answer::CommandDenied).map(|probe| format!("+{}", probe.0.to_lowercase()));
        let lacks_keys = with(Answer::KeyDenied).any(|probe| probe.1 != ANY_KEY);
        let rules: Vec<_> = commands.chain(lacks_keys.then(|| format!("~{prefix}*"))).collect();
        let rules = rules.join(" ");
        (!rules.is_empty()).then(|| Lack {
            reason: "this user lacks rights".to_owned(),
            fix: format!("add {rules} to the user's ACL"),
        })
    }
}

/// A finding for each feature that lacks a right, or one for all.
pub(super) fn judge(facts: &Facts, prefix: &str) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut is_untold = false;
    for (need, affects, consequence, status) in FEATURES {
        let Some(Lack { reason, fix }) = need.lack(facts, prefix) else {
            is_untold |= need.is_untold(facts);
            continue;
        };
        let finding = Check::Acl.is(status, format!("{reason}, so {consequence}"));
        findings.push(finding.with_fix(fix).affecting(affects));
    }
    if is_untold {
        let message = "not all rights could be tried without writing; that takes MULTI";
        findings.push(Check::Acl.is(Unknown, message));
    } else if findings.iter().all(|finding| finding.status() == Advice) {
        let message = "this user has the rights for transactions, sessions, ids and jobs";
        findings.insert(0, Check::Acl.is(Holds, message));
    }
    findings
}
