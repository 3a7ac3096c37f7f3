//! The thread that writes the records, so that a slow disk never delays a heartbeat. This is the one
//! for files; `election` has the one for etcd.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::catalog::{Herald, Objection};
use super::error::{Cause, StartError};
use super::table_file::TableFiles;
use super::threads::Threads;
use super::{ServerConfig, random};
use crate::dispatch::{SpaceId, Ticket, ToControl, ToServer, ToWriter, span_of};
use crate::model::{Address, SettingChanges, SpaceName, SpaceSettings, Time};
use crate::record::{FileStore, Record, StoredSpace};
use crate::replica::PassedTable;
use crate::roster::{RosterConfig, Start};
use crate::wire::operator::Text;
use crate::wire::spaces::{Listed, ServerRow, SpaceQuery, SpaceRow};

const RETRY_DELAY: Duration = Duration::from_millis(50);

pub enum Errand {
    Order(SpaceId, ToWriter),
    Question(Ticket, SpaceQuery),
}

/// Dropping it stops the thread.
pub trait RecordWriter: Send {
    fn send(&self, errand: Errand);
}

impl RecordWriter for mpsc::Sender<Errand> {
    fn send(&self, errand: Errand) {
        let _ = mpsc::Sender::send(self, errand);
    }
}

/// What either writer is given.
pub struct Charter {
    /// That of `default`.
    pub roster: RosterConfig,
    pub settings: SpaceSettings,
    pub tables: TableFiles,
    pub herald: Herald,
}

/// A space's store, and what is in it. With no state directory there is no store.
struct Kept {
    name: SpaceName,
    settings: SpaceSettings,
    store: Option<FileStore>,
    /// The last that was to be written. Even a write that has failed may stand.
    record: Option<Record>,
}

impl Kept {
    fn open(
        name: SpaceName,
        settings: SpaceSettings,
        directory: Option<PathBuf>,
    ) -> Result<Self, Cause> {
        let (store, record) = directory.as_deref().map(FileStore::open).transpose()?.unzip();
        Ok(Self { name, settings, store, record: record.flatten() })
    }

    fn write(&mut self, record: Record) -> io::Result<()> {
        let record = self.record.insert(record);
        self.store.iter_mut().try_for_each(|store| store.write(record))
    }

    /// Makes the first write of an epoch.
    fn start(
        &mut self,
        roster: RosterConfig,
        table: Option<Arc<PassedTable>>,
    ) -> Result<ToControl, Cause> {
        let roster = if self.name.is_default() { roster } else { roster.with(self.settings) };
        let start = next_epoch(roster, self.record.clone(), table)?;
        self.store.iter_mut().try_for_each(|it| it.write(start.record())).map_err(Cause::Write)?;
        self.record = Some(start.record().clone());
        Ok(ToControl::Elected(Box::new(start), Time::NEVER))
    }
}

/// The stores that this server has to itself.
pub struct Local {
    state_dir: Option<PathBuf>,
    default: Kept,
    named: Vec<Kept>,
}

impl Local {
    pub fn open(config: &ServerConfig) -> Result<Self, Cause> {
        let state_dir = config.state_dir.clone();
        let default = Kept::open(SpaceName::DEFAULT, SpaceSettings::default(), state_dir.clone())?;
        let stored = state_dir.as_deref().map(StoredSpace::all_in).transpose()?.unwrap_or_default();
        let named =
            stored.into_iter().map(|it| Kept::open(it.name, it.settings, Some(it.directory)));
        Ok(Self { state_dir, default, named: named.collect::<Result<_, _>>()? })
    }

    /// Makes the server the active one for every space, for good.
    pub fn spawn(
        self,
        charter: Charter,
        address: Address,
        threads: &mut Threads,
    ) -> Result<Box<dyn RecordWriter>, StartError> {
        let Self { state_dir, default, named } = self;
        let default = Kept { settings: charter.settings, ..default };
        let (spaces, disproved) = Default::default();
        let mut keeper = Keeper { charter, state_dir, address, spaces, disproved };
        for mut kept in [default].into_iter().chain(named) {
            let _span = span_of(kept.name).entered();
            let table = keeper.charter.tables.read(kept.name, kept.settings);
            let elected = kept.start(keeper.charter.roster, table)?;
            keeper.charter.tables.remove(kept.name);
            keeper.serve(kept, elected);
        }
        let (sender, errands) = mpsc::channel();
        threads.spawn("record", None, move |_| keeper.run(&errands))?;
        Ok(Box::new(sender))
    }
}

/// Each space has one write under way at most, so they take turns.
struct Keeper {
    charter: Charter,
    state_dir: Option<PathBuf>,
    address: Address,
    spaces: BTreeMap<SpaceId, Kept>,
    /// Spaces that serve nobody until a new term can be written (R8), and when to try that.
    disproved: BTreeMap<SpaceId, Time>,
}

impl Keeper {
    fn serve(&mut self, kept: Kept, elected: ToControl) {
        let herald = &mut self.charter.herald;
        let id = if kept.name.is_default() {
            SpaceId::DEFAULT
        } else {
            herald.open(kept.name, kept.settings)
        };
        herald.control.tell(id, elected);
        self.spaces.insert(id, kept);
    }

