//! A small language for telling stories in a calm world.

mod cached;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use heirlock::internals::client::core::Machine;
use heirlock::internals::record::Record;
use heirlock::internals::roster::mail::Load;
use heirlock::internals::wire::operator::{Query, Text};
use heirlock::internals::wire::{Route, Verdict};
use heirlock::{Backup, Config, LockId, Mode, NodeId, Release, Request, SessionId, Token};

use crate::world::{ClientId, Happened, Setup, Trace, World, describe};
pub use cached::{FLUSHED, HOOKED, PLAIN, wish};

pub const NL: Mode = Mode::Null;
pub const CR: Mode = Mode::ConcurrentRead;
pub const CW: Mode = Mode::ConcurrentWrite;
pub const PR: Mode = Mode::ProtectedRead;
pub const PW: Mode = Mode::ProtectedWrite;
pub const EX: Mode = Mode::Exclusive;

pub const LEASE: Duration = Duration::from_secs(1);
/// Long enough for a silent node's failure to be declared and announced.
pub const LEASE_AND_A_BIT: Duration = Duration::from_millis(1050);
pub const PERIOD: Duration = Duration::from_secs(8);
/// Long enough for everyone to reconnect and for every message to arrive.
const MOMENT: Duration = Duration::from_millis(5);
const RECONNECT: Duration = Duration::from_millis(100);

pub fn node(node: NodeId) -> Config {
    Config::new("").node(node).lease(LEASE)
}

pub fn primary(number: NodeId, backup: NodeId) -> Config {
    node(number).backup(Backup::Node(backup))
}

/// A script with the default setup, and the nodes that `cast` brings into it.
pub fn story<T>(cast: impl FnOnce(&mut Script) -> T) -> (Script, T) {
    let mut script = Script::default();
    let lives = cast(&mut script);
    (script, lives)
}

/// One life of a node.
#[derive(Clone, Copy)]
pub struct Life {
    pub client: ClientId,
    pub session: SessionId,
}

pub struct Script {
    pub world: World<Infallible>,
    heard: BTreeMap<ClientId, Vec<String>>,
    /// How much of the trace [`take_sent`](Self::take_sent) has been through.
    trace_read: usize,
}

impl Default for Script {
    fn default() -> Self {
        Self::with(Setup::default(), Record::default())
    }
}

impl Script {
    pub fn with(setup: Setup, record: Record) -> Self {
        let mut world = World::new(setup, record, fastrand::Rng::with_seed(0), Trace::new(true));
        world.start_server();
        Self { world, heard: BTreeMap::new(), trace_read: 0 }
    }

    pub fn wait(&mut self, duration: Duration) {
        let limit = self.world.now + duration;
        while let Some(happened) = self.world.step(limit) {
            if let Happened::Turn(client) = happened {
                if !self.world.has_cache(client) {
                    let events = std::iter::from_fn(|| self.world.next_event(client));
                    self.heard.entry(client).or_default().extend(events.map(|it| describe(&it)));
                }
                self.world.flush(client);
            }
        }
    }

    /// Lets all that is under way arrive, and asserts that these are the client's new events.
    #[track_caller]
    pub fn hears(&mut self, life: Life, expected: &[&str]) {
        assert_eq!(self.take_heard(life.client), expected);
    }

    pub fn take_heard(&mut self, client: ClientId) -> Vec<String> {
        self.wait(MOMENT);
        self.heard.remove(&client).unwrap_or_default()
    }

    #[track_caller]
    pub fn join(&mut self, config: Config) -> Life {
        let client = self.world.start_client(config);
        self.wait(MOMENT);
        self.joined(client)
    }

    #[track_caller]
    pub fn joined(&mut self, client: ClientId) -> Life {
        assert_eq!(self.heard.entry(client).or_default().remove(0), "ready");
        Life { client, session: self.world.machine(client).session.identity().unwrap().1 }
    }

    /// Does something as a client, and sends it without letting time pass.
    pub fn act<R>(&mut self, life: Life, action: impl FnOnce(&mut Machine) -> R) -> R {
        let result = action(self.world.machine(life.client));
        self.world.flush(life.client);
        result
    }

    pub fn ask(&mut self, life: Life, lock: u64, request: impl Into<Request>) {
        self.request(life, None, lock, request.into());
    }

    pub fn claim(&mut self, life: Life, from: Life, lock: u64) {
        self.request(life, Some(from.session), lock, EX.into());
    }

    fn request(&mut self, life: Life, from: Option<SessionId>, lock: u64, request: Request) {
        let now = self.world.time_at(life.client);
        self.act(life, |it| it.request(lock.into(), from, request, || now)).unwrap();
        self.wait(MOMENT);
    }

    /// Asks, and is granted at once with no flag.
    #[track_caller]
    pub fn take(&mut self, life: Life, lock: u64, mode: Mode) {
        self.ask(life, lock, mode);
        self.hears(life, &[&format!("granted {lock} {mode}")]);
    }

