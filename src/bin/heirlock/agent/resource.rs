//! One resource: the locks that this host's programs have on it, their queue, and the one hold at
//! the server that covers them all (A1).
//!
//! Only the first waiter is asked for, and only when it fits the other local locks. The server is
//! asked even if the hold covers it, so every grant comes one way, with a fresh value block.

use std::collections::VecDeque;
use std::io;

use heirlock::internals::agent::{ECANCEL, EUNLOCK, Handle, INVALID_VALUE, Reply, Terms};
use heirlock::internals::model::ModeSet;
use heirlock::{LockId, LockState, Mode, Party, Refusal, Request, Value};
use libc::{EAGAIN, EBUSY, EDEADLK, ENOENT, ENOLCK, ENOMEM};
use serde::{Deserialize, Serialize};

use super::session::Session;
use super::{Letter, journal};

/// Granted and waiting, on one resource.
const LOCKS_MAX: usize = 1024;

/// Names a lock as its program does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub handle: Handle,
    pub id: u32,
}

impl Key {
    pub fn status(self, status: i32) -> Letter {
        (self.handle, Reply::status(self.id, status))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    key: Key,
    #[serde(with = "journal::mode")]
    mode: Mode,
    persistent: bool,
    /// The process that has left it behind.
    orphan_of: Option<u32>,
    /// The modes that its program has heard it blocks.
    #[serde(skip)]
    told: ModeSet,
}

#[derive(Clone, Copy)]
struct Waiter {
    key: Key,
    terms: Terms,
}

/// What is under way at the server.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Asking {
    Nothing,
    /// The first waiter's request.
    Request,
    /// The same, and it waits for another host.
    Queued,
    /// A look at who has made it fail. If nobody has, the server was only not granting yet (R2).
    Inspection,
    /// Something whose answer no waiter needs.
    Unwanted,
    /// Nothing until the next [`retry`](Resource::retry).
    Later,
}

pub struct Resource {
    /// Of its lock at the server.
    name: String,
    id: LockId,
    locks: Vec<Lock>,
    queue: VecDeque<Waiter>,
    asking: Asking,
    /// It has been written, and the server has yet to be sent it.
    unsent_value: Option<Value>,
    /// What programs are to hear, in order, once the server has no more of this host's than they
    /// have. Else another host could be refused on account of a lock that is said to be gone.
    news: Vec<Letter>,
    has_failed_to_lower: bool,
}

