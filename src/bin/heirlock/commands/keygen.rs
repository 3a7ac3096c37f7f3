use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use heirlock::internals::auth::{Key, Scope};
use heirlock::internals::model::TEMPORARY_NODES;
use heirlock::internals::model::limits::KEYS_MAX;
use heirlock::{Error, NodeId};

use super::options::Shared;

#[derive(clap::Args)]
#[command(
    after_help = "Without a flag that names a key, it makes a new cluster key. Otherwise it \
    derives those named from each cluster key in --key-file. With --space they are that space's, \
    and with no flag that names one it is the space's own cluster key, which gives all the rest. \
    `default` has none but the servers' own."
)]
pub struct Args {
    /// The key of this node. May be repeated
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..TEMPORARY_NODES.into()))]
    node: Vec<NodeId>,

    /// The key of sessions that name no node, such as those of `run` and `bench`
    #[arg(long)]
    temporary: bool,

    /// The key of `status`, `top`, `evict` and the other operator's commands
    #[arg(long)]
    operator: bool,

    /// The key that can look, with `status`, `top`, `locks` and the like, and cannot order
    #[arg(long)]
    observer: bool,

    /// The key that `store` and `cache-node` show each other
    #[arg(long)]
    volume: bool,

    /// Write a new file that only its owner can read [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// A `HEIRLOCK_SPACE` that is left over must not turn a new key into one that follows from the old.
pub fn run(shared: &Shared, args: Args, has_space_flag: bool) -> anyhow::Result<()> {
    let flags = [
        (args.temporary, Scope::Temporary),
        (args.operator, Scope::Operator),
        (args.observer, Scope::Observer),
        (args.volume, Scope::Volume),
    ];
    let flagged = flags.into_iter().filter_map(|(is_set, scope)| is_set.then_some(scope));
    let scopes: Vec<_> = args.node.into_iter().map(Scope::Node).chain(flagged).collect();
    let keys = match scopes[..] {
        [] if !has_space_flag => vec![Key::generate()],
        [] if shared.space.is_default() => bail!(Error::Config(
            "the cluster key of `default` is the servers' own, and opens every space; name a key, \
             such as --node N"
                .into()
        )),
        [] => derive(shared, &[Scope::Cluster])?,
        _ => derive(shared, &scopes)?,
    };
    let lines = keys.iter().map(Key::reveal);
    match args.output {
        Some(path) => create(&path, &lines.map(|line| line + "\n").collect::<String>())
            .with_context(|| format!("cannot create {path:?}; name a new file with --output")),
        None => lines
            .map(|key| if shared.json { serde_json::json!({"key": key}).to_string() } else { key })
            .try_for_each(|line| Ok(writeln!(io::stdout(), "{line}")?)),
    }
}

fn derive(shared: &Shared, scopes: &[Scope]) -> Result<Vec<Key>, Error> {
    let misuse = |message: &str| Error::Config(message.into());
    let cluster = shared.keys_for(Scope::Cluster)?;
    let cluster = cluster.ok_or(misuse("name the cluster key to derive from with --key-file"))?;
    let keys: Vec<_> = scopes.iter().flat_map(|scope| scope.keys(&cluster)).collect();
    if keys.len() > KEYS_MAX {
        return Err(misuse(&format!(
            "a file holds at most {KEYS_MAX} keys; make one for each node"
        )));
    }
    Ok(keys)
}

fn create(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
