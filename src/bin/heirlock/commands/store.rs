use std::path::PathBuf;

use heirlock::internals::auth::Scope;

use super::options::{self, Shared};
use super::{daemon, logging};
use crate::reference::{self, store::Store};

#[derive(clap::Args)]
pub struct Args {
    /// The volume, as a raw image. Its tokens are kept beside it, in FILE.tokens
    #[arg(long)]
    file: PathBuf,

    /// The size of a new volume, such as 1073741824 or 1GiB
    #[arg(long, value_name = "BYTES", value_parser = options::size)]
    size: Option<u64>,

    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7430")]
    listen: String,

    /// Where to serve /metrics, /healthz and /readyz over HTTP
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<String>,

    /// Listen beyond loopback with no key. Anyone who can connect can read and write the volume
    #[arg(long)]
    insecure: bool,

    #[command(flatten)]
    log: logging::Args,
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let keys = shared.keys_for(Scope::Volume)?;
    let stop = daemon::stop_signal(keys.clone())?;
    let _logs = logging::start(&args.log);
    reference::run(async {
        let store = Store::open(&args.file, args.size)?;
        let listener =
            daemon::listen("tcp", &args.listen, "--listen", args.insecure || keys.is_some())?;
        let metrics = daemon::listen_for_metrics(args.metrics_listen.as_deref())?;
        // Whatever has been answered is durable, so there is nothing to finish.
        tokio::select! {
            served = store.serve(listener, metrics, keys) => Ok(served?),
            () = stop => Ok(()),
        }
    })
}
