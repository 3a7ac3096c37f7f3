//! Where RDMA cannot be had, TCP still works and the error names the remedy.

use std::process::Command;

use heirlock_harness::{Process, heirlock, under};
use tempfile::TempDir;

use crate::rig;

/// Runs the command in a mount namespace of its own, after `preparation`.
fn deprived(preparation: &str, words: &str) -> Command {
    let script = format!("{preparation} \"$@\"");
    under(&["unshare", "--mount", "sh", "-ec", &script, "sh"], &heirlock(words))
}

fn serves_tcp_but_names_the_remedy(preparation: &str, remedy: &str) {
    let (state, address) = (TempDir::new().unwrap(), rig::variable("SOFT_ROCE_ADDRESS"));
    let serve =
        format!("serve --listen 127.0.0.1:0 --io epoll --state-dir {}", state.path().display());
    let run = |words: &str| Process::run(&mut deprived(preparation, words));
    run(&format!("{serve} --rdma-listen {address}:0 --insecure")).fails(1, remedy);
    let rdma = rig::server("");
    for command in ["status", "shell"] {
        run(&format!("{command} --server {}", rdma.url)).fails(1, remedy);
    }

    let mut tcp = Process::spawn(&mut deprived(preparation, &serve));
    let url = tcp.listening_on();
    run(&format!("shell --server {},{url}", rdma.url)).succeeds();
}

#[test]
fn without_the_library() {
    let hide = "for file in /usr/lib/*/librdmacm.so.1; do mount --bind /dev/null $file; done; exec";
    serves_tcp_but_names_the_remedy(hide, "install rdma-core");
}

#[test]
fn without_a_device() {
    serves_tcp_but_names_the_remedy(
        "mount -t tmpfs none /dev/infiniband; exec",
        "check `rdma link`",
    );
}

#[test]
fn with_too_little_locked_memory() {
    let limit = "ulimit -l 16; exec setpriv --bounding-set -ipc_lock";
    serves_tcp_but_names_the_remedy(limit, "ulimit -l");
}

#[test]
fn on_an_address_that_no_device_has() {
    let state = TempDir::new().unwrap();
    let mut serve = heirlock("serve --listen 127.0.0.1:0 --rdma-listen 10.77.9.9:0 --insecure");
    Process::run(serve.arg("--state-dir").arg(state.path())).fails(1, "`rdma link`");
}
