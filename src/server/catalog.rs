//! What the two keepers of the record, on files and in etcd, have in common as keepers of the spaces.

use std::collections::BTreeMap;

use super::threads::{ControlMail, Mailbox};
use crate::dispatch::{SpaceId, ToControl, ToServer};
use crate::model::limits::SPACES_MAX;
use crate::model::{Address, SettingChanges, SpaceName, SpaceSettings};
use crate::record::Record;

/// Why an order about a space is not carried out.
#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("the space `{0}` exists already; change it with `heirlock space set`")]
    Exists(SpaceName),
    #[error("there is no space `{0}`; see `heirlock space list`")]
    Unknown(SpaceName),
    #[error("there are {SPACES_MAX} spaces already; delete one")]
    TooMany,
    #[error("`default` is always there, and has the settings of `heirlock serve`")]
    Default,
    #[error("{0}")]
    Settings(String),
    #[error(
        "the space `{0}` still has sessions ({1}); end them first, as `heirlock --space {0} nodes` lists them"
    )]
    HasSessions(SpaceName, usize),
    #[error(
        "the space `{0}` has marks or an open recovery; see `heirlock --space {0} recovery list`, \
         and clear or acknowledge them first"
    )]
    HasFailures(SpaceName),
    #[error("this server is alone; spaces move only between servers with --etcd")]
    Alone,
    #[error("no live server advertises {0}; see `heirlock status`")]
    NoServer(Address),
    #[error("{0} is being drained; name another, or run `heirlock drain --cancel {0}`")]
    Draining(Address),
    #[error(
        "the server of `{0}` is of a release that moves no space; stop it with SIGTERM instead"
    )]
    Unlisted(SpaceName),
    #[error("no other server could take the spaces of {0}")]
    LastServer(Address),
    #[error("{0}")]
    Storage(String),
}

impl Objection {
    pub fn storage(error: impl std::fmt::Display) -> Self {
        Self::Storage(error.to_string())
    }

    /// `others` are the named spaces that there are.
    pub fn to_creating(
        name: SpaceName,
        changes: &SettingChanges,
        others: impl Iterator<Item = SpaceName>,
    ) -> Result<SpaceSettings, Self> {
        match Vec::from_iter(others) {
            _ if name.is_default() => Err(Self::Default),
            others if others.contains(&name) => Err(Self::Exists(name)),
            others if others.len() >= SPACES_MAX => Err(Self::TooMany),
            _ => SpaceSettings::default().with(changes).map_err(Self::Settings),
        }
    }

    pub fn to_deleting(name: SpaceName, record: &Record) -> Result<(), Self> {
        match record.sessions.len() {
            _ if record.is_empty() => Ok(()),
            0 => Err(Self::HasFailures(name)),
            sessions => Err(Self::HasSessions(name, sessions)),
        }
    }

    /// For a name that is not among the named spaces.
    pub fn absent(name: SpaceName) -> Self {
        if name.is_default() { Self::Default } else { Self::Unknown(name) }
    }
}

/// Tells the control thread of the spaces.
pub struct Herald {
    pub control: Mailbox<ControlMail>,
    last: SpaceId,
    /// By space: the memory that its locks may take.
    memory: BTreeMap<SpaceId, usize>,
    /// What `default` leaves them. None once the log has said that they could take more.
    spare_memory: Option<usize>,
}

impl Herald {
    pub fn new(control: Mailbox<ControlMail>, spare_memory: usize) -> Self {
        Self {
            control,
            last: SpaceId::DEFAULT,
            memory: BTreeMap::new(),
            spare_memory: Some(spare_memory),
        }
    }

    pub fn open(&mut self, name: SpaceName, settings: SpaceSettings) -> SpaceId {
        self.last.0 += 1;
        self.control.tell_server(ToServer::Open(self.last, name, settings));
        self.note_memory(self.last, settings);
        self.last
    }

    pub fn revise(&mut self, space: SpaceId, settings: SpaceSettings) {
        self.control.tell(space, ToControl::Revise(settings));
        self.note_memory(space, settings);
    }

    pub fn close(&mut self, space: SpaceId) {
        self.control.tell_server(ToServer::Close(space));
        self.memory.remove(&space);
    }

    fn note_memory(&mut self, space: SpaceId, settings: SpaceSettings) {
        self.memory.insert(space, settings.max_memory);
        let bytes = self.memory.values().copied().fold(0, usize::saturating_add);
        if let Some(spare) = self.spare_memory.take_if(|spare| bytes > *spare) {
            tracing::warn!(
                bytes,
                spare,
                "if every space filled up here, memory would run out before locks are refused; lower \
                 --max-memory, of the server or of some spaces"
            );
        }
    }
}
