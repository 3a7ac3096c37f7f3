//! What someone on the path can do to the link between servers.

use heirlock::LockId;
use heirlock_harness::proxy::{Edit, Meddling, Proxy, Way};
use heirlock_harness::{Binary, Etcd, Keyring, Listeners, Server, free_addresses, own_host};
use rustix::process::Signal;
use serde_json::json;

use crate::handover::ELECTED;

const NAME: &str = "the-payroll";

/// An active server, and a standby with these flags that reaches it through a proxy.
fn pair(etcd: &Etcd, key: &str, flags: &str) -> (Server, Server, Proxy) {
    let [tcp] = free_addresses(own_host());
    let (proxy, shared) = (Proxy::to(tcp), format!("--replicate --shards 1 {key}"));
    let own = format!("{} {shared} --advertise {}", etcd.flags(), proxy.address);
    let active =
        Server::start_with(&Binary::built(), Listeners { tcp, rdma: None, unix: false }, &own);
    active.process.await_log(ELECTED, 1);
    (active, etcd.server(&format!("{shared} {flags}")), proxy)
}

#[track_caller]
fn await_in_step(active: &Server, key: &str) {
    active.await_rows(&format!("status {key}"), json!([{"standbys": [{"state": "in-step"}]}]));
}

fn has_seen_the_lock(proxy: &Proxy) -> bool {
    proxy.has_seen(NAME) || proxy.has_seen(LockId::named(NAME).get().to_le_bytes())
}

#[test]
fn a_proxy_between_servers_learns_no_lock_and_only_breaks_the_link() {
    let (etcd, ring) = (Etcd::start(), Keyring::new());
    let key = ring.flag("cluster");
    let (mut active, standby, proxy) = pair(&etcd, &key, "--require-encryption");
    let mut shell = active.shell(&format!("--node 1 {key}"));
    let token = shell.acquire(NAME, "ex")["token"].clone();
    await_in_step(&active, &key);
    for meddling in [
        Meddling(Way::There, 0, Edit::StripOffer),
        Meddling(Way::Back, 2, Edit::Replay),
        Meddling(Way::Back, 3, Edit::Alter),
        Meddling(Way::There, 3, Edit::Strip),
    ] {
        proxy.meddle(meddling);
        proxy.await_break();
    }
    // This grant waits until the standby that was cut off has been removed.
    shell.acquire("other", "ex");
    await_in_step(&active, &key);
    assert!(!has_seen_the_lock(&proxy));

    // So that it cannot restate the lock.
    shell.kill();
    active.process.end_with(Signal::KILL);
    standby.process.await_log(ELECTED, 1);
    standby.await_rows(&format!("locks {NAME} {key}"), json!([{"holders": [{"token": token}]}]));
}

#[test]
fn a_plaintext_standby_shows_the_locks() {
    let (etcd, ring) = (Etcd::start(), Keyring::new());
    let key = ring.flag("cluster");
    let (active, _standby, proxy) = pair(&etcd, &key, "--plaintext");
    await_in_step(&active, &key);
    active.shell(&key).acquire(NAME, "ex");
    assert!(has_seen_the_lock(&proxy));
}
