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
}

#[derive(Clone, Copy)]
pub struct Hold {
    pub token: Token,
    pub mode: Mode,
    pub recalled: ModeSet,
    /// An inherited hold that was downgraded as settled.
    pub settled: bool,
}

/// An unanswered request or claim.
#[derive(Clone, Copy)]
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
    seed: u64,
    ordinary: Table<Entry>,
    inherited: BTreeMap<SessionId, Inheritance>,
    entries: usize,
}

impl Ledger {
    pub fn new(seed: u64) -> Self {
        Self { seed, ordinary: Table::new(seed), inherited: BTreeMap::new(), entries: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries
    }

    pub fn get(&self, key: HoldKey) -> Entry {
        let table = match key.from {
            None => Some(&self.ordinary),
            Some(from) => self.inherited.get(&from).map(|inheritance| &inheritance.table),
        };
        table.and_then(|table| Some(table[table.find(key.lock)?])).unwrap_or_default()
    }

    /// Changes an entry, which exists while it has a hold or a request.
    #[inline(always)]
    pub fn update<R>(&mut self, key: HoldKey, change: impl FnOnce(&mut Entry) -> R) -> R {
        let (table, unanswered) = match key.from {
            None => (&mut self.ordinary, &mut 0),
            Some(from) => {
                let empty = || Inheritance { table: Table::new(self.seed), unanswered: 0 };
                let inheritance = self.inherited.entry(from).or_insert_with(empty);
                (&mut inheritance.table, &mut inheritance.unanswered)
            }
        };
        let position = table.find(key.lock).unwrap_or_else(|| {
            self.entries += 1;
            table.insert(key.lock, Entry::default())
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
            if let Some(from) = key.from.filter(|_| table.is_empty()) {
                self.inherited.remove(&from);
            }
        }
        result
    }

    pub fn has_unanswered_claims(&self, from: SessionId) -> bool {
        self.inherited.get(&from).is_some_and(|inheritance| inheritance.unanswered > 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (HoldKey, &Entry)> {
        let inherited = self.inherited.iter().map(|(&from, it)| (Some(from), &it.table));
        [(None, &self.ordinary)].into_iter().chain(inherited).flat_map(|(from, table)| {
            (0..table.len()).map(move |at| (HoldKey { lock: table.id_at(at), from }, &table[at]))
        })
    }
}
