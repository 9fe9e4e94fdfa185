//! What is done with each report before its caller gets it.

use super::record::record;
use super::{Operation, Report};
use crate::context::Context;
use crate::topology::{KeyMap, Node, is_from_replica};
use crate::verdict::{Cause, Error, Refusal, Rule, Verdict};

/// Learns from the report, corrects its waits, and logs it.
pub(crate) fn conclude(context: &Context, report: &mut Report) {
    leave_replica(context, report);
    // A Cluster takes no WAIT, so the one node is the first.
    let node = context.topology.first_seed();
    if report.batch.has_blocking || node.awaits_new_write() {
        correct_waits(context, node, report);
    }
    if report.batch.has_scripts {
        report.note_scripts(&context.scripts);
    }
    record(context, report);
}

/// After a READONLY, the next write gets a new connection, even if this write could not be resent.
fn leave_replica(context: &Context, report: &Report) {
    if report.is_from_replica()
        && let Some(routes) =
            context.topology.known_routes().filter(|routes| routes.has_one_address())
    {
        context.topology.apply_refusal(&routes, routes.owner(0), &Refusal::NotMaster);
    }
}

/// WAIT succeeds on a new master even if that lacks writes which the old one confirmed. So after a
/// change of master, every WAIT is `Unknown` until the caller has written again.
fn correct_waits(context: &Context, node: &Node, report: &mut Report) {
    let keys = context.topology.loaded_table().map(KeyMap::new);
    for index in 0..report.len() {
        let op = Operation { report, index };
        if report.batch.ops[index].class.rule == Rule::Acknowledged {
            if op.reply().is_some() && !node.may_trust_wait() {
                let message = "the master has changed, and may lack writes that the old one confirmed; write them again, and then wait";
                let error = Error::new(Cause::RolledBack, message);
                report.ledger.settle_all(index..index + 1, Verdict::Unknown, error);
            }
        } else if op.verdict() == Verdict::Confirmed
            && node.awaits_new_write()
            && keys.as_ref().is_none_or(|keys| report.batch.writes(index, keys))
        {
            node.note_new_write();
        }
    }
}

impl Report {
    /// Whether an operation failed because the server is a replica.
    pub(super) fn is_from_replica(&self) -> bool {
        let failed = self.ledger.lines.iter().filter(|line| line.ruling.verdict == Verdict::Failed);
        failed.filter_map(|line| self.ledger.bytes(line.ruling.grounds)).any(is_from_replica)
    }
}
