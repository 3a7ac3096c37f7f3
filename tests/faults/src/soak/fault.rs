//! The faults. None may cost an acknowledged write, so none strikes two nodes.

use std::time::Duration;
use std::{fmt, thread};

use fastrand::Rng;
use rustix::process::Signal;

use super::cluster::{Cluster, NODES, SHARDS_VARIABLE};
use crate::daemon::Daemon;

/// Steps in order, each after its pause. They leave every process running.
pub struct Fault(Vec<(Duration, Action, Target)>);

#[derive(Clone, Copy)]
enum Target {
    Server,
    Node(usize),
}

#[derive(Clone, Copy)]
enum Action {
    Kill,
    Terminate,
    Start,
    /// The server, with this many shards.
    StartSharded(u8),
    Stop,
    Resume,
}

impl Fault {
    pub fn draw(rng: &mut Rng, lease: Duration) -> Self {
        let node = Target::Node(rng.usize(..NODES));
        let mut targets = match rng.u8(..10) {
            0..5 => vec![node],
            5..7 => vec![Target::Server],
            _ => vec![node, Target::Server],
        };
        rng.shuffle(&mut targets);
        // A node cannot leave cleanly without the server.
        let kinds = if targets.len() == 1 { 5 } else { 4 };
        let (mut steps, mut cures) = (Vec::new(), Vec::new());
        for target in targets {
            let start = match target {
                Target::Server => Action::StartSharded(rng.u8(1..=3)),
                Target::Node(_) => Action::Start,
            };
            let (harm, cure) = match rng.u8(..kinds) {
                0 | 1 => (Action::Kill, start),
                2 | 3 => (Action::Stop, Action::Resume),
                _ => (Action::Terminate, start),
            };
            // A second blow falls at once, or about when the first is being recovered from.
            let is_delayed = !steps.is_empty() && rng.bool();
            let pause = if is_delayed { lease.mul_f32(1.5 * rng.f32()) } else { Duration::ZERO };
            steps.push((pause, harm, target));
            cures.push((lease.mul_f32(3.0 * rng.f32()), cure, target));
        }
        rng.shuffle(&mut cures);
        steps.extend(cures);
        Self(steps)
    }

    pub fn inflict(&self, cluster: &mut Cluster) {
        for &(pause, action, target) in &self.0 {
            thread::sleep(pause);
            let daemon: &mut Daemon = match target {
                Target::Server => &mut cluster.server,
                Target::Node(index) => &mut cluster.nodes[index],
            };
            match action {
                Action::Kill => daemon.kill(),
                Action::Terminate => daemon.terminate(),
                Action::Start => daemon.restart(),
                Action::StartSharded(shards) => {
                    daemon.command.env(SHARDS_VARIABLE, shards.to_string());
                    daemon.restart();
                }
                Action::Stop => daemon.signal(Signal::STOP),
                Action::Resume => daemon.signal(Signal::CONT),
            }
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (place, (pause, action, target)) in self.0.iter().enumerate() {
            if place > 0 {
                write!(f, ", +{}ms ", pause.as_millis())?;
            }
            let verb = match action {
                Action::Kill => "kill",
                Action::Terminate => "terminate",
                Action::Start => "start",
                Action::StartSharded(shards) => &format!("start {shards}-shard"),
                Action::Stop => "stop",
                Action::Resume => "resume",
            };
            match target {
                Target::Server => write!(f, "{verb} server"),
                Target::Node(index) => write!(f, "{verb} node {}", index + 1),
            }?;
        }
        Ok(())
    }
}
