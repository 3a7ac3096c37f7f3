//! Everything that a [`Client`](super::Client) decides, with no I/O, no clock and no thread.

mod advance;
mod backup;
mod batches;
mod claims;
mod closing;
mod entries;
mod entry;
mod flushes;
mod idle;
mod lease;
mod notices;
#[cfg(test)]
mod tests;
mod tickets;
mod users;

use std::collections::{BTreeSet, VecDeque};
use std::task::Waker;

use crate::client::core::verdicts::Verdicts;
use crate::client::{Error, Event, Release, Request};
use crate::model::limits::DRIVER_SLICE;
use crate::model::{Backup, LockId, Mode, Refusal, SessionId, Time};
use crate::wire::Verdict;
use batches::Batches;
use claims::Claims;
pub use claims::InheritedHold;
use entries::Entries;
pub use entries::Slot;
pub use flushes::Flush;
use flushes::Flushes;
use idle::IdleList;
use lease::Lease;
pub use notices::Notice;
use notices::Notices;
pub use tickets::Ticket;
use tickets::Tickets;
pub use users::{Admission, LocalRequest, QueuePlace};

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
    lease: Lease,
    entries: Entries,
    idle: IdleList,
    flushes: Flushes,
    claims: Claims,
    batches: Batches,
    notices: Notices,

    verdicts: Verdicts<Ticket>,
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
            lease: Lease::until(valid_until),
            entries: Entries::new(seed),
            idle: IdleList::new(cache_capacity),
            flushes: Flushes::new(has_flush_hook),
            claims: Claims::new(seed),
            batches: Batches::default(),
            notices: Notices::default(),
            verdicts: Verdicts::new(),
            backup_change: None,
            closers: Vec::new(),
            tickets: Tickets::default(),
            timers: BTreeSet::new(),
            commands: VecDeque::new(),
            driver_wakes_at: Time(0),
        }
    }

    /// Takes the connection's lease, runs the timers and does a slice of the bulk work.
    pub fn handle_turn(&mut self, now: Time, valid_until: Time) {
        self.driver_wakes_at = Time(0);
        if self.has_halted() {
            return;
        }
        self.lease.set_end(valid_until);
        self.set_jeopardy(now >= valid_until);
        for _ in 0..DRIVER_SLICE {
            let Some(&(due, timer)) = self.timers.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            self.timers.remove(&(due, timer));
            match timer {
                Timer::Timeout(slot, ticket) => self.refuse_ticket(slot, ticket, Refusal::Timeout),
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
            None => self.handle_request_refused(lock, reason),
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
            _ if self.idle.next_to_evict().is_some()
                || self.batches.have_work()
                || self.has_drained() =>
            {
                Time(0)
            }
            _ => self.timers.first().map_or(Time::NEVER, |&(due, _)| due),
        }
    }
}
