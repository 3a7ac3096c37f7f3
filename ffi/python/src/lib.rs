//! `heirlock._native`: the Rust client as operations that Python polls. `heirlock/` makes the API of it.
//!
//! No thread of the library's ever enters the interpreter. They ring a [`bell`], and hooks and log
//! lines are fetched by Python's own threads. So heartbeats need no GIL, the interpreter can exit at
//! any moment, and a wait is a read from a socket, which signals interrupt and eventlet makes green.

mod bell;
mod client;
mod convert;
mod failure;
mod guard;
mod hooks;
mod inherited;
mod local;
mod log;
mod operation;
mod options;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        bell::Bell, client::Client, convert::lock_id, guard::Guard, hooks::Chore,
        inherited::Inherited, log::open_log, operation::Operation, options::connect,
    };
}
