//! Model cache nodes over a model store, with the checkers watching them.
//!
//! Each lock guards one stripe, whose data is a version number. The nodes follow the duties of a
//! cache node in `docs/semantics.md`, and within those they do whatever the seed says. Some use the
//! client's core as `Connection` does, and the others, in [`cached`], as `Client` does.

mod cached;
mod heir;
mod lives;
mod mirror;
mod observe;
mod restore;
mod stripe;
mod workload;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use heirlock::internals::client::core::Machine;
use heirlock::internals::model::Time;
use heirlock::internals::record::RecoveryEntry;
use heirlock::{Event, NodeId, SessionId, Token};

use crate::checks::{
    Acknowledged, BackupFirst, Beliefs, Checked, Invariant, Knowledge, Orders, Periods, Tokens,
    Values, Version,
};
use crate::faults::FaultStep;
use crate::scenario::{LOCKS_MAX, NodeSpec, Scenario};
use crate::tally::{Path, Tally};
use crate::world::{ClientId, World};
use cached::Host;
use heir::Duty;
use mirror::{Call, Copies, Mirroring};
use restore::Restores;
use stripe::Stripe;

/// A node's number, less one.
pub type NodeIndex = usize;

pub enum Alarm {
    /// A node is to start a new life, unless it has one.
    Start(NodeIndex),
    /// A message reaches one life of a node. It is lost if that life is over.
    Message(NodeIndex, ClientId, Message),
    /// A call reaches whichever life of a backup there is.
    Call(NodeIndex, Call),
    /// A request reaches the store.
    Store(NodeIndex, ClientId, StoreRequest),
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
    Call(Call),
    /// The answer to the call with this number, or its timeout.
    Answer(u64, bool),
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
    /// What it keeps as a backup, by session.
    copies: BTreeMap<SessionId, Copies>,
}

/// What a node has for the length of one session.
#[derive(Default)]
pub struct Life {
    pub client: ClientId,
    /// None until it is ready.
    pub session: Option<SessionId>,
    /// If it has a cache.
    host: Option<Host>,
    beliefs: Beliefs,
    /// As the checkers last saw it.
    valid_until: Option<Time>,
    stripes: [Stripe; LOCKS_MAX],
    mirroring: Mirroring,
    duties: BTreeMap<SessionId, Duty>,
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
    last_version: Version,
    /// The last that the checkers were shown.
    epoch: u64,
    last_call: u64,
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
        let node = |&spec| Node { spec, life: None, copies: BTreeMap::new() };
        let mut cluster = Self {
            nodes: scenario.nodes.iter().map(node).collect(),
            world,
            scenario,
            phase: Phase::Busy,
            crash_next_heir: false,
            awaited_change: None,
            tally: Tally::of_one_run(),
            store: [(0, Token::new(0)); LOCKS_MAX],
            last_version: 0,
            epoch: 0,
            last_call: 0,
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
        } else if matches!(message, Message::Call(_)) && self.nodes[index].life.is_some() {
            self.tally.reach(Path::StaleOpening);
        }
    }

    /// The store refuses a write with a lower token than it has seen, on a read or a write.
    pub fn serve_store(&mut self, index: NodeIndex, client: ClientId, request: StoreRequest) {
        let StoreRequest { lock, token, write, .. } = request;
        let (data, highest) = &mut self.store[lock];
        let fenced = token < *highest;
        *highest = token.max(*highest);
        *data = write.filter(|_| !fenced).unwrap_or(*data);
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
        let has_cache = self.has_cache(index);
        while !has_cache && let Some(event) = self.world.next_event(client) {
            self.observe_event(index, &event)?;
            match event {
                Event::Closed => return self.end_life(index, heirlock::Error::Closed),
                Event::Lost(error) => return self.end_life(index, error),
                event => self.handle_event(index, event),
            }
        }
        while let Some(message) = self.life(index).inbox.pop_front() {
            match message {
                _ if self.life(index).ended => {}
                Message::Act => self.act_unprompted(index)?,
                Message::Wake => {}
                Message::DropErrand => self.drop_an_errand(index),
                Message::Stored(request, result) => match request.inherited_from {
                    Some(failed) => self.handle_copy_flushed(index, failed, request.lock, result),
                    None => self.handle_stored(index, request, result)?,
                },
                Message::Call(call) => self.answer_call(index, call),
                Message::Answer(number, accepted) => self.handle_answer(index, number, accepted),
                Message::Recover(failed) => self.claim_copies(index, failed, true),
            }
        }
        if has_cache {
            if let Some(end) = self.run_host(index)? {
                return self.end_life(index, end);
            }
        } else if self.life(index).session.is_some() && !self.life(index).ended {
            (0..self.scenario.locks).for_each(|lock| self.advance_stripe(index, lock));
            self.advance_mirroring(index);
            self.close_if_ready(index);
        }
        self.world.flush(client);
        self.observe_beliefs(index)?;
        let is_heir = !self.life(index).beliefs.inherited.is_empty();
        if is_heir && self.crash_next_heir && self.is_wild() && self.world.random.bool() {
            self.crash_next_heir = false;
            let downtime = self.world.delay(2 * self.scenario.lease);
            self.crash(index, false, downtime);
        }
        Ok(())
    }

    fn handle_event(&mut self, index: NodeIndex, event: Event) {
        let number = |lock: heirlock::LockId| lock.get() as usize;
        match event {
            _ if self.life(index).ended => {}
            Event::Ready { session, .. } => self.life(index).session = Some(session),
            Event::Granted { grant, .. } => match grant.inherited_from {
                Some(failed) => self.flush_copy(index, failed, number(grant.lock), grant.token),
                None => self.life(index).stripes[number(grant.lock)].note_grant(&grant),
            },
            Event::Refused { lock, inherited_from, reason, .. } => match inherited_from {
                Some(failed) => self.handle_claim_refused(index, failed, number(lock), reason),
                None => self.life(index).stripes[number(lock)].asking = false,
            },
            // An inherited hold is released as soon as it is flushed anyway.
            Event::Recall { lock, inherited_from: None, wanted, .. } => {
                self.life(index).stripes[number(lock)].recalled.insert(wanted);
            }
            Event::NodeFailed { session, .. } => self.schedule_recovery(index, session),
            Event::BackupSet { backup, .. } => self.handle_backup_set(index, backup),
            _ => {}
        }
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
