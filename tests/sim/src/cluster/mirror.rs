//! Mirroring between a model node and its backup, from both ends.

use heirlock::{Backup, SessionId};

use super::stripe::Step;
use super::{Alarm, Cluster, Message, NodeIndex};
use crate::checks::Version;
use crate::scenario::{LOCKS_MAX, Protection};
use crate::world::ClientId;

/// A primary's mirror. Each is a *stream*, named by the number of the call that opened it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mirroring {
    /// It writes through, and the server knows.
    #[default]
    Off,
    Opening(u64),
    /// The backup has wiped its copies; the server has yet to confirm.
    Naming(u64),
    On(u64),
    /// A call has failed. It flushes everything, then un-names the backup.
    Broken,
    Unnaming,
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    Open,
    Keep(usize, Version),
    Drop(usize),
}

pub struct Call {
    from: (NodeIndex, ClientId),
    session: SessionId,
    stream: u64,
    number: u64,
    order: Order,
}

/// What a backup keeps for one session. That it exists says that the mirror is unbroken.
pub struct Copies {
    stream: u64,
    pub versions: [Option<Version>; LOCKS_MAX],
    /// It has begun to claim, and takes nothing more.
    pub sealed: bool,
}

impl Cluster {
    pub(super) fn open_mirror(&mut self, index: NodeIndex) {
        let has_backup = matches!(self.nodes[index].spec.protection, Protection::Mirror(_));
        if has_backup && self.life(index).mirroring == Mirroring::Off {
            self.life(index).mirroring = Mirroring::Opening(self.last_call + 1);
            self.call_backup(index, Order::Open);
        }
    }

    pub(super) fn call_backup(&mut self, index: NodeIndex, order: Order) -> u64 {
        let (Protection::Mirror(backup), Mirroring::Opening(stream) | Mirroring::On(stream)) =
            (self.nodes[index].spec.protection, self.life(index).mirroring)
        else {
            unreachable!("only a node with a mirror calls it")
        };
        self.last_call += 1;
        let from = (index, self.life(index).client);
        let call =
            Call { from, session: self.session(index), stream, number: self.last_call, order };
        let (delay, backup) = (self.io_delay(), backup as NodeIndex - 1);
        // An opening dies with its connection. A later life would take it for an unbroken mirror.
        let alarm = match (order, &self.nodes[backup].life) {
            (Order::Open, life) => {
                life.as_ref().map(|it| Alarm::Message(backup, it.client, Message::Call(call)))
            }
            _ => Some(Alarm::Call(backup, call)),
        };
        if let Some(alarm) = alarm {
            self.world.set_alarm(delay, alarm);
        }
        self.remind(index, self.scenario.lease / 2, Message::Answer(self.last_call, false));
        self.last_call
    }

    pub(super) fn answer_call(&mut self, index: NodeIndex, call: Call) {
        let Call { from: (caller, client), session, stream, number, order } = call;
        let is_claiming = self.life(index).duties.get(&session).is_some_and(|it| it.is_active());
        let is_careless = self.scenario.careless_backups;
        let all = &mut self.nodes[index].copies;
        let accepted = match (order, all.get_mut(&session)) {
            (Order::Open, old)
                if !is_claiming && old.as_ref().is_none_or(|it| it.stream < stream) =>
            {
                all.insert(session, Copies { stream, versions: [None; LOCKS_MAX], sealed: false });
                true
            }
            (Order::Open, _) | (_, None) => false,
            (_, Some(copies)) if copies.stream != stream || copies.sealed && !is_careless => false,
            (Order::Keep(lock, version), Some(copies)) => {
                copies.versions[lock] = Some(version);
                true
            }
            (Order::Drop(lock), Some(copies)) => {
                copies.versions[lock] = None;
                true
            }
        };
        let verb = if accepted { "accepts" } else { "refuses" };
        self.world.note(format_args!("node {} {verb} {order:?} from {client}", index + 1));
        let delay = self.io_delay();
        self.world
            .set_alarm(delay, Alarm::Message(caller, client, Message::Answer(number, accepted)));
    }

    pub(super) fn handle_answer(&mut self, index: NodeIndex, number: u64, accepted: bool) {
        let Protection::Mirror(backup) = self.nodes[index].spec.protection else { return };
        let life = self.life(index);
        if life.mirroring == Mirroring::Opening(number) {
            life.mirroring = if accepted { Mirroring::Naming(number) } else { Mirroring::Off };
            if accepted {
                self.set_backup(index, Backup::Node(backup));
            }
            return;
        }
        let awaits =
            |step| matches!(step, Some(Step::Mirror(it, _) | Step::DropCopy(it)) if it == number);
        let Some(lock) = life.stripes.iter().position(|stripe| awaits(stripe.step)) else { return };
        match life.stripes[lock].step.take() {
            _ if !accepted => life.mirroring = Mirroring::Broken,
            Some(Step::Mirror(_, version)) => self.acknowledge(index, lock, version),
            _ => life.stripes[lock].mirrored = false,
        }
    }

    pub(super) fn advance_mirroring(&mut self, index: NodeIndex) {
        let life = self.life(index);
        let is_flushed = life.stripes.iter().all(|it| it.dirty.is_none() && it.step.is_none());
        if life.mirroring == Mirroring::Broken && is_flushed {
            life.mirroring = Mirroring::Unnaming;
            self.set_backup(index, Backup::WriteThrough);
        }
    }

    fn set_backup(&mut self, index: NodeIndex, backup: Backup) {
        if self.has_cache(index) {
            return self.start_backup_change(index, backup);
        }
        self.machine(index).set_backup(backup).expect("one change at a time");
    }

    pub(super) fn handle_backup_set(&mut self, index: NodeIndex, backup: Backup) {
        let life = self.life(index);
        life.mirroring = match (life.mirroring, backup) {
            (Mirroring::Naming(stream), Backup::Node(_)) => Mirroring::On(stream),
            (Mirroring::Unnaming, Backup::WriteThrough) => Mirroring::Off,
            (state, _) => unreachable!("{backup:?} was confirmed in {state:?}"),
        };
        life.stripes.iter_mut().for_each(|stripe| stripe.mirrored = false);
    }
}
