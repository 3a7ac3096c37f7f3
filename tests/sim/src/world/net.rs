//! Connections as two byte streams that keep their order and promise nothing else.

use std::collections::VecDeque;

use heirlock::SessionId;
use heirlock::internals::client::core::Line;
use heirlock::internals::model::Time;
use heirlock::internals::transport::PeerId;
use heirlock::internals::wire::Route;

use super::{ClientId, Host, Step, Thread, World};

pub type LinkId = usize;

const NARROW_BYTES: usize = 1500;

/// A direction on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From the client to the server.
    Up,
    /// From the server to the client.
    Down,
}

impl Way {
    pub fn back(self) -> Self {
        if self == Self::Up { Self::Down } else { Self::Up }
    }
}

pub enum Segment {
    Bytes(Vec<u8>),
    End,
}

#[derive(Default)]
struct Pipe {
    segments: VecDeque<(Time, Segment)>,
    /// Nothing arrives for now.
    held: bool,
    /// Nothing more is taken.
    shut: bool,
}

/// Who has made a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialer {
    Client(ClientId),
    /// With who reads it there, while someone does.
    Standby(Host, Option<(Thread, PeerId)>),
}

pub struct Link {
    pub dialer: Dialer,
    pub host: Host,
    pub route: Route,
    pub session: Option<SessionId>,
    /// Who reads it in the server; nobody while it is being handed over, or once it is closed.
    pub owner: Option<(Thread, PeerId)>,
    pipes: [Pipe; 2],
}

impl<Alarm> World<Alarm> {
    /// Holds back what is sent one way on a client's present connection, or lets it through.
    pub fn hold(&mut self, client: ClientId, route: Route, way: Way, held: bool) {
        let Some(link) = self.clients[client.0].link(route.into()) else { return };
        let state = if held { "held" } else { "let through" };
        self.note(format_args!("{client} {route:?} {way:?} is {state}"));
        self.links[link].pipes[way as usize].held = held;
        self.schedule(self.now, Step::Arrival(link, way));
    }

    /// Holds back all that is sent one way between a client and the server, on later connections
    /// too, or lets it through.
    pub fn partition(&mut self, client: ClientId, way: Way, cut: bool) {
        let state = if cut { "partitioned" } else { "healed" };
        self.note(format_args!("{client} {way:?} is {state}"));
        self.hosts().for_each(|host| self.clients[client.0].cut[host][way as usize] = cut);
        self.look_for_arrivals(client, way);
    }

    /// Holds back all that is sent between a client and one host, or lets it through.
    pub fn partition_from(&mut self, client: ClientId, host: Host, cut: bool) {
        let state = if cut { "cannot" } else { "can" };
        self.note(format_args!("{client} {state} reach server {host}"));
        self.clients[client.0].cut[host] = [cut; 2];
        [Way::Up, Way::Down].into_iter().for_each(|way| self.look_for_arrivals(client, way));
    }

    /// From now on a large segment never arrives, nor does anything behind it on its connection.
    /// That is what a wrong MTU does.
    pub fn narrow(&mut self, client: ClientId, way: Way) {
        self.note(format_args!("{client} {way:?} is narrowed"));
        self.narrowed.push((client, way));
    }

    fn look_for_arrivals(&mut self, client: ClientId, way: Way) {
        for link in 0..self.links.len() {
            if self.links[link].dialer == Dialer::Client(client) {
                self.schedule(self.now, Step::Arrival(link, way));
            }
        }
    }

    /// Breaks a client's present connection. What is under way is lost, and each end is told
    /// only if it is listed in `told`, by the direction that leads to it.
    pub fn reset(&mut self, client: ClientId, line: impl Into<Line>, told: &[Way]) {
        let line = line.into();
        let Some(link) = self.clients[client.0].link(line) else { return };
        self.note(format_args!("{client} {line:?} is broken; told: {told:?}"));
        for way in [Way::Up, Way::Down] {
            self.sever(link, way, told.contains(&way));
        }
    }

    pub(super) fn open_link(
        &mut self,
        dialer: Dialer,
        host: Host,
        route: Route,
        session: Option<SessionId>,
    ) -> LinkId {
        self.links.push(Link {
            dialer,
            host,
            route,
            session,
            owner: None,
            pipes: Default::default(),
        });
        let link = self.links.len() - 1;
        self.accept(link);
        link
    }

    pub(super) fn send(&mut self, link: LinkId, way: Way, mut bytes: Vec<u8>) {
        if let Link { dialer: Dialer::Client(client), route, .. } = self.links[link] {
            self.trace.add_frames(self.now, client, route, way, &bytes);
        }
        while self.setup.erratic && bytes.len() > 1 && self.random.u8(..8) == 0 {
            let rest = bytes.split_off(self.random.usize(1..bytes.len()));
            self.push(link, way, Segment::Bytes(std::mem::replace(&mut bytes, rest)));
        }
        self.push(link, way, Segment::Bytes(bytes));
    }

    /// Ends a stream in good order.
    pub(super) fn shut(&mut self, link: LinkId, way: Way) {
        self.push(link, way, Segment::End);
        self.links[link].pipes[way as usize].shut = true;
    }

    /// Ends a stream abruptly. In an erratic world some of what is under way still arrives.
    pub(super) fn sever(&mut self, link: LinkId, way: Way, told: bool) {
        let pipe = &mut self.links[link].pipes[way as usize];
        let kept = if self.setup.erratic { self.random.usize(..=pipe.segments.len()) } else { 0 };
        pipe.segments.truncate(kept);
        (pipe.held, pipe.shut) = (false, !told);
        self.shut(link, way);
        self.schedule(self.now, Step::Arrival(link, way));
    }

    /// The next segment that has arrived.
    pub(super) fn receive(&mut self, link: LinkId, way: Way) -> Option<Segment> {
        let Link { dialer, host, ref mut pipes, .. } = self.links[link];
        let pipe = &mut pipes[way as usize];
        let &(arrival, ref segment) = pipe.segments.front()?;
        let is_large = matches!(segment, Segment::Bytes(bytes) if bytes.len() > NARROW_BYTES);
        let is_cut = match dialer {
            Dialer::Client(client) => {
                self.clients[client.0].cut[host][way as usize]
                    || is_large && self.narrowed.contains(&(client, way))
            }
            Dialer::Standby(..) => self.servers_are_cut,
        };
        if arrival > self.now || pipe.held || is_cut {
            return None;
        }
        let (_, segment) = pipe.segments.pop_front()?;
        if let (Dialer::Client(_), Way::Up, Segment::Bytes(_)) = (dialer, way, &segment) {
            self.last_heard = self.now;
        }
        Some(segment)
    }

    fn push(&mut self, link: LinkId, way: Way, segment: Segment) {
        let arrival = self.now + self.delay(self.setup.latency);
        let pipe = &mut self.links[link].pipes[way as usize];
        if !pipe.shut {
            let arrival =
                pipe.segments.back().map_or(arrival, |&(earlier, _)| earlier.max(arrival));
            pipe.segments.push_back((arrival, segment));
            self.schedule(arrival, Step::Arrival(link, way));
        }
    }
}
