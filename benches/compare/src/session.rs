//! A session in bare frames, for the loads whose replies come in any order.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use heirlock::internals::auth::{KeyRing, Nonces};
use heirlock::internals::model::SpaceName;
use heirlock::internals::wire::{
    Ask, ControlReply, ControlRequest, Features, Frame, Greeting, Heard, Hello, Lowering, Message,
    Role, Route, ShardReply, ShardRequest, Tunneled, Welcome, first_frame_bytes, split_frame,
};
use heirlock::{Backup, LockId, Mode, Token};
use socket2::{SockAddr, Socket};

use crate::pipe::{PATIENCE, Pipe, connect};

/// Long enough to sit through a measurement.
pub const LEASE: Duration = Duration::from_secs(60);
/// As often as a client with the default lease sends them.
const HEARTBEAT_NANOSECONDS: u64 = 500_000_000;

#[inline]
pub fn acquire(lock: LockId, mode: Mode) -> ShardRequest<'static> {
    ShardRequest::Acquire(lock, Ask::new(mode))
}

#[inline]
pub fn release(lock: LockId, token: Token, confirm: bool) -> ShardRequest<'static> {
    ShardRequest::Lower(Lowering { lock, token, keep: None, settled: false, confirm, value: None })
}

/// A session's control connection.
pub struct Control {
    socket: Tunneled<Socket>,
    heartbeat_at: u64,
}

impl Control {
    /// Joins a server with one shard, and gives the connection to that shard too.
    pub fn join(address: &SockAddr) -> Result<(Self, Socket)> {
        Self::join_with(address, Features::empty())
    }

    /// The same, and offers the shard these features.
    pub fn join_with(address: &SockAddr, features: Features) -> Result<(Self, Socket)> {
        Self::join_in(SpaceName::DEFAULT, address, features)
    }

    pub fn join_in(
        space: SpaceName,
        address: &SockAddr,
        features: Features,
    ) -> Result<(Self, Socket)> {
        Self::join_keyed(space, address, features, None)
            .map(|(control, shard)| (control, shard.raw))
    }

    pub fn join_keyed(
        space: SpaceName,
        address: &SockAddr,
        features: Features,
        keys: Option<KeyRing>,
    ) -> Result<(Self, Tunneled<Socket>)> {
        // A server takes more numbered nodes than temporary ones.
        static NODE: AtomicU32 = AtomicU32::new(1);
        let (mut control, mut shard, key) =
            (Tunneled::new(connect(address)?), Tunneled::new(connect(address)?), fastrand::u64(..));
        let role = Role::Join {
            node: NODE.fetch_add(1, Ordering::Relaxed),
            key,
            backup: Backup::WriteThrough,
            lease: LEASE,
            recall_timeout: None,
        };
        let Welcome { session, node, cluster, epoch, .. } =
            greet(&mut control, Hello::new(Route::Control, role).within(space), keys.clone())?;
        let role = Role::Attach { session, node, key, cluster, epoch, seen: Token::new(0) };
        greet(
            &mut shard,
            Hello { features, ..Hello::new(Route::Shard(0), role) }.within(space),
            keys,
        )?;
        ensure!(call::<ShardReply>(&mut shard, ShardRequest::Restated)? == ShardReply::Ready);
        Ok((Self { socket: control, heartbeat_at: 0 }, shard))
    }

    /// Sends a heartbeat if one is due, and leaves its answer unread. `now` is in nanoseconds.
    #[inline]
    pub fn renew(&mut self, now: u64) -> Result<()> {
        if now >= self.heartbeat_at {
            self.heartbeat_at = now + HEARTBEAT_NANOSECONDS;
            send(&mut self.socket, ControlRequest::Heartbeat(now))?;
        }
        Ok(())
    }

    /// Instead of [`renew`](Self::renew), for sessions that must be quiet during a measurement.
    pub fn renew_and_wait(&mut self) -> Result<()> {
        let reply: ControlReply = call(&mut self.socket, ControlRequest::Heartbeat(0))?;
        ensure!(reply == ControlReply::Renewed(0), "a lease was not renewed: {reply:?}");
        Ok(())
    }
}

