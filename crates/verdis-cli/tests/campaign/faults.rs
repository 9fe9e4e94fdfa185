//! Chooses faults, and sets them off while the callers work. Those on the wire strike all the time,
//! and so overlap with those of the servers, which come one after another.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use verdis::redis::cmd;

use crate::caller::Shared;
use crate::history::Incident;
use crate::layout::{self, JOB_PREFIX, QUEUE_TAGS, TAGS};
use crate::progress::Progress;
use crate::servers::failover::{Failover, Fate};
use crate::servers::network::Link;
use crate::servers::wire::{Cut, Point, Rest, Wire};
use crate::servers::{ROOMY, Servers, Setup, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WireFault {
    LostReply,
    CutBeforeCommand,
    CutInRequest,
    CutInReply,
    Reset,
    Stall,
    LostJob,
    DeadLink,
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
    ReplicaLags,
    ReplicaFrozen,
    ReplicaKilled,
    /// The campaign orders the promotion after these two.
    MasterKilledAndReplaced,
    SentinelFailover,
    /// An election follows these three.
    MasterKilled,
    MasterFrozen,
    Partition,
    Resharding,
}

impl ServerFault {
    pub(crate) const ALL: &[Self] = &[
        Self::ClientKill,
        Self::ScriptFlush,
        Self::Sigstop,
        Self::OutOfMemory,
        Self::Eviction,
        Self::Restart,
        Self::RestartFromOlderLog,
        Self::ReplicaLags,
        Self::ReplicaFrozen,
        Self::ReplicaKilled,
        Self::MasterKilledAndReplaced,
        Self::SentinelFailover,
        Self::MasterKilled,
        Self::MasterFrozen,
        Self::Partition,
        Self::Resharding,
    ];

    pub(crate) fn brings_refusals(self) -> bool {
        !matches!(self, Self::ClientKill | Self::Sigstop | Self::ReplicaLags)
    }
}

/// Commands that callers keep sending, so that a cut which waits for one does fire.
const COMMANDS: &[&str] = &["RPUSH", "RPUSH", "WATCH", "MULTI", "EXEC", "EXEC", "EVAL", "XRANGE"];
/// How a worker waits.
const WAITS: &[&str] = &["BLMOVE", "BLMOVE", "BLPOP", "BRPOP", "XREAD"];
/// A client looks for new replicas about once a second.
const TIME_TO_SEE_REPLICAS: Duration = Duration::from_millis(1200);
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
        (WireFault::LostJob, 4),
        (WireFault::DeadLink, 3),
        (WireFault::DelayedDelivery, 6),
        (WireFault::HeldDelivery, 6),
        (WireFault::SlicedWrites, 1),
    ];
    deck(&weights, random)
}

/// Elections take seconds. So a short epoch has them only where clients wait, and not every kind.
pub(crate) fn server_deck(setup: Setup, is_short: bool, random: &mut Rng) -> Vec<ServerFault> {
    use ServerFault as F;
    let memory = if setup.evicts { F::Eviction } else { F::OutOfMemory };
    let mut weights = vec![(F::ClientKill, 3), (F::ScriptFlush, 4), (F::Sigstop, 1), (memory, 2)];
    let (is_long, has_elections) = (usize::from(!is_short), setup.waits || !is_short);
    let ordered = if has_elections { is_long } else { 1 };
    weights.extend(match setup.topology {
        Topology::Standalone => [(F::Restart, 2), (F::RestartFromOlderLog, 2)],
        Topology::Sentinel => {
            [(F::MasterKilledAndReplaced, ordered), (F::SentinelFailover, ordered)]
        }
        Topology::Cluster => [(F::MasterKilledAndReplaced, ordered), (F::Resharding, 3)],
    });
    if setup.replicas > 0 && has_elections {
        weights.extend([(F::MasterKilled, 1), (F::Partition, 1), (F::MasterFrozen, is_long)]);
        weights.extend([(F::ReplicaKilled, 1), (F::ReplicaLags, 1), (F::ReplicaFrozen, is_long)]);
    }
    deck(&weights, random)
}

