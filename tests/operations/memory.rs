//! Where a server's limit on memory comes from.

use std::fs;

use heirlock_harness::{Listeners, Process, Server, heirlock, under};
use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

/// The limit in MiB, where it is from, and the remedy if the server warns that it is too high.
#[track_caller]
fn limit(wrapper: &[&str], flags: &str) -> (u64, String, Option<String>) {
    let directory = TempDir::new().unwrap();
    let mut command = heirlock(&format!("serve --listen 127.0.0.1:0 --log-format json {flags}"));
    command.env("HEIRLOCK_SHARDS", "2");
    let server =
        Process::spawn(&mut under(wrapper, command.arg("--state-dir").arg(directory.path())));
    server.await_log("started", 1);
    let log = server.read_stderr();
    let line = log.lines().find(|line| line.contains("the memory for locks")).unwrap();
    let line: Value = serde_json::from_str(line).unwrap();
    let (bytes, from) = (line["bytes"].as_u64().unwrap(), line["from"].as_str().unwrap());
    let warning = log.split_once("memory may run out before locks are refused; ");
    (bytes / MIB, from.into(), warning.map(|(_, rest)| rest.split('"').next().unwrap().into()))
}

/// The limit of a server to which `/proc` shows these groups, and a mount that has these files.
#[track_caller]
fn limit_in_cgroup(
    groups: &str,
    root: &str,
    kind: &str,
    files: &[(&str, String)],
) -> (u64, String) {
    let (mib, from, _) = start_in_cgroup(groups, root, kind, files, "");
    (mib, from)
}

#[track_caller]
fn start_in_cgroup(
    groups: &str,
    root: &str,
    kind: &str,
    files: &[(&str, String)],
    flags: &str,
) -> (u64, String, Option<String>) {
    let directory = TempDir::new().unwrap();
    let mount = directory.path().join("mount");
    for (name, text) in files {
        fs::create_dir_all(mount.join(name).parent().unwrap()).unwrap();
        fs::write(mount.join(name), format!("{text}\n")).unwrap();
    }
    let mounts = format!("2 1 0:2 {root} {} rw - {kind}\n", mount.display());
    fs::write(directory.path().join("mountinfo"), mounts).unwrap();
    fs::write(directory.path().join("cgroup"), groups).unwrap();
    let script = r#"for name in cgroup mountinfo; do
        mount --bind "$0/$name" "/proc/$$/$name" || exit
    done; exec "$@""#;
    let directory = directory.path().to_str().unwrap();
    limit(&["unshare", "--map-root-user", "--mount", "sh", "-c", script, directory], flags)
}

fn mib(count: u64) -> String {
    (count * MIB).to_string()
}

/// Three quarters of 400 MiB, less what the server needs for itself.
#[track_caller]
fn assert_is_from_400_mib((mib, from): (u64, String), cap: &str) {
    assert!((200..300).contains(&mib) && from == cap, "{mib} MiB from {from}");
}

#[test]
fn the_flag_sets_it_and_one_beyond_the_cap_is_warned_of() {
    let capped = ["prlimit", &format!("--as={}", mib(400))];
    assert_eq!(limit(&capped, "--max-memory 64M"), (64, "--max-memory".into(), None));
    let remedy = Some("raise the cap, or lower --max-memory or --shards".into());
    assert_eq!(limit(&capped, "--max-memory 1GiB"), (1024, "--max-memory".into(), remedy));
    let directory = TempDir::new().unwrap();
    for (size, remedy) in [("0", "at least 1MiB"), ("512", "at least 1MiB"), ("lots", "256M")] {
        Server::attempt(Listeners::fresh(), directory.path(), &format!("--max-memory {size}"))
            .fails(2, remedy);
    }
}

#[test]
fn the_warning_advises_lowering_only_what_can_be_lowered() {
    let files = [("memory.max", mib(1))];
    for (flags, remedy) in [
        ("", "raise the cap, or lower --shards"),
        ("--max-memory 1MiB", "raise the cap, or lower --shards"),
        ("--max-memory 2MiB --shards 1", "raise the cap, or lower --max-memory"),
        ("--shards 1", "raise the cap"),
    ] {
        let (.., found) = start_in_cgroup("0::/\n", "/", "cgroup2 cgroup2 rw", &files, flags);
        assert_eq!(found.as_deref(), Some(remedy), "{flags}");
    }
}

#[test]
fn it_follows_the_caps_of_the_process() {
    for (option, cap) in [("--as", "the address-space cap"), ("--data", "the data cap")] {
        let (mib, from, _) = limit(&["prlimit", &format!("{option}={}", mib(400))], "");
        assert_is_from_400_mib((mib, from), cap);
    }
}

#[test]
fn it_follows_the_lowest_limit_of_a_cgroup_and_its_ancestors() {
    for lowest in ["a/b/memory.max", "a/b/memory.high", "a/memory.max", "memory.max"] {
        let files = [
            ("a/b/memory.max", "max".into()),
            ("a/memory.high", mib(800)),
            ("a/sibling/memory.max", mib(100)),
            (lowest, mib(400)),
        ];
        let found = limit_in_cgroup("0::/a/b\n", "/", "cgroup2 cgroup2 rw", &files);
        assert_is_from_400_mib(found, "the cgroup's limit");
    }
}

#[test]
fn it_follows_a_cgroup_of_version_1_from_inside_a_container() {
    let groups = "5:cpu:/pod/other\n4:memory:/pod/a\n0::/\n";
    let unlimited = ("a/memory.limit_in_bytes", "9223372036854771712".to_owned());
    for lowest in [
        ("memory.limit_in_bytes", mib(400)),
        ("a/memory.stat", format!("rss 1\nhierarchical_memory_limit {}", mib(400))),
    ] {
        let files = [unlimited.clone(), ("other/memory.limit_in_bytes", mib(100)), lowest];
        let found = limit_in_cgroup(groups, "/pod", "cgroup cgroup rw,memory", &files);
        assert_is_from_400_mib(found, "the cgroup's limit");
    }
}

#[test]
fn with_no_cap_it_follows_the_machine() {
    let files = [("memory.max", "max".into())];
    let (mib, from) = limit_in_cgroup("0::/\n", "/", "cgroup2 cgroup2 rw", &files);
    let report = fs::read_to_string("/proc/meminfo").unwrap();
    let total = report.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10;
    assert_eq!(from, "the machine's memory");
    assert!((total / 2..=total * 3 / 4).contains(&mib), "{mib} MiB of {total}");
}
