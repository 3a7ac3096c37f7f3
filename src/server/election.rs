//! The thread that keeps the record in etcd. It follows the active server, or leads for a term (R5).

use std::cell::Cell;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::advertised::Advertised;
use super::error::{Cause, StartError};
use super::etcd_gauge;
use super::record_writer::{RecordWriter, next_epoch};
use super::threads::{Mailbox, Threads};
use crate::dispatch::{ToControl, ToWriter};
use crate::model::limits::STANDBY_PATIENCE;
use crate::model::{Address, ClusterId, Epoch, Life, Time};
use crate::record::EtcdConfig;
use crate::record::etcd::{Etcd, EtcdError, EtcdWriter, Leadership, Won};
use crate::replica::PassedTable;
use crate::replica::saved::Unusable;
use crate::roster::{RosterConfig, Start};
use crate::wire::{Redirect, Unready};

/// After a member has not answered, before the next is tried.
const RETRY_DELAY: Duration = Duration::from_millis(25);
/// After an error that only an operator can mend.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// Long enough for a standby that is in step to notice the vacancy, and take over.
const PRECEDENCE: Duration = STANDBY_PATIENCE.saturating_mul(3);
/// Each one is a write to etcd's log, though not to its keys.
const REHEARSAL_INTERVAL: Duration = Duration::from_secs(2);
const RAN_OUT: &str = "its etcd lease has run out, by its own count";

type Orders = UnboundedReceiver<ToWriter>;

/// What a server brings to the election.
pub struct Entrant {
    pub roster: RosterConfig,
    pub addresses: Advertised,
    /// What it found in its state directory (R6).
    pub saved: Option<Arc<PassedTable>>,
    /// It takes over with no larger table.
    pub table_bytes_max: usize,
}

