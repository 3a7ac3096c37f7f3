//! The guardian's own process. It waits for nothing that could outlast the lease.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use heirlock::internals::model::Time;
use nix::errno::Errno;
use nix::sys::signal::Signal::{self, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::{Pid, setsid};

use super::relay::Relay;
use crate::commands::run::channel::{Channel, Incoming, Order, Report};
use crate::commands::run::tree::{ROUND, Tree};
use crate::commands::run::{await_readable, launch, say, signals, status_for, sys};

/// Between SIGTERM and SIGKILL, for what the command leaves behind.
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// After this long a killed process is taken to be stuck, and looked for less often.
const STUCK_AFTER: Duration = Duration::from_secs(2);
const STUCK_ROUND: Duration = Duration::from_millis(250);

/// Runs the command when `run` says so, and returns once it and its descendants are gone.
pub fn guard(channel: &Channel<Report, Order>, words: &[OsString], mask: SigSet) -> io::Result<()> {
    SigSet::all().thread_block()?;
    // So that `killall -9 heirlock` leaves one of the two.
    nix::sys::prctl::set_name(c"lease-guardian")?;
    let tree = Tree::adopt_orphans()?;
    let signals = signals::queue_of(&SigSet::all())?;
    let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?;

    await_readable([channel.as_fd()], None)?;
    let Incoming::Message(Order::Start { tokens, unrecovered, suspect, kill_at }) =
        channel.receive()
    else {
        return Ok(());
    };
    let launched = launch::behind_gate(launch::command(words, &tokens, unrecovered, suspect), mask);
    let (command, gate) = match launched {
        Ok(launched) => launched,
        Err(error) => {
            say(format_args!("cannot start a process for the command: {error}"));
            channel.send(Report::Finished { status: launch::CANNOT_RUN, signal: None });
            return Ok(());
        }
    };
    let relay = Relay::new(command);
    // Out of the job before the command runs, so that no signal to the job stops or kills both.
    setsid()?;
    // `run` takes the command to have had the terminal's signals, even those from before the fork.
    while let Some(early) = signals.read_signal()? {
        if let Ok(signal @ (SIGINT | SIGQUIT)) = Signal::try_from(early.ssi_signo as i32) {
            kill(command, signal)?;
        }
    }
    let kill_at = Time(kill_at);
    if Time::now() < kill_at {
        gate.open();
    }

    let mut watch = Watch { channel, tree, signals, timer, command, relay, kill_at, status: None };
    let outcome = watch.await_end();
    watch.kill_all()?;
    channel.send(outcome?);
    Ok(())
}

struct Watch<'a> {
    channel: &'a Channel<Report, Order>,
    tree: Tree,
    signals: SignalFd,
    /// Unlike a timeout, it counts the time that the machine was suspended.
    timer: TimerFd,
    command: Pid,
    relay: Relay,
    kill_at: Time,
    /// Once it is set, the command's id may be another process's.
    status: Option<ExitStatus>,
}

impl Watch<'_> {
    /// Returns when whatever is left is to be killed.
    fn await_end(&mut self) -> io::Result<Report> {
        let status = loop {
            self.take_orders();
            if Time::now() >= self.kill_at {
                return Ok(Report::Expired);
            }
            self.reap()?;
            match self.status {
                Some(status) => break status,
                None => self.sleep(self.kill_at, Some(self.channel.as_fd()))?,
            }
        };
        self.terminate_leftovers()?;
        let signal = status.signal();
        let status = signal.map_or(status.code().unwrap_or_default() as u8, status_for);
        Ok(Report::Finished { status, signal })
    }

    fn terminate_leftovers(&mut self) -> io::Result<()> {
        if self.reap()? {
            self.tree.members()?.into_iter().for_each(|member| member.signal(SIGTERM));
        }
        let grace_end = Time::now() + LEFTOVER_GRACE;
        while self.reap()? && Time::now() < grace_end.min(self.kill_at) {
            self.sleep(grace_end.min(self.kill_at), Some(self.channel.as_fd()))?;
            self.take_orders();
        }
        Ok(())
    }

    fn kill_all(&mut self) -> io::Result<()> {
        if self.status.is_none() {
            // Reading /proc takes a while on a busy machine.
            let _ = kill(self.command, SIGKILL);
        }
        let (stuck_at, mut is_stuck) = (Time::now() + STUCK_AFTER, false);
        while self.reap()? {
            // If /proc cannot be read just now, giving up would set the tree free.
            let members = self.tree.members().unwrap_or_default();
            members.iter().for_each(|member| member.signal(SIGKILL));
            if let Some(member) = members.first().filter(|_| !is_stuck && Time::now() >= stuck_at) {
                is_stuck = true;
                self.channel.send(Report::Lingering { process: member.id.as_raw() });
            }
            self.sleep(Time::now() + if is_stuck { STUCK_ROUND } else { ROUND }, None)?;
        }
        Ok(())
    }

    fn take_orders(&mut self) {
        loop {
            match self.channel.receive() {
                Incoming::Message(Order::Renew { kill_at }) => self.kill_at = Time(kill_at),
                Incoming::Message(Order::Pass { signal, from_terminal }) => {
                    if self.status.is_none() {
                        self.relay.pass(signal, from_terminal);
                    }
                }
                Incoming::Message(Order::Start { .. }) => unreachable!("a command starts once"),
                Incoming::Nothing => return,
                Incoming::End => return self.kill_at = Time(0),
            }
        }
    }

    /// Says whether any descendant is left. With no child there is none, since orphans come here.
    fn reap(&mut self) -> io::Result<bool> {
        while self.signals.read_signal()?.is_some() {}
        loop {
            match sys::try_wait() {
                Ok(Some((child, status))) if child == self.command && self.status.is_none() => {
                    let command = child.as_raw();
                    match status.stopped_signal() {
                        Some(signal) => self.channel.send(Report::Stopped { command, signal }),
                        None => self.status = Some(status),
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(Errno::ECHILD) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Until that time, a signal such as SIGCHLD, or `other` is readable.
    fn sleep(&self, until: Time, other: Option<BorrowedFd>) -> io::Result<()> {
        // Zero would disarm the timer.
        let once = Expiration::OneShot(Duration::from_nanos(until.0.max(1)).into());
        self.timer.set(once, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
        await_readable([self.timer.as_fd(), self.signals.as_fd()].into_iter().chain(other), None)
    }
}
