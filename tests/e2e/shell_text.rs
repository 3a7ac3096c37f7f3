//! The shell's input and output as text.

use heirlock_harness::{Server, assert_fits};
use serde_json::json;

#[test]
fn a_script_saved_on_windows_reads_the_same() {
    let server = Server::start("");
    let script = b"\xef\xbb\xbfACQUIRE\tDisk#1  Ex # caf\xe9\r\n\r\n# note\r\n  Release Disk#1";
    let expected = json!([
        {"event": "ready"},
        {"event": "granted", "lock": "Disk#1", "mode": "ex"},
        {"event": "released", "lock": "Disk#1"},
    ]);
    assert_fits(&server.script("--json", script).succeeds().rows(), expected);
}

#[test]
fn a_line_that_cannot_be_read_costs_only_itself() {
    let server = Server::start("");
    let long = format!("acquire {} ex\n", "x".repeat(100_000));
    let script = [b"frobnicate\nacquire caf\xe9 ex\n", long.as_bytes(), b"help\nacquire a ex\n"];
    let expected = json!([
        {"event": "ready"},
        {"event": "error", "line": 1},
        {"event": "error", "line": 2},
        {"event": "error", "line": 3},
        {"event": "help"},
        {"event": "granted", "lock": "a"},
    ]);
    assert_fits(&server.script("--json", script.concat()).succeeds().rows(), expected);
}

#[test]
fn nothing_after_close_is_run() {
    let server = Server::start("");
    let events = server.script("--json", "close\nacquire a ex\n").succeeds().rows();
    assert_fits(&events, json!([{"event": "ready"}]));
}

#[test]
fn prose_has_no_control_characters_and_off_a_terminal_no_prompt() {
    let server = Server::start("");
    let outcome = server.script("--node 1", "\u{9b}2J\nacquire \x1b[2J\x07é ex\n").succeeds();
    let starts =
        ["ready as node 1", "error in line 1", r"granted \u{1b}[2J\u{7}é ex, token", "closed"];
    assert_eq!(outcome.lines.len(), starts.len(), "{outcome:#?}");
    for (line, start) in outcome.lines.iter().zip(starts) {
        assert!(line.starts_with(start) && !line.contains(char::is_control), "{line:?}");
    }
}
