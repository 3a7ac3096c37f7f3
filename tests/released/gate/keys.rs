//! The release's key files.

use heirlock_harness::{Keyring, Listeners, Process, Server};

use crate::{released, today};

/// Gives each role its `--key-file` flag, or no flag in a cluster without keys.
pub struct Keys(Option<Keyring>);

impl Keys {
    pub fn none() -> Self {
        Self(None)
    }

    pub fn released() -> Self {
        Self(Some(Keyring::made_by(&released())))
    }

    pub fn cluster(&self) -> String {
        self.0.as_ref().map(|ring| ring.flag("cluster")).unwrap_or_default()
    }

    /// `role` is flags of `keygen`.
    pub fn of(&self, role: &str) -> String {
        let Some(ring) = &self.0 else { return String::new() };
        let name = role.replace(' ', "");
        // A running process may be reading it.
        if ring.path(&name).exists() { ring.flag(&name) } else { ring.derive(&name, role) }
    }

    /// The flags with which to join as this node.
    pub fn node(&self, node: u32) -> String {
        format!("--node {node} {}", self.of(&format!("--node {node} --volume")))
    }
}

#[test]
fn keys_derived_by_either_open_only_their_own_doors_at_the_other() {
    for (deriver, server) in [(released(), today()), (today(), released())] {
        let (ring, stranger) = (Keyring::made_by(&released()), Keyring::made_by(&released()));
        let derive = format!("keygen {} --node 1 --output", ring.flag("cluster"));
        Process::run(deriver.command(&derive).arg(ring.path("node"))).succeeds();
        let mut server = Server::start_with(&server, Listeners::fresh(), &ring.flag("cluster"));
        server.client = deriver;

        let node = ring.flag("node");
        server.shell(&format!("--node 1 {node}")).acquire("disk", "ex");
        server.run(&format!("shell --node 2 {node}")).fails(2, "");
        server.run(&format!("status {}", stranger.flag("cluster"))).fails(1, "");
        server.run("status").fails(1, "");
    }
}
