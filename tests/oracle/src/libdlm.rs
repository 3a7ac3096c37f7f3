//! A lock manager behind libdlm's interface: the kernel's, or Heirlock through the stand-in.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::io::Error;
use std::ptr::{null, null_mut};

use heirlock::{Mode, Refusal, Value};

use crate::{Action, Answer, Answers, Manager, SESSIONS};

const NOQUEUE: u32 = 0x1;
const CANCEL: u32 = 0x2;
const CONVERT: u32 = 0x4;
const VALBLK: u32 = 0x8;
/// Grants NL past the queue, as Heirlock always does.
const EXPEDITE: u32 = 0x400;
const WAIT: u32 = 0x8000_0000;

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

type Handle = *mut c_void;
type Lock = unsafe extern "C" fn(
    Handle,
    u32,
    *mut StatusBlock,
    u32,
    *const c_void,
    c_uint,
    u32,
    Option<Callback>,
    *mut c_void,
    Option<Callback>,
    *const c_void,
) -> c_int;

/// Both have the same names, so each is loaded for itself.
#[derive(Clone, Copy)]
pub struct Library {
    create: unsafe extern "C" fn(*const c_char, c_uint) -> Handle,
    get_fd: unsafe extern "C" fn(Handle) -> c_int,
    dispatch: unsafe extern "C" fn(c_int) -> c_int,
    lock: Lock,
    unlock: unsafe extern "C" fn(Handle, u32, u32, *mut StatusBlock, *mut c_void) -> c_int,
}

impl Library {
    pub fn load(path: &str) -> Self {
        // SAFETY: it is a libdlm, and stays loaded. These are the types in its header.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path).unwrap()));
            Self {
                create: *library.get(b"dlm_create_lockspace").unwrap(),
                get_fd: *library.get(b"dlm_ls_get_fd").unwrap(),
                dispatch: *library.get(b"dlm_dispatch").unwrap(),
                lock: *library.get(b"dlm_ls_lock").unwrap(),
                unlock: *library.get(b"dlm_ls_unlock").unwrap(),
            }
        }
    }

    pub fn create(self, name: &str) -> Handle {
        let name = CString::new(name).unwrap();
        // SAFETY: the name is a C string.
        let handle = unsafe { (self.create)(name.as_ptr(), 0o600) };
        assert!(
            !handle.is_null(),
            "no lockspace ({}); use scripts/test-lvm",
            Error::last_os_error()
        );
        handle
    }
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
    library: Library,
    /// By session.
    handles: [Handle; SESSIONS],
    /// The kernel, on one node, has queued every completion that a call leads to by the time the
    /// call returns. Behind the stand-in they have to be waited for.
    needs_barriers: bool,
    landings: [*mut Landing; SESSIONS],
    held: [Option<Mode>; SESSIONS],
    wanted: [Option<Mode>; SESSIONS],
}

impl Manager for Lockspace {
    fn act(&mut self, lock: u64, session: usize, action: Action) -> Answers {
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
}

impl Lockspace {
    pub fn new(library: Library, handles: [Handle; SESSIONS], needs_barriers: bool) -> Self {
        let landings = std::array::from_fn(|_| {
            let block = StatusBlock { status: 0, id: 0, flags: 0, value: null_mut() };
            Box::into_raw(Box::new(Landing { block, value: [0; 32], completed: false }))
        });
        let (held, wanted) = ([None; SESSIONS], [None; SESSIONS]);
        Self { library, handles, needs_barriers, landings, held, wanted }
    }

    /// Locks in `mode`, or without one unlocks, and runs the completions.
    fn call(&mut self, lock: u64, session: usize, mode: Option<Mode>, flags: u32, value: Value) {
        let (landing, name) = (self.landings[session], lock.to_string());
        let (library, handle) = (self.library, self.handles[session]);
        // SAFETY: the landing lives for ever, libdlm copies the name, and there is one thread.
        let status = unsafe {
            (*landing).value = value;
            (*landing).block.value = &raw mut (*landing).value;
            let (block, argument) = (&raw mut (*landing).block, landing.cast());
            let (name, length) = (name.as_ptr().cast(), name.len() as c_uint);
            match mode {
                Some(mode) => (library.lock)(
                    handle,
                    mode as u32,
                    block,
                    flags,
                    name,
                    length,
                    0,
                    Some(on_completion),
                    argument,
                    None,
                    null(),
                ),
                None => (library.unlock)(handle, (*block).id, flags, block, argument),
            }
        };
        assert_eq!(status, 0, "{}", Error::last_os_error());
        if !self.needs_barriers {
            // SAFETY: the descriptor is the lockspace's.
            return unsafe { _ = (library.dispatch)((library.get_fd)(handle)) };
        }
        // A barrier takes an agent two round trips, which is as many as any call does.
        let others =
            self.wanted.iter().zip(0..).filter(|&(wanted, it)| wanted.is_some() && it != session);
        for session in [session].into_iter().chain(others.map(|(_, other)| other)) {
            self.pass_barrier(self.handles[session]);
        }
    }

    /// With one shard, the answer to any request follows all that was due before.
    fn pass_barrier(&self, handle: Handle) {
        let mut block = StatusBlock { status: 0, id: 0, flags: 0, value: null_mut() };
        let name = c"barrier".as_ptr().cast();
        // SAFETY: both calls wait for their completion, so the block lasts.
        let statuses = unsafe {
            let Library { lock, unlock, .. } = self.library;
            [
                lock(handle, 0, &raw mut block, WAIT, name, 7, 0, None, null_mut(), None, null()),
                unlock(handle, block.id, WAIT, &raw mut block, null_mut()),
            ]
        };
        assert_eq!(statuses, [0; 2], "{}", Error::last_os_error());
    }

    fn take_answer(&mut self, session: usize) -> Option<Answer> {
        // SAFETY: libdlm writes to it only during `call`.
        let landing = unsafe { &mut *self.landings[session] };
        std::mem::take(&mut landing.completed).then_some(())?;
        Some(match (landing.block.status, self.wanted[session].take()) {
            (0 | EUNLOCK, None) => return None,
            (0, Some(mode)) => Answer::Granted(*self.held[session].insert(mode), landing.value),
            (EAGAIN, Some(_)) => Answer::Refused(Refusal::WouldBlock),
            (EDEADLK, Some(_)) => Answer::Refused(Refusal::Deadlock),
            (ECANCEL, Some(_)) => Answer::Refused(Refusal::Cancelled),
            other => panic!("the answer is {other:?}"),
        })
    }
}
