//! The short way for ranges: taking bytes that have nothing on them, and giving the same bytes
//! back, on a lock where nothing waits. It does what a visit would.

use super::{Piece, RangeLock};
use crate::model::{ByteRange, Grant, Mode, Token};
use crate::shard::Shard;
use crate::shard::blocks::Block;
use crate::shard::lock::Hold;
use crate::shard::members::{Change, Owner};
use crate::wire::change::Change as Told;
use crate::wire::{Batch, Features, Message, PlainRequest, RangeFrame, Ranged, ShardReply};

/// A map with fewer is in the processor's cache.
const PREFETCH_FROM_RUNS: usize = 8192;
/// Leaves that are loaded together. Each takes up to twenty cache lines.
const PREFETCHED: usize = 8;

impl Shard {
    /// Takes the frames about one lock from the front, up to the first that needs a visit. Says
    /// whether it has taken any.
    #[inline(never)]
    pub(in crate::shard) fn serve_plain_ranges(
        &mut self,
        owner: Owner,
        bytes: &mut &[u8],
        output: &mut Vec<u8>,
    ) -> bool {
        let frames = RangeFrame::all_in(bytes);
        let frames = &frames[..frames.len().min(Batch::FRAMES_MAX)];
        let first = frames.first().filter(|first| first.decode().is_some());
        let Some((position, index)) = first.and_then(|it| self.locks.find_ranges(it.lock())) else {
            return false;
        };
        let lock = &self.locks.ranges[index];
        let takes_ranges = self.members[owner.slot].features.contains(Features::RANGES);
        if lock.is_contended() || lock.value.is_some() || !takes_ranges {
            return false;
        }
        let may_grant = !self.barriers.hold_back_all()
            && self.has_room_for_plain(owner, frames.len())
            && lock.size() + frames.len() <= self.config.quota.ranges_per_lock;
        let (mut lock, block) = (self.locks.ranges.take(index), Block::of(position));
        let mut served = 0;
        for frame in frames {
            if served % PREFETCHED == 1 && lock.pieces.runs() >= PREFETCH_FROM_RUNS {
                lock.pieces.prefetch::<PREFETCHED>(frames[served..].iter().map(RangeFrame::start));
            }
            match frame.decode().filter(|_| frame.lock() == lock.id) {
                Some((range, PlainRequest::Acquire(mode))) if may_grant => {
                    let granted = self.add_plain_range(&mut lock, block, owner, range, mode);
                    let Some(token) = granted else { break };
                    let grant = Grant { range, ..self.plain_grant(lock.id, mode, token) };
                    Ranged::new(range, ShardReply::Granted(grant)).encode(output);
                }
                Some((range, PlainRequest::Release { token, confirm })) => {
                    if !self.remove_plain_range(&mut lock, owner, range, token) {
                        break;
                    }
                    if confirm {
                        ShardReply::Confirmed(lock.id, token).encode(output);
                    }
                }
                _ => break,
            }
            served += 1;
        }
        self.locks.ranges.put(index, lock);
        self.activity.requests += served as u64;
        *bytes = &bytes[size_of_val(&frames[..served])..];
        served > 0
    }

    #[inline(always)]
    fn add_plain_range(
        &mut self,
        lock: &mut RangeLock,
        block: Block,
        owner: Owner,
        range: ByteRange,
        mode: Mode,
    ) -> Option<Token> {
        let hold = Hold::new(owner, mode, self.tokens.peek()?, self.clock.tenths());
        lock.pieces.insert_if_vacant(range, Piece::Sole(hold)).then_some(())?;
        Piece::Sole(hold).count(Change::Add(block), &mut self.members, &mut lock.tally);
        self.stream_range_change(range, Told::Hold(lock.id, hold.into()));
        Some(self.tokens.take())
    }

    /// Says whether it could. The last piece takes its lock with it, which a visit sees to.
    #[inline(always)]
    fn remove_plain_range(
        &mut self,
        lock: &mut RangeLock,
        owner: Owner,
        range: ByteRange,
        token: Token,
    ) -> bool {
        let may_go = lock.pieces.runs() > 1;
        let is_named = |piece: &Piece| matches!(*piece, Piece::Sole(hold) if may_go && hold.owner == owner && { hold.token } == token);
        let Some(piece) = lock.pieces.remove_if(range, is_named) else { return false };
        piece.count(Change::Remove, &mut self.members, &mut lock.tally);
        self.stream_plain_range_release(lock.id, range, owner.slot);
        true
    }
}
