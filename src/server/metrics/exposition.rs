//! The metrics, in Prometheus's text format. No label has a user's text in it, but for a space's name.

use std::fmt::Display;

use crate::dispatch::{ControlStats, ShardStats, TenantStats};
use crate::model::limits::SESSIONS_MAX;
use crate::roster::Stats;
use crate::shard::WAIT_BUCKETS;
use crate::wire::Unready;
use crate::wire::operator::{ShardRow, WaitRow};

/// A name, its help, and how to read its value. A name that ends in `_total` is a counter's.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const ROSTER: &[Metric<Stats>] = &[
    ("grace", "1 while nothing is granted until the recorded sessions are back, or after a restore.", |it| it.status.grace.into()),
    ("sessions", "Live sessions.", |it| it.status.sessions as f64),
    ("sessions_limit", "Sessions at which a join is refused.", |_| SESSIONS_MAX as f64),
    ("sessions_disconnected", "Live sessions without a control connection.", |it| it.disconnected as f64),
    ("sessions_backup_absent", "Live sessions whose backup has no session.", |it| it.backups_absent as f64),
    ("nodes_banned", "Nodes that an operator keeps out.", |it| it.status.banned.len() as f64),
    ("session_joins_total", "Sessions that have joined.", |it| it.totals.joins as f64),
    ("session_failures_total", "Sessions that have failed.", |it| it.totals.failures as f64),
    ("recoveries_open", "Recoveries in which the backup still goes first.", |it| it.status.open_recoveries as f64),
    ("recoveries_total", "Failures that have opened a recovery period.", |it| it.totals.recoveries as f64),
    ("recoveries_undone_total", "Recovery periods that have ended without the backup's done.", |it| it.totals.recoveries_undone as f64),
    ("knowledge_lost", "Unacknowledged failures whose marks the server cannot name.", |it| it.status.knowledge_lost as f64),
    ("replicate", "1 if a standby is meant to be in step.", |it| it.status.replicate.into()),
    ("standbys", "Standbys that are linked to this server.", |it| it.status.standbys.len() as f64),
    ("standby_in_step", "1 while a standby has every grant.", |it| it.status.has_standby_in_step().into()),
    ("record_writes_total", "Writes of the record.", |it| it.totals.writes as f64),
    ("record_write_errors_total", "Writes of the record that have failed.", |it| it.totals.failed_writes as f64),
    ("record_lag_seconds", "How long a change has been waiting to become durable.", |it| it.write_lag.as_secs_f64()),
];

#[rustfmt::skip]
const SHARD: &[Metric<ShardRow>] = &[
    ("locks", "Locks with a holder, a waiter or a mark.", |it| it.locks as f64),
    ("locks_limit", "Locks at which a new one is refused.", |it| it.locks_max as f64),
    ("memory_bytes", "Memory that locks take, or may come to.", |it| it.bytes as f64),
    ("memory_limit_bytes", "Memory at which more are refused.", |it| it.bytes_max.unwrap_or(0) as f64),
    ("waiters", "Requests and claims that wait.", |it| it.waiters as f64),
    ("marks", "Locks for which storage may lack a failed writer's data.", |it| it.marks as f64),
    ("requests_total", "Frames about a lock, releases included.", |it| it.requests as f64),
    ("grants_total", "Grants, upgrades and granted claims.", |it| it.grants as f64),
    ("claims_total", "Claims granted to a backup.", |it| it.claims as f64),
    ("queued_total", "Requests that have had to wait.", |it| it.queued as f64),
    ("recalls_total", "Recalls sent to holders, hints included.", |it| it.recalls as f64),
    ("refusals_total", "Requests and claims refused, for any reason.", |it| it.refusals as f64),
    ("limit_refusals_total", "Requests and claims refused because of a limit.", |it| it.limit_refusals as f64),
    ("shard_busy_seconds_total", "Time spent on requests, without the spinning between them.", |it| it.busy_us as f64 / 1e6),
];

