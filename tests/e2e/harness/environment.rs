//! Everything that differs between one setting of the suite and another.
//!
//! - `E2E_SERVE_FLAGS`: more flags for every server, such as `--io epoll`.
//! - `E2E_TIME_SCALE`: a whole number by which to stretch leases and waits on a slow machine.

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// For sessions that must not fail by themselves. It is the longest that a server allows.
pub const LONG_LEASE: Duration = Duration::from_secs(60);

/// For sessions whose lease a test waits out.
pub fn short_lease() -> Duration {
    scaled(Duration::from_secs(3)).min(LONG_LEASE)
}

/// After this long a test is taken to hang.
pub fn patience() -> Duration {
    scaled(Duration::from_secs(45))
}

pub fn scaled(duration: Duration) -> Duration {
    let scale = env::var("E2E_TIME_SCALE").map_or(Ok(1), |text| text.parse::<u32>());
    duration * scale.expect("E2E_TIME_SCALE is a whole number")
}

/// Port 0 on a loopback address that no other test uses. So nobody takes the port during a
/// restart, and the clients of a dead server cannot stray to another test's.
pub fn fresh_address() -> SocketAddr {
    static SERVERS: AtomicU32 = AtomicU32::new(0);
    let number = SERVERS.fetch_add(1, Ordering::Relaxed);
    let process = 1 + std::process::id() % 0x3ffe;
    (Ipv4Addr::from(127 << 24 | process << 10 | (number % 0x400)), 0).into()
}

pub fn listen_flags(address: SocketAddr) -> Vec<String> {
    let more = env::var("E2E_SERVE_FLAGS").unwrap_or_default();
    let flags = format!("--listen {address} {more}");
    flags.split_whitespace().map(Into::into).collect()
}

/// From a starting server's lines: its TCP address, and the URL that clients are to use.
pub fn read_announcement(mut next_line: impl FnMut() -> String) -> (SocketAddr, String) {
    let line = next_line();
    let address = line.strip_prefix("listening on tcp://").and_then(|it| it.parse().ok());
    let address = address.unwrap_or_else(|| panic!("not an announcement: {line:?}"));
    (address, format!("tcp://{address}"))
}
