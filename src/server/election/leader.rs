//! One term of one space: its first write, its later ones, and what ends it (R5).

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use super::RETRY_DELAY;
use super::registry::Views;
use crate::dispatch::{SpaceId, ToControl, ToWriter};
use crate::model::{Address, Epoch, Life, SpaceName, SpaceSettings, Time};
use crate::record::etcd::{EtcdError, EtcdWriter, Leadership, Won};
use crate::replica::saved::Unusable;
use crate::replica::{PassedTable, table_bytes_max};
use crate::roster::{RosterConfig, Start};
use crate::server::advertised::Advertised;
use crate::server::error::Cause;
use crate::server::record_writer::next_epoch;
use crate::server::threads::{ControlMail, Mailbox};

const RAN_OUT: &str = "its etcd lease has run out, by its own count";
const STOPPING: &str = "the server is stopping";

pub type Orders = UnboundedReceiver<ToWriter>;

/// What a server brings to a space's election.
pub struct Leader {
    pub id: SpaceId,
    pub space: SpaceName,
    /// That of `default`.
    pub roster: RosterConfig,
    /// None for `default`.
    pub settings: Option<SpaceSettings>,
    pub max_memory: usize,
    pub addresses: Advertised,
    pub views: Views,
    pub control: Mailbox<ControlMail>,
    /// What it found in its state directory (R6).
    pub saved: Option<Arc<PassedTable>>,
    /// The table of the server that it has followed, until etcd has said whether it is in step (R7).
    pub replica: Option<(Life, Arc<PassedTable>)>,
    /// In its last term.
    pub has_had_sessions: Rc<Cell<bool>>,
}

impl Leader {
    pub fn tell(&self, mail: ToControl) {
        self.control.tell(self.id, mail);
    }

    /// Serves a whole term, and returns its epoch. It calls `on_start` once clients can come.
    pub async fn lead(
        &mut self,
        won: Won,
        orders: &mut Orders,
        on_start: impl FnOnce(),
    ) -> Result<Epoch, Cause> {
        let mut table =
            self.replica.as_ref().map(|(_, table)| table).or(self.saved.as_ref()).cloned();
        if table
            .take_if(|table| table.bytes() > table_bytes_max(self.space, self.max_memory))
            .is_some()
        {
            tracing::warn!(error = %Unusable::TooLarge, "cannot use the table, so this takeover has a grace");
        }
        let roster = self.settings.into_iter().fold(self.roster, RosterConfig::with);
        let start = next_epoch(roster, won.record, table)?.succeeding(won.allowance);
        let (epoch, ends) = (start.record().epoch, Cell::new(won.leadership.ends()));
        let (id, space, control, views) =
            (self.id, self.space, self.control.clone(), self.views.clone());
        let (tell, addresses) = (|mail| control.tell(id, mail), self.addresses.clone());
        let heir = Cell::new(None);
        let cause = tokio::select! {
            cause = keep_renewing(won.leadership, space, views.clone(), &ends, tell) => cause,
            () = relay_moves(space, views, addresses, &heir, tell) => unreachable!("the registry outlives every term"),
            written = self.write_records(start, won.writer, &ends, orders, on_start) => match written {
                Err(deposed @ EtcdError::Deposed) => deposed.to_string(),
                written => written?.into(),
            },
        };
        let is_deposed = cause == EtcdError::Deposed.to_string();
        if is_deposed && heir.get().is_some_and(|it| self.is_going_to(it)) {
            tracing::info!(epoch, cause = "it is handed over", "stepping down");
        } else if cause == STOPPING {
            tracing::info!(epoch, cause, "stepping down");
        } else {
            tracing::warn!(epoch, cause, "stepping down");
        }
        self.views.hurry();
        Ok(epoch)
    }

    /// Whether a move to that server still stands, or is over. It may have been called off.
    fn is_going_to(&self, server: Address) -> bool {
        self.views.clone().latest().listing.spaces.get(&self.space).is_some_and(|space| {
            space.plan.is_some_and(|it| it.is_move && it.server == server)
                || space.active.as_ref().is_some_and(|it| it.addresses.contains(&server))
        })
    }

