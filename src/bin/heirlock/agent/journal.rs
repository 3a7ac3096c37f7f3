//! What the next agent needs to go on with this one's session and locks (A3).
//!
//! It is lines of JSON: a [`Start`], and then one for each turn that has changed something. A line
//! is written before any program or server hears of it. None is synced, since after a crash of the
//! host no lock is in use.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use heirlock::internals::client::core::Resumption;
use heirlock::{Mode, NodeId};
use serde::{Deserialize, Serialize};

use super::lockspaces::Lockspace;
use super::resource::Lock;

const FORMAT: u32 = 1;
/// It is written anew when it has this many entries beyond twice those that count.
const SLACK_ENTRIES: usize = 4096;

/// What cannot change while locks are in use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node: NodeId,
    pub space: String,
    pub lease_ms: u64,
}

#[derive(Serialize, Deserialize)]
struct Start {
    format: u32,
    boot: String,
    identity: Identity,
}

/// Each lockspace and resource replaces the one of its name.
#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    pub cluster: Option<u128>,
    pub session: Option<Resumption>,
    pub lockspaces: Vec<Lockspace>,
    pub resources: Vec<SavedResource>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedResource {
    pub name: String,
    pub hold: Option<SavedHold>,
    pub locks: Vec<Lock>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedHold {
    #[serde(with = "mode")]
    pub mode: Mode,
    pub token: u64,
}

pub mod mode {
    use heirlock::Mode;
    use serde::de::{Deserialize, Deserializer, Error};

    pub fn serialize<S: serde::Serializer>(mode: &Mode, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(mode.name())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Mode, D::Error> {
        String::deserialize(input)?.parse().map_err(D::Error::custom)
    }
}

/// All that an agent has left since the host started, as one set of changes.
pub fn read(path: &Path) -> anyhow::Result<Option<(Identity, Changes)>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read?,
    };
    // Nobody has heard of a line that has no end.
    let mut lines = bytes.split_inclusive(|&it| it == b'\n').filter(|it| it.ends_with(b"\n"));
    let Some(first) = lines.next() else { return Ok(None) };
    let start: Start = serde_json::from_slice(first).context("its first line is damaged")?;
    if start.boot != boot_id()? {
        return Ok(None);
    }
    if start.format != FORMAT {
        bail!("it is of format {}; run the release that wrote it", start.format);
    }
    let (mut lockspaces, mut resources, mut all) =
        (BTreeMap::new(), BTreeMap::new(), Changes::default());
    for line in lines {
        let changes: Changes = serde_json::from_slice(line).context("it is damaged")?;
        (all.cluster, all.session) = (changes.cluster, changes.session);
        lockspaces.extend(changes.lockspaces.into_iter().map(|it| (it.name().to_owned(), it)));
        resources.extend(changes.resources.into_iter().map(|it| (it.name.clone(), it)));
    }
    all.lockspaces.extend(lockspaces.into_values().filter(|it| !it.is_released()));
    all.resources
        .extend(resources.into_values().filter(|it| it.hold.is_some() || !it.locks.is_empty()));
    Ok(Some((start.identity, all)))
}

fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

pub struct Journal {
    path: PathBuf,
    start: Start,
    /// None until it has been written anew.
    file: Option<File>,
    entries: usize,
    session: Option<Resumption>,
}

impl Journal {
    pub fn new(path: PathBuf, identity: Identity) -> io::Result<Self> {
        let start = Start { format: FORMAT, boot: boot_id()?, identity };
        Ok(Self { path, start, file: None, entries: 0, session: None })
    }

    pub fn start_anew(&mut self) {
        self.file = None;
    }

    /// Whether the next write is to have all of the `size` things that there are.
    pub fn wants_all(&mut self, session: Option<&Resumption>, size: usize) -> bool {
        // The holds of one session must never be restated by another.
        let is_same = self.session.as_ref().map(|it| it.session) == session.map(|it| it.session);
        if !is_same || self.entries >= 2 * size + SLACK_ENTRIES {
            self.start_anew();
        }
        self.file.is_none()
    }

    pub fn write(&mut self, changes: Changes) -> anyhow::Result<()> {
        self.append(&changes).context("cannot write the journal")?;
        self.session = changes.session;
        Ok(())
    }

    fn append(&mut self, changes: &Changes) -> io::Result<()> {
        let entries = changes.lockspaces.len() + changes.resources.len();
        match &mut self.file {
            Some(_) if entries == 0 && self.session == changes.session => return Ok(()),
            Some(file) => file.write_all(&line(changes)?)?,
            None => {
                let draft = self.path.with_extension("new");
                let mut options = File::options();
                let mut file =
                    options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
                file.write_all(&[line(&self.start)?, line(changes)?].concat())?;
                fs::rename(draft, &self.path)?;
                (self.file, self.entries) = (Some(file), 0);
            }
        }
        self.entries += entries.max(1);
        Ok(())
    }
}

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(value)?;
    bytes.push(b'\n');
    Ok(bytes)
}
