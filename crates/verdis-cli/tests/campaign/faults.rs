//! Chooses faults, and sets them off while the callers work. Those on the wire strike all the time,
//! and so overlap with those of the servers, which come one after another.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use verdis::redis::cmd;

use crate::history::Incident;
use crate::layout::{self, TAGS};
use crate::progress::Progress;
use crate::servers::wire::{Cut, Point, Rest, Wire};
use crate::servers::{ROOMY, Servers, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WireFault {
    LostReply,
    CutBeforeCommand,
    CutInRequest,
    CutInReply,
    Reset,
    Stall,
    DelayedDelivery,
    HeldDelivery,
    SlicedWrites,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ServerFault {
    ClientKill,
    ScriptFlush,
    Sigstop,
    OutOfMemory,
    Eviction,
    Restart,
    RestartFromOlderLog,
    MasterKilled,
    SentinelFailover,
    Resharding,
}

impl ServerFault {
    pub(crate) fn brings_refusals(self) -> bool {
        !matches!(self, Self::ClientKill | Self::Sigstop)
    }
}

/// Commands that callers keep sending, so that a cut which waits for one does fire.
const COMMANDS: &[&str] = &["RPUSH", "RPUSH", "WATCH", "MULTI", "EXEC", "EXEC", "EVAL", "XRANGE"];
const EFFECTS_PER_CUT: i64 = 300;

fn deck<Fault: Copy>(weights: &[(Fault, usize)], random: &mut Rng) -> Vec<Fault> {
    let mut deck: Vec<_> = weights.iter().flat_map(|&(fault, count)| vec![fault; count]).collect();
    random.shuffle(&mut deck);
    deck
}

/// Stalls are rare because their callers wait for a whole timeout.
pub(crate) fn wire_deck(random: &mut Rng) -> Vec<WireFault> {
    let weights = [
        (WireFault::LostReply, 8),
        (WireFault::CutBeforeCommand, 6),
        (WireFault::CutInRequest, 8),
        (WireFault::CutInReply, 8),
        (WireFault::Reset, 8),
        (WireFault::Stall, 1),
        (WireFault::DelayedDelivery, 6),
        (WireFault::HeldDelivery, 6),
        (WireFault::SlicedWrites, 1),
    ];
    deck(&weights, random)
}

pub(crate) fn server_deck(topology: Topology, evicts: bool, random: &mut Rng) -> Vec<ServerFault> {
    let memory = if evicts { ServerFault::Eviction } else { ServerFault::OutOfMemory };
    let common =
        [(ServerFault::ClientKill, 3), (ServerFault::ScriptFlush, 4), (ServerFault::Sigstop, 1)];
    let own = match topology {
        Topology::Standalone => [(ServerFault::Restart, 2), (ServerFault::RestartFromOlderLog, 2)],
        Topology::Sentinel => [(ServerFault::MasterKilled, 1), (ServerFault::SentinelFailover, 1)],
        Topology::Cluster => [(ServerFault::MasterKilled, 2), (ServerFault::Resharding, 3)],
    };
    deck(&[&common[..], &[(memory, 2)], &own].concat(), random)
}

/// Waits until `condition` holds, and gives up quietly after `millis`.
fn wait_briefly(millis: u64, condition: impl Fn() -> bool) {
    let end = Instant::now() + Duration::from_millis(millis);
    while !condition() && Instant::now() < end {
        sleep(Duration::from_millis(2));
    }
}

/// Lets the callers take this many effects, unless they are all held up.
pub(crate) fn let_pass(progress: &Progress, effects: i64, most_millis: u64) {
    let end = progress.effects() + effects;
    wait_briefly(most_millis, || progress.effects() >= end);
}

/// Returns whether the fault fired. It may not, while the servers are down.
pub(crate) fn strike_wire(
    fault: WireFault,
    wire: &Wire,
    progress: &Progress,
    random: &mut Rng,
) -> bool {
    let_pass(progress, EFFECTS_PER_CUT, 30);
    if random.u8(..4) == 0 {
        wire.release();
    }
    let cut = cut(fault, random);
    if wire.is_spared.load(SeqCst) {
        return false;
    }
    let Some(cut) = cut else {
        wire.slice_bytes.store(1 << random.u8(..7), SeqCst);
        let_pass(progress, 100, 30);
        wire.slice_bytes.store(0, SeqCst);
        return true;
    };
    wire.arm(cut);
    wait_briefly(100, || !wire.is_armed());
    wire.disarm()
}

fn cut(fault: WireFault, random: &mut Rng) -> Option<Cut> {
    let command = Point::Command(COMMANDS[random.usize(..COMMANDS.len())]);
    let in_request = Point::RequestBytes(random.usize(1..8000));
    let anywhere = if random.u8(..3) == 0 { in_request.clone() } else { command.clone() };
    let (point, rest) = match fault {
        WireFault::LostReply => (anywhere, Rest::Delivered),
        WireFault::CutBeforeCommand => (command, Rest::Dropped),
        WireFault::CutInRequest => (in_request, Rest::Dropped),
        WireFault::CutInReply => (Point::ReplyBytes(random.usize(1..2000)), Rest::Dropped),
        WireFault::Stall => (anywhere, Rest::Stalled),
        WireFault::DelayedDelivery => {
            (anywhere, Rest::Delayed(Duration::from_millis(random.u64(..20))))
        }
        WireFault::HeldDelivery => (anywhere, Rest::Held),
        WireFault::Reset => {
            use WireFault::{CutInReply, CutInRequest, HeldDelivery, LostReply};
            let fault = [LostReply, CutInRequest, CutInReply, HeldDelivery][random.usize(..4)];
            return Some(Cut { resets: true, ..cut(fault, random)? });
        }
        WireFault::SlicedWrites => return None,
    };
    Some(Cut { point, rest, resets: false })
}

pub(crate) fn strike_server(
    fault: ServerFault,
    servers: &mut Servers,
    wire: &Wire,
    progress: &Progress,
    random: &mut Rng,
) -> Option<Incident> {
    let (tag, outage) = (random.usize(..TAGS), Duration::from_millis(random.u64(50..700)));
    let lag_millis = random.u64(..1000).saturating_sub(100);
    let lag = || sleep(Duration::from_millis(lag_millis));
    let master = &servers.master_of(tag).server;
    match fault {
        ServerFault::ClientKill => master.run("CLIENT KILL TYPE normal"),
        ServerFault::ScriptFlush => {
            master.run("SCRIPT FLUSH");
            // It lasts until some caller has loaded the scripts again.
            let_pass(progress, 1000, 100);
        }
        ServerFault::Sigstop => {
            master.signal("STOP");
            sleep(outage + Duration::from_millis(300));
            master.signal("CONT");
        }
        ServerFault::OutOfMemory => {
            master.run("CONFIG SET maxmemory 1");
            sleep(outage / 3);
            master.run("CONFIG SET maxmemory 0");
        }
        ServerFault::Eviction => {
            // Whatever has a TTL goes, and then the server is out of memory.
            let cached = format!("cached:{}", layout::counter(tag));
            let is_cached =
                master.try_query::<()>(cmd("SETEX").arg(cached).arg(600).arg(1)).is_ok();
            let evicted = master.info("evicted_keys");
            master.run("CONFIG SET maxmemory 1");
            sleep(outage / 3);
            testkit::wait_until("it evicts", || {
                !is_cached || master.info("evicted_keys") != evicted
            });
            master.run(&format!("CONFIG SET maxmemory {ROOMY}"));
        }
        ServerFault::Restart => servers.restart(),
        ServerFault::RestartFromOlderLog => {
            progress.failovers.during(|| servers.restart_from_older_log(lag));
        }
        ServerFault::MasterKilled => {
            progress.failovers.during(|| servers.kill_master(tag, lag, outage));
        }
        ServerFault::SentinelFailover => {
            let spare = || {
                wire.is_spared.store(true, SeqCst);
                wire.release();
            };
            let is_left = progress.failovers.during(|| servers.switch_master(lag, spare));
            wire.is_spared.store(false, SeqCst);
            return (!is_left).then_some(Incident::StayedOnOldMaster);
        }
        ServerFault::Resharding => servers.reshard(random, || sleep(outage / 4)),
    }
    None
}
