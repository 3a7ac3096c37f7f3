//! The thread that keeps the record in etcd. It follows the active server, or leads for a term (R5).

use std::cell::Cell;
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::error::{Cause, StartError};
use super::record_writer::{RecordWriter, next_epoch};
use super::threads::{Mailbox, Threads};
use crate::dispatch::{ToControl, ToWriter};
use crate::model::{Address, Time};
use crate::record::EtcdConfig;
use crate::record::etcd::{ActiveServer, Etcd, EtcdError, EtcdWriter, Leadership, Won};
use crate::roster::{RosterConfig, Start};
use crate::wire::Redirect;

/// After a member has not answered, before the next is tried.
const RETRY_DELAY: Duration = Duration::from_millis(25);
/// After an error that only an operator can mend.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
const RAN_OUT: &str = "its etcd lease has run out, by its own count";

/// Returns once the server knows its role, or has found no member that answers.
pub fn spawn(
    config: &EtcdConfig,
    roster: RosterConfig,
    addresses: Vec<Address>,
    control: Mailbox<ToControl>,
    threads: &mut Threads,
) -> Result<Box<dyn RecordWriter>, StartError> {
    let etcd = Etcd::new(config).map_err(Cause::Etcd)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ((sender, orders), (start_error, started)) = (unbounded_channel(), mpsc::channel());
    let (_stop, stopped) = oneshot::channel();
    let (start_error, redirect) = (Some(start_error), Redirect::default());
    let mut candidate =
        Candidate { etcd, roster, addresses, control, orders, start_error, redirect };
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
    roster: RosterConfig,
    addresses: Vec<Address>,
    control: Mailbox<ToControl>,
    orders: UnboundedReceiver<ToWriter>,
    /// For an error that stops the server from starting. Dropped once it has started.
    start_error: Option<mpsc::Sender<Cause>>,
    /// What clients are told while it stands by.
    redirect: Redirect,
}

impl Candidate {
    async fn run(&mut self) {
        let (mut failures, mut was_transient) = (0, true);
        loop {
            let Err(cause) = self.follow_or_lead().await else {
                (failures, was_transient) = (0, true);
                continue;
            };
            let is_transient =
                matches!(cause, Cause::Etcd(EtcdError::Unavailable(_) | EtcdError::NotFound));
            if let Some(start_error) = self.start_error.take_if(|_| !is_transient) {
                let _ = start_error.send(cause);
                return;
            }
            failures += 1;
            // An outage that was logged must not hide an error that outlasts it.
            if failures == self.etcd.members() || (was_transient && !is_transient) {
                tracing::error!(%cause, "cannot take part in the election");
                self.stand_by(Redirect { is_cut_off: true, ..self.redirect.clone() });
            }
            was_transient = is_transient;
            if !is_transient {
                let _ = self.etcd.resign().await;
            }
            sleep(if is_transient { RETRY_DELAY } else { REFUSAL_DELAY }).await;
        }
    }

    async fn follow_or_lead(&mut self) -> Result<(), Cause> {
        self.etcd.resign().await?;
        if let Some(active) = self.etcd.active().await? {
            self.follow(&active).await?;
        } else if let Some(won) = self.etcd.campaign(&self.addresses).await? {
            self.lead(won).await?;
        }
        Ok(())
    }

    /// Sends clients to the active server, until it may have changed.
    async fn follow(&mut self, active: &ActiveServer) -> Result<(), EtcdError> {
        let epoch = active.epoch;
        let redirect = Redirect { epoch, active: active.addresses.clone(), is_cut_off: false };
        if redirect != self.redirect && epoch > 0 {
            tracing::info!(active = Address::join(&redirect.active), epoch, "standing by");
        }
        self.stand_by(redirect);
        self.etcd.await_change(active).await
    }

    /// Serves a whole term.
    async fn lead(&mut self, won: Won) -> Result<(), Cause> {
        let start = next_epoch(self.roster, won.record)?.succeeding(won.allowance);
        let (epoch, control) = (start.record().epoch, self.control.clone());
        let ends = Cell::new(won.leadership.ends());
        let cause = tokio::select! {
            cause = keep_renewing(won.leadership, &ends, &control) => cause,
            written = self.write_records(start, won.writer, &ends) => match written {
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
    ) -> Result<&'static str, EtcdError> {
        let epoch = start.record().epoch;
        writer.write(start.record()).await?;
        self.control.send([ToControl::Elected(Box::new(start), ends.get())]);
        self.start_error = None;
        sweep(&mut writer).await;
        while let Some(order) = self.orders.recv().await {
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

    fn stand_by(&mut self, redirect: Redirect) {
        self.redirect = redirect.clone();
        self.control.send([ToControl::StandBy(redirect)]);
        self.start_error = None;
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
