//! A word for each cached lock that is in steady use, on which guards come and go with no mutex.
//!
//! A cache *lends* a lock to a cell while nothing else is to be done for it, and *takes it back*,
//! with the guards that are then in it, before it does anything else. Taking back starts a new
//! generation of the cell, so a guard of the old one finds that it must leave through the cache.

use std::num::NonZeroU64;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::client::sync::atomic::{AtomicU32, AtomicU64};
use crate::client::sync::{Mutex, zeroed};
use crate::model::limits::CACHE_CELLS_MAX;
use crate::model::{LockId, Mode, ModeSet, Token};

/// A word, from its lowest bit: the modes that it admits, two flags, the mode of its guards, their
/// count, and its generation.
const ADMITS: u64 = 0b11_1111;
const USED: u64 = 1 << 6;
const WRITTEN: u64 = 1 << 7;
const MODE_SHIFT: u32 = 8;
const MODE: u64 = 0b111 << MODE_SHIFT;
const ONE_GUARD: u64 = 1 << 11;
const GUARDS: u64 = (1 << NUMBER_BITS) - ONE_GUARD;
const GENERATION: u64 = !0 << NUMBER_BITS;

/// A listing in the index is a cell's number, under part of its lock's hash.
const NUMBER_BITS: u32 = 21;
const NUMBER: u32 = (1 << NUMBER_BITS) - 1;
const _: () = assert!(CACHE_CELLS_MAX <= NUMBER as usize);
/// Places in the index where a lock may be listed.
const WINDOW: usize = 16;

#[cfg_attr(not(heirlock_loom), derive(zerocopy::FromZeros))]
#[cfg_attr(heirlock_loom, derive(Default))]
#[repr(C)]
struct Cell {
    word: AtomicU64,
    /// These change only between generations. In a vacant cell the token is the next vacant one.
    lock: [AtomicU64; 2],
    token: AtomicU64,
    rest_of_cache_line: [u64; 4],
}

pub struct Cells {
    seed: u64,
    /// Only a guide: what counts is the lock that the cell names.
    index: Box<[AtomicU32]>,
    homes: usize,
    cells: Box<[Cell]>,
    vacant: Vacant,
}

/// The first cell that is vacant again, if any, and how many have ever been used.
#[repr(align(128))]
struct Vacant(Mutex<(Option<u32>, u32)>);

/// A lock's stay in a cell.
pub struct Loan {
    number: u32,
    listed_at: u32,
}

/// A guard's place in a cell: the generation, over one more than the cell's number.
#[derive(Clone, Copy, Debug)]
pub struct Seat(NonZeroU64);

/// What has happened in a cell.
pub struct Returned {
    pub mode: Mode,
    pub guards: u32,
    /// The lock's token, if it has had a PW or EX guard.
    pub written_under: Option<Token>,
    /// It has admitted PR, under which a guard may cache what it reads.
    pub may_have_cached: bool,
}

impl Cells {
    /// The kernel gives them memory only as they are used.
    pub fn new(count: usize, seed: u64) -> Self {
        let (count, homes) = (count.min(CACHE_CELLS_MAX), 2 * count.min(CACHE_CELLS_MAX));
        let (index, cells) = (zeroed(homes + WINDOW), zeroed(count));
        Self { seed, index, homes, cells, vacant: Vacant(Mutex::default()) }
    }

