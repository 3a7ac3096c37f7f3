//! The faults. Up to three overlap, and each leaves every process running and connected.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use rustix::process::Signal;

use super::cluster::{Cluster, NODES, SHARDS_VARIABLE, Target};
use super::logs::Logs;

pub enum Fault {
    /// In order, each after its pause.
    Steps(Vec<(Duration, Action)>),
    /// This node's backup freezes, and another process takes its number. That dies, perhaps with
    /// the node, and the first wakes up.
    ReplacedBackup { node: usize, kills_it_too: bool },
    /// This node dies while the store is stopped, and its heir is harmed at work.
    FailedHeir { node: usize, harm: Harm },
}

#[derive(Clone, Copy)]
pub enum Harm {
    Kill,
    Stop,
    /// From the lock server.
    Cut,
}

#[derive(Clone, Copy)]
pub enum Action {
    Kill(Target),
    Terminate(Target),
    /// A server gets this many shards.
    Start(Target, u8),
    Stop(Target),
    Resume(Target),
    Cut(Target, Target),
    Heal,
}

impl Fault {
    pub fn draw(rng: &mut Rng, lease: Duration) -> Self {
        let (node, is_harsh) = (rng.usize(..NODES), rng.bool());
        let harms = match rng.u8(..20) {
            0 | 1 => return Self::ReplacedBackup { node, kills_it_too: is_harsh },
            2 | 3 => {
                return Self::FailedHeir {
                    node,
                    harm: [Harm::Kill, Harm::Stop, Harm::Cut][rng.usize(..3)],
                };
            }
            4..8 => 1,
            8..16 => 2,
            _ => 3,
        };
        let mut targets = Target::ALL;
        rng.shuffle(&mut targets);
        let (mut steps, mut cures) = (Vec::new(), Vec::new());
        for &target in &targets[..harms] {
            let start = Action::Start(target, rng.u8(1..=3));
            let other = rng.choice(Vec::from_iter(targets.into_iter().filter(|&it| it != target)));
            let (harm, cure) = match rng.u8(..7) {
                0 | 1 => (Action::Stop(target), Action::Resume(target)),
                2 | 3 => (Action::Cut(target, other.expect("there are others")), Action::Heal),
                // A node cannot leave cleanly without the others.
                4 if harms == 1 || !matches!(target, Target::Node(_)) => {
                    (Action::Terminate(target), start)
                }
                _ => (Action::Kill(target), start),
            };
            // A later blow falls at once, or about when the first is being recovered from.
            let is_delayed = !steps.is_empty() && rng.bool();
            steps.push((lease.mul_f32(1.5 * rng.f32()) * is_delayed.into(), harm));
            // Now and then for long enough that a node without its store gives way.
            let leases = if rng.u8(..4) == 0 { 10.0 } else { 3.0 };
            cures.push((lease.mul_f32(leases * rng.f32() / harms as f32), cure));
        }
        rng.shuffle(&mut cures);
        steps.extend(cures);
        Self::Steps(steps)
    }

    /// Returns the nodes that have lost a process, and with it their copies.
    pub fn inflict(&self, cluster: &mut Cluster, lease: Duration) -> Vec<usize> {
        let mut run = Run { cluster, killed: Vec::new() };
        match *self {
            Self::Steps(ref steps) => steps.iter().for_each(|&(pause, action)| {
                thread::sleep(pause);
                run.act(action);
            }),
            Self::ReplacedBackup { node, kills_it_too } => {
                run.replace_backup(node, kills_it_too, lease)
            }
            Self::FailedHeir { node, harm } => run.fail_heir(node, harm, lease),
        }
        run.killed
    }
}

struct Run<'a> {
    cluster: &'a mut Cluster,
    killed: Vec<usize>,
}

