//! The first frame in each direction.

use std::time::Duration;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Fault, Frame, Message, Opcode, Receipt};
use crate::auth::Scope;
use crate::model::limits::SHARDS_MAX;
use crate::model::{
    Backup, ClusterId, Epoch, Label, Life, NodeId, Refusal, SessionId, SpaceName, Token,
};

const VERSION: u16 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"HEIRLOCK");

bitflags::bitflags! {
    /// Additions to the protocol. A client offers them, and a server returns those that it accepts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u64 {
        /// On a control connection: `Recorded`, `HasBackup`, and a receipt in the `Hello` (R8).
        const HISTORY = 1 << 0;
        /// On a control connection: `Standby`, which says where to keep a lookout (R5).
        const LOOKOUT = 1 << 1;
        /// On a shard connection: hints, and `Awaited` (G4).
        const AWAITED = 1 << 2;
        /// On either: labels, namings, bans, and the frames in `members.rs`.
        const MEMBERS = 1 << 3;
        /// On any: a server names its cluster and its trouble when it turns a client away, heeds the
        /// cluster that a join names (R9), and says `unknown-session` (B3).
        const REASONS = 1 << 4;
        /// On a shard connection: frames about ranges, and `Extent` (X1).
        const RANGES = 1 << 5;
        /// On any: the `Hello` names a space, and this in the `Welcome` confirms it (T1).
        const SPACES = 1 << 6;
        /// On any, with keys: TLS. The `Challenge` accepts it, and no `Welcome` repeats it.
        const ENCRYPTION = 1 << 7;
    }
}

impl Features {
    /// How to refuse whoever names a session that there has never been. Either leaves its copies alone.
    pub fn unknown_session(self) -> Refusal {
        if self.contains(Self::REASONS) { Refusal::UnknownSession } else { Refusal::NotBackup }
    }
}

/// Which of a server's threads a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Control,
    Shard(usize),
}

impl Route {
    /// Zero for control, then the shards in order.
    pub fn number(self) -> usize {
        match self {
            Self::Control => 0,
            Self::Shard(index) => index + 1,
        }
    }

    pub fn numbered(number: usize) -> Self {
        number.checked_sub(1).map_or(Self::Control, Self::Shard)
    }
}

/// What a client wants from a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Start a session. Repeating it with the same key finds the same session.
    Join {
        /// The node, or zero for a temporary one.
        node: NodeId,
        /// A random number that the session's later connections repeat.
        key: u64,
        backup: Backup,
        lease: Duration,
        /// How long it may leave a recall unanswered before it is evicted.
        recall_timeout: Option<Duration>,
    },
    Attach {
        session: SessionId,
        node: NodeId,
        /// The key that it joined with.
        key: u64,
        cluster: ClusterId,
        /// The highest epoch that it has seen.
        epoch: Epoch,
        /// To a shard: the highest token that it has had from there.
        seen: Token,
    },
    Operator,
    /// An operator who gives no order.
    Observer,
    /// Ask any server about the spaces and the servers, and perhaps change them.
    Steward {
        may_order: bool,
    },
    /// Follow the server that is active in this epoch (R7).
    Standby {
        life: Life,
        epoch: Epoch,
    },
    /// Wait at a standby for word of the next active server (R5).
    Lookout {
        node: NodeId,
        cluster: ClusterId,
    },
}

impl Role {
    pub fn scope(self) -> Scope {
        match self {
            Self::Join { node: 0, .. } => Scope::Temporary,
            Self::Join { node, .. } => Scope::Node(node),
            Self::Attach { node, .. } | Self::Lookout { node, .. } => Scope::of_member(node),
            Self::Operator | Self::Steward { may_order: true } => Scope::Operator,
            Self::Observer | Self::Steward { may_order: false } => Scope::Observer,
            Self::Standby { .. } => Scope::Cluster,
        }
    }
}

/// A client's first frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub route: Route,
    pub role: Role,
    pub features: Features,
    /// To attach with [`Features::HISTORY`]: the last one that it has had in its epoch.
    pub receipt: Receipt,
    /// To control, with [`Features::MEMBERS`].
    pub label: Label,
    /// To join, with [`Features::REASONS`]: the only cluster that will do, or zero.
    pub tie: ClusterId,
    pub space: SpaceName,
}

impl Hello {
    /// It offers no feature.
    pub const fn new(route: Route, role: Role) -> Self {
        Self {
            route,
            role,
            features: Features::empty(),
            receipt: Receipt::NONE,
            label: Label::NONE,
            tie: 0,
            space: SpaceName::DEFAULT,
        }
    }

