//! The kernel's lock manager, through libdlm. On one node it has queued every completion that a
//! call leads to by the time the call returns.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io::Error;
use std::ptr::{null, null_mut};

use heirlock::{Mode, Refusal, Value};

use crate::{Action, Answer, Answers, SESSIONS};

const NOQUEUE: u32 = 0x1;
const CANCEL: u32 = 0x2;
const CONVERT: u32 = 0x4;
const VALBLK: u32 = 0x8;
/// Grants NL past the queue, as Heirlock always does.
const EXPEDITE: u32 = 0x400;

const EAGAIN: c_int = 11;
const EDEADLK: c_int = 35;
const ECANCEL: c_int = 0x10001;
const EUNLOCK: c_int = 0x10002;

#[repr(C)]
struct StatusBlock {
    status: c_int,
    id: u32,
    flags: c_char,
    value: *mut Value,
}

type Callback = unsafe extern "C" fn(*mut c_void);

#[link(name = "dlm_lt")]
unsafe extern "C" {
    fn dlm_create_lockspace(name: *const c_char, permissions: c_uint) -> *mut c_void;
    fn dlm_ls_get_fd(space: *mut c_void) -> c_int;
    fn dlm_dispatch(descriptor: c_int) -> c_int;
    fn dlm_ls_lock(
        space: *mut c_void,
        mode: u32,
        block: *mut StatusBlock,
        flags: u32,
        name: *const c_void,
        name_bytes: c_uint,
        parent: u32,
        on_completion: Callback,
        argument: *mut c_void,
        on_blocking: Option<Callback>,
        range: *const c_void,
    ) -> c_int;
    fn dlm_ls_unlock(
        space: *mut c_void,
        id: u32,
        flags: u32,
        block: *mut StatusBlock,
        argument: *mut c_void,
    ) -> c_int;
}

/// What libdlm writes to, for one session.
struct Landing {
    block: StatusBlock,
    value: Value,
    completed: bool,
}

unsafe extern "C" fn on_completion(landing: *mut c_void) {
    // SAFETY: every call passes a `Landing`, and those are never freed.
    unsafe { (*landing.cast::<Landing>()).completed = true };
}

pub struct Lockspace {
    handle: *mut c_void,
    landings: [*mut Landing; SESSIONS],
    held: [Option<Mode>; SESSIONS],
    wanted: [Option<Mode>; SESSIONS],
}

impl Lockspace {
    pub fn create() -> Self {
        // SAFETY: the name is a C string.
        let handle = unsafe { dlm_create_lockspace(c"oracle".as_ptr(), 0o600) };
        assert!(
            !handle.is_null(),
            "no lockspace ({}); use scripts/test-rdma",
            Error::last_os_error()
        );
        let landings = std::array::from_fn(|_| {
            let block = StatusBlock { status: 0, id: 0, flags: 0, value: null_mut() };
            Box::into_raw(Box::new(Landing { block, value: [0; 32], completed: false }))
        });
        Self { handle, landings, held: [None; SESSIONS], wanted: [None; SESSIONS] }
    }

    pub fn act(&mut self, lock: u64, session: usize, action: Action) -> Answers {
        match (action, self.held[session]) {
            (Action::Ask { mode, .. }, Some(held)) if !mode.covers(held) => {
                let by_way_of_cr = Action::Lower { keep: Some(Mode::ConcurrentRead), value: None };
                assert_eq!(self.act(lock, session, by_way_of_cr), [None; SESSIONS]);
                return self.act(lock, session, action);
            }
            (Action::Ask { mode, nowait }, held) => {
                let kind = match (held, mode) {
                    (Some(_), _) => CONVERT,
                    (None, Mode::Null) => EXPEDITE,
                    (None, _) => 0,
                };
                // The kernel takes no other flag with EXPEDITE, which never queues anyway.
                let queue = if nowait && kind != EXPEDITE { NOQUEUE } else { 0 };
                self.wanted[session] = Some(mode);
                self.call(lock, session, Some(mode), kind | queue | VALBLK, [0; 32]);
            }
            // libdlm's unlock passes no value, and the kernel writes one all the same if the
            // lock was taken with VALBLK. From NL it writes nothing.
            (Action::Lower { keep: None, value }, Some(held)) if held.is_dirty() => {
                let answers =
                    self.act(lock, session, Action::Lower { keep: Some(Mode::Null), value });
                let unlock = Action::Lower { keep: None, value: None };
                assert_eq!(self.act(lock, session, unlock), [None; SESSIONS]);
                return answers;
            }
            (Action::Lower { keep, value }, _) => {
                let flags = keep.map_or(0, |_| CONVERT) | value.map_or(0, |_| VALBLK);
                self.held[session] = keep;
                self.call(lock, session, keep, flags, value.unwrap_or_default());
            }
            (Action::Cancel, _) => self.call(lock, session, None, CANCEL, [0; 32]),
        }
        std::array::from_fn(|session| self.take_answer(session))
    }

    /// Locks in `mode`, or without one unlocks, and runs the completions.
    fn call(&mut self, lock: u64, session: usize, mode: Option<Mode>, flags: u32, value: Value) {
        let (landing, name) = (self.landings[session], lock.to_string());
        // SAFETY: the landing lives for ever, libdlm copies the name, and there is one thread.
        let status = unsafe {
            (*landing).value = value;
            (*landing).block.value = &raw mut (*landing).value;
            let (block, argument) = (&raw mut (*landing).block, landing.cast());
            let (name, length) = (name.as_ptr().cast(), name.len() as c_uint);
            match mode {
                Some(mode) => dlm_ls_lock(
                    self.handle,
                    mode as u32,
                    block,
                    flags,
                    name,
                    length,
                    0,
                    on_completion,
                    argument,
                    None,
                    null(),
                ),
                None => dlm_ls_unlock(self.handle, (*block).id, flags, block, argument),
            }
        };
        assert_eq!(status, 0, "{}", Error::last_os_error());
        // SAFETY: the descriptor is the lockspace's.
        unsafe { dlm_dispatch(dlm_ls_get_fd(self.handle)) };
    }

    fn take_answer(&mut self, session: usize) -> Option<Answer> {
        // SAFETY: libdlm writes to it only during `call`.
        let landing = unsafe { &mut *self.landings[session] };
        std::mem::take(&mut landing.completed).then_some(())?;
        Some(match (landing.block.status.abs(), self.wanted[session].take()) {
            (0 | EUNLOCK, None) => return None,
            (0, Some(mode)) => Answer::Granted(*self.held[session].insert(mode), landing.value),
            (EAGAIN, Some(_)) => Answer::Refused(Refusal::WouldBlock),
            (EDEADLK, Some(_)) => Answer::Refused(Refusal::Deadlock),
            (ECANCEL, Some(_)) => Answer::Refused(Refusal::Cancelled),
            other => panic!("the kernel's answer is {other:?}"),
        })
    }
}
