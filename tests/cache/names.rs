//! A store and a backup that are given by name, under a private `/etc/hosts`.

use std::net::IpAddr;

use heirlock_harness::nbd::Nbd;
use heirlock_harness::{Binary, Hosts, Process, Server, heirlock, own_host};
use rustix::process::Signal;
use tempfile::TempDir;

fn start_store(host: IpAddr, directory: &TempDir) -> Process {
    let mut command = heirlock(&format!("store --listen {host}:17430 --size 1MiB --file"));
    let mut store = Process::spawn(command.arg(directory.path().join("volume")));
    store.listening_on();
    store
}

/// With its NBD address. Its store is `store`.
fn start_node(server: &Server, flags: &str) -> (Process, String) {
    let nbd = format!("{}:17431", own_host());
    let words = format!("cache-node --store store:17430 --nbd-listen {nbd} --lease 60s {flags}");
    let mut node = Process::spawn(&mut server.command(&words));
    node.listening_on();
    (node, nbd)
}

fn server_for(hosts: &Hosts) -> Server {
    let mut server = Server::start("");
    server.client = hosts.enter(Binary::built());
    server
}

#[test]
fn a_node_awaits_its_stores_name_follows_it_and_outlasts_the_resolver() {
    let (hosts, directory) = (Hosts::empty(), TempDir::new().unwrap());
    let server = server_for(&hosts);
    let (mut node, nbd) = start_node(&server, "--node 1");
    node.await_log("failed to lookup address", 1);

    let (first, second, mut disk) = (own_host(), own_host(), None);
    let moves: [(_, &dyn Fn()); _] = [
        (first, &|| hosts.set(&[("store", first)])),
        // Nothing listens at the name's first address.
        (second, &|| hosts.set(&[("store", own_host()), ("store", second)])),
        (second, &|| hosts.set(&[])),
        (second, &|| hosts.hang()),
    ];
    for (byte, (host, rename)) in (1..).zip(moves) {
        rename();
        let mut store = start_store(host, &directory);
        let disk = disk.get_or_insert_with(|| Nbd::connect(&nbd).unwrap());
        disk.write(0, &[byte; 512]).unwrap().unwrap();
        assert_eq!(std::fs::read(directory.path().join("volume")).unwrap()[..512], [byte; 512]);
        store.end_with(Signal::KILL);
    }
    node.end_with(Signal::TERM).succeeds();
}

#[test]
fn a_node_follows_its_backup() {
    let (hosts, directory, store) = (Hosts::empty(), TempDir::new().unwrap(), own_host());
    let (server, _store) = (server_for(&hosts), start_store(store, &directory));
    hosts.set(&[("store", store)]);
    let (primary, _) = start_node(&server, "--node 1 --backup 2@backup:17432");
    primary.await_log("the backup is away", 1);
    for count in 1..=2 {
        let host = own_host();
        hosts.set(&[("store", store), ("backup", host)]);
        let (mut backup, _) =
            start_node(&server, &format!("--node 2 --mirror-listen {host}:17432"));
        primary.await_log("mirroring", count);
        backup.end_with(Signal::TERM).succeeds();
    }
}

#[test]
fn an_address_with_no_port_is_refused() {
    for flags in ["--store store", "--store :1", "--backup 2@backup:x"] {
        let mut command = heirlock(&format!("cache-node --node 1 {flags}"));
        Process::run(&mut command).fails(2, "write it as HOST:PORT");
    }
}
