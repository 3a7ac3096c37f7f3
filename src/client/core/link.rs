//! One connection: its buffers, and when to probe it, give it up or make it again (S3, S4).

use std::collections::VecDeque;
use std::time::Duration;

use super::ledger::HoldKey;
use crate::auth::Denial;
use crate::model::limits::CLIENT_INPUT_BYTES_MAX;
use crate::model::{Mode, Time, Token, Value};
use crate::wire::{
    ControlRequest, Fault, Frame, Greeting, Heard, Message, Opcode, Rejection, Route, ShardRequest,
    split_frame,
};

const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(50);
/// However long the lease, a handshake gets no longer than this.
const HANDSHAKE_PATIENCE_MAX: Duration = Duration::from_secs(2);
/// Buffers that a burst has grown beyond this shrink again.
const BUFFER_BYTES_KEPT: usize = 256 << 10;

pub struct Link {
    route: Route,
    /// The session's. Every timer is a fraction of it.
    lease: Duration,
    stage: Stage,
    backoff: Duration,
    input: Buffer,
    output: Buffer,
    /// Pings that the shard has not answered.
    unanswered: usize,
    /// The highest token read from this shard. A hold above it is one whose grant was lost.
    pub seen: Token,
    pub unconfirmed: VecDeque<Unconfirmed>,
}

enum Stage {
    Down { retry_at: Time },
    // `Hello` is out, and no request may follow until the `Welcome`.
    Greeting { give_up_at: Time, greeting: Greeting, reloaded_keys: bool },
    // Sends a probe at `probe_at`. With one unanswered, it is taken for dead at `dead_at`.
    Up { probe_at: Time, dead_at: Time },
}

/// A release or downgrade that is sent again on each new connection until it is confirmed.
pub struct Unconfirmed {
    pub key: HoldKey,
    pub token: Token,
    pub keep: Option<Mode>,
    pub settled: bool,
    pub value: Option<Box<Value>>,
    /// The host's context, if it wants an event.
    pub report: Option<u64>,
}

