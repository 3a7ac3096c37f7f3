//! An operator's questions and their answers. They are rare and grow fields, so their bodies are
//! JSON; the rows are the objects that the commands print under `--json`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Fault, Frame, Message, Opcode};
use crate::model::{Address, ByteRange, LockId, Mode, NodeId, SessionId, Token};

/// A value that JSON carries as the text that it prints as: 64 bits do not fit a JSON number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<T>(pub T);

impl<T: std::fmt::Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: std::str::FromStr<Err: std::fmt::Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(serde::de::Error::custom)
    }
}

impl Text<ByteRange> {
    /// A row says nothing of the range of a whole lock.
    pub fn unless_whole(range: ByteRange) -> Option<Self> {
        (!range.is_whole()).then_some(Self(range))
    }
}

/// A question or an order. It is answered by any number of rows and one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "query", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Query {
    /// To control: one [`Status`].
    Status,
    /// To control: a [`NodeRow`] per session.
    Nodes,
    /// To control: a [`RecoveryRow`] per remembered failure.
    Recoveries,
    /// To control: stop renewing a node's lease, or fail it at once. One [`NodeRow`].
    Evict { node: NodeId, fenced: bool },
    /// To control: refuse a node's joins, and stop renewing any session that it has. One [`BanRow`].
    Ban { node: NodeId },
    /// To control: lift a ban. One [`BanRow`].
    Admit { node: NodeId },
    /// To control: end a recovery period. One [`RecoveryRow`].
    CloseRecovery { session: Text<SessionId> },
    /// To control: stop reporting lost knowledge. One [`RecoveryRow`].
    Acknowledge { session: Text<SessionId> },
    /// To a shard: one [`ShardRow`].
    Shard,
    /// To a shard: a few [`ContentionRow`]s, the worst first.
    Contended,
    /// To a shard: a [`WaitRow`] for each session that a request has waited for a while. The end has
    /// a cursor if a limit has left some out.
    Waits,
    /// To a shard: a page of [`LockRow`]s, from the start or from an earlier end's cursor.
    Locks { cursor: Option<u32>, marked_only: bool },
    /// To a shard: the [`LockRow`] of one lock, if it exists.
    Lock { lock: Text<LockId> },
    /// To a shard: clear a lock's marks. The [`LockRow`] from before.
    ClearMarks { lock: Text<LockId> },
    /// To a shard: clear one failure's marks, or all, from a page of locks. The [`LockRow`]s from
    /// before. The last page, and one that asks for it, is answered once all so far is durable.
    ClearPage { cursor: Option<u32>, session: Option<Text<SessionId>>, durable: bool },
}

impl Query {
    /// Whether it would change something.
    pub fn is_order(self) -> bool {
        use Query::{Contended, Lock, Locks, Nodes, Recoveries, Shard, Status, Waits};
        !matches!(
            self,
            Status | Nodes | Recoveries | Shard | Contended | Waits | Locks { .. } | Lock { .. }
        )
    }
}

impl Message<'_> for Query {
    fn encode(&self, output: &mut Vec<u8>) {
        encode_query(self, output);
    }

    fn decode(frame: &Frame, body: &[u8]) -> Result<Self, Fault> {
        decode_query(frame, body)
    }
}

pub(super) fn encode_query(query: &impl Serialize, output: &mut Vec<u8>) {
    Frame::new(Opcode::Query).write_with(&to_json(query), output);
}

