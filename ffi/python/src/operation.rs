//! A future that Python polls.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_channel::mpsc::UnboundedReceiver;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::bell::Bell;
use crate::failure::{Failure, Outcome};
use crate::local::Local;

/// Enough for a round trip in a data centre.
const BRIEF: Duration = Duration::from_millis(1);

/// Dropped instead of called, it gives back what was won.
type Delivery = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

enum Stage {
    Running(Pin<Box<dyn Future<Output = Delivery> + Send>>),
    Ready(Delivery),
    Over,
}

/// Only one thread or task uses it.
#[pyclass(frozen, module = "heirlock._native")]
pub struct Operation(Local<Mutex<Stage>>);

impl Operation {
    pub fn new<T, E>(future: impl Future<Output = Result<T, E>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        E: Into<Failure>,
    {
        let future = async {
            let outcome = future.await.map_err(Into::into);
            Box::new(|py: Python<'_>| outcome?.into_py_any(py)) as Delivery
        };
        Self(Local::new(Mutex::new(Stage::Running(Box::pin(future)))))
    }

    /// Gives an item and the operation for the next, or `None` once the senders have gone.
    pub fn feed<T>(mut items: UnboundedReceiver<T>) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::new(async move {
            let item = items.recv().await.ok();
            Outcome::Ok(item.map(|item| (item, Self::feed(items))))
        })
    }

    fn stage(&self) -> Outcome<MutexGuard<'_, Stage>> {
        Ok(self.0.get()?.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }

    fn advance(&self, waker: &Waker) -> Outcome<bool> {
        let mut stage = self.stage()?;
        if let Stage::Running(future) = &mut *stage {
            match future.as_mut().poll(&mut Context::from_waker(waker)) {
                Poll::Ready(delivery) => *stage = Stage::Ready(delivery),
                Poll::Pending => return Ok(false),
            }
        }
        Ok(true)
    }
}

#[pymethods]
impl Operation {
    /// Says whether the result is there. If not, `bell` will ring with `key`.
    fn poll(&self, bell: &Bell, key: u64) -> Outcome<bool> {
        self.advance(&bell.waker(key)?)
    }

    /// The same without a bell, which is quicker for an answer that is due at once. It waits for
    /// [`BRIEF`] at most, with the GIL released.
    fn wait_briefly(&self, py: Python<'_>) -> Outcome<bool> {
        let (waker, start) = (Arc::new(Unpark(thread::current())).into(), Instant::now());
        // Getting the GIL back can take far longer than taking a cached lock.
        if self.advance(&waker)? {
            return Ok(true);
        }
        py.detach(|| {
            while !self.advance(&waker)? {
                let Some(left) = BRIEF.checked_sub(start.elapsed()) else { return Ok(false) };
                thread::park_timeout(left);
            }
            Ok(true)
        })
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let stage = std::mem::replace(&mut *self.stage()?, Stage::Over);
        let Stage::Ready(deliver) = stage else { panic!("the result is taken once it is there") };
        deliver(py)
    }

    /// Drops the future now. A traceback may keep the object for any time.
    fn cancel(&self) {
        if let Ok(mut stage) = self.stage() {
            *stage = Stage::Over;
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
