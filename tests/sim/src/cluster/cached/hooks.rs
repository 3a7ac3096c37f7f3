//! A node's flush and invalidation hooks, which are slow at times, or fail.

use heirlock::internals::client::core::Chore;
use heirlock::internals::model::Time;

use super::super::{Cluster, Message, NodeIndex, Phase};
use super::number;
use crate::checks::Checked;
use crate::scenario::{LOCKS_MAX, pick};

#[derive(Default)]
pub struct Hooks {
    /// By lock: the call that is under way, and when it gets to work.
    pub running: [Option<(Chore, Time)>; LOCKS_MAX],
    /// By lock: how many calls are to fail next.
    failures: [u32; LOCKS_MAX],
}

impl Cluster {
    pub(super) fn run_hooks(&mut self, index: NodeIndex) -> Checked {
        for lock in 0..self.scenario.locks {
            self.continue_chore(index, lock);
        }
        loop {
            let (host, shared) = self.host_and_shared(index);
            let is_blocked =
                host.spec.hooks_block && host.hooks.running.iter().any(Option::is_some);
            let Some(chore) = (!is_blocked).then(|| shared.next_chore()).flatten() else {
                return Ok(());
            };
            self.start_chore(index, chore)?;
        }
    }

    fn start_chore(&mut self, index: NodeIndex, chore: Chore) -> Checked {
        self.tell(index, format_args!("starts {chore:?}"));
        self.observe_chore(index, chore)?;
        let (lock, delay) = (number(chore.lock()), self.io_delay());
        let fails = self.world.random.u8(..12) == 0;
        let failures = if fails { pick(&mut self.world.random, &[1, 1, 2, 6]) } else { 0 };
        let (start, hooks) = (self.world.now + delay, &mut self.host(index).hooks);
        hooks.running[lock] = Some((chore, start));
        hooks.failures[lock] = hooks.failures[lock].max(failures);
        self.remind(index, delay, Message::Wake);
        Ok(())
    }

    fn continue_chore(&mut self, index: NodeIndex, lock: usize) {
        let (now, has_faults) = (self.world.now, self.phase == Phase::Busy);
        let hooks = &mut self.host(index).hooks;
        let Some((chore, _)) = hooks.running[lock].filter(|&(_, start)| start <= now) else {
            return;
        };
        if let Some(fewer) = hooks.failures[lock].checked_sub(1).filter(|_| has_faults) {
            hooks.failures[lock] = fewer;
            return self.finish_chore(index, chore, Err("the store is away"));
        }
        match chore {
            Chore::Flush(_) => {
                if !self.may_flush(index, lock) || !self.clean_stripe(index, lock) {
                    return;
                }
            }
            Chore::Invalidate(_) => self.life(index).stripes[lock].page = None,
        }
        self.finish_chore(index, chore, Ok(()));
    }

    fn finish_chore(&mut self, index: NodeIndex, chore: Chore, outcome: Result<(), &str>) {
        self.tell(index, format_args!("ends its hook on lock {}: {outcome:?}", chore.lock()));
        let (host, shared) = self.host_and_shared(index);
        host.hooks.running[number(chore.lock())] = None;
        shared.finish_chore(chore, outcome);
    }

    pub(super) fn fail_hooks(&mut self, index: NodeIndex) {
        for (chore, _) in self.host(index).hooks.running.into_iter().flatten() {
            self.finish_chore(index, chore, Err("its completion was dropped"));
        }
    }

    /// It needs no guard, since the lock stays until a flush hook has seen the stripe clean.
    pub(super) fn flush_unasked(&mut self, index: NodeIndex, lock: usize) {
        if self.may_flush(index, lock) {
            self.flush(index, lock);
        }
    }

    fn may_flush(&mut self, index: NodeIndex, lock: usize) -> bool {
        self.life(index).stripes[lock].step.is_none() && self.is_valid(index)
    }
}
