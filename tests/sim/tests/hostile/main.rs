//! The roster and the shards under clients that break every rule, across crashes and stalls.
//! Nothing may panic, since that ends a server, and a bystander must keep what it holds.
//!
//! `HEIRLOCK_SEED=17` replays one history, and `HEIRLOCK_SEEDS=100000` runs that many.

mod cases;
mod clients;
mod ranges;
mod spaces;

use fastrand::Rng;
use heirlock::internals::shard::RecoveryScope;
use heirlock::internals::wire::operator::{Answer, LockRow, Query, Text};
use heirlock::internals::wire::{
    Ask, ControlReply, ControlRequest, Restatement, Role, Route, ShardReply, ShardRequest,
};
use heirlock::{Backup, Grant, LockId, Mode, NodeId, SessionId};

use clients::HostileClients;
use heirlock_sim::rig::{Line, Rig, Setup, decode_all};

const HISTORIES: u64 = 200;
const STEPS: usize = 1500;

/// A session that takes two locks and then minds its own business.
struct Bystander {
    session: SessionId,
    control: Line,
    shards: Vec<Line>,
    holds: Vec<Grant>,
}

impl Bystander {
    const NODE: NodeId = 0x5eed_cafe;

    fn join(rig: &mut Rig) -> Self {
        let (session, control) = rig.join(Self::NODE, Backup::None, None);
        let mut bystander = Self { session, control, shards: Vec::new(), holds: Vec::new() };
        bystander.reconnect(rig);
        for (lock, mode) in [(0.into(), Mode::Exclusive), (1.into(), Mode::ConcurrentRead)] {
            let line = bystander.shards[LockId::shard(lock, rig.setup.shards)];
            let replies = rig.ask(line, ShardRequest::Acquire(lock, Ask::new(mode)));
            let [.., ShardReply::Granted(grant)] = replies[..] else { panic!("{replies:?}") };
            bystander.holds.push(grant);
        }
        bystander
    }

    /// It comes back first: a new server has to believe whoever restates a lock first (R2).
    fn reconnect(&mut self, rig: &mut Rig) {
        let (session, key) = (self.session, Self::NODE.into());
        self.control = rig.attach(Route::Control, session, key);
        let routes = (0..rig.setup.shards).map(Route::Shard);
        self.shards = routes.map(|route| rig.attach(route, session, key)).collect();
        for &Grant { lock, mode, token, .. } in &self.holds {
            let (inherited_from, settled, ask) = Default::default();
            let hold = Restatement { lock, mode, token, inherited_from, settled, ask };
            rig.send(self.shards[lock.shard(rig.setup.shards)], ShardRequest::Restate(hold));
        }
        self.shards.iter().for_each(|&line| rig.send(line, ShardRequest::Restated));
    }

    fn assert_untouched(&self, rig: &mut Rig, others: &[Grant]) {
        rig.send(self.control, ControlRequest::Heartbeat(1));
        assert!(rig.read(self.control).contains(&ControlReply::Renewed(1)));
        assert!(self.shards.iter().all(|&line| !rig.is_closed(line)));
        for &Grant { lock, mode, token, .. } in &self.holds {
            let rival = others.iter().find(|other| other.lock == lock && !other.mode.fits(mode));
            assert_eq!(rival, None);
            let line = rig.open(Route::Shard(lock.shard(rig.setup.shards)), Role::Operator);
            rig.send(line, Query::Lock { lock: Text(lock) });
            let bytes = rig.read_bytes(line);
            let [Answer::Row(row), _] = decode_all(&bytes)[..] else { panic!("{lock} is gone") };
            let holders = serde_json::from_slice::<LockRow>(row).unwrap().holders;
            let (ours, theirs): (Vec<_>, Vec<_>) =
                holders.iter().partition(|holder| holder.session.0 == self.session);
            assert!(matches!(ours[..], [it] if (it.mode.0, it.token.0) == (mode, token)));
            assert!(theirs.iter().all(|holder| holder.mode.0.fits(mode)));
        }
    }
}

/// Plays one history and returns the hostile clients' grants.
fn play(seed: u64) -> Vec<Grant> {
    let mut random = Rng::with_seed(!seed);
    let mut rig = Rig::new(Setup {
        shards: random.usize(1..=2),
        scope: if random.u8(..4) == 0 { RecoveryScope::Shard } else { RecoveryScope::Held },
        locks_max: random.usize(3..12),
        bytes_max: if random.u8(..4) == 0 { random.usize(200..1500) } else { usize::MAX },
        tokens_ahead: random.u64(4..40),
        full_period: random.bool(),
    });
    let mut bystander = Bystander::join(&mut rig);
    let mut hostile = HostileClients::new(seed);
    for _ in 0..STEPS {
        match random.u16(..1000) {
            0..3 => {
                bystander.assert_untouched(&mut rig, &hostile.grants);
                rig.crash();
                hostile.forget_connections();
                bystander.reconnect(&mut rig);
            }
            3..20 => rig.disk_is_failing = random.u8(..5) == 0,
            20..50 => rig.shards_are_stalled = random.u8(..5) == 0,
            50..250 => rig.turn(),
            _ => hostile.act(&mut rig),
        }
    }
    bystander.assert_untouched(&mut rig, &hostile.grants);
    hostile.grants
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn no_client_can_bring_down_the_server_or_disturb_a_bystander() {
    let replayed = setting("HEIRLOCK_SEED");
    let all = 0..setting("HEIRLOCK_SEEDS").unwrap_or(0).max(HISTORIES);
    let (mut claims, mut blind_claims) = (0, 0);
    for seed in replayed.map_or(all, |seed| seed..seed + 1) {
        let grants = std::panic::catch_unwind(|| play(seed));
        let grants = grants.unwrap_or_else(|_| panic!("replay with HEIRLOCK_SEED={seed}"));
        claims += grants.iter().filter(|grant| grant.inherited_from.is_some()).count();
        blind_claims += grants.iter().filter(|grant| grant.unverified).count();
    }
    let went_deep = 0 < blind_claims && blind_claims < claims;
    assert!(replayed.is_some() || went_deep, "{claims} claims, {blind_claims} of them blind");
}
