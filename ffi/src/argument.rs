//! Checks on the pointers that C hands in.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use crate::failure::{Failure, Outcome};
use crate::result::{HEIRLOCK_INVALID_ARGUMENT, HEIRLOCK_NULL_ARGUMENT};

/// Where a result goes. The caller leaves it alone until the call or its completion is over.
pub type Output<T> = &'static mut MaybeUninit<T>;

/// A hook's first argument. As a number, it may cross threads.
#[derive(Clone, Copy)]
pub struct User(usize);

impl User {
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer.expose_provenance())
    }

    pub fn get(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

pub fn required<T>(pointer: Option<T>, name: &str) -> Outcome<T> {
    pointer.ok_or_else(|| Failure::new(HEIRLOCK_NULL_ARGUMENT, format_args!("`{name}` is NULL")))
}

pub fn invalid(message: impl std::fmt::Display) -> Failure {
    Failure::new(HEIRLOCK_INVALID_ARGUMENT, message)
}

/// Sets a handle's output to null, so that the caller may free it whatever the result.
pub fn cleared<'a, T>(
    output: Option<&'a mut MaybeUninit<Option<Box<T>>>>,
    name: &str,
) -> Outcome<&'a mut Option<Box<T>>> {
    Ok(required(output, name)?.write(None))
}

/// # Safety
/// `pointer` is null, or a string that lasts for `'a`.
pub unsafe fn string<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, and the caller vouches for the rest.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// # Safety
/// `first` is null, or `count` elements that nobody changes during `'a`.
pub unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(first, count, name)?;
    // SAFETY: it is neither null nor too long, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// # Safety
/// `first` is null, or room for `count` elements that nobody else uses during `'a`.
pub unsafe fn output_array<'a, T>(
    first: *mut T,
    count: usize,
    name: &str,
) -> Outcome<&'a mut [MaybeUninit<T>]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(first, count, name)?;
    // SAFETY: it is neither null nor too long, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts_mut(first.cast(), count) })
}

fn check_array<T>(first: *const T, count: usize, name: &str) -> Outcome {
    required((!first.is_null()).then_some(()), name)?;
    let layout = std::alloc::Layout::array::<T>(count);
    layout.map(drop).map_err(|_| invalid(format_args!("`{name}` cannot have {count} elements")))
}
