//! A failed session's hold, in its backup's hands.

use std::sync::{Mutex, MutexGuard};

use heirlock::{ByteRange, LockId};
use pyo3::prelude::*;

use crate::convert::{Wrap, ranges};
use crate::failure::{Failure, Outcome, usage};
use crate::local::Local;
use crate::operation::Operation;

type Hold = Option<Local<heirlock::Inherited>>;

#[pyclass(frozen, module = "heirlock._native")]
pub struct Inherited {
    #[pyo3(get)]
    lock_id: u128,
    #[pyo3(get)]
    inherited_from: u64,
    #[pyo3(get)]
    mode: &'static str,
    #[pyo3(get)]
    token: u64,
    #[pyo3(get)]
    is_unverified: bool,
    /// It is locked only under the GIL, so a fork finds it free.
    hold: Mutex<Hold>,
}

fn unlocked() -> Failure {
    usage("the inherited hold has been released")
}

impl Inherited {
    pub fn new(hold: heirlock::Inherited) -> Self {
        Self {
            lock_id: hold.lock_id().get(),
            inherited_from: hold.inherited_from().get(),
            mode: hold.mode().name(),
            token: hold.token().get(),
            is_unverified: hold.is_unverified(),
            hold: Mutex::new(Some(Local::new(hold))),
        }
    }

    fn hold(&self) -> MutexGuard<'_, Hold> {
        self.hold.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn with<T>(&self, act: impl FnOnce(&heirlock::Inherited) -> T) -> Outcome<T> {
        Ok(act(self.hold().as_ref().ok_or_else(unlocked)?.get()?))
    }
}

#[pymethods]
impl Inherited {
    fn ranges(&self) -> Outcome<Vec<Wrap<ByteRange>>> {
        self.with(heirlock::Inherited::ranges).map(ranges)
    }

    fn too_late(&self) -> Outcome<Vec<Wrap<ByteRange>>> {
        self.with(heirlock::Inherited::too_late).map(ranges)
    }

    fn is_unlocked(&self) -> bool {
        self.hold().is_none()
    }

    fn is_recalled(&self) -> Outcome<bool> {
        self.with(heirlock::Inherited::is_recalled)
    }

    fn release_settled(&self) -> Outcome<Operation> {
        let hold = self.hold().take().ok_or_else(unlocked)?;
        Ok(Operation::new(hold.into_inner()?.release_settled()).on(LockId::new(self.lock_id)))
    }

    fn unlock(&self) {
        self.hold().take();
    }
}
