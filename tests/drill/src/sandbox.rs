//! Namespaces around the whole run. When their first process ends, the kernel removes every other
//! process, link, rule and mount in them, so no way of ending can leave one behind.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitStatus, Stdio};
use std::{env, io, thread};

use anyhow::{Context, ensure};
use heirlock_soak::wait::{POLL_INTERVAL, Waiter};

/// In memory, and private to the run. `ip netns` keeps its names here too.
pub const SCRATCH: &str = "/run";

/// Any others might configure etcd or the product, or name a proxy.
const VARIABLES_KEPT: [&str; 3] = ["PATH", "HEIRLOCK_LOG_LEVEL", "RUST_BACKTRACE"];

/// This program again, in new namespaces.
pub fn command(directory: &Path) -> io::Result<Command> {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]);
    command.arg(env::current_exe()?).current_dir(directory).env_clear();
    command.envs(VARIABLES_KEPT.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    Ok(command)
}

/// Returns once nothing is left of the sandbox.
pub fn run(mut command: Command, waiter: &Waiter) -> anyhow::Result<ExitStatus> {
    // In a group of its own, so that Ctrl-C does not look like one more fault.
    command.stdin(Stdio::piped()).process_group(0);
    let mut child = command.spawn().context("cannot run unshare")?;
    while !waiter.is_interrupted() && child.try_wait()?.is_none() {
        thread::sleep(POLL_INTERVAL);
    }
    drop(child.stdin.take());
    Ok(child.wait()?)
}

/// The first step inside.
pub fn settle_in() -> anyhow::Result<()> {
    ensure!(process::id() == 1, "this is not the sandbox; use scripts/drill");
    // The pipe closes even if the supervisor is killed outright.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
    must(Command::new("mount").args(["-n", "-t", "tmpfs", "drill", SCRATCH]))
}

/// Runs a command that has no reason to fail or to take long.
pub fn must(command: &mut Command) -> anyhow::Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
