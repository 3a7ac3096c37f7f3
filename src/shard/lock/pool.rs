//! Memory for the lists of all locks, in runs of cells whose sizes are powers of two.
//!
//! The runs of each size lie in one dense array, as the table's entries do. So memory follows
//! what is held, and is known exactly; a general allocator would keep its peak.

use crate::table::{Hash, MappedVec};

/// The largest run has a cell for every slot.
pub const ORDER_MAX: u8 = 16;

/// Names `2^order` cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed)]
pub struct Run {
    pub order: u8,
    index: u32,
}

impl Run {
    #[inline]
    pub fn cells(self) -> usize {
        1 << self.order
    }

    #[inline]
    fn start(self) -> usize {
        (self.index as usize) << self.order
    }
}

/// A run that has been moved, of which its lock must be told.
pub struct Moved {
    pub lock: Hash,
    pub from: Run,
    pub to: Run,
}

struct Runs<T> {
    cells: MappedVec<Option<T>>,
    /// Leads from each run to its lock, in a quarter of the space of an id.
    locks: MappedVec<Hash>,
}

pub struct Pool<T> {
    by_order: [Runs<T>; ORDER_MAX as usize + 1],
    /// Runs freed by the present request, in rising order.
    holes: Vec<Run>,
    runs: usize,
    bytes: usize,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        let runs = |_| Runs { cells: MappedVec::default(), locks: MappedVec::default() };
        Self { by_order: std::array::from_fn(runs), holes: Vec::new(), runs: 0, bytes: 0 }
    }
}

impl<T: Copy> Pool<T> {
    #[inline]
    pub fn runs(&self) -> usize {
        self.runs
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn cells(&self, run: Run) -> &[Option<T>] {
        &self.by_order[usize::from(run.order)].cells[run.start()..][..run.cells()]
    }

    #[inline]
    pub fn cells_mut(&mut self, run: Run) -> &mut [Option<T>] {
        &mut self.by_order[usize::from(run.order)].cells[run.start()..][..run.cells()]
    }

    #[inline]
    pub fn prefetch(&self, run: Run, cell: usize) {
        self.by_order[usize::from(run.order)].cells.prefetch(run.start() + cell);
    }

    pub fn lock_of(&self, run: Run) -> Hash {
        self.by_order[usize::from(run.order)].locks[run.index as usize]
    }

    /// A run of empty cells.
    pub fn allocate(&mut self, order: u8, lock: Hash) -> Run {
        let runs = &mut self.by_order[usize::from(order)];
        let index =
            u32::try_from(runs.locks.len()).expect("a lock has one run of a size, or a few");
        let run = Run { order, index };
        runs.locks.push(lock);
        (0..run.cells()).for_each(|_| runs.cells.push(None));
        self.runs += 1;
        self.bytes += Self::bytes_of(run);
        run
    }

    /// Nothing moves until [`fill_hole`](Self::fill_hole), since the lock may have other runs.
    pub fn free(&mut self, run: Run) {
        self.holes.insert(self.holes.partition_point(|&hole| hole < run), run);
    }

    #[inline]
    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    /// Moves the last run of its size into a hole. Highest first, so that run is never a hole.
    pub fn fill_hole(&mut self) -> Option<Moved> {
        while let Some(to) = self.holes.pop() {
            let runs = &mut self.by_order[usize::from(to.order)];
            let lock = runs.locks.pop().expect("a hole is a run");
            let from = Run { index: runs.locks.len() as u32, ..to };
            if from != to {
                runs.locks[to.index as usize] = lock;
                runs.cells.copy_within(from.start().., to.start());
            }
            (0..to.cells()).for_each(|_| _ = runs.cells.pop());
            self.runs -= 1;
            self.bytes -= Self::bytes_of(to);
            if from != to {
                return Some(Moved { lock, from, to });
            }
        }
        None
    }

    fn bytes_of(run: Run) -> usize {
        run.cells() * size_of::<Option<T>>() + size_of::<Hash>()
    }
}
