//! The command line: one file per command.

mod agent;
mod bench;
mod cache_node;
mod completions;
mod daemon;
mod deadlocks;
mod demo;
mod doctor;
mod drain;
mod encryption;
mod etcd;
mod evict;
mod keygen;
mod locks;
mod logging;
mod manual;
mod marks;
mod nodes;
mod operator;
mod options;
mod places;
mod printer;
mod ranges;
mod record;
mod recovery;
mod run;
mod serve;
mod shell;
mod space;
mod status;
mod steward;
mod store;
mod top;
mod visitor;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// A lock server for storage clusters, where a failed node's backup goes first.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    shared: options::Shared,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Kill a cache node, and watch its backup save its data
    Demo,
    /// Run the lock server
    Serve(Box<serve::Args>),
    /// Drive one session a line at a time, by hand or from a pipe
    Shell(shell::Args),
    /// Run a command while holding locks, like flock(1) for a cluster
    Run(run::Args),
    /// Hold this host's locks for LVM and other users of libdlm, and fence it
    Agent(agent::Args),
    /// Show the server's totals
    Status,
    /// Check the cluster and this host for what would hurt later
    Doctor,
    /// Watch shards, nodes, contended locks and recoveries
    Top(top::Args),
    /// List the live sessions
    Nodes,
    /// Show who holds and who waits for one lock, or all
    Locks(locks::Args),
    /// Show each cycle of sessions that wait for each other, with its locks
    Deadlocks,
    /// Make a node's session fail
    Evict(evict::Args),
    /// Let a banned node join again
    Admit(evict::AdmitArgs),
    /// Look at and decide about failed sessions
    #[command(subcommand)]
    Recovery(recovery::Action),
    /// Look at and clear the marks on locks whose data may be incomplete
    #[command(subcommand)]
    Marks(marks::Action),
    /// Make, change, list and move spaces, each of which is a cluster of its own
    #[command(subcommand)]
    Space(space::Action),
    /// Move every space off a server, and keep others from coming
    Drain(drain::Args),
    /// Make a cluster key, or derive other keys from one
    Keygen(keygen::Args),
    /// Move a stopped server's records, of all spaces, from their files into etcd
    Migrate(etcd::MigrateArgs),
    /// Tell the next server what has been done to its record
    #[command(subcommand)]
    Record(Box<record::Action>),
    /// Measure a server's throughput and latency
    Bench(bench::Args),
    /// Run the reference block store, which fences
    Store(store::Args),
    /// Run a reference cache node, which exports the store over NBD
    CacheNode(cache_node::Args),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
    /// Print the manual page, as roff; read it with `heirlock manual | man -l -`
    Manual,
}

/// Runs the command that the arguments name. Exits with 0, 1 for a failure, or 2 for bad usage.
pub fn run() -> ExitCode {
    let matches = Cli::command().get_matches();
    let Cli { shared, command } = Cli::from_arg_matches(&matches).unwrap_or_else(|it| it.exit());
    let is_given = |flag: &str| matches.value_source(flag) == Some(ValueSource::CommandLine);
    let has_space_flag = is_given("space");
    let outcome = match command {
        // Ignored, a flag would pass for a guard. A variable may be meant for other commands.
        Command::Demo | Command::Serve(_) | Command::Migrate(_) | Command::Record(_)
            if has_space_flag || is_given("cluster") =>
        {
            let name = matches.subcommand_name().expect("there is a command");
            Err(heirlock::Error::Config(match has_space_flag {
                true => format!("`{name}` cannot be held to one space; leave --space out"),
                false => format!("`{name}` does not check the cluster's id; leave --cluster out"),
            })
            .into())
        }
        Command::Demo => demo::run(&shared),
        Command::Store(args) => store::run(&shared, args),
        Command::CacheNode(args) => cache_node::run(&shared, args),
        Command::Serve(args) => serve::run(&shared, *args),
        Command::Shell(args) => shell::run(&shared, args),
        Command::Run(args) => match run::run(&shared, args) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Agent(args) => agent::run(&shared, args),
        Command::Status => status::run(&shared),
        Command::Doctor => doctor::run(&shared),
        Command::Top(args) => top::run(shared, args),
        Command::Nodes => nodes::run(&shared),
        Command::Locks(args) => locks::run(&shared, args),
        Command::Deadlocks => deadlocks::run(&shared),
        Command::Evict(args) => evict::run(&shared, args),
        Command::Admit(args) => evict::admit(&shared, args),
        Command::Recovery(action) => recovery::run(&shared, action),
        Command::Marks(action) => marks::run(&shared, action),
        Command::Space(action) => space::run(&shared, action),
        Command::Drain(args) => drain::run(&shared, args),
        Command::Keygen(args) => keygen::run(&shared, args, has_space_flag),
        Command::Migrate(args) => etcd::migrate(args),
        Command::Record(action) => record::run(*action),
        Command::Bench(args) => bench::run(&shared, args),
        Command::Completions(args) => completions::run(args),
        Command::Manual => manual::run(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever read our output has seen enough, as in `heirlock locks | head`.
    if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("heirlock: {}", crate::remedies::explain(&error));
    let is_usage = matches!(error.downcast_ref(), Some(heirlock::Error::Config(_)))
        || error.downcast_ref().is_some_and(heirlock::server::StartError::is_config);
    ExitCode::from(if is_usage { 2 } else { 1 })
}
