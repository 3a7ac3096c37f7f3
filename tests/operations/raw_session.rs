//! The product's messages on a raw connection.

use heirlock::internals::wire::{
    Fault, Hello, Message, Rejection, Role, Route, ShardReply, ShardRequest, Welcome, split_frame,
};
use heirlock::{Backup, Token};
use heirlock_harness::{LONG_LEASE, Raw, Server};

pub trait Receive {
    fn receive<T: for<'a> Message<'a>>(&mut self) -> T;

    #[track_caller]
    fn expect_fault(&mut self, fault: Fault) -> &mut Self {
        assert_eq!(self.receive::<Rejection>().fault, fault);
        self
    }
}

impl Receive for Raw {
    #[track_caller]
    fn receive<T: for<'a> Message<'a>>(&mut self) -> T {
        let bytes = self.next_frame();
        let (frame, body) = split_frame(&mut &bytes[..]).unwrap();
        T::decode(frame, body).unwrap_or_else(|_| panic!("an unexpected {:?}", frame.opcode()))
    }
}

/// A new session's connections to control and to shard 0.
pub fn join(server: &Server) -> [Raw; 2] {
    let (backup, lease) = (Backup::WriteThrough, LONG_LEASE);
    let key = fastrand::u64(..);
    let role = Role::Join { node: 0, key, backup, lease, recall_timeout: None };
    let mut control = Raw::connect(server);
    control.send(&encode(Hello::new(Route::Control, role)));
    let Welcome { session, node, cluster, epoch, .. } = control.receive();

    let role = Role::Attach { session, node, key, cluster, epoch, seen: Token::new(0) };
    let mut shard = Raw::connect(server);
    shard.send(&encode(Hello::new(Route::Shard(0), role))).receive::<Welcome>();
    let ready: ShardReply = shard.send(&encode(ShardRequest::Restated)).receive();
    assert_eq!(ready, ShardReply::Ready);
    [control, shard]
}

pub fn encode<'a>(message: impl Message<'a>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}
