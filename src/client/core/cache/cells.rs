//! A word for each cached lock that is in steady use, on which guards come and go with no mutex.
//!
//! A cache *lends* a lock to a cell while nothing else is to be done for it, and *takes it back*,
//! with the guards that are then in it, before it does anything else. Taking back starts a new
//! generation of the cell, so a guard of the old one finds that it must leave through the cache.

use std::num::NonZeroU64;
use std::sync::PoisonError;
use std::sync::atomic::AtomicUsize;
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
    /// Only a guide: what counts is the lock that the cell names.
    index: Box<[AtomicU32]>,
    /// Drops the bits of a hash that do not choose its window. Only as much of the index is used
    /// as is needed, which keeps it in the processor's cache. When that grows, each lock is missed
    /// once, and so comes to be lent anew.
    shift: AtomicU32,
    cells: Box<[Cell]>,
    vacancies: Apart<Mutex<Vacancies>>,
}

#[repr(align(128))]
struct Apart<T>(T);

/// A processor fetches the lines near those that it uses, and would take them from other threads.
/// So threads draw their cells from different lists, which are filled in long runs.
#[derive(Default)]
struct Vacancies {
    first: [Option<u32>; LISTS],
    /// How many cells have been put in a list, and how many are lent.
    listed: usize,
    lent: usize,
}

const LISTS: usize = 32;
const RUN_CELLS: usize = 512;

static THREADS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static LIST: usize = THREADS.fetch_add(1, Relaxed) % LISTS);

/// A lock's stay in a cell.
pub struct Loan {
    number: u32,
    listed_at: u32,
    list: u8,
}

