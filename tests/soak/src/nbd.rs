//! A blocking NBD client.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

const FIXED_NEWSTYLE: u32 = 1 << 0;
const NO_ZEROES: u32 = 1 << 1;
const OPT_EXPORT_NAME: u32 = 1;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

/// What the server says to a request. An error is its number in the protocol.
pub type Answer<T> = Result<T, u32>;

pub struct Nbd {
    stream: TcpStream,
    cookie: u64,
}

impl Nbd {
    /// `patience` is how long the server may be silent.
    pub fn connect(address: SocketAddr, patience: Duration) -> io::Result<Self> {
        let mut nbd = Self { stream: TcpStream::connect(address)?, cookie: 0 };
        nbd.stream.set_nodelay(true)?;
        nbd.stream.set_read_timeout(Some(patience))?;
        nbd.expect(*b"NBDMAGICIHAVEOPT")?;
        let _flags: [u8; 2] = nbd.take()?;
        nbd.stream.write_all(&(FIXED_NEWSTYLE | NO_ZEROES).to_be_bytes())?;
        // The export with no name.
        let option = [OPT_EXPORT_NAME, 0].map(u32::to_be_bytes);
        nbd.stream.write_all(&[b"IHAVEOPT", option.as_flattened()].concat())?;
        let _size_and_flags: [u8; 10] = nbd.take()?;
        Ok(nbd)
    }

    pub fn read(&mut self, offset: u64, length: usize) -> io::Result<Answer<Vec<u8>>> {
        self.send(CMD_READ, offset, length, &[])?;
        self.receive(length)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<Answer<()>> {
        self.send(CMD_WRITE, offset, data.len(), data)?;
        Ok(self.receive(0)?.map(drop))
    }

    fn send(&mut self, command: u16, offset: u64, length: usize, data: &[u8]) -> io::Result<()> {
        self.cookie += 1;
        let parts: [&[u8]; _] = [
            &REQUEST_MAGIC.to_be_bytes(),
            &0_u16.to_be_bytes(),
            &command.to_be_bytes(),
            &self.cookie.to_be_bytes(),
            &offset.to_be_bytes(),
            &(length as u32).to_be_bytes(),
            data,
        ];
        self.stream.write_all(&parts.concat())
    }

    /// The answer to the last request, with `length` bytes if it succeeded.
    fn receive(&mut self, length: usize) -> io::Result<Answer<Vec<u8>>> {
        self.expect(REPLY_MAGIC.to_be_bytes())?;
        let error = u32::from_be_bytes(self.take()?);
        self.expect(self.cookie.to_be_bytes())?;
        if error != 0 {
            return Ok(Err(error));
        }
        let mut data = vec![0; length];
        self.stream.read_exact(&mut data)?;
        Ok(Ok(data))
    }

    fn expect<const N: usize>(&mut self, wanted: [u8; N]) -> io::Result<()> {
        match self.take()? {
            found if found == wanted => Ok(()),
            found => Err(invalid(&format!("the server sent {found:02x?}, not {wanted:02x?}"))),
        }
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}

fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}
