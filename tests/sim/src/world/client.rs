//! Client processes: the real core, with the world as its sockets.

use std::fmt;
use std::time::Duration;

use heirlock::internals::auth::Nonces;
use heirlock::internals::client::core::{Attempt, CacheTerms, Line, Link, Machine, Session};
use heirlock::internals::model::Time;
use heirlock::internals::wire::{Message, Route, ShardReply};
use heirlock::{ByteRange, Config, Event, Grant, Held, LockId, Mode, SessionId};

use super::clock::{Clock, Schedule};
use super::net::{Dialer, LinkId, Segment, Way};
use super::server::{Host, address_of};
use super::{Shared, Step, World, describe};

/// One life of one client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub(super) usize);

impl fmt::Display for ClientId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "c{}", self.0)
    }
}

pub struct Client {
    /// None once it has crashed.
    core: Option<Core>,
    clock: Clock,
    schedule: Schedule,
    /// By line number, with the attempt that each is for.
    links: Vec<Option<(Attempt, LinkId)>>,
    /// By host and direction.
    pub cut: [[bool; 2]; 2],
    /// The most bytes that it has sent on one connection at once.
    largest_write: usize,
}

/// As a `Connection` has it, or as a `Client` does.
enum Core {
    Machine(Box<Machine>),
    Shared(Box<Shared>),
}

impl Core {
    fn session(&self) -> &Session {
        match self {
            Self::Machine(machine) => &machine.session,
            Self::Shared(shared) => &shared.common.session,
        }
    }

    fn lines(&self) -> usize {
        match self {
            Self::Machine(machine) => machine.lines().len(),
            Self::Shared(shared) => shared.shards() + 2,
        }
    }

    fn link(&mut self, line: Line) -> &mut Link {
        match self {
            Self::Machine(machine) => machine.link(line),
            Self::Shared(shared) => shared.link(line),
        }
    }
}

impl Client {
    pub fn link(&self, line: Line) -> Option<LinkId> {
        Some(self.links.get(line.number())?.as_ref()?.1)
    }
}

impl<Alarm> World<Alarm> {
    /// Starts a client, which begins to join.
    pub fn start_client(&mut self, config: Config) -> ClientId {
        self.start_client_of(self.hosts(), config, None)
    }

    /// The same for one that is given these servers, and perhaps a cache. Beyond the world's own
    /// hosts nothing ever answers.
    pub fn start_client_of(
        &mut self,
        hosts: impl IntoIterator<Item = Host>,
        config: Config,
        cache: Option<CacheTerms>,
    ) -> ClientId {
        let config = self.setup.keys.iter().cloned().fold(config, Config::keys);
        // TLS would hide the frames, and not repeat from the seed.
        let config = config.encryption(heirlock::Encryption::Off);
        let clock = Clock::draw(self.setup.drift_ppm, &mut self.random);
        let (key, seed) = (self.random.u64(..), self.random.u64(..));
        let servers = hosts.into_iter().map(address_of).collect();
        let now = clock.read(self.now);
        let session = Session::new(&config, servers, key, Nonces::Seeded(seed), now);
        let core = match cache {
            None => Core::Machine(Machine::new(session, seed).into()),
            Some(terms) => Core::Shared(Shared::new(session, terms, seed, now).into()),
        };
        let (schedule, links) = (Schedule::IDLE, Vec::new());
        self.clients.push(Client {
            core: Some(core),
            clock,
            schedule,
            links,
            cut: Default::default(),
            largest_write: 0,
        });
        let client = ClientId(self.clients.len() - 1);
        self.flush(client);
        client
    }

    /// Kills a client. If `silent`, as in a power cut, the server's connections stay open.
    pub fn crash_client(&mut self, client: ClientId, silent: bool) {
        self.note(format_args!("{client} crashes"));
        self.clients[client.0].core = None;
        for (_, link) in std::mem::take(&mut self.clients[client.0].links).into_iter().flatten() {
            self.sever(link, Way::Up, !silent);
        }
    }

