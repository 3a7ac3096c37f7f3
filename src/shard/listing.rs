//! A lock as an operator sees it.

use super::Shard;
use super::lock::{Claim, FailedHold, Hold, Lock, Waiter};
use super::members::Slot;
use super::ranges::{Piece, RangeLock};
use crate::model::limits::LISTED_PIECES_MAX;
use crate::model::{ByteRange, LockId};
use crate::transport::Outbox;
use crate::wire::operator::{HolderRow, LockRow, MarkRow, Text, WaiterRow};

/// What a row is made from. Each list stops at [`LockRow::LIST_MAX`].
#[derive(Default)]
struct Contents {
    holds: Vec<(ByteRange, Hold, Option<Slot>)>,
    hold_count: usize,
    waiters: Vec<(ByteRange, Waiter)>,
    claims: Vec<(ByteRange, Claim)>,
    waiter_count: usize,
    marks: Vec<(ByteRange, FailedHold)>,
    mark_count: usize,
    protecting: Option<Slot>,
}

impl Shard {
    pub(super) fn lock_row(&mut self, id: LockId, out: &mut Outbox) -> LockRow {
        let contents = match self.locks.find_ranges(id) {
            None => self.visit(id, out, |visit| visit.shard.contents_of_whole(visit.lock())),
            Some((_, index)) => {
                let beyond = self.locks.ranges[index].pieces.iter().nth(LISTED_PIECES_MAX);
                let first = ByteRange::new(0, beyond.map_or(u64::MAX, |it| it.0.start));
                self.visit_ranges(id, first, out, |it| it.shard.contents_of_ranges(it.lock()))
            }
        };
        self.row_of(id, contents)
    }

    fn contents_of_whole(&self, lock: &Lock) -> Contents {
        let (all, pools, failed) =
            (ByteRange::WHOLE, &self.locks.pools, || lock.failed_holds.iter());
        let heirs = failed().filter_map(|it| Some((all, it.heir?, Some(it.from))));
        let waiters = lock.waiters.iter_from(&pools.waiters, lock.waiters.first());
        Contents {
            holds: listed(heirs.chain(lock.holds.iter(&pools.holds).map(|it| (all, it, None)))),
            hold_count: lock.holds.len() + lock.inherited().count(),
            waiters: listed(waiters.map(|waiter| (all, waiter))),
            claims: listed(lock.claims.iter().map(|&claim| (all, claim))),
            waiter_count: lock.waiters.len() + lock.claims.len(),
            marks: listed(failed().filter(|it| it.marked).map(|&it| (all, it))),
            mark_count: failed().filter(|it| it.marked).count(),
            protecting: failed().find(|it| self.members.protects(it)).map(|it| it.from),
        }
    }

