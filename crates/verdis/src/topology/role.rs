//! Whether a fixed address that answers as a replica is worth another try. No I/O, no clock.
//!
//! After a hosted failover the address leads to the new master, but open connections stay on the
//! old one, and the address may move a little after the old one was demoted.

use std::time::{Duration, Instant};

use crate::verdict::{Failure, Refusal};

/// How long writes wait for the address to move.
const MOVES_WITHIN: Duration = Duration::from_secs(3);

/// After this long without a refusal, the next one comes from a connection that may be out of date.
const QUIET: Duration = Duration::from_secs(1);

/// What one client has learned about the server behind one address.
#[derive(Debug, Default)]
pub(super) struct RoleHistory {
    pub(super) was_master: bool,
    /// What the newest connection was told.
    pub(super) is_replica: bool,
    first_refusal: Option<Instant>,
    last_refusal: Option<Instant>,
}

impl RoleHistory {
    pub(super) fn connected(&mut self, is_replica: bool) {
        // A proxy can call itself a master and still pass READONLY on, so only a change of role counts.
        if self.is_replica && !is_replica {
            self.first_refusal = None;
        }
        self.was_master |= !is_replica;
        self.is_replica = is_replica;
    }

    /// Returns whether this is the first sign of a demotion.
    pub(super) fn refused(&mut self, now: Instant) -> bool {
        let is_first = self.first_refusal.is_none() || (self.is_quiet(now) && !self.is_replica);
        if is_first {
            self.first_refusal = Some(now);
        }
        self.last_refusal = Some(now);
        is_first && self.was_master
    }

    /// Whether a write that is refused now should go again, on a new connection.
    pub(super) fn may_lead_to_master(&self, now: Instant) -> bool {
        let is_recent = self.first_refusal.is_none_or(|first| now - first < MOVES_WITHIN);
        self.was_master && (is_recent || self.is_quiet(now))
    }

    fn is_quiet(&self, now: Instant) -> bool {
        self.last_refusal.is_none_or(|last| now - last >= QUIET)
    }
}

/// Whether an error line says that the server is a replica. It may come from inside a script, and
/// so does not prove that nothing ran.
pub(crate) fn is_from_replica(line: &[u8]) -> bool {
    Failure::of_own_step(line).refusal() == Some(Refusal::NotMaster)
        || is_unblocked_by_demotion(line)
        // Redis 6.2 puts a script's name and line first.
        || memchr::memmem::find(line, b" -READONLY ").is_some()
}

/// Whether a blocking command was sent away, having taken nothing, because its server was demoted.
pub(crate) fn is_unblocked_by_demotion(line: &[u8]) -> bool {
    line.starts_with(b"UNBLOCKED force unblock")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many tenths of a second, from `start`, writes that are all refused go again.
    fn tries(role: &mut RoleHistory, start: Instant, greets_as_replica: bool) -> u32 {
        let mut tenths = 0;
        loop {
            let now = start + Duration::from_millis(100) * tenths;
            let goes_again = role.may_lead_to_master(now);
            role.refused(now);
            role.connected(greets_as_replica);
            if !goes_again {
                return tenths;
            }
            tenths += 1;
        }
    }

    #[test]
    fn only_a_former_master_is_waited_for_and_only_once_per_demotion() {
        let (mut role, start) = (RoleHistory::default(), Instant::now());
        let at = |seconds: f64| start + Duration::from_secs_f64(seconds);
        role.connected(true);
        assert_eq!(tries(&mut role, at(0.0), true), 0);
        role.connected(false);
        assert_eq!(tries(&mut role, at(0.1), true), 30);
        assert_eq!(tries(&mut role, at(3.2), true), 0);
        assert_eq!(tries(&mut role, at(60.0), true), 1);
        role.connected(false);
        assert_eq!(tries(&mut role, at(60.2), true), 30);
    }

    #[test]
    fn a_master_that_refuses_writes_is_not_tried_without_end() {
        let (mut role, start) = (RoleHistory::default(), Instant::now());
        role.connected(false);
        assert_eq!(tries(&mut role, start, false), 30);
        assert_eq!(tries(&mut role, start + Duration::from_millis(3100), false), 0);
    }
}
