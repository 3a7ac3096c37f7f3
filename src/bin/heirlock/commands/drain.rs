//! `heirlock drain`

use anyhow::ensure;
use heirlock::internals::wire::operator::Text;
use heirlock::internals::wire::spaces::{SpaceQuery, SpaceRow};

use super::options::Shared;
use super::space::table;
use super::steward::Steward;
use super::visitor::Visitor;

#[derive(clap::Args)]
pub struct Args {
    /// A URL or HOST:PORT that the server advertises
    #[arg(value_name = "SERVER")]
    target: String,

    /// Let it take spaces again. `heirlock space balance` brings some back
    #[arg(long)]
    cancel: bool,
}

pub fn run(shared: &Shared, Args { target, cancel }: Args) -> anyhow::Result<()> {
    let (mut steward, before) = Steward::connect(shared, Visitor::manager(shared)?)?;
    let server = before.resolve(&target)?;
    let layout = steward.ask(SpaceQuery::Drain { server: Text(server), draining: !cancel })?;
    if cancel {
        return table::print(shared, &layout, [], &format!("{server} may take spaces"));
    }
    // By an address other than its usual one, it may be any of those that are being drained.
    let mut drained =
        Vec::from_iter(layout.servers.iter().filter(|it| it.draining).map(|it| it.url));
    if layout.servers.iter().any(|it| it.url.0 == server) {
        drained = vec![Text(server)];
    }
    let is_there = |row: &SpaceRow| row.server.is_some_and(|it| drained.contains(&it));
    let was_there = |row: &SpaceRow| before.space(row.space.0).is_ok_and(is_there);
    let layout = steward.wait(layout, |layout| {
        let is_cancelled =
            layout.servers.iter().any(|it| drained.contains(&it.url) && !it.draining);
        let is_left = |it: &&SpaceRow| is_there(it) || (it.server.is_none() && was_there(it));
        let Some(row) = layout.spaces.iter().find(is_left) else { return Ok(None) };
        let name = row.space.0;
        ensure!(!is_cancelled, "the drain of {server} was cancelled");
        Ok(Some(format!(
            "the space `{name}` has not moved from {server}, which is still being drained"
        )))
    })?;
    let moved = layout.spaces.iter().filter(|it| was_there(it));
    table::print(shared, &layout, moved, &format!("{server} has no space, and takes none"))
}
