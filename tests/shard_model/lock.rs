//! One lock of the model, and the rules of granting it (G1 to G8).

use std::collections::{BTreeMap, BTreeSet};

use heirlock::internals::model::ModeSet;
use heirlock::internals::wire::{Ask, Lowering};
use heirlock::{LockId, Mode, Refusal, SessionId, Token, Value};

use crate::failures::FailedHold;
use crate::model::{Breach, World};

/// G1, copied from the rules rather than taken from the crate.
pub fn fits(one: Mode, other: Mode) -> bool {
    const TABLE: [&[u8; 6]; 6] = [b"yyyyyy", b"yyyyy-", b"yyy---", b"yy-y--", b"yy----", b"y-----"];
    TABLE[one as usize][other as usize] == b'y'
}

fn covers(strong: Mode, weak: Mode) -> bool {
    Mode::ALL.into_iter().all(|mode| !fits(strong, mode) || fits(weak, mode))
}

/// Modes, by number.
type Modes = BTreeSet<u8>;

fn strongest_first(modes: &Modes) -> impl Iterator<Item = Mode> + use<> {
    modes.clone().into_iter().rev().map(|number| Mode::ALL[usize::from(number)])
}

/// Whether it offers `AWAITED`. The others stand for clients of the first release.
pub fn hears_of_waits(session: SessionId) -> bool {
    !session.get().is_multiple_of(3)
}

/// Who is told, about which lock, and for a claim the failed session.
pub type Topic = (SessionId, LockId, Option<SessionId>);
pub type Said = (Topic, Reply);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Granted { mode: Mode, token: Token, unrecovered: bool, value: Option<Value> },
    Refused(Refusal),
    Queued,
    Recall(Mode),
    Hint(Mode),
    Awaited(ModeSet),
    Confirmed(Token),
}

#[derive(Clone, Debug)]
pub struct Hold {
    pub session: SessionId,
    pub from: Option<SessionId>,
    pub mode: Mode,
    pub token: Token,
    recalled: Modes,
    pub awaited: Modes,
}

#[derive(Debug)]
pub struct Lock {
    id: LockId,
    pub holds: Vec<Hold>,
    pub queue: Vec<(SessionId, Ask)>,
    /// The claimant, and the session that it names.
    pub claims: Vec<(SessionId, SessionId)>,
    pub failed_holds: BTreeMap<SessionId, FailedHold>,
    pub value: Option<Value>,
}

impl Lock {
    pub fn new(id: LockId) -> Self {
        let (holds, queue, claims, failed_holds, value) = Default::default();
        Self { id, holds, queue, claims, failed_holds, value }
    }

    pub fn exists(&self) -> bool {
        self.holds.len() + self.queue.len() + self.claims.len() + self.failed_holds.len() > 0
    }

    pub fn say(
        &self,
        world: &mut World,
        session: SessionId,
        from: Option<SessionId>,
        reply: Reply,
    ) {
        world.said.push(((session, self.id, from), reply));
    }

    pub fn refuse(
        &self,
        world: &mut World,
        session: SessionId,
        from: Option<SessionId>,
        why: Refusal,
    ) {
        world.reached.push(why.name());
        self.say(world, session, from, Reply::Refused(why));
    }

