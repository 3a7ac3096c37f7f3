//! The tables that a planned stop leaves in the state directory (R6).
//!
//! They are never synced. One that a crash has damaged costs a grace, which a crash costs anyway.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use super::shard_thread::Delivery;
use super::threads::Mailbox;
use crate::dispatch::{SpaceId, span_of};
use crate::model::{SpaceName, SpaceSettings};
use crate::replica::saved::{self, Unusable};
use crate::replica::{PassedTable, Stamp, table_bytes_max};

#[derive(Clone, Debug)]
pub struct TableFiles {
    pub state_dir: Option<PathBuf>,
    /// A random number that keys a table which is read.
    pub seed: u64,
}

impl TableFiles {
    fn path(&self, space: SpaceName) -> Option<PathBuf> {
        let name = if space.is_default() { "table".into() } else { format!("table.{space}") };
        Some(self.state_dir.as_ref()?.join(name))
    }

    /// Ends the shards' term for a space, and writes what they had.
    pub fn save(&self, Unsaved { id, space, stamp }: Unsaved, shards: &[Mailbox<Delivery>]) {
        let _span = span_of(space).entered();
        let Some(path) = self.path(space) else {
            return tracing::warn!(
                "no standby took the table, and there is no --state-dir to save it in; the next start has a grace"
            );
        };
        let write = || -> io::Result<bool> {
            path.parent().map(fs::create_dir_all).transpose()?;
            // It has the value blocks, which only clients with a key may read.
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
            let (sender, pieces) = mpsc::sync_channel(shards.len());
            shards.iter().for_each(|shard| shard.send([Delivery::Save(id, sender.clone())]));
            drop(sender);
            saved::write(stamp, shards.len(), pieces, BufWriter::new(file))
        };
        match write() {
            Ok(true) => return tracing::info!(?path, "saved the table"),
            Ok(false) => tracing::warn!(
                "stopping before the grace or a blind recovery is over; the next start has a grace"
            ),
            Err(error) => {
                tracing::error!(?path, %error, "cannot save the table; the next start has a grace");
            }
        }
        self.remove(space);
    }

    pub fn read(&self, space: SpaceName, settings: SpaceSettings) -> Option<Arc<PassedTable>> {
        let path = self.path(space)?;
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            file => file.map_err(Unusable::from),
        };
        let table = file.and_then(|file| {
            saved::read(file, self.seed, table_bytes_max(space, settings.max_memory))
        });
        let complain = |error: &_| tracing::warn!(?path, %error, "cannot use the saved table");
        table.inspect_err(complain).ok().map(Arc::new)
    }

    /// Those of all named spaces, before their settings are known. `most` has the server's memory.
    pub fn read_named(&self, most: SpaceSettings) -> BTreeMap<SpaceName, Arc<PassedTable>> {
        let files = self.state_dir.iter().flat_map(fs::read_dir).flatten().flatten();
        let spaces =
            files.filter_map(|it| it.file_name().to_str()?.strip_prefix("table.")?.parse().ok());
        spaces.filter_map(|space| Some((space, self.read(space, most)?))).collect()
    }

    /// It would do no harm if it stayed, being of an epoch that is over.
    pub fn remove(&self, space: SpaceName) {
        let _ = self.path(space).map(fs::remove_file);
    }
}

/// A space that has stopped, and whose locks no standby has taken.
pub struct Unsaved {
    pub id: SpaceId,
    pub space: SpaceName,
    pub stamp: Stamp,
}
