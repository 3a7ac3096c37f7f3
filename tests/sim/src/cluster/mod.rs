//! Model cache nodes over a model store, with the checkers watching them.
//!
//! Each lock guards one stripe, whose data is a version number. The nodes leave their duties to
//! `heirlock::mirror`, and otherwise do whatever the seed says. Some use the client's core as
//! `Connection` does, and the others, in [`cached`], as `Client` does. Those in [`ranges`] write
//! bytes instead, under the same faults.

mod cached;
mod heir;
mod lives;
mod mirror;
mod observe;
mod ranges;
mod restore;
mod stripe;
mod workload;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use heirlock::internals::client::core::Machine;
use heirlock::internals::model::Time;
use heirlock::internals::record::RecoveryEntry;
use heirlock::mirror::{Call, Copies, Declined, Receipt};
use heirlock::{Event, NodeId, SessionId, Token};

use crate::checks::{
    Acknowledged, BackupFirst, Beliefs, Checked, Invariant, Knowledge, Orders, Periods, Tokens,
    Values, Version, Watched,
};
use crate::faults::FaultStep;
use crate::scenario::{LOCKS_MAX, NodeSpec, Scenario};
use crate::tally::{Path, Tally};
use crate::world::{ClientId, World};
use cached::Host;
use heir::Heir;
use mirror::{Data, Mirroring};
use ranges::{ByteWrite, Disks, Writer};
use restore::Restores;
use stripe::{Stripe, lock_id, number};

/// A node's number, less one.
pub type NodeIndex = usize;

pub enum Alarm {
    /// A node is to start a new life, unless it has one.
    Start(NodeIndex),
    /// A message reaches one life of a node. It is lost if that life is over.
    Message(NodeIndex, ClientId, Message),
    /// A call reaches whichever life of a backup there is, from this life of a primary.
    Call(NodeIndex, (NodeIndex, ClientId), Call<Data>),
    /// A request reaches the store.
    Store(NodeIndex, ClientId, StoreRequest),
    /// A write of one byte that has been held up reaches the store.
    Write(ByteWrite),
    Fault,
    FaultStep(FaultStep),
}

pub enum Message {
    /// Time to do something of its own accord.
    Act,
    /// Time for a slow task or hook to go on.
    Wake,
    /// Time to drop some future.
    DropErrand,
    Stored(StoreRequest, Result<Version, Fenced>),
    Call((NodeIndex, ClientId), Call<Data>),
    /// The answer to a call with this naming.
    Answer(u64, Result<Receipt, Declined>),
    /// The call with this naming and number should have been answered by now.
    Overdue(u64, u64),
    /// Time to act on the notice of this session's failure.
    Recover(SessionId),
}

#[derive(Clone, Copy)]
pub struct StoreRequest {
    lock: usize,
    token: Token,
    /// None for a read.
    write: Option<Version>,
    /// It flushes a copy of this failed session's.
    inherited_from: Option<SessionId>,
}

pub struct Fenced;

pub struct Node {
    pub spec: NodeSpec,
    pub life: Option<Life>,
    copies: Copies<Data>,
    /// Those of an earlier process with its number, which was only frozen and may come back.
    frozen: Option<Copies<Data>>,
}

/// What a node has for the length of one session.
#[derive(Default)]
pub struct Life {
    pub client: ClientId,
    /// None until it is ready.
    pub session: Option<SessionId>,
    /// If it has a cache.
    host: Option<Host>,
    /// If it writes ranges. It then has no use for what follows, up to its inbox.
    pub writer: Option<Writer>,
    beliefs: Beliefs,
    /// As the checkers last saw it.
    valid_until: Option<Time>,
    stripes: [Stripe; LOCKS_MAX],
    /// None until it is ready.
    mirroring: Option<Mirroring>,
    heir: Heir,
    pub members: Watched,
    /// Messages wait here for its next turn, which a pause puts off.
    inbox: VecDeque<Message>,
    /// It is to flush everything and close.
    leaving: bool,
    /// It has closed or abandoned its session, and does nothing more.
    ended: bool,
    has_seen_restart: bool,
}

/// What the nodes do of their own accord.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Busy,
    /// They ask for nothing new and give up nothing unless it is recalled.
    Quiet,
    /// They close, and start no new life.
    Leaving,
}

pub struct Cluster {
    pub world: World<Alarm>,
    pub scenario: Scenario,
    pub nodes: Vec<Node>,
    pub phase: Phase,
    pub tally: Tally,
    /// The next node to be seen holding an inherited lock is to crash.
    pub crash_next_heir: bool,
    /// The server is to crash once the record's recoveries are no longer these.
    pub awaited_change: Option<Vec<RecoveryEntry>>,
    /// By lock: the data, and the highest token seen.
    store: [(Version, Token); LOCKS_MAX],
    disks: Disks,
    last_version: Version,
    /// The last that the checkers were shown.
    epoch: u64,
    /// Locks and failed sessions that have had an heir, and which.
    heirs: BTreeMap<(usize, SessionId), SessionId>,
    restores: Restores,

