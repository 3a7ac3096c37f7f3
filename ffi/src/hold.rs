//! Modes, and the description of what is held.

use heirlock::{LockId, Mode, Token};

use crate::argument::invalid;
use crate::failure::Outcome;
use crate::lock_id::heirlock_lock_id;

/// One of `HEIRLOCK_MODE_*`. Zero and the kernel lock manager's numbers are refused.
pub type heirlock_mode = u32;

/// No access. Keeps the lock and its value block in existence.
pub const HEIRLOCK_MODE_NL: heirlock_mode = 10;
/// Read while others may write.
pub const HEIRLOCK_MODE_CR: heirlock_mode = 11;
/// Write through while others may too. Not fenced.
pub const HEIRLOCK_MODE_CW: heirlock_mode = 12;
/// Read, and cache what was read; nobody writes.
pub const HEIRLOCK_MODE_PR: heirlock_mode = 13;
/// Write, and cache writes; others may only hold CR.
pub const HEIRLOCK_MODE_PW: heirlock_mode = 14;
/// Sole access.
pub const HEIRLOCK_MODE_EX: heirlock_mode = 15;

/// Another session waits for a mode that this blocks, or this session is closing or has ended.
pub const HEIRLOCK_HOLD_RECALLED: u32 = 1;
/// A guard's lock is marked: a writer failed, and storage may lack its data.
pub const HEIRLOCK_HOLD_UNRECOVERED: u32 = 2;
/// The server has lost track of which locks are marked, and a guard's lock may be one.
pub const HEIRLOCK_HOLD_SUSPECT: u32 = 4;
/// A restarted server took this claim on trust, not knowing what the session held.
pub const HEIRLOCK_HOLD_UNVERIFIED: u32 = 8;

/// What a guard, an inherited hold or a hook's call is about.
#[repr(C)]
#[allow(missing_docs)]
pub struct heirlock_hold {
    pub lock: heirlock_lock_id,
    pub token: u64,
    pub mode: heirlock_mode,
    /// `HEIRLOCK_HOLD_*` bits. Ignore those that you do not know.
    pub flags: u32,
}

impl heirlock_hold {
    pub(crate) fn new(lock: LockId, token: Token, mode: Mode, flags: &[(u32, bool)]) -> Self {
        let flags = flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).sum();
        Self { lock: lock.into(), token: token.get(), mode: mode_number(mode), flags }
    }
}

pub(crate) fn mode_number(mode: Mode) -> heirlock_mode {
    HEIRLOCK_MODE_NL + mode as u32
}

pub(crate) fn checked_mode(mode: heirlock_mode) -> Outcome<Mode> {
    let found = Mode::ALL.get(mode.wrapping_sub(HEIRLOCK_MODE_NL) as usize).copied();
    found.ok_or_else(|| invalid(format_args!("{mode} is no mode; use one of HEIRLOCK_MODE_*")))
}
