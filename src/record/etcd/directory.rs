//! What every server reads of all the others and of all spaces, in one call (T4).

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use etcd_client::{
    Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, LeaseGrantResponse, PutOptions, Txn,
    TxnOp, TxnOpResponse, TxnResponse, WatchOptions,
};

use super::members::Members;
use super::restored::Inspected;
use super::{EtcdError, KeyNames, parse_active, parts};
use crate::model::{Address, Epoch, SpaceName, SpaceSettings, Time};
use crate::record::{EtcdConfig, Record};

pub(super) fn key(root: &str, kind: &str, of: impl Display) -> String {
    format!("{root}/directory/{kind}/{of}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: i64,
    /// etcd may grant a longer one than was asked for.
    pub length: Duration,
}

impl From<LeaseGrantResponse> for Lease {
    fn from(granted: LeaseGrantResponse) -> Self {
        Self { id: granted.id(), length: Duration::from_secs(granted.ttl() as u64) }
    }
}

/// The directory at one revision, as a quorum had it.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub revision: i64,
    /// It was true at some time after this.
    pub asked_at: Time,
    /// In order of their addresses.
    pub servers: Vec<ServerEntry>,
    /// `default` too.
    pub spaces: BTreeMap<SpaceName, SpaceEntry>,
}

#[derive(Clone, Debug)]
pub struct ServerEntry {
    pub lease: i64,
    /// Never empty.
    pub addresses: Vec<Address>,
    pub is_draining: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SpaceEntry {
    /// None for `default`.
    pub settings: Option<Result<SpaceSettings, String>>,
    /// The revisions of those. The first tells the space from a later one of the same name.
    pub created: i64,
    pub revised: i64,
    pub active: Option<Holder>,
    /// Whether the record names one (R7).
    pub has_standby: bool,
    pub plan: Option<Plan>,
    /// Zero with none.
    pub plan_revision: i64,
}

/// Who has a space's `active` key.
#[derive(Clone, Debug)]
pub struct Holder {
    pub lease: i64,
    /// Zero until it has written the record.
    pub epoch: Epoch,
    pub addresses: Vec<Address>,
    pub revision: i64,
}

/// The server that is to follow a space, and to take it if its own goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub server: Address,
    /// It is to take it now.
    pub is_move: bool,
}

impl ServerEntry {
    /// What plans and operators call it.
    pub fn name(&self) -> Address {
        let tcp = self.addresses.iter().find(|it| matches!(it, Address::Tcp(_)));
        *tcp.unwrap_or(&self.addresses[0])
    }
}

impl Listing {
    pub fn server_at(&self, address: Address) -> Option<&ServerEntry> {
        self.servers.iter().find(|it| it.addresses.contains(&address))
    }

    /// None if the space has no active server, or one that is not listed.
    pub fn server_of(&self, space: &SpaceEntry) -> Option<&ServerEntry> {
        self.server_at(*space.active.as_ref()?.addresses.first()?)
    }

    /// It passes over keys that it does not know, which a later release may add.
    fn add(&mut self, kind: &str, of: &str, found: &KeyValue) -> Option<()> {
        let text = String::from_utf8_lossy(found.value());
        if kind == "servers" {
            let addresses = Some(Address::split(&text)).filter(|it| !it.is_empty())?;
            // A server that has been restarted is listed twice until its old lease ends.
            self.servers.retain(|it| !it.addresses.contains(&addresses[0]));
            self.servers.push(ServerEntry { lease: found.lease(), addresses, is_draining: false });
            return Some(());
        }
        if kind == "draining" {
            self.servers.iter_mut().find(|it| it.lease == found.lease())?.is_draining = true;
            return Some(());
        }
        let space = self.spaces.entry(of.parse().ok()?).or_default();
        match kind {
            "settings" if of != SpaceName::DEFAULT.as_str() => {
                space.settings = Some(SpaceSettings::from_json(found.value()));
                (space.created, space.revised) = (found.create_revision(), found.mod_revision());
            }
            "active" => {
                let ((epoch, addresses), revision) = (parse_active(found), found.mod_revision());
                space.active = Some(Holder { lease: found.lease(), epoch, addresses, revision });
            }
            "standby" => space.has_standby = true,
            "plan" => {
                space.plan_revision = found.mod_revision();
                let (word, server) = text.split_once(' ')?;
                space.plan = Some(Plan { server: server.parse().ok()?, is_move: word == "move" });
            }
            _ => {}
        }
        Some(())
    }
}

