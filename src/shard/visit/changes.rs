//! Every change that a visit can make to its lock. Each keeps the members' counts right, and
//! tells the standby.

use super::Visit;
use crate::model::limits::CROWD_HOLDERS;
use crate::model::{ByteRange, LockId, Mode, ModeSet, Value};
use crate::record::Mark;
use crate::roster::mail::MarkChange;
use crate::shard::Shard;
use crate::shard::lock::{Announced, Claim, FailedHold, Hold, Queue, Recalls, Waiter};
use crate::shard::members::{Change, Members, Slot};
use crate::transport::Outbox;
use crate::wire::change::Change as Told;

impl Visit<'_> {
    pub fn add_hold(&mut self, hold: Hold) {
        self.change_hold(None, Some(hold));
    }

    pub fn remove_hold(&mut self, hold: Hold) {
        self.change_hold(Some(hold), None);
    }

    pub fn replace_hold(&mut self, old: Hold, new: Hold) {
        self.change_hold(Some(old), Some(new));
    }

    /// Both are the same member's.
    #[inline]
    pub fn change_hold(&mut self, old: Option<Hold>, new: Option<Hold>) {
        old.inspect(|&old| self.take_hold_out(old));
        new.inspect(|&new| self.put_hold_in(new));
        self.shard.members.count_debt((self.lock.id, None), old, new);
    }

    fn put_hold_in(&mut self, hold: Hold) {
        self.check_new_hold(hold);
        let Shard { members, locks, .. } = self.shard;
        members.sharing += usize::from(!self.lock.holds.is_empty());
        members.count_hold(&hold, Change::Add(self.block));
        self.lock.holds.insert(&mut locks.pools.holds, hold, || locks.table.hash(self.lock.id));
        self.shard.stream_change(Told::Hold(self.lock.id, hold.into()));
        self.steps += 1;
    }

    fn take_hold_out(&mut self, hold: Hold) {
        let Shard { members, locks, .. } = self.shard;
        self.lock.holds.remove(&mut locks.pools.holds, hold);
        members.count_hold(&hold, Change::Remove);
        members.sharing -= usize::from(!self.lock.holds.is_empty());
        self.shard.stream_change(Told::NoHold(self.lock.id, hold.owner.slot.into()));
        self.steps += 1;
    }

    /// Gives an ordinary hold these recalls, and tells its holder.
    pub fn revise_hold(&mut self, hold: Hold, recalls: Recalls) {
        let Shard { members, locks, activity, .. } = self.shard;
        let hold = self.lock.holds.get_mut(&mut locks.pools.holds, hold).expect("it was just read");
        activity.recalls += revise(self.lock.id, hold, recalls, members, self.out);
    }

    /// The same for each that blocks one of `modes`.
    #[inline]
    pub fn revise_blockers(&mut self, modes: ModeSet, revised: impl Fn(&Queue, &Hold) -> Recalls) {
        let Shard { members, locks, activity, .. } = self.shard;
        self.lock.holds.for_each_blocker(&mut locks.pools.holds, modes, |hold| {
            self.steps += 1;
            let recalls = revised(&self.lock.waiters, hold);
            activity.recalls += revise(self.lock.id, hold, recalls, members, self.out);
        });
    }

    /// The same for each that may not have been recalled for `wanted`, but for the asker's own.
    pub fn revise_unrecalled(
        &mut self,
        wanted: Mode,
        asker: Slot,
        revised: impl Fn(&Hold) -> Recalls,
    ) {
        let Shard { members, locks, activity, .. } = self.shard;
        self.lock.holds.offer_recall(&mut locks.pools.holds, wanted, Some(asker), |hold| {
            self.steps += 1;
            activity.recalls += revise(self.lock.id, hold, revised(hold), members, self.out);
        });
    }

    #[inline]
    pub fn set_announced(&mut self, announced: Announced) {
        self.lock.announced = announced;
    }

    /// A hold is not awaited by its own session's request. So it matters to a holder when it
    /// becomes the only one to wait for a mode, and when it stops being that.
    #[inline]
    fn note_sole_asker(&mut self, mode: Mode) {
        let hold = self.lock.waiters.sole_asker(mode).and_then(|slot| self.hold_of(slot));
        self.shard.upgraders.extend(hold.filter(|it| !it.mode.fits(mode)).map(|it| it.owner.slot));
    }

    /// Queues a request in front of that of `behind`, or at the back.
    pub fn add_waiter(&mut self, waiter: Waiter, behind: Option<Slot>) {
        self.note_sole_asker(waiter.mode);
        let Shard { members, locks, .. } = self.shard;
        members.count_waiting(waiter.owner, Change::Add(self.block));
        let hash = || locks.table.hash(self.lock.id);
        self.lock.waiters.insert(&mut locks.pools.waiters, waiter, behind, hash);
        self.shard.stream_change(Told::Waiter(self.lock.id, waiter.into(), behind.map(Slot::into)));
        self.note_sole_asker(waiter.mode);
    }

    /// Takes a member's request out, if it has one, and says whose was behind it.
    pub fn remove_waiter(&mut self, slot: Slot) -> Option<(Waiter, Option<Slot>)> {
        let Shard { members, locks, .. } = self.shard;
        let (waiter, behind) = self.lock.waiters.remove(&mut locks.pools.waiters, slot)?;
        members.count_waiting(waiter.owner, Change::Remove);
        self.shard.stream_change(Told::NoWaiter(self.lock.id, slot.into()));
        // A crowd may go on taking the mode for awaited, and this holder never did.
        if waiter.is_upgrade && self.lock.holds.len() >= CROWD_HOLDERS {
            self.shard.upgraders.push(slot);
        }
        self.note_sole_asker(waiter.mode);
        self.steps += 1;
        Some((waiter, behind))
    }

    pub fn add_claim(&mut self, claim: Claim) {
        self.shard.members.count_waiting(claim.owner, Change::Add(self.block));
        self.shard.members.note_named(claim.from, self.block);
        self.shard.members.claiming += 1;
        self.lock.claims.reserve_exact(1);
        self.lock.claims.push(claim);
    }

    pub fn remove_claim(&mut self, index: usize) -> Claim {
        let claim = self.lock.claims.remove(index);
        self.shard.members.count_waiting(claim.owner, Change::Remove);
        self.shard.members.claiming -= 1;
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
        if self.is_piece {
            return change(&mut self.lock.failed_holds);
        }
        let gone = old.map(|old| Told::NoRemnant(self.lock.id, old.from.into()));
        let told = new.map(|new| Told::Remnant(self.lock.id, new.into())).or(gone);
        self.shard.stream_change(told.expect("something has changed"));
        let members = &mut self.shard.members;
        members.marked -= usize::from(self.lock.is_marked());
        old.inspect(|old| members.count_failed_hold(old, Change::Remove));
        change(&mut self.lock.failed_holds);
        new.inspect(|new| members.count_failed_hold(new, Change::Add(self.block)));
        members.marked += usize::from(self.lock.is_marked());
        let from = old.or(new).map(|failed| failed.from);
        members.count_debt(
            (self.lock.id, from),
            old.and_then(|it| it.heir),
            new.and_then(|it| it.heir),
        );

        let (failed, [old, new]) = (old.or(new), [old, new].map(|it| it?.recorded));
        if let Some(failed) = failed.filter(|_| old != new) {
            let failed = &mut members[failed.from];
            failed.recovery.reported = None;
            let mark = Mark { from: failed.session, lock: self.lock.id, range: ByteRange::WHOLE };
            self.shard.reports.note_mark(MarkChange { mark, old, new });
        }
    }

    pub fn set_value(&mut self, value: Option<Value>) {
        if std::mem::replace(&mut self.lock.value, value) != value {
            self.shard.stream_change(Told::Value(self.lock.id, value.as_ref()));
        }
    }
}

/// Returns how many recalls it has sent.
#[inline]
fn revise(
    lock: LockId,
    hold: &mut Hold,
    recalls: Recalls,
    members: &mut Members,
    out: &mut Outbox,
) -> u64 {
    let old = *hold;
    if old.recalls == recalls {
        return 0;
    }
    hold.recalls = recalls;
    members.count_debt((lock, None), Some(old), Some(*hold));
    members[old.owner.slot].send_recalls((lock, None), old, recalls, out)
}
