//! A running `heirlock shell --json`.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::json::parse;
use crate::{Process, assert_fits, fits};

pub struct Shell {
    pub process: Process,
    pub node: u64,
    pub session: String,
}

impl Shell {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut shell = Self { process: Process::spawn(command), node: 0, session: String::new() };
        let ready = shell.expect(json!({"event": "ready"}));
        shell.node = ready["node"].as_u64().expect("a node, as a number");
        shell.session = ready["session"].as_str().expect("a session, as a string").into();
        shell
    }

    pub fn send(&mut self, line: &str) -> &mut Self {
        self.process.write(format!("{line}\n"));
        self
    }

    /// The very next event, which must fit `pattern`.
    #[track_caller]
    pub fn expect(&mut self, pattern: Value) -> Value {
        let event = self.next_event();
        assert_fits(&event, pattern);
        event
    }

    /// The first event that fits `pattern`, for where timing decides what comes before it.
    #[track_caller]
    pub fn skip_to(&mut self, pattern: Value) -> Value {
        loop {
            let event = self.next_event();
            if fits(&event, &pattern) {
                return event;
            }
        }
    }

    #[track_caller]
    pub fn expect_refusal(&mut self, lock: &str, reason: &str) {
        self.expect(json!({"event": "refused", "lock": lock, "reason": reason}));
    }

    #[track_caller]
    pub fn expect_recall(&mut self, lock: &str, mode: &str) {
        self.expect(json!({"event": "recall", "lock": lock, "mode": mode}));
    }

    #[track_caller]
    pub fn expect_failure_of(&mut self, other: &Self) {
        self.expect(json!({"event": "node-failed", "node": other.node, "session": other.session}));
    }

    #[track_caller]
    pub fn acquire(&mut self, lock: &str, mode: &str) -> Value {
        self.send(&format!("acquire {lock} {mode}"));
        self.expect(json!({"event": "granted", "lock": lock, "mode": mode, "inherited": false}))
    }

    #[track_caller]
    pub fn claim(&mut self, failed: &Self, lock: &str) -> Value {
        self.send(&format!("claim {} {lock} ex", failed.session));
        self.expect(json!({"event": "granted", "lock": lock, "inherited": true}))
    }

    /// `words` are the lock and any options.
    #[track_caller]
    pub fn release(&mut self, words: &str) {
        self.send(&format!("release {words}"));
        self.expect(json!({"event": "released", "lock": words.split(' ').next()}));
    }

    #[track_caller]
    pub fn done(&mut self, failed: &Self) {
        self.send(&format!("done {}", failed.session));
        self.expect(json!({"event": "done", "session": failed.session}));
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.process.end_with(Signal::KILL);
    }

    #[track_caller]
    fn next_event(&mut self) -> Value {
        parse(&self.process.next_line().expect("the shell has exited"))
    }
}
