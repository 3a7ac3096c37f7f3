//! What a session and a shard say to each other.

use super::frame::{Flags, mode_numbered};
use super::{Fault, Frame, Inspection, Message, Opcode};
use crate::model::{ByteRange, Grant, LockId, Mode, ModeSet, Refusal, SessionId, Token, Value};

/// The terms of an ordinary request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    pub mode: Mode,
    pub nowait: bool,
    pub want_value: bool,
    pub tell_queued: bool,
}

impl Ask {
    const FLAGS: Flags = Flags::NOWAIT.union(Flags::WANT_VALUE).union(Flags::TELL_QUEUED);

    pub const fn new(mode: Mode) -> Self {
        Self { mode, nowait: false, want_value: false, tell_queued: false }
    }

    #[inline]
    fn flags(self) -> Flags {
        Flags::NOWAIT.when(self.nowait)
            | Flags::WANT_VALUE.when(self.want_value)
            | Flags::TELL_QUEUED.when(self.tell_queued)
    }

    #[inline]
    fn from_flags(mode: Mode, flags: Flags) -> Self {
        Self {
            mode,
            nowait: flags.contains(Flags::NOWAIT),
            want_value: flags.contains(Flags::WANT_VALUE),
            tell_queued: flags.contains(Flags::TELL_QUEUED),
        }
    }
}

/// A release or a downgrade (G8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lowering<'a> {
    pub lock: LockId,
    /// Names the hold, ordinary or inherited.
    pub token: Token,
    /// The mode to keep; none for a release.
    pub keep: Option<Mode>,
    /// Storage is whole again for this lock (B6).
    pub settled: bool,
    /// Answer with `Confirmed`.
    pub confirm: bool,
    pub value: Option<&'a Value>,
}

impl Lowering<'_> {
    const FLAGS: Flags = Flags::SETTLED.union(Flags::CONFIRM);
}

/// A hold that a client believes in, said again on a new connection (S4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restatement {
    pub lock: LockId,
    pub mode: Mode,
    pub token: Token,
    pub inherited_from: Option<SessionId>,
    /// An inherited hold that was downgraded as settled.
    pub settled: bool,
    /// An unanswered request on an ordinary hold. It shares the frame so that no grant can fall
    /// between the two.
    pub ask: Option<Ask>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardRequest<'a> {
    /// Take or upgrade a lock.
    Acquire(LockId, Ask),
    Lower(Lowering<'a>),
    /// Withdraw the ordinary request on a lock, or the claim that names this session.
    Cancel(LockId, Option<SessionId>),
    /// Take over a failed session's hold (B3).
    Claim {
        lock: LockId,
        from: SessionId,
        /// The mode to take if the server cannot know the orphan's.
        mode: Mode,
        tell_queued: bool,
    },
    /// Keep a hold from an earlier connection.
    Restate(Restatement),
    /// The sender has left marks of this failed session that none of its holds stands for.
    Unsettled(SessionId),
    /// All holds, requests and claims have been restated.
    Restated,
    Ping,
}

impl ShardRequest<'_> {
    #[inline]
    pub fn lock(&self) -> Option<LockId> {
        match *self {
            Self::Acquire(lock, _)
            | Self::Lower(Lowering { lock, .. })
            | Self::Cancel(lock, _)
            | Self::Claim { lock, .. }
            | Self::Restate(Restatement { lock, .. }) => Some(lock),
            Self::Unsettled(_) | Self::Restated | Self::Ping => None,
        }
    }
}

/// The two requests that make up nearly all traffic, in the short form that a plain lock needs.
/// Each is also a [`ShardRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlainRequest {
    Acquire(Mode),
    Release { token: Token, confirm: bool },
}

impl PlainRequest {
    #[inline(always)]
    pub fn decode(frame: &Frame) -> Option<Self> {
        Self::decode_as(frame, 0, 0)
    }

