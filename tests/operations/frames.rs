//! A bad frame costs its sender an error or the connection, and nobody else anything.

use std::net::Shutdown;

use heirlock::internals::wire::{Ask, Fault, Frame, Hello, Role, Route, ShardReply, ShardRequest};
use heirlock::{LockId, Mode};
use heirlock_harness::{Raw, Server};
use serde_json::json;

use crate::raw_session::{Receive, encode, join};

/// Where a header has the length of its body.
const BODY_LENGTH: std::ops::Range<usize> = 4..6;

fn lock_on(shard: usize) -> LockId {
    (0..).map(LockId::new).find(|lock| lock.shard(2) == shard).unwrap()
}

fn acquire_on(shard: usize) -> Vec<u8> {
    encode(ShardRequest::Acquire(lock_on(shard), Ask::new(Mode::Exclusive)))
}

/// Runs `offence` while a bystander holds a lock on each shard, and checks that it still does.
fn beside_a_bystander(offence: impl Fn(&Server)) {
    for io in ["uring", "epoll"] {
        let server = Server::start(&format!("--io {io}"));
        let mut bystander = server.shell("");
        let locks = [0, 1].map(|shard| lock_on(shard).to_string());
        let grants = locks.each_ref().map(|lock| bystander.acquire(lock, "ex"));
        offence(&server);
        for (lock, grant) in locks.iter().zip(grants) {
            let untouched = json!([{"holders": [{"token": grant["token"]}], "waiters": []}]);
            server.await_rows(&format!("locks {lock}"), untouched);
            bystander.release(lock);
        }
        server.shell("").acquire("fresh", "ex");
    }
}

#[test]
fn another_protocol_is_turned_away() {
    beside_a_bystander(|server| {
        let mut raw = Raw::connect(server);
        raw.send(b"GET / HTTP/1.1\r\n\r\n").expect_fault(Fault::NotHeirlock).expect_end();
    });
}

#[test]
fn a_short_frame_is_never_acted_on() {
    beside_a_bystander(|server| {
        let hello = encode(Hello::new(Route::Control, Role::Operator));
        let mut stranger = Raw::connect(server);
        stranger.send(&hello[..hello.len() - 1]);
        let [_control, mut shard] = join(server);
        shard.send(&acquire_on(0)[..Frame::BYTES - 1]);
        server.shell("").acquire("meanwhile", "ex");
        for raw in [&mut stranger, &mut shard] {
            raw.stream.shutdown(Shutdown::Write).unwrap();
            raw.expect_end();
        }
    });
}

#[test]
fn an_oversized_frame_ends_the_connection() {
    beside_a_bystander(|server| {
        let mut hello = encode(Hello::new(Route::Control, Role::Operator));
        let mut request = acquire_on(0);
        hello[BODY_LENGTH].fill(0xff);
        request[BODY_LENGTH].fill(0xff);
        Raw::connect(server).send(&hello).expect_fault(Fault::Oversized).expect_end();
        for mut raw in join(server) {
            raw.send(&request).expect_fault(Fault::Oversized).expect_end();
        }
    });
}

#[test]
fn an_unknown_opcode_gets_an_error_and_the_connection_goes_on() {
    beside_a_bystander(|server| {
        let mut unknown = [0; Frame::BYTES];
        unknown[0] = 0xee;
        let [mut control, mut shard] = join(server);
        control.send(&unknown).expect_fault(Fault::UnknownOpcode);
        control.send(&acquire_on(0)).expect_fault(Fault::UnknownOpcode);
        shard.send(&unknown).expect_fault(Fault::UnknownOpcode);
        let pong: ShardReply = shard.send(&encode(ShardRequest::Ping)).receive();
        assert_eq!(pong, ShardReply::Pong);
    });
}

#[test]
fn a_misrouted_or_malformed_request_ends_the_connection() {
    beside_a_bystander(|server| {
        let mut bad_mode = acquire_on(0);
        bad_mode[1] = Mode::ALL.len() as u8;
        for (frame, fault) in [(acquire_on(1), Fault::Misrouted), (bad_mode, Fault::Malformed)] {
            let [_control, mut shard] = join(server);
            shard.send(&frame).expect_fault(fault).expect_end();
        }
    });
}
