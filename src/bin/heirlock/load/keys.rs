//! Which lock to ask for next, and whether its grant is right.

use std::sync::atomic::{AtomicU64, Ordering};

use heirlock::{Grant, LockId, Mode};
use rand::rngs::SmallRng;
use rand::{Rng, RngExt};
use rand_distr::Zipf;

use super::gaps::Gaps;

/// Tokens are checked on this many keys, which are the hottest. More would measure the
/// generator's own cache misses.
const CHECKED_KEYS: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub enum Spread {
    /// A new random id each time.
    Fresh,
    /// Over this many keys.
    Uniform(u64),
    /// Over this many keys, with this exponent.
    Zipf(u64, f64),
    /// A new random range of one lock each time.
    Ranges(Gaps),
}

impl Spread {
    pub fn gaps(self) -> Option<Gaps> {
        if let Self::Ranges(gaps) = self { Some(gaps) } else { None }
    }
}

/// The highest tokens that any worker has seen on one key.
#[derive(Default)]
struct Seen {
    any: AtomicU64,
    exclusive: AtomicU64,
}

/// The keys are `prefix:0`, `prefix:1` and so on, hottest first.
pub struct KeySpace {
    prefix: u64,
    /// With these, a fresh id stands for a range.
    pub gaps: Option<Gaps>,
    /// Zero for fresh ids.
    count: u64,
    zipf: Option<Zipf<f64>>,
    shared: f64,
    seen: Vec<Seen>,
}

impl KeySpace {
    pub fn new(spread: Spread, shared: f64) -> Self {
        let (count, zipf) = match spread {
            Spread::Fresh | Spread::Ranges(_) => (0, None),
            Spread::Uniform(count) => (count, None),
            Spread::Zipf(count, exponent) => {
                (count, Some(Zipf::new(count as f64, exponent).expect("the flags were checked")))
            }
        };
        let seen = (0..count.min(CHECKED_KEYS)).map(|_| Seen::default()).collect();
        Self { prefix: fastrand::u64(..), gaps: spread.gaps(), count, zipf, shared, seen }
    }

    #[inline]
    pub fn draw(&self, random: &mut SmallRng) -> (LockId, Mode) {
        let lock = match self.zipf {
            _ if self.count == 0 => LockId::pair(random.next_u64(), random.next_u64()),
            None => LockId::pair(self.prefix, random.random_range(0..self.count)),
            Some(zipf) => LockId::pair(self.prefix, random.sample(zipf) as u64 - 1),
        };
        let is_shared = self.shared > 0.0 && random.random_bool(self.shared);
        (lock, if is_shared { Mode::ProtectedRead } else { Mode::Exclusive })
    }

    #[inline]
    pub fn numbered(&self, number: u64) -> LockId {
        LockId::pair(self.prefix, number)
    }

    /// For a session that is already asking for `lock`.
    pub fn after(&self, lock: LockId) -> LockId {
        let next = lock.halves().1.wrapping_add(1);
        LockId::pair(self.prefix, next.checked_rem(self.count).unwrap_or(next))
    }

    /// Call it before releasing. Then a token that is out of order shows either that tokens fell,
    /// or that two conflicting holds stood at once.
    ///
    /// `suspect` is left out: it is about the server's past, not about this answer.
    #[inline]
    pub fn is_right(&self, grant: &Grant, asked: Mode) -> bool {
        let token = grant.token.get();
        let to_exceed = self.seen.get(grant.lock.halves().1 as usize).map_or(0, |seen| {
            let highest = seen.any.fetch_max(token, Ordering::Relaxed);
            match asked {
                Mode::Exclusive => highest.max(seen.exclusive.fetch_max(token, Ordering::Relaxed)),
                _ => seen.exclusive.load(Ordering::Relaxed),
            }
        });
        grant.mode == asked && token > to_exceed && !(grant.unrecovered || grant.unverified)
    }
}

#[cfg(test)]
mod tests {
    use heirlock::internals::wire::{Message, ShardReply, split_frame};
    use rand::SeedableRng;

    use super::*;

    fn grant(mode: Mode, token: u8) -> Grant {
        let mut frame = [0; 32];
        (frame[0], frame[1], frame[8]) = (0x40, mode as u8, token);
        let (frame, body) = split_frame(&mut &frame[..]).unwrap();
        let Ok(ShardReply::Granted(grant)) = ShardReply::decode(frame, body) else { panic!() };
        grant
    }

    #[test]
    fn only_readers_may_be_seen_out_of_order() {
        let [pr, ex] = [Mode::ProtectedRead, Mode::Exclusive];
        for (first, second, is_right) in
            [(pr, pr, true), (pr, ex, false), (ex, pr, false), (ex, ex, false)]
        {
            let keys = KeySpace::new(Spread::Uniform(1), 0.5);
            assert!(keys.is_right(&grant(first, 2), first));
            assert_eq!(keys.is_right(&grant(second, 1), second), is_right);
            assert!(!keys.is_right(&grant(pr, 3), ex));
        }
    }

    #[test]
    fn draws_follow_the_spread_and_the_mix() {
        let mut random = SmallRng::seed_from_u64(1);
        // With an exponent of 1, the first of 10 M keys has one draw in 16.7.
        for (spread, hottest) in
            [(Spread::Uniform(100), 1000), (Spread::Zipf(10_000_000, 1.0), 5990)]
        {
            let keys = KeySpace::new(spread, 0.25);
            let draws: Vec<_> = (0..100_000).map(|_| keys.draw(&mut random)).collect();
            let first = draws.iter().filter(|(lock, _)| lock.halves().1 == 0).count();
            let shared = draws.iter().filter(|(_, mode)| *mode == Mode::ProtectedRead).count();
            assert!(first.abs_diff(hottest) < hottest / 10 && shared.abs_diff(25_000) < 1000);
        }
    }
}
