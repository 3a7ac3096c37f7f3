//! The command and its descendants never outlive the lock.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use heirlock_harness::{
    LONG_LEASE, Process, Server, assert_fits, short_lease, wait_for, wait_until,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, kill_process_group, pidfd_open, pidfd_send_signal,
    waitpid,
};
use serde_json::json;

use super::{after, assert_nothing_is_left, run_with_lease, script};

/// Prints the guardian's id, its own, and those of a child, an orphan and a daemon. All ignore
/// SIGTERM. It ends when its input does.
const FAMILY: &str = "trap '' TERM; echo $PPID; echo $$
    sleep 600 >/dev/null & echo $!
    (sleep 600 >/dev/null & echo $!)
    (setsid sh -c 'echo $$; exec sleep 600 >/dev/null' &)
    read line; exit 0";

/// A process that the test started indirectly. Unlike an id, it cannot come to mean another.
struct Descendant(OwnedFd);

impl Descendant {
    #[track_caller]
    fn announced_by(run: &mut Process) -> Self {
        let id = Pid::from_raw(run.next_line().unwrap().parse().unwrap()).unwrap();
        Self(pidfd_open(id, PidfdFlags::empty()).unwrap())
    }

    fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.0, signal).unwrap();
    }

    fn is_dead(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    }

    #[track_caller]
    fn await_death(&self) {
        wait_until("its death", || self.is_dead());
    }
}

impl Drop for Descendant {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

struct Family {
    run: Process,
    guardian: Descendant,
    /// The command comes first.
    members: [Descendant; 4],
    server: Server,
}

impl Family {
    fn start(lease: Duration) -> Self {
        let server = Server::start("");
        Self::of(Process::spawn(&mut Self::command(&server, lease)), server)
    }

    fn command(server: &Server, lease: Duration) -> Command {
        let mut command = run_with_lease(server, lease, "");
        command.args(["sh", "-c", FAMILY]).process_group(0);
        command
    }

    fn of(mut run: Process, server: Server) -> Self {
        let guardian = Descendant::announced_by(&mut run);
        let members = [(); 4].map(|()| Descendant::announced_by(&mut run));
        Self { run, guardian, members, server }
    }

    fn signal_job(&self, signal: Signal) {
        kill_process_group(Pid::from_raw(self.run.id() as i32).unwrap(), signal).unwrap();
    }

