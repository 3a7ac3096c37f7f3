//! Finding and signalling this process's descendants, and nothing else.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use super::sys::PidFd;

/// The pause between two rounds of killing. Each finds what was forked during the one before.
pub const ROUND: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub struct Process {
    pub id: Pid,
    parent: Pid,
    /// In ticks since boot. With the id, it tells a process from a later one.
    started: u64,
    pub is_stopped: bool,
}

impl Process {
    pub fn find(id: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
        // The name before these fields may hold any byte.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let mut fields = fields.split_whitespace();
        let is_stopped = fields.next()? == "T";
        let parent = Pid::from_raw(fields.next()?.parse().ok()?);
        Some(Self { id, parent, started: fields.nth(17)?.parse().ok()?, is_stopped })
    }

    /// Does nothing if it has gone, or belongs to another user.
    pub fn signal(self, signal: Signal) {
        // Opened before the check, so that the id cannot pass to another process after it.
        let handle = PidFd::open(self.id);
        if Self::find(self.id).is_some_and(|found| found.started == self.started) {
            let _ = match handle {
                Ok(handle) => handle.kill(signal),
                // An old kernel, or a sandbox.
                Err(_) => kill(self.id, signal),
            };
        }
    }
}

pub struct Tree {
    /// Children from before an `exec heirlock run`. They are never reaped, so their ids last.
    bystanders: Vec<Pid>,
}

impl Tree {
    /// Makes this process the parent of every orphan among its descendants, so none can leave.
    pub fn adopt_orphans() -> io::Result<Self> {
        let own_id = getpid();
        if fs::read_link("/proc/self")? != Path::new(&own_id.to_string()) {
            return Err(io::Error::other("/proc is of another PID namespace; mount this one's"));
        }
        set_child_subreaper(true)?;
        let children = children_by_parent()?.remove(&own_id);
        Ok(Self { bystanders: children.into_iter().flatten().map(|child| child.id).collect() })
    }

    /// Parents come before their children. The dead are listed until they are reaped.
    pub fn members(&self) -> io::Result<Vec<Process>> {
        let mut children = children_by_parent()?;
        let mut members = children.remove(&getpid()).unwrap_or_default();
        members.retain(|child| !self.bystanders.contains(&child.id));
        let mut visited = 0;
        while let Some(&parent) = members.get(visited) {
            let found = children.remove(&parent.id).unwrap_or_default();
            // An older one is the child of an earlier owner of that id.
            members.extend(found.into_iter().filter(|child| child.started >= parent.started));
            visited += 1;
        }
        Ok(members)
    }
}

fn children_by_parent() -> io::Result<HashMap<Pid, Vec<Process>>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc")? {
        let id = entry?.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some(process) = id.map(Pid::from_raw).and_then(Process::find) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    Ok(children)
}
