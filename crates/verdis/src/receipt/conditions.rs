//! What a receipt says of its commands, so that its replies can be judged without them.
//!
//! It stands before the replies as a RESP push frame, which every reader of replies passes over.

use crate::resp::Reply;
use crate::verdict::{Rule, Verdict};

/// The rules that need only the reply. A rule's place here is its digit in a receipt.
const RULES: [Rule; 10] = [
    Rule::Always,
    Rule::NonNil,
    Rule::Nil,
    Rule::Positive,
    Rule::EveryField,
    Rule::NoNilElement,
    Rule::Incremented,
    Rule::NoneKept,
    Rule::NoneKeptAfterAck,
    Rule::Moved,
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct StoredConditions {
    /// A digit per command, or `?` where only the command or its caller could judge the reply.
    rules: String,
    /// The digest of a transaction's request, or nothing.
    pub(crate) request: String,
}

impl StoredConditions {
    /// `None` stands for a condition of the caller's own.
    pub(crate) fn new(rules: impl Iterator<Item = Option<Rule>>, request: &str) -> Self {
        let digit = |rule| (b'0'..).zip(RULES).find(|(_, known)| Some(*known) == rule);
        let rules = rules.map(|rule| digit(rule).map_or('?', |(digit, _)| digit.into())).collect();
        Self { rules, request: request.to_owned() }
    }

    pub(crate) fn encode(&self) -> String {
        format!(">2\r\n+{}\r\n+{}\r\n", self.rules, self.request)
    }

    /// Reads it from the start of a receipt's replies.
    pub(crate) fn parse(replies: &[u8]) -> Self {
        let pushes = if replies.starts_with(b">") { Reply::pushes_in(replies) } else { Vec::new() };
        let mut parts = pushes.into_iter().take(1).flat_map(Reply::elements);
        let mut text = || parts.next().and_then(Reply::as_str).unwrap_or_default().to_owned();
        Self { rules: text(), request: text() }
    }

    /// Whether this receipt was written for another request than the one with this digest.
    pub(crate) fn conflicts_with(&self, request: &str) -> bool {
        !self.request.is_empty() && !request.is_empty() && self.request != request
    }

    /// The verdict for the normal reply to the command at `index`. A `reply` of `None` was too long to keep.
    pub(crate) fn judge(&self, index: usize, reply: Option<Reply<'_>>) -> Option<Verdict> {
        let digit = self.rules.as_bytes().get(index);
        let rule = digit.and_then(|digit| RULES.get(usize::from(digit.wrapping_sub(b'0'))));
        let is_met = match (rule, reply) {
            (Some(rule), Some(reply)) => rule.is_met(reply, b"*0\r\n"),
            (Some(rule), None) => rule.is_met_by_long_reply()?,
            // The receipt records no rules. Only OK and a number above 0 are sure to mean success.
            (None, Some(reply)) if digit.is_none() => {
                (reply.is_status("OK") || reply.as_int() > Some(0)).then_some(true)?
            }
            (None, _) => return None,
        };
        Some(if is_met { Verdict::Confirmed } else { Verdict::Unmet })
    }
}
