//! The guardian's own process. It waits for nothing that could outlast the lease.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use heirlock::internals::model::Time;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, setsid, wait};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::relay::Relay;
use crate::commands::run::channel::{Channel, Heard, Order, Report};
use crate::commands::run::tree::{ROUND, Tree};
use crate::commands::run::{launch, say, signals, status_for};

/// Between SIGTERM and SIGKILL, for what the command leaves behind.
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// After this long a killed process is taken to be stuck, and looked for less often.
const KILL_PATIENCE: Duration = Duration::from_secs(2);
const STUCK_ROUND: Duration = Duration::from_millis(250);

/// Runs the command when `run` says so, and returns once it and its descendants are gone.
pub fn guard(channel: &Channel<Report, Order>, words: &[OsString], mask: SigSet) -> io::Result<()> {
    SigSet::all().thread_block()?;
    // So that `killall -9 heirlock` leaves one of the two.
    nix::sys::prctl::set_name(c"lease-guardian")?;
    let tree = Tree::adopt_orphans()?;
    let signals = signals::queue_of(&SigSet::all())?;
    let timer = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;

    await_any(&[channel.as_fd()])?;
    let Heard::Message(Order::Start { token, unrecovered, kill_at }) = channel.receive() else {
        return Ok(());
    };
    let launched = launch::behind_gate(launch::command(words, token, unrecovered), mask);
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
        if let Some(signal @ (Signal::INT | Signal::QUIT)) =
            Signal::from_named_raw(early.ssi_signo as i32)
        {
            kill_process(command, signal)?;
        }
    }
    let kill_at = Time(kill_at);
    if Time::now() < kill_at {
        gate.open();
    }

    let mut watch = Watch { channel, tree, signals, timer, command, relay, kill_at, status: None };
    let outcome = watch.see_out();
    watch.kill_all()?;
    channel.send(outcome?);
    Ok(())
}

struct Watch<'a> {
    channel: &'a Channel<Report, Order>,
    tree: Tree,
    signals: SignalFd,
    /// Unlike a timeout, it counts the time that the machine was suspended.
    timer: OwnedFd,
    command: Pid,
    relay: Relay,
    kill_at: Time,
    /// Once it is set, the command's id may be a stranger's.
    status: Option<WaitStatus>,
}

impl Watch<'_> {
    /// Returns when whatever is left is to be killed.
    fn see_out(&mut self) -> io::Result<Report> {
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
        self.dismiss_leftovers()?;
        let signal = status.terminating_signal();
        let status = signal.map_or(status.exit_status().unwrap_or_default() as u8, status_for);
        Ok(Report::Finished { status, signal })
    }

    fn dismiss_leftovers(&mut self) -> io::Result<()> {
        if self.reap()? {
            self.tree.members()?.into_iter().for_each(|member| member.signal(Signal::TERM));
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
            let _ = kill_process(self.command, Signal::KILL);
        }
        let (stuck_at, mut is_stuck) = (Time::now() + KILL_PATIENCE, false);
        while self.reap()? {
            // If /proc cannot be read just now, giving up would set the tree free.
            let members = self.tree.members().unwrap_or_default();
            members.iter().for_each(|member| member.signal(Signal::KILL));
            if let Some(member) = members.first().filter(|_| !is_stuck && Time::now() >= stuck_at) {
                is_stuck = true;
                self.channel.send(Report::Lingering { process: member.id.as_raw_nonzero().get() });
            }
            self.sleep(Time::now() + if is_stuck { STUCK_ROUND } else { ROUND }, None)?;
        }
        Ok(())
    }

    fn take_orders(&mut self) {
        loop {
            match self.channel.receive() {
                Heard::Message(Order::Renew { kill_at }) => self.kill_at = Time(kill_at),
                Heard::Message(Order::Pass { signal, from_terminal }) => {
                    if self.status.is_none() {
                        self.relay.pass(signal, from_terminal);
                    }
                }
                Heard::Message(Order::Start { .. }) => unreachable!("a command starts once"),
                Heard::Nothing => return,
                Heard::End => return self.kill_at = Time(0),
            }
        }
    }

    /// Says whether any descendant is left. With no child there is none, since orphans come here.
    fn reap(&mut self) -> io::Result<bool> {
        while self.signals.read_signal()?.is_some() {}
        loop {
            match wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(Some((child, status))) if child == self.command && self.status.is_none() => {
                    let command = child.as_raw_nonzero().get();
                    match status.stopping_signal() {
                        Some(signal) => self.channel.send(Report::Stopped { command, signal }),
                        None => self.status = Some(status),
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Until that time, a signal such as SIGCHLD, or `other` is readable.
    fn sleep(&self, until: Time, other: Option<BorrowedFd>) -> io::Result<()> {
        // Zero would disarm the timer.
        let it_value = Timespec::try_from(Duration::from_nanos(until.0.max(1)));
        let it_value = it_value.map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
        let sources = [self.timer.as_fd(), self.signals.as_fd()].into_iter().chain(other);
        await_any(&sources.collect::<Vec<_>>())
    }
}

fn await_any(sources: &[BorrowedFd]) -> io::Result<()> {
    let mut sources: Vec<_> = sources.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut sources, None))?;
    Ok(())
}
