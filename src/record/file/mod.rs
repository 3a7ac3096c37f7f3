//! The record as a local file, replaced by rename so that a crash at any byte leaves a whole one.
//! Its pages of marks are files beside it, which are durable before it names them.

mod spaces;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::format::Outline;
use super::page::Inventory;
use super::{Damage, PageName, Record};
use crate::model::limits::MARK_PAGES_PER_WRITE_MAX;
pub use spaces::StoredSpace;

const RECORD: &str = "record";
/// It is empty, and only there to be locked.
const LOCK: &str = "lock";
/// What a page's file name starts with.
const PAGE: &str = "marks.";
/// What a file's name ends with until it is whole.
const DRAFT: &str = ".new";
/// What the record is renamed to when it moves to etcd.
const RETIRED: &str = "record.moved";
/// A server that has just been killed keeps its lock until the kernel has torn it down.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a reader starts again because a running server has replaced the record under it.
const READS_MAX: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another server is using {0:?}; stop it, or name another --state-dir")]
    InUse(PathBuf),
    #[error(
        "the record {0:?} is damaged or unusable, and was left untouched: {1}. Restore it and run \
         `heirlock record restored`; or remove it, and keep the server stopped for the longest lease"
    )]
    Damaged(PathBuf, Damage),
    #[error(
        "the record in {0:?} has been moved to etcd; start the server with --etcd. If `heirlock \
         migrate` did not finish, run it again first"
    )]
    Retired(PathBuf),
    #[error("the settings {0:?} are damaged or of a later release: {1}; mend them, or upgrade")]
    Settings(PathBuf, String),
    #[error("cannot use the state directory {0:?}: {1}; choose another with --state-dir")]
    Io(PathBuf, io::Error),
}

/// A state directory, locked for as long as this lives.
pub struct FileStore {
    path: PathBuf,
    directory: File,
    _lock: File,
    pages: Inventory,
}

impl FileStore {
    /// Takes a directory, making it if need be, and reads the record if there is one.
    pub fn open(path: &Path) -> Result<(Self, Option<Record>), OpenError> {
        let mut store = Self::lock(path)?;
        if path.join(RETIRED).exists() {
            return Err(OpenError::Retired(path.into()));
        }
        let record = read(path, RECORD)?;
        store.pages = Inventory::new(record.as_ref());
        Ok((store, record))
    }

    /// For a command that is to leave a mistyped directory alone: opening makes it, and a file in it.
    pub fn is_absent(path: &Path) -> bool {
        [RECORD, RETIRED].iter().all(|name| matches!(path.join(name).try_exists(), Ok(false)))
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

    /// If root has written the record, gives it to the directory's owner.
    pub fn give_record_to_owner(&self) -> io::Result<()> {
        give_to_owner(
            &self.directory,
            &File::options()
                .read(true)
                .custom_flags(libc::O_NOFOLLOW)
                .open(self.path.join(RECORD))?,
        )
    }

    /// The directory's lock cannot be deleted, and is the one that the first release heeds. But over
    /// NFS only a regular file's reaches other hosts.
    fn lock(path: &Path) -> Result<Self, OpenError> {
        let failed = |error| OpenError::Io(path.into(), error);
        let give_up_at = Instant::now() + LOCK_TIMEOUT;
        let take = |file: File| loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                _ if Instant::now() >= give_up_at => return Err(OpenError::InUse(path.into())),
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        let directory =
            take(create_durably(path).and_then(|()| File::open(path)).map_err(failed)?)?;
        let lock = File::options()
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path.join(LOCK));
        let _lock = take(lock.map_err(failed)?)?;
        // A root that may not give files away can still serve.
        let _ = give_to_owner(&directory, &_lock);
        Ok(Self { path: path.into(), directory, _lock, pages: Inventory::new(None) })
    }

