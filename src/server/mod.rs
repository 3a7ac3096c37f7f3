//! The lock server, to start in your own process: for tests, or to embed.
//!
//! ```
//! use heirlock::server::{Server, ServerConfig};
//!
//! let server = Server::start(ServerConfig::new().shards(2))?;
//! let connection = heirlock::Connection::connect(server.url())?;
//! assert!(connection.is_valid());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg_attr(not(feature = "etcd"), allow(dead_code, unused_variables))]

mod advertised;
mod catalog;
mod cgroup;
mod config;
mod control;
#[cfg(feature = "etcd")]
mod election;
mod error;
#[cfg(feature = "etcd")]
mod etcd_gauge;
mod listeners;
mod memory;
#[allow(missing_docs)]
pub(crate) mod metrics;
#[cfg(feature = "etcd")]
mod migration;
mod record_writer;
mod restored;
mod shard_thread;
mod stopwatch;
mod table_file;
mod threads;
mod unix_listener;

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::{Mutex, mpsc};

pub use crate::record::EtcdConfig;
pub use crate::shard::RecoveryScope;
pub use config::{Io, ServerConfig};
pub use error::StartError;
#[doc(hidden)]
pub use memory::share_one_arena_if_capped;
pub use restored::{declare_restored, declare_restored_in_etcd};

use crate::auth::{KeyRing, Nonces};
use crate::dispatch::{ControlCore, Handshakes, ToServer};
use crate::model::limits::{PROVISIONAL_MARKS_DELAY, STANDBY_PATIENCE, TOKENS_AHEAD_MIN};
use crate::model::{Address, SocketPath};
use crate::record::{FileStore, StoredSpace};
use crate::roster::RosterConfig;
use crate::shard::{Quota, ShardConfig};
use catalog::Herald;
use control::ControlThread;
use error::Cause;
use listeners::{Listeners, bind_tcp};
use metrics::Monitor;
use record_writer::{Charter, Local};
use shard_thread::{Delivery, ShardThread};
use table_file::{TableFiles, Unsaved};
use threads::{ControlMail, Mailbox, Threads};

/// A running server. Dropping it stops it, much as a crash would: its sessions stay in the
/// record, and resume with their locks when a server starts on the same state directory.
/// With etcd, a standby takes over at once. [`stop`](Self::stop) spares the successor its grace.
///
/// A server that finds one of its own invariants broken aborts the process, because a restart is
/// safe and a wrong grant is not.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    rdma_address: Option<SocketAddr>,
    unix_path: Option<SocketPath>,
    metrics_address: Option<SocketAddr>,
    parting: Parting,
    _threads: Threads,
}

/// What a planned stop needs.
struct Parting {
    control: Mailbox<ControlMail>,
    shards: Vec<Mailbox<Delivery>>,
    /// In a mutex only so that a `Server` can be shared.
    stopped: Mutex<mpsc::Receiver<Unsaved>>,
    tables: TableFiles,
}

impl std::fmt::Debug for Parting {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.tables.state_dir.fmt(formatter)
    }
}

impl Server {
    /// Starts a server for a test: on a free loopback port, with two shards and no files.
    pub fn start_temporary() -> Result<Self, StartError> {
        Self::start(ServerConfig::new().shards(2))
    }

