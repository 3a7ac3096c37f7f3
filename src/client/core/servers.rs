//! Which server to try.

use crate::model::Address;
use crate::model::limits::SERVERS_LEARNED_MAX;

/// Goes round the servers in turn, with a detour wherever a standby points. The round goes on
/// regardless, since a standby may point at a server that is long gone.
pub struct Servers {
    /// Those that the host named, then those that other servers have.
    servers: Vec<Address>,
    named: usize,
    turn: usize,
    detour: Option<Address>,
}

impl Servers {
    pub fn new(servers: Vec<Address>) -> Self {
        Self { named: servers.len(), servers, turn: 0, detour: None }
    }

    pub fn len(&self) -> usize {
        self.servers.len()
    }

    pub fn current(&self) -> Address {
        self.detour.unwrap_or(self.servers[self.turn])
    }

    /// Gives the current one up. `active` is where it has pointed, if anywhere.
    pub fn move_on(&mut self, active: &[Address]) {
        let failed = self.current();
        let active = failed.counterpart(active).filter(|&active| active != failed);
        self.learn(active);
        self.detour = active.filter(|_| self.detour.is_none());
        if self.detour.is_none() {
            let next = |turn| (turn + 1) % self.servers.len();
            let first = next(self.turn);
            self.turn = if self.servers[first] == failed { next(first) } else { first };
        }
    }

    pub fn go_to(&mut self, active: Address) {
        self.learn(Some(active));
        self.detour = Some(active);
    }

    /// The current one stays so, even if it is forgotten to make room.
    pub fn learn_standby(&mut self, addresses: &[Address]) {
        let current = self.current();
        self.learn(current.counterpart(addresses));
        if self.current() != current {
            self.detour = Some(current);
        }
    }

    fn learn(&mut self, server: Option<Address>) {
        self.servers.extend(server.filter(|server| !self.servers.contains(server)));
        if self.servers.len() > self.named + SERVERS_LEARNED_MAX {
            self.servers.remove(self.named);
        }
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
        (3..100).for_each(|port| servers.learn_standby(&[tcp(port)]));
        assert_eq!(servers.current(), tcp(2));
    }

    #[test]
    fn it_learns_only_so_many() {
        let mut servers = Servers::new(vec![tcp(1)]);
        (2..100).for_each(|port| servers.move_on(&[tcp(port)]));
        assert_eq!((servers.servers.len(), servers.servers[0]), (1 + SERVERS_LEARNED_MAX, tcp(1)));
    }
}
