//! What [`Features::MEMBERS`](super::Features::MEMBERS) adds: who is there, and who is at a lock.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::frame::Flags;
use super::{Fault, Frame, Message, Opcode};
use crate::model::limits::{LOCK_NAME_BYTES_MAX, PUBLISHED_BYTES_MAX};
use crate::model::{Backup, ByteRange, Label, LockId, Member, NodeId, Party, SessionId};

/// From a session to control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberRequest<'a> {
    Publish(&'a [u8]),
    /// Answered by every member, unless the connection watches already, and then by `Listed`.
    List {
        watch: bool,
    },
}

impl<'a> Message<'a> for MemberRequest<'a> {
    fn encode(&self, output: &mut Vec<u8>) {
        match *self {
            Self::Publish(bytes) => Frame::new(Opcode::Publish).write_with(bytes, output),
            Self::List { watch } => {
                Frame::new(Opcode::List).with_detail(watch.into()).write(output)
            }
        }
    }

    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault> {
        let request = match frame.opcode()? {
            Opcode::Publish if body.len() <= PUBLISHED_BYTES_MAX => Self::Publish(body),
            Opcode::List if body.is_empty() => Self::List { watch: frame.detail.get() & 1 == 1 },
            Opcode::Publish | Opcode::List => return Err(Fault::Malformed),
            _ => return Err(Fault::UnknownOpcode),
        };
        frame.flags_within(Flags::empty()).and(Ok(request))
    }
}

/// From control to a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberNews {
    /// `is_back` is false until a recorded session has said what it publishes to this server.
    Member {
        member: Member,
        is_back: bool,
    },
    Left(SessionId, NodeId),
    Listed,
    /// The session that this one's backup has, if any.
    BackupSession(NodeId, Option<SessionId>),
}

impl Message<'_> for MemberNews {
    fn encode(&self, output: &mut Vec<u8>) {
        let about = |opcode, session: u64, node: NodeId| {
            Frame::new(opcode).with_word(session).with_id(node.into())
        };
        match *self {
            Self::Member { ref member, is_back } => {
                let Member { node, session, backup, naming, ref label, ref published, .. } =
                    *member;
                let mut frame = about(Opcode::Present, session.get(), node)
                    .with_id(u128::from(backup.to_word()) << 64 | u128::from(node))
                    .with_detail(label.len() as u16);
                frame.mode = u8::from(!is_back) | u8::from(member.is_being_recovered) << 1;
                let body = [&naming.to_le_bytes(), label.as_bytes(), published];
                frame.write_with(&body.concat(), output);
            }
            Self::Left(session, node) => about(Opcode::Left, session.get(), node).write(output),
            Self::Listed => Frame::new(Opcode::Listed).write(output),
            Self::BackupSession(node, session) => {
                about(Opcode::BackupSession, session.map_or(0, SessionId::get), node).write(output);
            }
        }
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        let (session, node) = (SessionId::new(frame.word.get()), frame.id.get() as NodeId);
        Ok(match frame.opcode()? {
            Opcode::Present => {
                let backup =
                    Backup::from_word((frame.id.get() >> 64) as u64).ok_or(Fault::Malformed)?;
                let (naming, body) = U64::read_from_prefix(body).or(Err(Fault::Malformed))?;
                let (naming, is_being_recovered) = (naming.get(), frame.mode & 2 != 0);
                let (label, published) =
                    body.split_at_checked(frame.detail.get().into()).ok_or(Fault::Malformed)?;
                let (label, published) = (Label::new(label).as_str().into(), published.into());
                let member =
                    Member { node, session, backup, naming, is_being_recovered, label, published };
                Self::Member { member, is_back: frame.mode & 1 == 0 }
            }
            Opcode::Left => Self::Left(session, node),
            Opcode::Listed => Self::Listed,
            Opcode::BackupSession => {
                Self::BackupSession(node, (frame.word != 0).then_some(session))
            }
            _ => return Err(Fault::UnknownOpcode),
        })
    }
}

/// From a session to a shard. Neither changes a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockRemark<'a> {
    /// The lock is the one that this name is hashed to, so nobody can give another a false name.
    Name(&'a str),
    /// Answered by a `Party` for each holder and waiter, and then by `Inspected`.
    Inspect(LockId),
}

impl<'a> Message<'a> for LockRemark<'a> {
    fn encode(&self, output: &mut Vec<u8>) {
        match *self {
            Self::Name(name) => Frame::new(Opcode::Name).write_with(name.as_bytes(), output),
            Self::Inspect(lock) => Frame::on(Opcode::Inspect, lock).write(output),
        }
    }

    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault> {
        let remark = match frame.opcode()? {
            Opcode::Name if body.len() <= LOCK_NAME_BYTES_MAX => {
                Self::Name(str::from_utf8(body).or(Err(Fault::Malformed))?)
            }
            Opcode::Inspect if body.is_empty() => Self::Inspect(frame.lock()),
            Opcode::Name | Opcode::Inspect => return Err(Fault::Malformed),
            _ => return Err(Fault::UnknownOpcode),
        };
        frame.flags_within(Flags::empty()).and(Ok(remark))
    }
}

/// A shard's answer to `Inspect`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inspection {
    Holder(Party),
    Waiter(Party),
    End { holders: u32, waiters: u32 },
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PartyId {
    inherited_from: U64,
    node: U32,
    reserved: U32,
}

impl Message<'_> for Inspection {
    fn encode(&self, output: &mut Vec<u8>) {
        let frame = match *self {
            Self::Holder(party) | Self::Waiter(party) => {
                let id = PartyId {
                    inherited_from: party.inherited_from.map_or(0, SessionId::get).into(),
                    node: party.node.into(),
                    reserved: U32::ZERO,
                };
                Frame::new(Opcode::Party)
                    .with_mode(party.mode)
                    .with_detail(matches!(self, Self::Waiter(_)).into())
                    .with_word(party.session.get())
                    .with_id(u128::from_le_bytes(zerocopy::transmute!(id)))
            }
            Self::End { holders, waiters } => {
                Frame::new(Opcode::Inspected).with_word(holders.into()).with_id(waiters.into())
            }
        };
        frame.write(output);
    }

    fn decode(frame: &Frame, _: &[u8]) -> Result<Self, Fault> {
        Ok(match frame.opcode()? {
            Opcode::Party => {
                let id: PartyId = zerocopy::transmute!(frame.id);
                let party = Party {
                    node: id.node.get(),
                    session: SessionId::new(frame.word.get()),
                    mode: frame.mode()?,
                    range: ByteRange::WHOLE,
                    inherited_from: (id.inherited_from != 0)
                        .then(|| SessionId::new(id.inherited_from.get())),
                };
                if frame.detail.get() & 1 == 0 { Self::Holder(party) } else { Self::Waiter(party) }
            }
            Opcode::Inspected => {
                Self::End { holders: frame.word.get() as u32, waiters: frame.id.get() as u32 }
            }
            _ => return Err(Fault::UnknownOpcode),
        })
    }
}
