//! What is to happen, by time and then in the order of asking.

use heirlock::internals::model::Time;
use slab::Slab;

use super::Step;

/// Stands for a client or a server's thread, or for neither.
type Sleeper = u32;
const NOBODY: Sleeper = 0;

/// It is short, and most of what is added is due soon. So a sorted vector beats a heap.
pub(super) struct Agenda<Alarm> {
    /// The next is last. Each has a key of `steps`.
    order: Vec<(Time, Sleeper, u32)>,
    steps: Slab<Step<Alarm>>,
}

impl<Alarm> Agenda<Alarm> {
    pub fn new() -> Self {
        Self { order: Vec::new(), steps: Slab::new() }
    }

    /// A wake-up replaces the one that its client or thread had.
    #[inline]
    pub fn add(&mut self, time: Time, step: Step<Alarm>) {
        let sleeper = match step {
            Step::Client(client) => 1 + 3 * client.0 as Sleeper,
            Step::Thread(host, thread) => (2 + host + 3 * thread.number()) as Sleeper,
            _ => NOBODY,
        };
        if sleeper != NOBODY
            && let Some(index) = self.order.iter().rposition(|it| it.1 == sleeper)
        {
            self.steps.remove(self.order.remove(index).2 as usize);
        }
        let index = self.order.iter().rposition(|it| it.0 > time).map_or(0, |it| it + 1);
        self.order.insert(index, (time, sleeper, self.steps.insert(step) as u32));
    }

    #[inline]
    pub fn take_due(&mut self, limit: Time) -> Option<(Time, Step<Alarm>)> {
        let (time, _, key) = self.order.pop_if(|it| it.0 <= limit)?;
        Some((time, self.steps.remove(key as usize)))
    }
}
