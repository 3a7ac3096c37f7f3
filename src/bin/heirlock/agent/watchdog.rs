//! A watchdog device of the kernel's.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use libc::{_IOR, _IOWR, Ioctl, c_int};

use super::fence::Watchdog;

/// `struct watchdog_info`, which has the options, a version and a name.
type Info = [c_int; 10];

const GET_SUPPORT: Ioctl = _IOR::<Info>(b'W' as _, 0);
const SET_OPTIONS: Ioctl = _IOR::<c_int>(b'W' as _, 4);
const KEEP_ALIVE: Ioctl = _IOR::<c_int>(b'W' as _, 5);
const SET_TIMEOUT: Ioctl = _IOWR::<c_int>(b'W' as _, 6);
const GET_TIMEOUT: Ioctl = _IOR::<c_int>(b'W' as _, 7);

const CAN_SET_TIMEOUT: c_int = 0x80;
const OUTLASTS_ITS_PROCESS: c_int = 0x100;
const DISABLE: c_int = 1;
const ENABLE: c_int = 2;

pub struct Device {
    path: PathBuf,
    timeout_max: Duration,
    /// From the first arming on, so that nothing else can take it. With its timeout.
    open: Option<(File, Duration)>,
    /// An earlier agent has left locks, so a device that proves unfit must go on running.
    is_needed: bool,
}

impl Device {
    pub fn new(path: PathBuf, timeout_max: Duration, is_needed: bool) -> Self {
        Self { path, timeout_max, open: None, is_needed }
    }

    fn open(&self) -> io::Result<(File, Duration)> {
        let mut file = File::options().write(true).open(&self.path).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::NotFound => "; load its driver, or `softdog`",
                ErrorKind::ResourceBusy => "; another program has it, such as systemd",
                _ => "",
            };
            io::Error::other(format!("{error}{remedy}"))
        })?;
        let info =
            control(&file, GET_SUPPORT, 0).map_err(|_| io::Error::other("it is no watchdog"))?;
        // That driver can do both, and admits to neither.
        let is_ipmi = info[2..4] == [c_int::from_ne_bytes(*b"IPMI"), 0];
        let options = if is_ipmi { CAN_SET_TIMEOUT | OUTLASTS_ITS_PROCESS } else { info[0] };
        let timeout = self.set_timeout(&file, options).inspect_err(|_| {
            if !self.is_needed {
                // This has it stop when it is closed.
                let _ = file.write_all(b"V");
            }
        })?;
        Ok((file, timeout))
    }

    fn set_timeout(&self, file: &File, options: c_int) -> io::Result<Duration> {
        if options & OUTLASTS_ITS_PROCESS == 0 {
            return Err(io::Error::other("it would stop if the agent died; use another"));
        }
        let wanted = self.timeout_max.as_secs();
        // A driver may round, and says to what.
        let request = if options & CAN_SET_TIMEOUT == 0 { GET_TIMEOUT } else { SET_TIMEOUT };
        match control(file, request, wanted as c_int).map(|words| u64::try_from(words[0])) {
            Ok(Ok(seconds @ 1..)) if seconds <= wanted => Ok(Duration::from_secs(seconds)),
            _ => Err(io::Error::other(format!(
                "it takes no timeout of {wanted}s or less; use a longer --lease, or another watchdog"
            ))),
        }
    }

    fn control(&self, request: Ioctl, argument: c_int) -> io::Result<()> {
        let (file, _) = self.open.as_ref().expect("it is armed first");
        control(file, request, argument).map(drop)
    }

    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::other(format!("cannot use the watchdog {:?}: {error}", self.path))
    }
}

impl Watchdog for Device {
    fn arm(&mut self) -> io::Result<Duration> {
        let open =
            self.open.take().map_or_else(|| self.open(), Ok).map_err(|it| self.explain(it))?;
        let timeout = self.open.insert(open).1;
        self.control(SET_OPTIONS, ENABLE).map_err(|error| self.explain(error))?;
        self.feed().map(|()| timeout)
    }

    fn feed(&mut self) -> io::Result<()> {
        self.control(KEEP_ALIVE, 0).map_err(|error| self.explain(error))
    }

    fn disarm(&mut self) -> io::Result<bool> {
        match self.control(SET_OPTIONS, DISABLE) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
            Err(error) => Err(self.explain(error)),
        }
    }
}

fn control(file: &File, request: Ioctl, argument: c_int) -> io::Result<Info> {
    let mut words = Info::default();
    words[0] = argument;
    // SAFETY: none of these requests reads or writes more than an `Info`.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, words.as_mut_ptr()) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(words),
    }
}
