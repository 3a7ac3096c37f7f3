//! A node that asks for its ranges itself, as with `Connection`.

use heirlock::{ByteRange, Event, Extent, Grant, LockId, Mode, Release, Request};

use super::places;
use crate::checks::Checked;
use crate::cluster::stripe::{lock_id, number};
use crate::cluster::{Cluster, NodeIndex};
use crate::scenario::pick;
use crate::tally::Path;

impl Cluster {
    pub(super) fn take_events(&mut self, index: NodeIndex) -> Checked {
        let client = self.life(index).client;
        while let Some(event) = self.world.next_event(client) {
            match event {
                Event::Ready { session, .. } => {
                    self.life(index).session = Some(session);
                    self.disks.start_mirror(session, self.nodes[index].spec.protection);
                }
                Event::Granted { grant, range, extents, .. } => {
                    self.handle_range_grant(index, grant, range, &extents)?;
                }
                Event::Refused { lock, inherited_from: Some(from), reason, range, .. } => {
                    self.handle_claimed_range(index, (from, lock, range), Err(reason));
                }
                Event::Refused { .. } => self.writer(index).requests -= 1,
                Event::Recall { lock, inherited_from: None, wanted, range, .. } => {
                    self.writer(index).recalls.push((lock, range, wanted));
                }
                Event::NodeFailed { session, .. } => self.note_failure(index, session),
                _ => {}
            }
        }
        Ok(())
    }

    fn handle_range_grant(
        &mut self,
        index: NodeIndex,
        grant: Grant,
        asked: ByteRange,
        extents: &[Extent],
    ) -> Checked {
        if let Some(from) = grant.inherited_from {
            if extents.iter().any(|it| it.mode.is_none()) {
                self.tally.reach(Path::PartlyTooLate);
            }
            self.handle_claimed_range(index, (from, grant.lock, asked), Ok(grant.unverified));
            return Ok(());
        }
        if grant.range != asked {
            self.tally.reach(Path::Grown);
        }
        if extents.iter().any(|it| it.unrecovered != grant.unrecovered) {
            self.tally.reach(Path::PartlyUnrecovered);
        }
        let (writer, uniform) = (self.writer(index), [grant.extent()]);
        writer.requests -= 1;
        for extent in if extents.is_empty() { &uniform[..] } else { extents } {
            writer.flagged[places(grant.lock, extent.range)]
                .fill(extent.unrecovered || grant.suspect);
        }
        if grant.range.is_whole() && grant.mode.covers(Mode::ProtectedRead) {
            writer.audits.remove(&number(grant.lock));
        }
        let writes = self.world.random.bool();
        self.use_held(index, grant.lock, grant.range, writes)
    }

    pub(super) fn act_directly(&mut self, index: NodeIndex, is_busy: bool) -> Checked {
        if self.life(index).ended {
            return Ok(());
        }
        for (lock, range, wanted) in std::mem::take(&mut self.writer(index).recalls) {
            let may_keep =
                [Mode::ProtectedRead, Mode::ConcurrentRead].into_iter().find(|it| it.fits(wanted));
            let keep = may_keep.filter(|_| self.world.random.bool());
            let range = if self.writer(index).knows_ranges { range } else { ByteRange::WHOLE };
            self.lower_held(index, lock, range, keep, false)?;
        }
        let writer = self.writer(index);
        if let Some(&lock) = writer.audits.first().filter(|_| writer.requests == 0) {
            self.request_range(index, lock_id(lock), Mode::Exclusive.into());
        }
        let (lock, range) = self.draw_range(index);
        match self.world.random.u8(..12) {
            _ if !is_busy => {}
            0..5 => {
                let request = Request::new(self.draw_mode()).range(range);
                let request = match self.world.random.u8(..8) {
                    0 => request.nowait(),
                    1 => request.timeout(self.world.delay(self.scenario.lease / 2)),
                    2 | 3 => request.desired(self.draw_range(index).1),
                    _ => request,
                };
                self.request_range(index, lock, request);
            }
            5 => _ = self.machine(index).cancel_range(lock, None, range),
            6 | 7 => self.use_held(index, lock, range, true)?,
            8 => self.lower_held(index, lock, range, None, false)?,
            choice => {
                let mode = self.draw_mode();
                let keep = pick(&mut self.world.random, &[None, Some(mode)]);
                self.lower_held(index, lock, range, keep, choice == 9)?;
            }
        }
        Ok(())
    }

    /// It may overlap a request that is still unanswered.
    fn request_range(&mut self, index: NodeIndex, lock: LockId, request: Request) {
        let client = self.life(index).client;
        let now = self.world.time_at(client);
        // Between PR and CW nothing is dirty, and that is all that the library lowers.
        if self.machine(index).request(lock, None, request, || now).is_ok() {
            self.writer(index).requests += 1;
        }
    }

    fn held_within(
        &mut self,
        index: NodeIndex,
        lock: LockId,
        range: ByteRange,
    ) -> Vec<(ByteRange, heirlock::Held)> {
        let held = self.machine(index).held_ranges(lock, None).into_iter();
        held.map(|(run, held)| (run.intersection(range), held))
            .filter(|it| !it.0.is_empty())
            .collect()
    }

    fn use_held(
        &mut self,
        index: NodeIndex,
        lock: LockId,
        range: ByteRange,
        writes: bool,
    ) -> Checked {
        let client = self.life(index).client;
        let may_use = self.world.is_valid(client) && !self.life(index).ended;
        for (run, held) in self.held_within(index, lock, range).into_iter().filter(|_| may_use) {
            for place in places(lock, run).filter(|_| held.mode.covers(Mode::ProtectedRead)) {
                self.read_byte(index, place, held.token)?;
                if writes && held.mode.is_dirty() {
                    self.write_byte(index, place, held.token)?;
                }
            }
        }
        Ok(())
    }

    /// Says whether the store has all of it.
    pub(super) fn flush_held(
        &mut self,
        index: NodeIndex,
        lock: LockId,
        range: ByteRange,
    ) -> Result<bool, crate::Violation> {
        let mut is_whole = true;
        for (run, held) in self.held_within(index, lock, range) {
            is_whole &= self.flush_bytes(index, lock, run, held.token)?;
        }
        Ok(is_whole)
    }

    /// To repair is to write every byte anew.
    fn lower_held(
        &mut self,
        index: NodeIndex,
        lock: LockId,
        range: ByteRange,
        keep: Option<Mode>,
        repairs: bool,
    ) -> Checked {
        let client = self.life(index).client;
        let repairs = repairs && self.world.is_valid(client);
        if repairs {
            self.use_held(index, lock, range, true)?;
        }
        if !self.flush_held(index, lock, range)? {
            return Ok(());
        }
        let held = self.held_within(index, lock, range);
        let keep = keep.filter(|&keep| held.iter().all(|it| it.1.mode.covers(keep)));
        let how = Release::new().range(range);
        let how = if repairs { how.settled() } else { how };
        let how = if self.world.random.bool() { how.confirm(0) } else { how };
        if let Err(heirlock::Error::RequestPending(_)) = self.machine(index).lower(lock, keep, how)
        {
            // A whole lock cannot be lowered until its grant has been repeated.
            self.writer(index).recalls.push((lock, range, Mode::Exclusive));
        }
        Ok(())
    }
}
