//! Spaces over several servers. The etcd lease outlasts every test, so nothing has waited for it.

mod catalog;
mod moves;
mod spread;

use heirlock_harness::{Etcd, Server, Shell, assert_fits, eventually, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

const SERVERS_KEY: &str = "/heirlock/directory/servers/";

/// Returns once all are in the directory. The first has `default`.
fn start<const N: usize>(etcd: &Etcd, flags: &str) -> [Server; N] {
    let servers = [(); N].map(|()| etcd.server(flags));
    wait_until("every server to be listed", || directory(etcd).len() == 2 * N);
    servers
}

/// Each server's key, and then its addresses.
fn directory(etcd: &Etcd) -> Vec<String> {
    etcd.control(&format!("get --prefix {SERVERS_KEY}")).succeeds().lines
}

/// Spares a test the wait for it.
fn end_lease_of(server: &Server, etcd: &Etcd) {
    let lines = directory(etcd);
    let entry = lines.chunks(2).find(|it| it[1].contains(&name(server))).expect("it is listed");
    etcd.control(&format!("lease revoke {}", &entry[0][SERVERS_KEY.len()..])).succeeds();
}

/// What rows call it.
fn name(server: &Server) -> String {
    format!("tcp://{}", server.listeners.tcp)
}

/// Waits until a space has a server, and a row like this.
#[track_caller]
fn await_row(through: &Server, space: &str, is_fit: impl Fn(&Value) -> bool) -> Value {
    eventually(|| {
        let rows = through.rows("space list");
        let row = rows.as_array().unwrap().iter().find(|it| it["space"] == space);
        row.filter(|it| !it["server"].is_null() && is_fit(it)).cloned().ok_or(rows.to_string())
    })
}

#[track_caller]
fn row(through: &Server, space: &str) -> Value {
    await_row(through, space, |_| true)
}

/// A session with one lock. It is stopped, so no restatement can stand in for the table.
struct Holder {
    space: &'static str,
    shell: Shell,
    grant: Value,
}

impl Holder {
    fn start(through: &Server, space: &'static str) -> Self {
        let mut shell = through.shell(&format!("--space {space} --node 1"));
        let grant = shell.acquire("disk", "ex");
        shell.process.signal(Signal::STOP);
        Self { space, shell, grant }
    }

    #[track_caller]
    fn assert_kept_with_no_grace(&self, through: &Server) {
        let status = through.rows(&format!("status --space {}", self.space));
        assert_fits(
            &status,
            json!([{"grace": false, "sessions": 1, "locks": 1, "knowledge_lost": 0}]),
        );
    }

    /// It finds its server, and has the same hold.
    #[track_caller]
    fn resume(&mut self, through: &Server) {
        self.shell.process.signal(Signal::CONT);
        let granted = json!({"event": "granted", "lock": "other", "suspect": false});
        self.shell.send("acquire other ex").skip_to(granted);
        let holders = json!([{"holders": [{"node": 1, "token": self.grant["token"]}]}]);
        through.await_rows(&format!("locks disk --space {}", self.space), holders);
    }
}
