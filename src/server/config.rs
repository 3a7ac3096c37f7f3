//! A server's settings.

use std::path::PathBuf;
use std::thread::available_parallelism;
use std::time::Duration;

use super::RecoveryScope;
use super::error::{Cause, StartError};
use crate::auth::{Encryption, Keys, Scope};
use crate::doorbell::Doorbell;
use crate::model::limits::{ADVERTISED_MAX, LEASE_MAX, RECOVERY_PERIOD_DEFAULT, SHARDS_MAX};
use crate::model::{Address, SpaceSettings};
use crate::record::EtcdConfig;
use crate::shard::Quota;
use crate::transport::Uring;

/// Every client connects to every shard, so more than this must be asked for.
const SHARDS_DEFAULT_MAX: usize = 8;

/// What drives the shards' sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Io {
    /// io_uring where it is allowed, else epoll.
    #[default]
    Auto,
    /// io_uring, or fail to start.
    Uring,
    /// epoll.
    Epoll,
}

impl Io {
    pub(super) fn resolve(self) -> Result<Self, StartError> {
        if self != Self::Auto {
            return Ok(self);
        }
        let Err(error) = Uring::new(&Doorbell::new()?) else { return Ok(Self::Uring) };
        tracing::warn!(%error, "io_uring is not available; using epoll");
        Ok(Self::Epoll)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Uring => "uring",
            Self::Epoll => "epoll",
        }
    }
}