    /// Stops a client for a while. Its clock runs on.
    pub fn pause_client(&mut self, client: ClientId, duration: Duration) {
        self.note(format_args!("{client} pauses for {duration:?}"));
        self.clients[client.0].schedule.paused_until = self.now + duration;
        self.wake_client(client, self.now);
    }

    /// The state machine of a client that has not crashed. After changing it,
    /// [`flush`](Self::flush).
    pub fn machine(&mut self, client: ClientId) -> &mut Machine {
        let Core::Machine(machine) = self.core(client) else { panic!("{client} has a cache") };
        machine
    }

    /// The same for one with a cache.
    pub fn shared(&mut self, client: ClientId) -> &mut Shared {
        let now = self.time_at(client);
        let Core::Shared(shared) = self.core(client) else { panic!("{client} has no cache") };
        shared.set_clock(now);
        shared
    }

    fn core(&mut self, client: ClientId) -> &mut Core {
        self.clients[client.0].core.as_mut().expect("the client has crashed")
    }

    pub fn has_cache(&self, client: ClientId) -> bool {
        matches!(self.clients[client.0].core, Some(Core::Shared(_)))
    }

    pub fn session(&self, client: ClientId) -> &Session {
        self.clients[client.0].core.as_ref().expect("the client has crashed").session()
    }

    /// The mode of a client's ordinary hold, or of the one inherited from a session.
    pub fn held(&self, client: ClientId, lock: LockId, from: Option<SessionId>) -> Option<Mode> {
        match self.clients[client.0].core.as_ref()? {
            Core::Machine(machine) => Some(machine.held(lock, from)?.mode),
            Core::Shared(shared) => Some(shared.lane(lock).entry(lock, from).hold?.mode),
        }
    }

    /// The same by ranges.
    pub fn held_ranges(
        &self,
        client: ClientId,
        lock: LockId,
        from: Option<SessionId>,
    ) -> Vec<(ByteRange, Held)> {
        match &self.clients[client.0].core {
            Some(Core::Machine(machine)) => machine.held_ranges(lock, from),
            Some(Core::Shared(shared)) => {
                shared.lane(lock).held(lock, from, ByteRange::WHOLE).collect()
            }
            None => Vec::new(),
        }
    }

    /// The most bytes that a client has sent on one connection at once, since this was last asked.
    pub fn take_largest_write(&mut self, client: ClientId) -> usize {
        std::mem::take(&mut self.clients[client.0].largest_write)
    }

    /// Sends a client something in a shard's name.
    pub fn forge(&mut self, client: ClientId, route: Route, reply: ShardReply) {
        let mut bytes = Vec::new();
        reply.encode(&mut bytes);
        self.send(self.clients[client.0].link(route.into()).expect("it is up"), Way::Down, bytes);
    }

    pub(super) fn note_grant(&mut self, link: LinkId, grant: Grant) {
        if let Dialer::Client(client) = self.links[link].dialer
            && let Some(Core::Shared(shared)) = &mut self.clients[client.0].core
        {
            shared.grants.push(grant);
        }
    }

    /// How many connections a client has made.
    pub fn connections_of(&self, client: ClientId) -> usize {
        self.links.iter().filter(|link| link.dialer == Dialer::Client(client)).count()
    }

    pub fn time_at(&self, client: ClientId) -> Time {
        self.clients[client.0].clock.read(self.now)
    }

    /// Whether a client would trust its holds if it looked now.
    pub fn is_valid(&self, client: ClientId) -> bool {
        let core = self.clients[client.0].core.as_ref();
        core.is_some_and(|core| self.time_at(client) < core.session().standing().valid_until())
    }

    pub fn next_event(&mut self, client: ClientId) -> Option<Event> {
        let event = self.machine(client).next_event()?;
        if self.trace.is_on() {
            self.note(format_args!("{client} event: {}", describe(&event)));
        }
        Some(event)
    }

