//! Servers that advertise names, under a private `/etc/hosts`.

use heirlock_harness::{Binary, Etcd, Hosts, Listeners, Server, free_addresses, own_host};
use rustix::process::Signal;
use serde_json::json;

/// As when a server starts at a new address before its name has followed.
#[test]
fn names_that_were_out_of_date_at_the_start_are_put_right() {
    let (etcd, hosts) = (Etcd::start(), Hosts::empty());
    hosts.set(&[("a", own_host()), ("b", own_host())]);
    let [active, standby] = ["a", "b"].map(|name| {
        let [tcp] = free_addresses(own_host());
        let flags = format!("--etcd {} --replicate --advertise {name}:{}", etcd.url, tcp.port());
        let listeners = Listeners { tcp, rdma: None, unix: false };
        Server::start_with(&hosts.enter(Binary::built()), listeners, &flags)
    });
    let mut shell = active.shell("--node 1");
    shell.acquire("disk", "ex");

    hosts.set(&[("a", active.listeners.tcp.ip())]);
    active.await_status(json!({"standbys": [{"state": "in-step"}]}));
    hosts.set(&[("b", standby.listeners.tcp.ip())]);
    active.await_status(json!({"standbys": [{"urls": [standby.url]}]}));
    // A name that no longer resolves keeps its address.
    standby.await_roles(&["standby", "active"]);
    // This answer follows the news of the standby.
    shell.send("backup 2").expect(json!({"event": "backup-set"}));

    // The shell was given only the first server.
    active.process.signal(Signal::STOP);
    shell.acquire("other", "ex");
}
