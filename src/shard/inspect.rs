//! A shard's answers to operators, and to a session that asks who has a lock.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Shard;
use super::locks::Entry;
use super::members::Owner;
use super::ranges::Piece;
use super::visit::Visit;
use crate::model::limits::CLEARINGS_MAX;
use crate::model::{ByteRange, LockId, Origin, Party, SessionId};
use crate::roster::mail::Cleared;
use crate::transport::{Outbox, PeerId};
use crate::wire::operator::{Answer, ContentionRow, HolderRow, Query, Text, WaiterRow, to_json};
use crate::wire::{Fault, Features, Frame, Inspection, LockRemark, Message, Ranged};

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
                let row = self.lock_row(lock, out);
                let party = |node,
                             Text(session),
                             Text(mode),
                             range: Option<Text<_>>,
                             from: Option<Text<_>>| {
                    let range = range.map_or(ByteRange::WHOLE, |it| it.0);
                    Party { node, session, mode, range, inherited_from: from.map(|it| it.0) }
                };
                let takes_ranges = self.members[owner.slot].features.contains(Features::RANGES);
                let mut send = |party: Party, part: fn(Party) -> Inspection| {
                    let range = if takes_ranges { party.range } else { ByteRange::WHOLE };
                    Ranged::new(range, part(party)).encode(out.to(peer));
                };
                for HolderRow { node, session, mode, range, inherited_from, .. } in row.holders {
                    send(party(node, session, mode, range, inherited_from), Inspection::Holder);
                }
                for WaiterRow { node, session, mode, range, claims, .. } in row.waiters {
                    send(party(node, session, mode, range, claims), Inspection::Waiter);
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
            Query::Waits => {
                let waits = self.waits();
                waits.rows.iter().for_each(|it| Answer::Row(&to_json(it)).encode(out.to(peer)));
                next_page = waits.is_partial.then_some(1);
            }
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
        let (row, mut was_marked) = (self.lock_row(lock, out), false);
        let mut clear = |visit: &mut Visit| {
            for index in 0..visit.lock().failed_holds.len() {
                let from = visit.lock().failed_holds[index].from;
                if of.is_none_or(|it| it == visit.shard.members[from].session) {
                    was_marked |=
                        visit.edit_failed_hold(index, |it| std::mem::take(&mut it.marked));
                }
            }
        };
        if self.is_whole(lock, ByteRange::WHOLE) {
            self.visit(lock, out, clear);
        } else {
            self.visit_ranges(lock, ByteRange::WHOLE, out, |visit| {
                let is_marked = |_: &_, piece: Option<&Piece>| piece.is_some_and(Piece::is_marked);
                visit.edit(ByteRange::WHOLE, is_marked, |visit, _, it| {
                    visit.as_lock(it, &mut clear)
                });
            });
        }
        if was_marked {
            Answer::Row(&to_json(&row)).encode(answer);
        }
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
        let sampled = self.queues(0).take(QUEUES_SAMPLED);
        let sampled = sampled.flatten().filter(|it| Some(it.lock) != self.search.oldest);
        for queue in sampled.chain(self.search.oldest.and_then(|id| self.queue_of(id))) {
            let (is_stuck, score) = scores.entry(queue.lock).or_default();
            let waited = self.clock.now() - queue.since;
            *is_stuck = waited.as_millis() >= ContentionRow::STUCK_MS.into();
            *score += queue.length as u32;
        }
        let mut ranked = Vec::from_iter(scores);
        ranked.sort_by_key(|&(_, score)| Reverse(score));
        for (id, _) in ranked.into_iter().take(CONTENDED_LOCKS) {
            let mut lock = self.lock_row(id, out);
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
        let row = self.lock_row(lock, out);
        let in_use = row.holder_count + row.waiter_count > 0 || row.blocked_by.is_some();
        let wanted = !row.marks.is_empty() || in_use && !marked_only;
        if wanted {
            Answer::Row(&to_json(&row)).encode(out.to(peer));
        }
    }
}
