//! A whole server's cores, joined in memory and stepped by hand, for clients that are raw bytes.

use std::collections::VecDeque;
use std::time::Duration;

use heirlock::internals::dispatch::{
    ControlCore, FromControl, ShardCore, SpaceId, ToControl, ToServer, ToShard, ToWriter,
};
use heirlock::internals::model::limits::{LEASE_MAX, PROVISIONAL_MARKS_DELAY, STANDBY_PATIENCE};
use heirlock::internals::model::{SpaceName, SpaceSettings, Time};
use heirlock::internals::record::Record;
use heirlock::internals::roster::{RosterConfig, Start};
use heirlock::internals::shard::{Quota, RecoveryScope, Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::{
    Features, Hello, Message, Role, Route, ShardReply, ShardRequest, Welcome, split_frame,
};
use heirlock::{Backup, NodeId, SessionId, Token};

pub const CLUSTER: u128 = 1;
const TURN: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Setup {
    pub shards: usize,
    pub scope: RecoveryScope,
    pub locks_max: usize,
    pub bytes_max: usize,
    pub tokens_ahead: u64,
    pub full_period: bool,
}

impl Default for Setup {
    fn default() -> Self {
        let scope = RecoveryScope::Held;
        Self {
            shards: 1,
            scope,
            locks_max: 1 << 20,
            bytes_max: usize::MAX,
            tokens_ahead: 1 << 20,
            full_period: false,
        }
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
    /// What would survive a crash.
    pub record: Record,
    pub shards_are_stalled: bool,
    pub disk_is_failing: bool,
    roster: RosterConfig,
    control: ControlCore,
    shards: Vec<ShardCore>,
    /// What the shards have yet to take.
    mail: VecDeque<(SpaceId, ToShard)>,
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
        let Setup { shards, scope, locks_max, bytes_max, tokens_ahead, full_period } = setup;
        let quota = Quota { locks: locks_max, bytes: bytes_max, ..Quota::default() };
        let recovery_period = Some(Duration::from_millis(300));
        let config = RosterConfig {
            shards,
            recovery_period,
            full_period,
            max_lease: LEASE_MAX,
            provisional_delay: PROVISIONAL_MARKS_DELAY,
            tokens_ahead,
            replicate: false,
            standby_patience: STANDBY_PATIENCE,
            io: "",
        };
        let start = Start::new(config, record, None, 0).unwrap();
        let shard = |index| {
            let config = ShardConfig { index, shards, scope, quota, seed: 0 };
            ShardCore::new(config, Default::default(), Time(0))
        };
        let mut rig = Self {
            setup,
            record: start.record().clone(),
            shards_are_stalled: false,
            disk_is_failing: false,
            roster: config,
            control: ControlCore::new(shards, Vec::new(), Default::default()),
            shards: (0..shards).map(shard).collect(),
            mail: VecDeque::new(),
            out: Outbox::default(),
            wires: Vec::new(),
            now: Time(0),
        };
        rig.tell_control(SpaceId::DEFAULT, ToControl::Elected(Box::new(start), Time::NEVER));
        rig.turn();
        rig
    }

    /// Opens a named space and begins its term. A crash forgets it.
    pub fn open_space(&mut self, id: SpaceId, name: SpaceName, settings: SpaceSettings) {
        let record = Record { cluster: CLUSTER + u128::from(id.0), ..Record::default() };
        let start = Start::new(self.roster.with(settings), record, None, 0).unwrap();
        self.tell_server(ToServer::Open(id, name, settings));
        self.tell_control(id, ToControl::Elected(Box::new(start), Time::NEVER));
        self.turn();
    }

    pub fn tell_server(&mut self, mail: ToServer) {
        self.control.handle_server_mail(mail, self.now, &mut self.out);
    }

    /// One turn of every thread.
    pub fn turn(&mut self) {
        self.now = self.now + TURN;
        self.finish_control_turn();
        if !self.shards_are_stalled {
            for index in 0..self.shards.len() {
                let shard = &mut self.shards[index];
                shard.start_turn(self.now);
                self.mail.iter().for_each(|(space, mail)| {
                    shard.handle_mail(*space, mail.clone(), &mut self.out)
                });
                shard.finish_turn(&mut self.out);
                while let Some((space, report)) = self.shards[index].poll() {
                    self.tell_control(space, report);
                }
            }
            self.mail.clear();
        }
        self.deliver();
    }

    fn finish_control_turn(&mut self) {
        self.control.finish_turn(self.now, &mut self.out);
        while let Some((ticket, _)) = self.control.poll_question() {
            self.tell_server(ToServer::Answer(ticket, Ok([].into())));
        }
        while let Some((space, output)) = self.control.poll() {
            match output {
                FromControl::ToWriter(_) if self.disk_is_failing => {
                    self.tell_control(space, ToControl::Written(Err("the disk is full".into())));
                }
                FromControl::ToWriter(ToWriter::Write(record)) => {
                    if space == SpaceId::DEFAULT {
                        self.record = record;
                    }
                    self.tell_control(space, ToControl::Written(Ok(())));
                }
                // It stands by until the next crash.
                FromControl::ToWriter(ToWriter::Disproved(_, record)) => self.record = record,
                FromControl::ToWriter(ToWriter::Resign(_)) => {}
                FromControl::ToWriter(ToWriter::TakeOver(..))
                | FromControl::Dial(..)
                | FromControl::Stopped(_) => unreachable!("it neither follows nor stops"),
                FromControl::ToEveryShard(mail) => self.mail.push_back((space, mail)),
                FromControl::HandOver(line, shard, handover) => {
                    self.wires[line.0].shard = Some(shard);
                    self.shards[shard].take_over(space, line, handover, &mut self.out);
                }
            }
        }
    }

    pub fn tell_control(&mut self, space: SpaceId, mail: ToControl) {
        self.control.handle_mail(space, mail, self.now, &mut self.out);
    }

    pub fn turns(&mut self, count: usize) {
        (0..count).for_each(|_| self.turn());
    }

    pub fn dial(&mut self) -> Line {
        let line = PeerId(self.wires.len());
        self.wires.push(Wire::default());
        self.out.reset(line);
        self.control.connect(line, None, self.now, &mut self.out);
        line
    }

    pub fn is_closed(&self, line: Line) -> bool {
        self.wires[line.0].is_closed
    }

    /// As a transport does when it has not got round to a connection's input.
    pub fn set_behind(&mut self, line: Line, behind: bool) {
        self.out.set_behind(line, behind);
    }

    /// Whether a transport would have stopped reading from it, or be about to.
    pub fn is_behind(&self, line: Line) -> bool {
        self.out.is_behind(line)
    }

    pub fn shard(&self, index: usize) -> &Shard {
        self.shards[index].shard()
    }

    pub fn hang_up(&mut self, line: Line) {
        if !std::mem::replace(&mut self.wires[line.0].is_closed, true) {
            match self.wires[line.0].shard {
                Some(shard) => self.shards[shard].handle_closed(line),
                None => self.control.handle_closed(line),
            }
        }
    }

    pub fn write(&mut self, line: Line, bytes: &[u8]) {
        match self.wires[line.0] {
            Wire { is_closed: true, .. } => {}
            Wire { shard: Some(shard), .. } => {
                self.shards[shard].handle_bytes(line, bytes, &mut self.out);
            }
            Wire { shard: None, .. } => {
                self.control.handle_bytes(line, bytes, &mut self.out);
                self.finish_control_turn();
            }
        }
        self.deliver();
    }

    /// To control, within one turn.
    pub fn write_together<'a>(&mut self, reads: impl IntoIterator<Item = (Line, &'a [u8])>) {
        reads
            .into_iter()
            .for_each(|(line, bytes)| self.control.handle_bytes(line, bytes, &mut self.out));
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
        self.send(line, Hello::new(route, role));
        line
    }

    /// Starts a session whose key is its node, and returns it with its control connection.
    pub fn join(
        &mut self,
        node: NodeId,
        backup: Backup,
        recall_timeout: Option<Duration>,
    ) -> (SessionId, Line) {
        self.join_for(Duration::from_secs(60), node, backup, recall_timeout)
    }

    pub fn join_for(
        &mut self,
        lease: Duration,
        node: NodeId,
        backup: Backup,
        recall_timeout: Option<Duration>,
    ) -> (SessionId, Line) {
        let key = node.into();
        let line =
            self.open(Route::Control, Role::Join { node, key, backup, lease, recall_timeout });
        self.turns(3);
        (self.read::<Welcome>(line)[0].session, line)
    }

    pub fn attach(&mut self, route: Route, session: SessionId, key: u64) -> Line {
        self.attach_with(Features::empty(), route, session, key)
    }

    pub fn attach_with(
        &mut self,
        features: Features,
        route: Route,
        session: SessionId,
        key: u64,
    ) -> Line {
        let (epoch, seen) = (self.record.epoch, Token::new(0));
        // `join` makes the key of the node.
        let role = Role::Attach { session, node: key as u32, key, cluster: CLUSTER, epoch, seen };
        let line = self.dial();
        self.send(line, Hello { features, ..Hello::new(route, role) });
        line
    }
}

pub fn decode_all<'a, M: Message<'a>>(mut bytes: &'a [u8]) -> Vec<M> {
    let frames = std::iter::from_fn(|| split_frame(&mut bytes));
    frames.filter_map(|(frame, body)| M::decode(frame, body).ok()).collect()
}