    /// A hold or a mark is listed once, however many pieces it spans. Beyond the first pieces it is
    /// counted once for each.
    fn contents_of_ranges(&self, lock: &RangeLock) -> Contents {
        let mut contents = Contents {
            waiters: listed(lock.waiters.iter().map(|it| (it.range, it.waiter))),
            claims: listed(lock.claims.iter().copied()),
            waiter_count: lock.waiters.len() + lock.claims.len(),
            hold_count: lock.holds(),
            mark_count: lock.marked_pieces(),
            ..Contents::default()
        };
        let mut last: Option<(ByteRange, &Piece)> = None;
        for (range, piece) in lock.pieces.iter().take(LISTED_PIECES_MAX) {
            let below = last.replace((range, piece)).filter(|it| it.0.end == range.start);
            for (hold, from) in piece.all_holds() {
                let is_same = |it: Hold| (it.token, it.mode) == (hold.token, hold.mode);
                let goes_on = below.is_some_and(|(_, below)| match from {
                    None => below.hold_of(hold.owner.slot).is_some_and(is_same),
                    Some(_) => below.failed_holds().iter().any(|it| it.heir.is_some_and(is_same)),
                });
                let mut shown = contents.holds.iter_mut();
                contents.hold_count -= usize::from(goes_on);
                if !goes_on {
                    push_listed(&mut contents.holds, (range, hold, from));
                } else if let Some(it) = shown.rfind(|it| it.0.end == range.start && is_same(it.1))
                {
                    it.0.end = range.end;
                    it.1.recalls = it.1.recalls.or(hold.recalls);
                }
            }
        }
        // A mark must be found wherever it is, unless there is none.
        let pieces = lock.pieces.iter().take(if lock.marked_pieces() > 0 {
            usize::MAX
        } else {
            LISTED_PIECES_MAX
        });
        let pieces =
            pieces.enumerate().filter(|(index, it)| *index < LISTED_PIECES_MAX || it.1.is_marked());
        for (_, (range, piece)) in pieces.take(2 * LISTED_PIECES_MAX) {
            contents.mark_count -= usize::from(piece.is_marked());
            for failed in piece.failed_holds() {
                contents.protecting =
                    contents.protecting.or(self.members.protects(failed).then_some(failed.from));
                let is_same = |it: &FailedHold| {
                    (it.from, it.marked, it.orphan.is_some())
                        == (failed.from, true, failed.orphan.is_some())
                };
                let below = range.start.checked_sub(1).and_then(|it| lock.pieces.run_at(it));
                if !failed.marked {
                    continue;
                }
                if !below.is_some_and(|(_, it)| it.failed_holds().iter().any(is_same)) {
                    contents.mark_count += 1;
                    push_listed(&mut contents.marks, (range, *failed));
                } else if let Some((shown, _)) =
                    contents.marks.iter_mut().rfind(|it| it.0.end == range.start && is_same(&it.1))
                {
                    shown.end = range.end;
                }
            }
        }
        contents
    }

    fn row_of(&self, id: LockId, contents: Contents) -> LockRow {
        let (members, clock) = (&self.members, &self.clock);
        let session = |slot: Slot| Text(members[slot].session);
        let holder = |(range, hold, from): (_, Hold, Option<Slot>)| HolderRow {
            node: members[hold.owner.slot].node,
            session: session(hold.owner.slot),
            mode: Text(hold.mode),
            range: Text::unless_whole(range),
            token: Text(hold.token),
            held_ms: clock.tenths().milliseconds_since(hold.since),
            recalled: hold.recalls.recalled().iter().next().map(Text),
            inherited_from: from.map(session),
            place: None,
        };
        let waiter = |(range, slot, mode, since, claims): (_, Slot, _, _, Option<_>)| WaiterRow {
            node: members[slot].node,
            session: session(slot),
            mode: Text(mode),
            range: Text::unless_whole(range),
            waited_ms: (clock.now() - since).as_millis() as u64,
            claims: claims.map(Text),
            place: None,
        };
        let mark = |(range, failed): (_, FailedHold)| MarkRow {
            node: members[failed.from].node,
            session: session(failed.from),
            range: Text::unless_whole(range),
            claimable: failed.orphan.is_some(),
        };
        let barring = self.barriers.any_recovery().filter(|_| !contents.waiters.is_empty());
        let waiters = contents
            .waiters
            .iter()
            .map(|&(range, it)| (range, it.owner.slot, it.mode, it.since, None));
        let claims = contents
            .claims
            .iter()
            .map(|&(range, it)| (range, it.owner.slot, it.mode, it.since, Some(it.from)));
        LockRow {
            lock: Text(id),
            name: self.names.get(id).map(Into::into),
            shard: self.config.index,
            holders: contents.holds.into_iter().map(holder).collect(),
            waiters: listed(waiters.chain(claims).map(waiter)),
            marks: contents.marks.into_iter().map(mark).collect(),
            holder_count: contents.hold_count,
            waiter_count: contents.waiter_count,
            mark_count: contents.mark_count,
            blocked_by: contents.protecting.or(barring).map(session),
            grace: self.barriers.is_grace(),
        }
    }
}

fn listed<T>(all: impl Iterator<Item = T>) -> Vec<T> {
    all.take(LockRow::LIST_MAX).collect()
}

fn push_listed<T>(list: &mut Vec<T>, item: T) {
    if list.len() < LockRow::LIST_MAX {
        list.push(item);
    }
}
