//! A model node as a cache: reading, writing, flushing and giving way, one step per stripe at a time.

use heirlock::internals::model::ModeSet;
use heirlock::{Grant, Held, LockId, Mode, Release, Token};

use super::mirror::{Mirroring, Order};
use super::{Cluster, Fenced, NodeIndex, StoreRequest};
use crate::checks::{Acknowledged, Checked, Version};
use crate::scenario::{Protection, pick};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// With the oldest data that it may return.
    Read(Version),
    /// Straight to the store, to be acknowledged from there.
    WriteThrough(Version),
    /// To the backup, in the call with this number, to be acknowledged from there.
    Mirror(u64, Version),
    Flush,
    /// The backup is asked to drop its copy, in the call with this number.
    DropCopy(u64),
}

#[derive(Default)]
pub struct Stripe {
    pub asking: bool,
    pub step: Option<Step>,
    pub dirty: Option<Version>,
    /// The token of the last write.
    pub written_under: Option<Token>,
    /// What the store last had, and the token under which that was found.
    pub page: Option<(Token, Version)>,
    /// The backup may have a copy.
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
            self.start_step(index, lock, token, Step::Read(floor), None);
        }
        Ok(())
    }

    /// Overwrites the whole stripe, which is also how a marked one is repaired.
    pub(super) fn write(&mut self, index: NodeIndex, lock: usize, token: Token) {
        self.last_version += 1;
        let version = self.last_version;
        let is_reckless = self.nodes[index].spec.protection == Protection::Reckless;
        let life = self.life(index);
        let stripe = &mut life.stripes[lock];
        let is_repair = stripe.unrecovered && stripe.is_clean();
        (stripe.written_under, stripe.page) = (Some(token), None);
        match life.mirroring {
            Mirroring::On(_) if !is_repair => {
                (stripe.dirty, stripe.mirrored) = (Some(version), true);
                let call = self.call_backup(index, Order::Keep(lock, version));
                self.life(index).stripes[lock].step = Some(Step::Mirror(call, version));
            }
            Mirroring::Off if is_reckless && !is_repair => {
                stripe.dirty = Some(version);
                self.acknowledge(index, lock, version);
            }
            _ if stripe.is_clean() => {
                self.start_step(index, lock, token, Step::WriteThrough(version), Some(version));
            }
            _ => {}
        }
    }

    pub(super) fn flush(&mut self, index: NodeIndex, lock: usize, token: Token) {
        if let dirty @ Some(_) = self.life(index).stripes[lock].dirty {
            self.start_step(index, lock, token, Step::Flush, dirty);
        }
    }

    pub(super) fn acknowledge(&mut self, index: NodeIndex, lock: usize, version: Version) {
        let (session, client) = (self.session(index), self.life(index).client);
        self.world.note(format_args!("{client} acknowledges v{version} on lock {lock}"));
        self.acknowledged.note(lock, session, version);
    }

    fn start_step(
        &mut self,
        index: NodeIndex,
        lock: usize,
        token: Token,
        step: Step,
        write: Option<Version>,
    ) {
        self.life(index).stripes[lock].step = Some(step);
        let request = StoreRequest { lock, token, write, inherited_from: None };
        self.ask_store(index, request);
    }

    pub(super) fn handle_stored(
        &mut self,
        index: NodeIndex,
        StoreRequest { lock, token, .. }: StoreRequest,
        result: Result<Version, Fenced>,
    ) -> Checked {
        let stripe = &mut self.life(index).stripes[lock];
        let step = stripe.step.take().expect("it asked the store");
        let Ok(found) = result else { return Ok(()) };
        stripe.page = Some((token, found));
        match step {
            Step::Read(floor) => {
                stripe.audit = false;
                return Acknowledged::check(lock, found, floor);
            }
            Step::Flush => stripe.dirty = None,
            Step::WriteThrough(version) => {
                stripe.audit = false;
                let is_repair = !stripe.asking && std::mem::take(&mut stripe.unrecovered);
                self.acknowledge(index, lock, version);
                if is_repair && self.has_cache(index) {
                    self.settle(index, lock);
                } else if is_repair {
                    let mode = self.machine(index).held(lock_id(lock), None).map(|held| held.mode);
                    self.machine(index)
                        .lower(lock_id(lock), mode, Release::new().settled())
                        .expect("held");
                }
            }
            Step::Mirror(..) | Step::DropCopy(_) => unreachable!("the backup answers those"),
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
        if !gives_way && !life.leaving && life.mirroring != Mirroring::Broken {
            return;
        }
        if self.clean_stripe(index, lock, held.token) && gives_way {
            self.give_way(index, lock, held);
        }
    }

    /// Takes the next step towards a stripe with no write unflushed or mirrored. Says if it is one.
    pub(super) fn clean_stripe(&mut self, index: NodeIndex, lock: usize, token: Token) -> bool {
        let life = self.life(index);
        let stripe = &life.stripes[lock];
        if stripe.dirty.is_some() {
            self.flush(index, lock, token);
        } else if stripe.mirrored && matches!(life.mirroring, Mirroring::On(_)) {
            let call = self.call_backup(index, Order::Drop(lock));
            self.life(index).stripes[lock].step = Some(Step::DropCopy(call));
        }
        self.life(index).stripes[lock].is_clean()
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
