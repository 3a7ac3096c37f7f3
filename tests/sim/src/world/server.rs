//! The server processes: starting them, stopping them, and an operator's orders.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use heirlock::internals::auth::{KeyRing, Nonces};
use heirlock::internals::dispatch::{
    ControlCore, Handover, Handshakes, ShardCore, ToControl, ToShard,
};
use heirlock::internals::model::{Address, Epoch, Life, Time};
use heirlock::internals::record::Record;
use heirlock::internals::replica::{PassedTable, Stamp};
use heirlock::internals::roster::{RosterConfig, Start};
use heirlock::internals::shard::{Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::operator::Query;
use heirlock::internals::wire::{Greeting, Hello, Message, Role, Route, split_frame};
use slab::Slab;

use super::World;
use super::clock::{Clock, Schedule};
use super::net::{LinkId, Way};
use super::stopping::Stopping;

/// One of a server's threads. Its connections have the same route.
pub type Thread = Route;

/// A machine that a server may run on: the first, or with an election either of two.
pub type Host = usize;

pub fn address_of(host: Host) -> Address {
    Address::Tcp(([10, 0, 0, 1], host as u16).into())
}

/// Where the record is kept: a file, or etcd.
pub struct Disk {
    /// What a starting server would read.
    pub record: Record,
    /// Writes report an error. In an erratic world, some land all the same.
    pub failing: bool,
    /// No write ends before this time.
    pub stalled_until: Time,
}

pub enum Mail {
    Control(ToControl),
    Shard(usize, ToShard),
    Connection(usize, LinkId, Handover),
    /// A connection to this host, for the thread to make.
    Uplink(usize, Host, Hello),
    Save(usize),
}

/// How an epoch came by its locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Succession {
    /// By a grace.
    Cold,
    Saved,
    Standby,
}

pub struct ThreadState {
    pub out: Outbox,
    /// None is an operator, who is there for one question.
    pub peers: Slab<Option<LinkId>>,
    /// What those have ordered, by peer.
    pub orders: BTreeMap<usize, Query>,
    /// In order, each with when it arrives.
    pub mail: VecDeque<(Time, Mail)>,
    pub schedule: Schedule,
}

/// The real cores, each as a thread that the world runs.
pub struct Server {
    pub clock: Clock,
    pub control: ControlCore,
    pub shards: Vec<ShardCore>,
    /// By route number.
    pub threads: Vec<ThreadState>,
    /// The one that its record writer serves, or zero.
    pub epoch: Epoch,
    pub writing: Option<Record>,
    /// What it has read from its state directory.
    pub saved: Option<Arc<PassedTable>>,
    /// What it would take over with.
    pub replica: Option<(Life, Arc<PassedTable>)>,
    pub stopping: Option<Stopping>,
}

impl Server {
    pub fn parts(&mut self, thread: Thread) -> (&mut dyn Endpoint, &mut ThreadState) {
        let endpoint: &mut dyn Endpoint = match thread {
            Route::Control => &mut self.control,
            Route::Shard(shard) => &mut self.shards[shard],
        };
        (endpoint, &mut self.threads[thread.number()])
    }

    /// Takes a connection that has yet to say a word.
    pub fn connect(&mut self, thread: Thread, link: Option<LinkId>, now: Time) -> PeerId {
        let (state, now) = (&mut self.threads[thread.number()], self.clock.read(now));
        let peer = state.adopt(link);
        match thread {
            Route::Control => self.control.connect(peer, None, now, &mut state.out),
            Route::Shard(shard) => self.shards[shard].connect(peer, None, &mut state.out),
        }
        peer
    }

    pub fn leave_term(&mut self) {
        (self.epoch, self.writing) = (0, None);
    }
}

impl ThreadState {
    pub fn adopt(&mut self, link: Option<LinkId>) -> PeerId {
        let peer = PeerId(self.peers.insert(link));
        self.out.reset(peer);
        peer
    }
}

/// The methods that name no host are about the server that was elected last.
impl<Alarm> World<Alarm> {
    pub fn hosts(&self) -> std::ops::Range<Host> {
        0..1 + usize::from(self.setup.etcd_lease.is_some())
    }

