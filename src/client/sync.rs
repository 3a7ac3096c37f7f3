//! What the client's threads meet through: the real things, or in `scripts/test-threads` loom's.

#[cfg(not(heirlock_loom))]
pub use real::*;
#[cfg(heirlock_loom)]
pub use stand_ins::*;

#[cfg(not(heirlock_loom))]
mod real {
    pub use std::sync::{Mutex, MutexGuard, atomic};
    pub use std::thread::{Builder, sleep};
    pub(crate) use std::thread_local;

    pub use crate::doorbell::Doorbell;

    pub fn zeroed<T: zerocopy::FromZeros>(count: usize) -> Box<[T]> {
        zerocopy::FromZeros::new_box_zeroed_with_elems(count).expect("out of memory")
    }
}

#[cfg(heirlock_loom)]
mod stand_ins {
    use std::io;
    use std::os::fd::{AsFd, BorrowedFd};
    use std::time::Duration;

    use loom::sync::Condvar;
    pub use loom::sync::{Mutex, MutexGuard, atomic};
    pub use loom::thread::Builder;
    use loom::thread::JoinHandle;

    /// Loom's does not take a `const` block as it is.
    macro_rules! thread_locals {
        ($(static $name:ident: $type:ty = const { $value:expr };)*) => {
            loom::thread_local! { $(static $name: $type = $value;)* }
        };
    }
    pub(crate) use thread_locals as thread_local;

    /// Tries every schedule in which threads are preempted at most this often.
    pub fn model(preemptions: usize, body: impl Fn() + Copy + Send + Sync + 'static) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(preemptions);
        builder.check(move || spawn(body).join().unwrap());
    }

    /// Loom's own stacks are too small for a cache.
    pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        Builder::new().stack_size(1 << 15).spawn(body).unwrap()
    }

    pub fn sleep(_: Duration) {
        loom::thread::yield_now();
    }

    pub fn zeroed<T: Default>(count: usize) -> Box<[T]> {
        std::iter::repeat_with(T::default).take(count).collect()
    }

    /// Nothing but a ring ends a wait, so a wake-up that is lost shows as a deadlock.
    pub struct Doorbell(Mutex<bool>, Condvar);

    impl Doorbell {
        pub fn new() -> io::Result<Self> {
            Ok(Self(Mutex::new(false), Condvar::new()))
        }

        pub fn ring(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub fn wait(&self, _: &impl AsFd, _: Duration) -> io::Result<bool> {
            let mut is_ringing = self.0.lock().unwrap();
            while !std::mem::take(&mut *is_ringing) {
                is_ringing = self.1.wait(is_ringing).unwrap();
            }
            Ok(false)
        }
    }

    impl AsFd for Doorbell {
        fn as_fd(&self) -> BorrowedFd<'_> {
            unreachable!("no model has an epoll")
        }
    }
}
