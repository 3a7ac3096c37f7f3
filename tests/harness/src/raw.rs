//! A TCP connection that sends whatever a test gives it.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::{Server, patience};

const HEADER_BYTES: usize = 32;

pub struct Raw {
    pub stream: TcpStream,
}

impl Raw {
    pub fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.listeners.tcp).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        Self { stream }
    }

    pub fn send(&mut self, bytes: &[u8]) -> &mut Self {
        self.stream.write_all(bytes).unwrap();
        self
    }

    /// A header, and as much body as it announces.
    #[track_caller]
    pub fn next_frame(&mut self) -> Vec<u8> {
        let mut frame = vec![0; HEADER_BYTES];
        self.stream.read_exact(&mut frame).unwrap();
        frame.resize(HEADER_BYTES + usize::from(u16::from_le_bytes([frame[4], frame[5]])), 0);
        self.stream.read_exact(&mut frame[HEADER_BYTES..]).unwrap();
        frame
    }

    #[track_caller]
    pub fn expect_end(&mut self) {
        match self.stream.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}
