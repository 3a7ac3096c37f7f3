//! Namespaces around the whole run. When their first process ends, the kernel removes every other
//! process, link, rule and mount in them, so no way of ending can leave one behind.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitStatus, Stdio};
use std::{env, io, thread};

use anyhow::Context;
use heirlock_harness::Process;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::daemon::LOG_LEVEL_VARIABLE;

/// In memory, and private to the run. `ip netns` keeps its names here too.
pub const SCRATCH: &str = "/run";

/// Any others might configure etcd or the product, or name a proxy.
const VARIABLES_KEPT: [&str; 4] = ["PATH", "HEIRLOCK_BINARY", LOG_LEVEL_VARIABLE, "RUST_BACKTRACE"];

/// This program again, in new namespaces.
pub fn command() -> io::Result<Command> {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]);
    command.arg(env::current_exe()?).env_clear().env("TMPDIR", SCRATCH);
    command.envs(VARIABLES_KEPT.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    Ok(command)
}

/// Returns once nothing is left of the sandbox, with `None` if a signal has cut it short.
pub fn run(mut command: Command) -> anyhow::Result<Option<ExitStatus>> {
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    // In a group of its own, so that Ctrl-C does not look like one more fault.
    command.stdin(Stdio::piped()).process_group(0);
    let mut child = command.spawn().context("cannot run unshare")?;
    while signals.forever().next() == Some(SIGCHLD) {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
    }
    drop(child.stdin.take());
    child.wait()?;
    Ok(None)
}

/// The first step inside.
pub fn settle_in(directory: &Path) {
    assert_eq!(process::id(), 1, "this is not the sandbox");
    // The pipe closes even if the supervisor is killed outright.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
    env::set_current_dir(directory).unwrap();
    // Not a `Process`, whose log would be in the directory that this mounts.
    let mounted = Command::new("mount").args(["-n", "-t", "tmpfs", "faults", SCRATCH]).status();
    assert!(mounted.is_ok_and(|status| status.success()), "cannot mount {SCRATCH}");
    ip("link set lo up");
}

#[track_caller]
pub fn ip(words: &str) {
    Process::run(&mut heirlock_harness::command("ip", words)).succeeds();
}
