//! The short way, for nearly all traffic: taking and releasing a lock that has nothing to it but
//! ordinary holds in one mode. It does what a visit would, without unpacking the lock.
//!
//! It need not catch up with the news. A hold that has become void and stands beside another in
//! its mode is no writer's, so it leaves nothing and is in nobody's way here.

use super::Shard;
use super::blocks::Block;
use super::lock::{Hold, Sharers};
use super::locks::Entry;
use super::members::{Change, Owner};
use crate::model::{ByteRange, Grant, LockId, Mode, Token};
use crate::wire::change::Change as Told;
use crate::wire::{Frame, Message, PlainRequest, ShardReply};

impl Shard {
    /// Serves frames from the front, up to the first that needs a visit.
    #[inline(never)]
    pub(super) fn serve_plain(
        &mut self,
        owner: Owner,
        frames: &mut &[Frame],
        output: &mut Vec<u8>,
    ) {
        let may_grant =
            !self.barriers.hold_back_all() && self.has_room_for_plain(owner, frames.len());
        let mut served = 0;
        for frame in *frames {
            let lock = frame.lock();
            match PlainRequest::decode(frame).filter(|_| self.owns(lock)) {
                Some(PlainRequest::Acquire(mode)) if may_grant => {
                    let Some(token) = self.add_plain_hold(owner, lock, mode) else { break };
                    ShardReply::Granted(self.plain_grant(lock, mode, token)).encode(output);
                }
                Some(PlainRequest::Release { token, confirm }) => {
                    if !self.remove_plain_hold(owner, lock, token) {
                        break;
                    }
                    if confirm {
                        ShardReply::Confirmed(lock, token).encode(output);
                    }
                }
                _ => break,
            }
            served += 1;
        }
        self.activity.requests += served as u64;
        *frames = &frames[served..];
    }

    #[inline(always)]
    fn add_plain_hold(&mut self, owner: Owner, lock: LockId, mode: Mode) -> Option<Token> {
        let hold = Hold::new(owner, mode, self.tokens.peek()?, self.clock.tenths());
        let position = match self.locks.table.find(lock) {
            None => self.locks.insert(lock, Entry::Sole(hold, None)),
            Some(position) => self.share(position, hold).then_some(position)?,
        };
        self.members.count_hold(&hold, Change::Add(Block::of(position)));
        self.stream_change(Told::Hold(lock, hold.into()));
        Some(self.tokens.take())
    }

    /// Adds a hold to others in its mode, and says whether it could.
    #[inline(always)]
    fn share(&mut self, position: usize, hold: Hold) -> bool {
        let (table, pool) = (&mut self.locks.table, &mut self.locks.pools.holds);
        if let Entry::Sole(other, None) = table[position]
            && other.mode == hold.mode
            && other.mode.fits(hold.mode)
            && other.owner.slot != hold.owner.slot
        {
            let hash = table.hash(table.id_at(position));
            table[position] = Entry::Shared(Sharers::starting_with(other, pool, hash));
        }
        let Entry::Shared(sharers) = &mut table[position] else { return false };
        let is_added = sharers.mode == hold.mode && sharers.insert(pool, hold);
        self.members.sharing += usize::from(is_added);
        self.locks.fill_holes();
        is_added
    }

    /// Says whether it could.
    #[inline(always)]
    fn remove_plain_hold(&mut self, owner: Owner, lock: LockId, token: Token) -> bool {
        let Some(position) = self.locks.table.find(lock) else { return false };
        let is_named = |hold: &Hold| hold.owner == owner && { hold.token } == token;
        let (entry, pool) = (&mut self.locks.table[position], &mut self.locks.pools.holds);
        let hold = match entry {
            &mut Entry::Sole(hold, None) if is_named(&hold) => {
                if let Some(moved) = self.locks.remove(position) {
                    self.follow(moved);
                }
                hold
            }
            Entry::Shared(sharers) => {
                let Some(hold) = sharers.remove_if(pool, owner.slot, is_named) else {
                    return false;
                };
                if let Some(last) = sharers.dissolve(pool) {
                    *entry = Entry::Sole(last, None);
                }
                self.members.sharing -= 1;
                self.locks.fill_holes();
                hold
            }
            _ => return false,
        };
        self.members.count_hold(&hold, Change::Remove);
        self.stream_plain_release(lock, owner.slot);
        true
    }

    #[inline]
    pub(super) fn plain_grant(&self, lock: LockId, mode: Mode, token: Token) -> Grant {
        Grant {
            lock,
            range: ByteRange::WHOLE,
            mode,
            token,
            inherited_from: None,
            unrecovered: false,
            unverified: false,
            suspect: !self.suspect.is_empty(),
            value: None,
        }
    }
}
