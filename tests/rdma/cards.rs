//! What cards do and soft-RoCE does not, by forcing it; and devices that go and come back.

use heirlock_harness::{Binary, Listeners, Process, Server, command, eventually, get, wait_until};
use serde_json::json;

use crate::rig;

fn with_variable(assignment: &str) -> Binary {
    Binary::built().under(&format!("env {assignment}"))
}

/// Bursts from more clients than one pool of such a device takes. Returns the server's log.
fn works_with(limits: &str) -> String {
    let binary = with_variable(&format!("HEIRLOCK_RDMA_LIMITS={limits}"));
    let server = Server::start_with(&binary, Listeners::fresh(), "--shards 1 --log-level debug");
    let (before, queue_pairs) =
        (rig::receiver_not_ready(), || rig::resources(server.process.id()).0[0][0]["qp"].clone());
    let idle = queue_pairs();
    // Twice, so that buffers which the first connections had kept would be missed.
    for _ in 0..2 {
        let report = server
            .rows("bench --connections 5 --depth 1024 --keys 20000 --duration 300ms --lease 60s");
        assert!(report[0]["errors"] == 0 && report[0]["pairs"].as_u64() > Some(0), "{report}");
        wait_until("the queue pairs to go", || queue_pairs() == idle);
    }
    assert_eq!(rig::receiver_not_ready(), before);
    let log = server.process.read_stderr();
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    log
}

#[test]
fn a_device_with_no_shared_receive_queue_and_a_small_inline_size() {
    let log = works_with("shared=0,inline=101");
    assert!(
        log.contains("shared=false") && !log.contains("shared=true") && log.contains("inline=96"),
        "{log}"
    );
}

#[test]
fn one_with_shallow_queues_and_nothing_inline_gets_more_pools() {
    let log = works_with("shared=0,inline=0,depth=4,completions=24");
    assert!(log.matches("opened a pool").count() >= 6 && log.contains("inline=0"), "{log}");
}

#[test]
fn a_shallow_shared_queue_gets_its_buffers_back_after_the_last_receive() {
    let log = works_with("shared=12,no-last-wqe");
    assert!(log.matches("shared=true").count() >= 6, "{log}");
    assert!(log.matches("has had its last receive").count() >= 20, "{log}");
}

#[test]
fn a_server_soon_sends_a_lost_packet_again_in_the_class_that_its_client_has_chosen() {
    let mut server = rig::server("--shards 1 --log-level debug");
    server.client = with_variable("HEIRLOCK_RDMA_TOS=104");
    server.shell("").acquire("disk", "ex");
    server.process.await_log("ack_timeout: 14, traffic_class: 104", 2);
    server.client = with_variable("HEIRLOCK_RDMA_TOS=af31");
    server.run("shell").fails(2, "HEIRLOCK_RDMA_TOS");
}

fn run(line: &str) {
    let (program, words) = line.split_once(' ').unwrap();
    Process::run(&mut command(program, words)).succeeds();
}

fn plug(link: &str, address: &str) {
    run(&format!("ip address add {address}/24 dev {link}"));
    run(&format!("ip link set {link} up"));
    run(&format!("rdma link add rxe_{link} type rxe netdev {link}"));
}

fn serve_on(address: &str) -> (Server, String) {
    let listeners =
        Listeners { rdma: Some(format!("{address}:0").parse().unwrap()), ..Listeners::fresh() };
    let mut server =
        Server::start_with(&Binary::built(), listeners, "--metrics-listen 127.0.0.1:0");
    let probes = server.process.listening_on();
    (server, probes)
}

#[test]
fn a_device_that_goes_is_missed_and_its_successor_is_listened_on() {
    const ADDRESS: &str = "10.77.2.1";
    run("ip link add old type dummy");
    plug("old", ADDRESS);
    let (server, probes) = serve_on(ADDRESS);
    let mut holder = server.shell("");
    let grant = holder.acquire("disk", "ex");
    run("ip link set old down");
    server.process.await_log("an RDMA port is down", 1);

    run("ip link delete old");
    eventually(|| match get(&probes, "/readyz") {
        (503, reason) if reason.contains("RDMA") => Ok(()),
        other => Err(format!("{other:?}")),
    });
    run("ip link add new type dummy");
    plug("new", ADDRESS);
    wait_until("readiness", || get(&probes, "/readyz").0 == 200);
    holder.send("acquire disk ex");
    assert_eq!(holder.skip_to(json!({"event": "granted"})), grant);
    server.shell("").acquire("other", "ex");
    drop((server, holder));
    run("ip link delete new");
}

#[test]
fn a_bonds_failover_is_followed() {
    const ADDRESS: &str = "10.77.3.1";
    // The kernel tells of a failover only if it changes the bond's hardware address.
    run("ip link add bond7 type bond mode active-backup fail_over_mac active");
    for port in ["port1", "port2"] {
        run(&format!("ip link add {port} type dummy"));
        run(&format!("ip link set {port} master bond7"));
    }
    plug("bond7", ADDRESS);
    let (server, _) = serve_on(ADDRESS);
    let mut holder = server.shell("");
    let grant = holder.acquire("disk", "ex");
    run("ip link set bond7 type bond active_slave port2");
    server.process.await_log("listening for RDMA again", 1);
    holder.send("acquire disk ex");
    assert_eq!(holder.skip_to(json!({"event": "granted"})), grant);
    drop((server, holder));
    run("ip link delete bond7");
}
