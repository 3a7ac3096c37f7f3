//! Heirlock's frames, to a shard or to the echo server.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use heirlock::internals::wire::{
    Ask, ControlRequest, Frame, Hello, Lowering, Message, Role, Route, ShardReply, ShardRequest,
    Welcome, split_frame,
};
use heirlock::{Backup, LockId, Mode, Token};

use super::{Dialect, Step, connect};
use crate::drive::Outcome;

/// Long enough for a ballast to sit through a measurement.
const LEASE: Duration = Duration::from_secs(60);
/// As often as a client with the default lease sends them.
const HEARTBEAT_NANOSECONDS: u64 = 500_000_000;

#[inline]
fn encode(step: Step, output: &mut Vec<u8>) {
    match step {
        Step::Acquire(id, _) => {
            ShardRequest::Acquire(LockId::new(id), Ask::new(Mode::Exclusive)).encode(output)
        }
        Step::Release(id, token) => {
            release(LockId::new(id), Token::new(token), true).encode(output)
        }
    }
}

#[inline]
fn release(lock: LockId, token: Token, confirm: bool) -> ShardRequest<'static> {
    ShardRequest::Lower(Lowering { lock, token, keep: None, settled: false, confirm, value: None })
}

pub struct Echo;

impl Dialect for Echo {
    fn open(address: SocketAddr) -> Result<(Self, TcpStream)> {
        Ok((Self, connect(address)?))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        encode(step, output);
    }

    #[inline]
    fn decode(
        &self,
        (Step::Acquire(id, _) | Step::Release(id, _)): Step,
        input: &mut &[u8],
    ) -> Result<Option<u64>> {
        let Some((frame, _)) = split_frame(input) else { return Ok(None) };
        ensure!(frame.lock().get() == id, "a wrong echo");
        Ok(Some(0))
    }
}

/// A session of a server with one shard.
pub struct Heirlock {
    control: TcpStream,
    heartbeat_at: u64,
}

impl Dialect for Heirlock {
    fn open(address: SocketAddr) -> Result<(Self, TcpStream)> {
        let (mut control, mut shard, key) =
            (connect(address)?, connect(address)?, fastrand::u64(..));
        let role = Role::Join {
            node: 0,
            key,
            backup: Backup::WriteThrough,
            lease: LEASE,
            recall_timeout: None,
        };
        let Welcome { session, node, cluster, epoch, .. } =
            call(&mut control, Hello { route: Route::Control, role })?;
        let role = Role::Attach { session, node, key, cluster, epoch, seen: Token::new(0) };
        call::<Welcome>(&mut shard, Hello { route: Route::Shard(0), role })?;
        ensure!(call::<ShardReply>(&mut shard, ShardRequest::Restated)? == ShardReply::Ready);
        Ok((Self { control, heartbeat_at: 0 }, shard))
    }

    #[inline]
    fn encode(&self, step: Step, output: &mut Vec<u8>) {
        encode(step, output);
    }

    #[inline]
    fn decode(&self, step: Step, input: &mut &[u8]) -> Result<Option<u64>> {
        let Some((frame, body)) = split_frame(input) else { return Ok(None) };
        match (step, ShardReply::decode(frame, body)?) {
            (Step::Acquire(id, _), ShardReply::Granted(grant)) if grant.lock.get() == id => {
                Ok(Some(grant.token.get()))
            }
            (Step::Release(id, _), ShardReply::Confirmed(lock, _)) if lock.get() == id => {
                Ok(Some(0))
            }
            _ => bail!("a wrong reply: {frame:?}"),
        }
    }

    #[inline]
    fn renew(&mut self, now: u64) -> Result<()> {
        if now >= self.heartbeat_at {
            self.heartbeat_at = now + HEARTBEAT_NANOSECONDS;
            send(&mut self.control, ControlRequest::Heartbeat(now))?;
        }
        Ok(())
    }
}

impl Heirlock {
    /// Passes one lock between two sessions, timing each request to its grant.
    pub fn hand_off(address: SocketAddr, time: Duration) -> Result<Outcome> {
        let mut sessions = [Self::open(address)?, Self::open(address)?];
        let [(_, holder), (_, rival)] = &mut sessions;
        let (mut holder, mut rival, mut outcome) = (holder, rival, Outcome::new());
        holder.set_nonblocking(true).and(rival.set_nonblocking(true))?;
        let mut bytes = Vec::new();
        let mut ask = |stream: &mut TcpStream, request: ShardRequest<'_>| {
            bytes.clear();
            request.encode(&mut bytes);
            stream.write_all(&bytes)
        };
        let lock = LockId::new(fastrand::u128(..));
        let (started, mut held) = (Instant::now(), None);
        while let asked_at = Instant::now()
            && asked_at - started < time
        {
            ask(rival, ShardRequest::Acquire(lock, Ask::new(Mode::Exclusive)))?;
            if let Some(token) = held {
                ensure!(matches!(spin_for_reply(holder)?, ShardReply::Recall(..)), "no recall");
                ask(holder, release(lock, token, false))?;
            }
            let ShardReply::Granted(grant) = spin_for_reply(rival)? else { bail!("no grant") };
            outcome.latencies.record(asked_at.elapsed().as_nanos() as u64)?;
            ensure!(held.replace(grant.token) < held, "a token has not risen");
            std::mem::swap(&mut holder, &mut rival);
        }
        Ok(outcome)
    }
}

fn spin_for_reply(stream: &mut TcpStream) -> Result<ShardReply> {
    let mut bytes = [0; Frame::BYTES];
    loop {
        match stream.read(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            count => {
                let (frame, body) = split_frame(&mut &bytes[..count?]).context("a short reply")?;
                return Ok(ShardReply::decode(frame, body)?);
            }
        }
    }
}

/// It waits for the end, so that the next measurement does not have it in the background.
impl Drop for Heirlock {
    fn drop(&mut self) {
        let _ = self.control.set_read_timeout(Some(Duration::from_millis(100)));
        let _ = send(&mut self.control, ControlRequest::Close);
        let _ = self.control.read_to_end(&mut Vec::new());
    }
}

fn send<'a>(stream: &mut TcpStream, message: impl Message<'a>) -> Result<()> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    Ok(stream.write_all(&bytes)?)
}

fn call<R: for<'a> Message<'a>>(
    stream: &mut TcpStream,
    message: impl Message<'static>,
) -> Result<R> {
    send(stream, message)?;
    let mut bytes = Vec::new();
    loop {
        if let Some((frame, body)) = split_frame(&mut &bytes[..]) {
            return Ok(R::decode(frame, body)?);
        }
        let mut chunk = [0; Frame::BYTES];
        match stream.read(&mut chunk)? {
            0 => bail!("it closed the connection"),
            count => bytes.extend_from_slice(&chunk[..count]),
        }
    }
}
