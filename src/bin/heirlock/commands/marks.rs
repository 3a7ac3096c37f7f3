use anyhow::anyhow;
use heirlock::internals::wire::Fault;
use heirlock::internals::wire::operator::{LockRow, Query, Text};
use heirlock::{LockId, SessionId};

use super::locks;
use super::operator::Operator;
use super::options::Shared;
use super::printer::Printer;

const CLEARED: &str = "cleared the marks of";
/// Rows that are kept back until the record has their clearing.
const ROWS_PER_WRITE: usize = 16_384;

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

        /// The marks of this failed session. Other failures' marks stay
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

/// Goes a page at a time, and prints what has been cleared once that is durable.
fn clear_many(shared: &Shared, session: Option<SessionId>) -> anyhow::Result<()> {
    let (mut printer, mut has_begun) = (Printer::new(shared), false);
    for shard in Operator::connect(shared)?.shards() {
        let (mut shard, mut cursor, mut rows) = (shard?, None, Vec::new());
        while {
            let durable = rows.len() >= ROWS_PER_WRITE;
            let order = Query::ClearPage { cursor, session: session.map(Text), durable };
            cursor = shard
                .ask(order, |json| {
                    rows.push(json.to_vec());
                    Ok(())
                })
                .map_err(|error| explain(error, has_begun))?;
            has_begun = true;
            if durable || cursor.is_none() {
                let describe = |row: LockRow| format!("lock {}", row.lock.0);
                rows.drain(..).try_for_each(|json| printer.receipt(&json, CLEARED, describe))?;
            }
            cursor.is_some()
        } {}
    }
    printer.finish(&match session {
        Some(id) => {
            format!("cleared no marks: session {id} has none; see `heirlock recovery list`")
        }
        None => "cleared no marks".into(),
    })
}

fn explain(error: anyhow::Error, has_begun: bool) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Fault::Malformed) => anyhow!("this server clears only one lock at a time; upgrade it"),
        _ if has_begun => error.context("stopped part of the way; run this again"),
        _ => error,
    }
}
