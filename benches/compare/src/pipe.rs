//! A generator's end of a connection, over TCP or a Unix socket.

use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, bail};
use heirlock::internals::auth::Tunnel;
use socket2::{SockAddr, Socket, Type};

/// A system that is silent for this long has hung.
pub const PATIENCE: Duration = Duration::from_secs(30);
const INPUT_BYTES: usize = 256 << 10;

pub fn connect(address: &SockAddr) -> Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect(address)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

/// It never blocks.
pub struct Pipe {
    socket: Socket,
    input: Box<[u8]>,
    unread: Range<usize>,
    pub output: Vec<u8>,
    sealed: Option<Sealed>,
}

struct Sealed {
    tunnel: Box<Tunnel>,
    input: Box<[u8]>,
    output: Vec<u8>,
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Pipe {
    pub fn new(socket: Socket) -> Result<Self> {
        socket.set_nonblocking(true)?;
        let input = vec![0; INPUT_BYTES].into();
        Ok(Self { socket, input, unread: 0..0, output: Vec::new(), sealed: None })
    }

    pub fn through(self, tunnel: Option<Box<Tunnel>>) -> Self {
        // Small enough that what it opens to fits behind a part of a reply.
        let input = || vec![0; INPUT_BYTES / 2].into();
        let sealed = tunnel.map(|tunnel| Sealed { tunnel, input: input(), output: Vec::new() });
        Self { sealed, ..self }
    }

    pub fn write(&mut self) -> Result<()> {
        let mut output = &mut self.output;
        if let Some(sealed) = &mut self.sealed {
            sealed.tunnel.seal(output, &mut sealed.output);
            output.clear();
            output = &mut sealed.output;
        }
        if !output.is_empty() {
            match self.socket.write(output) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                count => _ = output.drain(..count?),
            }
        }
        Ok(())
    }

    /// Says whether anything came.
    pub fn read(&mut self) -> Result<bool> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let room =
            self.sealed.as_mut().map_or(&mut self.input[self.unread.end..], |it| &mut it.input);
        let count = match self.socket.read(room) {
            Ok(0) => bail!("it closed the connection"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            count => count?,
        };
        match &mut self.sealed {
            None => self.unread.end += count,
            Some(Sealed { tunnel, input, .. }) => tunnel.open(&input[..count], |plain| {
                self.input[self.unread.end..][..plain.len()].copy_from_slice(plain);
                self.unread.end += plain.len();
            })?,
        }
        Ok(true)
    }

    /// Drops what `decode` takes off the input, if it finds a whole reply.
    #[inline]
    pub fn take<T>(
        &mut self,
        decode: impl FnOnce(&mut &[u8]) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut unread = &self.input[self.unread.clone()];
        let Some(reply) = decode(&mut unread)? else { return Ok(None) };
        self.unread.start = self.unread.end - unread.len();
        Ok(Some(reply))
    }
}