    /// For a frame with these bits added to its opcode, and a body of this length.
    #[inline(always)]
    pub(super) fn decode_as(frame: &Frame, bits: u8, body_bytes: usize) -> Option<Self> {
        let is = |opcode, flags| frame.has_shape(opcode as u8 | bits, body_bytes, flags);
        if is(Opcode::Acquire, Ask::FLAGS) {
            return frame.mode().ok().map(Self::Acquire);
        }
        is(Opcode::Release, Lowering::FLAGS).then(|| Self::Release {
            token: Token::new(frame.word.get()),
            confirm: frame.flags().contains(Flags::CONFIRM),
        })
    }
}

/// From a shard to a session. A `SessionId` beside a lock says that a claim or an inherited hold
/// is meant, and whose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardReply {
    /// Its range is that of the [`Ranged`](super::Ranged) around it.
    Granted(Grant),
    /// Of the grant that follows: the mode on some bytes, and whether they are unrecovered.
    Extent(LockId, Option<Mode>, bool),
    Refused(LockId, Option<SessionId>, Refusal),
    Queued(LockId, Option<SessionId>),
    /// A hold blocks a request for this mode (G4).
    Recall(LockId, Option<SessionId>, Mode),
    /// A recall for a request that did not stay to wait.
    Hint(LockId, Option<SessionId>, Mode),
    /// Of the modes that a hold was recalled for, requests still wait only for these.
    Awaited(LockId, Option<SessionId>, ModeSet),
    /// The release or downgrade that named this token has been dealt with.
    Confirmed(LockId, Token),
    /// Answers `Restated`.
    Ready,
    Pong,
    Inspection(Inspection),
}

pub(super) fn refusal_numbered(number: u16) -> Result<Refusal, Fault> {
    Refusal::ALL.into_iter().find(|&refusal| refusal as u16 == number).ok_or(Fault::Malformed)
}

/// A frame that names a lock, and in its word the failed session if a claim is meant.
fn about(opcode: Opcode, lock: LockId, from: Option<SessionId>) -> Frame {
    Frame::on(opcode, lock)
        .with_flags(Flags::INHERITED.when(from.is_some()))
        .with_word(from.map_or(0, SessionId::get))
}

fn session_in_word(frame: &Frame) -> Option<SessionId> {
    frame.flags().contains(Flags::INHERITED).then(|| SessionId::new(frame.word.get()))
}

fn session_in_body(body: &[u8]) -> Result<SessionId, Fault> {
    Ok(SessionId::new(u64::from_le_bytes(body.try_into().map_err(|_| Fault::Malformed)?)))
}

#[inline]
fn value_in_body(body: &[u8]) -> Result<Option<&Value>, Fault> {
    if body.is_empty() { Ok(None) } else { body.try_into().map(Some).map_err(|_| Fault::Malformed) }
}

#[inline(always)]
fn write_hold(frame: Frame, from: Option<SessionId>, value: Option<&Value>, output: &mut Vec<u8>) {
    match (from, value) {
        (Some(from), _) => frame.write_with(&from.get().to_le_bytes(), output),
        (None, Some(value)) => frame.write_with(value, output),
        (None, None) => frame.write(output),
    }
}

