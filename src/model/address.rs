//! Where a server is.

use std::fmt;
use std::net::{AddrParseError, SocketAddr};
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Rdma(SocketAddr),
}

impl Address {
    pub fn socket(self) -> SocketAddr {
        let (Self::Tcp(socket) | Self::Rdma(socket)) = self;
        socket
    }

    /// Of another server's addresses, the one for a client that has used this one.
    pub fn counterpart(self, others: &[Self]) -> Option<Self> {
        let rdma = others.iter().filter(|it| matches!((self, it), (Self::Rdma(_), Self::Rdma(_))));
        rdma.chain(others.iter().filter(|it| matches!(it, Self::Tcp(_)))).next().copied()
    }

    /// With commas between.
    pub fn join(addresses: &[Self]) -> String {
        addresses.iter().map(Self::to_string).collect::<Vec<_>>().join(",")
    }

    /// The inverse of [`join`](Self::join). It passes over schemes that a later version may add.
    pub fn split(list: &str) -> Vec<Self> {
        list.split(',').filter_map(|url| url.parse().ok()).collect()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(formatter, "tcp://{address}"),
            Self::Rdma(address) => write!(formatter, "rdma://{address}"),
        }
    }
}

/// Reads what it prints, so it never waits for a name to be resolved.
impl FromStr for Address {
    type Err = AddrParseError;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        match url.strip_prefix("rdma://") {
            Some(socket) => socket.parse().map(Self::Rdma),
            None => url.trim_start_matches("tcp://").parse().map(Self::Tcp),
        }
    }
}
