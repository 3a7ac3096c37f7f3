//! The memory limit of this process's control group.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::ProcessCGroup;
use procfs::process::{MountInfo, Process};

/// The lowest on its own group and on those above it, in version 1 or 2. None if it sees none.
pub fn memory_limit() -> Option<u64> {
    let process = Process::myself().ok()?;
    let (groups, mounts) = (process.cgroups().ok()?.0, process.mountinfo().ok()?.0);
    let levels = mounts.iter().flat_map(|mount| groups.iter().flat_map(|it| levels(mount, it)));
    levels.filter_map(|directory| limit_in(&directory)).min()
}

/// The directories of a group and its ancestors, if this mount has their memory controller.
fn levels(mount: &MountInfo, group: &ProcessCGroup) -> Vec<PathBuf> {
    let has_memory = match mount.fs_type.as_str() {
        "cgroup2" => group.hierarchy == 0,
        "cgroup" => {
            mount.super_options.contains_key("memory")
                && group.controllers.iter().any(|it| it == "memory")
        }
        _ => false,
    };
    // A container's mount starts part of the way down.
    let below = Path::new(&group.pathname).strip_prefix(&mount.root).ok().filter(|_| has_memory);
    below.into_iter().flat_map(Path::ancestors).map(|it| mount.mount_point.join(it)).collect()
}

fn limit_in(directory: &Path) -> Option<u64> {
    let read = |(file, label): (&str, &str)| {
        let text = fs::read_to_string(directory.join(file)).ok()?;
        // `max`, for no limit, is not a number.
        text.lines().find_map(|line| line.strip_prefix(label)?.parse().ok())
    };
    let places = [
        ("memory.max", ""),
        // Beyond it the kernel stalls the process, and leases run out.
        ("memory.high", ""),
        ("memory.limit_in_bytes", ""),
        // In version 1, this covers the ancestors that a container cannot see.
        ("memory.stat", "hierarchical_memory_limit "),
    ];
    places.into_iter().filter_map(read).min()
}
