//! `heirlock serve`

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use heirlock::server::{Io, RecoveryScope, Server, ServerConfig, share_one_arena_if_capped};
use sd_notify::NotifyState;

use super::options::{self, Shared};
use super::{daemon, etcd, logging};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen; port 0 picks a free one
    #[arg(long, env = "HEIRLOCK_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7420")]
    listen: String,

    /// Also listen for RDMA, on the address of an RDMA device's interface
    #[arg(long, env = "HEIRLOCK_RDMA_LISTEN", value_name = "ADDR")]
    rdma_listen: Option<String>,

    /// Also listen on a Unix socket, for clients on this host. The umask decides who may connect
    #[arg(long, env = "HEIRLOCK_UNIX_LISTEN", value_name = "PATH")]
    unix_listen: Option<String>,

    /// Serve /metrics, /healthz, /readyz and /activez over HTTP
    #[arg(long, env = "HEIRLOCK_METRICS_LISTEN", value_name = "ADDR")]
    metrics_listen: Option<String>,

    /// Listen beyond loopback with no key. Anyone who can connect can take locks and evict nodes
    #[arg(long, env = "HEIRLOCK_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,

    /// Where to keep the record [default: $XDG_STATE_HOME/heirlock or ~/.local/state/heirlock]
    #[arg(long, env = "HEIRLOCK_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// How many shards to run [default: one per core in --cores, else half the usable cores, up to 8]
    #[arg(long, env = "HEIRLOCK_SHARDS", value_name = "N")]
    shards: Option<usize>,

    /// The cores to pin the shards to, such as 2,4-7
    #[arg(long, env = "HEIRLOCK_CORES", value_name = "LIST", value_parser = cores)]
    cores: Option<Cores>,

    /// How long a shard spins after a request before it sleeps; 0 never spins [default: 200us]
    #[arg(long, env = "HEIRLOCK_SPIN", value_name = "DURATION", value_parser = options::duration)]
    spin: Option<Duration>,

    /// What drives the shards' sockets; auto is io_uring where it is allowed
    #[arg(long, env = "HEIRLOCK_IO", default_value = "auto")]
    #[arg(value_parser = one_of(&[("auto", Io::Auto), ("uring", Io::Uring), ("epoll", Io::Epoll)]))]
    io: Io,

    /// How long a failed node's backup goes first [default: 8s]
    #[arg(long, env = "HEIRLOCK_RECOVERY_PERIOD", value_name = "DURATION|unlimited")]
    #[arg(value_parser = period)]
    recovery_period: Option<Period>,

    /// What waits for a recovery: the locks that the failed node held, or all of them
    #[arg(long, env = "HEIRLOCK_RECOVERY_SCOPE", value_name = "SCOPE", default_value = "held")]
    #[arg(value_parser = one_of(&[("held", RecoveryScope::Held), ("shard", RecoveryScope::Shard)]))]
    recovery_scope: RecoveryScope,

    /// Keep a recovery open for its whole period, even once the backup is done
    #[arg(long, env = "HEIRLOCK_FULL_PERIOD", value_parser = BoolishValueParser::new())]
    full_period: bool,

    /// The longest lease that a session may join with: 50ms to 60s [default: 60s]
    #[arg(long, env = "HEIRLOCK_MAX_LEASE", value_name = "DURATION")]
    #[arg(value_parser = options::duration)]
    max_lease: Option<Duration>,

    /// How many locks may exist; each shard gets an equal part [default: 50000000]
    #[arg(long, env = "HEIRLOCK_MAX_LOCKS", value_name = "N")]
    max_locks: Option<usize>,

    /// How much memory locks may take, such as 4GiB; each shard gets an equal part [default: 3/4
    /// of what the cgroup, ulimit or the machine leaves]
    #[arg(long, env = "HEIRLOCK_MAX_MEMORY", value_name = "BYTES", value_parser = options::size)]
    max_memory: Option<u64>,

    /// How many locks one session may hold or ask for [default: 33554432]
    #[arg(long, env = "HEIRLOCK_MAX_LOCKS_PER_SESSION", value_name = "N")]
    max_locks_per_session: Option<usize>,

    /// How many requests may wait [default: 8388608]
    #[arg(long, env = "HEIRLOCK_MAX_WAITING", value_name = "N")]
    max_waiting: Option<usize>,

    /// How many requests of one session may wait [default: 4194304]
    #[arg(long, env = "HEIRLOCK_MAX_WAITING_PER_SESSION", value_name = "N")]
    max_waiting_per_session: Option<usize>,

    #[command(flatten)]
    log: logging::Args,

    #[command(flatten)]
    etcd: etcd::Flags,

    /// Where standbys are to send this server's clients [default: where it listens]
    #[arg(long, env = "HEIRLOCK_ADVERTISE", value_name = "URL[,URL…]", requires = "etcd")]
    advertise: Option<String>,

    /// Keep a standby's copy of the locks in step, so that it takes over from a dead server with
    /// no grace. Each grant waits for the standby
    #[arg(long, env = "HEIRLOCK_REPLICATE", value_parser = BoolishValueParser::new())]
    replicate: bool,
}

