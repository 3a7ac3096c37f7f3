//! The checks of this host, as if a server were to run here under this process's limits.

use heirlock::internals::doorbell::Doorbell;
use heirlock::internals::model::limits::{DESCRIPTORS_RESERVED, SESSIONS_MAX};
use heirlock::internals::transport::Uring;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Verdict::{self, Fine, Skipped};

/// With its queues and spare buffers, at the largest MTU.
const RDMA_BYTES_PER_THREAD: u64 = 2 << 20;
const RDMA_BYTES_PER_CONNECTION: u64 = 32 << 10;

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub shards: u64,
    pub sessions: u64,
}

impl Load {
    fn threads(self) -> u64 {
        self.shards.max(1) + 1
    }

    /// Room to double.
    fn sessions_allowed_for(self) -> u64 {
        (2 * self.sessions).clamp(64, SESSIONS_MAX as u64)
    }
}

pub fn io_uring() -> Verdict {
    match Doorbell::new().and_then(|doorbell| Uring::new(&doorbell)) {
        Ok(_) => Fine("it works".into()),
        Err(error) => Verdict::finding(
            format!(
                "it cannot be set up ({error}), so a server would use epoll, and a store or cache node would not start"
            ),
            "use Linux 6.1 or later, with kernel.io_uring_disabled=0 and a seccomp profile that allows it",
        ),
    }
}

pub fn locked_memory(load: Load, uses_rdma: bool) -> Verdict {
    let has_device =
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some());
    if !uses_rdma && !has_device {
        return Skipped("only RDMA needs it, and this host has no device".into());
    }
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let sessions = load.sessions_allowed_for();
    let needed = load.threads() * (RDMA_BYTES_PER_THREAD + sessions * RDMA_BYTES_PER_CONNECTION);
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        Some(limit) if limit < needed => Verdict::finding(
            format!(
                "{} KiB may be locked, and {sessions} sessions over RDMA take {} KiB",
                limit >> 10,
                needed >> 10
            ),
            "raise `ulimit -l`, or set LimitMEMLOCK=infinity in the unit",
        ),
        _ => Fine(format!("there is enough for {sessions} sessions over RDMA")),
    }
}

/// A server raises its soft limit by itself.
pub fn descriptors(load: Load) -> Verdict {
    let sessions = load.sessions_allowed_for();
    let needed = load.threads() * sessions + 2 * DESCRIPTORS_RESERVED;
    match getrlimit(Resource::Nofile).maximum {
        Some(limit) if limit < needed => Verdict::finding(
            format!("{limit} may be open, and {sessions} sessions take {needed}"),
            "raise `ulimit -Hn`, or LimitNOFILE in the unit",
        ),
        _ => Fine(format!("there are enough for {sessions} sessions")),
    }
}
