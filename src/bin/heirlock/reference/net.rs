//! Sockets on `tokio-uring`, as a reading half and a writing half.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use heirlock::internals::auth::{Binding, Tunnel};
use rustix::net::sockopt;
use tokio::sync::Notify;
use tokio_uring::buf::BoundedBuf;
use tokio_uring::net::{TcpListener, TcpStream};
use zerocopy::FromBytes;

use super::peer::Peer;

/// Connections to one listener. Beyond that, one in its handshake makes way, or else the newcomer.
const CONNECTIONS_MAX: usize = 64;
const READ_AHEAD_BYTES: usize = 128 << 10;
/// Shorter data is copied behind its header, which costs less than a buffer of its own.
const SHARED_BYTES_MIN: usize = 16 << 10;
const BUFFERS_PER_SEND_MAX: usize = 256;
/// The peer opens these while the next are sealed.
const SEALED_BYTES_PER_SEND: usize = 256 << 10;
/// Unsent bytes at which [`Writer::room`] waits.
const BACKLOG_BYTES_MAX: usize = 4 << 20;
/// How long a connection that is over may take to send its last words.
const FAREWELL: Duration = Duration::from_secs(30);
/// The kernel probes a connection that is idle for this long. That keeps a firewall from dropping
/// it, and frees the place of a host that has vanished.
const KEEPALIVE: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

type SharedTunnel = Rc<RefCell<Box<Tunnel>>>;

pub struct Reader {
    stream: Rc<TcpStream>,
    buffer: BytesMut,
    /// With room for what it is to open.
    tunnel: Option<(SharedTunnel, Vec<u8>)>,
}

/// Any number of tasks may share it. All that they queue in one turn goes in one send.
pub struct Writer {
    stream: Rc<TcpStream>,
    this: Weak<Self>,
    queued: RefCell<VecDeque<Bytes>>,
    /// What follows those.
    tail: RefCell<BytesMut>,
    /// With what is being sent.
    unsent: Cell<usize>,
    sent: Notify,
    tunnel: OnceCell<SharedTunnel>,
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
    // Connections inherit these.
    let _ = sockopt::set_socket_keepalive(&listener, true)
        .and(sockopt::set_tcp_keepidle(&listener, KEEPALIVE))
        .and(sockopt::set_tcp_keepintvl(&listener, KEEPALIVE));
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
                    writer.has_hung_up.set(true);
                    let _ = tokio::time::timeout(FAREWELL, writer.drained_to(0)).await;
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
    let writer = Rc::new_cyclic(|this| {
        let (queued, tail, unsent, sent, tunnel, has_hung_up) = Default::default();
        let (stream, this, in_handshake) = (stream.clone(), this.clone(), true.into());
        Writer { stream, this, queued, tail, unsent, sent, tunnel, has_hung_up, in_handshake }
    });
    Ok((Reader { stream, buffer: BytesMut::new(), tunnel: None }, writer))
}

/// Carries a TLS handshake through. From then on both halves go through the tunnel.
pub async fn encrypt(
    reader: &mut Reader,
    writer: &Writer,
    mut tunnel: Box<Tunnel>,
) -> io::Result<Binding> {
    let mut opened = BytesMut::new();
    loop {
        let mut wire = Vec::new();
        tunnel.seal(&[], &mut wire);
        writer.queue(&wire, Bytes::new());
        if let Some(binding) = tunnel.binding() {
            writer.drained_to(0).await;
            let tunnel = writer.tunnel.get_or_init(|| Rc::new(tunnel.into())).clone();
            (reader.buffer, reader.tunnel) = (opened, Some((tunnel, Vec::new())));
            return Ok(binding);
        }
        reader.peek(1).await?;
        open(&mut tunnel, &reader.buffer.split(), &mut opened)?;
    }
}

fn open(tunnel: &mut Tunnel, wire: &[u8], plain: &mut BytesMut) -> io::Result<()> {
    tunnel.open(wire, |it| plain.extend_from_slice(it)).map_err(|it| invalid(&it.to_string()))
}

