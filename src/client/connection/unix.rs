//! Connecting to a Unix socket.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use crate::model::SocketPath;

/// It never waits, and the stream does not block.
pub fn connect_unix(path: SocketPath) -> io::Result<UnixStream> {
    mio::net::UnixStream::connect(path).map(UnixStream::from).map_err(|error| {
        let cause = match error.kind() {
            ErrorKind::NotFound => "there is no such socket; a server makes it with --unix-listen",
            ErrorKind::PermissionDenied => {
                "permission denied; this user needs to write to the socket and to search its directories"
            }
            ErrorKind::WouldBlock => "too many connections are waiting to be accepted",
            _ => return error,
        };
        io::Error::new(error.kind(), cause)
    })
}
