//! The checks of the servers and their sessions.

use std::time::Duration;

use anyhow::Context;
use heirlock::internals::auth::Denial;
use heirlock::internals::model::limits::STANDBY_PATIENCE;
use heirlock::internals::model::{Address, SpaceName};
use heirlock::internals::wire::operator::{NodeRow, Query, Status};
use heirlock::internals::wire::{Fault, Redirect};

use super::Verdict::{self, Fine, Skipped};
use super::host::Load;
use crate::commands::operator::{Found, Operator, Stranger, check_one_cluster, visit};
use crate::commands::options::Shared;
use crate::commands::visitor::{NoSpaces, UnknownSpace};
use crate::remedies::explain;

pub type Check = (&'static str, fn(&View) -> Verdict);

pub const CHECKS: [Check; 6] = [
    ("record", record),
    ("standby", standby),
    ("large-frames", large_frames),
    ("backups", backups),
    ("leases", leases),
    ("knowledge", knowledge),
];

/// How many nodes a finding names.
const NAMED_MAX: usize = 8;

pub struct View {
    space: SpaceName,
    status: Status,
    nodes: Vec<NodeRow>,
    standbys: Vec<(Address, Redirect)>,
    /// Why a burst did not get to a shard and back.
    burst: anyhow::Result<()>,
}

impl View {
    /// It also calls on the linked standbys that are not among those found so far.
    pub fn of(
        active: &mut Operator,
        shared: &Shared,
        mut standbys: Vec<(Address, Redirect)>,
    ) -> anyhow::Result<Self> {
        // First, since the other answers may be large too.
        let burst = active
            .shards()
            .next()
            .expect("there is a shard")
            .and_then(|it| it.with_short_timeout()?.send_burst());
        active.set_short_timeout()?;
        let status: Status =
            active.rows(Query::Status)?.pop().context("the server gave no status")?;
        for linked in &status.standbys {
            let urls = Vec::from_iter(linked.urls.iter().map(|it| it.0));
            if let Some(address) = active
                .address
                .counterpart(&urls)
                .filter(|_| standbys.iter().all(|it| !urls.contains(&it.0)))
                && let Found::Standby(redirect) = visit(shared, address)?
            {
                standbys.push((address, redirect));
            }
        }
        let nodes = if burst.is_ok() { active.rows(Query::Nodes)? } else { Vec::new() };
        Ok(Self { space: shared.space, status, nodes, standbys, burst })
    }

    pub fn load(&self) -> Load {
        Load { shards: self.status.shards as u64, sessions: self.status.sessions as u64 }
    }

    fn unless_unlisted(&self, verdict: Verdict) -> Verdict {
        if self.burst.is_ok() {
            verdict
        } else {
            Skipped("the list of nodes may not get through".into())
        }
    }
}

pub fn servers(servers: &[(Address, Found)]) -> Verdict {
    let (mut details, mut remedies) = (Vec::new(), Vec::new());
    for (address, found) in servers {
        let Found::Unreachable(error) = found else { continue };
        details.push(format!("{address}: {}", explain(error)));
        remedies.push(if error.is::<Denial>() || error.downcast_ref() == Some(&Fault::Denied) {
            "give it and --key-file keys of one cluster; a server reads its file again on SIGHUP"
        } else if error.is::<NoSpaces>() {
            "upgrade it"
        } else if error.is::<UnknownSpace>() {
            "correct --space or HEIRLOCK_SPACE"
        } else if error.is::<Stranger>() {
            "take it off the list, or correct --cluster"
        } else {
            "start it, or correct the --server list or the --advertise that has led there"
        });
    }
    let any = |is: fn(&Found) -> bool| servers.iter().any(|it| is(&it.1));
    if any(|it| matches!(it, Found::Standby(_))) && !any(|it| matches!(it, Found::Active(_))) {
        details.push("only standbys answer".into());
        remedies.push("wait for the election, or see their logs for what etcd says");
    }
    remedies.dedup();
    match details.is_empty() {
        true => Fine(format!("{} of {0} answer", servers.len())),
        false => Verdict::finding(details.join("; "), remedies.join("; ")),
    }
}

pub fn is_one(servers: &[(Address, Found)]) -> Verdict {
    match check_one_cluster(servers) {
        Ok(Some(cluster)) => Fine(format!("{cluster:032x}")),
        Ok(None) => Skipped("no server has named its cluster".into()),
        Err(mixture) => Verdict::finding(
            mixture.0,
            "list one cluster's servers only, and tie its clients to it with --cluster",
        ),
    }
}

fn record(View { status, .. }: &View) -> Verdict {
    match (&status.record_error, status.etcd) {
        (Some(error), _) => Verdict::finding(
            format!("it cannot be written: {error}"),
            "mend that; until then nobody joins or is recovered",
        ),
        (None, Some(etcd)) if etcd.alarm => Verdict::finding(
            "etcd has raised an alarm, and takes no write",
            "see `etcdctl alarm list`; for NOSPACE compact, defragment and disarm",
        ),
        (None, Some(etcd)) if etcd.is_filling() => Verdict::finding(
            format!(
                "etcd has {} bytes of its quota of {}",
                etcd.bytes.unwrap_or(0),
                etcd.quota_bytes
            ),
            "give etcd --auto-compaction-retention 1h, or tell the servers of a larger quota with --etcd-quota",
        ),
        (None, Some(etcd)) if etcd.bytes.is_none() => {
            Fine("it is being written, but etcd has not said how full it is".into())
        }
        (None, _) => Fine("it is being written".into()),
    }
}

fn standby(View { status, standbys, space, .. }: &View) -> Verdict {
    if status.etcd.is_none() && standbys.is_empty() {
        return Skipped("the record is in a file, so there is none".into());
    }
    let unready = Vec::from_iter(
        standbys
            .iter()
            .filter(|it| it.1.trouble.is_some())
            .map(|(address, it)| format!("{address} is {it}")),
    );
    if !unready.is_empty() {
        Verdict::finding(unready.join("; "), "its log has the cause and the cure")
    } else if standbys.is_empty() {
        Verdict::finding(
            "none that is listed or linked answers",
            "start another server on the same etcd; if one runs, list it in --server and see its log",
        )
    } else if status.standbys.is_empty()
        && status.sessions == 0
        && !status.replicate
        && !space.is_default()
    {
        Skipped("a named space gets one with its first session".into())
    } else if status.standbys.is_empty() {
        Verdict::finding(
            "none is linked to the active server, so even a planned stop has a grace",
            "let it reach the active server's --advertise address; its log says why it cannot",
        )
    } else if status.replicate && !status.has_standby_in_step() {
        Verdict::finding(
            "none is in step",
            "wait for it to catch up, or look for pauses of 200 ms on it or its link",
        )
    } else {
        Fine(format!(
            "{} can take over",
            Address::join(&Vec::from_iter(standbys.iter().map(|it| it.0)))
        ))
    }
}

fn large_frames(view: &View) -> Verdict {
    match &view.burst {
        Ok(()) => Fine("a burst of 64 KiB gets to the active server, and its answers back".into()),
        Err(error) => Verdict::finding(
            format!("a handshake gets through, and a burst of 64 KiB does not: {error:#}"),
            "give every hop the same MTU; `ping -M do -s SIZE` with the MTU less 28 must work both ways",
        ),
    }
}

fn backups(view: &View) -> Verdict {
    let is_alive = |node| view.nodes.iter().any(|it| it.node == node && it.state != "joining");
    let named = || view.nodes.iter().filter_map(|it| Some((it.node, it.backup?)));
    let orphaned = named()
        .filter(|it| !is_alive(it.1))
        .map(|(node, backup)| format!("node {node} names node {backup}"));
    view.unless_unlisted(match list(orphaned) {
        Some(list) => Verdict::finding(
            format!("a backup has no session: {list}"),
            "start that node, or have its primary name another",
        ),
        None => Fine(format!("{} named, and each is alive", named().count())),
    })
}

fn knowledge(view: &View) -> Verdict {
    match view.status.knowledge_lost {
        0 => Fine("none is lost".into()),
        count => Verdict::finding(
            format!("the locks of {count} failures are unknown, so grants are suspect"),
            "check the data of those in `heirlock recovery list`, and acknowledge each",
        ),
    }
}

/// A `run` outlives an outage of a little over half of its lease.
fn leases(view @ View { status, .. }: &View) -> Verdict {
    let Some(etcd) = status.etcd else {
        return Skipped("the server names no failover time".into());
    };
    let failover =
        if status.replicate { 3 * STANDBY_PATIENCE } else { Duration::from_millis(etcd.lease_ms) };
    let needed = 2 * failover;
    let short = view
        .nodes
        .iter()
        .filter(|it| it.state != "joining")
        .filter(|it| Duration::from_millis(it.lease_ms) < needed);
    view.unless_unlisted(match list(short.map(|it| format!("node {} has {:?}", it.node, Duration::from_millis(it.lease_ms)))) {
        Some(list) => Verdict::finding(
            format!("a failover may take {failover:?}, which stops the I/O and kills the `run` of a shorter lease: {list}"),
            format!("give them a lease of {needed:?} or more{}", if status.replicate { "" } else { ", or shorten --etcd-lease, or use --replicate" }),
        ),
        None => Fine(format!("each outlasts a failover of {failover:?}")),
    })
}

fn list(mut items: impl Iterator<Item = String>) -> Option<String> {
    let mut text = Vec::from_iter(items.by_ref().take(NAMED_MAX)).join(", ");
    text.extend(
        Some(items.count()).filter(|&rest| rest > 0).map(|rest| format!(", and {rest} more")),
    );
    (!text.is_empty()).then_some(text)
}
