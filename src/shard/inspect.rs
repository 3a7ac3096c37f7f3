//! A shard's answers to operators.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Shard;
use super::lock::Hold;
use super::locks::Entry;
use super::members::{Owner, Slot};
use super::visit::Visit;
use crate::model::limits::CLEARINGS_MAX;
use crate::model::{LockId, SessionId, Time};
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{
    Answer, ContentionRow, HolderRow, LockRow, MarkRow, Query, Text, WaiterRow, to_json,
};
use crate::wire::{Fault, Message};

/// A page ends after this many locks described, or this many entries looked at.
const PAGE_LOCKS: usize = 64;
const PAGE_ENTRIES: usize = 16_384;
const CONTENDED_LOCKS: usize = 16;
/// Locks looked at for a queue that stands still.
const QUEUES_SAMPLED: usize = 2048;

/// An operator's clearing of marks, which is answered once it is durable.
pub struct Clearing {
    /// None if the operator has left.
    pub peer: Option<PeerId>,
    row: Option<LockRow>,
}

impl Shard {
    pub(super) fn confirm_clearing(&mut self, out: &mut Outbox) {
        let clearing = self.clearings.pop_front().expect("the roster answers only what was asked");
        if let Some(peer) = clearing.peer {
            clearing.row.inspect(|row| Answer::Row(&to_json(row)).encode(out.to(peer)));
            Answer::End(None).encode(out.to(peer));
        }
    }

    #[cold]
    pub(super) fn handle_query(
        &mut self,
        peer: PeerId,
        query: Query,
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        if self.clearings.iter().any(|clearing| clearing.peer == Some(peer)) {
            return Err(Fault::OutOfOrder);
        }
        let mut next_page = None;
        match query {
            Query::Locks { cursor, marked_only } => {
                next_page = self.send_page(peer, cursor, marked_only, out);
            }
            Query::Lock { lock: Text(lock) } => {
                self.admit(lock)?;
                self.send_row(peer, lock, false, out);
            }
            Query::ClearMarks { lock: Text(lock) } => {
                self.admit(lock)?;
                if self.clearings.len() >= CLEARINGS_MAX {
                    return Err(Fault::Limit);
                }
                let row = self.visit(lock, out, |visit| {
                    let row = visit.describe();
                    visit.clear_marks();
                    Some(row).filter(|row| !row.marks.is_empty())
                });
                self.reports.note_clearing(row.as_ref().map(|_| lock));
                self.clearings.push_back(Clearing { peer: Some(peer), row });
                return Ok(());
            }
            Query::Shard => Answer::Row(&to_json(&self.row())).encode(out.to(peer)),
            Query::Contended => self.send_contended(peer, out),
            _ => return Err(Fault::Misrouted),
        }
        Answer::End(next_page).encode(out.to(peer));
        Ok(())
    }

    /// A queue that moves shows in recent waits, and one that stands still in its length.
    fn send_contended(&mut self, peer: PeerId, out: &mut Outbox) {
        let recent: BTreeMap<_, _> = self.activity.hot_locks(self.clock.now()).collect();
        let mut scores: BTreeMap<_, _> =
            recent.iter().map(|(&id, &waits)| (id, (false, waits))).collect();
        for lock in self.locks.with_waiters(QUEUES_SAMPLED) {
            let (is_stuck, score) = scores.entry(lock.id).or_default();
            let mut waiters =
                lock.waiters.iter_from(&self.locks.pools.waiters, lock.waiters.first());
            let waited = waiters.next().map(|first| self.clock.now() - first.since);
            *is_stuck = waited.unwrap_or_default().as_millis() >= ContentionRow::STUCK_MS.into();
            *score += lock.waiters.len() as u32;
        }
        let mut ranked = Vec::from_iter(scores);
        ranked.sort_by_key(|&(_, score)| Reverse(score));
        for (id, _) in ranked.into_iter().take(CONTENDED_LOCKS) {
            let mut lock = self.visit(id, out, |visit| visit.describe());
            lock.holders.truncate(1);
            lock.waiters.truncate(1);
            let row = ContentionRow { lock, recent_waits: recent.get(&id).copied().unwrap_or(0) };
            Answer::Row(&to_json(&row)).encode(out.to(peer));
        }
    }

