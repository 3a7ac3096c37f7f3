//! Which server to try.

use std::time::Duration;

use crate::model::Address;
use crate::model::limits::SERVERS_LEARNED_MAX;

/// Goes round the servers in turn, with a detour wherever a standby points. The round goes on
/// regardless, since a standby may point at a server that is long gone.
#[derive(Default)]
pub struct Servers {
    /// Those that the host has named, as far as their names are known.
    named: Vec<Address>,
    /// Those that other servers have named, oldest first.
    learned: Vec<Address>,
    /// The last to welcome the session. It may still be there when its name has moved on.
    home: Option<Address>,
    /// All of these, once each.
    round: Vec<Address>,
    turn: usize,
    detour: Option<Address>,
    /// Where a name has moved. It is the next detour.
    newcomer: Option<Address>,
    /// Servers that have been given up since the last welcome.
    failures: usize,
}

impl Servers {
    pub fn new(named: Vec<Address>) -> Self {
        let mut servers = Self { named, ..Self::default() };
        servers.make_round();
        servers
    }

    pub fn len(&self) -> usize {
        self.round.len()
    }

    /// Only before any name has been looked up. There is then no current one.
    pub fn is_empty(&self) -> bool {
        self.round.is_empty()
    }

    pub fn current(&self) -> Address {
        self.detour.unwrap_or(self.round[self.turn])
    }

    pub fn home(&self) -> Option<Address> {
        self.home
    }

    /// One server's part of the time for a round. It doubles with each round, in case all are slow.
    pub fn share_of(&self, budget: Duration) -> Duration {
        let rounds = (self.failures / self.len()).min(8);
        (budget / (self.len() as u32 + 1)).saturating_mul(1 << rounds)
    }

    pub fn start_afresh(&mut self) {
        self.failures = 0;
    }

    pub fn note_welcome(&mut self) {
        (self.home, self.newcomer, self.failures) = (Some(self.current()), None, 0);
        self.make_round();
    }

    /// Gives the current one up. `active` is where it has pointed, if anywhere.
    pub fn move_on(&mut self, active: &[Address]) {
        let failed = self.current();
        self.failures += 1;
        let active = failed.counterpart(active).filter(|&active| active != failed);
        self.learn(active);
        self.newcomer.take_if(|it| *it == failed);
        self.detour = if self.detour.is_none() { active.or(self.newcomer) } else { None };
        if self.detour.is_none() {
            let next = |turn| (turn + 1) % self.round.len();
            let first = next(self.turn);
            self.turn = if self.round[first] == failed { next(first) } else { first };
        }
    }

    pub fn go_to(&mut self, active: Address) {
        self.learn(Some(active));
        self.detour = Some(active);
    }

    pub fn learn_standby(&mut self, addresses: &[Address]) {
        self.learn(self.current().counterpart(addresses));
    }

    /// The current one changes only if its name has left it, and it does not answer.
    pub fn rename(&mut self, named: Vec<Address>, is_answering: bool) {
        let old = std::mem::replace(&mut self.named, named);
        let is_retired = |it: &Address| {
            old.contains(it) && !self.named.contains(it) && !self.learned.contains(it)
        };
        let must_leave = !is_answering && !self.is_empty() && is_retired(&self.current());
        // One that is joining keeps to the order of the list.
        let is_new = |it: &Address| self.home.is_some() && !old.contains(it);
        let earlier = self.newcomer.filter(|it| self.named.contains(it));
        self.newcomer = self.named.iter().copied().find(is_new).or(earlier);
        self.make_round();
        if must_leave {
            self.detour = self.newcomer;
        }
    }

    fn learn(&mut self, server: Option<Address>) {
        if let Some(server) = server.filter(|server| !self.learned.contains(server)) {
            if self.learned.len() == SERVERS_LEARNED_MAX {
                self.learned.remove(0);
            }
            self.learned.push(server);
            self.make_round();
        }
    }

    /// The turn stays with its server, or else goes to the one that has taken its place.
    fn make_round(&mut self) {
        let had_turn = self.round.get(self.turn).copied();
        self.round.clear();
        for server in self.named.iter().chain(&self.learned).chain(&self.home) {
            if !self.round.contains(server) {
                self.round.push(*server);
            }
        }
        let place = if self.turn < self.round.len() { self.turn } else { 0 };
        self.turn = self.round.iter().position(|&it| Some(it) == had_turn).unwrap_or(place);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tcp(port: u16) -> Address {
        Address::Tcp(([127, 0, 0, 1], port).into())
    }

    /// The ports tried, where each server points at what `pointer` gives.
    fn tried(named: &[u16], pointer: impl Fn(u16) -> Option<u16>) -> [u16; 7] {
        let mut servers = Servers::new(named.iter().copied().map(tcp).collect());
        std::array::from_fn(|_| {
            let port = servers.current().socket().unwrap().port();
            servers.move_on(pointer(port).map(tcp).as_slice());
            port
        })
    }

    #[test]
    fn a_standby_leads_to_a_server_that_was_never_named() {
        assert_eq!(tried(&[1], |port| (port == 1).then_some(9)), [1, 9, 1, 9, 1, 9, 1]);
    }

    #[test]
    fn stale_pointers_keep_no_server_from_its_turn() {
        assert_eq!(tried(&[1, 2, 3], |port| (port == 3).then_some(2)), [1, 2, 3, 2, 1, 2, 3]);
        assert_eq!(tried(&[1, 2, 3], |port| (port < 3).then(|| 3 - port)), [1, 2, 3, 1, 2, 3, 1]);
    }

    #[test]
    fn no_number_of_standbys_changes_the_current_server() {
        let mut servers = Servers::new(vec![tcp(1)]);
        servers.learn_standby(&[tcp(2)]);
        servers.move_on(&[]);
        servers.note_welcome();
        (3..100).for_each(|port| servers.learn_standby(&[tcp(port)]));
        assert_eq!(servers.current(), tcp(2));
    }

    #[test]
    fn it_learns_only_so_many() {
        let mut servers = Servers::new(vec![tcp(1)]);
        (2..100).for_each(|port| servers.move_on(&[tcp(port)]));
        assert_eq!((servers.len(), servers.round[0]), (1 + SERVERS_LEARNED_MAX, tcp(1)));
    }
}