impl<'a> Message<'a> for ShardRequest<'a> {
    #[inline(always)]
    fn encode(&self, output: &mut Vec<u8>) {
        match *self {
            Self::Acquire(lock, ask) => Frame::on(Opcode::Acquire, lock)
                .with_mode(ask.mode)
                .with_flags(ask.flags())
                .write(output),
            Self::Lower(Lowering { lock, token, keep, settled, confirm, value }) => {
                let frame = match keep {
                    Some(mode) => Frame::on(Opcode::Downgrade, lock).with_mode(mode),
                    None => Frame::on(Opcode::Release, lock),
                };
                let flags = Flags::SETTLED.when(settled) | Flags::CONFIRM.when(confirm);
                write_hold(frame.with_word(token.get()).with_flags(flags), None, value, output);
            }
            Self::Cancel(lock, from) => about(Opcode::Cancel, lock, from).write(output),
            Self::Claim { lock, from, mode, tell_queued } => Frame::on(Opcode::Claim, lock)
                .with_mode(mode)
                .with_flags(Flags::TELL_QUEUED.when(tell_queued))
                .with_word(from.get())
                .write(output),
            Self::Restate(Restatement { lock, mode, token, inherited_from, settled, ask }) => {
                let flags = Flags::INHERITED.when(inherited_from.is_some())
                    | Flags::SETTLED.when(settled)
                    | ask.map_or(Flags::empty(), |ask| Flags::ASKING | ask.flags());
                let frame = Frame::on(Opcode::Restate, lock)
                    .with_mode(mode)
                    .with_flags(flags)
                    .with_detail(ask.map_or(0, |ask| ask.mode as u16))
                    .with_word(token.get());
                write_hold(frame, inherited_from, None, output);
            }
            Self::Unsettled(from) => {
                Frame::new(Opcode::Unsettled).with_word(from.get()).write(output)
            }
            Self::Restated => Frame::new(Opcode::Restated).write(output),
            Self::Ping => Frame::new(Opcode::Ping).write(output),
        }
    }

    #[inline(always)]
    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault> {
        let (lock, word) = (frame.lock(), frame.word.get());
        let bare = |allowed| match body {
            [] => frame.flags_within(allowed),
            _ => Err(Fault::Malformed),
        };
        Ok(match frame.opcode()? {
            Opcode::Acquire => {
                Self::Acquire(lock, Ask::from_flags(frame.mode()?, bare(Ask::FLAGS)?))
            }
            opcode @ (Opcode::Release | Opcode::Downgrade) => {
                let flags = frame.flags_within(Lowering::FLAGS)?;
                Self::Lower(Lowering {
                    lock,
                    token: Token::new(word),
                    keep: if opcode == Opcode::Downgrade { Some(frame.mode()?) } else { None },
                    settled: flags.contains(Flags::SETTLED),
                    confirm: flags.contains(Flags::CONFIRM),
                    value: value_in_body(body)?,
                })
            }
            Opcode::Cancel => {
                bare(Flags::INHERITED)?;
                Self::Cancel(lock, session_in_word(frame))
            }
            Opcode::Claim => Self::Claim {
                lock,
                from: SessionId::new(word),
                mode: frame.mode()?,
                tell_queued: !bare(Flags::TELL_QUEUED)?.is_empty(),
            },
            Opcode::Restate => {
                let (flags, inherited_from) = if frame.flags().contains(Flags::INHERITED) {
                    let flags = frame.flags_within(Flags::INHERITED | Flags::SETTLED)?;
                    (flags, Some(session_in_body(body)?))
                } else {
                    (bare(Flags::ASKING | Ask::FLAGS)?, None)
                };
                let asked =
                    flags.contains(Flags::ASKING).then(|| mode_numbered(frame.detail.get()));
                Self::Restate(Restatement {
                    lock,
                    mode: frame.mode()?,
                    token: Token::new(word),
                    inherited_from,
                    settled: flags.contains(Flags::SETTLED),
                    ask: asked.transpose()?.map(|mode| Ask::from_flags(mode, flags)),
                })
            }
            Opcode::Unsettled => {
                bare(Flags::empty()).and(Ok(Self::Unsettled(SessionId::new(word))))?
            }
            Opcode::Restated => bare(Flags::empty()).and(Ok(Self::Restated))?,
            Opcode::Ping => bare(Flags::empty()).and(Ok(Self::Ping))?,
            _ => return Err(Fault::UnknownOpcode),
        })
    }
}

