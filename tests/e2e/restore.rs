//! `heirlock record restored` on a file, and a restore without it.

use std::fs;

use heirlock_harness::restores::{self, Site, Step};
use heirlock_harness::{Process, heirlock};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_backup_named_after_the_copy_is_not_forgotten_in_silence() {
    restores::a_backup_named_after_the_copy(Site::start(None), Step::Taken);
}

#[test]
fn a_node_that_has_named_a_backup_proves_the_copy_old() {
    restores::a_backup_named_after_the_copy(Site::start(None), Step::Forgotten);
}

#[test]
fn a_session_that_failed_after_the_copy_does_not_resume() {
    restores::a_session_that_failed_after_the_copy(Site::start(None), Step::Taken);
}

#[test]
fn the_node_that_got_its_lock_proves_the_copy_old() {
    restores::a_session_that_failed_after_the_copy(Site::start(None), Step::Forgotten);
}

#[test]
fn the_step_is_refused_while_the_server_runs() {
    restores::a_running_server_is_left_alone(Site::start(None), "another server is using");
}

#[test]
fn the_step_makes_no_record_and_touches_no_damaged_one() {
    let directory = tempfile::tempdir().unwrap();
    let declare = |path: &_| {
        Process::run(heirlock("record restored --state-dir").arg::<&std::path::Path>(path))
    };
    declare(&directory.path().join("typo")).fails(1, "there is no record");
    declare(directory.path()).fails(1, "there is no record");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    fs::write(directory.path().join("record"), "nonsense").unwrap();
    declare(directory.path()).fails(1, "left untouched");
    assert_eq!(fs::read(directory.path().join("record")).unwrap(), b"nonsense");
}

#[test]
fn the_commands_say_what_the_server_waits_for_however_often_the_step_is_taken() {
    let mut site = Site::start(None);
    site.flags = "--max-lease 60s".into();
    for _ in 0..2 {
        site.server.process.end_with(Signal::TERM).succeeds();
        site.declare().succeeds();
        site.declare().succeeds();
        site.server.restart(&site.flags);
    }
    site.server.await_status(json!({"grace": true, "knowledge_lost": 1}));
    assert!(site.server.run("locks disk").succeeds().lines[0].contains("in its grace"));
    let says = |words, text| {
        let lines = site.server.run(words).succeeds().lines;
        assert!(lines.iter().any(|line| line.contains(text)), "{lines:?}");
    };
    says("status", "restored: nothing is granted for another");
    says("top --count 1", "restored: nothing is granted for another");
    says("recovery list", "the record was restored");
}
