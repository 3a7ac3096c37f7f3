//! A listening Unix socket, and its file.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{self, UnixDatagram};
use std::path::Path;

use crate::model::SocketPath;

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("another server listens there; stop it, or choose another path with --unix-listen")]
    InUse,
    #[error("that is not a socket; move it away, or choose another path with --unix-listen")]
    NotASocket,
    #[error("that is not a socket but a directory; name a file in it with --unix-listen")]
    Directory,
    #[error(
        "cannot tell whether a server listens there: {0}; if none does remove the socket, or else \
         choose another path with --unix-listen"
    )]
    Unknown(io::Error),
    #[error("{0}; {remedy}choose another path with --unix-listen", remedy = remedy(.0))]
    System(#[from] io::Error),
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::NotFound => "create its directory, or ",
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            "let this user write to its directory, or "
        }
        _ => "",
    }
}

/// Dropping it removes the file.
pub struct UnixListener {
    pub socket: net::UnixListener,
    pub path: SocketPath,
    file: (u64, u64),
}

impl UnixListener {
    /// The file has its permissions from the umask, from its first instant.
    pub fn bind(path: SocketPath, backlog: i32) -> Result<Self, BindError> {
        let socket = match net::UnixListener::bind(path) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => replace_stale(path)?,
            bound => bound?,
        };
        let listener = Self { socket, path, file: identify(path)? };
        rustix::net::listen(&listener.socket, backlog).map_err(io::Error::from)?;
        listener.socket.set_nonblocking(true)?;
        Ok(listener)
    }
}

impl Drop for UnixListener {
    fn drop(&mut self) {
        // Someone may have removed the file, and started another server there.
        if identify(self.path).is_ok_and(|file| file == self.file)
            && let Err(error) = fs::remove_file(self.path)
        {
            tracing::warn!(%error, path = %self.path, "cannot remove the socket");
        }
    }
}

fn identify(path: SocketPath) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

/// Under a lock, since of two servers that found it stale, one would remove the other's socket.
fn replace_stale(path: SocketPath) -> Result<net::UnixListener, BindError> {
    check_is_stale(path.as_ref())?;
    let lock_path = format!("{path}.replacing");
    let mut options = File::options();
    options.append(true).create(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let lock = options.open(&lock_path)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => BindError::InUse,
        TryLockError::Error(error) => error.into(),
    })?;
    let bound = check_is_stale(path.as_ref()).and_then(|()| match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(net::UnixListener::bind(path)?),
    });
    let _ = fs::remove_file(lock_path);
    bound
}

/// Or that it has just gone.
fn check_is_stale(path: &Path) -> Result<(), BindError> {
    if fs::symlink_metadata(path).is_ok_and(|file| !file.file_type().is_socket()) {
        return Err(if path.is_dir() { BindError::Directory } else { BindError::NotASocket });
    }
    // A datagram socket is refused only where nothing is bound. A stream would also be refused by
    // a server that is just about to listen, and would wait for one whose backlog is full.
    let Err(error) = UnixDatagram::unbound()?.connect(path) else { return Err(BindError::InUse) };
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED | libc::ENOENT) => Ok(()),
        Some(libc::EPROTOTYPE) => Err(BindError::InUse),
        _ => Err(BindError::Unknown(error)),
    }
}