impl Run<'_> {
    fn act(&mut self, action: Action) {
        match action {
            Action::Kill(target) => {
                self.cluster.daemon(target).kill();
                self.killed.extend(if let Target::Node(index) = target {
                    Some(index)
                } else {
                    None
                });
            }
            Action::Terminate(target) => self.cluster.daemon(target).terminate(),
            Action::Start(target, shards) => {
                let daemon = self.cluster.daemon(target);
                daemon.command.env(SHARDS_VARIABLE, shards.to_string());
                daemon.restart();
            }
            Action::Stop(target) => self.cluster.daemon(target).signal(Signal::STOP),
            Action::Resume(target) => self.cluster.daemon(target).signal(Signal::CONT),
            Action::Cut(one, other) => self.cluster.cut(one, other),
            Action::Heal => self.cluster.heal(),
        }
    }

    /// With the third node gone, the replacement is the only backup to be had.
    fn replace_backup(&mut self, node: usize, kills_it_too: bool, lease: Duration) {
        let Some(backup) = self.cluster.backups()[node] else { return };
        let third = (0..NODES).find(|&it| it != node && it != backup).expect("there are three");
        let [primary, frozen, third] = [node, backup, third].map(Target::Node);
        let mut logs = Logs::from_now();
        [Action::Terminate(third), Action::Stop(frozen)].into_iter().for_each(|it| self.act(it));
        logs.skip();
        let mut replacement = self.cluster.start_replacement(backup);
        await_at_most(10 * lease, || logs.new_in(primary).contains("mirroring"));
        thread::sleep(lease / 2);
        if kills_it_too {
            self.act(Action::Kill(primary));
        }
        replacement.kill();
        self.killed.push(backup);
        [Action::Resume(frozen), Action::Start(third, 1)].into_iter().for_each(|it| self.act(it));
        if kills_it_too {
            self.act(Action::Start(primary, 1));
        }
    }

    fn fail_heir(&mut self, node: usize, harm: Harm, lease: Duration) {
        let Some(heir) = self.cluster.backups()[node].map(Target::Node) else { return };
        let (primary, logs) = (Target::Node(node), Logs::from_now());
        [Action::Stop(Target::Store), Action::Kill(primary)]
            .into_iter()
            .for_each(|it| self.act(it));
        await_at_most(4 * lease, || logs.new_in(heir).contains("inherited the locks"));
        let harm = match harm {
            Harm::Kill => Action::Kill(heir),
            Harm::Stop => Action::Stop(heir),
            Harm::Cut => Action::Cut(heir, Target::Server),
        };
        self.act(harm);
        // So that what the heir had sent is stored, and it cannot say so.
        self.act(Action::Resume(Target::Store));
        thread::sleep(2 * lease);
        self.act(match harm {
            Action::Kill(_) => Action::Start(heir, 1),
            Action::Stop(_) => Action::Resume(heir),
            _ => Action::Heal,
        });
        self.act(Action::Start(primary, 1));
    }
}

/// For the best moment to strike, which need not come. The counts of rare paths say how often it did.
fn await_at_most(limit: Duration, has_come: impl Fn() -> bool) {
    let give_up_at = Instant::now() + limit;
    while !has_come() && Instant::now() < give_up_at {
        thread::sleep(Duration::from_millis(5));
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = match *self {
            Self::Steps(ref steps) => steps,
            Self::ReplacedBackup { node, kills_it_too } => {
                let ending = if kills_it_too { "both" } else { "the replacement" };
                return write!(f, "replace the backup of node-{}, and kill {ending}", node + 1);
            }
            Self::FailedHeir { node, harm } => {
                let verb = ["kill", "stop", "cut off"][harm as usize];
                return write!(f, "kill node-{}, and {verb} its heir at work", node + 1);
            }
        };
        for (place, &(pause, action)) in steps.iter().enumerate() {
            if place > 0 {
                write!(f, ", +{}ms ", pause.as_millis())?;
            }
            match action {
                Action::Kill(it) => write!(f, "kill {}", it.name()),
                Action::Terminate(it) => write!(f, "terminate {}", it.name()),
                Action::Start(Target::Server, shards) => write!(f, "start {shards}-shard server"),
                Action::Start(it, _) => write!(f, "start {}", it.name()),
                Action::Stop(it) => write!(f, "stop {}", it.name()),
                Action::Resume(it) => write!(f, "resume {}", it.name()),
                Action::Cut(one, other) => write!(f, "cut {} from {}", one.name(), other.name()),
                Action::Heal => write!(f, "heal"),
            }?;
        }
        Ok(())
    }
}
