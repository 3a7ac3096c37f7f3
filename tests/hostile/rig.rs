//! A whole server's state machines, wired together in memory and stepped by hand.

use std::collections::VecDeque;
use std::time::Duration;

use heirlock::internals::model::Time;
use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::ToShard;
use heirlock::internals::roster::{Porter, RosterConfig, Start};
use heirlock::internals::shard::{Quota, RecoveryScope, Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::{
    Hello, Message, Role, Route, ShardReply, ShardRequest, Welcome, split_frame,
};
use heirlock::{Backup, NodeId, SessionId, Token};

pub const CLUSTER: u128 = 1;
const TURN: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Setup {
    pub shards: usize,
    pub scope: RecoveryScope,
    pub locks_max: usize,
    pub tokens_ahead: u64,
    pub full_period: bool,
}

impl Default for Setup {
    fn default() -> Self {
        let scope = RecoveryScope::Held;
        Self { shards: 1, scope, locks_max: 1 << 20, tokens_ahead: 1 << 20, full_period: false }
    }
}

/// One connection. It keeps its number when it is handed to a shard.
pub type Line = PeerId;

#[derive(Default)]
struct Wire {
    shard: Option<usize>,
    is_closed: bool,
    unread: Vec<u8>,
}

pub struct Rig {
    pub setup: Setup,
    pub shards: Vec<Shard>,
    /// What would survive a crash.
    pub record: Record,
    pub shards_are_stalled: bool,
    pub disk_is_failing: bool,
    porter: Porter,
    news: VecDeque<ToShard>,
    out: Outbox,
    wires: Vec<Wire>,
    now: Time,
}

impl Rig {
    pub fn new(setup: Setup) -> Self {
        Self::start(setup, Record { cluster: CLUSTER, ..Record::default() })
    }

    pub fn crash(&mut self) {
        *self = Self::start(self.setup, self.record.clone());
    }

    fn start(setup: Setup, record: Record) -> Self {
        let Setup { shards, scope, locks_max, tokens_ahead, full_period } = setup;
        let quota = Quota { locks: locks_max, ..Quota::default() };
        let recovery_period = Some(Duration::from_millis(300));
        let config = RosterConfig { shards, recovery_period, full_period, tokens_ahead, io: "" };
        let start = Start::new(config, record, 0).unwrap();
        let (record, first_token) = (start.record().clone(), start.first_token());
        let (roster, opening) = start.finish(Time(0));
        let shard = |index| {
            let (cluster, epoch, seed) = (CLUSTER, record.epoch, 0);
            let config =
                ShardConfig { index, shards, cluster, epoch, first_token, scope, quota, seed };
            Shard::new(config, opening.clone(), Time(0))
        };
        let mut porter = Porter::new(shards, Default::default());
        porter.take_office(roster, Time::NEVER);
        Self {
            setup,
            shards: (0..shards).map(shard).collect(),
            record,
            shards_are_stalled: false,
            disk_is_failing: false,
            porter,
            news: VecDeque::new(),
            out: Outbox::default(),
            wires: Vec::new(),
            now: Time(0),
        }
    }

    /// One turn of every thread.
    pub fn turn(&mut self) {
        self.now = self.now + TURN;
        self.porter.handle_time(self.now, &mut self.out);
        let roster = self.porter.roster.as_mut().unwrap();
        if let Some(record) = roster.poll_write() {
            if self.disk_is_failing {
                roster.handle_written(Err("the disk is full".into()));
            } else {
                self.record = record;
                roster.handle_written(Ok(()));
            }
        }
        self.news.extend(std::iter::from_fn(|| roster.poll_mail()));
        if !self.shards_are_stalled {
            for (index, shard) in self.shards.iter_mut().enumerate() {
                self.news.iter().for_each(|news| shard.handle_mail(news.clone(), &mut self.out));
                shard.work(&mut self.out);
                while let Some(report) = shard.poll_mail() {
                    roster.handle_mail(index, report, &mut self.out);
                }
            }
            self.news.clear();
        }
        self.deliver();
    }

    pub fn turns(&mut self, count: usize) {
        (0..count).for_each(|_| self.turn());
    }

    pub fn dial(&mut self) -> Line {
        let line = PeerId(self.wires.len());
        self.wires.push(Wire::default());
        self.out.reset(line);
        self.porter.lobby.enter(line, None, self.now, &mut self.out);
        line
    }

    pub fn is_closed(&self, line: Line) -> bool {
        self.wires[line.0].is_closed
    }

    pub fn hang_up(&mut self, line: Line) {
        if !std::mem::replace(&mut self.wires[line.0].is_closed, true) {
            match self.wires[line.0].shard {
                Some(shard) => self.shards[shard].handle_closed(line),
                None => self.porter.handle_closed(line),
            }
        }
    }

    pub fn write(&mut self, line: Line, bytes: &[u8]) {
        match self.wires[line.0] {
            Wire { is_closed: true, .. } => {}
            Wire { shard: Some(shard), .. } => {
                self.shards[shard].handle_bytes(line, bytes, &mut self.out);
            }
            Wire { shard: None, .. } => self.porter.handle_bytes(line, bytes, &mut self.out),
        }
        while let Some((line, shard, opening)) = self.porter.poll_handover() {
            self.wires[line.0].shard = Some(shard);
            self.shards[shard].handle_bytes(line, &opening, &mut self.out);
        }
        self.deliver();
    }

    pub fn send<'a>(&mut self, line: Line, message: impl Message<'a>) {
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        self.write(line, &bytes);
    }

    fn deliver(&mut self) {
        while let Some(line) = self.out.next_touched() {
            let wire = &mut self.wires[line.0];
            wire.unread.append(self.out.unsent(line));
            wire.is_closed |= self.out.is_closing(line);
        }
    }

    pub fn read_bytes(&mut self, line: Line) -> Vec<u8> {
        std::mem::take(&mut self.wires[line.0].unread)
    }

    /// The messages of one kind that have arrived. Any others are dropped.
    pub fn read<M: for<'a> Message<'a>>(&mut self, line: Line) -> Vec<M> {
        decode_all(&self.read_bytes(line))
    }

    pub fn ask(&mut self, line: Line, request: ShardRequest) -> Vec<ShardReply> {
        self.send(line, request);
        self.read(line)
    }

    pub fn open(&mut self, route: Route, role: Role) -> Line {
        let line = self.dial();
        self.send(line, Hello { route, role });
        line
    }

    /// Starts a session whose key is its node, and returns it with its control connection.
    pub fn join(
        &mut self,
        node: NodeId,
        backup: Backup,
        recall_timeout: Option<Duration>,
    ) -> (SessionId, Line) {
        let (key, lease) = (node.into(), Duration::from_secs(60));
        let line =
            self.open(Route::Control, Role::Join { node, key, backup, lease, recall_timeout });
        self.turns(3);
        (self.read::<Welcome>(line)[0].session, line)
    }

    pub fn attach(&mut self, route: Route, session: SessionId, key: u64) -> Line {
        let (epoch, seen) = (self.record.epoch, Token::new(0));
        // `join` makes the key of the node.
        self.open(
            route,
            Role::Attach { session, node: key as u32, key, cluster: CLUSTER, epoch, seen },
        )
    }
}

pub fn decode_all<'a, M: Message<'a>>(mut bytes: &'a [u8]) -> Vec<M> {
    let frames = std::iter::from_fn(|| split_frame(&mut bytes));
    frames.filter_map(|(frame, body)| M::decode(frame, body).ok()).collect()
}