    /// Walks down the table, as the sweep does, and returns where to go on.
    fn send_page(
        &mut self,
        peer: PeerId,
        cursor: Option<u32>,
        marked_only: bool,
        out: &mut Outbox,
    ) -> Option<u32> {
        let mut cursor =
            cursor.map_or(usize::MAX, |cursor| cursor as usize).min(self.locks.table.len());
        let end = cursor.saturating_sub(PAGE_ENTRIES);
        let mut described = 0;
        while cursor > end && described < PAGE_LOCKS {
            cursor -= 1;
            match self.locks.table[cursor] {
                Entry::Sole(hold, None) if marked_only && !self.members.is_void(hold.owner) => {}
                Entry::Shared(_) if marked_only => {}
                Entry::Vacant(_) => {}
                _ => {
                    self.send_row(peer, self.locks.table.id_at(cursor), marked_only, out);
                    described += 1;
                }
            }
        }
        Some(cursor as u32).filter(|&cursor| cursor > 0)
    }

    fn send_row(
        &mut self,
        peer: PeerId,
        lock: LockId,
        marked_only: bool,
        out: &mut Outbox,
    ) -> bool {
        let row = self.visit(lock, out, |visit| visit.describe());
        let in_use = row.holder_count + row.waiter_count > 0 || row.blocked_by.is_some();
        let wanted = !row.marks.is_empty() || in_use && !marked_only;
        if wanted {
            Answer::Row(&to_json(&row)).encode(out.to(peer));
        }
        wanted
    }
}

impl Visit<'_> {
    fn describe(&self) -> LockRow {
        let (lock, members, now) = (self.lock(), &self.shard.members, self.shard.clock.tenths());
        let session = |slot: Slot| Text(members[slot].session);
        let holder = |hold: &Hold, from: Option<Slot>| HolderRow {
            node: members[hold.owner.slot].node,
            session: session(hold.owner.slot),
            mode: Text(hold.mode),
            token: Text(hold.token),
            held_ms: now.milliseconds_since(hold.since),
            recalled: hold.recalled.iter().next().map(Text),
            inherited_from: from.map(session),
        };
        let waiter = |owner: Owner, mode, since: Time, claims: Option<SessionId>| WaiterRow {
            node: members[owner.slot].node,
            session: session(owner.slot),
            mode: Text(mode),
            waited_ms: (self.shard.clock.now() - since).as_millis() as u64,
            claims: claims.map(Text),
        };
        let heirs = lock
            .failed_holds
            .iter()
            .filter_map(|it| Some(holder(it.heir.as_ref()?, Some(it.from))));
        let holders = heirs
            .chain(lock.holds.iter(&self.shard.locks.pools.holds).map(|hold| holder(&hold, None)));
        let claims =
            lock.claims.iter().map(|it| waiter(it.owner, it.mode, it.since, Some(it.from)));
        let waiters = self.waiters().map(|it| waiter(it.owner, it.mode, it.since, None));
        let marks = lock.failed_holds.iter().filter(|failed| failed.marked).map(|failed| MarkRow {
            node: members[failed.from].node,
            session: session(failed.from),
            claimable: failed.orphan.is_some(),
        });
        let protecting = lock.failed_holds.iter().find(|it| members.protects(it)).map(|it| it.from);
        let barring = self.shard.barriers.any_recovery().filter(|_| !lock.waiters.is_empty());
        LockRow {
            lock: Text(lock.id),
            shard: self.shard.config.index,
            holders: holders.take(LockRow::LIST_MAX).collect(),
            waiters: waiters.chain(claims).take(LockRow::LIST_MAX).collect(),
            marks: marks.take(LockRow::LIST_MAX).collect(),
            holder_count: lock.holds.len() + lock.inherited().count(),
            waiter_count: lock.waiters.len() + lock.claims.len(),
            blocked_by: protecting.or(barring).map(session),
            grace: self.shard.barriers.is_grace(),
        }
    }
}
