//! What model nodes do of their own accord.

use heirlock::{Mode, Request, Token};

use super::stripe::lock_id;
use super::{Cluster, Message, NodeIndex, Phase};
use crate::checks::Checked;
use crate::scenario::pick;

/// Mostly the modes of a cache.
pub const MODES: [Mode; 10] = {
    use Mode::*;
    let (ex, pr) = (Exclusive, ProtectedRead);
    [Null, ConcurrentRead, ConcurrentWrite, pr, pr, ProtectedWrite, ex, ex, ex, ex]
};

impl Cluster {
    pub(super) fn act_unprompted(&mut self, index: NodeIndex) -> Checked {
        let delay = self.scenario.think_time.mul_f64(self.world.random.f64());
        self.remind(index, delay, Message::Act);
        if self.life(index).session.is_some() && self.has_cache(index) {
            return self.act_as_users(index);
        }
        if self.life(index).session.is_none() || self.life(index).leaving {
            return Ok(());
        }
        if self.phase != Phase::Busy {
            return self.continue_audit(index);
        }
        self.open_mirror(index);
        let lock = self.world.random.usize(..self.scenario.locks);
        let held = self.usable_hold(index, lock);
        match (self.world.random.u8(..100), held) {
            (0..50, Some(held)) if held.mode.is_dirty() => self.write(index, lock, held.token),
            (0..65, Some(held)) if held.mode.covers(Mode::ProtectedRead) => {
                return self.read(index, lock, held.token);
            }
            (65..67, Some(_)) => self.flush(index, lock),
            (67, _) => self.primary(index).start_storing(),
            (68..70, _) => self.sync(index),
            (70..80, Some(_)) => {
                let keep = self.world.random.bool().then(|| pick(&mut self.world.random, &MODES));
                self.life(index).stripes[lock].yielding = Some(keep);
            }
            (80..85, _) => _ = self.machine(index).cancel(lock_id(lock), None),
            (85, _) if self.is_wild() => self.claim_early(index),
            _ => {
                let mut request = Request::new(pick(&mut self.world.random, &MODES));
                match self.world.random.u8(..10) {
                    0 => request = request.nowait(),
                    1 => request = request.timeout(self.world.delay(self.scenario.lease)),
                    _ => {}
                }
                self.ask(index, lock, request);
            }
        }
        Ok(())
    }

    fn ask(&mut self, index: NodeIndex, lock: usize, request: Request) {
        let life = self.life(index);
        let (client, stripe) = (life.client, &mut life.stripes[lock]);
        // Between PR and CW a request lowers the hold, which must not happen under a read.
        if !stripe.asking && !matches!(stripe.step, Some(super::stripe::Step::Read(_))) {
            stripe.asking = true;
            let now = self.world.time_at(client);
            self.machine(index)
                .request(lock_id(lock), None, request, || now)
                .expect("none is pending");
        }
    }

    pub fn has_dirty_data(&mut self, index: NodeIndex) -> bool {
        let life = self.life(index);
        life.stripes.iter().any(|stripe| stripe.dirty.is_some())
            || life.writer.as_ref().is_some_and(|it| it.is_dirty())
    }

    /// Whether any node waits for an answer.
    pub fn has_requests(&self) -> bool {
        self.lives().any(|life| {
            life.has_claims()
                || life.writer.as_ref().is_some_and(|writer| writer.has_requests())
                || life.stripes.iter().any(|it| it.asking || it.audit)
                || life.host.as_ref().is_some_and(|host| host.has_requests())
        })
    }

    /// Has a node take every lock once more, and read its stripe unless the grant is flagged.
    pub fn start_audit(&mut self, index: NodeIndex) {
        let locks = self.scenario.locks;
        if let Some(writer) = &mut self.life(index).writer {
            return writer.audits.extend(0..locks);
        }
        self.life(index).stripes[..locks].iter_mut().for_each(|stripe| stripe.audit = true);
    }

    fn continue_audit(&mut self, index: NodeIndex) -> Checked {
        for lock in 0..self.scenario.locks {
            let held = self.usable_hold(index, lock).filter(|held| held.mode == Mode::Exclusive);
            let stripe = &self.life(index).stripes[lock];
            match held {
                _ if !stripe.audit || stripe.step.is_some() => {}
                None => self.ask(index, lock, Mode::Exclusive.into()),
                Some(held) => self.audit_stripe(index, lock, held.token)?,
            }
        }
        Ok(())
    }

    /// Takes the next step, under EX.
    pub(super) fn audit_stripe(&mut self, index: NodeIndex, lock: usize, token: Token) -> Checked {
        let is_gentle = self.scenario.gentle;
        let stripe = &mut self.life(index).stripes[lock];
        if stripe.dirty.is_some() {
            self.flush(index, lock);
        } else if (stripe.unrecovered || stripe.suspect) && !is_gentle {
            stripe.audit = false;
        } else {
            return self.read(index, lock, token);
        }
        Ok(())
    }
}
