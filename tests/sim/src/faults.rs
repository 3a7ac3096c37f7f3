//! What goes wrong, and how it is put right.

use std::time::Duration;

use heirlock::internals::client::core::Line;
use heirlock::internals::wire::Route;
use heirlock::internals::wire::operator::Query;

use crate::cluster::{Alarm, Cluster, NodeIndex, Phase, node_at};
use crate::scenario::{Protection, pick};
use crate::world::{ClientId, Host, Way};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It fails no session, or only the one that it picks.
    Gentle,
    Harsh,
    Etcd,
    Restore,
    Standby,
}

table! {
    Fault: Kind,
    CrashNode: Kind::Harsh,
    /// A node and its backup, at one instant.
    CrashPair: Kind::Harsh,
    /// A backup freezes and is replaced. The replacement dies with the primary, and the first wakes.
    ReplaceBackup: Kind::Harsh,
    /// Whichever node holds an inherited lock.
    CrashHeir: Kind::Harsh,
    /// A node and the server, at one instant.
    CrashWithServer: Kind::Gentle,
    CrashServer: Kind::Gentle,
    /// The server, soon after the next change to a recovery in the record.
    CrashServerInRecovery: Kind::Gentle,
    StopServer: Kind::Gentle,
    /// A node crashes, and the server is stopped before it has noticed.
    CrashAndStopServer: Kind::Gentle,
    /// The saved table is damaged before the next start.
    StopAndDamage: Kind::Gentle,
    /// A node crashes, and an operator vouches for it.
    Fence: Kind::Harsh,
    PauseNode: Kind::Gentle,
    PauseThread: Kind::Gentle,
    PauseServer: Kind::Gentle,
    /// A connection breaks, and both ends hear of it.
    Reset: Kind::Gentle,
    /// A connection breaks, and one end or neither hears of it.
    SilentReset: Kind::Harsh,
    ResetLookout: Kind::Etcd,
    /// One way or both.
    Partition: Kind::Harsh,
    StallDisk: Kind::Gentle,
    FailDisk: Kind::Gentle,
    Abandon: Kind::Gentle,
    Leave: Kind::Harsh,
    Evict: Kind::Harsh,
    /// An operator closes a recovery or acknowledges a loss.
    Operator: Kind::Harsh,
    /// The active server loses etcd, and keeps its clients.
    CutOffFromEtcd: Kind::Etcd,
    /// Its key goes as well, so a successor starts while it still serves.
    Depose: Kind::Etcd,
    /// It is deposed, and each node can reach only one of the servers.
    SplitClients: Kind::Etcd,
    /// A planned move to the other server, which is called off after a while.
    Move: Kind::Etcd,
    CutServers: Kind::Standby,
    /// That, and the active server loses etcd as well.
    Isolate: Kind::Standby,
    ResetStandbyLink: Kind::Standby,
    CrashStandby: Kind::Standby,
    PauseStandby: Kind::Standby,
    /// The wall clock is set, forwards or back.
    SetClock: Kind::Gentle,
    /// An old copy of the record is put back, and declared.
    Restore: Kind::Restore,
    /// It is not declared, and a client that has seen more comes back first.
    ForgetRestore: Kind::Restore,
}

impl Fault {
    fn fails_a_node(self) -> bool {
        matches!(
            self,
            Self::CrashNode
                | Self::CrashWithServer
                | Self::CrashAndStopServer
                | Self::PauseNode
                | Self::Abandon
        )
    }
}

/// A later step of a fault.
pub enum FaultStep {
    Cut(ClientId, Way),
    CrashServer,
    WakeBackup {
        primary: NodeIndex,
        backup: NodeIndex,
    },
    StartServer,
    /// Once it has stopped; perhaps with a damaged table.
    RestartServer {
        damages: bool,
    },
    JoinServers,
    CallMoveOff,
    Heal(ClientId, Way),
    HealHost(ClientId, Host),
    MendDisk,
    PutBack {
        is_declared: bool,
    },
    /// The operator declares a forgotten restore, if no server has noticed it by now.
    RememberRestore,
}

impl Cluster {
    pub fn schedule_fault(&mut self) {
        let delay = self.world.delay(3 * self.scenario.lease);
        self.world.set_alarm(delay, Alarm::Fault);
    }

