//! Chooses faults, and sets them off while the callers work.

use std::time::Duration;

use fastrand::Rng;
use testkit::{Server, wait_until};
use verdis::drill::{Drill, Fault};

use crate::caller::Progress;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    LostReply,
    CutBeforeCommand,
    CutInRequest,
    CutInReply,
    Reset,
    Stall,
    DelayedDelivery,
    HeldDelivery,
    SlicedWrites,
    ClientKill,
    ScriptFlush,
    Restart,
}

/// Stalls and restarts are rare because everything waits for them.
pub(crate) const WEIGHTS: [(Kind, usize); 12] = [
    (Kind::LostReply, 8),
    (Kind::CutBeforeCommand, 6),
    (Kind::CutInRequest, 8),
    (Kind::CutInReply, 8),
    (Kind::Reset, 8),
    (Kind::Stall, 2),
    (Kind::DelayedDelivery, 6),
    (Kind::HeldDelivery, 6),
    (Kind::SlicedWrites, 2),
    (Kind::ClientKill, 3),
    (Kind::ScriptFlush, 4),
    (Kind::Restart, 1),
];

/// Commands that callers keep sending, so that a fault which waits for one does fire.
pub(crate) const TARGETS: &[&str] =
    &["*", "HINCRBY", "HINCRBY", "WATCH", "MULTI", "SET", "EXEC", "EXEC", "EVAL", "XRANGE"];

/// Every kind, as often as its weight says, in random order.
pub(crate) fn deck(random: &mut Rng) -> Vec<Kind> {
    let mut deck: Vec<_> = WEIGHTS.iter().flat_map(|&(kind, count)| vec![kind; count]).collect();
    random.shuffle(&mut deck);
    deck
}

pub(crate) struct Saboteur<'a> {
    pub(crate) server: &'a mut Server,
    pub(crate) drill: &'a Drill,
    pub(crate) progress: &'a Progress,
    pub(crate) targets: &'a [&'a str],
    pub(crate) random: Rng,
}

impl Saboteur<'_> {
    /// Returns once the fault has fired. Its aftermath overlaps with the next ones.
    pub(crate) fn strike(&mut self, kind: Kind) {
        if self.random.u8(..4) == 0 {
            self.drill.release();
        }
        match kind {
            Kind::SlicedWrites => self.slice(),
            Kind::ClientKill => wait_until("a client is killed", || {
                self.server.query::<u64>("CLIENT KILL TYPE normal") > 0
            }),
            Kind::ScriptFlush => self.server.run("SCRIPT FLUSH"),
            Kind::Restart => self.server.restart(),
            _ => {
                let (fired, fault) = (self.drill.fired(), self.fault(kind));
                self.drill.inject(fault.clone());
                wait_until(&format!("{fault} fires"), || self.drill.fired() > fired);
                self.drill.disarm();
            }
        }
    }

    fn slice(&mut self) {
        let end = self.progress.effects() + 200;
        self.drill.inject(Fault::slice_writes(1 << self.random.u8(..7)));
        wait_until("writes are sliced", || {
            self.drill.unfired().is_empty() && self.progress.effects() > end
        });
        self.drill.disarm();
    }

    fn fault(&mut self, kind: Kind) -> Fault {
        let random = &mut self.random;
        let target = self.targets[random.usize(..self.targets.len())];
        let passes = if matches!(target, "*" | "HINCRBY") { random.u64(..100) } else { 0 };
        match kind {
            Kind::LostReply => Fault::lose_reply(target).after(passes),
            Kind::CutBeforeCommand => Fault::cut_before(target).after(passes),
            Kind::CutInRequest => Fault::cut_after_request_bytes(random.u64(1..8000)),
            Kind::CutInReply => Fault::cut_after_reply_bytes(random.u64(1..2000)),
            Kind::Stall => Fault::stall(target).after(passes),
            Kind::DelayedDelivery => {
                Fault::delay(target, Duration::from_millis(random.u64(..20))).after(passes)
            }
            Kind::HeldDelivery => Fault::hold(target).after(passes),
            Kind::Reset => {
                let cuts =
                    [Kind::LostReply, Kind::CutInRequest, Kind::CutInReply, Kind::HeldDelivery];
                let cut = cuts[random.usize(..cuts.len())];
                self.fault(cut).reset()
            }
            _ => unreachable!("{kind:?} is no cut"),
        }
    }
}
