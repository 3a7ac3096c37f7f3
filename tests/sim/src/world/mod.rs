//! A server or two, their record, their clients and the network between them, in one thread on virtual time.
//!
//! The world knows nothing of what clients want. Its user calls [`World::step`] in a loop, takes
//! the events of each client that has had a turn, and causes faults through the methods here.

mod agenda;
mod client;
mod clock;
mod election;
mod net;
mod restore;
mod server;
mod shared;
mod standby;
mod stopping;
mod threads;
mod trace;

use std::time::Duration;

use fastrand::Rng;
use heirlock::internals::model::limits::{LEASE_MAX, PROVISIONAL_MARKS_DELAY, STANDBY_PATIENCE};
use heirlock::internals::model::{Epoch, Time};
use heirlock::internals::record::Record;
use heirlock::internals::wire::operator::Query;
use heirlock::server::RecoveryScope;
use heirlock::{Grant, Keys, SessionId};

pub use client::ClientId;
pub use net::Way;
pub use server::{Disk, Host, Succession, Thread};
pub use shared::{Asking, Guard, Shared, Wait};
pub use stopping::SavedTable;
pub use trace::{Trace, describe};

/// How the server is run and how the machinery around it behaves. It may change at any time; the
/// server reads its part when it starts.
#[derive(Clone, Debug)]
pub struct Setup {
    pub shards: usize,
    /// For the server and every client.
    pub keys: Option<Keys>,
    /// With one, there are two servers, and an election.
    pub etcd_lease: Option<Duration>,
    pub replicate: bool,
    pub standby_patience: Duration,
    pub period: Option<Duration>,
    pub scope: RecoveryScope,
    pub full_period: bool,
    pub max_lease: Duration,
    pub provisional_delay: Duration,
    /// The fewest tokens that it reserves.
    pub tokens_ahead: u64,
    /// Its wall clock at virtual time zero, in nanoseconds since 1970.
    pub wall_nanos: u64,
    /// Clients get no receipts, like those of the first release or of its servers.
    pub drops_receipts: bool,
    /// The longest that bytes take over the network.
    pub latency: Duration,
    /// The longest that a message takes between the server's threads, or a sweep is put off.
    pub lag: Duration,
    /// The longest that a write of the record takes.
    pub write_time: Duration,
    /// Draw each delay at random up to those bounds, and cut byte streams anywhere.
    pub erratic: bool,
    /// How far a process's clock may be off in rate, in parts per million.
    pub drift_ppm: i64,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            shards: 2,
            keys: None,
            etcd_lease: None,
            replicate: false,
            standby_patience: STANDBY_PATIENCE,
            period: Some(Duration::from_secs(8)),
            scope: RecoveryScope::Held,
            full_period: false,
            max_lease: LEASE_MAX,
            provisional_delay: PROVISIONAL_MARKS_DELAY,
            tokens_ahead: 1 << 26,
            wall_nanos: 1_800_000_000_000_000_000,
            drops_receipts: false,
            latency: Duration::from_micros(50),
            lag: Duration::from_micros(10),
            write_time: Duration::from_micros(500),
            erratic: false,
            drift_ppm: 0,
        }
    }
}

/// What a step has to tell the world's user.
pub enum Happened<Alarm> {
    /// Something in a server or in its record.
    Inside,
    /// This client has had a turn and may have events.
    Turn(ClientId),
    /// An alarm that the user set is due.
    Alarm(Alarm),
}

enum Step<Alarm> {
    Arrival(net::LinkId, Way),
    Thread(Host, Thread),
    Client(ClientId),
    /// A write of the record ends, if its server still serves that epoch.
    Written(Host, Epoch),
    Etcd(Host),
    Alarm(Alarm),
}