    /// Writes the record until the term is over, and says why it is.
    async fn write_records(
        &mut self,
        start: Start,
        mut writer: EtcdWriter,
        ends: &Cell<Time>,
        orders: &mut Orders,
        on_start: impl FnOnce(),
    ) -> Result<&'static str, EtcdError> {
        let epoch = start.record().epoch;
        // One that has failed may have landed, and the table would then be of no use to another term.
        while let Err(error) = writer.write(start.record()).await {
            if self.space.is_default() || !matches!(error, EtcdError::Unavailable(_)) {
                return Err(error);
            }
            sleep(RETRY_DELAY).await;
        }
        (self.replica, self.saved) = (None, None);
        self.has_had_sessions.set(!start.record().is_empty());
        self.tell(ToControl::Elected(Box::new(start), ends.get()));
        on_start();
        self.views.hurry();
        sweep(&mut writer).await;
        while let Some(order) = self.next_order(orders, &mut writer, epoch).await {
            match order {
                ToWriter::Write(record) if record.epoch == epoch => {
                    let written = match writer.write(&record).await {
                        Err(EtcdError::Deposed) => return Err(EtcdError::Deposed),
                        written => written.map_err(|error| error.to_string()),
                    };
                    self.tell(ToControl::Written(written));
                    if !record.is_empty() && !self.has_had_sessions.replace(true) {
                        self.views.hurry();
                    }
                    sweep(&mut writer).await;
                }
                ToWriter::Disproved(ended, record) if ended == epoch => loop {
                    // Whoever is elected next, this server too, starts on that record.
                    match writer.write(&record).await {
                        Ok(()) => return Ok("a client has proved the record an old copy"),
                        Err(EtcdError::Deposed) => return Err(EtcdError::Deposed),
                        Err(error) => tracing::debug!(%error, "cannot write the record"),
                    }
                    sleep(RETRY_DELAY).await;
                },
                ToWriter::Resign(ended) if ended == epoch => return Ok(RAN_OUT),
                // From an earlier term.
                _ => {}
            }
        }
        Ok(STOPPING)
    }

    /// Meanwhile it keeps its addresses in etcd up to date.
    async fn next_order(
        &mut self,
        orders: &mut Orders,
        writer: &mut EtcdWriter,
        epoch: Epoch,
    ) -> Option<ToWriter> {
        loop {
            tokio::select! {
                biased;
                Ok(()) = self.addresses.changed() => {}
                order = orders.recv() => return order,
            }
            let addresses = self.addresses.borrow().clone();
            if let Err(error) = writer.advertise(epoch, addresses).await {
                tracing::warn!(%error, "cannot write the advertised addresses");
            }
            // However slow etcd is, an order that waits goes before the next try.
            if let Ok(order) = orders.try_recv() {
                return Some(order);
            }
        }
    }
}

/// Passes over the orders of a term that is over.
pub async fn next_replica(orders: &mut Orders) -> (Life, Arc<PassedTable>) {
    loop {
        match orders.recv().await {
            Some(ToWriter::TakeOver(life, table)) => return (life, table),
            Some(_) => {}
            None => std::future::pending().await,
        }
    }
}

/// Follows the news of a write, so as not to delay it. After an error the next write tries again.
async fn sweep(writer: &mut EtcdWriter) {
    if let Err(error) = writer.sweep().await {
        tracing::warn!(%error, "cannot remove old pages of marks");
    }
}

/// Renews the leadership for as long as it can, and says why it cannot. `default` asks etcd itself,
/// and the other spaces go by the one read that the server makes for all.
async fn keep_renewing(
    mut leadership: Leadership,
    space: SpaceName,
    mut views: Views,
    ends: &Cell<Time>,
    tell: impl Fn(ToControl),
) -> String {
    let (mut pause, mut last_error) = (leadership.renewal_period(), String::new());
    loop {
        let renewal = async {
            if !space.is_default() {
                return leadership.renew_by(&views.next().await.listing, space);
            }
            sleep(pause).await;
            leadership.renew().await
        };
        match timeout(ends.get() - Time::now(), renewal).await {
            Ok(Ok(())) => {
                ends.set(leadership.ends());
                tell(ToControl::Renewed(leadership.ends()));
                (pause, last_error) = (leadership.renewal_period(), String::new());
            }
            Ok(Err(deposed @ EtcdError::Deposed)) => return deposed.to_string(),
            Ok(Err(error)) => (pause, last_error) = (RETRY_DELAY, format!("; {error}")),
            Err(_) => return format!("{RAN_OUT}{last_error}"),
        }
    }
}

/// It repeats a move at each view, since control ignores one from before the term. `heir` is
/// where the term's last move went.
async fn relay_moves(
    space: SpaceName,
    mut views: Views,
    own: Advertised,
    heir: &Cell<Option<Address>>,
    tell: impl Fn(ToControl),
) {
    let mut last = None;
    loop {
        let plan = views.next().await.listing.spaces.get(&space).and_then(|it| it.plan);
        let destination =
            plan.filter(|it| it.is_move && !own.borrow().contains(&it.server)).map(|it| it.server);
        heir.set(destination.or(heir.get()));
        if std::mem::replace(&mut last, destination).or(destination).is_some() {
            tell(ToControl::MoveTo(destination));
        }
    }
}
