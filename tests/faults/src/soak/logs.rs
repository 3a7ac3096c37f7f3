//! What the processes' logs say of a fault: whose sessions it ended, and which rare paths it reached.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use super::cluster::Target;

/// What each is, and the words in some log that show it.
const PATHS: [(&str, &str); 11] = [
    ("a backup inherited locks", "inherited the locks"),
    ("a recovery was blind", "blind=true"),
    ("an heir failed", "its heir failed"),
    ("a backup gave up", "and gives up"),
    ("a replaced backup dropped its old copies", "are from an earlier turn"),
    ("a node lost the store", "lost the store"),
    ("a node without the store gave its session up", "giving up the session"),
    ("a node offered the store a lost session's writes", "flushed a lost session's"),
    ("the store refused a stale write", "fenced: refused"),
    ("knowledge was lost", "knowledge lost"),
    ("a marked stripe was overwritten", "overwritten whole"),
];

/// A place in each log.
pub struct Logs([u64; Target::ALL.len()]);

fn open(target: Target) -> File {
    File::open(format!("{}.log", target.name())).expect("each process has a log")
}

impl Logs {
    pub fn from_now() -> Self {
        Self(Target::ALL.map(|it| open(it).metadata().unwrap().len()))
    }

    pub fn skip(&mut self) {
        *self = Self::from_now();
    }

    pub fn new_in(&self, target: Target) -> String {
        let place = Target::ALL.iter().position(|&it| it == target).map(|it| self.0[it]);
        let (mut log, mut bytes) = (open(target), Vec::new());
        log.seek(SeekFrom::Start(place.expect("it is one of them"))).unwrap();
        log.read_to_end(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into()
    }

    /// Whether a session has failed whose backup is one of these nodes.
    pub fn has_failure_backed_by(&self, nodes: &[usize]) -> bool {
        let log = self.new_in(Target::Server);
        let mut recoveries = log.lines().filter(|line| line.contains("recovery opened"));
        recoveries.any(|line| nodes.iter().any(|it| line.contains(&format!(" backup={} ", it + 1))))
    }
}

/// In how many faults each path has been reached.
#[derive(Default)]
pub struct Paths([usize; PATHS.len()]);

impl Paths {
    pub fn count(&mut self, logs: &Logs) {
        let text = Target::ALL.map(|it| logs.new_in(it)).concat();
        for (count, (_, words)) in self.0.iter_mut().zip(PATHS) {
            *count += usize::from(text.contains(words));
        }
    }

    pub fn print(&self) {
        println!("faults in which:");
        self.0.iter().zip(PATHS).for_each(|(count, (path, _))| println!("{count:>6}  {path}"));
    }
}
