//! `heirlock space` and `heirlock drain`.

use heirlock_harness::{Process, Server, assert_fits};
use serde_json::json;

use super::server_with_blue;

#[test]
fn a_bad_order_is_refused_and_changes_nothing() {
    let server = server_with_blue("--max-locks 10");
    let before = server.rows("space list");
    for (words, status, message) in [
        ("space create blue", 1, "exists already"),
        ("space create default", 1, "is always there"),
        ("space set default --max-locks 5", 1, "is always there"),
        ("space delete default", 1, "is always there"),
        ("space set red --max-locks 5", 1, "there is no space `red`"),
        ("space delete red", 1, "there is no space `red`"),
        ("space create ../red", 2, "is no name for a space"),
        ("space create red --max-locks 0", 2, "--max-locks cannot be 0"),
        ("space create red --max-lease 2m", 2, "--max-lease cannot be"),
        ("space set blue --max-locks 5 --max-memory 1KiB", 2, "--max-memory cannot be"),
        ("space set blue", 2, "name a setting"),
        ("space move blue localhost:1", 1, "this server is alone"),
        ("drain 127.0.0.1:1", 1, "this server is alone"),
        ("drain 127.0.0.1:1,127.0.0.1:2", 2, "name one server"),
        ("space delete blue --cluster 0123456789abcdef0123456789abcdef", 1, "is of cluster"),
    ] {
        server.run(words).fails(status, message);
    }
    assert_eq!(server.rows("space balance"), json!([]));
    assert_eq!(server.rows("space list"), before);
}

#[test]
fn a_change_keeps_the_other_settings_and_heeds_none_of_the_servers_variables() {
    let server = Server::start("");
    let mut create = server.command("space create blue --full-period --recovery-period unlimited");
    let lines = Process::run(create.env("HEIRLOCK_MAX_LOCKS", "5")).succeeds().lines;
    assert!(lines[1].ends_with("  --recovery-period=unlimited --full-period=true"), "{lines:?}");
    let settings = json!({"full_period": false, "recovery_period_ms": null, "max_lease_ms": 1500});
    let rows = server.rows("space set blue --full-period=false --max-lease 1500ms");
    assert_fits(&rows, json!([{"space": "blue", "settings": settings}]));
    for (size, shown) in [("2048MiB", "2GiB"), ("1536MiB", "1536MiB"), ("18900000000", "17.6GiB")] {
        let lines = server.run(&format!("space set blue --max-memory {size}")).succeeds().lines;
        assert!(lines[1].ends_with(&format!(" --max-memory={shown}")), "{lines:?}");
    }
    let settings = json!({"max_memory_bytes": 18_900_000_000_u64});
    assert_fits(&server.rows("space list")[0], json!({"settings": settings}));
}

#[test]
fn a_change_applies_to_a_running_space() {
    let server = Server::start("--shards 1");
    server.run("space create blue --max-locks 1").succeeds();
    let mut shell = server.shell("--space blue");
    shell.acquire("a", "ex");
    shell.send("acquire b ex").expect_refusal("b", "limit");
    server.run("space set blue --max-locks 2 --max-lease 1s").succeeds();
    server.await_rows("status --space blue", json!([{"usage": [{"locks_max": 2}]}]));
    shell.acquire("b", "ex");
    server.script("--space blue", "").fails(2, "--max-lease of the space `blue`; use 1s or less");
    server.script("", "").succeeds();
}

#[test]
fn a_space_is_deleted_only_once_it_has_no_session_and_no_mark() {
    let server = server_with_blue("--max-locks 10");
    let old = server.rows("status --space blue")[0]["cluster"].take();
    let mut writer = server.shell("--space blue --node 1");
    writer.acquire("disk", "ex");
    server.run("space delete blue").fails(1, "still has sessions (1)");
    writer.kill();
    server.run("evict 1 --fenced --space blue").succeeds();
    server.await_rows("status --space blue", json!([{"sessions": 0, "marks": 1}]));
    server.run("space delete blue").fails(1, "has marks");
    server.run("marks clear --all --space blue").succeeds();
    server.await_rows("recovery list --space blue", json!([]));

    assert_eq!(server.rows("space delete blue"), json!([{"space": "blue", "deleted": true}]));
    server.script("--space blue", "").fails(2, "there is no space `blue`");
    assert!(!server.state_dir.path().join("spaces/blue").exists());
    assert_fits(&server.rows("space create blue")[0]["settings"], json!({"max_locks": 50_000_000}));
    assert_ne!(server.rows("status --space blue")[0]["cluster"], old);
    server.shell("--space blue --node 1").acquire("disk", "ex");
}
