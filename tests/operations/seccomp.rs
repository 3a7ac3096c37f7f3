//! Where io_uring is forbidden, as by Docker's default profile.

use heirlock_harness::{Listeners, Server};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::json;
use tempfile::TempDir;

/// Runs `test` on a thread that the kernel refuses io_uring, and so all that it starts.
fn without_io_uring(test: fn()) {
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    let filter = SeccompFilter::new(
        calls.map(|call| (call, Vec::new())).into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    let thread = std::thread::spawn(move || {
        seccompiler::apply_filter(&program).unwrap();
        test();
    });
    thread.join().unwrap();
}

#[test]
fn auto_falls_back_to_epoll_and_says_so_once() {
    without_io_uring(|| {
        let server = Server::start("--shards 3");
        server.shell("").acquire("data", "ex");
        server.await_status(json!({"io": "epoll"}));
        server.process.await_log("joined", 1);
        assert_eq!(server.process.read_stderr().matches("using epoll").count(), 1);
    });
}

#[test]
fn uring_fails_with_the_remedy() {
    without_io_uring(|| {
        let directory = TempDir::new().unwrap();
        Server::attempt(Listeners::fresh(), directory.path(), "--io uring")
            .fails(1, "Or use --io epoll");
    });
}

#[test]
fn doctor_finds_it() {
    without_io_uring(|| {
        let server = Server::start("");
        assert_eq!(crate::doctor::findings(&mut server.command("doctor")), ["io-uring"]);
    });
}
