//! Getting several locks, all or none, in a way that cannot deadlock with another `run` (X8).

use heirlock::{ByteRange, Connection, Error, Extent, Grant, LockId, Release, Request};

use super::Args;
use crate::commands::ranges::unrecovered_ranges;

pub struct Lock<'a> {
    /// As it was first named.
    pub name: &'a str,
    id: LockId,
    state: State,
}

enum State {
    Wanted,
    Asked,
    Held(Grant, Box<[Extent]>),
}

pub struct Held {
    pub name: String,
    pub grant: Grant,
    /// The bytes that are marked.
    pub unrecovered: Vec<ByteRange>,
}

pub struct Locks<'a> {
    args: &'a Args,
    /// Each once, in order of id.
    locks: Vec<Lock<'a>>,
    /// All have been asked for at once with `nowait`, and not all have been answered.
    is_trying: bool,
}

impl<'a> Locks<'a> {
    pub fn ask(connection: &mut Connection, args: &'a Args) -> Result<Self, Error> {
        let lock =
            |name: &'a String| Lock { name, id: connection.name_lock(name), state: State::Wanted };
        let mut locks = Vec::from_iter(args.locks().iter().map(lock));
        locks.sort_by_key(|lock| lock.id);
        locks.dedup_by_key(|lock| lock.id);
        let is_trying = args.is_nowait() || locks.len() > 1;
        let mut this = Self { args, locks, is_trying };
        let request =
            if is_trying { this.request().nowait() } else { this.request().tell_queued() };
        for lock in &mut this.locks {
            connection.acquire(lock.id, request)?;
            lock.state = State::Asked;
        }
        Ok(this)
    }

    pub fn are_several(&self) -> bool {
        self.locks.len() > 1
    }

    pub fn note_grant(&mut self, grant: Grant, extents: Box<[Extent]>) {
        self.set(grant.lock, State::Held(grant, extents));
    }

    pub fn note_busy(&mut self, lock: LockId) {
        self.set(lock, State::Wanted);
    }

    /// The lock that it is kept waiting by, until it has all.
    pub fn first_missing(&self) -> Option<&Lock<'a>> {
        self.locks.iter().find(|lock| !lock.is_held())
    }

    /// Goes on after an answer. Under `--nowait` it returns the lock that is busy instead.
    pub fn advance(&mut self, connection: &mut Connection) -> Result<Option<&Lock<'a>>, Error> {
        if self.locks.iter().any(|lock| matches!(lock.state, State::Asked)) {
            return Ok(None);
        }
        let Some(next) = self.locks.iter().position(|lock| !lock.is_held()) else {
            return Ok(None);
        };
        if self.args.is_nowait() {
            return Ok(Some(&self.locks[next]));
        }
        if std::mem::take(&mut self.is_trying) {
            for lock in self.locks[next..].iter_mut().filter(|lock| lock.is_held()) {
                connection.release(lock.id, Release::new().range(self.args.range()))?;
                lock.state = State::Wanted;
            }
        }
        // A server forgets the name of a lock that nobody holds or wants.
        connection.name_lock(self.locks[next].name);
        connection.acquire(self.locks[next].id, self.request().tell_queued())?;
        self.locks[next].state = State::Asked;
        Ok(None)
    }

    pub fn held(&self) -> Vec<Held> {
        let held = |Lock { name, state, .. }: &Lock| {
            let State::Held(grant, extents) = state else { return None };
            let unrecovered = unrecovered_ranges(grant, extents);
            Some(Held { name: name.to_string(), grant: *grant, unrecovered })
        };
        self.locks.iter().filter_map(held).collect()
    }

    fn request(&self) -> Request {
        Request::new(self.args.mode).range(self.args.range())
    }

    fn set(&mut self, id: LockId, state: State) {
        let index = self.locks.binary_search_by_key(&id, |lock| lock.id);
        self.locks[index.expect("it was asked for")].state = state;
    }
}

impl Lock<'_> {
    fn is_held(&self) -> bool {
        matches!(self.state, State::Held(..))
    }
}
