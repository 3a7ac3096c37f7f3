//! What a session holds and has asked for.

use std::collections::BTreeMap;

use crate::model::{LockId, Mode, ModeSet, SessionId, Time, Token};
use crate::table::Table;
use crate::wire::Ask;

/// Names an ordinary hold, or the one inherited from a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldKey {
    pub lock: LockId,
    pub from: Option<SessionId>,
}

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub hold: Option<Hold>,
    pub pending: Option<PendingRequest>,
    /// The last of the lane's connections on which the shard was told of it.
    pub stated_on: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Hold {
    pub token: Token,
    pub mode: Mode,
    /// The modes that it has been recalled for and still blocks, and those of them for which a
    /// request waits (G4).
    pub recalled: ModeSet,
    pub awaited: ModeSet,
    /// An inherited hold that was downgraded as settled.
    pub settled: bool,
}

impl Hold {
    /// What a grant makes of the hold that was there, if any.
    #[inline]
    pub fn granted(old: Option<Self>, mode: Mode, token: Token) -> Self {
        let (recalled, awaited) = (ModeSet::EMPTY, ModeSet::EMPTY);
        Self {
            token,
            mode,
            ..old.unwrap_or(Self { token, mode, recalled, awaited, settled: false })
        }
    }
}

/// An unanswered request or claim.
#[derive(Clone, Copy, PartialEq)]
pub struct PendingRequest {
    pub context: u64,
    pub deadline: Time,
    pub ask: Ask,
    /// The hold already covers it, so the answer will only repeat the grant.
    pub repeats: bool,
    /// The hold was released or downgraded while this upgrade was under way.
    pub raced: bool,
}

/// What this session has claimed from one failed session.
struct Inheritance {
    table: Table<Entry>,
    unanswered: usize,
}

pub struct Ledger {
    pub seed: u64,
    ordinary: Table<Entry>,
    inherited: BTreeMap<SessionId, Inheritance>,
    entries: usize,
    /// The ordinary lock that was last looked at, and where its entry is.
    recent: (LockId, Option<usize>),
}

impl Ledger {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            ordinary: Table::new(seed),
            inherited: BTreeMap::new(),
            entries: 0,
            recent: (LockId::new(0), None),
        }
    }

    pub fn len(&self) -> usize {
        self.entries
    }

    #[inline]
    pub fn get(&self, key: HoldKey) -> Entry {
        self.table(key.from)
            .and_then(|table| Some(table[table.find(key.lock)?]))
            .unwrap_or_default()
    }

    /// The same for an ordinary hold, and quicker if it is asked again or changed next.
    #[inline(always)]
    pub fn look_at(&mut self, lock: LockId) -> Option<&Entry> {
        self.position_of(lock).map(|position| &self.ordinary[position])
    }

    #[inline(always)]
    fn position_of(&mut self, lock: LockId) -> Option<usize> {
        if self.recent.0 != lock {
            self.recent = (lock, self.ordinary.find(lock));
        }
        self.recent.1
    }

    #[inline]
    fn table(&self, from: Option<SessionId>) -> Option<&Table<Entry>> {
        match from {
            None => Some(&self.ordinary),
            Some(from) => self.inherited.get(&from).map(|inheritance| &inheritance.table),
        }
    }

    /// Changes an entry, which exists while it has a hold or a request.
    #[inline(always)]
    pub fn update<R>(&mut self, key: HoldKey, change: impl FnOnce(&mut Entry) -> R) -> R {
        let (found, table, unanswered, recent) = match key.from {
            None => (self.position_of(key.lock), &mut self.ordinary, &mut 0, &mut self.recent.1),
            Some(from) => {
                let empty = || Inheritance { table: Table::new(self.seed), unanswered: 0 };
                let Inheritance { table, unanswered } =
                    self.inherited.entry(from).or_insert_with(empty);
                (table.find(key.lock), table, unanswered, &mut None)
            }
        };
        let position = found.unwrap_or_else(|| {
            self.entries += 1;
            *recent.insert(table.insert(key.lock, Entry::default()))
        });
        let entry = &mut table[position];
        let was_pending = entry.pending.is_some();
        let result = change(entry);
        if key.from.is_some() {
            *unanswered =
                *unanswered + usize::from(entry.pending.is_some()) - usize::from(was_pending);
        }
        if entry.hold.is_none() && entry.pending.is_none() {
            self.entries -= 1;
            table.remove(position);
            *recent = None;
            if let Some(from) = key.from.filter(|_| table.is_empty()) {
                self.inherited.remove(&from);
            }
        }
        result
    }

    pub fn has_unanswered_claims(&self, from: SessionId) -> bool {
        self.inherited.get(&from).is_some_and(|inheritance| inheritance.unanswered > 0)
    }

    /// Takes any one entry out.
    pub fn pop(&mut self) -> Option<(HoldKey, Entry)> {
        let key = { Walk::ALL }.next(self)?;
        Some((key, self.update(key, std::mem::take)))
    }
}

/// A way through a ledger that may be spread over any number of changes. It meets every entry that
/// is there throughout, and some of them twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Walk {
    from: Option<SessionId>,
    below: usize,
}

impl Walk {
    pub const ALL: Self = Self { from: Some(SessionId::new(u64::MAX)), below: usize::MAX };
    pub const OVER: Self = Self { from: None, below: 0 };

    pub fn next(&mut self, ledger: &Ledger) -> Option<HoldKey> {
        loop {
            let table = ledger.table(self.from);
            self.below = self.below.min(table.map_or(0, Table::len));
            if let Some(table) = table.filter(|_| self.below > 0) {
                self.below -= 1;
                return Some(HoldKey { lock: table.id_at(self.below), from: self.from });
            }
            let earlier = ledger.inherited.range(..self.from?).next_back();
            *self = Self { from: earlier.map(|(&from, _)| from), below: usize::MAX };
        }
    }
}
