//! A model node as a cache: reading, writing, flushing and giving way.

use std::mem::{replace, take};

use heirlock::internals::model::ModeSet;
use heirlock::{Grant, Held, LockId, Mode, Release, Token};

use super::mirror::{Data, Tag};
use super::{Cluster, Fenced, NodeIndex, StoreRequest};
use crate::checks::{Acknowledged, Checked, Version};
use crate::scenario::{Protection, pick};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// With the oldest data that it may return.
    Read(Version),
    /// It has yet to be acknowledged.
    Write,
}

#[derive(Default)]
pub struct Stripe {
    pub asking: bool,
    pub step: Option<Step>,
    /// The last write, and the last to be acknowledged.
    pub written: Version,
    pub acknowledged: Version,
    /// The last write, until the store has it.
    pub dirty: Option<Version>,
    /// A reckless node has yet to tell the library of that.
    is_hidden: bool,
    pub is_flushing: bool,
    /// The token of the last write.
    pub written_under: Option<Token>,
    /// What the store last had, and the token under which that was found.
    pub page: Option<(Token, Version)>,
    /// The backup may have a copy, until a flush has finished.
    pub mirrored: bool,
    pub unrecovered: bool,
    pub suspect: bool,
    pub recalled: ModeSet,
    /// It means to give the lock up, or keep only this mode, of its own accord.
    pub yielding: Option<Option<Mode>>,
    /// It is to be read once more before the run ends.
    pub audit: bool,
}

impl Stripe {
    pub fn note_grant(&mut self, grant: &Grant) {
        (self.asking, self.unrecovered, self.suspect) = (false, grant.unrecovered, grant.suspect);
    }

    pub fn is_clean(&self) -> bool {
        self.step.is_none() && self.dirty.is_none() && !self.mirrored
    }
}

pub fn lock_id(lock: usize) -> LockId {
    LockId::from(lock as u64)
}

pub fn number(lock: LockId) -> usize {
    lock.get() as usize
}

impl Cluster {
    /// The hold, if the node may act on it now.
    pub(super) fn usable_hold(&mut self, index: NodeIndex, lock: usize) -> Option<Held> {
        let life = self.life(index);
        let (client, is_idle) = (life.client, life.stripes[lock].step.is_none());
        self.machine(index)
            .held(lock_id(lock), None)
            .filter(|_| is_idle && self.world.is_valid(client))
    }

    pub(super) fn read(&mut self, index: NodeIndex, lock: usize, token: Token) -> Checked {
        let floor = self.acknowledged.floor(lock);
        let stripe = &mut self.life(index).stripes[lock];
        if let Some(version) = stripe.dirty {
            return Acknowledged::check(lock, version, floor);
        }
        // With nothing lost, even a flagged grant must find the data there.
        if !(stripe.unrecovered || stripe.suspect) || self.scenario.gentle {
            self.life(index).stripes[lock].step = Some(Step::Read(floor));
            self.ask_store(index, StoreRequest { lock, token, write: None, inherited_from: None });
        }
        Ok(())
    }

    /// Overwrites the whole stripe, which is also how a marked one is repaired.
    pub(super) fn write(&mut self, index: NodeIndex, lock: usize, token: Token) {
        self.last_version += 1;
        let version = self.last_version;
        let protection = self.nodes[index].spec.protection;
        let is_forced = self.world.random.u8(..8) == 0;
        let stripe = &mut self.life(index).stripes[lock];
        let is_repair = stripe.unrecovered && stripe.is_clean();
        (stripe.written_under, stripe.page) = (Some(token), None);
        (stripe.written, stripe.dirty) = (version, Some(version));
        stripe.mirrored |= matches!(protection, Protection::Mirror(_));
        stripe.is_hidden = protection == Protection::Reckless && !is_repair;
        if stripe.is_hidden {
            return self.finish_write(index, lock, version, false);
        }
        stripe.step = Some(Step::Write);
        let (data, tag) = (Data(version), Tag::Write { lock, version, is_repair });
        match is_repair || is_forced {
            true => self.primary(index).write_through(lock_id(lock), token, data, tag),
            false => self.primary(index).write(lock_id(lock), token, data, tag),
        }
    }

