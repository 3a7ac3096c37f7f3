use heirlock::internals::wire::operator::{
    HolderRow, LockRow, MarkRow, Place, Query, RecoveryRow, Status, Text, WaiterRow,
};
use heirlock::{LockId, SessionId};

use super::operator::Operator;
use super::options::Shared;
use super::places::{self, Places};
use super::printer::{Printer, escape_controls, milliseconds};
use super::ranges::on_bytes;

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
    let mut control = Operator::connect(shared)?;
    let context = Context::ask(&mut control)?;
    for shard in control.shards() {
        let (mut shard, mut cursor) = (shard?, None);
        while {
            let page = Query::Locks { cursor, marked_only };
            cursor = shard.ask(page, |json| context.print(&mut printer, json, ""))?;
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
    let mut control = Operator::connect(shared)?;
    let context = Context::ask(&mut control)?;
    let (is_look, mut is_empty) = (matches!(query, Query::Lock { .. }), true);
    control.shard_of(lock)?.ask(query, |json| {
        is_empty = false;
        context.print(&mut printer, json, heading)
    })?;
    // In a grace the server does not yet know every holder, and a free lock is not granted.
    let if_empty = match is_look && is_empty && !shared.json && is_in_grace(control) {
        true => "no holder is known, but the server is in its grace; `heirlock status` shows why",
        false => if_empty,
    };
    printer.finish(&format!("lock {lock}: {if_empty}"))
}

/// What control knows of those that a lock's row names.
struct Context {
    recoveries: Vec<RecoveryRow>,
    places: Places,
}

impl Context {
    fn ask(control: &mut Operator) -> anyhow::Result<Self> {
        let recoveries = control.rows(Query::Recoveries)?;
        Ok(Self { recoveries, places: Places::of(&control.rows(Query::Nodes)?) })
    }

    fn print(&self, printer: &mut Printer, json: &[u8], heading: &str) -> anyhow::Result<()> {
        let mut row: LockRow = serde_json::from_slice(json)?;
        self.places.fill_in(&mut row);
        printer.value(row, heading, |row| describe(row, &self.recoveries))
    }
}

/// The totals can wait for a standby or the record, which a listing must not do for long.
fn is_in_grace(control: Operator) -> bool {
    let ask = || control.with_short_timeout().ok()?.rows::<Status>(Query::Status).ok()?.pop();
    ask().is_some_and(|status| status.grace)
}

fn describe(row: LockRow, recoveries: &[RecoveryRow]) -> String {
    let mut lines = vec![match &row.name {
        Some(name) => {
            format!("lock {} ({}, shard {})", escape_controls(name), row.lock.0, row.shard)
        }
        None => format!("lock {} (shard {})", row.lock.0, row.shard),
    }];
    lines.extend(row.holders.iter().map(holder));
    lines.extend(left_out(row.holder_count - row.holders.len(), "holders"));
    lines.extend(row.waiters.iter().map(waiter));
    lines.extend(left_out(row.waiter_count - row.waiters.len(), "waiters"));
    lines.extend(row.marks.iter().map(mark));
    lines.extend(left_out(row.mark_count.saturating_sub(row.marks.len()), "marks"));
    lines.extend(row.blocked_by.map(|session| blocked_by(session, recoveries)));
    lines.extend(row.grace.then(|| {
        "blocked  by the grace after a restart; `heirlock status` and `heirlock nodes` show why"
            .into()
    }));
    lines.join("\n  ")
}

fn blocked_by(session: Text<SessionId>, recoveries: &[RecoveryRow]) -> String {
    let mut line = format!("blocked  by the recovery of session {}", session.0);
    if let Some(RecoveryRow { node, backup: Some(backup), left_ms, .. }) =
        recoveries.iter().find(|recovery| recovery.session == session)
    {
        line += &format!(": node {node} failed, and node {backup} goes first");
        line.extend(left_ms.map(|left| format!(" for {} more", milliseconds(left))));
    }
    line
}

fn holder(row: &HolderRow) -> String {
    let HolderRow { node, mode: Text(mode), token: Text(token), .. } = row;
    let (bytes, time) = (on_bytes(row.range), milliseconds(row.held_ms));
    let mut line = format!("held     {mode}{bytes} by node {node} for {time}, token {token}");
    line.extend(row.inherited_from.map(|Text(from)| format!(", inherited from session {from}")));
    line.extend(row.recalled.map(|Text(wanted)| format!(", recalled for {wanted}")));
    with_place(line, row.place.as_ref())
}

fn waiter(row: &WaiterRow) -> String {
    let WaiterRow { node, mode: Text(mode), .. } = row;
    let (bytes, time) = (on_bytes(row.range), milliseconds(row.waited_ms));
    let mut line = format!("wanted   {mode}{bytes} by node {node} for {time}");
    line.extend(row.claims.map(|Text(from)| format!(", as a claim on session {from}")));
    with_place(line, row.place.as_ref())
}

fn with_place(line: String, place: Option<&Place>) -> String {
    match place.map(places::describe).filter(|it| !it.is_empty()) {
        Some(place) => format!("{line}; {place}"),
        None => line,
    }
}

fn mark(&MarkRow { node, session: Text(session), range, claimable }: &MarkRow) -> String {
    let outlook = if claimable { "its backup may yet flush" } else { "its writes may be lost" };
    let bytes = on_bytes(range);
    format!("marked  {bytes} by the failure of node {node} (session {session}); {outlook}")
}

fn left_out(count: usize, what: &str) -> Option<String> {
    (count > 0).then(|| format!("         and {count} more {what}"))
}
