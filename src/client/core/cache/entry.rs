//! One lock's local users, and the questions that decide its next step.

use std::collections::VecDeque;

use super::CacheTerms;
use super::cells::Loan;
use super::chores::{ChoreKind, ChoreStage};
use super::ranges::Ranges;
use super::users::Admission;
use crate::client::core::Ticket;
use crate::client::core::lane::Hold;
use crate::model::{ByteRange, LockId, Mode, ModeSet, Time, Token, Value};

/// It exists while the lock has a hold, a guard, a waiter or an unanswered request.
pub struct Entry {
    pub lock: LockId,
    /// While it has one, the guards that have come through the cell are not among the `users`.
    pub loan: Option<Loan>,
    pub users: Users,
    /// Upgrades, then requests for new guards in the order of their arrival.
    pub queue: VecDeque<Waiter>,
    pub watchers: Vec<Watcher>,
    /// They wait for the shard to confirm the hold's next step down.
    pub confirmers: Vec<Ticket>,
    pub chore: ChoreStage,
    pub notes: Notes,
    /// Once it is used by ranges, each byte has its own users and notes, but for the value block.
    pub ranges: Option<Box<Ranges>>,
}

/// What decides the next step of bytes that are all alike: a whole lock, or a stretch of one.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub range: ByteRange,
    pub users: &'a Users,
    pub notes: &'a Notes,
    pub chore: ChoreStage,
    pub queue: &'a VecDeque<Waiter>,
}

/// What only this side knows about a hold. It goes with the hold.
#[derive(Clone, Default, PartialEq)]
pub struct Notes {
    /// With a flush hook: the token of the first PW or EX guard since the last flush.
    pub written_under: Option<Token>,
    /// With an invalidation hook: a guard may have cached what it read.
    pub is_read: bool,
    /// It has had a user who did not wait for the server, and so is worth a cell.
    pub is_reused: bool,
    pub chore_failures: u32,
    pub unrecovered: bool,
    pub suspect: bool,
    pub settle_unsent: bool,
    pub value: Option<Value>,
    pub value_unsent: bool,
    /// The last request only asked what the grant would say now.
    pub asked_again: bool,
    /// It is to come down to this mode, as far as its guards allow, before anyone is admitted.
    pub ceiling: Option<Mode>,
    /// A user has asked that it not be cached.
    pub unwanted: bool,
    pub departure: Option<Departure>,
}

/// Why a hold with no guard is on its way back to the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// For lack of room. A new user calls it off, unless a chore is running.
    Evicted,
    Released,
}

#[derive(Clone, Copy)]
pub struct Want {
    pub mode: Mode,
    /// For an upgrade, the guard's present mode.
    pub held: Option<Mode>,
    /// It was waiting when the hold was granted, so it is served despite a recall (G4).
    pub owed: bool,
}

pub struct Waiter {
    pub ticket: Ticket<Admission>,
    /// Tells the answer to its request from that to an earlier waiter's.
    pub context: u64,
    pub want: Want,
    pub range: ByteRange,
    pub is_exact: bool,
    pub nowait: bool,
    pub deadline: Time,
}

/// A guard that awaits its recall.
pub struct Watcher {
    pub guard: u64,
    pub range: ByteRange,
    pub mode: Mode,
    pub ticket: Ticket,
}

/// What can be done for the first waiter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NextStep {
    Admit,
    AskServer,
    Wait,
}

/// A release, or a downgrade to `keep`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StepDown {
    pub keep: Option<Mode>,
}

