//! One connection: its buffers, its handshake, and when to probe it or give it up (S3, S4).

use std::time::Duration;

use crate::auth::{Denial, Tunnel};
use crate::model::limits::CLIENT_INPUT_BYTES_MAX;
use crate::model::{Address, Time};
use crate::wire::{
    Fault, Frame, Greeting, Heard, Message, Opcode, Redirect, Rejection, Route, Welcome,
    split_frame,
};

const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(50);
/// Buffers that a burst has grown beyond this shrink again.
const BUFFER_BYTES_KEPT: usize = 256 << 10;
/// The room for an encrypted read doubles while reads fill it, up to this.
const SEALED_READ_BYTES_MAX: usize = 64 << 10;

/// One of a session's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Line {
    /// To a standby.
    Lookout,
    Session(Route),
}

impl Line {
    /// Zero for the lookout, then the routes in order.
    #[inline]
    pub fn number(self) -> usize {
        if let Self::Session(route) = self { route.number() + 1 } else { 0 }
    }

    #[inline]
    pub fn numbered(number: usize) -> Self {
        number.checked_sub(1).map_or(Self::Lookout, |route| Route::numbered(route).into())
    }
}

impl From<Route> for Line {
    fn from(route: Route) -> Self {
        Self::Session(route)
    }
}

/// One try at a connection. No two of a session's are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub number: u64,
    pub server: Address,
}

/// A driver keeps a connection for the [`attempt`](Self::attempt), and none once that is another.
/// It moves the bytes both ways, and says when the connection has ended. The session's turn does
/// everything else.
pub struct Link {
    /// The session's. Every timer is a fraction of it.
    lease: Duration,
    attempt: Option<Attempt>,
    stage: Stage,
    backoff: Duration,
    input: Buffer,
    output: Buffer,
    sealed: Option<Box<Sealed>>,
    /// Why it must be given up.
    trouble: Option<Word>,
}

/// What lies between an encrypted link's buffers and the wire.
struct Sealed {
    tunnel: Box<Tunnel>,
    input: Vec<u8>,
    output: Buffer,
}

enum Stage {
    Down { retry_at: Time },
    // `Hello` is out, and no request may follow until the `Welcome`.
    Greeting { give_up_at: Time, greeting: Greeting, reloaded_keys: bool },
    // With a probe unanswered it is taken for dead at `dead_at`, unless it has been heard since.
    Up { probe_at: Time, dead_at: Time, is_heard: bool },
}

/// What a link has for the session to act on.
pub enum Word {
    Welcome(Welcome),
    Redirect(Redirect),
    Rejection(Rejection),
    /// The server takes none of the keys. It is heard again once their file has been read.
    NeedsKeys,
    /// A rejection from a server that has not proved itself.
    Unproven(Fault),
    Denied(String),
    Failed(String),
}

impl Link {
    #[inline]
    pub fn attempt(&self) -> Option<Attempt> {
        self.attempt
    }

    /// How many bytes have yet to be written.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.output.unread().len() + self.sealed.as_ref().map_or(0, |it| it.output.unread().len())
    }

    /// What to write next. All that has gathered since the last batch went is sealed as one.
    #[inline]
    pub fn output(&mut self) -> &[u8] {
        let Some(sealed) = &mut self.sealed else { return self.output.unread() };
        if sealed.output.unread().is_empty() && !self.output.unread().is_empty() {
            sealed.tunnel.seal(self.output.unread(), &mut sealed.output.bytes);
            self.output.skip(self.output.unread().len());
        }
        sealed.output.unread()
    }

    pub fn handle_written(&mut self, count: usize) {
        self.sealed.as_mut().map_or(&mut self.output, |it| &mut it.output).skip(count);
    }

    pub fn wants_input(&self) -> bool {
        self.input.unread().len() < CLIENT_INPUT_BYTES_MAX
    }

    /// Where to append what has arrived. [`handle_input`](Self::handle_input) must follow.
    pub fn input(&mut self) -> &mut Vec<u8> {
        self.input.compact();
        self.sealed.as_mut().map_or(&mut self.input.bytes, |it| &mut it.input)
    }

    /// Opens what has arrived, and says whether more is worth reading.
    #[inline]
    pub fn handle_input(&mut self) -> bool {
        let Some(Sealed { tunnel, input, .. }) = self.sealed.as_deref_mut() else { return true };
        let opened = tunnel.open(input, |plain| self.input.bytes.extend_from_slice(plain));
        let room = (2 * input.len()).min(SEALED_READ_BYTES_MAX);
        input.clear();
        input.shrink_to(BUFFER_BYTES_KEPT);
        input.reserve(room);
        opened.inspect_err(|broken| self.handle_closed(broken)).is_ok()
    }

    /// Says that the attempt's connection has ended, or could not be made.
    pub fn handle_closed(&mut self, cause: &dyn std::fmt::Display) {
        let Some(Attempt { server, .. }) = self.attempt else { return };
        self.trouble.get_or_insert_with(|| Word::Failed(format!("{server}: {cause}")));
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up { .. })
    }

    /// Whether the session must look at it now.
    #[inline]
    pub fn calls(&self) -> bool {
        self.trouble.is_some()
            || match &self.stage {
                Stage::Up { .. } => false,
                Stage::Greeting { greeting, .. } if greeting.is_securing() => {
                    !self.input.unread().is_empty()
                }
                _ => split_frame(&mut self.input.unread()).is_some(),
            }
    }
}

