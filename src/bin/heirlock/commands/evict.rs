//! `evict`, and `admit`, which lifts its ban.

use heirlock::NodeId;
use heirlock::internals::wire::operator::{BanRow, NodeRow, Query};

use super::operator::Operator;
use super::options::Shared;
use super::printer::{Printer, milliseconds, print_answer};

#[derive(clap::Args)]
pub struct Args {
    /// The node whose session is to fail
    node: NodeId,

    /// Do not wait for its lease. You vouch that it is off and cannot write
    #[arg(long)]
    fenced: bool,

    /// Keep it out until `heirlock admit`, whether or not it has a session now
    #[arg(long)]
    ban: bool,
}

#[derive(clap::Args)]
pub struct AdmitArgs {
    /// The node that may join again
    node: NodeId,
}

pub fn run(shared: &Shared, Args { node, fenced, ban }: Args) -> anyhow::Result<()> {
    let (mut control, mut printer) = (Operator::connect(shared)?, Printer::new(shared));
    let describe = |row: NodeRow| {
        let outcome = match fenced {
            true => "has failed".into(),
            false => {
                format!("fails when its lease runs out, in {}", milliseconds(row.lease_left_ms))
            }
        };
        format!("node {node} (session {}) {outcome}", row.session.0)
    };
    if ban {
        control.ask(Query::Ban { node }, |json| printer.row(json, "", describe_ban))?;
    }
    let evicted = match control.rows::<NodeRow>(Query::Evict { node, fenced }) {
        Err(_) if ban && !has_session(&mut control, node)? => Vec::new(),
        evicted => evicted?,
    };
    evicted.into_iter().try_for_each(|row| printer.value(row, "", describe))?;
    printer.finish("")
}

fn has_session(control: &mut Operator, node: NodeId) -> anyhow::Result<bool> {
    Ok(control.rows::<NodeRow>(Query::Nodes)?.iter().any(|it| it.node == node))
}

pub fn admit(shared: &Shared, AdmitArgs { node }: AdmitArgs) -> anyhow::Result<()> {
    print_answer(shared, Query::Admit { node }, ["", ""], describe_ban)
}

fn describe_ban(BanRow { node, banned }: BanRow) -> String {
    match banned {
        true => format!("node {node} is banned until `heirlock admit {node}`"),
        false => format!("node {node} may join"),
    }
}