impl Message<'_> for ShardReply {
    #[inline(always)]
    fn encode(&self, output: &mut Vec<u8>) {
        match *self {
            Self::Granted(ref grant) => {
                let flags = Flags::INHERITED.when(grant.inherited_from.is_some())
                    | Flags::UNRECOVERED.when(grant.unrecovered)
                    | Flags::UNVERIFIED.when(grant.unverified)
                    | Flags::SUSPECT.when(grant.suspect);
                let frame = Frame::on(Opcode::Granted, grant.lock)
                    .with_mode(grant.mode)
                    .with_flags(flags)
                    .with_word(grant.token.get());
                write_hold(frame, grant.inherited_from, grant.value.as_ref(), output);
            }
            Self::Extent(lock, mode, unrecovered) => Frame::on(Opcode::Extent, lock)
                .with_mode(mode.unwrap_or(Mode::Null))
                .with_detail(if mode.is_some() { 0 } else { Refusal::TooLate as u16 })
                .with_flags(Flags::UNRECOVERED.when(unrecovered))
                .write(output),
            Self::Refused(lock, from, refusal) => {
                about(Opcode::Refused, lock, from).with_detail(refusal as u16).write(output);
            }
            Self::Queued(lock, from) => about(Opcode::Queued, lock, from).write(output),
            Self::Recall(lock, from, wanted) => {
                about(Opcode::Recall, lock, from).with_mode(wanted).write(output);
            }
            Self::Hint(lock, from, wanted) => {
                let frame = about(Opcode::Recall, lock, from).with_mode(wanted);
                frame.with_flags(frame.flags() | Flags::UNAWAITED).write(output);
            }
            Self::Awaited(lock, from, modes) => {
                about(Opcode::Awaited, lock, from).with_detail(modes.bits().into()).write(output);
            }
            Self::Confirmed(lock, token) => {
                Frame::on(Opcode::Confirmed, lock).with_word(token.get()).write(output);
            }
            Self::Ready => Frame::new(Opcode::Ready).write(output),
            Self::Pong => Frame::new(Opcode::Pong).write(output),
            Self::Inspection(part) => part.encode(output),
        }
    }

    #[inline(always)]
    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        let (lock, flags, token) = (frame.lock(), frame.flags(), Token::new(frame.word.get()));
        Ok(match frame.opcode()? {
            Opcode::Granted => {
                let (inherited_from, value) = if flags.contains(Flags::INHERITED) {
                    (Some(session_in_body(body)?), None)
                } else {
                    (None, value_in_body(body)?.copied())
                };
                Self::Granted(Grant {
                    lock,
                    range: ByteRange::WHOLE,
                    mode: frame.mode()?,
                    token,
                    inherited_from,
                    unrecovered: flags.contains(Flags::UNRECOVERED),
                    unverified: flags.contains(Flags::UNVERIFIED),
                    suspect: flags.contains(Flags::SUSPECT),
                    value,
                })
            }
            Opcode::Extent => {
                let mode = Some(frame.mode()?).filter(|_| frame.detail == 0);
                Self::Extent(lock, mode, flags.contains(Flags::UNRECOVERED))
            }
            Opcode::Refused => {
                Self::Refused(lock, session_in_word(frame), refusal_numbered(frame.detail.get())?)
            }
            Opcode::Queued => Self::Queued(lock, session_in_word(frame)),
            Opcode::Recall if flags.contains(Flags::UNAWAITED) => {
                Self::Hint(lock, session_in_word(frame), frame.mode()?)
            }
            Opcode::Recall => Self::Recall(lock, session_in_word(frame), frame.mode()?),
            Opcode::Awaited => {
                let modes = ModeSet::from_bits(frame.detail.get() as u8);
                Self::Awaited(lock, session_in_word(frame), modes)
            }
            Opcode::Confirmed => Self::Confirmed(lock, token),
            Opcode::Ready => Self::Ready,
            Opcode::Pong => Self::Pong,
            _ => Self::Inspection(Inspection::decode(frame, body)?),
        })
    }
}
