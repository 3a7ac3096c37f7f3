//! Carries out what the mirror library's [`Primary`] asks for, over a network that may be slow.

use std::time::Duration;

use heirlock::Backup;
use heirlock::internals::model::Time;
use heirlock::mirror::{Call, Declined, Order, Primary, Receipt, Task, Writes};

use super::stripe::number;
use super::{Alarm, Cluster, Life, Message, NodeIndex, StoreRequest};
use crate::checks::{Acknowledged, Checked, Version};
use crate::scenario::{LOCKS_MAX, Protection, pick};
use crate::world::ClientId;

const TICK: Duration = Duration::from_nanos(1);

/// Each write replaces a stripe.
#[derive(Clone, Copy, Debug)]
pub struct Data(pub Version);

impl Writes for Data {
    fn absorb(&mut self, later: Self) {
        *self = later;
    }

    fn bytes(&self) -> usize {
        1000
    }
}

/// What a node waits for from its primary.
pub enum Tag {
    Write {
        lock: usize,
        version: Version,
        is_repair: bool,
    },
    /// With the last write to the lock before it.
    Flush(usize, Version),
    /// With what had been acknowledged, by lock.
    Sync([Version; LOCKS_MAX]),
    Nothing,
}

pub struct Mirroring {
    pub primary: Primary<Data, Tag>,
    /// As the server has last confirmed it, unless a change is under way.
    pub confirmed: Option<Backup>,
    /// The naming and number of the last call that has been answered.
    answered: (u64, u64),
    last_arrival: Time,
    /// For an answer. With enough, it may take one from after its own failure.
    patience: Duration,
}

impl Cluster {
    /// Call it once the session is ready.
    pub(super) fn start_mirroring(&mut self, index: NodeIndex) {
        let primary = Primary::new(self.session(index), self.nodes[index].spec.room);
        let is_reckless = self.nodes[index].spec.protection == Protection::Reckless;
        let confirmed = Some(if is_reckless { Backup::None } else { Backup::WriteThrough });
        let patience = self.scenario.lease * pick(&mut self.world.random, &[1, 10]) / 2;
        self.life(index).mirroring = Some(Mirroring {
            primary,
            confirmed,
            answered: (0, 0),
            last_arrival: Time(0),
            patience,
        });
    }

    fn mirroring(&mut self, index: NodeIndex) -> &mut Mirroring {
        self.life(index).mirroring.as_mut().expect("a node acts only once it is ready")
    }

    pub(super) fn primary(&mut self, index: NodeIndex) -> &mut Primary<Data, Tag> {
        &mut self.mirroring(index).primary
    }

    pub(super) fn open_mirror(&mut self, index: NodeIndex) {
        if let Protection::Mirror(backup) = self.nodes[index].spec.protection {
            self.primary(index).open(backup);
        }
    }

    pub(super) fn sync(&mut self, index: NodeIndex) {
        if self.nodes[index].spec.protection != Protection::Reckless {
            let acknowledged = self.life(index).stripes.each_ref().map(|it| it.acknowledged);
            self.primary(index).sync(Tag::Sync(acknowledged));
        }
    }

    pub(super) fn run_primary(&mut self, index: NodeIndex) -> Checked {
        while let Some(task) = self.primary(index).poll() {
            match task {
                Task::Call(call) => self.call_backup(index, call),
                Task::Store(lock, token, Data(version)) => {
                    let (lock, write) = (number(lock), Some(version));
                    self.ask_store(
                        index,
                        StoreRequest { lock, token, write, inherited_from: None },
                    );
                }
                Task::Name(node, naming) => {
                    self.set_backup(index, Backup::Node(node), Some(naming))
                }
                Task::Unname => self.set_backup(index, Backup::WriteThrough, None),
                Task::Finished(Tag::Write { lock, version, is_repair }) => {
                    self.finish_write(index, lock, version, is_repair);
                }
                Task::Finished(Tag::Flush(lock, last)) => {
                    let stripe = &mut self.life(index).stripes[lock];
                    (stripe.is_flushing, stripe.mirrored) =
                        (false, stripe.mirrored && stripe.written > last);
                }
                Task::Finished(Tag::Sync(floors)) => {
                    for (lock, floor) in floors.into_iter().enumerate() {
                        Acknowledged::check(lock, self.store[lock].0, floor)?;
                    }
                }
                Task::Finished(Tag::Nothing) => {}
            }
        }
        Ok(())
    }

