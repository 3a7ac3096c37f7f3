use std::path::PathBuf;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use heirlock::internals::agent::{DIRECTORY_DEFAULT, DIRECTORY_VARIABLE, SOCKET_FILE};
use heirlock::{Error, NodeId};
use sd_notify::NotifyState;

use super::options::{self, Shared};
use super::{daemon, logging};
use crate::agent::{Agent, Identity, Settings, TIMEOUTS_PER_LEASE};

/// After so long, it says why it may not have joined.
const SLOW_JOIN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// This host's number, which no other may have
    #[arg(long, env = "HEIRLOCK_NODE", value_name = "N")]
    node: NodeId,

    /// How long this host's locks outlive its last heartbeat. If no server answers for most of it,
    /// the watchdog resets a host that holds any
    #[arg(long, env = "HEIRLOCK_LEASE", value_name = "DURATION", default_value = "60s")]
    #[arg(value_parser = options::duration)]
    lease: Duration,

    /// The device that resets this host before its locks can go to another
    #[arg(long, env = "HEIRLOCK_WATCHDOG", value_name = "FILE", default_value = "/dev/watchdog")]
    watchdog: PathBuf,

    /// Use no watchdog. A host that is cut off then goes on writing beside the next holder
    #[arg(long, env = "HEIRLOCK_NO_WATCHDOG", value_parser = clap::builder::BoolishValueParser::new())]
    no_watchdog: bool,

    /// Where its socket and its journal are. It must outlast a restart of the agent
    #[arg(long, env = DIRECTORY_VARIABLE, value_name = "DIR", default_value = DIRECTORY_DEFAULT)]
    agent_dir: PathBuf,

    #[command(flatten)]
    log: logging::Args,
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let misuse = |message: String| Err(Error::Config(message).into());
    let watchdog = Some(args.watchdog).filter(|_| !args.no_watchdog);
    if watchdog.is_some() && args.lease.as_secs() < TIMEOUTS_PER_LEASE.into() {
        return misuse(format!("a watchdog needs a --lease of {TIMEOUTS_PER_LEASE}s or more"));
    }
    if let Some(path) = watchdog.as_ref().filter(|path| !path.exists()) {
        return misuse(format!(
            "there is no watchdog {path:?}; load its driver or `softdog`, or pass --no-watchdog if \
             something else fences this host"
        ));
    }
    let keys = shared.keys()?;
    let config = keys.iter().cloned().fold(shared.config()?, heirlock::Config::keys);
    let (space, lease_ms) = (shared.space.to_string(), args.lease.as_millis().try_into()?);
    let identity = Identity { node: args.node, space, lease_ms };
    let socket = args.agent_dir.join(SOCKET_FILE);

    let mut stop = pin!(daemon::stop_signal(keys)?.fuse());
    let _logs = logging::start(&args.log);
    daemon::allow_all_descriptors()?;
    if watchdog.is_none() {
        tracing::warn!("there is no watchdog, so nothing stops this host when its locks move");
    }
    let config = config.program("heirlock-agent");
    let mut agent =
        Agent::start(Settings { config, identity, directory: args.agent_dir, watchdog })?;
    let (mut is_announced, mut is_stopping) = (false, false);
    let mut started_at = Some(Instant::now());
    while !is_stopping || agent.in_use() > 0 {
        if agent.is_ready() && !std::mem::replace(&mut is_announced, true) {
            daemon::notify_systemd(NotifyState::Ready);
            daemon::announce(&format!("unix://{}", socket.display()));
        }
        if !is_announced && started_at.take_if(|it| it.elapsed() >= SLOW_JOIN).is_some() {
            tracing::warn!(
                node = args.node,
                "not in the cluster yet: either no server has answered, or this node has another \
                 session, whose lease must end first; `heirlock nodes` shows whose that is"
            );
        }
        agent.turn()?;
        if stop.as_mut().now_or_never().is_some() {
            is_stopping = true;
            if let resources @ 1.. = agent.in_use() {
                tracing::warn!(resources, "locks are in use; it will stop when they are released");
            }
        }
    }
    tracing::info!("stopping, with no lock in use");
    agent.stop()
}
