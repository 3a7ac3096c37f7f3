//! The machine's connections as non-blocking TCP sockets. It uses epoll, because a client must
//! work where io_uring is forbidden.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use super::machine::{Action, Machine};
use crate::model::Time;
use crate::wire::Route;

const READ_BYTES: usize = 64 << 10;

struct Socket {
    stream: TcpStream,
    server: SocketAddr,
    // Readiness is edge-triggered, so it is remembered until a call comes up short.
    readable: bool,
    writable: bool,
    /// The peer has hung up, so a short read does not mean that all was read.
    ending: bool,
}

pub struct Sockets {
    servers: Vec<SocketAddr>,
    poll: Poll,
    events: Events,
    /// By route number.
    open: Vec<Option<Socket>>,
    scratch: Box<[u8]>,
}

impl Sockets {
    pub fn new(servers: Vec<SocketAddr>) -> io::Result<Self> {
        let scratch = vec![0; READ_BYTES].into();
        let events = Events::with_capacity(64);
        Ok(Self { servers, poll: Poll::new()?, events, open: Vec::new(), scratch })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }

    /// Whether a read is due that no readiness event will announce.
    pub fn has_unread(&self, machine: &Machine) -> bool {
        machine.routes().any(|route| {
            let socket = self.open.get(route.number()).and_then(Option::as_ref);
            socket.is_some_and(|socket| socket.readable) && machine.wants_input(route)
        })
    }

    pub fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            if let Some(socket) = &mut self.open[event.token().0] {
                socket.ending |= event.is_read_closed() || event.is_error();
                socket.readable |= event.is_readable() || socket.ending;
                socket.writable |= event.is_writable();
            }
        }
        Ok(())
    }

    pub fn read(&mut self, machine: &mut Machine, now: Time) {
        self.act(machine);
        for number in 0..self.open.len() {
            let route = Route::numbered(number);
            while let Some(socket) = &mut self.open[number]
                && socket.readable
                && machine.wants_input(route)
            {
                match socket.stream.read(&mut self.scratch) {
                    Ok(0) => close(machine, route, socket.server, &"connection closed"),
                    Ok(count) => {
                        socket.readable = count == READ_BYTES || socket.ending;
                        machine.handle_bytes(route, &self.scratch[..count], now);
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => socket.readable = false,
                    Err(error) => close(machine, route, socket.server, &error),
                }
                self.act(machine);
            }
        }
    }

    pub fn write(&mut self, machine: &mut Machine) {
        self.act(machine);
        for number in 0..self.open.len() {
            let route = Route::numbered(number);
            while let Some(socket) = &mut self.open[number]
                && socket.writable
                && !machine.output(route).is_empty()
            {
                match socket.stream.write(machine.output(route)) {
                    Ok(count) => machine.handle_written(route, count),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => socket.writable = false,
                    Err(error) => {
                        close(machine, route, socket.server, &error);
                        self.act(machine);
                    }
                }
            }
        }
    }

    #[inline]
    fn act(&mut self, machine: &mut Machine) {
        while let Some(action) = machine.poll_action() {
            match action {
                Action::Disconnect(route) => self.open[route.number()] = None,
                Action::Connect(route, server) => {
                    let server = self.servers[server];
                    if let Err(error) = self.connect(route.number(), server) {
                        close(machine, route, server, &error);
                    }
                }
            }
        }
    }

    fn connect(&mut self, number: usize, server: SocketAddr) -> io::Result<()> {
        if self.open.len() <= number {
            self.open.resize_with(number + 1, || None);
        }
        let mut stream = TcpStream::connect(server)?;
        stream.set_nodelay(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut stream, Token(number), interest)?;
        self.open[number] =
            Some(Socket { stream, server, readable: false, writable: false, ending: false });
        Ok(())
    }
}

#[cold]
fn close(machine: &mut Machine, route: Route, server: SocketAddr, cause: &dyn std::fmt::Display) {
    machine.handle_closed(route, &format!("{server}: {cause}"), Time::now());
}
