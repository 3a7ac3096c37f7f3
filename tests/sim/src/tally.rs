//! How many runs reached each of the paths that matter.

use std::fmt;

table! {
    /// Something that a run may or may not come to, and its description.
    Path: &str,
    Inherited: "a backup inherited a lock",
    BlindClaim: "blind recovery: a claim was taken on trust",
    LateClaim: "late claim: granted after the recovery had closed",
    EarlyClaim: "a claim was made before the failure was declared",
    TooLate: "a claim came too late",
    SecondFailure: "second failure: an heir ended with an inherited hold",
    Reinherited: "a later life of an heir claimed the same lock",
    OtherNaming: "a backup that had been replaced gave up its copies",
    Unrecovered: "a grant said unrecovered",
    KnowledgeLost: "knowledge was lost",
    Suspect: "a grant said suspect",
    Resumed: "a session resumed after jeopardy",
    Restated: "holds were kept across a server restart",
    FirmMark: "a firm mark was kept across a server restart",
    ProvisionalMark: "a provisional mark was",
    SavedTable: "a server started from a saved table",
    StandbyTable: "a standby took over with its table",
    TableInRecovery: "a table was passed on while a recovery was open",
    TwoServers: "a deposed server still served while its successor did",
    Restored: "an old copy of the record was put back, and declared",
    Disproved: "a client proved the record an old copy",
    Deadlock: "an upgrade was refused as a deadlock",
    Fenced: "the store refused a stale write",
    Cell: "a guard came through a cell",
    PartialGiveWay: "a hook ran for a downgrade beside a guard",
    OutdatedWrites: "writes were flushed for a new token",
    FlushFailed: "a hook failed often enough to be reported",
    ValuePassed: "a guard found another session's value",
    AnswerDropped: "a future was dropped after it had been woken",
    BatchWithdrawn: "a batch of claims was withdrawn",
    Resharded: "a cache was resharded under a guard",
    Grown: "a grant grew beyond the required range",
    PartlyUnrecovered: "a grant was unrecovered in part",
    PartlyInherited: "a claim inherited part of its range",
    PartlyTooLate: "a claim came too late for part of its range",
    RangeRestated: "part of a lock was kept across a server restart",
    RangeMark: "a mark on a range was",
    PartFlushed: "a hook ran for some bytes while a guard had others",
}

impl Path {
    /// Whether only nodes that write ranges come to it.
    pub fn needs_ranges(self) -> bool {
        self as usize >= Self::Grown as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tally {
    pub runs: u64,
    reached: [u64; Path::ALL.len()],
}

impl Default for Tally {
    fn default() -> Self {
        Self { runs: 0, reached: [0; Path::ALL.len()] }
    }
}

impl Tally {
    pub(crate) fn of_one_run() -> Self {
        Self { runs: 1, ..Self::default() }
    }

    pub(crate) fn reach(&mut self, path: Path) {
        self.reached[path as usize] = 1;
    }

    /// How many runs reached a path.
    pub fn count(&self, path: Path) -> u64 {
        self.reached[path as usize]
    }

    pub fn add(&mut self, other: &Self) {
        self.runs += other.runs;
        self.reached.iter_mut().zip(other.reached).for_each(|(sum, count)| *sum += count);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Path::ALL.iter().filter(|it| self.count(it.0) > 0).try_for_each(|&(path, name)| {
            let share = 100.0 * self.count(path) as f64 / self.runs.max(1) as f64;
            writeln!(formatter, "{:>9} {share:>5.1} %  {name}", self.count(path))
        })
    }
}
