//! What a session and the control thread say to each other.

use super::frame::Flags;
use super::locking::refusal_numbered;
use super::{Fault, Frame, MemberNews, Message, Opcode};
use crate::model::{Address, Backup, NodeId, Refusal, SessionId};

/// What a backup says about a failed session once its claims are answered (B4).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Its mirror is unbroken, and it has claimed all that it has data for.
    Done,
    /// It cannot vouch for the rest.
    GiveUp,
}

/// A server's word that its record's count of writes has durably got this far in its epoch. Shown
/// to a server whose record has not, it proves that one an old copy (R8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub writes: u64,
    pub seal: u64,
}

impl Receipt {
    pub const NONE: Self = Self { writes: 0, seal: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlRequest {
    /// Renew the lease. The answer repeats the number.
    Heartbeat(u64),
    /// With the number of this naming, or 0 (B8).
    SetBackup(Backup, u64),
    Conclude(SessionId, Verdict),
    /// End the session with no recovery.
    Close,
    /// Fail the session now.
    Abandon,
    /// The backup that was last confirmed, for the server to hold against its record (R8).
    HasBackup(Backup),
}

impl Message<'_> for ControlRequest {
    fn encode(&self, output: &mut Vec<u8>) {
        let (opcode, word) = match *self {
            Self::Heartbeat(stamp) => (Opcode::Heartbeat, stamp),
            Self::SetBackup(backup, naming) => {
                let frame = Frame::new(Opcode::SetBackup).with_word(backup.to_word());
                return frame.with_id(naming.into()).write(output);
            }
            Self::Conclude(session, Verdict::Done) => (Opcode::Done, session.get()),
            Self::Conclude(session, Verdict::GiveUp) => (Opcode::GiveUp, session.get()),
            Self::Close => (Opcode::Close, 0),
            Self::Abandon => (Opcode::Abandon, 0),
            Self::HasBackup(backup) => (Opcode::HasBackup, backup.to_word()),
        };
        Frame::new(opcode).with_word(word).write(output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        let word = frame.word.get();
        let request = match frame.opcode()? {
            Opcode::Heartbeat => Self::Heartbeat(word),
            Opcode::SetBackup => Self::SetBackup(
                Backup::from_word(word).ok_or(Fault::Malformed)?,
                frame.id.get() as u64,
            ),
            Opcode::Done => Self::Conclude(SessionId::new(word), Verdict::Done),
            Opcode::GiveUp => Self::Conclude(SessionId::new(word), Verdict::GiveUp),
            Opcode::Close => Self::Close,
            Opcode::Abandon => Self::Abandon,
            Opcode::HasBackup => Self::HasBackup(Backup::from_word(word).ok_or(Fault::Malformed)?),
            _ => return Err(Fault::UnknownOpcode),
        };
        frame.flags_within(Flags::empty())?;
        if body.is_empty() { Ok(request) } else { Err(Fault::Malformed) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ControlReply {
    /// The heartbeat with this number renewed the lease.
    Renewed(u64),
    /// A heartbeat arrived, but the session is being evicted or is ending.
    NotRenewed {
        is_own_verdict: bool,
    },
    /// The change of backup is durable.
    BackupSet(Backup),
    /// A verdict on this session is durable, or was refused.
    Concluded(SessionId, Verdict, Result<(), Refusal>),
    Closed,
    Failed,
    /// A session that named this node as its backup has failed (B1), with that naming's number or 0.
    NodeFailed(SessionId, NodeId, u64),
    /// The server cannot name the locks that this session's failure marked (R4).
    KnowledgeLost(SessionId, NodeId),
    Recorded(Receipt),
    /// Where to keep a lookout (R5). Empty once no standby is linked.
    Standby(Vec<Address>),
    Members(MemberNews),
}

impl Message<'_> for ControlReply {
    fn encode(&self, output: &mut Vec<u8>) {
        let about = |opcode, session: SessionId| Frame::new(opcode).with_word(session.get());
        let frame = match *self {
            Self::Renewed(stamp) => Frame::new(Opcode::Renewed).with_word(stamp),
            Self::NotRenewed { is_own_verdict } => {
                Frame::new(Opcode::NotRenewed).with_detail(is_own_verdict.into())
            }
            Self::BackupSet(backup) => Frame::new(Opcode::BackupSet).with_word(backup.to_word()),
            Self::Concluded(session, verdict, result) => {
                let refusal = result.err().map_or(0, |refusal| refusal as u16);
                let mut frame = about(Opcode::Concluded, session).with_detail(refusal);
                frame.mode = verdict as u8;
                frame
            }
            Self::Closed => Frame::new(Opcode::Closed),
            Self::Failed => Frame::new(Opcode::Failed),
            Self::Members(ref news) => return news.encode(output),
            Self::NodeFailed(session, node, naming) => about(Opcode::NodeFailed, session)
                .with_id(u128::from(naming) << 64 | u128::from(node)),
            Self::KnowledgeLost(session, node) => {
                about(Opcode::KnowledgeLost, session).with_id(node.into())
            }
            Self::Recorded(Receipt { writes, seal }) => {
                Frame::new(Opcode::Recorded).with_word(writes).with_id(seal.into())
            }
            Self::Standby(ref addresses) => {
                let urls = Address::join(addresses);
                return Frame::new(Opcode::Standby).write_with(urls.as_bytes(), output);
            }
        };
        frame.write(output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        let word = frame.word.get();
        let (session, node) = (SessionId::new(word), frame.id.get() as NodeId);
        Ok(match frame.opcode()? {
            Opcode::Renewed => Self::Renewed(word),
            Opcode::NotRenewed => Self::NotRenewed { is_own_verdict: frame.detail.get() & 1 != 0 },
            Opcode::BackupSet => Self::BackupSet(Backup::from_word(word).ok_or(Fault::Malformed)?),
            Opcode::Concluded => {
                let verdict = if frame.mode == 0 { Verdict::Done } else { Verdict::GiveUp };
                let result = match frame.detail.get() {
                    0 => Ok(()),
                    number => Err(refusal_numbered(number)?),
                };
                Self::Concluded(session, verdict, result)
            }
            Opcode::Closed => Self::Closed,
            Opcode::Failed => Self::Failed,
            Opcode::NodeFailed => Self::NodeFailed(session, node, (frame.id.get() >> 64) as u64),
            Opcode::KnowledgeLost => Self::KnowledgeLost(session, node),
            Opcode::Recorded => {
                Self::Recorded(Receipt { writes: word, seal: frame.id.get() as u64 })
            }
            Opcode::Standby => Self::Standby(Address::split(&String::from_utf8_lossy(body))),
            _ => Self::Members(MemberNews::decode(frame, body)?),
        })
    }
}