pub(super) fn decode_query<Q: DeserializeOwned>(frame: &Frame, body: &[u8]) -> Result<Q, Fault> {
    match frame.opcode()? {
        Opcode::Query => serde_json::from_slice(body).map_err(|_| Fault::Malformed),
        _ => Err(Fault::UnknownOpcode),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer<'a> {
    /// A JSON object.
    Row(&'a [u8]),
    /// The query succeeded. A cursor says that there is another page.
    End(Option<u32>),
    /// The query failed, for the reason given in UTF-8.
    Error(&'a [u8]),
}

impl Answer<'_> {
    pub const ONLY_OBSERVER: Self =
        Self::Error(b"an observer's key gives no orders; use an operator's");
}

impl<'a> Message<'a> for Answer<'a> {
    fn encode(&self, output: &mut Vec<u8>) {
        let end = Frame::new(Opcode::End);
        match *self {
            Self::Row(json) => Frame::new(Opcode::Row).write_with(json, output),
            Self::End(cursor) => end.with_word(cursor.unwrap_or(0).into()).write(output),
            Self::Error(reason) => end.write_with(reason, output),
        }
    }

    fn decode(frame: &Frame, body: &'a [u8]) -> Result<Self, Fault> {
        match (frame.opcode()?, body) {
            (Opcode::Row, _) => Ok(Self::Row(body)),
            (Opcode::End, []) => Ok(Self::End(Some(frame.word.get() as u32).filter(|&at| at > 0))),
            (Opcode::End, _) => Ok(Self::Error(body)),
            _ => Err(Fault::UnknownOpcode),
        }
    }
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("these types have no way to fail")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub shards: usize,
    pub sessions: usize,
    pub locks: usize,
    /// Requests and claims that wait.
    pub waiters: usize,
    pub marks: usize,
    pub open_recoveries: usize,
    /// Failures whose marks the server cannot name, and which nobody has acknowledged.
    pub knowledge_lost: usize,
    /// What drives the shards' sockets.
    pub io: String,
    /// Whether a shard still waits for recorded sessions to restate.
    pub grace: bool,
    /// For how much longer it outwaits the sessions from before a restore, while it does.
    #[serde(default)]
    pub restore_wait_ms: Option<u64>,
    /// The cluster id, in hexadecimal.
    pub cluster: String,
    pub epoch: Text<u64>,
    /// Why the record cannot be written, while it cannot.
    pub record_error: Option<String>,
    /// Whether it is meant to have a standby in step.
    #[serde(default)]
    pub replicate: bool,
    #[serde(default)]
    pub standbys: Vec<StandbyRow>,
    #[serde(default)]
    pub banned: Vec<NodeId>,
    /// None if the record is in a file.
    #[serde(default)]
    pub etcd: Option<EtcdRow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdRow {
    pub lease_ms: u64,
    /// What it has in use, for all of its users. None until it has said.
    pub bytes: Option<u64>,
    pub quota_bytes: u64,
    /// Under which it takes no write.
    pub alarm: bool,
}

impl EtcdRow {
    pub fn is_filling(self) -> bool {
        self.bytes > Some(self.quota_bytes / 2)
    }
}

impl Status {
    pub fn has_standby_in_step(&self) -> bool {
        self.standbys.iter().any(|standby| standby.state == StandbyRow::IN_STEP)
    }
}

/// A standby that is linked to the active server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandbyRow {
    pub urls: Vec<Text<Address>>,
    /// `cold`, `catching-up` or `in-step`.
    pub state: String,
}

impl StandbyRow {
    pub const IN_STEP: &str = "in-step";
}

/// A shard's load, and its counts since the epoch began.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardRow {
    pub shard: usize,
    pub locks: usize,
    /// Locks at which it refuses new ones.
    pub locks_max: usize,
    /// The memory that its locks take or may come to, and how much makes it refuse more.
    #[serde(default)]
    pub bytes: usize,
    #[serde(default)]
    pub bytes_max: Option<usize>,
    /// Requests and claims that wait.
    pub waiters: usize,
    pub marks: usize,
    /// Frames about a lock, releases included.
    pub requests: u64,
    /// Grants, upgrades and granted claims.
    pub grants: u64,
    pub claims: u64,
    pub queued: u64,
    pub recalls: u64,
    pub refusals: u64,
    pub limit_refusals: u64,
    /// Time spent on requests, without the spinning between them.
    pub busy_us: u64,
    /// The waits that ended in a grant, added up.
    pub waited_us: u64,
    /// How many of those took up to 100 µs, up to ten times that, and so on.
    pub waits: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContentionRow {
    /// The lock, with only its first holder and its first waiter.
    #[serde(flatten)]
    pub lock: LockRow,
    /// About how many requests have had to wait in the last two seconds.
    pub recent_waits: u32,
}

impl ContentionRow {
    /// A lock whose first waiter has waited this long ranks above any that is merely busy.
    pub const STUCK_MS: u64 = 1000;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRow {
    pub node: NodeId,
    pub session: Text<SessionId>,
    /// `joining`, `live`, `disconnected`, `restating`, `evicted` or `ending`.
    pub state: String,
    pub backup: Option<NodeId>,
    pub write_through: bool,
    pub lease_ms: u64,
    pub lease_left_ms: u64,
    /// The node that it names as its backup has no session.
    #[serde(default)]
    pub backup_absent: bool,
    #[serde(flatten)]
    pub place: Place,
    /// In hexadecimal.
    #[serde(default)]
    pub published: String,
}

/// What leads to a session's process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub label: Option<String>,
    /// Where its last control connection to this server came from.
    pub address: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BanRow {
    pub node: NodeId,
    pub banned: bool,
}

/// A failure that the server remembers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryRow {
    pub session: Text<SessionId>,
    pub node: NodeId,
    pub backup: Option<NodeId>,
    /// `open`; `reprieve`, when closed but protecting what a failed heir held; or `closed`.
    pub state: String,
    /// Time until ordinary requests may go on; null when closed, unlimited or not yet counting.
    pub left_ms: Option<u64>,
    /// Whether the server does not know all of its orphans.
    pub blind: bool,
    pub done: bool,
    /// Whether it may still have marks.
    pub marked: bool,
    /// Whether the record has all of those, so that a restart would keep them.
    #[serde(default)]
    pub recorded: bool,
    /// Whether it has marks that the server cannot name.
    pub knowledge_lost: bool,
}

/// A lock. Each list stops at [`LockRow::LIST_MAX`] entries; the counts do not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockRow {
    pub lock: Text<LockId>,
    pub name: Option<String>,
    pub shard: usize,
    pub holders: Vec<HolderRow>,
    /// Who waits, in order, then waiting claims.
    pub waiters: Vec<WaiterRow>,
    pub marks: Vec<MarkRow>,
    pub holder_count: usize,
    pub waiter_count: usize,
    /// Zero from the first release.
    #[serde(default)]
    pub mark_count: usize,
    /// The failed session whose recovery holds ordinary requests back.
    pub blocked_by: Option<Text<SessionId>>,
    /// Whether its shard grants nothing until the recorded sessions are back.
    pub grace: bool,
}

