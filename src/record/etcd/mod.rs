//! The record in etcd, and the key that says which server may write it (R5).
//! `docs/failover.md` lists the keys.

mod directory;
mod error;
mod leadership;
mod members;
mod parts;
mod restored;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use etcd_client::{
    Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse,
    WatchOptions,
};

use super::format::Outline;
use super::page::Inventory;
use super::{EtcdConfig, MarkPage, PageName, Record};
use crate::model::limits::MARK_PAGES_PER_WRITE_MAX;
use crate::model::{Address, ClusterId, Epoch, Life, SpaceName, Time};
pub use directory::{Directory, Holder, Lease, Listing, Plan, ServerEntry, SpaceEntry};
pub use error::EtcdError;
pub use leadership::{EtcdWriter, Leadership, Won};
use members::Members;

/// A standby asks again this often, in case its watch has silently died.
const WATCH_TIME: Duration = Duration::from_millis(500);
/// 1.5 MiB, well within the 4 MiB that gRPC allows an answer.
const PAGES_PER_READ: usize = 16;

#[derive(Clone)]
struct KeyNames {
    active: String,
    serial: String,
    allowance: String,
    standby: String,
    /// A named space's terms on one server share a lease, so each puts this key to be told apart.
    term: Option<String>,
    prefix: String,
}

impl KeyNames {
    /// What all servers read of a named space is in the directory, so that one call gets it all.
    fn new(root: &str, space: SpaceName) -> Self {
        let prefix =
            if space.is_default() { root.into() } else { format!("{root}/spaces/{space}") };
        let own = |key| format!("{prefix}/{key}");
        let listed =
            |key| if space.is_default() { own(key) } else { directory::key(root, key, space) };
        let (active, standby, term) =
            (listed("active"), listed("standby"), (!space.is_default()).then(|| own("term")));
        Self { active, serial: own("serial"), allowance: own("allowance"), standby, term, prefix }
    }

    fn part(&self, index: usize) -> String {
        format!("{}/record/{index:02}", self.prefix)
    }

    fn get_parts(&self) -> TxnOp {
        TxnOp::get(self.part(0), Some(GetOptions::new().with_range(self.part(parts::COUNT))))
    }

    /// Not among the parts, which the first release must be able to fetch to learn their format.
    fn page(&self, name: PageName) -> String {
        format!("{}/marks/{name}", self.prefix)
    }

    fn put_page(&self, page: &MarkPage, cluster: ClusterId) -> TxnOp {
        TxnOp::put(self.page(page.name()), page.to_bytes(cluster), None)
    }