    fn run(&mut self, errands: &mpsc::Receiver<Errand>) -> io::Result<()> {
        loop {
            let patience = if self.disproved.is_empty() { Duration::MAX } else { RETRY_DELAY };
            match errands.recv_timeout(patience) {
                Ok(Errand::Order(space, order)) => self.obey(space, order),
                Ok(Errand::Question(ticket, query)) => {
                    let answer = self
                        .change(query)
                        .map(|()| self.rows().into())
                        .map_err(|it| it.to_string());
                    self.charter.herald.control.tell_server(ToServer::Answer(ticket, answer));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            self.start_over();
        }
    }

    fn obey(&mut self, space: SpaceId, order: ToWriter) {
        let Some(kept) = self.spaces.get_mut(&space) else { return };
        let _span = span_of(kept.name).entered();
        match order {
            ToWriter::Write(record) => {
                let outcome = kept.write(record).map_err(|it| it.to_string());
                self.charter.herald.control.tell(space, ToControl::Written(outcome));
            }
            ToWriter::Disproved(_, record) => {
                kept.record = Some(record);
                self.disproved.insert(space, Time(0));
            }
            ToWriter::Resign(_) | ToWriter::TakeOver(..) => {}
        }
    }

    fn start_over(&mut self) {
        let Charter { roster, herald, .. } = &self.charter;
        self.disproved.retain(|&space, due| {
            let Some(kept) = self.spaces.get_mut(&space) else { return false };
            if Time::now() < *due {
                return true;
            }
            let _span = span_of(kept.name).entered();
            let outcome = kept.start(*roster, None).map(|elected| herald.control.tell(space, elected));
            if let (Err(error), Time(0)) = (&outcome, *due) {
                tracing::error!(%error, "cannot record that the record is an old copy; serving nobody");
            }
            *due = Time::now() + RETRY_DELAY;
            outcome.is_err()
        });
    }

    fn change(&mut self, query: SpaceQuery) -> Result<(), Objection> {
        match query {
            SpaceQuery::List | SpaceQuery::Balance => Ok(()),
            SpaceQuery::Create { space: Text(name), settings } => self.create(name, &settings),
            SpaceQuery::Set { space: Text(name), settings } => {
                let (id, kept) = self.find(name)?;
                let settings = kept.settings.with(&settings).map_err(Objection::Settings)?;
                kept.store
                    .iter()
                    .try_for_each(|it| it.write_settings(settings))
                    .map_err(Objection::storage)?;
                kept.settings = settings;
                self.charter.herald.revise(id, settings);
                Ok(())
            }
            // A join that is under way is never answered, since its write comes after this.
            SpaceQuery::Delete { space: Text(name) } => {
                let (id, kept) = self.find(name)?;
                kept.record.iter().try_for_each(|it| Objection::to_deleting(name, it))?;
                kept.store
                    .iter()
                    .try_for_each(FileStore::delete_space)
                    .map_err(Objection::storage)?;
                self.spaces.remove(&id);
                self.charter.herald.close(id);
                Ok(())
            }
            SpaceQuery::Move { .. } | SpaceQuery::Drain { .. } => Err(Objection::Alone),
        }
    }

    fn find(&mut self, name: SpaceName) -> Result<(SpaceId, &mut Kept), Objection> {
        let found = self.spaces.iter_mut().find(|it| it.1.name == name && !name.is_default());
        found.map(|(&id, kept)| (id, kept)).ok_or(Objection::absent(name))
    }

    fn create(&mut self, name: SpaceName, changes: &SettingChanges) -> Result<(), Objection> {
        let others = self.spaces.values().map(|it| it.name).filter(|it| !it.is_default());
        let settings = Objection::to_creating(name, changes, others)?;
        let directory = self.state_dir.as_deref().map(|it| StoredSpace::directory_of(it, name));
        let mut kept = Kept::open(name, settings, directory).map_err(Objection::storage)?;
        let elected = kept.start(self.charter.roster, None).map_err(Objection::storage)?;
        kept.store
            .iter()
            .try_for_each(|it| it.write_settings(settings))
            .map_err(Objection::storage)?;
        self.serve(kept, elected);
        Ok(())
    }

    fn rows(&self) -> Vec<Listed> {
        let mut spaces = Vec::from_iter(self.spaces.values().map(|kept| SpaceRow {
            server: Some(Text(self.address)),
            epoch: kept.record.as_ref().map(|it| Text(it.epoch)),
            ..SpaceRow::new(kept.name, Some(kept.settings))
        }));
        spaces.sort_by_key(|row| row.space.0);
        let server =
            ServerRow { url: Text(self.address), draining: false, space_count: spaces.len() };
        spaces
            .into_iter()
            .map(|it| Listed::Space(it.into()))
            .chain([Listed::Server(server)])
            .collect()
    }
}

/// With no record, it starts a new cluster.
pub fn next_epoch(
    config: RosterConfig,
    record: Option<Record>,
    table: Option<Arc<PassedTable>>,
) -> Result<Start, Cause> {
    let mut record = record.map_or_else(first_record, Ok)?;
    if record.receipt_key == 0 {
        record.receipt_key = random_128()?;
    }
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(Start::new(config, record, table, wall.as_nanos() as u64)?)
}

pub fn first_record() -> Result<Record, Cause> {
    Ok(Record { cluster: random_128()?, ..Record::default() })
}

fn random_128() -> Result<u128, Cause> {
    let draw = || random().map(u128::from).map_err(Cause::System);
    Ok(draw()? << 64 | draw()?)
}
