//! Moves a cluster's record from a state directory into etcd.

use std::path::Path;

use super::error::{Cause, StartError};
use crate::record::etcd::{Directory, Etcd};
use crate::record::{EtcdConfig, FileStore, Record, StoredSpace};

/// The file is retired before etcd has the record, so that at no point could servers start on
/// both. If it stops in between, calling it again finishes the move.
pub fn move_to_etcd(state_dir: &Path, config: &EtcdConfig) -> Result<(), StartError> {
    let no_record = || Cause::NoRecord(state_dir.into());
    if FileStore::is_absent(state_dir) {
        return Err(no_record().into());
    }
    let (store, record) = FileStore::open_to_retire(state_dir).map_err(Cause::from)?;
    let record = record.ok_or_else(no_record)?;
    let mut etcd = Etcd::new(config).map_err(Cause::Etcd)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let named = StoredSpace::all_in(state_dir).map_err(Cause::from)?;
    let mut directory = Directory::new(config).map_err(Cause::Etcd)?;
    let prefix = &config.prefix;
    runtime.block_on(async {
        // `default` goes last. If it is there, so were the others, and some may have been deleted since.
        if offer(&mut etcd, &record, false, prefix).await? {
            return store.retire().map_err(Cause::System);
        }
        for StoredSpace { name, settings, directory: path } in named {
            let (store, record) = FileStore::open_to_retire(&path)?;
            let (record, mut etcd) = (record.ok_or(Cause::NoRecord(path))?, etcd.for_space(name));
            offer(&mut etcd, &record, false, prefix).await?;
            store.retire().map_err(Cause::System)?;
            offer(&mut etcd, &record, true, prefix).await?;
            directory.adopt(name, settings).await?;
        }
        store.retire().map_err(Cause::System)?;
        offer(&mut etcd, &record, true, prefix).await.map(drop)
    })?;
    Ok(())
}

/// Fails if etcd has another record in its place. Otherwise it stores this one if it is to, and says
/// whether it was there.
async fn offer(
    etcd: &mut Etcd,
    record: &Record,
    stores: bool,
    prefix: &str,
) -> Result<bool, Cause> {
    let found = etcd.store_if_empty(Some(record).filter(|_| stores)).await?;
    // An older copy of this cluster's record is no more use than another cluster's.
    match found.is_some_and(|(cluster, epoch)| cluster != record.cluster || epoch < record.epoch) {
        true => Err(Cause::Occupied(prefix.into())),
        false => Ok(found.is_some()),
    }
}
