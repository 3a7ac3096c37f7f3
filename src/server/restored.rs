//! Tells the next server that its record is an old copy (R8).

use std::path::Path;

use super::error::{Cause, StartError};
use crate::record::{EtcdConfig, FileStore, StoredSpace};

/// Declares that a stopped server's directory, with all of its spaces, has been restored from a copy. The
/// next server fails every recorded session, grants nothing for the longest lease allowed, and
/// flags every grant as suspect until an operator acknowledges that. It is safe to repeat.
pub fn declare_restored(state_dir: &Path) -> Result<(), StartError> {
    declare_in(state_dir)?;
    StoredSpace::all_in(state_dir)
        .map_err(Cause::from)?
        .iter()
        .try_for_each(|it| declare_in(&it.directory))
}

fn declare_in(state_dir: &Path) -> Result<(), StartError> {
    let no_record = || Cause::NoRecord(state_dir.into());
    if FileStore::is_absent(state_dir) {
        return Err(no_record().into());
    }
    let (mut store, record) = FileStore::open(state_dir).map_err(Cause::from)?;
    let mut record = record.ok_or_else(no_record)?;
    record.declare_restored();
    store.write(&record).map_err(Cause::Write)?;
    // Only its owner can read the record, and a service's user is seldom the operator.
    Ok(store.give_record_to_owner().map_err(Cause::Write)?)
}

/// Does what [`declare_restored`] does, for a record in etcd. Every server must be stopped.
pub fn declare_restored_in_etcd(etcd: &EtcdConfig) -> Result<(), StartError> {
    etcd.check().map_err(Cause::Config).and(super::check_etcd_is_built())?;
    #[cfg(feature = "etcd")]
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(declare(etcd))?;
    Ok(())
}

#[cfg(feature = "etcd")]
async fn declare(config: &EtcdConfig) -> Result<(), Cause> {
    use crate::record::etcd::{Directory, Etcd};

    let etcd = Etcd::new(config)?;
    let names = Directory::new(config)?.read_from_any().await?.spaces.into_keys();
    let mut spaces = Vec::from_iter(names.map(|name| etcd.for_space(name)));
    // No space is touched if any is still being served.
    for declares in [false, true] {
        for space in &mut spaces {
            declare_space(space, declares, config).await?;
        }
    }
    Ok(())
}

#[cfg(feature = "etcd")]
async fn declare_space(
    etcd: &mut crate::record::etcd::Etcd,
    declares: bool,
    config: &EtcdConfig,
) -> Result<(), Cause> {
    use crate::model::Address;

    const PROBE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);
    loop {
        let found =
            etcd.inspect().await?.ok_or_else(|| Cause::EmptyPrefix(config.prefix.clone()))?;
        // A snapshot has the key of the server that was active then, so the key alone says nothing.
        for &address in &found.active {
            if let Address::Tcp(socket) = address
                && std::net::TcpStream::connect_timeout(&socket, PROBE_TIMEOUT).is_ok()
            {
                return Err(Cause::StillServing(socket));
            }
        }
        if !declares || etcd.declare_restored(found).await? {
            return Ok(());
        }
    }
}
