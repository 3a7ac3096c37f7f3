//! The record in etcd, and the key that says which server may write it (R5).
//! `docs/failover.md` lists the keys.

mod leadership;
mod members;
mod parts;

use std::time::Duration;

use etcd_client::{
    Compare, CompareOp, GetOptions, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse, WatchOptions,
};

use super::{EtcdConfig, Record};
use crate::model::{Address, Epoch, Time};
pub use leadership::{EtcdWriter, Leadership, Won};
pub use members::EtcdError;
use members::Members;

/// A standby asks again this often, in case its watch has silently died.
const WATCH_TIME: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct KeyNames {
    active: String,
    serial: String,
    allowance: String,
    prefix: String,
}

impl KeyNames {
    fn part(&self, index: usize) -> String {
        format!("{}/record/{index:02}", self.prefix)
    }

    fn get_parts(&self) -> TxnOp {
        TxnOp::get(self.part(0), Some(GetOptions::new().with_range(self.part(parts::COUNT))))
    }

    fn put_active(&self, epoch: Epoch, addresses: &[Address], lease: i64) -> TxnOp {
        let value = format!("{epoch} {}", Address::join(addresses));
        TxnOp::put(self.active.as_str(), value, Some(PutOptions::new().with_lease(lease)))
    }

    fn is_vacant(&self) -> Compare {
        Compare::create_revision(self.active.as_str(), CompareOp::Equal, 0)
    }
}

/// The server that has the `active` key.
pub struct ActiveServer {
    /// Zero until it has written the record.
    pub epoch: Epoch,
    /// Where its clients are to go.
    pub addresses: Vec<Address>,
    /// As of when this was read.
    revision: i64,
}

/// A server's, or a command's, connection to etcd.
pub struct Etcd {
    members: Members,
    keys: KeyNames,
    lease_wanted: Duration,
    /// The etcd lease that the `active` key may be under.
    lease: Option<i64>,
}

impl Etcd {
    /// It reads the files that `config` names, and does not connect yet.
    pub fn new(config: &EtcdConfig) -> Result<Self, EtcdError> {
        let prefix = config.prefix.trim_end_matches('/').to_string();
        let [active, serial, allowance] =
            ["active", "serial", "allowance"].map(|it| format!("{prefix}/{it}"));
        let keys = KeyNames { active, serial, allowance, prefix };
        Ok(Self { members: Members::new(config)?, keys, lease_wanted: config.lease, lease: None })
    }

    /// How many members there are to try.
    pub fn members(&self) -> usize {
        self.members.len()
    }

    pub async fn active(&mut self) -> Result<Option<ActiveServer>, EtcdError> {
        let key = self.keys.active.as_str();
        let found = self.members.call(async |client| client.get(key, None).await).await?;
        Ok(found.kvs().first().map(|active| {
            let text = String::from_utf8_lossy(active.value());
            let (epoch, urls) = text.split_once(' ').unwrap_or_default();
            let (epoch, addresses) = (epoch.parse().unwrap_or(0), Address::split(urls));
            let revision = found.header().map_or(0, |it| it.revision());
            ActiveServer { epoch, addresses, revision }
        }))
    }

    /// Returns when the `active` key may have changed.
    pub async fn await_change(&mut self, active: &ActiveServer) -> Result<(), EtcdError> {
        let key = self.keys.active.as_str();
        let options = WatchOptions::new().with_start_revision(active.revision + 1);
        let mut watch =
            self.members.call(async |client| client.watch(key, Some(options)).await).await?;
        let change = async {
            while watch.message().await?.is_some_and(|it| it.events().is_empty()) {}
            Ok(())
        };
        tokio::time::timeout(WATCH_TIME, change).await.unwrap_or(Ok(()))
    }

    /// Takes the `active` key unless another server has it, and reads the record in the same step.
    pub async fn campaign(&mut self, addresses: &[Address]) -> Result<Option<Won>, EtcdError> {
        let (since, seconds) = (Time::now(), self.lease_wanted.as_secs_f64().ceil() as i64);
        let lease =
            self.members.call(async |client| client.lease_grant(seconds, None).await).await?;
        self.lease = Some(lease.id());
        let KeyNames { serial, allowance, .. } = self.keys.clone();
        let take = Txn::new().when([self.keys.is_vacant()]).and_then([
            self.keys.put_active(0, addresses, lease.id()),
            TxnOp::put(serial, leadership::serial_text(0), None),
            TxnOp::get(allowance, None),
            self.keys.get_parts(),
        ]);
        let taken = self.members.call(async |client| client.txn(take).await).await?;
        let (true, Some(header), [.., TxnOpResponse::Get(allowance), TxnOpResponse::Get(found)]) =
            (taken.succeeded(), taken.header(), &taken.op_responses()[..])
        else {
            return Ok(None);
        };
        let allowance = match allowance.kvs() {
            [] => Duration::ZERO,
            [found, ..] => Duration::from_millis(
                found.value_str()?.parse().map_err(|_| super::Damage::Inconsistent)?,
            ),
        };
        let leadership = Leadership {
            members: self.members.clone(),
            keys: self.keys.clone(),
            created: header.revision(),
            lease_id: lease.id(),
            // etcd may grant a longer one than was asked for.
            lease: Duration::from_secs(lease.ttl() as u64),
            verified_at: since,
        };
        let writer = EtcdWriter::new(leadership.clone(), addresses.into(), allowance);
        Ok(Some(Won { record: join_parts(found.kvs())?, allowance, leadership, writer }))
    }

    /// Gives up the `active` key, if this server may have it. Stop serving first.
    pub async fn resign(&mut self) -> Result<(), EtcdError> {
        let Some(lease) = self.lease else { return Ok(()) };
        match self.members.call(async |client| client.lease_revoke(lease).await).await {
            Ok(_) | Err(EtcdError::NotFound) => self.lease = None,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Stores `record`, unless there is one or a server is active. With none, it only looks.
    /// Returns the record that was there, which for an active server may be an empty one.
    pub async fn store_if_empty(
        &mut self,
        record: Option<&Record>,
    ) -> Result<Option<Record>, EtcdError> {
        let is_empty = Compare::create_revision(self.keys.part(0), CompareOp::Equal, 0);
        let parts = record.into_iter().flat_map(parts::split).enumerate();
        let puts: Vec<_> =
            parts.map(|(index, part)| TxnOp::put(self.keys.part(index), part, None)).collect();
        let found = Txn::new()
            .when([self.keys.is_vacant(), is_empty])
            .and_then(puts)
            .or_else([self.keys.get_parts()]);
        let found = self.members.call_any(async |client| client.txn(found.clone()).await).await?;
        match &found.op_responses()[..] {
            [TxnOpResponse::Get(found)] => Ok(Some(join_parts(found.kvs())?.unwrap_or_default())),
            _ => Ok(None),
        }
    }
}

fn join_parts(found: &[KeyValue]) -> Result<Option<Record>, EtcdError> {
    Ok((!found.is_empty()).then(|| parts::join(found.iter().map(KeyValue::value))).transpose()?)
}
