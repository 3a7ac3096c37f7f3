//! The store and the backups' copies, byte by byte, and the checks on them.

use std::collections::BTreeMap;

use heirlock::internals::record::Record;
use heirlock::{ByteRange, Grant, LockId, Mode, NodeId, SessionId, Token};

use super::places;
use crate::checks::{Acknowledged, Checked, Invariant, Version};
use crate::cluster::stripe::lock_id;
use crate::cluster::{Alarm, Cluster, NodeIndex};
use crate::scenario::{PLACES_MAX, Protection};
use crate::tally::Path;

#[derive(Clone, Copy)]
pub struct ByteWrite {
    pub place: usize,
    pub token: Token,
    pub version: Version,
}

pub struct Mirror {
    backup: NodeId,
    pub copies: [Option<Version>; PLACES_MAX],
    /// The backup has begun to claim, and takes no more.
    pub is_sealed: bool,
    pub has_gap: bool,
}

/// By place: a session's ordinary hold, and the strongest that it has inherited.
type Beliefs = [[Option<Mode>; 2]; PLACES_MAX];

#[derive(Default)]
pub struct Disks {
    /// By place: the data, and the highest token seen.
    store: [(Version, Option<Token>); PLACES_MAX],
    pub mirrors: BTreeMap<SessionId, Mirror>,
    /// As each session last had them, and whether any was of less than a whole lock.
    beliefs: BTreeMap<SessionId, (Beliefs, bool)>,
}

impl Disks {
    pub fn start_mirror(&mut self, session: SessionId, protection: Protection) {
        if let Protection::Mirror(backup) = protection {
            let copies = Default::default();
            self.mirrors
                .insert(session, Mirror { backup, copies, is_sealed: false, has_gap: false });
        }
    }

    pub fn lose_copies_at(&mut self, node: NodeId) {
        for mirror in self.mirrors.values_mut().filter(|mirror| mirror.backup == node) {
            (mirror.copies, mirror.has_gap) = (Default::default(), true);
        }
    }

    pub fn holds_a_part(&self, session: Option<SessionId>) -> bool {
        session.and_then(|it| self.beliefs.get(&it)).is_some_and(|it| it.1)
    }

    /// Beside a failed writer's bytes only NL and CR can have stood, and be granted again.
    pub fn check_backup_first(&self, grant: &Grant, record: &Record) -> Checked {
        if grant.inherited_from.is_some() || grant.mode.fits(Mode::ProtectedWrite) {
            return Ok(());
        }
        for failed in record.recoveries.iter().filter(|it| it.open).map(|it| it.session) {
            let Some((beliefs, _)) = self.beliefs.get(&failed) else { continue };
            if places(grant.lock, grant.range).any(|it| beliefs[it][0].is_some_and(Mode::is_dirty))
            {
                return Invariant::BackupFirst
                    .broken(format!("{grant:?} passes the backup of {failed}"));
            }
        }
        Ok(())
    }
}

impl Cluster {
    /// It refuses a lower token than it has seen for that byte, and keeps one token's writes in order.
    pub fn store_byte(&mut self, ByteWrite { place, token, version }: ByteWrite) -> bool {
        let (data, highest) = &mut self.disks.store[place];
        let is_fenced = Some(token) < *highest;
        if Some(token) > *highest || Some(token) == *highest && version > *data {
            (*data, *highest) = (version, Some(token));
        }
        let verb = if is_fenced { "refuses" } else { "takes" };
        self.world.note(format_args!("the store {verb} v{version} at {place} with token {token}"));
        if is_fenced {
            self.tally.reach(Path::Fenced);
        }
        !is_fenced
    }

    /// Says whether the store has taken it. It must, from a node that trusts its lease.
    pub(super) fn send_byte(
        &mut self,
        index: NodeIndex,
        write: ByteWrite,
    ) -> Result<bool, crate::Violation> {
        if self.is_wild() && self.world.random.u8(..16) == 0 {
            let delay = self.world.delay(4 * self.scenario.lease);
            self.world.set_alarm(delay, Alarm::Write(write));
        }
        let (is_taken, client) = (self.store_byte(write), self.life(index).client);
        if !is_taken && self.world.is_valid(client) {
            Invariant::Tokens
                .broken(format!("{client} holds byte {} with too low a token", write.place))?;
        }
        Ok(is_taken)
    }

