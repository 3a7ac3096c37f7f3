//! What model nodes do of their own accord.

use heirlock::{Mode, Request};

use super::stripe::lock_id;
use super::{Cluster, Message, Mood, Seat};
use crate::checks::Checked;
use crate::scenario::pick;

/// Mostly the modes of a cache.
const MODES: [Mode; 10] = {
    use Mode::*;
    let (ex, pr) = (Exclusive, ProtectedRead);
    [Null, ConcurrentRead, ConcurrentWrite, pr, pr, ProtectedWrite, ex, ex, ex, ex]
};

impl Cluster {
    pub(super) fn follow_whim(&mut self, seat: Seat) -> Checked {
        let delay = self.scenario.think_time.mul_f64(self.world.random.f64());
        self.remind(seat, delay, Message::Whim);
        if self.life(seat).session.is_none() || self.life(seat).leaving {
            return Ok(());
        }
        if self.mood != Mood::Busy {
            return self.continue_audit(seat);
        }
        self.open_mirror(seat);
        let lock = self.world.random.usize(..self.scenario.locks);
        let held = self.usable_hold(seat, lock);
        match (self.world.random.u8(..100), held) {
            (0..50, Some(held)) if held.mode.is_dirty() => self.write(seat, lock, held),
            (0..65, Some(held)) if held.mode.covers(Mode::ProtectedRead) => {
                return self.read(seat, lock, held);
            }
            (65..70, Some(held)) => self.flush(seat, lock, held),
            (70..80, Some(_)) => {
                let keep = self.world.random.bool().then(|| pick(&mut self.world.random, &MODES));
                self.life(seat).stripes[lock].yielding = Some(keep);
            }
            (80..85, _) => _ = self.machine(seat).cancel(lock_id(lock), None),
            (85, _) if self.is_wild() => self.claim_early(seat),
            _ => {
                let mut request = Request::new(pick(&mut self.world.random, &MODES));
                match self.world.random.u8(..10) {
                    0 => request = request.nowait(),
                    1 => request = request.timeout(self.world.delay(self.scenario.lease)),
                    _ => {}
                }
                self.ask(seat, lock, request);
            }
        }
        Ok(())
    }

    fn ask(&mut self, seat: Seat, lock: usize, request: Request) {
        let life = self.life(seat);
        let (client, stripe) = (life.client, &mut life.stripes[lock]);
        // Between PR and CW a request lowers the hold, which must not happen under a read.
        if !stripe.asking && !matches!(stripe.step, Some(super::stripe::Step::Read(_))) {
            stripe.asking = true;
            let now = self.world.time_at(client);
            self.machine(seat)
                .request(lock_id(lock), None, request, || now)
                .expect("none is pending");
        }
    }

    pub fn has_dirty_data(&mut self, seat: Seat) -> bool {
        self.life(seat).stripes.iter().any(|stripe| stripe.dirty.is_some())
    }

    /// Whether any node waits for an answer.
    pub fn has_requests(&self) -> bool {
        let mut lives = self.nodes.iter().filter_map(|node| node.life.as_ref());
        lives.any(|life| {
            life.has_estate_work() || life.stripes.iter().any(|it| it.asking || it.audit)
        })
    }

    /// Has a node take every lock once more, and read its stripe unless the grant is flagged.
    pub fn start_audit(&mut self, seat: Seat) {
        let locks = self.scenario.locks;
        self.life(seat).stripes[..locks].iter_mut().for_each(|stripe| stripe.audit = true);
    }

    fn continue_audit(&mut self, seat: Seat) -> Checked {
        for lock in 0..self.scenario.locks {
            let held = self.usable_hold(seat, lock).filter(|held| held.mode == Mode::Exclusive);
            let stripe = &self.life(seat).stripes[lock];
            let (is_due, is_dirty) =
                (stripe.audit && stripe.step.is_none(), stripe.dirty.is_some());
            let is_flagged = stripe.unrecovered || stripe.suspect;
            match held {
                _ if !is_due => {}
                None => self.ask(seat, lock, Mode::Exclusive.into()),
                Some(held) if is_dirty => self.flush(seat, lock, held),
                Some(_) if is_flagged && !self.scenario.gentle => {
                    self.life(seat).stripes[lock].audit = false
                }
                Some(held) => self.read(seat, lock, held)?,
            }
        }
        Ok(())
    }
}
