//! How much memory the shards may fill with locks.

use std::sync::atomic::{AtomicBool, Ordering};

use procfs::process::Process;
use rustix::process::{Resource, getrlimit};

use super::{ServerConfig, cgroup};
use crate::model::limits::{HEADROOM_DIVISOR, MEMORY_BYTES_MIN};

/// What a shard needs before its first lock: mostly the buffers that it receives into.
const SHARD_BYTES: u64 = 6 << 20;
const STACK_BYTES: u64 = 2 << 20;
/// The address space that glibc reserves for each thread's allocations.
const ARENA_BYTES: u64 = if cfg!(target_env = "gnu") { 64 << 20 } else { 0 };

static IS_ARENA_SHARED: AtomicBool = AtomicBool::new(false);

/// Under an address-space cap, makes all threads allocate from one arena, since a few would use a
/// small cap up. It affects the whole process, so it is for the command, before its first thread.
#[allow(unsafe_code)]
pub fn share_one_arena_if_capped() {
    #[cfg(target_env = "gnu")]
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: it only sets a number, under the allocator's own lock.
        let is_shared = unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) } == 1;
        IS_ARENA_SHARED.store(is_shared, Ordering::Relaxed);
    }
}

/// The bytes for the locks of `default` on all shards, which it logs, and what that leaves for other
/// spaces. Call it before the threads start.
pub fn for_locks(config: &ServerConfig, shards: usize) -> (usize, usize) {
    // Control and the record; the metrics, and a scrape and a probe that are being answered.
    let threads = shards + 2 + config.metrics_listen.as_ref().map_or(0, |_| 3);
    let (room, cap) = tightest_cap(shards as u64, threads as u64);
    let safe = usize::try_from(room - room / HEADROOM_DIVISOR).unwrap_or(usize::MAX);
    let (bytes, from) = match config.max_memory {
        Some(bytes) => (bytes, "--max-memory"),
        None => (safe.max(MEMORY_BYTES_MIN), cap),
    };
    tracing::info!(bytes, from, "the memory for locks is limited");
    if bytes > safe {
        let remedy = match (bytes > MEMORY_BYTES_MIN, shards > 1) {
            (true, true) => "raise the cap, or lower --max-memory or --shards",
            (true, false) => "raise the cap, or lower --max-memory",
            (false, true) => "raise the cap, or lower --shards",
            (false, false) => "raise the cap",
        };
        tracing::warn!(cap, safe, "memory may run out before locks are refused; {remedy}");
    }
    (bytes, usize::try_from(room).unwrap_or(usize::MAX).saturating_sub(bytes))
}

/// The bytes that it leaves once the server has started, and its name.
fn tightest_cap(shards: u64, threads: u64) -> (u64, &'static str) {
    let pages = Process::myself().and_then(|process| process.statm());
    let pages = pages.map_or([0; 3], |it| [it.resident, it.data, it.size]);
    let [resident, data, mapped] = pages.map(|it| it * procfs::page_size() + shards * SHARD_BYTES);
    let stacks = threads * STACK_BYTES;
    let arenas = if IS_ARENA_SHARED.load(Ordering::Relaxed) { 0 } else { threads * ARENA_BYTES };
    let machine = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "it is narrower on some machines")]
    let machine = u64::from(machine.totalram) * u64::from(machine.mem_unit);
    let caps = [
        (Some(machine), resident, "the machine's memory"),
        (cgroup::memory_limit(), resident, "the cgroup's limit"),
        (getrlimit(Resource::Data).current, data + stacks, "the data cap"),
        (getrlimit(Resource::As).current, mapped + stacks + arenas, "the address-space cap"),
    ];
    let rooms =
        caps.into_iter().filter_map(|(cap, used, name)| Some((cap?.saturating_sub(used), name)));
    rooms.min().expect("the machine has memory")
}
