//! Takes on the locks of the server before (R6, R7).
//!
//! The table is as that server's shards had it, and the record may have news that they lacked. So
//! everything is put in as it was, and the sweep applies the record as it would any news. To each
//! session it is as if its connection had broken (S4).

use std::collections::BTreeSet;

use super::Shard;
use super::blocks::Block;
use super::lock::{FailedHold, Hold, Orphan, Waiter};
use super::locks::Entry;
use super::members::{self, Member, Owner, Slot, Standing};
use super::ranges::RangeWaiter;
use crate::model::{LockId, SessionId};
use crate::replica::{PassedTable, Replica};
use crate::wire::change::{Holding, MemberNumber, Remains};
use crate::wire::{Ask, Ranged};

/// Locks whose cache misses overlap.
const PREFETCHED: usize = 16;

/// One of the predecessor's shards, on its way in.
struct Source<'a> {
    replica: &'a Replica,
    /// By its numbers for them: each session, and its slot here if the record has it.
    members: Vec<Option<(SessionId, Option<Slot>)>>,
    /// Locks with a value block whose writer has gone without a word (G7).
    distrusted: BTreeSet<LockId>,
}

impl Source<'_> {
    fn member(&self, number: MemberNumber) -> Option<(SessionId, Option<Slot>)> {
        *self.members.get(usize::from(number.get()))?
    }

    fn slot(&self, number: MemberNumber) -> Option<Slot> {
        self.member(number)?.1
    }

    fn leave_out(&mut self, lock: LockId, holding: Holding) {
        if holding.mode.is_dirty() && self.replica.values.contains_key(&lock) {
            self.distrusted.insert(lock);
        }
    }
}

impl Shard {
    pub(super) fn load_table(&mut self, table: &PassedTable) {
        let (index, is_alike) = (self.config.index, table.shards.len() == self.config.shards);
        for replica in if is_alike { &table.shards[index..=index] } else { &table.shards } {
            let member = |session| (session, self.members.find(session));
            let members = replica.sessions().map(|session| session.map(member)).collect();
            let source = &mut Source { replica, members, distrusted: BTreeSet::new() };
            self.load_holds(source);
            self.load_remnants(source);
            self.load_queues(source);
            self.load_range_holds(source);
            self.load_range_remnants(source);
            self.load_range_queues(source);
            self.load_values(source);
        }
    }

    /// Call it once everything is in.
    pub(super) fn apply_the_record(&mut self) {
        let failed = self.members.iter().filter(|(_, member)| member.has_ended());
        for slot in Vec::from_iter(failed.map(|(slot, _)| slot)) {
            self.members.note_news(slot);
            let swept = self.sweep_around(slot);
            self.members.recount(slot, swept);
        }
        self.wake_waiters();
    }

    fn load_holds(&mut self, source: &mut Source) {
        let mut ahead = source.replica.holds().skip(PREFETCHED);
        for (lock, holding) in source.replica.holds() {
            ahead.next().map(|(later, _)| self.locks.table.prefetch_bucket(later));
            if !self.owns(lock) {
                continue;
            }
            let Some(slot) = source.slot(holding.member) else {
                source.leave_out(lock, holding);
                continue;
            };
            let hold = self.hold_from(slot, holding);
            if self.locks.table.find(lock).is_some() {
                self.edit(lock, |visit| visit.add_hold(hold));
            } else {
                let block = Block::of(self.locks.insert(lock, Entry::Sole(hold, None)));
                self.members.count_hold(&hold, members::Change::Add(block));
            }
        }
    }

    fn load_remnants(&mut self, source: &mut Source) {
        for (&(lock, _), &remains) in &source.replica.remnants {
            if !self.owns(lock) {
                continue;
            }
            let Some(failed) = self.failed_hold_from(source, lock, remains) else { continue };
            self.edit(lock, |visit| visit.add_failed_hold(failed));
        }
    }

