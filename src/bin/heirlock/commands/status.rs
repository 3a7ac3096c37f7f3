use std::mem::take;

use anyhow::anyhow;
use heirlock::internals::model::{Address, SpaceName};
use heirlock::internals::wire::operator::{EtcdRow, Query, StandbyRow, Status, Text, to_json};
use serde::{Deserialize, Serialize};

use super::operator::{Found, Operator, check_one_cluster, none_active, visit_servers};
use super::options::Shared;
use super::printer::{Printer, milliseconds};
use super::steward::{Layout, Onlooker};

#[derive(Serialize, Deserialize)]
struct Report {
    #[serde(flatten)]
    active: Status,
    servers: Vec<ServerRow>,
    usage: Vec<Usage>,
    #[serde(flatten)]
    layout: Option<Layout>,
}

/// The part of a shard's row that says how full it is.
#[derive(Serialize, Deserialize)]
struct Usage {
    shard: usize,
    locks: usize,
    locks_max: usize,
    #[serde(default)]
    bytes: usize,
    /// None from a server that does not count its memory.
    bytes_max: Option<usize>,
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
    check_one_cluster(&found)
        .map_err(|it| anyhow!("{it}; list the servers of one cluster only"))?;
    let Some(newest) = Operator::newest(&mut found) else {
        return Err(none_active(&found));
    };
    let deposed =
        servers.iter_mut().filter(|it| it.role == "active" && it.epoch != Some(Text(newest.epoch)));
    deposed.for_each(|server| server.trouble = Some("a later epoch has begun elsewhere".into()));
    let mut usage = usage(newest);
    let mut layout = Onlooker::at(newest.address, shared)?.look();
    let mut printer = Printer::new(shared);
    newest.ask(Query::Status, |json| {
        let (servers, usage, layout) = (take(&mut servers), take(&mut usage), layout.take());
        let report = Report { active: serde_json::from_slice(json)?, servers, usage, layout };
        printer.row(&to_json(&report), "", |it| describe(shared.space, it))
    })?;
    printer.finish("")
}

/// It stops at a shard that does not answer: the totals are most needed when a server is in trouble.
fn usage(control: &Operator) -> Vec<Usage> {
    let ask = |shard: Operator| shard.with_short_timeout().ok()?.rows(Query::Shard).ok()?.pop();
    control.shards().map_while(|shard| ask(shard.ok()?)).collect()
}

fn row((address, found): &(Address, Found)) -> ServerRow {
    let (role, epoch, trouble) = match found {
        Found::Active(operator) => ("active", operator.epoch, None),
        Found::Standby(standby) => {
            ("standby", standby.epoch, standby.trouble.map(|it| format!("it {it}; see its log")))
        }
        Found::Unreachable(error) => ("unreachable", 0, Some(format!("{error:#}"))),
    };
    let epoch = (epoch > 0).then_some(Text(epoch));
    ServerRow { url: Text(*address), role: role.into(), epoch, trouble }
}

fn describe(space: SpaceName, Report { active: status, servers, usage, layout }: Report) -> String {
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
    if !space.is_default() {
        lines.insert(0, format!("space            {space}"));
    }
    if let Some(EtcdRow { bytes: Some(bytes), quota_bytes, .. }) = status.etcd {
        lines.push(format!(
            "etcd             {} of {}",
            size(bytes as usize),
            size(quota_bytes as usize)
        ));
    }
    if !status.banned.is_empty() {
        let nodes = Vec::from_iter(status.banned.iter().map(ToString::to_string));
        lines.push(format!("banned nodes     {}", nodes.join(" ")));
    }
    for Usage { shard, locks, locks_max, bytes, bytes_max } in &usage {
        let mut line = format!("shard {shard:<10} {locks} of {locks_max} locks");
        line.extend(bytes_max.map(|most| format!(", {} of {} memory", size(*bytes), size(most))));
        lines.push(line);
    }
    if usage.len() < status.shards {
        lines.push(format!("shard {:<10} did not answer; see `heirlock top`", usage.len()));
    }
    for ServerRow { url: Text(url), role, epoch, trouble } in servers {
        let mut line = format!("server           {url}  {role}");
        line.extend(epoch.map(|Text(epoch)| format!(", epoch {epoch}")));
        line.extend(trouble.map(|trouble| format!(" ({trouble})")));
        lines.push(line);
    }
    for StandbyRow { urls, state } in &status.standbys {
        let urls = Address::join(&Vec::from_iter(urls.iter().map(|&Text(url)| url)));
        lines.push(format!("standby          {urls}  {state}"));
    }
    for home in layout.iter().flat_map(Layout::homes) {
        lines.push(format!("spaces on        {}  {}", home.title(), home.names()));
    }
    if status.replicate && !status.has_standby_in_step() {
        lines.push("\nNo standby is in step: a takeover now would have a grace.".into());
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

pub fn size(bytes: usize) -> String {
    let power = bytes.max(1).ilog(1024).clamp(1, 4);
    let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
    format!("{:.1}{unit}", bytes as f64 / 1024_f64.powi(power as i32))
}
