//! Errors, as the exceptions of `heirlock._errors`.

use heirlock::{Error, Refusal};
use pyo3::prelude::*;

pub type Outcome<T> = Result<T, Failure>;

/// It can be made without the GIL.
pub enum Failure {
    Client(Error),
    Usage(String),
}

pub fn usage(message: impl ToString) -> Failure {
    Failure::Usage(message.to_string())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Client(error)
    }
}

impl Failure {
    fn class(&self) -> &'static str {
        let Self::Client(error) = self else { return "UsageError" };
        match error {
            Error::Config(_)
            | Error::EmptyRange(_)
            | Error::NotWhole(_)
            | Error::NotWithin { .. }
            | Error::NotAWriter(_)
            | Error::NotADowngrade { .. }
            | Error::NotAnUpgrade { .. }
            | Error::BackupPending => "UsageError",
            Error::Unreachable(_) | Error::Denied(_) | Error::NodeInUse(_) | Error::Banned(_) => {
                "ConnectError"
            }
            Error::Lost | Error::Protocol(_) => "LostError",
            Error::Closed => "ClosedError",
            Error::Forked => "ForkedError",
            Error::Refused(Refusal::WouldBlock) => "WouldBlockError",
            Error::Refused(Refusal::Deadlock) => "DeadlockError",
            Error::Refused(_) => "RefusedError",
            Error::FlushFailed { .. } => "FlushError",
            _ => "Error",
        }
    }

    fn exception<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let class = py.import("heirlock._errors")?.getattr(self.class())?;
        match self {
            Self::Client(error @ Error::Refused(reason)) => {
                class.call1((format!("{error:?}"), reason.name()))
            }
            Self::Client(error) => class.call1((error.to_string(),)),
            Self::Usage(message) => class.call1((message,)),
        }
    }
}

impl<'py> IntoPyObject<'py> for Failure {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        self.exception(py)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| failure.exception(py).map_or_else(|error| error, Self::from_value))
    }
}
