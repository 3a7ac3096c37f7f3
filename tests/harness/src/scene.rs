//! A table with one of everything. Its clients stay stopped until the successor has been seen to
//! have it, so no restatement can stand in for it.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Server, Shell, assert_fits, token};

/// For every server that the scene passes through.
pub const FLAGS: &str = "--recovery-period unlimited";
/// Neither the order of their numbers, nor that in which they join or resume.
const QUEUE: [u32; 3] = [4, 5, 3];

pub struct Scene {
    holder: Shell,
    backup: Shell,
    /// Nodes 3 to 5.
    waiters: [Shell; 3],
    failed: Shell,
    locks: Vec<Value>,
    last_token: u64,
    key: String,
}

impl Scene {
    /// `key` is the flag that clients need, if any.
    pub fn set(server: &Server, key: &str) -> Self {
        let shell = |flags: &str| server.shell(&format!("{flags} {key}"));
        let (mut holder, mut backup) = (shell("--node 1"), shell("--node 2"));
        for (number, mode) in (0..20).zip(["ex", "pw", "pr", "cw", "cr"].into_iter().cycle()) {
            holder.acquire(&format!("held/{number}"), mode);
        }
        backup.acquire("held/2", "pr");
        holder.acquire("value", "ex");
        holder.send("downgrade value pr value=c0ffee").expect(json!({"event": "downgraded"}));

        holder.acquire("queue", "ex");
        let mut waiters = [3, 4, 5].map(|node| shell(&format!("--node {node}")));
        for (count, node) in (1..).zip(QUEUE) {
            waiters[node as usize - 3].send("acquire queue ex");
            server.await_rows(&format!("locks queue {key}"), json!([{"waiter_count": count}]));
        }

        let mut absent = shell("--node 6 --write-through");
        absent.acquire("absent", "ex");
        absent.kill();

        let mut marker = shell("--node 7");
        marker.acquire("marked", "ex");
        marker.send("abandon").expect(json!({"event": "lost"}));
        let mut failed = shell("--node 8 --backup 2");
        ["orphan", "inherited"].iter().for_each(|lock| _ = failed.acquire(lock, "ex"));
        failed.send("abandon");
        backup.expect_failure_of(&failed);
        let last_token = token(&backup.claim(&failed, "inherited"));
        server.await_rows(&format!("recovery list {key}"), recoveries());

        let locks = locks_of(server, key);
        let scene = Self { holder, backup, waiters, failed, locks, last_token, key: key.into() };
        scene.signal(Signal::STOP);
        scene
    }

    /// The server has all of it, and grants the rest. It leaves everything as it was.
    pub fn assert_passed_to(&self, server: &Server) {
        let key = &self.key;
        let status = json!([{"grace": false, "sessions": 6, "knowledge_lost": 0}]);
        assert_fits(&server.rows(&format!("status {key}")), status);
        assert_eq!(locks_of(server, key), self.locks);
        server.await_rows(&format!("recovery list {key}"), recoveries());

        let mut newcomer = server.shell(key);
        let free = newcomer.acquire("free", "ex");
        assert_fits(&free, json!({"unrecovered": false, "suspect": false}));
        assert!(token(&free) > self.last_token);
        assert_fits(
            &newcomer.acquire("marked", "ex"),
            json!({"unrecovered": true, "suspect": false}),
        );
        for lock in ["held/0", "absent", "orphan", "inherited"] {
            newcomer.send(&format!("acquire {lock} ex nowait")).expect_refusal(lock, "would-block");
        }
        let value = newcomer.send("acquire value pr value").expect(json!({"event": "granted"}));
        assert_eq!(value["value"], format!("{:0<64}", "c0ffee"));
        newcomer.process.finish().succeeds();
    }

    /// The clients wake up, and go on as if nothing had happened.
    pub fn play_out(mut self, server: &Server) {
        self.signal(Signal::CONT);
        let (backup, session) = (&mut self.backup, &self.failed.session);
        let claim =
            backup.send(&format!("claim {session} orphan ex")).skip_to(json!({"lock": "orphan"}));
        assert_fits(&claim, json!({"event": "granted", "inherited": true, "unverified": false}));
        let claim =
            backup.send(&format!("claim {session} other ex")).skip_to(json!({"lock": "other"}));
        assert_fits(&claim, json!({"event": "refused", "reason": "not-held"}));
        backup.send("release orphan settled").send("release inherited settled");
        backup.send(&format!("done {session}"));
        server.await_rows(&format!("recovery list {}", self.key), json!([{"node": 7}]));

        self.holder.send("release queue");
        for node in QUEUE {
            let waiter = &mut self.waiters[node as usize - 3];
            let next = token(&waiter.skip_to(json!({"event": "granted", "lock": "queue"})));
            assert!(next > std::mem::replace(&mut self.last_token, next));
            waiter.send("release queue");
        }
        self.holder.process.finish().succeeds();
    }

    fn signal(&self, signal: Signal) {
        let shells = self.waiters.iter().chain([&self.holder, &self.backup]);
        shells.for_each(|shell| shell.process.signal(signal));
    }
}

fn recoveries() -> Value {
    json!([
        {"node": 7, "state": "closed", "recorded": true, "knowledge_lost": false},
        {"node": 8, "state": "open", "recorded": true, "knowledge_lost": false, "blind": false},
    ])
}

/// All that `locks` says, but for what a successor may change, or learns when a client is back.
fn locks_of(server: &Server, key: &str) -> Vec<Value> {
    let Value::Array(mut rows) = server.rows(&format!("locks {key}")) else { unreachable!() };
    for row in &mut rows {
        ["shard", "name"].iter().for_each(|passing| _ = row[passing].take());
        for list in ["holders", "waiters"] {
            for it in row[list].as_array_mut().unwrap() {
                let passing = ["held_ms", "waited_ms", "recalled", "address"];
                passing.iter().for_each(|member| _ = it[member].take());
            }
        }
        row["holders"].as_array_mut().unwrap().sort_by_key(token);
    }
    rows.sort_by_key(|row| row["lock"].to_string());
    rows
}