    fn failed_hold_from(
        &mut self,
        source: &mut Source,
        lock: LockId,
        remains: Remains,
    ) -> Option<FailedHold> {
        let Remains { marked, orphan, mut reprieved, .. } = remains;
        let heir = remains.heir.and_then(|holding| {
            let slot = self.if_live(source.slot(holding.member));
            if slot.is_none() {
                source.leave_out(lock, holding);
                reprieved = true;
            }
            Some(self.hold_from(slot?, holding))
        });
        Some(match source.member(remains.from) {
            Some((_, Some(from))) if !self.members[from].recovery.forgotten => {
                let orphan = orphan.map(|(mode, claimed)| Orphan { mode, claimed });
                FailedHold { marked, orphan, heir, reprieved, ..FailedHold::mark(from) }
            }
            // Its marks were all cleared, so the record has forgotten it. The hold still stands.
            Some((session, _)) if heir.is_some() => {
                let known = self.members.find(session);
                let from = known.unwrap_or_else(|| self.members.insert(Member::forgotten(session)));
                FailedHold { marked: false, heir, ..FailedHold::mark(from) }
            }
            _ => return None,
        })
    }

    fn load_queues(&mut self, source: &Source) {
        for (&lock, queue) in &source.replica.queues {
            for waiting in queue {
                let slot = self.if_live(source.slot(waiting.member));
                let Some(slot) = slot.filter(|_| self.owns(lock)) else { continue };
                let ask = Ask { want_value: waiting.want_value, ..Ask::new(waiting.mode) };
                let (owner, now) = (Owner { slot, connection: 0 }, self.clock.now());
                self.edit(lock, |visit| {
                    visit.add_waiter(Waiter::new(owner, ask, visit.hold_of(slot), now), None);
                });
            }
        }
    }

    fn load_range_holds(&mut self, source: &mut Source) {
        for (&(lock, member), runs) in &source.replica.ranges.holds {
            let Some(slot) = source.slot(member).filter(|_| self.owns(lock)) else {
                runs.iter().for_each(|(_, &holding)| source.leave_out(lock, holding));
                continue;
            };
            self.edit_ranges(lock, |visit| {
                for (range, &holding) in runs.iter() {
                    let hold = Some(visit.shard.hold_from(slot, holding));
                    visit.edit_as_is(range, |_, _| true, |_, _, piece| piece.set_hold(slot, hold));
                }
            });
        }
    }

    fn load_range_remnants(&mut self, source: &mut Source) {
        for (&(lock, _), runs) in &source.replica.ranges.remnants {
            if !self.owns(lock) {
                continue;
            }
            self.edit_ranges(lock, |visit| {
                for (range, &remains) in runs.iter() {
                    let failed = visit.shard.failed_hold_from(source, lock, remains);
                    visit.edit_as_is(range, |_, _| true, |_, _, it| it.failed_holds.extend(failed));
                }
            });
        }
    }

    fn load_range_queues(&mut self, source: &Source) {
        for (&lock, queue) in &source.replica.ranges.queues {
            for &Ranged { range, extent, message: waiting } in queue {
                let slot = self.if_live(source.slot(waiting.member));
                let Some(slot) = slot.filter(|_| self.owns(lock)) else { continue };
                let ask = Ask { want_value: waiting.want_value, ..Ask::new(waiting.mode) };
                let waiter =
                    Waiter::new(Owner { slot, connection: 0 }, ask, None, self.clock.now());
                self.edit_ranges(lock, |visit| {
                    let is_upgrade = visit.held_by(slot, range).is_above_null();
                    let waiter = RangeWaiter::new(Waiter { is_upgrade, ..waiter }, range, extent);
                    visit.add_waiter(visit.lock().waiters.len(), waiter);
                });
            }
        }
    }

    fn load_values(&mut self, source: &Source) {
        for (&lock, &value) in &source.replica.values {
            if !self.owns(lock) || source.distrusted.contains(&lock) {
                continue;
            }
            if self.locks.find_ranges(lock).is_some() {
                self.edit_ranges(lock, |it| it.set_value(it.lock().is_in_use().then_some(value)));
            } else {
                self.edit(lock, |visit| visit.set_value(visit.lock().is_in_use().then_some(value)));
            }
        }
    }

    fn if_live(&self, slot: Option<Slot>) -> Option<Slot> {
        slot.filter(|&slot| self.members[slot].standing == Standing::Live)
    }

    fn hold_from(&self, slot: Slot, Holding { token, mode, .. }: Holding) -> Hold {
        Hold::new(Owner { slot, connection: 0 }, mode, token, self.clock.tenths())
    }
}
