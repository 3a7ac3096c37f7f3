//! A shard's answers to operators, and to a session that asks who has a lock.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Shard;
use super::lock::Hold;
use super::locks::Entry;
use super::members::{Owner, Slot};
use super::visit::Visit;
use crate::model::limits::CLEARINGS_MAX;
use crate::model::{LockId, Origin, Party, SessionId, Time};
use crate::roster::mail::Cleared;
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{
    Answer, ContentionRow, HolderRow, LockRow, MarkRow, Query, Text, WaiterRow, to_json,
};
use crate::wire::{Fault, Features, Frame, Inspection, LockRemark, Message};

/// A page ends after this many locks described, or this many entries looked at.
const PAGE_LOCKS: usize = 64;
const PAGE_ENTRIES: usize = 16_384;
const CONTENDED_LOCKS: usize = 16;
/// Locks looked at for a queue that stands still.
const QUEUES_SAMPLED: usize = 2048;

/// An operator's clearing of marks, which is answered once it is durable.
#[derive(Default)]
pub struct Clearing {
    /// None if the operator has left.
    pub peer: Option<PeerId>,
    answer: Vec<u8>,
}

impl Shard {
    /// Says where an operator's connection is from, before its first bytes.
    pub fn note_origin(&mut self, peer: PeerId, origin: Option<Origin>) {
        self.origins.extend(origin.map(|origin| (peer, origin)));
    }

    #[cold]
    pub(super) fn handle_remark(
        &mut self,
        peer: PeerId,
        owner: Owner,
        frame: &Frame,
        body: &[u8],
        out: &mut Outbox,
    ) -> Result<(), Fault> {
        if !self.members[owner.slot].features.contains(Features::MEMBERS) {
            return Err(Fault::UnknownOpcode);
        }
        match LockRemark::decode(frame, body)? {
            LockRemark::Name(name) => {
                let lock = LockId::named(name);
                if !self.owns(lock) {
                    return Err(Fault::Misrouted);
                }
                self.names.insert(lock, name, |lock| self.locks.table.find(lock).is_some());
            }
            LockRemark::Inspect(lock) => {
                self.admit(lock)?;
                let row = self.visit(lock, out, |visit| visit.describe());
                let party = |node, Text(session), Text(mode), from: Option<Text<_>>| Party {
                    node,
                    session,
                    mode,
                    inherited_from: from.map(|it| it.0),
                };
                for HolderRow { node, session, mode, inherited_from, .. } in row.holders {
                    Inspection::Holder(party(node, session, mode, inherited_from))
                        .encode(out.to(peer));
                }
                for WaiterRow { node, session, mode, claims, .. } in row.waiters {
                    Inspection::Waiter(party(node, session, mode, claims)).encode(out.to(peer));
                }
                let (holders, waiters) = (row.holder_count as u32, row.waiter_count as u32);
                Inspection::End { holders, waiters }.encode(out.to(peer));
            }
        }
        Ok(())
    }

