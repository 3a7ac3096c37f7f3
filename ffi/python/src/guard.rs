//! A guard that Python may go on naming after it is unlocked.

use std::sync::{Arc, Mutex, MutexGuard};

use heirlock::{ByteRange, Error, LockId, Mode};
use pyo3::prelude::*;

use crate::convert::{Wrap, ranges};
use crate::failure::{Outcome, usage};
use crate::local::Local;
use crate::operation::Operation;

#[pyclass(frozen, module = "heirlock._native")]
pub struct Guard {
    #[pyo3(get)]
    lock_id: u128,
    /// It is locked only under the GIL, so a fork finds it free.
    slot: Arc<Mutex<Slot>>,
}

struct Slot {
    hold: Hold,
    range: ByteRange,
    mode: Mode,
    token: u64,
}

enum Hold {
    Here(Local<heirlock::Guard>),
    /// A [`Loan`] has it.
    Upgrading,
    Unlocked,
}

impl Slot {
    fn of(guard: heirlock::Guard) -> Self {
        let (range, mode, token) = (guard.range(), guard.mode(), guard.token().get());
        Self { hold: Hold::Here(Local::new(guard)), range, mode, token }
    }

    fn guard(&self) -> Outcome<&heirlock::Guard> {
        match &self.hold {
            Hold::Here(guard) => Ok(guard.get()?),
            Hold::Upgrading => Err(usage("the guard is being upgraded; wait for that")),
            Hold::Unlocked => Err(usage("the guard has been unlocked")),
        }
    }

    fn take(&mut self, then: Hold) -> Outcome<heirlock::Guard> {
        self.guard()?;
        let Hold::Here(guard) = std::mem::replace(&mut self.hold, then) else { unreachable!() };
        Ok(guard.into_inner()?)
    }
}

fn lock(slot: &Mutex<Slot>) -> MutexGuard<'_, Slot> {
    slot.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Puts the guard back however an upgrade ends, unless it has been unlocked meanwhile.
struct Loan(Option<heirlock::Guard>, Arc<Mutex<Slot>>);

impl Drop for Loan {
    fn drop(&mut self) {
        let mut slot = lock(&self.1);
        if let (Hold::Upgrading, Some(guard)) = (&slot.hold, self.0.take()) {
            *slot = Slot::of(guard);
        }
    }
}

impl Guard {
    pub fn new(guard: heirlock::Guard) -> Self {
        Self { lock_id: guard.lock_id().get(), slot: Arc::new(Mutex::new(Slot::of(guard))) }
    }

    fn slot(&self) -> MutexGuard<'_, Slot> {
        lock(&self.slot)
    }

    fn change<T>(&self, act: impl FnOnce(&mut heirlock::Guard) -> T) -> Outcome<T> {
        let mut slot = self.slot();
        let mut guard = slot.take(Hold::Unlocked)?;
        let result = act(&mut guard);
        *slot = Slot::of(guard);
        Ok(result)
    }
}

#[pymethods]
impl Guard {
    #[getter]
    fn range(&self) -> Wrap<ByteRange> {
        Wrap(self.slot().range)
    }

    #[getter]
    fn mode(&self) -> &'static str {
        self.slot().mode.name()
    }

    #[getter]
    fn token(&self) -> u64 {
        self.slot().token
    }

    fn is_unlocked(&self) -> bool {
        matches!(self.slot().hold, Hold::Unlocked)
    }

    fn is_recalled(&self) -> Outcome<bool> {
        Ok(self.slot().guard()?.is_recalled())
    }

    fn recalled(&self) -> Outcome<Operation> {
        let recalled = self.slot().guard()?.recalled();
        Ok(Operation::new(async {
            recalled.await;
            Outcome::Ok(())
        }))
    }

    fn unrecovered_ranges(&self) -> Outcome<Vec<Wrap<ByteRange>>> {
        Ok(ranges(self.slot().guard()?.unrecovered_ranges()))
    }

    fn is_suspect(&self) -> Outcome<bool> {
        Ok(self.slot().guard()?.is_suspect())
    }

    fn settle(&self) -> Outcome<()> {
        Ok(self.slot().guard()?.settle()?)
    }

    fn value(&self) -> Outcome<Option<Vec<u8>>> {
        Ok(self.slot().guard()?.value().map(Vec::from))
    }

    fn set_value(&self, bytes: &[u8]) -> Outcome<()> {
        let mut value = heirlock::Value::default();
        let (length, room) = (bytes.len(), value.len());
        let too_long = || usage(format!("a value block has room for {room} bytes, not {length}"));
        value.get_mut(..length).ok_or_else(too_long)?.copy_from_slice(bytes);
        Ok(self.slot().guard()?.set_value(value)?)
    }

    fn split_off(&self, at: u64) -> Outcome<Self> {
        Ok(Self::new(self.change(|guard| guard.split_off(at))??))
    }

    /// Its result says whether the lock needs repair.
    fn upgrade(&self, mode: Wrap<Mode>, nowait: bool) -> Outcome<Operation> {
        let mut loan = Loan(Some(self.slot().take(Hold::Upgrading)?), self.slot.clone());
        Ok(Operation::new(async move {
            // Named whole, so that the future takes all of it.
            let loan = &mut loan;
            let upgrade = loan.0.as_mut().expect("only `drop` takes it").upgrade(mode.0);
            match if nowait { upgrade.nowait() } else { upgrade }.await {
                Err(Error::Unrecovered(_)) => Ok(true),
                outcome => outcome.map(|()| false),
            }
        }))
    }

    fn downgrade(&self, mode: Wrap<Mode>) -> Outcome<()> {
        Ok(self.change(|guard| guard.downgrade(mode.0))??)
    }

    fn downgrade_confirmed(&self, mode: Wrap<Mode>) -> Outcome<Operation> {
        self.change(|guard| Operation::new(guard.downgrade_confirmed(mode.0)).on(guard.lock_id()))
    }

    fn release(&self) -> Outcome<Operation> {
        Ok(Operation::new(self.slot().take(Hold::Unlocked)?.release())
            .on(LockId::new(self.lock_id)))
    }

    fn unlock(&self) {
        self.slot().hold = Hold::Unlocked;
    }
}
