//! Result codes and their messages.

use std::ffi::c_char;

use crate::failure;

/// `HEIRLOCK_OK` or another of the result codes. Their numbers never change, but a later version
/// may add some: treat one that you do not know as a failure.
pub type heirlock_result = i32;

/// Success.
pub const HEIRLOCK_OK: heirlock_result = 0;
/// The lock IS granted, but storage may lack a failed writer's data. Repair it and call
/// `heirlock_guard_settle`, or free the guard.
pub const HEIRLOCK_UNRECOVERED: heirlock_result = 1;
/// The queue has no completion to give now.
pub const HEIRLOCK_EMPTY: heirlock_result = 2;

/// A `HEIRLOCK_NOWAIT` request would have had to queue, or a lock to be cleaned has a writer.
pub const HEIRLOCK_WOULD_BLOCK: heirlock_result = 10;
/// The request's timeout, or a time limit in the options, ran out.
pub const HEIRLOCK_TIMEOUT: heirlock_result = 11;
/// The upgrade would wait for a holder that waits for it. Free the guard, then ask again.
pub const HEIRLOCK_DEADLOCK: heirlock_result = 12;
/// The operation was cancelled or, for `heirlock_done`, a claim that it waited for.
pub const HEIRLOCK_CANCELLED: heirlock_result = 13;
/// The server's or the session's limit on locks, ranges or waiting requests is reached.
pub const HEIRLOCK_LIMIT: heirlock_result = 14;
/// This node is not the backup that the session named.
pub const HEIRLOCK_NOT_BACKUP: heirlock_result = 15;
/// The failed session had released the lock. Drop the copy.
pub const HEIRLOCK_NOT_HELD: heirlock_result = 16;
/// The lock has been handed on. Do not write the copy; report the loss.
pub const HEIRLOCK_TOO_LATE: heirlock_result = 17;
/// The session that a verdict names has not failed.
pub const HEIRLOCK_NOT_FAILED: heirlock_result = 18;
/// The cluster has never had that session. A node's number is none.
pub const HEIRLOCK_UNKNOWN_SESSION: heirlock_result = 19;
/// The claim overlaps another on that session without being equal. Claim only the other bytes.
pub const HEIRLOCK_OVERLAP: heirlock_result = 20;

/// No server let the session join in time.
pub const HEIRLOCK_UNREACHABLE: heirlock_result = 30;
/// Client and server share no key, or differ on encryption or on the cluster.
pub const HEIRLOCK_DENIED: heirlock_result = 31;
/// Another session of this node stayed alive for a whole lease.
pub const HEIRLOCK_NODE_IN_USE: heirlock_result = 32;
/// The session has failed, and its locks may be someone else's.
pub const HEIRLOCK_LOST: heirlock_result = 33;
/// The session is closing or has ended.
pub const HEIRLOCK_CLOSED: heirlock_result = 34;
/// A lock's flush or invalidation failed five times in a row. The lock is still held, and the
/// retries go on.
pub const HEIRLOCK_FLUSH_FAILED: heirlock_result = 35;
/// Client and server disagree about the protocol.
pub const HEIRLOCK_PROTOCOL: heirlock_result = 36;
/// An operator keeps this node out.
pub const HEIRLOCK_BANNED: heirlock_result = 37;

/// A required pointer is NULL.
pub const HEIRLOCK_NULL_ARGUMENT: heirlock_result = 50;
/// An argument or an option cannot be used: a mode, a range, a URL or a key file, say.
pub const HEIRLOCK_INVALID_ARGUMENT: heirlock_result = 51;
/// The options set a field or a flag that only a newer library knows, or the call needs a newer server.
pub const HEIRLOCK_UNSUPPORTED: heirlock_result = 52;
/// The guard's mode does not allow this: it is no writer, or the change goes the wrong way.
pub const HEIRLOCK_WRONG_MODE: heirlock_result = 53;
/// An upgrade of this guard, or an earlier change of backup, is still under way.
pub const HEIRLOCK_BUSY: heirlock_result = 54;
/// The value block was never written, or a failure or a restart has made it invalid.
pub const HEIRLOCK_NO_VALUE: heirlock_result = 55;
/// The handle was made by this process's parent, before a `fork`. Make new ones.
pub const HEIRLOCK_FORKED: heirlock_result = 56;

/// The operating system refused something, such as a thread or a descriptor.
pub const HEIRLOCK_SYSTEM: heirlock_result = 70;
/// The library has met a bug of its own. Stop writing, abandon the session, and report it.
pub const HEIRLOCK_INTERNAL: heirlock_result = 71;

/// A few words for any result code. The string is static.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_strerror(result: heirlock_result) -> *const c_char {
    let words = match result {
        HEIRLOCK_OK => c"success",
        HEIRLOCK_UNRECOVERED => c"granted, but storage may lack a failed writer's data",
        HEIRLOCK_EMPTY => c"no completion is ready",
        HEIRLOCK_WOULD_BLOCK => c"the request would have had to wait",
        HEIRLOCK_TIMEOUT => c"the request timed out",
        HEIRLOCK_DEADLOCK => c"the upgrade would deadlock",
        HEIRLOCK_CANCELLED => c"cancelled",
        HEIRLOCK_LIMIT => c"a limit on locks or requests is reached",
        HEIRLOCK_NOT_BACKUP => c"this node is not that session's backup",
        HEIRLOCK_NOT_HELD => c"the failed session did not hold the lock",
        HEIRLOCK_TOO_LATE => c"the lock has been handed on",
        HEIRLOCK_NOT_FAILED => c"that session has not failed",
        HEIRLOCK_UNKNOWN_SESSION => c"there has never been such a session",
        HEIRLOCK_OVERLAP => c"the claim overlaps another",
        HEIRLOCK_UNREACHABLE => c"no server is in reach",
        HEIRLOCK_DENIED => c"the key, the encryption or the cluster does not match",
        HEIRLOCK_NODE_IN_USE => c"the node has a live session",
        HEIRLOCK_LOST => c"the session is lost",
        HEIRLOCK_CLOSED => c"the session is closing or has ended",
        HEIRLOCK_FLUSH_FAILED => c"a flush keeps failing",
        HEIRLOCK_PROTOCOL => c"protocol error",
        HEIRLOCK_BANNED => c"the node is banned",
        HEIRLOCK_NULL_ARGUMENT => c"a required pointer is null",
        HEIRLOCK_INVALID_ARGUMENT => c"an argument or option is invalid",
        HEIRLOCK_UNSUPPORTED => c"this needs a newer library or server",
        HEIRLOCK_WRONG_MODE => c"the guard's mode does not allow this",
        HEIRLOCK_BUSY => c"an earlier change is still under way",
        HEIRLOCK_NO_VALUE => c"the value block is invalid",
        HEIRLOCK_FORKED => c"the handle belongs to the parent process",
        HEIRLOCK_SYSTEM => c"the operating system refused",
        HEIRLOCK_INTERNAL => c"internal error",
        _ => c"unknown result code",
    };
    words.as_ptr()
}

/// The cause and remedy of the last result other than `HEIRLOCK_OK` and `HEIRLOCK_EMPTY` that
/// this thread got, from a call or in a completion. It is never NULL, and lasts until this thread's
/// next such result. The wording may change.
///
/// Threads: any; each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_last_error() -> *const c_char {
    failure::last_message()
}
