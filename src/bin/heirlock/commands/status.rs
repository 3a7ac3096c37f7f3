use heirlock::internals::model::Address;
use heirlock::internals::wire::operator::{Query, Status, Text, to_json};
use serde::{Deserialize, Serialize};

use super::operator::{Found, none_active, visit_servers};
use super::options::Shared;
use super::printer::{Printer, milliseconds};

#[derive(Serialize, Deserialize)]
struct Report {
    #[serde(flatten)]
    active: Status,
    servers: Vec<ServerRow>,
}

#[derive(Serialize, Deserialize)]
struct ServerRow {
    url: Text<Address>,
    role: String,
    /// For a standby, the newest that it knows of.
    epoch: Option<Text<u64>>,
    /// Why it cannot serve or could not take over.
    trouble: Option<String>,
}

pub fn run(shared: &Shared) -> anyhow::Result<()> {
    let mut found: Vec<_> = visit_servers(shared)?.collect();
    let mut servers: Vec<_> = found.iter().map(row).collect();
    let operators = found.iter_mut().filter_map(|(_, found)| match found {
        Found::Active(operator) => Some(operator),
        _ => None,
    });
    // A deposed server may not know it yet.
    let Some(newest) = operators.max_by_key(|operator| operator.epoch) else {
        return Err(none_active(&found));
    };
    let deposed =
        servers.iter_mut().filter(|it| it.role == "active" && it.epoch != Some(Text(newest.epoch)));
    deposed.for_each(|server| server.trouble = Some("a later epoch has begun elsewhere".into()));
    let mut printer = Printer::new(shared);
    newest.ask(Query::Status, |json| {
        let report =
            Report { active: serde_json::from_slice(json)?, servers: std::mem::take(&mut servers) };
        printer.row(&to_json(&report), "", describe)
    })?;
    printer.finish("")
}

fn row((address, found): &(Address, Found)) -> ServerRow {
    let (role, epoch, trouble) = match found {
        Found::Active(operator) => ("active", operator.epoch, None),
        Found::Standby(standby) => (
            "standby",
            standby.epoch,
            standby.is_cut_off.then(|| "it cannot use etcd; see its log".into()),
        ),
        Found::Unreachable(error) => ("unreachable", 0, Some(format!("{error:#}"))),
    };
    let epoch = (epoch > 0).then_some(Text(epoch));
    ServerRow { url: Text(*address), role: role.into(), epoch, trouble }
}

fn describe(Report { active: status, servers }: Report) -> String {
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
    for ServerRow { url: Text(url), role, epoch, trouble } in servers {
        let mut line = format!("server           {url}  {role}");
        line.extend(epoch.map(|Text(epoch)| format!(", epoch {epoch}")));
        line.extend(trouble.map(|trouble| format!(" ({trouble})")));
        lines.push(line);
    }
    if let Some(left) = status.restore_wait_ms.map(milliseconds) {
        lines.push(format!("\nThe record was restored: nothing is granted for another {left}."));
    } else if status.grace {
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