    pub fn cause_fault(&mut self) {
        if self.phase != Phase::Busy {
            return;
        }
        self.schedule_fault();
        let fault = pick(&mut self.world.random, &self.scenario.faults);
        let index = self.world.random.usize(..self.nodes.len());
        let Some(client) = self.nodes[index].life.as_ref().map(|life| life.client) else { return };
        if self.scenario.gentle && fault.fails_a_node() {
            // The one failure is saved for a node that has something to lose.
            if !self.has_dirty_data(index) {
                return;
            }
            self.scenario.faults.retain(|fault| !fault.fails_a_node());
            self.scenario.faults.push(Fault::Reset);
        }
        let lease = self.scenario.lease;
        // A backup that is its own node is timely only if it is back soon.
        let longest = if self.scenario.gentle { 2 * lease } else { 4 * lease };
        let (span, silent) =
            (longest.mul_f64(self.world.random.f64().powi(2)), self.world.random.bool());
        let threads: Vec<_> = self.world.threads().chain([Route::Control]).collect();
        let route = pick(&mut self.world.random, &threads);
        let is_up = self.world.shards().next().is_some();
        let evict = |fenced| Query::Evict { node: node_at(index), fenced };
        match fault {
            Fault::CrashNode => self.crash(index, silent, span),
            Fault::CrashPair => {
                self.crash(index, silent, span);
                if let Protection::Mirror(backup) = self.nodes[index].spec.protection {
                    self.crash(backup as NodeIndex - 1, silent, span / 2);
                }
            }
            Fault::ReplaceBackup => {
                if let Protection::Mirror(backup) = self.nodes[index].spec.protection {
                    let backup = backup as NodeIndex - 1;
                    self.swap_process(backup, silent);
                    self.step_after(2 * lease, FaultStep::WakeBackup { primary: index, backup });
                }
            }
            Fault::CrashHeir => self.crash_next_heir = true,
            Fault::CrashWithServer => {
                self.crash(index, silent, span);
                self.bounce_server(silent);
            }
            Fault::CrashServer => self.bounce_server(silent),
            Fault::CrashServerInRecovery => {
                self.awaited_change = Some(self.world.disk.record.recoveries.clone());
            }
            Fault::StopServer | Fault::CrashAndStopServer | Fault::StopAndDamage => {
                if fault == Fault::CrashAndStopServer {
                    self.crash(index, silent, span);
                }
                self.world.stop_server();
                self.continue_fault(FaultStep::RestartServer {
                    damages: fault == Fault::StopAndDamage,
                });
            }
            Fault::Move => {
                self.world.move_space(true);
                self.step_after(span, FaultStep::CallMoveOff);
            }
            Fault::CutServers | Fault::Isolate => {
                self.world.cut_servers(true);
                self.step_after(span, FaultStep::JoinServers);
                if fault == Fault::Isolate {
                    self.world.cut_off_from_etcd(span);
                }
            }
            Fault::ResetStandbyLink => self.world.reset_standby_link(silent),
            Fault::CrashStandby => {
                self.world.crash_standby(silent);
                self.start_server_soon();
            }
            Fault::PauseStandby => self.world.pause_standby(span, |&it| silent || it == route),
            Fault::Fence => {
                self.crash(index, silent, span);
                self.world.order(Route::Control, evict(true));
            }
            Fault::PauseNode => self.world.pause_client(client, span),
            Fault::PauseThread if is_up => self.world.pause_thread(route, span),
            Fault::PauseServer => {
                self.world.threads().for_each(|it| self.world.pause_thread(it, span))
            }
            Fault::Reset => self.world.reset(client, route, &[Way::Up, Way::Down]),
            Fault::SilentReset => {
                let told = pick(&mut self.world.random, &[&[][..], &[Way::Up], &[Way::Down]]);
                self.world.reset(client, route, told);
            }
            Fault::ResetLookout => {
                let told = if silent { &[][..] } else { &[Way::Up, Way::Down] };
                self.world.reset(client, Line::Lookout, told);
            }
            Fault::Partition => {
                let ways = [&[Way::Up][..], &[Way::Down], &[Way::Up, Way::Down]];
                for &way in pick(&mut self.world.random, &ways) {
                    // Each way has its own times, so an answer may get through long after it was sent.
                    let start = (lease / 4).mul_f64(self.world.random.f64());
                    let end = start + pick(&mut self.world.random, &[lease / 4, span, 2 * lease]);
                    self.step_after(start, FaultStep::Cut(client, way));
                    self.step_after(end, FaultStep::Heal(client, way));
                }
            }
            Fault::StallDisk => {
                self.world.note(format_args!("the disk stalls for {:?}", 3 * span));
                // A write that is waiting sleeps until the end of the longer stall.
                let until = &mut self.world.disk.stalled_until;
                *until = (self.world.now + 3 * span).max(*until);
            }
            Fault::FailDisk => {
                self.world.note(format_args!("the disk fails for {span:?}"));
                self.world.disk.failing = true;
                self.step_after(span, FaultStep::MendDisk);
            }
            Fault::Abandon => self.abandon(index),
            Fault::Leave => self.leave(index),
            Fault::Evict => _ = self.world.order(Route::Control, evict(false)),
            Fault::Operator => self.operate(silent),
            Fault::CutOffFromEtcd => self.world.cut_off_from_etcd(span),
            Fault::Depose | Fault::SplitClients => {
                self.world.cut_off_from_etcd(longest);
                self.world.depose();
                let clients = Vec::from_iter(self.lives().map(|life| life.client));
                for client in clients.into_iter().filter(|_| fault == Fault::SplitClients) {
                    let host = self.world.random.usize(self.world.hosts());
                    self.world.partition_from(client, host, true);
                    self.step_after(lease + span, FaultStep::HealHost(client, host));
                }
            }
            Fault::SetClock => self.world.setup.wall_nanos = self.world.random.u64(..1 << 40),
            Fault::Restore | Fault::ForgetRestore => {
                self.copy_record();
                self.step_after(span, FaultStep::PutBack { is_declared: fault == Fault::Restore });
            }
            Fault::PauseThread => {}
        }
    }

