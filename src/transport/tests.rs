//! Both event loops, held to the same behaviour with an endpoint that echoes.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use super::*;
use crate::doorbell::Doorbell;
use crate::model::limits::OUTPUT_BYTES_PAUSE;

#[derive(Default)]
struct Echo {
    received: usize,
    closed: Vec<PeerId>,
}

impl Endpoint for Echo {
    fn handle_bytes(&mut self, peer: PeerId, bytes: &[u8], out: &mut Outbox) {
        self.received += bytes.len();
        out.to(peer).extend_from_slice(bytes);
        if bytes == b"bye" {
            out.close(peer);
        }
    }

    fn handle_closed(&mut self, peer: PeerId) {
        self.closed.push(peer);
    }
}

/// The client's end, and the server's.
type Pair = fn() -> (OwnedFd, OwnedFd);

fn tcp() -> (OwnedFd, OwnedFd) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (client.into(), listener.accept().unwrap().0.into())
}

fn unix() -> (OwnedFd, OwnedFd) {
    UnixStream::pair().map(|(client, server)| (client.into(), server.into())).unwrap()
}

struct Rig<T> {
    pair: Pair,
    transport: T,
    doorbell: Doorbell,
    echo: Echo,
    out: Outbox,
}

impl<T: Transport> Rig<T> {
    fn new(make: fn(&Doorbell) -> io::Result<T>, pair: Pair) -> Self {
        let doorbell = Doorbell::new().unwrap();
        Self {
            pair,
            transport: make(&doorbell).unwrap(),
            doorbell,
            echo: Echo::default(),
            out: Outbox::default(),
        }
    }

    fn connect(&mut self) -> (File, PeerId) {
        let (client, server) = (self.pair)();
        let peer = self.transport.adopt(server, &mut self.out).unwrap();
        self.transport.send(&mut self.echo, &mut self.out).unwrap();
        (client.into(), peer)
    }

    fn turn(&mut self, timeout: Option<Duration>) -> bool {
        self.transport.wait(timeout).unwrap();
        let rung = self.transport.receive(&mut self.echo, &mut self.out);
        self.transport.send(&mut self.echo, &mut self.out).unwrap();
        rung
    }

    fn turn_until(&mut self, done: impl Fn(&Echo) -> bool) {
        while !done(&self.echo) {
            self.turn(None);
        }
    }
}

fn each_ring_of_the_doorbell_wakes_it(mut rig: Rig<impl Transport>) {
    for _ in 0..3 {
        rig.doorbell.ring();
        while !rig.turn(None) {}
        assert!(!rig.turn(Some(Duration::ZERO)));
    }
}

fn only_the_peers_close_is_reported_and_last_words_arrive(mut rig: Rig<impl Transport>) {
    let ((mut dismissed, _), (leaving, leaver)) = (rig.connect(), rig.connect());
    dismissed.write_all(b"bye").unwrap();
    drop(leaving);
    rig.turn_until(|echo| echo.received == 3 && !echo.closed.is_empty());
    assert_eq!(io::read_to_string(dismissed).unwrap(), "bye");
    assert_eq!(rig.echo.closed, [leaver]);
}

fn an_end_that_comes_with_the_last_bytes_is_seen(mut rig: Rig<impl Transport>) {
    let (mut client, peer) = rig.connect();
    client.write_all(b"x").unwrap();
    // Not a close, which the echo's failure would reveal.
    rustix::net::shutdown(&client, rustix::net::Shutdown::Write).unwrap();
    rig.turn_until(|echo| !echo.closed.is_empty());
    assert_eq!((rig.echo.received, &rig.echo.closed[..]), (1, &[peer][..]));
}

fn it_stops_with_input_unread(mut rig: Rig<impl Transport>) {
    let (mut client, _) = rig.connect();
    client.write_all(b"x").unwrap();
    drop(rig);
    assert_eq!(client.read(&mut [0]).unwrap_or(0), 0);
}

