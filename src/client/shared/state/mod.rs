//! Everything that a [`Client`](super::Client) decides, with no I/O, no clock and no thread.

mod advance;
mod claims;
mod control;
mod entry;
mod flushes;
mod idle;
mod notices;
#[cfg(test)]
mod tests;
mod tickets;
mod users;

use std::collections::{BTreeSet, VecDeque};
use std::task::Waker;

use slab::Slab;

use crate::client::{Error, Event, Release, Request};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{Backup, Jiffy, LockId, Mode, Refusal, SessionId, Time};
use crate::table::Table;
use crate::wire::Verdict;
pub use claims::Bequest;
use claims::Claims;
use control::Conclusion;
use entry::{Entry, Waiter};
pub use flushes::Flush;
use flushes::Flushes;
use idle::IdleList;
pub use notices::Notice;
use notices::Notices;
pub use tickets::Ticket;
use tickets::Tickets;
pub use users::{Admission, Place, Wish};

/// Where a lock's entry is. It stays there while it has a guard, a waiter or a flush.
pub type Slot = usize;

/// What the driver must ask of the connection. A `SessionId` beside a lock means a claim.
#[derive(Clone, Copy, Debug)]
pub enum Command {
    Request(LockId, Option<SessionId>, Request),
    Cancel(LockId, Option<SessionId>),
    /// Downgrade to this mode, or release.
    Lower(LockId, Option<Mode>, Release),
    Conclude(SessionId, Verdict),
    SetBackup(Backup),
    Close,
    Abandon,
}

enum Phase {
    Open,
    /// Closing: guards, flushes or claims remain.
    Draining,
    /// Closing: the rest is the connection's work.
    Closing,
    Abandoning,
    Ended(Error),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Timeout(Slot, Ticket),
    RetryFlush(Slot),
}

/// One session's local users, cached locks, claims and notices.
///
/// An operation that cannot finish at once gives a [`Ticket`], on which the answer comes later.
/// The driver calls [`handle_turn`](Self::handle_turn), carries out every
/// [`next_command`](Self::next_command) before each [`handle_event`](Self::handle_event), and ends
/// with [`driver_sleeps`](Self::driver_sleeps). After any call, by anyone, look at
/// [`take_woken`](Self::take_woken) and [`take_driver_call`](Self::take_driver_call).
pub struct State {
    phase: Phase,
    valid_until: Time,
    jeopardy: bool,
    /// The lease outlasts this jiffy by a wide margin, so until the next the clock need not be read.
    leased_through: Option<Jiffy>,

    slots: Table<Slot>,
    entries: Slab<Entry>,
    /// Empty ones, so that a new entry allocates nothing.
    spare_queues: Vec<VecDeque<Waiter>>,
    idle: IdleList,
    cache_capacity: usize,
    flushes: Flushes,
    claims: Claims,
    notices: Notices,

    conclusions: Vec<Conclusion>,
    backup_change: Option<Ticket>,
    closers: Vec<Ticket>,

    pub tickets: Tickets,
    timers: BTreeSet<(Time, Timer)>,
    /// A few per lock at most, since a lock's next request waits for the answer to its last.
    commands: VecDeque<Command>,
    /// Zero while the driver is awake or has been called.
    driver_wakes_at: Time,
}

impl State {
    /// `seed` is to be random; it keys the tables.
    pub fn new(cache_capacity: usize, has_flush_hook: bool, valid_until: Time, seed: u64) -> Self {
        Self {
            phase: Phase::Open,
            valid_until,
            jeopardy: false,
            leased_through: None,
            slots: Table::new(seed),
            entries: Slab::new(),
            spare_queues: Vec::new(),
            idle: IdleList::new(),
            cache_capacity,
            flushes: Flushes::new(has_flush_hook),
            claims: Claims::new(seed),
            notices: Notices::default(),
            conclusions: Vec::new(),
            backup_change: None,
            closers: Vec::new(),
            tickets: Tickets::default(),
            timers: BTreeSet::new(),
            commands: VecDeque::new(),
            driver_wakes_at: Time(0),
        }
    }

    #[inline]
    pub fn valid_until(&self) -> Time {
        self.valid_until
    }

    /// Takes the connection's lease, runs the timers and does a slice of the bulk work.
    pub fn handle_turn(&mut self, now: Time, valid_until: Time) {
        self.driver_wakes_at = Time(0);
        if self.has_halted() {
            return;
        }
        self.valid_until = valid_until;
        self.set_jeopardy(now >= valid_until);
        for _ in 0..DRIVER_SLICE {
            let Some(&(due, timer)) = self.timers.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            self.timers.remove(&(due, timer));
            match timer {
                Timer::Timeout(slot, ticket) => self.handle_timeout(slot, ticket),
                Timer::RetryFlush(slot) => self.retry_flush(slot),
            }
        }
        (0..DRIVER_SLICE).take_while(|_| self.evict_one()).for_each(drop);
        self.work_on_claims();
        if self.has_drained() {
            self.phase = Phase::Closing;
            self.commands.push_back(Command::Close);
        }
    }

