//! Stands in for a connection's two halves, in memory.

use std::cell::RefCell;
use std::io;

use bytes::Bytes;
use zerocopy::FromBytes;

use super::patch::ENCODED_BYTES_MAX;

pub struct Reader(Bytes);

#[derive(Default)]
pub struct Writer(pub RefCell<Vec<u8>>);

pub fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl Reader {
    pub fn new(input: &[u8]) -> Self {
        Self(Bytes::copy_from_slice(input))
    }

    pub async fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        // The real reader allocates what it is asked for.
        assert!(count <= ENCODED_BYTES_MAX, "a peer made this side allocate {count} bytes");
        self.0.get(..count).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    pub async fn take(&mut self, count: usize) -> io::Result<Bytes> {
        self.peek(count).await?;
        Ok(self.0.split_to(count))
    }

    pub async fn read<T: FromBytes>(&mut self) -> io::Result<T> {
        Ok(T::read_from_bytes(&self.take(size_of::<T>()).await?).expect("the size is right"))
    }
}

impl Writer {
    pub fn queue(&self, header: &[u8], data: Bytes) {
        self.0.borrow_mut().extend(header.iter().chain(&data));
    }
}
