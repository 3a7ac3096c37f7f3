//! Lays a sample out for a screen of any size.

use heirlock::internals::wire::operator::{ContentionRow, NodeRow, RecoveryRow, Text, WaitRow};

use super::sample::{Sample, Shard};
use crate::commands::printer::milliseconds;
use crate::commands::ranges::on_bytes;
use crate::commands::steward::{Home, Layout};

/// A narrower screen has no room beside a whole lock id.
const WHOLE_ID_WIDTH: usize = 72;
/// That of the longest lock id. Names and labels get no more.
const ID_WIDTH: usize = 34;
/// What a screen of 80 leaves for the names of a server's spaces.
const NAMES_WIDTH: usize = 40;

const RECOVERY_HEADINGS: &[&str] = &["RECOVERY OF", "LEFT", "BACKUP", "STATE", "SESSION"];
const CYCLE_HEADINGS: &[&str] = &["CYCLE", "NODE", "WAITS FOR", "LOCK", "WANTS", "WAITED"];
const SHARD_HEADINGS: &[&str] = &[
    "SHARD",
    "BUSY",
    "GRANTS/S",
    "LOCKS",
    "MEMORY",
    "WAITERS",
    "QUEUED/S",
    "RECALLS/S",
    "REFUSED/S",
];
const CONTENTION_HEADINGS: &[&str] =
    &["CONTENDED", "WAITERS", "LONGEST", "RECENT", "HELD UP BY", "PROCESS"];
const HOME_HEADINGS: &[&str] = &["SERVER", "SPACES", "NAMES"];
const NODE_HEADINGS: &[&str] = &["NODE", "STATE", "LEASE", "BACKUP", "LABEL", "ADDRESS", "SESSION"];

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Heading,
    Alarm,
}

pub struct Line {
    pub tone: Tone,
    pub text: String,
}

impl Line {
    /// Only ASCII gets through, so each character is one column and none is a command.
    pub fn new(tone: Tone, text: &str, width: usize) -> Self {
        let mut text: String = text.trim_end().chars().map(printable).collect();
        if text.len() > width {
            // Between words, since half a number would be a wrong one.
            text.truncate(text[..=width].rfind(' ').unwrap_or(width));
        }
        Self { tone, text }
    }
}

/// The columns are in order of importance, since a narrow screen loses the last ones.
struct Table {
    headings: &'static [&'static str],
    rows: Vec<(Tone, Vec<String>)>,
}

pub fn lines(sample: &Sample, width: usize, height: usize) -> Vec<Line> {
    let mut lines: Vec<_> =
        summary(sample).iter().map(|(tone, text)| Line::new(*tone, text, width)).collect();
    let cycles = (1..).zip(sample.cycles.iter().flatten());
    let waits =
        Vec::from_iter(cycles.flat_map(|(cycle, it)| it.waits.iter().map(move |row| (cycle, row))));
    let homes = Vec::from_iter(sample.layout.iter().flat_map(Layout::homes));
    let mut tables = vec![
        Table::of(RECOVERY_HEADINGS, &sample.recoveries, recovery),
        Table::of(CYCLE_HEADINGS, &waits, |&(cycle, row)| wait(cycle, row)),
        Table::of(SHARD_HEADINGS, &sample.shards, shard),
        Table::of(CONTENTION_HEADINGS, &sample.contended, |row| contention(row, width)),
        Table::of(NODE_HEADINGS, &sample.nodes, node),
        Table::of(HOME_HEADINGS, &homes, home),
    ];
    tables.retain(|table| !table.rows.is_empty());
    let mut room = height.saturating_sub(lines.len());
    tables.truncate(room / 2);
    let has_gaps = room >= 5 * tables.len();
    room -= tables.len() * (1 + usize::from(has_gaps));
    let mut shares = vec![0; tables.len()];
    while let Some(neediest) = (0..tables.len())
        .filter(|&it| room > 0 && shares[it] < tables[it].rows.len())
        .min_by_key(|&it| shares[it])
    {
        (shares[neediest], room) = (shares[neediest] + 1, room - 1);
    }
    for (table, share) in tables.iter().zip(shares) {
        lines.extend(has_gaps.then(|| Line::new(Tone::Plain, "", width)));
        lines.extend(table.lines(share, width));
    }
    lines.truncate(height);
    lines
}

