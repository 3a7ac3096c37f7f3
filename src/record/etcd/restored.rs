//! Declares the record in etcd an old copy (R8).

use etcd_client::{Compare, CompareOp, Txn, TxnOp, TxnOpResponse};

use super::{Etcd, EtcdError, join_parts, parse_active, parts};
use crate::model::Address;
use crate::record::Record;

/// What etcd had at one moment.
pub struct Inspected {
    /// Where the `active` key says that a server is.
    pub active: Vec<Address>,
    /// Without its marks.
    pub record: Record,
    /// Of the first part, which every write changes.
    pub(super) revision: i64,
}

impl Etcd {
    /// None if there is no record.
    pub async fn inspect(&mut self) -> Result<Option<Inspected>, EtcdError> {
        let read = Txn::new()
            .and_then([TxnOp::get(self.keys.active.as_str(), None), self.keys.get_parts()]);
        let found = self.members.call_any(async |client| client.txn(read.clone()).await).await?;
        let [TxnOpResponse::Get(active), TxnOpResponse::Get(parts)] = &found.op_responses()[..]
        else {
            return Err(EtcdError::Unavailable("its answer is incomplete".into()));
        };
        Ok(join_parts(parts.kvs())?.map(|outline| Inspected {
            active: active.kvs().iter().flat_map(|it| parse_active(it).1).collect(),
            record: outline.record,
            revision: parts.kvs()[0].mod_revision(),
        }))
    }

    /// Says whether it did, which it does not if the record has changed since. It deposes any
    /// server, which could otherwise write over this.
    pub async fn declare_restored(&mut self, mut found: Inspected) -> Result<bool, EtcdError> {
        found.record.declare_restored();
        let (key, first_part) = (self.keys.part(0), parts::split(&found.record).swap_remove(0));
        let write = Txn::new()
            .when([Compare::mod_revision(key.as_str(), CompareOp::Equal, found.revision)])
            .and_then([
                TxnOp::put(key, first_part, None),
                TxnOp::delete(self.keys.active.as_str(), None),
            ]);
        Ok(self.members.call_any(async |client| client.txn(write.clone()).await).await?.succeeded())
    }
}
