//! Spaces on one server, with the record in files.

mod keys;
mod orders;
mod restarts;

use heirlock_harness::{Process, Server, assert_fits, heirlock};
use serde_json::json;

fn server_with_blue(settings: &str) -> Server {
    let server = Server::start("");
    server.run(&format!("space create blue {settings}")).succeeds();
    server
}

#[test]
fn each_space_has_its_own_locks_nodes_and_epoch() {
    let server = server_with_blue("");
    server.run("space create red").succeeds();
    let spaces = ["default", "blue", "red"];
    let mut shells = spaces.map(|it| server.shell(&format!("--node 1 --space {it}")));
    shells.iter_mut().for_each(|shell| _ = shell.acquire("disk", "ex"));
    let mut rival = server.shell("--node 2 --space blue");
    rival.send("acquire disk ex nowait").expect_refusal("disk", "would-block");

    let [first, second, third] =
        spaces.map(|it| server.rows(&format!("status --space {it}"))[0].take());
    for name in ["cluster", "epoch"] {
        assert!(first[name] != second[name] && second[name] != third[name], "{name}");
    }
    assert_fits(&server.rows("nodes --space blue"), json!([{"node": 1}, {"node": 2}]));

    server.run("evict 1 --fenced --ban --space blue").succeeds();
    assert_fits(&rival.acquire("disk", "ex"), json!({"unrecovered": true}));
    for (index, space) in [(0, "default"), (2, "red")] {
        shells[index].release("disk");
        assert_fits(&shells[index].acquire("disk", "ex"), json!({"unrecovered": false}));
        let status = json!([{"sessions": 1, "marks": 0, "banned": []}]);
        assert_fits(&server.rows(&format!("status --space {space}")), status);
    }
}

#[test]
fn run_and_bench_work_in_the_space_that_the_variable_names() {
    let (server, run) = (server_with_blue(""), "run --nowait disk -- true");
    let in_blue = |words: &str| Process::run(server.command(words).env("HEIRLOCK_SPACE", "blue"));
    let mut ours = server.shell("");
    ours.acquire("disk", "ex");
    in_blue(run).succeeds();
    in_blue("bench --duration 10ms --connections 1 --depth 1 --lease 60s").succeeds();
    let grants = |space: &str| -> u64 {
        let sample = server.rows(&format!("top --interval 100ms --space {space}"));
        sample[0]["shards"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["grants"].as_u64().unwrap())
            .sum()
    };
    assert!(grants("default") == 1 && grants("blue") > 1);

    let mut theirs = server.shell("--space blue");
    theirs.acquire("disk", "ex");
    ours.release("disk");
    in_blue(run).fails(75, "");
    in_blue(&format!("--space default {run}")).succeeds();
}

#[test]
fn a_slip_in_the_name_is_an_error() {
    let server = server_with_blue("");
    for words in ["shell", "run disk -- true", "status", "evict 1"] {
        server.run(&format!("--space bleu {words}")).fails(2, "there is no space `bleu`");
        server.run(&format!("--space Blue {words}")).fails(2, "is no name for a space");
    }
    // The hint must work where the slip is in the environment.
    assert_fits(
        &server.rows("space list --space bleu"),
        json!([{"space": "blue"}, {"space": "default"}]),
    );
}

#[test]
fn a_command_for_all_spaces_refuses_the_flags_that_name_one_and_ignores_the_variables() {
    let mut server = server_with_blue("");
    server.process.end_with(rustix::process::Signal::TERM).succeeds();
    let (state, id) = (server.state_dir.path().display(), "0123456789abcdef0123456789abcdef");
    let restored = format!("record restored --state-dir {state}");
    for words in [
        "demo",
        &format!("serve --listen 127.0.0.1:0 --state-dir {state}"),
        &format!("migrate --etcd {} --state-dir {state}", server.url.replace("tcp:", "http:")),
        &restored,
    ] {
        let run = |flag: &str| Process::run(&mut heirlock(&format!("{words} {flag}")));
        run("--space blue").fails(2, "leave --space out");
        run(&format!("--cluster {id}")).fails(2, "leave --cluster out");
    }
    let variables = [("HEIRLOCK_SPACE", "blue"), ("HEIRLOCK_CLUSTER", id)];
    Process::run(heirlock(&restored).envs(variables)).succeeds();
}

#[test]
fn status_and_top_say_where_the_spaces_are_once_there_is_a_named_one() {
    let server = Server::start("");
    let commands = ["status", "top --interval 100ms"];
    for words in commands {
        assert_eq!(server.rows(words)[0].get("spaces"), None);
        assert!(!server.run(words).succeeds().lines.concat().contains("default"));
    }
    let home = server.rows("space create blue")[0]["server"].take();
    for words in commands {
        let layout = json!([{
            "spaces": [{"space": "blue", "server": home}, {"space": "default", "server": home}],
            "live_servers": [{"url": home, "space_count": 2, "draining": false}],
        }]);
        assert_fits(&server.rows(words), layout);
        let lines = server.run(&format!("{words} --space blue")).succeeds().lines;
        assert!(lines[0].starts_with("space ") && lines[0].contains("blue"), "{lines:?}");
        let is_home =
            |it: &String| it.contains(home.as_str().unwrap()) && it.ends_with("blue default");
        assert!(lines.iter().any(is_home), "{lines:?}");
    }
}
