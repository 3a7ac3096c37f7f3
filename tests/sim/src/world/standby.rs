//! The connections between the servers, and what can befall a standby (R7).

use std::time::Duration;

use heirlock::internals::transport::PeerId;
use heirlock::internals::wire::{Hello, Route};

use super::net::{Dialer, LinkId, Way};
use super::server::{Host, Thread};
use super::{Step, World};

/// The standby is the server that was not elected last.
impl<Alarm> World<Alarm> {
    /// Holds back all that is sent between the servers, or lets it through.
    pub fn cut_servers(&mut self, cut: bool) {
        self.note(format_args!("the servers are {}", if cut { "cut apart" } else { "joined" }));
        self.servers_are_cut = cut;
        for link in self.standby_links() {
            for way in [Way::Up, Way::Down] {
                self.schedule(self.now, Step::Arrival(link, way));
            }
        }
    }

    /// Breaks one of the connections between them.
    pub fn reset_standby_link(&mut self, silent: bool) {
        let Some(link) = self.random.choice(self.standby_links()) else { return };
        let route = self.links[link].route;
        self.note(format_args!("the standby's link to {route:?} is broken"));
        [Way::Up, Way::Down].into_iter().for_each(|way| self.sever(link, way, !silent));
    }

    pub fn crash_standby(&mut self, silent: bool) {
        self.end_server(1 - self.latest, silent);
    }

    /// Pauses those of its threads that `is_paused` picks, by route.
    pub fn pause_standby(&mut self, duration: Duration, is_paused: impl Fn(&Thread) -> bool) {
        let host = 1 - self.latest;
        let threads = self.servers[host].as_ref().map_or(0, |server| server.threads.len());
        for thread in (0..threads).map(Route::numbered).filter(is_paused) {
            self.pause_thread_of(host, thread, duration);
        }
    }

    fn standby_links(&self) -> Vec<LinkId> {
        let is_open = |&link: &LinkId| match self.links[link].dialer {
            Dialer::Standby(_, reader) => reader.or(self.links[link].owner).is_some(),
            Dialer::Client(_) => false,
        };
        (0..self.links.len()).filter(is_open).collect()
    }

    pub(super) fn dial(&mut self, host: Host, thread: Thread, active: Host, hello: Hello) {
        let link = self.open_link(Dialer::Standby(host, None), active, hello.route, None);
        let server = self.server(host);
        let state = &mut server.threads[thread.number()];
        let peer = state.adopt(Some(link));
        match thread {
            Route::Control => server.control.follow(peer, hello, &mut state.out),
            Route::Shard(shard) => server.shards[shard].follow(peer, hello, &mut state.out),
        }
        self.links[link].dialer = Dialer::Standby(host, Some((thread, peer)));
    }

    /// The direction that leads to this end of a connection.
    pub(super) fn way_to(&self, link: LinkId, host: Host, thread: Thread, peer: PeerId) -> Way {
        let has_dialed = self.links[link].dialer == Dialer::Standby(host, Some((thread, peer)));
        if has_dialed { Way::Down } else { Way::Up }
    }

    /// A server's thread reads what goes this way no more.
    pub(super) fn let_go(&mut self, link: LinkId, way: Way) {
        match (way, &mut self.links[link].dialer) {
            (Way::Down, Dialer::Standby(_, reader)) => *reader = None,
            _ => self.links[link].owner = None,
        }
    }

    pub(super) fn wake_dialer(&mut self, link: LinkId) {
        match self.links[link].dialer {
            Dialer::Client(client) => self.wake_client(client, self.now),
            Dialer::Standby(host, Some((thread, _))) => self.wake_thread(host, thread, self.now),
            Dialer::Standby(_, None) => {}
        }
    }
}
