//! The lease that makes one ordered consumer the owner of a stream. See `docs/internals/formats.md`.
//!
//! The consumer takes and releases it, and the claim renewer's thread only renews it. The order in an
//! exactly-once sink does not rest on it: see [`backlog`](super::backlog).

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::group::{Group, script_call};
use super::replies::script_reply;
use crate::connection::lock;
use crate::receipt::{Script, millis};
use crate::verdict::Error;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LeaseStep {
    /// Becomes a member, and takes the lease if it is offered.
    Join,
    Renew,
    /// Gives the lease up, and stays a member.
    Release,
    Leave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// No member: it has not joined, has left, or was silent for too long.
    Absent,
    Waiting,
    Offered,
    Owner,
    /// The owner, but the stream is now another member's share.
    Outgoing,
}

impl Role {
    pub(super) fn owns(self) -> bool {
        matches!(self, Self::Owner | Self::Outgoing)
    }
}

/// What a consumer says of itself.
#[derive(Clone, Serialize)]
pub(super) struct Member {
    /// Unique, and in the order in which consumers started.
    #[serde(rename = "member")]
    pub(super) token: String,
    /// The stream's place among those that the consumer reads.
    pub(super) index: usize,
    pub(super) drains: bool,
}

#[derive(Serialize)]
struct Header<'a> {
    step: LeaseStep,
    #[serde(flatten)]
    member: &'a Member,
    consumer: &'a str,
    millis: u64,
}

pub(super) struct Lease {
    member: Member,
    length: Duration,
    state: Mutex<LeaseState>,
}

#[derive(Clone, Copy)]
struct LeaseState {
    /// Rises around each of the consumer's own steps. A renewal that overlaps one may be out of date.
    version: u64,
    role: Role,
    valid_until: Instant,
}

impl Lease {
    pub(super) fn new(member: Member, claim_after: Duration) -> Self {
        let state = LeaseState { version: 0, role: Role::Absent, valid_until: Instant::now() };
        Self { member, length: claim_after.clamp(SHORTEST, LONGEST), state: state.into() }
    }

    pub(super) fn renewal_interval(&self) -> Duration {
        self.length / 6
    }

    /// As the server last said.
    pub(super) fn role(&self) -> Role {
        lock(&self.state).role
    }

    /// Whether no other consumer can have become the owner by now.
    pub(super) fn is_valid(&self) -> bool {
        let state = *lock(&self.state);
        state.role.owns() && Instant::now() < state.valid_until
    }

    /// One of the consumer's own steps. Returns the name of the previous owner, if the server has it.
    pub(super) async fn step(
        &self,
        group: &Group,
        step: LeaseStep,
    ) -> Result<Option<String>, Error> {
        lock(&self.state).version += 1;
        let sent = Instant::now();
        let (role, previous) = self.call(group, step).await?;
        let mut state = lock(&self.state);
        *state = self.state_after(state.version + 1, role, sent);
        Ok(previous)
    }

    /// Errors are left to the consumer, which renews a lease itself once it has run out.
    pub(super) async fn renew(&self, group: &Group) {
        let (before, sent) = (*lock(&self.state), Instant::now());
        if before.role == Role::Absent {
            return;
        }
        if let Ok((role, _)) = self.call(group, LeaseStep::Renew).await {
            let mut state = lock(&self.state);
            if state.version == before.version {
                *state = self.state_after(before.version, role, sent);
            }
        }
    }

    /// The last quarter is kept for an entry that is already on its way to the sink.
    fn state_after(&self, version: u64, role: Role, sent: Instant) -> LeaseState {
        LeaseState { version, role, valid_until: sent + self.length * 3 / 4 }
    }

    async fn call(&self, group: &Group, step: LeaseStep) -> Result<(Role, Option<String>), Error> {
        let key = group.record_key("tally-lease", None).await?;
        let millis = millis(self.length);
        let header = Header { step, member: &self.member, consumer: &group.consumer, millis };
        let delivery = group.ask(&script_call(&SCRIPT, &[&key], &header)).await?;
        let mut words = script_reply(&delivery)?.elements().map(|word| word.as_str());
        let role = match words.next().flatten() {
            Some("absent") => Role::Absent,
            Some("waiting") => Role::Waiting,
            Some("offered") => Role::Offered,
            Some("owner") => Role::Owner,
            Some("outgoing") => Role::Outgoing,
            _ => {
                let problem = "the stream's lease was stored by a newer Verdis; upgrade this one";
                return Err(Error::invalid(problem));
            }
        };
        Ok((role, words.next().flatten().map(str::to_owned)))
    }
}
