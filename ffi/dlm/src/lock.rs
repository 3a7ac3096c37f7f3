//! One lock as its program sees it: what its flags mean, and where its answers go.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

use heirlock::internals::agent::{Action, ECANCEL, EUNLOCK, INVALID_VALUE, Terms};
use heirlock::{Mode, Value};
use libc::{EBUSY, EDEADLK, EINPROGRESS, EINVAL, EOPNOTSUPP};

use crate::Status;

const NOQUEUE: u32 = 0x1;
pub const CANCEL: u32 = 0x2;
pub const CONVERT: u32 = 0x4;
const VALBLK: u32 = 0x8;
const IVVALBLK: u32 = 0x20;
const PERSISTENT: u32 = 0x80;
/// `NODLCKWT`, `NODLCKBLK` and `EXPEDITE`, which ask for what is so anyway.
const NEEDLESS: u32 = 0x700;
pub const ORPHAN: u32 = 0x4000;
const FORCEUNLOCK: u32 = 0x20000;
pub const WAIT: u32 = 0x8000_0000;

const VALUE_NOT_VALID: c_char = 0x2;
const EINPROG: c_int = 0x10003;

/// `struct dlm_lksb`.
#[repr(C)]
pub struct StatusBlock {
    pub(crate) status: c_int,
    pub(crate) id: u32,
    flags: c_char,
    value: *mut Value,
}

/// A program's function, for a completion or for a lock that blocks another.
pub type Function = Option<unsafe extern "C" fn(*mut c_void)>;

#[derive(Clone, Copy)]
pub struct Callback {
    function: Function,
    argument: *mut c_void,
}

impl Callback {
    pub const NONE: Self = Self { function: None, argument: std::ptr::null_mut() };

    /// `lvmlockd` passes 1 where it wants no call, since the kernel takes no null there.
    pub fn new(function: Function, argument: *mut c_void) -> Self {
        Self { function: function.filter(|&it| it as usize != 1), argument }
    }

    pub fn is_none(&self) -> bool {
        self.function.is_none()
    }

    /// Call it with no mutex held, since it may call the library.
    pub fn run(self) {
        // SAFETY: the program has given the function for this argument.
        self.function.inspect(|function| unsafe { function(self.argument) });
    }
}

/// Where a lock's answers go. The block must last until the completion.
#[derive(Clone, Copy)]
pub struct Landing {
    pub block: NonNull<StatusBlock>,
    pub on_completion: Callback,
    pub on_blocking: Callback,
}

pub struct Lock {
    pub resource: Vec<u8>,
    granted: Option<Mode>,
    landing: Landing,
    unanswered: Option<Action>,
    /// It has been cancelled, and is to complete with this status if that was in time.
    cancelled: Option<c_int>,
}

// SAFETY: libdlm lets any thread use a lock, and the pointers are used only under its handle's mutex.
unsafe impl Send for Lock {}

impl Lock {
    pub fn new(resource: Vec<u8>, landing: Landing) -> Self {
        Self { resource, granted: None, landing, unanswered: None, cancelled: None }
    }

    pub fn is_answered(&self) -> bool {
        self.unanswered.is_none()
    }

    pub fn is_gone(&self) -> bool {
        self.granted.is_none() && self.is_answered()
    }

    /// What a restarted agent must be told again.
    pub fn actions_unanswered(&self) -> impl Iterator<Item = Action> + use<> {
        self.unanswered.into_iter().chain(self.cancelled.map(|_| Action::Cancel))
    }

    /// Starts a request, a conversion or an adoption.
    pub fn lock(
        &mut self,
        id: u32,
        mode: Mode,
        flags: u32,
        landing: Landing,
    ) -> Result<Action, Status> {
        allow(flags, NOQUEUE | CONVERT | VALBLK | IVVALBLK | PERSISTENT | ORPHAN)?;
        if !self.is_answered() {
            return Err(EBUSY);
        }
        let (is_persistent, value) = (flags & PERSISTENT != 0, given_value(landing.block, flags)?);
        let action = if flags & ORPHAN != 0 {
            Action::Adopt { mode, is_persistent }
        } else {
            let writes = self.granted.is_some_and(|held| held.is_dirty() && held.covers(mode));
            let is_no_lower = self.granted.is_none_or(|held| held as u8 <= mode as u8);
            let reads_value = flags & VALBLK != 0 && !writes && is_no_lower;
            let (nowait, value) = (flags & NOQUEUE != 0, value.filter(|_| writes));
            Action::Lock(Terms { mode, is_persistent, nowait, reads_value, value })
        };
        self.landing = landing;
        Ok(self.start(id, action))
    }