    /// Deletes the ranges between the pages to keep, so it need not know what is in them.
    fn delete_pages_around(&self, kept: &BTreeSet<PageName>) -> Vec<TxnOp> {
        let after = |name| self.page(name) + "\0";
        let starts =
            [self.page(PageName(0, 0))].into_iter().chain(kept.iter().map(|&it| after(it)));
        let ends =
            kept.iter().map(|&it| self.page(it)).chain([after(PageName(u64::MAX, u64::MAX))]);
        let delete =
            |(start, end)| TxnOp::delete(start, Some(DeleteOptions::new().with_range(end)));
        starts.zip(ends).filter(|(start, end)| start < end).map(delete).collect()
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

/// What one member says of itself.
pub struct Usage {
    pub bytes: u64,
    pub quota: Option<u64>,
    pub has_alarm: bool,
}

/// A server's, or a command's, connection to etcd.
pub struct Etcd {
    members: Members,
    root: String,
    keys: KeyNames,
    lease_seconds: u64,
    /// For `default`: the etcd lease that the `active` key may be under.
    lease: Option<i64>,
}

impl Etcd {
    /// It checks the files that `config` names, and does not connect yet.
    pub fn new(config: &EtcdConfig) -> Result<Self, EtcdError> {
        let root = config.prefix.trim_end_matches('/').to_string();
        let (members, keys) = (Members::new(config)?, KeyNames::new(&root, SpaceName::DEFAULT));
        Ok(Self { members, root, keys, lease_seconds: config.lease_seconds(), lease: None })
    }

    /// It shares this one's connection.
    pub fn for_space(&self, space: SpaceName) -> Self {
        let (members, root, keys) =
            (self.members.clone(), self.root.clone(), KeyNames::new(&self.root, space));
        Self { members, root, keys, lease: None, ..*self }
    }

    /// How many members there are to try.
    pub fn members(&self) -> usize {
        self.members.len()
    }

    pub async fn active(&mut self) -> Result<Option<ActiveServer>, EtcdError> {
        let key = self.keys.active.as_str();
        let found = self.members.call(async |client| client.get(key, None).await).await?;
        Ok(found.kvs().first().map(|active| {
            let (epoch, addresses) = parse_active(active);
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
        let changed = tokio::time::timeout(WATCH_TIME, change).await.unwrap_or(Ok(()));
        changed.map_err(|error| EtcdError::of(error, true))
    }

    /// Fails as a takeover would, and changes nothing. Returns the record's cluster, if there is one.
    ///
    /// etcd checks its alarms and the user's rights for both branches of a transaction.
    pub async fn rehearse(&mut self) -> Result<Option<ClusterId>, EtcdError> {
        let KeyNames { serial, .. } = &self.keys;
        let never = Compare::create_revision(serial.as_str(), CompareOp::Less, 0);
        let (write, read) = (TxnOp::put(serial.as_str(), "", None), self.keys.get_parts());
        let rehearsal = Txn::new().when([never]).and_then([write]).or_else([read]);
        let found = self.members.call(async |client| client.txn(rehearsal).await).await?;
        let [TxnOpResponse::Get(found)] = &found.op_responses()[..] else { return Ok(None) };
        Ok(join_parts(found.kvs())?.map(|it| it.record.cluster))
    }

    pub async fn usage(&mut self) -> Result<Usage, EtcdError> {
        let status = self.members.call_any(async |client| client.status().await).await?;
        let known = |bytes: i64| u64::try_from(bytes).ok().filter(|&it| it > 0);
        Ok(Usage {
            bytes: known(status.raft_used_db_size()).or(known(status.db_size())).unwrap_or(0),
            quota: known(status.db_size_quota()),
            has_alarm: status.errors().iter().any(|it| it.contains("alarm")),
        })
    }

    pub async fn names_a_standby(&mut self) -> Result<bool, EtcdError> {
        let key = self.keys.standby.as_str();
        Ok(self.members.call(async |client| client.get(key, None).await).await?.count() > 0)
    }

    /// Takes the `active` key, and reads the record as of that step. A standby that is in step
    /// takes it from anyone, while the record names its `life` (R7). Others must find it vacant.
    pub async fn campaign(
        &mut self,
        addresses: &[Address],
        life: Option<Life>,
    ) -> Result<Option<Won>, EtcdError> {
        let seconds = self.lease_seconds as i64;
        let lease =
            self.members.call(async |client| client.lease_grant(seconds, None).await).await?;
        self.lease = Some(lease.id());
        self.take(addresses, life, Lease::from(lease), None).await
    }

    /// The same for a named space, under the server's lease, and unless it has been deleted.
    pub async fn campaign_under(
        &mut self,
        lease: Lease,
        (space, created): (SpaceName, i64),
        addresses: &[Address],
        life: Option<Life>,
    ) -> Result<Option<Won>, EtcdError> {
        let exists = Compare::create_revision(
            directory::key(&self.root, "settings", space),
            CompareOp::Equal,
            created,
        );
        self.take(addresses, life, lease, Some(exists)).await
    }

    async fn take(
        &mut self,
        addresses: &[Address],
        life: Option<Life>,
        lease: Lease,
        exists: Option<Compare>,
    ) -> Result<Option<Won>, EtcdError> {
        let (since, KeyNames { serial, allowance, term, .. }) = (Time::now(), self.keys.clone());
        let guard = life.map_or(self.keys.is_vacant(), |life| {
            Compare::value(self.keys.standby.as_str(), CompareOp::Equal, life.to_string())
        });
        let steps = term.map(|term| TxnOp::put(term, "", None)).into_iter().chain([
            self.keys.put_active(0, addresses, lease.id),
            TxnOp::put(serial, leadership::serial_text(0), None),
            TxnOp::get(allowance, None),
            self.keys.get_parts(),
        ]);
        let take = Txn::new()
            .when(Vec::from_iter(exists.into_iter().chain([guard])))
            .and_then(Vec::from_iter(steps));
        let taken = self.members.call(async |client| client.txn(take).await).await?;
        let (true, Some(header), [.., TxnOpResponse::Get(allowance), TxnOpResponse::Get(found)]) =
            (taken.succeeded(), taken.header(), &taken.op_responses()[..])
        else {
            return Ok(None);
        };
        let allowance = match allowance.kvs() {
            [] => Duration::ZERO,
            [found, ..] => Duration::from_millis(
                String::from_utf8_lossy(found.value())
                    .parse()
                    .map_err(|_| super::Damage::Inconsistent)?,
            ),
        };
        let mut leadership = Leadership {
            members: self.members.clone(),
            keys: self.keys.clone(),
            elected: header.revision(),
            lease_id: lease.id,
            lease: lease.length,
            verified_at: since,
        };
        let record = match join_parts(found.kvs())? {
            None => None,
            Some(outline) => match self.read_pages(outline, &mut leadership).await {
                Err(EtcdError::Deposed) => return Ok(None),
                record => Some(record?),
            },
        };
        let pages = Inventory::new(record.as_ref());
        let writer = EtcdWriter::new(leadership.clone(), addresses.into(), allowance, pages);
        Ok(Some(Won { record, allowance, leadership, writer }))
    }

    /// Reads at the revision of the election. It may take longer than a lease, so it renews.
    async fn read_pages(
        &mut self,
        outline: Outline,
        leadership: &mut Leadership,
    ) -> Result<Record, EtcdError> {
        let (names, mut pages) = (Vec::from_iter(outline.stored_pages()), BTreeMap::new());
        let options = GetOptions::new().with_revision(leadership.elected);
        for names in names.chunks(PAGES_PER_READ) {
            let get = |&name| TxnOp::get(self.keys.page(name), Some(options.clone()));
            let read = Txn::new().and_then(Vec::from_iter(names.iter().map(get)));
            let found = self.members.call(async |client| client.txn(read).await).await?;
            for (&name, found) in names.iter().zip(found.op_responses()) {
                if let TxnOpResponse::Get(mut found) = found {
                    pages.extend(found.take_kvs().pop().map(|page| (name, page)));
                }
            }
            if Time::now() - leadership.verified_at >= leadership.renewal_period() {
                leadership.renew().await?;
            }
        }
        Ok(outline.fill(|name| pages.get(&name).map(KeyValue::value))?)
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

    /// For a named space: gives up the `active` key, if that is still as it was listed.
    pub async fn release(&mut self, holder: &Holder) -> Result<(), EtcdError> {
        let key = self.keys.active.as_str();
        let is_same = Compare::mod_revision(key, CompareOp::Equal, holder.revision);
        let release = Txn::new().when([is_same]).and_then([TxnOp::delete(key, None)]);
        self.members.call(async |client| client.txn(release).await).await.map(drop)
    }

    /// Stores `record`, unless there is one or a server is active. With none, it only looks.
    /// Returns whose record was there, which for an active server may be zeros.
    pub async fn store_if_empty(
        &mut self,
        record: Option<&Record>,
    ) -> Result<Option<(ClusterId, Epoch)>, EtcdError> {
        let Some(record) = record else { return self.put_if_empty(Vec::new()).await };
        // The pages go first, and mean nothing until the parts name them.
        for pages in Vec::from_iter(record.stored_pages()).chunks(MARK_PAGES_PER_WRITE_MAX) {
            let puts = pages.iter().map(|page| self.keys.put_page(page, record.cluster)).collect();
            if let Some(found) = self.put_if_empty(puts).await? {
                return Ok(Some(found));
            }
        }
        let parts = parts::split(record).into_iter().enumerate();
        let puts = parts.map(|(index, part)| TxnOp::put(self.keys.part(index), part, None));
        self.put_if_empty(puts.collect()).await
    }

    async fn put_if_empty(
        &mut self,
        puts: Vec<TxnOp>,
    ) -> Result<Option<(ClusterId, Epoch)>, EtcdError> {
        let is_empty = Compare::create_revision(self.keys.part(0), CompareOp::Equal, 0);
        let found = Txn::new()
            .when([self.keys.is_vacant(), is_empty])
            .and_then(puts)
            .or_else([self.keys.get_parts()]);
        let found = self.members.call_any(async |client| client.txn(found.clone()).await).await?;
        let [TxnOpResponse::Get(found)] = &found.op_responses()[..] else { return Ok(None) };
        let found = join_parts(found.kvs())?.map(|it| it.record).unwrap_or_default();
        Ok(Some((found.cluster, found.epoch)))
    }
}

fn parse_active(active: &KeyValue) -> (Epoch, Vec<Address>) {
    let text = String::from_utf8_lossy(active.value());
    let (epoch, urls) = text.split_once(' ').unwrap_or_default();
    (epoch.parse().unwrap_or(0), Address::split(urls))
}

fn join_parts(found: &[KeyValue]) -> Result<Option<Outline>, EtcdError> {
    Ok((!found.is_empty()).then(|| parts::join(found.iter().map(KeyValue::value))).transpose()?)
}
