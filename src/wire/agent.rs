//! What the stand-in for libdlm and `heirlock agent` say to each other, a packet at a time.
//!
//! A connection serves one *handle*, an open lockspace. The library numbers handles and locks, and
//! every call states an end, so it can repeat those that a restarted agent has left unanswered.
//! A program keeps its library while the agent is upgraded, so these packets never change.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::model::{Mode, NodeId, Value};

pub const DIRECTORY_VARIABLE: &str = "HEIRLOCK_AGENT_DIR";
pub const DIRECTORY_DEFAULT: &str = "/run/heirlock-agent";
pub const SOCKET_FILE: &str = "socket";
/// Each handle locks the byte at its number, which shows a restarted agent that it is still open.
pub const HANDLES_FILE: &str = "handles";
pub const HANDLE_MAX: Handle = 1 << 62;

/// Of a lockspace or a resource.
pub const NAME_BYTES_MAX: usize = 64;
pub const PACKET_BYTES_MAX: usize = size_of::<Header>() + NAME_BYTES_MAX;

/// The statuses that libdlm has besides `errno`'s.
pub const ECANCEL: i32 = 0x10001;
pub const EUNLOCK: i32 = 0x10002;

/// Stands for an invalid value block, since no frame makes one so.
pub const INVALID_VALUE: Value = *b"heirlock: the value is not valid";

pub type Handle = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Existing,
    Create,
    CreateNew,
    /// Of a handle that an earlier agent knew.
    Again,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    /// The first on a connection.
    Open { handle: Handle, lockspace: String, how: Opening },
    /// Of this host's orphans: those of one process, or with 0 all.
    Purge { node: NodeId, pid: u32 },
    /// Of the lockspace.
    Release { force: bool },
    /// `id` is not 0.
    OnLock { id: u32, resource: Vec<u8>, action: Action },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A new lock, or a conversion.
    Lock(Terms),
    Adopt {
        mode: Mode,
        is_persistent: bool,
    },
    /// It has no answer of its own.
    Cancel,
    Unlock {
        value: Option<Value>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub mode: Mode,
    pub is_persistent: bool,
    pub nowait: bool,
    pub reads_value: bool,
    /// To write, if the lock is lowered from PW or EX.
    pub value: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// Answers the call on a lock, or with `id` 0 that on the handle. `status` is 0 or an `errno`.
    Done { id: u32, status: i32, value: Option<Value> },
    /// Someone waits for the lock.
    Blocks { id: u32 },
}

#[derive(Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Header {
    kind: u8,
    /// A mode, or an [`Opening`].
    detail: u8,
    flags: u8,
    reserved: u8,
    id: U32,
    number: U64,
    value: Value,
}

const OPEN: u8 = 1;
const PURGE: u8 = 2;
const RELEASE: u8 = 3;
const LOCK: u8 = 4;
const ADOPT: u8 = 5;
const CANCEL: u8 = 6;
const UNLOCK: u8 = 7;
const DONE: u8 = 0x41;
const BLOCKS: u8 = 0x42;

const HAS_VALUE: u8 = 1;
const PERSISTENT: u8 = 2;
const NOWAIT: u8 = 4;
const READS_VALUE: u8 = 8;
const FORCE: u8 = 16;

impl Header {
    fn new(kind: u8, id: u32, number: u64) -> Self {
        Self { kind, id: id.into(), number: number.into(), ..Self::default() }
    }

    fn with(self, flag: u8, is_set: bool) -> Self {
        Self { flags: self.flags | if is_set { flag } else { 0 }, ..self }
    }