/// A server's settings. They match the flags of `heirlock serve`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(super) listen: String,
    pub(super) rdma_listen: Option<String>,
    pub(super) unix_listen: Option<PathBuf>,
    pub(super) metrics_listen: Option<String>,
    pub(super) keys: Option<Keys>,
    pub(super) encryption: Encryption,
    insecure: bool,
    pub(super) state_dir: Option<PathBuf>,
    pub(super) etcd: Option<EtcdConfig>,
    pub(super) advertise: Option<String>,
    pub(super) replicate: bool,
    shards: Option<usize>,
    cores: Option<Vec<usize>>,
    pub(super) spin: Duration,
    pub(super) io: Io,
    pub(super) recovery_period: Option<Duration>,
    pub(super) recovery_scope: RecoveryScope,
    pub(super) full_period: bool,
    pub(super) max_lease: Duration,
    pub(super) quota: Quota,
    pub(super) max_memory: Option<usize>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl ServerConfig {
    /// The defaults of `heirlock serve`, but on a free loopback port and with no state directory.
    pub fn new() -> Self {
        Self {
            listen: "127.0.0.1:0".into(),
            rdma_listen: None,
            unix_listen: None,
            metrics_listen: None,
            keys: None,
            encryption: Encryption::Preferred,
            insecure: false,
            state_dir: None,
            etcd: None,
            advertise: None,
            replicate: false,
            shards: None,
            cores: None,
            spin: Duration::from_micros(200),
            io: Io::Auto,
            recovery_period: Some(RECOVERY_PERIOD_DEFAULT),
            recovery_scope: RecoveryScope::Held,
            full_period: false,
            max_lease: LEASE_MAX,
            quota: Quota::default(),
            max_memory: None,
        }
    }

    /// The `host:port` to listen on. Port 0 picks a free one.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// Also listens for RDMA connections, on the `host:port` of an RDMA device's interface. That
    /// is never loopback, so it takes [`keys`](Self::keys), and the `rdma` feature.
    pub fn rdma_listen(self, address: impl Into<String>) -> Self {
        Self { rdma_listen: Some(address.into()), ..self }
    }

    /// Also listens on a Unix socket, for clients on this host. Its permissions come from the
    /// umask. It replaces a socket that a killed server has left, and is removed at the stop.
    pub fn unix_listen(self, path: impl Into<PathBuf>) -> Self {
        Self { unix_listen: Some(path.into()), ..self }
    }

    /// Serves metrics, health and readiness over HTTP on this `host:port`, to anyone who asks.
    pub fn metrics_listen(self, address: impl Into<String>) -> Self {
        Self { metrics_listen: Some(address.into()), ..self }
    }

    /// Lets in only those who have a key that is derived from one of these cluster keys. Keep a
    /// clone to [`reload`](Keys::reload) them.
    pub fn keys(self, keys: Keys) -> Self {
        Self { keys: Some(keys), ..self }
    }

    /// Whether its connections are encrypted, those to other servers too. By default they are if
    /// it has [`keys`](Self::keys) and the peer is willing.
    pub fn encryption(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    /// Allows listening beyond loopback with no keys. Anyone who can connect can then take locks
    /// and evict nodes.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// Where to keep the record. Without one, a restarted server knows nothing of the locks that
    /// its clients still trust, which is fit only for tests.
    pub fn state_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(directory.into()), ..self }
    }

    /// Keeps the record in etcd instead, which elects one of the servers that share it. The others
    /// stand by. A [`state_dir`](Self::state_dir) must then have no sessions left in it.
    pub fn etcd(self, etcd: EtcdConfig) -> Self {
        Self { etcd: Some(etcd), ..self }
    }

    /// The URLs, with commas between, to which standbys send this server's clients. By default
    /// its TCP and RDMA addresses. Names are looked up at the start, and again every 2 s.
    pub fn advertise(self, urls: impl Into<String>) -> Self {
        Self { advertise: Some(urls.into()), ..self }
    }

    /// Keeps one standby's copy of the locks in step, so that it can take over from a server that
    /// has died with no grace. Each grant then waits for the standby. It takes [`etcd`](Self::etcd).
    pub fn replicate(self, replicate: bool) -> Self {
        Self { replicate, ..self }
    }

    /// How many shards to run. By default one for each core named, or else for half of the
    /// cores that the affinity mask and the cgroup's CPU quota allow, up to 8.
    pub fn shards(self, shards: usize) -> Self {
        Self { shards: Some(shards), ..self }
    }

    /// The cores to pin the shards to, in order. Shards share cores if there are too few.
    pub fn cores(self, cores: impl IntoIterator<Item = usize>) -> Self {
        Self { cores: Some(cores.into_iter().collect()), ..self }
    }

    /// How long a shard spins after a request before it sleeps, 200 µs by default.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// What drives the shards' sockets.
    pub fn io(self, io: Io) -> Self {
        Self { io, ..self }
    }

    /// How long a backup goes first, 8 s by default. `None` is until it or an operator says so.
    pub fn recovery_period(self, recovery_period: Option<Duration>) -> Self {
        Self { recovery_period, ..self }
    }

    /// Which ordinary requests an open recovery holds back.
    pub fn recovery_scope(self, recovery_scope: RecoveryScope) -> Self {
        Self { recovery_scope, ..self }
    }

    /// Whether a recovery stays open for its whole period even after the backup's verdict.
    pub fn full_period(self, full_period: bool) -> Self {
        Self { full_period, ..self }
    }

    /// The longest lease that a session may join with: 50 ms to 60 s, which is the default. A
    /// session that is already in the record keeps its lease.
    pub fn max_lease(self, max_lease: Duration) -> Self {
        Self { max_lease, ..self }
    }

    /// How many locks may exist, 50 million by default. Each shard gets an equal part.
    pub fn max_locks(self, locks: usize) -> Self {
        Self { quota: Quota { locks, ..self.quota }, ..self }
    }

    /// How many bytes locks, holds and requests may take, at least 1 MiB. Each shard gets an equal
    /// part. By default three quarters of what is left at the start under the tightest of the
    /// cgroup's limit, the process's caps and the machine's memory.
    pub fn max_memory(self, bytes: usize) -> Self {
        Self { max_memory: Some(bytes), ..self }
    }

    /// How many locks one session may hold or ask for: at most 2^25, which is the default. Each
    /// shard gets an equal part.
    pub fn max_locks_per_session(self, locks_per_session: usize) -> Self {
        Self { quota: Quota { locks_per_session, ..self.quota }, ..self }
    }

    /// How many requests may wait, 2^23 by default. Each shard gets an equal part.
    pub fn max_waiting(self, waiting: usize) -> Self {
        Self { quota: Quota { waiting, ..self.quota }, ..self }
    }

    /// How many requests of one session may wait: at most 2^22, which is the default. Each shard
    /// gets an equal part.
    pub fn max_waiting_per_session(self, waiting_per_session: usize) -> Self {
        Self { quota: Quota { waiting_per_session, ..self.quota }, ..self }
    }

    /// Those of `default`.
    pub(super) fn settings(&self, max_memory: usize) -> SpaceSettings {
        let milliseconds = |it: Duration| u64::try_from(it.as_millis()).unwrap_or(u64::MAX);
        SpaceSettings {
            recovery_period_ms: self.recovery_period.map(milliseconds),
            recovery_scope: self.recovery_scope,
            full_period: self.full_period,
            max_lease_ms: milliseconds(
                self.max_lease.saturating_add(Duration::from_nanos(999_999)),
            ),
            max_locks: self.quota.locks,
            max_memory,
            max_locks_per_session: self.quota.locks_per_session,
            max_waiting: self.quota.waiting,
            max_waiting_per_session: self.quota.waiting_per_session,
        }
    }

    /// For a listener that other hosts can reach.
    pub(super) fn check_guarded(&self, flag: &str, address: &str) -> Result<(), Cause> {
        if self.keys.is_some() || self.insecure {
            return Ok(());
        }
        Err(Cause::Config(format!(
            "{flag} {address:?} is beyond loopback, and the server has no key; make one with `heirlock keygen` and name it with --key-file, or pass --insecure"
        )))
    }

    pub(super) fn check_advertised(&self, addresses: Vec<Address>) -> Result<Vec<Address>, Cause> {
        if let Some(local) = addresses.iter().find(|it| it.socket().is_none()) {
            return Err(Cause::Config(format!(
                "other hosts cannot reach {local}; name tcp:// or rdma:// URLs with --advertise"
            )));
        }
        if addresses.len() > ADVERTISED_MAX
            || addresses.iter().filter_map(|it| it.socket()).any(|it| it.ip().is_unspecified())
        {
            return Err(Cause::Config(format!(
                "standbys need to know where to send clients; name 1 to {ADVERTISED_MAX} of this server's addresses with --advertise"
            )));
        }
        if self.replicate && !addresses.iter().any(|it| matches!(it, Address::Tcp(_))) {
            let remedy = "--replicate goes over TCP; add a tcp:// URL to --advertise";
            return Err(Cause::Config(remedy.into()));
        }
        Ok(addresses)
    }

    /// Checks the settings, and returns each shard's core.
    pub(super) fn shard_cores(&self) -> Result<Vec<usize>, Cause> {
        let cores = self.cores.clone().unwrap_or_else(|| {
            core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect()
        });
        let shards = self.shards.unwrap_or(match self.cores {
            Some(_) => cores.len(),
            // Unlike the list of cores, this heeds a CPU quota, which spinning shards would use up.
            None => {
                (available_parallelism().map_or(1, usize::from) / 2).clamp(1, SHARDS_DEFAULT_MAX)
            }
        });
        self.encryption.check(self.keys.is_some()).map_err(Cause::Config)?;
        let bad = |message: String| Err(Cause::Config(message));
        if !(1..=SHARDS_MAX).contains(&shards) {
            return bad(format!("cannot run {shards} shards; use 1 to {SHARDS_MAX}"));
        }
        // The settings have it rounded up, and the roster as it is.
        SpaceSettings::check_max_lease(self.max_lease).map_err(Cause::Config)?;
        self.settings(self.max_memory.unwrap_or(usize::MAX)).checked().map_err(Cause::Config)?;
        if self.listen.starts_with('/') || self.listen.starts_with("unix:/") {
            return bad(format!(
                "--listen {:?} is a path; name it with --unix-listen",
                self.listen
            ));
        }
        self.keys.iter().try_for_each(|keys| Scope::Cluster.check(keys)).map_err(Cause::Config)?;
        self.rdma_listen.iter().try_for_each(|it| self.check_guarded("--rdma-listen", it))?;
        self.etcd.iter().try_for_each(EtcdConfig::check).map_err(Cause::Config)?;
        if self.replicate && self.etcd.is_none() {
            return bad("--replicate needs standbys; name their etcd with --etcd".into());
        }
        if cores.is_empty() {
            return bad("there is no core to run on; name some with --cores".into());
        }
        if let Some(&core) = cores.iter().find(|&&core| core >= libc::CPU_SETSIZE as usize) {
            return Err(Cause::Pin(core));
        }
        if shards > cores.len() {
            tracing::warn!(shards, cores = cores.len(), "shards share cores, which adds latency");
        }
        Ok(cores.into_iter().cycle().take(shards).collect())
    }
}
