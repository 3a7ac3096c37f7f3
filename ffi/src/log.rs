//! The client's log, as lines for a hook.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::argument::{User, invalid, required};
use crate::failure::boundary;
use crate::result::heirlock_result;

/// Something has failed for good. The levels have syslog's numbers.
pub const HEIRLOCK_LOG_ERROR: c_int = 3;
/// Something has failed, and the client retries or does without it.
pub const HEIRLOCK_LOG_WARNING: c_int = 4;
/// Nothing is wrong.
pub const HEIRLOCK_LOG_INFO: c_int = 6;

/// Takes one line of the log, at one of `HEIRLOCK_LOG_*`. `line` lasts for the call. It is UTF-8
/// with no newline, and what is not printable is escaped. It may have a `%`, so it is no format.
///
/// The library may hold its mutexes meanwhile, and heartbeats may wait. So the hook must return
/// soon, and must not call the library, take a mutex that is held around such a call, fork, throw
/// or `longjmp`.
///
/// Threads: any client's, and any of yours that is within a call of the library; several at once.
pub type heirlock_log_hook =
    Option<unsafe extern "C" fn(user: *mut c_void, level: c_int, line: *const c_char)>;

/// Has every client of this process log to `hook`; without one, nothing is logged. The hook and
/// `user` stay for the life of the process and its forks, and a second call gets
/// `HEIRLOCK_INVALID_ARGUMENT`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_set_log_hook(
    hook: heirlock_log_hook,
    user: *mut c_void,
) -> heirlock_result {
    boundary(|| {
        let log = Log { hook: required(hook, "hook")?, user: User::new(user) };
        tracing::subscriber::set_global_default(log)
            .map_err(|_| invalid("this process has a log hook already; set it only once"))
    })
}

/// It has no mutex, which a fork could leave locked.
struct Log {
    hook: unsafe extern "C" fn(*mut c_void, c_int, *const c_char),
    user: User,
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => HEIRLOCK_LOG_ERROR,
            Level::WARN => HEIRLOCK_LOG_WARNING,
            _ => HEIRLOCK_LOG_INFO,
        };
        let mut words = Vec::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => words.insert(0, format!("{value:?}")),
            name => words.push(format!("{name}={value:?}")),
        });
        let line = printable(&words.join(" "));
        // SAFETY: whoever set the hook vouches for it, and the line outlives the call.
        unsafe { (self.hook)(self.user.get(), level, line.as_ptr()) };
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn printable(text: &str) -> CString {
    let mut line = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    CString::new(line).expect("a NUL is escaped")
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_on_its_line_and_cannot_drive_a_terminal() {
        let line = super::printable("\"é\" 5%\n\0\x1b[2J\u{9b}\u{202e}\u{2028}");
        assert_eq!(line.to_str(), Ok(r#""é" 5%\n\0\u{1b}[2J\u{9b}\u{202e}\u{2028}"#));
    }
}