impl Link {
    pub fn new(route: Route, lease: Duration, seen: Token) -> Self {
        Self {
            route,
            lease,
            stage: Stage::Down { retry_at: Time(0) },
            backoff: Duration::ZERO,
            input: Buffer::default(),
            output: Buffer::default(),
            unanswered: 0,
            seen,
            unconfirmed: VecDeque::new(),
        }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up { .. })
    }

    pub fn is_down(&self) -> bool {
        matches!(self.stage, Stage::Down { .. })
    }

    /// When it is to be probed or given up, or if it is down, made again.
    pub fn deadline(&self) -> Time {
        match self.stage {
            Stage::Down { retry_at: at } | Stage::Greeting { give_up_at: at, .. } => at,
            Stage::Up { probe_at, dead_at } => probe_at.min(dead_at),
        }
    }

    pub fn is_silent(&self, now: Time) -> bool {
        match self.stage {
            Stage::Greeting { give_up_at: at, .. } | Stage::Up { dead_at: at, .. } => at <= now,
            Stage::Down { .. } => false,
        }
    }

    /// Starts the handshake with what `open` writes.
    pub fn greet(&mut self, now: Time, open: impl FnOnce(&mut Vec<u8>) -> Greeting) {
        let give_up_at = now + HANDSHAKE_PATIENCE_MAX.min(self.lease / 5);
        let greeting = open(&mut self.output.bytes);
        self.stage = Stage::Greeting { give_up_at, greeting, reloaded_keys: false };
    }

    /// Takes the handshake's steps, if one is under way, up to a frame that is none.
    /// That frame stays unread.
    pub fn hear_greeting(&mut self) -> Option<Result<Heard, Denial>> {
        use Opcode::{Challenge, Proof, Redirect, Welcome};
        let Stage::Greeting { greeting, .. } = &mut self.stage else { return None };
        loop {
            let mut unread = self.input.unread();
            let expected = [Challenge, Proof, Welcome, Opcode::Rejection, Redirect];
            if !expected.map(|it| it as u8).contains(unread.first()?) {
                return Some(Ok(Heard::Unproven(Fault::NotHeirlock)));
            }
            let (frame, body) = split_frame(&mut unread)?;
            match greeting.hear(frame, body, &mut self.output.bytes) {
                Ok(Heard::Step) => self.input.taken += Frame::BYTES + body.len(),
                heard => return Some(heard),
            }
        }
    }

    /// Says yes once in a handshake.
    pub fn may_reload_keys(&mut self) -> bool {
        let Stage::Greeting { reloaded_keys, .. } = &mut self.stage else { return false };
        !std::mem::replace(reloaded_keys, true)
    }

    pub fn bring_up(&mut self, now: Time) {
        self.stage = Stage::Up { probe_at: now + self.lease / 3, dead_at: Time::NEVER };
        self.backoff = Duration::ZERO;
    }

    pub fn bring_down(&mut self, now: Time) {
        let longest = (self.lease / 20).clamp(BACKOFF_MIN, BACKOFF_MAX);
        self.backoff = (self.backoff * 2).clamp(BACKOFF_MIN, longest);
        self.stage = Stage::Down { retry_at: now + self.backoff };
        (self.input, self.output, self.unanswered) = Default::default();
    }

    /// With these fractions a silent control connection is replaced in half a lease, which leaves
    /// the other half to renew over the new one.
    pub fn probe(&mut self, now: Time) {
        let Stage::Up { probe_at, dead_at } = &mut self.stage else { return };
        (*probe_at, *dead_at) = (now + self.lease / 6, (now + self.lease / 3).min(*dead_at));
        match self.route {
            Route::Control => self.send(ControlRequest::Heartbeat(now.0)),
            Route::Shard(_) => self.ping(ShardRequest::Ping),
        }
    }

    /// Sends `Ping` or `Restated`, whose answer shows that the shard has all that came before.
    pub fn ping(&mut self, ping: ShardRequest) {
        self.unanswered += usize::from(self.is_up());
        self.send(ping);
    }

    pub fn handle_pong(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1);
    }

    pub fn has_answered_pings(&self) -> bool {
        self.is_up() && self.unanswered == 0
    }

    /// Sends a message if the link is up. Otherwise the next restatement stands in for it.
    #[inline(always)]
    pub fn send<'a>(&mut self, message: impl Message<'a>) {
        if self.is_up() {
            message.encode(&mut self.output.bytes);
        }
    }

    pub fn output(&self) -> &[u8] {
        self.output.unread()
    }

    pub fn handle_written(&mut self, count: usize) {
        self.output.taken += count;
        self.output.compact();
    }

    pub fn wants_input(&self) -> bool {
        self.input.unread().len() < CLIENT_INPUT_BYTES_MAX
    }

    pub fn receive(&mut self, bytes: &[u8], now: Time) {
        self.input.compact();
        self.input.bytes.extend_from_slice(bytes);
        if let Stage::Up { probe_at, dead_at } = &mut self.stage {
            *dead_at = Time::NEVER;
            // Control's probes are the heartbeats, which nothing else stands in for.
            if self.route != Route::Control {
                *probe_at = now + self.lease / 3;
            }
        }
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.is_up() && split_frame(&mut self.input.unread()).is_some()
    }

    #[inline(always)]
    pub fn take_frame(&mut self) -> Option<(&Frame, &[u8])> {
        let (frame, body) = split_frame(&mut &self.input.bytes[self.input.taken..])?;
        self.input.taken += Frame::BYTES + body.len();
        Some((frame, body))
    }

    /// The next frame: as an `M`, or else as a rejection, or else what is wrong with it.
    #[inline(always)]
    pub fn read<M: for<'a> Message<'a>>(&mut self) -> Option<Result<M, Result<Rejection, Fault>>> {
        let (frame, body) = self.take_frame()?;
        Some(M::decode(frame, body).map_err(|it| Rejection::decode(frame, body).map_err(|_| it)))
    }

    /// The rejection with which the unread input ends, if the handshake was over.
    pub fn final_rejection(&self) -> Option<Rejection> {
        let mut unread = self.input.unread();
        let (frame, body) = std::iter::from_fn(|| split_frame(&mut unread)).last()?;
        Rejection::decode(frame, body).ok().filter(|_| self.is_up())
    }
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    taken: usize,
}

impl Buffer {
    #[inline]
    fn unread(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    /// Drops what was read, once that costs no more than reading it did.
    fn compact(&mut self) {
        if self.taken >= self.unread().len() {
            self.bytes.drain(..std::mem::take(&mut self.taken));
            self.bytes.shrink_to(BUFFER_BYTES_KEPT.max(2 * self.bytes.len()));
        }
    }
}
