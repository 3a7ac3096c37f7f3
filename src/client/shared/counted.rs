//! Shared ownership whose references cost no atomic operation and no shared cache line.
//!
//! Each thread counts the references that it takes and drops in a tally that it alone writes. So
//! nobody sees the last one go. Instead the sums are compared once the [`Owner`] has gone: at once,
//! and if references outlive it, again and again by a thread that is there for that.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

/// Any further threads share one more, with atomic additions.
const TALLIES: usize = 128;
const UNASSIGNED: usize = usize::MAX;
const PAUSE_MAX: Duration = Duration::from_millis(50);

static IS_TALLY_TAKEN: [AtomicBool; TALLIES] = [const { AtomicBool::new(false) }; TALLIES];

thread_local! {
    static TALLY: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static AT_EXIT: TallyReturn = const { TallyReturn };
}

struct TallyReturn;

impl Drop for TallyReturn {
    fn drop(&mut self) {
        IS_TALLY_TAKEN.get(TALLY.replace(TALLIES)).inspect(|it| it.store(false, Release));
    }
}

const TAKEN: usize = 0;
const DROPPED: usize = 1;

#[derive(Default)]
#[repr(align(128))]
struct Tally([AtomicU64; 2]);

struct Counted<T> {
    value: T,
    tallies: [Tally; TALLIES + 1],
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

/// After counting a drop it touches nothing more, since the tallies may be gone.
#[inline(always)]
fn count(tallies: &[Tally; TALLIES + 1], kind: usize) {
    match tallies[..TALLIES].get(TALLY.get()) {
        Some(Tally(counts)) => counts[kind].store(counts[kind].load(Relaxed) + 1, Release),
        None => _ = tallies[assign_tally()].0[kind].fetch_add(1, Release),
    }
}

#[cold]
fn assign_tally() -> usize {
    if TALLY.get() == UNASSIGNED {
        let take = |it: &AtomicBool| it.compare_exchange(false, true, Acquire, Relaxed).is_ok();
        let taken = AT_EXIT.try_with(|_| IS_TALLY_TAKEN.iter().position(take));
        TALLY.set(taken.ok().flatten().unwrap_or(TALLIES));
    }
    TALLY.get()
}

impl<T: Send + Sync> Owner<T> {
    pub fn new(value: T) -> Self {
        let tallies = std::array::from_fn(|_| Tally::default());
        Self(Box::leak(Box::new(Counted { value, tallies })).into())
    }

    #[inline(always)]
    pub fn lend(&self) -> Ref<T> {
        count(&self.counted().tallies, TAKEN);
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
        if self.is_alone() {
            // SAFETY: it came from a box, and no reference is left or can be taken.
            return drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
        // With no thread to be had, the value is leaked.
        let heir = std::mem::ManuallyDrop::new(Self(self.0));
        let _ = thread::Builder::new().name("heirlock-last".into()).spawn(move || {
            let (heir, mut pause) = (std::mem::ManuallyDrop::into_inner(heir), PAUSE_MAX / 1024);
            while !heir.is_alone() {
                thread::sleep(pause);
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

impl<T> Ref<T> {
    #[inline(always)]
    fn counted(&self) -> &Counted<T> {
        // SAFETY: it is not freed while this reference is counted.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Ref<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        count(&self.counted().tallies, TAKEN);
        Self(self.0)
    }
}

impl<T> Drop for Ref<T> {
    #[inline(always)]
    fn drop(&mut self) {
        count(&self.counted().tallies, DROPPED);
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.counted().value
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn the_value_goes_with_the_last_reference_whichever_threads_count_them() {
        let (sender, receiver) = mpsc::channel::<()>();
        let (owner, barrier) = (Owner::new(sender), Barrier::new(TALLIES + 8));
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
