//! The names that locks have been given, for listings. No rule reads them.

use std::collections::{BTreeMap, VecDeque};

use super::LockId;
use super::limits::LOCK_NAMES_MAX;

/// Names of locks in use that are passed over before the oldest goes all the same.
const SPARED_MAX: usize = 16;

#[derive(Default)]
pub struct LockNames {
    names: BTreeMap<LockId, Box<str>>,
    oldest_first: VecDeque<LockId>,
}

impl LockNames {
    /// Says whether it is new.
    pub fn insert(&mut self, lock: LockId, name: &str, is_in_use: impl Fn(LockId) -> bool) -> bool {
        if self.names.contains_key(&lock) {
            return false;
        }
        if self.names.len() >= LOCK_NAMES_MAX {
            let oldest = self.oldest_first.iter().take(SPARED_MAX);
            let spared = oldest.take_while(|&&lock| is_in_use(lock)).count();
            self.oldest_first.rotate_left(spared);
            self.oldest_first.pop_front().and_then(|lock| self.names.remove(&lock));
        }
        self.names.insert(lock, name.into());
        self.oldest_first.push_back(lock);
        true
    }

    pub fn get(&self, lock: LockId) -> Option<&str> {
        self.names.get(&lock).map(|name| &**name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (LockId, &str)> {
        self.names.iter().map(|(&lock, name)| (lock, &**name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_spares_that_of_a_lock_in_use() {
        let (mut names, held) = (LockNames::default(), LockId::from(0));
        for lock in 0..3 * LOCK_NAMES_MAX as u64 {
            assert!(names.insert(lock.into(), "name", |lock| lock == held));
        }
        assert_eq!(names.iter().count(), LOCK_NAMES_MAX);
        assert_eq!([held, 1.into()].map(|lock| names.get(lock)), [Some("name"), None]);
    }
}
