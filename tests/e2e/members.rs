//! Labels, the list of members, backups that are absent, names of locks and bans (M1 to M6, B8).

use std::os::unix::process::CommandExt;

use heirlock_harness::{Process, Server, Shell, assert_fits};
use rustix::process::Signal;
use serde_json::{Value, json};

fn change(kind: &str, shell: &Shell) -> Value {
    json!({"event": format!("member-{kind}"), "member": {"session": shell.session}})
}

#[test]
fn a_stuck_run_leads_to_its_process_and_its_lock_has_its_name() {
    let mut server = Server::start("");
    let mut run = Process::spawn(&mut server.command("run nightly/backup --lease 60s -- /bin/cat"));
    run.write("started\n");
    assert_eq!(run.next_line().unwrap(), "started");
    let label = format!(
        "heirlock run cat[{}]@{}",
        run.id(),
        rustix::system::uname().nodename().to_str().unwrap()
    );

    let lock = &server.rows("locks")[0];
    assert_fits(lock, json!({"name": "nightly/backup", "holders": [{"label": label}]}));
    let address = lock["holders"][0]["address"].as_str().unwrap().to_owned();
    assert_fits(&server.rows("nodes"), json!([{"label": label, "address": address}]));
    for command in ["nodes", "locks"] {
        let text = server.run(command).succeeds().lines.concat();
        assert!(text.contains(&format!("{label} from {address}")), "{text}");
    }
    server.process.await_log(&format!("label={label:?} from={address}"), 1);

    // The label is in the record, and the name comes back with the session.
    run.signal(Signal::STOP);
    server.process.end_with(Signal::KILL);
    server.restart("");
    assert_fits(&server.rows("nodes"), json!([{"label": label, "address": null}]));
    run.signal(Signal::CONT);
    server.await_rows("locks", json!([{"name": "nightly/backup"}]));
}

