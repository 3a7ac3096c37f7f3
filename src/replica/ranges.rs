//! What a replica has of the locks with ranges.

use std::collections::{BTreeMap, VecDeque};

use crate::model::{ByteRange, LockId};
use crate::table::RangeMap;
use crate::wire::change::{Change, Holding, MemberNumber, Remains, Waiting};
use crate::wire::{Fault, Ranged};

type ByMember<V> = BTreeMap<(LockId, MemberNumber), RangeMap<V>>;

#[derive(Default)]
pub struct Ranges {
    pub holds: ByMember<Holding>,
    pub remnants: ByMember<Remains>,
    pub queues: BTreeMap<LockId, VecDeque<Ranged<Waiting>>>,
    /// Of the maps.
    bytes: usize,
}

impl Ranges {
    pub fn change(
        &mut self,
        Ranged { range, extent, message }: Ranged<Change>,
    ) -> Result<(), Fault> {
        let Self { holds, remnants, queues, bytes } = self;
        match message {
            Change::Hold(lock, it) => set(holds, (lock, it.member), range, Some(it), bytes),
            Change::NoHold(lock, member) => set(holds, (lock, member), range, None, bytes),
            Change::Remnant(lock, it) => set(remnants, (lock, it.from), range, Some(it), bytes),
            Change::NoRemnant(lock, from) => set(remnants, (lock, from), range, None, bytes),
            Change::Waiter(lock, message, None) => {
                queues.entry(lock).or_default().push_back(Ranged { range, extent, message });
            }
            Change::NoWaiter(lock, member) => {
                let Some(queue) = queues.get_mut(&lock) else { return Ok(()) };
                let place =
                    queue.iter().position(|it| (it.message.member, it.range) == (member, range));
                place.and_then(|place| queue.remove(place));
                if queue.is_empty() {
                    queues.remove(&lock);
                }
            }
            Change::NoWaiters(lock) => _ = queues.remove(&lock),
            Change::Member(..) | Change::Waiter(..) | Change::Value(..) => {
                return Err(Fault::Malformed);
            }
        }
        Ok(())
    }

    /// Roughly.
    pub fn bytes(&self) -> usize {
        self.bytes + 100 * (self.holds.len() + self.remnants.len() + self.queues.len())
    }
}

fn set<V: Clone + PartialEq>(
    maps: &mut ByMember<V>,
    key: (LockId, MemberNumber),
    range: ByteRange,
    value: Option<V>,
    bytes: &mut usize,
) {
    let map = maps.entry(key).or_default();
    *bytes -= map.bytes();
    map.set(range, value);
    match map.is_empty() {
        true => _ = maps.remove(&key),
        false => *bytes += map.bytes(),
    }
}