    tokens: Tokens,
    values: Values,
    backup_first: BackupFirst,
    periods: Periods,
    knowledge: Knowledge,
    orders: Orders,
    acknowledged: Acknowledged,
}

impl Cluster {
    pub fn new(scenario: Scenario, world: World<Alarm>) -> Self {
        let node = |(index, &spec): (_, &NodeSpec)| Node {
            spec,
            life: None,
            copies: Copies::new(node_at(index), spec.room),
            frozen: None,
        };
        let mut cluster = Self {
            nodes: scenario.nodes.iter().enumerate().map(node).collect(),
            world,
            scenario,
            phase: Phase::Busy,
            crash_next_heir: false,
            awaited_change: None,
            tally: Tally::of_one_run(),
            store: [(0, Token::new(0)); LOCKS_MAX],
            disks: Disks::default(),
            last_version: 0,
            epoch: 0,
            heirs: BTreeMap::new(),
            restores: Restores::default(),
            tokens: Tokens::default(),
            values: Values::default(),
            periods: Periods::default(),
            knowledge: Knowledge::default(),
            orders: Orders::default(),
            backup_first: BackupFirst::default(),
            acknowledged: Acknowledged::default(),
        };
        cluster.world.start_server();
        (0..cluster.nodes.len()).for_each(|index| cluster.start(index));
        cluster
    }

    pub fn deliver(&mut self, index: NodeIndex, client: ClientId, message: Message) {
        if let Some(life) = self.nodes[index].life.as_mut().filter(|life| life.client == client) {
            life.inbox.push_back(message);
            self.world.nudge(client);
        }
    }

    /// The store refuses a write with a lower token than it has seen, on a read or a write. Under
    /// one token it keeps writes in their order.
    pub fn serve_store(&mut self, index: NodeIndex, client: ClientId, request: StoreRequest) {
        let StoreRequest { lock, token, write, .. } = request;
        let (data, highest) = &mut self.store[lock];
        let fenced = token < *highest;
        let is_straggler = token == *highest && write < Some(*data);
        *highest = token.max(*highest);
        *data = write.filter(|_| !fenced && !is_straggler).unwrap_or(*data);
        let result = if fenced { Err(Fenced) } else { Ok(*data) };
        if let Some(version) = write {
            let verb = if fenced { "refuses" } else { "takes" };
            self.world
                .note(format_args!("the store {verb} v{version} on lock {lock} from {client}"));
            if fenced {
                self.tally.reach(Path::Fenced);
            }
        }
        let delay = self.io_delay();
        self.world
            .set_alarm(delay, Alarm::Message(index, client, Message::Stored(request, result)));
    }

    /// Runs a node whose client has had a turn.
    pub fn turn(&mut self, client: ClientId) -> Checked {
        let is_it = |node: &Node| node.life.as_ref().is_some_and(|life| life.client == client);
        let index = self.nodes.iter().position(is_it).expect("ended clients are crashed");
        if self.scenario.has_ranges {
            return self.run_writer(index);
        }
        let has_cache = self.has_cache(index);
        while !has_cache && let Some(event) = self.world.next_event(client) {
            self.observe_event(index, &event)?;
            match event {
                Event::Closed => return self.end_life(index, heirlock::Error::Closed),
                Event::Lost(error) => return self.end_life(index, error),
                event => self.handle_event(index, event)?,
            }
        }
        while let Some(message) = self.life(index).inbox.pop_front() {
            match message {
                _ if self.life(index).ended => {}
                Message::Act => self.act_unprompted(index)?,
                Message::Wake => {}
                Message::DropErrand => self.drop_an_errand(index),
                Message::Stored(request, result) => match request.inherited_from {
                    Some(failed) => {
                        self.nodes[index].copies.stored(
                            failed,
                            lock_id(request.lock),
                            result.is_ok(),
                        );
                    }
                    None => self.handle_stored(index, request, result)?,
                },
                Message::Call(from, call) => self.answer_call(index, from, call),
                Message::Answer(naming, answer) => self.handle_answer(index, naming, answer),
                Message::Overdue(naming, number) => self.handle_overdue(index, naming, number),
                Message::Recover(failed) => self.recover(index, failed),
            }
        }
        self.run_library(index)?;
        if has_cache {
            if let Some(end) = self.run_host(index)? {
                return self.end_life(index, end);
            }
        } else if self.life(index).session.is_some() && !self.life(index).ended {
            (0..self.scenario.locks).for_each(|lock| self.advance_stripe(index, lock));
            self.run_library(index)?;
            self.close_if_ready(index);
        }
        self.world.flush(client);
        self.observe_beliefs(index)?;
        let is_heir = !self.life(index).beliefs.inherited.is_empty();
        self.ambush_heir(index, is_heir);
        Ok(())
    }

