//! How a model node's lives start and end.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use heirlock::{Backup, Config, Error, Event};

use super::{Alarm, Cluster, Life, Message, Mirroring, Mood, Seat, node_at, protocol_error};
use crate::checks::{Beliefs, Checked};
use crate::scenario::Protection;

impl Cluster {
    pub fn start(&mut self, seat: Seat) {
        let node = &mut self.nodes[seat];
        if node.life.is_some() || self.mood == Mood::Leaving {
            return;
        }
        let is_reckless = node.spec.protection == Protection::Reckless;
        let mut config = Config::new("")
            .node(node_at(seat))
            .lease(node.spec.lease)
            .backup(if is_reckless { Backup::None } else { Backup::WriteThrough });
        if let Some(timeout) = node.spec.recall_timeout {
            config = config.recall_timeout(timeout);
        }
        let client = self.world.start_client(config);
        self.world.note(format_args!("{client} starts as node {}", node_at(seat)));
        node.life = Some(Life {
            client,
            session: None,
            beliefs: Beliefs::default(),
            stripes: Default::default(),
            mirroring: Mirroring::Off,
            duties: BTreeMap::new(),
            inbox: VecDeque::new(),
            leaving: false,
            ended: false,
            has_seen_restart: false,
        });
        self.remind(seat, Duration::ZERO, Message::Whim);
    }

    /// Kills a node, and starts it again after `downtime`.
    pub fn crash(&mut self, seat: Seat, silent: bool, downtime: Duration) {
        if self.nodes[seat].life.is_none() {
            return;
        }
        self.observe_crash(seat);
        self.bury(seat, silent, downtime);
        if !self.nodes[seat].spec.has_journal {
            self.nodes[seat].copies.clear();
        }
    }

    /// The node stops writing and says so. What it has not flushed is for its backup.
    pub fn abandon(&mut self, seat: Seat) {
        if let Some(life) = &mut self.nodes[seat].life {
            life.ended = true;
            let client = life.client;
            self.world.note(format_args!("{client} abandons its session"));
            self.world.machine(client).abandon();
            self.world.nudge(client);
        }
    }

    /// The node is to flush everything and close.
    pub fn leave(&mut self, seat: Seat) {
        if let Some(life) = &mut self.nodes[seat].life {
            life.leaving = true;
        }
    }

    pub(super) fn close_if_ready(&mut self, seat: Seat) {
        let life = self.life(seat);
        if life.leaving && life.stripes.iter().all(|it| it.is_clean()) && !life.has_estate_work() {
            life.ended = true;
            self.machine(seat).close().expect("it was open");
        }
    }

    /// The process lives on, with the copies that it keeps for others, and joins again.
    pub(super) fn end_life(&mut self, seat: Seat, last: Event) -> Checked {
        if let Event::Lost(error @ Error::Protocol(_)) = last {
            return protocol_error(error);
        }
        let pause = self.world.delay(self.scenario.think_time);
        self.bury(seat, false, pause);
        Ok(())
    }

    fn bury(&mut self, seat: Seat, silent: bool, downtime: Duration) {
        let life = self.nodes[seat].life.take().expect("only a living node dies");
        if !life.beliefs.inherited.is_empty() {
            self.tally.reach(crate::Path::SecondFailure);
        }
        self.world.crash_client(life.client, silent);
        self.world.set_alarm(downtime, Alarm::Start(seat));
    }
}
