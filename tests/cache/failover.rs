//! Acknowledged writes outlive their node, or else reads fail.

use heirlock_harness::nbd::{Nbd, READ};
use heirlock_harness::{LONG_LEASE, short_lease, wait_until};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::cluster::*;
use crate::relay::Relay;

/// Whole stripes, part of one, and across a boundary, with FUA and a flush.
const WRITES: &str =
    "write -P 0xa1 0 128k; write -f -P 0xa2 200001 777; write -P 0xa3 500000 100000; flush";
const READS: &str = "read -P 0xa1 0 128k; read -P 0xa2 200001 777; read -P 0xa3 500000 100000; read -P 0 131072 68929";

fn write_through_a_only(cluster: &Cluster) {
    cluster.qemu_io(A, WRITES).succeeds();
    assert!(cluster.stored().iter().all(|&byte| byte == 0), "it has reached the store already");
}

pub fn assert_io_error(cluster: &Cluster, node: usize, command: &str) {
    let outcome = cluster.qemu_io(node, command);
    assert!(outcome.lines.concat().contains("Input/output error"), "{outcome:#?}");
}

#[test]
fn what_a_killed_node_acknowledged_is_read_through_another() {
    let mut cluster = Cluster::trio(32 * STRIPE, short_lease());
    write_through_a_only(&cluster);
    cluster.node(A).end_with(Signal::KILL);
    cluster.qemu_io(C, READS).succeeds();
    // The other tests rely on qemu-io to notice a wrong byte.
    assert!(!cluster.qemu_io(C, "read -P 0xa2 200001 778").status.success());
    cluster.server.await_status(json!({"marks": 0, "open_recoveries": 0}));
}

#[test]
fn an_heir_that_is_recalled_keeps_the_lock_until_the_store_has_the_copy() {
    let mut cluster = Cluster::with_store(32 * STRIPE);
    cluster.start_node(A, Some(B), LONG_LEASE, KEEPS_WRITES);
    cluster.start_node(B, None, LONG_LEASE, "--log-level debug");
    cluster.start_node(C, None, LONG_LEASE, "");
    cluster.await_backups(&[Some(B), None, None]);
    write_through_a_only(&cluster);
    cluster.store.take().unwrap().end_with(Signal::KILL);
    cluster.fence(A);
    let mut reader = Nbd::connect(cluster.address(C)).unwrap();
    reader.send(READ, 0, 1, &[]).unwrap();
    cluster.await_log(B, "recalled");
    cluster.start_store();
    assert_eq!(reader.reply(1).unwrap(), Ok(vec![0xa1]));
}

#[test]
fn so_it_is_when_the_lock_server_dies_with_it() {
    let mut cluster = trio();
    write_through_a_only(&cluster);
    cluster.server.process.end_with(Signal::KILL);
    cluster.node(A).end_with(Signal::KILL);
    cluster.server.restart("--recovery-period unlimited");
    cluster.server.run("evict 1 --fenced").succeeds();
    cluster.qemu_io(C, READS).succeeds();
}

#[test]
fn a_node_that_the_lock_server_has_forgotten_flushes_its_own_writes() {
    let mut cluster = trio();
    write_through_a_only(&cluster);
    cluster.server.process.end_with(Signal::KILL);
    cluster.server.state_dir = TempDir::new().unwrap();
    cluster.server.restart("");
    cluster.await_backups(&[Some(B), None, None]);
    cluster.qemu_io(C, READS).succeeds();
}

#[test]
fn the_late_flush_of_a_stopped_node_changes_nothing() {
    let mut cluster = Cluster::with_store(32 * STRIPE);
    [B, C].into_iter().for_each(|node| cluster.start_node(node, None, LONG_LEASE, ""));
    let relay = Relay::to(cluster.address(0));
    cluster.store_relay = Some(relay.address.clone());
    cluster.start_node(A, Some(B), short_lease(), KEEPS_WRITES);
    cluster.await_backups(&[Some(B), None, None]);
    write_through_a_only(&cluster);

    // A is stopped with the flush for a recall on its way.
    relay.hold_back();
    let mut reader = Nbd::connect(cluster.address(C)).unwrap();
    reader.send(READ, 0, 1, &[]).unwrap();
    wait_until("a flush", || relay.bytes_held() >= STRIPE);
    cluster.node(A).signal(Signal::STOP);
    assert_eq!(reader.reply(1).unwrap(), Ok(vec![0xa1]));
    cluster.qemu_io(C, READS).succeeds();
    cluster.qemu_io(C, "write -P 0xc1 0 64k").succeeds();
    let stored = cluster.stored();

    relay.let_go();
    cluster.node(A).signal(Signal::CONT);
    cluster.store.as_ref().unwrap().await_log("fenced", 1);
    cluster.qemu_io(A, "read -P 0xc1 0 64k; read -P 0xa1 64k 64k").succeeds();
    assert!(cluster.stored() == stored);
}