impl Resource {
    pub fn new(name: String, locks: Vec<Lock>) -> Self {
        Self {
            id: LockId::named(&name),
            name,
            locks,
            queue: VecDeque::new(),
            asking: Asking::Nothing,
            unsent_value: None,
            news: Vec::new(),
            has_failed_to_lower: false,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn locks(&self) -> &[Lock] {
        &self.locks
    }

    pub fn size(&self) -> usize {
        self.locks.len() + self.queue.len()
    }

    /// The weakest mode that covers every lock. Modes that stand together always have one among them.
    pub fn mode(&self) -> Option<Mode> {
        let modes = self.locks.iter().map(|lock| lock.mode);
        modes.reduce(|one, other| if one.covers(other) { one } else { other })
    }

    pub fn is_in_use(&self) -> bool {
        self.mode().is_some_and(|mode| mode != Mode::Null)
    }

    pub fn is_idle(&self) -> bool {
        self.size() == 0 && self.asking == Asking::Nothing && !self.has_failed_to_lower
    }

    /// Whether it may be able to go on with no event to say so.
    pub fn wants_retry(&self) -> bool {
        // A reconnect forgets, with no word, that other hosts were waiting.
        let yields =
            self.asking == Asking::Nothing && self.queue.front().is_some_and(|it| self.fits(it));
        self.asking == Asking::Later || self.has_failed_to_lower || yields
    }

    pub fn knows(&self, key: Key) -> bool {
        self.locks.iter().any(|lock| lock.key == key)
    }

    fn mode_of(&self, key: Key) -> Mode {
        self.locks.iter().find(|lock| lock.key == key).map_or(Mode::Null, |lock| lock.mode)
    }

    /// Whether it asks for no more than it has, and so for nothing but the value block.
    fn is_covered(&self, waiter: &Waiter) -> bool {
        self.mode_of(waiter.key).covers(waiter.terms.mode)
    }

    /// Takes a request or a conversion.
    pub fn lock(&mut self, key: Key, terms: Terms, letters: &mut Vec<Letter>) {
        let waiter = Waiter { key, terms };
        if self.queue.iter().any(|it| it.key == key) {
            return letters.push(key.status(EBUSY));
        }
        if !self.knows(key) && self.size() >= LOCKS_MAX {
            return letters.push(key.status(ENOMEM));
        }
        if self.knows(key) && self.is_covered(&waiter) {
            self.write_value(key, terms.value);
            self.set(waiter);
            if !terms.reads_value {
                return self.news.push(key.status(0));
            }
        }
        let place = self.place_of(&waiter);
        let blocks_it = |other: &Waiter| !self.mode_of(other.key).fits(terms.mode);
        if self.queue.range(place..).any(blocks_it) {
            return letters.push(key.status(if terms.nowait { EAGAIN } else { EDEADLK }));
        }
        self.queue.insert(place, waiter);
    }

    /// As G3, but that a conversion also goes ahead of those who hold nothing. They may be waiting
    /// for another host, which waits for it.
    fn place_of(&self, waiter: &Waiter) -> usize {
        let (first, own) = (usize::from(self.is_first_asked()), self.mode_of(waiter.key));
        let goes_behind = |other: &&Waiter| {
            let has_more = self.mode_of(other.key) != Mode::Null && own.fits(other.terms.mode);
            !self.is_covered(waiter) && (own == Mode::Null || has_more || self.is_covered(other))
        };
        first + self.queue.range(first..).take_while(goes_behind).count()
    }

    fn is_first_asked(&self) -> bool {
        matches!(self.asking, Asking::Request | Asking::Queued | Asking::Inspection)
    }

    /// Gives a lock that needs no grant, being in NL.
    pub fn insert_null(&mut self, key: Key) {
        let (mode, told) = (Mode::Null, ModeSet::EMPTY);
        self.locks.retain(|lock| lock.key != key);
        self.locks.push(Lock { key, mode, persistent: false, orphan_of: None, told });
    }

    fn set(&mut self, Waiter { key, terms }: Waiter) {
        self.insert_null(key);
        let lock = self.locks.last_mut().expect("it has just been added");
        (lock.mode, lock.persistent) = (terms.mode, terms.is_persistent);
    }

    fn write_value(&mut self, key: Key, value: Option<Value>) {
        if self.mode_of(key).is_dirty() {
            self.unsent_value = value.or(self.unsent_value);
        }
    }

    /// Gives `key` an orphan in this mode. Says how that went.
    pub fn adopt(&mut self, key: Key, mode: Mode, persistent: bool) -> i32 {
        if self.knows(key) {
            return 0;
        }
        let has_orphans = self.locks.iter().any(|lock| lock.orphan_of.is_some());
        match self.locks.iter_mut().find(|lock| lock.orphan_of.is_some() && lock.mode == mode) {
            Some(lock) => {
                *lock = Lock { key, mode, persistent, orphan_of: None, told: ModeSet::EMPTY };
                0
            }
            None if has_orphans => EAGAIN,
            None => ENOENT,
        }
    }

    pub fn cancel(&mut self, key: Key, session: &mut Session) {
        // An earlier agent may have granted it, and died before it could say so.
        if !(self.knows(key) && self.queue.iter().any(|it| it.key == key && self.is_covered(it))) {
            let gone = self.withdraw(|it| it == key, session);
            self.news.extend(gone.into_iter().map(|key| key.status(ECANCEL)));
        }
    }

    pub fn unlock(&mut self, key: Key, value: Option<Value>, session: &mut Session) {
        self.withdraw(|it| it == key, session);
        self.write_value(key, value);
        self.locks.retain(|lock| lock.key != key);
        self.answer_when_lowered(key.status(EUNLOCK));
    }

    pub fn answer_when_lowered(&mut self, letter: Letter) {
        self.news.push(letter);
    }

    /// A handle has been closed, as by the death of its process.
    pub fn close(&mut self, handle: Handle, pid: u32, session: &mut Session) {
        self.withdraw(|key| key.handle == handle, session);
        let own = self.locks.iter_mut().filter(|lock| lock.key.handle == handle);
        own.filter(|lock| lock.persistent).for_each(|lock| lock.orphan_of = Some(pid));
        self.drop_locks(|lock| lock.key.handle == handle && !lock.persistent);
    }

    /// Drops the orphans of a process, or with 0 all.
    pub fn purge(&mut self, pid: u32) {
        self.drop_locks(|lock| lock.orphan_of.is_some_and(|its| pid == 0 || its == pid));
    }

    /// Its lockspace has been released. Orphans stay, since whoever has forced that cannot know
    /// whether their volumes are active.
    pub fn clear(&mut self, session: &mut Session, letters: &mut Vec<Letter>) {
        letters.extend(self.withdraw(|_| true, session).into_iter().map(|key| key.status(ENOENT)));
        self.drop_locks(|lock| lock.orphan_of.is_none() || lock.mode == Mode::Null);
    }

    /// A writer that does not unlock may have left the value out of date.
    fn drop_locks(&mut self, goes: impl Fn(&Lock) -> bool) {
        if self.locks.iter().any(|lock| goes(lock) && lock.mode.is_dirty()) {
            self.unsent_value = Some(INVALID_VALUE);
        }
        self.locks.retain(|lock| !goes(lock));
    }

    fn withdraw(&mut self, goes: impl Fn(Key) -> bool, session: &mut Session) -> Vec<Key> {
        if self.is_first_asked() && goes(self.queue[0].key) {
            session.cancel(self.id);
            self.asking = Asking::Unwanted;
        }
        let gone = Vec::from_iter(self.queue.iter().map(|it| it.key).filter(|&key| goes(key)));
        self.queue.retain(|waiter| !goes(waiter.key));
        gone
    }

    /// A handle has come back to a restarted agent, and has heard nothing from this one.
    pub fn tell_again(&mut self, handle: Handle) {
        let own = self.locks.iter_mut().filter(|lock| lock.key.handle == handle);
        own.for_each(|lock| lock.told = ModeSet::EMPTY);
    }

    pub fn handle_granted(
        &mut self,
        value: Option<Value>,
        session: &mut Session,
    ) -> io::Result<()> {
        if !self.take_answer() {
            return Ok(());
        }
        let waiter = self.queue[0];
        if !self.is_covered(&waiter) && !session.cover()? {
            // The hold goes back, and is asked for again when the lease allows.
            self.asking = Asking::Later;
            return Ok(());
        }
        let held = session.held(self.id).expect("it has been granted");
        assert!(held.mode.covers(waiter.terms.mode), "{}: {held:?} is too weak", self.name);
        self.grant(0, self.unsent_value.or(value));
        Ok(())
    }

    pub fn handle_queued(&mut self) {
        if self.asking == Asking::Request {
            self.asking = Asking::Queued;
        }
    }

    pub fn handle_refused(
        &mut self,
        reason: Refusal,
        session: &mut Session,
        letters: &mut Vec<Letter>,
    ) {
        if !self.take_answer() {
            // Such as of an NL that only keeps the value, which must not be asked again at once.
            return self.asking =
                if reason == Refusal::Limit { Asking::Later } else { self.asking };
        }
        match reason {
            Refusal::WouldBlock if session.inspect(self.id) => self.asking = Asking::Inspection,
            // The hold that is in the way is another program's, so this one need only wait.
            Refusal::Deadlock if self.mode_of(self.queue[0].key) == Mode::Null => {
                self.asking = Asking::Later;
            }
            Refusal::WouldBlock => self.refuse(0, EAGAIN, letters),
            Refusal::Deadlock => self.refuse(0, EDEADLK, letters),
            _ => self.refuse(0, ENOMEM, letters),
        }
    }

    /// `node` is this host's.
    pub fn handle_inspected(
        &mut self,
        state: Option<&LockState>,
        node: u32,
        letters: &mut Vec<Letter>,
    ) {
        if !self.take_answer() {
            return;
        }
        let wanted = self.queue[0].terms.mode;
        let blocks_it = |holder: &Party| holder.node != node && !holder.mode.fits(wanted);
        let is_free = state.is_some_and(|state| {
            let is_whole = state.holder_count == state.holders.len();
            is_whole && state.waiter_count == 0 && !state.holders.iter().any(blocks_it)
        });
        if is_free { self.asking = Asking::Later } else { self.refuse(0, EAGAIN, letters) }
    }

    /// Says whether the answer that has come is for the first waiter.
    fn take_answer(&mut self) -> bool {
        let is_wanted = self.is_first_asked();
        self.asking = Asking::Nothing;
        is_wanted
    }

    pub fn handle_session_lost(&mut self) {
        self.asking = Asking::Nothing;
    }

    pub fn retry(&mut self) {
        if self.asking == Asking::Later {
            self.asking = Asking::Nothing;
        }
    }

    fn grant(&mut self, index: usize, value: Option<Value>) {
        let waiter @ Waiter { key, terms } = self.queue.remove(index).expect("it waits");
        assert!(self.fits(&waiter), "{}: {terms:?} does not fit {:?}", self.name, self.locks);
        self.set(waiter);
        let value = value.filter(|&value| terms.reads_value && value != INVALID_VALUE);
        self.news.push((key.handle, Reply::Done { id: key.id, status: 0, value }));
    }

    fn refuse(&mut self, index: usize, status: i32, letters: &mut Vec<Letter>) {
        letters.push(self.queue.remove(index).expect("it waits").key.status(status));
    }

    fn fits(&self, waiter: &Waiter) -> bool {
        self.locks.iter().all(|lock| lock.key == waiter.key || lock.mode.fits(waiter.terms.mode))
    }

    /// Does all that follows from a change.
    pub fn advance(&mut self, session: &mut Session, letters: &mut Vec<Letter>) {
        while session.is_hopeless() && !self.queue.is_empty() {
            self.refuse(0, ENOLCK, letters);
        }
        loop {
            self.lower(session);
            if self.asking == Asking::Nothing && !self.has_failed_to_lower {
                self.ask(session);
            }
            let Some(index) = self.next_that_cannot_wait() else { break };
            match self.is_covered(&self.queue[index]) {
                true => self.grant(index, None),
                false => self.refuse(index, EAGAIN, letters),
            }
        }
        self.tell_blockers(session.awaited(self.id));
        if self.asking != Asking::Unwanted && !self.has_failed_to_lower {
            session.after_lowerings(self.id).unwrap_or(letters).append(&mut self.news);
        }
    }

    /// Brings the hold down to what the locks need. NL keeps the value block for those who wait.
    fn lower(&mut self, session: &mut Session) {
        let keep = self.mode().or(self.queue.front().map(|_| Mode::Null));
        let is_due = |held: Mode| keep != Some(held) || self.unsent_value.is_some();
        self.has_failed_to_lower = session.held(self.id).is_some_and(|held| is_due(held.mode))
            && !session.lower(self.id, keep, self.unsent_value);
        if !self.has_failed_to_lower {
            self.unsent_value = None;
        }
    }

    fn ask(&mut self, session: &mut Session) {
        let held = session.held(self.id).map(|held| held.mode);
        let (request, asking) = match self.queue.front() {
            Some(waiter) if self.must_wait(waiter, session.awaited(self.id)) => return,
            Some(&Waiter { terms: Terms { mode, nowait, .. }, .. }) => {
                // Between PR and CW, the same holders block PW, and a refusal then takes nothing away.
                let is_across = held.is_some_and(|it| !it.covers(mode) && !mode.covers(it));
                let request = Request::new(if is_across { Mode::ProtectedWrite } else { mode });
                let request = if nowait && mode != Mode::Null { request.nowait() } else { request };
                (request.with_value().tell_queued(), Asking::Request)
            }
            // A new session has none of the old one's holds.
            None if held.is_none() && !self.locks.is_empty() => {
                (Mode::Null.into(), Asking::Unwanted)
            }
            None => return,
        };
        self.asking = if session.ask(&self.name, request) { asking } else { Asking::Later };
    }

    /// One who holds nothing also waits behind other hosts, which the server would not see to.
    fn must_wait(&self, waiter: &Waiter, awaited: ModeSet) -> bool {
        let is_newcomer = self.mode_of(waiter.key) == Mode::Null && !self.is_covered(waiter);
        !self.fits(waiter) || is_newcomer && !awaited.is_empty()
    }

    /// While the first waiter waits for a lock, and not just for the server, those that never queue.
    fn next_that_cannot_wait(&self) -> Option<usize> {
        let first = self.queue.front()?;
        let is_blocked = match self.asking {
            Asking::Nothing => !self.has_failed_to_lower,
            Asking::Queued | Asking::Later => !first.terms.nowait && !self.is_covered(first),
            _ => false,
        };
        self.queue.iter().position(|it| is_blocked && (it.terms.nowait || self.is_covered(it)))
    }

    fn tell_blockers(&mut self, awaited: ModeSet) {
        for lock in self.locks.iter_mut().filter(|lock| lock.orphan_of.is_none()) {
            let others = self.queue.iter().filter(|it| it.key != lock.key && !it.terms.nowait);
            let blocked =
                (awaited | others.map(|it| it.terms.mode).collect()).blocked_by(lock.mode);
            if blocked.iter().filter(|&mode| lock.told.insert_uncovered(mode)).count() > 0 {
                self.news.push((lock.key.handle, Reply::Blocks { id: lock.key.id }));
            }
        }
    }
}
