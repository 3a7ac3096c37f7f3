use anyhow::ensure;
use heirlock::internals::wire::operator::{LockRow, MarkRow, Query, Text};
use heirlock::{LockId, SessionId};

use super::locks;
use super::operator::Operator;
use super::options::Shared;
use super::printer::Printer;

const CLEARED: &str = "cleared the marks of";

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the marked locks
    List,
    /// Clear the marks of one lock or of many. You vouch that storage is right for them
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Clear {
        /// A number, a pair A:B or a name
        #[arg(group = "which")]
        lock: Option<LockId>,

        /// The locks that this failed session has marked, and no other has
        #[arg(long, group = "which")]
        session: Option<SessionId>,

        /// Every marked lock
        #[arg(long, group = "which")]
        all: bool,
    },
}

pub fn run(shared: &Shared, action: Action) -> anyhow::Result<()> {
    match action {
        Action::List => locks::list(shared, true, "no marks"),
        Action::Clear { lock: Some(lock), .. } => {
            let query = Query::ClearMarks { lock: Text(lock) };
            locks::ask_about(shared, lock, query, CLEARED, "it has no mark")
        }
        Action::Clear { lock: None, session, .. } => clear_many(shared, session),
    }
}

/// Goes a page at a time, so that it needs little memory and acts on what it has just seen.
fn clear_many(shared: &Shared, session: Option<SessionId>) -> anyhow::Result<()> {
    let is_meant = |mark: &MarkRow| session.is_none_or(|it| mark.session == Text(it));
    let mut printer = Printer::new(shared);
    let mut left_alone = 0;
    for shard in Operator::connect(shared)?.shards() {
        let (mut shard, mut cursor) = (shard?, None);
        while {
            let mut orders = Vec::new();
            cursor = shard.ask(Query::Locks { cursor, marked_only: true }, |json| {
                let LockRow { lock, marks, .. } = serde_json::from_slice(json)?;
                // The order clears all of a lock's marks.
                if marks.iter().all(is_meant) {
                    orders.push(Query::ClearMarks { lock });
                } else if marks.iter().any(is_meant) {
                    left_alone += 1;
                }
                Ok(())
            })?;
            let mut overtaken = Vec::new();
            shard.order_all(&orders, |json| {
                let LockRow { lock: Text(lock), marks, .. } = serde_json::from_slice(json)?;
                overtaken.extend((!marks.iter().all(is_meant)).then(|| lock.to_string()));
                printer.receipt(json, CLEARED, |_: LockRow| format!("lock {lock}"))
            })?;
            ensure!(
                overtaken.is_empty(),
                "another session failed just then, and its marks went too; check the data of \
                 these locks, then run this again: {}",
                overtaken.join(", ")
            );
            cursor.is_some()
        } {}
    }
    printer.finish("cleared no marks")?;
    ensure!(
        left_alone == 0,
        "locks left alone, since another failure has marked them too: {left_alone}; find them \
         with `heirlock marks list`, and clear each by name"
    );
    Ok(())
}
