//! Key files, and the listeners that need one.

use std::os::unix::fs::PermissionsExt;

use heirlock_harness::{Keyring, Process, Server, heirlock};
use rustix::process::Signal;

#[test]
fn a_new_key_is_private_and_never_overwrites_one() {
    let ring = Keyring::new();
    let (path, before) = (ring.path("cluster"), ring.read("cluster"));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    Process::run(heirlock("keygen --output").arg(path)).fails(1, "name a new file");
    assert_eq!(ring.read("cluster"), before);
    assert_ne!(Keyring::new().read("cluster"), before);
}

#[test]
fn a_file_that_will_not_do_names_the_remedy() {
    let ring = Keyring::new();
    let state = format!("--listen 127.0.0.1:0 --state-dir {}", ring.path("state").display());
    for (flag, message) in [
        (ring.flag("absent"), "No such file"),
        (ring.write("empty", "\n"), "there is no key; make one with `heirlock keygen`"),
        (ring.write("password", "hunter2\n"), "line 1 is no key"),
        (ring.derive("node", "--node 1"), "needs the cluster key, and has only node-1"),
        ("--key-file /dev/zero".into(), "it has over"),
    ] {
        for command in [&format!("serve {state}"), "keygen --operator"] {
            let outcome = Process::run(&mut heirlock(&format!("{command} {flag}")));
            assert!(!outcome.fails(2, message).stderr.contains("hunter2"));
        }
    }
    Process::run(&mut heirlock("keygen --node 1")).fails(2, "--key-file");
}

#[test]
fn a_damaged_file_at_a_reload_changes_nothing() {
    let ring = Keyring::new();
    let (server, operator) =
        (Server::start(&ring.flag("cluster")), ring.derive("op", "--operator"));
    for (count, text) in [(1, String::new()), (2, ring.read("op"))] {
        ring.write("cluster", &text);
        server.process.signal(Signal::HUP);
        server.process.await_log("keeping the old keys", count);
        server.run(&format!("status {operator}")).succeeds();
    }
}

#[test]
fn listening_beyond_loopback_takes_a_key_or_insecure() {
    let ring = Keyring::new();
    let (key, scratch) = (ring.flag("cluster"), ring.path("scratch").display().to_string());
    // Nothing may be dialled, so the node waits for a store on a port that nobody can have.
    let node = "cache-node --node 1 --store 127.0.0.1:0";
    let serve = format!("serve --state-dir {scratch}.state");
    for (words, key_will_do) in [
        (format!("{serve} --listen 0.0.0.0:0"), true),
        (format!("{serve} --listen 127.0.0.1:0 --metrics-listen 0.0.0.0:0"), true),
        (format!("store --file {scratch} --size 1M --listen 0.0.0.0:0"), true),
        (format!("{node} --nbd-listen 127.0.0.1:0 --mirror-listen 0.0.0.0:0"), true),
        (format!("{node} --nbd-listen 0.0.0.0:0"), false),
    ] {
        for (flag, is_allowed) in [("", false), (&*key, key_will_do), ("--insecure", true)] {
            let mut process = Process::spawn(&mut heirlock(&format!("{words} {flag}")));
            let listens =
                std::iter::from_fn(|| process.next_line()).any(|it| it.contains("0.0.0.0"));
            assert_eq!(listens, is_allowed, "{words} {flag}");
            if !is_allowed {
                process.wait().fails(2, "--insecure");
            }
        }
    }
}
