//! The thread that writes the record, so that a slow disk never delays a heartbeat. This is the one
//! for a file; `election.rs` has the one for etcd.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::error::{Cause, StartError};
use super::threads::{Mailbox, Stop, Threads};
use super::{ServerConfig, random};
use crate::dispatch::{ToControl, ToWriter};
use crate::model::Time;
use crate::record::{FileStore, Record, RecordStore, Volatile};
use crate::replica::PassedTable;
use crate::roster::{RosterConfig, Start};

const RETRY_DELAY: Duration = Duration::from_millis(50);

/// Dropping it stops the thread.
pub trait RecordWriter: Send {
    fn send(&self, order: ToWriter);
}

impl RecordWriter for mpsc::Sender<ToWriter> {
    fn send(&self, order: ToWriter) {
        let _ = mpsc::Sender::send(self, order);
    }
}

/// A store that this server has to itself, and what was in it.
pub struct Local(Box<dyn RecordStore>, Option<Record>);

impl Local {
    pub fn open(config: &ServerConfig) -> Result<Self, Cause> {
        let Some(directory) = &config.state_dir else { return Ok(Self(Box::new(Volatile), None)) };
        let (store, record) = FileStore::open(directory)?;
        Ok(Self(Box::new(store), record))
    }

    /// Makes the server the active one, for good.
    pub fn spawn(
        self,
        roster: RosterConfig,
        table: Option<Arc<PassedTable>>,
        control: Mailbox<ToControl>,
        threads: &mut Threads,
    ) -> Result<Box<dyn RecordWriter>, StartError> {
        let Self(mut store, record) = self;
        let start = next_epoch(roster, record, table)?;
        store.write(start.record()).map_err(Cause::Write)?;
        control.send([ToControl::Elected(Box::new(start), Time::NEVER)]);
        let (sender, orders) = mpsc::channel();
        threads.spawn("record", None, move |stop| {
            for order in orders {
                control.send(match order {
                    ToWriter::Write(record) => {
                        Some(ToControl::Written(store.write(&record).map_err(|it| it.to_string())))
                    }
                    ToWriter::Disproved(_, record) => {
                        start_over(&mut *store, roster, record, stop)?
                    }
                    ToWriter::Resign(_) | ToWriter::TakeOver(..) => None,
                });
            }
            io::Result::Ok(())
        })?;
        Ok(Box::new(sender))
    }
}

/// Begins the term that follows a disproved record, as soon as it can be written. Until then the
/// server serves nobody (R8).
fn start_over(
    store: &mut dyn RecordStore,
    roster: RosterConfig,
    record: Record,
    stop: &Stop,
) -> io::Result<Option<ToControl>> {
    let start = next_epoch(roster, Some(record), None).map_err(io::Error::other)?;
    let mut has_failed = false;
    while let Err(error) = store.write(start.record()) {
        if !std::mem::replace(&mut has_failed, true) {
            tracing::error!(%error, "cannot record that the record is an old copy; serving nobody");
        }
        if stop.is_due() {
            return Ok(None);
        }
        std::thread::sleep(RETRY_DELAY);
    }
    Ok(Some(ToControl::Elected(Box::new(start), Time::NEVER)))
}

/// With no record, it starts a new cluster.
pub fn next_epoch(
    config: RosterConfig,
    record: Option<Record>,
    table: Option<Arc<PassedTable>>,
) -> Result<Start, Cause> {
    let draw = || Ok::<_, io::Error>(u128::from(random()?) << 64 | u128::from(random()?));
    let (cluster, key) = (draw().map_err(Cause::System)?, draw().map_err(Cause::System)?);
    let mut record = record.unwrap_or(Record { cluster, ..Record::default() });
    if record.receipt_key == 0 {
        record.receipt_key = key;
    }
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(Start::new(config, record, table, wall.as_nanos() as u64)?)
}
