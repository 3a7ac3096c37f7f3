//! A release that knows no TLS, beside today's.

use heirlock_harness::{Listeners, Server};

use crate::keys::Keys;
use crate::{released, today};

#[test]
fn a_released_client_gets_in_unless_the_server_requires_encryption() {
    let keys = Keys::released();
    let mut server = Server::start_with(&today(), Listeners::fresh(), &keys.cluster());
    server.client = released();
    server.shell(&keys.node(1)).acquire("disk", "ex");
    server.run(&format!("status {}", keys.cluster())).succeeds();

    let flags = format!("{} --require-encryption", keys.cluster());
    let mut server = Server::start_with(&today(), Listeners::fresh(), &flags);
    server.client = released();
    server.run(&format!("status {}", keys.cluster())).fails(1, "upgrade the older one");
    server.run(&format!("shell {}", keys.node(1))).fails(1, "upgrade the older one");
    server.process.await_log("does not encrypt", 1);
}

#[test]
fn a_client_gets_into_a_released_server_unless_it_requires_encryption() {
    let keys = Keys::released();
    let mut server = Server::start_with(&released(), Listeners::fresh(), &keys.cluster());
    server.client = today();
    server.shell(&keys.node(1)).acquire("disk", "ex");
    for command in ["status", "shell"] {
        let words = format!("{command} --require-encryption {}", keys.cluster());
        server.run(&words).fails(1, "it does not encrypt");
    }
}