impl LockRow {
    /// Keeps a row within one frame.
    pub const LIST_MAX: usize = 100;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HolderRow {
    pub node: NodeId,
    pub session: Text<SessionId>,
    pub mode: Text<Mode>,
    /// None for the whole lock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<Text<ByteRange>>,
    pub token: Text<Token>,
    /// Time since it was granted or first restated, to a tenth of a second.
    pub held_ms: u64,
    /// The strongest mode that it has been recalled for.
    pub recalled: Option<Text<Mode>>,
    pub inherited_from: Option<Text<SessionId>>,
    /// A shard does not know it. The commands fill it in.
    #[serde(flatten)]
    pub place: Option<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaiterRow {
    pub node: NodeId,
    pub session: Text<SessionId>,
    pub mode: Text<Mode>,
    /// None for the whole lock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<Text<ByteRange>>,
    pub waited_ms: u64,
    /// For a claim, the session that it names.
    pub claims: Option<Text<SessionId>>,
    #[serde(flatten)]
    pub place: Option<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MarkRow {
    pub node: NodeId,
    pub session: Text<SessionId>,
    /// None for the whole lock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<Text<ByteRange>>,
    /// Whether its backup holds the lock or can still claim it.
    pub claimable: bool,
}

/// One session's request, and another session that it waits for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitRow {
    pub node: NodeId,
    pub session: Text<SessionId>,
    pub lock: Text<LockId>,
    pub name: Option<String>,
    pub mode: Text<Mode>,
    /// None for the whole lock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<Text<ByteRange>>,
    pub waited_ms: u64,
    pub blocker_node: NodeId,
    pub blocker_session: Text<SessionId>,
    /// The mode that the other holds. None if it is only ahead in the queue.
    pub blocker_holds: Option<Text<Mode>>,
}

impl WaitRow {
    pub fn cycles(waits: Vec<Self>) -> Vec<Vec<Self>> {
        crate::model::cycles(waits, |wait| (wait.session.0, wait.blocker_session.0))
    }
}