    fn ambush_heir(&mut self, index: NodeIndex, is_heir: bool) {
        if is_heir && self.crash_next_heir && self.is_wild() && self.world.random.bool() {
            self.crash_next_heir = false;
            let downtime = self.world.delay(2 * self.scenario.lease);
            self.crash(index, false, downtime);
        }
    }

    /// Does all that the mirror library has for it to do.
    fn run_library(&mut self, index: NodeIndex) -> Checked {
        if self.life(index).session.is_none() || self.life(index).ended {
            return Ok(());
        }
        self.run_duties(index);
        self.run_primary(index)
    }

    fn handle_ready(&mut self, index: NodeIndex, session: SessionId) {
        self.life(index).session = Some(session);
        self.start_mirroring(index);
    }

    fn handle_event(&mut self, index: NodeIndex, event: Event) -> Checked {
        match event {
            _ if self.life(index).ended => {}
            Event::Ready { session, .. } => {
                self.handle_ready(index, session);
                let session = &mut self.machine(index).session;
                session.watch_members().and_then(|()| session.list_members(None)).expect("open");
            }
            Event::Granted { grant, .. } => match grant.inherited_from {
                Some(failed) => self.handle_claimed(index, failed, grant.lock, Ok(grant.token)),
                None => self.life(index).stripes[number(grant.lock)].note_grant(&grant),
            },
            Event::Refused { lock, inherited_from, reason, .. } => match inherited_from {
                Some(failed) => self.handle_claimed(index, failed, lock, Err(reason)),
                None => self.life(index).stripes[number(lock)].asking = false,
            },
            Event::Recall { lock, inherited_from, wanted, .. } => match inherited_from {
                Some(failed) => self.nodes[index].copies.recalled(failed, lock),
                None => self.life(index).stripes[number(lock)].recalled.insert(wanted),
            },
            Event::NodeFailed { session, naming, .. } => {
                self.handle_failure(index, session, naming)
            }
            Event::Released { lock, inherited_from: Some(failed), .. } => {
                self.nodes[index].copies.settled(failed, lock)
            }
            Event::BackupSet { backup, .. } => self.handle_backup_set(index, backup),
            Event::Members { result: Ok(members), .. } => self.handle_members(index, &members),
            Event::MemberJoined { member, .. } => {
                return self.life(index).members.check_joined(member.node, member.session);
            }
            Event::MemberLeft { member, .. } => {
                self.handle_member_left(index, member.session);
                return self.life(index).members.check_left(member.node, member.session);
            }
            _ => {}
        }
        Ok(())
    }

    fn ask_store(&mut self, index: NodeIndex, request: StoreRequest) {
        // Only a write that outlasts its session can meet the fence.
        let lingers = request.write.is_some() && self.is_wild() && self.world.random.u8(..16) == 0;
        let delay =
            if lingers { self.world.delay(4 * self.scenario.lease) } else { self.io_delay() };
        let client = self.life(index).client;
        self.world.set_alarm(delay, Alarm::Store(index, client, request));
    }

    /// Now and then a message lingers for longer than a lease.
    fn io_delay(&mut self) -> Duration {
        let lingers = self.is_wild() && self.world.random.u8(..100) == 0;
        self.world.delay(if lingers { 4 * self.scenario.lease } else { self.scenario.io_time })
    }

    /// Whether nodes may be slow, or give up where they need not.
    fn is_wild(&self) -> bool {
        self.phase == Phase::Busy && !self.scenario.gentle
    }

    fn remind(&mut self, index: NodeIndex, delay: Duration, message: Message) {
        let client = self.life(index).client;
        self.world.set_alarm(delay, Alarm::Message(index, client, message));
    }

    pub fn lives(&self) -> impl Iterator<Item = &Life> {
        self.nodes.iter().filter_map(|node| node.life.as_ref())
    }

    fn life(&mut self, index: NodeIndex) -> &mut Life {
        self.nodes[index].life.as_mut().expect("only a living node acts")
    }

    fn has_cache(&self, index: NodeIndex) -> bool {
        self.nodes[index].spec.cache.is_some()
    }

    fn machine(&mut self, index: NodeIndex) -> &mut Machine {
        let client = self.life(index).client;
        self.world.machine(client)
    }

    fn session(&mut self, index: NodeIndex) -> SessionId {
        self.life(index).session.expect("a node acts only once it is ready")
    }
}

pub fn node_at(index: NodeIndex) -> NodeId {
    index as NodeId + 1
}

fn protocol_error(error: heirlock::Error) -> Checked {
    Invariant::Protocol.broken(error.to_string())
}
