//! The README's first command.

use std::fs;
use std::path::Path;

use heirlock_harness::{Process, heirlock, wait_until};
use rustix::process::Signal;
use tempfile::TempDir;

fn start(scratch: &Path) -> Process {
    Process::spawn(heirlock("demo").env("TMPDIR", scratch))
}

/// The demo's children work in its directory.
fn processes_within(scratch: &Path) -> usize {
    let directories =
        fs::read_dir("/proc").unwrap().flatten().map(|it| fs::read_link(it.path().join("cwd")));
    directories.flatten().filter(|directory| directory.starts_with(scratch)).count()
}

fn assert_nothing_is_left(scratch: &Path) {
    assert_eq!((fs::read_dir(scratch).unwrap().count(), processes_within(scratch)), (0, 0));
}

#[test]
fn it_tells_both_stories_in_order_and_cleans_up() {
    let scratch = TempDir::new().unwrap();
    let lines = start(scratch.path()).finish().succeeds().lines;
    let mut rest = lines.iter();
    // Only steps that cause one another. B flushes unasked, so it may outrun its recall; and the
    // demo notes that C is queued when it happens to look.
    for step in [
        "killed with SIGKILL",
        "inherited the locks",
        "flushed the copy",
        "granted; its read returns the new data",
        "Checked",
        "killed with SIGKILL",
        "the period ended",
        "its read returns an I/O error",
        "has the old data",
        "Checked",
    ] {
        assert!(rest.any(|line| line.contains(step)), "no {step:?} in its place: {lines:#?}");
    }
    assert_eq!(lines.iter().filter(|line| line.contains("its request is queued")).count(), 2);
    // The server has a part in both stories, and speaks of nothing but the nodes.
    let server = Vec::from_iter(lines.iter().filter_map(|it| Some(it.split_once(" server  ")?.1)));
    assert_eq!(server.iter().filter(|&&it| it == "node A: recovery opened").count(), 2);
    assert!(server.iter().all(|it| it.starts_with("node ")), "{server:#?}");
    assert_nothing_is_left(scratch.path());
}

#[test]
fn it_cleans_up_after_ctrl_c_and_other_signals() {
    for (signal, children) in
        [(Signal::INT, 1), (Signal::INT, 4), (Signal::TERM, 3), (Signal::HUP, 2)]
    {
        let scratch = TempDir::new().unwrap();
        let mut demo = start(scratch.path());
        wait_until("its children", || processes_within(scratch.path()) >= children);
        demo.end_with(signal).fails(1, "interrupted");
        assert_nothing_is_left(scratch.path());
    }
}
