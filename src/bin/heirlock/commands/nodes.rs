use heirlock::internals::wire::operator::{NodeRow, Query};

use super::options::Shared;
use super::places;
use super::printer::{milliseconds, print_answer};

const HEADING: &str =
    "NODE        SESSION              STATE         BACKUP         LEASE  LEFT   PROCESS";

pub fn run(shared: &Shared) -> anyhow::Result<()> {
    print_answer(shared, Query::Nodes, [HEADING, "no sessions"], |row: NodeRow| {
        let NodeRow { node, session, state, .. } = &row;
        let without = if row.write_through { "write-through" } else { "none" };
        let backup = row.backup.map_or(without.into(), |backup| backup.to_string());
        let backup = if row.backup_absent { backup + " (absent)" } else { backup };
        let (lease, left) = (milliseconds(row.lease_ms), milliseconds(row.lease_left_ms));
        let place = places::describe(&row.place);
        format!(
            "{node:<11} {:<20} {state:<13} {backup:<14} {lease:<6} {left:<6} {place}",
            session.0
        )
    })
}