    pub(super) fn flush(&mut self, index: NodeIndex, lock: usize) {
        let stripe = &mut self.life(index).stripes[lock];
        let (last, token) = (stripe.written, stripe.written_under);
        let (is_hidden, was_flushing) =
            (take(&mut stripe.is_hidden), replace(&mut stripe.is_flushing, true));
        if let Some(token) = token.filter(|_| is_hidden) {
            self.primary(index).write_through(lock_id(lock), token, Data(last), Tag::Nothing);
        }
        if !was_flushing {
            self.primary(index).flush(lock_id(lock), Tag::Flush(lock, last));
        }
    }

    pub(super) fn finish_write(
        &mut self,
        index: NodeIndex,
        lock: usize,
        version: Version,
        is_repair: bool,
    ) {
        let (session, client) = (self.session(index), self.life(index).client);
        self.world.note(format_args!("{client} acknowledges v{version} on lock {lock}"));
        self.acknowledged.note(lock, session, version);
        let stripe = &mut self.life(index).stripes[lock];
        (stripe.step, stripe.acknowledged) = (None, version);
        let settles = is_repair && !stripe.asking && take(&mut stripe.unrecovered);
        if settles && self.has_cache(index) {
            self.settle(index, lock);
        } else if settles {
            let mode = self.machine(index).held(lock_id(lock), None).map(|held| held.mode);
            self.machine(index).lower(lock_id(lock), mode, Release::new().settled()).expect("held");
        }
    }

    pub(super) fn handle_stored(
        &mut self,
        index: NodeIndex,
        StoreRequest { lock, token, write, .. }: StoreRequest,
        result: Result<Version, Fenced>,
    ) -> Checked {
        let stripe = &mut self.life(index).stripes[lock];
        match (write, result) {
            (Some(version), Ok(_)) => {
                if stripe.dirty.take_if(|it| *it == version).is_some() {
                    stripe.page = Some((token, version));
                }
                self.primary(index).stored(lock_id(lock));
            }
            (Some(_), Err(Fenced)) => self.abandon(index),
            (None, result) => {
                let Some(Step::Read(floor)) = stripe.step.take() else { unreachable!("it reads") };
                let Ok(found) = result else { return Ok(()) };
                (stripe.page, stripe.audit) = (Some((token, found)), false);
                return Acknowledged::check(lock, found, floor);
            }
        }
        Ok(())
    }

    /// Takes the next step towards giving way: flush, have the copy dropped, then lower the hold.
    pub(super) fn advance_stripe(&mut self, index: NodeIndex, lock: usize) {
        let held = self.machine(index).held(lock_id(lock), None);
        let stripe = &mut self.life(index).stripes[lock];
        stripe.recalled = stripe.recalled.blocked_by(held.map_or(Mode::Null, |held| held.mode));
        let Some(held) = self.usable_hold(index, lock) else { return };
        let life = self.life(index);
        let stripe = &life.stripes[lock];
        let gives_way = stripe.yielding.is_some() || !stripe.recalled.is_empty() && !stripe.audit;
        if !gives_way && !life.leaving {
            return;
        }
        if self.clean_stripe(index, lock) && gives_way {
            self.give_way(index, lock, held);
        }
    }

    /// Says whether a stripe has no write unflushed or mirrored, and otherwise flushes it.
    pub(super) fn clean_stripe(&mut self, index: NodeIndex, lock: usize) -> bool {
        let is_clean = self.life(index).stripes[lock].is_clean();
        let stripe = &self.life(index).stripes[lock];
        if !is_clean && (!stripe.is_flushing || stripe.is_hidden) {
            self.flush(index, lock);
            // It may be over at once, and then no message would give the node another turn.
            self.remind(index, self.scenario.io_time, super::Message::Wake);
        }
        is_clean
    }

    fn give_way(&mut self, index: NodeIndex, lock: usize, held: Held) {
        let stripe = &mut self.life(index).stripes[lock];
        let (recalled, preferred) = (stripe.recalled, stripe.yielding.take());
        let is_fit =
            |keep: &Option<Mode>| keep.is_none_or(|it| held.mode.covers(it) && recalled.fits(it));
        let choices: Vec<_> =
            Mode::ALL.map(Some).into_iter().chain([None; 3]).filter(is_fit).collect();
        let keep = preferred.filter(is_fit).unwrap_or(pick(&mut self.world.random, &choices));
        let how = if self.world.random.bool() { Release::new().confirm(0) } else { Release::new() };
        // It is turned down while a repeated grant is awaited, and tried again on that turn.
        if self.machine(index).lower(lock_id(lock), keep, how).is_ok() {
            self.life(index).stripes[lock].recalled =
                recalled.blocked_by(keep.unwrap_or(Mode::Null));
        }
    }
}
