//! A program that is built for the system's libdlm, run on the stand-in, agents and a server.

mod calls;
mod orphans;
mod outages;
mod restarts;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use heirlock_harness::{Agent, Process, Server, command};
use rustix::process::Signal;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libdlm-user");
    let mut compile =
        command("cc", "-D_GNU_SOURCE -Wall -Wextra -Werror tests/agent/program.c -ldlm_lt -o");
    Process::run(compile.arg(&program)).succeeds();
    program
});

fn two_hosts() -> (Server, [Agent; 2]) {
    let server = Server::start("");
    let agents = [1, 2].map(|node| Agent::start(&server.url, node, ""));
    (server, agents)
}

/// See `program.c` for what it takes and says.
struct Program(Process);

impl Program {
    fn start(agent: &Agent, arguments: &str) -> Self {
        Self(Process::spawn(agent.serve(&mut command(&*PROGRAM, arguments))))
    }

    /// In the lockspace `s`.
    fn on(agent: &Agent) -> Self {
        let mut program = Self::start(agent, "");
        program.ok("create s");
        program
    }

    /// The same, but it hears from its agent only within its calls.
    fn deaf_on(agent: &Agent) -> Self {
        let mut program = Self::start(agent, "deaf");
        program.ok("create s");
        program
    }

    fn send(&mut self, line: &str) -> &mut Self {
        self.0.write(format!("{line}\n"));
        self
    }

    #[track_caller]
    fn hears(&mut self, expected: &str) -> &mut Self {
        assert_eq!(self.0.next_line().as_deref(), Some(expected));
        self
    }

    #[track_caller]
    fn ok(&mut self, line: &str) -> &mut Self {
        self.send(line).hears("ok")
    }

    /// Whether it could have this mode at once. It keeps nothing, and uses the last slot.
    #[track_caller]
    fn could_lock(&mut self, name: &str, mode: &str) -> bool {
        let answer =
            self.send(&format!("lock 9 {name} {mode} wait+noqueue")).0.next_line().unwrap();
        assert!(answer == "ok" || answer == "EAGAIN", "{answer}");
        (answer == "ok").then(|| self.ok("unlock 9 wait")).is_some()
    }

    fn kill(&mut self) {
        self.0.end_with(Signal::KILL);
    }
}