/// Returns once the server knows its role, or has found no member that answers.
pub fn spawn(
    config: &EtcdConfig,
    entrant: Entrant,
    control: Mailbox<ToControl>,
    threads: &mut Threads,
) -> Result<Box<dyn RecordWriter>, StartError> {
    let [etcd, gauged] = [(); 2].map(|()| Etcd::new(config).map_err(Cause::Etcd));
    let (etcd, gauged, config) = (etcd?, gauged?, config.clone());
    control.send([ToControl::Etcd(etcd_gauge::first_row(&config))]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ((sender, mut orders), (start_error, started)) = (unbounded_channel(), mpsc::channel());
    let (_stop, stopped) = oneshot::channel();
    let (start_error, redirect, obstacle) = (Some(start_error), Redirect::default(), String::new());
    let (replica, rehearsal, gauge_control) = (None, None, control.clone());
    let mut candidate =
        Candidate { etcd, entrant, control, replica, rehearsal, obstacle, start_error, redirect };
    threads.spawn("record", None, move |_| {
        runtime.block_on(async {
            tokio::select! {
                () = candidate.run(&mut orders) => {}
                () = etcd_gauge::run(gauged, &config, gauge_control) => {}
                _ = stopped => {}
            }
            // So that a standby takes over now, and not when the lease runs out.
            for _ in 0..candidate.etcd.members() {
                let _ = candidate.etcd.resign().await;
            }
        });
        // A name's look-up may hang.
        runtime.shutdown_background();
        Ok(())
    })?;
    started.recv().map_or(Ok(()), Err)?;
    Ok(Box::new(Handle { sender, _stop }))
}

/// Dropping it stops the thread, even in the middle of a call to etcd.
struct Handle {
    sender: UnboundedSender<ToWriter>,
    _stop: oneshot::Sender<()>,
}

impl RecordWriter for Handle {
    fn send(&self, order: ToWriter) {
        let _ = self.sender.send(order);
    }
}

struct Candidate {
    etcd: Etcd,
    entrant: Entrant,
    control: Mailbox<ToControl>,
    /// The table of the server that it has followed, until etcd has said whether it is in step (R7).
    replica: Option<(Life, Arc<PassedTable>)>,
    /// When it last made sure that it could take over, and what was then in the way.
    rehearsal: Option<(Time, Option<Unready>)>,
    /// What was last logged as being in the way. When one cause is mended, the next must show.
    obstacle: String,
    /// For an error that stops the server from starting. Dropped once it has started.
    start_error: Option<mpsc::Sender<Cause>>,
    /// What clients are told while it stands by.
    redirect: Redirect,
}

impl Candidate {
    async fn run(&mut self, orders: &mut Orders) {
        let (mut failures, mut last_trouble) = (0, Unready::CutOff);
        loop {
            let Err(cause) = self.follow_or_lead(orders).await else {
                (failures, last_trouble) = (0, Unready::CutOff);
                continue;
            };
            let trouble = unready_for(&cause);
            let is_transient = trouble == Unready::CutOff;
            if let Some(start_error) =
                self.start_error.take_if(|_| !is_transient && trouble != Unready::Alarm)
            {
                let _ = start_error.send(cause);
                return;
            }
            (failures, self.rehearsal) = (failures + 1, None);
            // An outage that was logged must not hide an error that outlasts it.
            let is_new = (std::mem::replace(&mut last_trouble, trouble) != trouble)
                | (!is_transient && self.note_obstacle(&cause));
            if failures == self.etcd.members() || is_new {
                tracing::error!(%cause, "cannot take part in the election");
                self.stand_by(Redirect { trouble: Some(trouble), ..self.redirect.clone() });
            }
            if !is_transient {
                let _ = self.etcd.resign().await;
            }
            sleep(if is_transient { RETRY_DELAY } else { REFUSAL_DELAY }).await;
        }
    }

    async fn follow_or_lead(&mut self, orders: &mut Orders) -> Result<(), Cause> {
        self.etcd.resign().await?;
        if self.replica.is_none() {
            tokio::select! {
                biased;
                replica = next_replica(orders) => self.replica = Some(replica),
                is_vacant = self.follow() => if !is_vacant? { return Ok(()) },
            }
        }
        let life = self.replica.as_ref().map(|(life, _)| *life);
        let addresses = self.entrant.addresses.borrow().clone();
        match self.etcd.campaign(&addresses, life).await? {
            Some(won) => self.lead(won, orders).await?,
            None => self.replica = None,
        }
        Ok(())
    }

    /// Sends clients to the active server, until it may have changed. Says whether there is none.
    async fn follow(&mut self) -> Result<bool, EtcdError> {
        let Some(active) = self.etcd.active().await? else {
            // One that is in step needs no grace, so it goes first. It cannot wait for silence: a
            // server may go on beating until its next renewal shows that it has lost the key.
            if self.etcd.names_a_standby().await? {
                self.control.send([ToControl::Vacant]);
                sleep(PRECEDENCE).await;
            }
            return Ok(true);
        };
        let epoch = active.epoch;
        self.entrant.saved.take_if(|table| table.stamp.epoch < epoch);
        let mut redirect =
            Redirect { epoch, active: active.addresses.clone(), ..self.redirect.clone() };
        if self.start_error.is_none() && redirect != self.redirect {
            // Clients are not to wait for the rehearsal.
            self.control.send([ToControl::StandBy(redirect.clone())]);
        }
        (redirect.cluster, redirect.trouble) = self.rehearse().await?;
        if redirect.trouble.is_none()
            && epoch > 0
            && (epoch, &redirect.active, None)
                != (self.redirect.epoch, &self.redirect.active, self.redirect.trouble)
        {
            tracing::info!(active = Address::join(&redirect.active), epoch, "standing by");
        }
        self.stand_by(redirect);
        self.etcd.await_change(&active).await.map(|()| false)
    }

    /// Reading etcd proves too little: a takeover also writes there, and must understand the record.
    async fn rehearse(&mut self) -> Result<(ClusterId, Option<Unready>), EtcdError> {
        let mut cluster = self.redirect.cluster;
        if let Some((_, trouble)) = self.rehearsal.filter(|it| {
            Time::now() - it.0 < REHEARSAL_INTERVAL && (cluster != 0 || it.1.is_some())
        }) {
            return Ok((cluster, trouble));
        }
        let trouble = match self.etcd.rehearse().await {
            Ok(found) => {
                cluster = found.unwrap_or(0);
                self.obstacle.clear();
                None
            }
            Err(error @ EtcdError::Unavailable(_)) => return Err(error),
            Err(error) => {
                let cause = Cause::Etcd(error);
                if self.note_obstacle(&cause) {
                    tracing::error!(%cause, "this standby could not take over");
                }
                Some(unready_for(&cause))
            }
        };
        self.rehearsal = Some((Time::now(), trouble));
        Ok((cluster, trouble))
    }

    /// Serves a whole term.
    async fn lead(&mut self, won: Won, orders: &mut Orders) -> Result<(), Cause> {
        let Entrant { roster, ref saved, table_bytes_max, .. } = self.entrant;
        let mut table = self.replica.as_ref().map(|(_, table)| table).or(saved.as_ref()).cloned();
        if table.take_if(|table| table.bytes() > table_bytes_max).is_some() {
            tracing::warn!(error = %Unusable::TooLarge, "cannot use the table, so this takeover has a grace");
        }
        let start = next_epoch(roster, won.record, table)?.succeeding(won.allowance);
        let (epoch, control) = (start.record().epoch, self.control.clone());
        let ends = Cell::new(won.leadership.ends());
        let cause = tokio::select! {
            cause = keep_renewing(won.leadership, &ends, &control) => cause,
            written = self.write_records(start, won.writer, &ends, orders) => match written {
                Err(deposed @ EtcdError::Deposed) => deposed.to_string(),
                written => written?.into(),
            },
        };
        tracing::warn!(epoch, cause, "stepping down");
        self.stand_by(Redirect { epoch, ..Redirect::default() });
        Ok(())
    }

    /// Writes the record until the term is over, and says why it is.
    async fn write_records(
        &mut self,
        start: Start,
        mut writer: EtcdWriter,
        ends: &Cell<Time>,
        orders: &mut Orders,
    ) -> Result<&'static str, EtcdError> {
        let epoch = start.record().epoch;
        writer.write(start.record()).await?;
        (self.replica, self.entrant.saved) = (None, None);
        self.obstacle.clear();
        self.control.send([ToControl::Elected(Box::new(start), ends.get())]);
        self.start_error = None;
        sweep(&mut writer).await;
        while let Some(order) = self.next_order(orders, &mut writer, epoch).await {
            match order {
                ToWriter::Write(record) if record.epoch == epoch => {
                    let written = match writer.write(&record).await {
                        Err(EtcdError::Deposed) => return Err(EtcdError::Deposed),
                        written => written.map_err(|error| error.to_string()),
                    };
                    self.control.send([ToControl::Written(written)]);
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
        Ok("the server is stopping")
    }

    /// Meanwhile it keeps its addresses in etcd up to date.
    async fn next_order(
        &mut self,
        orders: &mut Orders,
        writer: &mut EtcdWriter,
        epoch: Epoch,
    ) -> Option<ToWriter> {
        let advertised = &mut self.entrant.addresses;
        loop {
            tokio::select! {
                biased;
                Ok(()) = advertised.changed() => {}
                order = orders.recv() => return order,
            }
            let addresses = advertised.borrow().clone();
            if let Err(error) = writer.advertise(epoch, addresses).await {
                tracing::warn!(%error, "cannot write the advertised addresses");
            }
            // However slow etcd is, an order that waits goes before the next try.
            if let Ok(order) = orders.try_recv() {
                return Some(order);
            }
        }
    }

    /// Says whether it is another than the last.
    fn note_obstacle(&mut self, cause: &Cause) -> bool {
        std::mem::replace(&mut self.obstacle, cause.to_string()) != self.obstacle
    }

    fn stand_by(&mut self, redirect: Redirect) {
        self.redirect = redirect.clone();
        self.control.send([ToControl::StandBy(redirect)]);
        self.start_error = None;
    }
}

fn unready_for(cause: &Cause) -> Unready {
    match cause {
        Cause::Etcd(EtcdError::Unavailable(_) | EtcdError::NotFound) => Unready::CutOff,
        Cause::Etcd(EtcdError::Full | EtcdError::Corrupt) => Unready::Alarm,
        Cause::Etcd(EtcdError::Refused(_) | EtcdError::File(..)) => Unready::Refused,
        _ => Unready::Record,
    }
}

/// Passes over the orders of a term that is over.
async fn next_replica(orders: &mut Orders) -> (Life, Arc<PassedTable>) {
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

/// Renews the leadership for as long as it can, and says why it cannot.
async fn keep_renewing(
    mut leadership: Leadership,
    ends: &Cell<Time>,
    control: &Mailbox<ToControl>,
) -> String {
    let (mut pause, mut last_error) = (leadership.renewal_period(), String::new());
    loop {
        let renewal = async {
            sleep(pause).await;
            leadership.renew().await
        };
        match timeout(ends.get() - Time::now(), renewal).await {
            Ok(Ok(())) => {
                ends.set(leadership.ends());
                control.send([ToControl::Renewed(leadership.ends())]);
                (pause, last_error) = (leadership.renewal_period(), String::new());
            }
            Ok(Err(deposed @ EtcdError::Deposed)) => return deposed.to_string(),
            Ok(Err(error)) => (pause, last_error) = (RETRY_DELAY, format!("; {error}")),
            Err(_) => return format!("{RAN_OUT}{last_error}"),
        }
    }
}