    /// The start of a lock's window, and the part of its hash that its listing has.
    #[inline(always)]
    fn locate(&self, lock: LockId) -> (usize, u32) {
        let fold = |word: u64| {
            let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        let (high, low) = lock.halves();
        let hash = fold(fold(low ^ self.seed) ^ high);
        ((((hash >> 32) * self.homes as u64) >> 32) as usize, (hash as u32 | 1 << 31) & !NUMBER)
    }

    #[inline(always)]
    pub fn enter(&self, lock: LockId, mode: Mode) -> Option<(Seat, Token)> {
        let (home, tag) = self.locate(lock);
        for listing in &self.index[home..home + WINDOW] {
            let number = listing.load(Relaxed) ^ tag;
            let Some(cell) = self.cells.get(number as usize) else { continue };
            let first = cell.word.load(Acquire);
            if (cell.lock[0].load(Relaxed), cell.lock[1].load(Relaxed)) != lock.halves() {
                continue;
            }
            let (token, mut word) = (Token::new(cell.token.load(Relaxed)), first);
            // If this succeeds in the same generation, then what was read above was of it too.
            while let Err(newer) =
                cell.word.compare_exchange(word, with_guard(word, mode)?, AcqRel, Relaxed)
            {
                word = Some(newer).filter(|newer| (newer ^ first) & GENERATION == 0)?;
            }
            let seat = NonZeroU64::MIN.saturating_add(first & GENERATION | u64::from(number));
            return Some((Seat(seat), token));
        }
        None
    }

    /// Says whether the guard was still in its cell.
    #[inline(always)]
    pub fn leave(&self, Seat(seat): Seat) -> bool {
        let cell = &self.cells[(seat.get() & !GENERATION) as usize - 1];
        let without = |word: u64| ((word ^ seat.get()) & GENERATION == 0).then(|| word - ONE_GUARD);
        cell.word.fetch_update(Release, Relaxed, without).is_ok()
    }

    /// It fails for want of room.
    pub fn lend(&self, lock: LockId, token: Token, admits: ModeSet) -> Option<Loan> {
        let (home, tag) = self.locate(lock);
        let vacant = &mut *self.vacant.0.lock().unwrap_or_else(PoisonError::into_inner);
        let listed_at = (home..home + WINDOW).find(|&at| self.index[at].load(Relaxed) == 0)?;
        let number = vacant.0.unwrap_or(vacant.1);
        let cell = self.cells.get(number as usize)?;
        match vacant.0 {
            Some(_) => vacant.0 = cell.token.load(Relaxed).try_into().ok(),
            None => vacant.1 += 1,
        }
        cell.lock[0].store(lock.halves().0, Relaxed);
        cell.lock[1].store(lock.halves().1, Relaxed);
        cell.token.store(token.get(), Relaxed);
        cell.word.store(cell.word.load(Relaxed) | u64::from(admits.bits()), Release);
        self.index[listed_at].store(tag | number, Relaxed);
        Some(Loan { number, listed_at: listed_at as u32 })
    }

    pub fn take_back(&self, Loan { number, listed_at }: Loan) -> Returned {
        let cell = &self.cells[number as usize];
        let next_generation = (cell.word.load(Relaxed) | !GENERATION).wrapping_add(1);
        let word = cell.word.swap(next_generation, AcqRel);
        let vacant = &mut *self.vacant.0.lock().unwrap_or_else(PoisonError::into_inner);
        self.index[listed_at as usize].store(0, Relaxed);
        let token = Token::new(cell.token.load(Relaxed));
        cell.token.store(vacant.0.replace(number).map_or(u64::MAX, u64::from), Relaxed);
        Returned {
            mode: Mode::ALL[((word & MODE) >> MODE_SHIFT) as usize],
            guards: ((word & GUARDS) / ONE_GUARD) as u32,
            written_under: (word & WRITTEN != 0).then_some(token),
            may_have_cached: word & 1 << Mode::ProtectedRead as u8 != 0,
        }
    }

    /// Whether a guard has come since this was last asked.
    pub fn take_used(&self, loan: &Loan) -> bool {
        self.cells[loan.number as usize].word.fetch_and(!USED, Relaxed) & USED != 0
    }
}

/// All the guards in a cell have one mode. Any other mixture is left to the cache.
#[inline(always)]
fn with_guard(word: u64, mode: Mode) -> Option<u64> {
    let its_mode = (mode as u64) << MODE_SHIFT;
    let may_join = || word & MODE == its_mode && mode.fits(mode) && word & GUARDS != GUARDS;
    let fits = word & ADMITS & 1 << mode as u8 != 0 && (word & GUARDS == 0 || may_join());
    let flags = if mode.is_dirty() { USED | WRITTEN } else { USED };
    fits.then(|| (word & !MODE | its_mode | flags) + ONE_GUARD)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Mode::{Exclusive as EX, ProtectedRead as PR};

    const LOCK: LockId = LockId::new(0);

    #[test]
    fn guards_obey_the_modes_and_come_back_with_the_lock() {
        let cells = Cells::new(1, 0);
        assert!(cells.enter(LOCK, PR).is_none());
        let loan = cells.lend(LOCK, Token::new(7), Mode::ALL.into_iter().collect()).unwrap();
        let (writer, token) = cells.enter(LOCK, EX).unwrap();
        assert!(cells.enter(LOCK, EX).or(cells.enter(LOCK, PR)).is_none());
        assert!(cells.leave(writer));
        let readers = Vec::from_iter(std::iter::from_fn(|| cells.enter(LOCK, PR)));
        assert!(cells.enter(LOCK, EX).is_none());
        let Returned { mode, guards, written_under, .. } = cells.take_back(loan);
        assert_eq!((mode, guards as usize, written_under), (PR, readers.len(), Some(token)));

        // The cell's next lock is none of theirs.
        let other = LockId::new(1);
        let loan = cells.lend(other, Token::new(8), [PR].into_iter().collect()).unwrap();
        assert!(cells.enter(other, PR).is_some() && cells.enter(LOCK, PR).is_none());
        assert!(!cells.leave(readers[0].0) && cells.lend(LOCK, token, ModeSet::EMPTY).is_none());
        assert_eq!(cells.take_back(loan).guards, 1);
    }
}