    fn with_value(self, value: Option<Value>) -> Self {
        Self { value: value.unwrap_or_default(), ..self }.with(HAS_VALUE, value.is_some())
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn value(&self) -> Option<Value> {
        self.has(HAS_VALUE).then_some(self.value)
    }
}

/// It becomes the name of a directory, and part of each lock's name.
pub fn is_lockspace_name(name: &str) -> bool {
    (1..=NAME_BYTES_MAX).contains(&name.len())
        && !name.starts_with('.')
        && !name.contains(|it: char| it == '/' || it.is_control())
}

impl Call {
    pub fn encode(&self) -> Vec<u8> {
        let (header, name) = match *self {
            Self::Open { handle, ref lockspace, how } => {
                (Header { detail: how as u8, ..Header::new(OPEN, 0, handle) }, lockspace.as_bytes())
            }
            Self::Purge { node, pid } => (Header::new(PURGE, pid, node.into()), &[][..]),
            Self::Release { force } => (Header::new(RELEASE, 0, 0).with(FORCE, force), &[][..]),
            Self::OnLock { id, ref resource, action } => (action.header(id), &resource[..]),
        };
        [header.as_bytes(), name].concat()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let (header, name) = Header::read_from_prefix(packet).ok()?;
        let (id, number) = (header.id.get(), header.number.get());
        Some(match header.kind {
            OPEN => {
                let hows = [Opening::Existing, Opening::Create, Opening::CreateNew, Opening::Again];
                Self::Open {
                    handle: (1..=HANDLE_MAX).contains(&number).then_some(number)?,
                    lockspace: str::from_utf8(name).ok().filter(|it| is_lockspace_name(it))?.into(),
                    how: *hows.get(usize::from(header.detail))?,
                }
            }
            PURGE => Self::Purge { node: number.try_into().ok()?, pid: id },
            RELEASE => Self::Release { force: header.has(FORCE) },
            _ if id == 0 || name.len() > NAME_BYTES_MAX => return None,
            _ => Self::OnLock { id, resource: name.into(), action: Action::decode(&header)? },
        })
    }
}

impl Action {
    fn header(self, id: u32) -> Header {
        let in_mode = |kind, mode: Mode| Header { detail: mode as u8, ..Header::new(kind, id, 0) };
        match self {
            Self::Lock(terms) => in_mode(LOCK, terms.mode)
                .with(PERSISTENT, terms.is_persistent)
                .with(NOWAIT, terms.nowait)
                .with(READS_VALUE, terms.reads_value)
                .with_value(terms.value),
            Self::Adopt { mode, is_persistent } => {
                in_mode(ADOPT, mode).with(PERSISTENT, is_persistent)
            }
            Self::Cancel => Header::new(CANCEL, id, 0),
            Self::Unlock { value } => Header::new(UNLOCK, id, 0).with_value(value),
        }
    }

    fn decode(header: &Header) -> Option<Self> {
        let mode = *Mode::ALL.get(usize::from(header.detail))?;
        let (is_persistent, value) = (header.has(PERSISTENT), header.value());
        Some(match header.kind {
            LOCK => {
                let (nowait, reads_value) = (header.has(NOWAIT), header.has(READS_VALUE));
                Self::Lock(Terms { mode, is_persistent, nowait, reads_value, value })
            }
            ADOPT => Self::Adopt { mode, is_persistent },
            CANCEL => Self::Cancel,
            UNLOCK => Self::Unlock { value },
            _ => return None,
        })
    }
}

impl Reply {
    pub fn status(id: u32, status: i32) -> Self {
        Self::Done { id, status, value: None }
    }

    pub fn encode(self) -> Vec<u8> {
        let header = match self {
            Self::Done { id, status, value } => {
                Header::new(DONE, id, status.cast_unsigned().into()).with_value(value)
            }
            Self::Blocks { id } => Header::new(BLOCKS, id, 0),
        };
        header.as_bytes().into()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let header = Header::read_from_bytes(packet).ok()?;
        let (id, status) = (header.id.get(), header.number.get().try_into().ok()?);
        match header.kind {
            DONE => Some(Self::Done { id, status, value: header.value() }),
            BLOCKS => Some(Self::Blocks { id }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packets_stay_as_they_are() {
        let (mode, value) = (Mode::ProtectedWrite, Some([9; 32]));
        let terms = Terms { mode, is_persistent: true, nowait: true, reads_value: true, value };
        let on_lock = |action| Call::OnLock { id: 7, resource: b"r".into(), action };
        let open = Call::Open { handle: 5, lockspace: "s".into(), how: Opening::CreateNew };
        let packet =
            |start: [u8; 9], value, name: &[u8]| [&start[..], &[0; 7], &[value; 32], name].concat();
        let adopt = Action::Adopt { mode, is_persistent: true };
        for (call, bytes) in [
            (open, packet([1, 2, 0, 0, 0, 0, 0, 0, 5], 0, b"s")),
            (Call::Purge { node: 3, pid: 8 }, packet([2, 0, 0, 0, 8, 0, 0, 0, 3], 0, b"")),
            (Call::Release { force: true }, packet([3, 0, 16, 0, 0, 0, 0, 0, 0], 0, b"")),
            (on_lock(Action::Lock(terms)), packet([4, 4, 15, 0, 7, 0, 0, 0, 0], 9, b"r")),
            (on_lock(adopt), packet([5, 4, 2, 0, 7, 0, 0, 0, 0], 0, b"r")),
            (on_lock(Action::Cancel), packet([6, 0, 0, 0, 7, 0, 0, 0, 0], 0, b"r")),
            (on_lock(Action::Unlock { value }), packet([7, 0, 1, 0, 7, 0, 0, 0, 0], 9, b"r")),
        ] {
            assert_eq!((call.encode(), Call::decode(&bytes)), (bytes, Some(call)));
        }
        let done = Reply::Done { id: 7, status: 11, value };
        for (reply, bytes) in [
            (done, packet([0x41, 0, 1, 0, 7, 0, 0, 0, 11], 9, b"")),
            (Reply::Blocks { id: 7 }, packet([0x42, 0, 0, 0, 7, 0, 0, 0, 0], 0, b"")),
        ] {
            assert_eq!((reply.encode(), Reply::decode(&bytes)), (bytes, Some(reply)));
        }
    }
}
