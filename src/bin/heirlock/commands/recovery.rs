use heirlock::SessionId;
use heirlock::internals::model::RESTORE_NODE;
use heirlock::internals::wire::operator::{Query, RecoveryRow, Text};

use super::operator::Operator;
use super::options::Shared;
use super::printer::{Printer, milliseconds, print_answer};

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
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Acknowledge {
        /// The failed session
        #[arg(group = "which")]
        session: Option<SessionId>,

        /// Every failure of which knowledge is lost
        #[arg(long, group = "which")]
        all: bool,
    },
}

pub fn run(shared: &Shared, action: Action) -> anyhow::Result<()> {
    let query = match action {
        Action::List => Query::Recoveries,
        Action::Close { session } => Query::CloseRecovery { session: Text(session) },
        Action::Acknowledge { session: Some(session), .. } => {
            Query::Acknowledge { session: Text(session) }
        }
        Action::Acknowledge { session: None, .. } => return acknowledge_all(shared),
    };
    print_answer(shared, query, [HEADING, "no recoveries"], describe)
}

fn acknowledge_all(shared: &Shared) -> anyhow::Result<()> {
    let mut printer = Printer::new(shared);
    let mut control = Operator::connect(shared)?;
    let recoveries: Vec<RecoveryRow> = control.rows(Query::Recoveries)?;
    let lost = recoveries.iter().filter(|it| it.knowledge_lost);
    let orders = Vec::from_iter(lost.map(|it| Query::Acknowledge { session: it.session }));
    control.order_all(&orders, |json| printer.receipt(json, HEADING, describe))?;
    printer.finish("no knowledge is lost")
}

fn describe(row: RecoveryRow) -> String {
    let RecoveryRow { session: Text(session), node, state, .. } = &row;
    let backup = row.backup.map_or("none".into(), |backup| backup.to_string());
    let left = row.left_ms.map_or("-".into(), milliseconds);
    let notes = [
        (row.node == RESTORE_NODE, "the record was restored"),
        (row.blind, "blind"),
        (row.done, "done"),
        (row.marked, "marks"),
        (row.marked && row.recorded, "recorded"),
        (row.knowledge_lost, "knowledge lost"),
    ];
    let notes: Vec<_> =
        notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| *note).collect();
    format!("{session:<20} {node:<11} {backup:<11} {state:<9} {left:<7} {}", notes.join(", "))
}
