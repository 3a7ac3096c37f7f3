//! The record as a local file, replaced by rename so that a crash at any byte leaves a whole one.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Damage, Record, RecordStore};

const RECORD: &str = "record";
const DRAFT: &str = "record.new";
/// What the record is renamed to when it moves to etcd.
const RETIRED: &str = "record.moved";
/// A server that has just been killed keeps its lock until the kernel has torn it down.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another server is using {0:?}; stop it, or give this one its own --state-dir")]
    InUse(PathBuf),
    #[error(
        "the record {0:?} is damaged or unusable, and was left untouched: {1}. Restore or remove \
         it, and keep the server stopped for the longest lease before starting it again"
    )]
    Damaged(PathBuf, Damage),
    #[error(
        "the record in {0:?} has been moved to etcd; start the server with --etcd. If `heirlock \
         migrate` did not finish, run it again first"
    )]
    Retired(PathBuf),
    #[error("cannot use the state directory {0:?}: {1}; choose another with --state-dir")]
    Io(PathBuf, io::Error),
}

/// A state directory, locked for as long as this lives.
pub struct FileStore {
    path: PathBuf,
    directory: File,
}

impl FileStore {
    /// Takes a directory, making it if need be, and reads the record if there is one.
    pub fn open(path: &Path) -> Result<(Self, Option<Record>), OpenError> {
        let store = Self::lock(path)?;
        if path.join(RETIRED).exists() {
            return Err(OpenError::Retired(path.into()));
        }
        Ok((store, read(path, RECORD)?))
    }

    /// The record in a directory that a server may be using.
    pub fn peek(path: &Path) -> Result<Option<Record>, OpenError> {
        read(path, RECORD)
    }

    /// Like [`open`](Self::open), but it also reads a record that is retired already.
    pub fn open_to_retire(path: &Path) -> Result<(Self, Option<Record>), OpenError> {
        Ok((Self::lock(path)?, read(path, RECORD)?.or(read(path, RETIRED)?)))
    }

    /// Keeps any server from starting on this directory again.
    pub fn retire(&self) -> io::Result<()> {
        if self.path.join(RECORD).exists() {
            fs::rename(self.path.join(RECORD), self.path.join(RETIRED))?;
        }
        self.directory.sync_all()
    }

    fn lock(path: &Path) -> Result<Self, OpenError> {
        let failed = |error| OpenError::Io(path.into(), error);
        create_durably(path).map_err(failed)?;
        // The lock is on the directory itself, so there is no lock file for anyone to delete.
        let directory = File::open(path).map_err(failed)?;
        let give_up_at = Instant::now() + LOCK_TIMEOUT;
        while let Err(error) = directory.try_lock() {
            match error {
                TryLockError::Error(error) => return Err(failed(error)),
                _ if Instant::now() >= give_up_at => return Err(OpenError::InUse(path.into())),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
        Ok(Self { path: path.into(), directory })
    }

    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        let draft = self.path.join(DRAFT);
        // It holds the sessions' keys.
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(draft, self.path.join(RECORD))?;
        self.directory.sync_all()
    }
}

impl RecordStore for FileStore {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        let with_path =
            |error: io::Error| io::Error::new(error.kind(), format!("{:?}: {error}", self.path));
        self.replace(&record.to_bytes()).map_err(with_path)
    }
}

fn read(directory: &Path, name: &str) -> Result<Option<Record>, OpenError> {
    let file = directory.join(name);
    match fs::read(&file) {
        Ok(bytes) => {
            Record::from_bytes(&bytes).map(Some).map_err(|it| OpenError::Damaged(file, it))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(OpenError::Io(directory.into(), error)),
    }
}

/// A new directory survives a power cut only once its parent has been synced.
fn create_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|it| !it.exists()).count();
    fs::create_dir_all(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::format::tests::sample;

    #[test]
    fn a_crash_at_any_byte_of_a_write_leaves_the_old_record() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("not/yet/there");
        let (mut store, found) = FileStore::open(&path).unwrap();
        assert_eq!(found, None);
        store.write(&sample()).unwrap();
        drop(store);

        let next = Record { epoch: 6, ..sample() };
        let bytes = next.to_bytes();
        for written in 0..=bytes.len() {
            fs::write(path.join(DRAFT), &bytes[..written]).unwrap();
            assert_eq!(FileStore::open(&path).unwrap().1, Some(sample()));
        }
        let shorter = Record { sessions: Vec::new(), ..next };
        FileStore::open(&path).unwrap().0.write(&shorter).unwrap();
        assert_eq!(FileStore::open(&path).unwrap().1, Some(shorter));
    }
}