    /// Starts an unlock or a cancel. There is nothing to do for a cancel that comes too late.
    pub fn unlock(
        &mut self,
        id: u32,
        flags: u32,
        block: NonNull<StatusBlock>,
        argument: *mut c_void,
    ) -> Result<Option<Action>, Status> {
        allow(flags, CANCEL | VALBLK | IVVALBLK | FORCEUNLOCK | NOQUEUE | PERSISTENT)?;
        let value = given_value(block, flags)?;
        match self.unanswered {
            Some(Action::Unlock { .. }) => return Err(EINPROGRESS),
            None if flags & CANCEL != 0 => return Ok(None),
            Some(_) if flags & (CANCEL | FORCEUNLOCK) == 0 => return Err(EBUSY),
            _ => {}
        }
        self.landing.block = block;
        if !argument.is_null() {
            self.landing.on_completion.argument = argument;
        }
        Ok(Some(match flags & CANCEL {
            0 => self.start(id, Action::Unlock { value }),
            _ => self.cancel(ECANCEL),
        }))
    }

    pub fn cancel_as_deadlock(&mut self) -> Option<Action> {
        matches!(self.unanswered, Some(Action::Lock(_))).then(|| self.cancel(EDEADLK))
    }

    fn cancel(&mut self, status: c_int) -> Action {
        self.cancelled = Some(status);
        Action::Cancel
    }

    fn start(&mut self, id: u32, action: Action) -> Action {
        // SAFETY: the program has just passed the block.
        let block = unsafe { self.landing.block.as_mut() };
        (block.status, self.unanswered, self.cancelled) = (EINPROG, Some(action), None);
        if !matches!(action, Action::Adopt { .. }) {
            block.id = id;
        }
        action
    }

    /// Fills the block in, and gives the status and who is to hear of it.
    pub fn complete(
        &mut self,
        id: u32,
        status: c_int,
        value: Option<Value>,
    ) -> Option<(Status, Callback)> {
        // A forced unlock may have crossed the answer to a request.
        let action = self
            .unanswered
            .take_if(|it| matches!(it, Action::Unlock { .. }) == (status == EUNLOCK))?;
        let status = self.cancelled.take().filter(|_| status == ECANCEL).unwrap_or(status);
        // SAFETY: the block lasts until this completion.
        let block = unsafe { self.landing.block.as_mut() };
        (block.status, block.flags) = (status, 0);
        match action {
            Action::Adopt { mode, .. } => {
                if status == 0 {
                    (self.granted, block.id) = (Some(mode), id);
                }
                // The call's result is all that the kernel gives for it.
                return Some((status, Callback::NONE));
            }
            Action::Lock(terms) if status == 0 => {
                (self.granted, block.id) = (Some(terms.mode), id);
                if let Some(place) = NonNull::new(block.value).filter(|_| terms.reads_value) {
                    // SAFETY: a block that is passed with `VALBLK` points to room for a value.
                    unsafe { place.write(value.unwrap_or_default()) };
                    block.flags = if value.is_some() { 0 } else { VALUE_NOT_VALID };
                }
            }
            Action::Unlock { .. } => self.granted = None,
            _ => {}
        }
        Some((status, self.landing.on_completion))
    }

    pub fn on_blocking(&self) -> Callback {
        self.landing.on_blocking
    }
}

fn allow(flags: u32, known: u32) -> Result<(), Status> {
    if flags & !(known | NEEDLESS | WAIT) == 0 { Ok(()) } else { Err(EOPNOTSUPP) }
}

/// What a writer's call with these flags would write.
fn given_value(block: NonNull<StatusBlock>, flags: u32) -> Result<Option<Value>, Status> {
    // SAFETY: the program has just passed the block.
    let place = NonNull::new(unsafe { block.as_ref() }.value);
    let place = (flags & VALBLK != 0).then(|| place.ok_or(EINVAL)).transpose()?;
    // SAFETY: a block that is passed with `VALBLK` points to room for a value.
    let value = place.map(|place| unsafe { place.read() });
    Ok(if flags & IVVALBLK != 0 { Some(INVALID_VALUE) } else { value })
}
