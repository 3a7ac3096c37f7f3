//! `heirlock serve`

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use heirlock::server::{Io, RecoveryScope, Server, ServerConfig};

use super::{daemon, etcd, logging, options};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen; port 0 picks a free one
    #[arg(long, env = "HEIRLOCK_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7420")]
    listen: String,

    /// Also listen for RDMA, on the address of an RDMA device's interface
    #[arg(long, env = "HEIRLOCK_RDMA_LISTEN", value_name = "ADDR")]
    rdma_listen: Option<String>,

    /// Accept that anyone who can reach the RDMA listener can take locks and evict nodes
    #[arg(long, env = "HEIRLOCK_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,

    /// Where to keep the record [default: $XDG_STATE_HOME/heirlock or ~/.local/state/heirlock]
    #[arg(long, env = "HEIRLOCK_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// How many shards to run [default: one per core in --cores, else half the cores, up to 8]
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

    /// How many locks may exist; each shard gets an equal part [default: 50000000]
    #[arg(long, env = "HEIRLOCK_MAX_LOCKS", value_name = "N")]
    max_locks: Option<usize>,

    #[command(flatten)]
    log: logging::Args,

    #[command(flatten)]
    etcd: etcd::Flags,

    /// Where standbys are to send this server's clients [default: where it listens]
    #[arg(long, env = "HEIRLOCK_ADVERTISE", value_name = "URL[,URL…]", requires = "etcd")]
    advertise: Option<String>,
}

#[derive(Clone)]
struct Cores(Vec<usize>);

#[derive(Clone)]
struct Period(Option<Duration>);

pub fn run(args: Args) -> anyhow::Result<()> {
    let stop = daemon::stop_signal()?;
    let _logs = logging::start(&args.log);
    let server = Server::start(args.into_config()?)?;
    [server.url()].into_iter().chain(server.rdma_url()).for_each(|url| daemon::announce(&url));
    super::systemd::notify_ready();
    pollster::block_on(stop);
    super::systemd::notify_stopping();
    drop(server);
    tracing::info!("stopped");
    Ok(())
}

impl Args {
    fn into_config(self) -> anyhow::Result<ServerConfig> {
        let mut config = ServerConfig::new()
            .listen(self.listen.strip_prefix("tcp://").unwrap_or(&self.listen))
            .insecure(self.insecure)
            .io(self.io)
            .recovery_scope(self.recovery_scope)
            .full_period(self.full_period);
        config = match (self.etcd.into_config()?, self.state_dir) {
            (Some(etcd), Some(directory)) => config.etcd(etcd).state_dir(directory),
            (Some(etcd), None) => config.etcd(etcd),
            (None, directory) => config.state_dir(options::state_dir(directory)?),
        };
        if let Some(urls) = self.advertise {
            config = config.advertise(urls);
        }
        if let Some(address) = &self.rdma_listen {
            config = config.rdma_listen(address.strip_prefix("rdma://").unwrap_or(address));
        }
        if let Some(shards) = self.shards {
            config = config.shards(shards);
        }
        if let Some(Cores(cores)) = self.cores {
            config = config.cores(cores);
        }
        if let Some(spin) = self.spin {
            config = config.spin(spin);
        }
        if let Some(Period(period)) = self.recovery_period {
            config = config.recovery_period(period);
        }
        if let Some(max_locks) = self.max_locks {
            config = config.max_locks(max_locks);
        }
        Ok(config)
    }
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name))
        .map(|chosen| choices.iter().find(|(name, _)| *name == chosen).expect("clap checked it").1)
}

fn period(text: &str) -> Result<Period, String> {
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
