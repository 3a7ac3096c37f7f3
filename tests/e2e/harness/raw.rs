//! A TCP connection that sends whatever a test gives it.

use std::io::{Read, Write};
use std::net::TcpStream;

use heirlock::internals::wire::{
    Fault, Frame, Hello, Message, Rejection, Role, Route, ShardReply, ShardRequest, Welcome,
    split_frame,
};
use heirlock::{Backup, Token};

use super::Server;
use super::environment::{LONG_LEASE, patience};

pub struct Raw {
    pub stream: TcpStream,
    input: Vec<u8>,
}

impl Raw {
    pub fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.listeners.tcp).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        Self { stream, input: Vec::new() }
    }

    /// A new session's connections to control and to shard 0.
    pub fn join(server: &Server) -> [Self; 2] {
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

    pub fn send(&mut self, bytes: &[u8]) -> &mut Self {
        self.stream.write_all(bytes).unwrap();
        self
    }

    #[track_caller]
    pub fn next_frame(&mut self) -> (&Frame, &[u8]) {
        self.input.clear();
        while split_frame(&mut &self.input[..]).is_none() {
            let mut byte = [0];
            self.stream.read_exact(&mut byte).unwrap();
            self.input.extend(byte);
        }
        split_frame(&mut &self.input[..]).unwrap()
    }

    #[track_caller]
    pub fn receive<T: for<'a> Message<'a>>(&mut self) -> T {
        let (frame, body) = self.next_frame();
        T::decode(frame, body).unwrap_or_else(|_| panic!("an unexpected {:?}", frame.opcode()))
    }

    #[track_caller]
    pub fn expect_fault(&mut self, fault: Fault) -> &mut Self {
        assert_eq!(self.receive::<Rejection>().fault, fault);
        self
    }

    #[track_caller]
    pub fn expect_end(&mut self) {
        match self.stream.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}

pub fn encode<'a>(message: impl Message<'a>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}