    pub fn next_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn handle_event(&mut self, event: Event) {
        match event {
            Event::Closed => self.end(Error::Closed),
            Event::Lost(error) => self.end(error),
            Event::NodeFailed { node, session } => {
                self.notify(Notice::NodeFailed { node, session });
            }
            Event::KnowledgeLost { node, session } => {
                self.notify(Notice::KnowledgeLost { node, session });
            }
            _ if self.has_halted() => {}
            Event::Jeopardy => self.notify(Notice::Jeopardy),
            Event::Resumed => self.notify(Notice::Resumed),
            Event::Granted { grant, .. } => match grant.inherited_from {
                None => self.handle_granted(&grant),
                Some(from) => self.handle_claim_granted(from, &grant),
            },
            Event::Refused { lock, inherited_from, reason, .. } => {
                self.handle_refused(lock, inherited_from, reason);
            }
            Event::Recall { lock, inherited_from, wanted } => match inherited_from {
                None => self.handle_recall(lock, wanted),
                Some(from) => self.handle_claim_recall(from, lock),
            },
            Event::Released { context, .. } => self.tickets.answer(Ticket(context), Ok(())),
            Event::Done { session, result } => {
                self.handle_concluded(session, Verdict::Done, result);
            }
            Event::GaveUp { session, result } => {
                self.handle_concluded(session, Verdict::GiveUp, result);
            }
            Event::BackupSet { .. } => self.handle_backup_set(),
            Event::Ready { .. } | Event::Queued { .. } | Event::Downgraded { .. } => {}
        }
    }

    pub fn handle_refused(&mut self, lock: LockId, from: Option<SessionId>, reason: Refusal) {
        match from {
            _ if self.has_halted() => {}
            None => self.handle_ask_refused(lock, reason),
            Some(from) => self.handle_claim_refused(from, lock, reason),
        }
    }

    /// Until when the driver may sleep, given that it must be up by `latest`.
    pub fn driver_sleeps(&mut self, now: Time, latest: Time) -> Time {
        let wakes_at = latest.min(self.deadline());
        self.driver_wakes_at = if wakes_at > now { wakes_at } else { Time(0) };
        wakes_at
    }

    /// Whether the driver would sleep past work that is due. It says so once per sleep, so all
    /// requests made until the driver is up share one wake-up and one write.
    #[inline]
    pub fn take_driver_call(&mut self) -> bool {
        let oversleeps = self.deadline() < self.driver_wakes_at;
        if oversleeps {
            self.driver_wakes_at = Time(0);
        }
        oversleeps
    }

    #[inline]
    pub fn take_woken(&mut self) -> Option<Vec<Waker>> {
        let woken = &mut self.tickets.woken;
        (!woken.is_empty()).then(|| woken.split_off(0))
    }

    #[inline]
    fn deadline(&self) -> Time {
        match self.phase {
            Phase::Ended(_) => Time(0),
            _ if !self.commands.is_empty() => Time(0),
            Phase::Abandoning => Time::NEVER,
            _ if self.is_overfull() || self.claims.has_work() || self.has_drained() => Time(0),
            _ => self.timers.first().map_or(Time::NEVER, |&(due, _)| due),
        }
    }

    /// Callers read the clock themselves: after a pause they may run before the driver does (S3).
    #[inline]
    fn check_lease(&mut self, now: Time) {
        if now >= self.valid_until {
            self.set_jeopardy(true);
        }
    }

    fn set_jeopardy(&mut self, jeopardy: bool) {
        if std::mem::replace(&mut self.jeopardy, jeopardy) != jeopardy {
            self.leased_through = None;
            self.slots_where(|entry| !entry.queue.is_empty()).for_each(|slot| self.advance(slot));
            self.wake_flusher();
        }
    }

    fn slots_where(&self, test: fn(&Entry) -> bool) -> impl Iterator<Item = Slot> + use<> {
        let found = self.entries.iter().filter(|(_, entry)| test(entry));
        found.map(|(slot, _)| slot).collect::<Vec<_>>().into_iter()
    }

    #[inline]
    fn slot_of(&self, lock: LockId) -> Option<Slot> {
        self.slots.find(lock).map(|position| self.slots[position])
    }
}
