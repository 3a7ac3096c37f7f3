//! One story of `shell`, `run`, `bench` and the operator's commands. Every pairing of server and
//! client must give its results, in JSON that has all that the release's had.

use std::sync::LazyLock;

use heirlock_harness::{Binary, Listeners, Process, Server, Shell, assert_fits, command, token};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::keys::Keys;
use crate::shape::Shape;
use crate::{from_script, released, today};

static RELEASED: LazyLock<Shape> = LazyLock::new(|| play(released(), released(), Keys::none()));

fn check(server: Binary, client: Binary) {
    for keys in [Keys::none(), Keys::released()] {
        play(server.clone(), client.clone(), keys).assert_keeps(&RELEASED);
    }
}

#[test]
fn released_commands_work_against_todays_server() {
    check(today(), released());
}

#[test]
fn todays_commands_work_against_the_released_server() {
    check(released(), today());
}

#[test]
fn a_script_for_the_release_works_once_both_sides_are_upgraded() {
    check(today(), today());
}

#[test]
fn the_released_example_on_todays_library_works_against_either_server() {
    for binary in [today(), released()] {
        let server = Server::start_with(&binary, Listeners::fresh(), "");
        let mut holder = server.shell("");
        let held = token(&holder.acquire("volume/7", "ex"));
        let mut example = command(from_script("RELEASED_EXAMPLE"), "");
        let mut example = Process::spawn(example.env("HEIRLOCK_SERVER", &server.url));
        holder.expect_recall("volume/7", "ex");
        holder.release("volume/7");
        let line = example.finish().succeeds().lines.concat();
        assert!(line.rsplit(' ').next().unwrap().parse::<u64>().unwrap() > held, "{line}");
    }
}

fn play(server: Binary, client: Binary, keys: Keys) -> Shape {
    let flags = format!("--recovery-period unlimited --spin 0 {}", keys.cluster());
    let mut server = Server::start_with(&server, Listeners::fresh(), &flags);
    server.client = client;
    let mut story = Story { server, keys, shape: Shape::default() };
    story.two_nodes_contend();
    story.the_backup_goes_first();
    story.an_operator_closes_a_recovery();
    story.commands_run_under_a_lock();
    story.the_server_is_measured();
    story.a_node_dies_with_the_server(&flags);
    story.shape
}

struct Story {
    server: Server,
    keys: Keys,
    shape: Shape,
}

impl Story {
    fn two_nodes_contend(&mut self) {
        let (mut holder, mut rival) = (self.shell(1, ""), self.shell(2, "--write-through"));
        let first = self.say(&mut holder, "acquire disk ex", granted("ex"));
        self.say(&mut rival, "acquire disk pr nowait", refused("would-block"));
        self.say(&mut rival, "acquire disk pr timeout=1ms", refused("timeout"));
        rival.send("acquire disk pr value");
        self.hear(&mut holder, json!({"event": "recall", "lock": "disk", "mode": "pr"}));

        let holders = json!([{"node": 1, "mode": "ex", "token": first["token"]}]);
        let lock = json!([{"holders": holders, "waiters": [{"node": 2, "mode": "pr"}]}]);
        self.await_rows("locks disk", lock.clone());
        self.order("locks", "", lock.clone());
        self.order("locks", "disk", lock.clone());
        self.order("top", "--interval 100ms", json!([{"contended": lock}]));
        let servers = json!([{"role": "active"}]);
        self.order("status", "", json!([{"sessions": 2, "waiters": 1, "servers": servers}]));
        let nodes = json!([
            {"node": 1, "session": holder.session, "state": "live", "lease_ms": 60_000},
            {"node": 2, "write_through": true},
        ]);
        self.order("nodes", "", nodes);

        self.say(&mut holder, "downgrade disk pr value=ab", json!({"event": "downgraded"}));
        let second = self.hear(&mut rival, json!({"mode": "pr", "value": format!("ab{:062}", 0)}));
        assert!(token(&second) > token(&first));
        self.say(&mut holder, "release disk", json!({"event": "released", "lock": "disk"}));
        assert!(token(&self.say(&mut rival, "acquire disk ex", granted("ex"))) > token(&second));
        self.say(&mut holder, "acquire disk ex\ncancel disk", refused("cancelled"));
        self.say(&mut holder, "nonsense", json!({"event": "error"}));
        self.say(&mut holder, "help", json!({"event": "help"}));
        self.close([holder, rival]);
    }

    fn the_backup_goes_first(&mut self) {
        let [mut primary, mut backup, mut reader] = [1, 2, 3].map(|node| self.shell(node, ""));
        let session = primary.session.clone();
        self.say(&mut primary, "backup 2", json!({"event": "backup-set", "backup": 2}));
        let first = primary.acquire("disk", "ex");
        self.say(&mut primary, "abandon", json!({"event": "lost"}));
        primary.process.finish().fails(1, "");
        self.hear(&mut backup, json!({"event": "node-failed", "node": 1, "session": session}));

        reader.send("acquire disk pr");
        self.await_rows("locks disk", json!([{"waiter_count": 1}]));
        self.order("locks", "disk", json!([{"blocked_by": session, "holders": []}]));
        let recoveries = json!([{"session": session, "backup": 2, "state": "open"}]);
        self.order("recovery list", "", recoveries.clone());
        self.order("top", "--interval 100ms", json!([{"recoveries": recoveries}]));

        let claim = format!("claim {session} disk ex");
        self.say(&mut reader, &claim, refused("not-backup"));
        let heir = self.say(&mut backup, &claim, json!({"event": "granted", "inherited": true}));
        self.order("locks", "disk", json!([{"holders": [{"inherited_from": session}]}]));
        self.say(&mut backup, &format!("done {session}"), json!({"event": "done"}));
        backup.send("release disk settled");
        let last = self.hear(&mut reader, granted("pr"));
        assert!(token(&first) < token(&heir) && token(&heir) < token(&last));

        let mut primary = self.shell(4, "--backup 2");
        primary.send("abandon");
        self.hear(&mut backup, json!({"event": "node-failed", "node": 4}));
        self.say(&mut backup, &format!("give-up {}", primary.session), json!({"event": "gave-up"}));
        self.close([backup, reader]);
    }