pub fn render(control: &ControlStats, shards: &[ShardStats]) -> String {
    let mut page = Page(String::new());
    page.family("build_info", "The server's version.");
    page.sample("build_info", concat!("{version=\"", env!("CARGO_PKG_VERSION"), "\"}"), 1);
    page.single(
        "active",
        "1 on the active server, 0 on a standby.",
        u8::from(control.default.roster.is_some()),
    );
    page.single(
        "etcd_unusable",
        "1 on a standby that cannot use etcd.",
        u8::from(control.default.trouble.is_some_and(Unready::concerns_etcd)),
    );
    page.single(
        "standby_unready",
        "1 on a standby that could not take over, for that or another reason.",
        u8::from(control.default.trouble.is_some()),
    );
    page.single(
        "rdma_listener_down",
        "1 while no RDMA device has the listener's address.",
        u8::from(control.is_rdma_down),
    );
    page.single(
        "etcd_bytes",
        "What etcd has in use, for all of its users, or 0 if that is unknown.",
        control.etcd.and_then(|it| it.bytes).unwrap_or(0),
    );
    page.single(
        "etcd_quota_bytes",
        "What it may have, or 0 without etcd.",
        control.etcd.map_or(0, |it| it.quota_bytes),
    );
    page.single(
        "replica_bytes",
        "Memory that a standby's copy of the table takes.",
        shards.iter().map(|shard| shard.default.replica_bytes).sum::<usize>(),
    );
    page.single(
        "replica_limit_bytes",
        "Size of that copy beyond which a takeover has a grace.",
        shards.first().map_or(0, |shard| shard.default.table_bytes_max),
    );

    let threads = || shards.iter().map(|shard| shard.handshakes).chain([control.handshakes]);
    let (open, failed) = (threads().map(|it| it.open), threads().map(|it| it.failed));
    page.single(
        "handshakes",
        "Connections that have not finished the handshake.",
        open.sum::<usize>(),
    );
    page.single(
        "handshake_failures_total",
        "Connections that have ended before getting in.",
        failed.sum::<u64>(),
    );
    page.single(
        "connections_refused_total",
        "Connections refused for want of descriptors.",
        control.handshakes.refused,
    );

    // A standby has the counters too: `increase` cannot see the first step of one that starts at 1.
    let has = |name: &str| control.default.roster.is_some() || name.ends_with("_total");
    for (name, help, read) in ROSTER.iter().filter(|it| has(it.0)) {
        page.single(name, help, control.default.roster.as_ref().map_or(0.0, read));
    }
    for (name, help, read) in SHARD.iter().filter(|it| has(it.0)) {
        page.by_shard(name, help, shards, |it| read(&it.row));
    }
    if control.default.roster.is_some() {
        let help = "How long the oldest request has been waiting.";
        page.by_shard("oldest_wait_seconds", help, shards, |it| it.oldest_wait.as_secs_f64());
        let cycles =
            WaitRow::cycles(shards.iter().flat_map(|it| it.default.waits.clone()).collect());
        page.single("wait_cycles", "Cycles of sessions that wait for each other.", cycles.len());
    }
    page.waits(shards);
    render_spaces(&mut page, control, shards);
    page.0
}

/// Named spaces have families of their own, so that a sum over one of the others still means `default`.
fn render_spaces(page: &mut Page, control: &ControlStats, shards: &[ShardStats]) {
    let spaces = Vec::from_iter(control.named.iter().map(|(name, duty)| {
        let parts = shards.iter().filter_map(|it| it.named.iter().find(|it| it.0 == *name));
        (
            format!("{{space=\"{name}\"}}"),
            duty.roster.as_ref(),
            Vec::from_iter(parts.map(|it| &it.1)),
        )
    }));
    type Read<'a> = &'a dyn Fn(Option<&Stats>, &[&TenantStats]) -> Option<f64>;
    let mut family = |name: &str, help, read: Read| {
        let name = format!("space_{name}");
        let values =
            Vec::from_iter(spaces.iter().filter_map(|it| Some((&it.0, read(it.1, &it.2)?))));
        if !values.is_empty() {
            page.family(&name, help);
            values.into_iter().for_each(|(labels, value)| page.sample(&name, labels, value));
        }
    };
    family("active", "1 on the space's active server, 0 on the others.", &|it, _| {
        Some(it.is_some().into())
    });
    for (name, help, read) in ROSTER {
        family(name, help, &|roster, _| roster.map(read));
    }
    for (name, help, read) in SHARD {
        family(name, help, &|roster, parts| {
            roster.and(Some(parts.iter().map(|it| read(&it.row)).sum()))
        });
    }
    family(
        "oldest_wait_seconds",
        "How long the oldest request has been waiting.",
        &|roster, parts| {
            roster.and(parts.iter().map(|it| it.oldest_wait).max()).map(|it| it.as_secs_f64())
        },
    );
    family("wait_cycles", "Cycles of sessions that wait for each other.", &|roster, parts| {
        let waits = parts.iter().flat_map(|it| it.waits.clone());
        roster.map(|_| WaitRow::cycles(waits.collect()).len() as f64)
    });
}

/// Names get the prefix `heirlock_`.
#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn into_text(self) -> String {
        self.0
    }

    pub fn family(&mut self, name: &str, help: &str) {
        self.describe(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
    }

    fn describe(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP heirlock_{name} {help}\n# TYPE heirlock_{name} {kind}\n");
    }

    pub fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        self.0 += &format!("heirlock_{name}{labels} {value}\n");
    }

    pub fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help);
        self.sample(name, "", value);
    }

    fn by_shard(
        &mut self,
        name: &str,
        help: &str,
        shards: &[ShardStats],
        read: impl Fn(&TenantStats) -> f64,
    ) {
        self.family(name, help);
        shards
            .iter()
            .map(|it| &it.default)
            .for_each(|it| self.sample(name, &format!("{{shard=\"{}\"}}", it.row.shard), read(it)));
    }

    fn waits(&mut self, shards: &[ShardStats]) {
        self.describe(
            "wait_seconds",
            "histogram",
            "Time from queueing to grant, of requests that waited.",
        );
        let ends =
            WAIT_BUCKETS.iter().map(|end| end.as_secs_f64().to_string()).chain(["+Inf".into()]);
        let mut count = 0;
        for (bucket, end) in ends.enumerate() {
            count += shards.iter().map(|shard| shard.default.row.waits[bucket]).sum::<u64>();
            self.sample("wait_seconds_bucket", &format!("{{le=\"{end}\"}}"), count);
        }
        let waited_us: u64 = shards.iter().map(|shard| shard.default.row.waited_us).sum();
        self.sample("wait_seconds_sum", "", waited_us as f64 / 1e6);
        self.sample("wait_seconds_count", "", count);
    }
}
