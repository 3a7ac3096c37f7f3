//! Everything that differs between one setting of the suites and another.
//!
//! - `E2E_SERVE_FLAGS`: more flags for every server, such as `--io epoll`.
//! - `E2E_UNIX`, if set: servers also listen on a Unix socket, and clients use that.
//! - `E2E_TIME_SCALE`: a whole number by which to stretch leases and waits on a slow machine.
//! - `SOFT_ROCE_ADDRESS`, which `scripts/soft-roce` sets: servers also listen there for RDMA, and
//!   clients use that.

use std::env;
use std::time::Duration;

/// For sessions that must not fail by themselves. It is the longest that a server allows.
pub const LONG_LEASE: Duration = Duration::from_secs(60);

/// For sessions whose lease a test waits out.
pub fn short_lease() -> Duration {
    scaled(Duration::from_secs(3)).min(LONG_LEASE)
}

/// After this long a test is taken to hang.
pub fn patience() -> Duration {
    scaled(Duration::from_secs(60))
}

pub fn scaled(duration: Duration) -> Duration {
    let scale = env::var("E2E_TIME_SCALE").map_or(Ok(1), |text| text.parse::<u32>());
    duration * scale.expect("E2E_TIME_SCALE is a whole number")
}