/// It waits for the end, so that the next measurement does not have it in the background.
impl Drop for Control {
    fn drop(&mut self) {
        let _ = self.socket.raw.set_read_timeout(Some(Duration::from_millis(100)));
        let _ = send(&mut self.socket, ControlRequest::Close);
        let _ = self.socket.read_to_end(&mut Vec::new());
    }
}

pub struct Session {
    pub control: Control,
    pub pipe: Pipe,
}

impl Session {
    pub fn open(address: &SockAddr) -> Result<Self> {
        let (control, shard) = Control::join(address)?;
        Ok(Self { control, pipe: Pipe::new(shard)? })
    }

    /// It goes out with the pipe's next write.
    #[inline]
    pub fn ask(&mut self, request: ShardRequest<'_>) {
        request.encode(&mut self.pipe.output);
    }

    pub fn send(&mut self, request: ShardRequest<'_>) -> Result<()> {
        self.ask(request);
        self.pipe.write()
    }

    /// Among what the pipe has read.
    #[inline]
    pub fn next_reply(&mut self) -> Result<Option<ShardReply>> {
        self.pipe.take(decode)
    }

    /// Sends what is unsent, and spins.
    pub fn await_reply(&mut self) -> Result<ShardReply> {
        self.await_message()
    }

    /// The same, for a reply that may have a range.
    pub fn await_message<R: for<'a> Message<'a>>(&mut self) -> Result<R> {
        let mut since = None;
        loop {
            if let Some(reply) = self.pipe.take(decode)? {
                return Ok(reply);
            }
            self.pipe.write()?;
            if !self.pipe.read()? {
                let waited = since.get_or_insert_with(Instant::now).elapsed();
                ensure!(waited < PATIENCE, "it does not answer");
            }
        }
    }

    pub fn await_grant(&mut self, lock: LockId, mode: Mode) -> Result<Token> {
        match self.await_reply()? {
            ShardReply::Granted(grant) if (grant.lock, grant.mode) == (lock, mode) => {
                Ok(grant.token)
            }
            reply => bail!("{reply:?} instead of a grant of {lock}"),
        }
    }

    pub fn expect(&mut self, expected: ShardReply) -> Result<()> {
        let reply = self.await_reply()?;
        ensure!(reply == expected, "{reply:?} instead of {expected:?}");
        Ok(())
    }
}

#[inline]
fn decode<R: for<'a> Message<'a>>(input: &mut &[u8]) -> Result<Option<R>> {
    Ok(split_frame(input).map(|(frame, body)| R::decode(frame, body)).transpose()?)
}

fn send<'a>(socket: &mut impl Write, message: impl Message<'a>) -> Result<()> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    Ok(socket.write_all(&bytes)?)
}

fn call<R: for<'a> Message<'a>>(
    socket: &mut Tunneled<Socket>,
    message: impl Message<'static>,
) -> Result<R> {
    send(socket, message)?;
    Ok(decode(&mut &next_frame(socket)?[..])?.expect("it is whole"))
}

fn greet(socket: &mut Tunneled<Socket>, hello: Hello, keys: Option<KeyRing>) -> Result<Welcome> {
    let mut output = Vec::new();
    let mut greeting = Greeting::open(hello, keys, &mut Nonces::Random, &mut output);
    loop {
        socket.secure(&mut greeting, &mut output)?;
        socket.write_all(&std::mem::take(&mut output))?;
        let bytes = next_frame(socket)?;
        let (frame, body) = split_frame(&mut &bytes[..]).expect("it is whole");
        if greeting.hear(frame, body, &mut output)? != Heard::Step {
            return Ok(Welcome::decode(frame, body)?);
        }
    }
}

/// It reads nothing beyond that.
fn next_frame(socket: &mut impl Read) -> Result<Vec<u8>> {
    let mut bytes = vec![0; Frame::BYTES];
    socket.read_exact(&mut bytes)?;
    bytes.resize(first_frame_bytes(&bytes)?, 0);
    socket.read_exact(&mut bytes[Frame::BYTES..])?;
    Ok(bytes)
}
