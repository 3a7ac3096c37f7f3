//! What becomes of spaces when their server is started again.

use heirlock_harness::{Process, assert_fits, heirlock, token};
use rustix::process::Signal;
use serde_json::json;

use super::server_with_blue;

fn spaces_settings_and_holds_survive(signal: Signal) {
    let mut server = server_with_blue("--max-locks 10");
    for words in ["set blue --recovery-scope shard", "create gone", "delete gone"] {
        server.run(&format!("space {words}")).succeeds();
    }
    let mut holders = ["default", "blue"].map(|space| {
        let mut shell = server.shell(&format!("--node 1 --space {space}"));
        let grant = shell.acquire("disk", "ex");
        (space, shell, grant)
    });
    server.process.end_with(signal);
    server.restart("");

    let settings = json!({"max_locks": 10, "recovery_scope": "shard"});
    let spaces = json!([{"space": "blue", "settings": settings}, {"space": "default"}]);
    assert_fits(&server.rows("space list"), spaces);
    for (space, shell, grant) in &mut holders {
        let held = json!([{"grace": false, "holders": [{"node": 1, "token": grant["token"]}]}]);
        server.await_rows(&format!("locks disk --space {space}"), held);
        shell.release("disk");
        let next = shell.acquire("disk", "ex");
        assert_fits(&next, json!({"suspect": false, "unrecovered": false}));
        assert!(token(&next) > token(grant));
    }
}

#[test]
fn they_survive_a_crash() {
    spaces_settings_and_holds_survive(Signal::KILL);
}

#[test]
fn they_survive_a_planned_stop() {
    spaces_settings_and_holds_survive(Signal::TERM);
}

#[test]
fn a_grace_and_lost_knowledge_stay_in_their_space() {
    let mut server = server_with_blue("");
    server.run("space create red").succeeds();
    let mut primary = server.shell("--space blue --node 1 --backup 2");
    primary.acquire("disk", "ex");
    server.process.end_with(Signal::KILL);
    primary.kill();
    server.restart("");

    let mut others = ["default", "red"].map(|it| server.shell(&format!("--space {it}")));
    others.iter_mut().for_each(|shell| _ = shell.acquire("disk", "ex"));
    assert_fits(&server.rows("status --space blue"), json!([{"grace": true}]));

    server.run("evict 1 --fenced --space blue").succeeds();
    server.run(&format!("recovery close {} --space blue", primary.session)).succeeds();
    server.await_rows("status --space blue", json!([{"knowledge_lost": 1}]));
    let mut heir = server.shell("--space blue");
    heir.expect(json!({"event": "knowledge-lost", "node": 1}));
    assert_fits(&heir.acquire("other", "ex"), json!({"suspect": true}));
    for shell in &mut others {
        assert_fits(&shell.acquire("other", "ex"), json!({"suspect": false}));
    }
}

#[test]
fn a_restore_covers_every_space_whichever_is_named() {
    let mut server = server_with_blue("");
    server.run("space create red").succeeds();
    let mut shell = server.shell("--space red");
    server.process.end_with(Signal::TERM).succeeds();
    let mut declare = heirlock("record restored --state-dir");
    Process::run(declare.arg(server.state_dir.path()).env("HEIRLOCK_SPACE", "blue")).succeeds();
    server.restart("");
    shell.skip_to(json!({"event": "lost"}));
    for space in ["default", "blue", "red"] {
        let status = &server.rows(&format!("status --space {space}"))[0];
        assert!(status["restore_wait_ms"].is_u64(), "{status}");
        assert!(status["knowledge_lost"].as_u64() > Some(0), "{status}");
    }
}
