//! Byte ranges, through the shell and the listings (X1 to X7).

use heirlock_harness::{Server, Shell, assert_fits, token};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::server_and_shells;

const UNLIMITED: &str = "--recovery-period unlimited";

/// Takes exactly these bytes of the lock `file`.
#[track_caller]
pub fn take(shell: &mut Shell, mode: &str, range: &str) -> Value {
    shell.send(&format!("acquire file {mode} range={range}"));
    shell.expect(json!({"event": "granted", "lock": "file", "mode": mode, "range": range}))
}

#[track_caller]
fn assert_busy(shell: &mut Shell, mode: &str, range: &str) {
    shell.send(&format!("acquire file {mode} range={range} nowait"));
    shell.expect(json!({"event": "refused", "reason": "would-block", "range": range}));
}

#[track_caller]
fn expect_error(shell: &mut Shell, line: &str, phrase: &str) {
    let error = shell.send(line).expect(json!({"event": "error"}));
    assert!(error["message"].as_str().unwrap().contains(phrase), "{error}");
}

#[track_caller]
fn assert_says(server: &Server, words: &str, phrase: &str) {
    let text = server.run(words).succeeds().lines.join("\n");
    assert!(text.contains(phrase), "{text}");
}

fn event(name: &str, range: &str) -> Value {
    json!({"event": name, "lock": "file", "range": range})
}

#[test]
fn only_the_bytes_that_overlap_are_recalled_and_waited_for() {
    let (server, [mut first, mut second]) = server_and_shells();
    let old = take(&mut first, "ex", "0..100");
    take(&mut second, "ex", "200..");
    second.send("acquire file pr range=90..110");
    first.expect(json!({"event": "recall", "mode": "pr", "range": "90..100"}));
    let holders = json!([{"range": "0..100"}, {"range": "200.."}]);
    let parties = json!({"holders": holders, "waiters": [{"range": "90..110"}]});
    assert_fits(&server.rows("locks file")[0], parties.clone());
    first.send("inspect file").expect(parties);
    assert_says(&server, "locks", "held     ex on 200.. by node");
    assert_says(&server, "locks", "wanted   pr on 90..110 by node");

    first.send("release file range=90..100").expect(event("released", "90..100"));
    assert!(token(&second.expect(event("granted", "90..110"))) > token(&old));
    assert_busy(&mut second, "pr", "89..90");
    first.expect(event("recall", "89..90"));
}

#[test]
fn any_part_of_a_hold_is_released_downgraded_or_upgraded() {
    let (server, [mut holder, mut reader]) = server_and_shells();
    let old = take(&mut holder, "pw", "0..50");
    holder.send("release file range=10..20").expect(event("released", "10..20"));
    holder.send("downgrade file pr range=20..30").expect(event("downgraded", "20..30"));
    assert!(token(&take(&mut holder, "ex", "40..50")) > token(&old));
    let runs = [("pw", "0..10"), ("pr", "20..30"), ("pw", "30..40"), ("ex", "40..50")];
    let holders = runs.map(|(mode, range)| json!({"mode": mode, "range": range}));
    assert_fits(&server.rows("locks file"), json!([{"holders": holders}]));
    take(&mut reader, "pr", "10..30");

    let released = holder.send("release file").expect(json!({"event": "released"}));
    assert_eq!(released, json!({"event": "released", "lock": "file"}));
    take(&mut reader, "ex", "0..");
}

#[test]
fn a_grant_grows_over_what_is_desired_and_free() {
    let (_server, [mut first, mut second]) = server_and_shells();
    take(&mut first, "ex", "0..100");
    second.send("acquire file ex range=500..510 desired=0..1000");
    second.expect(event("granted", "100..1000"));
}

#[test]
fn several_requests_wait_on_one_lock_and_each_has_its_own_answer() {
    let (_server, [mut holder, mut waiter]) = server_and_shells();
    holder.acquire("file", "ex");
    for range in ["0..10", "10..20", "20..30"] {
        waiter.send(&format!("acquire file ex range={range}"));
        holder.expect(event("recall", range));
    }
    expect_error(&mut waiter, "acquire file ex range=5..6", "is queued");
    expect_error(&mut waiter, "cancel file range=30..", "no request waits");
    waiter.send("cancel file range=15..16");
    waiter.expect(json!({"event": "refused", "reason": "cancelled", "range": "10..20"}));
    for range in ["20..30", "0..10"] {
        holder.release(&format!("file range={range}"));
        waiter.expect(event("granted", range));
    }
}

#[test]
fn a_user_of_the_whole_lock_takes_its_turn_among_users_of_ranges() {
    let (server, [mut early, mut whole, mut late]) = server_and_shells();
    take(&mut early, "ex", "0..10");
    whole.send("acquire file ex");
    early.expect(event("recall", "0..10"));
    late.send("acquire file pr range=50..60");
    server.await_status(json!({"waiters": 2}));

    early.release("file");
    let grant = whole.expect(json!({"event": "granted", "lock": "file"}));
    assert_eq!(grant.get("range"), None);
    whole.expect(event("recall", "50..60"));
    whole.release("file");
    late.expect(event("granted", "50..60"));
}

#[test]
fn a_bad_range_or_a_value_that_cannot_be_set_is_an_error_and_changes_nothing() {
    let (server, [mut shell]) = server_and_shells();
    take(&mut shell, "ex", "0..10");
    for (line, phrase) in [
        ("acquire file ex range=7..7", "START below END"),
        ("release file range=0-5", "not a range"),
        ("release file range=10..20", "file 10..20 is not held"),
        ("release file range=0..5 value=01", "all of lock file"),
        ("downgrade file pr value=01", "all of lock file"),
    ] {
        expect_error(&mut shell, line, phrase);
    }
    assert_fits(&server.rows("locks"), json!([{"holders": [{"mode": "ex", "range": "0..10"}]}]));

    take(&mut shell, "ex", "10..");
    shell.release("file range=0..5 value=01");
    shell
        .send("acquire file pr range=0..1 value")
        .expect(json!({"value": format!("{:0<64}", "01")}));
}

