//! A blocking stream that is encrypted from the point at which its greeting says so.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use super::Greeting;
use crate::auth::Tunnel;

const READ_BYTES: usize = 16 << 10;

pub struct Tunneled<S> {
    pub raw: S,
    pub tunnel: Option<Box<Tunnel>>,
    opened: VecDeque<u8>,
}

impl<S: Read + Write> Tunneled<S> {
    pub fn new(raw: S) -> Self {
        Self { raw, tunnel: None, opened: VecDeque::new() }
    }

    /// Carries the TLS handshake through, if the greeting has begun one in `output`.
    pub fn secure(&mut self, greeting: &mut Greeting, output: &mut Vec<u8>) -> io::Result<()> {
        while greeting.is_securing() {
            self.raw.write_all(&std::mem::take(output))?;
            let mut chunk = [0; READ_BYTES];
            let count = self.raw.read(&mut chunk)?;
            if count == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed"));
            }
            self.tunnel = greeting.secure(&chunk[..count], output).map_err(io::Error::other)?;
            if self.tunnel.is_some() {
                self.raw.write_all(&std::mem::take(output))?;
            }
        }
        Ok(())
    }
}

impl<S: Read> Read for Tunneled<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tunnel) = &mut self.tunnel else { return self.raw.read(buffer) };
        let mut chunk = [0; READ_BYTES];
        while self.opened.is_empty()
            && let count @ 1.. = self.raw.read(&mut chunk)?
        {
            tunnel.open(&chunk[..count], |it| self.opened.extend(it)).map_err(io::Error::other)?;
        }
        self.opened.read(buffer)
    }
}

impl<S: Write> Write for Tunneled<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tunnel) = &mut self.tunnel else { return self.raw.write(bytes) };
        let mut wire = Vec::new();
        tunnel.seal(bytes, &mut wire);
        self.raw.write_all(&wire).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.raw.flush()
    }
}
