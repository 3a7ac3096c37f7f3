//! What the active server does in etcd: it keeps its key, and writes the record.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, Txn, TxnOp};

use super::members::Members;
use super::{EtcdError, KeyNames, Listing, parts};
use crate::model::limits::DRIFT_MARGIN_DIVISOR;
use crate::model::{Address, Epoch, Life, SpaceName, Time};
use crate::record::Record;
use crate::record::page::Inventory;

const RENEWALS_PER_LEASE: u32 = 4;
/// etcd's limit of 128 operations counts those of a transaction and of its largest inner one.
const DELETES_PER_INNER_TXN: usize = 64;

/// What the winner of an election gets.
pub struct Won {
    /// None in a new cluster.
    pub record: Option<Record>,
    /// For how long from now earlier servers may go on answering heartbeats.
    pub allowance: Duration,
    pub leadership: Leadership,
    pub writer: EtcdWriter,
}

/// A server's hold on the `active` key.
#[derive(Clone)]
pub struct Leadership {
    pub(super) members: Members,
    pub(super) keys: KeyNames,
    /// The revision at which it took the key.
    pub(super) elected: i64,
    pub(super) lease_id: i64,
    /// As etcd granted it.
    pub lease: Duration,
    /// No successor had been elected by this time.
    pub(super) verified_at: Time,
}

impl Leadership {
    /// Until when the server may answer heartbeats. Any successor waits for longer.
    pub fn ends(&self) -> Time {
        self.verified_at + (self.lease - self.lease / DRIFT_MARGIN_DIVISOR)
    }

    pub fn renewal_period(&self) -> Duration {
        self.lease / RENEWALS_PER_LEASE
    }

    /// Keeping the lease alive would prove nothing by itself: a member that has lost its quorum
    /// still does that, and the key can be deleted under a live lease. The read needs a quorum.
    pub async fn renew(&mut self) -> Result<(), EtcdError> {
        let (asked_at, key, lease) = (Time::now(), self.keys.active.as_str(), self.lease_id);
        let found = self.members.call(async |client| client.get(key, None).await).await?;
        if found.kvs().first().is_none_or(|active| active.lease() != lease) {
            return Err(EtcdError::Deposed);
        }
        self.members.call(async |client| client.lease_keep_alive(lease).await).await?;
        self.verified_at = asked_at;
        Ok(())
    }

    /// For a named space: counts from the read that found it this server's. The server's lease
    /// may outlive that (R5).
    pub fn renew_by(&mut self, listing: &Listing, space: SpaceName) -> Result<(), EtcdError> {
        if listing.revision < self.elected {
            return Ok(());
        }
        let holder = listing.spaces.get(&space).and_then(|it| it.active.as_ref());
        // With no epoch at a later revision, a campaign that had timed out has landed.
        holder
            .filter(|it| it.lease == self.lease_id && (it.epoch > 0 || it.revision == self.elected))
            .ok_or(EtcdError::Deposed)?;
        self.verified_at = self.verified_at.max(listing.asked_at);
        Ok(())
    }

    /// What no other term's transaction passes.
    fn guards(&self, more: impl IntoIterator<Item = Compare>) -> Vec<Compare> {
        let KeyNames { active, term, .. } = &self.keys;
        let term =
            term.as_deref().map(|it| Compare::mod_revision(it, CompareOp::Equal, self.elected));
        let lease = Compare::lease(active.as_str(), CompareOp::Equal, self.lease_id);
        [lease].into_iter().chain(term).chain(more).collect()
    }
}

/// Fixed in width, since etcd compares values as bytes.
pub(super) fn serial_text(serial: u64) -> String {
    format!("{serial:020}")
}

/// Writes the record for as long as its leadership lasts.
pub struct EtcdWriter {
    leadership: Leadership,
    addresses: Vec<Address>,
    /// Whether etcd is known to have them.
    has_advertised: bool,
    /// Until when earlier servers may answer heartbeats, which a quick successor must know too.
    predecessors_end: Time,
    serial: u64,
    /// The parts that etcd has, or none if that is in doubt.
    stored: Vec<Vec<u8>>,
    /// What it has beside those.
    stored_beside: (Duration, Option<Life>),
    pages: Inventory,
}

