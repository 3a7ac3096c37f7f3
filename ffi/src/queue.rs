//! The non-blocking form: operations that the host's event loop drives.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use heirlock::internals::forks::Process;

use crate::argument::{cleared, required};
use crate::call::{Call, Delivery, Work};
use crate::failure::{Failure, Outcome, boundary, boundary_or, catching};
use crate::handle::{Handle, borrowed, free};
use crate::ready::{Key, Ready};
use crate::result::{
    HEIRLOCK_CANCELLED, HEIRLOCK_EMPTY, HEIRLOCK_FORKED, HEIRLOCK_OK, heirlock_result,
};
use crate::session::Session;

/// Where `_async` calls complete. One queue can serve many clients, and one client many queues.
pub struct heirlock_queue {
    operations: Mutex<Operations>,
    ready: Arc<Ready>,
    process: Process,
}

impl Handle for heirlock_queue {
    fn check_process(&self) -> Outcome {
        let cause = "the queue belongs to the parent process; make another in this one";
        if self.process.is_this() { Ok(()) } else { Err(Failure::new(HEIRLOCK_FORKED, cause)) }
    }
}

/// The end of one `_async` call.
#[repr(C)]
pub struct heirlock_completion {
    /// The pointer that the call was given.
    pub user: *mut c_void,
    /// What the blocking form would have returned, or `HEIRLOCK_CANCELLED`.
    pub result: heirlock_result,
}

#[derive(Default)]
struct Operations {
    by_key: BTreeMap<Key, Operation>,
    serial: u64,
}

/// Never dropped under the mutex: its session may wait for a flush hook that uses the queue.
struct Operation {
    stage: Stage,
    _session: Option<Arc<Session>>,
}

enum Stage {
    Waiting(Pin<Box<dyn Future<Output = Box<dyn Delivery>> + Send>>, Waker),
    Answered(Box<dyn Delivery>),
}

impl Stage {
    fn failed(failure: Failure) -> Self {
        Self::Answered(Box::new(|| Err(failure)))
    }

    /// Says whether there is an answer now.
    fn advance(&mut self) -> bool {
        if let Self::Waiting(work, waker) = self {
            *self = match catching(|| Ok(work.as_mut().poll(&mut Context::from_waker(waker)))) {
                Ok(Poll::Pending) => return false,
                Ok(Poll::Ready(delivery)) => Self::Answered(delivery),
                Err(panic) => Self::failed(panic),
            };
        }
        true
    }
}

impl<W: Work> Call<W> {
    /// The non-blocking form. It starts here, so that operations keep the order of their calls.
    pub(crate) fn submit(
        self,
        queue: Option<&heirlock_queue>,
        user: *mut c_void,
    ) -> Result<(), Failure> {
        let queue = borrowed(queue, "queue")?;
        let Self { session, work } = self;
        let work = Box::pin(async { Box::new(work.await) as Box<dyn Delivery> });
        let mut operations = queue.operations.lock().unwrap();
        operations.serial += 1;
        let key = Key { user: user.expose_provenance(), serial: operations.serial };
        let mut stage = Stage::Waiting(work, queue.ready.waker(key));
        if stage.advance() {
            queue.ready.push(key);
        }
        operations.by_key.insert(key, Operation { stage, _session: session });
        Ok(())
    }
}

impl heirlock_queue {
    fn next(&self) -> Option<heirlock_completion> {
        let (key, operation) = self.take_answered()?;
        let Stage::Answered(deliver) = operation.stage else { unreachable!("it was answered") };
        let user = ptr::with_exposed_provenance_mut(key.user);
        Some(heirlock_completion { user, result: boundary(deliver) })
    }

    fn take_answered(&self) -> Option<(Key, Operation)> {
        let by_key = &mut self.operations.lock().unwrap().by_key;
        loop {
            let key = self.ready.pop()?;
            if by_key.get_mut(&key).is_some_and(|operation| operation.stage.advance()) {
                return by_key.remove_entry(&key);
            }
        }
    }

    fn cancel(&self, user: usize) {
        let keys = Key { user, serial: 0 }..=Key { user, serial: u64::MAX };
        for (&key, operation) in self.operations.lock().unwrap().by_key.range_mut(keys) {
            if let Stage::Waiting(..) = operation.stage {
                let cause = "cancelled by heirlock_queue_cancel";
                operation.stage = Stage::failed(Failure::new(HEIRLOCK_CANCELLED, cause));
                self.ready.push(key);
            }
        }
    }
}

/// Makes a queue. It has no thread.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_queue_new(
    queue: Option<&mut MaybeUninit<Option<Box<heirlock_queue>>>>,
) -> heirlock_result {
    boundary(|| {
        let queue = cleared(queue, "queue")?;
        let (ready, process) = (Arc::new(Ready::new()?), Process::this()?);
        *queue = Some(Box::new(heirlock_queue { operations: Mutex::default(), ready, process }));
        Ok(())
    })
}

/// The queue's descriptor, or -1 for NULL and in a forked child. Whenever it is readable, call
/// `heirlock_queue_next` until `HEIRLOCK_EMPTY`, which may come at once. Level and edge triggering
/// both work. Do not write to it or close it.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_queue_fd(queue: Option<&heirlock_queue>) -> c_int {
    boundary_or(-1, || Some(borrowed(queue, "queue").ok()?.ready.descriptor()))
}

/// Takes one completion and writes its call's outputs, or returns `HEIRLOCK_EMPTY`.
///
/// Threads: any. Each completion goes to one caller.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_queue_next(
    queue: Option<&heirlock_queue>,
    completion: Option<&mut MaybeUninit<heirlock_completion>>,
) -> heirlock_result {
    // Being empty is routine, so it leaves the last message alone.
    let mut found = HEIRLOCK_EMPTY;
    let result = boundary(|| {
        let completion = required(completion, "completion")?;
        if let Some(next) = borrowed(queue, "queue")?.next() {
            completion.write(next);
            found = HEIRLOCK_OK;
        }
        Ok(())
    });
    if result == HEIRLOCK_OK { found } else { result }
}

/// Cancels the operations, if any, that were given `user`. Each still completes once: with
/// `HEIRLOCK_CANCELLED`, or with its own result if the queue had that already.
///
/// A cancelled lock or claim is withdrawn and leaves nothing held, a cancelled upgrade leaves the
/// guard as it was, and a cancelled wait loses no notice. A cancelled connect stops trying, and
/// has a second in the background to close a session that it has begun. Any other operation
/// carries on, and only its answer is discarded.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_queue_cancel(
    queue: Option<&heirlock_queue>,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| borrowed(queue, "queue").map(|queue| queue.cancel(user.addr())))
}

/// Cancels every operation, discards the completions and closes the descriptor. No output is
/// written, and a lock that was won but not handed over is let go. A notice that was not handed
/// over may be lost; to keep it, cancel its wait and take the completion first.
///
/// Threads: any, once no other call uses this queue.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_queue_free(queue: Option<Box<heirlock_queue>>) {
    free(queue);
}
