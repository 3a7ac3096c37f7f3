//! Nodes that find their backups, and backups that put their copies first.

use heirlock_harness::nbd::Nbd;
use heirlock_harness::{LONG_LEASE, short_lease};
use rustix::process::Signal;
use serde_json::json;

use crate::cluster::*;
use crate::failover::assert_io_error;

fn start_in(cluster: &mut Cluster, node: usize, domain: &str) {
    cluster.start_node(
        node,
        None,
        LONG_LEASE,
        &format!("--backup auto --domain {domain} {KEEPS_WRITES}"),
    );
}

#[test]
fn a_node_finds_a_backup_moves_to_another_domain_and_moves_again_when_that_goes() {
    let mut cluster = Cluster::with_store(STRIPE);
    start_in(&mut cluster, A, "rack-1");
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.write(0, &[1]).unwrap().unwrap();
    assert_eq!(cluster.stored()[0], 1);

    start_in(&mut cluster, B, "rack-1");
    cluster.await_backups(&[Some(B), Some(A)]);
    nbd.write(1, &[2]).unwrap().unwrap();
    start_in(&mut cluster, C, "rack-2");
    cluster.await_backups(&[Some(C), Some(C), Some(A)]);
    nbd.write(2, &[3]).unwrap().unwrap();

    // Its connections stay open, so only the lock server can say that it has gone.
    cluster.node(C).signal(Signal::STOP);
    cluster.server.run("evict 3 --fenced").succeeds();
    cluster.await_backups(&[Some(B), Some(A)]);
    nbd.write(3, &[4]).unwrap().unwrap();
    assert_eq!(cluster.stored()[..4], [1, 2, 3, 0]);
    cluster.fence(A);
    assert_eq!(
        Nbd::connect(cluster.address(B)).unwrap().read(0, 4).unwrap().unwrap(),
        [1, 2, 3, 4]
    );
}

#[test]
fn a_backup_that_works_is_not_left_for_one_that_is_out_of_reach() {
    let mut cluster = Cluster::with_store(STRIPE);
    [A, B].into_iter().for_each(|node| start_in(&mut cluster, node, "rack-1"));
    cluster.await_backups(&[Some(B), Some(A)]);
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    let nowhere = cluster.address(30);
    cluster.start_node(
        C,
        None,
        LONG_LEASE,
        &format!("--domain rack-2 --mirror-advertise {nowhere}"),
    );
    cluster.await_log(A, &format!("another failure domain node=3 address=\"{nowhere}\""));
    assert_eq!(cluster.stored()[0], 0, "the stream has ended");
}

#[test]
fn flags_that_no_other_node_could_follow_name_their_remedy() {
    let cluster = Cluster::bare(STRIPE);
    for (flags, remedy) in [
        ("--backup auto", "--mirror-listen"),
        ("--backup AUTO --mirror-listen 0.0.0.0:0 --insecure", "--mirror-advertise"),
        ("--backup automatic", "write it as auto"),
        ("--mirror-listen 127.0.0.1:0 --mirror-advertise 127.0.0.1:0", "port 0"),
        ("--domain=", "1 to 64 bytes"),
        ("--flush-to disk", "store, mirror"),
    ] {
        let words = format!(
            "cache-node --node 1 --nbd-listen 127.0.0.1:0 --store {} {flags}",
            cluster.address(0)
        );
        cluster.server.run(&words).fails(2, remedy);
    }
}

#[test]
fn a_backup_that_was_replaced_while_frozen_rolls_nothing_back() {
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(A, None, LONG_LEASE, "--backup auto --flush-interval 1h");
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.await_backups(&[Some(B), None]);
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.write(0, &[1]).unwrap().unwrap();
    cluster.node(B).signal(Signal::STOP);
    cluster.server.run("evict 2 --fenced").succeeds();

    let words = format!("cache-node --node 2 --lease 60s --store {}", cluster.address(0));
    let words = format!("{words} --nbd-listen 127.0.0.1:0 --mirror-listen 127.0.0.1:0");
    let mut replacement = heirlock_harness::Process::spawn(&mut cluster.server.command(&words));
    cluster.node(A).await_log("mirroring", 2);
    nbd.write(0, &[2]).unwrap().unwrap();
    nbd.flush().unwrap().unwrap();
    nbd.write(1, &[3]).unwrap().unwrap();
    cluster.node(A).signal(Signal::STOP);
    replacement.end_with(Signal::KILL);
    cluster.server.run("evict 2 --fenced").succeeds();
    cluster.fence(A);

    cluster.node(B).signal(Signal::CONT);
    cluster.await_log(B, "from an earlier turn");
    assert_io_error(&cluster, B, "read 0 512");
    assert_eq!(cluster.stored()[..2], [2, 0]);
}

#[test]
fn a_backup_with_writes_of_its_own_and_no_store_joins_again_and_claims_at_once() {
    let mut cluster = Cluster::with_store(2 * STRIPE);
    cluster.start_node(A, Some(B), LONG_LEASE, KEEPS_WRITES);
    cluster.start_node(B, Some(C), LONG_LEASE, KEEPS_WRITES);
    cluster.start_node(C, None, LONG_LEASE, "");
    cluster.await_backups(&[Some(B), Some(C), None]);
    cluster.qemu_io(A, "write -P 1 0 1").succeeds();
    cluster.qemu_io(B, "write -P 2 64k 1").succeeds();
    cluster.store.take().unwrap().end_with(Signal::KILL);
    cluster.node(B).signal(Signal::STOP);
    cluster.server.run("evict 2 --fenced").succeeds();
    cluster.fence(A);

    cluster.node(B).signal(Signal::CONT);
    cluster.await_log(B, "said done");
    cluster.start_store();
    cluster.qemu_io(C, "read -P 1 0 1; read -P 2 64k 1").succeeds();
}

#[test]
fn a_backup_that_is_turned_away_keeps_its_copies_and_keeps_trying() {
    let mut cluster = trio();
    cluster.qemu_io(A, "write -P 1 0 1").succeeds();
    cluster.node(A).signal(Signal::STOP);
    cluster.node(B).signal(Signal::STOP);
    cluster.server.run("evict 2 --fenced").succeeds();
    cluster.fence(A);
    // Whoever has its number says nothing of the failure.
    let mut squatter = cluster.server.shell_with_lease(short_lease(), "--node 2 --write-through");
    cluster.node(B).signal(Signal::CONT);
    cluster.await_log(B, "node-in-use");
    cluster.server.run("evict 2 --ban").succeeds();
    cluster.await_log(B, "is banned");
    squatter.skip_to(json!({"event": "lost"}));

    cluster.server.run("admit 2").succeeds();
    cluster.qemu_io(C, "read -P 1 0 1").succeeds();
}
