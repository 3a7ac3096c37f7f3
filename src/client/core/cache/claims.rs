//! A backup's claims and inherited holds, each shared by the batches and guards that name it.

use std::collections::BTreeMap;

use super::Cache;
use crate::client::core::Ticket;
use crate::client::core::lane::{Hold, joined};
use crate::client::{Error, Event, Release, Request};
use crate::model::{ByteRange, Grant, LockId, Mode, Refusal, SessionId, Time, Token};
use crate::table::Table;

/// What a restarted server grants, not knowing the failed session's mode. EX would be too late
/// wherever that session held PW beside a CR holder (R3).
const BLIND_MODE: Mode = Mode::ProtectedWrite;

/// The failed session, and the bytes of a lock that are claimed from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimKey {
    pub from: SessionId,
    pub lock: LockId,
    pub range: ByteRange,
}

#[derive(Clone, Copy, Debug)]
pub struct InheritedHold {
    /// The weakest, if its bytes differ.
    pub mode: Mode,
    pub token: Token,
    pub unverified: bool,
}

pub type Outcome = Result<InheritedHold, Refusal>;

#[derive(Clone, Copy, Default)]
struct Claim {
    /// Batches and guards. Without any, it is waiting for its cancel to be answered.
    users: u32,
    refusal: Option<Refusal>,
    unverified: bool,
    settled: bool,
}

pub struct Claims {
    seed: u64,
    /// Those on whole locks.
    by_session: BTreeMap<SessionId, Table<Claim>>,
    /// Each with the bytes for which it came too late.
    on_ranges: BTreeMap<ClaimKey, (Claim, Vec<ByteRange>)>,
}

impl Claims {
    pub fn new(seed: u64) -> Self {
        Self { seed, by_session: BTreeMap::new(), on_ranges: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_session.is_empty() && self.on_ranges.is_empty()
    }

    /// Says whether there was one.
    pub fn move_one(&mut self, successors: &mut [Cache]) -> bool {
        if let Some((key, claim)) = self.on_ranges.pop_first() {
            successors[key.lock.shard(successors.len())].claims.on_ranges.insert(key, claim);
            return true;
        }
        let Some((&from, table)) = self.by_session.first_key_value() else { return false };
        let key = ClaimKey { from, lock: table.id_at(table.len() - 1), range: ByteRange::WHOLE };
        *successors[key.lock.shard(successors.len())].claims.get(key) = self.remove(key);
        true
    }

    /// It is new if it has no users and the lane has no request for it.
    fn get(&mut self, key @ ClaimKey { from, lock, range }: ClaimKey) -> &mut Claim {
        if !range.is_whole() {
            return &mut self.on_ranges.entry(key).or_default().0;
        }
        let table = self.by_session.entry(from).or_insert_with(|| Table::new(self.seed));
        let position = table.find(lock).unwrap_or_else(|| table.insert(lock, Claim::default()));
        &mut table[position]
    }

    fn remove(&mut self, key @ ClaimKey { from, lock, range }: ClaimKey) -> Claim {
        if !range.is_whole() {
            return self.on_ranges.remove(&key).expect("the caller saw it").0;
        }
        let table = self.by_session.get_mut(&from).expect("the caller saw it");
        let position = table.find(lock).expect("the caller saw it");
        let claim = table[position];
        table.remove(position);
        if table.is_empty() {
            self.by_session.remove(&from);
        }
        claim
    }

    /// Whether another that is not refused has some of its bytes.
    fn has_overlapping(&self, key: ClaimKey) -> bool {
        if self.on_ranges.is_empty() {
            return false;
        }
        let table = self.by_session.get(&key.from).filter(|_| !key.range.is_whole());
        let whole = table.and_then(|table| Some(table[table.find(key.lock)?]));
        let at = |start| ClaimKey { range: ByteRange::new(start, 0), ..key };
        let below = self.on_ranges.range(at(0)..at(key.range.end)).rev();
        let mut others =
            below.filter(|(other, (claim, _))| **other != key && claim.refusal.is_none());
        whole.is_some_and(|claim| claim.refusal.is_none())
            || others.next().is_some_and(|(other, _)| other.range.overlaps(key.range))
    }
}

impl Cache {
    /// Counts a user in, who must [leave](Self::leave_claim) again.
    pub(in crate::client::core) fn use_claim(&mut self, key: ClaimKey) {
        let claim = self.claims.get(key);
        claim.users += 1;
        if claim.users > 1 {
            return;
        }
        // It would take the other's token away.
        match self.claims.has_overlapping(key) {
            true => self.refuse_claim(key, Refusal::Overlap),
            false => self.send_claim(key),
        }
    }

