//! The shell's commands on locks, and their events.

use heirlock_harness::{Server, assert_fits, token};
use serde_json::json;

use crate::server_and_shells;

#[test]
fn a_piped_script_runs_in_order_and_closes() {
    let server = Server::start("");
    let script = "acquire 0x2a pr\nacquire 42 ex\ndowngrade 42 cr\nrelease 0:42\nacquire 0:42 pw\n";
    let events = server.script("--json --node 7", script).succeeds().rows();
    let expected = json!([
        {"event": "ready", "node": 7},
        {
            "event": "granted", "lock": "0x2a", "mode": "pr",
            "inherited": false, "unrecovered": false, "unverified": false, "suspect": false,
        },
        {"event": "granted", "lock": "42", "mode": "ex"},
        {"event": "downgraded", "lock": "42"},
        {"event": "released", "lock": "0:42"},
        {"event": "granted", "lock": "0:42", "mode": "pw"},
    ]);
    assert_fits(&events, expected);
    assert!(token(&events[1]) < token(&events[2]) && token(&events[2]) < token(&events[5]));
    assert_eq!(events[1].get("value"), None);
    server.await_status(json!({"sessions": 0, "locks": 0, "marks": 0}));
}

#[test]
fn a_queued_request_leaves_the_prompt_free() {
    let (_server, [mut holder, mut waiter]) = server_and_shells();
    holder.acquire("disk", "ex");
    waiter.send("acquire disk pr").acquire("other", "ex");
    holder.expect_recall("disk", "pr");
    holder.send("downgrade disk pr").expect(json!({"event": "downgraded", "lock": "disk"}));
    waiter.expect(json!({"event": "granted", "lock": "disk", "mode": "pr"}));
}

#[test]
fn a_mode_that_is_covered_prints_the_grant_of_the_hold() {
    let (_server, [mut shell]) = server_and_shells();
    let grant = shell.acquire("disk", "ex");
    shell.send("acquire disk pr").expect(grant);
}

#[test]
fn a_request_can_decline_to_wait() {
    let (server, [mut holder, mut shell]) = server_and_shells();
    holder.acquire("disk", "ex");
    shell.send("acquire disk ex nowait").expect_refusal("disk", "would-block");
    holder.expect_recall("disk", "ex");
    shell.send("acquire disk ex timeout=50ms").expect_refusal("disk", "timeout");
    shell.send("acquire disk ex").send("cancel disk").send("acquire disk pr").send("close");
    shell.expect_refusal("disk", "cancelled");
    shell.expect_refusal("disk", "cancelled");
    shell.process.wait().succeeds();
    server.await_status(json!({"sessions": 1, "waiters": 0}));
}

#[test]
fn the_second_of_two_upgrades_is_a_deadlock() {
    let (_server, [mut first, mut second]) = server_and_shells();
    first.acquire("disk", "pr");
    second.acquire("disk", "pr");
    first.send("acquire disk ex");
    second.expect_recall("disk", "ex");
    second.send("acquire disk ex").expect_refusal("disk", "deadlock");
    second.release("disk");
    first.expect(json!({"event": "granted", "mode": "ex"}));
}

#[test]
fn a_full_server_refuses_with_limit() {
    let server = Server::start("--max-locks 2");
    let script: String = (0..3).map(|lock| format!("acquire {lock} ex\n")).collect();
    let outcome = server.script("--json", script).succeeds();
    assert!(outcome.rows().as_array().unwrap().iter().any(|event| event["reason"] == "limit"));
}

#[test]
fn the_value_block_passes_from_writer_to_reader() {
    let (_server, [mut writer, mut reader]) = server_and_shells();
    reader.acquire("disk", "nl");
    writer.send("acquire disk ex value").expect(json!({"event": "granted", "value": null}));
    writer.send("downgrade disk pw value=01").expect(json!({"event": "downgraded"}));
    reader.send("acquire disk cr value").expect(json!({"value": format!("{:0<64}", "01")}));
    writer.release("disk value=C0FFEE");
    reader.send("acquire disk pr value").expect(json!({"value": format!("{:0<64}", "c0ffee")}));
}

#[test]
fn a_command_that_makes_no_sense_now_is_an_error_and_no_more() {
    let (_server, [mut holder, mut shell]) = server_and_shells();
    holder.acquire("busy", "ex");
    shell.send("acquire busy ex").acquire("mine", "pr");
    for (line, cause) in [
        ("release free", "lock free is not held"),
        ("release busy", "lock busy is not held"),
        ("acquire busy pr", "a request for lock busy is queued"),
        ("cancel mine", "no request waits for lock mine"),
        ("downgrade mine ex", "no downgrade"),
        ("backup 0", "number nodes from 1"),
    ] {
        let error = shell.send(line).expect(json!({"event": "error"}));
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    shell.send(&format!("done {}", holder.session));
    shell.expect(json!({"event": "refused", "session": holder.session}));
    shell.release("mine");
}
