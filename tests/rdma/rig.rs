//! What the rig provides, and what the kernel says of it.

use std::fs;
use std::process::Command;

use heirlock_harness::{Process, Server, Shell};
use serde_json::Value;

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; use scripts/test-rdma"))
}

/// A server whose URL is an `rdma://` one.
pub fn server(flags: &str) -> Server {
    variable("SOFT_ROCE_ADDRESS");
    Server::start(flags)
}

pub fn tcp_shell(server: &mut Server, flags: &str) -> Shell {
    let rdma = std::mem::replace(&mut server.url, format!("tcp://{}", server.listeners.tcp));
    let shell = server.shell(flags);
    server.url = rdma;
    shell
}

/// How often the device has found a receiver not ready, at either end.
pub fn receiver_not_ready() -> [u64; 2] {
    let counters =
        format!("/sys/class/infiniband/{}/ports/1/hw_counters", variable("SOFT_ROCE_DEVICE"));
    let read =
        |name| fs::read_to_string(format!("{counters}/{name}")).unwrap().trim().parse().unwrap();
    ["rcvd_rnr_err", "send_rnr_err"].map(read)
}

/// Each device's queue pairs, regions, ids and so on, and a process's open descriptors.
pub fn resources(process: u32) -> (Value, usize) {
    let devices = Process::run(Command::new("rdma").args(["--json", "resource"])).succeeds().rows();
    assert!(devices[0][0]["qp"].is_u64(), "{devices}");
    (devices, fs::read_dir(format!("/proc/{process}/fd")).unwrap().count())
}

pub fn cable(action: &str) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/rig/cable");
    Process::run(Command::new(script).arg(action)).succeeds();
}
