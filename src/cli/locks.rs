//! `heirlock locks`

use heirlock::LockId;
use heirlock::internals::wire::operator::{HolderRow, LockRow, MarkRow, Query, Text, WaiterRow};

use super::operator::{Operator, Printer, milliseconds};
use super::options::Shared;

#[derive(clap::Args)]
pub struct Args {
    /// A number, a pair A:B or a name. Without it, every lock is listed
    lock: Option<LockId>,
}

pub fn run(shared: &Shared, args: Args) -> anyhow::Result<()> {
    let Some(lock) = args.lock else { return list(shared, false, "no locks") };
    ask_about(shared, lock, Query::Lock { lock: Text(lock) }, "", "nobody holds or wants it")
}

/// Prints every lock, a page at a time, so that neither side holds the whole list.
pub fn list(shared: &Shared, marked_only: bool, if_empty: &str) -> anyhow::Result<()> {
    let mut printer = Printer::new(shared);
    for shard in Operator::connect(shared)?.shards() {
        let (mut shard, mut cursor) = (shard?, None);
        while {
            let page = Query::Locks { cursor, marked_only };
            cursor = shard.ask(page, |json| printer.row(json, "", describe))?;
            cursor.is_some()
        } {}
    }
    printer.finish(if_empty)
}

pub fn ask_about(
    shared: &Shared,
    lock: LockId,
    query: Query,
    heading: &str,
    if_empty: &str,
) -> anyhow::Result<()> {
    let mut printer = Printer::new(shared);
    let mut shard = Operator::connect(shared)?.shard_of(lock)?;
    shard.ask(query, |json| printer.row(json, heading, describe))?;
    printer.finish(&format!("lock {lock}: {if_empty}"))
}

fn describe(row: LockRow) -> String {
    let mut lines = vec![format!("lock {} (shard {})", row.lock.0, row.shard)];
    lines.extend(row.holders.iter().map(holder));
    lines.extend(left_out(row.holder_count - row.holders.len(), "holders"));
    lines.extend(row.waiters.iter().map(waiter));
    lines.extend(left_out(row.waiter_count - row.waiters.len(), "waiters"));
    lines.extend(row.marks.iter().map(mark));
    let recovery = |Text(session)| format!("blocked  by the recovery of session {session}");
    lines.extend(row.blocked_by.map(recovery));
    lines.join("\n  ")
}

fn holder(row: &HolderRow) -> String {
    let HolderRow { node, mode: Text(mode), token: Text(token), .. } = row;
    let mut line =
        format!("held     {mode} by node {node} for {}, token {token}", milliseconds(row.held_ms));
    line.extend(row.inherited_from.map(|Text(from)| format!(", inherited from session {from}")));
    line.extend(row.recalled.map(|Text(wanted)| format!(", recalled for {wanted}")));
    line
}

fn waiter(row: &WaiterRow) -> String {
    let WaiterRow { node, mode: Text(mode), .. } = row;
    let mut line = format!("wanted   {mode} by node {node} for {}", milliseconds(row.waited_ms));
    line.extend(row.claims.map(|Text(from)| format!(", as a claim on session {from}")));
    line
}

fn mark(&MarkRow { node, session: Text(session), claimable }: &MarkRow) -> String {
    let hope = if claimable { "its backup may yet flush" } else { "its writes may be lost" };
    format!("marked   by the failure of node {node} (session {session}); {hope}")
}

fn left_out(count: usize, what: &str) -> Option<String> {
    (count > 0).then(|| format!("         and {count} more {what}"))
}
