//! Clients that say anything, in any order. Their ids and tokens are nearly right, so that most
//! frames get past the first check.

use std::time::Duration;

use fastrand::Rng;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::internals::wire::{
    Ask, ControlRequest, Features, Hello, Lowering, Message, Ranged, Restatement, Role, Route,
    ShardReply, ShardRequest, Verdict,
};
use heirlock::{Backup, ByteRange, Grant, LockId, Mode, NodeId, SessionId, Token};
use heirlock_sim::rig::{CLUSTER, Line, Rig};

pub const LOCKS: u64 = 6;
/// Their nodes are those up to this one, and their keys those up to the same number.
const NODES: NodeId = 4;

pub struct HostileClients {
    random: Rng,
    lines: Vec<(Line, Hello)>,
    /// Every grant that any of them has had.
    pub grants: Vec<Grant>,
}

impl HostileClients {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), lines: Vec::new(), grants: Vec::new() }
    }

    pub fn forget_connections(&mut self) {
        self.lines.clear();
    }

    pub fn act(&mut self, rig: &mut Rig) {
        for &(line, _) in &self.lines {
            self.grants.extend(rig.read(line).into_iter().filter_map(|reply| match reply {
                Ranged { extent, message: ShardReply::Granted(grant), .. } => {
                    Some(with_range(grant, extent))
                }
                _ => None,
            }));
        }
        self.lines.retain(|&(line, _)| !rig.is_closed(line));
        let mut bytes = Vec::new();
        let line = match self.random.choice(&self.lines).copied().filter(|_| !self.one_in(5)) {
            Some((line, _)) if self.one_in(30) => return rig.hang_up(line),
            Some((line, hello)) => {
                (0..self.random.u8(1..5)).for_each(|_| self.frame(rig, hello, &mut bytes));
                line
            }
            None => {
                let (line, hello) = (rig.dial(), self.hello(rig));
                hello.encode(&mut bytes);
                self.lines.push((line, hello));
                line
            }
        };
        if self.one_in(20) {
            self.garble(&mut bytes);
        }
        let (first, second) = bytes.split_at(self.random.usize(..=bytes.len()));
        rig.write(line, first);
        rig.write(line, second);
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    fn garble(&mut self, bytes: &mut Vec<u8>) {
        let index = self.random.usize(..bytes.len());
        match self.random.u8(..4) {
            0 => self.random.fill(&mut bytes[index..]),
            1 => bytes.truncate(index),
            2 => bytes[index..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            _ => bytes[index] ^= 1 << self.random.u8(..8),
        }
    }

    fn hello(&mut self, rig: &Rig) -> Hello {
        let mut route = Route::numbered(self.random.usize(..=rig.setup.shards));
        let ours = rig.record.sessions.iter().filter(|entry| entry.key <= NODES.into());
        let role = match self.random.choice(ours.collect::<Vec<_>>()) {
            _ if self.one_in(10) => Role::Operator,
            Some(entry) if !self.one_in(3) => Role::Attach {
                session: if self.one_in(10) { self.session(rig) } else { entry.session },
                node: entry.node,
                key: entry.key,
                cluster: CLUSTER,
                epoch: rig.record.epoch,
                seen: self.token(),
            },
            _ => {
                route = if self.one_in(10) { route } else { Route::Control };
                Role::Join {
                    node: self.random.u32(..=NODES),
                    key: self.random.u64(..=u64::from(NODES)),
                    backup: self.backup(),
                    lease: Duration::from_millis(self.random.u64(..800)),
                    recall_timeout: self.one_in(4).then_some(Duration::from_millis(50)),
                }
            }
        };
        let takes_ranges = route != Route::Control && self.random.bool();
        let features =
            if takes_ranges { Features::RANGES | Features::AWAITED } else { Features::empty() };
        Hello { features, ..Hello::new(route, role) }
    }

    fn frame(&mut self, rig: &Rig, hello: Hello, bytes: &mut Vec<u8>) {
        let Hello { route, role, .. } = if self.one_in(40) { self.hello(rig) } else { hello };
        match (route, role) {
            _ if self.one_in(100) => self.hello(rig).encode(bytes),
            (_, Role::Operator) => self.query(rig).encode(bytes),
            (Route::Control, _) => self.control_request(rig).encode(bytes),
            (Route::Shard(shard), _) if hello.features.is_empty() || self.random.bool() => {
                self.shard_request(rig, shard).encode(bytes);
            }
            (Route::Shard(shard), _) => {
                let (range, message) = (self.range(), self.shard_request(rig, shard));
                let may_desire = matches!(message, ShardRequest::Acquire(..)) || self.one_in(30);
                let extent =
                    if may_desire && self.one_in(3) { range.hull(self.range()) } else { range };
                if message.lock().is_some() || self.one_in(10) {
                    Ranged { range, extent, message }.encode_in_full(bytes);
                } else {
                    message.encode(bytes);
                }
            }
        }
    }

    fn range(&mut self) -> ByteRange {
        let start = self.random.u64(..4);
        ByteRange::new(start, if self.one_in(4) { u64::MAX } else { start + self.random.u64(1..3) })
    }

    fn query(&mut self, rig: &Rig) -> Query {
        let (lock, session) = (Text(self.random.u64(..LOCKS).into()), Text(self.session(rig)));
        let (cursor, flag) = (self.random.bool().then(|| self.random.u32(..9)), self.random.bool());
        let queries = [
            Query::Status,
            Query::Nodes,
            Query::Recoveries,
            Query::Evict { node: self.random.u32(..=NODES), fenced: flag },
            Query::CloseRecovery { session },
            Query::Acknowledge { session },
            Query::Locks { cursor, marked_only: flag },
            Query::Lock { lock },
            Query::Waits,
            Query::Contended,
            Query::ClearMarks { lock },
        ];
        self.random.choice(queries).unwrap()
    }

    fn control_request(&mut self, rig: &Rig) -> ControlRequest {
        match self.random.u8(..30) {
            0 => ControlRequest::Close,
            1 => ControlRequest::Abandon,
            2..5 => ControlRequest::SetBackup(self.backup(), 0),
            5..8 => ControlRequest::Conclude(self.session(rig), Verdict::Done),
            8..10 => ControlRequest::Conclude(self.session(rig), Verdict::GiveUp),
            _ => ControlRequest::Heartbeat(self.random.u64(..)),
        }
    }

    fn shard_request(&mut self, rig: &Rig, shard: usize) -> ShardRequest<'static> {
        let is_here = |lock: LockId| lock.shard(rig.setup.shards) == shard;
        let locks: Vec<_> = (0..LOCKS).map(LockId::from).filter(|&lock| is_here(lock)).collect();
        let mut lock = self.random.choice(locks).unwrap_or(LockId::new(0));
        let (mut mode, mut token, from) = (self.mode(), self.token(), self.session(rig));
        let mut inherited_from = self.one_in(3).then_some(from);
        if let Some(grant) = self.recent_grant().filter(|it| is_here(it.lock) && !self.one_in(4)) {
            Grant { lock, token, inherited_from, .. } = grant;
            mode = if self.one_in(3) { mode } else { grant.mode };
        }
        let [first, second, third] = [(); 3].map(|()| self.one_in(3));
        let ask = Ask { mode: self.mode(), nowait: first, want_value: second, tell_queued: third };
        match self.random.u8(..20) {
            0..6 => ShardRequest::Acquire(lock, ask),
            6..9 => ShardRequest::Lower(Lowering {
                lock,
                token,
                keep: self.random.bool().then_some(ask.mode),
                settled: first,
                confirm: second,
                value: third.then_some(&[7; 32]),
            }),
            9..11 => ShardRequest::Cancel(lock, first.then_some(from)),
            11..15 => ShardRequest::Claim { lock, from, mode, tell_queued: first },
            15..17 => {
                let settled = second && inherited_from.is_some();
                let ask = (self.random.bool() && inherited_from.is_none()).then_some(ask);
                let hold = Restatement { lock, mode, token, inherited_from, settled, ask };
                ShardRequest::Restate(hold)
            }
            17 => ShardRequest::Restated,
            18 => ShardRequest::Unsettled(from),
            _ => ShardRequest::Ping,
        }
    }

    fn recent_grant(&mut self) -> Option<Grant> {
        self.random.choice(self.grants.iter().rev().take(8)).copied()
    }

    fn token(&mut self) -> Token {
        let guess = Token::new(self.random.u64(..4));
        self.recent_grant().filter(|_| self.random.bool()).map_or(guess, |grant| grant.token)
    }

    /// One that has failed, or any at all, even one that is yet to join.
    fn session(&mut self, rig: &Rig) -> SessionId {
        let next = rig.record.next_session;
        let any = SessionId::new(self.random.u64(next.saturating_sub(6)..next + 3));
        let failed = self.random.choice(&rig.record.recoveries).filter(|_| !self.one_in(3));
        failed.map_or(any, |recovery| recovery.session)
    }

    fn mode(&mut self) -> Mode {
        if self.one_in(3) { Mode::Exclusive } else { Mode::ALL[self.random.usize(..6)] }
    }

    fn backup(&mut self) -> Backup {
        match self.random.u32(..=NODES) {
            0 if self.random.bool() => Backup::WriteThrough,
            0 => Backup::None,
            node => Backup::Node(node),
        }
    }
}

fn with_range(mut grant: Grant, range: ByteRange) -> Grant {
    grant.range = range;
    grant
}
