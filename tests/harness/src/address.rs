//! Addresses that no other test uses. So nobody takes a port during a restart, and the clients of
//! a dead server cannot stray to another test's.

use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Process;

/// A new loopback address at each call.
pub fn own_host() -> IpAddr {
    Ipv4Addr::from(127 << 24 | own_number()).into()
}

pub fn free_addresses<const N: usize>(host: IpAddr) -> [SocketAddr; N] {
    [(); N].map(|()| TcpListener::bind((host, 0)).unwrap()).map(|it| it.local_addr().unwrap())
}

/// Fourteen bits for the process, and ten that count its calls.
fn own_number() -> u32 {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    ((1 + std::process::id() % 0x3ffe) << 10) + CALLS.fetch_add(1, Ordering::Relaxed) % 0x400
}

/// Where a server listens.
#[derive(Clone, Copy)]
pub struct Listeners {
    pub tcp: SocketAddr,
    pub rdma: Option<SocketAddr>,
    /// A [`Server`](crate::Server) also has a Unix socket, which clients use.
    pub unix: bool,
}

impl Listeners {
    pub fn fresh() -> Self {
        let tcp = (own_host(), 0).into();
        // The device has one address, so here it is the port that differs.
        let port = (10_000 + own_number() % 0x4000) as u16;
        let device = env::var("SOFT_ROCE_ADDRESS").ok().map(|it| it.parse::<IpAddr>().unwrap());
        let unix = env::var_os("E2E_UNIX").is_some();
        Self { tcp, rdma: device.map(|address| (address, port).into()), unix }
    }

    pub fn with_unix() -> Self {
        Self { unix: true, ..Self::fresh() }
    }

    pub fn flags(self) -> Vec<String> {
        let more = env::var("E2E_SERVE_FLAGS").unwrap_or_default();
        let rdma = self.rdma.map(|address| format!("--rdma-listen {address} --insecure"));
        let flags = format!("--listen {} {} {more}", self.tcp, rdma.unwrap_or_default());
        flags.split_whitespace().map(Into::into).collect()
    }

    /// The same, with the ports that a starting server announces.
    pub fn announced(self, server: &mut Process) -> Self {
        let mut read =
            |scheme| server.listening_on().strip_prefix(scheme).unwrap().parse().unwrap();
        Self { tcp: read("tcp://"), rdma: self.rdma.map(|_| read("rdma://")), ..self }
    }

    /// The URL that clients are to use, if there is no Unix socket.
    pub fn url(self) -> String {
        self.rdma.map_or(format!("tcp://{}", self.tcp), |address| format!("rdma://{address}"))
    }
}