    fn an_operator_closes_a_recovery(&mut self) {
        let mut primary = self.shell(5, "--backup 6");
        let session = primary.session.clone();
        for lock in ["7", "8"] {
            primary.acquire(lock, "ex");
        }
        primary.kill();
        self.order("evict", "5", json!([{"node": 5, "session": session}]));
        self.order("evict", "5 --fenced", json!([{"node": 5}]));
        self.await_rows("recovery list", json!([{"session": session, "state": "open"}]));
        self.order("recovery close", &session, json!([{"session": session}]));
        self.await_rows("recovery list", json!([{"state": "closed"}]));

        let marked = json!({"marks": [{"node": 5, "session": session}]});
        self.order("marks list", "", json!([marked, marked]));
        self.order("marks clear", "7", json!([marked]));
        self.order("marks list", "", json!([marked]));
        self.server.run(&format!("evict 99 {}", self.keys.of("--operator"))).fails(1, "");
        self.server.run("evict").fails(2, "");
    }

    /// Lock 8 is still marked.
    fn commands_run_under_a_lock(&mut self) {
        let mut holder = self.shell(1, "");
        let held = token(&holder.acquire("busy", "ex"));
        let key = self.keys.of("--temporary");
        let run = |words| self.server.run(&format!("run {key} --lease 60s {words}"));
        let printed = |words| run(words).succeeds().lines.concat();
        assert_eq!(printed("8 --settle -- printenv HEIRLOCK_UNRECOVERED"), "1");
        assert_eq!(printed("8 --mode pr -- printenv HEIRLOCK_UNRECOVERED"), "0");
        run("busy --nowait -- true").fails(75, "");
        run("8 -- false").fails(1, "");
        run("8 -- /no/such/command").fails(127, "");
        holder.process.finish().succeeds();
        assert!(printed("busy -- printenv HEIRLOCK_TOKEN").parse::<u64>().unwrap() > held);
    }

    fn the_server_is_measured(&mut self) {
        let key = self.keys.cluster();
        for load in ["--keys 8 --shared 50", "--rate 100 --held 10", "--failover 10", "--handoff"] {
            let sessions = if load == "--handoff" { "" } else { "--connections 2 --depth 4" };
            let words = format!("bench {key} --duration 200ms --lease 60s {sessions} {load}");
            let report = &self.server.rows(&words)[0];
            assert!(report["errors"] == 0 && report["pairs"].as_u64() > Some(0), "{report}");
            self.shape.note_json(&format!("bench {load}"), report);
        }
    }

    /// No server can know what it held: rule R4.
    fn a_node_dies_with_the_server(&mut self, flags: &str) {
        let (mut primary, mut backup) = (self.shell(7, "--backup 8"), self.shell(8, ""));
        let session = primary.session.clone();
        primary.acquire("9", "ex");
        self.server.process.end_with(Signal::KILL);
        primary.kill();
        self.server.restart(flags);
        self.order("evict", "7 --fenced", json!([{"node": 7}]));
        self.hear(&mut backup, json!({"event": "node-failed", "session": session}));
        backup.send(&format!("give-up {session}"));
        self.hear(&mut backup, json!({"event": "knowledge-lost", "node": 7, "session": session}));
        self.say(&mut backup, "acquire 10 ex", json!({"event": "granted", "suspect": true}));
        self.order("recovery acknowledge", &session, json!([{"session": session}]));
        self.await_rows("status", json!([{"knowledge_lost": 0}]));
    }

    fn shell(&self, node: u32, flags: &str) -> Shell {
        self.server.shell(&format!("{} {flags}", self.keys.node(node)))
    }

    #[track_caller]
    fn say(&mut self, shell: &mut Shell, line: &str, answer: Value) -> Value {
        self.hear(shell.send(line), answer)
    }

    /// It passes over other events, since a later release may have more.
    #[track_caller]
    fn hear(&mut self, shell: &mut Shell, pattern: Value) -> Value {
        let event = shell.skip_to(pattern);
        self.shape.note_json(&format!("shell {}", event["event"].as_str().unwrap()), &event);
        event
    }

    #[track_caller]
    fn close(&mut self, shells: [Shell; 2]) {
        for mut shell in shells {
            shell.send("close").process.finish().succeeds();
        }
    }

    /// Runs an operator's command, whose rows must fit `pattern`.
    #[track_caller]
    fn order(&mut self, name: &str, arguments: &str, pattern: Value) {
        let rows = self.server.rows(&format!("{name} {arguments} {}", self.keys.of("--operator")));
        assert_fits(&rows, pattern);
        self.shape.note_json(name, &rows);
    }

    #[track_caller]
    fn await_rows(&self, words: &str, pattern: Value) {
        self.server.await_rows(&format!("{words} {}", self.keys.of("--operator")), pattern);
    }
}

fn granted(mode: &str) -> Value {
    json!({"event": "granted", "mode": mode, "unrecovered": false, "suspect": false})
}

fn refused(reason: &str) -> Value {
    json!({"event": "refused", "reason": reason})
}
