//! A cache node dies together with the active server, and its writes must survive.

use std::fs;

use heirlock_harness::nbd;
use rustix::process::Signal;

use super::client::LEASE;
use super::servers::Servers;
use crate::network::{Host, Network};

const VOLUME: &str = "volume";
const BYTES: usize = 1 << 20;
const PATTERN: u8 = 0xab;

pub fn kill_with_server(servers: &mut Servers, network: &mut Network) {
    let [store, writer, backup, reader] =
        ["store", "writer", "backup", "reader"].map(|name| network.add_host(name.into()));
    let start_node = |host: &Host, node: u32, flags: &str| {
        let words = format!(
            "cache-node --node {node} --server {} --insecure --store {}:7430 \
             --nbd-listen {address}:10809 --mirror-listen {address}:7440 --lease {}s \
             --flush-interval 1h --flush-to mirror --log-level info {flags}",
            servers.urls(),
            store.address,
            LEASE.as_secs(),
            address = host.address,
        );
        host.start(&servers.binary.command(&words), 2)
    };
    let keep = format!("store --listen {}:7430 --insecure --file {VOLUME}", store.address);
    let _store = store.start(&servers.binary.command(&format!("{keep} --size {BYTES}")), 1);
    let _others = [start_node(&backup, 102, ""), start_node(&reader, 103, "")];
    let mut doomed = start_node(&writer, 101, &format!("--backup 102@{}:7440", backup.address));
    // Until then it writes through.
    doomed.process.await_log("mirroring", 1);
    qemu_io(&writer, "write");

    let active = servers.await_pair().server;
    let (server, stored) = (&mut servers.daemons[active], || fs::read(VOLUME).unwrap());
    // Frozen first, the server cannot learn of the node's death before its own.
    server.signal(Signal::STOP);
    doomed.kill();
    assert!(!stored().contains(&PATTERN), "the store had the data before the crash");
    server.kill();

    qemu_io(&reader, "read");
    assert!(stored() == vec![PATTERN; BYTES], "the store's file lacks the data");
    server.restart();
}

/// Writes the pattern over the whole volume, or reads and compares it.
fn qemu_io(node: &Host, verb: &str) {
    let command = format!("{verb} -P {PATTERN} 0 {BYTES}");
    let outcome = nbd::qemu_io(&format!("{}:10809", node.address), &command).succeeds();
    assert!(!outcome.lines.concat().contains("failed"), "{outcome:#?}");
}
