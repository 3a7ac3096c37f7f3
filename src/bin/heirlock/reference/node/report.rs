//! What a node says of itself: its waits, its metrics and whether it is ready.

use std::cell::Cell;
use std::time::{Duration, Instant};

use heirlock::internals::metrics::Page;

use super::{Node, Presence};
use crate::reference::monitor::{Counter, Monitored};
use crate::reference::waits::Cause;

pub const SESSION: Cause =
    ("session", "a session that is ready for I/O; check the lock server and the store");
pub const LOCK: Cause =
    ("lock", "a lock; `heirlock locks` shows who has it, if the lock server answers");
pub const STORE: Cause = ("store", "the store");
pub const MIRROR: Cause = ("write", "a write to be safe, at the backup or in the store");
pub const FLUSH: Cause = ("flush", "the store to take all that a flush covers");
pub const NAMING: Cause = ("naming", "the lock server to confirm a change of backup");
pub const CLAIMS: Cause = ("claims", "the lock server to answer its claims");
pub const RECOVERY: Cause =
    ("recovery", "a backup to flush this node's earlier writes; see `heirlock recovery list`");
pub const CAUSES: &[Cause] = &[SESSION, LOCK, STORE, MIRROR, FLUSH, NAMING, CLAIMS, RECOVERY];

/// After a power cut every stripe fails, and `heirlock marks list` names them better.
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Counts {
    pub sessions: Counter,
    pub read_bytes: Counter,
    pub written_bytes: Counter,
    pub hits: Counter,
    pub misses: Counter,
    pub errors: Counter,
    error_logged_at: Cell<Option<Instant>>,
}

impl Counts {
    pub fn may_log_an_error(&self) -> bool {
        let is_due = self.error_logged_at.get().is_none_or(|it| it.elapsed() >= ERROR_LOG_INTERVAL);
        if is_due {
            self.error_logged_at.set(Some(Instant::now()));
        }
        is_due
    }
}

impl Monitored for Node {
    #[rustfmt::skip]
    fn describe(&self, page: &mut Page) {
        let (session, copies, counts) = (self.session(), self.primaries.copies.borrow(), &self.counts);
        let of_session = |read: fn(&super::Session) -> usize| session.as_deref().map_or(0, read);
        page.single("node_ready", "1 while it serves I/O.", u8::from(self.trouble().is_none()));
        page.single("node_sessions_total", "Sessions that it has had.", counts.sessions.get());
        page.single("node_backup", "The node that it mirrors to, or 0.", of_session(|it| it.mirror.backup().unwrap_or(0) as usize));
        page.single("node_cached_bytes", "Memory that its cache takes.", of_session(|it| it.cache.borrow().bytes));
        page.single("node_unflushed_bytes", "Memory that writes which the store lacks take.", of_session(|it| it.mirror.unflushed_bytes()));
        page.single("node_primaries", "Sessions that it keeps copies for.", copies.primaries().count());
        page.single("node_copies_bytes", "Memory that those copies take.", copies.bytes());
        page.single("node_inherited_locks", "Locks that it has inherited and has yet to flush.", of_session(|it| it.inherited.borrow().len()));
        page.single("node_read_bytes_total", "Bytes that clients have asked for.", counts.read_bytes.get());
        page.single("node_written_bytes_total", "Bytes that clients have written, zeroed or trimmed.", counts.written_bytes.get());
        page.single("node_cache_hits_total", "Reads of a stripe that needed no store.", counts.hits.get());
        page.single("node_cache_misses_total", "Reads of a stripe from the store.", counts.misses.get());
        page.single("node_io_errors_total", "Reads and writes of a stripe that have failed.", counts.errors.get());
        self.waits.describe("node_longest_wait_seconds", page);
    }

    fn trouble(&self) -> Option<&'static str> {
        Some(match &*self.presence.borrow() {
            _ if self.store.away_for().is_some() => "the store is away",
            _ if self.store.is_failing() => "the store fails",
            Presence::Joining => "joining",
            Presence::Leaving => "leaving",
            Presence::Serving(session) if !session.client.is_valid() => "in jeopardy",
            Presence::Serving(_) => return None,
        })
    }
}
