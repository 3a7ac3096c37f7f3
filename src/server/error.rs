//! Why a server does not start.

use std::path::PathBuf;
use std::{fmt, io};

use super::unix_listener::BindError;
use crate::model::SocketPath;
use crate::record::OpenError;
use crate::roster::Exhausted;

/// Why a server did not start, or its record was not moved or changed. The message names the cause and the remedy.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct StartError(Cause);

/// The same text, since this is what `?` in `main` prints.
impl fmt::Debug for StartError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl StartError {
    /// Whether the settings are at fault, rather than the machine or the record.
    pub fn is_config(&self) -> bool {
        matches!(self.0, Cause::Config(_))
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("{0}")]
    Config(String),
    #[error("cannot listen on {0:?}: {1}; choose another HOST:PORT with {2}")]
    Listen(String, io::Error, &'static str),
    #[error("cannot listen for RDMA on {0:?}: {1}")]
    ListenRdma(String, io::Error),
    #[error("cannot listen on {0:?}: {1}")]
    ListenUnix(Box<SocketPath>, BindError),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot write the record in {0}; free some space, or choose another --state-dir")]
    Write(io::Error),
    #[error(transparent)]
    Exhausted(#[from] Exhausted),
    #[cfg(feature = "etcd")]
    #[error(transparent)]
    Etcd(#[from] crate::record::etcd::EtcdError),
    #[error("this build has no etcd; build with `--features etcd`, or keep the record in a file")]
    NoEtcd,
    #[error(
        "{0:?} has a record with sessions or failures, which a server on etcd would not know of; \
         move it with `heirlock migrate`, or leave --state-dir out"
    )]
    Unmoved(PathBuf),
    #[error("there is no record in {0:?}; name the server's --state-dir")]
    NoRecord(PathBuf),
    #[cfg(feature = "etcd")]
    #[error(
        "etcd has another record or an active server under {0:?}; choose another --etcd-prefix"
    )]
    Occupied(String),
    #[cfg(feature = "etcd")]
    #[error("etcd has no record under {0:?}; name the servers' --etcd-prefix")]
    EmptyPrefix(String),
    #[cfg(feature = "etcd")]
    #[error("a server answers at {0}, which etcd has as the active one; stop every server first")]
    StillServing(std::net::SocketAddr),
    #[error("cannot pin a shard to core {0}; name cores that this process may use with --cores")]
    Pin(usize),
    #[error(
        "cannot set up io_uring: {0}; it needs Linux 6.1, kernel.io_uring_disabled=0, a seccomp \
         profile that allows it and enough locked memory (ulimit -l). Or use --io epoll"
    )]
    Uring(io::Error),
    #[error("cannot start: {0}")]
    System(io::Error),
}

impl From<Cause> for StartError {
    fn from(cause: Cause) -> Self {
        Self(cause)
    }
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self(Cause::System(error))
    }
}