#[test]
fn a_person_is_told_the_bytes() {
    let (server, [mut holder]) = server_and_shells();
    take(&mut holder, "ex", "100..");
    let script =
        "acquire file ex range=0..10\nrelease file range=0..5\nacquire file pr range=99..101\n";
    let lines = server.script("", script).succeeds().lines;
    assert!(lines[1].starts_with("granted file 0..10 ex, token "), "{lines:?}");
    assert_eq!(lines[2..4], ["released file 0..5", "waiting for file 99..101"]);
}

#[test]
fn the_backup_inherits_exactly_the_dirty_bytes_while_the_others_go_on() {
    let server = Server::start(UNLIMITED);
    let [mut writer, mut backup, mut rival] =
        ["--node 1 --backup 2", "--node 2", "--node 3"].map(|it| server.shell(it));
    for (mode, range) in [("ex", "0..10"), ("pw", "10..20"), ("pr", "20..30"), ("ex", "40..50")] {
        take(&mut writer, mode, range);
    }
    server.fence(&mut writer);
    backup.expect_failure_of(&writer);
    assert_fits(&take(&mut rival, "ex", "20..40"), json!({"unrecovered": false}));
    assert_busy(&mut rival, "pr", "45..60");

    take(&mut backup, "ex", "100..110");
    backup.send(&format!("claim {} file ex range=20..40", writer.session));
    backup.expect(json!({"event": "refused", "reason": "not-held", "range": "20..40"}));
    backup.send(&format!("claim {} file ex", writer.session));
    for (mode, range) in [("ex", "0..10"), ("pw", "10..20"), ("ex", "40..50")] {
        backup.expect(json!({"event": "granted", "inherited": true, "mode": mode, "range": range}));
    }
    // The first is of its own hold, since nothing is inherited there.
    backup.release("file range=100..110");
    backup.release("file range=0..20 settled");
    backup.release("file range=40..50");
    backup.done(&writer);
    server.await_rows("marks list", json!([{"marks": [{"node": 1, "range": "40..50"}]}]));
    assert_fits(&take(&mut rival, "ex", "0..20"), json!({"unrecovered": false}));
}

#[test]
fn a_claim_is_told_which_bytes_it_came_too_late_for() {
    let server = Server::start(UNLIMITED);
    let [mut writer, mut backup, mut rival] =
        ["--node 1 --backup 2", "--node 2", "--node 3"].map(|it| server.shell(it));
    take(&mut writer, "ex", "0..30");
    server.fence(&mut writer);
    backup.expect_failure_of(&writer);
    server.run(&format!("recovery close {}", writer.session)).succeeds();
    take(&mut rival, "ex", "10..20");

    backup.send(&format!("claim {} file ex range=0..30", writer.session));
    backup.expect(event("granted", "0..10"));
    backup.expect(json!({"event": "refused", "reason": "too-late", "range": "10..20"}));
    backup.expect(event("granted", "20..30"));
}

#[test]
fn marks_are_on_the_dirty_bytes_only_and_outlast_the_server() {
    let (mut server, [mut writer]) = server_and_shells();
    for (mode, range) in [("ex", "10..20"), ("pr", "20..30"), ("pw", "30..40")] {
        take(&mut writer, mode, range);
    }
    server.fence(&mut writer);
    server.await_rows("recovery list", json!([{"recorded": true}]));
    for signal in [Signal::KILL, Signal::TERM] {
        server.process.end_with(signal);
        server.restart("");
        let marks = json!([{"range": "10..20"}, {"range": "30..40"}]);
        assert_fits(&server.rows("marks list"), json!([{"marks": marks}]));
        let mut reader = server.shell("");
        assert_fits(&take(&mut reader, "pr", "20..30"), json!({"unrecovered": false}));
        let all_of_it = take(&mut reader, "pr", "12..14");
        assert_eq!(
            (&all_of_it["unrecovered"], all_of_it.get("unrecovered_ranges")),
            (&json!(true), None)
        );
        let in_part = json!({"unrecovered": true, "unrecovered_ranges": ["15..20", "30..40"]});
        assert_fits(&take(&mut reader, "pr", "15.."), in_part);
        reader.process.finish().succeeds();
    }
    assert_says(&server, "marks list", "marked   on 30..40 by the failure");
}

#[test]
fn held_ranges_and_their_waiters_outlast_the_server() {
    let (mut server, [mut holder, mut waiter]) = server_and_shells();
    let holders = [("ex", "0..10"), ("pr", "20..")].map(|(mode, range)| {
        json!({"mode": mode, "range": range, "token": take(&mut holder, mode, range)["token"]})
    });
    waiter.send("acquire file ex range=5..15");
    let row = json!([{"holders": holders, "waiters": [{"range": "5..15"}], "grace": false}]);
    server.await_rows("locks file", row.clone());
    for (signal, flags) in [(Signal::KILL, ""), (Signal::TERM, "--shards 3")] {
        server.process.end_with(signal);
        server.restart(flags);
        server.await_rows("locks file", row.clone());
    }
    holder.send("release file range=5..10");
    waiter.skip_to(event("granted", "5..15"));
    assert_busy(&mut waiter, "ex", "4..5");
}
