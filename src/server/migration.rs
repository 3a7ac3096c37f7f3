//! Moves a cluster's record from a state directory into etcd.

use std::path::Path;

use super::error::{Cause, StartError};
use crate::record::etcd::Etcd;
use crate::record::{EtcdConfig, FileStore};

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
    for offered in [None, Some(&record)] {
        let found = runtime.block_on(etcd.store_if_empty(offered)).map_err(Cause::Etcd)?;
        // An older copy of this cluster's record is no more use than another cluster's.
        if found.is_some_and(|(cluster, epoch)| cluster != record.cluster || epoch < record.epoch) {
            return Err(Cause::Occupied(config.prefix.clone()).into());
        }
        store.retire()?;
    }
    Ok(())
}
