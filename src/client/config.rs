//! Who a session is and where it connects.

use std::time::Duration;

use super::Error;
use crate::auth::{Encryption, Keys, Scope, keys_within};
use crate::model::limits::{LEASE_DEFAULT, LEASE_MAX, LEASE_MIN, PUBLISHED_BYTES_MAX};
use crate::model::{Backup, NodeId, SpaceName};

/// The terms of a session.
///
/// ```
/// use heirlock::{Backup, Config};
///
/// let config = Config::new("tcp://127.0.0.1:7420").node(1).backup(Backup::Node(2));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) servers: String,
    /// Or why the text that was given names none.
    pub(crate) space: Result<SpaceName, String>,
    pub(crate) node: Option<NodeId>,
    pub(crate) backup: Backup,
    pub(crate) lease: Duration,
    pub(crate) recall_timeout: Option<Duration>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) cluster: Option<u128>,
    pub(crate) keys: Option<Keys>,
    pub(crate) encryption: Encryption,
    pub(crate) program: Option<String>,
    pub(crate) published: Vec<u8>,
}

impl Config {
    /// A temporary node with no backup and a lease of 3 s.
    ///
    /// `servers` is a URL (`tcp://host:port`, `rdma://host:port`, `unix://path` or a bare
    /// `host:port`), or several with commas between them, which are tried in turn. A relative
    /// path is made absolute on connecting. A name is looked up then, and again while no server
    /// answers, so the session follows a server that returns at another address.
    pub fn new(servers: impl Into<String>) -> Self {
        Self {
            servers: servers.into(),
            space: Ok(SpaceName::DEFAULT),
            node: None,
            backup: Backup::None,
            lease: LEASE_DEFAULT,
            recall_timeout: None,
            connect_timeout: None,
            cluster: None,
            keys: None,
            encryption: Encryption::Preferred,
            program: None,
            published: Vec::new(),
        }
    }

    /// Joins this space, which an operator must have made, in place of `default`. Each space has
    /// nodes and locks of its own.
    pub fn space(self, name: impl AsRef<str>) -> Self {
        Self { space: name.as_ref().parse(), ..self }
    }

    /// Joins as this node, which must not be zero. A node has one session at a time.
    pub fn node(self, node: NodeId) -> Self {
        Self { node: Some(node), ..self }
    }

    /// Says who has this session's unflushed writes if it fails.
    pub fn backup(self, backup: Backup) -> Self {
        Self { backup, ..self }
    }

    /// How long the session outlives its last heartbeat: 50 ms to 60 s, or to the server's
    /// `--max-lease` if that is lower.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Asks to be evicted if it leaves another's request waiting for this long. Answers to other
    /// recalls restart the time only while it works off a backlog. By default a recall may take any
    /// time.
    pub fn recall_timeout(self, timeout: Duration) -> Self {
        Self { recall_timeout: Some(timeout), ..self }
    }

    /// How long joining may take, look-ups included: by default 5 s, or the [`timeout`](crate::Pending::timeout)
    /// of its start. Waiting for an earlier life of the node to end takes as long as its lease instead.
    /// Once joined, a session never stops trying.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout: Some(connect_timeout), ..self }
    }

    /// Passes over any server that is not of [this cluster](crate::Client::cluster).
    pub fn cluster(self, cluster: u128) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Proves the node's identity with these keys, and trusts only a server that has them too.
    pub fn keys(self, keys: Keys) -> Self {
        Self { keys: Some(keys), ..self }
    }

    /// Whether its connections are encrypted. By default they are if it has [`keys`](Self::keys)
    /// and the server is willing.
    pub fn encryption(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    /// What its [label](crate::Member::label) calls the program. By default, what it was started as.
    pub fn program(self, name: impl Into<String>) -> Self {
        Self { program: Some(name.into()), ..self }
    }

    /// [Publishes](crate::Client::publish) these bytes as soon as it has joined.
    pub fn publish(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { published: bytes.into(), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_published(&self.published)?;
        if !(LEASE_MIN..=LEASE_MAX).contains(&self.lease) {
            let lease = self.lease;
            return Err(Error::Config(format!(
                "a lease of {lease:?} is out of range; use {LEASE_MIN:?} to {LEASE_MAX:?}"
            )));
        }
        if self.cluster == Some(0) {
            return Err(Error::Config("0 names no cluster; `heirlock status` shows the id".into()));
        }
        if self.node == Some(0) {
            return Err(Error::Config("node 0 names no node; number nodes from 1".into()));
        }
        let scope = self.node.map_or(Scope::Temporary, Scope::Node);
        let space = self.space.clone().map_err(Error::Config)?;
        self.keys
            .iter()
            .try_for_each(|keys| scope.check(&keys_within(keys, space)))
            .map_err(Error::Config)?;
        self.encryption.check(self.keys.is_some()).map_err(Error::Config)?;
        check_backup(self.backup)
    }
}

pub(super) fn check_published(bytes: &[u8]) -> Result<(), Error> {
    match bytes.len() {
        ..=PUBLISHED_BYTES_MAX => Ok(()),
        length => Err(Error::Config(format!(
            "cannot publish {length} bytes; use {PUBLISHED_BYTES_MAX} or fewer"
        ))),
    }
}

pub(super) fn check_backup(backup: Backup) -> Result<(), Error> {
    match backup {
        Backup::Node(0) => Err(Error::Config("backup 0 names no node; number nodes from 1".into())),
        _ => Ok(()),
    }
}

impl From<&str> for Config {
    fn from(servers: &str) -> Self {
        Self::new(servers)
    }
}

impl From<&String> for Config {
    fn from(servers: &String) -> Self {
        Self::new(servers)
    }
}

impl From<String> for Config {
    fn from(servers: String) -> Self {
        Self::new(servers)
    }
}
