//! What the roster and the shards tell each other, over one ordered queue each way per shard.
//!
//! Both queues are bounded by construction: the roster sends a few messages per change of its
//! bounded record, and a shard only answers or reports a change.

use std::sync::Arc;
use std::time::Duration;

use crate::model::{Backup, ClusterId, Epoch, Life, LockId, NodeId, Origin, SessionId, Time};
use crate::record::{Mark, MarkKind};
use crate::replica::PassedTable;

/// What every shard must know before it serves anyone in an epoch.
#[derive(Clone, Debug, Default)]
pub struct Term {
    pub cluster: ClusterId,
    pub epoch: Epoch,
    /// Higher than every token of every earlier server.
    pub first_token: u64,
    pub token_limit: u64,
    /// No session so far has had another.
    pub session_ids: std::ops::Range<u64>,
    /// They may hold locks from an earlier server, so they restate before anything is granted.
    pub sessions: Vec<Joined>,
    pub recoveries: Vec<RecoveryState>,
    /// The failures that have no marks but those in `marks`.
    pub complete: Vec<SessionId>,
    /// The failures to which no shard is blind (R3).
    pub known: Vec<SessionId>,
    pub marks: Arc<Vec<(Mark, MarkKind)>>,
    /// The locks of the epoch before. With them there is no grace (R6, R7).
    pub table: Option<Arc<PassedTable>>,
    /// Nothing is granted before `RestoreWaitOver`.
    pub owes_wait: bool,
}

/// From the roster to every shard. All but `Freeze`, `Replicate`, `Survey` and `Sync` are sent only
/// once durable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    Joined(Joined),
    BackupChanged(SessionId, Backup),
    /// A session is ending: grant it nothing more, keep its holds, and say what it leaves.
    Freeze(SessionId),
    /// A session has ended and leaves no orphan.
    Gone(SessionId),
    /// A session has failed, or its recovery has changed.
    Recovery(RecoveryState),
    /// The operator has acknowledged this session's lost knowledge.
    Acknowledged(SessionId),
    /// This session's recovery is over and has no marks.
    Forget(SessionId),
    /// This recovery is taking a while, so the record is to have its provisional marks too.
    Lingers(SessionId),
    /// One failure's marks are to become another's.
    Merge {
        from: SessionId,
        into: SessionId,
    },
    /// The oldest `MarksCleared` of this shard that had no answer is durable.
    Cleared(usize),
    /// No session from before a restore can still trust its locks (R8).
    RestoreWaitOver,
    /// Tokens below this one are reserved.
    Tokens(u64),
    /// Stream your changes to this standby, and give it up if it is silent for this long (R7).
    Replicate(Life, Duration),
    /// That standby is not in the record, and never will be.
    GrantAlone,
    /// Report how these sessions are getting on. They are in order, and the time leaves out stalls.
    Survey(Vec<SessionId>, Time),
    /// Answer with this number once everything before has taken full effect.
    Sync(u64),
}

/// A live session, as far as a shard cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Joined {
    pub session: SessionId,
    pub node: NodeId,
    /// What its connections must present.
    pub key: u64,
    pub backup: Backup,
    pub lease: Duration,
    pub has_recall_timeout: bool,
}

/// A failed session's recovery, as far as a shard cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecoveryState {
    pub session: SessionId,
    pub node: NodeId,
    pub backup: Option<NodeId>,
    /// The recovery period runs (B2).
    pub open: bool,
    /// An heir has failed, and the locks that it held are protected for a fresh period (B7).
    pub reprieve: bool,
    /// The backup has said `done` (B4).
    pub done: bool,
    /// It has marks that nobody can name (R4).
    pub lost: bool,
}

/// From a shard to the roster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    Frozen(SessionId, FreezeReport),
    /// What is left of a failure's marks on this shard has changed.
    Marks(SessionId, MarkSummary),
    /// Marks that the record needs, or no longer does.
    MarkChanges(Vec<MarkChange>),
    /// An heir knows of marks from this failure that an earlier server took with it.
    Unsettled(SessionId),
    /// Every recorded session has restated here or has ended (R2).
    GraceEnded,
    /// The shard's next token is this one, and it will soon need more.
    TokensLow(u64),
    /// The shard has members to keep an eye on.
    WantsSurvey,
    /// And whether a session has been heard since the last survey.
    Surveyed(Vec<Progress>, bool),
    Synced(u64, Load),
    /// An operator has cleared marks, and waits for that to be durable.
    MarksCleared(Cleared, Option<Origin>),
    /// This standby has all of the shard's locks, and from now on grants wait for it.
    StandbyCaughtUp(Life),
    StandbyLost(Life),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkChange {
    pub mark: Mark,
    /// As what the record had it, and as what it is to have it.
    pub old: Option<MarkKind>,
    pub new: Option<MarkKind>,
}

/// What an operator has cleared, for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleared {
    Nothing,
    Lock(LockId),
    /// One failure's marks, or all, from a stretch of the table.
    Many(Option<SessionId>),
}

/// What an ending session leaves on one shard.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FreezeReport {
    /// An ordinary hold in a dirty mode.
    pub dirty: bool,
    /// It never restated here, so it may have held anything.
    pub unknown: bool,
    /// The failed sessions from which it holds an unsettled inheritance.
    pub inherited_from: Vec<SessionId>,
}

/// One failure's marks on one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MarkSummary {
    /// Some wait for the backup to claim or vouch, and turn firm if it does neither.
    pub unclaimed: bool,
    /// The recovery has closed, and no heir holds any.
    pub heirless: bool,
    /// All of them have been reported for the record.
    pub recorded: bool,
    /// There are none, and there will be none again.
    pub finished: bool,
}

/// How one session is getting on at one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub session: SessionId,
    pub owed: Owed,
    /// It has yet to finish restating after a start without a table (R2).
    pub restating: bool,
    /// Rises as it restates more than ever before, and when it finishes.
    pub restated: u64,
    /// A request has waited for it, and nothing has shown since that its connection works (S7).
    pub is_in_doubt: bool,
    /// The shard, if it is in doubt there and a request waits for it now.
    pub blocks_at: Option<usize>,
    /// Rises as it gets on with a restatement of any kind.
    pub advances: u64,
    /// The shard has yet to read some of what it has sent.
    pub is_unread: bool,
}

/// A session's holds for which requests wait (S2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owed {
    pub count: u64,
    /// How often it has made way for a waiting request so far.
    pub answered: u64,
    /// With a recall timeout: the survey that first found the oldest ones, and a number that changes
    /// when they do.
    pub oldest: Option<(Time, u64)>,
}

/// What a shard has in its table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub locks: usize,
    /// Waiting requests and claims.
    pub waiters: usize,
    /// Marked locks.
    pub marks: usize,
}
