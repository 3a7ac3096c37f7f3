use heirlock::LockId;
use heirlock::internals::wire::operator::{Query, Text};

use super::locks;
use super::options::Shared;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the marked locks
    List,
    /// Clear a lock's marks. You vouch that storage is right for it
    Clear {
        /// A number, a pair A:B or a name
        lock: LockId,
    },
}

pub fn run(shared: &Shared, action: Action) -> anyhow::Result<()> {
    match action {
        Action::List => locks::list(shared, true, "no marks"),
        Action::Clear { lock } => {
            let query = Query::ClearMarks { lock: Text(lock) };
            locks::ask_about(shared, lock, query, "cleared the marks of", "it has no mark")
        }
    }
}
