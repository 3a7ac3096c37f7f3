//! A server for the Network Block Device protocol: fixed newstyle, simple replies.

mod handshake;
mod transmission;

use std::net::TcpListener;
use std::rc::Rc;

use bytes::Bytes;

use super::net;
use super::patch::Content;

/// The longest read or write, which is the most that the protocol lets a client assume.
const REQUEST_BYTES_MAX: usize = 32 << 20;

/// The protocol's error numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
    ShuttingDown = 108,
}

/// What is exported. Requests are within its size.
pub trait Device: 'static {
    fn size(&self) -> u64;
    async fn read(&self, offset: u64, length: usize) -> Result<Vec<Bytes>, Failure>;
    /// One that `is_forced` finishes as a flush would. Once `is_abandoned`, the client may be writing newer data by another path.
    async fn write(
        &self,
        offset: u64,
        content: Content,
        is_forced: bool,
        is_abandoned: &impl Fn() -> bool,
    ) -> Result<(), Failure>;
    /// Covers every write that has finished, on any connection.
    async fn flush(&self) -> Result<(), Failure>;
}

/// Serves the device under any export name.
pub async fn serve(listener: TcpListener, device: Rc<impl Device>) {
    net::accept(listener, |mut reader, writer| {
        let device = device.clone();
        async move {
            if handshake::negotiate(&mut reader, &writer, device.size()).await? {
                writer.in_handshake.set(false);
                transmission::serve(reader, writer, device).await?;
            }
            Ok(())
        }
    })
    .await;
}