    /// If an earlier one is still being cancelled, this one follows its refusal.
    fn send_claim(&mut self, key: ClaimKey) {
        let request = Request::new(BLIND_MODE).range(key.range);
        if let Err(Error::Refused(reason)) =
            self.lane.request(key.lock, Some(key.from), request, || Time::NEVER)
        {
            self.refuse_claim(key, reason);
        }
    }

    fn refuse_claim(&mut self, key @ ClaimKey { from, lock, range }: ClaimKey, reason: Refusal) {
        self.claims.get(key).refusal = Some(reason);
        let inherited_from = Some(from);
        self.news.push_back(Event::Refused { lock, inherited_from, reason, context: 0, range });
    }

    pub(in crate::client::core) fn claim_outcome(&mut self, key: ClaimKey) -> Option<Outcome> {
        let Claim { refusal, unverified, .. } = *self.claims.get(key);
        let holds = self.lane.holds(key.lock, Some(key.from), key.range).map(|(_, hold)| hold);
        let hold = holds.min_by_key(|hold| hold.mode as u8);
        let hold = hold.map(|it| InheritedHold { mode: it.mode, token: it.token, unverified });
        refusal.map(Err).or(hold.map(Ok))
    }

    pub fn inherited_ranges(&self, ClaimKey { from, lock, range }: ClaimKey) -> Vec<ByteRange> {
        let runs = self.lane.holds(lock, Some(from), range).map(|(run, _)| (run, ()));
        joined(runs).map(|(run, ())| run).collect()
    }

    pub fn lapsed_ranges(&self, key: ClaimKey) -> Vec<ByteRange> {
        self.claims.on_ranges.get(&key).map(|(_, lapsed)| lapsed.clone()).unwrap_or_default()
    }

    pub(super) fn handle_claim_event(&mut self, event: Event) {
        match event {
            Event::Granted {
                grant: Grant { lock, inherited_from: Some(from), unverified, .. },
                range,
                ref extents,
                ..
            } => {
                let key = ClaimKey { from, lock, range };
                self.claims.get(key).unverified = unverified;
                if let Some((_, lapsed)) = self.claims.on_ranges.get_mut(&key) {
                    lapsed.extend(extents.iter().filter(|it| it.mode.is_none()).map(|it| it.range));
                }
                self.news.push_back(event);
            }
            Event::Refused { lock, inherited_from: Some(from), reason, range, .. } => {
                let key = ClaimKey { from, lock, range };
                if self.claims.get(key).users == 0 {
                    self.forget_claim(key);
                } else if reason == Refusal::Cancelled && self.lane.standing.check_open().is_ok() {
                    self.send_claim(key);
                } else {
                    self.refuse_claim(key, reason);
                }
            }
            Event::Recall { lock, inherited_from, range, .. } => {
                let is_first = |(_, hold): (_, Hold)| hold.recalled.iter().count() == 1;
                if self.lane.holds(lock, inherited_from, range).any(is_first) {
                    self.news.push_back(event);
                }
            }
            _ => {}
        }
    }

    pub fn is_claim_recalled(&self, ClaimKey { from, lock, range }: ClaimKey) -> bool {
        let mut holds = self.lane.holds(lock, Some(from), range);
        self.lane.standing.check_open().is_err() || holds.any(|(_, it)| !it.recalled.is_empty())
    }

    /// Leaves, and vouches for the hold. The ticket is answered when the shard confirms its
    /// release, or at once if it has other users.
    pub fn settle_claim(&mut self, key: ClaimKey) -> Result<Ticket, Error> {
        self.lane.standing.check_alive()?;
        let claim = self.claims.get(key);
        claim.settled = true;
        let ticket = if claim.users > 1 { Ticket::answered(Ok(())) } else { Ticket::new() };
        self.leave_claim_with(key, Some(ticket.clone()));
        Ok(ticket)
    }

    pub fn leave_claim(&mut self, key: ClaimKey) {
        if !self.lane.standing.has_halted() {
            self.leave_claim_with(key, None);
        }
    }

    fn leave_claim_with(
        &mut self,
        key @ ClaimKey { from, lock, range }: ClaimKey,
        ticket: Option<Ticket>,
    ) {
        let claim = self.claims.get(key);
        claim.users -= 1;
        let Claim { users: 0, settled, refusal, .. } = *claim else { return };
        if refusal.is_none() {
            // It stays until the refusal comes, so that a new claim cannot cross the old.
            if self.lane.cancel_within(lock, Some(from), range) {
                return;
            }
            let how = Release { settled, ..Release::new().inherited_from(from).range(range) };
            // It fails only where the refusal is yet to be read.
            let _ = self.lane.lower(lock, None, how, ticket);
        }
        self.forget_claim(key);
    }

    fn forget_claim(&mut self, key: ClaimKey) {
        self.claims.remove(key);
        self.call_if_drained();
    }
}
