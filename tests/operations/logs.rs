//! What the log says, and that it holds nothing up.

use std::io::Write;
use std::os::fd::AsRawFd;

use heirlock_harness::{Process, Server, assert_fits, heirlock};
use serde_json::{Value, json};
use tempfile::TempDir;

#[test]
fn a_failure_and_its_recovery_take_a_few_lines_of_json() {
    let server = Server::start("--log-format json --recovery-period unlimited");
    let [mut primary, mut backup] = ["--node 1 --backup 2", "--node 2"].map(|it| server.shell(it));
    primary.acquire("data", "ex");
    server.fence(&mut primary);
    backup.expect_failure_of(&primary);
    server.run(&format!("recovery close {}", primary.session)).succeeds();
    server.run("marks clear data").succeeds();
    server.process.await_log("recovery finished", 1);
    server.process.await_log("an operator cleared the marks", 1);

    let log = server.process.read_stderr();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let story = json!([
        {"message": "joined", "backup": 2},
        {"message": "its lease is renewed no more", "cause": "an operator vouched that it is off"},
        {"message": "failed", "node": 1},
        {"message": "recovery opened", "backup": 2},
        {"message": "recovery closed", "reason": "an operator closed it"},
        {"message": "recovery finished; no mark is left"},
    ]);
    assert_fits(&lines.filter(|line| line["session"] == *primary.session).collect(), story);
}

#[test]
fn a_log_that_nobody_reads_blocks_nothing() {
    let (_unread, mut full) = std::io::pipe().unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&full).unwrap();
    full.write_all(&vec![0; capacity]).unwrap();
    let directory = TempDir::new().unwrap();
    let mut command = heirlock("serve --listen 127.0.0.1:0 --log-level debug --state-dir");
    let log = format!("/proc/self/fd/{}", full.as_raw_fd());
    let mut server = Process::spawn_with_log(command.arg(directory.path()), log.as_ref());
    let words =
        format!("bench --duration 100ms --connections 8 --server {}", server.listening_on());
    Process::run(&mut heirlock(&words)).succeeds();
}
