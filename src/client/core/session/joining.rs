//! How long a session tries to join, and what it says when it gives up (S5).

use std::time::Duration;

use crate::client::Error;
use crate::model::{NodeId, Time};

/// Added to a rival's lease, for its failure to be declared and recorded.
const RIVAL_SLACK: Duration = Duration::from_secs(1);

pub struct Joining {
    timeout: Duration,
    deadline: Time,
    /// The deadline is the end of the lease of another session of this node.
    has_rival: bool,
    last_failure: String,
}

impl Joining {
    pub fn new(timeout: Duration, now: Time) -> Self {
        Self {
            timeout,
            deadline: now + timeout,
            has_rival: false,
            last_failure: "no answer".into(),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    pub fn restart(&mut self, now: Time) {
        (self.deadline, self.has_rival) = (now + self.timeout, false);
    }

    pub fn give_up(&mut self, now: Time) {
        self.deadline = now;
    }

    /// Only a rival that seems alive for a whole lease, with no break, is one.
    pub fn handle_node_in_use(&mut self, patience: Duration, now: Time) {
        if patience.is_zero() {
            self.restart(now);
        } else if !self.has_rival {
            (self.deadline, self.has_rival) = (now + (patience + RIVAL_SLACK), true);
        }
    }

    pub fn handle_failure(&mut self, cause: &str, now: Time) {
        if self.has_rival {
            self.restart(now);
        }
        cause.clone_into(&mut self.last_failure);
    }

    pub fn error(&self, node: Option<NodeId>) -> Error {
        match node {
            Some(node) if self.has_rival => Error::NodeInUse(node),
            _ => Error::Unreachable(self.last_failure.clone()),
        }
    }
}
