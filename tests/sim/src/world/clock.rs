//! What a process has of time: a clock of its own, and when it next runs.

use fastrand::Rng;
use heirlock::internals::model::Time;

const MILLION: u64 = 1_000_000;

#[derive(Clone, Copy)]
pub struct Clock {
    offset: u64,
    /// Its ticks per million true ones.
    rate: u64,
}

impl Clock {
    pub fn draw(drift_ppm: i64, random: &mut Rng) -> Self {
        // The extremes are what matter.
        let drift = [-drift_ppm, 0, drift_ppm][random.usize(..3)];
        Self { offset: random.u64(..1 << 50), rate: MILLION.saturating_add_signed(drift) }
    }

    pub fn read(self, now: Time) -> Time {
        Time(self.offset + now.0 * self.rate / MILLION)
    }

    /// The first true time at which it reads `local` or later.
    pub fn when(self, local: Time) -> Time {
        let scaled = local.0.saturating_sub(self.offset).checked_mul(MILLION);
        scaled.map_or(Time::NEVER, |scaled| Time(scaled.div_ceil(self.rate)))
    }
}

pub struct Schedule {
    wake_at: Time,
    pub paused_until: Time,
}

impl Schedule {
    pub const IDLE: Self = Self { wake_at: Time::NEVER, paused_until: Time(0) };

    /// Asks for a turn. Returns when, unless one is due by then anyway.
    pub fn wake(&mut self, time: Time, now: Time) -> Option<Time> {
        let time = time.max(self.paused_until).max(now);
        (time < self.wake_at).then(|| {
            self.wake_at = time;
            time
        })
    }

    /// Whether a wake-up at `now` is the one that counts. If so, none is due any more.
    pub fn take_wake(&mut self, now: Time) -> bool {
        let is_current = self.wake_at == now;
        if is_current {
            self.wake_at = Time::NEVER;
        }
        is_current
    }
}
