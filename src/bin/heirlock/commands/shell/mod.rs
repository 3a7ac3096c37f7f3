//! `heirlock shell`: one session, driven a line at a time.
//!
//! Standard input and standard output each have a thread, so that neither can hold up the
//! heartbeats of the thread that runs the session.

mod command;
mod input;
mod listing;
mod output;
mod pending;
mod report;
mod session;

use std::time::Duration;

use heirlock::internals::doorbell::Doorbell;
use heirlock::{Backup, Config, Connection, NodeId};

use super::options::{Shared, duration};
use input::Input;
use output::Output;
use session::Session;

#[derive(clap::Args)]
#[command(after_help = command::HELP)]
pub struct Args {
    /// Join as this node [default: a temporary one]
    #[arg(long, value_name = "N")]
    node: Option<NodeId>,

    /// The node that goes first on this session's PW and EX locks if it fails
    #[arg(long, value_name = "N")]
    backup: Option<NodeId>,

    /// Declare that nothing is cached, so that a failure leaves no mark
    #[arg(long, conflicts_with = "backup")]
    write_through: bool,

    /// How long the session outlives its last heartbeat: 50ms to 60s
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "3s")]
    lease: Duration,

    /// Ask to be evicted if a recall goes unanswered for this long
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    recall_timeout: Option<Duration>,
}

impl Args {
    fn config(&self, base: Config) -> Config {
        let mut config = base.lease(self.lease).backup(match self.backup {
            Some(node) => Backup::Node(node),
            None if self.write_through => Backup::WriteThrough,
            None => Backup::None,
        });
        if let Some(node) = self.node {
            config = config.node(node);
        }
        if let Some(timeout) = self.recall_timeout {
            config = config.recall_timeout(timeout);
        }
        config
    }
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let mut connection = Connection::connect(args.config(shared.config()?))?;
    // A script gets no event that it has not asked for, and an old server has none to give.
    if !shared.json {
        let _ = connection.watch_backup();
    }
    let doorbell = Doorbell::new()?;
    let input = Input::start(doorbell.clone())?;
    let output = Output::start(shared.json, doorbell.clone())?;
    let outcome = Session::new(connection, input, &output).run(&doorbell);
    let printed = output.finish();
    outcome.and(printed.map_err(Into::into))
}
