use heirlock::SessionId;
use heirlock::internals::wire::operator::{Query, RecoveryRow, Text};

use super::options::Shared;
use super::printer::{milliseconds, print_answer};

const HEADING: &str = "SESSION              NODE        BACKUP      STATE     LEFT    NOTES";

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the failures that are open, have marks or await acknowledgement
    List,
    /// Stop waiting for a failed session's backup. Its locks stay marked
    Close {
        /// The failed session
        session: SessionId,
    },
    /// Acknowledge lost knowledge, so that grants no longer say `suspect`
    Acknowledge {
        /// The failed session
        session: SessionId,
    },
}

pub fn run(shared: &Shared, action: Action) -> anyhow::Result<()> {
    let query = match action {
        Action::List => Query::Recoveries,
        Action::Close { session } => Query::CloseRecovery { session: Text(session) },
        Action::Acknowledge { session } => Query::Acknowledge { session: Text(session) },
    };
    print_answer(shared, query, [HEADING, "no recoveries"], describe)
}

fn describe(row: RecoveryRow) -> String {
    let RecoveryRow { session: Text(session), node, state, .. } = &row;
    let backup = row.backup.map_or("none".into(), |backup| backup.to_string());
    let left = row.left_ms.map_or("-".into(), milliseconds);
    let notes = [
        (row.blind, "blind"),
        (row.done, "done"),
        (row.marked, "marks"),
        (row.knowledge_lost, "knowledge lost"),
    ];
    let notes: Vec<_> =
        notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| *note).collect();
    format!("{session:<20} {node:<11} {backup:<11} {state:<9} {left:<7} {}", notes.join(", "))
}
