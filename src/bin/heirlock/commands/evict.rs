use heirlock::NodeId;
use heirlock::internals::wire::operator::{NodeRow, Query};

use super::options::Shared;
use super::printer::{milliseconds, print_answer};

#[derive(clap::Args)]
pub struct Args {
    /// The node whose session is to fail
    node: NodeId,

    /// Do not wait for its lease. You vouch that it is off and cannot write
    #[arg(long)]
    fenced: bool,
}

pub fn run(shared: &Shared, Args { node, fenced }: Args) -> anyhow::Result<()> {
    print_answer(shared, Query::Evict { node, fenced }, ["", ""], |row: NodeRow| {
        let outcome = match fenced {
            true => "has failed".into(),
            false => {
                format!("fails when its lease runs out, in {}", milliseconds(row.lease_left_ms))
            }
        };
        format!("node {node} (session {}) {outcome}", row.session.0)
    })
}