impl EtcdWriter {
    pub(super) fn new(
        leadership: Leadership,
        addresses: Vec<Address>,
        allowance: Duration,
        pages: Inventory,
    ) -> Self {
        let predecessors_end = Time::now() + allowance;
        Self {
            leadership,
            addresses,
            has_advertised: true,
            predecessors_end,
            serial: 0,
            stored: Vec::new(),
            stored_beside: Default::default(),
            pages,
        }
    }

    /// Replaces the record in one transaction. After an error it may still land, but never on top
    /// of a later write.
    pub async fn write(&mut self, record: &Record) -> Result<(), EtcdError> {
        let Leadership { keys, lease_id, lease, .. } = &self.leadership;
        self.serial += 1;
        let (serial, stored, parts) =
            (serial_text(self.serial), std::mem::take(&mut self.stored), parts::split(record));
        let allowance = (*lease).max(self.predecessors_end - Time::now());
        let mut puts = vec![TxnOp::put(keys.serial.as_str(), serial.as_str(), None)];
        if stored.is_empty() {
            puts.push(keys.put_active(record.epoch, &self.addresses, *lease_id));
        }
        // etcd keeps each put until it is compacted, even one that changes nothing.
        let beside = (allowance, record.standby);
        if std::mem::replace(&mut self.stored_beside, beside) != beside || stored.is_empty() {
            puts.push(TxnOp::put(keys.allowance.as_str(), allowance.as_millis().to_string(), None));
            puts.push(match record.standby {
                Some(life) => TxnOp::put(keys.standby.as_str(), life.to_string(), None),
                None => TxnOp::delete(keys.standby.as_str(), None),
            });
        }
        let changed =
            parts.iter().enumerate().filter(|&(index, part)| stored.get(index) != Some(part));
        puts.extend(
            changed.map(|(index, part)| TxnOp::put(keys.part(index), part.as_slice(), None)),
        );
        let pages = self.pages.begin(record);
        puts.extend(pages.iter().map(|page| keys.put_page(page, record.cluster)));
        let guards = self.leadership.guards([match stored.is_empty() {
            true => Compare::value(keys.serial.as_str(), CompareOp::Less, serial),
            // If etcd has been restored meanwhile, it lacks parts that this write counts on.
            false => {
                Compare::value(keys.serial.as_str(), CompareOp::Equal, serial_text(self.serial - 1))
            }
        }]);
        let write = Txn::new().when(guards).and_then(puts);
        if !self.leadership.members.call(async |client| client.txn(write).await).await?.succeeded()
        {
            return Err(EtcdError::Deposed);
        }
        self.stored = parts;
        self.pages.confirm(record);
        Ok(())
    }

    /// Says where clients are to go, unless etcd has that already. It follows the term's first write.
    pub async fn advertise(
        &mut self,
        epoch: Epoch,
        addresses: Vec<Address>,
    ) -> Result<(), EtcdError> {
        if self.has_advertised && self.addresses == addresses {
            return Ok(());
        }
        (self.addresses, self.has_advertised) = (addresses, false);
        let guards = self.leadership.guards([]);
        let Leadership { members, keys, lease_id, .. } = &mut self.leadership;
        let put =
            Txn::new().when(guards).and_then([keys.put_active(epoch, &self.addresses, *lease_id)]);
        self.has_advertised = members.call(async |client| client.txn(put).await).await?.succeeded();
        if self.has_advertised { Ok(()) } else { Err(EtcdError::Deposed) }
    }

    /// Removes the pages that the record does not name. That is no part of a write, since a write
    /// which fails and lands could then take a page that the next one counts on.
    pub async fn sweep(&mut self) -> Result<(), EtcdError> {
        let Some(kept) = self.pages.sweep_around() else { return Ok(()) };
        let serial = self.leadership.keys.serial.as_str();
        let guards = self.leadership.guards([Compare::value(
            serial,
            CompareOp::Equal,
            serial_text(self.serial),
        )]);
        let Leadership { members, keys, .. } = &mut self.leadership;
        let deletes = keys.delete_pages_around(kept);
        let inner = deletes.chunks(DELETES_PER_INNER_TXN).map(|it| Txn::new().and_then(it));
        let sweep = Txn::new().when(guards).and_then(Vec::from_iter(inner.map(TxnOp::txn)));
        if !members.call(async |client| client.txn(sweep).await).await?.succeeded() {
            return Err(EtcdError::Deposed);
        }
        self.pages.swept();
        Ok(())
    }
}
