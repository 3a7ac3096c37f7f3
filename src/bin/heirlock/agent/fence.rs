//! When the watchdog is armed and fed, so that the host is reset before its lease can end (A2).

use std::io;
use std::time::Duration;

use heirlock::internals::model::Time;

/// A lease is this many timeouts. A silent server takes half of it to give up, and the rest must
/// leave time to reach another before the feeding stops.
pub const TIMEOUTS_PER_LEASE: u32 = 12;
const FEEDS_PER_TIMEOUT: u32 = 5;

pub trait Watchdog {
    /// Starts it, or goes on with one that runs, and feeds it. Says what its timeout is.
    fn arm(&mut self) -> io::Result<Duration>;

    fn feed(&mut self) -> io::Result<()>;

    /// Says whether it has stopped, which some cannot.
    fn disarm(&mut self) -> io::Result<bool>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// An earlier agent may have left it running, and even opening it would feed it.
    Untouched,
    Armed {
        fed_at: Time,
    },
    Disarmed,
}

pub struct Fence<W> {
    watchdog: W,
    timeout: Duration,
    state: State,
    can_stop: bool,
    is_starving: bool,
}

impl<W: Watchdog> Fence<W> {
    /// `timeout` is the longest that the watchdog will turn out to have.
    pub fn new(watchdog: W, timeout: Duration) -> Self {
        Self { watchdog, timeout, state: State::Untouched, can_stop: true, is_starving: false }
    }

    /// Whether so much lease allows a feed. The reset may come three timeouts later: the process can
    /// stall for one before it feeds, and for another before it dies, at which the kernel feeds too.
    pub fn is_ample(&self, lease_left: Duration) -> bool {
        lease_left >= self.timeout * 7 / 2
    }

    /// Arms it for a grant, and says whether that may be passed on.
    pub fn cover(&mut self, now: Time, lease_left: impl Fn() -> Duration) -> io::Result<bool> {
        if !matches!(self.state, State::Armed { .. }) && self.is_ample(lease_left()) {
            self.arm(now)?;
        }
        // Again, since nothing limits a stall while it is not armed.
        Ok(matches!(self.state, State::Armed { .. }) && self.is_ample(lease_left()))
    }

    /// Call it several times per timeout. It `is_needed` while a program holds more than NL.
    pub fn tend(&mut self, now: Time, is_needed: bool, lease_left: Duration) -> io::Result<()> {
        let was_starving = self.is_starving;
        self.is_starving = is_needed && !self.is_ample(lease_left);
        match (was_starving, self.is_starving) {
            (false, true) => tracing::warn!(
                timeout = ?self.timeout,
                "not feeding the watchdog: it resets this host unless a server renews the lease"
            ),
            (true, false) => tracing::info!("no reset is due any more"),
            _ => {}
        }
        match self.state {
            _ if self.is_starving => return Ok(()),
            State::Untouched => self.arm(now)?,
            State::Armed { fed_at } if now - fed_at >= self.timeout / FEEDS_PER_TIMEOUT => {
                self.watchdog.feed()?;
                self.state = State::Armed { fed_at: now };
            }
            State::Armed { .. } => {}
            State::Disarmed => assert!(!is_needed, "a grant was passed on with no cover"),
        }
        if !is_needed && self.can_stop && self.state != State::Disarmed {
            self.can_stop = self.watchdog.disarm()?;
            if self.can_stop {
                self.state = State::Disarmed;
            } else {
                tracing::warn!(
                    "the watchdog cannot be stopped, so the agent's end resets this host"
                );
            }
        }
        Ok(())
    }

    fn arm(&mut self, now: Time) -> io::Result<()> {
        let timeout = self.watchdog.arm()?;
        assert!(timeout <= self.timeout, "the watchdog takes {timeout:?}");
        (self.timeout, self.state) = (timeout, State::Armed { fed_at: now });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    const LEASE: Duration = Duration::from_secs(60);
    const TIMEOUT: Duration = Duration::from_secs(5);

    /// In virtual time, with a stall before any step.
    struct Host {
        random: RefCell<fastrand::Rng>,
        stalls: bool,
        can_stop: bool,
        now: Cell<Time>,
        resets_at: Cell<Time>,
    }

    impl Host {
        fn new(seed: u64, stalls: bool) -> Self {
            let (random, can_stop) =
                (fastrand::Rng::with_seed(seed).into(), seed.is_multiple_of(2));
            Self { random, stalls, can_stop, now: Time(1).into(), resets_at: Time::NEVER.into() }
        }

        fn one_in(&self, count: u32) -> bool {
            self.random.borrow_mut().u32(..count) == 0
        }

        fn stall(&self) {
            if self.stalls && self.one_in(3) {
                let length = if self.one_in(30) { LEASE } else { TIMEOUT };
                self.now.set(self.now.get() + length.mul_f64(self.random.borrow_mut().f64()));
            }
        }

        fn is_reset(&self) -> bool {
            self.now.get() >= self.resets_at.get()
        }

        fn set_reset(&self, after: Duration) {
            self.stall();
            if !self.is_reset() {
                self.resets_at.set(self.now.get() + after);
            }
        }
    }

    impl Watchdog for &Host {
        fn arm(&mut self) -> io::Result<Duration> {
            self.feed().map(|()| TIMEOUT)
        }

        fn feed(&mut self) -> io::Result<()> {
            self.set_reset(TIMEOUT);
            Ok(())
        }

        fn disarm(&mut self) -> io::Result<bool> {
            if self.can_stop {
                self.set_reset(Duration::MAX);
            }
            Ok(self.can_stop)
        }
    }

    #[test]
    fn a_host_with_a_lock_is_reset_within_its_lease_whenever_the_agent_stalls_or_dies() {
        let mut resets_with_a_lock = 0;
        for seed in 0..20_000 {
            let host = Host::new(seed, true);
            let (mut fence, mut holds) = (Fence::new(&host, TIMEOUT), false);
            let lease_end = host.now.get() + LEASE;
            let lease_left = || lease_end - host.now.get();
            while !host.is_reset() && host.now.get() < lease_end {
                holds &= !host.one_in(8);
                if host.one_in(4) {
                    holds |= fence.cover(host.now.get(), lease_left).unwrap();
                }
                fence.tend(host.now.get(), holds, lease_left()).unwrap();
                if host.one_in(4) && fence.state != State::Untouched {
                    if fence.state != State::Disarmed {
                        host.set_reset(TIMEOUT);
                    }
                    fence = Fence::new(&host, TIMEOUT);
                }
                host.stall();
            }
            assert!(!holds || host.resets_at.get() < lease_end, "seed {seed}");
            resets_with_a_lock += usize::from(holds);
        }
        assert!(resets_with_a_lock > 1000);
    }

    #[test]
    fn a_host_is_not_reset_while_it_has_no_lock_or_half_of_its_lease() {
        for (seed, holds) in [(0, false), (1, false), (0, true)] {
            let host = Host::new(seed, false);
            let mut fence = Fence::new(&host, TIMEOUT);
            assert!(fence.cover(host.now.get(), || LEASE).unwrap());
            for _ in 0..1000 {
                host.now.set(host.now.get() + TIMEOUT / 4);
                let lease_left = if holds { LEASE * 2 / 5 } else { Duration::ZERO };
                fence.tend(host.now.get(), holds, lease_left).unwrap();
                assert!(!host.is_reset());
            }
        }
    }
}
