//! A session's connections, as non-blocking sockets or RDMA streams. It uses epoll, because a client
//! must work where io_uring is forbidden.

mod look_ups;
mod ready;
pub mod resolve;
mod socket;
pub mod unix;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::core::{Attempt, Line, Link, Session, Url};
use super::{Config, Error};
use crate::auth::{Keys, Nonces};
use crate::model::limits::SHARDS_MAX;
use crate::model::{Address, Label, Time};
use crate::rdma::{Fabric, Sizing, StreamEvent, StreamKey};
use look_ups::LookUps;
use resolve::parse_servers;
use socket::{Found, ROOM};
pub use socket::{INPUT, Socket};
use unix::connect_unix;

/// In the epoll, beside the numbers of the lines.
const FABRIC: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;
/// Twice the routes, since a connection may still be ending when the next is made.
const SIZING: Sizing = Sizing {
    streams_first: 16,
    streams_max: 2 * SHARDS_MAX + 8,
    spare_buffers: 32,
    is_server: false,
};

enum Stream {
    Socket {
        socket: Arc<Socket>,
        // Readiness is edge-triggered, so it is remembered until a call comes up short.
        readable: bool,
        writable: bool,
        /// The peer has hung up, so a short read does not mean that all was read.
        ending: bool,
    },
    Rdma {
        attempt: Attempt,
        /// Once it has ended by itself, the cause.
        key: Result<StreamKey, String>,
        input: Vec<u8>,
    },
}

pub struct Network {
    epoll: Arc<OwnedFd>,
    /// By line number.
    streams: Vec<Option<Stream>>,
    fabric: Option<Fabric>,
    keys: Option<Keys>,
    /// Only if a server is given by name.
    look_ups: Option<LookUps>,
}

pub fn random() -> io::Result<u64> {
    getrandom::u64().map_err(|error| io::Error::other(error.to_string()))
}

fn label(config: &Config) -> Label {
    let started_as = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let started_as = started_as.file_name().unwrap_or_default().to_string_lossy();
    let program = config.program.as_deref().unwrap_or(&started_as);
    Label::of(program, std::process::id(), &rustix::system::uname().nodename().to_string_lossy())
}