impl Entry {
    pub fn new(lock: LockId, queue: VecDeque<Waiter>, confirmers: Vec<Ticket>) -> Self {
        Self {
            lock,
            loan: None,
            users: Users::default(),
            queue,
            watchers: Vec::new(),
            confirmers,
            chore: ChoreStage::None,
            notes: Notes::default(),
            ranges: None,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.users.is_empty() && self.queue.is_empty()
    }

    /// Whether users can come and go with nothing else to be done.
    #[inline]
    pub fn is_quiet(&self, hold: &Hold) -> bool {
        let notes = &self.notes;
        let stays = notes.is_cacheable() && notes.departure.is_none() && notes.ceiling.is_none();
        stays && self.queue.is_empty() && hold.recalled.is_empty() && self.chore == ChoreStage::None
    }

    /// Where an upgrade queues, or `None` if it and another would wait for each other (G3).
    pub fn place_for_upgrade(&self, range: ByteRange, held: Mode, wanted: Mode) -> Option<usize> {
        let blocks = |it: &Waiter| it.range.overlaps(range) && !held.fits(it.want.mode);
        let stays_ahead = |it: &&Waiter| it.want.held.is_some() && !blocks(it);
        let position = self.queue.iter().take_while(stays_ahead).count();
        let mut behind =
            self.queue.range(position..).map_while(|it| Some((it.range, it.want.held?)));
        behind.all(|(its, mode)| !its.overlaps(range) || mode.fits(wanted)).then_some(position)
    }

    /// For a lock without ranges.
    #[inline]
    pub fn view(&self) -> View<'_> {
        let Self { users, notes, chore, queue, .. } = self;
        View { range: ByteRange::WHOLE, users, notes, chore: *chore, queue }
    }
}

impl View<'_> {
    #[inline]
    pub fn next_step(&self, hold: Option<&Hold>, want: Want) -> NextStep {
        if !self.users.fit(want.mode, want.held) || self.chore.is_running() {
            return NextStep::Wait;
        }
        let Some(hold) = hold else { return NextStep::AskServer };
        // The recall waits for an upgrading guard, which therefore cannot wait for the recall.
        let passes_recall = want.held.is_some() || want.is_owed(hold);
        // A recall that nobody waits behind any longer is heeded only if it can be at once (G4).
        let is_recalled = !hold.awaited.is_empty() || !self.recalls_to_heed(hold).is_empty();
        if self.notes.departure.is_some()
            || self.notes.ceiling.is_some()
            || self.has_outdated_writes(hold)
            || is_recalled && !passes_recall
        {
            NextStep::Wait
        } else if want.is_owed(hold) || hold.mode.covers(want.mode) && excludes_writers(hold.mode) {
            NextStep::Admit
        } else {
            NextStep::AskServer
        }
    }

    /// The recalls for which the guards leave room.
    #[inline]
    fn recalls_to_heed(&self, hold: &Hold) -> ModeSet {
        hold.recalled.iter().filter(|&mode| self.users.fit(mode, None)).collect()
    }

    /// A host takes a new token to mean that what it has cached is stale, so it must have no
    /// unflushed writes when it meets one (G6).
    #[inline]
    fn has_outdated_writes(&self, hold: &Hold) -> bool {
        self.notes.written_under.is_some_and(|it| it != hold.token) && !self.users.have_writer()
    }

    /// How far the hold should come down now, if at all.
    #[inline]
    pub fn step_down_due(&self, hold: &Hold) -> Option<StepDown> {
        if self.notes.departure.is_some() {
            return Some(StepDown { keep: None });
        }
        if hold.recalled.is_empty() && self.notes.ceiling.is_none() {
            return None;
        }
        let waiters = self.queue.iter().filter(|waiter| waiter.range.overlaps(self.range));
        let next = waiters.map(|waiter| waiter.want).find(|want| want.held.is_none());
        let is_owed = next.is_some_and(|want| want.is_owed(hold));
        let recalls = if is_owed { ModeSet::EMPTY } else { self.recalls_to_heed(hold) };
        let in_use = self.users.modes();
        let ceiling = match self.notes.ceiling {
            None if recalls.is_empty() => return None,
            None => Mode::Exclusive,
            Some(asked) => {
                let suffices = |it: &Mode| in_use.iter().chain([asked]).all(|mode| it.covers(mode));
                Mode::ALL.into_iter().find(suffices).expect("EX covers every mode")
            }
        };
        let may_stay = |&it: &Mode| hold.mode.covers(it) && ceiling.covers(it) && recalls.fits(it);
        let keep = Mode::ALL.into_iter().rfind(may_stay);
        Some(StepDown { keep: keep.filter(|&mode| mode != Mode::Null || !in_use.is_empty()) })
    }

    /// What a hook must do first.
    #[inline]
    pub fn chore_due(&self, hold: &Hold, step: Option<StepDown>) -> Option<ChoreKind> {
        // A writer that stays means EX to PW, under which writes may remain cached.
        let is_unflushed = self.notes.written_under.is_some() && !self.users.have_writer();
        let ends_caching = |step: StepDown| !step.keep.is_some_and(caches_reads);
        if is_unflushed && (step.is_some() || self.has_outdated_writes(hold)) {
            Some(ChoreKind::Flush)
        } else {
            (self.notes.is_read && step.is_some_and(ends_caching)).then_some(ChoreKind::Invalidate)
        }
    }
}