    /// Starts a server. It accepts connections by the time this returns.
    pub fn start(config: ServerConfig) -> Result<Self, StartError> {
        let cores = config.shard_cores()?;
        let io = config.io.resolve()?;
        let local = open_record(&config)?;
        let mut listeners = Listeners::bind(&config)?;
        let (address, rdma_address) = listeners.addresses()?;
        let unix_path = listeners.unix_path();
        let metrics =
            config.metrics_listen.as_ref().map(|it| bind_tcp(it, "--metrics-listen", &config));
        let metrics = metrics.transpose()?;
        let metrics_address = metrics.as_ref().map(TcpListener::local_addr).transpose()?;
        let keys = config.keys.as_ref().map(|it| KeyRing::of(it).with(config.encryption));
        let handshakes = || Handshakes::new(keys.clone(), Nonces::Random);
        let control_fabric = listeners.next_fabric(&config)?;
        let (bytes, spare_memory) = memory::for_locks(&config, cores.len());
        let quota = Quota { bytes, ..config.quota };
        let tables = TableFiles { state_dir: config.state_dir.clone(), seed: random()? };

        let mut threads = Threads::default();
        let (control, control_inbox) = Mailbox::new()?;
        let mut shards = Vec::new();
        for (index, &core) in cores.iter().enumerate() {
            let shard = ShardConfig {
                index,
                shards: cores.len(),
                scope: config.recovery_scope,
                quota: quota.divided_by(cores.len()),
                seed: random()?,
            };
            let (spin, fabric) = (config.spin, listeners.next_fabric(&config)?);
            let thread = ShardThread {
                config: shard,
                spin,
                fabric,
                control: control.clone(),
                handshakes: handshakes(),
            };
            shards.push(thread.spawn(core, io, &mut threads)?);
        }
        let roster = RosterConfig {
            shards: cores.len(),
            recovery_period: config.recovery_period,
            full_period: config.full_period,
            max_lease: config.max_lease,
            provisional_delay: PROVISIONAL_MARKS_DELAY,
            tokens_ahead: TOKENS_AHEAD_MIN,
            replicate: config.replicate,
            standby_patience: STANDBY_PATIENCE,
            io: io.name(),
        };
        let monitor = Monitor { control: control.clone(), shards: shards.clone() };
        let listening = [Address::Tcp(address)].into_iter().chain(rdma_address.map(Address::Rdma));
        let advertised = config
            .etcd
            .as_ref()
            .map(|_| advertised::start(&config, listening.collect(), control.clone()))
            .transpose()?;
        let addresses = advertised.as_ref().map(|it| it.borrow().clone()).unwrap_or_default();
        let core = ControlCore::new(shards.len(), addresses, handshakes());
        let (settings, herald) =
            (config.settings(bytes), Herald::new(control.clone(), spare_memory));
        let charter = Charter { roster, settings, tables: tables.clone(), herald };
        let writer = match (local, config.etcd.as_ref().zip(advertised)) {
            (Some(local), _) => local.spawn(charter, Address::Tcp(address), &mut threads)?,
            #[cfg(feature = "etcd")]
            (None, Some((etcd, addresses))) => {
                election::spawn(etcd, charter, addresses, &mut threads)?
            }
            _ => unreachable!("the record is somewhere"),
        };
        let (on_stop, stopped) = mpsc::channel();
        ControlThread::new(
            listeners,
            control_fabric,
            control_inbox,
            shards.clone(),
            writer,
            core,
            on_stop,
        )?
        .spawn(&mut threads)?;
        let parting = Parting { control, shards, stopped: stopped.into(), tables };
        if let Some(listener) = metrics {
            monitor.spawn(listener, &mut threads)?;
        }
        tracing::info!(
            shards = cores.len(),
            ?cores,
            io = io.name(),
            keys = config.keys.is_some(),
            "started"
        );
        Ok(Self { address, rdma_address, unix_path, metrics_address, parting, _threads: threads })
    }

    /// Stops, and passes its locks on: to a standby if there is one, or else through the state
    /// directory. Its successor then grants at once. It waits up to 10 s for a standby. If it
    /// cannot pass them on, it logs why, and the successor has a grace.
    pub fn stop(self) {
        let Parting { control, shards, stopped, tables } = &self.parting;
        control.tell_server(ToServer::Stop);
        let stopped = stopped.lock().expect("nothing else takes it");
        stopped.iter().for_each(|unsaved| tables.save(unsaved, shards));
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL to give clients.
    pub fn url(&self) -> String {
        format!("tcp://{}", self.address)
    }

    /// The URL to give clients that use RDMA, if it listens for them.
    pub fn rdma_url(&self) -> Option<String> {
        self.rdma_address.map(|address| format!("rdma://{address}"))
    }

    /// The URL to give clients on this host, if it listens on a Unix socket.
    pub fn unix_url(&self) -> Option<String> {
        self.unix_path.map(|path| Address::Unix(path).to_string())
    }

    /// The URL under which `/metrics` and the probes are, if it listens for them.
    pub fn metrics_url(&self) -> Option<String> {
        self.metrics_address.map(|address| format!("http://{address}"))
    }
}

/// None if it is in etcd.
fn open_record(config: &ServerConfig) -> Result<Option<Local>, Cause> {
    if config.etcd.is_none() {
        return Local::open(config).map(Some);
    }
    check_etcd_is_built()?;
    let Some(state_dir) = &config.state_dir else { return Ok(None) };
    let named = StoredSpace::all_in(state_dir)?.into_iter().map(|it| it.directory);
    for directory in named.chain([state_dir.clone()]) {
        if FileStore::peek(&directory)?.is_some_and(|it| !it.is_empty()) {
            return Err(Cause::Unmoved(directory));
        }
    }
    Ok(None)
}

/// Moves a stopped server's spaces into etcd, with their sessions, which resume with their locks
/// once a server starts there. No server can start on `state_dir` afterwards. It is safe to repeat.
pub fn move_to_etcd(state_dir: &Path, etcd: &EtcdConfig) -> Result<(), StartError> {
    etcd.check().map_err(Cause::Config).and(check_etcd_is_built())?;
    #[cfg(feature = "etcd")]
    migration::move_to_etcd(state_dir, etcd)?;
    Ok(())
}

fn check_etcd_is_built() -> Result<(), Cause> {
    if cfg!(feature = "etcd") { Ok(()) } else { Err(Cause::NoEtcd) }
}

fn random() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}
