//! A bad frame costs its sender an error or the connection, and nobody else anything.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use heirlock::internals::wire::{
    Ask, Fault, Frame, Hello, Message, Rejection, Role, Route, ShardReply, ShardRequest, Welcome,
    split_frame,
};
use heirlock::{Backup, LockId, Mode, Token};
use serde_json::json;

use crate::harness::Server;
use crate::harness::environment::{LONG_LEASE, patience};

/// Where a header has the length of its body.
const BODY_LENGTH: std::ops::Range<usize> = 4..6;

struct Raw {
    stream: TcpStream,
    input: Vec<u8>,
}

impl Raw {
    fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.listeners.tcp).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        Self { stream, input: Vec::new() }
    }

    /// A new session's connections to control and to shard 0.
    fn join(server: &Server) -> [Self; 2] {
        let (backup, lease) = (Backup::WriteThrough, LONG_LEASE);
        let key = fastrand::u64(..);
        let role = Role::Join { node: 0, key, backup, lease, recall_timeout: None };
        let mut control = Self::connect(server);
        control.send(&encode(Hello { route: Route::Control, role }));
        let Welcome { session, node, cluster, epoch, .. } = control.receive();

        let role = Role::Attach { session, node, key, cluster, epoch, seen: Token::new(0) };
        let mut shard = Self::connect(server);
        shard.send(&encode(Hello { route: Route::Shard(0), role })).receive::<Welcome>();
        let ready: ShardReply = shard.send(&encode(ShardRequest::Restated)).receive();
        assert_eq!(ready, ShardReply::Ready);
        [control, shard]
    }

    fn send(&mut self, bytes: &[u8]) -> &mut Self {
        self.stream.write_all(bytes).unwrap();
        self
    }

    #[track_caller]
    fn receive<T: for<'a> Message<'a>>(&mut self) -> T {
        self.input.clear();
        while split_frame(&mut &self.input[..]).is_none() {
            let mut byte = [0];
            self.stream.read_exact(&mut byte).unwrap();
            self.input.extend(byte);
        }
        let (frame, body) = split_frame(&mut &self.input[..]).unwrap();
        T::decode(frame, body).unwrap_or_else(|_| panic!("an unexpected {:?}", frame.opcode()))
    }

    #[track_caller]
    fn expect_fault(&mut self, fault: Fault) -> &mut Self {
        assert_eq!(self.receive::<Rejection>().fault, fault);
        self
    }

    #[track_caller]
    fn expect_end(&mut self) {
        match self.stream.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}

fn encode<'a>(message: impl Message<'a>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}

fn lock_on(shard: usize) -> LockId {
    (0..).map(LockId::new).find(|lock| lock.shard(2) == shard).unwrap()
}

fn acquire_on(shard: usize) -> Vec<u8> {
    encode(ShardRequest::Acquire(lock_on(shard), Ask::new(Mode::Exclusive)))
}

/// Runs `offence` while a bystander holds a lock on each shard, and checks that it still does.
fn beside_a_bystander(offence: impl FnOnce(&Server)) {
    let server = Server::start("");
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
        let hello = encode(Hello { route: Route::Control, role: Role::Operator });
        let mut stranger = Raw::connect(server);
        stranger.send(&hello[..hello.len() - 1]);
        let [_control, mut shard] = Raw::join(server);
        shard.send(&acquire_on(0)[..Frame::BYTES - 1]);
        server.shell("").acquire("meanwhile", "ex");
        for raw in [&mut stranger, &mut shard] {
            raw.stream.shutdown(Shutdown::Write).unwrap();
        }
        shard.expect_end();
    });
}

#[test]
fn an_oversized_frame_ends_the_connection() {
    beside_a_bystander(|server| {
        let mut hello = encode(Hello { route: Route::Control, role: Role::Operator });
        let mut request = acquire_on(0);
        hello[BODY_LENGTH].fill(0xff);
        request[BODY_LENGTH].fill(0xff);
        Raw::connect(server).send(&hello).expect_fault(Fault::Oversized).expect_end();
        for mut raw in Raw::join(server) {
            raw.send(&request).expect_fault(Fault::Oversized).expect_end();
        }
    });
}

#[test]
fn an_unknown_opcode_gets_an_error_and_the_connection_goes_on() {
    beside_a_bystander(|server| {
        let mut unknown = [0; Frame::BYTES];
        unknown[0] = 0xee;
        let [mut control, mut shard] = Raw::join(server);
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
            let [_control, mut shard] = Raw::join(server);
            shard.send(&frame).expect_fault(fault).expect_end();
        }
    });
}
