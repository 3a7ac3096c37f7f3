//! Arguments and results, between Python's types and the client's.

use std::time::Duration;

use heirlock::{Backup, ByteRange, LockId, Mode};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt, PyRange, PyString};
use pyo3::{IntoPyObjectExt, intern};

use crate::failure::usage;

const WRITE_THROUGH: &str = "write-through";

type Any<'py> = Bound<'py, PyAny>;

/// One of the client's types, as Python has it.
#[derive(Clone, Copy)]
pub struct Wrap<T>(pub T);

trait Argument: Sized {
    fn read(object: &Any<'_>) -> PyResult<Self>;
}

macro_rules! arguments {
    ($($type:ty),*) => {$(
        impl FromPyObject<'_, '_> for Wrap<$type> {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
                Argument::read(&object).map(Self)
            }
        }
    )*};
}
arguments!(LockId, Mode, ByteRange, Backup, Duration);

fn wrong_type(wanted: &str, object: &Any<'_>) -> PyErr {
    PyTypeError::new_err(format!("expected {wanted}, not {object:?}"))
}

impl Argument for LockId {
    fn read(object: &Any<'_>) -> PyResult<Self> {
        if let Ok(text) = object.cast::<PyString>() {
            Ok(text.to_str()?.into())
        } else if let Ok(name) = object.cast::<PyBytes>() {
            Ok(Self::named(name.as_bytes()))
        } else if object.is_instance_of::<PyInt>() {
            let wide = |_| usage(format!("{object} is no lock; use 0 to 2**128 - 1"));
            Ok(Self::new(object.extract().map_err(wide)?))
        } else {
            Err(wrong_type("a lock's str, bytes or int", object))
        }
    }
}

impl Argument for Mode {
    fn read(object: &Any<'_>) -> PyResult<Self> {
        let text = object.cast::<PyString>().map_err(|_| wrong_type("a heirlock.Mode", object))?;
        Ok(text.to_str()?.parse().map_err(usage)?)
    }
}

impl Argument for ByteRange {
    fn read(object: &Any<'_>) -> PyResult<Self> {
        if object.is_none() {
            return Ok(Self::WHOLE);
        }
        if !object.is_instance_of::<PyRange>() {
            return Err(wrong_type("a range", object));
        }
        let py = object.py();
        let part = |name| object.getattr(name).ok()?.extract::<u64>().ok();
        match [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")].map(part) {
            [Some(start), Some(stop), Some(1)] => Ok(Self::new(start, stop)),
            _ => Err(usage(format!("{object} must lie within 0 to heirlock.END, with no step")))?,
        }
    }
}

impl Argument for Backup {
    fn read(object: &Any<'_>) -> PyResult<Self> {
        if object.is_none() {
            return Ok(Self::None);
        }
        if object.eq(WRITE_THROUGH)? {
            return Ok(Self::WriteThrough);
        }
        let remedy = format!("use a node's number, '{WRITE_THROUGH}' or None");
        // `True` would pass for node 1.
        let node = object.extract().ok().filter(|_| !object.is_instance_of::<PyBool>());
        Ok(Self::Node(node.ok_or_else(|| usage(format!("{object:?} is no backup; {remedy}")))?))
    }
}

impl Argument for Duration {
    fn read(object: &Any<'_>) -> PyResult<Self> {
        let wrong = |_| usage(format!("{object} is no number of seconds"));
        Ok(Self::try_from_secs_f64(object.extract()?).map_err(wrong)?)
    }
}

impl<'py> IntoPyObject<'py> for Wrap<ByteRange> {
    type Target = PyAny;
    type Output = Any<'py>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Any<'py>> {
        py.get_type::<PyRange>().call1((self.0.start(), self.0.end()))
    }
}

impl<'py> IntoPyObject<'py> for Wrap<Backup> {
    type Target = PyAny;
    type Output = Any<'py>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Any<'py>> {
        match self.0 {
            Backup::WriteThrough => WRITE_THROUGH.into_bound_py_any(py),
            backup => backup.node().into_bound_py_any(py),
        }
    }
}

pub fn ranges(ranges: Vec<ByteRange>) -> Vec<Wrap<ByteRange>> {
    ranges.into_iter().map(Wrap).collect()
}

/// The number of the lock that a name stands for, which is how hooks and notices give it.
#[pyfunction]
pub fn lock_id(lock: Wrap<LockId>) -> u128 {
    lock.0.get()
}
