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

mod config;
mod control;
mod error;
mod listeners;
mod shard_thread;
mod stopwatch;
mod threads;

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{SystemTime, UNIX_EPOCH};

pub use crate::shard::RecoveryScope;
pub use config::{Io, ServerConfig};
pub use error::StartError;

use crate::model::Time;
use crate::model::limits::TOKENS_AHEAD_MIN;
use crate::record::{FileStore, Record, Store, Volatile};
use crate::roster::{RosterConfig, Start};
use crate::shard::ShardConfig;
use control::{Control, ToControl};
use error::Cause;
use listeners::Listeners;
use shard_thread::ShardThread;
use threads::{Mailbox, Threads};

/// A running server. Dropping it stops it, much as a crash would: its sessions stay in the
/// record, and resume with their locks when a server starts on the same state directory.
///
/// A server that finds one of its own invariants broken aborts the process, because a restart is
/// safe and a wrong grant is not.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    rdma_address: Option<SocketAddr>,
    _threads: Threads,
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
        let (mut store, record) = open_record(&config)?;
        let mut listeners = Listeners::bind(&config)?;
        let (address, rdma_address) = listeners.addresses()?;
        let control_fabric = listeners.next_fabric(&config)?;

        let roster_config = RosterConfig {
            shards: cores.len(),
            recovery_period: config.recovery_period,
            full_period: config.full_period,
            tokens_ahead: TOKENS_AHEAD_MIN,
            io: io.name(),
        };
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let start =
            Start::new(roster_config, record, wall.as_nanos() as u64).map_err(Cause::from)?;
        store.write(start.record()).map_err(Cause::Write)?;
        let (&Record { cluster, epoch, .. }, first_token) = (start.record(), start.first_token());
        let (roster, opening) = start.finish(Time::now());

        let mut threads = Threads::default();
        let (control, control_inbox) = Mailbox::new()?;
        let mut shards = Vec::new();
        for (index, &core) in cores.iter().enumerate() {
            let shard_config = ShardConfig {
                index,
                shards: cores.len(),
                cluster,
                epoch,
                first_token,
                scope: config.recovery_scope,
                locks_max: config.max_locks.div_ceil(cores.len()),
                seed: random()?,
            };
            let (spin, fabric) = (config.spin, listeners.next_fabric(&config)?);
            let thread = ShardThread {
                config: shard_config,
                opening: opening.clone(),
                spin,
                fabric,
                control: control.clone(),
            };
            shards.push(thread.spawn(core, io, &mut threads)?);
        }
        let records = spawn_writer(store, control.clone(), &mut threads)?;
        Control::new(roster, listeners, control_fabric, control_inbox, shards, records)?
            .spawn(&mut threads)?;
        tracing::info!(shards = cores.len(), ?cores, io = io.name(), epoch, "started");
        Ok(Self { address, rdma_address, _threads: threads })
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
}

fn open_record(config: &ServerConfig) -> Result<(Box<dyn Store>, Record), StartError> {
    let (store, record): (Box<dyn Store>, _) = match &config.state_dir {
        Some(directory) => {
            let (store, record) = FileStore::open(directory).map_err(Cause::from)?;
            (Box::new(store), record)
        }
        None => (Box::new(Volatile), None),
    };
    let cluster = u128::from(random()?) << 64 | u128::from(random()?);
    Ok((store, record.unwrap_or(Record { cluster, ..Record::default() })))
}

/// The disk gets a thread of its own, so that it never delays a heartbeat.
fn spawn_writer(
    mut store: Box<dyn Store>,
    control: Mailbox<ToControl>,
    threads: &mut Threads,
) -> Result<mpsc::Sender<Record>, StartError> {
    let (sender, records) = mpsc::channel();
    threads.spawn("record", None, move |_| {
        for record in records {
            control.send([ToControl::Written(store.write(&record).map_err(|it| it.to_string()))]);
        }
        Ok(())
    })?;
    Ok(sender)
}

fn random() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}
