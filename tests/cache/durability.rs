//! What a flush promises, what a double failure costs, and what a request moves.

use std::os::unix::fs::MetadataExt;

use heirlock_harness::nbd::{FLUSH, Nbd};
use heirlock_harness::{LONG_LEASE, short_lease};
use rustix::process::Signal;
use serde_json::json;

use crate::cluster::*;
use crate::failover::assert_io_error;
use crate::relay::Relay;

fn pair(lease: std::time::Duration) -> Cluster {
    let mut cluster = Cluster::around(heirlock_harness::Server::start(""), 32 * STRIPE);
    cluster.start_store();
    cluster.start_node(A, Some(B), lease, "--flush-interval 1h");
    cluster.start_node(B, None, lease, "");
    cluster.await_backups(&[Some(B), None]);
    cluster
}

#[test]
fn what_a_flush_on_any_connection_or_fua_has_covered_survives_every_process() {
    let mut cluster = pair(short_lease());
    let [mut writer, mut flusher] = [(); 2].map(|()| Nbd::connect(cluster.address(A)).unwrap());
    writer.write(100, b"flushed").unwrap().unwrap();
    assert_eq!(cluster.stored()[100], 0, "it was written through");
    flusher.flush().unwrap().unwrap();
    // With no flush as it closes.
    cluster.qemu_io(A, "write -f -P 7 1M 512; abort");
    writer.write(200_000, b"not flushed").unwrap().unwrap();

    let mut store = cluster.store.take().unwrap();
    [&store, &cluster.server.process].iter().for_each(|it| it.signal(Signal::STOP));
    [A, B].into_iter().for_each(|node| cluster.node(node).signal(Signal::STOP));
    [&mut store, &mut cluster.server.process]
        .into_iter()
        .for_each(|it| _ = it.end_with(Signal::KILL));
    [A, B].into_iter().for_each(|node| _ = cluster.node(node).end_with(Signal::KILL));
    let stored = cluster.stored();
    assert_eq!((&stored[100..107], stored[1 << 20], stored[200_000]), (&b"flushed"[..], 7, 0));

    cluster.server.restart("");
    cluster.start_store();
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.server.await_status(json!({"knowledge_lost": 1, "open_recoveries": 0}));
    cluster.server.run("recovery acknowledge --all").succeeds();
    let mut reader = Nbd::connect(cluster.address(B)).unwrap();
    assert_eq!(reader.read(100, 7).unwrap().unwrap(), b"flushed");
}

#[test]
fn a_flush_after_a_restart_waits_until_the_backup_has_flushed_for_the_last_process() {
    let mut cluster = Cluster::with_store(2 * STRIPE);
    let relay = Relay::to(cluster.address(0));
    cluster.store_relay = Some(relay.address.clone());
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.store_relay = None;
    cluster.start_node(A, Some(B), LONG_LEASE, "--flush-interval 1h");
    cluster.await_backups(&[Some(B), None]);
    Nbd::connect(cluster.address(A)).unwrap().write(STRIPE as u64, &[7]).unwrap().unwrap();
    relay.hold_back();
    cluster.fence(A);
    cluster.start_node(A, None, LONG_LEASE, "");
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.send(FLUSH, 0, 0, &[]).unwrap();
    cluster.await_log(A, "has waited long for a backup");
    relay.let_go();
    nbd.reply(0).unwrap().unwrap();
    assert_eq!(cluster.stored()[STRIPE], 7);
}

#[test]
fn a_double_failure_marks_only_what_was_unflushed_or_has_just_been() {
    let mut cluster = pair(LONG_LEASE);
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.write(0, &[1; 2 * STRIPE]).unwrap().unwrap();
    nbd.flush().unwrap().unwrap();
    cluster
        .server
        .await_rows("locks", json!([{"holders": [{"mode": "pr"}]}, {"holders": [{"mode": "pr"}]}]));
    nbd.write(STRIPE as u64, &[2]).unwrap().unwrap();

    cluster.node(A).signal(Signal::STOP);
    [B, A].into_iter().for_each(|node| cluster.fence(node));
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.qemu_io(B, "read -P 1 0 64k").succeeds();
    assert_io_error(&cluster, B, "read 64k 512");

    // An operator may decide that the store's data will do.
    cluster.server.run("marks clear --all").succeeds();
    cluster.qemu_io(B, "read -P 1 64k 64k").succeeds();
}

#[test]
fn a_small_request_moves_little_and_reads_see_unflushed_writes() {
    let mut cluster = Cluster::with_store(32 * STRIPE);
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.qemu_io(B, "write -P 1 0 128k").succeeds();
    let (to_store, to_backup) = (Relay::to(cluster.address(0)), Relay::to(cluster.address(10 + B)));
    cluster.store_relay = Some(to_store.address.clone());
    cluster.start_node(
        A,
        None,
        LONG_LEASE,
        &format!("--flush-interval 1h --backup 2@{}", to_backup.address),
    );
    cluster.await_backups(&[Some(B), None]);

    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.write(5001, &[2; 3]).unwrap().unwrap();
    assert_eq!(nbd.read(5000, 5).unwrap().unwrap(), [1, 2, 2, 2, 1]);
    nbd.flush().unwrap().unwrap();
    assert_eq!(cluster.stored()[5000..5005], [1, 2, 2, 2, 1]);
    let moved = [to_store, to_backup].map(|it| it.take_bytes_passed());
    assert!(moved.as_flattened().iter().all(|&bytes| bytes < STRIPE / 4), "{moved:?}");
}

#[test]
fn trimmed_and_zeroed_ranges_read_as_zeros_and_outlive_their_node() {
    let mut cluster = trio();
    cluster.qemu_io(C, "write -P 1 0 2M").succeeds();
    let blocks = || std::fs::metadata(cluster.volume()).unwrap().blocks() * 512;
    let before = blocks();
    cluster.qemu_io(C, "write -z 0 512k").succeeds();
    assert_eq!(blocks(), before, "zeros that are to be no hole have made one");

    cluster.qemu_io(A, "discard 512k 512k; write -z -u 1048577 100000").succeeds();
    let reads = "read -P 0 0 1M; read -P 1 1M 1; read -P 0 1048577 100000; read -P 1 1148577 9999";
    cluster.qemu_io(A, reads).succeeds();
    cluster.fence(A);
    cluster.qemu_io(C, reads).succeeds();
    assert!(std::fs::metadata(cluster.volume()).unwrap().blocks() * 512 <= before - (512 << 10));
}
