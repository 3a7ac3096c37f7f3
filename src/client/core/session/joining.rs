//! How long a session tries to join, and what it says when it gives up (S5).

use std::time::Duration;

use crate::client::Error;
use crate::model::{Address, NodeId, Time};

/// Added to a rival's lease, for its failure to be declared and recorded.
const RIVAL_SLACK: Duration = Duration::from_secs(1);
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(5);
/// Servers whose last failure it remembers.
const EXCUSES_MAX: usize = 4;

pub struct Joining {
    /// None if the host has named none.
    timeout: Option<Duration>,
    deadline: Time,
    /// The host has a timer of its own until then, which the default must not cut short.
    hosts_deadline: Time,
    /// The deadline is the end of the lease of another session of this node.
    has_rival: bool,
    /// Why each server was last given up, the latest last. No address stands for the look-ups.
    excuses: Vec<(Option<Address>, String)>,
}

impl Joining {
    pub fn new(timeout: Option<Duration>, now: Time) -> Self {
        let deadline = now + timeout.unwrap_or(TIMEOUT_DEFAULT);
        Self { timeout, deadline, hosts_deadline: Time(0), has_rival: false, excuses: Vec::new() }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(TIMEOUT_DEFAULT)
    }

    pub fn deadline(&self) -> Time {
        if self.has_rival { self.deadline } else { self.deadline.max(self.hosts_deadline) }
    }

    pub fn outlast(&mut self, hosts_timer: Time) {
        if self.timeout.is_none() {
            self.hosts_deadline = hosts_timer + RIVAL_SLACK;
        }
    }

    pub fn restart(&mut self, now: Time) {
        (self.deadline, self.has_rival) = (now + self.timeout(), false);
    }

    pub fn give_up(&mut self, now: Time) {
        (self.deadline, self.hosts_deadline) = (now, now);
    }

    /// Only a rival that seems alive for a whole lease, with no break, is one.
    pub fn handle_node_in_use(&mut self, patience: Duration, now: Time) {
        if patience.is_zero() {
            self.restart(now);
        } else if !self.has_rival {
            (self.deadline, self.has_rival) = (now + (patience + RIVAL_SLACK), true);
        }
    }

    pub fn handle_failure(&mut self, server: Option<Address>, cause: &str, now: Time) {
        if self.has_rival {
            self.restart(now);
        }
        self.excuses.retain(|it| it.0.is_some() && it.0 != server);
        let prefix = server.map(|it| format!("{it}: ")).filter(|it| !cause.starts_with(it));
        self.excuses.push((server, prefix.unwrap_or_default() + cause));
        self.excuses.drain(..self.excuses.len().saturating_sub(EXCUSES_MAX));
    }

    pub fn forget_failures(&mut self) {
        self.excuses.clear();
    }

    pub fn excuses(&self) -> String {
        match self.excuses.is_empty() {
            true => "no answer".into(),
            false => Vec::from_iter(self.excuses.iter().map(|it| it.1.as_str())).join("; "),
        }
    }

    pub fn error(&self, node: Option<NodeId>) -> Error {
        match node {
            Some(node) if self.has_rival => Error::NodeInUse(node),
            _ => Error::Unreachable(self.excuses()),
        }
    }
}
