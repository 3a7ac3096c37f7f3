//! The `heirlock` command as its users run it: real processes, real sockets, a real disk.
//!
//! A test waits for an event or polls for a condition. It may assert that something took at least
//! so long, never at most: to show that a wait was not for the recovery period, it makes the
//! period unlimited. `tests/harness/src/environment.rs` has the settings of a run.

mod backup_first;
mod bench;
mod deadlocks;
mod demo;
mod handover;
mod keys;
mod leases;
mod manual;
mod marks;
mod members;
mod names;
mod operator;
mod ranges;
mod restart;
mod restart_under_load;
mod restore;
mod run;
mod serve;
mod shell_locks;
mod shell_text;
mod spaces;
mod systemd;
mod unix;

use heirlock_harness::{Server, Shell};

/// With the default flags.
fn server_and_shells<const N: usize>() -> (Server, [Shell; N]) {
    let server = Server::start("");
    let shells = [(); N].map(|()| server.shell(""));
    (server, shells)
}
