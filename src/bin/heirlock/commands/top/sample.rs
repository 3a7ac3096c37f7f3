//! One look at a server.

use std::cmp::Reverse;
use std::time::Instant;

use anyhow::Context;
use heirlock::internals::model::{Address, SpaceName};
use heirlock::internals::wire::operator::{
    ContentionRow, NodeRow, Query, RecoveryRow, ShardRow, Status, Text,
};
use serde::Serialize;

use crate::commands::deadlocks::{self, Cycle};
use crate::commands::operator::Operator;
use crate::commands::options::Shared;
use crate::commands::places::Places;
use crate::commands::steward::{Layout, Onlooker};

#[derive(Serialize)]
pub struct Sample {
    pub server: Text<Address>,
    pub status: Status,
    pub shards: Vec<Shard>,
    pub nodes: Vec<NodeRow>,
    pub contended: Vec<ContentionRow>,
    pub recoveries: Vec<RecoveryRow>,
    /// None if the server is too old to say.
    pub cycles: Option<Vec<Cycle>>,
    #[serde(skip)]
    pub space: SpaceName,
    #[serde(flatten)]
    pub layout: Option<Layout>,
}

#[derive(Serialize)]
pub struct Shard {
    #[serde(flatten)]
    pub row: ShardRow,
    /// None in a connection's first sample.
    pub rates: Option<Rates>,
}

#[derive(Serialize)]
pub struct Rates {
    pub grants_per_sec: f64,
    pub queued_per_sec: f64,
    pub recalls_per_sec: f64,
    pub refusals_per_sec: f64,
    /// From 0 to 1.
    pub busy: f64,
}

pub struct Sampler<'a> {
    shared: &'a Shared,
    connections: Option<Connections>,
}

struct Connections {
    control: Operator,
    /// With each one's last answer. A connection ends with its epoch, so the counts only rise.
    shards: Vec<(Operator, Option<(Instant, ShardRow)>)>,
    reports_waits: bool,
    onlooker: Onlooker,
}

impl<'a> Sampler<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, connections: None }
    }

    /// After an error it looks for the active server anew.
    pub fn take(&mut self) -> anyhow::Result<Sample> {
        let mut connections = match self.connections.take() {
            Some(connections) => connections,
            None => Connections::open(self.shared)?,
        };
        let sample = connections.sample(self.shared.space)?;
        self.connections = Some(connections);
        Ok(sample)
    }
}

impl Connections {
    fn open(shared: &Shared) -> anyhow::Result<Self> {
        let control = Operator::connect(shared)?.with_short_timeout()?;
        // On a connection of its own, since an old server hangs up at the question.
        let mut probe = control.shards().next().context("no shard")??.with_short_timeout()?;
        let reports_waits = deadlocks::find([&mut probe])?.is_some();
        drop(probe);
        let shards = control.shards().map(|shard| Ok((shard?.with_short_timeout()?, None)));
        let onlooker = Onlooker::at(control.address, shared)?;
        Ok(Self {
            shards: shards.collect::<anyhow::Result<_>>()?,
            control,
            reports_waits,
            onlooker,
        })
    }

    fn sample(&mut self, space: SpaceName) -> anyhow::Result<Sample> {
        let (mut shards, mut contended) = (Vec::new(), Vec::<ContentionRow>::new());
        for (operator, last) in &mut self.shards {
            let row: ShardRow = operator.rows(Query::Shard)?.pop().context("an empty answer")?;
            let now = Instant::now();
            let rates = last.replace((now, row.clone())).map(|(then, old)| {
                let rate = |new: u64, old: u64| (new - old) as f64 / (now - then).as_secs_f64();
                Rates {
                    grants_per_sec: rate(row.grants, old.grants),
                    queued_per_sec: rate(row.queued, old.queued),
                    recalls_per_sec: rate(row.recalls, old.recalls),
                    refusals_per_sec: rate(row.refusals, old.refusals),
                    busy: (rate(row.busy_us, old.busy_us) / 1e6).min(1.0),
                }
            });
            shards.push(Shard { row, rates });
            contended.extend(operator.rows(Query::Contended)?);
        }
        contended.sort_by_key(|ContentionRow { lock, recent_waits }| {
            let is_stuck = lock.waiters.iter().any(|it| it.waited_ms >= ContentionRow::STUCK_MS);
            Reverse((is_stuck, lock.waiter_count + *recent_waits as usize))
        });
        let cycles = match self.reports_waits {
            true => deadlocks::find(self.shards.iter_mut().map(|(operator, _)| operator))?
                .map(|it| it.cycles),
            false => None,
        };

        // A small terminal shows only the first few, so those in trouble go first.
        let mut nodes: Vec<NodeRow> = self.control.rows(Query::Nodes)?;
        nodes.sort_by_key(|node| node.state == "live" && !node.backup_absent);
        let places = Places::of(&nodes);
        contended.iter_mut().for_each(|row| places.fill_in(&mut row.lock));
        let mut recoveries: Vec<RecoveryRow> = self.control.rows(Query::Recoveries)?;
        recoveries.sort_by_key(|it| (it.state == "closed", !it.knowledge_lost));
        let status = self.control.rows(Query::Status)?.pop().context("an empty answer")?;
        let (server, layout) = (Text(self.control.address), self.onlooker.look());
        Ok(Sample { server, status, shards, nodes, contended, recoveries, cycles, space, layout })
    }
}
