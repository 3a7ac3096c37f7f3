//! The server processes: starting them, stopping them, and an operator's orders.

use std::collections::VecDeque;
use std::time::Duration;

use heirlock::internals::model::{Address, Epoch, Time};
use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::{ToRoster, ToShard};
use heirlock::internals::roster::{Porter, RosterConfig, Start};
use heirlock::internals::shard::{Shard, ShardConfig};
use heirlock::internals::transport::{Endpoint, Outbox, PeerId};
use heirlock::internals::wire::operator::Query;
use heirlock::internals::wire::{Hello, Message, Role, Route};
use slab::Slab;

use super::World;
use super::clock::{Clock, Schedule};
use super::net::{LinkId, Way};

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
    /// To a shard: forget everything, and serve this epoch.
    Term(ShardConfig, Vec<ToShard>),
    News(ToShard),
    Connection(LinkId, Vec<u8>),
    Report(Epoch, usize, ToRoster),
    Written(Epoch, Result<(), String>),
}

pub struct ThreadState {
    pub out: Outbox,
    /// None is an operator, who is there for one question.
    pub peers: Slab<Option<LinkId>>,
    /// In order, each with when it arrives.
    pub mail: VecDeque<(Time, Mail)>,
    pub schedule: Schedule,
}

/// The real porter, roster and shards, each as a thread that the world runs.
pub struct Server {
    pub clock: Clock,
    pub porter: Porter,
    pub shards: Vec<Shard>,
    /// By route number.
    pub threads: Vec<ThreadState>,
    /// The one that it has told its shards to serve, or zero.
    pub epoch: Epoch,
    pub writing: Option<Record>,
}

impl Server {
    pub fn parts(&mut self, thread: Thread) -> (&mut dyn Endpoint, &mut ThreadState) {
        let endpoint: &mut dyn Endpoint = match thread {
            Route::Control => &mut self.porter,
            Route::Shard(shard) => &mut self.shards[shard],
        };
        (endpoint, &mut self.threads[thread.number()])
    }

    pub fn adopt(&mut self, thread: Thread, link: Option<LinkId>, now: Time) -> PeerId {
        let state = &mut self.threads[thread.number()];
        let peer = PeerId(state.peers.insert(link));
        state.out.reset(peer);
        if thread == Route::Control {
            self.porter.lobby.enter(peer, None, self.clock.read(now), &mut state.out);
        }
        peer
    }
}

/// The methods that name no host are about the server that took office last.
impl<Alarm> World<Alarm> {
    /// The machines.
    pub fn hosts(&self) -> std::ops::Range<Host> {
        0..1 + usize::from(self.setup.etcd_lease.is_some())
    }