fn a_peer_that_does_not_read_is_paused_and_loses_nothing(mut rig: Rig<impl Transport>) {
    let (mut client, peer) = rig.connect();
    rustix::io::ioctl_fionbio(&client, true).unwrap();
    let byte_at = |offset: usize| (offset % 251) as u8;
    let pattern: Vec<_> = (0..251 * 256).map(byte_at).collect();
    let (mut sent, mut refusals) = (0, 0);
    while refusals < 100 {
        match client.write(&pattern[sent % 251..]) {
            Ok(count) => (sent, refusals) = (sent + count, 0),
            Err(error) if error.kind() == ErrorKind::WouldBlock => refusals += 1,
            Err(error) => panic!("{error}"),
        }
        rig.turn(Some(Duration::ZERO));
        assert!(rig.out.unsent(peer).len() < 32 * OUTPUT_BYTES_PAUSE);
    }
    let (mut buffer, mut read) = (vec![0; 1 << 16], 0);
    while read < sent {
        let count = client.read(&mut buffer).unwrap_or(0);
        assert!(buffer[..count].iter().zip(read..).all(|(&byte, offset)| byte == byte_at(offset)));
        read += count;
        rig.turn(Some(Duration::ZERO));
    }
    assert_eq!(rig.echo.closed, []);
}

fn more_senders_than_buffers_are_all_heard(mut rig: Rig<impl Transport>) {
    let mut clients: Vec<_> = (0..400).map(|_| rig.connect().0).collect();
    clients.iter_mut().for_each(|client| client.write_all(b"x").unwrap());
    rig.turn_until(|echo| echo.received == 400);
    for mut client in clients {
        let mut byte = [0];
        client.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"x");
    }
}

fn at_the_doorbell_each_sender_has_been_heard_or_is_known_to_be_behind(
    mut rig: Rig<impl Transport>,
) {
    let mut clients: Vec<_> = (0..400).map(|_| rig.connect()).collect();
    clients.iter_mut().for_each(|(client, _)| client.write_all(b"x").unwrap());
    let behind = |rig: &Rig<_>| clients.iter().filter(|it| rig.out.is_behind(it.1)).count();
    rig.doorbell.ring();
    while !rig.turn(None) {}
    assert!(rig.echo.received + behind(&rig) >= 400);
    rig.turn_until(|echo| echo.received == 400);
    assert_eq!(behind(&rig), 0);
}

fn a_peer_that_falls_silent_after_a_full_read_is_not_behind(mut rig: Rig<impl Transport>) {
    let (mut client, peer) = rig.connect();
    client.write_all(&[0; READ_BYTES]).unwrap();
    rig.turn_until(|echo| echo.received == READ_BYTES);
    rig.turn(Some(Duration::ZERO));
    rig.doorbell.ring();
    while !rig.turn(None) {}
    assert!(!rig.out.is_behind(peer));
}

macro_rules! on_each {
    ($($test:ident),*) => {
        on_each!(tcp_on_uring, tcp, Uring: $($test),*);
        on_each!(tcp_on_epoll, tcp, Epoll: $($test),*);
        on_each!(unix_on_uring, unix, Uring: $($test),*);
        on_each!(unix_on_epoll, unix, Epoll: $($test),*);
    };
    ($name:ident, $pair:ident, $loop:ident: $($test:ident),*) => {
        mod $name {
            $(#[test] fn $test() { super::$test(super::Rig::new(super::$loop::new, super::$pair)) })*
        }
    };
}

on_each!(
    each_ring_of_the_doorbell_wakes_it,
    only_the_peers_close_is_reported_and_last_words_arrive,
    an_end_that_comes_with_the_last_bytes_is_seen,
    it_stops_with_input_unread,
    a_peer_that_does_not_read_is_paused_and_loses_nothing,
    more_senders_than_buffers_are_all_heard,
    at_the_doorbell_each_sender_has_been_heard_or_is_known_to_be_behind,
    a_peer_that_falls_silent_after_a_full_read_is_not_behind
);
