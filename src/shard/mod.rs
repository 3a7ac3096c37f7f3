//! One shard's locks and every rule about them, with no I/O and no clock.
//!
//! News from the roster changes only the *member* that it is about, in constant time. A lock
//! catches up with the news when it is next visited: by a request, at once, or else by
//! the sweep, which works through the table in slices. So a claim is granted as soon as
//! the failure arrives, and a session with a million holds stalls nobody.

mod activity;
mod bulletin;
mod grant;
mod inherit;
mod inspect;
mod lock;
mod members;
mod peers;
mod quota;
mod restate;
mod store;
mod sweep;
mod tokens;
mod visit;

use std::collections::{BTreeSet, VecDeque};

use crate::model::{ClusterId, Epoch, Time};
use crate::roster::mail::{Load, ToRoster, ToShard};
use crate::transport::Outbox;
use activity::Activity;
pub use activity::WAIT_BUCKETS;
use lock::Tick;
use members::{Members, Slot};
use peers::Peer;
pub use quota::Quota;
use store::Store;
use sweep::{Pass, Sweep};
use tokens::Tokens;

/// Which ordinary requests an open recovery holds back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecoveryScope {
    /// Those on the locks that the failed session held for writing.
    #[default]
    Held,
    /// All of them, on every shard.
    Shard,
}

/// What a shard needs to know that never changes.
#[derive(Clone, Copy, Debug)]
pub struct ShardConfig {
    /// Which shard this is.
    pub index: usize,
    /// How many there are.
    pub shards: usize,
    /// The server's cluster.
    pub cluster: ClusterId,
    /// The server's epoch.
    pub epoch: Epoch,
    /// Higher than every token of every earlier server.
    pub first_token: u64,
    /// What an open recovery holds back.
    pub scope: RecoveryScope,
    /// How much it takes on.
    pub quota: Quota,
    /// A random number that keys the table.
    pub seed: u64,
}

/// A shard.
///
/// Each turn, a driver calls [`set_time`](Self::set_time), hands in the roster's
/// [mail](Self::handle_mail) and the connections' [bytes](crate::transport::Endpoint), calls
/// [`work`](Self::work), and then sends the outbox and each [`poll_mail`](Self::poll_mail).
pub struct Shard {
    config: ShardConfig,
    store: Store,
    members: Members,
    peers: Vec<Option<Peer>>,
    tokens: Tokens,
    sweep: Sweep,

    /// Recorded sessions that have yet to restate. The grace lasts while there is one (R2).
    awaited: usize,
    /// The pass that serves what queued during the grace.
    grace_swept: Pass,
    /// Open recoveries that hold back every ordinary request (B2, R3).
    barring: BTreeSet<Slot>,
    /// Failures with a backup whose marks nobody can name (R4).
    suspect: BTreeSet<Slot>,
    /// Frozen sessions whose leavings are not yet reported.
    freezing: Vec<Slot>,
    syncs: VecDeque<(u64, Pass)>,
    mail: VecDeque<ToRoster>,

    started: Time,
    time: Time,
    /// `time`, as coarse as a hold has room for.
    now: Tick,
    requests: u64,
    activity: Activity,
}

impl Shard {
    /// A shard that knows what the roster's `opening` says.
    pub fn new(config: ShardConfig, opening: Vec<ToShard>, now: Time) -> Self {
        let mut shard = Self {
            config,
            store: Store::new(config.seed),
            members: Members::default(),
            peers: Vec::new(),
            tokens: Tokens::new(config.first_token),
            sweep: Sweep::default(),
            // The opening counts as one, so that the grace ends in the usual way.
            awaited: 1,
            grace_swept: Pass::default(),
            barring: BTreeSet::new(),
            suspect: BTreeSet::new(),
            freezing: Vec::new(),
            syncs: VecDeque::new(),
            mail: VecDeque::new(),
            started: now,
            now: Tick::default(),
            time: now,
            requests: 0,
            activity: Activity::new(),
        };
        opening.into_iter().for_each(|news| shard.handle_mail(news, &mut Outbox::default()));
        shard.stop_awaiting_one();
        shard
    }

    /// Sets the time by which holds and waits are dated. No rule depends on it.
    pub fn set_time(&mut self, now: Time) {
        (self.time, self.now) = (now, Tick::after(now - self.started));
    }

    /// Does one slice of background work and says whether there is more.
    #[inline]
    pub fn work(&mut self, out: &mut Outbox) -> bool {
        if self.sweep.is_running() {
            self.sweep_slice(out);
        }
        self.report();
        self.sweep.is_running()
    }

    /// The next message for the roster.
    #[inline]
    pub fn poll_mail(&mut self) -> Option<ToRoster> {
        self.mail.pop_front()
    }

    /// Lock requests so far, probes not counted. While it rises, spinning pays.
    pub fn requests(&self) -> u64 {
        self.requests
    }

    /// What it was made with.
    pub fn config(&self) -> ShardConfig {
        self.config
    }

    /// What is in the table.
    pub fn load(&self) -> Load {
        Load { locks: self.store.len(), waiters: self.members.waiting, marks: self.members.marked }
    }

    /// Sessions that the shard still knows, living or not.
    pub fn members(&self) -> usize {
        self.members.len()
    }

    /// Whether every ordinary request must queue.
    #[inline]
    fn is_barred(&self) -> bool {
        self.awaited > 0 || !self.barring.is_empty()
    }

    fn stop_awaiting_one(&mut self) {
        self.awaited -= 1;
        if self.awaited == 0 {
            self.mail.push_back(ToRoster::GraceEnded);
            self.wake_waiters();
            self.grace_swept = self.sweep.horizon();
        }
    }

    /// Looks again at whatever waits, now that something that held it back is gone.
    fn wake_waiters(&mut self) {
        if self.members.waiting > 0 {
            self.sweep.request();
        }
    }
}
