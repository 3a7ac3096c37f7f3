//! No wait is without an end or a word.

use std::time::Duration;

use heirlock_harness::nbd::{Nbd, READ, WRITE};
use heirlock_harness::{
    LONG_LEASE, Process, Server, command, get, heirlock, short_lease, under, wait_until,
};
use rustix::process::Signal;
use serde_json::json;

use crate::cluster::*;
use crate::relay::Relay;

fn behind_a_relay(cluster: &mut Cluster, backup: Option<usize>, lease: Duration) -> Relay {
    let relay = Relay::to(cluster.address(0));
    cluster.store_relay = Some(relay.address.clone());
    cluster.start_node(A, backup, lease, KEEPS_WRITES);
    cluster.store_relay = None;
    relay
}

#[test]
fn a_node_that_alone_has_lost_the_store_gives_way_to_its_backup() {
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(B, None, LONG_LEASE, "");
    let relay = behind_a_relay(&mut cluster, Some(B), short_lease());
    cluster.await_backups(&[Some(B), None]);
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    relay.hold_back();
    cluster.qemu_io(B, "read -P 7 0 1").succeeds();
    cluster.await_log(A, "giving up the session");
    relay.let_go();
    cluster.qemu_io(A, "read -P 7 0 1").succeeds();
}

#[test]
fn so_it_does_after_its_stream_has_broken() {
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(B, None, LONG_LEASE, "");
    let (to_store, to_backup) = (Relay::to(cluster.address(0)), Relay::to(cluster.address(10 + B)));
    cluster.store_relay = Some(to_store.address.clone());
    cluster.start_node(
        A,
        None,
        short_lease(),
        &format!("{KEEPS_WRITES} --backup 2@{}", to_backup.address),
    );
    cluster.await_backups(&[Some(B), None]);
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    [&to_store, &to_backup].iter().for_each(|it| it.hold_back());
    // The stream has as much patience as the store has, and the node then asks the backup anew.
    wait_until("another connection", || to_backup.counts().0 > 1);
    to_backup.let_go();
    cluster.qemu_io(B, "read -P 7 0 1").succeeds();
}

#[test]
fn so_does_one_that_writes_through() {
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(B, None, LONG_LEASE, "");
    let relay = behind_a_relay(&mut cluster, None, short_lease());
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.write(0, &[7]).unwrap().unwrap();
    relay.hold_back();
    nbd.send(WRITE, 4096, 4096, &[8; 4096]).unwrap();
    wait_until("the write", || relay.bytes_held() > 4096);
    cluster.qemu_io(B, "read -P 7 0 1").succeeds();
    relay.let_go();
    nbd.reply(0).unwrap().unwrap();
    cluster.qemu_io(B, "read -P 8 4k 4k").succeeds();
}

#[test]
fn a_node_keeps_its_session_while_nobody_has_the_store_and_says_what_it_waits_for() {
    let mut cluster = Cluster::with_store(2 * STRIPE);
    let metrics = cluster.address(21);
    cluster.start_node(B, None, LONG_LEASE, "");
    cluster.start_node(
        A,
        Some(B),
        short_lease(),
        &format!("{KEEPS_WRITES} --metrics-listen {metrics}"),
    );
    cluster.await_backups(&[Some(B), None]);
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    assert_eq!(get(&metrics, "/readyz").0, 200);

    cluster.store.take().unwrap().end_with(Signal::KILL);
    let mut nbd = Nbd::connect(cluster.address(A)).unwrap();
    nbd.send(READ, STRIPE as u64, 1, &[]).unwrap();
    cluster.await_log(A, "has waited long for the store");
    assert_eq!(get(&metrics, "/readyz"), (503, "the store is away\n".into()));
    assert_eq!(get(&metrics, "/healthz").0, 200);
    let page = get(&metrics, "/metrics").1;
    for line in ["heirlock_node_backup 2\n", "heirlock_node_written_bytes_total 1\n"] {
        assert!(page.contains(line), "{line} is not in {page}");
    }
    assert!(!page.contains("heirlock_node_longest_wait_seconds{for=\"store\"} 0\n"), "{page}");
    assert_passes_promtool(&page);
    assert!(!cluster.node(A).read_stderr().contains("giving up"));

    cluster.start_store();
    assert_eq!(nbd.reply(1).unwrap(), Ok(vec![0]));
}

fn assert_passes_promtool(page: &str) {
    let mut check = Process::spawn(&mut command("promtool", "check metrics"));
    check.write(page);
    assert_eq!(check.finish().succeeds().stderr, "");
}

#[test]
fn a_lock_server_whose_tokens_are_below_the_fences_is_refused_at_the_start() {
    // Tokens start from the clock.
    let earlier = Server::start("");
    let mut cluster = Cluster::with_store(STRIPE);
    cluster.start_node(A, None, LONG_LEASE, "");
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    cluster.node(A).end_with(Signal::TERM).succeeds();

    let node =
        format!("cache-node --node 1 --nbd-listen 127.0.0.1:0 --store {}", cluster.address(0));
    earlier.run(&node).fails(1, "use the volume's own lock server");
    earlier.await_status(json!({"sessions": 0, "marks": 0}));
}

#[test]
fn on_a_full_disk_reads_go_on_and_writes_wait_for_room() {
    let mut cluster = Cluster::bare(0);
    let (disk, metrics) = (cluster.directory.path().to_owned(), cluster.address(21));
    let words = format!(
        "store --listen {} --size 1GiB --metrics-listen {metrics} --file volume",
        cluster.address(0)
    );
    let script = r#"mount -t tmpfs -o size=1m disk "$0"; cd "$0"; head -c 512k /dev/zero >filler; exec "$@""#;
    let wrapper =
        ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, disk.to_str().unwrap()];
    let mut store = Process::spawn(&mut under(&wrapper, &heirlock(&words)));
    store.listening_on();
    cluster.start_node(A, None, LONG_LEASE, "");

    let mut writer = Nbd::connect(cluster.address(A)).unwrap();
    writer.send(WRITE, 0, 8 * STRIPE, &[7; 8 * STRIPE]).unwrap();
    cluster.await_log(A, "No space left on device");
    let read = Nbd::connect(cluster.address(A)).unwrap().read(512 << 20, 2).unwrap();
    assert_eq!(read, Ok(vec![0; 2]));
    assert_eq!(get(&metrics, "/readyz").0, 503);
    assert_passes_promtool(&get(&metrics, "/metrics").1);

    std::fs::remove_file(format!("/proc/{}/cwd/filler", store.id())).unwrap();
    writer.reply(0).unwrap().unwrap();
    cluster.qemu_io(A, "read -P 7 0 512k").succeeds();
    assert_eq!(get(&metrics, "/readyz").0, 200);
}

#[test]
fn an_idle_connection_to_the_store_is_never_idle_to_a_firewall() {
    let mut cluster = Cluster::with_store(STRIPE);
    let relay = behind_a_relay(&mut cluster, None, LONG_LEASE);
    cluster.qemu_io(A, "write -P 7 0 1").succeeds();
    relay.drop_idle_connections(heirlock_harness::scaled(Duration::from_secs(5)));
    let (_, calls) = relay.counts();
    wait_until("pings", || relay.counts().1 > calls + 6);
    cluster.qemu_io(A, "read -P 0 4k 4k").succeeds();
    assert_eq!(relay.counts().0, 1);
}