#[derive(Clone)]
struct Cores(Vec<usize>);

#[derive(Clone)]
pub struct Period(pub Option<Duration>);

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    share_one_arena_if_capped();
    let keys = shared.keys_in(heirlock::internals::model::SpaceName::DEFAULT)?;
    let stop = daemon::stop_signal(keys.clone())?;
    let _logs = logging::start(&args.log);
    daemon::allow_all_descriptors()?;
    let config = args.into_config()?.encryption(shared.encryption.choice()?);
    let server = Server::start(set(config, keys, ServerConfig::keys))?;
    let urls = [Some(server.url()), server.rdma_url(), server.unix_url(), server.metrics_url()];
    urls.iter().flatten().for_each(|url| daemon::announce(url));
    // A standby is ready too: it may never be elected, and systemd would kill it for starting slowly.
    daemon::notify_systemd(NotifyState::Ready);
    pollster::block_on(stop);
    daemon::notify_systemd(NotifyState::Stopping);
    server.stop();
    tracing::info!("stopped");
    Ok(())
}

/// Without `NOTIFY_SOCKET` it does nothing.
impl Args {
    fn into_config(self) -> anyhow::Result<ServerConfig> {
        let mut config = ServerConfig::new()
            .listen(self.listen.strip_prefix("tcp://").unwrap_or(&self.listen))
            .insecure(self.insecure)
            .replicate(self.replicate)
            .io(self.io)
            .recovery_scope(self.recovery_scope)
            .full_period(self.full_period);
        config = match (self.etcd.into_config(), self.state_dir) {
            (Some(etcd), Some(directory)) => config.etcd(etcd).state_dir(directory),
            (Some(etcd), None) => config.etcd(etcd),
            (None, directory) => config.state_dir(options::state_dir(directory)?),
        };
        let bare = |url: String, scheme| url.trim_start_matches(scheme).to_owned();
        let rdma = self.rdma_listen.map(|url| bare(url, "rdma://"));
        let unix = self.unix_listen.map(|url| bare(bare(url, "unix://"), "unix:"));
        let metrics = self.metrics_listen.map(|url| bare(url, "http://"));
        config = set(config, rdma, ServerConfig::rdma_listen);
        config = set(config, unix, ServerConfig::unix_listen);
        config = set(config, metrics, ServerConfig::metrics_listen);
        config = set(config, self.advertise, ServerConfig::advertise);
        config = set(config, self.shards, ServerConfig::shards);
        config = set(config, self.cores.map(|it| it.0), ServerConfig::cores);
        config = set(config, self.spin, ServerConfig::spin);
        config = set(config, self.recovery_period.map(|it| it.0), ServerConfig::recovery_period);
        config = set(config, self.max_lease, ServerConfig::max_lease);
        config = set(config, self.max_locks, ServerConfig::max_locks);
        let memory = self.max_memory.map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        config = set(config, memory, ServerConfig::max_memory);
        config = set(config, self.max_locks_per_session, ServerConfig::max_locks_per_session);
        config = set(config, self.max_waiting, ServerConfig::max_waiting);
        Ok(set(config, self.max_waiting_per_session, ServerConfig::max_waiting_per_session))
    }
}

/// Leaves the library's default where no flag is given.
fn set<T>(
    config: ServerConfig,
    value: Option<T>,
    setter: impl FnMut(ServerConfig, T) -> ServerConfig,
) -> ServerConfig {
    value.into_iter().fold(config, setter)
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name))
        .map(|chosen| choices.iter().find(|(name, _)| *name == chosen).expect("clap checked it").1)
}

pub fn period(text: &str) -> Result<Period, String> {
    if text.eq_ignore_ascii_case("unlimited") {
        return Ok(Period(None));
    }
    options::duration(text).map(Some).map(Period).map_err(|error| format!("{error}, or unlimited"))
}

fn cores(list: &str) -> Result<Cores, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let [first, last] =
            [first, last].map(|text| text.trim().parse::<u16>().ok().map(usize::from));
        Some(first?..=last?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
    let ranges = ranges.ok_or("write core numbers and ranges with commas between, as in 2,4-7")?;
    Ok(Cores(ranges.into_iter().flatten().collect()))
}
