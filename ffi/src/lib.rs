//! The shared [`heirlock::Client`] as a C library.
//!
//! `include/heirlock.h` is generated from this crate, so the public items have their C names and
//! their comments address C programmers. `docs/c.md` is the manual.
//!
//! Pointers arrive as `Option<&T>` or `Option<Box<T>>` wherever those can describe them, so that
//! null cannot go unchecked. Enumerations arrive as integers, since C may pass any value.
#![allow(unsafe_code, non_camel_case_types)]
// One contract covers every pointer, and the top of the header states it.
#![allow(clippy::missing_safety_doc)]

// The header keeps this order.
pub mod result;

pub mod lock_id;

pub mod range;

pub mod hold;

pub mod flush;

pub mod options;

pub mod queue;

pub mod client;

pub mod guard;

pub mod several;

pub mod notice;

pub mod recovery;

pub mod members;

pub mod log;

mod argument;
mod call;
mod connecting;
mod failure;
mod handle;
mod lendable;
mod ready;
mod session;

use std::ffi::c_char;

/// The version of the library that is loaded, such as "0.1.0". The string is static.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn heirlock_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