    /// Writes one byte, and acknowledges that once it is safe.
    pub(super) fn write_byte(&mut self, index: NodeIndex, place: usize, token: Token) -> Checked {
        self.last_version += 1;
        let (session, version) = (self.session(index), self.last_version);
        let is_safe = match self.disks.mirrors.get_mut(&session) {
            Some(mirror) if mirror.is_sealed => false,
            Some(mirror) => mirror.copies[place].replace(version).is_none_or(|it| it < version),
            None => true,
        };
        let is_safe = match self.nodes[index].spec.protection {
            Protection::WriteThrough => {
                self.send_byte(index, ByteWrite { place, token, version })?
            }
            _ => {
                is_safe.then(|| self.writer(index).dirty[place] = Some((version, token))).is_some()
            }
        };
        if is_safe {
            self.say(index, format_args!("acknowledges v{version} at {place}"));
            self.acknowledged.note(place, session, version);
        }
        Ok(())
    }

    /// Says whether the store has all of it.
    pub(super) fn flush_bytes(
        &mut self,
        index: NodeIndex,
        lock: LockId,
        range: ByteRange,
        token: Token,
    ) -> Result<bool, crate::Violation> {
        let (session, mut is_whole) = (self.session(index), true);
        for place in places(lock, range) {
            let Some((version, _)) = self.writer(index).dirty[place] else { continue };
            if !self.send_byte(index, ByteWrite { place, token, version })? {
                is_whole = false;
                continue;
            }
            self.writer(index).dirty[place] = None;
            if let Some(mirror) = self.disks.mirrors.get_mut(&session).filter(|it| !it.is_sealed) {
                mirror.copies[place] = None;
            }
        }
        Ok(is_whole)
    }

    /// Under a hold in PR, PW or EX that the node trusts. It reads nothing that is flagged.
    pub(super) fn read_byte(&mut self, index: NodeIndex, place: usize, token: Token) -> Checked {
        let writer = self.writer(index);
        let (cached, is_flagged) = (writer.dirty[place], writer.flagged[place]);
        let (stored, highest) = &mut self.disks.store[place];
        *highest = Some(token).max(*highest);
        if is_flagged && !self.scenario.gentle {
            self.tally.reach(Path::Unrecovered);
            return Ok(());
        }
        Acknowledged::check(
            place,
            cached.map_or(*stored, |it| it.0),
            self.acknowledged.floor(place),
        )
    }

    /// No two nodes trust conflicting holds on a byte, and none has given up a byte unflushed.
    pub(super) fn observe_ranges(&mut self, index: NodeIndex) -> Checked {
        let (client, session) = (self.life(index).client, self.life(index).session);
        let is_running = !self.world.session(client).standing().has_halted();
        let Some(session) = session.filter(|_| is_running) else { return Ok(()) };
        let (mut beliefs, mut has_part) = (Beliefs::default(), false);
        let claimed =
            Vec::from_iter(self.writer(index).inherited.iter().map(|it| (it.lock, Some(it.from))));
        for (lock, from) in (0..self.scenario.locks).map(|it| (lock_id(it), None)).chain(claimed) {
            for (range, held) in self.world.held_ranges(client, lock, from) {
                has_part |= !range.is_whole();
                places(lock, range)
                    .for_each(|it| beliefs[it][usize::from(from.is_some())] = Some(held.mode));
            }
        }
        self.disks.beliefs.insert(session, (beliefs, has_part));
        if !self.world.is_valid(client) {
            return Ok(());
        }
        let dirty = self.writer(index).dirty;
        let is_left =
            |&it: &usize| dirty[it].is_some() && !beliefs[it][0].is_some_and(Mode::is_dirty);
        if let Some(place) = (0..PLACES_MAX).find(is_left) {
            return Invariant::Hooks.broken(format!("{client} has let byte {place} go unflushed"));
        }
        self.check_users(index, &beliefs.map(|[ordinary, _]| ordinary))?;
        let others =
            self.lives().filter(|it| it.client != client && self.world.is_valid(it.client));
        for (other, _) in others.filter_map(|life| self.disks.beliefs.get(&life.session?)) {
            let clashes = |&place: &usize| {
                let mut ours = beliefs[place].iter().flatten();
                ours.any(|ours| other[place].iter().flatten().any(|theirs| !ours.fits(*theirs)))
            };
            if let Some(place) = (0..PLACES_MAX).find(clashes) {
                return Invariant::Exclusion
                    .broken(format!("{client} shares byte {place} with a rival"));
            }
        }
        Ok(())
    }
}