pub struct World<Alarm> {
    /// True time.
    pub now: Time,
    /// The source of every choice.
    pub random: Rng,
    pub setup: Setup,
    pub trace: Trace,
    pub disk: Disk,
    /// Each grant as it leaves a shard, for the user to drain.
    pub grants_sent: Vec<(SessionId, Grant)>,
    /// Each order that has succeeded, with its answer, for the user to drain.
    pub orders_confirmed: Vec<(Query, Vec<u8>)>,
    /// When a server last read bytes from a client.
    pub last_heard: Time,
    pub witness: Option<restore::Witness>,
    /// How often a server has recorded that its record is an old copy.
    pub disproofs: usize,
    /// The least that the wall clock reads at the next start.
    pub wall_floor: u64,
    /// How the latest epoch came by its locks, and the last one that had none.
    pub succession: Succession,
    pub last_cold_epoch: Epoch,
    /// By host: the table in its state directory.
    pub saved_tables: [Option<SavedTable>; 2],

    agenda: agenda::Agenda<Alarm>,
    links: Vec<net::Link>,
    clients: Vec<client::Client>,
    servers: [Option<server::Server>; 2],
    /// Whose server was elected last.
    latest: Host,
    etcd: election::Etcd,
    /// Nothing arrives between the servers.
    servers_are_cut: bool,
    /// The paths that carry only small segments.
    narrowed: Vec<(ClientId, Way)>,
}

impl<Alarm> World<Alarm> {
    /// A world with no process in it yet, and this record on its disk.
    pub fn new(setup: Setup, record: Record, random: Rng, trace: Trace) -> Self {
        Self {
            now: Time(0),
            random,
            setup,
            trace,
            disk: Disk { record, failing: false, stalled_until: Time(0) },
            grants_sent: Vec::new(),
            orders_confirmed: Vec::new(),
            last_heard: Time(0),
            witness: None,
            disproofs: 0,
            wall_floor: 0,
            succession: Succession::Cold,
            last_cold_epoch: 0,
            saved_tables: [None, None],
            servers_are_cut: false,
            narrowed: Vec::new(),
            agenda: agenda::Agenda::new(),
            links: Vec::new(),
            clients: Vec::new(),
            servers: [None, None],
            latest: 0,
            etcd: election::Etcd::default(),
        }
    }

    /// Has [`step`](Self::step) hand `alarm` back after `delay`.
    pub fn set_alarm(&mut self, delay: Duration, alarm: Alarm) {
        self.schedule(self.now + delay, Step::Alarm(alarm));
    }

    /// Goes on until there is something to tell. If nothing is by `limit`, it moves the time there.
    pub fn step(&mut self, limit: Time) -> Option<Happened<Alarm>> {
        while let Some((time, step)) = self.agenda.take_due(limit) {
            self.now = time;
            let is_inside = !matches!(step, Step::Arrival(..) | Step::Client(_));
            match step {
                Step::Arrival(link, Way::Up) => self.wake_owner(link),
                Step::Arrival(link, Way::Down) => self.wake_dialer(link),
                Step::Thread(host, thread) => self.run_thread(host, thread),
                Step::Written(host, epoch) => self.finish_write(host, epoch),
                Step::Etcd(host) => self.handle_call_due(host),
                Step::Client(it) if self.run_client(it) => return Some(Happened::Turn(it)),
                Step::Client(_) => {}
                Step::Alarm(alarm) => return Some(Happened::Alarm(alarm)),
            }
            if is_inside {
                return Some(Happened::Inside);
            }
        }
        self.now = limit;
        None
    }

    pub fn note(&mut self, line: std::fmt::Arguments<'_>) {
        self.trace.add(self.now, line);
    }

    /// A duration up to `bound`: the bound itself, unless the setup is erratic. Most are short.
    pub fn delay(&mut self, bound: Duration) -> Duration {
        if !self.setup.erratic {
            return bound;
        }
        let nanos = self.random.u64(..=bound.as_nanos() as u64);
        Duration::from_nanos(nanos >> (2 * self.random.u32(..4)))
    }

    fn schedule(&mut self, time: Time, step: Step<Alarm>) {
        self.agenda.add(time.max(self.now), step);
    }
}
