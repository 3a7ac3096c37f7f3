//! Client processes: the real state machine, with the world as its sockets.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use heirlock::internals::auth::Nonces;
use heirlock::internals::client::core::{Action, Line, Machine};
use heirlock::internals::model::Time;
use heirlock::internals::wire::Route;
use heirlock::{Config, Event};

use super::clock::{Clock, Schedule};
use super::net::{Dialer, LinkId, Segment, Way};
use super::server::{Host, address_of};
use super::{Step, World, describe};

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
    machine: Option<Machine>,
    clock: Clock,
    schedule: Schedule,
    /// By line number.
    links: Vec<Option<LinkId>>,
    /// By host and direction.
    pub cut: [[bool; 2]; 2],
}

impl Client {
    pub fn link(&self, line: Line) -> Option<LinkId> {
        *self.links.get(line.number())?
    }
}

impl<Alarm> World<Alarm> {
    /// Starts a client, which begins to join.
    pub fn start_client(&mut self, config: Config) -> ClientId {
        self.start_client_of(self.hosts(), config)
    }

    /// The same for one that is given only these servers.
    pub fn start_client_of(&mut self, hosts: Range<Host>, config: Config) -> ClientId {
        let config = self.setup.keys.iter().cloned().fold(config, Config::keys);
        let clock = Clock::draw(self.setup.drift_ppm, &mut self.random);
        let (key, seed) = (self.random.u64(..), self.random.u64(..));
        let servers = hosts.map(address_of).collect();
        let machine =
            Machine::new(&config, servers, key, seed, Nonces::Seeded(seed), clock.read(self.now));
        let (schedule, links) = (Schedule::IDLE, Vec::new());
        self.clients.push(Client {
            machine: Some(machine),
            clock,
            schedule,
            links,
            cut: Default::default(),
        });
        let client = ClientId(self.clients.len() - 1);
        self.flush(client);
        client
    }

    /// Kills a client. If `silent`, as in a power cut, the server's connections stay open.
    pub fn crash_client(&mut self, client: ClientId, silent: bool) {
        self.note(format_args!("{client} crashes"));
        self.clients[client.0].machine = None;
        for link in std::mem::take(&mut self.clients[client.0].links).into_iter().flatten() {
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
        self.clients[client.0].machine.as_mut().expect("the client has crashed")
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
        let machine = self.clients[client.0].machine.as_ref();
        machine.is_some_and(|machine| self.time_at(client) < machine.valid_until())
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
        self.act(client);
        for line in self.machine(client).lines() {
            let bytes = self.machine(client).output(line).to_vec();
            if let Some(link) = self.clients[client.0].link(line).filter(|_| !bytes.is_empty()) {
                self.machine(client).handle_written(line, bytes.len());
                self.send(link, Way::Up, bytes);
            }
        }
        let machine = self.machine(client);
        let deadline = if machine.has_events() { Time(0) } else { machine.deadline() };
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
        if !client.schedule.take_wake(self.now) || client.machine.is_none() {
            return false;
        }
        if client.schedule.paused_until > self.now {
            self.wake_client(id, self.now);
            return false;
        }
        let now = self.time_at(id);
        for line in (0..self.clients[id.0].links.len()).map(Line::numbered) {
            while let Some(link) = self.clients[id.0].link(line)
                && let Some(segment) = self.receive(link, Way::Down)
            {
                match segment {
                    Segment::Bytes(bytes) => self.machine(id).handle_bytes(line, &bytes, now),
                    Segment::End => self.machine(id).handle_closed(line, "closed", now),
                }
                self.act(id);
            }
        }
        self.machine(id).handle_time(now);
        true
    }

    fn act(&mut self, client: ClientId) {
        while let Some(action) = self.machine(client).poll_action() {
            match action {
                Action::Connect(line, address) => {
                    let session = self.machine(client).identity().map(|(_, session)| session);
                    let route =
                        if let Line::Session(route) = line { route } else { Route::Control };
                    let link = self.open_link(
                        Dialer::Client(client),
                        address.socket().unwrap().port().into(),
                        route,
                        session,
                    );
                    let links = &mut self.clients[client.0].links;
                    links.resize(links.len().max(line.number() + 1), None);
                    links[line.number()] = Some(link);
                }
                Action::ReloadKeys => self.machine(client).handle_keys_reloaded(),
                Action::Disconnect(line) => {
                    let link = self.clients[client.0].links[line.number()].take();
                    self.shut(link.expect("only an open connection is dropped"), Way::Up);
                }
            }
        }
    }
}