#[test]
fn a_converted_image_survives_its_node() {
    const BYTES: usize = 256 << 20;
    let mut cluster = Cluster::trio(BYTES, LONG_LEASE);
    cluster.run(&format!("dd if=/dev/urandom of=image bs=1M count={}", BYTES >> 20)).succeeds();
    cluster.run(&format!("qemu-img convert -n -f raw -O raw image {}", cluster.url(A))).succeeds();
    cluster.node(A).end_with(Signal::KILL);
    assert!(!cluster.run("cmp image volume").status.success(), "nothing was left to lose");
    cluster.server.run("evict 1 --fenced").succeeds();
    cluster.run(&format!("qemu-img compare -f raw -F raw image {}", cluster.url(C))).succeeds();
}

#[test]
fn fio_verifies_through_one_node_and_then_through_another() {
    let mut cluster = Cluster::trio(8 << 20, LONG_LEASE);
    let fio = |cluster: &Cluster, node, more: &str| {
        let job = "--rw=randwrite --bsrange=1000-200000 --bs_unaligned --iodepth=16 \
                   --serialize_overlap=1 --verify=crc32c";
        let uri = cluster.url(node);
        let outcome = cluster
            .run(&format!("fio --name=job --ioengine=nbd --uri={uri} --size=8M {job} {more}"))
            .succeeds();
        assert!(outcome.lines.concat().contains("READ:"), "it verified nothing: {outcome:#?}");
    };
    fio(&cluster, A, "");
    cluster.fence(A);
    fio(&cluster, C, "--verify_only");
}

#[test]
fn with_the_backup_killed_too_a_stripe_fails_until_it_is_overwritten_whole() {
    let mut cluster = trio();
    write_through_a_only(&cluster);
    cluster.node(A).signal(Signal::STOP);
    [B, A].into_iter().for_each(|node| cluster.fence(node));
    // It returns empty, and gives up.
    cluster.start_node(B, None, LONG_LEASE, "");
    assert_io_error(&cluster, C, "read 0 512");
    cluster.await_log(C, "unrecovered");
    assert_io_error(&cluster, C, "write 0 4k");

    cluster.qemu_io(C, "read -P 0 1M 64k; write -P 0xc1 0 64k").succeeds();
    cluster.qemu_io(B, "read -P 0xc1 0 64k").succeeds();
    assert_io_error(&cluster, B, "read 64k 512");
}

#[test]
fn after_an_upgrade_only_the_marked_stripes_fail() {
    let mut cluster = trio();
    write_through_a_only(&cluster);
    cluster.node(A).signal(Signal::STOP);
    [B, A].into_iter().for_each(|node| cluster.fence(node));
    cluster.start_node(B, None, LONG_LEASE, "");
    assert_io_error(&cluster, C, "read 0 512");

    cluster.server.process.end_with(Signal::TERM).succeeds();
    cluster.server.restart("");
    cluster.qemu_io(B, "read -P 0 1M 64k").succeeds();
    assert_io_error(&cluster, B, "read 64k 512");
    assert_eq!(cluster.server.rows("status")[0]["knowledge_lost"], 0);
}

#[test]
fn under_suspicion_reads_fail_until_the_operator_acknowledges() {
    let mut cluster = trio();
    write_through_a_only(&cluster);
    cluster.node(A).signal(Signal::STOP);
    [B, A].into_iter().for_each(|node| cluster.fence(node));
    let session = cluster.server.rows("recovery list")[0]["session"].as_str().unwrap().to_owned();
    cluster.server.process.end_with(Signal::KILL);
    cluster.server.restart("--recovery-period 0s");
    assert_io_error(&cluster, C, "read 1M 512");
    cluster.await_log(C, "suspect");

    cluster.server.run(&format!("recovery acknowledge {session}")).succeeds();
    // The node lets a suspect lock go as soon as it is idle.
    cluster.server.await_status(json!({"locks": 0}));
    cluster.qemu_io(C, "read -P 0 1M 512").succeeds();
}