    fn replace(&mut self, record: &Record) -> io::Result<()> {
        // In batches, since each file takes a descriptor.
        for pages in self.pages.begin(record).chunks(MARK_PAGES_PER_WRITE_MAX) {
            self.put(pages.iter().map(|it| (page_file(it.name()), it.to_bytes(record.cluster))))?;
        }
        self.put([(RECORD.into(), record.outline_bytes())])?;
        self.pages.confirm(record);
        Ok(())
    }

    /// A page goes by rename too, since the record of a write that failed late may name it.
    fn put(&self, files: impl IntoIterator<Item = (String, Vec<u8>)>) -> io::Result<()> {
        let mut drafts = Vec::new();
        for (name, bytes) in files {
            let draft = self.path.join(format!("{name}{DRAFT}"));
            // The record holds the sessions' keys.
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&bytes)?;
            drafts.push((file, draft, name));
        }
        // Apart from the writes and the renames, so that the files can share a journal commit.
        drafts.iter().try_for_each(|(file, ..)| file.sync_all())?;
        drafts.iter().try_for_each(|(_, draft, name)| fs::rename(draft, self.path.join(name)))?;
        self.directory.sync_all()
    }

    /// Removes the pages that the record does not name, and drafts of pages.
    fn sweep(&mut self) -> io::Result<()> {
        let Some(kept) = self.pages.sweep_around() else { return Ok(()) };
        let is_litter = |name: &str| match name.strip_suffix(DRAFT) {
            Some(name) => PageName::parse(name).is_some(),
            None => PageName::parse(name).is_some_and(|name| !kept.contains(&name)),
        };
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            if name.to_str().and_then(|it| it.strip_prefix(PAGE)).is_some_and(is_litter) {
                fs::remove_file(self.path.join(name))?;
            }
        }
        self.pages.swept();
        Ok(())
    }

    /// Replaces the record durably. After an error or a crash, the old or the new one stands.
    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        self.replace(record)
            .map_err(|error| io::Error::new(error.kind(), format!("{:?}: {error}", self.path)))?;
        // The record stands, and the next write tries again.
        if let Err(error) = self.sweep() {
            tracing::warn!(%error, directory = ?self.path, "cannot remove old pages of marks");
        }
        Ok(())
    }
}

fn give_to_owner(directory: &File, file: &File) -> io::Result<()> {
    let (directory, its) = (directory.metadata()?, file.metadata()?);
    if its.uid() == 0 && its.nlink() == 1 && directory.uid() != 0 {
        fchown(file, Some(directory.uid()), Some(directory.gid()))?;
        file.sync_all()?;
    }
    Ok(())
}

fn page_file(name: PageName) -> String {
    format!("{PAGE}{name}")
}

fn read(directory: &Path, name: &str) -> Result<Option<Record>, OpenError> {
    let damaged = |damage| OpenError::Damaged(directory.join(name), damage);
    // Pages never change, so each try has only the new ones to read.
    let mut pages = BTreeMap::new();
    for _ in 0..READS_MAX {
        let Some(bytes) = read_file(directory, name)? else { return Ok(None) };
        let outline = Outline::from_bytes(&bytes).map_err(damaged)?;
        let mut named = BTreeMap::new();
        for page in outline.stored_pages() {
            let found = match pages.remove(&page) {
                None => read_file(directory, &page_file(page))?,
                known => known,
            };
            named.extend(found.map(|bytes| (page, bytes)));
        }
        pages = named;
        let is_whole = outline.stored_pages().all(|page| pages.contains_key(&page));
        if is_whole || read_file(directory, name)? == Some(bytes) {
            let record = outline.fill(|page| pages.get(&page).map(Vec::as_slice));
            return record.map(Some).map_err(damaged);
        }
    }
    Err(OpenError::InUse(directory.into()))
}

fn read_file(directory: &Path, name: &str) -> Result<Option<Vec<u8>>, OpenError> {
    match fs::read(directory.join(name)) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(OpenError::Io(
            directory.into(),
            io::Error::new(error.kind(), format!("{name}: {error}")),
        )),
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
mod tests;
