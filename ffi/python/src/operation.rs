//! A future that Python polls.

use std::pin::Pin;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_channel::mpsc::UnboundedReceiver;
use heirlock::{Client, LockId};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::bell::Bell;
use crate::failure::{Failure, Outcome};
use crate::local::Local;

/// Enough for a round trip in a data centre. Signals and green threads wait meanwhile.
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
pub struct Operation {
    stage: Local<Mutex<Stage>>,
    /// The lock whose connection brings the answer, if that is known.
    lock: Option<LockId>,
}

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
        Self { stage: Local::new(Mutex::new(Stage::Running(Box::pin(future)))), lock: None }
    }

    /// Lets it be [waited for briefly](Self::wait_briefly).
    pub fn on(self, lock: LockId) -> Self {
        Self { lock: Some(lock), ..self }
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

    pub fn wait_briefly(&self, py: Python<'_>, client: &Client) -> Outcome<bool> {
        let lock = self.lock.expect("it is an operation on one lock");
        // Getting the GIL back can take far longer than taking a cached lock.
        if self.advance(Waker::noop())? {
            return Ok(true);
        }
        let poll = |waker: &Waker| match self.advance(waker) {
            Ok(false) => Poll::Pending,
            outcome => Poll::Ready(outcome),
        };
        py.detach(|| client.poll_for(lock, BRIEF, poll)).unwrap_or(Ok(false))
    }

    fn stage(&self) -> Outcome<MutexGuard<'_, Stage>> {
        Ok(self.stage.get()?.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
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