#[test]
fn labels_and_names_stay_text() {
    let server = Server::start("");
    let mut command = server.command("shell --json --lease 60s");
    let mut shell = Shell::start(command.arg0("a\x1b[2J\nb\u{202e}"));
    shell.acquire("c\x1b[2J", "ex");
    let listed = server.script("", "members\n");
    let mut texts =
        ["nodes", "locks"].map(|it| server.run(it).succeeds().lines.join("\n")).to_vec();
    server.process.await_log("joined", 2);
    texts.extend([listed.lines.join("\n"), server.process.read_stderr()]);
    for text in texts {
        assert!(text.contains(r"a\u{1b}[2J\nb\u{202e}") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn a_watcher_hears_of_every_change_and_of_none_twice_across_a_restart() {
    let mut server = Server::start("");
    let [mut watcher, mut stayer, mut leaver] =
        [1, 2, 3].map(|it| server.shell(&format!("--node {it} --write-through")));
    stayer.send("publish 10.0.0.2:7440").expect(json!({"event": "published"}));
    let published = hex::encode("10.0.0.2:7440");
    server.await_rows("nodes", json!([{}, {"published": published}, {}]));
    watcher.send("watch members").expect(json!({"event": "watching"}));
    for joined in [change("joined", &watcher), change("joined", &stayer), change("joined", &leaver)]
    {
        watcher.expect(joined);
    }

    [&watcher, &stayer].iter().for_each(|it| it.process.signal(Signal::STOP));
    server.process.end_with(Signal::TERM).succeeds();
    server.restart("--shards 3");
    server.fence(&mut leaver);
    let successor = server.shell("--node 3");
    watcher.process.signal(Signal::CONT);
    watcher.expect(change("left", &leaver));
    watcher.expect(change("joined", &successor));
    let members = json!([{"node": 1}, {"node": 2, "published": published}, {"node": 3}]);
    watcher.send("members").expect(json!({"event": "members", "members": members}));

    stayer.process.signal(Signal::CONT);
    stayer.send("backup 1").expect(json!({"event": "backup-set"}));
    watcher.skip_to(
        json!({"event": "member-changed", "member": {"backup": 1, "published": published}}),
    );
    stayer.send(&format!("publish {}", "x".repeat(257))).expect(json!({"event": "error"}));
    stayer.process.finish().succeeds();
    watcher.expect(change("left", &stayer));
}

#[test]
fn a_primary_that_asks_is_told_whenever_its_backup_has_no_session() {
    let server = Server::start("");
    let (absent, present) =
        (json!({"event": "backup-absent", "node": 2}), json!({"event": "backup-present"}));
    let mut primary = server.shell("--node 1 --backup 2");
    assert_fits(&server.rows("nodes"), json!([{"backup_absent": true}]));
    primary.send("watch backup").expect(json!({"event": "watching"}));
    primary.expect(absent.clone());

    for has_failed in [true, false] {
        let mut backup = server.shell("--node 2");
        primary.expect(present.clone());
        assert_fits(
            &server.rows("nodes"),
            json!([{"backup_absent": false}, {"backup_absent": false}]),
        );
        if has_failed {
            server.fence(&mut backup)
        } else {
            drop(backup.process.finish().succeeds())
        }
        primary.expect(absent.clone());
    }
    primary.send("backup 9").expect(json!({"event": "backup-set"}));
    primary.expect(json!({"event": "backup-absent", "node": 9}));
}

#[test]
fn the_notice_of_a_failure_has_the_last_naming_also_after_a_restart() {
    let mut server = Server::start("--recovery-period unlimited");
    let mut primary = server.shell("--node 1 --backup 2");
    primary.acquire("disk", "ex");
    primary.send("backup 2 naming=1").expect(json!({"event": "error"}));
    primary.send("backup 2 naming=7").send("backup 2").expect(json!({"event": "backup-set"}));
    primary.expect(json!({"event": "backup-set"}));
    primary.kill();
    for is_failed in [false, true] {
        server.process.end_with(Signal::KILL);
        server.restart("--recovery-period unlimited");
        if !is_failed {
            server.run("evict 1 --fenced").succeeds();
        }
        let mut backup = server.shell("--node 2 --write-through");
        backup.expect(json!({"event": "node-failed", "session": primary.session, "naming": "8"}));
        backup.process.finish().succeeds();
    }
}

#[test]
fn a_waiting_claim_is_shown_as_the_operator_sees_it() {
    let server = Server::start("");
    let [mut primary, mut backup] = ["--node 1 --backup 2", "--node 2"].map(|it| server.shell(it));
    primary.acquire("disk", "ex");
    backup.send(&format!("claim {} disk ex", primary.session));
    let state =
        json!({"holders": [{"inherited_from": null}], "waiters": [{"claims": primary.session}]});
    server.await_rows("locks disk", json!([state]));
    server.shell("").send("inspect disk").expect(state);
}

#[test]
fn a_session_sees_who_holds_and_awaits_a_lock_and_recalls_nobody() {
    let server = Server::start("");
    let [mut holder, mut waiter, mut asker] =
        [1, 2, 3].map(|it| server.shell(&format!("--node {it}")));
    asker
        .send("inspect disk")
        .expect(json!({"event": "inspected", "holders": [], "waiter_count": 0}));
    holder.acquire("disk", "pw");
    asker
        .send("inspect disk")
        .expect(json!({"holders": [{"session": holder.session, "mode": "pw"}]}));
    assert_fits(&server.rows("locks disk"), json!([{"holders": [{"recalled": null}]}]));
    waiter.send("acquire disk pr");
    holder.expect_recall("disk", "pr");
    asker
        .send("inspect disk")
        .expect(json!({"holder_count": 1, "waiters": [{"node": 2, "mode": "pr"}]}));
}

#[test]
fn a_ban_lasts_until_it_is_lifted_and_orders_are_logged_with_their_address() {
    let mut server = Server::start("");
    let mut shell = server.shell("--node 1");
    shell.acquire("disk", "ex");
    assert_fits(&server.rows("evict 1 --ban --fenced"), json!([{"banned": true}, {"node": 1}]));
    shell.skip_to(json!({"event": "lost"}));
    assert_fits(&server.rows("evict 5 --ban"), json!([{"node": 5, "banned": true}]));
    server.run("evict 4026531841 --ban").fails(1, "without --ban");
    server.run("marks clear disk").succeeds();
    server.process.await_log(r#"order={"query":"ban","node":1} from="#, 1);
    wait_for_cleared(&server);

    server.process.end_with(Signal::KILL);
    server.restart("");
    server.script("--node 1", "").fails(1, "`heirlock admit 1`");
    server.run("admit 1").succeeds();
    server.script("--node 1", "").succeeds();
    server.await_status(json!({"banned": [5]}));
}

fn wait_for_cleared(server: &Server) {
    server.process.await_log("cleared the marks", 1);
    let log = server.process.read_stderr();
    assert!(
        log.lines().any(|it| it.contains("cleared the marks") && it.contains(" from=")),
        "{log}"
    );
}
