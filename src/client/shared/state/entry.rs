//! One lock as this session sees it, and the questions that decide its next step.

use std::collections::VecDeque;

use super::Ticket;
use super::flushes::FlushStage;
use crate::model::{LockId, Mode, ModeSet, Time, Token, Value};

/// It exists while the lock has a hold, a local waiter or an unanswered request.
pub struct Entry {
    pub lock: LockId,
    pub hold: Option<Hold>,
    pub users: Users,
    /// Upgrades, then requests for new guards in the order of their arrival.
    pub queue: VecDeque<Waiter>,
    pub request: ServerRequest,
    pub flush: FlushStage,
    /// Guards that await their recall.
    pub watchers: Vec<(Mode, Ticket)>,
}

/// What the server has granted.
pub struct Hold {
    pub mode: Mode,
    pub token: Token,
    /// The modes that other sessions wait for and `mode` blocks (G4).
    pub wanted: ModeSet,
    /// It has had a PW or EX user since its last flush.
    pub dirty: bool,
    pub flush_failures: u32,
    pub unrecovered: bool,
    pub suspect: bool,
    pub settle_unsent: bool,
    pub value: Option<Value>,
    pub value_unsent: bool,
    /// A user has asked that it not be cached.
    pub unwanted: bool,
    pub departure: Option<Departure>,
}

/// Why an idle hold is on its way back to the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// For lack of room. A new user calls it off, unless the flush is running.
    Evicted,
    /// It must not be cached. The ticket is that of a `release`.
    Released(Option<Ticket>),
}

/// The session's one request to the server for this lock (G3).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServerRequest {
    None,
    Sent { mode: Mode, nowait: bool },
    Cancelled,
}

#[derive(Clone, Copy)]
pub struct Waiter {
    pub ticket: Ticket,
    pub mode: Mode,
    /// For an upgrade, the guard's present mode.
    pub held: Option<Mode>,
    pub nowait: bool,
    pub deadline: Time,
    /// It was waiting when the hold was granted, so it is served despite a recall (G4).
    pub owed: bool,
}

/// What can be done for the first waiter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NextStep {
    Admit,
    AskServer,
    Wait,
}

/// A release, or a downgrade to `keep`.
#[derive(Clone, Copy)]
pub struct StepDown {
    pub keep: Option<Mode>,
}

impl Entry {
    pub fn new(lock: LockId, queue: VecDeque<Waiter>) -> Self {
        Self {
            lock,
            hold: None,
            users: Users::default(),
            queue,
            request: ServerRequest::None,
            flush: FlushStage::None,
            watchers: Vec::new(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.users.is_empty() && self.queue.is_empty()
    }

    /// Whether users can come and go with nothing else to be done: the cache's fast path.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        let quiet = |hold: &Hold| hold.wanted.is_empty() && hold.is_cacheable();
        self.queue.is_empty() && self.watchers.is_empty() && self.hold.as_ref().is_some_and(quiet)
    }

    pub fn next_step(&self, waiter: &Waiter) -> NextStep {
        if !self.users.fit(waiter.mode, waiter.held) || self.flush == FlushStage::Running {
            return NextStep::Wait;
        }
        let Some(hold) = &self.hold else { return NextStep::AskServer };
        // The recall waits for an upgrading guard, which therefore cannot wait for the recall.
        let passes_recall = waiter.held.is_some() || hold.owes(waiter);
        if hold.departure.is_some() || !hold.wanted.is_empty() && !passes_recall {
            NextStep::Wait
        } else if hold.mode.covers(waiter.mode) {
            NextStep::Admit
        } else {
            NextStep::AskServer
        }
    }

    /// How far the hold should come down now, if its users leave any room for that.
    pub fn step_down_due(&self) -> Option<StepDown> {
        let hold = self.hold.as_ref()?;
        if hold.departure.is_some() {
            return Some(StepDown { keep: None });
        }
        let in_use = self.users.modes();
        let possible: ModeSet = hold.wanted.iter().filter(|&mode| in_use.fits(mode)).collect();
        let next = self.queue.iter().find(|waiter| waiter.held.is_none());
        if possible.is_empty() || next.is_some_and(|waiter| hold.owes(waiter)) {
            return None;
        }
        let keep = Mode::ALL.into_iter().rfind(|&it| hold.mode.covers(it) && possible.fits(it));
        Some(StepDown { keep: keep.filter(|&mode| mode != Mode::Null || !in_use.is_empty()) })
    }

    /// Where an upgrade queues, or `None` if it and another would wait for each other (G3).
    pub fn place_for_upgrade(&self, held: Mode, wanted: Mode) -> Option<usize> {
        let stays_ahead = |waiter: &&Waiter| waiter.held.is_some() && held.fits(waiter.mode);
        let position = self.queue.iter().take_while(stays_ahead).count();
        let mut held_behind = self.queue.range(position..).map_while(|waiter| waiter.held);
        held_behind.all(|mode| mode.fits(wanted)).then_some(position)
    }
}

impl Hold {
    pub fn new(mode: Mode, token: Token) -> Self {
        Self {
            mode,
            token,
            wanted: ModeSet::EMPTY,
            dirty: false,
            flush_failures: 0,
            unrecovered: false,
            suspect: false,
            settle_unsent: false,
            value: None,
            value_unsent: false,
            unwanted: false,
            departure: None,
        }
    }

    #[inline]
    pub fn needs_repair(&self) -> bool {
        self.unrecovered || self.suspect
    }

    /// Only a new grant can show that a repair was made elsewhere, so such a hold is not kept.
    #[inline]
    pub fn is_cacheable(&self) -> bool {
        !self.needs_repair() && !self.unwanted && self.departure.is_none()
    }

    pub fn lower_to(&mut self, mode: Mode) {
        self.mode = mode;
        self.wanted = self.wanted.blocked_by(mode);
    }

    fn owes(&self, waiter: &Waiter) -> bool {
        waiter.owed && self.mode.covers(waiter.mode)
    }
}

/// How many guards stand in each mode.
#[derive(Default)]
pub struct Users {
    by_mode: [u32; 6],
    total: usize,
}

impl Users {
    #[inline]
    pub fn add(&mut self, mode: Mode) {
        self.by_mode[mode as usize] += 1;
        self.total += 1;
    }

    #[inline]
    pub fn remove(&mut self, mode: Mode) {
        self.by_mode[mode as usize] -= 1;
        self.total -= 1;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.total == 0
    }

    pub fn have_writer(&self) -> bool {
        self.modes().iter().any(Mode::is_dirty)
    }

    /// Whether `mode` fits every guard, the asker's own aside.
    #[inline]
    pub fn fit(&self, mode: Mode, own: Option<Mode>) -> bool {
        let others = |used: Mode| self.by_mode[used as usize] > u32::from(own == Some(used));
        self.is_empty() || Mode::ALL.into_iter().all(|used| used.fits(mode) || !others(used))
    }

    fn modes(&self) -> ModeSet {
        Mode::ALL.into_iter().filter(|&mode| self.by_mode[mode as usize] > 0).collect()
    }
}
