//! When to look the servers' names up, and what to make of the answers. A driver does the looking.

use std::net::SocketAddr;
use std::time::Duration;

use super::Session;
use crate::client::core::Phase;
use crate::model::limits::{LOOK_UP_PAUSE_MAX, LOOK_UP_PAUSE_MIN};
use crate::model::{Address, Time};

/// One entry in a list of servers.
#[derive(Clone, Debug)]
pub enum Url {
    Fixed(Address),
    /// `text` is how it was written.
    Named {
        text: String,
        scheme: fn(SocketAddr) -> Address,
        host: String,
        port: u16,
    },
}

impl Url {
    pub fn host(&self) -> Option<&str> {
        if let Self::Named { host, .. } = self { Some(host) } else { None }
    }

    pub fn is_rdma(&self) -> bool {
        matches!(self.addresses(&[([0; 4], 0).into()])[..], [Address::Rdma(_)])
    }

    /// Given those of its host, whose ports do not count.
    pub fn addresses(&self, of_host: &[SocketAddr]) -> Vec<Address> {
        match *self {
            Self::Fixed(address) => vec![address],
            Self::Named { scheme, port, .. } => {
                let with_port = |mut socket: SocketAddr| {
                    socket.set_port(port);
                    scheme(socket)
                };
                of_host.iter().copied().map(with_port).collect()
            }
        }
    }
}

/// At least one address of a host, or the resolver's words.
pub type LookedUp = Result<Vec<SocketAddr>, String>;

#[derive(Default)]
pub struct Names {
    urls: Vec<Url>,
    hosts: Vec<Host>,
}

struct Host {
    name: String,
    stage: Stage,
    /// None until the first answer. No later one replaces addresses with an error.
    known: Option<LookedUp>,
}

#[derive(PartialEq)]
enum Stage {
    Wanted,
    UnderWay,
    Resting { until: Time },
}

impl Names {
    /// Whether a name has yet to get its first answer.
    pub fn are_awaited(&self) -> bool {
        self.hosts.iter().any(|host| host.known.is_none())
    }

    /// A server has been given up. This needs no timer: until one answers, more will be.
    pub fn doubt(&mut self, now: Time) {
        for Host { stage, .. } in &mut self.hosts {
            if matches!(*stage, Stage::Resting { until } if until <= now) {
                *stage = Stage::Wanted;
            }
        }
    }

    fn known(&self, url: &Url) -> Option<&LookedUp> {
        self.hosts.iter().find(|host| url.host() == Some(&host.name))?.known.as_ref()
    }

    fn addresses(&self) -> Vec<Address> {
        let of_host = |url| self.known(url).and_then(|it| it.as_deref().ok()).unwrap_or_default();
        self.urls.iter().flat_map(|url| url.addresses(of_host(url))).collect()
    }

    /// Why there is no address.
    fn excuse(&self) -> String {
        let excuses = self.urls.iter().filter_map(|url| match (url, self.known(url)) {
            (Url::Named { text, .. }, Some(Err(cause))) => Some(format!("{text:?}: {cause}")),
            (Url::Named { text, .. }, None) => Some(format!("{text:?}: the look-up has no answer")),
            _ => None,
        });
        excuses.collect::<Vec<_>>().join("; ")
    }
}

impl Host {
    fn take_answer(&mut self, answer: LookedUp) {
        assert!(answer != Ok(Vec::new()), "an empty answer is an error");
        match (&self.known, answer) {
            (Some(Ok(_)), Err(_)) => {}
            (Some(Ok(old)), Ok(new)) => self.known = Some(Ok(keeping_order(old, new))),
            (_, answer) => self.known = Some(answer),
        }
    }
}

/// A resolver that shuffles its answers must not seem to have changed them.
pub fn keeping_order(old: &[SocketAddr], mut new: Vec<SocketAddr>) -> Vec<SocketAddr> {
    new.sort_by_key(|it| old.iter().position(|old| old == it).unwrap_or(old.len()));
    new
}

impl Session {
    /// Gives a new session its servers as URLs. Its driver must then do the look-ups that it asks for.
    pub fn with_urls(mut self, urls: Vec<Url>) -> Self {
        let mut hosts = Vec::<Host>::new();
        for name in urls.iter().filter_map(Url::host) {
            if hosts.iter().all(|host| host.name != name) {
                hosts.push(Host { name: name.into(), stage: Stage::Wanted, known: None });
            }
        }
        self.names = Names { urls, hosts };
        self.follow_names();
        self
    }

    /// A host to look up. It is not asked for again before its answer.
    pub fn take_wish_for_look_up(&mut self) -> Option<String> {
        let host = self.names.hosts.iter_mut().find(|host| host.stage == Stage::Wanted)?;
        host.stage = Stage::UnderWay;
        (self.standing.phase() != Phase::Ended).then(|| host.name.clone())
    }

    /// It is to follow a turn, and may move the deadline up.
    pub fn handle_look_up(&mut self, name: &str, answer: LookedUp) {
        let until = self.now + self.look_up_pause();
        let host = self.names.hosts.iter_mut().find(|host| host.name == name).expect("it asked");
        assert!(host.stage == Stage::UnderWay, "a look-up has one answer");
        host.stage = Stage::Resting { until };
        if host.known.is_none() && self.welcome.is_none() {
            // The list has only now become what it is, and each on it is to get its chance.
            self.credentials.denials = 0;
            self.servers.start_afresh();
        }
        host.take_answer(answer);
        self.follow_names();
    }

    /// It never grows, since a server that returns waits only for a lease, however long it was away.
    fn look_up_pause(&self) -> Duration {
        (self.lease / 10).clamp(LOOK_UP_PAUSE_MIN, LOOK_UP_PAUSE_MAX)
    }

    fn follow_names(&mut self) {
        self.servers.rename(self.names.addresses(), self.control.is_up());
        if self.servers.is_empty() {
            self.joining.handle_failure(None, &self.names.excuse(), self.now);
            if !self.names.are_awaited() {
                self.joining.give_up(self.now);
            }
        } else if self.control.attempt().is_some_and(|it| it.server != self.servers.current()) {
            assert!(!self.control.is_up(), "a server that answers is never left");
            self.control.bring_down(self.now);
        }
    }
}

#[cfg(test)]
mod tests;
