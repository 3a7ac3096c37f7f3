//! What holders hear of those who wait (G4, G5), and when the server gives up on one (S2, S7). The
//! clients are raw frames, so they can do what the library would not.

mod contact;
mod frames;
mod timeout;

use std::time::Duration;

use heirlock::internals::wire::{
    Ask, ControlReply, ControlRequest, Features, Lowering, Restatement, Route, ShardReply,
    ShardRequest,
};
use heirlock::{Backup, Grant, LockId, Mode, NodeId, SessionId};
use heirlock_sim::rig::{Line, Rig, Setup};

/// In turns of the rig.
const LEASE: usize = 100;
const TIMEOUT: usize = 50;
const TURN: Duration = Duration::from_millis(10);

type Node = usize;

struct Client {
    session: SessionId,
    features: Features,
    control: Line,
    lines: Vec<Line>,
    is_evicted: bool,
    /// It pings the shards along with its heartbeats.
    probes: bool,
}

/// Sessions whose heartbeats always arrive.
struct Stage {
    rig: Rig,
    clients: Vec<Client>,
    turns: usize,
}

impl Stage {
    fn new(shards: usize) -> Self {
        Self { rig: Rig::new(Setup { shards, ..Setup::default() }), clients: Vec::new(), turns: 0 }
    }

    fn join(&mut self) -> Node {
        self.join_with(Features::AWAITED, None)
    }

    fn join_timed(&mut self) -> Node {
        self.join_with(Features::AWAITED, Some(TURN * TIMEOUT as u32))
    }

    fn join_with(&mut self, features: Features, timeout: Option<Duration>) -> Node {
        self.beat();
        let (node, lease) = (self.clients.len(), TURN * LEASE as u32);
        let (session, control) =
            self.rig.join_for(lease, node as NodeId + 1, Backup::WriteThrough, timeout);
        let lines = vec![control; self.rig.setup.shards];
        let (is_evicted, probes) = (false, true);
        self.clients.push(Client { session, features, control, lines, is_evicted, probes });
        (0..self.rig.setup.shards).for_each(|shard| self.reconnect(node, shard, &[]));
        self.heard(node);
        node
    }

    fn attach(&mut self, node: Node, shard: usize) -> Line {
        let Client { session, features, ref mut lines, .. } = self.clients[node];
        lines[shard] =
            self.rig.attach_with(features, Route::Shard(shard), session, node as u64 + 1);
        lines[shard]
    }

    fn reconnect(&mut self, node: Node, shard: usize, holds: &[Grant]) {
        let line = self.attach(node, shard);
        holds.iter().for_each(|&hold| self.restate(node, hold));
        self.rig.send(line, ShardRequest::Restated);
    }

    fn restate(&mut self, node: Node, Grant { lock, mode, token, .. }: Grant) {
        let (inherited_from, settled, ask) = Default::default();
        let said = Restatement { lock, mode, token, inherited_from, settled, ask };
        self.send(node, lock, ShardRequest::Restate(said));
    }

    fn send(&mut self, node: Node, lock: LockId, request: ShardRequest) {
        self.rig.send(self.clients[node].lines[lock.shard(self.rig.setup.shards)], request);
    }

    fn ask(&mut self, node: Node, lock: impl Into<LockId> + Copy, mode: Mode) {
        self.send(node, lock.into(), ShardRequest::Acquire(lock.into(), Ask::new(mode)));
    }

    fn poll(&mut self, node: Node, lock: LockId, mode: Mode) {
        self.send(node, lock, ShardRequest::Acquire(lock, Ask { nowait: true, ..Ask::new(mode) }));
    }

    fn cancel(&mut self, node: Node, lock: LockId) {
        self.send(node, lock, ShardRequest::Cancel(lock, None));
    }

    fn take(&mut self, node: Node, lock: impl Into<LockId> + Copy, mode: Mode) -> Grant {
        self.heard(node);
        self.ask(node, lock, mode);
        let replies = self.heard(node);
        let [ShardReply::Granted(grant)] = replies[..] else { panic!("{replies:?}") };
        grant
    }

    fn lower(&mut self, node: Node, Grant { lock, token, .. }: Grant, keep: Option<Mode>) {
        let (settled, confirm, value) = Default::default();
        let lowering = Lowering { lock, token, keep, settled, confirm, value };
        self.send(node, lock, ShardRequest::Lower(lowering));
    }

    /// The replies about locks.
    fn heard(&mut self, node: Node) -> Vec<ShardReply> {
        let replies = self.clients[node].lines.iter().flat_map(|&line| self.rig.read(line));
        replies.filter(|it| !matches!(it, ShardReply::Ready | ShardReply::Pong)).collect()
    }

    fn beat(&mut self) {
        for client in &mut self.clients {
            self.rig.send(client.control, ControlRequest::Heartbeat(1));
            client.is_evicted |= !self.rig.read(client.control).contains(&ControlReply::Renewed(1));
            let probed = client.lines.iter().filter(|_| client.probes);
            probed.for_each(|&line| self.rig.send(line, ShardRequest::Ping));
        }
    }

    fn wait(&mut self, turns: usize) {
        for _ in 0..turns {
            self.rig.turn();
            self.turns += 1;
            if self.turns.is_multiple_of(LEASE / 6) {
                self.beat();
            }
        }
    }

    fn is_evicted(&mut self, node: Node) -> bool {
        self.beat();
        self.clients[node].is_evicted
    }

    fn is_granted(&mut self, node: Node) -> bool {
        self.heard(node).iter().any(|reply| matches!(reply, ShardReply::Granted(_)))
    }
}
