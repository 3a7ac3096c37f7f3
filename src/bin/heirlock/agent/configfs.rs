//! A tree of plain files that stands in for the DLM's part of `/sys/kernel/config`, which
//! `lvmlockd` reads by itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use heirlock::NodeId;

pub struct Configfs {
    cluster: PathBuf,
}

impl Configfs {
    /// `root` is never replaced, since it is mounted elsewhere.
    pub fn new(root: &Path) -> Self {
        Self { cluster: root.join("dlm/cluster") }
    }

    /// LVM writes the name into each group, so a host that has joined another cluster cannot start it.
    pub fn set_cluster(&self, cluster: u128, node: NodeId) -> io::Result<()> {
        let own = self.cluster.join(format!("comms/{node}"));
        keep_only(&self.cluster.join("comms"), [node.to_string()])?;
        fs::write(own.join("nodeid"), format!("{node}\n"))?;
        fs::write(own.join("local"), "1\n")?;
        let draft = self.cluster.join(".cluster_name");
        fs::write(&draft, format!("{cluster:032x}\n"))?;
        fs::rename(draft, self.cluster.join("cluster_name"))
    }

    pub fn keep_lockspaces<'a>(&self, names: impl Iterator<Item = &'a str>) -> io::Result<()> {
        keep_only(&self.cluster.join("spaces"), names.map(Into::into))
    }

    pub fn add_lockspace(&self, name: &str) -> io::Result<()> {
        fs::create_dir_all(self.cluster.join("spaces").join(name))
    }

    pub fn remove_lockspace(&self, name: &str) -> io::Result<()> {
        fs::remove_dir_all(self.cluster.join("spaces").join(name))
    }

    pub fn set_members(&self, name: &str, nodes: impl Iterator<Item = NodeId>) -> io::Result<()> {
        let directory = self.cluster.join("spaces").join(name).join("nodes");
        keep_only(&directory, nodes.map(|node| node.to_string()))
    }
}

/// Gives `parent` exactly these directories. Those that stay are never missing meanwhile.
fn keep_only(parent: &Path, names: impl IntoIterator<Item = String>) -> io::Result<()> {
    let mut missing = BTreeSet::from_iter(names.into_iter().map(|name| parent.join(name)));
    fs::create_dir_all(parent)?;
    for entry in fs::read_dir(parent)? {
        let path = entry?.path();
        if !missing.remove(&path) {
            fs::remove_dir_all(path)?;
        }
    }
    missing.iter().try_for_each(fs::create_dir)
}
