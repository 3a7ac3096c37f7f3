//! The machine's connections, as non-blocking sockets or RDMA streams. It uses epoll, because a
//! client must work where io_uring is forbidden.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::unix::connect_unix;
use crate::auth::Keys;
use crate::client::core::{Action, Line, Machine};
use crate::model::limits::SHARDS_MAX;
use crate::model::{Address, Time};
use crate::rdma::{Fabric, Sizing, StreamEvent, StreamKey};

const READ_BYTES: usize = 64 << 10;
const READ_OR_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);
const FABRIC: Token = Token(usize::MAX);
/// Twice the routes, since a connection may still be ending when the next is made.
const SIZING: Sizing = Sizing { streams_max: 2 * SHARDS_MAX + 8, spare_buffers: 32 };

struct Socket {
    stream: OwnedFd,
    // Readiness is edge-triggered, so it is remembered until a call comes up short.
    readable: bool,
    writable: bool,
    /// The peer has hung up, so a short read does not mean that all was read.
    ending: bool,
}

impl Socket {
    /// Room is watched for only while there is none. A Unix socket announces it each time that the
    /// peer reads, which would wake this end twice for each request.
    fn set_writable(
        &mut self,
        writable: bool,
        number: usize,
        registry: &Registry,
    ) -> io::Result<()> {
        if std::mem::replace(&mut self.writable, writable) == writable {
            return Ok(());
        }
        let interest = if writable { Interest::READABLE } else { READ_OR_WRITE };
        registry.reregister(&mut SourceFd(&self.stream.as_raw_fd()), Token(number), interest)
    }
}

enum Link {
    Socket(Socket),
    /// None once it has ended by itself.
    Rdma(Option<StreamKey>),
}

pub struct Sockets {
    poll: Poll,
    events: Events,
    /// By line number.
    open: Vec<Option<(Address, Link)>>,
    scratch: Box<[u8]>,
    fabric: Option<Fabric>,
    keys: Option<Keys>,
}

impl Sockets {
    /// A host that cannot do RDMA passes over those servers, unless there are no others.
    pub fn new(servers: &mut Vec<Address>, keys: Option<Keys>) -> io::Result<Self> {
        let is_socket = |server: &Address| !matches!(server, Address::Rdma(_));
        let poll = Poll::new()?;
        let fabric = match (!servers.iter().all(is_socket)).then(|| Fabric::new(SIZING)) {
            Some(Ok(fabric)) => {
                let descriptor = fabric.as_fd().as_raw_fd();
                poll.registry().register(&mut SourceFd(&descriptor), FABRIC, Interest::READABLE)?;
                Some(fabric)
            }
            Some(Err(error)) if !servers.iter().any(is_socket) => return Err(error),
            Some(Err(error)) => {
                tracing::warn!(%error, "passing over the RDMA servers");
                servers.retain(is_socket);
                None
            }
            None => None,
        };
        let (events, scratch) = (Events::with_capacity(64), vec![0; READ_BYTES].into());
        Ok(Self { poll, events, open: Vec::new(), scratch, fabric, keys })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }

    /// Says whether the descriptor will announce the next thing to read, so that sleeping is safe.
    pub fn prepare_to_sleep(&mut self, machine: &Machine) -> bool {
        let has_unread = |line: Line| {
            let link = self.open.get(line.number()).and_then(Option::as_ref);
            matches!(link, Some((_, Link::Socket(Socket { readable: true, .. }))))
                && machine.wants_input(line)
        };
        !machine.lines().any(has_unread)
            && self.fabric.as_mut().is_none_or(Fabric::prepare_to_sleep)
    }

