//! Connecting to a Unix socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use crate::model::SocketPath;

/// It never waits, and the stream does not block.
pub fn connect_unix(path: SocketPath) -> io::Result<UnixStream> {
    mio::net::UnixStream::connect(path).map(UnixStream::from).map_err(|error| {
        // The kernel gives the same errors for any other kind of file.
        let is_other = fs::metadata(path).is_ok_and(|file| !file.file_type().is_socket());
        if is_other || error.kind() == ErrorKind::NotADirectory {
            let cause = "that is not a socket; name the path that the server has as --unix-listen";
            return io::Error::new(ErrorKind::InvalidInput, cause);
        }
        let cause = match error.kind() {
            ErrorKind::NotFound => "there is no such socket; a server makes it with --unix-listen",
            ErrorKind::PermissionDenied => {
                "file permissions deny it: this user needs to write to the socket and to search its \
                 directories; join the socket's group, or start the server under a wider umask"
            }
            ErrorKind::ConnectionRefused => "nothing listens on the socket; its server has ended",
            ErrorKind::WouldBlock => "too many connections are waiting to be accepted",
            _ if error.raw_os_error() == Some(libc::EPROTOTYPE) => "that is another program's socket",
            _ => return error,
        };
        io::Error::new(error.kind(), cause)
    })
}