impl Link {
    pub(super) fn new(lease: Duration) -> Self {
        Self {
            lease,
            attempt: None,
            stage: Stage::Down { retry_at: Time(0) },
            backoff: Duration::ZERO,
            input: Buffer::default(),
            output: Buffer::default(),
            sealed: None,
            trouble: None,
        }
    }

    pub(super) fn lease(&self) -> Duration {
        self.lease
    }

    pub(super) fn is_down(&self) -> bool {
        self.attempt.is_none()
    }

    /// When it is to be probed or given up, or if it is down, made again.
    pub(super) fn deadline(&self) -> Time {
        match self.stage {
            _ if self.trouble.is_some() => Time(0),
            Stage::Down { retry_at: at } | Stage::Greeting { give_up_at: at, .. } => at,
            Stage::Up { probe_at, dead_at, .. } => probe_at.min(dead_at),
        }
    }

    /// Starts the handshake with what `open` writes.
    pub(super) fn greet(
        &mut self,
        attempt: Attempt,
        give_up_at: Time,
        open: impl FnOnce(&mut Vec<u8>) -> Greeting,
    ) {
        let greeting = open(&mut self.output.bytes);
        self.attempt = Some(attempt);
        self.stage = Stage::Greeting { give_up_at, greeting, reloaded_keys: false };
    }

    pub(super) fn bring_up(&mut self, now: Time) {
        let probe_at = now + self.lease / 3;
        self.stage = Stage::Up { probe_at, dead_at: Time::NEVER, is_heard: false };
        self.backoff = Duration::ZERO;
    }

    pub(super) fn bring_down(&mut self, now: Time) {
        if self.attempt.take().is_some() {
            let longest = (self.lease / 20).clamp(BACKOFF_MIN, BACKOFF_MAX);
            self.backoff = (self.backoff * 2).clamp(BACKOFF_MIN, longest);
            self.stage = Stage::Down { retry_at: now + self.backoff };
            (self.input, self.output, self.sealed, self.trouble) = Default::default();
        }
    }

    /// What the handshake has come to, or why the link must be given up.
    pub(super) fn hear(&mut self, now: Time) -> Option<Word> {
        if let Some(word) = self.hear_greeting() {
            return Some(word);
        }
        if let Some(trouble) = self.trouble.take() {
            // Unread answers can go, since the restatement asks again; the last word cannot.
            return Some(self.final_rejection().map_or(trouble, Word::Rejection));
        }
        self.is_silent(now).then(|| Word::Failed("no answer".into()))
    }

    /// Answers that the host has yet to read are no silence.
    fn is_silent(&mut self, now: Time) -> bool {
        let has_unread = self.has_frame();
        match &mut self.stage {
            Stage::Greeting { give_up_at, .. } => *give_up_at <= now,
            Stage::Up { dead_at, is_heard, .. } if *dead_at <= now => {
                *dead_at = now + self.lease / 3;
                !std::mem::take(is_heard) && !has_unread
            }
            _ => false,
        }
    }

    /// Says whether a probe is due, and if so starts to wait for its answer. With these fractions a
    /// silent control connection is replaced in half a lease, which leaves the other half to renew
    /// over the new one.
    pub(super) fn start_probe(&mut self, now: Time, is_early: bool) -> bool {
        let Stage::Up { probe_at, dead_at, is_heard } = &mut self.stage else { return false };
        let is_due = is_early || *probe_at <= now;
        if is_due {
            *probe_at = now + self.lease / 6;
            if *dead_at == Time::NEVER {
                (*dead_at, *is_heard) = (now + self.lease / 3, false);
            }
        }
        is_due
    }

    /// The server has got something from this end, so it may only be behind with the probe.
    #[inline]
    pub(super) fn note_answer(&mut self) {
        if let Stage::Up { is_heard, .. } = &mut self.stage {
            *is_heard = true;
        }
    }

    /// The probe has been answered. The next one comes after `rest`, at the earliest.
    pub(super) fn end_probe(&mut self, rest: Duration) {
        if let Stage::Up { probe_at, dead_at, .. } = &mut self.stage
            && std::mem::replace(dead_at, Time::NEVER) != Time::NEVER
        {
            *probe_at = *probe_at + rest;
        }
    }

