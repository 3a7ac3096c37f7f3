//! A plain NBD client, one request at a time, that shares nothing with the product.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use crate::harness::environment::patience;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;

pub struct Nbd(pub TcpStream);

impl Nbd {
    /// Stops after the greeting, where options are sent.
    pub fn greet(address: &str) -> io::Result<Self> {
        let mut nbd = Self(TcpStream::connect(address)?);
        nbd.0.set_nodelay(true)?;
        nbd.0.set_read_timeout(Some(patience()))?;
        assert_eq!(nbd.take(18)?, b"NBDMAGICIHAVEOPT\0\x03");
        nbd.0.write_all(&3_u32.to_be_bytes())?;
        Ok(nbd)
    }

    pub fn connect(address: &str) -> io::Result<Self> {
        let mut nbd = Self::greet(address)?;
        nbd.send_option(1, b"any name")?;
        nbd.take(10)?;
        Ok(nbd)
    }

    pub fn send_option(&mut self, option: u32, data: &[u8]) -> io::Result<()> {
        self.0.write_all(
            &[b"IHAVEOPT", &option.to_be_bytes()[..], &(data.len() as u32).to_be_bytes(), data]
                .concat(),
        )
    }

    pub fn send(
        &mut self,
        command: u16,
        offset: u64,
        length: usize,
        data: &[u8],
    ) -> io::Result<()> {
        let start = [0x25, 0x60, 0x95, 0x13, 0, 0];
        let length = (length as u32).to_be_bytes();
        self.0.write_all(
            &[
                &start[..],
                &command.to_be_bytes(),
                b"a cookie",
                &offset.to_be_bytes(),
                &length,
                data,
            ]
            .concat(),
        )
    }

    /// The reply's `length` bytes, or its error number.
    pub fn reply(&mut self, length: usize) -> io::Result<Result<Vec<u8>, u8>> {
        let header = self.take(16)?;
        assert_eq!(
            (&header[..7], &header[8..]),
            (&b"\x67\x44\x66\x98\0\0\0"[..], &b"a cookie"[..])
        );
        Ok(if header[7] == 0 { Ok(self.take(length)?) } else { Err(header[7]) })
    }

    pub fn read(&mut self, offset: u64, length: usize) -> io::Result<Result<Vec<u8>, u8>> {
        self.send(READ, offset, length, &[])?;
        self.reply(length)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<Result<(), u8>> {
        self.send(WRITE, offset, data.len(), data)?;
        Ok(self.reply(0)?.map(drop))
    }

    pub fn take(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }
}
