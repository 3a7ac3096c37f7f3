//! Where a server is, and where its clients are.

use std::fmt;
use std::net::{AddrParseError, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

use super::limits::SOCKET_PATH_BYTES_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Rdma(SocketAddr),
    Unix(SocketPath),
}

impl Address {
    /// None if it has a meaning only on this host.
    pub fn socket(self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(socket) | Self::Rdma(socket) => Some(socket),
            Self::Unix(_) => None,
        }
    }

    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Rdma(_))
    }

    /// Of another server's addresses, the one for a client that has used this one.
    pub fn counterpart(self, others: &[Self]) -> Option<Self> {
        let rdma = others.iter().filter(|it| self.is_rdma() && it.is_rdma());
        rdma.chain(others.iter().filter(|it| matches!(it, Self::Tcp(_)))).next().copied()
    }

    /// With commas between.
    pub fn join(addresses: &[Self]) -> String {
        addresses.iter().map(Self::to_string).collect::<Vec<_>>().join(",")
    }

    /// The inverse of [`join`](Self::join). It passes over schemes that a later version may add,
    /// and over paths, since the list is from another host.
    pub fn split(list: &str) -> Vec<Self> {
        let addresses = list.split(',').filter_map(|url| url.parse::<Self>().ok());
        addresses.filter(|address| address.socket().is_some()).collect()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(formatter, "tcp://{address}"),
            Self::Rdma(address) => write!(formatter, "rdma://{address}"),
            Self::Unix(path) => write!(formatter, "unix://{path}"),
        }
    }
}

/// Reads what it prints, so it never waits for a name to be resolved.
impl FromStr for Address {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let socket = |text: &str| text.parse().map_err(|error: AddrParseError| error.to_string());
        match url.split_once("://") {
            Some(("unix", path)) => SocketPath::new(path.as_ref()).map(Self::Unix),
            Some(("rdma", text)) => socket(text).map(Self::Rdma),
            _ => socket(url.trim_start_matches("tcp://")).map(Self::Tcp),
        }
    }
}

/// Where a Unix socket is. It is absolute, so a process that changes its directory finds it again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SocketPath {
    bytes: [u8; SOCKET_PATH_BYTES_MAX],
    len: u8,
}

impl SocketPath {
    /// The error has the cause and the remedy.
    pub fn new(path: &Path) -> Result<Self, String> {
        if path.as_os_str().is_empty() {
            return Err("the path is empty; name a file, such as /run/heirlock/socket".into());
        }
        if let Some(b"" | b"." | b"..") =
            path.as_os_str().as_bytes().rsplit(|&it| it == b'/').next()
        {
            let inside = path.join("socket");
            return Err(format!(
                "the path ends like a directory's; end it with the socket's name, as in {inside:?}"
            ));
        }
        let path = std::path::absolute(path)
            .map_err(|error| format!("{error}; use a path that starts with /"))?;
        let Some(text) = path.to_str().filter(|it| !it.contains([',', '\0']) && it.trim() == *it)
        else {
            return Err(format!(
                "a list of URLs cannot name {path:?}; use UTF-8, with no comma, NUL or final space"
            ));
        };
        let (mut bytes, len) = ([0; SOCKET_PATH_BYTES_MAX], text.len());
        let Some(start) = bytes.get_mut(..len) else {
            return Err(format!(
                "the full path has {len} bytes, which is too long for a socket; use one of at most {SOCKET_PATH_BYTES_MAX}"
            ));
        };
        start.copy_from_slice(text.as_bytes());
        Ok(Self { bytes, len: len as u8 })
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len.into()]).expect("it was made from text")
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        self.as_str().as_ref()
    }
}

impl fmt::Display for SocketPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl fmt::Debug for SocketPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}

/// Where a connection is from, for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Network(SocketAddr),
    /// On a Unix socket. The id is 0 for a process in a namespace that the server cannot see.
    Process {
        id: i32,
        user: u32,
    },
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(address) => address.fmt(formatter),
            Self::Process { id, user } => write!(formatter, "unix:pid={id},uid={user}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_leads_from_a_unix_socket_to_tcp_and_never_to_a_path() {
        let active = Address::split("unix:///b,rdma://10.0.0.1:2,tcp://10.0.0.1:1");
        assert_eq!(Address::join(&active), "rdma://10.0.0.1:2,tcp://10.0.0.1:1");
        assert_eq!("unix:///a".parse::<Address>().unwrap().counterpart(&active), Some(active[1]));
    }
}
