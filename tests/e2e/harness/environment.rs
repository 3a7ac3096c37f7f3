//! Everything that differs between one setting of the suite and another.
//!
//! - `E2E_SERVE_FLAGS`: more flags for every server, such as `--io epoll`.
//! - `E2E_TIME_SCALE`: a whole number by which to stretch leases and waits on a slow machine.
//! - `SOFT_ROCE_ADDRESS`, which `scripts/soft-roce` sets: servers also listen there for RDMA, and
//!   clients use that.

use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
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

/// Where a server listens.
#[derive(Clone, Copy)]
pub struct Listeners {
    pub tcp: SocketAddr,
    pub rdma: Option<SocketAddr>,
}

impl Listeners {
    /// Addresses that no other test uses. So nobody takes a port during a restart, and the clients
    /// of a dead server cannot stray to another test's.
    pub fn fresh() -> Self {
        static SERVERS: AtomicU32 = AtomicU32::new(0);
        let number = SERVERS.fetch_add(1, Ordering::Relaxed) % 0x400;
        let process = 1 + std::process::id() % 0x3ffe;
        let tcp = (Ipv4Addr::from(127 << 24 | process << 10 | number), 0).into();
        // The device has one address, so here it is the port that differs.
        let port = (10_000 + process % 16 * 0x400 + number) as u16;
        let device = env::var("SOFT_ROCE_ADDRESS").ok().map(|it| it.parse::<IpAddr>().unwrap());
        Self { tcp, rdma: device.map(|address| (address, port).into()) }
    }

    pub fn flags(self) -> Vec<String> {
        let more = env::var("E2E_SERVE_FLAGS").unwrap_or_default();
        let rdma = self.rdma.map(|address| format!("--rdma-listen {address} --insecure"));
        let flags = format!("--listen {} {} {more}", self.tcp, rdma.unwrap_or_default());
        flags.split_whitespace().map(Into::into).collect()
    }

    /// The same, with the ports that a starting server announces.
    pub fn announced(self, mut next_line: impl FnMut() -> String) -> Self {
        let mut read = |scheme| {
            let line = next_line();
            let address = line.strip_prefix(&format!("listening on {scheme}://"));
            address.and_then(|it| it.parse().ok()).unwrap_or_else(|| panic!("unexpected: {line:?}"))
        };
        Self { tcp: read("tcp"), rdma: self.rdma.map(|_| read("rdma")) }
    }

    /// The URL that clients are to use.
    pub fn url(self) -> String {
        self.rdma.map_or(format!("tcp://{}", self.tcp), |address| format!("rdma://{address}"))
    }
}