impl Table {
    fn of<T>(
        headings: &'static [&'static str],
        rows: &[T],
        row: impl Fn(&T) -> (Tone, Vec<String>),
    ) -> Self {
        Self { headings, rows: rows.iter().map(row).collect() }
    }

    fn lines(&self, count: usize, width: usize) -> Vec<Line> {
        let mut headings: Vec<_> = self.headings.iter().map(|it| it.to_string()).collect();
        if count < self.rows.len() {
            headings[0] += &format!(" {count}/{}", self.rows.len());
        }
        let headings = (Tone::Heading, headings);
        let rows = || [&headings].into_iter().chain(&self.rows[..count]);
        let mut texts = vec![String::new(); count + 1];
        for column in 0..self.headings.len() {
            let widest = rows().map(|(_, cells)| cells[column].len()).max().unwrap_or(0);
            if column > 0 && texts[0].len() + widest > width {
                break;
            }
            for (text, (_, cells)) in texts.iter_mut().zip(rows()) {
                *text += &format!("{:widest$}  ", cells[column]);
            }
        }
        rows().zip(texts).map(|((tone, _), text)| Line::new(*tone, &text, width)).collect()
    }
}

fn summary(Sample { server: Text(server), status, space, .. }: &Sample) -> Vec<(Tone, String)> {
    let (locks, waiters) = (short(status.locks as f64), short(status.waiters as f64));
    let alarms = [
        status.record_error.as_ref().map(|error| format!("The record cannot be written: {error}")),
        match status.restore_wait_ms.map(milliseconds) {
            Some(left) => Some(format!("Record restored: nothing is granted for another {left}")),
            None => status
                .grace
                .then(|| "In grace: nothing is granted until the sessions are back".into()),
        },
        (status.knowledge_lost > 0).then(|| "Knowledge lost: see `heirlock recovery list`".into()),
    ];
    let totals = format!(
        "{} sessions, {locks} locks, {waiters} waiting, {} marked",
        status.sessions, status.marks
    );
    let space = if space.is_default() { String::new() } else { format!("space {space} at ") };
    let title = format!("{space}{server}, on {}, epoch {}", status.io, status.epoch.0);
    let alarms = alarms.into_iter().flatten().map(|alarm| (Tone::Alarm, alarm));
    [(Tone::Plain, title), (Tone::Plain, totals)].into_iter().chain(alarms).collect()
}

fn recovery(row: &RecoveryRow) -> (Tone, Vec<String>) {
    let is_closed = row.state == "closed";
    let remarks = [
        (row.blind, ", blind"),
        (row.marked && is_closed, ", marks left"),
        (row.knowledge_lost, ", lost"),
    ];
    let state = remarks.iter().filter(|it| it.0).fold(row.state.clone(), |state, it| state + it.1);
    let cells = vec![
        format!("node {}", row.node),
        row.left_ms.map_or(if is_closed { "-" } else { "no limit" }.into(), milliseconds),
        row.backup.map_or("none".into(), |node| node.to_string()),
        state,
        row.session.0.to_string(),
    ];
    (alarm_if(!is_closed || row.knowledge_lost), cells)
}

fn wait(cycle: usize, row: &WaitRow) -> (Tone, Vec<String>) {
    let cells = vec![
        cycle.to_string(),
        row.node.to_string(),
        format!("node {}", row.blocker_node),
        row.name.as_deref().map_or(row.lock.0.to_string(), |it| cell(it, ID_WIDTH)),
        format!("{}{}", row.mode.0, on_bytes(row.range)),
        milliseconds(row.waited_ms),
    ];
    (Tone::Alarm, cells)
}

fn shard(Shard { row, rates }: &Shard) -> (Tone, Vec<String>) {
    let [busy, grants, queued, recalls, refusals] = match rates {
        Some(it) => [
            format!("{:.0}%", 100.0 * it.busy),
            short(it.grants_per_sec),
            short(it.queued_per_sec),
            short(it.recalls_per_sec),
            short(it.refusals_per_sec),
        ],
        None => ["-"; 5].map(Into::into),
    };
    let [locks, waiters] = [row.locks, row.waiters].map(|count| short(count as f64));
    // As a share, since two sizes would push the last column off a screen of 80.
    let memory = row.bytes_max.map_or("-".into(), |most| {
        format!("{:.0}%", (100.0 * row.bytes as f64 / most as f64).floor())
    });
    let cells = vec![
        row.shard.to_string(),
        busy,
        grants,
        locks,
        memory,
        waiters,
        queued,
        recalls,
        refusals,
    ];
    let is_full = row.locks >= row.locks_max || row.bytes_max.is_some_and(|it| row.bytes >= it);
    (alarm_if(is_full), cells)
}

