//! The thread that writes the record, so that a slow disk never delays a heartbeat. This is the one
//! for a file; `election.rs` has the one for etcd.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{SystemTime, UNIX_EPOCH};

use super::error::{Cause, StartError};
use super::threads::{Mailbox, Threads};
use super::{ServerConfig, random};
use crate::dispatch::{ToControl, ToWriter};
use crate::model::Time;
use crate::record::{FileStore, Record, RecordStore, Volatile};
use crate::replica::PassedTable;
use crate::roster::{RosterConfig, Start};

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
        threads.spawn("record", None, move |_| {
            while let Ok(ToWriter::Write(record)) = orders.recv() {
                control
                    .send([ToControl::Written(store.write(&record).map_err(|it| it.to_string()))]);
            }
            io::Result::Ok(())
        })?;
        Ok(Box::new(sender))
    }
}

/// With no record, it starts a new cluster.
pub fn next_epoch(
    config: RosterConfig,
    record: Option<Record>,
    table: Option<Arc<PassedTable>>,
) -> Result<Start, Cause> {
    let [high, low] = [random(), random()].map(|it| it.map(u128::from).map_err(Cause::System));
    let record = record.unwrap_or(Record { cluster: high? << 64 | low?, ..Record::default() });
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(Start::new(config, record, table, wall.as_nanos() as u64)?)
}