    /// Whether a machine has no server running.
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
                    None => self.take_office(host, Duration::ZERO, Time::NEVER),
                }
            }
        }
    }

    fn boot(&mut self, host: Host) {
        let super::Setup { shards, scope, .. } = self.setup;
        self.note(format_args!("server {host} starts with {shards} shards"));
        let clock = Clock::draw(self.setup.drift_ppm, &mut self.random);
        let shard = |index| {
            let (quota, seed) = (Default::default(), self.random.u64(..));
            let config = ShardConfig {
                index,
                shards,
                cluster: 0,
                epoch: 0,
                first_token: 0,
                scope,
                quota,
                seed,
            };
            Shard::new(config, Vec::new(), clock.read(self.now))
        };
        let thread = |_| ThreadState {
            out: Outbox::default(),
            peers: Slab::new(),
            mail: VecDeque::new(),
            schedule: Schedule::IDLE,
        };
        let (porter, threads) =
            (Porter::new(shards, Default::default()), (0..=shards).map(thread).collect());
        let shards = (0..shards).map(shard).collect();
        self.servers[host] =
            Some(Server { clock, porter, shards, threads, epoch: 0, writing: None });
    }

    /// Starts a new epoch from the record. `term_ends` is on the server's own clock.
    pub(super) fn take_office(&mut self, host: Host, allowance: Duration, term_ends: Time) {
        self.note(format_args!("server {host} takes office"));
        let super::Setup { period, full_period, tokens_ahead, .. } = self.setup;
        let shards = self.server(host).shards.len();
        let config =
            RosterConfig { shards, recovery_period: period, full_period, tokens_ahead, io: "sim" };
        let record = Record::from_bytes(&self.disk.record.to_bytes()).expect("a whole record");
        let start =
            Start::new(config, record, self.setup.wall_nanos + self.now.0).expect("room to count");
        self.disk.record = start.record().clone();
        self.latest = host;
        let (&Record { cluster, epoch, .. }, first_token, now) =
            (start.record(), start.first_token(), self.now);
        let server = self.server(host);
        let (roster, opening) = start.succeeding(allowance).finish(server.clock.read(now));
        server.porter.take_office(roster, term_ends);
        self.start_term(host, opening, |vacant| ShardConfig {
            cluster,
            epoch,
            first_token,
            ..vacant
        });
        self.wake_thread(host, Route::Control, now);
    }

    pub(super) fn start_term(
        &mut self,
        host: Host,
        opening: Vec<ToShard>,
        revise: impl Fn(ShardConfig) -> ShardConfig,
    ) {
        self.server(host).writing = None;
        for index in 0..self.server(host).shards.len() {
            let config = revise(self.server(host).shards[index].config());
            self.server(host).epoch = config.epoch;
            self.post(host, Route::Shard(index), Mail::Term(config, opening.clone()));
        }
    }

    /// Kills the server. If `silent`, as in a power cut, its clients' connections stay open.
    pub fn crash_server(&mut self, silent: bool) {
        let host = self.latest;
        let Some(server) = self.servers[host].take() else { return };
        self.note(format_args!("server {host} crashes"));
        if let Some(record) = server.writing.filter(|_| self.setup.erratic && self.random.bool())
            && self.may_write(record.epoch)
        {
            self.disk.record = record;
        }
        for thread in server.threads {
            let moving = thread.mail.into_iter().filter_map(|(_, mail)| match mail {
                Mail::Connection(link, _) => Some(link),
                _ => None,
            });
            for link in thread.peers.into_iter().filter_map(|(_, link)| link).chain(moving) {
                self.links[link].owner = None;
                self.sever(link, Way::Down, !silent);
            }
        }
    }

    /// The server's threads, if it runs.
    pub fn threads(&self) -> impl Iterator<Item = Thread> + use<Alarm> {
        (0..self.servers[self.latest].as_ref().map_or(0, |server| server.threads.len()))
            .map(Route::numbered)
    }

    /// Its shards, if it runs.
    pub fn shards(&self) -> &[Shard] {
        self.servers[self.latest].as_ref().map_or(&[], |server| &server.shards)
    }

    /// Stops one of its threads for a while.
    pub fn pause_thread(&mut self, thread: Thread, duration: Duration) {
        let host = self.latest;
        self.note(format_args!("server {host}'s {thread:?} pauses for {duration:?}"));
        self.server(host).threads[thread.number()].schedule.paused_until = self.now + duration;
        self.wake_thread(host, thread, self.now);
    }

    /// Puts an operator's order to a thread at this instant, if it runs, and says whether it did.
    pub fn order(&mut self, thread: Thread, query: Query) -> bool {
        let (host, now) = (self.latest, self.now);
        let runs = |server: &&mut Server| {
            server.porter.roster.is_some()
                && server.threads[thread.number()].schedule.paused_until <= now
        };
        let Some(server) = self.servers[host].as_mut().filter(runs) else { return false };
        let mut bytes = Vec::new();
        Hello { route: thread, role: Role::Operator }.encode(&mut bytes);
        query.encode(&mut bytes);
        let peer = server.adopt(thread, None, now);
        let (endpoint, state) = server.parts(thread);
        endpoint.handle_bytes(peer, &bytes, &mut state.out);
        endpoint.handle_closed(peer);
        self.drop_peer(host, thread, peer);
        self.note(format_args!("the operator says {query:?}"));
        self.wake_thread(host, thread, now);
        true
    }

    pub(super) fn server(&mut self, host: Host) -> &mut Server {
        self.servers[host].as_mut().expect("the server runs")
    }
}
