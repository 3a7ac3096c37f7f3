//! Sockets on `tokio-uring`, as a reading half and a writing half.

use std::cell::Cell;
use std::io;
use std::net::Shutdown;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::sync::Mutex;
use tokio_uring::buf::BoundedBuf;
use tokio_uring::net::{TcpListener, TcpStream};
use zerocopy::FromBytes;

use super::peer::Peer;

/// Connections to one listener. Beyond that, one in its handshake makes way, or else the newcomer.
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
    has_hung_up: Cell<bool>,
    pub in_handshake: Cell<bool>,
}

pub async fn connect(peer: &Peer) -> io::Result<(Reader, Rc<Writer>)> {
    split(peer.connect().await?)
}

/// Runs `serve` in a task of its own for each connection.
pub async fn accept<F>(listener: std::net::TcpListener, serve: impl Fn(Reader, Rc<Writer>) -> F)
where
    F: Future<Output = io::Result<()>> + 'static,
{
    let (listener, mut open) = (TcpListener::from_std(listener), Vec::new());
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((split(stream)?, peer))) {
            Ok((_, peer)) if !make_room(&mut open) => {
                tracing::warn!(%peer, "refused: there are {CONNECTIONS_MAX} connections already");
            }
            Ok(((reader, writer), peer)) => {
                open.push(Rc::downgrade(&writer));
                let served = serve(reader, writer.clone());
                tokio_uring::spawn(async move {
                    match served.await {
                        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                            tracing::warn!(%peer, %error, "dropped a connection");
                        }
                        _ => {}
                    }
                    writer.hang_up();
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

fn make_room(open: &mut Vec<Weak<Writer>>) -> bool {
    open.retain(|writer| writer.upgrade().is_some_and(|writer| !writer.has_hung_up()));
    let mut unproven = open.iter().filter_map(Weak::upgrade).filter(|it| it.in_handshake.get());
    open.len() < CONNECTIONS_MAX || unproven.next().inspect(|oldest| oldest.hang_up()).is_some()
}

/// The error for a peer that breaks its protocol.
pub fn invalid(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn split(stream: TcpStream) -> io::Result<(Reader, Rc<Writer>)> {
    stream.set_nodelay(true)?;
    let stream = Rc::new(stream);
    let reader = Reader { stream: stream.clone(), buffer: BytesMut::new() };
    let (has_hung_up, in_handshake) = (false.into(), true.into());
    Ok((reader, Rc::new(Writer { stream, turn: Mutex::new(()), has_hung_up, in_handshake })))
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
    /// Sends the parts with nothing between them. Failing or being dropped halfway ends the
    /// connection, or the peer would take the next message for the rest of this one.
    pub async fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        let _turn = self.turn.lock().await;
        let unfinished = HangUpOnDrop(self);
        self.stream.write_all(parts.concat()).await.0?;
        std::mem::forget(unfinished);
        Ok(())
    }

    /// Ends the connection, and with it a read that is under way.
    pub fn hang_up(&self) {
        self.has_hung_up.set(true);
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up.get()
    }
}

struct HangUpOnDrop<'a>(&'a Writer);

impl Drop for HangUpOnDrop<'_> {
    fn drop(&mut self) {
        self.0.hang_up();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn nothing_follows_a_message_that_was_cut_short() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        tokio_uring::start(async {
            let address = Peer::new(listener.local_addr().unwrap().to_string());
            let (_reader, writer) = connect(&address).await.unwrap();
            let mut peer = listener.accept().unwrap().0;
            std::thread::spawn(move || peer.read_to_end(&mut Vec::new()));
            assert!(writer.send(&[&vec![1; 16 << 20]]).now_or_never().is_none());
            assert!(writer.send(&[b"next"]).await.is_err());
        });
    }
}
