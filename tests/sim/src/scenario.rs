//! The configuration that a seed draws.

use std::time::Duration;

use fastrand::Rng;
use heirlock::NodeId;
use heirlock::internals::client::core::CacheTerms;
use heirlock::internals::record::Record;
use heirlock::server::RecoveryScope;

use crate::faults::{Fault, Kind};
use crate::world::Setup;

/// Few, so that they are fought over.
pub const LOCKS_MAX: usize = 4;
/// Of each lock, where nodes write ranges. The bytes beyond are locked, and have no data.
pub const BYTES: usize = 8;
pub const PLACES_MAX: usize = LOCKS_MAX * BYTES;
/// The example of `docs/protocol.md`.
const CLUSTER_KEY: &str = "heirlock1:cluster:d70a8c46002ea728:\
                           000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

/// Where a node keeps what it has acknowledged and not yet flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// Also at this node, which may be itself.
    Mirror(NodeId),
    /// It has nothing of the kind.
    WriteThrough,
    /// Nowhere else, and it names no backup.
    Reckless,
}

#[derive(Clone, Copy, Debug)]
pub struct NodeSpec {
    pub protection: Protection,
    /// The copies that it keeps for others survive its crash.
    pub has_journal: bool,
    /// How many bytes it may have unflushed, and keep for another.
    pub room: usize,
    pub lease: Duration,
    pub recall_timeout: Option<Duration>,
    /// With one it uses the core as `Client` does, and otherwise as `Connection` does.
    pub cache: Option<CacheSpec>,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheSpec {
    pub terms: CacheTerms,
    pub users: usize,
    /// It has one call of a hook under way at most.
    pub hooks_block: bool,
}

/// Everything about a run but its timing.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(crate) seed: u64,
    pub(crate) setup: Setup,
    pub(crate) record: Record,
    /// Node `n` is at index `n - 1`.
    pub(crate) nodes: Vec<NodeSpec>,
    pub(crate) locks: usize,
    /// The longest lease, which every other duration is drawn around.
    pub(crate) lease: Duration,
    /// The longest that a node waits between two things that it does of its own accord.
    pub(crate) think_time: Duration,
    /// The longest that a message to the store or to a backup takes, faults aside.
    pub(crate) io_time: Duration,
    pub(crate) fault_time: Duration,
    /// The kinds of fault that occur. Leaving some out lets the others get further.
    pub(crate) faults: Vec<Fault>,
    /// One node fails at most and its backup is timely, so nothing at all may be lost.
    pub(crate) gentle: bool,
    /// The nodes write overlapping ranges, in place of whole stripes.
    pub(crate) has_ranges: bool,
    /// Backups go on accepting a session's copies after they have begun to claim, which breaks
    /// their duty. No seed draws it.
    pub careless_backups: bool,
}

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let gentle = random.u8(..4) == 0;
        let lease = Duration::from_millis(pick(random, &[100, 200, 400]));
        let part = |random: &mut Rng, calm: &[u32], wild: &[u32]| {
            let wild = if gentle { &[] } else { wild };
            lease / pick(random, &[calm, wild].concat())
        };
        let period = match random.u8(..5) {
            0 => None,
            _ if gentle => Some(4 * lease),
            _ => Some(pick(random, &[lease / 20, lease / 2, lease, 3 * lease])),
        };
        let etcd_lease = pick(random, &[None, None, Some(lease / 2), Some(2 * lease)]);
        let setup = Setup {
            shards: random.usize(1..=3),
            keys: (random.u8(..4) == 0).then(|| CLUSTER_KEY.parse().expect("a key")),
            etcd_lease,
            replicate: etcd_lease.is_some() && random.u8(..3) > 0,
            standby_patience: part(random, &[2, 4], &[12]),
            period,
            scope: pick(random, &[RecoveryScope::Held, RecoveryScope::Held, RecoveryScope::Shard]),
            full_period: random.u8(..5) == 0 && !(gentle && period.is_none()),
            max_lease: lease,
            provisional_delay: pick(random, &[Duration::ZERO, Duration::ZERO, lease / 2]),
            tokens_ahead: pick(random, &[2, 16, 1 << 26, 1 << 26]),
            wall_nanos: 1000,
            drops_receipts: random.u8(..4) == 0,
            latency: part(random, &[1000, 100, 50], &[15]),
            lag: part(random, &[10_000, 200], &[20]),
            write_time: part(random, &[200, 20], &[3]),
            erratic: true,
            drift_ppm: pick(random, &[0, 7500]),
        };
        let record = match random.u8(..10) {
            0 => Record {
                epoch: u64::MAX - 1000,
                token_limit: (1 << 63) - (1 << 40),
                next_session: u64::MAX - 10_000,
                ..Record::default()
            },
            _ => Record::default(),
        };
        let count = random.u32(2..=4);
        let nodes = (1..=count).map(|node| draw_node(random, node, count, lease, gentle)).collect();
        let may_occur = |kind| {
            kind == Kind::Gentle
                || kind == Kind::Harsh && !gentle
                || kind == Kind::Standby && setup.replicate
        };
        let drawn = Fault::ALL.iter().filter(|&&(_, kind)| may_occur(kind) && random.bool());
        let mut faults = Vec::from_iter(drawn.map(|&(fault, _)| fault));
        faults.push(Fault::CrashNode);
        // No clock could be right for counters so high (G6).
        if !gentle && record.epoch == 0 && random.u8(..4) == 0 {
            faults.extend([Fault::Restore, Fault::ForgetRestore]);
        }
        if setup.etcd_lease.is_some() {
            faults.extend([Fault::CutOffFromEtcd, Fault::Depose, Fault::ResetLookout]);
            faults.extend((!gentle).then_some(Fault::SplitClients));
        }
        let mut scenario = Self {
            seed,
            setup,
            record,
            nodes,
            locks: random.usize(1..=LOCKS_MAX),
            lease,
            think_time: part(random, &[30, 8, 3], &[]),
            io_time: part(random, &[500, 50], &[10]),
            fault_time: lease * random.u32(4..=12),
            faults,
            gentle,
            has_ranges: false,
            careless_backups: false,
        };
        // No node has a cache, some do, or all.
        let share = random.u8(..=2);
        for node in &mut scenario.nodes {
            node.cache = (random.u8(..2) < share).then(|| draw_cache(random, node.protection));
        }
        scenario
    }

    /// The same machines and faults, with nodes that write ranges of one or two locks.
    pub fn with_ranges(self) -> Self {
        Self { has_ranges: true, locks: self.locks.div_ceil(2), ..self }
    }

    /// Its nodes are only cut off or paused, so they fail while they still call their backups.
    pub fn with_lingering_nodes(self) -> Self {
        Self { faults: vec![Fault::Partition, Fault::PauseNode], gentle: false, ..self }
    }
}

