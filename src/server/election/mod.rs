//! The thread that keeps the records in etcd. For each space it follows the active server, or leads
//! for a term (R5). Each of these is a task:
//!
//! ```text
//! default     campaigns for `default`, under a lease of its own ──┐
//! registry    keeps the server's lease, and reads the directory   ├─► leader: one term
//!   └ views ─► seats     a task for each named space: named ──────┘
//!           ├► planner   says who follows this server's spaces; `placement` decides
//!           └► steward   carries out an operator's orders
//! ```

mod default;
mod leader;
mod named;
mod placement;
mod planner;
mod registry;
mod seats;
mod steward;

use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

use super::advertised::Advertised;
use super::error::{Cause, StartError};
use super::etcd_gauge;
use super::record_writer::{Charter, Errand, RecordWriter};
use super::threads::Threads;
use crate::dispatch::{SpaceId, Ticket, ToServer, ToWriter};
use crate::model::SpaceName;
use crate::model::limits::STANDBY_PATIENCE;
use crate::record::EtcdConfig;
use crate::record::etcd::{Directory, Etcd, EtcdError};
use crate::wire::Unready;
use crate::wire::spaces::SpaceQuery;
use leader::Leader;
use registry::Registry;
use seats::Seats;
use steward::Steward;

/// After a member has not answered, before the next is tried.
const RETRY_DELAY: Duration = Duration::from_millis(25);
/// After an error that only an operator can mend.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// Long enough for a standby that is in step to notice the vacancy, and take over.
const PRECEDENCE: Duration = STANDBY_PATIENCE.saturating_mul(3);
/// Long enough for the server whose turn it is to take a vacant space.
const COURTESY: Duration = Duration::from_secs(1);

/// Returns once the server knows its role for `default`, or has found no member that answers.
pub fn spawn(
    config: &EtcdConfig,
    Charter { roster, settings, tables, herald }: Charter,
    addresses: Advertised,
    threads: &mut Threads,
) -> Result<Box<dyn RecordWriter>, StartError> {
    // Each has a connection of its own, since a call that times out fails all others on it.
    let [etcd, gauged, shared] = [(); 3].map(|()| Etcd::new(config).map_err(Cause::Etcd));
    let [listed, changed] = [(); 2].map(|()| Directory::new(config).map_err(Cause::Etcd));
    let (etcd, gauged, shared, listed, changed) = (etcd?, gauged?, shared?, listed?, changed?);
    let (config, control) = (config.clone(), herald.control.clone());
    control.tell_server(ToServer::Etcd(etcd_gauge::first_row(&config)));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ((default, mut orders), (named, named_orders)) = (unbounded_channel(), unbounded_channel());
    let ((questions, asked), (start_error, started)) = (unbounded_channel(), mpsc::channel());
    let ((_stop, stopped), saved) = (oneshot::channel(), tables.read(SpaceName::DEFAULT, settings));
    // Here, since reading them on the thread would hold up its renewals.
    let named_tables = tables.read_named(settings);
    let with_table = Vec::from_iter(named_tables.keys().copied().chain([SpaceName::DEFAULT]));
    threads.spawn("record", None, move |_| {
        let (mut registry, views) = Registry::new(listed, addresses.clone());
        let leader = Leader {
            id: SpaceId::DEFAULT,
            space: SpaceName::DEFAULT,
            roster,
            settings: None,
            max_memory: settings.max_memory,
            addresses,
            views: views.clone(),
            control: control.clone(),
            saved,
            replica: None,
            has_had_sessions: Rc::default(),
        };
        let steward = Steward {
            directory: changed.clone(),
            etcd: shared.for_space(SpaceName::DEFAULT),
            views: views.clone(),
            default: settings,
        };
        let seats = Seats::new(&leader, shared, herald, named_tables);
        let planner = planner::run(changed, views, roster.replicate, seats.in_use());
        let (fresh, mut candidate) =
            (seats.fresh(), default::Candidate::new(etcd, leader, start_error));
        LocalSet::new().block_on(&runtime, async {
            // Boxed, since an unoptimized build would copy them all over the stack.
            tokio::select! {
                () = Box::pin(candidate.run(&mut orders)) => {}
                () = Box::pin(registry.run()) => {}
                () = seats.run(named_orders) => {}
                () = Box::pin(planner) => {}
                () = Box::pin(steward.run(asked, fresh, control.clone())) => {}
                () = Box::pin(etcd_gauge::run(gauged, &config, control)) => {}
                _ = stopped => {}
            }
            // So that others take over now, and not when the leases run out.
            tokio::join!(Box::pin(candidate.resign()), Box::pin(registry.resign()));
        });
        // A name's look-up may hang.
        runtime.shutdown_background();
        Ok(())
    })?;
    started.recv().map_or(Ok(()), Err)?;
    with_table.into_iter().for_each(|space| tables.remove(space));
    Ok(Box::new(Handle { default, named, questions, _stop }))
}

/// Dropping it stops the thread, even in the middle of a call to etcd.
struct Handle {
    default: UnboundedSender<ToWriter>,
    named: UnboundedSender<(SpaceId, ToWriter)>,
    questions: UnboundedSender<(Ticket, SpaceQuery)>,
    _stop: oneshot::Sender<()>,
}

impl RecordWriter for Handle {
    fn send(&self, errand: Errand) {
        match errand {
            Errand::Order(SpaceId::DEFAULT, order) => _ = self.default.send(order),
            Errand::Order(space, order) => _ = self.named.send((space, order)),
            Errand::Question(ticket, query) => _ = self.questions.send((ticket, query)),
        }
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
