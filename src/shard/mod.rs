//! One shard's locks and every rule about them, with no I/O and no clock.
//!
//! News from the roster changes only the *member* that it is about, in constant time. A lock
//! catches up with the news when it is next visited: by a request, at once, or else by
//! the sweep, which works in slices through the blocks that the member has used. So a claim is
//! granted as soon as the failure arrives, and a session with a million holds stalls nobody.
//!
//! ```text
//! bytes ─► peers ─┬─► plain    a lock with only holds in one mode: straight to the table
//!                 ├─► inspect  an operator's questions, and a session's: listing, waits
//!                 ├─► ranges   a lock whose bytes differ, with a map of its own
//!                 └─► visit ─► catch up ─► the rule ─► serve the queue ─► invariants
//!                      ▲                   ├ grant    request, cancel, release (G)
//!                      │                   ├ recall   what holders hear of the queue (G4)
//!                      │                   ├ inherit  orphans, claims, marks (B)
//!                      │                   ├ marks    which of them the record needs (R4)
//! work ─┬─► sweep ─────┘                   └ restate  after a reconnect (S4, R2)
//!       └─► reports ─► the roster
//! the roster ─► news ─► members, barriers, tokens; and asks for a sweep
//! the roster ─► survey ─► debts, contact: who holds others up (S2)
//! each change ─► stream ─► a standby, which first gets all there is from `describe`
//! a standby's or a saved table ─► succeed
//! ```

mod activity;
mod barriers;
mod blocks;
mod clock;
mod contact;
mod debts;
mod describe;
mod grant;
mod inherit;
mod inspect;
mod invariants;
mod listing;
mod lock;
mod locks;
mod marks;
mod members;
mod news;
mod oldest;
mod peers;
mod plain;
mod quota;
mod ranges;
mod recall;
mod remnants;
mod reports;
mod restate;
mod stream;
mod succeed;
mod survey;
mod sweep;
mod tokens;
mod visit;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub use crate::model::RecoveryScope;
use crate::model::{ClusterId, Epoch, LockId, LockNames, Origin, SessionId, SpaceSettings, Time};
use crate::roster::mail::{Load, Term};
use crate::transport::{Outbox, PeerId};
use activity::Activity;
pub use activity::WAIT_BUCKETS;
use barriers::Barriers;
use clock::Clock;
use inspect::Clearing;
use locks::Locks;
use members::{Members, Slot};
use peers::Peer;
pub use quota::Quota;
use reports::Reports;
use stream::Stream;
use sweep::Sweep;
use tokens::Tokens;

/// What is the same in every term.
#[derive(Clone, Copy, Debug)]
pub struct ShardConfig {
    pub index: usize,
    pub shards: usize,
    pub scope: RecoveryScope,
    pub quota: Quota,
    /// A random number that keys the table.
    pub seed: u64,
}

impl ShardConfig {
    /// The same shard, for a space with these settings.
    pub fn with(self, settings: SpaceSettings) -> Self {
        Self {
            scope: settings.recovery_scope,
            quota: Quota::of(settings).divided_by(self.shards),
            ..self
        }
    }
}

pub struct Shard {
    config: ShardConfig,
    cluster: ClusterId,
    epoch: Epoch,
    locks: Locks,
    members: Members,
    peers: Vec<Option<Peer>>,
    tokens: Tokens,
    barriers: Barriers,
    /// Failures with a backup whose marks nobody can name (R4), and a restore.
    suspect: BTreeSet<Slot>,
    /// A restore that no operator has acknowledged. Its id is above all sessions from before it.
    restore: Option<SessionId>,
    /// No session that it has heard of or could have has had another.
    session_ids: std::ops::Range<u64>,
    /// Failures with marks in doubt (R4).
    doubted: BTreeSet<Slot>,
    /// Locks whose many holders have yet to hear that a mode is no longer awaited (G4).
    crowds: Vec<LockId>,
    /// In a visit, the holders whose own requests have changed what they are awaited for.
    upgraders: Vec<Slot>,
    /// When it next looks at the members on trial.
    review_at: Time,
    sweep: Sweep,
    reports: Reports,
    clearings: VecDeque<Clearing>,
    /// Where its operators' connections are from.
    origins: BTreeMap<PeerId, Origin>,
    names: LockNames,
    stream: Option<Box<Stream>>,
    clock: Clock,
    activity: Activity,
    search: oldest::Search,
}

impl Shard {
    pub fn new(config: ShardConfig, term: Term, now: Time) -> Self {
        let mut shard = Self {
            config,
            cluster: term.cluster,
            epoch: term.epoch,
            locks: Locks::new(config.seed),
            members: Members::default(),
            peers: Vec::new(),
            tokens: Tokens::new(term.first_token, term.token_limit),
            barriers: Barriers::default(),
            suspect: BTreeSet::new(),
            restore: None,
            session_ids: term.session_ids.clone(),
            search: Default::default(),
            doubted: BTreeSet::new(),
            crowds: Vec::new(),
            upgraders: Vec::new(),
            review_at: Time::NEVER,
            sweep: Sweep::default(),
            reports: Reports::default(),
            clearings: VecDeque::new(),
            origins: BTreeMap::new(),
            names: LockNames::default(),
            stream: None,
            clock: Clock::new(now),
            activity: Activity::new(),
        };
        shard.learn_the_record(term);
        shard
    }

    /// What is held beyond a lower limit stays, and an open recovery may keep its scope.
    pub fn revise(&mut self, settings: SpaceSettings) {
        self.config = self.config.with(settings);
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn time(&self) -> Time {
        self.clock.now()
    }

    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.clock.set(now);
    }

    /// Does one slice of background work and says whether there is more.
    #[inline]
    pub fn work(&mut self, out: &mut Outbox) -> bool {
        if self.may_sweep() {
            self.sweep_slice(out);
        }
        self.review_trials();
        self.report();
        self.stream.is_some() && self.send_changes(out) || self.may_sweep()
    }

    #[inline]
    fn may_sweep(&self) -> bool {
        self.sweep.is_running() && !self.stream.as_ref().is_some_and(|it| it.is_congested())
    }

    /// When it next has work, if nothing else happens.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.stream.as_ref().map_or(Time::NEVER, |stream| stream.deadline()).min(self.review_at)
    }

    /// Lock requests so far, probes not counted. While it rises, spinning pays.
    pub fn requests(&self) -> u64 {
        self.activity.requests
    }

    pub fn load(&self) -> Load {
        Load { locks: self.locks.len(), waiters: self.members.waiting, marks: self.members.marked }
    }

    /// The memory that its locks take now. The quota counts what they may come to take.
    pub fn bytes_in_use(&self) -> usize {
        self.locks.bytes()
    }

    pub fn is_in_grace(&self) -> bool {
        self.barriers.is_grace()
    }

    /// Sessions that the shard still knows, living or not.
    pub fn members(&self) -> usize {
        self.members.len()
    }
}
