//! What someone on the path can do to the calls to the store and to a backup.

use heirlock_harness::nbd::Nbd;
use heirlock_harness::proxy::{Edit, Meddling, Proxy, Way};
use heirlock_harness::{Keyring, LONG_LEASE, Server};
use rustix::process::Signal;

use crate::cluster::{A, B, Cluster, STRIPE};

const SECRET: &[u8; 16] = b"the-payroll-2031";

/// With a store, which the nodes reach through a proxy.
fn cluster(key: &str, store_flags: &str) -> (Cluster, Proxy) {
    let mut cluster = Cluster::around(Server::start(key), 16 * STRIPE);
    cluster.store_flags = format!("{key} {store_flags}");
    cluster.start_store();
    let proxy = Proxy::to(cluster.address(0).parse().unwrap());
    cluster.store_relay = Some(proxy.address.to_string());
    (cluster, proxy)
}

#[test]
fn a_proxy_learns_no_data_and_only_breaks_connections() {
    let ring = Keyring::new();
    let key = ring.flag("cluster");
    let (mut cluster, to_store) = cluster(&key, "");
    let to_mirror = Proxy::to(cluster.address(10 + B).parse().unwrap());
    cluster.start_node(B, None, LONG_LEASE, &key);
    cluster.start_node(A, None, LONG_LEASE, &format!("{key} --backup {B}@{}", to_mirror.address));
    cluster.await_log(A, "mirroring");
    let (mut nbd, data) = (Nbd::connect(cluster.address(A)).unwrap(), SECRET.repeat(STRIPE / 16));
    let mut write = |stripe: usize| {
        nbd.write((stripe * STRIPE) as u64, &data).unwrap().unwrap();
        nbd.flush().unwrap().unwrap();
    };
    write(0);
    assert!(to_mirror.tapes(Way::There).concat().len() > STRIPE);
    let meddlings = [
        Meddling(Way::Back, 0, Edit::Alter),
        Meddling(Way::There, 2, Edit::Replay),
        Meddling(Way::There, 3, Edit::Alter),
        Meddling(Way::Back, 3, Edit::Strip),
    ];
    for (stripe, meddling) in (1..).zip(meddlings) {
        [&to_store, &to_mirror].iter().for_each(|it| it.meddle(meddling));
        write(stripe);
        [&to_store, &to_mirror].iter().for_each(|it| it.await_break());
    }
    assert!(cluster.stored()[..5 * STRIPE] == data.repeat(5));
    assert!(!to_store.has_seen(SECRET) && !to_mirror.has_seen(SECRET));
}

#[test]
fn a_plaintext_node_shows_its_data_unless_the_store_turns_it_away() {
    let ring = Keyring::new();
    let key = ring.flag("cluster");
    let (mut cluster, proxy) = cluster(&key, "--require-encryption");
    cluster.start_node(A, None, LONG_LEASE, &format!("{key} --plaintext"));
    cluster.await_log(A, "requires encryption");

    cluster.store.take().unwrap().end_with(Signal::TERM);
    cluster.store_flags = key;
    cluster.start_store();
    Nbd::connect(cluster.address(A)).unwrap().write(0, &SECRET.repeat(256)).unwrap().unwrap();
    assert!(proxy.has_seen(SECRET));
}
