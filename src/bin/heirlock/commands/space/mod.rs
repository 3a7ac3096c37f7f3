//! `heirlock space`

mod settings;
pub mod table;

use std::io::{self, Write};

use anyhow::bail;
use heirlock::Error;
use heirlock::internals::model::{Address, SpaceName};
use heirlock::internals::wire::operator::Text;
use heirlock::internals::wire::spaces::SpaceQuery;

use super::options::Shared;
use super::steward::{Layout, Steward};
use super::visitor::Visitor;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a space, and wait until a server has it
    Create {
        /// Up to 63 of a-z, 0-9, `-`, `_` and `.`, with a letter or digit first
        name: SpaceName,
        #[command(flatten)]
        settings: settings::Flags,
    },
    /// Change some of a space's settings, while it runs
    Set {
        /// The space
        name: SpaceName,
        #[command(flatten)]
        settings: settings::Flags,
    },
    /// Delete a space that has no sessions and no marks
    Delete {
        /// The space
        name: SpaceName,
    },
    /// List the spaces, with their servers and settings
    List,
    /// Hand a space over to another server, which costs no lock and no grace
    Move {
        /// The space
        name: SpaceName,
        /// A URL or HOST:PORT that the server advertises
        #[arg(value_name = "SERVER")]
        target: String,
    },
    /// Move as few spaces as will leave the servers even
    Balance,
}

pub fn run(shared: &Shared, action: Action) -> anyhow::Result<()> {
    let connect = || Steward::connect(shared, Visitor::manager(shared)?);
    match action {
        Action::List => {
            let (_, layout) = Steward::connect(shared, Visitor::onlooker(shared)?)?;
            table::print(shared, &layout, &layout.spaces, "")
        }
        Action::Create { name, settings } => {
            let order =
                SpaceQuery::Create { space: Text(name), settings: settings.into_changes()? };
            let (mut steward, _) = connect()?;
            let layout = steward.ask(order)?;
            let layout = steward.wait(layout, |layout| {
                let is_vacant = layout.space(name)?.server.is_none();
                Ok(is_vacant.then(|| format!("the space `{name}` exists, but no server has it")))
            })?;
            table::print(shared, &layout, [layout.space(name)?], "")
        }
        Action::Set { name, settings } => {
            let settings = settings.into_changes()?;
            if settings.is_empty() {
                bail!(Error::Config("name a setting; see `heirlock space set --help`".into()));
            }
            let layout = connect()?.0.ask(SpaceQuery::Set { space: Text(name), settings })?;
            table::print(shared, &layout, [layout.space(name)?], "")
        }
        Action::Delete { name } => {
            connect()?.0.ask(SpaceQuery::Delete { space: Text(name) })?;
            let json = serde_json::json!({"space": name.as_str(), "deleted": true}).to_string();
            let text = if shared.json { json } else { format!("the space `{name}` is deleted") };
            Ok(writeln!(io::stdout(), "{text}")?)
        }
        Action::Move { name, target } => {
            let (mut steward, before) = connect()?;
            let server = Text(before.resolve(&target)?);
            let layout = steward.ask(SpaceQuery::Move { space: Text(name), server })?;
            // The row has the server's usual address, where the user may have given another.
            let row = layout.space(name)?;
            let is_listed = layout.servers.iter().any(|it| it.url == server);
            let goal = row.moving_to.or(row.server).filter(|_| !is_listed).unwrap_or(server);
            let layout = steward.wait(layout, |it| on_the_way(it, &[(name, goal.0)]))?;
            table::print(shared, &layout, [layout.space(name)?], "")
        }
        Action::Balance => {
            let (mut steward, before) = connect()?;
            let layout = steward.ask(SpaceQuery::Balance)?;
            let moves = layout.spaces.iter().filter_map(|it| Some((it.space.0, it.moving_to?.0)));
            let moves = Vec::from_iter(moves);
            let layout = steward.wait(layout, |it| on_the_way(it, &moves))?;
            table::print(
                shared,
                &layout,
                layout.moved_since(&before),
                "the servers are even already",
            )
        }
    }
}

/// Says which of these moves is not over, if one is not.
fn on_the_way(layout: &Layout, moves: &[(SpaceName, Address)]) -> anyhow::Result<Option<String>> {
    for &(name, goal) in moves {
        let row = layout.space(name)?;
        match row.server {
            Some(Text(server)) if server == goal => {}
            Some(Text(server)) if row.moving_to != Some(Text(goal)) => bail!(
                "the move of `{name}` to {goal} was called off, and {server} has it; see their logs"
            ),
            _ => return Ok(Some(format!("the space `{name}` is not yet on {goal}"))),
        }
    }
    Ok(None)
}