    /// Asks for locks 0 to `count - 1` in one go, and hears of each.
    pub fn take_many(&mut self, life: Life, count: u64, mode: Mode) {
        let (now, machine) = (self.world.time_at(life.client), self.world.machine(life.client));
        (0..count).for_each(|it| machine.request(it.into(), None, mode.into(), || now).unwrap());
        self.world.flush(life.client);
        assert_eq!(self.take_heard(life.client).len() as u64, count);
    }

    /// Claims, and is granted EX at once.
    #[track_caller]
    pub fn inherit(&mut self, life: Life, from: Life, lock: u64) {
        self.claim(life, from, lock);
        self.hears(life, &[&format!("granted {lock} ex inherited")]);
    }

    pub fn lower(&mut self, life: Life, lock: u64, keep: Option<Mode>, how: Release) {
        self.act(life, |it| it.lower(lock.into(), keep, how)).unwrap();
        self.wait(MOMENT);
    }

    pub fn release(&mut self, life: Life, lock: u64) {
        self.lower(life, lock, None, Release::new());
    }

    pub fn settle(&mut self, life: Life, from: Life, lock: u64) {
        self.lower(life, lock, None, Release::new().inherited_from(from.session).settled());
    }

    pub fn release_unsettled(&mut self, life: Life, from: Life, lock: u64) {
        self.lower(life, lock, None, Release::new().inherited_from(from.session));
    }

    pub fn cancel(&mut self, life: Life, lock: u64) {
        assert!(self.act(life, |it| it.cancel(lock.into(), None)));
    }

    pub fn conclude(&mut self, life: Life, failed: Life, verdict: Verdict) {
        self.act(life, |it| it.conclude(failed.session, verdict)).unwrap();
        self.wait(MOMENT);
    }

    pub fn token(&mut self, life: Life, lock: u64) -> Token {
        self.world.machine(life.client).held(lock.into(), None).unwrap().token
    }

    pub fn crash(&mut self, life: Life) {
        self.world.crash_client(life.client, false);
    }

    /// Crashes a node, and waits until the server has declared it failed.
    pub fn fail(&mut self, life: Life) {
        self.crash(life);
        self.wait(LEASE_AND_A_BIT);
    }

    /// Crashes and starts the server, and waits until those who can have come back.
    pub fn restart(&mut self) {
        self.world.crash_server(false);
        self.start();
    }

    /// Sends the server a SIGTERM, and waits until it has exited.
    pub fn stop(&mut self) {
        self.world.stop_server();
        while self.world.is_stopping() {
            self.wait(MOMENT);
        }
    }

    /// Starts whatever server is missing, and waits until those who can have come back.
    pub fn start(&mut self) {
        self.world.start_server();
        self.wait(RECONNECT);
    }

    /// Breaks the connection over which a lock goes, losing what is under way.
    pub fn break_link(&mut self, life: Life, lock: u64) {
        use crate::world::Way::{Down, Up};
        self.world.reset(life.client, self.shard_of(lock), &[Up, Down]);
    }

    pub fn order(&mut self, query: Query) {
        assert!(self.world.order(Route::Control, query));
        self.wait(MOMENT);
    }

    pub fn acknowledge(&mut self, failed: Life) {
        self.order(Query::Acknowledge { session: Text(failed.session) });
    }

    pub fn shard_of(&self, lock: u64) -> Route {
        Route::Shard(LockId::from(lock).shard(self.world.setup.shards))
    }

    pub fn load(&mut self) -> Load {
        self.wait(MOMENT);
        self.world.shards().map(|shard| shard.load()).fold(Load::default(), |sum, it| Load {
            locks: sum.locks + it.locks,
            waiters: sum.waiters + it.waiters,
            marks: sum.marks + it.marks,
        })
    }

    /// Nodes 1 to N.
    pub fn nodes<const N: usize>(&mut self) -> [Life; N] {
        std::array::from_fn(|index| self.join(node(index as NodeId + 1)))
    }

    /// Nodes 1 to N, whose failures leave no mark.
    pub fn writing_through<const N: usize>(&mut self) -> [Life; N] {
        let config = |index| node(index as NodeId + 1).backup(Backup::WriteThrough);
        std::array::from_fn(|index| self.join(config(index)))
    }

    /// Nodes 1 (the primary, with lock 1 in EX), 2 (its backup) and 3.
    pub fn trio(&mut self) -> [Life; 3] {
        let lives = [primary(1, 2), node(2), node(3)].map(|config| self.join(config));
        self.take(lives[0], 1, EX);
        lives
    }

    /// The trio, once the primary has failed and its backup has been told.
    pub fn trio_after_failure(&mut self) -> [Life; 3] {
        let lives @ [primary, backup, _] = self.trio();
        self.fail(primary);
        self.hears(backup, &["node 1 failed"]);
        lives
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.world.trace.text());
        }
    }
}