fn contention(
    ContentionRow { lock, recent_waits }: &ContentionRow,
    width: usize,
) -> (Tone, Vec<String>) {
    let cause = match (lock.holders.first(), lock.holder_count) {
        _ if lock.grace => "the grace".into(),
        _ if lock.blocked_by.is_some() => "a recovery".into(),
        (Some(holder), 1) => format!("node {} {}", holder.node, holder.mode.0),
        (Some(_), count) => format!("{count} holders"),
        (None, _) => "-".into(),
    };
    let mut id = lock.name.as_deref().map_or(lock.lock.0.to_string(), |it| cell(it, ID_WIDTH));
    if width < WHOLE_ID_WIDTH && id.len() > 14 {
        id.replace_range(6..id.len() - 6, "..");
    }
    let longest = lock.waiters.first().map_or("-".into(), |it| milliseconds(it.waited_ms));
    let sole = lock.holders.first().filter(|_| lock.holder_count == 1);
    let label = sole.and_then(|it| it.place.as_ref()?.label.as_deref());
    let label = cell(label.unwrap_or("-"), ID_WIDTH);
    let recent = short((*recent_waits).into());
    (Tone::Plain, vec![id, lock.waiter_count.to_string(), longest, recent, cause, label])
}

fn node(row: &NodeRow) -> (Tone, Vec<String>) {
    let cells = vec![
        row.node.to_string(),
        row.state.clone(),
        format!("{}/{}", milliseconds(row.lease_left_ms), milliseconds(row.lease_ms)),
        row.backup.map_or(if row.write_through { "through" } else { "none" }.into(), |it| {
            format!("{it}{}", if row.backup_absent { " absent" } else { "" })
        }),
        cell(row.place.label.as_deref().unwrap_or("-"), ID_WIDTH),
        cell(row.place.address.as_deref().unwrap_or("-"), usize::MAX),
        row.session.0.to_string(),
    ];
    (alarm_if(row.state != "live" || row.backup_absent), cells)
}

fn home(home: &Home) -> (Tone, Vec<String>) {
    let mut names = home.names();
    if names.len() > NAMES_WIDTH {
        names
            .replace_range(names[..NAMES_WIDTH - 2].rfind(' ').unwrap_or(NAMES_WIDTH - 3).., " ..");
    }
    (alarm_if(home.server.is_none()), vec![home.title(), home.spaces.len().to_string(), names])
}

/// A user's text, in ASCII so that columns line up. Its end tells more than its start.
fn cell(text: &str, width: usize) -> String {
    let text = String::from_iter(text.chars().map(printable));
    if text.len() > width { format!("..{}", &text[text.len() + 2 - width..]) } else { text }
}

fn printable(character: char) -> char {
    if matches!(character, ' '..='~') { character } else { '?' }
}

fn alarm_if(condition: bool) -> Tone {
    if condition { Tone::Alarm } else { Tone::Plain }
}

fn short(number: f64) -> String {
    match number {
        ..1e4 => format!("{number:.0}"),
        ..1e6 => format!("{:.1}k", number / 1e3),
        _ => format!("{:.2}M", number / 1e6),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn sample() -> Sample {
        let status = json!({
            "shards": 1, "sessions": 40, "locks": 0, "waiters": 0, "marks": 0, "open_recoveries": 1,
            "knowledge_lost": 0, "io": "uring", "grace": false, "cluster": "0", "epoch": "1",
            "record_error": "no \u{1b}[2J room",
        });
        let node = |node| {
            json!({"node": node, "session": "1", "state": "live", "write_through": false,
                   "lease_ms": 3000, "lease_left_ms": 2500})
        };
        let recovery = json!({"session": "9", "node": 77, "backup": 2, "state": "open",
            "left_ms": 6400, "blind": false, "done": false, "marked": true, "knowledge_lost": false});
        Sample {
            server: from_value(json!("tcp://127.0.0.1:7420")).unwrap(),
            status: from_value(status).unwrap(),
            shards: vec![Shard { row: Default::default(), rates: None }],
            nodes: from_value((1..=40).map(node).collect()).unwrap(),
            contended: Vec::new(),
            cycles: None,
            space: Default::default(),
            layout: None,
            recoveries: vec![from_value(recovery).unwrap()],
        }
    }

    #[test]
    fn it_fits_any_screen_and_holds_no_control_character() {
        let sample = sample();
        for (width, height) in (0..90).flat_map(|width| (0..30).map(move |height| (width, height)))
        {
            let lines = lines(&sample, width, height);
            assert!(lines.len() <= height);
            assert!(lines.iter().all(|it| it.text.len() <= width && !it.text.contains('\u{1b}')));
        }
    }

    #[test]
    fn a_small_screen_keeps_the_countdown_and_says_what_it_leaves_out() {
        let lines: Vec<_> = lines(&sample(), 24, 10).into_iter().map(|it| it.text).collect();
        assert_eq!(lines[3..5], ["RECOVERY OF  LEFT", "node 77      6.4s"]);
        assert_eq!(lines[7..], ["NODE 2/40  STATE", "1          live", "2          live"]);
    }
}