fn draw_cache(random: &mut Rng, protection: Protection) -> CacheSpec {
    let terms = CacheTerms {
        capacity: pick(random, &[0, 1, 2, LOCKS_MAX, LOCKS_MAX]),
        has_flush_hook: protection != Protection::WriteThrough || random.bool(),
        has_invalidate_hook: random.bool(),
    };
    CacheSpec { terms, users: random.usize(1..=4), hooks_block: random.bool() }
}

fn draw_node(
    random: &mut Rng,
    node: NodeId,
    count: u32,
    lease: Duration,
    gentle: bool,
) -> NodeSpec {
    // Neighbours back each other up in pairs, or in a ring.
    let partner = if node.is_multiple_of(2) { node - 1 } else { node % count + 1 };
    let protection = match random.u8(..10) {
        0 => Protection::WriteThrough,
        1 if !gentle => Protection::Reckless,
        2 | 3 => Protection::Mirror(node),
        4 | 5 => Protection::Mirror(node % count + 1),
        _ => Protection::Mirror(partner),
    };
    NodeSpec {
        protection,
        has_journal: protection == Protection::Mirror(node) || random.bool(),
        room: pick(random, &[3000, 1 << 20, 1 << 20]),
        lease: if gentle || random.bool() { lease } else { lease * 3 / 4 },
        recall_timeout: (!gentle && random.u8(..6) == 0).then_some(2 * lease),
        cache: None,
    }
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
