//! The store and the mirrors let in only those with the volume key.

use heirlock_harness::{Keyring, LONG_LEASE, Server};
use rustix::process::Signal;

use crate::cluster::{A, B, C, Cluster, KEEPS_WRITES, STRIPE};

#[test]
fn the_backup_saves_a_write_and_a_stranger_gets_nowhere() {
    let ring = Keyring::new();
    let mut cluster = Cluster::around(Server::start(&ring.flag("cluster")), 4 * STRIPE);
    cluster.store_flags = ring.derive("store", "--volume");
    cluster.start_store();
    let _idlers = [(); 200].map(|()| std::net::TcpStream::connect(cluster.address(0)).unwrap());
    let [a, b] = [A, B].map(|it| ring.derive(&it.to_string(), &format!("--node {it} --volume")));
    cluster.start_node(A, Some(B), LONG_LEASE, &format!("{a} {KEEPS_WRITES}"));
    cluster.start_node(B, None, LONG_LEASE, &b);
    cluster.await_log(A, "mirroring");
    cluster.qemu_io(A, "write -P 7 0 4k").succeeds();
    cluster.node(A).end_with(Signal::KILL);
    cluster.server.run(&format!("evict {A} --fenced {}", ring.flag("cluster"))).succeeds();
    cluster.qemu_io(B, "read -P 7 0 4k").succeeds();

    let forged = ring.read("2").replace(":volume:", ":temporary:").replace(":node-2:", ":volume:");
    let (forged, other) = (ring.write("forged", &forged), Keyring::new());
    for guarded in [0, 10 + B] {
        cluster.store_relay = Some(cluster.address(guarded));
        for (flags, complaint) in [
            ("", "it asks for a key"),
            (&forged, "the key is wrong"),
            (&other.flag("cluster"), "it takes no volume key"),
        ] {
            cluster.start_node(C, None, LONG_LEASE, flags);
            cluster.await_log(C, complaint);
            cluster.node(C).end_with(Signal::TERM);
        }
    }
}
