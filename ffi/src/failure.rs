//! How errors and panics become a result code and this thread's message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, io};

use heirlock::{Error, Refusal};

use crate::result::*;

pub type Outcome<T = ()> = Result<T, Failure>;

pub struct Failure {
    code: heirlock_result,
    message: String,
}

thread_local! {
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

impl Failure {
    pub fn new(code: heirlock_result, message: impl fmt::Display) -> Self {
        Self { code, message: message.to_string() }
    }

    fn report(self) -> heirlock_result {
        let message = CString::new(self.message.replace('\0', " ")).unwrap_or_default();
        // A thread that is exiting may have lost its storage already.
        let _ = LAST_MESSAGE.try_with(|last| last.replace(message));
        self.code
    }
}

pub fn last_message() -> *const c_char {
    LAST_MESSAGE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The body of a call that returns a result code.
pub fn boundary(body: impl FnOnce() -> Outcome) -> heirlock_result {
    catching(body).map_or_else(Failure::report, |()| HEIRLOCK_OK)
}

/// The body of a call that has no code to return, only `fallback`.
pub fn boundary_or<T>(fallback: T, body: impl FnOnce() -> Option<T>) -> T {
    catching(|| Ok(body())).ok().flatten().unwrap_or(fallback)
}

/// The client ends a session whose state a panic has touched, so nothing broken is seen later.
pub fn catching<T>(body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let cause = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Failure::new(HEIRLOCK_INTERNAL, format_args!("a bug in libheirlock: {cause}")))
    })
}

pub fn refusal_code(refusal: Refusal) -> heirlock_result {
    match refusal {
        Refusal::WouldBlock => HEIRLOCK_WOULD_BLOCK,
        Refusal::Timeout => HEIRLOCK_TIMEOUT,
        Refusal::Deadlock => HEIRLOCK_DEADLOCK,
        Refusal::Cancelled => HEIRLOCK_CANCELLED,
        Refusal::Limit => HEIRLOCK_LIMIT,
        Refusal::NotBackup => HEIRLOCK_NOT_BACKUP,
        Refusal::NotHeld => HEIRLOCK_NOT_HELD,
        Refusal::TooLate => HEIRLOCK_TOO_LATE,
        Refusal::NotFailed => HEIRLOCK_NOT_FAILED,
        Refusal::UnknownSession => HEIRLOCK_UNKNOWN_SESSION,
        Refusal::Overlap => HEIRLOCK_OVERLAP,
        _ => HEIRLOCK_INTERNAL,
    }
}

/// A refusal knows nothing of the call that met it, so the call names the remedy.
pub fn explained<T>(answer: Result<T, Error>, refusal: Refusal, message: &str) -> Outcome<T> {
    answer.map_err(|error| match error {
        Error::Refused(it) if it == refusal => Failure::new(refusal_code(refusal), message),
        error => error.into(),
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Unrecovered(_) => HEIRLOCK_UNRECOVERED,
            Error::Refused(refusal) => refusal_code(refusal),
            Error::Unreachable(_) => HEIRLOCK_UNREACHABLE,
            Error::Denied(_) => HEIRLOCK_DENIED,
            Error::NodeInUse(_) => HEIRLOCK_NODE_IN_USE,
            Error::Banned(_) => HEIRLOCK_BANNED,
            Error::Unsupported => HEIRLOCK_UNSUPPORTED,
            Error::Lost => HEIRLOCK_LOST,
            Error::Closed => HEIRLOCK_CLOSED,
            Error::FlushFailed { .. } => HEIRLOCK_FLUSH_FAILED,
            Error::Protocol(_) => HEIRLOCK_PROTOCOL,
            Error::Config(_)
            | Error::EmptyRange(_)
            | Error::NotWhole(_)
            | Error::NotWithin { .. } => HEIRLOCK_INVALID_ARGUMENT,
            Error::NotAWriter(_) | Error::NotAnUpgrade { .. } | Error::NotADowngrade { .. } => {
                HEIRLOCK_WRONG_MODE
            }
            Error::BackupPending => HEIRLOCK_BUSY,
            Error::Forked => HEIRLOCK_FORKED,
            Error::Io(_) => HEIRLOCK_SYSTEM,
            // The others are a `Connection`'s.
            _ => HEIRLOCK_INTERNAL,
        };
        Self::new(code, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_stops_at_the_boundary() {
        assert_eq!(boundary(|| panic!("a\0b")), HEIRLOCK_INTERNAL);
        LAST_MESSAGE.with_borrow(|last| assert_eq!(**last, *c"a bug in libheirlock: a b"));
        assert_eq!(boundary_or(7, || panic!()), 7);
    }
}
