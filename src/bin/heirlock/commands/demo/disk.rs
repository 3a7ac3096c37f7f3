//! Just enough of an NBD client to read and write the start of a volume.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};

use super::cluster::TIMEOUT;

pub struct Disk(TcpStream);

impl Disk {
    pub fn connect(address: &str) -> Result<Self> {
        let mut disk = Self(TcpStream::connect(address)?);
        disk.0.set_read_timeout(Some(TIMEOUT))?;
        disk.0.set_nodelay(true)?;
        ensure!(disk.take(18)?.starts_with(b"NBDMAGICIHAVEOPT"), "{address} does not speak NBD");
        // Fixed newstyle without padding, and the export with the empty name.
        disk.send(&[&3_u32.to_be_bytes(), b"IHAVEOPT", &1_u32.to_be_bytes(), &[0; 4]])?;
        disk.take(10)?;
        Ok(disk)
    }

    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        self.request(1, data.len(), data)?;
        ensure!(self.succeeded()?, "the write failed");
        Ok(())
    }

    pub fn start_read(&mut self, length: usize) -> Result<()> {
        self.request(0, length, &[])
    }

    /// None for an I/O error.
    pub fn finish_read(&mut self, length: usize) -> Result<Option<Vec<u8>>> {
        self.succeeded()?.then(|| self.take(length)).transpose()
    }

    fn request(&mut self, command: u32, length: usize, data: &[u8]) -> Result<()> {
        let header = [0x2560_9513, command, 0, 0, 0, 0, length as u32].map(u32::to_be_bytes);
        self.send(&[header.as_flattened(), data])
    }

    fn succeeded(&mut self) -> Result<bool> {
        Ok(self.take(16)?[4..8] == [0; 4])
    }

    fn send(&mut self, parts: &[&[u8]]) -> Result<()> {
        // Not an `io::Error`, which could pass for a closed standard output.
        self.0
            .write_all(&parts.concat())
            .map_err(|error| anyhow::anyhow!("cannot reach a node: {error}"))
    }

    fn take(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).context("a node did not answer")?;
        Ok(bytes)
    }
}
