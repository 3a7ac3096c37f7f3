//! Keeps a forked child away from what its parent made. Their mutexes may be locked for ever, and
//! their threads are gone. So they are not even dropped.

use heirlock::Error;
use heirlock::internals::forks::Process;

pub struct Local<T> {
    process: Process,
    /// Gone only at the end.
    value: Option<T>,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        let process = Process::this().expect("there is memory for a fork handler");
        Self { process, value: Some(value) }
    }

    pub fn get(&self) -> Result<&T, Error> {
        self.value.as_ref().filter(|_| self.process.is_this()).ok_or(Error::Forked)
    }

    pub fn into_inner(mut self) -> Result<T, Error> {
        self.get()?;
        Ok(self.value.take().expect("it was there just now"))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if !self.process.is_this() {
            std::mem::forget(self.value.take());
        }
    }
}
