//! Shared ownership whose references cost no atomic operation and no shared cache line.
//!
//! Each thread counts the references that it takes and drops in a tally that it alone writes. So
//! nobody sees the last one go. Instead the sums are compared once the [`Owner`] has gone: at once,
//! and if references outlive it, again and again by a thread that is there for that.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::client::sync::atomic::{AtomicBool, AtomicU64};
use crate::client::sync::{self, Builder, sleep};
use crate::forks::Process;

/// Any further threads share one more, with atomic additions.
const TALLIES: usize = if cfg!(heirlock_loom) { 2 } else { 128 };
const UNASSIGNED: usize = usize::MAX;
const PAUSE_MAX: Duration = Duration::from_millis(50);

#[cfg(not(heirlock_loom))]
static IS_TALLY_TAKEN: [AtomicBool; TALLIES] = [const { AtomicBool::new(false) }; TALLIES];
// Loom drops its statics before its threads' locals.
#[cfg(heirlock_loom)]
loom::lazy_static! {
    static ref IS_TALLY_TAKEN: &'static [AtomicBool] = Box::leak(sync::zeroed(TALLIES));
}

sync::thread_local! {
    static TALLY: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static AT_EXIT: TallyReturn = const { TallyReturn(Cell::new(None)) };
}

struct TallyReturn(Cell<Option<&'static AtomicBool>>);

impl Drop for TallyReturn {
    fn drop(&mut self) {
        let _ = TALLY.try_with(|tally| tally.set(TALLIES));
        self.0.get().inspect(|is_taken| is_taken.store(false, Release));
    }
}

const TAKEN: usize = 0;
const DROPPED: usize = 1;

#[derive(Default)]
#[repr(align(128))]
struct Tally([AtomicU64; 2]);

#[repr(C)]
struct Counted<T> {
    tallies: [Tally; TALLIES + 1],
    /// A load stalls behind a store to the same place in another page, so the value starts where no
    /// tally has its counts.
    gap: [u64; 2],
    value: T,
    process: Process,
}

/// Keeps the value, as a clone of an `Arc` would.
pub struct Ref<T>(NonNull<Counted<T>>);

pub struct Owner<T: Send + Sync + 'static>(NonNull<Counted<T>>);

// SAFETY: like an `Arc`, it shares the value, which any thread may come to drop.
unsafe impl<T: Send + Sync> Send for Ref<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Ref<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Send for Owner<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Owner<T> {}

/// Once a drop is counted the tallies may be gone, so by then it must borrow nothing but the count.
///
/// # Safety
/// The caller has the owner or a reference.
#[inline(always)]
unsafe fn count<T>(counted: NonNull<Counted<T>>, kind: usize) {
    // SAFETY: nothing has been counted yet, so the caller still keeps it.
    let tallies = unsafe { &counted.as_ref().tallies };
    match tallies[..TALLIES].get(TALLY.with(Cell::get)) {
        Some(Tally(counts)) => counts[kind].store(counts[kind].load(Relaxed) + 1, Release),
        None => _ = tallies[assign_tally()].0[kind].fetch_add(1, Release),
    }
}

#[cold]
fn assign_tally() -> usize {
    if TALLY.with(Cell::get) == UNASSIGNED {
        let take = |it: &AtomicBool| it.compare_exchange(false, true, Acquire, Relaxed).is_ok();
        let taken = AT_EXIT.try_with(|TallyReturn(flag)| {
            IS_TALLY_TAKEN.iter().position(take).inspect(|&it| flag.set(Some(&IS_TALLY_TAKEN[it])))
        });
        TALLY.with(|tally| tally.set(taken.ok().flatten().unwrap_or(TALLIES)));
    }
    TALLY.with(Cell::get)
}

impl<T: Send + Sync> Owner<T> {
    pub fn new(value: T) -> io::Result<Self> {
        let (process, tallies) = (Process::this()?, std::array::from_fn(|_| Tally::default()));
        Ok(Self(Box::leak(Box::new(Counted { tallies, gap: [0; 2], value, process })).into()))
    }

    #[inline(always)]
    pub fn lend(&self) -> Ref<T> {
        // SAFETY: this is the owner.
        unsafe { count(self.0, TAKEN) };
        Ref(self.0)
    }

    #[inline(always)]
    fn counted(&self) -> &Counted<T> {
        // SAFETY: only the owner's drop frees it.
        unsafe { self.0.as_ref() }
    }

    /// A reference is taken before it is dropped, and before the one that it is cloned from is. So
    /// with the drops read first, equal sums leave none that is still there, seen or unseen.
    fn is_alone(&self) -> bool {
        let tallies = &self.counted().tallies;
        let sum = |kind: usize| tallies.iter().map(|it| it.0[kind].load(Acquire)).sum::<u64>();
        sum(DROPPED) == sum(TAKEN)
    }
}

impl<T: Send + Sync> Drop for Owner<T> {
    fn drop(&mut self) {
        // A forked child lacks the threads that have the references, and would wait for ever.
        if !self.counted().process.is_this() {
            return;
        }
        if self.is_alone() {
            // SAFETY: it came from a box, and no reference is left or can be taken.
            return drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
        // With no thread to be had, the value is leaked.
        let heir = std::mem::ManuallyDrop::new(Self(self.0));
        let _ = Builder::new().name("heirlock-last".into()).spawn(move || {
            let (heir, mut pause) = (std::mem::ManuallyDrop::into_inner(heir), PAUSE_MAX / 1024);
            while !heir.is_alone() {
                sleep(pause);
                pause = PAUSE_MAX.min(2 * pause);
            }
        });
    }
}

impl<T: Send + Sync> Deref for Owner<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.counted().value
    }
}

impl<T> Clone for Ref<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        // SAFETY: this is a reference.
        unsafe { count(self.0, TAKEN) };
        Self(self.0)
    }
}

impl<T> Drop for Ref<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is a reference.
        unsafe { count(self.0, DROPPED) };
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it is not freed while this reference is counted.
        unsafe { &self.0.as_ref().value }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};
    use std::thread;

    use super::*;

    #[test]
    fn the_value_goes_with_the_last_reference_whichever_threads_count_them() {
        let (sender, receiver) = mpsc::channel::<()>();
        let (owner, barrier) = (Owner::new(sender).unwrap(), Barrier::new(TALLIES + 8));
        let mut references = thread::scope(|scope| {
            let take = || (owner.lend().clone(), barrier.wait()).0;
            let threads = Vec::from_iter((0..TALLIES + 8).map(|_| scope.spawn(take)));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        drop(owner);
        references.truncate(1);
        references[0].send(()).unwrap();
        assert_eq!(
            (receiver.recv(), receiver.try_recv()),
            (Ok(()), Err(mpsc::TryRecvError::Empty))
        );
        drop(references);
        assert!(receiver.recv().is_err());
    }
}