    pub fn lacks_a_server(&self) -> bool {
        self.hosts().any(|host| self.servers[host].is_none())
    }

    /// Starts a server wherever none runs, unless the record cannot be written.
    pub fn start_server(&mut self) {
        for host in self.hosts() {
            if self.servers[host].is_none() && !self.disk.failing {
                self.boot(host);
                match self.setup.etcd_lease {
                    Some(_) => self.consult_etcd(host),
                    None => self.begin_term(host, Duration::ZERO, Time::NEVER),
                }
            }
        }
    }

    fn boot(&mut self, host: Host) {
        let super::Setup { shards, scope, .. } = self.setup;
        self.note(format_args!("server {host} starts with {shards} shards"));
        let clock = Clock::draw(self.setup.drift_ppm, &mut self.random);
        let seed = self.random.u64(..);
        let keys =
            self.setup.keys.as_ref().map(|it| KeyRing::of(it).with(heirlock::Encryption::Off));
        let handshakes =
            |thread: usize| Handshakes::new(keys.clone(), Nonces::Seeded(seed ^ thread as u64));
        let shard = |index| {
            let config = ShardConfig { index, shards, scope, quota: Default::default(), seed };
            ShardCore::new(config, handshakes(index + 1), clock.read(self.now))
        };
        let thread = |_| ThreadState {
            out: Outbox::default(),
            peers: Slab::new(),
            orders: BTreeMap::new(),
            mail: VecDeque::new(),
            schedule: Schedule::IDLE,
        };
        self.servers[host] = Some(Server {
            clock,
            control: ControlCore::new(shards, vec![address_of(host)], handshakes(0)),
            shards: (0..shards).map(shard).collect(),
            threads: (0..=shards).map(thread).collect(),
            epoch: 0,
            writing: None,
            saved: self.read_saved_table(host),
            replica: None,
            stopping: None,
        });
    }

    /// Starts a new epoch from the record. `term_ends` is on the server's own clock.
    pub(super) fn begin_term(&mut self, host: Host, allowance: Duration, term_ends: Time) {
        let super::Setup { period, full_period, tokens_ahead, .. } = self.setup;
        let shards = self.server(host).shards.len();
        let config = RosterConfig {
            shards,
            recovery_period: period,
            full_period,
            max_lease: self.setup.max_lease,
            provisional_delay: self.setup.provisional_delay,
            tokens_ahead,
            replicate: self.setup.replicate,
            standby_patience: self.setup.standby_patience,
            io: "sim",
        };
        let record = Record::from_bytes(&self.disk.record.to_bytes()).expect("a whole record");
        let server = self.server(host);
        let replica = server.replica.take().map(|(_, table)| (Succession::Standby, table));
        let passed = replica.or(server.saved.take().map(|table| (Succession::Saved, table)));
        let is_latest = |Stamp { epoch, writes, .. }| {
            epoch == record.epoch && writes <= record.writes && !record.restored
        };
        self.succession =
            passed.as_ref().filter(|it| is_latest(it.1.stamp)).map_or(Succession::Cold, |it| it.0);
        let wall_nanos =
            std::mem::take(&mut self.wall_floor).max(self.setup.wall_nanos + self.now.0);
        let table = passed.map(|(_, table)| table);
        let start = Start::new(config, record, table, wall_nanos).expect("room to count");
        // Only a restore starts the line of epochs afresh.
        self.witness.take_if(|_| start.record().line.is_empty());
        if self.succession == Succession::Cold {
            self.last_cold_epoch = start.record().epoch;
        }
        let succession = self.succession;
        self.note(format_args!("server {host} is elected: {succession:?}"));
        self.disk.record = start.record().clone();
        self.latest = host;
        self.server(host).epoch = start.record().epoch;
        let elected = ToControl::Elected(Box::new(start.succeeding(allowance)), term_ends);
        self.post(host, Mail::Control(elected));
    }

    /// Kills the server. If `silent`, as in a power cut, its clients' connections stay open.
    pub fn crash_server(&mut self, silent: bool) {
        self.end_server(self.latest, silent);
    }

