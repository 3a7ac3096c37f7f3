//! NBD clients: a plain one that has one request in flight, and `qemu-io`.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};

use crate::{Outcome, Process, command, patience};

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const FLUSH: u16 = 3;

const FIXED_NEWSTYLE_AND_NO_ZEROES: u32 = 3;
const OPTION_EXPORT_NAME: u32 = 1;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

/// What the server says to a request. An error is its number in the protocol.
pub type Answer<T> = Result<T, u32>;

pub struct Nbd {
    pub stream: TcpStream,
    cookie: u64,
}

impl Nbd {
    /// Stops after the greeting, where options are sent.
    pub fn greet(address: impl ToSocketAddrs) -> io::Result<Self> {
        let mut nbd = Self { stream: TcpStream::connect(address)?, cookie: 0 };
        nbd.stream.set_nodelay(true)?;
        nbd.stream.set_read_timeout(Some(patience()))?;
        assert_eq!(nbd.take(18)?, b"NBDMAGICIHAVEOPT\0\x03");
        nbd.stream.write_all(&FIXED_NEWSTYLE_AND_NO_ZEROES.to_be_bytes())?;
        Ok(nbd)
    }

    pub fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        let mut nbd = Self::greet(address)?;
        nbd.send_option(OPTION_EXPORT_NAME, b"")?;
        let _size_and_flags = nbd.take(10)?;
        Ok(nbd)
    }

    pub fn send_option(&mut self, option: u32, data: &[u8]) -> io::Result<()> {
        let header = [option, data.len() as u32].map(u32::to_be_bytes);
        self.stream.write_all(&[b"IHAVEOPT", header.as_flattened(), data].concat())
    }

    pub fn send(&mut self, kind: u16, offset: u64, length: usize, data: &[u8]) -> io::Result<()> {
        self.cookie += 1;
        let parts: [&[u8]; _] = [
            &REQUEST_MAGIC.to_be_bytes(),
            &0_u16.to_be_bytes(),
            &kind.to_be_bytes(),
            &self.cookie.to_be_bytes(),
            &offset.to_be_bytes(),
            &(length as u32).to_be_bytes(),
            data,
        ];
        self.stream.write_all(&parts.concat())
    }

    /// The answer to the last request, with `length` bytes if it succeeded.
    pub fn reply(&mut self, length: usize) -> io::Result<Answer<Vec<u8>>> {
        let header = self.take(16)?;
        assert_eq!(header[..4], REPLY_MAGIC.to_be_bytes());
        assert_eq!(header[8..], self.cookie.to_be_bytes());
        match u32::from_be_bytes(header[4..8].try_into().unwrap()) {
            0 => self.take(length).map(Ok),
            error => Ok(Err(error)),
        }
    }

    pub fn read(&mut self, offset: u64, length: usize) -> io::Result<Answer<Vec<u8>>> {
        self.send(READ, offset, length, &[])?;
        self.reply(length)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<Answer<()>> {
        self.send(WRITE, offset, data.len(), data)?;
        Ok(self.reply(0)?.map(drop))
    }

    pub fn flush(&mut self) -> io::Result<Answer<()>> {
        self.send(FLUSH, 0, 0, &[])?;
        Ok(self.reply(0)?.map(drop))
    }

    pub fn take(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}

/// Its commands stand between semicolons.
#[track_caller]
pub fn qemu_io(address: &str, commands: &str) -> Outcome {
    let commands = commands.split(';').flat_map(|it| ["-c", it.trim()]);
    Process::run(command("qemu-io", &format!("-f raw nbd://{address}")).args(commands))
}
