//! Brings the locks that news may touch up to date, a slice per turn.

use super::Shard;
use super::blocks::{Block, Blocks, Walk};
use super::locks::Entry;
use super::remnants::Remnant;
use crate::model::LockId;
use crate::transport::Outbox;

/// The work of one slice, in units of looking at one entry: some tens of microseconds.
const SLICE_COST: usize = 4096;
const VISIT_COST: usize = 64;
/// Of looking at one hold or request.
const STEP_COST: usize = 4;

/// Numbers the walks over the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pass(u64);

#[derive(Default)]
pub struct Sweep {
    finished: Pass,
    /// The last pass that is due.
    wanted: Pass,
    /// The pass that is under way, and the one that follows.
    present: Option<Walk>,
    next: Walk,
    /// A lock with ranges that the present pass is in the middle of, and the next byte there.
    within: Option<(LockId, u64)>,
    /// Runs ahead of the passes to the locks on which something waits.
    urgent: Walk,
}

impl Sweep {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.finished < self.wanted
    }

    /// Asks for a pass over `blocks` that starts from now, and names it. One pass serves any
    /// number of requests.
    pub fn request(&mut self, blocks: &Blocks, contended: &Blocks) -> Pass {
        self.next.add(blocks);
        self.urgent.add(&blocks.within(contended));
        self.wanted = Pass(self.finished.0 + 1 + u64::from(self.present.is_some()));
        self.wanted
    }

    /// The pass after which all news so far has taken effect.
    pub fn horizon(&self) -> Pass {
        self.wanted
    }

    pub fn has_finished(&self, pass: Pass) -> bool {
        pass <= self.finished
    }

    /// An entry has moved from one block to another.
    pub fn follow(&mut self, from: Block, to: Block) {
        let walks = self.present.iter_mut().chain([&mut self.next, &mut self.urgent]);
        walks.for_each(|walk| walk.follow(from, to));
    }

    fn present(&mut self) -> &mut Walk {
        self.present.get_or_insert_with(|| std::mem::take(&mut self.next))
    }
}

impl Shard {
    pub(super) fn sweep_slice(&mut self, out: &mut Outbox) {
        let mut cost = 0;
        while cost < SLICE_COST
            && let Some(position) = self.sweep.urgent.next(self.locks.table.len())
        {
            cost += match self.locks.table[position] {
                _ if !self.locks.is_contended(position) => 1,
                Entry::Ranges(_) => {
                    VISIT_COST
                        + STEP_COST * self.hurry_ranges(self.locks.table.id_at(position), out)
                }
                _ => self.sweep_lock(position, out),
            };
        }
        cost = 0;
        while cost < SLICE_COST {
            if let Some((id, start)) = self.sweep.within {
                let (next, steps) = self.sweep_ranges(id, start, out);
                self.sweep.within = next.map(|next| (id, next));
                // In a checked build, requests are to come between a lock's slices.
                cost += if cfg!(debug_assertions) {
                    SLICE_COST / 2
                } else {
                    VISIT_COST + STEP_COST * steps
                };
            } else if let Some(position) = self.sweep.present().next(self.locks.table.len()) {
                cost += self.sweep_lock(position, out);
            } else {
                break;
            }
        }
        if self.sweep.within.is_none()
            && self.sweep.present.take_if(|walk| walk.is_over()).is_some()
        {
            self.sweep.finished.0 += 1;
        }
        self.members.prune_outdated();
    }

    fn is_up_to_date(&self, remnant: Remnant) -> bool {
        remnant.is_unsettled_inheritance()
            && (remnant.recorded.is_some() || !self.members[remnant.from].recovery.lingers)
    }

    /// Returns what it has cost.
    #[inline]
    fn sweep_lock(&mut self, position: usize, out: &mut Outbox) -> usize {
        match self.locks.table[position] {
            // Only its holder's end or reconnect is news to such a lock.
            Entry::Sole(hold, remnant)
                if !self.members.is_void(hold.owner)
                    && remnant.is_none_or(|id| self.is_up_to_date(self.locks.remnants[id])) =>
            {
                return 1;
            }
            Entry::Vacant(_) => return 1,
            Entry::Ranges(_) => {
                self.sweep.within = Some((self.locks.table.id_at(position), 0));
                return 1;
            }
            Entry::Shared(_) => {
                let (outdated, steps) = self
                    .locks
                    .read(position, |lock| self.members.outdated_on(lock, &self.locks.pools));
                if outdated.is_empty() {
                    return 1 + STEP_COST * steps;
                }
            }
            _ => {}
        }
        self.visit(self.locks.table.id_at(position), out, |visit| {
            VISIT_COST + STEP_COST * visit.steps
        })
    }
}
