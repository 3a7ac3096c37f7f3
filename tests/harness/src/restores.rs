//! What a restore must not lose (R8). The suites run these histories on a file and on etcd.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::{Etcd, Outcome, Process, Server, Shell, assert_fits, heirlock, scaled, token};

/// Whether the operator runs `record restored`.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Taken,
    Forgotten,
}

/// A server, and a place for one copy of its record.
pub struct Site {
    pub server: Server,
    pub etcd: Option<Etcd>,
    pub flags: String,
    copy: TempDir,
}

pub fn lease() -> Duration {
    scaled(Duration::from_secs(3))
}

impl Site {
    pub fn start(etcd: Option<Etcd>) -> Self {
        let place = etcd.as_ref().map(|it| format!("--etcd {} --etcd-lease 3s", it.url));
        let flags = format!("--max-lease {}ms {}", lease().as_millis(), place.unwrap_or_default());
        let server = Server::start(&flags);
        server.await_roles(&["active"]);
        Self { server, etcd, flags, copy: TempDir::new().unwrap() }
    }

    pub fn shell(&self, flags: &str) -> Shell {
        self.server.shell_with_lease(lease(), flags)
    }

    pub fn take_copy(&self) {
        match &self.etcd {
            Some(etcd) => {
                _ = etcd
                    .control(&format!("snapshot save {}/etcd", self.copy.path().display()))
                    .succeeds()
            }
            None => copy_files(self.server.state_dir.path(), self.copy.path()),
        }
    }

    pub fn put_copy_back(&mut self) {
        match &mut self.etcd {
            Some(etcd) => etcd.restore(&self.copy.path().join("etcd")),
            None => copy_files(self.copy.path(), self.server.state_dir.path()),
        }
    }

    pub fn declare(&self) -> Outcome {
        let mut command = heirlock("record restored");
        match &self.etcd {
            Some(etcd) => Process::run(command.args(["--etcd", &etcd.url])),
            None => Process::run(command.arg("--state-dir").arg(self.server.state_dir.path())),
        }
    }

    /// Returns a time before the next server's start.
    pub fn restore(&mut self, step: Step) -> Instant {
        self.server.process.end_with(Signal::KILL);
        self.put_copy_back();
        if step == Step::Taken {
            self.declare().succeeds();
        }
        let before = Instant::now();
        self.server.restart(&self.flags);
        before
    }

    pub fn restart(&mut self) {
        self.server.process.end_with(Signal::TERM).succeeds();
        self.server.restart(&self.flags);
        self.server.await_roles(&["active"]);
    }
}

fn copy_files(from: &Path, to: &Path) {
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

#[track_caller]
pub fn expect_lost_and_never_resumed(shell: &mut Shell) {
    loop {
        match shell.expect(json!({}))["event"].as_str() {
            Some("lost") => return,
            event => assert_eq!(event, Some("jeopardy")),
        }
    }
}

pub fn a_backup_named_after_the_copy(mut site: Site, step: Step) {
    let mut writer = site.shell("--node 1 --write-through");
    site.take_copy();
    writer.send("backup 2").expect(json!({"event": "backup-set"}));
    let old = writer.acquire("disk", "ex");

    let started = site.restore(step);
    expect_lost_and_never_resumed(&mut writer);
    let lost =
        |node| json!({"node": node, "state": "closed", "backup": null, "knowledge_lost": true});
    assert_fits(&site.server.rows("recovery list"), json!([lost(1), lost(0)]));

    let mut backup = site.shell("--node 2");
    backup.send(&format!("claim {} disk ex", writer.session));
    assert_eq!(backup.skip_to(json!({"event": "refused"}))["reason"], "not-backup");
    backup.send(&format!("done {}", writer.session));
    assert_eq!(backup.skip_to(json!({"event": "refused"}))["reason"], "not-backup");

    let new = backup.send("acquire disk ex").skip_to(json!({"event": "granted"}));
    assert!(started.elapsed() >= lease());
    assert!(new["suspect"] == true && token(&new) > token(&old), "{new} after {old}");

    site.restart();
    let grant = backup.send("acquire other ex").skip_to(json!({"event": "granted"}));
    assert_eq!(grant["suspect"], true);
    site.server.run("recovery acknowledge --all").succeeds();
    let grant = backup.send("acquire third ex").skip_to(json!({"event": "granted"}));
    assert_eq!(grant["suspect"], false);
    site.server.await_rows("recovery list", json!([]));
}

pub fn a_session_that_failed_after_the_copy(mut site: Site, step: Step) {
    let [mut first, mut second] =
        [1, 2].map(|it| site.shell(&format!("--node {it} --write-through")));
    first.acquire("disk", "ex");
    // The restart takes its connection, so it will not hear of its failure.
    first.process.signal(Signal::STOP);
    site.restart();
    site.server.await_rows("nodes", json!([{"state": "disconnected"}, {"state": "live"}]));
    site.take_copy();
    second.send("acquire disk ex").skip_to(json!({"event": "granted"}));
    // The grant may overtake the receipt for the failure, but this answer cannot.
    site.server.await_rows("nodes", json!([{"node": 2}]));

    if step == Step::Taken {
        second.kill();
    }
    site.restore(step);
    if step == Step::Forgotten {
        expect_lost_and_never_resumed(&mut second);
    }
    first.process.signal(Signal::CONT);
    expect_lost_and_never_resumed(&mut first);
    site.server.await_status(json!({"sessions": 0, "locks": 0}));
    site.server.process.await_log("the record was restored", 1);
}

pub fn a_running_server_is_left_alone(site: Site, complaint: &str) {
    let mut holder = site.shell("");
    site.declare().fails(1, complaint);
    assert_eq!(holder.acquire("disk", "ex")["suspect"], false);
}