    pub(super) fn confirm_clearing(&mut self, out: &mut Outbox) {
        let clearing = self.clearings.pop_front().expect("the roster answers only what was asked");
        if let Some(peer) = clearing.peer {
            out.to(peer).extend(clearing.answer);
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
                next_page = self.walk_page(cursor, marked_only, |shard, lock| {
                    shard.send_row(peer, lock, marked_only, out);
                });
            }
            Query::Lock { lock: Text(lock) } => {
                self.admit(lock)?;
                self.send_row(peer, lock, false, out);
            }
            Query::ClearMarks { .. } | Query::ClearPage { .. }
                if self.clearings.len() >= CLEARINGS_MAX =>
            {
                return Err(Fault::Limit);
            }
            Query::ClearMarks { lock: Text(lock) } => {
                self.admit(lock)?;
                let mut answer = Vec::new();
                self.clear(lock, None, &mut answer, out);
                let cleared =
                    if answer.is_empty() { Cleared::Nothing } else { Cleared::Lock(lock) };
                Answer::End(None).encode(&mut answer);
                self.answer_once_durable(peer, answer, cleared);
                return Ok(());
            }
            Query::ClearPage { cursor, session, durable } => {
                let (session, mut answer) = (session.map(|it| it.0), Vec::new());
                let next_page = self.walk_page(cursor, true, |shard, lock| {
                    shard.clear(lock, session, &mut answer, out);
                });
                Answer::End(next_page).encode(&mut answer);
                match durable || next_page.is_none() {
                    true => self.answer_once_durable(peer, answer, Cleared::Many(session)),
                    false => out.to(peer).extend(answer),
                }
                return Ok(());
            }
            Query::Shard => Answer::Row(&to_json(&self.row())).encode(out.to(peer)),
            Query::Contended => self.send_contended(peer, out),
            _ => return Err(Fault::Misrouted),
        }
        Answer::End(next_page).encode(out.to(peer));
        Ok(())
    }

    /// Clears one failure's mark on a lock, or all. If there was one, `answer` gets the old row.
    fn clear(
        &mut self,
        lock: LockId,
        of: Option<SessionId>,
        answer: &mut Vec<u8>,
        out: &mut Outbox,
    ) {
        self.visit(lock, out, |visit| {
            let row = visit.describe();
            let is_meant = |from: Slot, visit: &Visit| {
                of.is_none_or(|it| it == visit.shard.members[from].session)
            };
            let mut was_marked = false;
            for index in 0..visit.lock().failed_holds.len() {
                if is_meant(visit.lock().failed_holds[index].from, visit) {
                    was_marked |=
                        visit.edit_failed_hold(index, |it| std::mem::take(&mut it.marked));
                }
            }
            if was_marked {
                Answer::Row(&to_json(&row)).encode(answer);
            }
        });
    }

    fn answer_once_durable(&mut self, peer: PeerId, answer: Vec<u8>, cleared: Cleared) {
        self.reports.note_clearing(cleared, self.origins.get(&peer).copied());
        self.clearings.push_back(Clearing { peer: Some(peer), answer });
    }

    /// A queue that moves shows in recent waits, and one that stands still in its length.
    fn send_contended(&mut self, peer: PeerId, out: &mut Outbox) {
        let recent: BTreeMap<_, _> = self.activity.hot_locks(self.clock.now()).collect();
        let mut scores: BTreeMap<_, _> =
            recent.iter().map(|(&id, &waits)| (id, (false, waits))).collect();
        self.oldest_wait();
        let oldest = self.search.oldest.and_then(|id| self.locks.find_full(id));
        let sampled = self
            .locks
            .in_full_form()
            .iter()
            .take(QUEUES_SAMPLED)
            .filter(|it| Some(it.id) != self.search.oldest);
        for lock in sampled.chain(oldest).filter(|it| !it.waiters.is_empty()) {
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
    fn walk_page(
        &mut self,
        cursor: Option<u32>,
        marked_only: bool,
        mut each: impl FnMut(&mut Self, LockId),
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
                    each(self, self.locks.table.id_at(cursor));
                    described += 1;
                }
            }
        }
        Some(cursor as u32).filter(|&cursor| cursor > 0)
    }

    fn send_row(&mut self, peer: PeerId, lock: LockId, marked_only: bool, out: &mut Outbox) {
        let row = self.visit(lock, out, |visit| visit.describe());
        let in_use = row.holder_count + row.waiter_count > 0 || row.blocked_by.is_some();
        let wanted = !row.marks.is_empty() || in_use && !marked_only;
        if wanted {
            Answer::Row(&to_json(&row)).encode(out.to(peer));
        }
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
            recalled: hold.recalls.recalled().iter().next().map(Text),
            inherited_from: from.map(session),
            place: None,
        };
        let waiter = |owner: Owner, mode, since: Time, claims: Option<SessionId>| WaiterRow {
            node: members[owner.slot].node,
            session: session(owner.slot),
            mode: Text(mode),
            waited_ms: (self.shard.clock.now() - since).as_millis() as u64,
            claims: claims.map(Text),
            place: None,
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
            name: self.shard.names.get(lock.id).map(Into::into),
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
