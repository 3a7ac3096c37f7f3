//! The README's first command.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Process, eventually, heirlock};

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
    for step in [
        "killed with SIGKILL",
        "its request is queued",
        "inherited the locks",
        "recalled",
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
    assert_nothing_is_left(scratch.path());
}

#[test]
fn it_cleans_up_after_ctrl_c() {
    let scratch = TempDir::new().unwrap();
    let mut demo = start(scratch.path());
    eventually(|| (processes_within(scratch.path()) >= 3).then_some(()).ok_or("too few".into()));
    demo.end_with(Signal::INT).fails(1, "interrupted");
    assert_nothing_is_left(scratch.path());
}