    /// Acknowledges every reported loss, and perhaps closes every recovery.
    pub fn operate(&mut self, closes: bool) {
        for recovery in self.world.disk.record.recoveries.clone() {
            if recovery.lost {
                self.acknowledge_loss(recovery.session);
            }
            if closes {
                self.close_recovery(recovery.session);
            }
        }
    }

    pub fn continue_fault(&mut self, step: FaultStep) {
        match step {
            FaultStep::Cut(client, way) => self.world.partition(client, way, true),
            FaultStep::Heal(client, way) => self.world.partition(client, way, false),
            FaultStep::HealHost(client, host) => self.world.partition_from(client, host, false),
            FaultStep::CrashServer if self.phase == Phase::Busy => self.bounce_server(false),
            FaultStep::WakeBackup { primary, backup } if self.phase == Phase::Busy => {
                self.swap_process(backup, false);
                self.crash(primary, false, self.scenario.lease);
            }
            FaultStep::CrashServer | FaultStep::WakeBackup { .. } => {}
            FaultStep::CallMoveOff => self.world.move_space(false),
            FaultStep::JoinServers => self.world.cut_servers(false),
            FaultStep::RestartServer { .. } if self.world.is_stopping() => {
                self.step_after(self.scenario.lease / 16, step);
            }
            FaultStep::RestartServer { damages } => {
                if damages {
                    self.world.damage_saved_tables();
                }
                self.start_server_soon();
            }
            FaultStep::MendDisk => self.world.disk.failing = false,
            FaultStep::PutBack { is_declared } => self.restore(is_declared),
            FaultStep::RememberRestore => self.remember_restore(),
            FaultStep::StartServer if self.world.disk.failing => {
                self.step_after(self.scenario.lease / 4, FaultStep::StartServer);
            }
            FaultStep::StartServer if self.world.lacks_a_server() => {
                self.world.setup.shards = self.world.random.usize(1..=3);
                self.world.start_server();
            }
            FaultStep::StartServer => {}
        }
    }

    /// Call it whenever the record may have changed.
    pub fn ambush_server(&mut self) {
        let Self { awaited_change, world, .. } = self;
        let Some(seen) = awaited_change else { return };
        if *seen != world.disk.record.recoveries {
            seen.clone_from(&world.disk.record.recoveries);
            if !seen.is_empty() && world.random.bool() {
                *awaited_change = None;
                let delay = self.world.delay(self.scenario.lease / 4);
                self.step_after(delay, FaultStep::CrashServer);
            }
        }
    }

    pub fn step_after(&mut self, delay: Duration, step: FaultStep) {
        self.world.set_alarm(delay, Alarm::FaultStep(step));
    }

    fn bounce_server(&mut self, silent: bool) {
        self.world.crash_server(silent);
        self.start_server_soon();
    }

    pub fn start_server_soon(&mut self) {
        let longest = pick(&mut self.world.random, &[Duration::ZERO, 2 * self.scenario.lease]);
        let downtime = self.world.delay(longest);
        self.step_after(downtime, FaultStep::StartServer);
    }
}
