//! `heirlock deadlocks`: the cycles of sessions that wait for each other (X8).

use anyhow::{Context, Result};
use heirlock::LockId;
use heirlock::internals::model::limits::CYCLE_AGE_MIN;
use heirlock::internals::wire::Fault;
use heirlock::internals::wire::operator::{Query, Text, WaitRow};
use serde::Serialize;

use super::operator::Operator;
use super::options::Shared;
use super::printer::{Printer, escape_controls, milliseconds};
use super::ranges::on_bytes;

#[derive(Serialize)]
pub struct Cycle {
    /// Each once, in order of id.
    pub locks: Vec<Text<LockId>>,
    /// Each waits for the session of the next, and the last for that of the first.
    pub waits: Vec<WaitRow>,
}

pub struct Search {
    pub cycles: Vec<Cycle>,
    /// Some waits were left out.
    is_partial: bool,
}

pub fn run(shared: &Shared) -> Result<()> {
    // First, so that the shards are asked at nearly the same instant.
    let mut shards: Vec<_> = Operator::connect(shared)?.shards().collect::<Result<_>>()?;
    // A shard leaves younger waits out, and the cycle may have formed just now.
    std::thread::sleep(CYCLE_AGE_MIN);
    let Search { cycles, is_partial } = find(&mut shards)?.context(
        "this server cannot say who waits for whom; upgrade it, or see `heirlock locks`",
    )?;
    let mut printer = Printer::new(shared);
    cycles.into_iter().try_for_each(|cycle| printer.value(cycle, "", describe))?;
    if is_partial {
        eprintln!("heirlock: there are more waits than a shard reports, so a cycle may be missing");
    }
    printer.finish(if is_partial { "no deadlocks found" } else { "no deadlocks" })
}

/// None if the server is too old to say. It has then hung up on the first of `shards`.
pub fn find<'a>(shards: impl IntoIterator<Item = &'a mut Operator>) -> Result<Option<Search>> {
    let (mut waits, mut is_partial) = (Vec::new(), false);
    for shard in shards {
        match shard.ask(Query::Waits, |it| Ok(serde_json::from_slice(it).map(|it| waits.push(it))?))
        {
            Err(error) if error.downcast_ref() == Some(&Fault::Malformed) => return Ok(None),
            cursor => is_partial |= cursor?.is_some(),
        }
    }
    let cycle = |waits: Vec<WaitRow>| {
        let mut locks = Vec::from_iter(waits.iter().map(|wait| wait.lock));
        locks.sort_by_key(|lock| lock.0);
        locks.dedup();
        Cycle { locks, waits }
    };
    Ok(Some(Search { cycles: WaitRow::cycles(waits).into_iter().map(cycle).collect(), is_partial }))
}

fn describe(Cycle { waits, .. }: Cycle) -> String {
    let mut lines = vec![format!("cycle of {} sessions", waits.len())];
    lines.extend(waits.iter().map(wait));
    lines.join("\n  ")
}

fn wait(row: &WaitRow) -> String {
    let WaitRow { node, session: Text(session), mode: Text(mode), blocker_node, .. } = row;
    let lock = row.name.as_deref().map_or(row.lock.0.to_string(), escape_controls);
    let cause =
        row.blocker_holds.map_or("is ahead in the queue".into(), |it| format!("holds {}", it.0));
    format!(
        "node {node} (session {session}) has wanted {mode}{} of lock {lock} for {}; \
         node {blocker_node} {cause}",
        on_bytes(row.range),
        milliseconds(row.waited_ms)
    )
}
