//! Every change that a visit can make to its lock. Each keeps the members' counts right.

use super::Visit;
use crate::model::{Mode, Value};
use crate::record::Mark;
use crate::roster::mail::MarkChange;
use crate::shard::Shard;
use crate::shard::lock::{Claim, FailedHold, Hold, Waiter};
use crate::shard::members::{Change, Slot};
use crate::wire::{Message, ShardReply};

impl Visit<'_> {
    pub fn add_hold(&mut self, hold: Hold) {
        self.check_new_hold(hold);
        let Shard { members, locks, .. } = self.shard;
        members.sharing += usize::from(!self.lock.holds.is_empty());
        members.count_hold(&hold, Change::Add(self.block));
        self.lock.holds.insert(&mut locks.pools.holds, hold, || locks.table.hash(self.lock.id));
        self.steps += 1;
    }

    pub fn remove_hold(&mut self, hold: Hold) {
        let Shard { members, locks, .. } = self.shard;
        self.lock.holds.remove(&mut locks.pools.holds, hold);
        members.count_hold(&hold, Change::Remove);
        members.sharing -= usize::from(!self.lock.holds.is_empty());
        self.steps += 1;
    }

    pub fn replace_hold(&mut self, old: Hold, new: Hold) {
        self.remove_hold(old);
        self.add_hold(new);
    }

    /// Recalls the ordinary holds that block `wanted`, but for the asker's own (G4).
    pub fn recall_holds(&mut self, wanted: Mode, asker: Option<Slot>) {
        let Shard { members, locks, activity, .. } = self.shard;
        self.lock.holds.offer_recall(&mut locks.pools.holds, wanted, asker, |hold| {
            self.steps += 1;
            let is_first = hold.recalled.is_empty();
            if hold.recall(wanted) {
                activity.recalls += 1;
                members[hold.owner.slot].counts.recalled += usize::from(is_first);
                if let Some(peer) = members.peer_of(hold.owner) {
                    ShardReply::Recall(self.lock.id, None, wanted).encode(self.out.to(peer));
                }
            }
        });
    }

    /// Queues a request in front of that of `behind`, or at the back.
    pub fn add_waiter(&mut self, waiter: Waiter, behind: Option<Slot>) {
        let Shard { members, locks, .. } = self.shard;
        members.count_waiting(waiter.owner, Change::Add(self.block));
        let hash = || locks.table.hash(self.lock.id);
        self.lock.waiters.insert(&mut locks.pools.waiters, waiter, behind, hash);
    }

    /// Takes a member's request out, if it has one, and says whose was behind it.
    pub fn remove_waiter(&mut self, slot: Slot) -> Option<(Waiter, Option<Slot>)> {
        let Shard { members, locks, .. } = self.shard;
        let (waiter, behind) = self.lock.waiters.remove(&mut locks.pools.waiters, slot)?;
        members.count_waiting(waiter.owner, Change::Remove);
        self.steps += 1;
        Some((waiter, behind))
    }

    pub fn add_claim(&mut self, claim: Claim) {
        self.shard.members.count_waiting(claim.owner, Change::Add(self.block));
        self.shard.members.note_named(claim.from, self.block);
        self.lock.claims.push(claim);
    }

    pub fn remove_claim(&mut self, index: usize) -> Claim {
        let claim = self.lock.claims.remove(index);
        self.shard.members.count_waiting(claim.owner, Change::Remove);
        claim
    }

    /// Returns its index.
    pub fn add_failed_hold(&mut self, failed: FailedHold) -> usize {
        self.change_failed_holds(None, Some(failed), |all| {
            all.reserve_exact(1);
            all.push(failed);
        });
        self.lock.failed_holds.len() - 1
    }

    pub fn edit_failed_hold<R>(
        &mut self,
        index: usize,
        edit: impl FnOnce(&mut FailedHold) -> R,
    ) -> R {
        let old = self.lock.failed_holds[index];
        let mut new = old;
        let result = edit(&mut new);
        if new != old {
            self.change_failed_holds(Some(old), Some(new), |all| all[index] = new);
        }
        result
    }

    pub fn remove_failed_hold(&mut self, index: usize) {
        let old = self.lock.failed_holds[index];
        self.change_failed_holds(Some(old), None, |all| _ = all.remove(index));
    }

    fn change_failed_holds(
        &mut self,
        old: Option<FailedHold>,
        new: Option<FailedHold>,
        change: impl FnOnce(&mut Vec<FailedHold>),
    ) {
        let members = &mut self.shard.members;
        members.marked -= usize::from(self.lock.is_marked());
        old.inspect(|old| members.count_failed_hold(old, Change::Remove));
        change(&mut self.lock.failed_holds);
        new.inspect(|new| members.count_failed_hold(new, Change::Add(self.block)));
        members.marked += usize::from(self.lock.is_marked());

        let (failed, [old, new]) = (old.or(new), [old, new].map(|it| it?.recorded));
        if let Some(failed) = failed.filter(|_| old != new) {
            let failed = &mut members[failed.from];
            failed.recovery.reported = None;
            let mark = Mark { from: failed.session, lock: self.lock.id };
            self.shard.reports.note_mark(MarkChange { mark, old, new });
        }
    }

    pub fn set_value(&mut self, value: Option<Value>) {
        self.lock.value = value;
    }
}
