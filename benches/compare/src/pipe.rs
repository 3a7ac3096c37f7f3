//! A generator's end of a connection, over TCP or a Unix socket.

use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, bail};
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
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Pipe {
    pub fn new(socket: Socket) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, input: vec![0; INPUT_BYTES].into(), unread: 0..0, output: Vec::new() })
    }

    pub fn write(&mut self) -> Result<()> {
        if !self.output.is_empty() {
            match self.socket.write(&self.output) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                count => _ = self.output.drain(..count?),
            }
        }
        Ok(())
    }

    /// Says whether anything came.
    pub fn read(&mut self) -> Result<bool> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        match self.socket.read(&mut self.input[self.unread.end..]) {
            Ok(0) => bail!("it closed the connection"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            count => self.unread.end += count?,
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
