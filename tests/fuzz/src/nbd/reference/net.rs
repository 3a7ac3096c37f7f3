//! Stands in for the cache's sockets: one connection, in memory.

use std::cell::Cell;
use std::io;
use std::net::TcpListener;
use std::rc::Rc;

use bytes::Bytes;
use zerocopy::FromBytes;

/// The real reader allocates what it is asked for, so the server must bound that.
const TAKE_BYTES_MAX: usize = 32 << 20;

thread_local! {
    /// All that the next connection sends.
    pub static INPUT: Cell<Bytes> = Cell::default();
}

pub struct Reader(Bytes);

#[derive(Default)]
pub struct Writer {
    has_hung_up: Cell<bool>,
    pub in_handshake: Cell<bool>,
}

pub async fn accept<F>(_: TcpListener, serve: impl Fn(Reader, Rc<Writer>) -> F)
where
    F: Future<Output = io::Result<()>>,
{
    let writer = Rc::new(Writer::default());
    let _ = serve(Reader(INPUT.take()), writer.clone()).await;
    writer.has_hung_up.set(true);
}

pub fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl Reader {
    pub async fn take(&mut self, count: usize) -> io::Result<Bytes> {
        assert!(count <= TAKE_BYTES_MAX, "a client made the server allocate {count} bytes");
        if count > self.0.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(self.0.split_to(count))
    }

    pub async fn read<T: FromBytes>(&mut self) -> io::Result<T> {
        Ok(T::read_from_bytes(&self.take(size_of::<T>()).await?).expect("the size is right"))
    }
}

impl Writer {
    pub fn queue(&self, _: &[u8], _: Bytes) {}

    pub async fn room(&self) {}

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up.get()
    }
}