    pub fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            if event.token() == FABRIC {
                self.fabric.iter_mut().for_each(Fabric::read_events);
            } else if let Some((_, Link::Socket(socket))) = &mut self.open[event.token().0] {
                socket.ending |= event.is_read_closed() || event.is_error();
                socket.readable |= event.is_readable() || socket.ending;
                if event.is_writable() {
                    socket.set_writable(true, event.token().0, self.poll.registry())?;
                }
            }
        }
        Ok(())
    }

    pub fn read(&mut self, machine: &mut Machine, now: Time) {
        self.act(machine);
        self.read_fabric(machine, now);
        for number in 0..self.open.len() {
            let line = Line::numbered(number);
            while let Some((server, Link::Socket(socket))) = &mut self.open[number]
                && socket.readable
                && machine.wants_input(line)
            {
                match recv(&socket.stream, &mut self.scratch[..], RecvFlags::empty()) {
                    Ok((0, _)) => close(machine, line, *server, &"connection closed"),
                    Ok((count, _)) => {
                        socket.readable = count == READ_BYTES || socket.ending;
                        machine.handle_bytes(line, &self.scratch[..count], now);
                    }
                    Err(Errno::AGAIN) => socket.readable = false,
                    Err(error) => close(machine, line, *server, &error),
                }
                self.act(machine);
            }
        }
    }

    pub fn write(&mut self, machine: &mut Machine) {
        self.act(machine);
        for number in 0..self.open.len() {
            let line = Line::numbered(number);
            if let (Some((_, Link::Rdma(Some(key)))), Some(fabric)) =
                (&self.open[number], &mut self.fabric)
            {
                let count = fabric.write(*key, machine.output(line), !machine.wants_input(line));
                machine.handle_written(line, count);
            }
            while let Some((server, Link::Socket(socket))) = &mut self.open[number]
                && socket.writable
                && !machine.output(line).is_empty()
            {
                let outcome = match send(&socket.stream, machine.output(line), SendFlags::NOSIGNAL)
                {
                    Ok(count) => {
                        machine.handle_written(line, count);
                        Ok(())
                    }
                    Err(Errno::AGAIN) => socket.set_writable(false, number, self.poll.registry()),
                    // The server may have said why it hung up, so the end is left to the read.
                    Err(Errno::PIPE) => {
                        (socket.writable, socket.readable, socket.ending) = (false, true, true);
                        Ok(())
                    }
                    Err(error) => Err(error.into()),
                };
                if let Err(error) = outcome {
                    close(machine, line, *server, &error);
                    self.act(machine);
                }
            }
        }
    }

    fn read_fabric(&mut self, machine: &mut Machine, now: Time) {
        let Some(fabric) = &mut self.fabric else { return };
        fabric.poll(|key, event| {
            let found = self.open.iter_mut().enumerate().find_map(|(number, link)| match link {
                Some((server, Link::Rdma(stream))) if *stream == Some(key) => {
                    Some((number, *server, stream))
                }
                _ => None,
            });
            let (number, server, stream) = found.expect("a closed stream is not reported");
            if let StreamEvent::Ended(_) = event {
                *stream = None;
            }
            let line = Line::numbered(number);
            match event {
                // What came earlier in this batch has made the machine drop the connection.
                _ if machine.is_dropping(line) => {}
                StreamEvent::Bytes(bytes) => machine.handle_bytes(line, bytes, now),
                StreamEvent::Writable => {}
                StreamEvent::Ended(cause) => close(machine, line, server, &cause),
            }
        });
        self.act(machine);
    }

    #[inline]
    fn act(&mut self, machine: &mut Machine) {
        while let Some(action) = machine.poll_action() {
            match action {
                Action::Disconnect(line) => {
                    let link = self.open[line.number()].take();
                    if let (Some((_, Link::Rdma(Some(key)))), Some(fabric)) =
                        (link, &mut self.fabric)
                    {
                        fabric.close(key, &[]);
                    }
                }
                Action::ReloadKeys => {
                    // After an error the old keys stay, and the machine reports the denial.
                    let _ = self.keys.as_ref().map(Keys::reload);
                    machine.handle_keys_reloaded();
                }
                Action::Connect(line, server) => {
                    let number = line.number();
                    if self.open.len() <= number {
                        self.open.resize_with(number + 1, || None);
                    }
                    match self.connect(line, server) {
                        Ok(link) => self.open[number] = Some((server, link)),
                        Err(error) => close(machine, line, server, &error),
                    }
                }
            }
        }
    }

    fn connect(&mut self, line: Line, server: Address) -> io::Result<Link> {
        let number = line.number();
        match (server, &mut self.fabric) {
            (Address::Tcp(address), _) => {
                let stream = TcpStream::connect(address)?;
                stream.set_nodelay(true)?;
                self.watch(number, stream.into())
            }
            (Address::Unix(path), _) => self.watch(number, connect_unix(path)?.into()),
            (Address::Rdma(address), Some(fabric)) => {
                let Line::Session(route) = line else { unreachable!("a lookout is on TCP") };
                Ok(Link::Rdma(Some(fabric.connect(address, route.number())?)))
            }
            (Address::Rdma(_), None) => unreachable!("such servers were passed over"),
        }
    }

    fn watch(&self, number: usize, stream: OwnedFd) -> io::Result<Link> {
        self.poll.registry().register(
            &mut SourceFd(&stream.as_raw_fd()),
            Token(number),
            READ_OR_WRITE,
        )?;
        Ok(Link::Socket(Socket { stream, readable: false, writable: false, ending: false }))
    }
}

#[cold]
fn close(machine: &mut Machine, line: Line, server: Address, cause: &dyn Display) {
    machine.handle_closed(line, &format!("{server}: {cause}"), Time::now());
}
