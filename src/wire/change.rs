//! One change to a shard's locks, as it goes to a standby or into a saved table (R6, R7).
//!
//! Each sets or removes one thing, whatever was there. So a shard can describe its locks a few at
//! a time while they change. Sessions go by the shard's own small numbers for them.

use std::num::NonZeroU16;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::frame::{Flags, mode_numbered};
use super::{Fault, Frame, Message, Opcode};
use crate::model::{LockId, Mode, SessionId, Token, Value};

pub type MemberNumber = NonZeroU16;

bitflags::bitflags! {
    /// What a shard knows of a session that the record may not say.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Caveats: u8 {
        /// It has failed, and the table may lack its orphans (R3).
        const BLIND = 1 << 0;
        /// It has failed, and so has an heir (B7).
        const REPRIEVE = 1 << 1;
        /// It has marks that nobody can name (R4).
        const LOST = 1 << 2;
    }
}

/// Packed, since a standby keeps one for each lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub struct Holding {
    pub token: Token,
    pub member: MemberNumber,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiting {
    pub member: MemberNumber,
    pub mode: Mode,
    pub want_value: bool,
}

/// What one failure has left on a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remains {
    pub from: MemberNumber,
    pub marked: bool,
    /// Its mode, and whether it has had an heir.
    pub orphan: Option<(Mode, bool)>,
    pub heir: Option<Holding>,
    pub reprieved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Member(MemberNumber, SessionId, Caveats),
    Hold(LockId, Holding),
    NoHold(LockId, MemberNumber),
    /// In front of that member's request, or else at the back. It has none there yet.
    Waiter(LockId, Waiting, Option<MemberNumber>),
    NoWaiter(LockId, MemberNumber),
    NoWaiters(LockId),
    Remnant(LockId, Remains),
    NoRemnant(LockId, MemberNumber),
    Value(LockId, Option<&'a Value>),
}

/// The heir's mode and token are in the header.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RemnantBody {
    heir: U16,
    orphan_mode: u8,
    flags: u8,
}

const MARKED: u8 = 1 << 0;
const ORPHAN: u8 = 1 << 1;
const CLAIMED: u8 = 1 << 2;
const REPRIEVED: u8 = 1 << 3;

impl<'a> Message<'a> for Change<'a> {
    #[inline(always)]
    fn encode(&self, output: &mut Vec<u8>) {
        let about =
            |opcode, lock, member: MemberNumber| Frame::on(opcode, lock).with_detail(member.get());
        let frame = match *self {
            Self::Member(member, session, caveats) => {
                let mut frame = Frame::new(Opcode::Member).with_word(session.get());
                frame.mode = caveats.bits();
                frame.with_detail(member.get())
            }
            Self::Hold(lock, Holding { token, member, mode }) => {
                about(Opcode::Hold, lock, member).with_mode(mode).with_word(token.get())
            }
            Self::NoHold(lock, member) => about(Opcode::NoHold, lock, member),
            Self::Waiter(lock, Waiting { member, mode, want_value }, behind) => {
                about(Opcode::Waiter, lock, member)
                    .with_mode(mode)
                    .with_flags(Flags::WANT_VALUE.when(want_value))
                    .with_word(behind.map_or(0, MemberNumber::get).into())
            }
            Self::NoWaiter(lock, member) => about(Opcode::NoWaiter, lock, member),
            Self::NoWaiters(lock) => Frame::on(Opcode::NoWaiters, lock),
            Self::Remnant(lock, remains) => {
                return remains.write(about(Opcode::Remnant, lock, remains.from), output);
            }
            Self::NoRemnant(lock, from) => about(Opcode::NoRemnant, lock, from),
            Self::Value(lock, value) => {
                let body = value.map_or(&[][..], |value| value);
                return Frame::on(Opcode::Value, lock).write_with(body, output);
            }
        };
        frame.write(output);
    }

    #[inline(always)]
    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault> {
        let (lock, word) = (frame.lock(), frame.word.get());
        let member = MemberNumber::new(frame.detail.get()).ok_or(Fault::Malformed);
        Ok(match frame.opcode()? {
            Opcode::Member => {
                let caveats = Caveats::from_bits(frame.mode).ok_or(Fault::Malformed)?;
                Self::Member(member?, SessionId::new(word), caveats)
            }
            Opcode::Hold => Self::Hold(lock, Holding::read(frame, member?)?),
            Opcode::NoHold => Self::NoHold(lock, member?),
            Opcode::Waiter => {
                let want_value = frame.flags_within(Flags::WANT_VALUE)?.contains(Flags::WANT_VALUE);
                let waiting = Waiting { member: member?, mode: frame.mode()?, want_value };
                Self::Waiter(lock, waiting, MemberNumber::new(word as u16))
            }
            Opcode::NoWaiter => Self::NoWaiter(lock, member?),
            Opcode::NoWaiters => Self::NoWaiters(lock),
            Opcode::Remnant => Self::Remnant(lock, Remains::read(frame, member?, body)?),
            Opcode::NoRemnant => Self::NoRemnant(lock, member?),
            Opcode::Value if body.is_empty() => Self::Value(lock, None),
            Opcode::Value => Self::Value(lock, Some(body.try_into().or(Err(Fault::Malformed))?)),
            _ => return Err(Fault::UnknownOpcode),
        })
    }
}

impl Holding {
    #[inline]
    fn read(frame: &Frame, member: MemberNumber) -> Result<Self, Fault> {
        Ok(Self { token: Token::new(frame.word.get()), member, mode: frame.mode()? })
    }
}

impl Remains {
    fn write(self, mut frame: Frame, output: &mut Vec<u8>) {
        let (mode, claimed) = self.orphan.unwrap_or((Mode::Null, false));
        let bits = [
            (self.marked, MARKED),
            (self.orphan.is_some(), ORPHAN),
            (claimed, CLAIMED),
            (self.reprieved, REPRIEVED),
        ];
        let flags = bits.iter().filter(|(set, _)| *set).map(|(_, bit)| bit).sum();
        let mut body = RemnantBody { heir: U16::ZERO, orphan_mode: mode as u8, flags };
        if let Some(Holding { token, member, mode }) = self.heir {
            (frame, body.heir) =
                (frame.with_mode(mode).with_word(token.get()), member.get().into());
        }
        frame.write_with(body.as_bytes(), output);
    }

    fn read(frame: &Frame, from: MemberNumber, body: &[u8]) -> Result<Self, Fault> {
        let body = RemnantBody::ref_from_bytes(body).or(Err(Fault::Malformed))?;
        if body.flags & !(MARKED | ORPHAN | CLAIMED | REPRIEVED) != 0 {
            return Err(Fault::Malformed);
        }
        let has = |bit| body.flags & bit != 0;
        let heir = MemberNumber::new(body.heir.get()).map(|heir| Holding::read(frame, heir));
        let orphan = (mode_numbered(body.orphan_mode.into())?, has(CLAIMED));
        Ok(Self {
            from,
            marked: has(MARKED),
            orphan: has(ORPHAN).then_some(orphan),
            heir: heir.transpose()?,
            reprieved: has(REPRIEVED),
        })
    }
}