    fn own_hold(&self, session: SessionId) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.is_own(session))
    }

    fn is_free_for(&self, session: SessionId, mode: Mode) -> bool {
        self.holds.iter().all(|hold| hold.is_own(session) || fits(hold.mode, mode))
    }

    pub fn acquire(
        &mut self,
        world: &mut World,
        session: SessionId,
        ask: Ask,
    ) -> Result<(), Breach> {
        if self.queue.iter().any(|&(waiter, _)| waiter == session) {
            return Err(Breach);
        }
        let old = self.own_hold(session).map_or(Mode::Null, |hold| hold.mode);
        if let Some(hold) = self.own_hold(session).filter(|_| covers(old, ask.mode)) {
            self.tell_grant(world, hold, ask.want_value);
            return Ok(());
        }
        if !covers(ask.mode, old) {
            world.reached.push("between PR and CW");
            return Err(Breach);
        }
        let first_blocked = self.queue.iter().position(|(_, waiter)| !fits(old, waiter.mode));
        let place = first_blocked.unwrap_or(self.queue.len());
        let is_next = place == 0 && self.is_free_for(session, ask.mode);
        let blocks = |&(behind, _): &(SessionId, Ask)| {
            self.own_hold(behind).is_some_and(|hold| !fits(hold.mode, ask.mode))
        };
        let held_back = self.is_held_back(world);
        if !held_back && (is_next || ask.mode == Mode::Null) {
            self.grant(world, session, ask);
        } else if ask.nowait {
            self.refuse(world, session, None, Refusal::WouldBlock);
            if !held_back {
                self.hint(world, session, ask.mode);
            }
        } else if self.queue[place..].iter().any(blocks) {
            self.refuse(world, session, None, Refusal::Deadlock);
        } else {
            world.reached.extend(first_blocked.map(|_| "upgrade passes a waiter"));
            self.queue.insert(place, (session, ask));
            if ask.tell_queued {
                self.say(world, session, None, Reply::Queued);
            }
        }
        Ok(())
    }

    fn grant(&mut self, world: &mut World, session: SessionId, ask: Ask) {
        let old = self.own_hold(session).map(|hold| (hold.recalled.clone(), hold.awaited.clone()));
        let (recalled, awaited) = old.unwrap_or_default();
        if !recalled.is_empty() {
            world.reached.push("recall outlasts an upgrade");
        }
        self.holds.retain(|hold| !hold.is_own(session));
        let hold = Hold { recalled, awaited, ..Hold::new(world, session, None, ask.mode) };
        self.tell_grant(world, &hold, ask.want_value);
        self.holds.push(hold);
        self.recall(world, self.holds.len() - 1);
        // B5. An inherited hold is no orphan while its heir may still write.
        for (&from, failed) in &mut self.failed_holds {
            let is_writing = |hold: &Hold| hold.from == Some(from) && hold.mode.is_dirty();
            if ask.mode != Mode::Null && !self.holds.iter().any(is_writing) {
                failed.orphan = None;
            }
        }
    }

    pub fn tell_grant(&self, world: &mut World, hold: &Hold, want_value: bool) {
        let Hold { session, from, mode, token, .. } = *hold;
        let unrecovered = self.failed_holds.iter().any(|(&of, it)| it.marked && Some(of) != from);
        let value = self.value.filter(|_| want_value);
        world.reached.extend(value.map(|_| "value is read"));
        if unrecovered {
            world.reached.push(from.map_or("unrecovered grant", |_| "claim beside an older mark"));
        }
        self.say(world, session, from, Reply::Granted { mode, token, unrecovered, value });
        let mut recalls = Vec::from_iter(strongest_first(&hold.recalled).map(|it| hold.recall(it)));
        recalls.sort_by_key(|reply| matches!(reply, Reply::Hint(_)));
        if !hears_of_waits(session) {
            recalls.reverse();
        }
        recalls.into_iter().for_each(|reply| self.say(world, session, from, reply));
    }

    /// For a request that does not stay.
    fn hint(&mut self, world: &mut World, asker: SessionId, wanted: Mode) {
        for hold in self.holds.iter_mut().filter(|hold| !hold.is_own(asker)) {
            if !fits(hold.mode, wanted) && hold.recalled.insert(wanted as u8) {
                world.said.push(((hold.session, self.id, hold.from), hold.recall(wanted)));
            }
        }
    }

    /// Tells a holder what has changed about the requests that wait for it.
    fn recall(&mut self, world: &mut World, index: usize) {
        let is_held_back = self.is_held_back(world);
        let hold = &mut self.holds[index];
        let blocked = self.queue.iter().filter(|&&(asker, ask)| {
            !is_held_back && !hold.is_own(asker) && !fits(hold.mode, ask.mode)
        });
        let awaited = blocked.map(|(_, ask)| ask.mode as u8).collect();
        let before = std::mem::replace(&mut hold.awaited, awaited);
        let (topic, hears) = ((hold.session, self.id, hold.from), hears_of_waits(hold.session));
        if hears && !before.is_subset(&hold.awaited) {
            let left = strongest_first(&(&before & &hold.awaited)).collect();
            world.reached.push(if is_held_back { "wait is held back" } else { "wait ends" });
            world.said.push((topic, Reply::Awaited(left)));
        }
        let mut fresh = Vec::from_iter(strongest_first(&(&hold.awaited - &before)));
        if !hears {
            fresh.reverse();
        }
        for wanted in fresh {
            let is_weaker =
                strongest_first(&hold.recalled).any(|it| it != wanted && covers(it, wanted));
            let is_first = hold.recalled.insert(wanted as u8);
            if is_first || hears {
                world.reached.extend(is_weaker.then_some("weaker recall follows"));
                world.reached.extend((!is_first).then_some("recall comes again"));
                world.reached.extend(hold.from.map(|_| "heir is recalled"));
                world.said.push((topic, Reply::Recall(wanted)));
            }
        }
    }

    pub fn lower(&mut self, world: &mut World, session: SessionId, lowering: Lowering) {
        let Lowering { token, keep, settled, value, .. } = lowering;
        let is_named = |hold: &Hold| hold.session == session && hold.token == token;
        let Some(index) = self.holds.iter().position(is_named) else {
            return world.reached.push("outdated token");
        };
        let Hold { mode, from, .. } = self.holds[index];
        match keep {
            Some(keep) if !covers(mode, keep) => return,
            Some(keep) => {
                self.holds[index].mode = keep;
                let is_blocked = |&wanted: &u8| !fits(keep, Mode::ALL[usize::from(wanted)]);
                self.holds[index].recalled.retain(is_blocked);
                self.holds[index].awaited.retain(is_blocked);
            }
            None => _ = self.holds.remove(index),
        }
        if !mode.is_dirty() {
            return;
        }
        self.value = value.copied().or(self.value);
        let is_marked = self.is_marked();
        match from.map(|from| self.failed_holds.get_mut(&from).unwrap()) {
            Some(failed) if settled => {
                world.reached.push("heir settles");
                (failed.marked, failed.orphan) = (false, None);
            }
            // Readers may join it in PW, so that is all that a later heir can have.
            Some(failed) => {
                failed.orphan =
                    failed.orphan.map(|it| keep.filter(|keep| keep.is_dirty()).unwrap_or(it))
            }
            None if settled && is_marked => {
                world.reached.push("application settles");
                self.clear_marks();
            }
            None => {}
        }
    }

    pub fn cancel(&mut self, world: &mut World, session: SessionId, from: Option<SessionId>) {
        let before = self.queue.len() + self.claims.len();
        match from {
            None => self.queue.retain(|&(waiter, _)| waiter != session),
            Some(from) => self.claims.retain(|&claim| claim != (session, from)),
        }
        if self.queue.len() + self.claims.len() < before {
            self.refuse(world, session, from, Refusal::Cancelled);
        }
    }

    /// Does whatever is due: answers, grants and recalls.
    pub fn serve(&mut self, world: &mut World) {
        for (from, failed) in self.failed_holds.clone() {
            if !failed.marked && self.heir_of(from).is_none() && !self.is_protected_for(world, from)
            {
                self.failed_holds.remove(&from);
            }
        }
        for (session, from) in std::mem::take(&mut self.claims) {
            if self.answer(world, session, from) {
                world.reached.push("waiting claim is answered");
            } else {
                self.claims.push((session, from));
            }
        }
        if !self.is_held_back(world) {
            // NL has no turn to wait for. The sort is stable.
            self.queue.sort_by_key(|(_, ask)| ask.mode != Mode::Null);
            while let Some(&(session, ask)) = self.queue.first()
                && self.is_free_for(session, ask.mode)
            {
                self.queue.remove(0);
                self.grant(world, session, ask);
            }
        }
        (0..self.holds.len()).for_each(|index| self.recall(world, index));
        self.record_marks(world);
        world.reached.extend((self.holds.len() > 12).then_some("dozen holders"));
        world.reached.extend((self.queue.len() > 12).then_some("dozen waiters"));
        if self.holds.is_empty() && self.queue.is_empty() {
            self.value = None;
        }
    }
}

impl Hold {
    pub fn new(world: &mut World, session: SessionId, from: Option<SessionId>, mode: Mode) -> Self {
        world.tokens += 1;
        let (recalled, awaited) = Default::default();
        Self { session, from, mode, token: Token::new(world.tokens), recalled, awaited }
    }

    fn recall(&self, wanted: Mode) -> Reply {
        let is_hint = hears_of_waits(self.session) && !self.awaited.contains(&(wanted as u8));
        if is_hint { Reply::Hint(wanted) } else { Reply::Recall(wanted) }
    }

    /// An inherited hold counts as another session's (B3).
    fn is_own(&self, session: SessionId) -> bool {
        self.session == session && self.from.is_none()
    }
}