    #[track_caller]
    fn assert_dead_at_next_grant(&self, unrecovered: bool) {
        let grant = self.server.shell("").acquire("disk", "ex");
        assert_eq!(self.members.each_ref().map(Descendant::is_dead), [true; 4]);
        assert_fits(&grant, json!({"unrecovered": unrecovered}));
    }
}

#[test]
fn leftovers_are_gone_before_the_release() {
    let mut family = Family::start(LONG_LEASE);
    family.run.write("\n");
    family.assert_dead_at_next_grant(false);
    family.run.wait().succeeds();
    assert!(family.guardian.is_dead());
}

#[test]
fn leftovers_get_the_chance_to_clean_up() {
    let server = Server::start("");
    let text =
        "(trap 'echo tidy; exit' TERM; echo ready; while :; do sleep 600 & wait; done) & cat";
    let mut run = Process::spawn(&mut script(&server, "", text));
    assert_eq!(run.next_line().unwrap(), "ready");
    assert_eq!(run.finish().succeeds().lines, ["tidy"]);
}

#[test]
fn a_killed_run_takes_the_tree_with_it_and_leaves_a_mark() {
    let family = Family::start(short_lease());
    family.run.signal(Signal::KILL);
    family.assert_dead_at_next_grant(true);
    family.guardian.await_death();
}

#[test]
fn killing_the_whole_job_spares_no_daemon() {
    let family = Family::start(short_lease());
    family.signal_job(Signal::KILL);
    family.assert_dead_at_next_grant(true);
}

#[test]
fn a_stopped_run_loses_the_tree_before_the_lock() {
    let mut family = Family::start(short_lease());
    family.run.signal(Signal::STOP);
    family.assert_dead_at_next_grant(true);
    family.run.end_with(Signal::CONT).fails(137, "lease was running out");
}

#[test]
fn stopping_the_whole_job_spares_no_daemon() {
    let family = Family::start(short_lease());
    family.signal_job(Signal::STOP);
    family.assert_dead_at_next_grant(true);
}

#[test]
fn a_silent_server_gets_the_tree_killed() {
    let mut family = Family::start(short_lease());
    family.server.process.signal(Signal::STOP);
    family.run.wait().fails(137, "lease was running out");
    family.server.process.signal(Signal::CONT);
    family.assert_dead_at_next_grant(true);
}

#[test]
fn an_evicted_run_kills_the_tree_in_time() {
    let mut family = Family::start(short_lease());
    let node = &family.server.rows("nodes")[0]["node"];
    family.server.run(&format!("evict {node}")).succeeds();
    family.assert_dead_at_next_grant(true);
    family.run.wait().fails(137, "killed the command");
}

#[test]
fn a_lost_session_gets_the_tree_killed() {
    let mut family = Family::start(LONG_LEASE);
    let node = &family.server.rows("nodes")[0]["node"];
    family.server.run(&format!("evict {node} --fenced")).succeeds();
    family.run.wait().fails(137, "an operator has evicted");
    family.assert_dead_at_next_grant(true);
}

#[test]
fn run_stands_in_for_a_killed_guardian_and_spares_its_own_older_children() {
    let server = Server::start("");
    let prelude = "sleep 600 >/dev/null & echo $!";
    let mut run = Process::spawn(&mut after(prelude, &Family::command(&server, LONG_LEASE)));
    let bystander = Descendant::announced_by(&mut run);
    let mut family = Family::of(run, server);
    family.guardian.signal(Signal::KILL);
    family.assert_dead_at_next_grant(true);
    family.run.wait().fails(137, "lease-guardian");
    assert!(!bystander.is_dead());
}

#[test]
fn suspending_run_alone_suspends_the_command_until_run_is_continued() {
    let server = Server::start("");
    let mut run = Process::spawn(script(&server, "", "echo $$; exec cat").process_group(0));
    let status = format!("/proc/{}/status", run.next_line().unwrap());
    run.signal(Signal::TSTP);
    let id = Pid::from_raw(run.id() as i32);
    let options = WaitOptions::UNTRACED | WaitOptions::NOHANG;
    assert!(wait_for("run to stop", || waitpid(id, options).unwrap()).1.stopped());
    wait_until("the command to stop", || {
        fs::read_to_string(&status).unwrap().contains("(stopped)")
    });
    run.signal(Signal::CONT);
    run.finish().succeeds();
}

#[test]
fn a_stopped_guardian_is_woken() {
    let mut family = Family::start(LONG_LEASE);
    family.guardian.signal(Signal::STOP);
    family.run.finish().succeeds();
    family.assert_dead_at_next_grant(false);
}

#[test]
fn the_command_itself_dies_even_if_neither_can_act() {
    let family = Family::start(LONG_LEASE);
    family.run.signal(Signal::STOP);
    family.guardian.signal(Signal::KILL);
    family.members[0].await_death();
}

#[test]
fn a_command_outlasts_many_leases() {
    let mut family = Family::start(short_lease());
    for _ in 0..2 {
        family.server.shell_with_lease(short_lease(), "").kill();
        family.server.await_status(json!({"sessions": 1}));
    }
    family.run.finish().succeeds();
}

#[test]
fn a_command_outlasts_a_restart_of_the_server() {
    let mut server = Server::start("");
    let mut run = Process::spawn(&mut script(&server, "", "echo ready; cat"));
    run.next_line();
    server.process.end_with(Signal::KILL);
    server.restart("");
    assert_eq!(run.finish().succeeds().stderr, "");
    assert_nothing_is_left(&server);
}
