//! The table that a planned stop leaves in the state directory (R6).
//!
//! It is never synced. One that a crash has damaged costs a grace, which a crash costs anyway.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use super::shard_thread::Delivery;
use super::threads::Mailbox;
use crate::replica::saved::{self, Unusable};
use crate::replica::{PassedTable, Stamp};

#[derive(Debug)]
pub struct TableFile(PathBuf);

impl TableFile {
    pub fn within(state_dir: &Path) -> Self {
        Self(state_dir.join("table"))
    }

    /// Ends the shards' term, and writes what they had.
    pub fn save(&self, stamp: Stamp, shards: &[Mailbox<Delivery>]) {
        let write = || -> io::Result<bool> {
            self.0.parent().map(fs::create_dir_all).transpose()?;
            // It has the value blocks, which only clients with a key may read.
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&self.0)?;
            let (sender, pieces) = mpsc::sync_channel(shards.len());
            shards.iter().for_each(|shard| shard.send([Delivery::Save(sender.clone())]));
            drop(sender);
            saved::write(stamp, shards.len(), pieces, BufWriter::new(file))
        };
        match write() {
            Ok(true) => return tracing::info!(path = ?self.0, "saved the table"),
            Ok(false) => tracing::warn!(
                "stopping before the grace or a blind recovery is over; the next start has a grace"
            ),
            Err(error) => {
                tracing::error!(path = ?self.0, %error, "cannot save the table; the next start has a grace");
            }
        }
        self.remove();
    }

    pub fn read(&self, seed: u64, bytes_max: usize) -> Option<Arc<PassedTable>> {
        let file = match File::open(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            file => file.map_err(Unusable::from),
        };
        let table = file.and_then(|file| saved::read(file, seed, bytes_max));
        let complain =
            |error: &_| tracing::warn!(path = ?self.0, %error, "cannot use the saved table");
        table.inspect_err(complain).ok().map(Arc::new)
    }

    /// It would do no harm if it stayed, being of an epoch that is over.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.0);
    }
}
