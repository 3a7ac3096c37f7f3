//! One connection's buffers and timers.

use std::collections::VecDeque;
use std::time::Duration;

use super::ledger::Key;
use crate::model::{Mode, Time, Token, Value};
use crate::wire::{Greeting, Lowering, Message, ShardRequest, split_frame};

/// Buffers that a burst has grown beyond this shrink again.
const BUFFER_BYTES_KEPT: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Down {
        retry_at: Time,
    },
    /// `Hello` is out, and no request may follow until the `Welcome`.
    Greeting {
        give_up_at: Time,
    },
    /// Sends a probe at `probe_at`. With one unanswered, it is taken for dead at `dead_at`.
    Up {
        probe_at: Time,
        dead_at: Time,
    },
}

/// A release or downgrade that is sent again on each new connection until it is confirmed.
pub struct Unconfirmed {
    pub key: Key,
    pub token: Token,
    pub keep: Option<Mode>,
    pub settled: bool,
    pub value: Option<Box<Value>>,
    /// The host's context, if it wants an event.
    pub report: Option<u64>,
}

impl Unconfirmed {
    pub fn request(&self) -> ShardRequest<'_> {
        let Self { key, token, keep, settled, .. } = *self;
        let value = self.value.as_deref();
        ShardRequest::Lower(Lowering { lock: key.lock, token, keep, settled, confirm: true, value })
    }
}

/// Bytes with a read position.
#[derive(Default)]
pub struct Buffer {
    pub bytes: Vec<u8>,
    taken: usize,
}

impl Buffer {
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    #[inline]
    pub fn take(&mut self, count: usize) {
        self.taken += count;
    }

    /// Drops what was read, once that costs no more than reading it did.
    pub fn compact(&mut self) {
        if self.taken >= self.unread().len() {
            self.bytes.drain(..std::mem::take(&mut self.taken));
            self.bytes.shrink_to(BUFFER_BYTES_KEPT.max(2 * self.bytes.len()));
        }
    }
}

pub struct Link {
    pub state: State,
    pub greeting: Greeting,
    /// This handshake has had the keys read again.
    pub reloaded_keys: bool,
    pub backoff: Duration,
    pub input: Buffer,
    pub output: Buffer,
    /// The highest token read from this shard. A hold above it is one whose grant was lost.
    pub seen: Token,
    pub unconfirmed: VecDeque<Unconfirmed>,
    /// `Ping` and `Restated` frames that the shard has not answered.
    pub unanswered: usize,
}

impl Link {
    pub fn new() -> Self {
        Self {
            state: State::Down { retry_at: Time(0) },
            greeting: Greeting::default(),
            reloaded_keys: false,
            backoff: Duration::ZERO,
            input: Buffer::default(),
            output: Buffer::default(),
            seen: Token::new(0),
            unconfirmed: VecDeque::new(),
            unanswered: 0,
        }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up { .. })
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.is_up() && split_frame(&mut self.input.unread()).is_some()
    }

    /// Sends a message if the link is up. Otherwise the next restatement stands in for it.
    #[inline(always)]
    pub fn send<'a>(&mut self, message: impl Message<'a>) {
        if self.is_up() {
            message.encode(&mut self.output.bytes);
        }
    }

    pub fn ping(&mut self) {
        self.unanswered += usize::from(self.is_up());
        self.send(ShardRequest::Ping);
    }

    pub fn reset(&mut self, retry_at: Time) {
        self.state = State::Down { retry_at };
        self.input = Buffer::default();
        self.output = Buffer::default();
        self.unanswered = 0;
    }
}
