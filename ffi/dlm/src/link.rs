//! A handle's connection to the agent, which is made again when that restarts. It must never hang up
//! on a living agent that has the handle, which would take that for the program's death.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

use heirlock::internals::agent::{
    Call, DIRECTORY_DEFAULT, DIRECTORY_VARIABLE, HANDLE_MAX, HANDLES_FILE, Handle, Opening,
    PACKET_BYTES_MAX, Reply, SOCKET_FILE,
};
use rustix::event::epoll;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// The agent has gone.
pub struct Broken;

pub struct Link {
    directory: PathBuf,
    lockspace: String,
    handle: Handle,
    socket: OwnedFd,
    /// Has the socket, so that a program waits on the same descriptor whichever that is.
    readiness: OwnedFd,
    _presence: File,
}

impl Link {
    /// Fails if there is no agent now. Later calls wait for one.
    pub fn open(lockspace: &str, how: Opening) -> Result<Self, Errno> {
        let directory = std::env::var_os(DIRECTORY_VARIABLE).unwrap_or(DIRECTORY_DEFAULT.into());
        let directory = std::path::absolute(directory).map_err(errno)?;
        let handle = getrandom::u64().map_err(|_| Errno::IO)? % HANDLE_MAX + 1;
        let presence = File::open(directory.join(HANDLES_FILE)).map_err(errno)?;
        lock_byte(&presence, handle)?;
        let readiness = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let socket = connect(&directory, &readiness)?;
        let lockspace = lockspace.into();
        let mut link =
            Self { directory, lockspace, handle, socket, readiness, _presence: presence };
        link.greet(how).unwrap_or_else(|Broken| link.reconnect(how)).map(|()| link)
    }

    pub fn lockspace(&self) -> &str {
        &self.lockspace
    }

    pub fn descriptor(&self) -> RawFd {
        self.readiness.as_raw_fd()
    }

    /// Waits for an agent. A handle that has been open waits for room too, and fails only if its
    /// lockspace is gone.
    pub fn reconnect(&mut self, how: Opening) -> Result<(), Errno> {
        loop {
            // A child process may keep the old one open.
            let _ = epoll::delete(&self.readiness, &self.socket);
            if let Ok(socket) = connect(&self.directory, &self.readiness) {
                self.socket = socket;
                match self.greet(how) {
                    Ok(Err(error)) if how == Opening::Again && error != Errno::NOENT => {}
                    Ok(outcome) => return outcome,
                    Err(Broken) => {}
                }
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn greet(&self, how: Opening) -> Result<Result<(), Errno>, Broken> {
        // An agent that has no room answers without reading.
        let _ =
            self.send(&Call::Open { handle: self.handle, lockspace: self.lockspace.clone(), how });
        // Word that a lock blocks another may come first. It is repeated after the answer.
        loop {
            match self.receive(true)? {
                Some(Reply::Done { id: 0, status: 0, .. }) => return Ok(Ok(())),
                Some(Reply::Done { id: 0, status, .. }) => {
                    return Ok(Err(Errno::from_raw_os_error(status)));
                }
                _ => {}
            }
        }
    }

    pub fn send(&self, call: &Call) -> Result<(), Broken> {
        let packet = call.encode();
        persist(|| net::send(&self.socket, &packet, SendFlags::NOSIGNAL))
            .map(drop)
            .map_err(|_| Broken)
    }

    /// None if nothing has come, or something that only a later library would know.
    pub fn receive(&self, waits: bool) -> Result<Option<Reply>, Broken> {
        let mut packet = [0; PACKET_BYTES_MAX];
        let flags = if waits { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        match persist(|| net::recv(&self.socket, &mut packet, flags)) {
            Ok((length @ 1.., _)) => Ok(Reply::decode(&packet[..length])),
            Err(Errno::AGAIN) => Ok(None),
            _ => Err(Broken),
        }
    }
}

/// Gets past the failures that say nothing of the other end.
fn persist<T>(mut call: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    loop {
        match retry_on_intr(&mut call) {
            Err(Errno::NOBUFS | Errno::NOMEM) => std::thread::sleep(RETRY_PAUSE),
            outcome => return outcome,
        }
    }
}

fn connect(directory: &std::path::Path, readiness: impl AsFd) -> Result<OwnedFd, Errno> {
    let address = net::SocketAddrUnix::new(directory.join(SOCKET_FILE))?;
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    retry_on_intr(|| net::connect(&socket, &address))?;
    epoll::add(readiness, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    Ok(socket)
}

/// The lock goes with the last copy of the descriptor, as the connection does.
fn lock_byte(file: &File, offset: u64) -> Result<(), Errno> {
    let lock = libc::flock {
        l_type: libc::F_RDLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset.cast_signed(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: this request reads one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } {
        0 => Ok(()),
        _ => Err(errno(std::io::Error::last_os_error())),
    }
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}
