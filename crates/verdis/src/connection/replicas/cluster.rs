//! Whether a Cluster's master is in touch with the masters who would vote for its replica.

use std::time::Duration;

use super::Contact;
use crate::resp::Reply;

/// A ping that has had no answer for this many milliseconds shows a broken link.
const OVERDUE_MILLIS: u64 = 500;

/// A line of CLUSTER NODES.
struct Member<'a> {
    id: &'a str,
    flags: &'a str,
    master: &'a str,
    /// By the asked node's clock, in milliseconds. 0 if no ping is on its way.
    ping_sent: u64,
    pong_received: u64,
    is_connected: bool,
    has_slots: bool,
}

impl<'a> Member<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let words: Vec<_> = line.split(' ').take(9).collect();
        let [id, _, flags, master, ping, pong, _, link, ref slots @ ..] = words[..] else {
            return None;
        };
        Some(Self {
            id,
            flags,
            master,
            ping_sent: ping.parse().ok()?,
            pong_received: pong.parse().ok()?,
            is_connected: link == "connected",
            has_slots: !slots.is_empty(),
        })
    }

    fn has(&self, flag: &str) -> bool {
        self.flags.split(',').any(|own| own == flag)
    }
}

/// Judges a master's replies to TIME and CLUSTER NODES. For the last `waited`, only `present` of its
/// replicas have kept up. `None` if it would not tell.
pub(super) fn contact(
    (time, nodes): (Reply<'_>, Reply<'_>),
    waited: Duration,
    present: u32,
) -> Option<Contact> {
    let mut parts = time.elements().filter_map(|part| part.as_str()?.parse::<u64>().ok());
    let now = parts.next()?.saturating_mul(1000).saturating_add(parts.next()? / 1000);
    let since = now.saturating_sub(u64::try_from(waited.as_millis()).ok()?);
    let members: Vec<_> = nodes.as_str()?.lines().filter_map(Member::parse).collect();
    let own = members.iter().find(|member| member.has("myself"))?;
    // Valkey can list a replica before it knows whose that is.
    let is_own = |member: &&Member<'_>| {
        member.master == own.id || (member.has("slave") && member.master == "-")
    };
    let replicas = || members.iter().filter(is_own);
    if replicas().next().is_none() {
        return Some(Contact::NoReplicas);
    }
    let voters = || members.iter().filter(|member| member.has("master") && member.has_slots);
    let is_majority = |is_heard: &dyn Fn(&Member<'_>) -> bool| {
        let heard = voters().filter(|voter| voter.id == own.id || is_heard(voter));
        // The votes of the others must not be enough to elect a replica.
        heard.count() * 2 >= voters().count()
    };
    let has_link = |voter: &Member<'_>| {
        let is_overdue =
            voter.ping_sent != 0 && voter.ping_sent.saturating_add(OVERDUE_MILLIS) < now;
        voter.is_connected && !is_overdue && !voter.has("fail?") && !voter.has("fail")
    };
    // Pings go round slowly. A replica whose process has ended shows sooner, by its closed link.
    let running = replicas().filter(|replica| replica.is_connected && !replica.has("fail"));
    let have_others_ended = running.count() <= present as usize && is_majority(&has_link);
    Some(match have_others_ended || is_majority(&|voter| voter.pong_received >= since) {
        true => Contact::InTouch,
        false => Contact::OutOfTouch,
    })
}
