//! Faults: what sets one off, and what it does.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Requests,
    Replies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FaultAction {
    LoseReply,
    CutBefore,
    Stall,
    /// `None` waits for a release.
    Delay(Option<Duration>),
    /// Nothing more passes, in either direction.
    Sever,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Trigger {
    OnCommand(FaultAction, String),
    AfterBytes(Direction, u64),
    Random { seed: u64, one_in: u32 },
    Slice(usize),
}

/// A network fault for a [`Drill`](super::Drill) to inject. It fires once, unless [`times`](Self::times)
/// says otherwise.
///
/// A command is named in any letter case, or as `*` for any. `INCR` also matches `INCRBY`, and `DECR`
/// matches `DECRBY`. Commands inside Verdis's own scripts match too.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    kind: Trigger,
    after: u64,
    times: u64,
    resets: bool,
}

impl Fault {
    fn new(kind: Trigger, times: u64) -> Self {
        Self { kind, after: 0, times, resets: false }
    }

    fn on(action: FaultAction, command: &str) -> Self {
        Self::new(Trigger::OnCommand(action, command.to_ascii_uppercase()), 1)
    }

    /// Withholds the reply to `command` and all later ones, lets the server run what was sent, and cuts.
    pub fn lose_reply(command: &str) -> Self {
        Self::on(FaultAction::LoseReply, command)
    }

    /// Relays the replies to earlier commands, and cuts before `command` reaches the server.
    pub fn cut_before(command: &str) -> Self {
        Self::on(FaultAction::CutBefore, command)
    }

    /// Lets `command` run, and from its reply on stays silent until the client leaves.
    pub fn stall(command: &str) -> Self {
        Self::on(FaultAction::Stall, command)
    }

    /// Cuts the client, and delivers `command` and what followed it this much later.
    pub fn delay(command: &str, delay: Duration) -> Self {
        Self::on(FaultAction::Delay(Some(delay)), command)
    }

    /// As [`delay`](Self::delay), until [`Drill::release`](super::Drill::release).
    pub fn hold(command: &str) -> Self {
        Self::on(FaultAction::Delay(None), command)
    }

    /// Cuts once this many bytes have gone to the server, even inside a command.
    pub fn cut_after_request_bytes(bytes: u64) -> Self {
        Self::new(Trigger::AfterBytes(Direction::Requests, bytes), 1)
    }

    /// Cuts once this many bytes have gone to the client, even inside a reply.
    pub fn cut_after_reply_bytes(bytes: u64) -> Self {
        Self::new(Trigger::AfterBytes(Direction::Replies, bytes), 1)
    }

    /// Hits one command in `one_in` with a lost reply or a cut before it, without end. The same seed
    /// and commands give the same cuts.
    pub fn random_cuts(seed: u64, one_in: u32) -> Self {
        Self::new(Trigger::Random { seed, one_in: one_in.max(1) }, u64::MAX)
    }

    /// Passes bytes on in pieces of at most this size, in both directions, until it is disarmed.
    pub fn slice_writes(bytes: usize) -> Self {
        Self::new(Trigger::Slice(bytes.max(1)), u64::MAX)
    }

    /// Lets this many matching commands pass before each firing.
    pub fn after(mut self, commands: u64) -> Self {
        self.after = commands;
        self
    }

    /// Makes it fire this many times.
    pub fn times(mut self, times: u64) -> Self {
        self.times = times;
        self
    }

    /// Ends the connection with a TCP reset, and not with an orderly close.
    pub fn reset(mut self) -> Self {
        self.resets = true;
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Trigger::OnCommand(FaultAction::Delay(Some(delay)), command) => {
                write!(f, "delay:{command}:{delay:?}")?
            }
            Trigger::OnCommand(action, command) => write!(f, "{action}:{command}")?,
            Trigger::AfterBytes(Direction::Requests, bytes) => {
                write!(f, "a cut after {bytes} request bytes")?
            }
            Trigger::AfterBytes(Direction::Replies, bytes) => {
                write!(f, "a cut after {bytes} reply bytes")?
            }
            Trigger::Random { seed, one_in } => write!(f, "random:{seed}:{one_in}")?,
            Trigger::Slice(bytes) => write!(f, "slices of {bytes} bytes")?,
        }
        if self.after > 0 { write!(f, ":{}", self.after) } else { Ok(()) }
    }
}

impl fmt::Display for FaultAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LoseReply => "lose-reply",
            Self::CutBefore => "cut-before",
            Self::Stall => "stall",
            Self::Sever => "sever",
            Self::Delay(Some(_)) => "delay",
            Self::Delay(None) => "hold",
        })
    }
}

/// A fault and its progress.
pub(super) struct Armed {
    fault: Fault,
    fired: u64,
    /// Commands or bytes since it was armed or last fired.
    seen: u64,
    random: fastrand::Rng,
}

impl Armed {
    pub(super) fn new(fault: Fault) -> Self {
        let seed = if let Trigger::Random { seed, .. } = fault.kind { seed } else { 0 };
        Self { fault, fired: 0, seen: 0, random: fastrand::Rng::with_seed(seed) }
    }

    pub(super) fn unfired(&self) -> Option<Fault> {
        (self.fired == 0).then(|| self.fault.clone())
    }

    pub(super) fn resets(&self) -> bool {
        self.fault.resets
    }

    /// Counts a request that holds commands of these upper-case `names`.
    pub(super) fn on_command(&mut self, names: &[String]) -> Option<FaultAction> {
        if self.fired >= self.fault.times {
            return None;
        }
        let action = match &self.fault.kind {
            Trigger::OnCommand(action, wanted) => {
                let is_match = |name: &&String| {
                    wanted == *name
                        || (matches!(wanted.as_str(), "INCR" | "DECR")
                            && name.strip_suffix("BY") == Some(wanted))
                };
                self.seen +=
                    if wanted == "*" { 1 } else { names.iter().filter(is_match).count() as u64 };
                (self.seen > self.fault.after).then_some(*action)?
            }
            Trigger::Random { one_in, .. } => {
                let is_hit = names.iter().any(|_| self.random.u32(..*one_in) == 0);
                is_hit.then(|| {
                    if self.random.bool() { FaultAction::LoseReply } else { FaultAction::CutBefore }
                })?
            }
            Trigger::AfterBytes(..) | Trigger::Slice(_) => return None,
        };
        self.fire();
        Some(action)
    }

    /// Counts bytes about to pass. If it fires, returns how many of them still do.
    pub(super) fn on_bytes(&mut self, direction: Direction, bytes: usize) -> Option<usize> {
        let Trigger::AfterBytes(wanted, limit) = self.fault.kind else { return None };
        if wanted != direction || self.fired >= self.fault.times {
            return None;
        }
        let left = usize::try_from(limit - self.seen).unwrap_or(usize::MAX);
        if bytes < left {
            self.seen += bytes as u64;
            return None;
        }
        self.fire();
        Some(left)
    }

    pub(super) fn slice(&mut self) -> Option<usize> {
        let Trigger::Slice(bytes) = self.fault.kind else { return None };
        self.fired = 1;
        Some(bytes)
    }

    fn fire(&mut self) {
        self.fired += 1;
        self.seen = 0;
    }
}
