use std::time::Duration;

use heirlock::internals::auth::Scope;
use heirlock::{Error, NodeId};

use super::options::{self, Shared};
use super::{daemon, logging};
use crate::reference::node::{BackupChoice, FlushTo, Listeners, Settings};
use crate::reference::peer::Peer;
use crate::reference::{self, STRIPE_BYTES};

/// With the volume's id and an address, it must fit what a session may publish.
const DOMAIN_BYTES_MAX: usize = 64;
const ADVERTISED_BYTES_MAX: usize = 128;

#[derive(Clone)]
enum Backup {
    Auto,
    Node(NodeId, String),
}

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

    /// Where other nodes find that port, if not at its own address
    #[arg(long, value_name = "ADDR", value_parser = advertised, requires = "mirror_listen")]
    mirror_advertise: Option<String>,

    /// `auto`, or the backup node and its --mirror-listen. Without one, writes go straight to the store
    #[arg(long, value_name = "auto|N@ADDR", value_parser = backup)]
    backup: Option<Backup>,

    /// What may fail together with this node, such as its rack. `--backup auto` prefers a node in
    /// another [default: the host's name]
    #[arg(long, value_name = "NAME", value_parser = domain)]
    domain: Option<String>,

    /// Where writes must be for a flush, or a write with FUA, to be answered
    #[arg(long, value_name = "PLACE", value_enum, default_value = "store")]
    flush_to: FlushTo,

    /// Where to serve /metrics, /healthz and /readyz over HTTP
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<String>,

    /// How long the session outlives its last heartbeat
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = options::duration)]
    lease: Duration,

    /// How often dirty stripes are flushed in the background
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = options::duration)]
    flush_interval: Duration,

    /// Memory for the cache, of which half may be unflushed
    #[arg(long, value_name = "BYTES", default_value = "256MiB", value_parser = options::size)]
    cache_size: u64,

    /// How long it stays awake after a write, its own or a primary's; 0 never spins
    #[arg(long, value_name = "DURATION", default_value = "200us", value_parser = options::duration)]
    spin: Duration,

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
    if matches!(args.backup, Some(Backup::Node(backup, _)) if backup == args.node) {
        return misuse("a node keeps its copies in memory, so --backup must name another");
    }
    if args.cache_size < 2 * STRIPE_BYTES as u64 {
        return misuse("--cache-size must be at least 128KiB");
    }
    if !(Duration::from_millis(1)..=Duration::from_secs(1 << 32)).contains(&args.flush_interval) {
        return misuse("--flush-interval must be from 1ms to 100years");
    }
    if args.spin > Duration::from_secs(1) {
        return misuse("--spin must be at most 1s");
    }
    let keys = shared.keys_for(Scope::Volume)?;
    let is_mirror_guarded = args.insecure || keys.is_some();
    let is_auto = matches!(args.backup, Some(Backup::Auto));
    if is_auto && args.mirror_listen.is_none() {
        return misuse(
            "with --backup auto the nodes back each other up, so give it a --mirror-listen",
        );
    }
    if args.mirror_advertise.as_ref().is_some_and(|it| it.len() > ADVERTISED_BYTES_MAX) {
        return misuse("--mirror-advertise may have 128 bytes at most");
    }
    let stop = daemon::stop_signal(keys.clone())?;
    let _logs = logging::start(&args.log);
    let nbd = daemon::listen("nbd", &args.nbd_listen, "--nbd-listen", args.insecure)?;
    let mirror = args
        .mirror_listen
        .map(|address| daemon::listen("tcp", &address, "--mirror-listen", is_mirror_guarded))
        .transpose()?;
    let bound = mirror.as_ref().map(|it| it.local_addr()).transpose()?;
    let bound = bound.filter(|it| !it.ip().is_unspecified()).map(|it| it.to_string());
    let mirror_address = args.mirror_advertise.or(bound).unwrap_or_default();
    if is_auto && mirror_address.is_empty() {
        return misuse(
            "other nodes cannot find a --mirror-listen on every address; add --mirror-advertise",
        );
    }
    let metrics = daemon::listen_for_metrics(args.metrics_listen.as_deref())?;
    let host = || rustix::system::uname().nodename().to_bytes().escape_ascii().to_string();
    let settings = Settings {
        config: keys.iter().cloned().fold(shared.config()?, heirlock::Config::keys),
        keys,
        node: args.node,
        lease: args.lease,
        store: args.store,
        backup: match args.backup {
            None => BackupChoice::None,
            Some(Backup::Auto) => BackupChoice::Auto,
            Some(Backup::Node(node, address)) => {
                BackupChoice::Fixed(node, Peer::new(address).into())
            }
        },
        domain: args.domain.unwrap_or_else(host),
        mirror_address,
        flush_interval: args.flush_interval,
        flush_to: args.flush_to,
        cache_bytes: args.cache_size.try_into()?,
        spin: args.spin,
        claims: !args.no_claim,
    };
    reference::run(reference::node::run(settings, Listeners { nbd, mirror, metrics }, stop))
}

fn domain(text: &str) -> Result<String, String> {
    match (1..=DOMAIN_BYTES_MAX).contains(&text.len()) && !text.contains(char::is_control) {
        true => Ok(text.into()),
        false => Err(format!("write 1 to {DOMAIN_BYTES_MAX} bytes, with no control character")),
    }
}

/// A name need not resolve yet, just as nothing need listen there yet.
fn address(text: &str) -> Result<String, String> {
    let address = text.strip_prefix("tcp://").unwrap_or(text);
    match address.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty()
                && !host.contains(|it: char| it.is_whitespace() || "/,;".contains(it))
                && port.parse::<u16>().is_ok() =>
        {
            Ok(address.into())
        }
        _ => Err("it lacks a host or a valid port; write it as HOST:PORT".into()),
    }
}

fn advertised(text: &str) -> Result<String, String> {
    match address(text)? {
        address if address.ends_with(":0") => Err("no node can dial port 0".into()),
        address => Ok(address),
    }
}

fn backup(text: &str) -> Result<Backup, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Backup::Auto);
    }
    let parts = text
        .split_once('@')
        .and_then(|(node, rest)| Some((node.parse().ok().filter(|&it| it > 0)?, rest)));
    let (node, rest) = parts
        .ok_or("write it as auto, or as a node number, @ and an address, as in 2@127.0.0.1:7442")?;
    Ok(Backup::Node(node, address(rest)?))
}
