//! Answers the questions about spaces and servers, and carries out the orders, on any server.

use std::rc::Rc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

use super::placement;
use super::registry::{View, Views};
use crate::dispatch::{Ticket, ToServer};
use crate::model::{Address, SpaceName, SpaceSettings};
use crate::record::Record;
use crate::record::etcd::{Directory, Etcd, EtcdError, Listing, Plan, ServerEntry, SpaceEntry};
use crate::server::catalog::Objection;
use crate::server::record_writer::first_record;
use crate::server::threads::{ControlMail, Mailbox};
use crate::wire::operator::Text;
use crate::wire::spaces::{Listed, ServerRow, SpaceQuery, SpaceRow};

/// An order is tried again if what it went by has changed meanwhile.
const TRIES_MAX: usize = 32;

pub struct Steward {
    pub directory: Directory,
    pub etcd: Etcd,
    pub views: Views,
    /// This server's settings.
    pub default: SpaceSettings,
}

impl From<EtcdError> for Objection {
    fn from(error: EtcdError) -> Self {
        Self::storage(error)
    }
}

impl Steward {
    /// `told` is the revision of the directory that control has been told of.
    pub async fn run(
        mut self,
        mut questions: UnboundedReceiver<(Ticket, SpaceQuery)>,
        mut told: watch::Receiver<i64>,
        control: Mailbox<ControlMail>,
    ) {
        let mut batch = Vec::new();
        while questions.recv_many(&mut batch, usize::MAX).await > 0 {
            // One read does for all who only look, so that they cannot hold up an order.
            let looks =
                Vec::from_iter(batch.extract_if(.., |it| it.1 == SpaceQuery::List).map(|it| it.0));
            let looks = (!looks.is_empty()).then_some((looks, SpaceQuery::List));
            for (tickets, query) in
                looks.into_iter().chain(batch.drain(..).map(|it| (vec![it.0], it.1)))
            {
                let answer = self.answer(query).await;
                if let Ok(view) = &answer {
                    let _ = told.wait_for(|&told| told >= view.listing.revision).await;
                }
                let answer =
                    answer.map(|view| self.rows(&view.listing).into()).map_err(|it| it.to_string());
                tickets
                    .into_iter()
                    .for_each(|it| control.tell_server(ToServer::Answer(it, answer.clone())));
            }
        }
    }

    async fn answer(&mut self, query: SpaceQuery) -> Result<Rc<View>, Objection> {
        for _ in 0..TRIES_MAX {
            let view = self.look().await?;
            if query == SpaceQuery::List {
                return Ok(view);
            }
            if self.carry_out(&query, &view.listing).await? {
                return self.look().await;
            }
        }
        Err(Objection::storage("others keep changing the spaces; try again"))
    }

    async fn look(&mut self) -> Result<Rc<View>, Objection> {
        let view = self.views.fresh().await;
        view.trouble.as_ref().map_or(Ok(view.clone()), |it| Err(Objection::storage(&it.1)))
    }

    /// Says whether it did.
    async fn carry_out(
        &mut self,
        query: &SpaceQuery,
        listing: &Listing,
    ) -> Result<bool, Objection> {
        let named = |name: SpaceName| {
            listing.spaces.get(&name).filter(|_| !name.is_default()).ok_or(Objection::absent(name))
        };
        let server_at = |address| listing.server_at(address).ok_or(Objection::NoServer(address));
        match *query {
            SpaceQuery::List => Ok(true),
            SpaceQuery::Create { space: Text(name), ref settings } => {
                let others = listing.spaces.keys().copied().filter(|it| !it.is_default());
                let settings = Objection::to_creating(name, settings, others)?;
                let record = Record {
                    longest_lease: settings.max_lease(),
                    ..first_record().map_err(Objection::storage)?
                };
                Ok(self.directory.create(name, settings, &record, listing).await?)
            }
            SpaceQuery::Set { space: Text(name), ref settings } => {
                let space = named(name)?;
                let old = space.settings.clone().expect("a named space has some");
                let settings = old.and_then(|it| it.with(settings)).map_err(Objection::Settings)?;
                Ok(self.directory.revise(name, space, settings).await?)
            }
            SpaceQuery::Delete { space: Text(name) } => {
                named(name)?;
                let found = self.etcd.for_space(name).inspect().await?;
                found.iter().try_for_each(|it| Objection::to_deleting(name, &it.record))?;
                Ok(self.directory.delete(name, found.as_ref()).await?)
            }
            SpaceQuery::Move { space: Text(name), server: Text(address) } => {
                let space = listing.spaces.get(&name).ok_or(Objection::Unknown(name))?;
                let stays_at = listing.server_of(space).map(|it| it.lease);
                let stays_at = stays_at.filter(|_| space.plan.is_none_or(|it| !it.is_move));
                match server_at(address)? {
                    _ if space.active.is_some() && listing.server_of(space).is_none() => {
                        Err(Objection::Unlisted(name))
                    }
                    ServerEntry { is_draining: true, .. } => Err(Objection::Draining(address)),
                    // A new plan would only cost it its standby.
                    server if stays_at == Some(server.lease) => Ok(true),
                    server => self.order_moves([(name, server.name())], listing).await,
                }
            }
            SpaceQuery::Balance => {
                self.order_moves(placement::balancing_moves(listing), listing).await
            }
            SpaceQuery::Drain { server: Text(address), draining } => {
                let server = server_at(address)?;
                if draining
                    && listing.servers.iter().all(|it| it.is_draining || it.lease == server.lease)
                {
                    return Err(Objection::LastServer(address));
                }
                Ok(self.directory.set_draining(server, draining).await.map(|()| true)?)
            }
        }
    }

    async fn order_moves(
        &mut self,
        moves: impl IntoIterator<Item = (SpaceName, Address)>,
        listing: &Listing,
    ) -> Result<bool, Objection> {
        let mut has_all = true;
        for (name, server) in moves {
            let plan = Some(Plan { server, is_move: true });
            has_all &= self.directory.set_plan(name, &listing.spaces[&name], plan).await?;
        }
        Ok(has_all)
    }

    fn rows(&self, listing: &Listing) -> Vec<Listed> {
        let row = |(&name, space): (&SpaceName, &SpaceEntry)| {
            let holder = space.active.as_ref().filter(|it| it.epoch > 0);
            let unlisted = || holder?.addresses.first().copied();
            let server =
                holder.and(listing.server_of(space)).map(ServerEntry::name).or_else(unlisted);
            let plan = space.plan.filter(|it| Some(it.server) != server);
            SpaceRow {
                server: server.map(Text),
                epoch: holder.map(|it| Text(it.epoch)),
                standby: plan.map(|it| Text(it.server)),
                in_step: space.has_standby && holder.is_some(),
                moving_to: plan.filter(|it| it.is_move).map(|it| Text(it.server)),
                ..SpaceRow::new(name, space.settings.clone().map_or(Some(self.default), Result::ok))
            }
        };
        let spaces = Vec::from_iter(listing.spaces.iter().map(row));
        let servers = Vec::from_iter(listing.servers.iter().map(|entry| {
            let url = Text(entry.name());
            let space_count = spaces.iter().filter(|it| it.server == Some(url)).count();
            Listed::Server(ServerRow { url, draining: entry.is_draining, space_count })
        }));
        spaces.into_iter().map(|it| Listed::Space(it.into())).chain(servers).collect()
    }
}