    #[must_use]
    pub fn within(mut self, space: SpaceName) -> Self {
        self.features.set(Features::SPACES, !space.is_default());
        Self { space, ..self }
    }

    /// The space whose key it takes. No tenant's key will do for a server.
    pub fn key_space(&self) -> SpaceName {
        if matches!(self.role, Role::Standby { .. }) { SpaceName::DEFAULT } else { self.space }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct HelloBody {
    version: U16,
    reserved: U16,
    node: U32,
    features: U64,
    key: U64,
    session: U64,
    epoch: U64,
    seen: U64,
    backup: U64,
    lease_ms: U32,
    recall_timeout_ms: U32,
}

const JOIN: u8 = 0;
const ATTACH: u8 = 1;
const OPERATOR: u8 = 2;
const STANDBY: u8 = 3;
const LOOKOUT: u8 = 4;
const OBSERVER: u8 = 5;
const STEWARD: u8 = 6;
const ORDERING_STEWARD: u8 = 7;
/// Added to the role in any space but `default`. A server that knows no spaces then refuses the
/// `Hello`, where it would otherwise start a session in the wrong one.
const NAMED: u8 = 0x80;

fn check_opening(frame: &Frame, opcode: Opcode) -> Result<(), Fault> {
    let expected = frame.opcode() == Ok(opcode) && frame.word == MAGIC;
    if expected { Ok(()) } else { Err(Fault::NotHeirlock) }
}

/// Rounds up: a server must never count a shorter time than its client does.
fn milliseconds(duration: Duration) -> U32 {
    u32::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX).into()
}

impl Message<'_> for Hello {
    fn encode(&self, output: &mut Vec<u8>) {
        let route = self.route.number() as u16;
        let mut frame = Frame::new(Opcode::Hello).with_word(MAGIC).with_detail(route);
        let mut body = HelloBody { version: VERSION.into(), ..HelloBody::new_zeroed() };
        body.features = self.features.bits().into();
        match self.role {
            Role::Join { node, key, backup, lease, recall_timeout } => {
                (frame.mode, frame.id) = (JOIN, self.tie.into());
                body.node = node.into();
                body.key = key.into();
                body.backup = backup.to_word().into();
                body.lease_ms = milliseconds(lease);
                body.recall_timeout_ms = milliseconds(recall_timeout.unwrap_or_default());
            }
            Role::Attach { session, node, key, cluster, epoch, seen } => {
                body.node = node.into();
                frame.mode = ATTACH;
                frame.id = cluster.into();
                body.session = session.get().into();
                body.key = key.into();
                body.epoch = epoch.into();
                body.seen = seen.get().into();
            }
            Role::Operator => frame.mode = OPERATOR,
            Role::Observer => frame.mode = OBSERVER,
            Role::Steward { may_order: false } => frame.mode = STEWARD,
            Role::Steward { may_order: true } => frame.mode = ORDERING_STEWARD,
            Role::Standby { life, epoch } => {
                (frame.mode, body.key, body.epoch) = (STANDBY, life.into(), epoch.into());
            }
            Role::Lookout { node, cluster } => {
                (frame.mode, body.node, frame.id) = (LOOKOUT, node.into(), cluster.into());
            }
        }
        let receipt = [self.receipt.writes, self.receipt.seal].map(U64::new);
        let label = self.label.as_str().as_bytes();
        let space = self.space.as_str().as_bytes();
        let lengths = [[label.len() as u8], [space.len() as u8]];
        let parts = [body.as_bytes(), receipt.as_bytes(), &lengths[0], label, &lengths[1], space];
        let used = match (self.receipt, label) {
            _ if !self.space.is_default() => parts.len(),
            (Receipt::NONE, []) => 1,
            (_, []) => 2,
            _ => 4,
        };
        frame.mode |= if self.space.is_default() { 0 } else { NAMED };
        frame.write_with(&parts[..used].concat(), output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        check_opening(frame, Opcode::Hello)?;
        // A later version may append fields; it learns from the `Welcome` that they were ignored.
        let (body, rest) = HelloBody::ref_from_prefix(body).map_err(|_| Fault::Malformed)?;
        if body.version < VERSION {
            return Err(Fault::Version);
        }
        let duration = |milliseconds: U32| Duration::from_millis(milliseconds.get().into());
        let role = match frame.mode & !NAMED {
            JOIN => Role::Join {
                node: body.node.get(),
                key: body.key.get(),
                backup: Backup::from_word(body.backup.get()).ok_or(Fault::Malformed)?,
                lease: duration(body.lease_ms),
                recall_timeout: Some(duration(body.recall_timeout_ms)).filter(|t| !t.is_zero()),
            },
            ATTACH => Role::Attach {
                session: SessionId::new(body.session.get()),
                node: body.node.get(),
                key: body.key.get(),
                cluster: frame.id.get(),
                epoch: body.epoch.get(),
                seen: Token::new(body.seen.get()),
            },
            OPERATOR => Role::Operator,
            OBSERVER => Role::Observer,
            STEWARD => Role::Steward { may_order: false },
            ORDERING_STEWARD => Role::Steward { may_order: true },
            STANDBY => Role::Standby { life: body.key.get(), epoch: body.epoch.get() },
            LOOKOUT => Role::Lookout { node: body.node.get(), cluster: frame.id.get() },
            _ => return Err(Fault::Malformed),
        };
        let features = Features::from_bits_truncate(body.features.get());
        let receipt = match <[U64; 2]>::ref_from_prefix(rest) {
            Ok(([writes, seal], _)) if features.contains(Features::HISTORY) => {
                Receipt { writes: writes.get(), seal: seal.get() }
            }
            _ => Receipt::NONE,
        };
        let label = match rest.get(size_of::<[U64; 2]>()..) {
            Some([length, rest @ ..]) if features.contains(Features::MEMBERS) => {
                Label::new(rest.get(..usize::from(*length)).ok_or(Fault::Malformed)?)
            }
            _ => Label::NONE,
        };
        let route = Route::numbered(frame.detail.get().into());
        let space = match frame.mode & NAMED {
            0 => SpaceName::DEFAULT,
            _ => space_after_label(rest).ok_or(Fault::Malformed)?,
        };
        let is_tied = matches!(role, Role::Join { .. }) && features.contains(Features::REASONS);
        let tie = if is_tied { frame.id.get() } else { 0 };
        Ok(Self { route, role, features, receipt, label, tie, space })
    }
}

/// `rest` starts with the receipt.
fn space_after_label(rest: &[u8]) -> Option<SpaceName> {
    let (&length, rest) = rest.get(size_of::<[U64; 2]>()..)?.split_first()?;
    let (&length, rest) = rest.get(length.into()..)?.split_first()?;
    str::from_utf8(rest.get(..length.into())?).ok()?.parse().ok()
}

/// What a server with keys and its client say between the [`Hello`] and its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credential<'a> {
    /// From the server.
    Challenge(&'a [u8]),
    /// From the client, and then from the server.
    Proof(&'a [u8]),
}

impl<'a> Message<'a> for Credential<'a> {
    fn encode(&self, output: &mut Vec<u8>) {
        match self {
            Self::Challenge(body) => Frame::new(Opcode::Challenge).write_with(body, output),
            Self::Proof(body) => Frame::new(Opcode::Proof).write_with(body, output),
        }
    }

    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault> {
        match frame.opcode()? {
            Opcode::Challenge => Ok(Self::Challenge(body)),
            Opcode::Proof => Ok(Self::Proof(body)),
            _ => Err(Fault::UnknownOpcode),
        }
    }
}

/// A server's answer to a [`Hello`] that it accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    pub shards: usize,
    /// The connection's session; zero for an operator.
    pub session: SessionId,
    pub node: NodeId,
    pub features: Features,
}

