//! How a model node's lives start and end.

use std::time::Duration;

use heirlock::mirror::Copies;
use heirlock::{Backup, Config, Error};

use super::{
    Alarm, Cluster, Host, Life, Message, NodeIndex, Phase, Writer, node_at, protocol_error,
};
use crate::checks::Checked;
use crate::scenario::Protection;

impl Cluster {
    pub fn start(&mut self, index: NodeIndex) {
        let node = &mut self.nodes[index];
        if node.life.is_some() || self.phase == Phase::Leaving {
            return;
        }
        let backup = match node.spec.protection {
            Protection::Reckless => Backup::None,
            // The mirror library names its backup later.
            Protection::Mirror(backup) if self.scenario.has_ranges => Backup::Node(backup),
            _ => Backup::WriteThrough,
        };
        let mut config = Config::new("").node(node_at(index)).lease(node.spec.lease).backup(backup);
        if let Some(timeout) = node.spec.recall_timeout {
            config = config.recall_timeout(timeout);
        }
        let client = self.world.start_client_of(
            self.world.hosts(),
            config,
            node.spec.cache.map(|it| it.terms),
        );
        self.world.note(format_args!("{client} starts as node {}", node_at(index)));
        let writer =
            self.scenario.has_ranges.then(|| Writer::new(&node.spec, &mut self.world.random));
        let cache = node.spec.cache.filter(|_| writer.is_none());
        let host = cache.map(|spec| Host::new(spec, self.world.shared(client)));
        node.life = Some(Life { client, host, writer, ..Life::default() });
        self.remind(index, Duration::ZERO, Message::Act);
    }

    /// Kills a node, and starts it again after `downtime`.
    pub fn crash(&mut self, index: NodeIndex, silent: bool, downtime: Duration) {
        if self.stop_process(index, silent, downtime) && !self.nodes[index].spec.has_journal {
            self.nodes[index].copies = Copies::new(node_at(index), self.nodes[index].spec.room);
            self.disks.lose_copies_at(node_at(index));
        }
    }

    /// Freezes a node's process. The one that was frozen before takes its number, or else a new one.
    pub fn swap_process(&mut self, index: NodeIndex, silent: bool) {
        if self.stop_process(index, silent, Duration::ZERO) {
            self.disks.lose_copies_at(node_at(index));
            let node = &mut self.nodes[index];
            let fresh = || Copies::new(node_at(index), node.spec.room);
            let next = node.frozen.take().unwrap_or_else(fresh);
            node.frozen = Some(std::mem::replace(&mut node.copies, next));
        }
    }

    /// Says whether there was one.
    fn stop_process(&mut self, index: NodeIndex, silent: bool, downtime: Duration) -> bool {
        let is_alive = self.nodes[index].life.is_some();
        if is_alive {
            self.observe_crash(index);
            self.remove_life(index, silent, downtime);
        }
        is_alive
    }

    /// The node stops writing and says so. What it has not flushed is for its backup.
    pub fn abandon(&mut self, index: NodeIndex) {
        if let Some(life) = &mut self.nodes[index].life {
            life.ended = true;
            let client = life.client;
            self.world.note(format_args!("{client} abandons its session"));
            match &mut life.host {
                Some(host) => host.abandon(self.world.shared(client)),
                None if self.world.has_cache(client) => {
                    self.world.shared(client).with_common(|common| common.abandon()).discard();
                }
                None => self.world.machine(client).abandon(),
            }
            self.world.nudge(client);
        }
    }

    /// The node is to flush everything and close.
    pub fn leave(&mut self, index: NodeIndex) {
        if let Some(life) = &mut self.nodes[index].life {
            life.leaving = true;
        }
    }

    pub(super) fn close_if_ready(&mut self, index: NodeIndex) {
        let life = self.life(index);
        if life.leaving && life.stripes.iter().all(|it| it.is_clean()) && !life.has_claims() {
            life.ended = true;
            self.machine(index).close().expect("it was open");
        }
    }

    /// The process lives on, with the copies that it keeps for others, and joins again.
    pub(super) fn end_life(&mut self, index: NodeIndex, end: Error) -> Checked {
        if let Error::Protocol(_) = end {
            return protocol_error(end);
        }
        self.offer_leftovers(index);
        let pause = self.world.delay(self.scenario.think_time);
        self.remove_life(index, false, pause);
        Ok(())
    }

    fn remove_life(&mut self, index: NodeIndex, silent: bool, downtime: Duration) {
        let life = self.nodes[index].life.take().expect("only a living node dies");
        if !life.beliefs.inherited.is_empty() {
            self.tally.reach(crate::Path::SecondFailure);
        }
        self.nodes[index].copies.session_ended();
        self.world.crash_client(life.client, silent);
        self.world.set_alarm(downtime, Alarm::Start(index));
    }
}