/// Waits until `condition` holds, and gives up quietly after `millis`.
pub(crate) fn wait_briefly(millis: u64, condition: impl Fn() -> bool) {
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
        // Without workers, only the other point is ever reached.
        WireFault::LostJob | WireFault::DeadLink if random.u8(..8) == 0 => {
            (command, Rest::Orphaned)
        }
        WireFault::LostJob => (Point::InReply(JOB_PREFIX), Rest::Dropped),
        WireFault::DeadLink => (Point::Command(WAITS[random.usize(..WAITS.len())]), Rest::Orphaned),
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
    shared: &Shared,
    random: &mut Rng,
) -> Option<Incident> {
    let (progress, replica) = (&shared.progress, random.usize(..shared.addresses.replicas.max(1)));
    let (tag, outage) = (random.usize(..TAGS), Duration::from_millis(random.u64(50..700)));
    let lag_millis = random.u64(..1000).saturating_sub(100);
    let lag = || sleep(Duration::from_millis(lag_millis));
    let master = &servers.master_of(tag).server;
    let fills = matches!(fault, ServerFault::OutOfMemory | ServerFault::Eviction);
    progress.has_lacked_memory.fetch_or(fills, SeqCst);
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
        ServerFault::ReplicaLags => {
            let link = Link::Delayed(Duration::from_millis(random.u64(20..400)));
            servers.delay_replica(tag, replica, link, || sleep(outage));
        }
        ServerFault::ReplicaFrozen => {
            servers.replica_of(tag, replica).server.signal("STOP");
            sleep(outage + Duration::from_millis(900));
            servers.replica_of(tag, replica).server.signal("CONT");
        }
        ServerFault::ReplicaKilled => servers.kill_replica(tag, replica, || sleep(outage * 2)),
        ServerFault::Resharding => servers.reshard(random, || sleep(outage / 4)),
        ServerFault::MasterKilledAndReplaced
        | ServerFault::SentinelFailover
        | ServerFault::MasterKilled
        | ServerFault::MasterFrozen
        | ServerFault::Partition => return fail_over(fault, servers, wire, shared, random),
    }
    None
}

fn fail_over(
    fault: ServerFault,
    servers: &mut Servers,
    wire: &Wire,
    shared: &Shared,
    random: &mut Rng,
) -> Option<Incident> {
    let (fate, is_elected) = match fault {
        ServerFault::MasterKilledAndReplaced => (Fate::Killed, false),
        ServerFault::MasterKilled => (Fate::Killed, true),
        ServerFault::MasterFrozen => (Fate::Frozen, true),
        ServerFault::Partition => (Fate::CutOff, true),
        _ => (Fate::Alive, false),
    };
    // A short delay is the harder test, since nobody gives up on the replica for it.
    let delay = Link::Delayed(Duration::from_millis(random.u64(20..250)));
    let tags = if random.bool() { QUEUE_TAGS } else { TAGS };
    let plan = Failover {
        tag: random.usize(..tags),
        fate,
        is_elected,
        outage: Duration::from_millis(random.u64(50..700)),
        laggard: random.usize(..shared.addresses.replicas),
        link: if random.u8(..3) == 0 { Link::FROZEN } else { delay },
        lag: Duration::from_millis(random.u64(..1000).saturating_sub(100)),
        favours_laggard: random.u8(..3) > 0,
        leader: random.usize(..3),
    };
    servers.wait_until_whole(plan.tag);
    shared.fleets.renew(&shared.addresses, random.fork());
    if shared.addresses.waits {
        sleep(TIME_TO_SEE_REPLICAS);
    }
    let spare = || {
        wire.is_spared.store(true, SeqCst);
        wire.release();
    };
    let is_left = shared.progress.failovers.during(|| servers.fail_over(&plan, spare));
    wire.is_spared.store(false, SeqCst);
    (!is_left).then_some(Incident::StayedOnOldMaster)
}
