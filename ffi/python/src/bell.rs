//! How the library's threads wake Python: by a socket that it reads.

use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::failure::Outcome;
use crate::local::Local;

/// Any number of operations can share one, each under a key. The socket has one datagram while
/// there are keys to take.
#[pyclass(frozen, module = "heirlock._native")]
pub struct Bell(Local<Arc<Ringer>>);

struct Ringer {
    socket: UnixDatagram,
    keys: Mutex<Vec<u64>>,
}

#[pymethods]
impl Bell {
    /// Also gives the descriptor to read, which the caller must close.
    #[staticmethod]
    fn open() -> io::Result<(Self, RawFd)> {
        let (socket, reader) = UnixDatagram::pair()?;
        socket.set_nonblocking(true)?;
        let ringer = Ringer { socket, keys: Mutex::default() };
        Ok((Self(Local::new(Arc::new(ringer))), reader.into_raw_fd()))
    }

    /// The keys that have rung. Read the datagram first.
    fn take(&self) -> Outcome<Vec<u64>> {
        Ok(std::mem::take(&mut self.0.get()?.keys.lock().expect("nothing panics under it")))
    }
}

impl Bell {
    pub fn waker(&self, key: u64) -> Outcome<Waker> {
        Ok(Arc::new(Keyed(self.0.get()?.clone(), key)).into())
    }
}

struct Keyed(Arc<Ringer>, u64);

impl Wake for Keyed {
    fn wake(self: Arc<Self>) {
        let mut keys = self.0.keys.lock().expect("nothing panics under it");
        keys.push(self.1);
        let is_first = keys.len() == 1;
        drop(keys);
        if is_first {
            // It fails only if the reader has gone.
            let _ = self.0.socket.send(&[0]);
        }
    }
}