    pub(super) fn end_server(&mut self, host: Host, silent: bool) {
        let Some(server) = self.servers[host].take() else { return };
        self.note(format_args!("server {host} ends"));
        if let Some(record) = server.writing.filter(|_| self.setup.erratic && self.random.bool())
            && self.may_write(server.epoch)
        {
            self.disproofs += usize::from(record.restored);
            self.disk.record = record;
        }
        for (number, thread) in server.threads.into_iter().enumerate() {
            for (_, mail) in thread.mail {
                if let Mail::Connection(_, link, _) = mail {
                    self.sever(link, Way::Down, !silent);
                }
            }
            for (key, link) in thread.peers {
                let Some(link) = link else { continue };
                let way = self.way_to(link, host, Route::numbered(number), PeerId(key));
                self.let_go(link, way);
                self.sever(link, way.back(), !silent);
            }
        }
    }

    /// The server's threads, if it runs.
    pub fn threads(&self) -> impl Iterator<Item = Thread> + use<Alarm> {
        (0..self.servers[self.latest].as_ref().map_or(0, |server| server.threads.len()))
            .map(Route::numbered)
    }

    /// Its shards, if it runs.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.servers[self.latest].iter().flat_map(|server| &server.shards).map(ShardCore::shard)
    }

    /// Whether a server is active and out of its grace, with nothing to hold up its threads or writes.
    pub fn is_calm(&self) -> bool {
        let runs = |server: &Server| {
            server.control.is_active()
                && server.epoch == self.disk.record.epoch
                && server.threads.iter().all(|it| it.schedule.paused_until <= self.now)
        };
        self.servers[self.latest].as_ref().is_some_and(runs)
            && self.shards().all(|it| it.epoch() == self.disk.record.epoch && !it.is_in_grace())
            && !self.disk.failing
            && self.disk.stalled_until <= self.now
            && !self.is_cut_off(self.latest)
            && self.may_write(self.disk.record.epoch)
    }

    pub fn pause_thread(&mut self, thread: Thread, duration: Duration) {
        self.pause_thread_of(self.latest, thread, duration);
    }

    pub(super) fn pause_thread_of(&mut self, host: Host, thread: Thread, duration: Duration) {
        self.note(format_args!("server {host}'s {thread:?} pauses for {duration:?}"));
        self.server(host).threads[thread.number()].schedule.paused_until = self.now + duration;
        self.wake_thread(host, thread, self.now);
    }

    /// Puts an operator's order to a thread at this instant, if it runs, and says whether it did.
    pub fn order(&mut self, thread: Thread, query: Query) -> bool {
        let (host, now) = (self.latest, self.now);
        let runs = |server: &&mut Server| {
            server.control.is_active()
                && server.threads[thread.number()].schedule.paused_until <= now
        };
        let Some(server) = self.servers[host].as_mut().filter(runs) else { return false };
        let peer = server.connect(thread, None, now);
        let (endpoint, state) = server.parts(thread);
        let (hello, mut bytes) = (Hello::new(thread, Role::Operator), Vec::new());
        let keys =
            self.setup.keys.as_ref().map(|it| KeyRing::of(it).with(heirlock::Encryption::Off));
        let mut greeting = Greeting::open(hello, keys, &mut Nonces::Seeded(now.0), &mut bytes);
        if self.setup.keys.is_some() {
            endpoint.handle_bytes(peer, &std::mem::take(&mut bytes), &mut state.out);
            let (frame, body) = split_frame(&mut &state.out.unsent(peer)[..]).expect("a challenge");
            greeting.hear(frame, body, &mut bytes).expect("it has the key");
        }
        query.encode(&mut bytes);
        endpoint.handle_bytes(peer, &bytes, &mut state.out);
        state.orders.insert(peer.0, query);
        self.note(format_args!("the operator says {query:?}"));
        self.wake_thread(host, thread, now);
        true
    }

    pub(super) fn server(&mut self, host: Host) -> &mut Server {
        self.servers[host].as_mut().expect("the server runs")
    }
}