/// Beside NL or CR a writer may come, set the value and fail, so the last grant says nothing of now.
#[inline]
pub fn excludes_writers(mode: Mode) -> bool {
    !mode.fits(Mode::ProtectedWrite)
}

#[inline]
pub fn caches_reads(mode: Mode) -> bool {
    mode.covers(Mode::ProtectedRead)
}

impl Want {
    #[inline]
    fn is_owed(self, hold: &Hold) -> bool {
        self.owed && hold.mode.covers(self.mode)
    }
}

impl Notes {
    #[inline]
    pub fn needs_repair(&self) -> bool {
        self.unrecovered || self.suspect
    }

    /// Only a new grant can show that a repair was made elsewhere, so such a hold is not kept.
    #[inline]
    pub fn is_cacheable(&self) -> bool {
        !self.needs_repair() && !self.unwanted
    }

    /// A user in this mode may write or read under the hold from now on.
    #[inline]
    pub fn note_use(&mut self, mode: Mode, token: Token, terms: CacheTerms) {
        if mode.is_dirty() && terms.has_flush_hook {
            self.written_under.get_or_insert(token);
        }
        self.is_read |= caches_reads(mode) && terms.has_invalidate_hook;
    }

    pub fn lower_ceiling(&mut self, mode: Mode) {
        let is_under_both = |&it: &Mode| mode.covers(it) && self.ceiling.unwrap_or(mode).covers(it);
        self.ceiling = Mode::ALL.into_iter().rfind(is_under_both);
    }
}

/// How many guards stand in each mode.
#[derive(Clone, Default, PartialEq)]
pub struct Users {
    by_mode: [u32; 6],
    modes: ModeSet,
}

impl Users {
    #[inline]
    pub fn add(&mut self, mode: Mode, count: u32) {
        self.by_mode[mode as usize] += count;
        if count > 0 {
            self.modes.insert(mode);
        }
    }

    #[inline]
    pub fn remove(&mut self, mode: Mode) {
        let count = &mut self.by_mode[mode as usize];
        *count = count.checked_sub(1).expect("a guard leaves once");
        if *count == 0 {
            self.modes.remove(mode);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.modes.is_empty()
    }

    #[inline]
    pub fn have_writer(&self) -> bool {
        self.modes.iter().any(Mode::is_dirty)
    }

    /// Whether `mode` fits every guard, the asker's own aside.
    #[inline]
    pub fn fit(&self, mode: Mode, own: Option<Mode>) -> bool {
        let is_own = |it: Mode| own == Some(it) && self.by_mode[it as usize] == 1;
        self.modes.blocked_by(mode).iter().all(is_own)
    }

    pub fn count(&self) -> u32 {
        self.by_mode.iter().sum()
    }

    pub fn modes(&self) -> ModeSet {
        self.modes
    }
}