impl Reader {
    /// The next `count` bytes, which stay to be taken.
    pub async fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        while self.buffer.len() < count {
            let filled = self.buffer.len();
            // A read takes one turn of the ring, so it should never be cut short for lack of room.
            if self.buffer.capacity() < count + READ_AHEAD_BYTES / 2 {
                self.buffer.reserve(count - filled + READ_AHEAD_BYTES);
            }
            let read;
            if let Some((tunnel, wire)) = &mut self.tunnel {
                wire.clear();
                wire.reserve(READ_AHEAD_BYTES);
                (read, *wire) = self.stream.read(std::mem::take(wire)).await;
                open(&mut tunnel.borrow_mut(), wire, &mut self.buffer)?;
            } else {
                let slice;
                (read, slice) =
                    self.stream.read(std::mem::take(&mut self.buffer).slice(filled..)).await;
                self.buffer = slice.into_inner();
            }
            if read? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed"));
            }
        }
        Ok(&self.buffer[..count])
    }

    /// Exactly `count` bytes. They share the buffer, so copy what is to be kept.
    pub async fn take(&mut self, count: usize) -> io::Result<Bytes> {
        self.peek(count).await?;
        Ok(self.buffer.split_to(count).freeze())
    }

    pub async fn read<T: FromBytes>(&mut self) -> io::Result<T> {
        let value =
            T::read_from_bytes(self.peek(size_of::<T>()).await?).expect("the size is right");
        self.buffer.advance(size_of::<T>());
        Ok(value)
    }
}

impl Writer {
    /// It never waits, so whoever queues must have a bound, or wait for [`room`](Self::room). If
    /// sending fails, so does the next read.
    pub fn queue(&self, header: &[u8], data: Bytes) {
        let length = header.len() + data.len();
        if self.has_hung_up() || length == 0 {
            return;
        }
        let mut tail = self.tail.borrow_mut();
        tail.extend_from_slice(header);
        if data.len() < SHARED_BYTES_MIN {
            tail.extend_from_slice(&data);
        } else {
            self.queued.borrow_mut().extend([tail.split().freeze(), data]);
        }
        if self.unsent.replace(self.unsent.get() + length) == 0 {
            tokio_uring::spawn(self.this.upgrade().expect("it is in use").send_all());
        }
    }

    pub async fn room(&self) {
        self.drained_to(BACKLOG_BYTES_MAX).await;
    }

    async fn drained_to(&self, bytes: usize) {
        while self.unsent.get() > bytes {
            self.sent.notified().await;
        }
    }

    async fn send_all(self: Rc<Self>) {
        while self.unsent.get() > 0 {
            let buffers = {
                let mut queued = self.queued.borrow_mut();
                queued.push_back(self.tail.borrow_mut().split().freeze());
                queued.iter().take(BUFFERS_PER_SEND_MAX).cloned().collect()
            };
            let Ok(mut count) = self.send(buffers).await else {
                self.hang_up();
                self.unsent.set(0);
                return self.sent.notify_waiters();
            };
            self.unsent.update(|unsent| unsent - count);
            let mut queued = self.queued.borrow_mut();
            while let Some(whole) = queued.front().map(Bytes::len).filter(|&it| it <= count) {
                queued.pop_front();
                count -= whole;
            }
            queued.front_mut().into_iter().for_each(|part| part.advance(count));
            self.sent.notify_waiters();
        }
    }

    /// Says how many of their bytes have gone.
    async fn send(&self, buffers: Vec<Bytes>) -> io::Result<usize> {
        let Some(tunnel) = self.tunnel.get() else { return self.stream.writev(buffers).await.0 };
        let (mut wire, mut count) = (Vec::new(), 0);
        for buffer in buffers {
            tunnel.borrow_mut().seal(&buffer, &mut wire);
            count += buffer.len();
            if count >= SEALED_BYTES_PER_SEND {
                break;
            }
        }
        self.stream.write_all(wire).await.0.map(|()| count)
    }

    /// Ends the connection, and with it a read or a send that is under way.
    pub fn hang_up(&self) {
        self.has_hung_up.set(true);
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up.get()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn small_and_large_messages_arrive_whole_and_in_order() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = Peer::new(listener.local_addr().unwrap().to_string());
        let peer = std::thread::spawn(move || {
            let mut received = Vec::new();
            listener.accept().unwrap().0.read_to_end(&mut received).map(|_| received).unwrap()
        });
        let mut sent = Vec::new();
        tokio_uring::start(async {
            let (_reader, writer) = connect(&address).await.unwrap();
            let random = &mut fastrand::Rng::with_seed(1);
            for byte in (0..=u8::MAX).cycle().take(2000) {
                let data = vec![byte; random.usize(..3 * SHARED_BYTES_MIN)];
                sent.extend([&[!byte], &data[..]].concat());
                writer.queue(&[!byte], data.into());
                writer.room().await;
            }
            writer.drained_to(0).await;
            writer.hang_up();
        });
        assert!(peer.join().unwrap() == sent);
    }
}