    /// Calls mostly keep their order. One reaches whichever life of the backup there is by then.
    fn call_backup(&mut self, index: NodeIndex, call: Call<Data>) {
        let Protection::Mirror(backup) = self.nodes[index].spec.protection else {
            unreachable!("only a node with a mirror calls it")
        };
        let (now, lease) = (self.world.now, self.scenario.lease);
        // What cuts a node off from the server may hold up its calls until it has failed.
        let is_held_up = self.is_wild() && self.is_late_to_renew(index) && self.world.random.bool();
        let delay =
            if is_held_up { lease.mul_f64(2.0 * self.world.random.f64()) } else { self.io_delay() };
        let may_overtake = self.is_wild() && self.world.random.u8(..32) == 0;
        let (client, overdue) =
            (self.life(index).client, Message::Overdue(call.naming, call.number));
        let last = &mut self.mirroring(index).last_arrival;
        let is_first = matches!(call.order, Order::Open(_));
        *last =
            if may_overtake || is_first { now + delay } else { (now + delay).max(*last + TICK) };
        let delay = *last - now;
        self.world.set_alarm(delay, Alarm::Call(backup as NodeIndex - 1, (index, client), call));
        let patience = if self.is_wild() { self.mirroring(index).patience } else { lease / 2 };
        self.remind(index, patience, overdue);
    }

    fn is_late_to_renew(&mut self, index: NodeIndex) -> bool {
        let Life { client, valid_until, .. } = *self.life(index);
        valid_until < Some(self.world.time_at(client) + self.nodes[index].spec.lease / 2)
    }

    pub(super) fn answer_call(
        &mut self,
        index: NodeIndex,
        (caller, client): (NodeIndex, ClientId),
        call: Call<Data>,
    ) {
        let (Call { naming, number, .. }, own) = (call.clone(), self.life(index).client);
        let (is_valid, order) = (self.world.is_valid(own), call.order.clone());
        let answer = match self.nodes[index].copies.take(call, is_valid) {
            Err(Declined::Sealed) if self.scenario.careless_backups => {
                Ok(Receipt { naming, number, room: self.nodes[index].spec.room })
            }
            answer => answer,
        };
        let node = index + 1;
        self.world.note(format_args!("node {node} answers {order:?} from {client}: {answer:?}"));
        let delay = self.io_delay();
        self.world
            .set_alarm(delay, Alarm::Message(caller, client, Message::Answer(naming, answer)));
    }

    pub(super) fn handle_answer(
        &mut self,
        index: NodeIndex,
        naming: u64,
        answer: Result<Receipt, Declined>,
    ) {
        let mirroring = self.mirroring(index);
        let Ok(receipt) = answer else { return mirroring.primary.break_stream(naming) };
        mirroring.answered = mirroring.answered.max((naming, receipt.number + 1));
        mirroring.primary.answered(receipt);
    }

    pub(super) fn handle_overdue(&mut self, index: NodeIndex, naming: u64, number: u64) {
        if self.mirroring(index).answered <= (naming, number) {
            self.primary(index).break_stream(naming);
        }
    }

    fn set_backup(&mut self, index: NodeIndex, backup: Backup, naming: Option<u64>) {
        self.mirroring(index).confirmed = None;
        if self.has_cache(index) {
            return self.start_backup_change(index, backup, naming);
        }
        self.machine(index).session.set_backup(backup, naming, None).expect("one at a time");
    }

    pub(super) fn handle_backup_set(&mut self, index: NodeIndex, backup: Backup) {
        self.mirroring(index).confirmed = Some(backup);
        self.primary(index).backup_set();
    }

    /// What a lost session leaves is offered to the store, some time later.
    pub(super) fn offer_leftovers(&mut self, index: NodeIndex) {
        let Some(Mirroring { primary, .. }) = self.life(index).mirroring.take() else { return };
        for (lock, token, Data(version)) in primary.leftovers() {
            let (lock, write) = (number(lock), Some(version));
            self.ask_store(index, StoreRequest { lock, token, write, inherited_from: None });
        }
    }
}