impl Network {
    /// A session that is about to join, and its network. A host that cannot do RDMA passes over
    /// those servers for as long as that lasts, unless there are no others. It waits for no look-up.
    pub fn open(config: &Config) -> Result<(Session, Self), Error> {
        config.check()?;
        let mut servers = parse_servers(&config.servers)?;
        let is_socket = |server: &Url| !server.is_rdma();
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC).map_err(io::Error::from)?);
        let keys = config.keys.clone();
        let mut network = Self { epoll, streams: Vec::new(), fabric: None, keys, look_ups: None };
        match (!servers.iter().all(is_socket)).then(|| network.fabric().map(drop)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => {
                return Err(Error::Config(error.to_string()));
            }
            Some(Err(error)) if !servers.iter().any(is_socket) => return Err(error.into()),
            Some(Err(error)) => {
                tracing::warn!(%error, "passing over the RDMA servers");
                servers.retain(|server| is_socket(server) || cfg!(feature = "rdma"));
            }
            _ => {}
        }
        if servers.iter().any(|server| server.host().is_some()) {
            let look_ups = LookUps::new()?;
            network.watch_bell(&look_ups.bell)?;
            network.look_ups = Some(look_ups);
        }
        let session = Session::new(config, Vec::new(), random()?, Nonces::Random, Time::now());
        let mut session = session.labelled(label(config)).with_urls(servers);
        network.run_errands(&mut session);
        Ok((session, network))
    }

    /// A device may appear after the session has begun.
    fn fabric(&mut self) -> io::Result<&mut Fabric> {
        let fabric = match self.fabric.take() {
            Some(fabric) => fabric,
            None => Fabric::new(SIZING).and_then(|it| self.watch(&it, FABRIC).map(|()| it))?,
        };
        Ok(self.fabric.insert(fabric))
    }

    /// Has each ring of a doorbell end a [`wait`](Self::wait).
    pub fn watch_bell(&self, bell: &impl AsFd) -> io::Result<()> {
        self.watch(bell, BELL)
    }

    fn watch(&self, source: &impl AsFd, key: u64) -> io::Result<()> {
        let interest = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(&*self.epoll, source, EventData::new_u64(key), interest)?)
    }

    /// Says whether the descriptor will announce the next thing to arrive, so that sleeping is safe.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.fabric.as_mut().is_none_or(Fabric::prepare_to_sleep)
    }

    pub fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); SHARDS_MAX + 4];
        for (key, flags) in ready::wait(self.epoll.as_fd(), &mut room, timeout)? {
            if key == FABRIC {
                self.fabric.iter_mut().for_each(Fabric::read_events);
            } else if let Some(Some(Stream::Socket { readable, writable, ending, .. })) =
                self.streams.get_mut(key as usize)
            {
                *ending |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                *readable |= flags.contains(EventFlags::IN) || *ending;
                *writable |= flags.contains(ROOM);
            }
        }
        self.poll_fabric();
        Ok(())
    }

    fn poll_fabric(&mut self) {
        let Some(fabric) = &mut self.fabric else { return };
        fabric.poll(|its_key, event| {
            let found = self.streams.iter_mut().flatten().find_map(|stream| match stream {
                Stream::Rdma { key, input, .. } if key.as_ref() == Ok(&its_key) => {
                    Some((key, input))
                }
                _ => None,
            });
            let (key, input) = found.expect("a closed stream is not reported");
            match event {
                StreamEvent::Bytes(bytes) => input.extend_from_slice(bytes),
                StreamEvent::Writable => {}
                StreamEvent::Ended(cause) => *key = Err(cause.to_string()),
            }
        });
    }

    /// Whether [`read`](Self::read) would find anything, given a link that wants it.
    #[inline]
    pub fn has_input(&self, line: Line) -> bool {
        matches!(self.streams.get(line.number()), Some(Some(Stream::Socket { readable: true, .. })))
    }

    pub fn socket(&self, line: Line) -> Option<&Arc<Socket>> {
        match self.streams.get(line.number())? {
            Some(Stream::Socket { socket, .. }) => Some(socket),
            _ => None,
        }
    }

    pub fn read(&mut self, line: Line, link: &mut Link) {
        match self.follow(line, link) {
            Some(Stream::Socket { socket, readable, ending, .. }) => {
                while *readable && link.wants_input() {
                    let found = socket.receive(link);
                    *readable = found == Found::Some || found == Found::All && *ending;
                }
            }
            Some(Stream::Rdma { key, input, .. }) => {
                link.input().append(input);
                link.handle_input();
                key.as_ref().err().inspect(|cause| link.handle_closed(cause));
            }
            None => {}
        }
    }

    pub fn write(&mut self, line: Line, link: &mut Link) {
        match self.follow(line, link) {
            Some(Stream::Socket { socket, writable: writable @ true, .. }) => {
                // A Unix socket announces room each time that the peer reads, which would wake this
                // end twice for each request. So room is watched for only while there is none.
                *writable = socket.send(link);
                socket.watch(ROOM, !*writable, link);
            }
            Some(&mut Stream::Rdma { key: Ok(key), .. }) => {
                let fabric = self.fabric.as_mut().expect("it made the stream");
                let is_paused = !link.wants_input();
                // What has gathered behind a sealed batch follows it at once.
                while {
                    let count = fabric.write(key, link.output(), is_paused);
                    link.handle_written(count);
                    count > 0 && link.backlog() > 0
                } {}
            }
            _ => {}
        }
    }

    /// Drops the connections of the lines from this number on.
    pub fn truncate(&mut self, lines: usize) {
        (lines..self.streams.len()).for_each(|number| self.disconnect(number));
        self.streams.truncate(lines);
    }

    /// Follows each turn. It looks names up, and reads the key file again if a server has taken
    /// none of its keys.
    pub fn run_errands(&mut self, session: &mut Session) {
        if let Some(look_ups) = &mut self.look_ups {
            look_ups.serve(session);
        }
        if session.take_wish_for_keys() {
            // After an error the old keys stay, and the session reports the denial.
            let _ = self.keys.as_ref().map(Keys::reload);
        }
    }

    /// Renews the lease, while nothing else can be done.
    pub fn keep_alive(&mut self, session: &mut Session) {
        // If it lasts, the next wait meets the error too.
        let _ = self.wait(Duration::ZERO);
        session.links().into_iter().for_each(|(line, link)| self.read(line, link));
        session.keep_alive(Time::now());
        self.run_errands(session);
        session.links().into_iter().for_each(|(line, link)| self.write(line, link));
    }

    /// The connection for a link's present attempt.
    #[inline]
    fn follow(&mut self, line: Line, link: &mut Link) -> Option<&mut Stream> {
        let number = line.number();
        let attempt =
            self.streams.get(number).and_then(Option::as_ref).map(|stream| match stream {
                Stream::Socket { socket, .. } => socket.attempt,
                Stream::Rdma { attempt, .. } => *attempt,
            });
        if attempt.map(|it| it.number) != link.attempt().map(|it| it.number) {
            self.streams.resize_with(self.streams.len().max(number + 1), || None);
            self.disconnect(number);
            let made = link.attempt().filter(|_| !link.calls()).map(|it| self.connect(line, it))?;
            self.streams[number] = made.inspect_err(|error| link.handle_closed(error)).ok();
        }
        self.streams.get_mut(number)?.as_mut()
    }

    fn disconnect(&mut self, number: usize) {
        if let (Some(Stream::Rdma { key: Ok(key), .. }), Some(fabric)) =
            (self.streams[number].take(), &mut self.fabric)
        {
            fabric.close(key, &[]);
        }
    }

    #[cold]
    fn connect(&mut self, line: Line, attempt: Attempt) -> io::Result<Stream> {
        let stream = match attempt.server {
            Address::Tcp(address) => {
                let stream = TcpStream::connect(address)?;
                stream.set_nodelay(true)?;
                stream.into()
            }
            Address::Unix(path) => connect_unix(path)?.into(),
            Address::Rdma(address) => {
                let Line::Session(route) = line else { unreachable!("a lookout is on TCP") };
                let key = Ok(self.fabric()?.connect(address, route.number())?);
                return Ok(Stream::Rdma { attempt, key, input: Vec::new() });
            }
        };
        let socket = Socket::new(stream, attempt, self.epoll.clone(), line.number() as u64)?.into();
        Ok(Stream::Socket { socket, readable: false, writable: false, ending: false })
    }
}

/// Readable when [`wait`](Network::wait) would return.
impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
