//! Opens and closes the named spaces as the directory has them, each with a task for its election.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Semaphore, watch};
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use super::leader::Leader;
use super::named::Candidate;
use super::registry::Views;
use crate::dispatch::{SpaceId, ToWriter, span_of};
use crate::model::{SpaceName, SpaceSettings};
use crate::record::etcd::{Etcd, Listing, SpaceEntry};
use crate::replica::PassedTable;
use crate::roster::RosterConfig;
use crate::server::advertised::Advertised;
use crate::server::catalog::Herald;

/// Each reads and writes a whole record, and too many at once would hold up etcd's other calls.
const CAMPAIGNS_AT_ONCE: usize = 8;

/// By space: whether it has had a session in its last term here.
pub type InUse = Rc<RefCell<BTreeMap<SpaceName, Rc<Cell<bool>>>>>;

type Tables = BTreeMap<SpaceName, Arc<PassedTable>>;

struct Seat {
    id: SpaceId,
    created: i64,
    revised: i64,
    orders: UnboundedSender<ToWriter>,
    task: AbortHandle,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Seats {
    etcd: Etcd,
    roster: RosterConfig,
    addresses: Advertised,
    views: Views,
    herald: Herald,
    /// What the state directory had, until the first listing (R6).
    tables: Tables,
    campaigns: Rc<Semaphore>,
    seats: BTreeMap<SpaceName, Seat>,
    tasks: JoinSet<()>,
    /// Spaces whose settings cannot be read, so that the log says it once for each revision.
    unusable: BTreeMap<SpaceName, i64>,
    in_use: InUse,
    /// The revision of the directory that control has been told of.
    told: watch::Sender<i64>,
}

impl Seats {
    pub fn new(default: &Leader, etcd: Etcd, herald: Herald, tables: Tables) -> Self {
        let (roster, addresses, views) =
            (default.roster, default.addresses.clone(), default.views.clone());
        let (campaigns, (seats, tasks, unusable, in_use, told)) =
            (Semaphore::new(CAMPAIGNS_AT_ONCE).into(), Default::default());
        Self {
            etcd,
            roster,
            addresses,
            views,
            herald,
            tables,
            campaigns,
            seats,
            tasks,
            unusable,
            in_use,
            told,
        }
    }

    pub fn in_use(&self) -> InUse {
        self.in_use.clone()
    }

    pub fn fresh(&self) -> watch::Receiver<i64> {
        self.told.subscribe()
    }

    pub async fn run(mut self, mut orders: UnboundedReceiver<(SpaceId, ToWriter)>) {
        loop {
            tokio::select! {
                view = self.views.next() => self.follow(&view.listing),
                Some(ended) = self.tasks.join_next() => {
                    assert!(ended.is_err_and(|it| it.is_cancelled()), "a space's election has failed");
                }
                Some((id, order)) = orders.recv() => {
                    if let Some(seat) = self.seats.values().find(|it| it.id == id) {
                        let _ = seat.orders.send(order);
                    }
                }
            }
        }
    }

    fn follow(&mut self, listing: &Listing) {
        self.seats.retain(|name, seat| {
            let stays = listing.spaces.get(name).is_some_and(|it| it.created == seat.created);
            if !stays {
                self.herald.close(seat.id);
                self.in_use.borrow_mut().remove(name);
            }
            stays
        });
        self.unusable.retain(|name, _| listing.spaces.contains_key(name));
        for (&name, entry) in &listing.spaces {
            match (&entry.settings, self.seats.get_mut(&name)) {
                (Some(Ok(settings)), None) => self.open(name, entry, *settings),
                (Some(Ok(settings)), Some(seat)) if seat.revised != entry.revised => {
                    seat.revised = entry.revised;
                    self.herald.revise(seat.id, *settings);
                }
                // It is opened all the same, so that its clients are sent on. The candidate stays out.
                (Some(Err(cause)), seat) => {
                    if seat.is_none() {
                        self.open(name, entry, SpaceSettings::default());
                    }
                    if self.unusable.insert(name, entry.revised) != Some(entry.revised) {
                        tracing::error!(space = %name, cause, "the settings are damaged or of a later release, so this server will not take the space");
                    }
                }
                _ => {}
            }
        }
        if listing.revision > 0 {
            self.tables.clear();
        }
        self.told.send_replace(listing.revision);
    }

    fn open(&mut self, space: SpaceName, entry: &SpaceEntry, settings: SpaceSettings) {
        let (id, (sender, orders)) = (self.herald.open(space, settings), unbounded_channel());
        let leader = Leader {
            id,
            space,
            roster: self.roster,
            settings: Some(settings),
            max_memory: settings.max_memory,
            addresses: self.addresses.clone(),
            views: self.views.clone(),
            control: self.herald.control.clone(),
            saved: self.tables.remove(&space),
            replica: None,
            has_had_sessions: Rc::default(),
        };
        self.in_use.borrow_mut().insert(space, leader.has_had_sessions.clone());
        let SpaceEntry { created, revised, .. } = *entry;
        let candidate =
            Candidate::new(self.etcd.for_space(space), leader, created, self.campaigns.clone());
        let task = self.tasks.spawn_local(candidate.run(orders).instrument(span_of(space)));
        self.seats.insert(space, Seat { id, created, revised, orders: sender, task });
    }
}