#[derive(Clone)]
pub struct Directory {
    members: Members,
    root: String,
    lease_seconds: u64,
}

impl Directory {
    pub fn new(config: &EtcdConfig) -> Result<Self, EtcdError> {
        let (members, root) = (Members::new(config)?, config.prefix.trim_end_matches('/').into());
        Ok(Self { members, root, lease_seconds: config.lease_seconds() })
    }

    pub fn members(&self) -> usize {
        self.members.len()
    }

    fn prefix(&self) -> String {
        format!("{}/directory/", self.root)
    }

    pub async fn read(&mut self) -> Result<Listing, EtcdError> {
        let (asked_at, read) = (Time::now(), self.reading());
        let found = self.members.call(async |client| client.txn(read).await).await?;
        self.listing(&found, asked_at)
    }

    pub async fn read_from_any(&mut self) -> Result<Listing, EtcdError> {
        let (asked_at, read) = (Time::now(), self.reading());
        let found = self.members.call_any(async |client| client.txn(read.clone()).await).await?;
        self.listing(&found, asked_at)
    }

    fn reading(&self) -> Txn {
        let KeyNames { active, standby, .. } = KeyNames::new(&self.root, SpaceName::DEFAULT);
        let all = TxnOp::get(self.prefix(), Some(GetOptions::new().with_prefix()));
        Txn::new().and_then([all, TxnOp::get(active, None), TxnOp::get(standby, None)])
    }

    fn listing(&self, found: &TxnResponse, asked_at: Time) -> Result<Listing, EtcdError> {
        let prefix = self.prefix();
        let (
            Some(header),
            [TxnOpResponse::Get(all), TxnOpResponse::Get(active), TxnOpResponse::Get(standby)],
        ) = (found.header(), &found.op_responses()[..])
        else {
            return Err(EtcdError::Unavailable("its answer is incomplete".into()));
        };
        let mut listing = Listing { revision: header.revision(), asked_at, ..Listing::default() };
        listing.spaces.insert(SpaceName::DEFAULT, SpaceEntry::default());
        let mut all = Vec::from_iter(all.kvs());
        all.sort_by_key(|it| it.create_revision());
        for found in all {
            let key = String::from_utf8_lossy(&found.key()[prefix.len()..]);
            key.split_once('/').and_then(|(kind, of)| listing.add(kind, of, found));
        }
        for (kind, found) in [("active", active), ("standby", standby)] {
            found.kvs().first().and_then(|it| listing.add(kind, SpaceName::DEFAULT.as_str(), it));
        }
        listing.spaces.retain(|name, it| it.settings.is_some() != name.is_default());
        listing.servers.sort_by_key(|it| it.name().socket());
        Ok(listing)
    }

    /// Returns when the directory has changed since that revision. The watch may silently die.
    pub async fn await_change(&mut self, revision: i64) -> Result<(), EtcdError> {
        let (prefix, options) =
            (self.prefix(), WatchOptions::new().with_prefix().with_start_revision(revision + 1));
        let mut watch =
            self.members.call(async |client| client.watch(prefix, Some(options)).await).await?;
        let next = async |watch: &mut etcd_client::WatchStream| {
            watch.message().await.map_err(|it| EtcdError::of(it, true))
        };
        while next(&mut watch).await?.is_some_and(|it| it.events().is_empty()) {}
        Ok(())
    }

    pub async fn grant(&mut self) -> Result<Lease, EtcdError> {
        let seconds = self.lease_seconds as i64;
        self.members
            .call(async |client| client.lease_grant(seconds, None).await)
            .await
            .map(Lease::from)
    }

    /// Lists a server for as long as its lease lasts.
    pub async fn enlist(&mut self, lease: Lease, addresses: &[Address]) -> Result<(), EtcdError> {
        let (key, options) = (
            key(&self.root, "servers", format!("{:x}", lease.id)),
            PutOptions::new().with_lease(lease.id),
        );
        self.apply([], [TxnOp::put(key, Address::join(addresses), Some(options))]).await.map(drop)
    }

    pub async fn keep_alive(&mut self, lease: Lease) -> Result<(), EtcdError> {
        self.members.call(async |client| client.lease_keep_alive(lease.id).await).await.map(drop)
    }

    /// With it go the server's entry and its spaces' keys. Stop serving those first.
    pub async fn revoke(&mut self, lease: Lease) -> Result<(), EtcdError> {
        self.members.call_any(async |client| client.lease_revoke(lease.id).await).await.map(drop)
    }