    /// Sends what a client has to send, and sets its timer.
    pub fn flush(&mut self, client: ClientId) {
        self.follow_attempts(client);
        for line in (0..self.core(client).lines()).map(Line::numbered) {
            let bytes = self.core(client).link(line).output().to_vec();
            let Some(link) = self.clients[client.0].link(line).filter(|_| !bytes.is_empty()) else {
                continue;
            };
            self.core(client).link(line).handle_written(bytes.len());
            if let (Line::Session(Route::Shard(shard)), true) = (line, self.has_cache(client)) {
                self.shared(client).note_written(shard);
            }
            let largest = &mut self.clients[client.0].largest_write;
            *largest = bytes.len().max(*largest);
            self.send(link, Way::Up, bytes);
        }
        let deadline = match self.core(client) {
            Core::Machine(machine) if machine.has_events() => Time(0),
            Core::Machine(machine) => machine.deadline(),
            Core::Shared(shared) => shared.due(),
        };
        self.wake_client(client, self.clients[client.0].clock.when(deadline));
    }

    /// Gives a client a turn as soon as it is not paused.
    pub fn nudge(&mut self, client: ClientId) {
        self.wake_client(client, self.now);
    }

    pub(super) fn wake_client(&mut self, client: ClientId, time: Time) {
        if let Some(time) = self.clients[client.0].schedule.wake(time, self.now) {
            self.schedule(time, Step::Client(client));
        }
    }

    /// Gives a client its input and its time, and says whether it did run.
    pub(super) fn run_client(&mut self, id: ClientId) -> bool {
        let client = &mut self.clients[id.0];
        if !client.schedule.take_wake(self.now) || client.core.is_none() {
            return false;
        }
        if client.schedule.paused_until > self.now {
            self.wake_client(id, self.now);
            return false;
        }
        let mut heard = Vec::new();
        for line in (0..self.clients[id.0].links.len()).map(Line::numbered) {
            while let Some(link) = self.clients[id.0].link(line)
                && let Some(segment) = self.receive(link, Way::Down)
            {
                match segment {
                    Segment::Bytes(bytes) => self.core(id).link(line).input().extend(bytes),
                    Segment::End => self.core(id).link(line).handle_closed(&"closed"),
                }
                heard.push(line);
            }
        }
        if self.has_cache(id) {
            self.run_driver(id, &heard);
        } else {
            let now = self.time_at(id);
            self.machine(id).handle_time(now, |_| {});
            self.machine(id).session.take_wish_for_keys();
        }
        self.follow_attempts(id);
        true
    }

    /// It has a turn only if it is due, or there is input that no caller reads in its place.
    fn run_driver(&mut self, client: ClientId, heard: &[Line]) {
        let (has_leader, is_checked) = (self.random.bool(), self.random.u8(..4) == 0);
        let shared = self.shared(client);
        let is_read = heard.iter().all(|&line| match line {
            Line::Session(Route::Shard(shard)) => has_leader && shared.lead(shard),
            _ => false,
        });
        if !is_read || shared.is_due() {
            shared.turn();
        } else if is_checked {
            self.flush(client);
            let shared = self.shared(client);
            if !shared.is_due() {
                shared.check_idle();
            }
        }
    }

    /// Gives each of a client's links the connection that it wants.
    fn follow_attempts(&mut self, client: ClientId) {
        let lines = self.core(client).lines();
        let links = &mut self.clients[client.0].links;
        links.resize(links.len().max(lines), None);
        for number in 0..links.len() {
            let line = Line::numbered(number);
            let wanted = (number < lines).then(|| self.core(client).link(line).attempt()).flatten();
            let open = &mut self.clients[client.0].links[number];
            if open.map(|(attempt, _)| attempt) == wanted {
                continue;
            }
            if let Some((_, link)) = open.take() {
                self.shut(link, Way::Up);
            }
            let Some(attempt) = wanted else { continue };
            let session = self.session(client).identity().map(|(_, session)| session);
            let route = if let Line::Session(route) = line { route } else { Route::Control };
            let host = attempt.server.socket().unwrap().port().into();
            if !self.hosts().contains(&host) {
                continue;
            }
            let link = self.open_link(Dialer::Client(client), host, route, session);
            self.clients[client.0].links[number] = Some((attempt, link));
        }
    }
}
