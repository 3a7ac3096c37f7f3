//! With `--replicate`, a node fails at each fault, and its recovery shows what the servers still know.

use heirlock_harness::{Shell, fits, token, wait_for, wait_until};
use serde_json::json;

use super::history::Episode;
use super::servers::Servers;

const NODE: u32 = 51;
const BACKUP: u32 = 52;
const LOCK: &str = "dirty";

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// Its recovery is open throughout the fault.
    FailsBefore,
    /// It is killed just before the fault, and fails during it or after.
    DiesWith,
}

/// Both nodes are on the drill's own host, which no partition cuts off.
pub struct Casualty {
    node: Shell,
    backup: Shell,
    token: u64,
}

impl Casualty {
    /// The node is dead on return, and its lease may still run.
    pub fn start(servers: &Servers, fate: Fate) -> Self {
        let shell = |flags: String| {
            let words = format!("shell --json --server {} {flags}", servers.urls());
            Shell::start(&mut servers.binary.command(&words))
        };
        let mut backup = shell(format!("--node {BACKUP} --lease 5s"));
        let mut node = shell(format!("--node {NODE} --backup {BACKUP} --lease 1s"));
        let token = token(&node.acquire(LOCK, "ex"));
        if fate == Fate::FailsBefore {
            node.send("abandon");
            backup.skip_to(json!({"event": "node-failed", "session": node.session}));
        }
        node.kill();
        Self { node, backup, token }
    }

    /// Sees the recovery through, and notes what it was like.
    pub fn recover(mut self, servers: &Servers, episode: &mut Episode) {
        let session = &self.node.session;
        let recovery = || {
            let rows = servers.rows(&servers.urls(), "recovery list");
            rows.as_array()?.iter().find(|row| row["session"] == *session).cloned()
        };
        let row = wait_for("the node's recovery", recovery);
        episode.blind = row["blind"] == true;
        episode.lost_knowledge = row["knowledge_lost"] == true;
        if row["state"] == "open" {
            let claim = self
                .backup
                .send(&format!("claim {session} {LOCK} ex"))
                .skip_to(json!({"lock": LOCK}));
            assert!(claim["event"] == "granted" && token(&claim) > self.token, "{claim} for {row}");
            episode.blind |= claim["unverified"] == true;
            self.backup.send(&format!("release {LOCK} settled")).send(&format!("done {session}"));
        } else {
            // A blind recovery holds back every grant, so the fault has lasted for all of its period.
            episode.blind = true;
            for order in ["recovery acknowledge --all", "marks clear --all"] {
                servers.rows(&servers.urls(), order);
            }
        }
        self.backup.process.finish().succeeds();
        wait_until("the recovery to leave nothing behind", || {
            let clean = json!({"open_recoveries": 0, "marks": 0, "knowledge_lost": 0});
            fits(&servers.status(&servers.urls()), &clean)
        });
    }
}
