//! Time as the state machines see it: a number that the caller hands in.

use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on a clock that never goes back. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);

    /// Reads the clock that runs through suspend, which `Instant` does not (S1).
    #[inline]
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::Boottime);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

/// Changes with the kernel's tick, every 10 ms at most, and is far cheaper to read than the time.
/// Suspending takes many ticks, so two equal readings were taken moments apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoarseTime(pub NonZeroU64);

impl CoarseTime {
    /// Ten times the longest tick, for when the core that keeps the time is late.
    pub const LENGTH_MAX: Duration = Duration::from_millis(100);

    #[inline]
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        Self(NonZeroU64::MIN | (time.tv_sec << 30 | time.tv_nsec) as u64)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