impl Welcome {
    /// A server that knows no spaces would have put the client in `default`.
    pub fn confirms(&self, space: SpaceName) -> bool {
        space.is_default() || self.features.contains(Features::SPACES)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WelcomeBody {
    version: U16,
    shards: U16,
    node: U32,
    features: U64,
    session: U64,
    epoch: U64,
}

impl Message<'_> for Welcome {
    fn encode(&self, output: &mut Vec<u8>) {
        let body = WelcomeBody {
            version: VERSION.into(),
            shards: (self.shards as u16).into(),
            node: self.node.into(),
            features: self.features.bits().into(),
            session: self.session.get().into(),
            epoch: self.epoch.into(),
        };
        let frame = Frame::new(Opcode::Welcome).with_word(MAGIC).with_id(self.cluster);
        frame.write_with(body.as_bytes(), output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        check_opening(frame, Opcode::Welcome)?;
        let (body, _) = WelcomeBody::ref_from_prefix(body).map_err(|_| Fault::Malformed)?;
        if body.version != VERSION {
            return Err(Fault::Version);
        }
        let shards = body.shards.get().into();
        if !(1..=SHARDS_MAX).contains(&shards) {
            return Err(Fault::Malformed);
        }
        Ok(Self {
            cluster: frame.id.get(),
            epoch: body.epoch.get(),
            shards,
            session: SessionId::new(body.session.get()),
            node: body.node.get(),
            features: Features::from_bits_truncate(body.features.get()),
        })
    }
}
