//! What one connection asks after its writes, until they may be confirmed.
//!
//! It asks in rounds, one at a time. A WAIT is always the last command of its round, since Valkey 9 can stop
//! reading a connection if a request arrives while a command blocks it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::info::Replication;
use super::{Contact, Replicas, State, Witness, cluster};
use crate::connection::{Request, lock};
use crate::resp::{Arguments, Frames, Reply, uppercase};
use crate::stats::{Event, EventKind};
use crate::verdict::{Cause, Error, Failure, Traits};

/// One WAIT lasts this long, so that other things can be checked in between.
const STEP: Duration = Duration::from_millis(100);
/// Without INFO, a WAIT for this many runs out, and so tells how many replicas there are.
const PROBE: u32 = 1000;
/// A Sentinel pings a master once a second. So it has heard from a healthy one within this time.
const RECENTLY: Duration = Duration::from_millis(1600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitStep {
    /// All that the connection has written before the last round may be confirmed.
    Confirmed,
    /// Another round is in the request.
    Again,
}

#[derive(Clone, Copy, Debug, Default)]
struct Round {
    looks: bool,
    asks_cluster: bool,
    /// The count of its WAIT.
    waits_for: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
struct Shortfall {
    since: Instant,
    /// How many replicas have the writes, if a WAIT has told.
    acknowledged: Option<u32>,
}

#[derive(Clone, Debug)]
pub(crate) struct ReplicaWait {
    replicas: Arc<Replicas>,
    pub(crate) witness: Option<Witness>,
    is_cluster: bool,
    /// For how long writes wait while their master may be cut off.
    limit: Duration,
    /// These depend on the login, so they are not shared.
    is_wait_denied: bool,
    is_info_denied: bool,
    /// How many replicas the present writes have been waiting for. Another connection can lower the
    /// shared count meanwhile.
    awaited: u32,
    round: Round,
    shortfall: Option<Shortfall>,
}

impl ReplicaWait {
    /// `None` if waiting is turned off.
    pub(crate) fn new(replicas: Arc<Replicas>, is_cluster: bool, limit: Duration) -> Option<Self> {
        (replicas.wanted != Some(0)).then(|| Self {
            replicas,
            witness: None,
            is_cluster,
            limit,
            is_wait_denied: false,
            is_info_denied: false,
            awaited: 0,
            round: Round::default(),
            shortfall: None,
        })
    }

    /// Whether a write that leaves now needs a round after it.
    pub(crate) fn is_needed(&self, now: Instant) -> bool {
        let state = lock(&self.replicas.state);
        !self.is_wait_denied && (state.required > 0 || (state.is_look_due(now) && self.may_look()))
    }

    /// A caller with a short timeout must not meet a WAIT that is likely to run out.
    fn may_look(&self) -> bool {
        !self.is_info_denied || self.replicas.patience >= STEP
    }

    /// Whether the next round would only look for replicas, so that it may also go before the writes.
    pub(crate) fn only_looks(&self) -> bool {
        !self.is_info_denied && lock(&self.replicas.state).required == 0
    }

    /// Whether the writes on this connection are waiting for a replica that is late.
    pub(crate) fn is_falling_short(&self) -> bool {
        self.shortfall.is_some()
    }

    pub(crate) fn take_events(&self) -> Vec<Event> {
        self.replicas.take_events()
    }

    /// The connection has ended, so the next one may lead to another master.
    pub(crate) fn connection_lost(&mut self) {
        self.shortfall = None;
        lock(&self.replicas.state).next_look = None;
    }

    /// The next commands have other rights.
    pub(crate) fn login_changed(&mut self) {
        self.is_wait_denied = false;
        self.is_info_denied = false;
    }

    /// Appends the first round after some writes.
    pub(crate) fn begin(&mut self, now: Instant, request: &mut Request) {
        let state = lock(&self.replicas.state);
        let (required, is_known) = (state.required, state.next_look.is_some());
        let looks = required == 0 || state.is_look_due(now);
        let probes = looks && self.may_look();
        drop(state);
        self.awaited = required;
        let round = match self.is_info_denied {
            true => Round {
                waits_for: Some(if probes { PROBE } else { required.max(1) }),
                ..Round::default()
            },
            false => {
                let waits_for = Some(required).filter(|&count| count > 0 && is_known);
                Round { looks, waits_for, ..Round::default() }
            }
        };
        self.ask(round, request);
    }

    fn ask(&mut self, round: Round, request: &mut Request) -> WaitStep {
        self.round = round;
        if round.looks {
            request.push(["INFO", "replication"]);
        }
        if round.asks_cluster {
            request.push(["TIME"]);
            request.push(["CLUSTER", "NODES"]);
        }
        if let Some(count) = round.waits_for {
            let (mut count_text, mut millis) = (itoa::Buffer::new(), itoa::Buffer::new());
            request.push(["WAIT", count_text.format(count), millis.format(STEP.as_millis())]);
            request.block_time = request.block_time.saturating_add(STEP);
        }
        WaitStep::Again
    }

    fn wait_for(&mut self, count: u32, request: &mut Request) -> WaitStep {
        if count == 0 {
            self.shortfall = None;
            return WaitStep::Confirmed;
        }
        if count != PROBE {
            self.awaited = count;
        }
        self.ask(Round { waits_for: Some(count), ..Round::default() }, request)
    }

    /// Takes the replies to the last round. `first_write` has the replies to the first write that waits.
    ///
    /// # Errors
    /// If the writes cannot be confirmed. The connection must then end, without their replies.
    pub(crate) fn answered(
        &mut self,
        mut replies: Frames<'_>,
        first_write: Option<&[u8]>,
        now: Instant,
        request: &mut Request,
    ) -> Result<WaitStep, Error> {
        let (round, replicas) = (self.round, self.replicas.clone());
        let state = &mut *lock(&replicas.state);
        let mut next = |is_asked: bool| is_asked.then(|| replies.next()).flatten();
        let info = next(round.looks);
        let members = next(round.asks_cluster).zip(next(round.asks_cluster));
        let seen = info.and_then(Reply::as_str).map(Replication::parse);
        if seen.as_ref().is_some_and(|seen| seen.is_replica) && self.awaited > 0 {
            return self.demoted(first_write, state);
        }
        let (Some(mut count), Some(reply)) = (round.waits_for, next(true)) else {
            if let Some(line) = info.and_then(Reply::as_error) {
                if may_pass(line) {
                    return self.interrupted(line, first_write, state);
                }
                self.is_info_denied = true;
                return Ok(
                    self.wait_for(if self.may_look() { PROBE } else { state.required }, request)
                );
            }
            return self.decide(seen.as_ref(), members, state, now, request);
        };
        self.is_info_denied |= info.and_then(Reply::as_error).is_some_and(|line| !may_pass(line));
        if let Some(line) = reply.as_error() {
            return self.wait_refused(line, first_write, state);
        }
        let acknowledged = reply.as_int().and_then(|count| count.try_into().ok()).unwrap_or(0);
        if count == PROBE {
            self.probed(acknowledged, state, now);
            count = state.required.max(1);
        }
        match &seen {
            Some(seen) if state.master.as_ref() == Some(&seen.id) => {
                self.replicas.tell(state.update(seen, replicas.wanted, now));
            }
            Some(seen) if acknowledged >= count => {
                return self.decide(Some(seen), None, state, now, request);
            }
            _ => {}
        }
        if acknowledged >= count {
            return Ok(self.wait_met(acknowledged, state, request));
        }
        let since = self.shortfall.map_or(now.checked_sub(STEP).unwrap_or(now), |one| one.since);
        self.shortfall = Some(Shortfall { since, acknowledged: Some(acknowledged) });
        if self.is_info_denied && !self.is_cluster {
            return self.decide(None, None, state, now, request);
        }
        let looks = !self.is_info_denied;
        Ok(self.ask(Round { looks, asks_cluster: self.is_cluster, waits_for: None }, request))
    }

    fn probed(&self, replicas: u32, state: &mut State, now: Instant) {
        if replicas > 0 && state.required == 0 && state.absent_until.is_none() {
            let cause =
                "INFO is denied, so a new or slow replica can go unnoticed; grant +info".into();
            self.replicas.tell(Some(Event { kind: EventKind::Notice, writes: 0, cause }));
        }
        let count = replicas.min(self.replicas.wanted.unwrap_or(u32::MAX));
        self.replicas.tell(state.raise_to(count, count));
        state.plan_probe(now);
    }

    fn wait_met(
        &mut self,
        acknowledged: u32,
        state: &mut State,
        request: &mut Request,
    ) -> WaitStep {
        if acknowledged < state.required {
            return self.wait_for(state.required, request);
        }
        state.note_wait_met();
        self.wait_for(0, request)
    }

    fn wait_refused(
        &mut self,
        line: &[u8],
        first_write: Option<&[u8]>,
        state: &mut State,
    ) -> Result<WaitStep, Error> {
        if line.starts_with(b"ERR WAIT cannot be used") {
            // Without INFO, this is also how a server shows that it has been a replica all along.
            if self.awaited == 0 {
                self.is_wait_denied = true;
                return Ok(WaitStep::Confirmed);
            }
            return self.demoted(first_write, state);
        }
        if may_pass(line) {
            return self.interrupted(line, first_write, state);
        }
        self.is_wait_denied = true;
        self.shortfall = None;
        if !std::mem::replace(&mut state.has_told_of_denial, true) {
            let cause =
                "WAIT is denied, so a failover can lose confirmed writes; grant +wait".into();
            self.replicas.tell(Some(Event { kind: EventKind::Notice, writes: 0, cause }));
        }
        Ok(WaitStep::Confirmed)
    }

    /// The master has become a replica, and will drop any writes that its successor lacks.
    fn demoted(
        &mut self,
        first_write: Option<&[u8]>,
        state: &mut State,
    ) -> Result<WaitStep, Error> {
        state.required = 0;
        state.next_look = None;
        // A Cluster's replica redirects writes. If nothing has waited, it was a replica for all of them.
        let is_redirect =
            |reply: Reply<'_>| reply.as_error().is_some_and(|line| line.starts_with(b"MOVED "));
        let has_waited = self.shortfall.is_some() || self.round.waits_for.is_some();
        if !has_waited && first_write.is_some_and(|frames| Frames::new(frames).any(is_redirect)) {
            return Ok(WaitStep::Confirmed);
        }
        self.interrupted(b"READONLY it has become a replica", first_write, state)
    }

    /// The server is in a state in which it refuses the round. If it was so at the first write, it has
    /// refused them all, and there is nothing to wait for.
    fn interrupted(
        &mut self,
        line: &[u8],
        first_write: Option<&[u8]>,
        state: &mut State,
    ) -> Result<WaitStep, Error> {
        let is_expected = state.required.max(self.awaited) > 0 || self.round.waits_for.is_some();
        state.next_look = None;
        self.shortfall = None;
        let code = line.split(|&byte| byte == b' ').next().unwrap_or_default();
        let is_refusal = |reply: Reply<'_>| {
            // In a block, the script's answer is the first element of EXEC's.
            let answer = reply.elements().next().filter(|first| first.is_array()).unwrap_or(reply);
            let status = answer.elements().next().and_then(Reply::as_bytes);
            let is_from_script = matches!(status, Some(b"refused" | b"unrecorded"));
            let line = reply.as_error().or(is_from_script.then(|| answer.raw()));
            line.is_some_and(|line| memchr::memmem::find(line, code).is_some())
        };
        // The short cut says this of any write that the server refuses, and then no later call of its
        // session applies. But on a Cluster, later writes can belong to other sessions.
        let did_nothing = |frames: &[u8]| !self.is_cluster && frames == b"*1\r\n$7\r\nunusual\r\n";
        let was_refused = first_write
            .is_none_or(|frames| did_nothing(frames) || Frames::new(frames).any(is_refusal));
        if !is_expected || was_refused {
            return Ok(WaitStep::Confirmed);
        }
        Err(Error::refused("the wait for its replicas", line).with_cause(Cause::Closed))
    }

    /// Goes on after a look, or without INFO after a WAIT that fell short.
    fn decide(
        &mut self,
        seen: Option<&Replication>,
        members: Option<(Reply<'_>, Reply<'_>)>,
        state: &mut State,
        now: Instant,
        request: &mut Request,
    ) -> Result<WaitStep, Error> {
        let wanted = self.replicas.wanted;
        let acknowledged = self.shortfall.and_then(|one| one.acknowledged);
        let is_new = match seen {
            Some(seen) => state.master.as_ref() != Some(&seen.id),
            None => state.required == 0,
        };
        if let Some(seen) = seen.filter(|_| !is_new) {
            self.replicas.tell(state.update(seen, wanted, now));
        }
        let alive = seen.map(|seen| seen.alive().min(wanted.unwrap_or(u32::MAX)));
        let present =
            if is_new { alive.or(acknowledged) } else { acknowledged.or(alive) }.unwrap_or(0);
        let expected = match is_new {
            true => wanted.or(seen.map(Replication::online)).unwrap_or(0),
            false => state.required,
        };
        if present >= expected && !(is_new && present == 0) {
            if is_new {
                self.adopt(seen, present, state, now);
            }
            return Ok(self.wait_for(state.required, request));
        }

        let own = self.shortfall.get_or_insert(Shortfall { since: now, acknowledged: None }).since;
        // Nothing tells since when a master that is new to us has lacked its replicas.
        let since = match is_new {
            true => own.checked_sub(RECENTLY).unwrap_or(own),
            false => state.note_shortfall(own, now),
        };
        if !is_new && now < since + self.replicas.patience {
            return Ok(self.wait_for(expected, request));
        }
        let contact = match (&self.witness, members) {
            (Some(Witness(has_heard)), _) => Some(has_heard(since)),
            (None, Some(members)) => cluster::contact(members, now - since, present),
            (None, None) if self.is_cluster => {
                let looks = seen.is_some();
                return Ok(self.ask(Round { looks, asks_cluster: true, waits_for: None }, request));
            }
            (None, None) => None,
        };
        if contact == Some(Contact::OutOfTouch) {
            if now - own >= self.limit {
                let message = "the master is out of touch with its replicas, and with those who would replace it";
                return Err(Error::new(Cause::Timeout, message));
            }
            return Ok(self.wait_for(expected.max(present + 1), request));
        }
        let cause = match is_new {
            true => "a replica is missing or does not answer".to_owned(),
            false => format!("it has not kept up for {:.1?}", now - since),
        };
        let lacks_one = present < expected.max(state.required).max(self.awaited)
            || contact == Some(Contact::InTouch);
        let has_said_so = seen.is_none() && is_new && state.absent_until.is_some();
        if is_new {
            self.adopt(seen, present, state, now);
        }
        if lacks_one && !has_said_so {
            self.replicas.tell(Some(state.fall_back(present, &cause, now)));
        }
        if seen.is_none() {
            state.plan_probe(now);
        }
        Ok(self.wait_for(present, request))
    }

    fn adopt(&mut self, seen: Option<&Replication>, present: u32, state: &mut State, now: Instant) {
        let Some(seen) = seen else { return };
        let has_told_of_denial = state.has_told_of_denial;
        let master = Some(seen.id.clone());
        *state = State { master, required: present, has_told_of_denial, ..State::default() };
        state.note_look(seen, now);
    }
}

fn may_pass(line: &[u8]) -> bool {
    Failure::of_own_step(line).refusal().is_some()
        || line.starts_with(b"UNBLOCKED")
        || line.starts_with(b"NOAUTH")
}

/// False for the usual reads, and for what only concerns the connection or the server.
pub(crate) fn may_write(command: &Arguments<'_>) -> bool {
    match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
        b"PING" | b"ECHO" | b"TIME" | b"INFO" | b"ROLE" | b"COMMAND" | b"CLUSTER" | b"CLIENT"
        | b"CONFIG" | b"ACL" | b"HELLO" | b"AUTH" | b"SELECT" | b"ASKING" | b"WATCH"
        | b"UNWATCH" | b"MULTI" | b"EXEC" | b"DISCARD" | b"WAIT" | b"WAITAOF" | b"SCRIPT"
        | b"EVAL_RO" | b"EVALSHA_RO" | b"FCALL_RO" | b"REPLICAOF" | b"SLAVEOF" | b"FAILOVER"
        | b"DEBUG" | b"SHUTDOWN" => false,
        _ => !Traits::assumed(command).only_reads,
    }
}
