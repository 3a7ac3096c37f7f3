//! Sockets on `tokio-uring`, as a reading half and a writing half.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::sync::Mutex;
use tokio_uring::buf::BoundedBuf;
use tokio_uring::net::{TcpListener, TcpStream};
use zerocopy::FromBytes;

/// Connections to one listener. More are closed at once.
const CONNECTIONS_MAX: usize = 64;
const READ_AHEAD_BYTES: usize = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Reader {
    stream: Rc<TcpStream>,
    buffer: BytesMut,
}

/// Any number of tasks may share it.
pub struct Writer {
    stream: Rc<TcpStream>,
    turn: Mutex<()>,
}

pub async fn connect(address: SocketAddr) -> io::Result<(Reader, Rc<Writer>)> {
    split(TcpStream::connect(address).await?)
}

/// Runs `serve` in a task of its own for each connection.
pub async fn accept<F>(listener: std::net::TcpListener, serve: impl Fn(Reader, Rc<Writer>) -> F)
where
    F: Future<Output = io::Result<()>> + 'static,
{
    let (listener, open) = (TcpListener::from_std(listener), Rc::new(()));
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((split(stream)?, peer))) {
            Ok((_, peer)) if Rc::strong_count(&open) > CONNECTIONS_MAX => {
                tracing::warn!(%peer, "refused: there are {CONNECTIONS_MAX} connections already");
            }
            Ok(((reader, writer), peer)) => {
                let (served, counted) = (serve(reader, writer.clone()), open.clone());
                tokio_uring::spawn(async move {
                    match served.await {
                        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                            tracing::warn!(%peer, %error, "dropped a connection");
                        }
                        _ => {}
                    }
                    writer.hang_up();
                    drop(counted);
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// The error for a peer that breaks its protocol.
pub fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn split(stream: TcpStream) -> io::Result<(Reader, Rc<Writer>)> {
    stream.set_nodelay(true)?;
    let stream = Rc::new(stream);
    let reader = Reader { stream: stream.clone(), buffer: BytesMut::new() };
    Ok((reader, Rc::new(Writer { stream, turn: Mutex::new(()) })))
}

impl Reader {
    /// Exactly `count` bytes.
    pub async fn take(&mut self, count: usize) -> io::Result<Bytes> {
        while self.buffer.len() < count {
            let filled = self.buffer.len();
            self.buffer.reserve(READ_AHEAD_BYTES.max(count - filled));
            let (read, slice) =
                self.stream.read(std::mem::take(&mut self.buffer).slice(filled..)).await;
            self.buffer = slice.into_inner();
            if read? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed"));
            }
        }
        Ok(self.buffer.split_to(count).freeze())
    }

    pub async fn read<T: FromBytes>(&mut self) -> io::Result<T> {
        Ok(T::read_from_bytes(&self.take(size_of::<T>()).await?).expect("the size is right"))
    }
}

impl Writer {
    /// Sends the parts with nothing between them. Whoever drops this future must hang up.
    pub async fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        let _turn = self.turn.lock().await;
        self.stream.write_all(parts.concat()).await.0
    }

    /// Ends the connection, and with it a read that is under way.
    pub fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