    /// Sends a message if the link is up. Otherwise the next restatement stands in for it.
    #[inline(always)]
    pub(super) fn send<'a>(&mut self, message: impl Message<'a>) {
        if self.is_up() {
            message.encode(&mut self.output.bytes);
        }
    }

    #[inline]
    pub(super) fn has_frame(&self) -> bool {
        self.is_up() && split_frame(&mut self.input.unread()).is_some()
    }

    #[inline]
    pub(super) fn is_at_ranged_frame(&self) -> bool {
        Frame::starts_ranged(self.input.unread())
    }

    /// The next message.
    pub(super) fn read<M: for<'a> Message<'a>>(&mut self) -> Option<M> {
        std::iter::from_fn(|| self.has_frame().then(|| self.read_frame())).flatten().next()
    }

    /// What the next frame says. One that is no message is the link's end, unless it is only
    /// unknown: a later server may send notices that this client does not know.
    #[inline(always)]
    pub(super) fn read_frame<M: for<'a> Message<'a>>(&mut self) -> Option<M> {
        self.is_up().then_some(())?;
        let (frame, body) = self.input.take_frame()?;
        match M::decode(frame, body) {
            Ok(message) => Some(message),
            Err(fault) => {
                if let Some(trouble) = Word::unexpected(frame, body, fault) {
                    (self.trouble, self.input) = (Some(trouble), Buffer::default());
                }
                None
            }
        }
    }

    fn hear_greeting(&mut self) -> Option<Word> {
        let Stage::Greeting { greeting, reloaded_keys, .. } = &mut self.stage else { return None };
        loop {
            use Opcode::{Challenge, Proof};
            if greeting.is_securing() {
                let input = std::mem::take(&mut self.input);
                let tunnel = match greeting.secure(input.unread(), &mut self.output.bytes) {
                    Ok(tunnel) => tunnel?,
                    Err(broken) => return Some(Word::Failed(broken.to_string())),
                };
                let output = std::mem::take(&mut self.output);
                self.sealed = Some(Box::new(Sealed { tunnel, input: Vec::new(), output }));
            }
            let mut unread = self.input.unread();
            let expected = [Challenge, Proof, Opcode::Welcome, Opcode::Rejection, Opcode::Redirect];
            if !expected.map(|it| it as u8).contains(unread.first()?) {
                return Some(Word::Failed(Fault::NotHeirlock.to_string()));
            }
            let (frame, body) = split_frame(&mut unread)?;
            let word = match greeting.hear(frame, body, &mut self.output.bytes) {
                Ok(Heard::Step) => None,
                Ok(Heard::Answer) => Some(Word::answering_hello(frame, body)),
                Ok(Heard::Unproven(fault @ (Fault::Denied | Fault::Unencrypted))) => {
                    Some(Word::Denied(fault.to_string()))
                }
                Ok(Heard::Unproven(fault)) => Some(Word::Unproven(fault)),
                Err(Denial::NoSharedKey(..)) if !std::mem::replace(reloaded_keys, true) => {
                    return Some(Word::NeedsKeys);
                }
                Err(denial) => Some(Word::Denied(denial.to_string())),
            };
            self.input.taken += Frame::BYTES + body.len();
            if word.is_some() {
                return word;
            }
        }
    }

    /// The rejection with which the unread input ends, if the handshake was over.
    fn final_rejection(&self) -> Option<Rejection> {
        let mut unread = self.input.unread();
        let (frame, body) = std::iter::from_fn(|| split_frame(&mut unread)).last()?;
        Rejection::decode(frame, body).ok().filter(|_| self.is_up())
    }
}

impl Word {
    fn answering_hello(frame: &Frame, body: &[u8]) -> Self {
        let refusal = Rejection::decode(frame, body).map(Self::Rejection);
        let refusal = refusal.or_else(|_| Redirect::decode(frame, body).map(Self::Redirect));
        let answer = refusal.or_else(|_| Welcome::decode(frame, body).map(Self::Welcome));
        answer.unwrap_or_else(|fault| Self::Failed(fault.to_string()))
    }

    #[cold]
    fn unexpected(frame: &Frame, body: &[u8], fault: Fault) -> Option<Self> {
        match Rejection::decode(frame, body) {
            Ok(rejection) => Some(Self::Rejection(rejection)),
            Err(_) => (fault != Fault::UnknownOpcode).then(|| Self::Failed(fault.to_string())),
        }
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

    #[inline(always)]
    fn take_frame(&mut self) -> Option<(&Frame, &[u8])> {
        let (frame, body) = split_frame(&mut &self.bytes[self.taken..])?;
        self.taken += Frame::BYTES + body.len();
        Some((frame, body))
    }

    fn skip(&mut self, count: usize) {
        self.taken += count;
        self.compact();
    }

    /// Drops what was read, once that costs no more than reading it did.
    fn compact(&mut self) {
        if self.taken >= self.unread().len() {
            self.bytes.drain(..std::mem::take(&mut self.taken));
            self.bytes.shrink_to(BUFFER_BYTES_KEPT.max(2 * self.bytes.len()));
        }
    }
}
