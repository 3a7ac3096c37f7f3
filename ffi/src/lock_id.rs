//! Lock ids.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use heirlock::LockId;

use crate::argument::{array, required, string};
use crate::failure::boundary;
use crate::result::heirlock_result;

/// Names a lock: any 128-bit number.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct heirlock_lock_id {
    /// The upper half, such as a volume.
    pub high: u64,
    /// The lower half, such as a stripe.
    pub low: u64,
}

impl From<LockId> for heirlock_lock_id {
    fn from(lock: LockId) -> Self {
        let (high, low) = lock.halves();
        Self { high, low }
    }
}

impl From<heirlock_lock_id> for LockId {
    fn from(lock: heirlock_lock_id) -> Self {
        Self::pair(lock.high, lock.low)
    }
}

/// The lock with these halves. For a plain 64-bit number, `high` is 0.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_lock_id_pair(high: u64, low: u64) -> heirlock_lock_id {
    heirlock_lock_id { high, low }
}

/// The lock that `text` means on the command line: a decimal or 0x number, a pair A:B, or else a
/// name.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_lock_id_parse(
    text: *const c_char,
    lock: Option<&mut MaybeUninit<heirlock_lock_id>>,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for a string that lasts for the call.
        let text = required(unsafe { string(text) }, "text")?;
        let id = text.to_str().map_or_else(|_| LockId::named(text.to_bytes()), LockId::from);
        required(lock, "lock")?.write(id.into());
        Ok(())
    })
}

/// The lock whose name is these `length` bytes, even if they look like a number: the first 16
/// bytes of their SHA-256.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heirlock_lock_id_named(
    name: *const c_void,
    length: usize,
    lock: Option<&mut MaybeUninit<heirlock_lock_id>>,
) -> heirlock_result {
    boundary(|| {
        // SAFETY: the header asks for `length` bytes that last for the call.
        let name = unsafe { array(name.cast::<u8>(), length, "name") }?;
        required(lock, "lock")?.write(LockId::named(name).into());
        Ok(())
    })
}
