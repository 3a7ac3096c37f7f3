//! Starting, stopping, flushing, and parts that come and go.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::time::Duration;

use heirlock_harness::nbd::{Nbd, READ, WRITE};
use heirlock_harness::{LONG_LEASE, short_lease, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::cluster::*;

#[test]
fn nodes_start_in_any_order_and_write_through_while_their_backup_is_away() {
    let mut cluster = Cluster::bare(STRIPE);
    cluster.server.process.end_with(Signal::TERM);
    cluster.start_node(A, Some(B), LONG_LEASE, KEEPS_WRITES);
    cluster.start_store();
    cluster.server.restart("");
    cluster.qemu_io(A, "write -P 1 0 1").succeeds();
    assert_eq!(cluster.stored()[0], 1);

    for byte in [2, 4] {
        cluster.start_node(B, Some(A), LONG_LEASE, "");
        cluster.await_backups(&[Some(B), Some(A)]);
        cluster.qemu_io(A, &format!("write -P {byte} 0 1")).succeeds();
        assert_eq!(cluster.stored()[0], byte - 1);
        cluster.fence(B);
        cluster.await_backups(&[None]);
        assert_eq!(cluster.stored()[0], byte);
        cluster.qemu_io(A, &format!("write -P {} 0 1", byte + 1)).succeeds();
        assert_eq!(cluster.stored()[0], byte + 1);
    }
}

#[test]
fn a_recall_flushes_and_keeps_the_caches_coherent() {
    let cluster = trio();
    for (byte, writer, reader) in [(1, A, C), (2, C, A), (3, A, B), (4, B, A)] {
        cluster.qemu_io(writer, &format!("write -P {byte} 100 100")).succeeds();
        cluster.qemu_io(reader, &format!("read -P {byte} 100 100")).succeeds();
    }
}

#[test]
fn sigterm_flushes_and_a_leaving_backup_is_unnamed_first() {
    for leaver in [A, B] {
        let mut cluster = trio();
        cluster.qemu_io(A, "write -P 7 0 1").succeeds();
        cluster.node(leaver).end_with(Signal::TERM).succeeds();
        assert_eq!(cluster.stored()[0], 7);
        cluster.server.await_status(json!({"sessions": 2, "marks": 0, "open_recoveries": 0}));
    }
}

#[test]
fn a_small_cache_stays_small_and_the_background_flush_empties_it() {
    const BYTES: usize = 128 << 20;
    let mut cluster = Cluster::with_store(BYTES);
    cluster.start_node(A, Some(B), LONG_LEASE, "--cache-size 1MiB --flush-interval 50ms");
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.await_backups(&[Some(B), None]);
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    (0..128).for_each(|mebibyte| nbd.write(mebibyte << 20, &[9; 1 << 20]).unwrap().unwrap());
    for node in [A, B] {
        let peak = cluster.node(node).memory_bytes("VmHWM");
        assert!(peak < BYTES / 2, "node {node} has used {peak} bytes");
    }
    wait_until("the flush", || cluster.stored() == vec![9; BYTES]);
}

/// Asserts that a read has no answer for a while, and has one after `mend`.
fn assert_waits(cluster: &mut Cluster, offset: u64, mend: impl FnOnce(&mut Cluster)) -> u8 {
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.send(READ, offset, 1, &[]).unwrap();
    let patience = nbd.stream.read_timeout().unwrap();
    nbd.stream.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    assert_eq!(nbd.reply(1).unwrap_err().kind(), ErrorKind::WouldBlock);
    nbd.stream.set_read_timeout(patience).unwrap();
    mend(cluster);
    nbd.reply(1).unwrap().unwrap()[0]
}

#[test]
fn io_waits_in_jeopardy_even_for_cached_data() {
    let mut cluster = Cluster::trio(STRIPE, short_lease());
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    cluster.server.process.signal(Signal::STOP);
    cluster.await_log(A, "in jeopardy");
    assert_eq!(assert_waits(&mut cluster, 0, |it| it.server.process.signal(Signal::CONT)), 7);
}

#[test]
fn a_waiting_write_is_dropped_when_its_client_hangs_up() {
    let mut cluster = Cluster::trio(STRIPE, short_lease());
    cluster.server.process.signal(Signal::STOP);
    cluster.await_log(A, "in jeopardy");
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.send(WRITE, 0, 1, &[7]).unwrap();
    nbd.stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(nbd.take(1).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    cluster.server.process.signal(Signal::CONT);
    // This queues behind the write.
    cluster.qemu_io(A, "read -P 0 0 1").succeeds();
}

#[test]
fn io_waits_for_a_store_that_restarts() {
    let mut cluster = trio();
    cluster.qemu_io(C, "write -P 7 0 1").succeeds();
    cluster.store.take().unwrap().end_with(Signal::KILL);
    assert_eq!(assert_waits(&mut cluster, 0, Cluster::start_store), 7);
}

#[test]
fn a_backup_at_the_wrong_address_is_not_trusted() {
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.start_node(A, None, LONG_LEASE, &format!("--backup 3@{}", cluster.address(10 + B)));
    cluster.await_log(A, "this is node 2, not 3");
    cluster.await_backups(&[None, None]);
    cluster.server.run("cache-node --node 1 --backup 1@127.0.0.1:1").fails(2, "another");
}

#[test]
fn a_backup_that_cannot_reach_the_lock_server_is_not_trusted() {
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(B, None, LONG_LEASE, &format!("--server {}", cluster.address(20)));
    cluster.start_node(A, Some(B), LONG_LEASE, KEEPS_WRITES);
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    assert_eq!(cluster.stored()[0], 7);
    cluster.await_log(A, "could not claim");
}
