//! `heirlock status`

use heirlock::internals::wire::operator::{Query, Status};

use super::operator::print_answer;
use super::options::Shared;

pub fn run(shared: &Shared) -> anyhow::Result<()> {
    print_answer(shared, Query::Status, ["", ""], describe)
}

fn describe(status: Status) -> String {
    let mut lines = vec![
        format!("cluster          {}", status.cluster),
        format!("epoch            {}", status.epoch.0),
        format!("shards           {} on {}", status.shards, status.io),
        format!("sessions         {}", status.sessions),
        format!("locks            {}", status.locks),
        format!("waiters          {}", status.waiters),
        format!("marks            {}", status.marks),
        format!("open recoveries  {}", status.open_recoveries),
        format!("knowledge lost   {}", status.knowledge_lost),
    ];
    if status.grace {
        lines.push("\nIn grace: nothing is granted until the recorded sessions are back.".into());
    }
    if status.knowledge_lost > 0 {
        lines.push(
            "\nStorage may lack a failed node's writes; see `heirlock recovery list`.".into(),
        );
    }
    if let Some(error) = status.record_error {
        lines.push(format!("\nThe record cannot be written: {error}"));
    }
    lines.join("\n")
}
