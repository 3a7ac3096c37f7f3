//! Tells holders what they block, and when nobody waits for that any more (G4, G5).

use super::Shard;
use super::lock::{Announced, Hold, Recalls};
use super::members::{Member, Slot};
use super::visit::Visit;
use crate::model::limits::{CROWD_HOLDERS, CROWDS_MAX};
use crate::model::{LockId, Mode, ModeSet, SessionId};
use crate::transport::Outbox;
use crate::wire::{Features, Message, ShardReply};

impl Visit<'_> {
    /// Brings the recalls into line with the whole queue, not just its head.
    #[inline]
    pub fn recall_blockers(&mut self) {
        if !self.lock().waiters.is_empty() || !self.lock().announced.to_some.is_empty() {
            self.announce(true);
        }
    }

    fn announce(&mut self, may_put_off: bool) {
        let Announced { to_some, to_all } = self.lock().announced;
        // On a lock that is held back, requests wait for the recovery and not for the holders.
        let is_held_back = self.is_held_back();
        let wanted = if is_held_back { ModeSet::EMPTY } else { self.lock().waiters.wanted() };
        let mut kept = to_some - wanted;
        if !(may_put_off && self.puts_off(kept)) {
            kept = ModeSet::EMPTY;
        }
        self.set_announced(Announced { to_some: wanted | kept, to_all: wanted | (to_all & kept) });
        self.revise_blockers((wanted - to_all) | (to_some - wanted - kept), |queue, hold| {
            let awaited = (queue.blocked_by(hold) & wanted) | (hold.recalls.awaited() & kept);
            Recalls::new(hold.recalls.recalled(), awaited)
        });
        while let Some(slot) = self.shard.upgraders.pop() {
            if let Some(hold) = self.hold_of(slot) {
                let recalls = self.due_to(hold, wanted);
                self.revise_hold(hold, recalls);
            }
        }
        self.revise_heirs(|heir| {
            Recalls::new(heir.recalls.recalled(), wanted.blocked_by(heir.mode))
        });
    }

    /// Whether the news that nobody waits for these modes is left to the next survey. A rival that
    /// times out and asks again would otherwise cost two frames for each holder each time.
    fn puts_off(&mut self, modes: ModeSet) -> bool {
        if modes.is_empty() || self.lock().holds.count_blockers(modes) < CROWD_HOLDERS {
            return false;
        }
        let id = self.lock().id;
        let crowds = &mut self.shard.crowds;
        if !crowds.contains(&id) && crowds.len() < CROWDS_MAX {
            crowds.push(id);
            self.shard.reports.ask_for_survey();
        }
        crowds.contains(&id)
    }

    /// The recalls for one hold that is dealt with apart from the others. Nothing is put off for it.
    fn due_to(&mut self, hold: Hold, wanted: ModeSet) -> Recalls {
        let Announced { to_some, to_all } = self.lock().announced;
        let kept = (to_some - wanted).blocked_by(hold.mode);
        self.set_announced(Announced { to_some, to_all: to_all - kept });
        Recalls::new(hold.recalls.recalled(), self.lock().waiters.blocked_by(&hold) & wanted)
    }

    /// Recalls a hold that has just been granted, and is yet to be put into the lock.
    #[inline]
    pub fn recall_granted(&mut self, hold: Hold) -> Hold {
        let recalls = self.due_to(hold, self.lock().waiters.wanted());
        self.tell(hold, None, recalls);
        Hold { recalls, ..hold }
    }

    /// Recalls for a request that does not stay to wait.
    pub fn hint(&mut self, wanted: Mode, asker: Slot) {
        let hinted = |hold: &Hold| {
            let recalled = hold.recalls.recalled() | ModeSet::from_iter([wanted]);
            Recalls::new(recalled.blocked_by(hold.mode), hold.recalls.awaited())
        };
        self.revise_unrecalled(wanted, asker, hinted);
        self.revise_heirs(hinted);
    }

    fn revise_heirs(&mut self, revised: impl Fn(&Hold) -> Recalls) {
        for index in 0..self.lock().failed_holds.len() {
            let failed = self.lock().failed_holds[index];
            let Some(heir) = failed.heir else { continue };
            let recalls = revised(&heir);
            self.edit_failed_hold(index, |failed| failed.heir = Some(Hold { recalls, ..heir }));
            self.tell(heir, Some(self.shard.members[failed.from].session), recalls);
        }
    }

    fn tell(&mut self, hold: Hold, from: Option<SessionId>, recalls: Recalls) {
        self.shard.activity.recalls += self.send_recalls(hold, from, recalls);
    }

    pub fn repeat_recalls(&mut self, hold: Hold, from: Option<SessionId>) {
        self.send_recalls(Hold { recalls: Recalls::NONE, ..hold }, from, hold.recalls);
    }
}

impl Member {
    /// Sends what takes its hold to these recalls, unless it has yet to restate the hold (S4).
    /// Returns how many recalls that is.
    #[inline]
    pub fn send_recalls(
        &self,
        (lock, from): (LockId, Option<SessionId>),
        hold: Hold,
        new: Recalls,
        out: &mut Outbox,
    ) -> u64 {
        if new == hold.recalls {
            return 0;
        }
        let peer = self.peer.filter(|_| self.connection == hold.owner.connection);
        let send = |reply: ShardReply| _ = peer.map(|peer| reply.encode(out.to(peer)));
        self.tell_recalls((lock, from), hold.recalls, new, send)
    }

    #[inline]
    pub fn tell_recalls(
        &self,
        (lock, from): (LockId, Option<SessionId>),
        old: Recalls,
        new: Recalls,
        mut send: impl FnMut(ShardReply),
    ) -> u64 {
        let fresh = new.recalled() - old.recalled();
        if !self.features.contains(Features::AWAITED) {
            // Weakest first, since such a client drops a recall that an earlier one covers.
            let wanted = Mode::ALL.into_iter().filter(|&mode| fresh.contains(mode));
            wanted.for_each(|wanted| send(ShardReply::Recall(lock, from, wanted)));
            return fresh.bits().count_ones().into();
        }
        if !(old.awaited() - new.awaited()).is_empty() {
            send(ShardReply::Awaited(lock, from, old.awaited() & new.awaited()));
        }
        let (recalls, hints) = (new.awaited() - old.awaited(), fresh - new.awaited());
        recalls.iter().for_each(|wanted| send(ShardReply::Recall(lock, from, wanted)));
        hints.iter().for_each(|wanted| send(ShardReply::Hint(lock, from, wanted)));
        (recalls | hints).bits().count_ones().into()
    }
}

impl Shard {
    /// Sends what was put off.
    pub(super) fn tell_crowds(&mut self, out: &mut Outbox) {
        for lock in self.crowds.clone() {
            if self.locks.find_ranges(lock).is_none() {
                self.visit(lock, out, |visit| visit.announce(false));
            }
        }
        self.crowds.clear();
    }
}
