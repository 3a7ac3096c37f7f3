//! A connection that asks any server about the spaces and the servers.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use heirlock::internals::client::ServerList;
use heirlock::internals::model::{Address, SpaceName};
use heirlock::internals::wire::operator::Text;
use heirlock::internals::wire::spaces::{Listed, ServerRow, SpaceQuery, SpaceRow};
use serde::{Deserialize, Serialize};

use super::operator::{Found, Operator, none_active, visit};
use super::options::Shared;
use super::visitor::{NoSpaces, Unlisted, Visitor};

/// How long a command waits for spaces to get to their servers.
const WAIT_MAX: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The list comes from the record's keeper, and `status` is most needed when that is stuck.
const GLANCE_TIMEOUT: Duration = Duration::from_secs(1);

/// Which server has which space.
#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    pub spaces: Vec<SpaceRow>,
    #[serde(rename = "live_servers")]
    pub servers: Vec<ServerRow>,
}

/// The spaces of one server, or those that have none.
pub struct Home {
    pub server: Option<Address>,
    is_draining: bool,
    pub spaces: Vec<SpaceName>,
}

impl Layout {
    fn ask(connection: &mut Operator, query: SpaceQuery) -> anyhow::Result<Self> {
        let mut layout = Self::default();
        connection.ask(query, |json| {
            match serde_json::from_slice(json)? {
                Listed::Space(row) => layout.spaces.push(*row),
                Listed::Server(row) => layout.servers.push(row),
                Listed::Unknown => {}
            }
            Ok(())
        })?;
        Ok(layout)
    }

    pub fn space(&self, name: SpaceName) -> anyhow::Result<&SpaceRow> {
        let row = self.spaces.iter().find(|it| it.space.0 == name);
        row.with_context(|| format!("the space `{name}` has been deleted meanwhile"))
    }

    /// The spaces that were on another server `before`.
    pub fn moved_since(&self, before: &Self) -> impl Iterator<Item = &SpaceRow> {
        let has_moved = |row: &&SpaceRow| {
            before.spaces.iter().any(|it| it.space == row.space && it.server != row.server)
        };
        self.spaces.iter().filter(has_moved)
    }

    /// Of the addresses that a user's text stands for, the one that a server goes by, if any does.
    pub fn resolve(&self, server: &str) -> anyhow::Result<Address> {
        if server.contains(',') {
            bail!(heirlock::Error::Config(format!("{server:?} is a list; name one server")));
        }
        let addresses = ServerList::new(server)?.resolve()?;
        let listed = addresses.iter().find(|&&it| self.servers.iter().any(|row| row.url.0 == it));
        listed.or(addresses.first()).copied().with_context(|| format!("{server:?} has no address"))
    }

    pub fn homes(&self) -> Vec<Home> {
        let home = |server, is_draining| Home { server, is_draining, spaces: Vec::new() };
        let mut homes =
            Vec::from_iter(self.servers.iter().map(|it| home(Some(it.url.0), it.draining)));
        for row in &self.spaces {
            let server = row.server.map(|Text(it)| it);
            let index = homes.iter().position(|it| it.server == server).unwrap_or_else(|| {
                homes.push(home(server, false));
                homes.len() - 1
            });
            homes[index].spaces.push(row.space.0);
        }
        homes
    }
}

impl Home {
    pub fn title(&self) -> String {
        let server = self.server.map_or("no server".into(), |it| it.to_string());
        if self.is_draining { server + " (draining)" } else { server }
    }

    pub fn names(&self) -> String {
        let names = Vec::from_iter(self.spaces.iter().map(SpaceName::as_str));
        if names.is_empty() { "-".into() } else { names.join(" ") }
    }
}

pub struct Steward<'a> {
    shared: &'a Shared,
    visitor: Visitor,
    connection: Operator,
}

impl<'a> Steward<'a> {
    /// Connects to the first server that can list the spaces.
    pub fn connect(shared: &'a Shared, visitor: Visitor) -> anyhow::Result<(Self, Layout)> {
        let mut others = Vec::new();
        for address in ServerList::new(&shared.server)?.resolve()? {
            // A steward's `Welcome` names no cluster, so an operator's must.
            let found = match shared.cluster.map(|_| visit(shared, address)).transpose()? {
                Some(stranger @ Found::Unreachable(_)) => stranger,
                _ => Found::at(address, &visitor, None),
            };
            let Found::Active(mut connection) = found else {
                others.push((address, found));
                continue;
            };
            match Layout::ask(&mut connection, SpaceQuery::List) {
                Ok(layout) => return Ok((Self { shared, visitor, connection }, layout)),
                Err(error) => others.push((address, Found::Unreachable(error.context(Unlisted)))),
            }
        }
        Err(none_active(&others))
    }

    pub fn ask(&mut self, query: SpaceQuery) -> anyhow::Result<Layout> {
        Layout::ask(&mut self.connection, query)
    }

    /// Looks until nothing is `awaited`, which says what still is. Servers may stop meanwhile.
    pub fn wait(
        &mut self,
        mut layout: Layout,
        awaited: impl Fn(&Layout) -> anyhow::Result<Option<String>>,
    ) -> anyhow::Result<Layout> {
        let give_up_at = Instant::now() + WAIT_MAX;
        while let Some(rest) = awaited(&layout)? {
            if Instant::now() >= give_up_at {
                bail!(
                    "after {WAIT_MAX:?}, {rest}; see `heirlock space list` and the servers' logs"
                );
            }
            std::thread::sleep(POLL_INTERVAL);
            layout = self.look().context("the order stands, but its outcome is unknown")?;
        }
        Ok(layout)
    }

    fn look(&mut self) -> anyhow::Result<Layout> {
        self.ask(SpaceQuery::List).or_else(|_| {
            let (steward, layout) = Self::connect(self.shared, self.visitor.clone())?;
            *self = steward;
            Ok(layout)
        })
    }
}

/// For `status` and `top`, which go on without the layout if they must.
pub struct Onlooker {
    address: Address,
    /// None once the server has turned out to know no spaces.
    visitor: Option<Visitor>,
    connection: Option<Operator>,
}

impl Onlooker {
    pub fn at(address: Address, shared: &Shared) -> anyhow::Result<Self> {
        Ok(Self { address, visitor: Some(Visitor::onlooker(shared)?), connection: None })
    }

    /// None also for a lone server with no named space, of which there is nothing to tell.
    pub fn look(&mut self) -> Option<Layout> {
        let mut connection = self.connection.take().or_else(|| self.connect())?;
        let layout = Layout::ask(&mut connection, SpaceQuery::List).ok()?;
        self.connection = Some(connection);
        let has_named = layout.spaces.iter().any(|it| !it.space.0.is_default());
        let is_lone = matches!(layout.servers[..], [] | [ServerRow { draining: false, .. }]);
        (has_named || !is_lone).then_some(layout)
    }

    fn connect(&mut self) -> Option<Operator> {
        match Found::at(self.address, self.visitor.as_ref()?, None) {
            Found::Active(mut it) => return it.set_timeout(GLANCE_TIMEOUT).ok().and(Some(it)),
            Found::Unreachable(error) if error.is::<NoSpaces>() => self.visitor = None,
            _ => {}
        }
        None
    }
}
