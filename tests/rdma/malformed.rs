//! Messages that no client of ours would send cost only their sender.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use heirlock::internals::rdma::BlockingStream;
use heirlock::internals::rdma::verbs::{Channel, Event, Id, Limits, QueuePair, Queues};
use heirlock::internals::wire::{
    Fault, Hello, Message, Opcode, Rejection, Role, Route, split_frame,
};
use heirlock_harness::eventually;

use crate::rig;

/// For shard 0, taking messages of 1,024 bytes.
const TERMS: &[u8] = b"HLR1\x01\x00\x00\x04";

/// A queue pair that keeps to no rule.
struct Raw {
    queue_pair: QueuePair,
    queues: Queues,
    channel: Arc<Channel>,
}

fn next_event(channel: &Arc<Channel>) -> Event {
    eventually(|| channel.next_event().ok_or("no event".into())).1
}

impl Raw {
    fn connect(address: SocketAddr, private_data: &[u8]) -> Result<Self, String> {
        let channel = Channel::new().unwrap();
        let id = Id::resolve(&channel, address, None).unwrap();
        assert!(matches!(next_event(&channel), Event::AddressResolved));
        id.resolve_route().unwrap();
        assert!(matches!(next_event(&channel), Event::RouteResolved));
        let (context, port) = id.device().unwrap();
        let mut queues =
            Queues::new(context, Limits::of(context, port).unwrap(), 128, Some(64)).unwrap();
        queues.register(64).unwrap().for_each(|buffer| queues.receive_into(buffer));
        queues.post_receives().unwrap();
        let queue_pair = QueuePair::new(id, &mut queues, 64, 0).unwrap();
        queue_pair.id.connect(private_data).unwrap();
        match next_event(&channel) {
            Event::Ended(cause) => Err(cause),
            _ => Ok(Self { queue_pair, queues, channel }),
        }
    }

    fn send_until_dropped(mut self, messages: &[&[u8]]) {
        for message in messages {
            let fits_inline = message.len() <= self.queue_pair.inline_bytes;
            let buffer = (!fits_inline).then(|| self.queues.register(1).unwrap().next().unwrap());
            self.queue_pair.stage(&mut self.queues, [message, &[]], buffer);
        }
        self.queue_pair.post(&mut self.queues, true).unwrap();
        assert!(matches!(next_event(&self.channel), Event::Ended(_)));
    }
}

#[test]
fn a_malformed_message_costs_only_its_sender() {
    let server = rig::server("--shards 1");
    let address = server.listeners.rdma.unwrap();
    let mut bystander = server.shell("");
    let grant = bystander.acquire("disk", "ex");

    for private_data in [&b""[..], b"nonsense", b"HLR1\x09\x00\x00\x04", b"HLR1\x01\x00\x01\x00"] {
        assert_eq!(Raw::connect(address, private_data).err().unwrap(), "connection refused");
    }
    let mut hello = vec![0, 0];
    Hello::new(Route::Shard(0), Role::Operator).encode(&mut hello);
    // The last one returns no credit, so the server cannot either, and the sender runs out.
    let flood = [&[&hello[..]][..], &[&[0, 0][..]; 60]].concat();
    for messages in [&[&[][..]][..], &[&[0]], &[&[0xff; 1000]], &flood] {
        Raw::connect(address, TERMS).unwrap().send_until_dropped(messages);
    }

    let mut stream = BlockingStream::connect(address, 1).unwrap();
    stream.write_all(&[0; 32]).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap_err();
    let (frame, body) = split_frame(&mut &answer[..]).unwrap();
    assert_eq!(Rejection::decode(frame, body).unwrap().fault, Fault::NotHeirlock);

    assert_eq!(bystander.acquire("disk", "ex"), grant);
    server.shell("").acquire("other", "ex");
}

#[test]
fn a_client_soon_sends_a_lost_packet_again() {
    let server = rig::server("--shards 1");
    let raw = Raw::connect(server.listeners.rdma.unwrap(), TERMS).unwrap();
    assert_eq!(raw.queue_pair.path().unwrap().ack_timeout, 14);
}

#[test]
fn half_a_hello_does_not_keep_a_queue_pair() {
    let server = rig::server("--shards 1");
    let raw = Raw::connect(server.listeners.rdma.unwrap(), TERMS).unwrap();
    raw.send_until_dropped(&[&[0, 0, Opcode::Hello as u8]]);
}

#[test]
fn a_message_longer_than_the_buffers_costs_only_its_sender() {
    let server = rig::server("--shards 1");
    let mut bystander = server.shell("");
    // More than there are buffers, so that losing one each time would show.
    for _ in 0..140 {
        let mut raw = Raw::connect(server.listeners.rdma.unwrap(), TERMS).unwrap();
        raw.queues.limits.message_bytes *= 2;
        let message = vec![0; raw.queues.limits.message_bytes];
        raw.send_until_dropped(&[&message]);
    }
    bystander.acquire("disk", "ex");
}