    /// It ends with the server's lease, so a restart ends it too.
    pub async fn set_draining(
        &mut self,
        server: &ServerEntry,
        is_draining: bool,
    ) -> Result<(), EtcdError> {
        let key = key(&self.root, "draining", format!("{:x}", server.lease));
        let step = match is_draining {
            true => TxnOp::put(key, "", Some(PutOptions::new().with_lease(server.lease))),
            false => TxnOp::delete(key, None),
        };
        self.apply([], [step]).await.map(drop)
    }

    // The rest say whether they did, which they do not if what they go by has changed since.

    pub async fn set_plan(
        &mut self,
        name: SpaceName,
        space: &SpaceEntry,
        plan: Option<Plan>,
    ) -> Result<bool, EtcdError> {
        let (settings, key) = (key(&self.root, "settings", name), key(&self.root, "plan", name));
        let guards = [
            Compare::create_revision(settings, CompareOp::Equal, space.created),
            Compare::mod_revision(key.as_str(), CompareOp::Equal, space.plan_revision),
        ];
        let step = match plan {
            Some(Plan { server, is_move: true }) => TxnOp::put(key, format!("move {server}"), None),
            Some(Plan { server, is_move: false }) => {
                TxnOp::put(key, format!("follow {server}"), None)
            }
            None => TxnOp::delete(key, None),
        };
        self.apply(guards, [step]).await
    }

    /// The record comes with it, so that a copy of etcd has none without the other (R8).
    pub async fn create(
        &mut self,
        name: SpaceName,
        settings: SpaceSettings,
        record: &Record,
        listing: &Listing,
    ) -> Result<bool, EtcdError> {
        let keys = KeyNames::new(&self.root, name);
        let guards = [
            Compare::create_revision(
                key(&self.root, "settings", ""),
                CompareOp::Less,
                listing.revision + 1,
            )
            .with_prefix(),
            // A move from a state directory brings the record first.
            Compare::create_revision(keys.part(0), CompareOp::Equal, 0),
        ];
        let parts = parts::split(record)
            .into_iter()
            .enumerate()
            .map(|(index, it)| TxnOp::put(keys.part(index), it, None));
        let steps = Vec::from_iter(parts.chain([self.put_settings(name, settings)]));
        self.apply(guards, steps).await
    }

    /// Lists a space whose record is there already, unless it is listed.
    pub async fn adopt(
        &mut self,
        name: SpaceName,
        settings: SpaceSettings,
    ) -> Result<bool, EtcdError> {
        self.revise(name, &SpaceEntry::default(), settings).await
    }

    pub async fn revise(
        &mut self,
        name: SpaceName,
        space: &SpaceEntry,
        settings: SpaceSettings,
    ) -> Result<bool, EtcdError> {
        let is_same = Compare::mod_revision(
            key(&self.root, "settings", name),
            CompareOp::Equal,
            space.revised,
        );
        self.apply([is_same], [self.put_settings(name, settings)]).await
    }

    /// That deposes its server, so a join that is under way is never answered.
    pub async fn delete(
        &mut self,
        name: SpaceName,
        found: Option<&Inspected>,
    ) -> Result<bool, EtcdError> {
        let keys = KeyNames::new(&self.root, name);
        let is_same = Compare::mod_revision(
            keys.part(0),
            CompareOp::Equal,
            found.map_or(0, |it| it.revision),
        );
        let listed = ["settings", "active", "standby", "plan"]
            .map(|it| TxnOp::delete(key(&self.root, it, name), None));
        let own = TxnOp::delete(keys.prefix + "/", Some(DeleteOptions::new().with_prefix()));
        self.apply([is_same], Vec::from_iter(listed.into_iter().chain([own]))).await
    }

    fn put_settings(&self, name: SpaceName, settings: SpaceSettings) -> TxnOp {
        TxnOp::put(key(&self.root, "settings", name), settings.to_json(), None)
    }

    /// The connection is seldom used, so its member may be long gone. Each change is safe to repeat.
    async fn apply(
        &mut self,
        guards: impl Into<Vec<Compare>>,
        steps: impl Into<Vec<TxnOp>>,
    ) -> Result<bool, EtcdError> {
        let change = Txn::new().when(guards).and_then(steps);
        Ok(self
            .members
            .call_any(async |client| client.txn(change.clone()).await)
            .await?
            .succeeded())
    }
}
