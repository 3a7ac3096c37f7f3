//! Clients that misuse the server cost it little, and their neighbours nothing.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use heirlock::internals::wire::{Ask, ControlRequest, Hello, Opcode, Role, Route, ShardRequest};
use heirlock::{LockId, Mode};
use heirlock_harness::{Raw, Server, eventually, wait_until};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::json;

use crate::raw_session::{encode, join};

pub fn allow_all_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// Sends without reading until the server has stopped taking it.
fn flood(raw: &mut Raw, mut next_batch: impl FnMut() -> Vec<u8>) {
    raw.stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let mut sent = 0;
    while sent < 256 << 20 {
        let batch = next_batch();
        match raw.stream.write_all(&batch) {
            Ok(()) => sent += batch.len(),
            Err(error) => return assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
    }
    panic!("the server goes on reading from a client that does not");
}

#[test]
fn a_flood_that_never_reads_is_paused_and_grows_nothing() {
    for io in ["uring", "epoll"] {
        let server = Server::start(&format!("--shards 1 --max-locks-per-session 1000 --io {io}"));
        let mut bystander = server.shell("");
        let before = server.process.memory_bytes("VmRSS");
        let ([mut control, mut shard], mut locks) = (join(&server), (1..).map(LockId::new));
        flood(&mut shard, || {
            let requests =
                locks.by_ref().map(|it| ShardRequest::Acquire(it, Ask::new(Mode::Exclusive)));
            requests.take(2048).flat_map(encode).collect()
        });
        let heartbeats = encode(ControlRequest::Heartbeat(0)).repeat(2048);
        flood(&mut control, || heartbeats.clone());

        bystander.acquire("mine", "ex");
        server.await_status(json!({"locks": 1001}));
        let growth = server.process.memory_bytes("VmRSS").saturating_sub(before);
        assert!(growth < 16 << 20, "{io} grew by {growth} bytes");
    }
}

#[test]
fn a_byte_at_a_time_holds_nobody_up_and_does_not_stretch_the_handshake() {
    let server = Server::start("--shards 1");
    let mut bystander = server.shell("");
    let (mut stranger, [_control, mut member]) = (Raw::connect(&server), join(&server));
    member.send(&encode(ShardRequest::Ping)[..5]);
    let hello = encode(Hello::new(Route::Control, Role::Operator));
    stranger.stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    let is_shown_out = hello[..hello.len() - 1].iter().any(|&byte| {
        bystander.acquire("mine", "ex");
        bystander.release("mine");
        let _ = stranger.stream.write(&[byte]);
        !stranger.stream.peek(&mut [0]).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    });
    assert!(is_shown_out);
}

#[test]
fn out_of_descriptors_it_refuses_clearly_and_still_writes_its_record() {
    let server = Server::start("--shards 1");
    let [mut primary, mut backup] = ["--node 1 --backup 2", "--node 2"].map(|it| server.shell(it));
    primary.acquire("data", "ex");
    let few = Rlimit { current: Some(120), maximum: Some(120) };
    prlimit(Pid::from_raw(server.process.id() as i32), Resource::Nofile, few).unwrap();

    // Strangers make way for members.
    let strangers = Vec::from_iter((0..200).map(|_| Raw::connect(&server)));
    server.shell("").acquire("despite", "ex");
    drop(strangers);

    let hello = encode(Hello::new(Route::Control, Role::Operator));
    let mut hogs = Vec::new();
    eventually(|| {
        let mut hog = Raw::connect(&server);
        let _ = hog.stream.write(&hello);
        let mut opcode = [0];
        let _ = hog.stream.peek(&mut opcode);
        hogs.push(hog);
        (opcode == [Opcode::Rejection as u8]).then_some(()).ok_or("there is room".into())
    });
    server.run("status").fails(1, "at one of its limits");
    server.process.await_log("raise `ulimit -n`", 1);
    primary.send("abandon");
    backup.expect_failure_of(&primary);
    backup.claim(&primary, "data");

    drop(hogs);
    wait_until("room", || server.run("status").status.success());
}