/// A guard's place in a cell.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    number: usize,
    /// As the guard has left it.
    word: NonZeroU64,
}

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
    pub fn new(count: usize) -> Self {
        let count = count.min(CACHE_CELLS_MAX);
        let windows = (2 * count).next_power_of_two();
        let shift = AtomicU32::new(u64::BITS - windows.clamp(2, 256).ilog2());
        let (index, cells) = (zeroed(windows + WINDOW), zeroed(count));
        Self { index, shift, cells, vacancies: Apart(Mutex::default()) }
    }

    /// The start of a lock's window, and the part of its hash that its listing has. Ids that are
    /// chosen to collide only take the cache's mutex.
    #[inline(always)]
    fn locate(&self, lock: LockId) -> (usize, u32) {
        let (high, low) = lock.halves();
        let hash =
            low.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ high.wrapping_mul(0xc13f_a9a9_02a6_328f);
        ((hash >> self.shift.load(Relaxed)) as usize, ((hash >> 11) as u32 | 1 << 31) & !NUMBER)
    }

    #[inline(always)]
    pub fn enter(&self, lock: LockId, mode: Mode) -> Option<(Seat, Token)> {
        let (home, tag) = self.locate(lock);
        let (mut at, end) = (home, home + WINDOW);
        while let Some(listing) = self.index.get(at).filter(|_| at < end) {
            at += 1;
            let number = (listing.load(Relaxed) ^ tag) as usize;
            let Some(cell) = self.cells.get(number) else { continue };
            let first = cell.word.load(Acquire);
            if (cell.lock[0].load(Relaxed), cell.lock[1].load(Relaxed)) != lock.halves() {
                continue;
            }
            let (token, mut old) = (Token::new(cell.token.load(Relaxed)), first);
            loop {
                // If this succeeds in the same generation, then what was read above was of it too.
                let word = with_guard(old, mode)?;
                match cell.word.compare_exchange(old, word.get(), AcqRel, Relaxed) {
                    Ok(_) => return Some((Seat { number, word }, token)),
                    Err(newer) if (newer ^ first) & GENERATION == 0 => old = newer,
                    Err(_) => return None,
                }
            }
        }
        None
    }

    /// Says whether the guard was still in its cell.
    #[inline(always)]
    pub fn leave(&self, Seat { number, word }: Seat) -> bool {
        let (cell, mut old) = (&self.cells[number], word.get());
        while let Err(newer) = cell.word.compare_exchange(old, old - ONE_GUARD, Release, Relaxed) {
            if (newer ^ old) & GENERATION != 0 {
                return false;
            }
            old = newer;
        }
        true
    }

    /// It fails for want of room.
    pub fn lend(&self, lock: LockId, token: Token, admits: ModeSet) -> Option<Loan> {
        let vacancies = &mut *self.vacancies.0.lock().unwrap_or_else(PoisonError::into_inner);
        let windows = 1 << (u64::BITS - self.shift.load(Relaxed));
        if 4 * vacancies.lent > windows && 2 * windows + WINDOW <= self.index.len() {
            self.shift.fetch_sub(1, Relaxed);
        }
        let (home, tag) = self.locate(lock);
        let listed_at = (home..home + WINDOW).find(|&at| self.index[at].load(Relaxed) == 0)?;
        let (list, number) = self.take_vacant(vacancies)?;
        let cell = &self.cells[number as usize];
        cell.lock[0].store(lock.halves().0, Relaxed);
        cell.lock[1].store(lock.halves().1, Relaxed);
        cell.token.store(token.get(), Relaxed);
        cell.word.store(cell.word.load(Relaxed) | u64::from(admits.bits()), Release);
        self.index[listed_at].store(tag | number, Relaxed);
        vacancies.lent += 1;
        Some(Loan { number, listed_at: listed_at as u32, list: list as u8 })
    }

    /// From this thread's list or, once every cell is in one, from any.
    fn take_vacant(&self, vacancies: &mut Vacancies) -> Option<(usize, u32)> {
        let own = LIST.with(|&list| list);
        if vacancies.first[own].is_none() {
            let run = vacancies.listed..self.cells.len().min(vacancies.listed + RUN_CELLS);
            vacancies.listed = run.end;
            run.rev().for_each(|number| self.vacate(number as u32, &mut vacancies.first[own]));
        }
        let list = [own].into_iter().chain(0..LISTS).find(|&it| vacancies.first[it].is_some())?;
        let number = vacancies.first[list]?;
        vacancies.first[list] = self.cells[number as usize].token.load(Relaxed).try_into().ok();
        Some((list, number))
    }

    fn vacate(&self, number: u32, first: &mut Option<u32>) {
        let next = first.replace(number).map_or(u64::MAX, u64::from);
        self.cells[number as usize].token.store(next, Relaxed);
    }

    pub fn take_back(&self, Loan { number, listed_at, list }: Loan) -> Returned {
        let cell = &self.cells[number as usize];
        let next_generation = (cell.word.load(Relaxed) | !GENERATION).wrapping_add(1);
        let word = cell.word.swap(next_generation, AcqRel);
        let vacancies = &mut *self.vacancies.0.lock().unwrap_or_else(PoisonError::into_inner);
        self.index[listed_at as usize].store(0, Relaxed);
        let token = Token::new(cell.token.load(Relaxed));
        self.vacate(number, &mut vacancies.first[usize::from(list)]);
        vacancies.lent -= 1;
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
fn with_guard(word: u64, mode: Mode) -> Option<NonZeroU64> {
    let its_mode = (mode as u64) << MODE_SHIFT;
    let may_join = || word & MODE == its_mode && mode.fits(mode) && word & GUARDS != GUARDS;
    let fits = word & ADMITS & 1 << mode as u8 != 0 && (word & GUARDS == 0 || may_join());
    let written = if mode.is_dirty() { WRITTEN } else { 0 };
    const USED_ALONE: NonZeroU64 = NonZeroU64::new(USED).unwrap();
    fits.then(|| USED_ALONE | ((word & !MODE | its_mode | written) + ONE_GUARD))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Mode::{Exclusive as EX, ProtectedRead as PR};

    const LOCK: LockId = LockId::new(0);

    #[test]
    fn guards_obey_the_modes_and_come_back_with_the_lock() {
        let cells = Cells::new(1);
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

    #[test]
    fn nearly_every_lock_finds_a_cell_as_the_index_grows() {
        let ids: [fn(u64) -> LockId; 4] = [
            LockId::from,
            |it| (it << 16).into(),
            |it| (it / 64, it % 64).into(),
            |it| (it, it).into(),
        ];
        for id in ids {
            let (cells, mut loans) = (Cells::new(4096), Vec::from_iter((0..4096).map(|_| None)));
            let lend = |lock| cells.lend(lock, Token::new(1), [PR].into_iter().collect());
            let misses = [(); 3].map(|()| {
                let missed =
                    (0..).map(id).zip(&mut loans).filter(|it| cells.enter(it.0, PR).is_none());
                missed
                    .map(|(lock, loan)| {
                        (loan.take().map(|it| cells.take_back(it)), *loan = lend(lock))
                    })
                    .count()
            });
            assert!(misses[2] < 4096 / 50, "{misses:?}");
        }
    }
}
