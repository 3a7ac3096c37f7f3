use std::time::Duration;

use heirlock::internals::auth::Scope;
use heirlock::{Error, NodeId};

use super::options::{self, Shared};
use super::{daemon, logging};
use crate::reference::node::Settings;
use crate::reference::peer::Peer;
use crate::reference::{self, STRIPE_BYTES};

#[derive(clap::Args)]
pub struct Args {
    /// This node's number
    #[arg(long, value_name = "N")]
    node: NodeId,

    /// The store
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7430", value_parser = address)]
    store: String,

    /// Where to export the volume over NBD; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10809")]
    nbd_listen: String,

    /// Where to take other nodes' copies, as their backup
    #[arg(long, value_name = "ADDR")]
    mirror_listen: Option<String>,

    /// The backup node and its --mirror-listen. Without one, writes go straight to the store
    #[arg(long, value_name = "N@ADDR", value_parser = backup)]
    backup: Option<(NodeId, String)>,

    /// How long the session outlives its last heartbeat
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = options::duration)]
    lease: Duration,

    /// How often dirty stripes are flushed in the background
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = options::duration)]
    flush_interval: Duration,

    /// Memory for cached stripes, of which half may be dirty
    #[arg(long, value_name = "BYTES", default_value = "256MiB", value_parser = options::size)]
    cache_size: u64,

    /// As a backup, keep copies but never claim. It loses data, which is what the demo shows
    #[arg(long, hide = true)]
    no_claim: bool,

    /// Export NBD, or mirror with no key, beyond loopback. Anyone who can connect can write the volume
    #[arg(long)]
    insecure: bool,

    #[command(flatten)]
    log: logging::Args,
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let misuse = |message: &str| Err(Error::Config(message.into()).into());
    if args.backup.as_ref().is_some_and(|(backup, _)| *backup == args.node) {
        return misuse("a node keeps its copies in memory, so --backup must name another");
    }
    if args.cache_size < 2 * STRIPE_BYTES as u64 {
        return misuse("--cache-size must be at least 128KiB");
    }
    if !(Duration::from_millis(1)..=Duration::from_secs(1 << 32)).contains(&args.flush_interval) {
        return misuse("--flush-interval must be from 1ms to 100years");
    }
    let keys = shared.keys_for(Scope::Volume)?;
    let is_mirror_guarded = args.insecure || keys.is_some();
    let settings = Settings {
        servers: shared.server.clone(),
        keys: keys.clone(),
        node: args.node,
        lease: args.lease,
        store: args.store,
        backup: args.backup.map(|(node, address)| (node, Peer::new(address))),
        flush_interval: args.flush_interval,
        cache_bytes: args.cache_size,
        claims: !args.no_claim,
    };
    let stop = daemon::stop_signal(keys)?;
    let _logs = logging::start(&args.log);
    let nbd = daemon::listen("nbd", &args.nbd_listen, "--nbd-listen", args.insecure)?;
    let mirror = args
        .mirror_listen
        .map(|address| daemon::listen("tcp", &address, "--mirror-listen", is_mirror_guarded));
    reference::run(reference::node::run(settings, nbd, mirror.transpose()?, stop))
}

/// A name need not resolve yet, just as nothing need listen there yet.
fn address(text: &str) -> Result<String, String> {
    let address = text.strip_prefix("tcp://").unwrap_or(text);
    match address.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(address.into())
        }
        _ => Err("it lacks a host or a valid port; write it as HOST:PORT".into()),
    }
}

fn backup(text: &str) -> Result<(NodeId, String), String> {
    let parts = text
        .split_once('@')
        .and_then(|(node, rest)| Some((node.parse().ok().filter(|&it| it > 0)?, rest)));
    let (node, rest) =
        parts.ok_or("write it as a node number, @ and an address, as in 2@127.0.0.1:7442")?;
    Ok((node, address(rest)?))
}
