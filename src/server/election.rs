//! The thread that keeps the record in etcd. It stands by, takes office, and steps down (R5).

use std::cell::Cell;
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{sleep, timeout};

use super::control::ToControl;
use super::error::{Cause, StartError};
use super::keeper::{Keeper, ToKeeper, next_epoch};
use super::threads::{Mailbox, Threads};
use crate::model::{Address, Epoch, Time};
use crate::record::EtcdConfig;
use crate::record::etcd::{Etcd, EtcdError, Office, Scribe, Tenure};
use crate::roster::{RosterConfig, Start};
use crate::wire::Redirect;

const RENEWALS_PER_LEASE: u32 = 4;
/// After a member has not answered, before the next is tried.
const RETRY_DELAY: Duration = Duration::from_millis(25);
/// After an error that only an operator can mend.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);

/// Returns once the server knows its role, or has found no member that answers.
pub fn spawn(
    config: &EtcdConfig,
    roster: RosterConfig,
    addresses: Vec<Address>,
    control: Mailbox<ToControl>,
    threads: &mut Threads,
) -> Result<Keeper, StartError> {
    let etcd = Etcd::new(config).map_err(Cause::Etcd)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ((sender, orders), (complaint, complaints)) = (unbounded_channel(), mpsc::channel());
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let mut candidate = Candidate {
        etcd,
        roster,
        addresses,
        control,
        orders,
        complaint: Some(complaint),
        told: Redirect::default(),
    };
    threads.spawn("record", None, move |_| {
        runtime.block_on(async {
            tokio::select! {
                () = candidate.run() => {}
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
    complaints.recv().map_or(Ok(()), Err)?;
    Ok(Box::new(move |order| {
        let _dropped_with_the_keeper = &stop;
        let _ = sender.send(order);
    }))
}

struct Candidate {
    etcd: Etcd,
    roster: RosterConfig,
    addresses: Vec<Address>,
    control: Mailbox<ToControl>,
    orders: UnboundedReceiver<ToKeeper>,
    /// For an error that stops the server from starting. Dropped once it has started.
    complaint: Option<mpsc::Sender<Cause>>,
    /// What clients are told while it stands by.
    told: Redirect,
}

impl Candidate {
    async fn run(&mut self) {
        let (mut failures, mut was_passing) = (0, true);
        loop {
            let Err(cause) = self.take_a_look().await else {
                (failures, was_passing) = (0, true);
                continue;
            };
            let is_passing =
                matches!(cause, Cause::Etcd(EtcdError::Unavailable(_) | EtcdError::NotFound));
            if let Some(complaint) = self.complaint.take_if(|_| !is_passing) {
                let _ = complaint.send(cause);
                return;
            }
            failures += 1;
            // An outage that was logged must not hide an error that outlasts it.
            if failures == self.etcd.members() || (was_passing && !is_passing) {
                tracing::error!(%cause, "cannot take part in the election");
                self.stand_by(Redirect { is_cut_off: true, ..self.told.clone() });
            }
            was_passing = is_passing;
            if !is_passing {
                let _ = self.etcd.resign().await;
            }
            sleep(if is_passing { RETRY_DELAY } else { REFUSAL_DELAY }).await;
        }
    }

    /// Watches the active server for a while, or serves a whole term.
    async fn take_a_look(&mut self) -> Result<(), Cause> {
        self.etcd.resign().await?;
        if let Some(incumbent) = self.etcd.incumbent().await? {
            let redirect = Redirect {
                epoch: incumbent.epoch,
                active: incumbent.addresses.clone(),
                is_cut_off: false,
            };
            if redirect != self.told && redirect.epoch > 0 {
                tracing::info!(
                    active = Address::join(&redirect.active),
                    epoch = redirect.epoch,
                    "standing by"
                );
            }
            self.stand_by(redirect);
            return Ok(self.etcd.await_change(&incumbent).await?);
        }
        let Some(office) = self.etcd.take_office(&self.addresses).await? else { return Ok(()) };
        let Office { record, allowance, tenure, scribe } = office;
        let start = next_epoch(self.roster, record)?.succeeding(allowance);
        let (epoch, ends, control) =
            (start.record().epoch, Cell::new(tenure.ends()), self.control.clone());
        let cause = tokio::select! {
            cause = keep(tenure, &ends, &control) => cause,
            cause = self.serve(start, scribe, &ends) => cause?,
        };
        tracing::warn!(epoch, cause, "stepping down");
        self.stand_by(Redirect { epoch, ..Redirect::default() });
        Ok(())
    }

    /// Writes the record until the term is over, and says why it is.
    async fn serve(
        &mut self,
        start: Start,
        mut scribe: Scribe,
        ends: &Cell<Time>,
    ) -> Result<String, EtcdError> {
        let epoch: Epoch = start.record().epoch;
        match scribe.write(start.record()).await {
            Err(deposed @ EtcdError::Deposed) => return Ok(deposed.to_string()),
            written => written?,
        }
        self.control.send([ToControl::Elected(Box::new(start), ends.get())]);
        self.complaint = None;
        loop {
            match self.orders.recv().await {
                Some(ToKeeper::Write(record)) if record.epoch == epoch => {
                    match scribe.write(&record).await {
                        Err(deposed @ EtcdError::Deposed) => return Ok(deposed.to_string()),
                        outcome => self
                            .control
                            .send([ToControl::Written(outcome.map_err(|it| it.to_string()))]),
                    }
                }
                Some(ToKeeper::Resign(ended)) if ended == epoch => return Ok(RAN_OUT.into()),
                // From an earlier term.
                Some(_) => {}
                None => return Ok("the server is stopping".into()),
            }
        }
    }

    fn stand_by(&mut self, redirect: Redirect) {
        self.told = redirect.clone();
        self.control.send([ToControl::StandBy(redirect)]);
        self.complaint = None;
    }
}

const RAN_OUT: &str = "its etcd lease has run out, by its own count";

/// Renews a tenure for as long as it can, and says why it cannot.
async fn keep(mut tenure: Tenure, ends: &Cell<Time>, control: &Mailbox<ToControl>) -> String {
    let (mut pause, mut trouble) = (tenure.lease / RENEWALS_PER_LEASE, String::new());
    loop {
        let renewal = async {
            sleep(pause).await;
            tenure.renew().await
        };
        match timeout(ends.get() - Time::now(), renewal).await {
            Ok(Ok(())) => {
                ends.set(tenure.ends());
                control.send([ToControl::Renewed(tenure.ends())]);
                (pause, trouble) = (tenure.lease / RENEWALS_PER_LEASE, String::new());
            }
            Ok(Err(deposed @ EtcdError::Deposed)) => return deposed.to_string(),
            Ok(Err(error)) => (pause, trouble) = (RETRY_DELAY, format!("; {error}")),
            Err(_) => return format!("{RAN_OUT}{trouble}"),
        }
    }
}
